"""Learn orthogonal matrices by gradient steps that stay orthogonal (Li et al., 2020)."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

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

    def learn(
        self, loss: Callable[[Tensor], Tensor], start: Tensor, steps: Iterable[int], count: int, rate: float
    ) -> Tensor:
        """Adam on the generator, with a rate that falls to zero over `count` steps. `start` may be a batch.

        `rate` is about the angle by which the first step turns a vector, whatever the width.
        """
        rotation, step = start.clone(), torch.zeros_like(start)
        optimizer = torch.optim.Adam([step], eps=1e-12, foreach=False)
        for done in steps:
            with torch.enable_grad():
                (gradient,) = torch.autograd.grad(loss(rotation.requires_grad_()), rotation)
            rotation = rotation.detach()
            relative = rotation.mT @ gradient
            step.grad = self.project(relative - relative.mT)
            optimizer.param_groups[0]["lr"] = rate / len(self.groups) ** 0.5 * (1 - done / count)
            step.zero_()
            optimizer.step()
            rotation = rotation @ _cayley(self.project(step))
        # One Newton-Schulz step removes what rounding has added up to.
        return 1.5 * rotation - 0.5 * rotation @ rotation.mT @ rotation


def _cayley(skew: Tensor) -> Tensor:
    identity = torch.eye(skew.shape[-1], device=skew.device)
    return torch.linalg.solve(identity - skew / 2, identity + skew / 2)
