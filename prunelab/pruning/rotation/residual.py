"""Learn the one rotation of the residual stream."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from prunelab.pruning.rotation.aims import Aim
from prunelab.pruning.rotation.moments import Layer, Side

_SIDES_IN_A_STEP = 4
_LINES_IN_A_STEP = 2048  # of a layer's side that isn't the stream


class StreamHarm:
    """The mean of each layer's harm over its harm without rotation. Each call looks at a few of them.

    Layers count by their size. Counting them by their effect on the loss lets a few outliers decide, and does worse.
    """

    def __init__(self, layers: Iterable[Layer], aim: Aim, identity: Tensor) -> None:
        self._aim = aim
        self._by_side: dict[Side, list[Layer]] = defaultdict(list)
        for layer in layers:
            self._by_side[layer.stream_side].append(layer)
        self._generator = torch.Generator().manual_seed(0)
        self._turns = self._shuffled()
        self.steps_in_a_pass = math.ceil(len(self._by_side) / _SIDES_IN_A_STEP)

        first = {layer: float(harm) for layer, harm in self._all_harms(identity).items() if harm > 0}
        size = sum(layer.target.size for layer in first)
        self._weights = {layer: layer.target.size / size / harm for layer, harm in first.items()}

    def __call__(self, rotation: Tensor) -> Tensor:
        sides = [next(self._turns) for _ in range(_SIDES_IN_A_STEP)]
        harms = self._harms(sides, rotation, self._generator)
        return torch.stack([harm * self._weights.get(layer, 0) for layer, harm in harms.items()]).sum()

    def total(self, rotation: Tensor) -> float:
        return sum(float(harm) * self._weights.get(layer, 0) for layer, harm in self._all_harms(rotation).items())

    def _all_harms(self, rotation: Tensor) -> dict[Layer, Tensor]:
        return self._harms(self._by_side, rotation, torch.Generator().manual_seed(0))

    def _harms(self, sides: Iterable[Side], rotation: Tensor, generator: torch.Generator) -> dict[Layer, Tensor]:
        """For each weight on average, in a random slice of each layer."""

        def draw(count: int) -> int:
            return int(torch.randint(count, (), generator=generator))

        harms = {}
        for side in sides:
            stream_costs = side.costs(rotation)
            for layer in self._by_side[side]:
                parts, is_reader = layer.target.parts(), layer.gain is not None
                part = parts[draw(len(parts))]
                slices = part.as_matrix(part.values()).split(_LINES_IN_A_STEP, 0 if is_reader else 1)
                index = draw(len(slices))
                weight = layer.rotated(slices[index], rotation)
                costs = layer.costs.split(_LINES_IN_A_STEP)[index].to(weight)
                outputs, inputs = (costs, stream_costs) if is_reader else (stream_costs, costs)
                harms[layer] = self._aim.harm(weight, outputs, inputs) / weight.numel()
        return harms

    def _shuffled(self) -> Iterator[Side]:
        sides = list(self._by_side)
        while True:
            yield from (sides[index] for index in torch.randperm(len(sides), generator=self._generator))
