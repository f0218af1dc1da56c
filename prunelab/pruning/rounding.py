"""Put layers on a grid, under the masks that they have."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import starmap

import torch
from torch import Tensor, nn

from prunelab.core.distributed import Tensors
from prunelab.core.grids import GROUP, Grid
from prunelab.core.notes import note
from prunelab.models.modes import substituted
from prunelab.models.targets import Target
from prunelab.pruning.calibration.damping import cholesky, damped_correlation, enough_damping
from prunelab.pruning.calibration.dense_targets import Problem, aim_at_dense
from prunelab.pruning.calibration.observation import gather, trace
from prunelab.pruning.calibration.segments import Segment
from prunelab.pruning.calibration.statistics import InputStatistics, Statistic
from prunelab.pruning.masks import Masks

_DAMPING = 0.05
_DESCENTS = 3
_STRIP = 64  # inputs rounded one by one before the others catch up in a single product


def divides(target: Target) -> bool:
    if target.shape[1] % GROUP:
        note(f"The layer wasn't quantised, as its inputs aren't a multiple of {GROUP}", target.name)
    return not target.shape[1] % GROUP


def off_grid(targets: list[Target], grid: Grid) -> list[Target]:
    return [target for target in targets if divides(target) and not grid.holds(target.matrix())]


def token_matrices(network: nn.Module) -> dict[str, nn.Parameter]:
    """The embedding and the output head of a Hugging Face model, by their names. Each has a row for each token."""
    layers = []
    for side in ("input", "output"):
        with suppress(NotImplementedError):  # as a ResNet says that it has none
            layers.append(getattr(network, f"get_{side}_embeddings", lambda: None)())
    weights = {layer.weight for layer in layers if isinstance(layer, nn.Embedding | nn.Linear)}
    return {name: weight for name, weight in network.named_parameters() if weight in weights}


def compensated(weight: Tensor, mask: Tensor, inputs: InputStatistics, grid: Grid) -> Tensor:
    """GPTQ's sweep (Frantar et al., 2022), in which a pruned weight is one that always rounds to zero.

    The most important inputs go first, while most others are left to make up for them. An error on input i then costs
    (error Rᵢᵢ)², where RRᵀ is the Gram matrix in that order, and the scales are chosen for that cost.
    """
    weight = weight.to(torch.float32)
    order, shares, costs = inputs.shared("rounding", partial(_sweep_order, inputs))
    scales = grid.scales((weight * mask).unflatten(1, (-1, GROUP)), costs.view(-1, GROUP))[..., 0]
    # Inputs come first, so that one input's weights are contiguous.
    values, keep, by_group = weight.T[order], mask.T[order].to(weight.dtype), scales.T.contiguous()
    groups = (order // GROUP).tolist()
    for start in range(0, len(values), _STRIP):
        end = min(start + _STRIP, len(values))
        errors = torch.empty_like(values[start:end])
        for index in range(start, end):
            settled = grid.rounded(values[index] * keep[index], by_group[groups[index]])
            torch.sub(values[index], settled, out=errors[index - start])
            values[index + 1 : end].addr_(shares[index, index + 1 : end], errors[index - start], alpha=-1)
            values[index] = settled
        values[end:].addmm_(shares[start:end, end:].T, errors, alpha=-1)
    return descended(weight, values[order.argsort()].T, mask, inputs, grid, scales)


def _sweep_order(inputs: InputStatistics) -> tuple[Tensor, Tensor, Tensor]:
    """The order, the share of each input's error that each later one takes, and each input's Rᵢᵢ² in its own place."""
    order = inputs.gram.diagonal().argsort(descending=True, stable=True)
    correlation, size = damped_correlation(inputs, enough_damping(inputs, _DAMPING))
    backwards = order.flip(0)
    factor = cholesky(inputs, correlation[backwards][:, backwards]).flip(0, 1).mul_(size[order, None])
    inverse = torch.linalg.solve_triangular(factor, torch.eye(len(factor), device=factor.device), upper=True)
    return order, inverse.mul_(factor.diagonal()[:, None]), factor.diagonal().square()[order.argsort()]


def descended(
    aim: Tensor, rounded: Tensor, mask: Tensor, inputs: InputStatistics, grid: Grid, scales: Tensor | None = None
) -> Tensor:
    """Move each survivor in turn to the level that brings the outputs nearest to `aim`'s, as in QuantEase.

    A sweep hands its errors on to later inputs, pruned ones too, so under a mask it leaves much to gain.
    """
    if scales is None:
        found = grid.split(rounded)
        if found is None:  # only if a weight isn't finite, which the caller reports
            return rounded
        scales = found[1]
    correlation, size = damped_correlation(inputs, enough_damping(inputs, _DAMPING))
    # The gap is scaled by each input's size.
    values, keep, scales = (each.T.contiguous() for each in (rounded, mask.to(rounded.dtype), scales))
    gap = ((rounded - aim) * size).T.contiguous()
    for start in list(range(0, len(values), GROUP)) * _DESCENTS:
        group = slice(start, start + GROUP)
        slopes, coupling = correlation[group] @ gap, correlation[group, group]
        for offset, index in enumerate(range(start, start + GROUP)):
            moved = grid.rounded((values[index] - slopes[offset] / size[index]) * keep[index], scales[start // GROUP])
            slopes.addr_(coupling[offset], (moved - values[index]) * size[index])
            values[index] = moved
        gap[group] = (values[group] - aim[:, group].T) * size[group, None]
    return values.T


@dataclass(eq=False)
class _AsFitted(Segment):
    """A segment whose weights have just been fitted. What they give now is what their rounding should give."""

    fitted: Segment

    def run(self, index: int) -> Tensor:
        return self.fitted.run(index)

    def run_dense(self, index: int) -> Tensor:
        with torch.no_grad(), substituted(self.dense_weights):
            return self.fitted.run(index)


def as_fitted(segment: Segment) -> Segment:
    twin = _AsFitted(segment.module, segment.block, segment.targets, segment.batches, segment.compute, segment)
    twin.dense_weights = {weight: weight.detach().clone() for weight in segment.own_parameters()}
    return twin


def round_segment(segment: Segment, masks: Masks, grid: Grid, dense_targets: bool = False) -> None:
    """With `dense_targets`, each layer also makes up for the errors of those before it."""
    parts = [part for target in off_grid(segment.targets, grid) for part in target.parts()]
    if not parts:
        return

    def rounded(problem: Problem) -> Tensors:
        weight = compensated(problem.aim(), masks.matrix(problem.target), problem.inputs, grid)
        problem.inputs.report(problem.target.name)
        return {"weight": weight}

    layout = trace(segment, parts)
    sets: Iterator[tuple[list[Target], Iterator[Problem]]] = (
        aim_at_dense(segment, layout)
        if dense_targets
        else iter([(layout.targets, starmap(Problem, gather(segment, layout, Statistic.INPUT_GRAM)))])
    )
    for targets, problems in sets:
        jobs, costs = (partial(rounded, each) for each in problems), [part.size * part.shape[1] for part in targets]
        for part, result in zip(targets, segment.compute.processes.divide(jobs, costs), strict=True):
            part.assign(result["weight"].to(part.weight.device))
