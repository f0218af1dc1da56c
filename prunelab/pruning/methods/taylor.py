"""LLM-Pruner's criterion (Ma et al., 2023)."""

from dataclasses import dataclass

from torch import Tensor

from prunelab import Statistic, UnitMethod, UnitWeights


@dataclass(frozen=True)
class Taylor(UnitMethod):
    """Rank neurons, heads and channels by the sum of |w · ∂L/∂w| over all the weights that go with them."""

    units = ("neurons", "heads", "channels")
    needs = Statistic.GRADIENT

    def score_units(self, units: UnitWeights) -> Tensor:
        return units.sum_over_weights(lambda weight, inputs: (weight * inputs[Statistic.GRADIENT]).abs())
