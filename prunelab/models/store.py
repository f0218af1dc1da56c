"""Where a network's weights wait, and how they get to the device that computes. Nothing else moves them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from prunelab.compat.fsdp import gathered
from prunelab.core.paging import Spill, is_spilled, read_ahead, spiller, trim_heap
from prunelab.core.precision import HALF_DTYPES
from prunelab.models.blocks import find_blocks
from prunelab.models.modes import forward_with, method_replaced

Offload = Literal["auto", "none", "cpu", "disk"]
Context = Callable[[], AbstractContextManager[Any]]


@dataclass(frozen=True)
class WeightStore:
    """Keeps the weights where the network has them, and lends them to `device`.

    Attributes:
        merged: For a while, makes the network's own weights the effective ones, as by merging adapters.
        offload: With cpu or disk, the device never has the whole network. With disk, its weights are spilled already.
    """

    network: nn.Module
    device: torch.device
    merged: Callable[[nn.Module], AbstractContextManager[Any]] = nullcontext
    offload: Offload = "none"

    @property
    def on_disk(self) -> bool:
        return self.offload == "disk"

    @property
    def by_blocks(self) -> bool:
        return self.on_disk or (self.offload == "cpu" and self.device.type != "cpu")

    def spiller(self) -> Callable[..., Tensor]:
        """For whatever else grows with the model: it goes to disk if the weights are there."""
        return spiller(self.on_disk)

    def keeper(self) -> Callable[[Tensor], Tensor]:
        """Takes tensors off the device, to where the weights wait."""
        return Spill() if self.on_disk else Tensor.cpu

    def block(
        self, block: nn.Module, following: nn.Module | None = None, widens: bool = True, changes: bool = True
    ) -> AbstractContextManager[None]:
        """One block on the device. By default its 16-bit tensors are in fp32 meanwhile, and changes to it are kept."""
        if self.on_disk:
            trim_heap()
            for tensor in tensors_of(following) if following else ():
                read_ahead(tensor)
        widened = dict.fromkeys(HALF_DTYPES, torch.float32) if widens else {}
        return self._lent(tensors_of(block), widened, changes, copy=self.on_disk)

    @contextmanager
    def whole(
        self, dtype: torch.dtype | None = None, changes: bool = False, recomputed_in: Context | None = None
    ) -> Iterator[None]:
        """Make the network run on the device, unsharded. Offloaded blocks visit it for each call.

        Args:
            changes: Whether weights outside the blocks may be written to.
            recomputed_in: Run each block again in the backward pass, in this context, and keep no activations.
        """
        with gathered(self.network, self.keeper() if self.by_blocks else None):
            visit = self.by_blocks and dtype is None
            blocks = find_blocks(self.network) if visit or recomputed_in else []
            staying = {tensor for block in blocks for tensor in tensors_of(block)} if visit else set()
            moving = [tensor for tensor in tensors_of(self.network) if tensor not in staying]
            widened = dict.fromkeys((*HALF_DTYPES, torch.float32), dtype) if dtype else {}
            forwards = {b: partial(self._visit, b, b.forward, recomputed_in or nullcontext) for b in blocks}
            with self._lent(moving, widened, changes), method_replaced("forward", forwards):
                yield

    @contextmanager
    def editing(self) -> Iterator[None]:
        """Plain, whole weights to rank and to change, however they are sharded or adapted in training."""
        keep = self.keeper() if self.by_blocks else None
        with gathered(self.network, keep, changes=True), self.merged(self.network):
            yield

    def _visit(
        self, block: nn.Module, forward: Callable[..., Any], context: Context, /, *args: Any, **kwargs: Any
    ) -> Any:
        def run(*args: Any, **kwargs: Any) -> Any:
            # Copies, since the backward pass must find on the device what the forward pass used.
            named = chain(block.named_parameters(), block.named_buffers())
            with context():
                return forward_with(
                    {name: each.to(self.device) for name, each in named}, block, forward, *args, **kwargs
                )

        return (
            checkpoint(run, *args, use_reentrant=False, **kwargs) if torch.is_grad_enabled() else run(*args, **kwargs)
        )

    @contextmanager
    def _lent(
        self, tensors: list[Tensor], widened: Mapping[torch.dtype, torch.dtype], changes: bool, copy: bool = False
    ) -> Iterator[None]:
        # Offloaded weights keep their place, so that they needn't come back unless they may have changed.
        homes = [(tensor, tensor.data if self.by_blocks else tensor.new_empty(0)) for tensor in tensors]
        try:
            for tensor in tensors:
                tensor.data = tensor.data.to(self.device, widened.get(tensor.dtype, tensor.dtype), copy=copy)
            yield
        finally:
            for tensor, home in homes:
                if not self.by_blocks:
                    tensor.data = tensor.data.to(home.device, home.dtype)
                    continue
                if changes and not torch.equal(returned := tensor.data.to(home.device, home.dtype), home):
                    home.copy_(returned)
                tensor.data = home


def spill_weights(network: nn.Module, dtype: torch.dtype | None = None) -> None:
    """Move a network's weights to disk, one at a time, and give its floats `dtype` on the way."""
    spill = Spill()
    for tensor in tensors_of(network):
        wanted = (dtype or tensor.dtype) if tensor.is_floating_point() else tensor.dtype
        if wanted != tensor.dtype or not is_spilled(tensor):
            tensor.data = spill(tensor, wanted)


def twin_of(network: nn.Module) -> nn.Module:
    """A deep copy, whose weights are on disk where the network's are."""
    spill = Spill()
    return deepcopy(
        network, {id(weight): nn.Parameter(spill(weight)) for weight in network.parameters() if is_spilled(weight)}
    )


def sharing_copy(network: nn.Module) -> nn.Module:
    """A copy whose parameters are other objects on the same memory. Nothing may write to them."""
    shared: dict[int, Any] = {id(each): nn.Parameter(each.data, requires_grad=False) for each in network.parameters()}
    for module in network.modules():
        for key, value in vars(module).items():
            if isinstance(value, Tensor):  # deepcopy refuses an activation that `forward` kept
                shared.setdefault(id(value), value.detach())
            elif key == "_trainer":
                shared[id(value)] = value
    return deepcopy(network, shared)


def tensors_of(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]
