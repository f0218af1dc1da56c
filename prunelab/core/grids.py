"""Group-wise grids: each run of 32 inputs is a few levels times one scale, as in GGUF's Q8_0, Q4_0 and IQ4_NL.

Every value of a grid is exact in bfloat16 and float16. So a model of any dtype can hold quantised weights, and the
levels can be found again from the weights alone.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cache
from typing import ClassVar, Literal

import torch
from torch import Tensor

from prunelab.core.paging import VALUES_AT_ONCE

Quantization = Literal["int8", "int4", "iq4_nl"]
GROUP = 32
CHANCE_ZEROS = 0.01  # the share of a dense matrix that may be zero, as in float16 or with a dead neuron
_LEAST_SCALE = 2.0**-24  # float16's
_IQ4_NL_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)  # as ggml defines them


class Grid(ABC):
    """A weight is stored as an integer code, from `lowest` to `highest`."""

    bits: ClassVar[int]
    lowest: ClassVar[int]
    highest: ClassVar[int]
    has_zero: ClassVar[bool] = True

    @abstractmethod
    def candidates(self, extremes: Tensor) -> Iterator[Tensor]:
        """The scales worth trying, given each group's weight of the largest size."""

    @abstractmethod
    def possible_scales(self, extremes: Tensor) -> Iterator[Tensor]:
        """For groups that lie on the grid, some scales of which one fits."""

    def codes(self, weights: Tensor, scales: Tensor) -> Tensor:
        return (weights / scales).round_().clamp_(self.lowest, self.highest)

    def values(self, codes: Tensor, scales: Tensor) -> Tensor:
        return (codes * scales).add_(0.0)  # no negative zero

    def rounded(self, weights: Tensor, scales: Tensor) -> Tensor:
        return self.values(self.codes(weights, scales), scales)

    def scales(self, groups: Tensor, importance: Tensor | float = 1.0) -> Tensor:
        """For (..., 32) weights, the (..., 1) scales with the least squared error, weighted by `importance`."""
        best, least = torch.ones_like(groups[..., :1]), torch.full_like(groups[..., :1], torch.inf)
        for scales in self.candidates(_extremes(groups)):
            errors = self.rounded(groups, scales).sub_(groups).square_().mul_(importance).sum(-1, keepdim=True)
            best, least = scales.where(errors < least, best), least.minimum(errors)
        return best

    def nearest(self, matrix: Tensor) -> Tensor:
        parts = matrix.reshape(-1, GROUP).split(VALUES_AT_ONCE // GROUP)
        return torch.cat([self.rounded(groups, self.scales(groups)) for groups in parts]).view(matrix.shape)

    def holds(self, matrix: Tensor) -> bool:
        return self.split(matrix) is not None

    def split(self, matrix: Tensor) -> tuple[Tensor, Tensor] | None:
        """The int8 codes and the (outputs, groups) scales of a matrix that lies on this grid."""
        if not matrix.numel() or matrix.shape[1] % GROUP or (len(matrix) > 1 and self.split(matrix[:1]) is None):
            return None
        groups = matrix.to(torch.promote_types(matrix.dtype, torch.float32)).reshape(-1, GROUP)
        scales = groups.new_ones(len(groups), 1)
        left = (self.rounded(groups.new_zeros(1), scales) != groups).any(1).nonzero()[:, 0]
        for possible in self.possible_scales(_extremes(groups)):
            rest = groups[left]
            guess = possible[left].bfloat16().half().to(rest.dtype)  # the packed format holds the one, GGUF the other
            fits = (self.rounded(rest, guess) == rest).all(1)
            scales[left[fits]], left = guess[fits], left[~fits]
        if len(left):
            return None
        return self.codes(groups, scales).to(torch.int8).view(matrix.shape), scales.view(len(matrix), -1)


class Int8(Grid):
    """The levels take all of bfloat16's bits, so a scale is a power of two."""

    bits, lowest, highest = 8, -127, 127

    def candidates(self, extremes: Tensor) -> Iterator[Tensor]:
        yield _power_of_two_above(extremes.abs() / self.highest)

    possible_scales = candidates


class Int4(Grid):
    """A scale has five bits and a sign, so that the largest weight can use -8."""

    bits, lowest, highest = 4, -8, 7

    def candidates(self, extremes: Tensor) -> Iterator[Tensor]:
        for level in (-8, -7, -7.25, -7.5, -7.75, -8.25, -8.5, -8.75, -9, -6.75, -6.5):  # beyond -8, it is clipped
            yield _with_few_bits(extremes / level, 5)

    def possible_scales(self, extremes: Tensor) -> Iterator[Tensor]:
        yield from (extremes / level for level in range(self.lowest, 0))


class NonLinear4(Grid):
    """IQ4_NL: sixteen levels that lie closer together near zero, as weights do, but don't include it.

    A level times its scale has too many bits for bfloat16, so a value is that product rounded, by at most 0.4%.
    """

    bits, lowest, highest, has_zero = 4, -8, 7, False

    def candidates(self, extremes: Tensor) -> Iterator[Tensor]:
        for level in (*range(-139, -100, 3), *range(98, 126, 3)):
            yield _with_few_bits(extremes / level, 6)

    def possible_scales(self, extremes: Tensor) -> Iterator[Tensor]:
        yield from (_with_few_bits(extremes / level, 6) for level in sorted(_IQ4_NL_LEVELS, key=abs, reverse=True))

    def codes(self, weights: Tensor, scales: Tensor) -> Tensor:
        midpoints = _levels_and_midpoints(weights.device)[1]
        return torch.bucketize((weights / scales).float().contiguous(), midpoints).add_(self.lowest)

    def values(self, codes: Tensor, scales: Tensor) -> Tensor:
        levels = _levels_and_midpoints(codes.device)[0]
        return (levels[codes.long() - self.lowest] * scales).bfloat16().to(scales.dtype)


GRIDS: dict[str, Grid] = {"int4": Int4(), "int8": Int8(), "iq4_nl": NonLinear4()}


@cache
def _levels_and_midpoints(device: torch.device) -> tuple[Tensor, Tensor]:
    levels = torch.tensor(_IQ4_NL_LEVELS, dtype=torch.float32, device=device)
    return levels, (levels[1:] + levels[:-1]) / 2


def _extremes(groups: Tensor) -> Tensor:
    return groups.gather(-1, groups.abs().argmax(-1, keepdim=True))


def _power_of_two_above(values: Tensor) -> Tensor:
    return values.clamp(min=_LEAST_SCALE).log2().ceil().exp2()


def _with_few_bits(scales: Tensor, bits: int) -> Tensor:
    step = (_power_of_two_above(scales.abs()) / 2**bits).clamp(min=_LEAST_SCALE)
    return ((scales.abs() / step).round().clamp(min=1) * step).copysign(scales)
