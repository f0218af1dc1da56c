"""The masks of a network, and keeping its pruned weights at zero."""

import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from prunelab.compat.torch import is_sharded, laid_out_like, own_part, whole
from prunelab.core.errors import InputError, first_line, nearest, some
from prunelab.core.files import atomic, check_version
from prunelab.core.paging import spiller
from prunelab.models.kinds import target_at
from prunelab.models.scope import Patterns, as_patterns, find_scope
from prunelab.models.targets import Target, zero_outside

_FORMAT_VERSION = 1
_REGROWN = 2**-24  # as good as zero, but counted as a weight, in float16 too


class Masks(nn.Module):
    """By each masked parameter's name, a boolean tensor of its shape: True where the weight stays.

    The tensors follow their owner between devices but stay out of its state dict; `pack` is what checkpoints hold.

    Args:
        network: Read its masks from its zeros.
        include: Which layers get one, as for pruning. Any other layer that is partly pruned gets one too.
    """

    def __init__(self, network: nn.Module | None = None, include: Patterns = None) -> None:
        super().__init__()
        self._targets: dict[str, Target] = {}
        self.on_disk = False
        self.regrown: dict[Target, Tensor] = {}  # until the optimizer has forgotten their past
        if network is not None:
            self.cover(network, find_scope(network, as_patterns(include)).targets)

    def cover(self, network: nn.Module, targets: Iterable[Target]) -> None:
        """Start afresh from the zeros in the targets, and in any other layer that arrives partly pruned."""
        self._buffers.clear()
        self._targets = {}
        self.extend(targets)
        covered = {target.weight for target in self._targets.values()}
        modules = dict(network.named_modules(remove_duplicate=False))
        for path, weight in network.named_parameters():
            if weight not in covered and weight.ndim > 1:
                other = target_at(path, modules)
                if other.known and 0 < other.values().count_nonzero() < weight.numel():
                    self.extend([other])

    def extend(self, targets: Iterable[Target]) -> None:
        """Give those that have no mask one, from their zeros."""
        spill = spiller(self.on_disk)
        for target in targets:
            if target.path not in self._targets:
                self._targets[target.path] = target
                self.register_buffer(_buffer_name(target.path), spill(target.values() != 0), persistent=False)

    def follow_weights(self) -> None:
        """Shard each mask, or make it whole, as its weight is now."""
        spill = spiller(self.on_disk)
        for path, target in self._targets.items():
            if is_sharded(self[path]) or any(is_sharded(weight) for weight in target.module.parameters()):
                mask = laid_out_like(target.weight, whole(self[path]))
                self._buffers[_buffer_name(path)] = mask if is_sharded(mask) else spill(mask)

    def __getitem__(self, path: str) -> Tensor:
        if path not in self._targets:
            raise InputError(f"{path} has no mask. The nearest that do are: {nearest(path, self._targets)}.")
        return getattr(self, _buffer_name(path))

    def __iter__(self) -> Iterator[str]:
        return iter(self._targets)

    def __setitem__(self, path: str, mask: Tensor) -> None:
        """Zero what the new mask removes, and let grow again what it brings back."""
        stored, target = self[path], self._targets[path]
        if not isinstance(mask, Tensor) or mask.dtype != torch.bool or mask.shape != stored.shape:
            raise InputError(f"The mask of {path} must be a boolean tensor of shape {tuple(stored.shape)}.")
        mask = mask.to(target.weight.device).contiguous()
        grown = mask & (target.values() == 0)
        if grown.any():
            target.assign(target.as_matrix(target.values().masked_fill(grown, _REGROWN)))
            self.regrown[target] = grown | self.regrown.get(target, False)
        stored.copy_(mask)
        target.apply_mask(mask)

    def save(self, path: str | os.PathLike[str]) -> None:
        """As a safetensors file, at one bit a weight."""
        header = {"format_version": _FORMAT_VERSION, "shapes": {name: list(self[name].shape) for name in self}}
        with atomic(Path(path)) as partial:
            save_file(self.pack(), partial, {"masks": json.dumps(header)})  # several keys would come in a random order

    def load(self, path: str | os.PathLike[str]) -> None:
        """Set the masks that `save` wrote. If any doesn't fit, none is set."""
        try:
            with safe_open(path, "pt") as file:
                header = json.loads(file.metadata()["masks"])
                check_version(header["format_version"], _FORMAT_VERSION, str(path))
                saved = {name: unpack_bits(file.get_tensor(name), shape) for name, shape in header["shapes"].items()}
        except (OSError, KeyError, TypeError, SafetensorError) as error:
            raise InputError(f"{path} isn't a file that Masks.save wrote: {first_line(error)}") from error
        misfits = [name for name, mask in saved.items() if mask.shape != self[name].shape]
        if misfits:
            raise InputError(f"{path} is for another network: {some(misfits)} have other shapes there.")
        for name, mask in saved.items():
            self[name] = mask

    @property
    def targets(self) -> list[Target]:
        return list(self._targets.values())

    def items(self) -> Iterator[tuple[Target, Tensor]]:
        for path, target in self._targets.items():
            yield target, self[path].to(target.weight.device)

    def of(self, module: nn.Module) -> Tensor | None:
        """The mask of a module's weight, if it has one."""
        owned = (
            path for path, target in self._targets.items() if target.module is module and target.attribute == "weight"
        )
        return next((self[path] for path in owned), None)

    def matrix(self, target: Target) -> Tensor:
        """A target's mask as (outputs, inputs), on the device of its weight."""
        return target.as_matrix(self[target.path]).to(target.weight.device).contiguous()

    def tighten(self, target: Target, matrix: Tensor) -> None:
        """Remove what a new (outputs, inputs) mask removes. Nothing comes back."""
        mask = self[target.path]
        target.region(mask).logical_and_(target.as_weight(matrix).to(mask.device))
        target.apply_mask(mask.to(target.weight.device))

    def zero_weights(self) -> None:
        for weight, mask in self._trainable():
            zero_outside(own_part(weight.detach()), mask)

    def revived(self) -> bool:
        """Whether any pruned weight that can train is no longer zero."""
        return any(
            bool(own_part(weight.detach()).ne(0).logical_and_(~mask).any()) for weight, mask in self._trainable()
        )

    def zero_gradients(self) -> None:
        for weight, mask in self._trainable():
            if weight.grad is not None:
                zero_outside(own_part(weight.grad), mask)

    def _trainable(self) -> Iterator[tuple[Tensor, Tensor]]:
        for path, target in self._targets.items():
            for weight, mask in target.held(self[path]):
                if weight.requires_grad or weight.grad is not None:
                    yield weight, own_part(mask).to(weight.device)

    def pack(self) -> dict[str, Tensor]:
        """Each mask at one bit a weight, in row-major order, the first weight in the highest bit."""
        spill = spiller(self.on_disk)
        return {path: spill(pack_bits(whole(self[path]))) for path in self._targets}

    def changed_since(self, packed: Mapping[str, Tensor]) -> int:
        """How many weights were dropped or regrown."""
        pairs = ((pack_bits(whole(self[path])), packed[path]) for path in self if path in packed)
        changes = (now ^ then for now, then in pairs if now.shape == then.shape)  # a layer may have shrunk
        flips = (np.unpackbits(bits.numpy()) for bits in changes)
        return int(sum(map(np.count_nonzero, flips)))

    def unpack(self, packed: Mapping[str, Tensor], network: nn.Module) -> None:
        """Take the saved masks. Which layers had a few zeros of their own to hold can't be told from other weights."""
        self._buffers.clear()
        modules = dict(network.named_modules(remove_duplicate=False))
        self._targets = {path: self._targets.get(path) or target_at(path, modules) for path in packed}
        spill = spiller(self.on_disk)
        for path, target in self._targets.items():
            mask = laid_out_like(target.weight, spill(unpack_bits(packed[path], target.weight.shape)))
            self.register_buffer(_buffer_name(path), mask, persistent=False)


def pack_bits(mask: Tensor) -> Tensor:
    return torch.from_numpy(np.packbits(mask.cpu().numpy()))


def unpack_bits(bits: Tensor, shape: Sequence[int]) -> Tensor:
    return torch.from_numpy(np.unpackbits(bits.cpu().numpy(), count=math.prod(shape))).bool().view(shape)


def _buffer_name(path: str) -> str:
    return f"/{path.replace('.', '/')}"
