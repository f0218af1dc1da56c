"""Aim each layer at what the dense model produced, from the inputs that the pruned model now gives it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.core.precision import cholesky_solve, columns_of, linear, wide_product
from prunelab.models.batches import first_tensor, real_tokens, sample_count, sample_lengths, without_padding
from prunelab.models.targets import Target, is_projection
from prunelab.pruning.calibration.damping import cholesky, damped_correlation
from prunelab.pruning.calibration.observation import Layout, gather, layer_rows, settled, watch_inputs
from prunelab.pruning.calibration.segments import Segment
from prunelab.pruning.calibration.statistics import InputStatistics, Need, Statistic

_RIDGE = 0.3  # towards the layer's own weights; with less, the correction fits the calibration data's noise
_LARGEST_ERROR = 2  # that a token counts for, in sizes of its stream
_SUM_TOLERANCE = 0.02  # room for bf16 rounding
_OWN_OUTPUTS = "Fitted to its own outputs, as its inputs don't line up with those of the dense model"


@dataclass
class _Seen:
    """One batch on its way to a layer: the layer's inputs, and the residual stream before its output is added."""

    inputs: list[Tensor]
    stream: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Problem:
    """A target to solve, with the statistics of its inputs X.

    Attributes:
        pull: EᵀX, where E is what the target's outputs lack of the dense model's, if it is to aim at those.
    """

    target: Target
    inputs: InputStatistics
    pull: Tensor | None = None

    def aim(self) -> Tensor:
        """The weight W, or with a pull the matrix that best gives the dense outputs: W + EᵀX (XᵀX + ridge)⁻¹.

        Staying close to that under XᵀX is the same as staying close to those outputs, so methods need not know of it.
        """
        weight = self.target.matrix()
        return weight if self.pull is None else weight.float() + _least_squares(self.inputs, self.pull)


def aim_at_dense(
    segment: Segment, layout: Layout, also: Sequence[Need] = ()
) -> Iterator[tuple[list[Target], Iterator[Problem]]]:
    """Yield the targets that can be solved side by side, with their problems. Prune them before asking for more."""
    modules, needs = list(segment.module.modules()), [Statistic.INPUT_GRAM, *also]
    places = segment.compute.processes.first([modules.index(writer) for writer in _stream_writers(segment)])
    writers = [modules[place] for place in places]
    experts = Layout([group for group in layout.groups if group[0].routed], layout.calls)
    for group in layout.groups:
        if not group[0].routed:
            statistics, pulls = _gather(segment, layout, group, writers, needs)
            yield group, iter([Problem(target, statistics, pulls.get(target)) for target in group])
        elif group is experts.groups[0]:  # all in one pass, as a block may have hundreds
            yield experts.targets, _on_their_own(segment, experts, needs)


def _on_their_own(segment: Segment, layout: Layout, needs: list[Need]) -> Iterator[Problem]:
    for target, statistics in gather(segment, layout, needs):
        statistics.notes.add(_OWN_OUTPUTS)
        yield Problem(target, statistics)


def _least_squares(statistics: InputStatistics, pull: Tensor) -> Tensor:
    def factorise() -> tuple[Tensor, Tensor]:
        correlation, scale = damped_correlation(statistics, _RIDGE)
        return cholesky(statistics, correlation), scale

    factor, scale = statistics.shared("dense targets", factorise)
    return cholesky_solve((pull / scale).T, factor).T / scale


def _stream_writers(segment: Segment) -> list[nn.Module]:
    """The layers whose outputs, added to the block's input, make its output. Empty if no such sum holds."""
    if segment.block is None:
        return []
    layers = [module for module in segment.block.modules() if is_projection(module)]
    with _outputs_recorded(segment.block, layers) as (entering, outputs):
        leaving = segment.run(0)
    if not entering or entering[0].shape != leaving.shape:
        return []
    fitting = {
        layer: seen[0] for layer, seen in outputs.items() if len(seen) == 1 and seen[0].numel() == leaving.numel()
    }
    if not fitting:
        return []
    # Each output counts either once or not at all, so regressing the block's change on them gives ones and zeros.
    change = (leaving - entering[0]).flatten().cpu().double()
    terms = torch.stack([output.flatten().cpu().double() for output in fitting.values()])
    chosen = (torch.linalg.pinv(terms @ terms.T) @ (terms @ change)) > 0.5
    if (change - terms[chosen].sum(0)).norm() > _SUM_TOLERANCE * change.norm():
        return []
    return [layer for layer, writes in zip(fitting, chosen, strict=True) if writes]


@contextmanager
def _outputs_recorded(
    block: nn.Module, layers: list[nn.Module]
) -> Iterator[tuple[list[Tensor], dict[nn.Module, list[Tensor]]]]:
    entering: list[Tensor] = []
    outputs: dict[nn.Module, list[Tensor]] = defaultdict(list)

    def on_entry(module: nn.Module, args: Any, kwargs: Any) -> None:
        entering.append(first_tensor((args, kwargs)).clone())

    def on_output(layer: nn.Module, args: Any, output: Any) -> None:
        outputs[layer].append(first_tensor(output).clone())

    with ExitStack() as hooks:
        hooks.enter_context(block.register_forward_pre_hook(on_entry, with_kwargs=True))
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(on_output))
        yield entering, outputs


def _follow(segment: Segment, run: Any, target: Target, writers: list[nn.Module], layout: Layout | None) -> _Seen:
    seen = _Seen([])
    with ExitStack() as stack:
        writes = segment.block is not None and target.module in writers
        entering, outputs = (
            stack.enter_context(_outputs_recorded(segment.block, writers)) if segment.block and writes else ([], {})
        )

        def see(_: Target, inputs: Tensor) -> None:
            seen.inputs.append(inputs.clone())
            if entering:
                seen.stream = sum((out[0].view_as(entering[0]) for out in outputs.values()), entering[0]).flatten(0, -2)

        watch_inputs(segment, run, [target], see, layout.calls if layout else None)
    return seen


def _gather(
    segment: Segment, layout: Layout, group: list[Target], writers: list[nn.Module], needs: list[Need]
) -> tuple[InputStatistics, dict[Target, Tensor]]:
    """The statistics of a group's input X, and EᵀX for each of its targets."""
    first = group[0]
    outputs, width = first.shape
    statistics = InputStatistics(width, needs, segment.compute.device)
    if not first.watchable:
        return settled(first, statistics), {}
    writers = writers if len(group) == 1 else []
    # A writer's or a narrow layer's E is formed outright. Otherwise (dense X - X)ᵀX is cheaper, and serves the group.
    outright = len(group) == 1 and (first.module in writers or 2 * outputs < width)
    pull = torch.zeros(outputs if outright else width, width, device=segment.compute.device)
    weight = first.matrix().to(torch.bfloat16 if segment.compute.bf16 else torch.float32)
    comparable = not first.grouped
    for index, batch in enumerate(segment.batches):
        # Running the dense block to its end on the last round leaves its output ready for what comes next.
        dense_stop = None if group is layout.groups[-1] and segment.block is segment.module else layout
        dense = _follow(segment, partial(segment.run_dense, index), first, writers, dense_stop)
        now = _follow(segment, partial(segment.run, index), first, writers, layout)
        comparable = comparable and _same_vectors(now.inputs, dense.inputs, batch)
        for call, inputs in enumerate(now.inputs):
            rows = layer_rows(segment, index, first, inputs)
            if comparable:
                lacking = layer_rows(segment, index, first, dense.inputs[call] - inputs)
                lacking = linear(lacking, weight).float() if outright else lacking
                if dense.stream is not None and now.stream is not None:
                    real = real_tokens(batch)
                    lacking += without_padding(dense.stream - now.stream, real)
                    # The next norm divides by the stream's size, so an error counts relative to it.
                    size = without_padding(dense.stream, real).norm(dim=1, keepdim=True).clamp(min=1e-6)
                    # Beside huge activations the stream can be tiny, and a few such tokens would decide the fit.
                    size = size.maximum(lacking.norm(dim=1, keepdim=True) / _LARGEST_ERROR)
                    rows, lacking = (rows / size).to(rows.dtype), lacking / size
                pull += wide_product(columns_of(lacking), columns_of(rows), segment.compute.bf16)
            statistics.add(rows, sample_lengths(batch, len(rows)))
    processes = segment.compute.processes
    statistics.sum_over(processes)
    processes.sum(pull)
    if processes.any(not comparable):
        statistics.notes.add(_OWN_OUTPUTS)
        return settled(first, statistics), {}
    pulls = {target: pull if outright else linear(target.matrix().float(), pull.T) for target in group}
    return settled(first, statistics), pulls


def _same_vectors(inputs: list[Tensor], dense_inputs: list[Tensor], batch: Any) -> bool:
    """False for an expert, which gets other tokens once pruning has changed the routing."""
    whole = (sample_count(batch), first_tensor(batch).shape[:2].numel())
    return [x.shape for x in inputs] == [x.shape for x in dense_inputs] and all(
        x.ndim > 2 or len(x) in whole for x in inputs
    )
