"""Make a Gram matrix safe to invert, and note whenever that takes more damping than was asked for."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from prunelab.pruning.calibration.statistics import InputStatistics

_UNDERSAMPLED_DAMPING = 0.1
_LEAST_RETRY_DAMPING = 1e-4
_MOST_DAMPING = 1e3


def enough_damping(inputs: "InputStatistics", damping: float) -> float:
    """`damping`, or more if there were too few vectors to tell the inputs apart."""
    if not 0 < inputs.count < len(inputs.gram):
        return damping
    damping = max(_UNDERSAMPLED_DAMPING, 2 * damping)
    inputs.notes.add(
        f"Calibration gave fewer vectors than the layer has inputs, so damping was raised to {damping:g}. "
        "Raise pruning.calibration_samples"
    )
    return damping


def damped_correlation(inputs: "InputStatistics", damping: float) -> tuple[Tensor, Tensor]:
    """Return C and s, where C has a unit diagonal and sCs is XᵀX plus a ridge.

    Each input's ridge is `damping` times the sum of its own energy and the median one. The median protects features
    that are rare in the calibration data.
    """
    energy = inputs.gram.diagonal()
    scale = (energy + damping * (energy + energy.median())).clamp(min=1e-12 * float(energy.max())).sqrt()
    return (inputs.gram / scale).div_(scale[:, None]).fill_diagonal_(1), scale


def upper_factor(inputs: "InputStatistics", damping: float) -> Tensor:
    """The upper triangular R for which RRᵀ is the damped Gram matrix."""
    return cholesky(inputs, inputs.gram.flip(0, 1), enough_damping(inputs, damping)).flip(0, 1)


def cholesky(inputs: "InputStatistics", matrix: Tensor, damping: float = 0.0) -> Tensor:
    """Add `damping` times its mean diagonal to a form of the Gram matrix, in place, and factor it as LLᵀ.

    Returns L. If the matrix would be singular, more damping is used and noted.
    """
    diagonal, asked = matrix.diagonal().clone(), damping
    while damping < _MOST_DAMPING:
        matrix.diagonal().copy_(diagonal + damping * diagonal.mean())
        factor, failed = torch.linalg.cholesky_ex(matrix)
        if not failed:
            if damping > asked:
                inputs.notes.add(f"The Gram matrix was singular, so damping was raised to {damping:g}")
            return factor
        damping = max(10 * damping, _LEAST_RETRY_DAMPING)
    raise FloatingPointError("No damping makes the Gram matrix of the calibration inputs positive definite.")
