"""Read the text out of a file: all of a text file, or the rows of a table."""

import csv
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow
from pyarrow import parquet

from prunelab.core.errors import InputError
from prunelab.core.notes import note
from prunelab.data.columns import USE_CHAT, find_column, has_column, is_chat
from prunelab.data.csv_files import csv_rows
from prunelab.data.decoding import file_kind, text_lines, text_pieces

SEPARATOR = "\n\n"  # between rows and between files, as in the usual WikiText protocol
TEXT_KINDS = {".txt", ".text", ".raw", ".tokens", ".md", ".rst"}
TABLE_KINDS = {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet"}
LONGEST_EXAMPLE = 5_000_000  # characters: over a million tokens. A tokenizer takes a gigabyte for as many.
DEEPEST_ROW = 64


def read_file(path: Path, column: str, encoding: str | None = None) -> Iterator[str]:
    """The file's text in pieces, so that a large one never has to fit in memory."""
    if file_kind(path) in TABLE_KINDS:
        yield from joined(read_rows(path, column, encoding))
        return
    with reading(path):
        yield from text_pieces(path, encoding)


def read_rows(path: Path, column: str, encoding: str | None) -> Iterator[str]:
    rows = located_rows(path, [column], "text_column", encoding)
    cells = (row[find_column(column, list(row), where)] for where, row in rows)
    return texts_in(cells, str(path), column)


def located_rows(
    path: Path, columns: Sequence[str], key: str, encoding: str | None
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row of a table, after where it is.

    A CSV file's header is the first line with one of `columns`. `data.<key>` is the setting that names another.
    """
    kind = file_kind(path)
    if kind not in TABLE_KINDS:
        raise InputError(f"{path} isn't a table. Its name must end in one of {', '.join(sorted(TABLE_KINDS))}.")
    with reading(path):
        if kind == ".parquet":
            yield from numbered(_parquet_rows(path), str(path))
        elif kind in (".csv", ".tsv"):
            yield from numbered(csv_rows(path, columns, key, encoding), str(path))
        else:
            for where, row in _json_rows(path, encoding):
                if not isinstance(row, dict):
                    raise InputError(f'{where} is not a JSON object. Write each row as {{"{columns[0]}": ...}}.')
                yield where, row


def check_example(row: Any, where: str) -> None:
    """Refuse a row that is too long to tokenise whole, or too deep to pass to a template."""
    level, characters = [row], 0
    for _ in range(DEEPEST_ROW + 1):
        characters += sum(len(value) for value in level if isinstance(value, str))
        holders = (
            value.values() if isinstance(value, Mapping) else value
            for value in level
            if isinstance(value, Mapping | list | tuple)
        )
        level = list(chain.from_iterable(holders))
        if not level:
            break
    else:
        raise InputError(f"{where} is nested more than {DEEPEST_ROW} deep. Fix it, or remove it.")
    if characters > LONGEST_EXAMPLE:
        raise InputError(
            f"{where} has {characters:,} characters, and an example may have {LONGEST_EXAMPLE:,}. Split it."
        )


def numbered(rows: Iterable[Any], where: str) -> Iterator[tuple[str, Any]]:
    return ((f"Row {number} of {where}", row) for number, row in enumerate(rows, start=1))


def text_in(row: Mapping[str, Any], column: str, where: str, key: str) -> str:
    """A dot in `column` reaches into a nested row, as in translation.en."""
    if "." in column and not has_column(column, list(row)):
        outer, _, column = column.partition(".")
        row = inner if isinstance(inner := row[find_column(outer, list(row), where, key)], Mapping) else {}
    cell = row[find_column(column, list(row), where, key)]
    if not isinstance(cell, str):
        raise InputError(f"{where} has {cell!r:.40} for {column}, which isn't text. Fix it, or remove it.")
    return cell.replace("\r\n", "\n").encode(errors="replace").decode()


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
            advice = USE_CHAT if is_chat([column]) else "Set data.text_column."
            raise InputError(f"In row {number} of {where}, {column!r} is {cell!r:.40}, not text. {advice}")
        else:
            yield cell.replace("\r\n", "\n")
    if nulls:
        note(f"Skipped {nulls} rows of {where} whose {column!r} is null.")


def class_names_in(path: Path, column: str) -> list[str]:
    """What a Parquet file that the datasets library wrote calls a column's numbers."""
    if file_kind(path) != ".parquet":
        return []
    import datasets

    with reading(path):
        features = datasets.Features.from_arrow_schema(parquet.read_schema(path))
    return getattr(features[find_column(column, list(features), str(path), "label_column")], "names", [])


def _parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    with parquet.ParquetFile(path) as table:
        for batch in table.iter_batches(batch_size=1024):
            yield from batch.to_pylist()


def _json_rows(path: Path, encoding: str | None) -> Iterator[tuple[str, Any]]:
    lines = text_lines(path, encoding)
    for number, line in enumerate(lines, start=1):
        try:
            if file_kind(path) == ".json" and line.lstrip().startswith("["):
                rows = json.loads(line + "".join(lines))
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
        except RecursionError:
            raise InputError(f"Line {number} of {path} is nested more than {DEEPEST_ROW} deep. Fix it.") from None
        except InputError:
            raise
        except ValueError as error:  # a number with thousands of digits
            raise InputError(f"Line {number} of {path} can't be read: {str(error).partition(';')[0]}.") from None
