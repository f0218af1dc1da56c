"""Put pruned layers on an integer grid, under the masks that they have."""

from functools import partial

import torch
from torch import Tensor

from prunelab.core.distributed import Tensors
from prunelab.core.grids import GROUP, Grid
from prunelab.core.notes import note
from prunelab.models.targets import Target
from prunelab.pruning.calibration.damping import damped_correlation, enough_damping
from prunelab.pruning.calibration.observation import gather, trace
from prunelab.pruning.calibration.segments import Segment
from prunelab.pruning.calibration.statistics import InputStatistics, Statistic
from prunelab.pruning.masks import Masks
from prunelab.pruning.methods.sparsegpt import SparseGPT
from prunelab.pruning.patterns.quota import Quota
from prunelab.pruning.patterns.shapes import Unstructured

_DAMPING = 0.05
_DESCENTS = 4


def divides(target: Target) -> bool:
    if target.shape[1] % GROUP:
        note(f"The layer wasn't quantised, as its inputs aren't a multiple of {GROUP}", target.name)
    return not target.shape[1] % GROUP


def off_grid(targets: list[Target], grid: Grid) -> list[Target]:
    return [target for target in targets if divides(target) and not grid.holds(target.matrix())]


def compensated(weight: Tensor, mask: Tensor, inputs: InputStatistics, grid: Grid) -> Tensor:
    """GPTQ's sweep (Frantar et al., 2022), in which a pruned weight is one that always rounds to zero."""
    weight = weight.to(torch.float32)
    swept, _ = SparseGPT().solve_on_grid(weight, inputs, Quota(Unstructured(), 0, mask), grid)
    return descended(weight, swept, mask, inputs, grid)


def descended(aim: Tensor, rounded: Tensor, mask: Tensor, inputs: InputStatistics, grid: Grid) -> Tensor:
    """Move each survivor in turn to the level that brings the outputs nearest to `aim`'s, as in QuantEase.

    A sweep hands its errors on to later inputs, pruned ones too, so under a mask it leaves much to gain.
    """
    found = grid.split(rounded)
    if found is None:  # only if a weight isn't finite, which the caller reports
        return rounded
    correlation, size = damped_correlation(inputs, enough_damping(inputs, _DAMPING))
    # Inputs come first, so that one input's weights are contiguous. The gap is scaled by each input's size.
    values, keep, scales = (each.T.contiguous() for each in (rounded, mask.to(rounded.dtype), found[1]))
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


def round_segment(segment: Segment, masks: Masks, grid: Grid) -> None:
    parts = [part for target in off_grid(segment.targets, grid) for part in target.parts()]
    if not parts:
        return

    def rounded(part: Target, inputs: InputStatistics) -> Tensors:
        weight = compensated(part.matrix(), masks.matrix(part), inputs, grid)
        inputs.report(part.name)
        return {"weight": weight}

    layout = trace(segment, parts)
    jobs = (partial(rounded, part, inputs) for part, inputs in gather(segment, layout, Statistic.INPUT_GRAM))
    costs = [part.size * part.shape[1] for part in layout.targets]
    for part, result in zip(layout.targets, segment.compute.processes.divide(jobs, costs), strict=True):
        part.assign(result["weight"].to(part.weight.device))
