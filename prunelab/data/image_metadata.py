"""The hub's layout for images: a table beside them, with each one's `file_name` and label."""

from pathlib import Path, PureWindowsPath
from typing import Any

from prunelab.core.errors import InputError, some
from prunelab.core.notes import note
from prunelab.data.classes import label_name
from prunelab.data.columns import find_column, has_column
from prunelab.data.readers import located_rows

USUAL_LABEL_COLUMN = "label"
_FILE_COLUMN = "file_name"
_LIKE_LABELS = ("labels", "class", "class_name", "class_id", "category", "target")  # folders mustn't win over these
_NAMES = ("metadata.csv", "metadata.tsv", "metadata.jsonl", "metadata.parquet")


def metadata_in(folder: Path) -> Path | None:
    tables = sorted(file for file in folder.iterdir() if file.name.lower() in _NAMES)
    if len(tables) > 1:
        raise InputError(f"{folder} has both {tables[0].name} and {tables[1].name}. Remove one.")
    return tables[0] if tables else None


def names_files(table: Path, encoding: str | None) -> bool:
    try:
        _, row = next(located_rows(table, [_FILE_COLUMN], "", encoding), ("", {}))
    except InputError:
        return False
    return has_column(_FILE_COLUMN, list(row))


def listed_images(table: Path, label_column: str, encoding: str | None) -> dict[Path, Any]:
    """Each file's label. They are all None if the table has no labels."""
    labels: dict[Path, Any] = {}
    for where, row in located_rows(table, [_FILE_COLUMN], "", encoding):
        if not has_column(_FILE_COLUMN, list(row)):
            raise InputError(f"{where} has no {_FILE_COLUMN}, which says what image it is about.")
        name = str(row[find_column(_FILE_COLUMN, list(row), where)]).strip()
        relative = PureWindowsPath(name)  # which takes either kind of slash
        if relative.anchor or ".." in relative.parts:
            raise InputError(f"{where} names {name!r:.200}, which is outside its folder. Move the image there.")
        file = table.parent.joinpath(*relative.parts)
        if not file.is_file():
            raise InputError(f"{where} names {name!r:.200}, but there is no such file. Fix the row, or remove it.")
        label = None
        if label_column != USUAL_LABEL_COLUMN or has_column(label_column, list(row)):
            label = row[find_column(label_column, list(row), where, "label_column")]
            if isinstance(label, list | dict):
                raise InputError(f"{where} has several labels, but each image must have one class.")
        elif not labels and len(row) > 1:
            others = [column for column in row if not has_column(_FILE_COLUMN, [column])]
            for column in (column for column in others if has_column(column.strip(), _LIKE_LABELS)):
                raise InputError(f"{table} has {column!r}, but no `label`. Set data.label_column to it, or rename it.")
            note(f"{table} has no column `label`. If one of {some(others)} has the classes, set data.label_column")
        if label_name(labels.setdefault(file, label)) != label_name(label):
            raise InputError(f"{where} gives {name} another label than an earlier row does. Remove one of them.")
    is_labelled = any(label_name(label) for label in labels.values())
    return labels if is_labelled else dict.fromkeys(labels)
