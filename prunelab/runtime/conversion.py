"""Give a network packed layers in place of its pruned ones."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.core.grids import GROUP
from prunelab.core.notes import note
from prunelab.core.precision import HALF_DTYPES
from prunelab.models.targets import is_conv1d_projection
from prunelab.runtime.linear import PackedLinear
from prunelab.runtime.packed_tensor import PackedTensor, without_zeros

_LEAST_SIZE_NOTED = 2  # axes: a norm or a bias with zeros costs nothing to unpack


def packable(network: nn.Module, stored: Mapping[str, Tensor | PackedTensor]) -> dict[str, PackedTensor]:
    """The stored tensors that can stay packed. The network may be on the meta device."""
    uses = Counter(parameter for _, parameter in network.named_parameters(remove_duplicate=False))
    layers = {f"{name}.weight".lstrip(".") for name, layer in _layers(network).items() if uses[layer.weight] == 1}
    packed = {name: each for name, each in stored.items() if isinstance(each, PackedTensor)}
    if any(each.table for each in packed.values()):
        note("The sparse runtime has no kernel for iq4_nl, so those layers were unpacked")
    packed = {name: each for name, each in packed.items() if not each.table}
    found = {name: each for name, each in packed.items() if name in layers and each.dtype != torch.float64}
    others = [name for name, each in packed.items() if name not in found and len(each.shape) >= _LEAST_SIZE_NOTED]
    if others:
        note("The sparse runtime only runs plain linear layers, so other pruned weights were unpacked", *others)
    if not found:
        note("No linear layer is sparse or quantised, so the sparse runtime has nothing to gain")
    return found


def convert(network: nn.Module, packed: Mapping[str, PackedTensor]) -> nn.Module:
    """All else is widened to float32, but for the embedding and dense layers, which are too large for that."""
    for name, layer in _layers(network).items():
        weight: Any = packed.get(f"{name}.weight")
        if weight is not None:
            network.set_submodule(name, PackedLinear(_by_rows(weight, is_conv1d_projection(layer)), layer.bias))
        elif type(layer) is nn.Linear and layer.weight.dtype in HALF_DTYPES and not layer.in_features % GROUP:
            network.set_submodule(name, PackedLinear(layer.weight.detach().contiguous(), layer.bias))
    narrow = set()
    if getattr(network, "main_input_name", None) == "input_ids":
        narrow = set(network.get_input_embeddings().parameters())  # type: ignore[operator]
    for module in network.modules():
        if isinstance(module, nn.Embedding) and module.weight in narrow:
            module.register_forward_hook(_widened)
        else:
            narrow -= set(module.parameters(recurse=False))  # a tied head that stayed an ordinary layer
    for tensor in (*network.parameters(), *network.buffers()):
        if tensor.dtype in HALF_DTYPES and tensor not in narrow:
            tensor.data = tensor.data.float()
    return network.requires_grad_(False).eval()


def _widened(module: nn.Module, args: Any, output: Tensor) -> Tensor:
    return output.float()


def _layers(network: nn.Module) -> dict[str, Any]:
    """A subclass may do more than multiply."""
    modules = network.named_modules()
    return {name: each for name, each in modules if name and (type(each) is nn.Linear or is_conv1d_projection(each))}


def _by_rows(weight: PackedTensor, stored_transposed: bool) -> PackedTensor:
    if weight.transposed != stored_transposed:
        return without_zeros(weight.unpacked().T.contiguous() if stored_transposed else weight.unpacked())
    return replace(weight, shape=weight.shape[::-1], transposed=False) if stored_transposed else weight
