"""torch's private functions and attributes, and its sharded tensors."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from operator import attrgetter, methodcaller
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import (
    FakeTensorMode as FakeTensorMode,
    unset_fake_temporarily as unset_fake_temporarily,
)
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import (
    register_pytree_node as register_pytree_node,
    tree_leaves as tree_leaves,
    tree_map as tree_map,
    tree_map_only as tree_map_only,
)

from prunelab.compat.overrides import overridden

has_avx512_bf16, has_amx = torch.cpu._is_avx512_bf16_supported, torch.cpu._is_amx_tile_supported
onednn_linear = getattr(torch.ops.mkldnn, "_linear_pointwise", None) if torch.backends.mkldnn.is_available() else None
write_count, is_view = attrgetter("_version"), methodcaller("_is_view")  # of a tensor
own_parameters, forward_pre_hooks = attrgetter("_parameters"), attrgetter("_forward_pre_hooks")  # of a module
padding_of = attrgetter("_reversed_padding_repeated_twice")  # a convolution's, as `pad` takes it


def keep_from_ddp(module: Any, buffers: Iterable[str]) -> None:
    names = [*getattr(module, "_ddp_params_and_buffers_to_ignore", ()), *buffers]
    torch.nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, names)


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "placements")  # a DTensor, known so to spare an import


def whole(tensor: Any) -> Any:
    """Every process must call this, if the tensor is sharded."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def own_part(tensor: Any) -> Tensor:
    return tensor.to_local() if is_sharded(tensor) else tensor


def laid_out_like(model: Any, tensor: Tensor) -> Tensor:
    """Keep the part of a whole tensor that this process has of `model`."""
    if not is_sharded(model):
        return tensor.to(model.device)
    if is_sharded(tensor):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor.to(model.device), model.device_mesh, model.placements, src_data_rank=None)


def stored_buffers(network: nn.Module) -> dict[str, Tensor]:
    """Those that its state dict would have."""
    return {
        f"{path}.{name}".lstrip("."): buffer
        for path, module in network.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    }


CPU_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu


@contextmanager
def without_fused_layers(recurrent_too: bool) -> Iterator[None]:
    """torch's own transformer and recurrent layers are otherwise single kernels, which hide their products."""
    backends: Any = torch.backends
    libraries = [(backends.mkldnn, False), (backends.cudnn, False)] if recurrent_too else []
    with overridden("_is_fastpath_enabled", [(backends.mha, False)]), overridden("enabled", libraries):
        yield


class _NoModules(nullcontext[None]):
    parents = frozenset({"Global"})


def flop_counter(formulas: dict[Any, Any]) -> Any:
    """Of the total alone. Its tracker of modules fails on a module that is handed a view of a weight."""
    from torch.utils.flop_counter import FlopCounterMode

    counter: Any = FlopCounterMode(display=False, custom_mapping=formulas)
    counter.mod_tracker = _NoModules()
    return counter
