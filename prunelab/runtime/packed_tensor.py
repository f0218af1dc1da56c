"""A tensor without its zeros, as the packed format and the kernels hold it."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from prunelab.core.grids import GRIDS, GROUP
from prunelab.models.targets import bits_of
from prunelab.pruning.masks import pack_bits, unpack_bits

_ONES_IN_A_BYTE = np.array([byte.bit_count() for byte in range(256)], np.uint8)


@dataclass(frozen=True)
class PackedTensor:
    """Attributes:
    values: In row-major order. With `bits`, they are levels; two int4 levels share a byte, the first in its low half.
    mask: One bit for each place, the first in the highest bit.
    scales: One for each 32 places.
    transposed: Whether all this describes the tensor's transpose.
    table: The grid's name, if its levels aren't the integers themselves. The mask then leaves out those coded as 0.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    values: Tensor
    mask: Tensor
    scales: Tensor | None = None
    bits: int | None = None
    transposed: bool = False
    table: str | None = None

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.mask.nbytes + (0 if self.scales is None else self.scales.nbytes)

    def is_consistent(self) -> bool:
        size = math.prod(self.shape)
        count = int(_ONES_IN_A_BYTE[self.mask.numpy()].sum())
        scales = 0 if self.scales is None else self.scales.numel()
        return (
            len(self.mask) == math.ceil(size / 8)
            and self.values.numel() == (math.ceil(count / 2) if self.bits == 4 else count)
            and scales == (size // GROUP if self.bits else 0)
        )

    def unpacked(self) -> Tensor:
        present, values = unpack_bits(self.mask, self.shape[::-1] if self.transposed else self.shape), self.values
        if self.bits == 4:
            values = torch.stack([values << 4, values], 1).view(torch.int8).flatten() >> 4
        tensor = values.new_zeros(present.shape).masked_scatter_(present, values)
        if self.scales is not None:
            grid = GRIDS[self.table or f"int{self.bits}"]
            tensor = grid.values(tensor.view(-1, GROUP), self.scales.float().view(-1, 1)).view(present.shape)
        return (tensor.T if self.transposed else tensor).to(self.dtype).contiguous()


def without_zeros(tensor: Tensor) -> PackedTensor:
    present = bits_of(tensor) != 0  # so that -0.0 comes back too
    return PackedTensor(tuple(tensor.shape), tensor.dtype, _chosen(tensor, present), pack_bits(present))


def as_levels(tensor: Tensor) -> PackedTensor | None:
    """If the tensor lies on a grid, along its rows or, as GPT-2 stores layers, down its columns."""
    for name, grid in GRIDS.items() if tensor.ndim > 1 and tensor.element_size() <= 4 else ():
        for transposed in (False, True)[: 1 + (tensor.ndim == 2)]:
            found = grid.split(tensor.T if transposed else tensor.flatten(1))
            if found is None:
                continue
            levels, scales = found
            if grid.has_zero and levels.count_nonzero() != bits_of(tensor).count_nonzero():
                return None
            values = _chosen(levels, present := levels != 0)
            if grid.bits == 4:
                halves = torch.nn.functional.pad(values, (0, len(values) % 2)).view(torch.uint8)
                values = (halves[::2] & 15) | (halves[1::2] << 4)
            parts = values, pack_bits(present), scales.bfloat16()
            table = None if grid.has_zero else name
            return PackedTensor(tuple(tensor.shape), tensor.dtype, *parts, grid.bits, transposed, table)
    return None


def pack(tensor: Tensor) -> PackedTensor | None:
    """None if that wouldn't make it smaller."""
    if not tensor.is_floating_point():
        return None
    if tensor.any() and (levels := as_levels(tensor)):
        return levels
    zeros = tensor.numel() - int(bits_of(tensor).count_nonzero())
    return without_zeros(tensor) if zeros * tensor.element_size() > math.ceil(tensor.numel() / 8) else None


def _chosen(tensor: Tensor, present: Tensor) -> Tensor:
    """Indexing in torch would first list the places, at 8 bytes for each axis."""
    return torch.from_numpy(np.extract(present.numpy(), bits_of(tensor).numpy())).view(tensor.dtype)
