"""The two kinds of method: those that only rank weights, and those that also update the survivors."""

from abc import ABC, abstractmethod
from typing import ClassVar

from torch import Tensor

from prunelab.pruning.calibration.statistics import InputStatistics, Need, Statistic
from prunelab.pruning.patterns.quota import Quota
from prunelab.pruning.patterns.shapes import Group


class Method(ABC):
    """Prunes one layer at a time. Weights are (outputs, inputs) matrices, whatever the layer's type."""

    needs: ClassVar[Need | tuple[Need, ...]] = Statistic.NONE

    def sparsity_stages(self, start: float, end: float) -> list[float]:
        """The sparsities to pass through, with the statistics taken afresh for each. The last is `end`."""
        return [end]

    @abstractmethod
    def solve(self, weight: Tensor, inputs: InputStatistics, quota: Quota) -> tuple[Tensor, Tensor]:
        """Return the new weight and its mask, True where a weight stays. Don't write to `weight`."""

    def solve_weighed(
        self, weight: Tensor, inputs: InputStatistics, quota: Quota, outputs: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`solve` for an error e that costs eᵀ·outputs·e. `outputs` is that matrix, or only its diagonal."""
        scale = (outputs if outputs.ndim == 1 else outputs.diagonal()).sqrt()[:, None]
        solved, mask = self.solve(weight * scale, inputs, quota)
        return solved / scale, mask


class ScoredMethod(Method):
    """Removes the weights with the lowest scores and leaves the others as they are."""

    compares: ClassVar[Group] = Group.LAYER

    @abstractmethod
    def score(self, weight: Tensor, inputs: InputStatistics) -> Tensor:
        """How much each weight is worth keeping: (outputs, inputs)."""

    def solve(self, weight: Tensor, inputs: InputStatistics, quota: Quota) -> tuple[Tensor, Tensor]:
        return weight, quota.select(self.checked_score(weight, inputs), self.compares)

    def checked_score(self, weight: Tensor, inputs: InputStatistics) -> Tensor:
        scores = self.score(weight.clone(), inputs)  # a score may work in place
        if scores.shape != weight.shape or not scores.isfinite().all():
            raise ValueError(
                f"{type(self).__name__}.score must return finite scores shaped like the weight, {tuple(weight.shape)}."
            )
        return scores.to(weight.dtype)


def solves_as(method: Method, kind: type[Method]) -> bool:
    """Whether a method is of that class, or of a subclass that changes nothing about how it prunes."""
    hooks = ("needs", "score", "solve", "solve_weighed", "sparsity_stages")
    own = type(method)
    return issubclass(own, kind) and all(getattr(own, hook, None) is getattr(kind, hook, None) for hook in hooks)
