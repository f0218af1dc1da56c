"""Networks whose weights aren't simply there to be changed: offloaded, quantised, adapted or compiled."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.compat.torch import is_sharded
from prunelab.core.errors import InputError, some
from prunelab.core.precision import HALF_DTYPES, is_finite

_ORDINARY_DTYPES = (*HALF_DTYPES, torch.float32, torch.float64)


def is_ordinary(weight: Tensor) -> bool:
    """Libraries that quantise use integers, 8-bit floats, or tensor classes that only pose as floats."""
    poses = type(weight).__torch_dispatch__ is not Tensor.__torch_dispatch__ and not is_sharded(weight)
    return weight.dtype in _ORDINARY_DTYPES and weight.layout is torch.strided and not poses


def check_present(network: nn.Module, runs: bool) -> None:
    """`runs` says whether pruning will call the network."""
    absent = [name for name, weight in network.named_parameters() if weight.is_meta]
    if absent:
        raise InputError(
            f"These weights are offloaded, or were never loaded: {some(absent)}. Load the model without device_map. "
            'With prune(..., device="cuda"), only a block at a time has to fit on the GPU.'
        )
    dispatched = any(hasattr(module, "_hf_hook") for module in network.modules())
    if runs and dispatched and len({weight.device for weight in network.parameters()}) > 1:
        raise InputError("device_map has spread the model over several devices. Load it without device_map.")
    weights = ((name, weight) for name, weight in network.named_parameters() if is_ordinary(weight))
    broken = [name for name, weight in weights if not is_finite(weight)]
    if broken:
        raise InputError(f"These weights hold NaN or infinity: {some(broken)}. Load an earlier checkpoint.")


def quantised_layers(network: nn.Module) -> list[str]:
    return [
        name
        for name, module in network.named_modules()
        if any(weight.ndim > 1 and not is_ordinary(weight) for weight in module.parameters(recurse=False))
        or any(hasattr(module, packed) for packed in ("qweight", "weight_packed"))
        or (callable(getattr(module, "weight", None)) and type(module).__module__.startswith("torch.ao."))
    ]


def refuse_quantised(names: Sequence[str], advice: str = "") -> None:
    if names:
        raise InputError(f"These aren't plain float weights: {some(names)}. Prune before quantising{advice}.")


def adapted_layers(network: nn.Module) -> dict[str, Any]:
    """The layers that peft has put an adapter around."""
    modules = network.named_modules()
    return {
        name: module for name, module in modules if any(c.__name__ == "BaseTunerLayer" for c in type(module).__mro__)
    }


def refuse_adapters(network: nn.Module) -> None:
    adapted = list(adapted_layers(network))
    if adapted:
        raise InputError(
            f"The network has peft adapters ({some(adapted)}), which pruning can't keep in step. Call its "
            "merge_and_unload() first. To train adapters that keep the zeros, use finetune=prunelab.LoRA()."
        )
