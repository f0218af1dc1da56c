"""FSDP2: shard a network, and put it together again for whatever needs whole weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.compat.torch import is_sharded, laid_out_like, own_part, whole

Keep = Callable[[Tensor], Tensor]


def shard(network: nn.Module, blocks: list[nn.Module], mesh: Any) -> None:
    from torch.distributed.fsdp import FSDPModule, fully_shard

    if isinstance(network, FSDPModule):
        return
    for parameter in network.parameters():
        parameter.data = parameter.data.contiguous()
    for part in (*blocks, network):
        fully_shard(part, mesh=mesh)


@contextmanager
def gathered(network: nn.Module, keep: Keep | None = None, changes: bool = False) -> Iterator[None]:
    """For a while each process has a plain, whole network, which it may run as often as it likes.

    `keep` takes each weight off the device as soon as it is whole.
    """
    hooks = [(module, module._forward_pre_hooks, module._forward_hooks) for module in _sharded_modules(network)]
    replaced = _make_whole(network, keep or Tensor.detach)
    try:
        yield
    finally:
        for module, before, after in hooks:
            module._forward_pre_hooks, module._forward_hooks = before, after
        for module, name, sharded in replaced:
            if changes:
                own_part(sharded.detach()).copy_(own_part(laid_out_like(sharded, getattr(module, name).detach())))
            module._parameters[name] = sharded


def unshard(network: nn.Module, keep: Keep) -> None:
    """For good, and so that it can be sharded again."""
    if _make_whole(network, keep):
        from torch.distributed._composable.contract import REGISTRY_KEY, STATE_KEY
        from torch.distributed._composable_state import _module_state_mapping

        for module in _sharded_modules(network):
            del vars(module)[REGISTRY_KEY], vars(module)[STATE_KEY], _module_state_mapping[module]
            module.__class__ = type(module).__bases__[-1]
        network.cpu()


def _sharded_modules(network: nn.Module) -> list[Any]:
    return [module for module in network.modules() if hasattr(type(module), "_get_fsdp_state")]


def _make_whole(network: nn.Module, keep: Keep) -> list[tuple[nn.Module, str, nn.Parameter]]:
    for module in _sharded_modules(network):
        state = module._get_fsdp_state()
        module._forward_pre_hooks = module._forward_pre_hooks.copy()
        module._forward_hooks = module._forward_hooks.copy()
        module._forward_pre_hooks.pop(state._pre_forward_hook_handle.id, None)
        module._forward_hooks.pop(state._post_forward_hook_handle.id, None)
    places = [
        (module, name, parameter)
        for module in network.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if is_sharded(parameter)
    ]
    with torch.no_grad():
        distinct = dict.fromkeys(parameter for _, _, parameter in places)  # so that tied weights stay tied
        wholes = {each: nn.Parameter(keep(whole(each)), each.requires_grad) for each in distinct}
    for module, name, parameter in places:
        module._parameters[name] = wholes[parameter]
    return places
