"""Messages, progress bars and a stopwatch for the long stages."""

import os
import sys
import time
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from typing import Any

import torch
from tqdm.auto import tqdm

from prunelab.core.errors import printable

_SECONDS_BETWEEN_LINES = 60


def is_first_process() -> bool:
    """Of a run's. It alone speaks."""
    return not any(int(os.environ.get(name) or 0) for name in ("RANK", "LOCAL_RANK", "NODE_RANK"))


def say(message: str) -> None:
    if is_first_process():
        tqdm.write(printable(message), file=sys.stderr)


def progress_bar(
    description: str, unit: str, items: Iterable[Any], total: int | None = None, *, shown: bool
) -> Iterable[Any]:
    """A bar that stays out of the way of stages that end at once. Off a terminal, plain lines."""
    if shown and not sys.stderr.isatty():
        return PlainProgress(
            description, unit, len(items) if total is None and isinstance(items, Sized) else total
        ).over(items)
    return tqdm(items, desc=description, unit=unit, total=total, disable=not shown, delay=0.5, mininterval=0.5)


class PlainProgress:
    """For a log file: a line each minute at most, and one at the end."""

    def __init__(self, description: str, unit: str, total: int | None, done: int = 0) -> None:
        self._description, self._unit, self._total = description, unit, total
        self._first = self._done = done
        self._began = self._spoke = time.monotonic()

    def over(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            yield item
            self.advance(1)
        self.finish()

    def advance(self, count: int) -> None:
        self.reach(self._done + count)

    def reach(self, done: int, remark: str = "") -> None:
        self._done, now = done, time.monotonic()
        if now - self._spoke >= _SECONDS_BETWEEN_LINES and done not in (self._first, self._total):
            left = self._total and (now - self._began) * (self._total - done) / (done - self._first)
            self._say(f"{remark}{f', {tqdm.format_interval(left)} left' if left else ''}")
            self._spoke = now

    def finish(self, remark: str = "") -> None:
        seconds = time.monotonic() - self._began
        if seconds >= 0.5:
            self._say(f"{remark}, done in {tqdm.format_interval(round(seconds))}")

    def _say(self, rest: str) -> None:
        say(f"{self._description}: {self._unit} {self._done}{f' of {self._total}' if self._total else ''}{rest}")


class PlainBar:
    """Stands in for a library's tqdm. It writes plain lines for a bar that has a title and is updated by hand."""

    def __init__(self, items: Iterable[Any] = (), total: int | None = None, desc: str = "", **options: Any) -> None:
        self._items = items
        self._lines = PlainProgress(desc, "item", total) if desc and total and not options.get("disable") else None

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)

    def update(self, n: int = 1) -> None:
        if self._lines:
            self._lines.advance(n)

    def close(self) -> None:
        if self._lines:
            self._lines.finish()


@contextmanager
def timing(seconds: dict[str, float], stage: str) -> Iterator[None]:
    """Add the time taken to `seconds[stage]`. Time spent in a nested stage counts there alone."""
    start, counted = time.perf_counter(), sum(seconds.values())
    try:
        yield
    finally:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        nested = sum(seconds.values()) - counted
        seconds[stage] = seconds.get(stage, 0.0) + time.perf_counter() - start - nested
