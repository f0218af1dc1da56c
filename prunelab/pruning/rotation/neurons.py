"""Reorder an MLP's neurons, so that weights which matter don't meet in one N:M group (Pool and Yu, 2021)."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from prunelab.models.targets import Target
from prunelab.pruning.patterns.shapes import NOfM
from prunelab.pruning.rotation.moments import Layer
from prunelab.pruning.rotation.rewrite import Rewrite
from prunelab.pruning.rotation.stream import Sublayer

_ROUNDS = 24
_GROUPS_AT_ONCE = 512  # an assignment takes the cube of this


@dataclass(frozen=True, eq=False)
class Neurons:
    """Each of `readers` has an output for each neuron, or several runs of those, as a fused gate has."""

    readers: list[Target]
    writer: Target

    def trial(self) -> Tensor:
        return torch.randperm(self.writer.shape[1], generator=torch.Generator().manual_seed(0))

    def fold(self, rewrite: Rewrite, order: Tensor) -> None:
        for reader in self.readers:
            rewrite.change_outputs(reader, lambda rows: rows.unflatten(0, (-1, len(order)))[:, order].flatten(0, 1))
        rewrite.change_inputs(self.writer, lambda matrix: matrix[:, order])

    def learn(self, writer: Layer, stream_rotation: Tensor, pattern: NOfM) -> Tensor:
        weight = writer.rotated(self.writer.matrix(), stream_rotation)
        saliency = weight.square() * writer.costs.to(weight) * writer.stream_side.costs(stream_rotation)[:, None]
        return regrouped((saliency / saliency.mean().clamp(min=1e-30)).T.contiguous(), pattern)


def find_neurons(sublayers: Sequence[Sublayer]) -> list[Neurons]:
    """`sublayers` are those that hold no attention. Fused experts are left as they are."""
    found = []
    for each in sublayers:
        readers = [reader for reader in each.readers if reader.shape[0] % each.writer.shape[1] == 0]
        if readers and all(target.observable for target in (*readers, each.writer)):
            found.append(Neurons(readers, each.writer))
    return found


def regrouped(saliency: Tensor, pattern: NOfM) -> Tensor:
    """An order of the rows of (neurons, outputs) in which the pattern removes less.

    Each round takes one neuron out of each group, and puts them back by the best assignment (Zhang et al., 2024).
    Putting s into a group costs min(s, t), where t is the largest that the group would lose without it. And
    min(s, t) = (s + t - |s - t|) / 2, so the best assignment has the largest L1 distances.
    """
    from scipy.optimize import linear_sum_assignment  # it takes a while, and most runs don't need it

    generator, groups = torch.Generator().manual_seed(0), torch.arange(len(saliency)).view(-1, pattern.m)
    for _ in range(_ROUNDS):
        groups = groups.gather(1, torch.rand(groups.shape, generator=generator).argsort(1))
        groups = groups[torch.randperm(len(groups), generator=generator)]
        for some in groups.split(_GROUPS_AT_ONCE):
            thresholds = saliency[some[:, 1:]].sort(1).values[:, pattern.m - pattern.n - 1]
            distances = torch.cdist(thresholds, saliency[some[:, 0]], p=1)
            _, chosen = linear_sum_assignment(distances.cpu().numpy(), maximize=True)
            some[:, 0] = some[chosen, 0]
    return groups.flatten()
