"""Allocations that look at names and shapes alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import numpy as np

from prunelab.core.errors import InputError, check_fraction, nearest
from prunelab.models.targets import Target
from prunelab.pruning.allocations.base import Allocation, Survey


@dataclass(frozen=True)
class Uniform(Allocation):
    """Every layer gives up the same share."""

    is_optional = True

    def allocate(self, survey: Survey, sparsity: float) -> Mapping[Target, float]:
        return dict.fromkeys(survey.targets, sparsity)


@dataclass(frozen=True)
class ERK(Allocation):
    """A layer's density follows the sum of its dimensions over their product (Evci et al., 2020)."""

    def allocate(self, survey: Survey, sparsity: float) -> Mapping[Target, float]:
        density = np.array([sum(target.weight.shape) / target.size for target in survey.targets])
        return survey.spread(sparsity, lambda level: 1 - (1 - level) * density / density.min())


@dataclass(frozen=True)
class PerLayer(Allocation):
    """Named layers get the sparsity given. The others share one value, which makes up `pruning.sparsity` overall.

    Args:
        sparsities: Glob patterns over layer names, with their sparsities. A layer takes the first that matches.
    """

    sparsities: dict[str, float]

    def __post_init__(self) -> None:
        for pattern, value in self.sparsities.items():
            check_fraction(f"pruning.allocation.sparsities[{pattern!r}]", value)

    def check(self, targets: Sequence[Target], sparsity: float) -> None:
        deciding = {self._pattern_for(target) for target in targets}
        for pattern in self.sparsities:
            if pattern not in deciding:
                raise InputError(
                    f"pruning.allocation.sparsities has {pattern!r}, which matches no pruned layer that an earlier "
                    f"entry doesn't. The nearest are: {nearest(pattern, (target.name for target in targets))}."
                )
        total = sum(target.size for target in targets)
        given = self._given(targets)
        least = sum(value * target.size for target, value in given.items())
        free = [target.size - 1 for target in targets if target not in given]
        if not least - 0.5 <= sparsity * total <= least + sum(free) + 0.5:
            reach = f"{least / total:.12g}" + (f" to {(least + sum(free)) / total:.6g}" if free else "")
            raise InputError(
                f"pruning.sparsity is {sparsity:g}, but with pruning.allocation.sparsities the overall sparsity can "
                f"only be {reach}. Change one of the two."
            )

    def allocate(self, survey: Survey, sparsity: float) -> Mapping[Target, float]:
        given = self._given(survey.targets)
        so_far = sparsity / survey.final_sparsity  # on a schedule, the given values rise in step with the whole
        return survey.spread(
            sparsity,
            lambda level: np.array([given[target] * so_far if target in given else level for target in survey.targets]),
        )

    def _pattern_for(self, target: Target) -> str | None:
        matches = (p for p in self.sparsities if fnmatchcase(target.name, p) or fnmatchcase(target.name, f"{p}.*"))
        return next(matches, None)

    def _given(self, targets: Sequence[Target]) -> dict[Target, float]:
        patterns = {target: self._pattern_for(target) for target in targets}
        return {target: self.sparsities[pattern] for target, pattern in patterns.items() if pattern is not None}
