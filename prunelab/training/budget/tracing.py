"""Run a training step on tensors that have shapes but no values, and count the bytes that are alive."""

import weakref
from collections.abc import Callable, Mapping
from copy import deepcopy
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from prunelab.compat.overrides import Interceptor
from prunelab.compat.torch import TorchDispatchMode, tree_map_only, unset_fake_temporarily
from prunelab.evaluation.task import Task
from prunelab.models.batches import call, plain, prediction, tensors_in


def empty_copy(network: nn.Module, device: torch.device | str = "meta", dtype: torch.dtype | None = None) -> Any:
    """The same structure with empty tensors. They take no memory on the meta device, or under FakeTensorMode."""
    memo: dict[int, Any] = {}
    for tensor in chain(network.parameters(), network.buffers()):
        kind = dtype if dtype and tensor.is_floating_point() else tensor.dtype
        empty = torch.empty(tensor.shape, dtype=kind, device=device)
        memo[id(tensor)] = nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty
    with unset_fake_temporarily():  # for tensors that are plain attributes
        return deepcopy(network, memo)


def empty_batch(example: Any, samples: int, device: torch.device) -> Any:
    """Without masks, since what is done with those depends on their values."""
    if isinstance(example, Mapping):
        example = {key: value for key, value in plain(example).items() if "mask" not in key}
    return tree_map_only(Tensor, lambda x: torch.empty(samples, *x.shape[1:], dtype=x.dtype, device=device), example)


class AnyTask(Task):
    """Takes the memory that a cross-entropy over all outputs does, without looking at any value."""

    def predict(self, network: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
        outputs = prediction(call(network, batch))
        rows = torch.arange(outputs.numel() // outputs.shape[-1], device=outputs.device)
        return outputs.reshape(len(rows), -1)[rows], rows

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(outputs.float(), labels)


def peak_bytes(work: Callable[[], Any]) -> int:
    """The most that the tensors made during `work` take at one time."""
    with _LiveBytes() as counter, _WithoutAttentionMasks():
        work()
    return counter.peak


class _WithoutAttentionMasks(Interceptor):
    """Unable to see that nothing is padded, transformers builds a mask for each layer, which a real step doesn't."""

    def call(self, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if func is functional.scaled_dot_product_attention:
            kwargs["attn_mask"] = None
        return func(*args, **kwargs)


class _LiveBytes(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = 0
        self._known: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        made = [tensor.untyped_storage() for tensor in tensors_in(result)]
        if not made:
            return result
        given = {id(tensor.untyped_storage()) for tensor in tensors_in(args)}  # a view takes nothing
        for storage in made:
            if id(storage) not in given and id(storage) not in self._known:
                self._known.add(id(storage))
                self.live += storage.nbytes()
                weakref.finalize(storage, self._freed, id(storage), storage.nbytes())
        self.peak = max(self.peak, self.live)
        return result

    def _freed(self, key: int, size: int) -> None:
        self._known.discard(key)
        self.live -= size
