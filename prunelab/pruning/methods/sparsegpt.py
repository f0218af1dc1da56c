"""SparseGPT (Frantar and Alistarh, 2023)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from prunelab.core.errors import check_at_least
from prunelab.core.grids import GROUP, Grid
from prunelab.core.precision import linear
from prunelab.models.targets import zero_outside
from prunelab.pruning.calibration.damping import upper_factor
from prunelab.pruning.calibration.statistics import InputStatistics, Statistic
from prunelab.pruning.methods.base import Method
from prunelab.pruning.patterns.quota import Quota
from prunelab.pruning.patterns.selection import lowest
from prunelab.pruning.patterns.shapes import NOfM, Unstructured

_STRIP = 16  # inputs updated one by one before the rest of their block catches up in a single product


@dataclass(frozen=True)
class SparseGPT(Method):
    """Sweep a layer's inputs in order, making up for each removed weight with those that follow.

    With XᵀX = RRᵀ and R upper triangular, removing a weight on input i costs (w Rᵢᵢ)². The paper factors the inverse
    of XᵀX; working from R gives the same updates and only needs the inverses of its diagonal blocks.

    Args:
        damping: Added to the Gram matrix's diagonal, as a share of that diagonal's mean.
        block_size: How many inputs have their mask chosen together.
    """

    damping: float = 0.01
    block_size: int = 128

    needs = Statistic.INPUT_GRAM
    ranks_units = "error"
    solves_on_grid = True
    gram_copies = 1

    def __post_init__(self) -> None:
        check_at_least("pruning.method.damping", self.damping, 0)
        check_at_least("pruning.method.block_size", self.block_size, 1)

    def solve(self, weight: Tensor, inputs: InputStatistics, quota: Quota) -> tuple[Tensor, Tensor]:
        return self._sweep(weight, inputs, quota, None)

    def solve_on_grid(self, weight: Tensor, inputs: InputStatistics, quota: Quota, grid: Grid) -> tuple[Tensor, Tensor]:
        return self._sweep(weight, inputs, quota, grid)

    def _sweep(self, weight: Tensor, inputs: InputStatistics, quota: Quota, grid: Grid | None) -> tuple[Tensor, Tensor]:
        """With a grid, each survivor is also rounded in its turn, and the later inputs make up for that too."""
        factor = inputs.shared(self, lambda: upper_factor(inputs, self.damping))
        pattern = quota.pattern
        groups = (
            pattern if isinstance(pattern, NOfM) and quota.count >= round(pattern.sparsity * weight.numel()) else None
        )
        by_block = isinstance(pattern, Unstructured)
        # Rows and tiles span blocks, so their mask can't be chosen along the way.
        mask = quota.mask.clone() if groups or by_block else quota.select((weight * factor.diagonal()).square())
        left_to_remove, left_alive = max(0, quota.count - pattern.removed(mask)), int(mask.count_nonzero())

        solved = torch.empty_like(weight)
        carried = torch.zeros_like(weight)  # (weight - solved) @ R over the blocks done so far
        multiple = math.lcm(groups.m if groups else 1, GROUP if grid else 1)
        size = math.ceil(self.block_size / multiple) * multiple
        for start in range(0, weight.shape[1], size):
            block, rest = slice(start, start + size), slice(start + size, None)
            diagonal_block = factor[block, block]
            identity = torch.eye(len(diagonal_block), device=weight.device)
            inverse = torch.linalg.solve_triangular(diagonal_block, identity, upper=True)
            # Inputs come first from here on, so that one input's weights are contiguous.
            values = torch.addmm(weight[:, block].T, inverse.T, carried[:, block].T).contiguous()
            keep = mask[:, block].T.contiguous()
            if by_block and (alive := int(keep.count_nonzero())):
                count = round(left_to_remove * alive / left_alive)
                costs = (values / inverse.diagonal()[:, None]).square().masked_fill(~keep, torch.inf)
                keep &= ~lowest(costs.flatten(), count).view_as(keep)
                left_to_remove, left_alive = left_to_remove - count, left_alive - alive
            if grid:
                _compensate_and_round(values, keep, inverse, groups, grid)
            else:
                _compensate(values, keep, inverse, groups)
            solved[:, block], mask[:, block] = values.T, keep.T
            carried[:, rest] += linear(weight[:, block] - solved[:, block], factor[block, rest].T)
        return solved, mask


def _compensate(values: Tensor, keep: Tensor, inverse: Tensor, groups: NOfM | None) -> None:
    """Zero a block's removed weights in place, input by input, moving each one's effect to later inputs.

    `values` and `keep` are (inputs, outputs). With `groups`, `keep` is tightened at the start of each group.
    """
    pivots = inverse.diagonal()[:, None]
    shares = inverse / pivots
    strip = groups.m if groups else _STRIP
    for start in range(0, len(values), strip):
        here, rest = slice(start, start + strip), slice(start + strip, None)
        rows = values[here]
        if groups:
            _thin_group(rows / pivots[here], keep[here], groups)
        removed = (~keep[here]).to(values.dtype)
        onward = shares[here, here].triu(1)
        for row, lost, share in zip(rows, removed, onward, strict=True):
            rows.addr_(share, lost.mul_(row), alpha=-1)  # `removed` turns into the values that were lost
        values[rest].addmm_(shares[here, rest].T, removed, alpha=-1)
    zero_outside(values, keep)


def _compensate_and_round(values: Tensor, keep: Tensor, inverse: Tensor, groups: NOfM | None, grid: Grid) -> None:
    pivots = inverse.diagonal()[:, None]
    shares = inverse / pivots
    for index, row in enumerate(values):
        if groups and index % groups.m == 0:
            here = slice(index, index + groups.m)
            _thin_group(values[here] / pivots[here], keep[here], groups)
        if index % GROUP == 0:
            scales = grid.scales((values[index : index + GROUP] * keep[index : index + GROUP]).T)[:, 0]
        settled = grid.rounded(row * keep[index], scales)
        values[index + 1 :].addr_(shares[index, index + 1 :], row - settled, alpha=-1)
        row.copy_(settled)


def _thin_group(scaled: Tensor, keep: Tensor, groups: NOfM) -> None:
    keep &= ~lowest(scaled.square().masked_fill(~keep, -torch.inf).T, groups.m - groups.n).T
