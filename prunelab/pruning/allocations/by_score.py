"""Allocations that look at the weights, and at calibration data."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from prunelab.core.errors import InputError, check_fraction, check_positive
from prunelab.core.precision import cholesky_inverse
from prunelab.models.targets import Target
from prunelab.pruning.allocations.base import Allocation, Survey
from prunelab.pruning.calibration.damping import cholesky, damped_correlation
from prunelab.pruning.calibration.statistics import InputStatistics, Statistic
from prunelab.pruning.methods.base import ScoredMethod

_CURVE_POINTS = 1024
_DAMPING = 0.15


@dataclass(frozen=True)
class Global(Allocation):
    """One threshold on the method's scores for all layers. Tied layers share alike, and no layer is emptied."""

    ranks_scores = True

    def allocate(self, survey: Survey, sparsity: float) -> Mapping[Target, float]:
        method = survey.method
        assert isinstance(method, ScoredMethod)  # the pruner refuses any other

        def sorted_scores(target: Target, inputs: InputStatistics) -> Tensor:
            return torch.from_numpy(_sorted_unit_scores(survey, target, method.checked_score(target.matrix(), inputs)))

        scores = survey.measure(method.needs, sorted_scores)
        ordered = [scores[target].numpy() for target in survey.targets]

        def share_below(level: float) -> np.ndarray:
            threshold = _float32_at(level)
            return np.array([np.searchsorted(values, threshold) / len(values) for values in ordered])

        return survey.spread(sparsity, share_below)


@dataclass(frozen=True)
class OWL(Allocation):
    """Blocks with more outlying Wanda scores keep more of their weights (Yin et al., 2024).

    Args:
        outlier_factor: A score above this many times its block's mean is an outlier (the paper's M).
        limit: Half the gap between the sparsest block and the densest (the paper's λ).
    """

    outlier_factor: float = 5.0
    limit: float = 0.08

    calibrates = True

    def __post_init__(self) -> None:
        check_positive("pruning.allocation.outlier_factor", self.outlier_factor)
        check_fraction("pruning.allocation.limit", self.limit)

    def allocate(self, survey: Survey, sparsity: float) -> Mapping[Target, float]:
        norms = survey.measure(Statistic.INPUT_NORM, lambda target, inputs: inputs.norm)
        shares: dict[Target, float] = {}
        for members in survey.by_block():
            scores = torch.cat([(target.matrix().cpu().abs() * norms[target]).flatten() for target in members])
            outliers = (scores > self.outlier_factor * scores.mean()).count_nonzero()
            shares |= dict.fromkeys(members, int(outliers) / len(scores))
        share = np.array([shares[target] for target in survey.targets])
        relief = 2 * self.limit * (share - share.min()) / (np.ptp(share) or 1)
        return survey.spread(sparsity, lambda level: level * (1 + 2 * self.limit) - relief)


@dataclass(frozen=True)
class Sensitivity(Allocation):
    """Measure what removing each weight would cost the predictions, and take most where that is least.

    A weight's cost is w² f / [(XᵀX)⁻¹]ᵢᵢ: the output error left once its neighbours make up for it (Hassibi and Stork,
    1993), times the Fisher information f of that output.

    Args:
        strength: How far to trust the measurement, from 0 (every layer alike) to 1 (one threshold on the costs).
    """

    strength: float = 0.7

    calibrates = True
    measures_importance = True
    is_optional = True  # so that one recipe can be laid over every pattern

    def __post_init__(self) -> None:
        if not 0 <= self.strength <= 1:
            raise InputError(f"pruning.allocation.strength is {self.strength}, but it is a share from 0 to 1.")

    def allocate(self, survey: Survey, sparsity: float) -> Mapping[Target, float]:
        importance = survey.importance()
        quantiles = np.linspace(0, 1, _CURVE_POINTS)

        def cost_curve(target: Target, inputs: InputStatistics) -> Tensor | None:
            if target not in importance.outputs:
                return None
            weight = target.matrix()
            costs = weight.square() * _unexplained(inputs) * importance.energy(target).to(weight.device)[:, None]
            ordered = _sorted_unit_scores(survey, target, costs / inputs.count)
            return torch.from_numpy(ordered[(quantiles * (len(ordered) - 1)).astype(int)].clip(min=0).astype(float))

        curves = {target: curve.numpy() for target, curve in survey.measure(Statistic.INPUT_GRAM, cost_curve).items()}

        def shares(level: float) -> np.ndarray:
            threshold = _float32_at(level)
            return np.array(
                [np.interp(threshold, curves[t], quantiles) if t in curves else sparsity for t in survey.targets]
            )

        measured = np.array(list(survey.spread(sparsity, shares).values()))
        blend = self.strength * measured + (1 - self.strength) * sparsity
        return survey.spread(sparsity, lambda level: blend + 2 * level - 1)


def _unexplained(inputs: InputStatistics) -> Tensor:
    """1 / diag((XᵀX)⁻¹): the energy of each input that the others can't stand in for."""

    def compute() -> Tensor:
        correlation, scale = damped_correlation(inputs, _DAMPING)
        return scale.square() / cholesky_inverse(cholesky(inputs, correlation)).diagonal()

    return inputs.shared("unexplained", compute)


def _sorted_unit_scores(survey: Survey, target: Target, scores: Tensor) -> np.ndarray:
    return np.sort(survey.pattern.unit_scores(scores.float(), survey.masks.matrix(target)).cpu().numpy(), axis=None)


def _float32_at(level: float) -> np.float32:
    """Run through every float32 in order as the level rises from 0 to 1, so that bisection finds an exact threshold."""
    position = round((2 * level - 1) * int(np.float32(np.inf).view(np.int32)))
    return np.copysign(np.int32(abs(position)).view(np.float32), np.float32(position))
