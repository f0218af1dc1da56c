"""A comparison as Markdown, CSV or LaTeX."""

import csv
import io
import re
from collections.abc import Sequence

from prunelab.core.errors import printable
from prunelab.core.markdown import markdown_table, markdown_text
from prunelab.study.comparison import STAGES, Comparison, setting, stage_title

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
_LATEX |= {character: f"\\{character}" for character in "&%$#_{}"}

_FITTED = r"\ifdefined\resizebox\ifdim\wd0>\linewidth\sbox0{\resizebox{\linewidth}{!}{\box0}}\fi\fi\usebox0"


def caption(comparison: Comparison) -> str:
    split = "validation" if comparison.judged_on == "validation" else "test"
    before = "Dense wasn't fine-tuned" if comparison.pretrained else "Initial is the network before any training here"
    return (
        f"{comparison.metric.capitalize()}, as mean ± standard deviation over seeds. {before}. Sparsity is over the "
        f"{comparison.unit}, and the Pareto front is by the {split} split. Protocol: {comparison.description}."
    )


def cells(comparison: Comparison) -> list[list[str]]:
    """The titles, then the rows."""
    digits, front = 2 if comparison.metric == "perplexity" else 4, set(comparison.front)
    keys = [key for key in comparison.rows[0].settings if key != "sparsity"]  # it has a column, as counted
    stages = [stage_title(stage, comparison.pretrained) for stage in comparison.stages]
    return [[*keys, "Seeds", "Sparsity", *stages, "Pareto"]] + [
        [
            *(row.settings[key] for key in keys),
            str(row.runs),
            f"{row.sparsity:.1%}",
            *(row.figures[stage].text(digits) for stage in comparison.stages),
            "yes" * (row in front),
        ]
        for row in comparison.rows
    ]


def latex_text(text: str) -> str:
    """pdflatex stops at most letters that aren't Western European, so those are given by their codes."""
    characters = printable(" ".join(text.split()))
    return "".join(_LATEX.get(each, each if _is_plain(each) else f"U+{ord(each):04X}") for each in characters)


def _is_plain(character: str) -> bool:
    return character.isascii() or ("À" <= character <= "ÿ" and character not in "ÐÞðþ")


def latex_table(tables: Sequence[tuple[str, list[str], str]]) -> str:
    """Each has its columns' alignments, its lines and its caption."""
    lines = [r"% Needs \usepackage{booktabs}. With graphicx too, a table that is too wide is scaled to fit."]
    for columns, body, about in tables:
        lines += [r"\begin{table}", r"\centering", rf"\caption{{{latex_text(about)}}}"]
        lines += [
            r"\sbox0{%",
            rf"\begin{{tabular}}{{{columns}}}",
            r"\toprule",
            *body,
            r"\bottomrule",
            r"\end{tabular}}",
        ]
        lines += [_FITTED, r"\end{table}"]
    return "\n".join(lines) + "\n"


def as_markdown(comparisons: Sequence[Comparison]) -> str:
    parts = []
    for comparison in comparisons:
        titles, *rows = (list(map(markdown_text, row)) for row in cells(comparison))
        parts += [markdown_table(titles, rows), markdown_text(caption(comparison))]
    return "\n\n".join(parts) + "\n"


def as_latex(comparisons: Sequence[Comparison]) -> str:
    tables = []
    for comparison in comparisons:
        titles, *rows = (" & ".join(map(latex_text, row)) + r" \\" for row in cells(comparison))
        columns = ("r" * (len(comparison.stages) + 2) + "c").rjust(len(cells(comparison)[0]), "l")
        tables.append((columns, [titles, r"\midrule", *rows], caption(comparison)))
    return latex_table(tables)


def as_csv(comparisons: Sequence[Comparison]) -> str:
    """Each setting that varies has a column. With more than one protocol, each has its own figures, numbered."""
    rows, given = [], [row.given for comparison in comparisons for row in comparison.rows]
    present = sorted({key for each in given for key in each if not key.startswith("content of ")})
    keys = [key for key in present if any(each.get(key) != given[0].get(key) for each in given)]
    for number, comparison in enumerate(comparisons, start=1):
        prefix = f"{comparison.metric}{f'_{number}' * (len(comparisons) > 1)}"
        front = set(comparison.front)
        for row in comparison.rows:
            fields = {"settings": row.describe(), "seeds": row.runs, "sparsity": row.sparsity}
            fields |= {"pareto": row in front, "protocol": comparison.protocol}
            for stage in (stage for stage in STAGES if stage in row.figures):
                spread = row.figures[stage]
                fields |= {f"{prefix}_{stage}_mean": spread.mean, f"{prefix}_{stage}_sd": spread.deviation}
            exact = {key: row.given[key] for key in keys if isinstance(row.given.get(key), float)}
            rows.append((fields, {key: setting(row.given, key) for key in keys} | exact))
    columns = [*{key: None for fields, _ in rows for key in fields}, *keys]
    writer = csv.DictWriter(text := io.StringIO(), columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows({key: inert(cell) for key, cell in (fields | settings).items()} for fields, settings in rows)
    return text.getvalue()


def inert(cell: object) -> object:
    """A spreadsheet runs text that begins like a formula, unless an apostrophe comes first."""
    if not isinstance(cell, str) or re.fullmatch(r"-[\d.]+(e[-+]?\d+)?", cell):
        return cell
    return "'" * cell.lstrip().startswith(("=", "+", "-", "@")) + printable(cell)
