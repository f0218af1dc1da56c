"""lm-eval has no setting for its progress bars."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from prunelab.compat.overrides import overridden
from prunelab.core.progress import PlainProgress


class _PlainBar:
    """As much of tqdm as lm-eval uses. It shows only the bars that have a title, which are those of the scoring."""

    def __init__(self, items: Iterable[Any] = (), total: int | None = None, desc: str = "", **options: Any) -> None:
        self._items, self._done = items, 0
        self._lines = PlainProgress(desc, "request", total) if desc and total and not options.get("disable") else None

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)

    def update(self, n: int = 1) -> None:
        self._done += n
        if self._lines:
            self._lines.reach(self._done)

    def close(self) -> None:
        if self._lines:
            self._lines.finish()


def plain_progress() -> AbstractContextManager[Any]:
    """Off a terminal, plain lines in place of the bars."""
    names = () if sys.stderr.isatty() else ("api.task", "api.model", "models.huggingface")
    modules = (sys.modules.get(f"lm_eval.{name}") for name in names)
    return overridden("tqdm", [(module, _PlainBar) for module in modules if hasattr(module, "tqdm")])
