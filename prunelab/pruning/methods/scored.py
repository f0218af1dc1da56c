"""Methods that only rank weights."""

from dataclasses import dataclass

import torch
from torch import Tensor

from prunelab.core.errors import InputError
from prunelab.pruning.calibration.statistics import InputStatistics, Statistic
from prunelab.pruning.methods.base import ScoredMethod
from prunelab.pruning.patterns.shapes import Group, Pattern


@dataclass(frozen=True)
class Magnitude(ScoredMethod):
    """Rank a layer's weights by |w| (Han et al., 2015)."""

    ranks_units = "weights"

    def score(self, weight: Tensor, inputs: InputStatistics) -> Tensor:
        return weight.abs()


@dataclass(frozen=True)
class Random(ScoredMethod):
    """Rank weights at random, from torch's seed. A control for the other methods."""

    def score(self, weight: Tensor, inputs: InputStatistics) -> Tensor:
        return torch.rand(weight.shape).to(weight.device)  # drawn on the CPU, so that every device agrees

    def weighs_outputs(self, pattern: Pattern, sparsity: float) -> bool:
        return False


@dataclass(frozen=True)
class Wanda(ScoredMethod):
    """Within each row, rank weights by |w| times the L2 norm of the input they multiply (Sun et al., 2023)."""

    needs = Statistic.INPUT_NORM
    compares = Group.ROW

    def score(self, weight: Tensor, inputs: InputStatistics) -> Tensor:
        return weight.abs() * inputs.norm


@dataclass(frozen=True)
class Minitron(ScoredMethod):
    """Rank neurons, heads or columns by the L2 norm of their activations, and layers by how much they change their
    input (Muralidharan et al., 2024)."""

    needs = Statistic.INPUT_NORM
    ranks_units = "activations"

    def score(self, weight: Tensor, inputs: InputStatistics) -> Tensor:
        return inputs.norm.expand_as(weight)

    def check(self, pattern: Pattern) -> None:
        if str(pattern) != "column":
            raise InputError(
                f"pruning.method is Minitron, which ranks whole units, but pruning.pattern is {pattern}. "
                "Use neurons, heads, layers or column."
            )

    def weighs_outputs(self, pattern: Pattern, sparsity: float) -> bool:
        return False
