"""Parameters that a module multiplies by in its own code: a mixture's fused experts, and any other matrix."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from prunelab.compat.overrides import Interceptor
from prunelab.models.targets import Target

_PRODUCTS = {torch.matmul, torch.mm, torch.bmm, Tensor.matmul, Tensor.mm, Tensor.bmm, Tensor.__matmul__}
_EQUATION = re.compile(r"([\w.]+),([\w.]+)->([\w.]*)")
_PRODUCTS_WITH_BIAS = {torch.addmm, torch.baddbmm}
# Experts that store (inputs, outputs) and have no `is_transposed` to say so.
_TRANSPOSED = {"Llama4TextExperts": ("gate_up_proj", "down_proj"), "DbrxExpertGLU": ("w2",)}


@dataclass(frozen=True, eq=False)
class Bare(Target):
    """A matrix, or `count` of them one after another, seen stacked.

    Attributes:
        transposed: Whether each is stored as (inputs, outputs). None until that has been seen.
        index: Picks one of them.
    """

    transposed: bool | None = None
    count: int = 1
    index: int | None = None

    in_products = True
    watchable = True

    @property
    def axis_is_known(self) -> bool:
        return self.transposed is not None

    @property
    def size(self) -> int:
        return self.region(self.weight).numel()

    def parts(self) -> list[Target]:
        whole = self.count > 1 and self.index is None
        return [replace(self, index=index) for index in range(self.count)] if whole else [self]

    def region(self, tensor: Tensor) -> Tensor:
        return tensor if self.index is None else tensor.chunk(self.count)[self.index]

    def as_matrix(self, tensor: Tensor) -> Tensor:
        matrices = self.region(tensor).reshape(-1, *self._stored_shape)
        return (matrices.mT if self.transposed else matrices).flatten(0, 1)

    def as_weight(self, matrix: Tensor) -> Tensor:
        if self.transposed:
            matrix = matrix.reshape(-1, *reversed(self._stored_shape)).mT
        return matrix.reshape(-1, *self.weight.shape[1:])

    def input_rows(self, inputs: Tensor) -> Tensor:
        rows = super().input_rows(inputs)
        return rows[rows.any(1)] if self.routed else rows  # Llama 4 sends each expert zeros for the others' tokens

    @property
    def _stored_shape(self) -> tuple[int, int]:
        columns = self.weight.shape[-1]
        return self.weight.numel() // self.count // columns, columns


@dataclass(frozen=True, eq=False)
class Experts(Bare):
    known = routed = True

    @classmethod
    def of(cls, path: str, module: nn.Module) -> "Experts":
        attribute, transposed = path.rpartition(".")[2], getattr(module, "is_transposed", None)
        stock = next((kind for kind in type(module).__mro__ if kind.__module__.startswith("transformers.")), None)
        if transposed is None and stock is not None:
            transposed = attribute in _TRANSPOSED.get(stock.__name__, ())
        return cls(path, module, transposed, expert_count(module, attribute))

    def after_shrinking(self, path: str) -> "Experts":
        return replace(self, path=path, count=expert_count(self.module, path.rpartition(".")[2]))


def expert_count(module: nn.Module, attribute: str) -> int:
    """How many experts' matrices a parameter holds; 0 if it isn't such a one."""
    weight, kind = getattr(module, attribute), type(module).__name__
    stated = next((value for key, value in vars(module).items() if key.endswith(("num_experts", "n_experts"))), None)
    if weight.ndim == 3 and min(weight.shape[1:]) > 1 and (stated == len(weight) or "Expert" in kind):
        return len(weight)
    flat = weight.ndim == 2 and "Expert" in kind and isinstance(stated, int) and len(weight) > stated
    return stated if flat and stated and len(weight) % stated == 0 else 0


class ProductWatch(Interceptor):
    """Shows `see` a target, what it is being multiplied with, and whether that is along the rows it is stored in."""

    def __init__(self, targets: Sequence[Target], see: Callable[[Bare, Tensor, bool], None]) -> None:
        super().__init__()
        self._see = see
        self._by_weight: dict[Tensor, list[Bare]] = {}
        for target in targets:
            assert isinstance(target, Bare)
            self._by_weight.setdefault(target.weight, []).append(target)

    @contextmanager
    def inside(self, module: nn.Module) -> Iterator[None]:
        """Watch whenever the module runs, so as to come before any mode that its caller has entered."""

        def start(*_: Any) -> None:
            self.__enter__()

        with (
            module.register_forward_pre_hook(start),
            module.register_forward_hook(lambda *_: self.__exit__(None, None, None), prepend=True, always_call=True),
        ):
            yield

    def call(self, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        factors = args[1:] if func in _PRODUCTS_WITH_BIAS else args
        if func is functional.linear and len(args) > 1 and args[1].ndim == 2:
            self._multiplied(args[0], args[1].mT)
        elif (func in _PRODUCTS or func in _PRODUCTS_WITH_BIAS) and len(factors) == 2:
            left, right = factors
            self._multiplied(left, right)
            if left.ndim > 1:
                self._multiplied(right.mT if right.ndim > 1 else right, left.mT)
        elif func is torch.einsum and len(args) == 3 and (match := _EQUATION.fullmatch(args[0].replace(" ", ""))):
            self._contracted(args[1], match[1], args[2], match[2], match[3])
            self._contracted(args[2], match[2], args[1], match[1], match[3])
        return func(*args, **kwargs)

    def _contracted(self, inputs: Tensor, their_axes: str, matrices: Tensor, own_axes: str, output_axes: str) -> None:
        summed = [axis for axis in own_axes if axis not in output_axes and axis in own_axes[-2:]]
        if not own_axes.isalpha() or len(own_axes) not in (2, 3) or len(summed) != 1 or summed[0] not in their_axes:
            return
        expert = own_axes[:-2] if own_axes[:-2] in their_axes else ""
        others = "".join(axis for axis in their_axes if axis not in (expert, summed[0]))
        rows = torch.einsum(f"{their_axes}->{expert}{others}{summed[0]}", inputs)
        rows = rows.reshape(*rows.shape[: len(expert)], -1, rows.shape[-1])
        self._multiplied(rows, matrices if summed[0] == own_axes[-2] else matrices.mT)

    def _multiplied(self, inputs: Tensor, matrices: Tensor) -> None:
        """For `inputs @ matrices`. The second may be a view of a weight, and its address says of which part."""
        for weight, targets in self._by_weight.items():
            offset, each = matrices.data_ptr() - weight.data_ptr(), weight.nbytes // targets[0].count
            if not 0 <= offset < weight.nbytes or matrices.ndim < 2 or matrices.nbytes % each:
                continue
            first, count = offset // each, matrices.nbytes // each
            shares = _by_expert(inputs, matrices, count) if count > 1 else [inputs]
            for target in targets:
                for index, share in enumerate(shares, start=first):
                    if target.index in (None, index):
                        self._see(target, share, matrices.stride(-2) != 1)


def _by_expert(inputs: Tensor, matrices: Tensor, count: int) -> Tensor:
    """What each of the matrices meets, once the two are broadcast against each other."""
    inputs = torch.atleast_2d(inputs)
    outer = torch.broadcast_shapes(inputs.shape[:-2], matrices.shape[:-2])
    axis = matrices.shape.index(count) - matrices.ndim if count in matrices.shape[:-2] else None
    spread = inputs.expand(*outer, *inputs.shape[-2:])
    return spread.expand(count, *spread.shape) if axis is None else spread.movedim(axis, 0)


def with_axes_seen(targets: list[Target], run: Callable[[], Any]) -> list[Target]:
    """The targets, each knowing which of its axes the inputs run along, if `run` multiplies by it."""
    seen: dict[Target, Target] = {}

    def see(target: Bare, inputs: Tensor, transposed: bool) -> None:
        seen.setdefault(target, replace(target, transposed=transposed))

    with ProductWatch([target for target in targets if not target.axis_is_known], see):
        run()
    return [seen.get(target, target) for target in targets]
