"""A pivot's cells, and how they are written as text, Markdown, LaTeX or CSV."""

import csv
import io
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

from prunelab.core.errors import InputError, nearest
from prunelab.core.markdown import markdown_table, markdown_text
from prunelab.runs.result import lower_is_better, metric_parts, metric_title
from prunelab.study.bootstrap import RESAMPLES, paired_interval
from prunelab.study.comparison import Spread, is_pretrained, stage_title
from prunelab.study.entries import COSTS, Entry
from prunelab.study.pivot import DTYPE, MODEL, Column, Pivot, Titles
from prunelab.study.tables import inert, latex_table, latex_text

DENSE = "Dense"


class Cell(NamedTuple):
    """`exact` has the figures behind the text, by the ends of their CSV columns' titles."""

    text: str = ""
    is_bold: bool = False
    exact: dict[str, Any] = {}  # noqa: RUF012


@dataclass
class Sheet:
    """The first `dense_rows` of the rows stand apart."""

    model: str
    row_keys: list[str]
    columns: list[Column]
    rows: dict[Titles, list[Cell]]
    caption: str
    dense_rows: int = 0

    @property
    def has_two_headers(self) -> bool:
        return len({column.metric for column in self.columns}) > 1 and any(column.group for column in self.columns)

    def titles(self) -> list[str]:
        own = (
            f"{each.group} {each.title}" if self.has_two_headers else each.group or each.title for each in self.columns
        )
        return [*self.row_keys, *map(str.strip, own)]


def figures_sheet(pivot: Pivot) -> Sheet:
    dense: dict[Titles, list[Cell]] = defaultdict(lambda: [Cell()] * len(pivot.columns))
    rows = {row: [Cell()] * len(pivot.columns) for row in pivot.rows}
    for place, column in enumerate(pivot.columns):
        rivals = defaultdict(list)
        for row in column.cells:
            rivals[_dense_row(pivot, row, column.cells[row][0])].append(row)
        for dense_row, group in rivals.items():
            before = {entry.figure(column.metric, "dense") for row in group for entry in column.cells[row]}
            if before - {None}:
                dense[dense_row][place] = _cell([each for each in before if each is not None], column.metric, True)
            cells = {
                row: _cell([e.figure(column.metric) or 0 for e in column.cells[row]], column.metric) for row in group
            }
            shown = {row: round(cell.exact[""], _digits(column.metric)) for row, cell in cells.items()}
            best = (min if lower_is_better(column.metric) else max)(shown.values())
            for row, cell in cells.items():
                missed = column.cells[row][0].missed_size
                text = f"{cell.text} ({missed})" if missed else cell.text
                rows[row][place] = Cell(text, shown[row] == best and column.metric not in COSTS, cell.exact)
    has_seeds = any(len(cell) > 1 for column in pivot.columns for cell in column.cells.values())
    spread = "A figure with ± is the mean and standard deviation over seeds. " * has_seeds
    figures = dict.fromkeys(map(_explained, pivot.columns))
    caption = f"{_about(pivot)}{'. '.join(figures)}. {spread}The best of each column is in bold."
    return Sheet(pivot.model, _row_keys(pivot), pivot.columns, dict(dense) | rows, caption, len(dense))


def differences_sheet(pivot: Pivot, against: str) -> Sheet | None:
    """None if no run has that row beside it, or none has the losses of its windows."""
    base = next((row for row in pivot.rows if ", ".join(row) == against), None)
    others = [row for row in pivot.rows if (base or against == DENSE) and row != base]
    rows = {row: [_difference(column, row, base) for column in pivot.columns] for row in others}
    places = [place for place in range(len(pivot.columns)) if any(cells[place].text for cells in rows.values())]
    if not places:
        return None
    caption = (
        f"{_about(pivot)}Each row less {against}, with the 95% interval of a paired bootstrap over the test windows "
        f"({RESAMPLES:,} resamples). In bold, it excludes zero. It covers the choice of windows, not of seeds."
    )
    rows = {row: [cells[place] for place in places] for row, cells in rows.items()}
    return Sheet(pivot.model, _row_keys(pivot), [pivot.columns[place] for place in places], rows, caption)


def check_against(pivots: Sequence[Pivot], against: str) -> None:
    rows = {", ".join(row) for pivot in pivots for row in pivot.rows} | {DENSE}
    if against not in rows:
        raise InputError(f"--against is {against}, which is no row's title. The nearest are: {nearest(against, rows)}.")


def _difference(column: Column, row: Titles, base: Titles | None) -> Cell:
    """With no base, from the dense model that the row's runs began with."""
    own = [entry.windows(column.metric) or {} for entry in column.cells.get(row, [])]
    model = "final" if base else "dense"
    other = [entry.windows(column.metric, model) or {} for entry in column.cells.get(base or row, [])]
    found = paired_interval(own, other, column.metric.endswith("perplexity")) if own and other else None
    if found is None:
        return Cell()
    difference, low, high = (f"{value:+.{_digits(column.metric)}f}" for value in found)
    exact = {" difference": found.difference, " low": found.low, " high": found.high}
    return Cell(f"{difference} [{low}, {high}]", found.low > 0 or found.high < 0, exact)


def _cell(values: list[float], metric: str, may_repeat: bool = False) -> Cell:
    """The dense model has one figure, unless the seed made it."""
    spread = Spread.of(values)
    if may_repeat and round(spread.deviation or 0, _digits(metric)) == 0:
        spread = Spread(spread.mean, None)
    seeds = {} if spread.deviation is None else {" sd": spread.deviation, " seeds": len(values)}
    return Cell(spread.text(_digits(metric)), exact={"": spread.mean} | seeds)


def _digits(metric: str) -> int:
    return {"seconds": 0, "peak_memory": 2, "perplexity": 2}.get(metric_parts(metric)[2], 4)


def _dense_row(pivot: Pivot, row: Titles, entry: Entry) -> Titles:
    title, models = stage_title("dense", is_pretrained(entry.result)), [key in (MODEL, DTYPE) for key in pivot.row_keys]
    if all(models):
        return (*row[:-1], f"{row[-1]}, {title.lower()}")
    titles = [own if is_model else "" for own, is_model in zip(row, models, strict=True)]
    titles[models.index(False)] = title
    return tuple(titles)


def _row_keys(pivot: Pivot) -> list[str]:
    return [key.rpartition(".")[2].replace("_", " ").capitalize() for key in pivot.row_keys]


def _about(pivot: Pivot) -> str:
    return f"{pivot.model}. " if pivot.model else ""


def _explained(column: Column) -> str:
    if column.metric in COSTS:
        return f"Seconds are the stages' own, and memory is the whole run's, on {column.protocol}"
    _, source, metric = metric_parts(column.metric)
    return f"{source}, {metric}: {column.protocol}" if source else f"{metric_title(metric)}: {column.protocol}"


def sheets_as_markdown(sheets: Sequence[Sheet]) -> str:
    parts = []
    for sheet in sheets:
        rows = [
            [
                *map(markdown_text, row),
                *(f"**{markdown_text(c.text)}**" if c.is_bold else markdown_text(c.text) for c in cells),
            ]
            for row, cells in sheet.rows.items()
        ]
        parts += [markdown_table(list(map(markdown_text, sheet.titles())), rows), markdown_text(sheet.caption)]
    return "\n\n".join(parts) + "\n"


def sheets_as_latex(sheets: Sequence[Sheet]) -> str:
    tables = []
    for sheet in sheets:
        lines = _latex_header(sheet)
        for place, (row, cells) in enumerate(sheet.rows.items()):
            lines += [r"\midrule"] * (place in (0, sheet.dense_rows))
            texts = (
                rf"\textbf{{{latex_text(cell.text)}}}" if cell.is_bold else latex_text(cell.text) for cell in cells
            )
            lines.append(" & ".join([*map(latex_text, row), *texts]) + r" \\")
        tables.append(("l" * len(sheet.row_keys) + "r" * len(sheet.columns), lines, sheet.caption))
    return latex_table(tables)


def _latex_header(sheet: Sheet) -> list[str]:
    if not sheet.has_two_headers:
        return [" & ".join(map(latex_text, sheet.titles())) + r" \\"]
    groups, rules, start = [""] * len(sheet.row_keys), "", len(sheet.row_keys) + 1
    for group, members in groupby(sheet.columns, lambda column: column.group):
        width = len(list(members))
        groups.append(rf"\multicolumn{{{width}}}{{c}}{{{latex_text(group)}}}")
        rules, start = rules + rf"\cmidrule(lr){{{start}-{start + width - 1}}}", start + width
    titles = [*sheet.row_keys, *(column.title for column in sheet.columns)]
    return [" & ".join(groups) + r" \\", rules, " & ".join(map(latex_text, titles)) + r" \\"]


def sheets_as_csv(sheets: Sequence[Sheet]) -> str:
    """Side by side, and unrounded."""
    records: dict[Titles, dict[str, Any]] = defaultdict(dict)
    titles: dict[str, None] = {}
    names_model = len({sheet.model for sheet in sheets}) > 1
    for sheet in sheets:
        for place, title in enumerate(sheet.titles()[len(sheet.row_keys) :]):
            for row, cells in sheet.rows.items():
                own = {f"{sheet.model} " * names_model + title + end: each for end, each in cells[place].exact.items()}
                records[row] |= own
                titles |= dict.fromkeys(own)
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(map(inert, [*sheets[0].row_keys, *titles]))
    writer.writerows([*map(inert, row), *map(record.get, titles)] for row, record in records.items())
    return text.getvalue()
