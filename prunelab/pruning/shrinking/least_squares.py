"""Which inputs a layer can best do without, and the weights that make up for them."""

import math

import torch
from torch import Tensor

from prunelab.core.precision import cholesky_inverse, cholesky_solve
from prunelab.models.targets import Target
from prunelab.pruning.calibration.damping import cholesky, damped_correlation, enough_damping
from prunelab.pruning.calibration.statistics import InputStatistics

DAMPING = 0.02
ROUNDS = 32


def refit(target: Target, aim: Tensor, inputs: InputStatistics, columns: list[int] | None = None) -> None:
    """Make a layer give the outputs of the matrix `aim` as nearly as it can from those of its inputs."""
    solved = aim
    if columns is not None:
        correlation, scale = damped_correlation(inputs, enough_damping(inputs, DAMPING))
        wanted = correlation[columns] @ (aim * scale).T
        solved = torch.zeros_like(aim)
        solved[:, columns] = cholesky_solve(wanted, cholesky(inputs, correlation[columns][:, columns])).T
        solved /= scale
    target.assign(solved * (target.matrix() != 0))  # earlier zeros stay zero


def removal_costs(aim: Tensor, inputs: InputStatistics, outputs: Tensor | None, span: int, going: int) -> Tensor:
    """The error that removing each run of `span` inputs leaves, once the others have made up for it.

    Single inputs are removed a few at a time, as in ZipLM (Kurtic et al., 2023), since one that has a stand-in
    is only cheap while that other stays. Those that went cost minus infinity. `outputs` weighs the errors.
    """
    correlation, scale = damped_correlation(inputs, enough_damping(inputs, DAMPING))
    inverse, weight = cholesky_inverse(cholesky(inputs, correlation)), aim * scale
    if outputs is not None:
        weight = outputs.sqrt()[:, None] * weight if outputs.ndim == 1 else torch.linalg.cholesky(outputs).T @ weight
    if span > 1:
        runs = [slice(start, start + span) for start in range(0, len(inverse), span)]
        return torch.stack([(_solved(inverse[run, run], weight[:, run].T) * weight[:, run].T).sum() for run in runs])
    gone = torch.zeros(len(inverse), dtype=torch.bool, device=inverse.device)
    for start in range(0, going, step := max(1, math.ceil(going / ROUNDS))):
        costs = (weight.square().sum(0) / inverse.diagonal()).masked_fill(gone, torch.inf)
        chosen = costs.topk(min(step, going - start), largest=False).indices
        shares = _solved(inverse[chosen][:, chosen], inverse[chosen])
        weight.addmm_(weight[:, chosen], shares, alpha=-1)
        inverse.addmm_(inverse[:, chosen], shares, alpha=-1)
        gone[chosen] = True
    return (weight.square().sum(0) / inverse.diagonal()).masked_fill(gone, -torch.inf)


def _solved(matrix: Tensor, right: Tensor) -> Tensor:
    return cholesky_solve(right, torch.linalg.cholesky(matrix))
