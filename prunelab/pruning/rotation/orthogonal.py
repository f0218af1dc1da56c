"""Learn orthogonal matrices by gradient steps that stay orthogonal (Li et al., 2020)."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from prunelab.core.distributed import ALONE, Processes, Tensors
from prunelab.core.precision import eigh


@dataclass(frozen=True)
class Rotations:
    """Those that are allowed.

    Attributes:
        groups: A label for each channel. Only channels with the same one are mixed.
        keeps_mean: Whether the all-ones direction must stay where it is, as LayerNorm needs.
    """

    groups: Tensor
    keeps_mean: bool = False

    def project(self, skew: Tensor) -> Tensor:
        """The nearest generator of an allowed rotation."""
        labels = self.groups.to(skew.device)
        same = (labels == labels[:, None]).to(skew)
        skew = skew * same
        if not self.keeps_mean:
            return skew
        means = skew.sum(-1, keepdim=True) / same.sum(1, keepdim=True)
        return skew - (means - means.mT) * same

    def random(self) -> Tensor:
        width = len(self.groups)
        noise = torch.randn(width, width, generator=torch.Generator().manual_seed(0)) / width**0.5
        return _cayley(self.project(noise - noise.T))

    def principal_axes(self, moments: Tensor) -> Tensor:
        axes = torch.zeros_like(moments)
        for label in self.groups.unique():
            members = (self.groups == label).nonzero()[:, 0]
            axes[members[:, None], members] = eigh(moments[members[:, None], members])[1]
        return axes


class Descent:
    """Adam on the generator, with a rate that falls to zero over `count` steps. `start` may be a batch.

    `rate` is about the angle by which the first step turns a vector, whatever the width.
    """

    def __init__(self, allowed: Rotations, start: Tensor, count: int, rate: float) -> None:
        self._allowed, self._count, self._rate = allowed, count, rate / len(allowed.groups) ** 0.5
        self._rotation, self._step = start.clone(), torch.zeros_like(start)
        self._optimizer = torch.optim.Adam([self._step], eps=1e-12, foreach=False)
        self.done = 0

    def step(self, loss: Callable[[Tensor], Tensor], processes: Processes = ALONE) -> None:
        """The processes' losses add up."""
        with torch.enable_grad():
            (gradient,) = torch.autograd.grad(loss(self._rotation.requires_grad_()), self._rotation)
        rotation, width = self._rotation.detach(), self._rotation.shape[-1]
        relative = processes.sum(rotation.mT @ gradient)
        self._step.grad = self._allowed.project(relative - relative.mT)
        self._optimizer.param_groups[0]["lr"] = self._rate * (1 - self.done / self._count)
        self._step.zero_()
        self._optimizer.step()
        turned = rotation @ _cayley(self._allowed.project(self._step), processes.stretch(width))
        self._rotation = turned if processes.count == 1 else processes.joined(turned.T, width).T.contiguous()
        self.done += 1

    def result(self) -> Tensor:
        """One Newton-Schulz step removes what rounding has added up to."""
        return 1.5 * self._rotation - 0.5 * self._rotation @ self._rotation.mT @ self._rotation

    def state(self) -> Tensors:
        return {"rotation": self._rotation, **self._optimizer.state[self._step]}

    def restore(self, state: Tensors) -> None:
        moments = {name: tensor.to(self._step.device, copy=True) for name, tensor in state.items()}
        self._rotation, self.done = moments.pop("rotation"), int(state["step"])
        self._optimizer.state[self._step] = moments | {"step": state["step"].clone()}


def _cayley(skew: Tensor, columns: slice = slice(None)) -> Tensor:
    identity = torch.eye(skew.shape[-1], device=skew.device)
    return torch.linalg.solve(identity - skew / 2, (identity + skew / 2)[..., columns])
