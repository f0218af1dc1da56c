"""What a method can ask to know about a layer, and the sums that it is given."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from copy import copy
from enum import IntEnum
from functools import reduce
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from prunelab.core.distributed import ALONE, Processes
from prunelab.core.errors import InputError
from prunelab.core.notes import note
from prunelab.core.precision import columns_of, wide_product
from prunelab.pruning.calibration.damping import enough_damping, upper_factor
from prunelab.pruning.calibration.gradients import Fisher, Gradient, GradientSum

T = TypeVar("T")

_PANEL = 256  # rows of the Gram matrix computed at once; narrower panels skip more of its lower half


class Statistic(IntEnum):
    """The built-in kinds. INPUT_GRAM includes INPUT_NORM."""

    NONE = 0
    INPUT_NORM = 1
    INPUT_GRAM = 2
    GRADIENT = 3
    FISHER = 4


class InputSum(ABC):
    """A kind of statistic that adds up over a layer's calibration inputs.

    Attributes:
        by_sample: Whether `term` must get one sample's vectors at a time.
    """

    by_sample: ClassVar[bool] = False

    @abstractmethod
    def term(self, inputs: Tensor) -> Tensor:
        """What some input vectors, (count, inputs), contribute. It may have any shape."""

    def combine(self, total: Tensor, term: Tensor) -> Tensor:
        return total + term


Need = Statistic | InputSum | GradientSum
_GRADIENT_SUMS = {Statistic.GRADIENT: Gradient(), Statistic.FISHER: Fisher()}


def _resolved(need: Need) -> Need:
    return _GRADIENT_SUMS.get(need, need) if isinstance(need, Statistic) else need


class Needs:
    """A method's `needs`, sorted by how they are gathered."""

    def __init__(self, needs: Need | Sequence[Need]) -> None:
        self.all = [_resolved(need) for need in (needs if isinstance(needs, Sequence) else [needs])]
        strays = [need for need in self.all if not isinstance(need, Need)]
        if strays:
            raise InputError(f"`needs` has {strays[0]!r}, but takes a Statistic, an InputSum() or a GradientSum().")
        self.gram = Statistic.INPUT_GRAM in self.all
        self.input_sums = [need for need in self.all if isinstance(need, InputSum)]
        self.inputs = self.gram or Statistic.INPUT_NORM in self.all or bool(self.input_sums)
        gradients = [need for need in self.all if isinstance(need, GradientSum)]
        self.from_calibration = [need for need in gradients if not need.during_training and not need.by_block]
        self.from_training = [need for need in gradients if need.during_training]
        self.from_blocks = [need for need in gradients if need.by_block]
        self.runs_blocks = self.inputs or bool(self.from_blocks)
        self.by_sample = bool(self.from_blocks) or any(need.by_sample for need in self.input_sums)
        self.can_share = all(need.adds_over_samples for need in (*self.from_calibration, *self.from_blocks))


class InputStatistics:
    """What was gathered for a layer, whose input vectors are X (count, inputs). `inputs[kind]` has any other kind.

    Attributes:
        count: How many vectors were seen, padding aside.
        notes: Fallbacks taken while using these statistics. They reach the user and the run's result.
        solvers: The processes that are all solving this layer now, if the method `solves_together`.
    """

    def __init__(self, width: int, needs: Need | Sequence[Need], device: torch.device) -> None:
        wanted = Needs(needs)
        self._kinds = wanted.input_sums
        self._sums: dict[int, Tensor] = {}  # by id, as a dataclass needn't be hashable
        self.count, self.solvers = 0, ALONE
        self.notes: set[str] = set()
        self._squares = torch.zeros(width, device=device) if wanted.inputs and not wanted.gram else None
        self._gram = torch.zeros(width, width, device=device) if wanted.gram else None
        self._mirrored = True
        self._memo: dict[Hashable, Any] = {}

    def add(self, rows: Tensor, lengths: Sequence[int] | None = None) -> None:
        """`lengths` says how many of the vectors each sample has, if they are from several."""
        self.count += len(rows)
        for kind in self._kinds:
            for part in filter(len, rows.split(list(lengths)) if lengths and kind.by_sample else [rows]):
                term = kind.term(part.to(torch.float32, copy=True))
                self._sums[id(kind)] = kind.combine(self._sums[id(kind)], term) if id(kind) in self._sums else term
        if self._squares is not None:
            self._squares += rows.float().square().sum(0)
        if self._gram is not None:
            columns, bf16 = columns_of(rows), rows.dtype == torch.bfloat16
            for start in range(0, len(columns), _PANEL):
                panel = columns[start : start + _PANEL]
                self._gram[start : start + _PANEL, start:] += wide_product(panel, columns[start:], bf16)
            self._mirrored = False

    def sum_over(self, processes: Processes) -> None:
        self.count = int(processes.sum(torch.tensor(self.count)))
        for sums in (self._squares, self._gram):
            if sums is not None:
                processes.sum(sums)
        self._mirrored = self._gram is None
        for kind in self._kinds if processes.count > 1 else ():
            own = self._sums.get(id(kind))
            totals = processes.gather(None if own is None else own.cpu())
            seen = [total.to(self.norm.device) for total in totals if total is not None]
            if seen:
                self._sums[id(kind)] = reduce(kind.combine, seen)

    def assume_white(self) -> None:
        """Stand in for inputs that were never seen. With these, every built-in method ranks by magnitude."""
        self._sums = {id(kind): kind.term(torch.ones_like(self.norm).diag()) for kind in self._kinds}
        if self._squares is not None:
            self._squares.fill_(1)
        if self._gram is not None:
            self._gram.zero_().fill_diagonal_(1)

    @property
    def norm(self) -> Tensor:
        """The L2 norm of each input feature: (inputs,)."""
        if self._gram is not None:
            return self._gram.diagonal().sqrt()
        if self._squares is None:
            raise AttributeError("Input norms weren't gathered: set `needs = Statistic.INPUT_NORM` on the method.")
        return self._squares.sqrt()

    @property
    def gram(self) -> Tensor:
        """XᵀX: (inputs, inputs). Other layers may share it, so don't write to it."""
        if self._gram is None:
            raise AttributeError("The Gram matrix wasn't gathered: set `needs = Statistic.INPUT_GRAM` on the method.")
        if not self._mirrored:
            for start in range(_PANEL, len(self._gram), _PANEL):
                self._gram[start : start + _PANEL, :start] = self._gram[:start, start : start + _PANEL].T
            self._mirrored = True
        return self._gram

    def damped_gram(self, damping: float) -> Tensor:
        """A copy of XᵀX, with that share of its mean diagonal added to the diagonal."""
        damped = self.gram.clone()
        damped.diagonal().add_(enough_damping(self, damping) * damped.diagonal().mean())
        return damped

    def inverse_factor(self, damping: float) -> Tensor:
        """The upper triangular U for which UᵀU is the inverse of `damped_gram`. Other layers may share it."""

        def compute() -> Tensor:
            upper = upper_factor(self, damping)
            return torch.linalg.solve_triangular(upper, torch.eye(len(upper), device=upper.device), upper=True)

        return self.shared(("inverse factor", damping), compute)

    def __getitem__(self, kind: Need) -> Tensor:
        if isinstance(kind, Statistic) and kind in (Statistic.INPUT_NORM, Statistic.INPUT_GRAM):
            return self.norm if kind is Statistic.INPUT_NORM else self.gram
        sums = self._sums.get(id(_resolved(kind)))
        if sums is None:
            raise KeyError(f"{kind!r} wasn't gathered: name that very object in the method's `needs`.")
        return sums

    def with_sums(self, own: list[tuple[GradientSum, Tensor]]) -> "InputStatistics":
        """Layers with the same input share these statistics, but each has gradients of its own."""
        twin = copy(self)
        vars(twin)["_sums"] = self._sums | {id(kind): sums for kind, sums in own}
        return twin if own else self

    def report(self, layer: str) -> None:
        for message in sorted(self.notes):
            note(message, layer)

    def shared(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Compute something once for all the layers with this input."""
        if key not in self._memo:
            self._memo[key] = compute()
        return self._memo[key]
