"""Where a set of coupled channels lies in each layer that it passes through."""

from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.models.targets import CONVOLUTIONS, Target, is_matrix_layer


@dataclass(frozen=True)
class Slice:
    """Some of a layer's outputs or inputs.

    Attributes:
        places: Their indices in the layer.
        channels: The channel that each belongs to. After a flatten, a channel has many.
    """

    layer: Target
    is_output: bool
    places: Tensor
    channels: Tensor

    @property
    def size(self) -> int:
        """How many outputs or inputs the layer has in all."""
        module: Any = self.layer.module
        if self.layer.convolves:
            return int(module.out_channels if self.is_output else module.in_channels)
        return self.layer.shape[0 if self.is_output else 1]

    def sum_by_channel(self, scores: Tensor, width: int) -> Tensor:
        """From a score for each entry of the layer's matrix."""
        if self.is_output:
            by_place = scores.sum(1)
        else:
            groups = getattr(self.layer.module, "groups", 1)
            by_place = scores.unflatten(0, (groups, -1)).sum(1).reshape(self.size, -1).sum(1)
        return torch.zeros(width).index_add_(0, self.channels, by_place.float().cpu()[self.places])


@dataclass(frozen=True)
class Coupling:
    """A set of channels, with the layers that write them and that read them."""

    width: int
    slices: list[Slice]

    @classmethod
    def of(cls, graph: Any, group: Any, names: dict[nn.Module, str]) -> "Coupling":
        """From Torch-Pruning's group for all of the channels."""
        slices = []
        for item in group:
            module = item.dep.target.module
            if is_matrix_layer(module) and module in names:
                layer, is_output = (
                    Target(f"{names[module]}.weight", module),
                    graph.is_out_channel_pruning_fn(item.dep.handler),
                )
                slices.append(Slice(layer, is_output, torch.tensor(item.idxs), torch.tensor(item.root_idxs)))
        return cls(len(group[0].idxs), slices)

    def readers(self) -> dict[nn.Module, tuple[Target, Tensor]]:
        """The layers that can make up for a lost channel, each with every channel's columns: (width, columns)."""
        found = {}
        for each in self.slices:
            counts = each.channels.bincount(minlength=self.width)
            if not each.is_output and can_be_refitted(each.layer.module) and (counts == counts[0]).all():
                kernel = prod(getattr(each.layer.module, "kernel_size", ()))
                places = each.places[each.channels.argsort(stable=True)]
                columns = places[:, None] * kernel + torch.arange(kernel)
                found[each.layer.module] = each.layer, columns.view(self.width, -1)
        return found


def can_be_refitted(module: nn.Module) -> bool:
    """Whether all of its outputs come from the same input vectors."""
    return isinstance(module, nn.Linear) or (isinstance(module, CONVOLUTIONS) and module.groups == 1)
