"""prunelab report: compare runs."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from prunelab.cli.config_files import read_yaml
from prunelab.cli.summary import print_columns
from prunelab.core.errors import InputError, printable
from prunelab.core.files import atomic
from prunelab.runs.folder import RunFolder
from prunelab.runs.result import RunResult
from prunelab.study.comparison import Comparison, compare, find_runs, trainings_of
from prunelab.study.entries import COSTS, Entry
from prunelab.study.figures import draw_comparisons
from prunelab.study.pivot import pivots
from prunelab.study.pivot_tables import (
    DENSE,
    Sheet,
    check_against,
    differences_sheet,
    figures_sheet,
    sheets_as_csv,
    sheets_as_latex,
    sheets_as_markdown,
)
from prunelab.study.tables import as_csv, as_latex, as_markdown, caption, cells

_TABLES = {".md": as_markdown, ".csv": as_csv, ".tex": as_latex}
_SHEETS = {".md": sheets_as_markdown, ".csv": sheets_as_csv, ".tex": sheets_as_latex}
_FIGURES = (".png", ".pdf")

_Report = tuple[list[Comparison], Callable[[str], str]]  # what to draw, and the tables' text for a file's ending


def run(command: str, description: str, args: Sequence[str]) -> None:
    options = _options(command, description, args)
    runs = find_runs(options.runs, options.labels)
    is_pivot = options.rows or options.columns or options.against
    comparisons, tables = _pivot_report(runs, options) if is_pivot else _plain_report(runs, options)
    for path in options.output:
        kind = path.suffix.lower()
        if kind in _FIGURES:
            draw_comparisons(comparisons, path, options.log)
        else:
            with atomic(path) as partial:
                partial.write_text(tables(kind), encoding="utf-8")
        print(f"Wrote {path}")


def _plain_report(runs: dict[Path, RunResult], options: argparse.Namespace) -> _Report:
    if len(options.metric) > 1:
        raise InputError("Several metrics need a table with --rows, such as --rows pruning.method.")
    comparisons = compare(runs.values(), next(iter(options.metric), None))
    if len(comparisons) > 1:
        print(f"These runs were scored under {len(comparisons)} protocols, so each has a table of its own.")
    for comparison in comparisons:
        titles, *rows = cells(comparison)
        print_columns(titles, rows)
        print(printable(caption(comparison)))
    if sum(len(comparison.rows) for comparison in comparisons) == 2:
        _print_sheets(_pair(runs, options))
    return comparisons, lambda kind: _TABLES[kind](comparisons)


def _pivot_report(runs: dict[Path, RunResult], options: argparse.Namespace) -> _Report:
    draws = any(path.suffix.lower() in _FIGURES for path in options.output)
    drawn = next((metric for metric in options.metric if metric not in COSTS), None)
    comparisons = compare(runs.values(), drawn) if draws else []
    sheets = _sheets(runs, options)
    _print_sheets(sheets)
    return comparisons, lambda kind: _SHEETS[kind](sheets)


def _print_sheets(sheets: Sequence[Sheet]) -> None:
    for sheet in sheets:
        print_columns(sheet.titles(), [[*row, *(cell.text for cell in own)] for row, own in sheet.rows.items()])
        print(printable(sheet.caption))


def _entries(runs: dict[Path, RunResult]) -> list[Entry]:
    configs = {path: RunFolder(path).config for path in runs}
    return [
        Entry(training, read_yaml(configs[path]) if configs[path].is_file() else {})
        for path, result in runs.items()
        for training in trainings_of(result)
    ]


def _sheets(runs: dict[Path, RunResult], options: argparse.Namespace) -> list[Sheet]:
    rows, columns = ([key.replace(".init_args", "") for key in keys] for keys in (options.rows, options.columns))
    found = pivots(_entries(runs), rows or ["label" if options.labels else "pruning.method"], columns, options.metric)
    sheets = [figures_sheet(pivot) for pivot in found if pivot.columns]
    if not sheets:
        raise InputError(f"These runs took their stages from others, so they have no {options.metric[0]} of their own.")
    if not options.against:
        return sheets
    check_against(found, options.against)
    differences = list(filter(None, (differences_sheet(pivot, options.against) for pivot in found)))
    if not differences:
        raise InputError(
            "--against needs a language model's loss or perplexity, and another row scored on the same windows."
        )
    return sheets + differences


def _pair(runs: dict[Path, RunResult], options: argparse.Namespace) -> list[Sheet]:
    """Whoever compares two runs wants to know if they really differ."""
    entries = [entry for entry in _entries(runs) if entry.result.window_losses]
    found = pivots(entries, ["label" if options.labels else "pruning.method"], [], options.metric) if entries else []
    bases = [", ".join(pivot.rows[0]) if pivot.rows[1:] else DENSE for pivot in found]
    return list(filter(None, map(differences_sheet, found, bases)))


def _options(command: str, description: str, args: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(f"prunelab {command}", description=description)
    several: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    parser.add_argument("runs", type=Path, nargs="+", help="runs, or folders with runs in them, such as a sweep's")
    parser.add_argument("--rows", metavar="KEY", help="the settings down the side, such as pruning.method", **several)
    parser.add_argument("--columns", metavar="KEY", help="those across the top, such as pruning.sparsity", **several)
    parser.add_argument(
        "--metric",
        action="append",
        default=[],
        help="by default, perplexity or accuracy. With --rows, it may be repeated, and may be seconds or peak_memory",
    )
    parser.add_argument("--against", metavar="ROW", help="add each row's difference from this one, with its interval")
    parser.add_argument("--output", type=Path, help="files ending in .md, .csv, .tex, .png or .pdf", **several)
    parser.add_argument("--labels", metavar="TEXT", help="your name for each of the runs or folders", **several)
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
    options.metric = list(dict.fromkeys(options.metric))
    return options
