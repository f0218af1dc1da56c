"""Open the model that a run begins with."""

from pathlib import Path

import torch
from torch import nn

from prunelab.core.precision import has_fast_bf16
from prunelab.export.loading import export_in, open_network
from prunelab.export.source import Source, main_dtype, stored_tensors


def open_for_pruning(
    name: str, dtype: torch.dtype | None, revision: str | None, paged: bool
) -> tuple[nn.Module, torch.dtype]:
    """The network, and the dtype to export it in. With no `dtype`, it runs in float32 and keeps the stored one.

    Loading it in its stored dtype first would round any tensor that is stored more precisely than the others.
    """
    network = open_network(name, dtype or torch.float32, revision, paged)
    # A product with a single row rounds by where that lies in memory, and a file maps it at any offset. A copy is
    # aligned, as an offloaded block's weights are, so both ways give the same bits.
    for weight in () if paged else network.parameters():
        if weight.ndim == 2 and len(weight) == 1:
            weight.data = weight.data.clone()
    if dtype is not None:
        return network, dtype
    source = Source.of(network)
    if source is not None:
        return network, main_dtype(source.tensors)
    return network, main_dtype(stored_tensors(Path(name))) if Path(name).is_dir() else torch.float32


def open_for_inference(name: str, dtype: torch.dtype | None, device: torch.device) -> nn.Module:
    """By default in its stored dtype, where that is fast."""
    network = open_network(export_in(name), dtype, None).to(device)
    is_fast = has_fast_bf16(device) and getattr(network, "dtype", None) == torch.bfloat16
    return network if dtype or is_fast or device.type != "cpu" else network.float()
