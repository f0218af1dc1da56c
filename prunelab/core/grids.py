"""Group-wise integer grids: each run of 32 inputs is small integers times one scale, as in GGUF's Q8_0 and Q4_0.

A scale has so few significant bits that every product is exact in bfloat16 and float16. So a model of any dtype can
hold quantised weights, and the integers can be found again from the weights alone.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

Quantization = Literal["int8", "int4"]
GROUP = 32
_LEAST_SCALE = 2.0**-24  # float16's
_INT4_SCALE_BITS = 5
_INT4_REACHES = (8.0, 7.0, 7.5, 8.5, 9.0)  # tried for the group's largest weight; beyond 8, it is clipped


@dataclass(frozen=True)
class Grid:
    bits: int
    lowest: int
    highest: int

    def scales(self, groups: Tensor) -> Tensor:
        """For (..., 32) weights, (..., 1) scales. That of int4 has a sign, so that the largest weight can use -8."""
        if self.bits == 8:
            return _power_of_two_above(groups.abs().amax(-1, keepdim=True) / self.highest)
        extreme = _extreme(groups)
        tried = torch.stack([_with_few_bits(extreme / -reach) for reach in _INT4_REACHES])
        errors = torch.stack([(self.rounded(groups, each) - groups).square().sum(-1, keepdim=True) for each in tried])
        return tried.gather(0, errors.argmin(0, keepdim=True))[0]

    def rounded(self, weights: Tensor, scales: Tensor) -> Tensor:
        return (weights / scales).round_().clamp_(self.lowest, self.highest).mul_(scales).add_(0.0)  # no negative zero

    def nearest(self, matrix: Tensor) -> Tensor:
        groups = matrix.unflatten(1, (-1, GROUP))
        return self.rounded(groups, self.scales(groups)).flatten(1)

    def holds(self, matrix: Tensor) -> bool:
        return self.split(matrix) is not None

    def split(self, matrix: Tensor) -> tuple[Tensor, Tensor] | None:
        """The int8 levels and the (outputs, groups) scales of a matrix that lies on this grid."""
        if not matrix.numel() or matrix.shape[1] % GROUP or (len(matrix) > 1 and self.split(matrix[:1]) is None):
            return None
        groups = matrix.to(torch.promote_types(matrix.dtype, torch.float32)).reshape(-1, GROUP)
        scales, left = groups.new_ones(len(groups), 1), groups.any(1).nonzero()[:, 0]
        for level in range(self.lowest, 0) if self.bits == 4 else [None]:
            rest = groups[left]
            guess = self.scales(rest) if level is None else _extreme(rest) / level
            guess = guess.bfloat16().half().to(rest.dtype)  # the packed format holds the one, and GGUF the other
            fits = (self.rounded(rest, guess) == rest).all(1)
            scales[left[fits]], left = guess[fits], left[~fits]
        if len(left):
            return None
        return (groups / scales).to(torch.int8).view(matrix.shape), scales.view(len(matrix), -1)


GRIDS = {"int4": Grid(4, -8, 7), "int8": Grid(8, -127, 127)}


def _extreme(groups: Tensor) -> Tensor:
    return groups.gather(-1, groups.abs().argmax(-1, keepdim=True))


def _power_of_two_above(values: Tensor) -> Tensor:
    return values.clamp(min=_LEAST_SCALE).log2().ceil().exp2()


def _with_few_bits(scales: Tensor) -> Tensor:
    step = (_power_of_two_above(scales.abs()) / 2**_INT4_SCALE_BITS).clamp(min=_LEAST_SCALE)
    return ((scales.abs() / step).round().clamp(min=1) * step).copysign(scales)
