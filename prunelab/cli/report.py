"""prunelab report: compare runs."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from prunelab.cli.summary import print_columns
from prunelab.core.errors import InputError, printable
from prunelab.core.files import atomic
from prunelab.study.comparison import compare, find_runs
from prunelab.study.figures import draw_comparisons
from prunelab.study.tables import as_csv, as_latex, as_markdown, caption, cells

_TABLES = {".md": as_markdown, ".csv": as_csv, ".tex": as_latex}
_FIGURES = (".png", ".pdf")


def run(command: str, description: str, args: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(f"prunelab {command}", description=description)
    parser.add_argument("runs", type=Path, nargs="+", help="runs, or folders with runs in them, such as a sweep's")
    parser.add_argument("--metric", help="by default, perplexity or accuracy")
    parser.add_argument(
        "--output",
        type=Path,
        nargs="+",
        action="extend",
        default=[],
        help="files ending in .md, .csv, .tex, .png or .pdf",
    )
    parser.add_argument(
        "--labels", nargs="+", default=[], metavar="TEXT", help="your name for each of the runs or folders"
    )
    parser.add_argument("--log", nargs="+", choices=["x", "y"], default=[], help="the figures' logarithmic axes")
    options = parser.parse_args(args)
    if options.labels and len(options.labels) != len(options.runs):
        raise InputError(
            f"--labels has {len(options.labels)} names for {len(options.runs)} folders. Give one for each."
        )
    if options.log and not any(path.suffix.lower() in _FIGURES for path in options.output):
        raise InputError("--log is for a figure, and --output names none. Add one, such as figure.pdf.")
    for path in options.output:
        if path.suffix.lower() not in (*_TABLES, *_FIGURES) or path.is_dir():
            raise InputError(f"--output has {path}, but each must be a file ending in .md, .csv, .tex, .png or .pdf.")
    comparisons = compare(find_runs(options.runs, options.labels), options.metric)
    if len(comparisons) > 1:
        print(f"These runs were scored under {len(comparisons)} protocols, so each has a table of its own.")
    for comparison in comparisons:
        titles, *rows = cells(comparison)
        print_columns(titles, rows)
        print(printable(caption(comparison)))
    for path in options.output:
        if path.suffix.lower() in _FIGURES:
            draw_comparisons(comparisons, path, options.log)
        else:
            with atomic(path) as partial:
                partial.write_text(_TABLES[path.suffix.lower()](comparisons), encoding="utf-8")
        print(f"Wrote {path}")
