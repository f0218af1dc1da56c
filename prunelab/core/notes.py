"""The one way to report a skip or a fallback."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

from prunelab.core.errors import PrunelabWarning, printable, some
from prunelab.core.secrets import redacted

Notes = dict[str, list[str]]  # each message, with the layers that it applies to

_keepers: ContextVar[tuple[Notes, ...]] = ContextVar("keepers", default=())  # the first has what was warned of
_waiting: ContextVar[Notes | None] = ContextVar("waiting", default=None)


def note(message: str, *layers: str) -> None:
    """Warn once with a PrunelabWarning, and keep the message in the pruning's report and the run's result."""
    message, waiting = redacted(message.removesuffix(".")), _waiting.get()
    keepers = _keepers.get() if waiting is None else (waiting,)
    is_new = not keepers or message not in keepers[0]
    for notes in keepers:
        notes[message] = list(dict.fromkeys([*notes.get(message, ()), *layers]))
    if is_new and waiting is None:
        warnings.warn(describe_note(message, layers), PrunelabWarning, stacklevel=2)


def withdraw(message: str) -> None:
    for notes in _keepers.get():
        notes.pop(message, None)


def describe_note(message: str, layers: Sequence[str]) -> str:
    return printable(f"{message} ({some(layers, 2)})." if layers else f"{message}.")


def kept_in(notes: Notes) -> AbstractContextManager[None]:
    return _set(_keepers, (*(_keepers.get() or [{}]), notes))


def unreported() -> AbstractContextManager[None]:
    """For a rehearsal, whose notes the real thing will make again."""
    return _set(_waiting, {})


@contextmanager
def reported_together() -> Iterator[Notes]:
    """One warning for each message at the end, in place of one for each layer."""
    waiting: Notes = {}
    with _set(_waiting, waiting):
        yield waiting
    for message, layers in waiting.items():
        note(message, *layers)


@contextmanager
def _set(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
