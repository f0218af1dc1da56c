"""Watch what a segment's layers are given, running no more of it than that takes."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from prunelab.compat.torch import write_count
from prunelab.core.errors import InputError
from prunelab.models.batches import real_tokens, sample_lengths, without_padding
from prunelab.models.kinds.bare import Bare, ProductWatch
from prunelab.models.targets import Target
from prunelab.pruning.calibration.recording import StopForward
from prunelab.pruning.calibration.segments import Segment
from prunelab.pruning.calibration.statistics import InputStatistics, Need


@dataclass(frozen=True)
class Layout:
    """How a segment ran on one batch.

    Attributes:
        groups: The targets in running order, those with the same input together. Any that didn't run come last.
        calls: How often each target ran.
    """

    groups: list[list[Target]]
    calls: Counter[Target]

    @property
    def targets(self) -> list[Target]:
        return [target for group in self.groups for target in group]


def watch_inputs(
    segment: Segment,
    run: Callable[[], Any],
    targets: Sequence[Target],
    see: Callable[[Target, Tensor], None],
    stop_after: Counter[Target] | None = None,
) -> None:
    """Show `see` each input of the targets during `run`, and end the run once each was called as often as expected."""
    expected = Counter({target: stop_after[target] for target in targets if target.watchable} if stop_after else {})
    # A layer that was idle once may run on another batch.
    may_stop = bool(expected) and all(calls and not target.routed for target, calls in expected.items())

    def show(target: Target, inputs: Tensor) -> None:
        see(target, inputs)
        expected[target] -= 1
        if may_stop and not +expected:
            raise StopForward

    def show_factor(target: Bare, inputs: Tensor, transposed: bool) -> None:
        if transposed == bool(target.transposed):
            show(target, inputs)

    with ExitStack() as hooks, suppress(StopForward):
        for target in targets:
            if target.watchable and not target.in_products:
                hooks.enter_context(target.watch(partial(show, target)))
        bare = [target for target in targets if target.in_products]
        if bare:
            hooks.enter_context(ProductWatch(bare, show_factor).inside(segment.module))
        run()


def trace(segment: Segment, targets: list[Target] | None = None) -> Layout:
    """`targets` are the segment's own, or parts of them."""
    targets = targets or segment.targets
    inputs: dict[Target, list[tuple[Tensor, int]]] = defaultdict(list)  # holding the tensors keeps their ids unique
    watch_inputs(
        segment, partial(segment.run, 0), targets, lambda target, x: inputs[target].append((x, write_count(x)))
    )
    place = {target: index for index, target in enumerate(targets)}
    groups: dict[Any, list[int]] = defaultdict(list)
    for target in dict.fromkeys([*inputs, *targets]):
        shareable = target in inputs and not target.convolves
        key = (target.routed, *((id(x), version) for x, version in inputs[target])) if shareable else target
        groups[key].append(place[target])
    # Which layers run can depend on the batch, and all processes must sum the same statistics in the same order.
    places, calls = segment.compute.processes.first(
        (list(groups.values()), {place[target]: len(seen) for target, seen in inputs.items()})
    )
    return Layout([[targets[i] for i in group] for group in places], Counter({targets[i]: calls[i] for i in calls}))


def layer_rows(segment: Segment, index: int, target: Target, inputs: Tensor) -> Tensor:
    """The vectors that a target multiplies, without padding, in the precision that it multiplies them in."""
    rows = without_padding(target.input_rows(inputs), real_tokens(segment.batches[index]))
    return rows.to(torch.bfloat16 if segment.compute.bf16 else torch.float32)


def gather(segment: Segment, layout: Layout, needs: Need | Sequence[Need]) -> Iterator[tuple[Target, InputStatistics]]:
    """One pass over the batches for the statistics of every target. Those of a group are one object."""
    device = segment.compute.device
    statistics = {group[0]: InputStatistics(group[0].shape[1], needs, device) for group in layout.groups}

    def see(index: int, target: Target, inputs: Tensor) -> None:
        with segment.compute.full_precision():
            rows = layer_rows(segment, index, target, inputs)
            statistics[target].add(rows, sample_lengths(segment.batches[index], len(rows)))

    if any(target.watchable for target in statistics):
        for index in range(len(segment.batches)):
            watch_inputs(segment, partial(segment.run, index), list(statistics), partial(see, index), layout.calls)
    for first in statistics:
        statistics[first].sum_over(segment.compute.processes)
        settled(first, statistics[first])
    for group in layout.groups:
        inputs = statistics.pop(group[0])  # so that each Gram matrix and its factors are freed once used
        yield from ((target, inputs) for target in group)


def settled(target: Target, statistics: InputStatistics) -> InputStatistics:
    """Check finished statistics, and make usable those of a layer that calibration learned nothing about."""
    if not statistics.norm.isfinite().all():
        raise InputError(
            f"Calibration gave {target.name} inputs that are NaN or infinite. Check the calibration data, "
            "and use model.dtype=float32 if the network overflows in float16."
        )
    if not statistics.norm.any():
        statistics.assume_white()
        statistics.notes.add("Calibration saw no input to the layer, so its weights were ranked by magnitude")
    elif target.routed and len(target.parts()) > 1:
        statistics.notes.add("The fused experts share the statistics of all tokens, whichever they are routed to")
    elif target.grouped:
        statistics.notes.add("The groups of the convolution share one set of input statistics")
    return statistics
