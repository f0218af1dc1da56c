"""A weight to prune, seen as an outputs-by-inputs matrix."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.hooks import RemovableHandle

from prunelab.compat.torch import own_parameters, padding_of
from prunelab.models.batches import first_tensor

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
TRANSPOSED_CONVOLUTIONS = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

See = Callable[[Tensor], None]


def is_conv1d_projection(module: nn.Module) -> bool:
    """GPT-2's Conv1D: a linear layer whose weight is stored transposed. Known by name, to spare an import."""
    return any(cls.__name__ == "Conv1D" for cls in type(module).__mro__)


def is_projection(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_conv1d_projection(module)


def is_norm(module: nn.Module) -> bool:
    return "norm" in type(module).__name__.lower()


def is_matrix_layer(module: nn.Module) -> bool:
    return is_projection(module) or isinstance(module, CONVOLUTIONS + TRANSPOSED_CONVOLUTIONS)


@dataclass(frozen=True, eq=False)
class Target:
    """One parameter of a module. As it stands, that of a linear or convolution layer; `kinds/` has the others.

    Attributes:
        path: The parameter's name in the network, as in its state dict.
        routed: Whether the matrix gets only the tokens that a router sends it.
        in_products: Whether its inputs are found by watching matrix products, and not by `watch`.
    """

    path: str
    module: nn.Module

    routed: ClassVar[bool] = False
    in_products: ClassVar[bool] = False

    @property
    def name(self) -> str:
        """The module's name, or the whole path for a parameter that isn't called `weight`."""
        return self.path.removesuffix(".weight")

    @property
    def attribute(self) -> str:
        return self.path.rpartition(".")[2]

    @property
    def weight(self) -> nn.Parameter:
        """The parameter that holds the zeros."""
        return getattr(self.module, self.attribute)

    def parameters(self) -> list[nn.Parameter]:
        """All that `assign` may write to."""
        return [self.weight]

    def values(self) -> Tensor:
        """What the layer multiplies by, shaped like the weight."""
        return self.weight.detach()

    def gradient(self) -> Tensor:
        """Of `values`, after a backward pass. Zeros if that didn't reach the layer."""
        return gradient_of(self.weight)

    @property
    def shape(self) -> tuple[int, int]:
        outputs, inputs = self.as_matrix(torch.empty(self.weight.shape, device="meta")).shape
        return outputs, inputs

    @property
    def size(self) -> int:
        return self.weight.numel()

    @property
    def observable(self) -> bool:
        """Whether the module is called on the matrix's inputs, and returns its outputs."""
        return self.attribute == "weight" and is_matrix_layer(self.module)

    @property
    def watchable(self) -> bool:
        """Whether calibration can see the inputs."""
        return self.observable

    @property
    def known(self) -> bool:
        """Whether this is a kind of matrix that is pruned without being named."""
        return self.observable

    @property
    def axis_is_known(self) -> bool:
        return True

    @property
    def convolves(self) -> bool:
        return isinstance(self.module, CONVOLUTIONS + TRANSPOSED_CONVOLUTIONS)

    @property
    def grouped(self) -> bool:
        return self.convolves and bool(self.module.groups != 1)

    @property
    def _transposed(self) -> bool:
        return self.attribute == "weight" and (
            is_conv1d_projection(self.module) or isinstance(self.module, nn.Embedding)
        )

    def after_shrinking(self, path: str) -> "Target":
        """Under its new name, and with whatever else has changed."""
        return replace(self, path=path)

    def parts(self) -> "list[Target]":
        """Runs of rows that have inputs of their own, as each expert's have."""
        return [self]

    def region(self, tensor: Tensor) -> Tensor:
        """A view of what this target covers in a tensor shaped like the weight."""
        return tensor

    def as_matrix(self, tensor: Tensor) -> Tensor:
        """Turn a tensor shaped like the weight into (outputs, inputs)."""
        if tensor.ndim < 2:
            return tensor.reshape(1, -1)
        if isinstance(self.module, TRANSPOSED_CONVOLUTIONS):
            return _channels_swapped(tensor, self.module.groups).flatten(1)
        return tensor.T if self._transposed else tensor.flatten(1)

    def as_weight(self, matrix: Tensor) -> Tensor:
        """Undo `as_matrix`."""
        if isinstance(self.module, TRANSPOSED_CONVOLUTIONS):
            return _channels_swapped(matrix.unflatten(1, (-1, *self.module.kernel_size)), self.module.groups)
        return matrix.T if self._transposed else matrix.reshape(self.weight.shape)

    def matrix(self) -> Tensor:
        """The weight in fp32 or wider. It may share memory with the parameter: don't write to it."""
        matrix = self.as_matrix(self.values()).contiguous()
        return matrix if matrix.element_size() >= 4 else matrix.float()

    def assign(self, matrix: Tensor) -> None:
        self.region(self.weight.detach()).copy_(self.as_weight(matrix))

    def apply_mask(self, mask: Tensor) -> None:
        """Zero what a mask shaped like the weight removes, and leave the other values as they are."""
        zero_outside(self.region(self.weight.detach()), self.region(mask))

    def held(self, mask: Tensor) -> list[tuple[nn.Parameter, Tensor]]:
        """The parameters to keep masked in training. A quantised weight is none, and reading it would unpack it."""
        weight = own_parameters(self.module).get(self.attribute)
        return [] if weight is None else [(weight, mask)]

    def watch(self, see: See) -> RemovableHandle:
        """Show `see` the inputs, each time that the matrix is used."""

        def hook(module: nn.Module, args: Any, kwargs: Any) -> None:
            see(first_tensor((args, kwargs)))

        return self.module.register_forward_pre_hook(hook, with_kwargs=True)

    def input_rows(self, inputs: Tensor) -> Tensor:
        """The vectors that the matrix multiplies, from what `watch` shows: (vectors, inputs)."""
        if self.convolves:
            inputs = _patches(self.module, inputs)
        return inputs.reshape(-1, self.shape[1])

    def output_rows(self, outputs: Tensor) -> Tensor:
        """The module's output, or its gradient, as (vectors, outputs)."""
        if self.convolves:
            outputs = outputs.movedim(1 - self.weight.ndim, -1)
        return outputs.reshape(-1, self.shape[0])


def gradient_of(weight: Tensor) -> Tensor:
    return torch.zeros_like(weight) if weight.grad is None else weight.grad


def bits_of(tensor: Tensor) -> Tensor:
    """The same memory, as integers."""
    return tensor.view(_INTEGERS[tensor.element_size()])


def zero_outside(tensor: Tensor, mask: Tensor) -> Tensor:
    """In place. Multiplying the bits leaves no NaN or negative zero, and is many times as fast as `where` on a CPU."""
    bits_of(tensor).mul_(mask.view(torch.uint8))
    return tensor


def _channels_swapped(tensor: Tensor, groups: int) -> Tensor:
    """A transposed convolution stores (inputs, outputs of a group, *kernel)."""
    return tensor.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)


def _patches(convolution: Any, inputs: Tensor) -> Tensor:
    """What the kernel covers at each position: (batch, *positions, channels, *kernel)."""
    dimensions = len(convolution.kernel_size)
    patches, strides = inputs.reshape(-1, *inputs.shape[-dimensions - 1 :]), convolution.stride
    if convolution.transposed:
        patches, strides = _spread_out(convolution, patches), (1,) * dimensions
    else:
        mode = "constant" if convolution.padding_mode == "zeros" else convolution.padding_mode
        patches = functional.pad(patches, padding_of(convolution), mode)
    for axis, (size, stride, dilation) in enumerate(
        zip(convolution.kernel_size, strides, convolution.dilation, strict=True), start=2
    ):
        patches = patches.unfold(axis, dilation * (size - 1) + 1, stride)[..., ::dilation]
    patches = patches.movedim(1, 1 + dimensions)
    return patches.flip(*range(-dimensions, 0)) if convolution.transposed else patches


def _spread_out(convolution: Any, inputs: Tensor) -> Tensor:
    """A transposed convolution is a plain one, with its kernel flipped, over inputs that have zeros between them."""
    sizes = [(size - 1) * stride + 1 for size, stride in zip(inputs.shape[2:], convolution.stride, strict=True)]
    spread = inputs.new_zeros(*inputs.shape[:2], *sizes)
    places: Any = (..., *(slice(None, None, stride) for stride in convolution.stride))
    spread[places] = inputs
    margins = []
    for axis in reversed(range(len(sizes))):
        margin = convolution.dilation[axis] * (convolution.kernel_size[axis] - 1) - convolution.padding[axis]
        margins += [margin, margin + convolution.output_padding[axis]]
    return functional.pad(spread, margins)
