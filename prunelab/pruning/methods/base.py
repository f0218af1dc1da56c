"""The two kinds of method: those that only rank weights, and those that also update the survivors."""

from abc import ABC, abstractmethod
from typing import ClassVar, Literal

from torch import Tensor

from prunelab.core.grids import Grid
from prunelab.pruning.calibration.block import Block
from prunelab.pruning.calibration.statistics import InputStatistics, Need, Needs, Statistic
from prunelab.pruning.patterns.quota import Quota
from prunelab.pruning.patterns.shapes import Group, NOfM, Pattern, Unstructured

Ranking = Literal["weights", "activations", "error", "own"]


class Method(ABC):
    """Prunes one layer at a time. Weights are (outputs, inputs) matrices, whatever the layer's type.

    A subclass that prunes in its own way doesn't inherit `ranks_units`, `solves_on_grid` or `solve_weighed`, since
    those would pass its code by.

    Attributes:
        needs: The statistics that it reads.
        ranks_units: What it ranks neurons, heads and layers by, if it can: their weights, their activations, the
            error that is left after a refit, or a `UnitMethod`'s own rule.
        solves_on_grid: Whether it has `solve_on_grid`.
        solves_together: Whether several processes can share the work on one layer, through `inputs.solvers`.
        refines_together: Whether its `refine` lets processes share the samples, through `block.draw` and
            `block.backward`. A subclass with its own `refine` doesn't inherit this.
        gram_copies: How many copies of a layer's Gram matrix it works on at once, for the memory estimate.
    """

    needs: ClassVar[Need | tuple[Need, ...]] = Statistic.NONE
    ranks_units: ClassVar[Ranking | None] = None
    solves_on_grid: ClassVar[bool] = False
    solves_together: ClassVar[bool] = False
    refines_together: ClassVar[bool] = False
    gram_copies: ClassVar[int] = 3

    def __init_subclass__(cls) -> None:
        if "refine" in vars(cls) and "refines_together" not in vars(cls):
            cls.refines_together = False
        if vars(cls).keys() & {"needs", "score", "solve", "sparsity_stages"}:
            kept = {"ranks_units"} if cls.ranks_units == "own" else set()
            inherited = {"ranks_units", "solves_on_grid", "solves_together", "gram_copies", "solve_weighed"}
            for name in inherited - vars(cls).keys() - kept:
                setattr(cls, name, getattr(Method, name))

    def check(self, pattern: Pattern) -> None:  # noqa: B027
        """Raise InputError if it can't prune in that pattern. Runs before any work."""

    def weighs_outputs(self, pattern: Pattern, sparsity: float) -> bool:
        """Whether it sets one output's weights against another's, so that `weigh_outputs` can change its result."""
        return not isinstance(pattern, NOfM) or sparsity < pattern.sparsity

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

    def solve_on_grid(self, weight: Tensor, inputs: InputStatistics, quota: Quota, grid: Grid) -> tuple[Tensor, Tensor]:
        """`solve`, with every survivor on a quantisation grid."""
        raise NotImplementedError

    @property
    def uses_loss(self) -> bool:
        """Whether its calibration data needs labels, unless it is text."""
        return bool(Needs(self.needs).from_calibration)

    @property
    def refines(self) -> bool:
        return type(self).refine is not Method.refine

    def refine(self, block: Block) -> None:  # noqa: B027
        """Change a block's weights once all its layers are pruned. The masks are applied again afterwards."""


class ScoredMethod(Method):
    """Removes the weights with the lowest scores and leaves the others as they are."""

    compares: ClassVar[Group] = Group.LAYER

    @abstractmethod
    def score(self, weight: Tensor, inputs: InputStatistics) -> Tensor:
        """How much each weight is worth keeping: (outputs, inputs)."""

    def solve(self, weight: Tensor, inputs: InputStatistics, quota: Quota) -> tuple[Tensor, Tensor]:
        return weight, quota.select(self.checked_score(weight, inputs), self.compares)

    def weighs_outputs(self, pattern: Pattern, sparsity: float) -> bool:
        ranks_each_row_apart = isinstance(pattern, Unstructured) and self.compares is Group.ROW
        return not ranks_each_row_apart and super().weighs_outputs(pattern, sparsity)

    def checked_score(self, weight: Tensor, inputs: InputStatistics) -> Tensor:
        scores = self.score(weight.clone(), inputs)  # a score may work in place
        if scores.shape != weight.shape or not scores.isfinite().all():
            raise ValueError(
                f"{type(self).__name__}.score must return finite scores shaped like the weight, {tuple(weight.shape)}."
            )
        return scores.to(weight.dtype)
