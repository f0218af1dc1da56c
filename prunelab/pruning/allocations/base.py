"""What an allocation is given, and the arithmetic that makes its result exact."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from torch import Tensor, nn

from prunelab.models.blocks import find_blocks
from prunelab.models.targets import Target
from prunelab.pruning.calibration.importance import Importance
from prunelab.pruning.calibration.statistics import InputStatistics, Need
from prunelab.pruning.masks import Masks
from prunelab.pruning.methods.base import Method
from prunelab.pruning.patterns.shapes import Pattern

Measure = Callable[[Target, InputStatistics], Tensor | None]


@dataclass(frozen=True)
class Survey:
    """The layers to prune, as they are before a pruning step.

    Attributes:
        final_sparsity: Where a schedule will end; the step's own sparsity without one.
        statistics: Runs a calibration pass, yielding each target with the statistics of its inputs.
        measure: The same pass, which keeps what a function gives for each target. A run that is stopped resumes it.
        importance: Measures how much the predictions depend on each target's outputs.
        spill: Puts a tensor on disk if the weights are there. For whatever is kept of every weight.
    """

    network: nn.Module
    targets: list[Target]
    masks: Masks
    method: Method
    pattern: Pattern
    final_sparsity: float
    statistics: Callable[[Need | Sequence[Need]], Iterator[tuple[Target, InputStatistics]]]
    measure: Callable[[Need | Sequence[Need], Measure], dict[Target, Tensor]]
    importance: Callable[[], Importance]
    spill: Callable[[Tensor], Tensor] = Tensor.cpu

    def by_block(self) -> list[list[Target]]:
        """Each block's targets. A layer outside the blocks counts as one of its own."""
        block_of = {module: block for block in find_blocks(self.network) for module in block.modules()}
        blocks: dict[nn.Module, list[Target]] = defaultdict(list)
        for target in self.targets:
            blocks[block_of.get(target.module, target.module)].append(target)
        return list(blocks.values())

    def removed_share(self, target: Target) -> float:
        return self.pattern.removed(self.masks.matrix(target)) * self.pattern.unit_size(target.shape) / target.size

    def spread(self, sparsity: float, shape: Callable[[float], np.ndarray]) -> dict[Target, float]:
        """Find the level at which `shape(level)`, each target's sparsity, gives `sparsity` overall.

        `shape` must not fall as the level rises from 0 to 1. No layer gets back what it lost, and none is emptied.
        """
        sizes = np.array([target.size for target in self.targets], dtype=float)
        least = np.array([self.removed_share(target) for target in self.targets])
        most = np.maximum(least, [1 - self.pattern.unit_size(target.shape) / target.size for target in self.targets])
        low, high = 0.0, 1.0
        for _ in range(60):
            level = (low + high) / 2
            low, high = (
                (level, high) if shape(level).clip(least, most) @ sizes < sparsity * sizes.sum() else (low, level)
            )
        # Where the shape jumps, as it does at tied scores, layers share the jump in proportion.
        below, above = shape(low).clip(least, most), shape(high).clip(least, most)
        jump = (above - below) @ sizes
        share = np.clip((sparsity * sizes.sum() - below @ sizes) / jump, 0, 1) if jump else 0
        return dict(zip(self.targets, (below + share * (above - below)).tolist(), strict=True))


class Allocation(ABC):
    """Shares an overall sparsity out among the layers.

    Attributes:
        calibrates: Whether it calls `survey.statistics` or `survey.measure`.
        ranks_scores: Whether it needs a method that has scores.
        measures_importance: Whether it reads `survey.importance`.
        is_optional: Whether a pattern that fixes every layer's share may ignore it, in place of refusing it.
    """

    calibrates: ClassVar[bool] = False
    ranks_scores: ClassVar[bool] = False
    measures_importance: ClassVar[bool] = False
    is_optional: ClassVar[bool] = False

    @abstractmethod
    def allocate(self, survey: Survey, sparsity: float) -> Mapping[Target, float]:
        """Each target's sparsity. Their mean, weighted by size, should be `sparsity`; `survey.spread` helps."""

    def check(self, targets: Sequence[Target], sparsity: float) -> None:  # noqa: B027
        """Raise InputError if these targets can't be served. Runs before any work."""


def unit_counts(sparsities: Mapping[Target, float], survey: Survey) -> dict[Target, int]:
    """Round to whole units of the pattern by largest remainder, so that the overall count is the nearest possible."""
    unit = {target: survey.pattern.unit_size(target.shape) for target in survey.targets}
    gone = {target: survey.pattern.removed(survey.masks.matrix(target)) for target in survey.targets}
    exact = {target: max(gone[target], sparsities[target] * target.size / unit[target]) for target in survey.targets}
    counts = {target: int(value + 1e-6) for target, value in exact.items()}
    missing = round(sum(exact[target] * unit[target] for target in exact))
    missing -= sum(counts[target] * unit[target] for target in counts)
    for target in sorted(exact, key=lambda target: counts[target] - exact[target]):
        if exact[target] > counts[target] and 2 * missing > unit[target]:
            counts[target] += 1
            missing -= unit[target]
    return counts
