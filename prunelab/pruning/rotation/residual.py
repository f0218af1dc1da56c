"""Learn the one rotation of the residual stream."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from prunelab.core.distributed import Processes
from prunelab.models.sampling import reshuffled
from prunelab.pruning.rotation.aims import Aim
from prunelab.pruning.rotation.moments import Layer, Side

_SIDES_IN_A_STEP = 4
_LINES_IN_A_STEP = 2048  # of a layer's side that isn't the stream


class _Slice(NamedTuple):
    """Some lines of one of a layer's parts."""

    layer: Layer
    part: int
    lines: slice


Sample = list[list[_Slice]]  # for some sides, a random slice of each of their layers


class StreamHarm:
    """The mean of each layer's harm over its harm without rotation. Each step looks at a few of them.

    Layers count by their size. Counting them by their effect on the loss lets a few outliers decide, and does worse.
    """

    def __init__(self, layers: Iterable[Layer], aim: Aim, identity: Tensor, processes: Processes) -> None:
        self._aim, self._processes, self._width = aim, processes, len(identity)
        self._by_side: dict[Side, list[Layer]] = defaultdict(list)
        for layer in layers:
            self._by_side[layer.stream_side].append(layer)
        self.steps_in_a_pass = math.ceil(len(self._by_side) / _SIDES_IN_A_STEP)

        first = {layer: float(harm) for layer, harm in self._all_harms(identity).items() if harm > 0}
        size = sum(layer.target.size for layer in first)
        self._weights = {layer: layer.target.size / size / harm for layer, harm in first.items()}

    def samples(self) -> Iterator[Sample]:
        """For each step in turn, this process's share of it."""
        generator = torch.Generator().manual_seed(0)
        turns = reshuffled(list(self._by_side), generator)
        while True:
            sample = self._drawn([next(turns) for _ in range(_SIDES_IN_A_STEP)], generator)
            costs = [self._width + sum(len(each.layer.costs[each.lines]) for each in side) for side in sample]
            owners = self._processes.owners(costs)
            yield [side for side, owner in zip(sample, owners, strict=True) if owner == self._processes.index]

    def of(self, sample: Sample, rotation: Tensor) -> Tensor:
        harms = [harm * self._weights.get(layer, 0) for layer, harm in self._harms(sample, rotation)]
        return torch.stack(harms).sum() if harms else 0 * rotation.sum()

    def total(self, rotation: Tensor) -> float:
        return sum(float(harm) * self._weights.get(layer, 0) for layer, harm in self._all_harms(rotation).items())

    def _all_harms(self, rotation: Tensor) -> dict[Layer, Tensor]:
        return dict(self._harms(self._drawn(self._by_side, torch.Generator().manual_seed(0)), rotation))

    def _harms(self, sample: Sample, rotation: Tensor) -> Iterator[tuple[Layer, Tensor]]:
        """For each weight on average."""
        for slices in sample:
            stream_costs = slices[0].layer.stream_side.costs(rotation)
            for layer, index, lines in slices:
                part, is_reader = layer.target.parts()[index], layer.gain is not None
                matrix = part.as_matrix(part.values())
                weight = layer.rotated(matrix[lines] if is_reader else matrix[:, lines], rotation)
                costs = layer.costs[lines].to(weight)
                outputs, inputs = (costs, stream_costs) if is_reader else (stream_costs, costs)
                yield layer, self._aim.harm(weight, outputs, inputs) / weight.numel()

    def _drawn(self, sides: Iterable[Side], generator: torch.Generator) -> Sample:
        def slice_of(layer: Layer) -> _Slice:
            counts = len(layer.target.parts()), math.ceil(len(layer.costs) / _LINES_IN_A_STEP)
            part, index = (int(torch.randint(count, (), generator=generator)) for count in counts)
            return _Slice(layer, part, slice(index * _LINES_IN_A_STEP, (index + 1) * _LINES_IN_A_STEP))

        return [[slice_of(layer) for layer in self._by_side[side]] for side in sides]
