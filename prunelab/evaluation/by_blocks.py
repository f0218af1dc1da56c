"""Evaluate an offloaded network with each block fetched once: many batches pass through it before the next comes."""

from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.core.notes import note
from prunelab.core.precision import FastProducts, is_out_of_memory
from prunelab.evaluation.task import Task
from prunelab.models.batches import main_input, moved, split_by_tokens, tensors_in
from prunelab.models.blocks import find_stacks
from prunelab.models.modes import method_replaced, without_cache
from prunelab.models.store import WeightStore
from prunelab.pruning.calibration.recording import InseparableBlocksError, record_stack

_BATCH_TOKENS = 1024
_TOKENS_AT_ONCE = 2**18  # as many as the papers calibrate on
_LEAST_BATCHES = 3  # the first also runs alone, as a check
_TOLERANCE = 1e-3

Bar = Callable[..., Iterable[Any]]


def in_groups(batches: Iterable[Any]) -> Iterator[list[Any]]:
    """Small batches, as many together as go through a block at once."""
    pieces = split_by_tokens(batches, _BATCH_TOKENS)
    for first in pieces:
        yield [first, *islice(pieces, max(_LEAST_BATCHES, _TOKENS_AT_ONCE // main_input(first).numel()) - 1)]


def with_blocks_run_ahead(
    store: WeightStore, task: Task, groups: Iterable[list[Any]], bar: Bar
) -> Generator[Any, None, None]:
    """Yield the batches on the device. While one is in hand, the blocks only return what they gave for it before."""
    blocks = max(find_stacks(store.network), key=len, default=[])
    for some in groups:
        known = []
        if len(some) >= _LEAST_BATCHES and len(blocks) > 1:
            some[:1] = split_by_tokens(some[:1], _BATCH_TOKENS // 2)  # which halves the cost of the check
            known = _run_ahead(store, task, blocks, some, bar)
        with store.whole():
            if known and not _agrees(store, task, known[0], moved(some[0], store.device)):
                _note_slower("the task needs more of them than the last one's output")
                known = []
            for index, batch in enumerate(some if known else bar("batch", some, total=len(some))):
                with method_replaced("forward", known[index].stand_ins() if known else {}):
                    yield moved(batch, store.device)


class _KnownPass:
    """What a stack gave for one call. Called with anything else, its blocks really run."""

    def __init__(self, blocks: list[nn.Module], entering: Tensor, arguments: Any, layout: Any) -> None:
        self.blocks, self.layout, self.hidden = blocks, layout, entering
        self._given = _marks(entering, arguments)
        self._applies = False

    def stand_ins(self) -> dict[nn.Module, Any]:
        return {block: partial(self._run, block, block.forward) for block in self.blocks}

    def _run(self, block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        hidden, *others = tensors_in((args, kwargs))
        if block is self.blocks[0]:
            given = _marks(hidden, others)
            self._applies = len(given) == len(self._given) and all(map(_close, given, self._given))
            if not self._applies:
                _note_slower("the task calls the network in more than one way")
        if not self._applies:
            return forward(*args, **kwargs)
        hidden = self.hidden.to(hidden.device, copy=True) if block is self.blocks[-1] else hidden
        return hidden if isinstance(self.layout, Tensor) else (hidden, *self.layout[1:])


def _marks(hidden: Tensor, arguments: Any) -> list[Tensor]:
    """Enough to tell one call from another."""
    return [hidden.float().norm(dim=-1), *tensors_in(arguments)]


def _close(one: Tensor, other: Tensor) -> bool:
    """Devices round differently."""
    rounding = max(_TOLERANCE, torch.finfo(one.dtype).eps) if one.is_floating_point() else 0
    return one.shape == other.shape and torch.allclose(
        one.to(other), other, rtol=rounding, atol=rounding * (one.ndim > 2)
    )


def _run_ahead(
    store: WeightStore, task: Task, blocks: list[nn.Module], batches: list[Any], bar: Bar
) -> list[_KnownPass]:
    def begin(network: nn.Module, batch: Any) -> None:
        next(iter(task.predict_in_parts(network, batch)), None)

    with without_cache(store.network), FastProducts():
        try:
            recording = record_stack(store.network, blocks, batches, store.on_disk, begin)
        except InseparableBlocksError as reason:
            _note_slower(str(reason))
            return []
        passes = [
            _KnownPass(blocks, hidden, (calls[0].args, calls[0].kwargs), recording.output_layout)
            for hidden, calls in zip(recording.hidden, recording.calls, strict=True)
        ]
        for place, block in enumerate(bar("block", blocks, total=len(blocks))):
            with store.block(block, next(iter(blocks[place + 1 :]), None), widens=False, changes=False):
                for known, calls in zip(passes, recording.calls, strict=True):
                    output = calls[place].run_block(block, known.hidden.to(store.device, copy=True))
                    same = (output.shape, output.dtype) == (known.hidden.shape, known.hidden.dtype)
                    known.hidden = known.hidden.copy_(output) if same else output.cpu()
    return passes


def _agrees(store: WeightStore, task: Task, known: _KnownPass, batch: Any) -> bool:
    """Whether the stand-ins give one batch the loss that the blocks do."""

    def losses() -> Tensor:
        parts = task.predict_in_parts(store.network, batch)
        return torch.tensor([float(task.loss(outputs, labels)) for outputs, labels in parts if len(labels)])

    with without_cache(store.network), FastProducts():
        expected = losses()
        try:
            with method_replaced("forward", known.stand_ins()):
                return bool(len(expected)) and _close(losses(), expected)
        except (RuntimeError, LookupError, TypeError) as error:
            if is_out_of_memory(error):
                raise
            return False


def _note_slower(reason: str) -> None:
    note(f"Evaluation fetched the blocks again for each batch, which is slower, as {reason}")
