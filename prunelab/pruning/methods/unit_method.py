"""Methods that choose whole units in their own way."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from prunelab.core.errors import InputError
from prunelab.pruning.calibration.statistics import InputStatistics
from prunelab.pruning.methods.base import Method
from prunelab.pruning.patterns.quota import Quota
from prunelab.pruning.patterns.shapes import Pattern

Score = Callable[[Tensor, InputStatistics], Tensor]


@dataclass(frozen=True)
class UnitWeights:
    """The neurons or the heads of one block, or a set of coupled channels, before any have gone.

    Attributes:
        kind: neurons, heads or channels.
        weight: Of the layer that reads them, such as down_proj: (outputs, inputs). Of several, the first.
        inputs: That layer's statistics.
        sum_over_inputs: Turns a score for each input of that layer into one for each unit.
        sum_over_weights: Given a function like `ScoredMethod.score`, sums it over all the weights of each unit. Heads
            that share keys and values share those weights' scores.
    """

    kind: str
    weight: Tensor
    inputs: InputStatistics
    sum_over_inputs: Callable[[Tensor], Tensor]
    sum_over_weights: Callable[[Score], Tensor]


class Stack(ABC):
    """A model's blocks, by their numbers. `len` counts them."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def losses_without(
        self, removed: Sequence[int], candidates: Sequence[int], samples: int | None = None
    ) -> dict[int, float]:
        """For each candidate, the loss on the first calibration samples with neither it nor the removed blocks."""


class UnitMethod(Method):
    """Ranks neurons and heads with `score_units`, or removes blocks with `choose_layers`. It masks nothing.

    Attributes:
        units: The kinds that it can remove.
    """

    units: ClassVar[tuple[str, ...]] = ("neurons", "heads")
    ranks_units = "own"

    def score_units(self, units: UnitWeights) -> Tensor:
        """How much each unit is worth keeping."""
        raise NotImplementedError

    def choose_layers(self, stack: Stack, count: int) -> list[int]:
        """The blocks that go."""
        raise NotImplementedError

    def stand_in(self, inputs: InputStatistics) -> Tensor | None:
        """A constant for each input, which goes into the layer's bias if that input is removed with no refit."""
        return None

    @property
    def uses_loss(self) -> bool:
        return super().uses_loss or "layers" in self.units

    def check_units(self, kinds: Sequence[str]) -> None:
        others = [kind for kind in kinds if kind not in self.units]
        for kind in self.units:
            name = "choose_layers" if kind == "layers" else "score_units"
            if getattr(type(self), name) is getattr(UnitMethod, name):
                raise InputError(f"{type(self).__name__} has {kind} among its `units`, but doesn't implement {name}.")
        if others:
            raise InputError(f"{type(self).__name__} can't rank {others[0]}. It removes {' or '.join(self.units)}.")

    def check(self, pattern: Pattern) -> None:
        raise InputError(
            f"pruning.method is {type(self).__name__}, which removes whole units, but pruning.pattern is {pattern}. "
            f"Use {' or '.join(self.units)}, or the shrink section with no pruning.sparsity."
        )

    def solve(self, weight: Tensor, inputs: InputStatistics, quota: Quota) -> tuple[Tensor, Tensor]:
        raise NotImplementedError
