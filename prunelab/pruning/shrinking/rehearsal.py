"""Run a network so that two versions of it can be compared: on every output, in eval mode and in training mode."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from prunelab.compat.overrides import Interceptor, overridden
from prunelab.models.batches import call, tensors_in
from prunelab.models.modes import evaluating, substituted
from prunelab.models.targets import is_norm

_NORMS = (functional.group_norm, functional.layer_norm, functional.rms_norm, functional.normalize)
_LEAST_TOLERANCE = 2e-3  # a GPU may round a convolution's factors to 10 bits


def copy_of(network: nn.Module) -> nn.Module:
    """deepcopy refuses the activations that a `forward` may have kept as attributes."""
    kept = (tensor for module in network.modules() for tensor in tensors_in(vars(module)) if not tensor.is_leaf)
    return deepcopy(network, {id(tensor): tensor.detach() for tensor in kept})


def all_outputs(network: nn.Module, batch: Any, training: bool) -> list[Tensor]:
    """Training mode takes the branches that training does, but changes no statistics and drops nothing."""
    with _in_mode(network, training):
        return tensors_in(call(network, batch))


def comparable_outputs(network: nn.Module, batch: Any, training: bool) -> list[Tensor]:
    with evaluating(network), _ChannelsApart():
        return all_outputs(network, batch, training)


def zero_inputs(channels: list[int], layer: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """A forward pre-hook, once it is given the channels."""
    axis = -1 - len(getattr(layer, "kernel_size", ()))
    return args[0].index_fill(axis, torch.tensor(channels, device=args[0].device), 0), *args[1:]


def difference(found: list[Tensor], expected: list[Tensor]) -> str | None:
    if [output.shape for output in found] != [output.shape for output in expected]:
        return "an output would change its shape"
    for own, other in zip(found, expected, strict=True):
        if own.is_floating_point():
            tolerance = max(_LEAST_TOLERANCE, 4 * torch.finfo(own.dtype).eps)
            own, other = own.float().nan_to_num(0, 0, 0), other.float().nan_to_num(0, 0, 0)
            if (own - other).norm() > tolerance * other.norm():
                return "the other channels would be rewired, as by a reshape, a split or a shuffle"
    return None


@contextmanager
def _in_mode(network: nn.Module, training: bool) -> Iterator[None]:
    own = {each: not is_norm(each) and not type(each).__module__.startswith("torch.nn") for each in network.modules()}
    with (
        overridden("training", ((module, training and branches) for module, branches in own.items())),
        substituted({buffer: buffer.clone() for buffer in network.buffers()}),
        torch.random.fork_rng([]),
        _NoNoise(),
    ):
        torch.default_generator.manual_seed(0)
        yield


class _NoNoise(Interceptor):
    """Noise for fewer channels would be other noise."""

    def call(self, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if "dropout" in func.__name__:
            return args[0]
        output = func(*args, **kwargs)
        return output.fill_(0.5) if func in (torch.rand, torch.rand_like, torch.randn, torch.randn_like) else output


class _ChannelsApart(Interceptor):
    """A norm over channels rightly changes when some go. Without its statistics, only the wiring is compared."""

    def call(self, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        output = func(*args, **kwargs)
        return args[0].clone() if func in _NORMS else output
