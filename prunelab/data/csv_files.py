"""The rows of a CSV or TSV file, whatever its separator, and with any title above its header skipped."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

from prunelab.core.errors import InputError
from prunelab.core.notes import note
from prunelab.data.columns import find_column, has_column
from prunelab.data.decoding import LONGEST_LINE, file_kind, text_lines

HEADER_SEARCH_LINES = 20
_COLUMN_NAME = re.compile(r"[^\W\d]\S*( \S+)?")  # a word or two, where a row would have a sentence or a number
_QUOTED = re.compile(r'"([^"]|"")*"')


def csv_rows(path: Path, columns: Sequence[str], key: str, encoding: str | None) -> Iterator[dict[str, str]]:
    """The header is the first line with one of `columns`."""
    csv.field_size_limit(LONGEST_LINE)
    lines = text_lines(path, encoding)
    top = list(islice(lines, HEADER_SEARCH_LINES))
    skipped, delimiter, column = _find_header(top, columns, path, key)
    bare = delimiter == "\t" and _has_bare_quotes(islice(text_lines(path, encoding), skipped, None))
    options: dict[str, Any] = {"quoting": csv.QUOTE_NONE} if bare else {"strict": True}
    options["skipinitialspace"] = f'{delimiter} "' in top[skipped]  # "text", "label"
    rows = csv.reader(chain(top[skipped:], lines), delimiter=delimiter, **options)
    header = next(rows)
    # Equal names would fall together in a row's dict, and find_column has to see them all.
    header = [name + " " * (place + 1) * (header.count(name) > 1) for place, name in enumerate(header)]
    index = header.index(find_column(column, header, str(path), key))
    for row in rows:
        if not any(cell.strip() for cell in row):
            continue
        if len(row) <= index or any(cell.strip() for cell in row[len(header) :]):
            raise InputError(
                f"Line {skipped + rows.line_num} of {path} has {len(row)} cells, but the header has {len(header)}. "
                f"Put quotes around text that contains {delimiter!r}."
            )
        if delimiter == "\t" and any(_swallows_rows(cell, len(header)) for cell in row):
            raise InputError(
                f"A quote that ends on line {skipped + rows.line_num} of {path} spans several rows. If quotes are "
                f"ordinary characters there, give every line {len(header)} cells. Otherwise save it as CSV."
            )
        yield dict(zip(header, chain(row, repeat("")), strict=False))


def header_of(path: Path, usual: Sequence[str], encoding: str | None) -> list[str]:
    """Where a table's columns may have any names: the first line that fills most of them, or that has a usual one."""
    csv.field_size_limit(LONGEST_LINE)
    lines = list(islice(text_lines(path, encoding), 2 * HEADER_SEARCH_LINES))

    def split_by(delimiter: str) -> list[list[str]]:
        rows = [row for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True) if "".join(row).strip()]
        width = Counter(map(len, rows)).most_common(1)[0][0] if rows else 0
        return [row for row in rows if len(row) == width]

    tables = [split_by(delimiter) for delimiter in _delimiters(path)]
    wide = [rows for rows in tables if rows and len(rows[0]) > 1]
    for row in max(wide or tables, key=len):
        names = [cell.strip() for cell in row if cell.strip()]
        if 2 * len(names) > len(row) or any(has_column(name, names) for name in usual):
            if all(_COLUMN_NAME.fullmatch(name) for name in names):
                return names
            if len(row) > 1:  # above a single column, it may be a title
                break
    raise InputError(f"{path} has no header. Name its columns in a first line, such as sentence1,sentence2,score.")


def _delimiters(path: Path) -> str:
    return "\t,;|" if file_kind(path) == ".tsv" else ",;\t|"


def _swallows_rows(cell: str, width: int) -> bool:
    """Text may have tabs and line breaks, but a cell that a stray quote opened has a tab for each further column."""
    return "\n" in cell and 0 < width - 1 <= cell.count("\t")


def _has_bare_quotes(lines: Iterable[str]) -> bool:
    """Whether tab-separated text is a row to a line with quotes as ordinary characters, as in the GLUE files."""
    rows = (line.rstrip("\n").split("\t") for line in lines if line.strip())
    header = next(rows)
    width, bare = max(place for place, name in enumerate(header, start=1) if name.strip()), False
    for cells in rows:
        if len(cells) < width or any(cell.strip() for cell in cells[len(header) :]):
            return False
        bare = bare or any(cell.startswith('"') and not _QUOTED.fullmatch(cell) for cell in cells)
    return bare and width > 1


def _find_header(lines: list[str], columns: Sequence[str], path: Path, key: str) -> tuple[int, str, str]:
    """How many lines stand above the header, the delimiter that shows one of the columns in it, and that column."""
    delimiters = _delimiters(path)
    for number, line in enumerate(lines):
        for delimiter in delimiters:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            for column in (column for column in columns if has_column(column, cells)):
                if any(above.strip() for above in lines[:number]):
                    note(f"Skipped {number} lines above the header of {path}.")
                return number, delimiter, column
    first = next((line.strip() for line in lines if line.strip()), "")
    if not first:
        raise InputError(f"{path} is empty, or begins with {HEADER_SEARCH_LINES} empty lines.")
    if key == "label_column" and not set(first) & set(delimiters):
        raise InputError(
            f"{path} has no column {columns[0]!r}, but only {first:.200}. For unlabelled text, use TextData."
        )
    needed = "Name its columns prompt and completion." if len(columns) > 1 else "Add one."
    advice = f"Set data.{key}." if key else needed
    raise InputError(f"{path} has no column {columns[0]!r}; it starts with {first!r:.200}. {advice}")
