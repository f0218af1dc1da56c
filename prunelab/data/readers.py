"""Read the text out of a file: all of a text file, or the rows of a table."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

import pyarrow
from pyarrow import parquet

from prunelab.core.errors import InputError
from prunelab.core.notes import note
from prunelab.data.decoding import file_kind, open_text

SEPARATOR = "\n\n"  # between rows and between files, as in the usual WikiText protocol
TEXT_KINDS = {".txt", ".text", ".raw", ".tokens", ".md", ".rst"}
TABLE_KINDS = {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet"}
CHAT_SHAPES: tuple[tuple[str, ...], ...] = (
    ("messages",),
    ("conversations",),
    ("prompt", "completion"),
    ("instruction", "output"),
)
CHAT_SHAPES += (("prompt", "response"), ("instruction", "response"), ("question", "answer"))
_USE_CHAT = "These rows are conversations or instructions: use --data=ChatData, which reads them whole."
_QUOTED = re.compile(r'"([^"]|"")*"')
_HEADER_SEARCH_LINES = 20
_LONGEST_CELL = 2**31 - 1


def read_file(path: Path, column: str) -> Iterator[str]:
    """The file's text in pieces, so that a large one never has to fit in memory."""
    if file_kind(path) in TABLE_KINDS:
        yield from joined(read_rows(path, column))
        return
    with reading(path), open_text(path) as text:
        while piece := text.read(2**20):
            yield piece


def read_rows(path: Path, column: str) -> Iterator[str]:
    cells = (row[find_column(column, list(row), str(path))] for row in read_table(path, column))
    return texts_in(cells, str(path), column)


def read_table(path: Path, column: str, key: str = "text_column") -> Iterator[dict[str, Any]]:
    """The rows of a table that has `column`, which `data.<key>` names."""
    kind = file_kind(path)
    if kind not in TABLE_KINDS:
        raise InputError(f"{path} isn't a table. Its name must end in one of {', '.join(sorted(TABLE_KINDS))}.")
    with reading(path):
        if kind == ".parquet":
            yield from _parquet_rows(path, column, key)
        elif kind in (".csv", ".tsv"):
            yield from _csv_rows(path, column, key)
        else:
            for where, row in _json_rows(path):
                if not isinstance(row, dict):
                    raise InputError(f'{where} is not a JSON object. Write each row as {{"{column}": "..."}}.')
                find_column(column, list(row), where, key)
                yield row


def located_rows(path: Path, columns: Sequence[str], key: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row of a table, after where it is. A CSV file's header is the first line with one of `columns`."""
    if (kind := file_kind(path)) not in TABLE_KINDS:
        raise InputError(f"{path} isn't a table. Its name must end in one of {', '.join(sorted(TABLE_KINDS))}.")
    with reading(path):
        if kind == ".parquet":
            yield from numbered(_parquet_rows(path, None, key), str(path))
        elif kind in (".csv", ".tsv"):
            with open_text(path) as text:
                cells = re.split(r'[,;|"\t\n]', "".join(islice(text, _HEADER_SEARCH_LINES)))
            column = next((column for cell in cells for column in columns if _same_name(cell, column)), columns[0])
            yield from numbered(_csv_rows(path, column, key), str(path))
        else:
            for where, row in _json_rows(path):
                if not isinstance(row, dict):
                    raise InputError(f'{where} is not a JSON object. Write each row as {{"{columns[0]}": ...}}.')
                yield where, row


def numbered(rows: Iterable[Any], where: str) -> Iterator[tuple[str, Any]]:
    return ((f"Row {number} of {where}", row) for number, row in enumerate(rows, start=1))


def text_in(row: Mapping[str, Any], column: str, where: str, key: str) -> str:
    """A dot in `column` reaches into a nested row, as in translation.en."""
    if "." in column and not has_column(column, list(row)):
        outer, _, column = column.partition(".")
        row = inner if isinstance(inner := row[find_column(outer, list(row), where, key)], Mapping) else {}
    if not isinstance(cell := row[find_column(column, list(row), where, key)], str):
        raise InputError(f"{where} has {cell!r:.40} for {column}, which isn't text. Fix it, or remove it.")
    return cell.replace("\r\n", "\n").encode(errors="replace").decode()


def is_chat(columns: Sequence[str]) -> bool:
    return any(all(has_column(name, columns) for name in shape) for shape in CHAT_SHAPES)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, UnicodeError, csv.Error, pyarrow.ArrowException) as error:
        raise InputError(f"{path} can't be read: {error}.") from error


def joined(documents: Iterable[str]) -> Iterator[str]:
    return (SEPARATOR * bool(index) + document for index, document in enumerate(documents))


def texts_in(cells: Iterable[Any], where: str, column: str) -> Iterator[str]:
    nulls = 0
    for number, cell in enumerate(cells, start=1):
        if cell is None:
            nulls += 1
        elif not isinstance(cell, str):
            advice = _USE_CHAT if is_chat([column]) else "Set data.text_column."
            raise InputError(f"In row {number} of {where}, {column!r} is {cell!r:.40}, not text. {advice}")
        else:
            yield cell.replace("\r\n", "\n")
    if nulls:
        note(f"Skipped {nulls} rows of {where} whose {column!r} is null.")


def find_column(column: str, present: Sequence[str], where: str, key: str = "text_column") -> str:
    """The column's name as the table spells it."""
    if present.count(column) == 1:
        return column
    if len(alike := [name for name in present if _same_name(name, column)]) == 1:
        return alike[0]
    if alike:
        raise InputError(f"{where} has {len(alike)} columns called {column!r}. Rename all but the one to use.")
    if key == "label_column" and len(present) == 1:
        raise InputError(f"{where} has no column {column!r}, but only {present[0]}. For unlabelled text, use TextData.")
    if key == "text_column" and is_chat(present):
        raise InputError(
            f"{where} has no column {column!r}. {_USE_CHAT} "
            f"For one column alone, set data.text_column to one of: {', '.join(present):.200}."
        )
    raise InputError(
        f"{where} has no column {column!r}. Set data.{key} to one of: {', '.join(map(str, present)):.200}."
    )


def has_column(column: str, present: Sequence[str]) -> bool:
    return any(_same_name(name, column) for name in present)


def _same_name(name: str, column: str) -> bool:
    return name.strip().casefold() == column.casefold()


def _parquet_rows(path: Path, column: str | None, key: str) -> Iterator[dict[str, Any]]:
    with parquet.ParquetFile(path) as table:
        if column:
            find_column(column, table.schema_arrow.names, str(path), key)
        for batch in table.iter_batches(batch_size=1024):
            yield from batch.to_pylist()


def _json_rows(path: Path) -> Iterator[tuple[str, Any]]:
    with open_text(path) as text:
        for number, line in enumerate(text, start=1):
            try:
                if file_kind(path) == ".json" and line.lstrip().startswith("["):
                    rows = json.loads(line + text.read())
                    yield from ((f"Item {index} of {path}", row) for index, row in enumerate(rows, start=1))
                elif line.strip():
                    yield f"Line {number} of {path}", json.loads(line)
            except json.JSONDecodeError as error:
                if line.strip() == "{":
                    raise InputError(
                        f"{path} is one JSON object, but it must be a list of rows, or a row to a line."
                    ) from error
                faulty = number + error.doc[: error.pos].rstrip().count("\n")
                raise InputError(f"Line {faulty} of {path} isn't valid JSON: {error.msg}.") from error


def _csv_rows(path: Path, column: str, key: str) -> Iterator[dict[str, str]]:
    csv.field_size_limit(_LONGEST_CELL)
    with open_text(path) as text:
        top = list(islice(text, _HEADER_SEARCH_LINES))
        skipped, delimiter = _find_header(top, column, path, key)
        bare = delimiter == "\t" and _has_bare_quotes(path, skipped)
        options: dict[str, Any] = {"quoting": csv.QUOTE_NONE} if bare else {"strict": True}
        options["skipinitialspace"] = f'{delimiter} "' in top[skipped]  # "text", "label"
        rows = csv.reader(chain(top[skipped:], text), delimiter=delimiter, **options)
        header = next(rows)
        # Equal names would fall together in a row's dict, and find_column has to see them all.
        header = [name + " " * (place + 1) * (header.count(name) > 1) for place, name in enumerate(header)]
        index = header.index(find_column(column, header, str(path), key))
        for row in rows:
            if not any(cell.strip() for cell in row):
                continue
            if len(row) <= index or any(row[len(header) :]):
                raise InputError(
                    f"Line {skipped + rows.line_num} of {path} has {len(row)} cells, but the header has {len(header)}. "
                    f"Put quotes around text that contains {delimiter!r}."
                )
            yield dict(zip(header, chain(row, repeat("")), strict=False))


def _has_bare_quotes(path: Path, skipped: int) -> bool:
    """Whether tab-separated text is a row to a line with quotes as ordinary characters, as in the GLUE files."""
    with open_text(path) as text:
        rows = (line.rstrip("\n").split("\t") for line in islice(text, skipped, None) if line.strip())
        width, bare = len(next(rows)), False
        for cells in rows:
            if len(cells) != width:
                return False
            bare = bare or any(cell.startswith('"') and not _QUOTED.fullmatch(cell) for cell in cells)
    return bare and width > 1


def _find_header(lines: list[str], column: str, path: Path, key: str) -> tuple[int, str]:
    """How many lines stand above the header, and the delimiter that shows the column in it."""
    delimiters = "\t,;|" if file_kind(path) == ".tsv" else ",;\t|"
    for number, line in enumerate(lines):
        for delimiter in delimiters:
            if has_column(column, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])):
                if any(above.strip() for above in lines[:number]):
                    note(f"Skipped {number} lines above the header of {path}.")
                return number, delimiter
    first = next((line.strip() for line in lines if line.strip()), "")
    if key == "label_column" and not set(first) & set(delimiters):
        raise InputError(f"{path} has no column {column!r}, but only {first:.200}. For unlabelled text, use TextData.")
    advice = f"Set data.{key}." if key else "Name its columns prompt and completion."
    raise InputError(f"{path} has no column {column!r}; it starts with {first!r:.200}. {advice}")
