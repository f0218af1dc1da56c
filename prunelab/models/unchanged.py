"""Make sure that scoring a network leaves it as it was."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy

import torch
from torch import Tensor, nn

from prunelab.compat.torch import own_parameters, own_part, stored_buffers, write_count
from prunelab.core.errors import InputError, some
from prunelab.models.weights import is_ordinary

_VALUES_COMPARED = 1024


@contextmanager
def left_unchanged(network: nn.Module) -> Iterator[None]:
    """Put back its ties, buffers, modes and configs. Weights are too large to copy, so writing to one is an error."""
    modules = list(network.modules())
    owned = [dict(own_parameters(module)) for module in modules]
    modes = [module.training for module in modules]
    held = (vars(module).get(key) for module in modules for key in ("config", "generation_config"))
    configs = {id(config): (config, deepcopy(vars(config))) for config in held if hasattr(config, "to_dict")}
    buffers = {name: each.clone() for name, each in stored_buffers(network).items() if _is_small(each)}
    before = _marks(network)
    try:
        yield
    finally:
        for module, parameters, training in zip(modules, owned, modes, strict=True):
            own_parameters(module).update(parameters)
            module.training = training
        for config, settings in configs.values():
            for key in vars(config).keys() - settings.keys():
                del vars(config)[key]
            # A config inside another is shared with a module, so it is restored in place and not replaced.
            vars(config).update({key: value for key, value in settings.items() if not hasattr(value, "to_dict")})
        for name, values in buffers.items():
            buffer = network.get_buffer(name)
            if buffer.shape != values.shape or not torch.equal(buffer, values.to(buffer)):
                buffer.data = values.to(buffer.device)
    after = _marks(network)
    changed = [name for name, (count, values) in before.items() if after[name][0] != count or after[name][1] != values]
    if changed:
        raise InputError(
            f"Scoring the model changed its weights ({some(changed, 3)}), so neither its figures nor its export could "
            "be trusted. Neither the network in eval mode nor the task may write to a weight."
        )


def sample_digest(network: nn.Module) -> str:
    """Of some of every weight's values. Any stage or training step changes it."""
    return hashlib.sha256(b"".join(values for _, values in _marks(network).values())).hexdigest()[:16]


def _is_small(buffer: Tensor) -> bool:
    return buffer.numel() <= 2**20 and not buffer.is_meta and not nn.parameter.is_lazy(buffer)


def _marks(network: nn.Module) -> dict[str, tuple[int, bytes]]:
    """For each weight, how often torch has written to it, and a sample for writes through `.data` that it misses."""
    renormed = {module.weight for module in network.modules() if getattr(module, "max_norm", None)}
    marks = {}
    for name, weight in network.named_parameters():
        if weight in renormed or weight.is_meta or nn.parameter.is_lazy(weight) or not is_ordinary(weight):
            continue
        values = own_part(weight.detach()).reshape(-1)
        middle = len(values) // 2  # neighbours, so that an offloaded weight is hardly read
        sample = torch.cat([values[:_VALUES_COMPARED], values[middle : middle + _VALUES_COMPARED]])
        marks[name] = 0 if weight.is_inference() else write_count(weight), sample.cpu().float().numpy().tobytes()
    return marks
