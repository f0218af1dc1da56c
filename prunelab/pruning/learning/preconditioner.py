"""A low-rank preconditioner for the steps of a masked matrix.

A few directions among a layer's inputs and outputs hold most of its gradient, and they limit the learning rate.
Shampoo (Gupta et al., 2018) evens out all directions, with state that grows as the square of the layer's width. Damping
only the strongest ones needs a few vectors for each side.
"""

import torch
from torch import Tensor

_POWER = 0.5  # of the inverse covariance, which is whitening
_NEWEST_SHARE = 0.2  # of the running covariance
_LEAST_OVERLAP = 0.05
_SURVIVORS_PER_DIRECTION = 8  # in a row; with fewer, the masked directions are too alike to be damped together
_TINY = torch.finfo().tiny


def preconditioned(step: Tensor, keep: Tensor | None, state: dict[str, Tensor], rank: int) -> Tensor:
    """The survivors' step with its strongest directions damped, and as long as it was. Pruned entries pass unchanged.

    `state` is the weight's optimizer state, which has the number of steps and gets the directions.
    """
    matrix = step.flatten(1)
    mask = torch.ones_like(matrix) if keep is None else keep.flatten(1).to(matrix.dtype)
    unit = matrix / matrix.norm().clamp(min=_TINY)
    result = unit * mask
    survivors, length, sides = int(mask.count_nonzero()), result.norm() * matrix.norm(), []
    for name, turn in (("columns", lambda each: each), ("rows", torch.t)):
        count = min(rank, survivors // len(turn(unit)) // _SURVIVORS_PER_DIRECTION)
        if count:
            basis, damping = _strongest(turn(unit), count, state, name)
            # Each row can only move along the part of a direction that its survivors cover.
            sides.append((turn(result), basis, damping / (turn(mask) @ basis.square()).clamp(min=_LEAST_OVERLAP)))
    for view, basis, damping in sides + sides[::-1]:  # there and back, which keeps the preconditioner symmetric
        view.addmm_((view @ basis).mul_(damping), basis.T, alpha=-1)
        result.mul_(mask)
    result.mul_(length / result.norm().clamp(min=_TINY))
    return torch.lerp(matrix, result, mask).view(step.shape)


def _strongest(rows: Tensor, count: int, state: dict[str, Tensor], name: str) -> tuple[Tensor, Tensor]:
    """The top eigenvectors of the rows' running covariance, and the share of each to remove in one pass.

    Each call is one round of subspace iteration. The rows' squares sum to 1, and so do all the eigenvalues.
    """
    width, share = rows.shape[1], max(1 / float(state["step"]), _NEWEST_SHARE)
    if f"{name}_basis" not in state:
        start = torch.randn(width, count, generator=torch.Generator().manual_seed(0)).to(rows.device)
        state[f"{name}_basis"], state[f"{name}_strengths"] = _orthonormal(rows.T @ (rows @ start))
    basis, strengths = state[f"{name}_basis"], state[f"{name}_strengths"]
    basis, strengths = _orthonormal(torch.lerp(basis * strengths, rows.T @ (rows @ basis), share))
    state[f"{name}_basis"], state[f"{name}_strengths"] = basis, strengths
    rest = (1 - strengths.sum()).clamp(min=1e-4) / (width - count)
    return basis, 1 - (rest / strengths).clamp(max=1) ** (_POWER / 2)


def _orthonormal(vectors: Tensor) -> tuple[Tensor, Tensor]:
    basis, triangle = torch.linalg.qr(vectors.cpu())  # it is small, and not every device has QR
    return basis.contiguous().to(vectors.device), triangle.diagonal().abs().to(vectors.device)
