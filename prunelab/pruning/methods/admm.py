"""Layer-wise pruning by the alternating direction method of multipliers (Boža, 2024; Meng et al., 2024)."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from prunelab.core.errors import check_at_least
from prunelab.core.precision import cholesky_inverse, eigh, linear
from prunelab.models.targets import zero_outside
from prunelab.pruning.calibration.damping import cholesky, damped_correlation, enough_damping
from prunelab.pruning.calibration.statistics import InputStatistics, Statistic
from prunelab.pruning.methods.base import Method
from prunelab.pruning.patterns.quota import Quota
from prunelab.pruning.patterns.shapes import Pattern

_PENALTIES = (0.06, 0.12, 0.25, 0.5, 1.0)  # a low one lets the mask explore, a high one settles it
_RAMP_SHARE = 0.15  # of the iterations, over which sparsity rises
_MOVING_SHARE = 0.9  # of the iterations, in which the mask may change
_RELAXATION = 1.4
_LEAST_DAMPING, _MOST_DAMPING = 0.01, 0.1

Pull = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class ADMM(Method):
    """Minimise the layer's output error over the mask and all survivors at once.

    With H = XᵀX scaled to a unit diagonal, a dense W and its masked twin Z are pulled together by a rising penalty p:
    Z keeps the largest of W + U, U gains W - Z, and W = W₀ + p(Z - U - W₀)(H + pI)⁻¹.

    Args:
        iterations: Each costs one product of the weight with an inputs-by-inputs matrix.
        damping: A ridge towards the original weights, as a share of each input's energy plus the median one. By
            default it falls from 0.1 with two calibration tokens for each input to 0.01 with twenty.
    """

    iterations: int = 30
    damping: float | None = None

    needs = Statistic.INPUT_GRAM
    ranks_units = "error"
    solves_together = True

    def __post_init__(self) -> None:
        check_at_least("pruning.method.iterations", self.iterations, len(_PENALTIES))
        check_at_least("pruning.method.damping", self.damping or 0, 0)

    def solve(self, weight: Tensor, inputs: InputStatistics, quota: Quota) -> tuple[Tensor, Tensor]:
        (correlation, scale), solvers = self._correlation(inputs), inputs.solvers
        own = solvers.stretch(len(weight))

        def pull_at(penalty: float) -> Pull:
            inverse = cholesky_inverse(cholesky(inputs, correlation.clone(), penalty)).mul_(penalty)
            inverse = inverse.T.contiguous()  # symmetric, and stored by columns
            return lambda gap: solvers.joined(linear(gap[own], inverse), len(gap))

        return self._iterate(weight, scale, quota, pull_at)

    def weighs_outputs(self, pattern: Pattern, sparsity: float) -> bool:
        return True

    def solve_weighed(
        self, weight: Tensor, inputs: InputStatistics, quota: Quota, outputs: Tensor
    ) -> tuple[Tensor, Tensor]:
        """With a matrix G of output weights the Hessian is G ⊗ H, which is diagonal in the two eigenbases."""
        if outputs.ndim == 1:
            return super().solve_weighed(weight, inputs, quota, outputs)
        correlation, scale = self._correlation(inputs)
        row_scale = outputs.diagonal().sqrt()[:, None]
        row_side, column_side = self._eigenbases(outputs / row_scale / row_scale.T, correlation, inputs)
        # The pull is a sum over the inputs' eigenvectors, so each process can take some of them.
        own = inputs.solvers.stretch(len(correlation))
        row_values, rows = row_side["values"].to(weight.device), row_side["vectors"].to(weight.device)
        column_values = column_side["values"][own].to(weight.device)
        columns = column_side["vectors"][:, own].to(weight.device)
        curvature = torch.outer(row_values.clamp(min=0), column_values.clamp(min=0))
        rows, rows_t, columns, columns_t = (basis.contiguous() for basis in (rows, rows.T, columns, columns.T))

        def pull_at(penalty: float) -> Pull:
            share = penalty / (curvature + penalty)

            def pull(gap: Tensor) -> Tensor:
                # linear(A, B) is ABᵀ, so each product also transposes for the next.
                rotated = linear(rows_t, linear(columns_t, gap)).mul_(share)
                if inputs.solvers.count == 1:
                    return linear(rows, linear(columns, rotated))
                return inputs.solvers.sum(linear(linear(rows, rotated.T), columns))  # the narrow factor first

            return pull

        return self._iterate(weight, row_scale * scale, quota, pull_at)

    def _eigenbases(self, of_outputs: Tensor, of_inputs: Tensor, inputs: InputStatistics) -> list[dict[str, Tensor]]:
        def basis(matrix: Tensor) -> dict[str, Tensor]:
            return dict(zip(("values", "vectors"), eigh(matrix), strict=True))

        jobs = [partial(basis, of_outputs), partial(inputs.shared, (self, "eigenbasis"), partial(basis, of_inputs))]
        return list(inputs.solvers.divide(jobs, [len(of_outputs) ** 3, len(of_inputs) ** 3]))

    def _correlation(self, inputs: InputStatistics) -> tuple[Tensor, Tensor]:
        damping = self.damping
        if damping is None:
            inputs_for_each_token = len(inputs.gram) / max(1, inputs.count)
            damping = min(max(0.2 * inputs_for_each_token, _LEAST_DAMPING), _MOST_DAMPING)
        return inputs.shared(self, lambda: damped_correlation(inputs, enough_damping(inputs, damping)))

    def _iterate(
        self, weight: Tensor, scale: Tensor, quota: Quota, pull_at: Callable[[float], Pull]
    ) -> tuple[Tensor, Tensor]:
        original = weight * scale
        dense, sparse, dual, mask = original, original, torch.zeros_like(original), quota.mask
        moving = round(_MOVING_SHARE * self.iterations)
        ramp = max(1, round(_RAMP_SHARE * self.iterations))
        penalty, pull = _PENALTIES[0], pull_at(_PENALTIES[0])
        for step in range(self.iterations):
            current = _PENALTIES[min(step * len(_PENALTIES) // moving, len(_PENALTIES) - 1)]
            if current != penalty:
                dual *= penalty / current
                penalty, pull = current, pull_at(current)
            proposal = torch.lerp(sparse, dense, _RELAXATION).add_(dual)
            if step < moving:
                mask = quota.select(proposal.square(), progress=1 - (1 - min(1, (step + 1) / ramp)) ** 3)
            sparse = zero_outside(proposal.clone(), mask)
            dual = proposal.sub_(sparse)
            dense = pull((sparse - dual).sub_(original)).add_(original)
        return (dense + dual) * mask / scale, mask
