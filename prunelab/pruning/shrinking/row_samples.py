"""A convolution sees far more vectors than its statistics need, so only some of them are used."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from prunelab.models.batches import pieces
from prunelab.models.targets import Target

SAMPLES_AT_ONCE = 8  # a convolution's patches take as many times the memory of its input as its kernel has places
_ROWS_PER_INPUT, _LEAST_ROWS = 16, 8192


def in_small_batches(batches: Sequence[Any]) -> list[Any]:
    return [piece for batch in batches for piece in pieces(batch, SAMPLES_AT_ONCE)]


def some_rows(rows: Tensor, layer: Target, batch: int, batches: int) -> Tensor:
    """One batch's part of enough vectors for a layer. The same arguments give the same places."""
    count = math.ceil(max(_LEAST_ROWS, _ROWS_PER_INPUT * layer.shape[1]) / batches)
    if len(rows) <= count:
        return rows
    places = torch.randperm(len(rows), generator=torch.Generator().manual_seed(batch))[:count]
    return rows[places.to(rows.device)]
