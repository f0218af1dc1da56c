"""What a basis is chosen for, as the harm that it would do to a layer."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from prunelab.core.grids import GROUP
from prunelab.pruning.patterns.shapes import Group, Pattern, Unstructured


class Aim(ABC):
    @abstractmethod
    def harm(self, weight: Tensor, outputs: Tensor, inputs: Tensor) -> Tensor:
        """In all, if an error e in weight[i, j] does the harm e² · outputs[i] · inputs[j]."""


@dataclass(frozen=True)
class Masking(Aim):
    """The saliency of the weights that the pattern would remove."""

    pattern: Pattern
    sparsity: float

    def harm(self, weight: Tensor, outputs: Tensor, inputs: Tensor) -> Tensor:
        squares, shape = weight.square(), (len(outputs), len(inputs))
        pattern = self.pattern if self.pattern.fits(shape) else Unstructured()  # a slice of a layer may not fit
        with torch.no_grad():
            saliency = (squares * inputs).mul_(outputs[:, None])
            count = round(self.sparsity * weight.numel() / pattern.unit_size(shape))
            kept = pattern.select(saliency, torch.ones_like(saliency, dtype=torch.bool), count, Group.LAYER)
        return outputs @ (squares * ~kept) @ inputs


@dataclass(frozen=True)
class Rounding(Aim):
    """A group's step is set by its largest weight, and each of its weights is off by about that step."""

    def harm(self, weight: Tensor, outputs: Tensor, inputs: Tensor) -> Tensor:
        whole = len(inputs) // GROUP * GROUP
        largest = weight[:, :whole].unflatten(1, (-1, GROUP)).square().amax(2)
        return outputs @ largest @ inputs[:whole].view(-1, GROUP).sum(1)
