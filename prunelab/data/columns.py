"""Find a table's columns by name, whatever their letter case."""

from collections.abc import Sequence

from prunelab.core.errors import InputError

CHAT_SHAPES: tuple[tuple[str, ...], ...] = (
    ("messages",),
    ("conversations",),
    ("prompt", "completion"),
    ("instruction", "output"),
    ("prompt", "response"),
    ("instruction", "response"),
    ("question", "answer"),
)
USE_CHAT = "These rows are conversations or instructions: use --data=ChatData, which reads them whole."


def find_column(column: str, present: Sequence[str], where: str, key: str = "text_column") -> str:
    """The column's name as the table spells it."""
    if present.count(column) == 1:
        return column
    alike = [name for name in present if _same_name(name, column)]
    if len(alike) == 1:
        return alike[0]
    if alike:
        raise InputError(f"{where} has {len(alike)} columns called {column!r}. Rename all but the one to use.")
    if key == "label_column" and len(present) == 1:
        raise InputError(f"{where} has no column {column!r}, but only {present[0]}. For unlabelled text, use TextData.")
    if key == "text_column" and is_chat(present):
        raise InputError(
            f"{where} has no column {column!r}. {USE_CHAT} "
            f"For one column alone, set data.text_column to one of: {', '.join(present):.200}."
        )
    raise InputError(
        f"{where} has no column {column!r}. Set data.{key} to one of: {', '.join(map(str, present)):.200}."
    )


def has_column(column: str, present: Sequence[str]) -> bool:
    return any(_same_name(name, column) for name in present)


def is_chat(columns: Sequence[str]) -> bool:
    return any(all(has_column(name, columns) for name in shape) for shape in CHAT_SHAPES)


def _same_name(name: str, column: str) -> bool:
    return name.strip().casefold() == column.casefold()
