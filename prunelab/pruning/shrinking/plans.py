"""What each combination of sizes would cost, and which does the least harm within a budget."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from prunelab.pruning.shrinking.solver import Sizes
from prunelab.pruning.shrinking.units import Unit

_MOST_PLANS = 200_000
_POWERS = (1.0, 3.0)  # harm grows at least in step with what is removed, and two probes can't tell a steeper curve


class Plans:
    """Attributes:
    options: The sizes that each kind may have, from the most to the least.
    harms: What each of those should cost in KL divergence.
    savings: For each kind, the share of the cost that goes with each share of the parameters. 1 unless timed.
    """

    def __init__(self, kinds: Sequence[Unit], multiple: int) -> None:
        self.kinds, self.blueprint = {kind.name: kind for kind in kinds}, kinds[0].model.blueprint
        self.options = {kind.name: kind.fast_sizes(multiple) for kind in kinds}
        while math.prod(map(len, self.options.values())) > _MOST_PLANS:  # neurons stay fine, to meet the target closely
            name = max(self.options.keys() - {"neurons"}, key=lambda name: (len(self.options[name]), name))
            self.options[name] = self.options[name][::2]
        counts = {name: each.numel() for name, each in kinds[0].model.model.named_parameters()}
        self._weights = np.array(list(counts.values())) / sum(counts.values())
        self._shares = {
            name: np.array([[shares.get(key, 1) for key in counts] for shares in map(self.kinds[name].shares, sizes)])
            for name, sizes in self.options.items()
        }
        self.dense: Sizes = {kind.name: kind.size for kind in kinds}
        self.savings = dict.fromkeys(self.kinds, 1.0)
        self.harms = {name: np.zeros(len(sizes)) for name, sizes in self.options.items()}

    def parameters(self, sizes: Sizes) -> float:
        rows = [self._shares[name][self.options[name].index(size)] for name, size in sizes.items()]
        return float(np.prod(rows, 0) @ self._weights)

    def alone(self, name: str, saved: float) -> Sizes:
        """The least that this kind can lose to save that share of the cost, or else the most."""
        enough = (1 - self._shares[name] @ self._weights) * self.savings[name] >= saved
        return {**self.dense, name: self.options[name][enough.argmax() if enough.any() else -1]}

    def learn_harm(self, name: str, probes: Sequence[tuple[Sizes, float]]) -> None:
        """A line up to the first of this kind's probes, and a power law on through the second.

        Carried below the first, a steep law would promise that a small cut costs next to nothing.
        """
        size = self.dense[name]
        (near, low), (far, high) = ((size - sizes[name], max(harm, 1e-9)) for sizes, harm in (probes[0], probes[-1]))
        power = np.clip(math.log(high / low) / math.log(far / near), *_POWERS) if far > near else _POWERS[0]
        removed = (size - np.array(self.options[name])) / near
        self.harms[name] = low * np.maximum(removed, removed**power)

    def costs(self) -> np.ndarray:
        """For every combination, with an axis for each kind."""
        axes = [part for axis, name in enumerate(self.kinds) for part in (self._shares[name], [axis, 9])]
        parameters = np.einsum(self._weights, [9], *axes, list(range(len(self.kinds))), optimize=True)
        alone = np.ix_(*(1 - self._shares[name] @ self._weights for name in self.kinds))
        timed = sum(saved * self.savings[name] for name, saved in zip(self.kinds, alone, strict=True))
        return 1 - (1 - parameters) * timed / np.maximum(sum(alone), 1e-12)

    def within(self, budget: float, slack: float, names: Sequence[str]) -> Sizes | None:
        """The least harm from those kinds, by preference at no more than `slack` under the budget."""
        costs, harms = self.costs(), sum(np.ix_(*(self.harms[name] for name in self.kinds)))
        own = tuple(slice(None) if name in names else slice(1) for name in self.kinds)
        costs, harms = costs[own], np.asarray(harms)[own]
        order = np.lexsort((-costs.flatten(), harms.flatten(), costs.flatten() < budget - slack))
        affordable = order[costs.flatten()[order] <= budget + 1e-9]
        return next(filter(self.can_be_built, self._listed(affordable, costs.shape)), None)

    def smallest(self) -> Sizes:
        costs = self.costs()
        return next(filter(self.can_be_built, self._listed(costs.flatten().argsort(), costs.shape)))

    def changes(self, sizes: Sizes) -> dict[str, object]:
        smaller = (self.kinds[name].changes(size) for name, size in sizes.items() if size < self.dense[name])
        return {key: value for changes in smaller for key, value in changes.items()}

    def can_be_built(self, sizes: Sizes) -> bool:
        return self.blueprint.configured(self.changes(sizes)) is not None

    def _listed(self, places: np.ndarray, shape: tuple[int, ...]) -> Iterator[Sizes]:
        for indices in zip(*np.unravel_index(places, shape), strict=True):
            yield {name: self.options[name][index] for name, index in zip(self.kinds, indices, strict=True)}
