"""Count a forward pass's multiply-adds, with torch's own counter."""

import math
from typing import Any

import torch
from torch import nn

from prunelab.compat.torch import CPU_ATTENTION, flop_counter, without_fused_layers
from prunelab.models.batches import call, moved
from prunelab.models.modes import calibrating
from prunelab.models.store import WeightStore


def multiply_adds(store: WeightStore, batch: Any) -> int:
    """Those of matrix products, convolutions and attention. Zeros count like any other weight."""
    network = store.network
    counter = flop_counter({CPU_ATTENTION: _attention_flops})
    is_recurrent = any(isinstance(module, nn.RNNBase) for module in network.modules())
    with calibrating(network), store.whole(), without_fused_layers(is_recurrent), counter:
        call(network, moved(batch, store.device))
    return counter.get_total_flops() // 2


def _attention_flops(query: torch.Size, key: torch.Size, value: torch.Size, *args: Any, **kwargs: Any) -> int:
    """As torch counts the kernels of GPUs. It has no formula for that of CPUs."""
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])
