"""Take a batch's gradient a few samples at a time, and fewer when memory runs short."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

from torch import Tensor

from prunelab.core.precision import is_out_of_memory
from prunelab.models.batches import divisible, leading, sample_count, sliced

Losses = dict[str, Tensor]


@dataclass
class MicroBatches:
    """Splitting inside the step leaves Lightning's count of batches, and so every schedule, as it is.

    Attributes:
        least: No part is smaller, unless the batch is.
        share: How much of each batch is used.
        pressure: Asked after each forward pass, near the peak. It names the trouble, if there is any.
        on_shrink: Told why the size has just halved.
    """

    size: int
    least: int = 1
    bf16: bool = False
    share: float = 1.0
    pressure: Callable[[], str | None] = lambda: None
    on_shrink: Callable[[str], None] = lambda reason: None
    _window: list[Any] = field(default_factory=list)  # the batches whose gradients wait for the optimizer

    def begin_window(self) -> None:
        self._window = []

    def accumulate(
        self,
        batch: Any,
        losses_of: Callable[[Any], Losses],
        rows_of: Callable[[Any], int],
        backward: Callable[[Tensor], None],
        zero_gradients: Callable[[], None],
    ) -> Losses:
        """Add the gradient of the batch's mean loss. `rows_of` counts what a part's loss is the mean over."""
        batch = leading(batch, math.ceil(self.share * sample_count(batch)))
        self._window.append(batch)
        pending = [batch]
        while True:
            try:
                return [self._one(each, losses_of, rows_of, backward) for each in pending][-1]
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error) or not self._shrink("an out-of-memory error"):
                    raise
            zero_gradients()  # a backward pass that broke off has added a part of its gradient
            pending = self._window

    def _one(
        self,
        batch: Any,
        losses_of: Callable[[Any], Losses],
        rows_of: Callable[[Any], int],
        backward: Callable[[Tensor], None],
    ) -> Losses:
        totals: dict[str, Any] = defaultdict(float)
        waiting = [(part, rows_of(part)) for part in self._parts(batch)]
        total = sum(rows for _, rows in waiting)
        while waiting:
            part, rows = waiting.pop(0)
            share = rows / max(1, total)
            if not share:
                continue
            losses = losses_of(part)
            reason = self.pressure()
            backward(losses["loss"] * share)
            for name, value in losses.items():
                totals[name] += value.detach() * share
            if reason and self._shrink(reason):
                waiting = [(part, rows_of(part)) for larger, _ in waiting for part in self._parts(larger)]
        return dict(totals)

    def _parts(self, batch: Any) -> list[Any]:
        """Even ones, so that none is too small."""
        if not divisible(batch):
            return [batch]
        count = sample_count(batch)
        parts = max(1, min(math.ceil(count / self.size), count // self.least))
        sizes = [count // parts + (index < count % parts) for index in range(parts)]
        return [sliced(batch, start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]

    def _shrink(self, reason: str) -> bool:
        if self.size <= self.least:
            return False
        self.size = max(self.least, self.size // 2)
        self.on_shrink(reason)
        return True
