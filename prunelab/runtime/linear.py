"""A linear layer that multiplies by its packed weights."""

import ctypes
import math
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from prunelab.core.errors import InputError
from prunelab.core.grids import GROUP
from prunelab.core.notes import note
from prunelab.core.precision import has_fast_bf16, linear
from prunelab.runtime.decoding import BITS, Instructions, Variant
from prunelab.runtime.kernels import ROWS_AT_ONCE, compiled, supported_instructions
from prunelab.runtime.packed_tensor import PackedTensor

_MOST_DIRECT_TOKENS = 8  # for more, expanding a tile once costs less than decoding it for each
_TILE_WEIGHTS = 2**22
_LEAST_SHARED_WEIGHTS = 2**15  # for fewer, waking a thread costs more than it saves
_OVERREAD_VALUES = 32  # a kernel loads whole vectors, wherever the values end
_Arguments = ctypes.c_int64 * 9


@cache
def _parallel_for() -> Any:
    """From torch's stable C interface. A second pool of threads would fight torch's for the cores."""
    function = ctypes.CDLL(
        str(next(Path(torch.__file__).with_name("lib").glob("*torch_cpu.[sd][oyl]*")))
    ).torch_parallel_for
    function.argtypes = [ctypes.c_int64] * 3 + [ctypes.c_void_p] * 2
    return function


class PackedLinear(nn.Module):
    """For inference on a CPU. Takes and gives float32.

    Args:
        weight: (outputs, inputs). An ordinary tensor is used in place, and needs a multiple of 32 inputs.
        instructions: By default, the fastest that this CPU has.
    """

    def __init__(
        self, weight: PackedTensor | Tensor, bias: Tensor | None, instructions: Instructions | None = None
    ) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.bias = None if bias is None else nn.Parameter(bias.detach().float(), requires_grad=False)
        self._groups, kind = math.ceil(self.in_features / GROUP), str(weight.dtype).removeprefix("torch.")
        if isinstance(weight, Tensor):
            self._parts = [weight.detach(), None, torch.arange(self.out_features) * self.in_features, None]
        else:
            kind = f"int{weight.bits}" if weight.bits else kind
            self._parts = self._laid_out(weight, BITS[kind])
        self.variant = Variant(kind, isinstance(weight, PackedTensor), instructions or supported_instructions()[0])
        # A tile is multiplied in bfloat16 only if the model came in it, and so has been run in it.
        narrow = weight.dtype == torch.bfloat16 and has_fast_bf16(torch.device("cpu"))
        self._tile_dtype = torch.bfloat16 if narrow else torch.float32
        self._kernels = compiled(self.variant)

    def _laid_out(self, weight: PackedTensor, bits: int) -> list[Tensor | None]:
        """The values stay as they are. Each row's mask starts a new word, with its first place in the lowest bit."""
        size = self.out_features * self.in_features
        present = np.unpackbits(weight.mask.numpy())[:size]
        counts = present.reshape(-1, self.in_features).sum(1, dtype=np.int32) if len(present) == size else None
        has_scales = weight.scales is not None and weight.scales.nbytes * GROUP == 2 * size
        if (
            counts is None
            or math.ceil(int(counts.sum()) * bits / 8) != weight.values.nbytes
            or has_scales != (bits <= 8)
        ):
            raise InputError("A packed tensor's mask doesn't match its values. The file is damaged: export it again.")
        padded = np.pad(present.reshape(-1, self.in_features), ((0, 0), (0, -self.in_features % GROUP)))
        values = functional.pad(weight.values, (0, _OVERREAD_VALUES))
        masks, starts = np.packbits(padded, bitorder="little"), counts.cumsum(dtype=np.int64) - counts
        scales = None if weight.scales is None else weight.scales.clone()
        return [values, torch.from_numpy(masks), torch.from_numpy(starts), scales]

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_kernels"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._kernels = compiled(self.variant)  # another process has them at other addresses

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        raise InputError('A model on the sparse runtime has no state dict. Load it without runtime="sparse".')

    def extra_repr(self) -> str:
        return f"{self.in_features} -> {self.out_features}, {self.variant.values}, {self.variant.instructions}"

    def forward(self, inputs: Tensor) -> Tensor:
        if not inputs.is_cpu or inputs.shape[-1] != self.in_features:
            raise InputError(
                f"A packed layer takes {self.in_features} inputs on the CPU, not {inputs.shape[-1]} on {inputs.device}."
            )
        if inputs.requires_grad:
            raise InputError('The sparse runtime has no gradients. To train, load the model without runtime="sparse".')
        count = inputs.numel() // self.in_features
        inputs = functional.pad(inputs, (0, -self.in_features % GROUP)) if self.in_features % GROUP else inputs
        outputs = torch.empty((*inputs.shape[:-1], self.out_features), dtype=torch.float32, device="cpu")
        if count > _MOST_DIRECT_TOKENS:
            self._by_tiles(inputs.reshape(count, -1).to(self._tile_dtype), outputs.view(count, -1))
        elif count:
            inputs = inputs.float().contiguous()
            blocks = -(-self.out_features // ROWS_AT_ONCE)
            self._run(self._kernels.multiply, blocks, inputs.data_ptr(), outputs.data_ptr(), count)
        return outputs if self.bias is None else outputs.add_(self.bias)

    def _by_tiles(self, inputs: Tensor, outputs: Tensor) -> None:
        height = max(GROUP, _TILE_WEIGHTS // inputs.shape[1] // GROUP * GROUP)
        tile = inputs.new_empty(min(height, self.out_features), inputs.shape[1])
        with torch.no_grad():
            for first in range(0, self.out_features, height):
                outputs[:, first : first + height] = linear(inputs, self._expanded(tile, first))

    def _expanded(self, tile: Tensor, first: int) -> Tensor:
        tile = tile[: self.out_features - first]
        self._run(self._kernels.expand[str(tile.dtype).removeprefix("torch.")], len(tile), 0, tile.data_ptr(), first)
        return tile

    def _run(self, kernel: int, steps: int, inputs: int, outputs: int, count: int) -> None:
        grain = 1 if self.out_features * self.in_features >= _LEAST_SHARED_WEIGHTS else steps
        # Looked up for each call, since a tensor moves when it is shared with another process.
        addresses = [0 if part is None else part.data_ptr() for part in self._parts]
        arguments = _Arguments(*addresses, self.out_features, self._groups, inputs, outputs, count)
        if _parallel_for()(0, steps, grain, kernel, arguments):
            raise RuntimeError("torch couldn't start the kernel's threads.")

    @property
    def weight(self) -> Tensor:
        """For a model that reads a layer's weight in place of calling the layer."""
        note("The model reads a packed layer's weight itself, which expands it each time, and is slow")
        whole = torch.empty(self.out_features, self._groups * GROUP, dtype=torch.float32, device="cpu")
        return self._expanded(whole, 0)[:, : self.in_features]
