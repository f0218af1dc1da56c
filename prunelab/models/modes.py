"""Run a network in another way for a while: in eval mode, with gradients, or with other weights."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from prunelab.compat.overrides import overridden
from prunelab.compat.transformers import without_fused_kernels


def device_of(module: nn.Module) -> torch.device:
    return next(module.parameters()).device


def substituted(values: Mapping[Tensor, Tensor]) -> AbstractContextManager[None]:
    """Give some parameters other values for a while."""
    return overridden("data", values.items())


def forward_with(
    tensors: Mapping[str, Tensor], module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Run a module's `forward`, without its hooks, on other tensors in place of some of its own."""
    caller = nn.ModuleDict({"inner": module})
    vars(caller)["forward"] = forward
    return functional_call(caller, {f"inner.{name}": tensor for name, tensor in tensors.items()}, args, kwargs)


@contextmanager
def evaluating(network: nn.Module) -> Iterator[None]:
    """Eval mode without gradients. Each module gets its own mode back."""
    with overridden("training", ((module, module.training) for module in network.modules())), torch.no_grad():
        network.eval()
        yield


@contextmanager
def differentiating(network: nn.Module, parameters: list[nn.Parameter]) -> Iterator[None]:
    """Gradients for these parameters of a network and no others."""
    before = [(parameter, parameter.requires_grad, parameter.grad) for parameter in network.parameters()]
    chosen = set(parameters)
    try:
        for parameter, _, _ in before:
            parameter.requires_grad_(parameter in chosen)
            parameter.grad = None
        # cuDNN has no backward pass for a recurrent layer in eval mode.
        recurrent = any(isinstance(module, nn.RNNBase) for module in network.modules())
        with torch.enable_grad(), overridden("enabled", [(torch.backends.cudnn, False)] if recurrent else []):
            yield
    finally:
        for parameter, requires_grad, grad in before:
            parameter.requires_grad_(requires_grad)
            parameter.grad = None if grad is None else grad.to(parameter)


@contextmanager
def method_replaced(name: str, methods: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    with ExitStack() as undo:
        for module, method in methods.items():
            own = vars(module)
            undo.callback(partial(own.__setitem__, name, own[name]) if name in own else partial(own.pop, name))
            own[name] = method
        yield


def without_cache(network: nn.Module) -> AbstractContextManager[None]:
    """Keep any Hugging Face model inside a network from storing keys and values, which only generation needs."""
    configs = {id(module.config): module.config for module in network.modules() if hasattr(module, "config")}
    return overridden("use_cache", ((each, False) for each in configs.values() if getattr(each, "use_cache", False)))


@contextmanager
def outside_inference_mode(network: nn.Module) -> Iterator[None]:
    """Pruning writes to tensors and differentiates, and those made in inference mode allow neither."""
    with torch.inference_mode(False):
        copies: dict[Tensor, Tensor] = {}  # so that tied weights stay tied
        for module in network.modules():
            for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
                if tensor.is_inference():
                    copies[tensor] = copies[tensor] if tensor in copies else deepcopy(tensor)
                    setattr(module, name, copies[tensor])
        yield


@contextmanager
def calibrating(network: nn.Module) -> Iterator[None]:
    """Run a network as it is written, so that hooks see every layer."""
    eager = torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
    with eager, without_fused_kernels(network), evaluating(network), without_cache(network):
        yield
