"""What neurons and heads have in common: they are the inputs of one layer in each block."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from prunelab.models.slicing import keep
from prunelab.models.targets import Target, is_conv1d_projection, is_projection
from prunelab.pruning.shrinking.base import Kept
from prunelab.pruning.shrinking.rehearsal import zero_inputs
from prunelab.pruning.shrinking.units import Transformer, Unit


class Width(Unit):
    """Each unit is a run of `span` inputs to a layer, its reader. This class handles readers that are plain layers.

    Attributes:
        feeders: For each reader, the parameters that make its inputs, and their axes.
    """

    span = 1
    readers: list[Target]
    feeders: dict[Target, list[tuple[Tensor, int]]]

    @abstractmethod
    def rows_of(self, units: list[int], count: int, length: int) -> list[int]:
        """Where those of `count` units lie along a feeder's axis of that length."""

    def count_in(self, reader: Target) -> int:
        return reader.shape[1] // self.span

    def counts(self) -> dict[str, int]:
        return {reader.name: self.count_in(reader) for reader in self.readers}

    def staying(self, reader: Target, size: int) -> int:
        """How many of its units a reader keeps when the kind has that size."""
        return size

    def pick_in(self, reader: Target, scores: Tensor, size: int) -> list[int]:
        """The units that stay. With a row of scores for each expert, those of one expert after another."""
        return [unit for row in torch.atleast_2d(scores.cpu()) for unit in self.pick(row, self.staying(reader, size))]

    def trials(self, size: int) -> list[Kept]:
        generator = torch.Generator().manual_seed(0)
        scores = {
            each: torch.rand(len(each.parts()), self.count_in(each), generator=generator) for each in self.readers
        }
        return [{reader.name: self.pick_in(reader, scores[reader], size) for reader in self.readers}]

    def features(self, units: list[int]) -> list[int]:
        return [unit * self.span + offset for unit in units for offset in range(self.span)]

    def matrices(self, reader: Target) -> list[Tensor]:
        """All that hold weights of a reader's units."""
        return [reader.weight, *(weight for weight, _ in self.feeders[reader] if weight.ndim == 2)]

    def sum_inputs(self, scores: Tensor) -> Tensor:
        return scores.view(-1, self.span).sum(1)

    def sum_by_unit(self, reader: Target, scores_of: Callable[[Tensor], Tensor]) -> Tensor:
        """`scores_of` gives a score for each weight of one of the `matrices`."""
        total, count = self.sum_inputs(reader.as_matrix(scores_of(reader.weight)).sum(0)), self.count_in(reader)
        for weight, axis in (pair for pair in self.feeders[reader] if pair[0].ndim == 2):
            rows = torch.tensor([self.rows_of([unit], count, weight.shape[axis]) for unit in range(count)])
            total += scores_of(weight).sum(1 - axis)[rows].sum(1)
        return total

    def weight_squares(self, reader: Target) -> Tensor:
        """For each unit, of the weights that are its alone."""
        return Width.sum_by_unit(self, reader, lambda weight: weight.detach().float().square())

    @contextmanager
    def silenced(self, kept: Kept) -> Iterator[None]:
        with ExitStack() as hooks:
            for reader in (reader for reader in self.readers if not reader.routed):
                going = self.features(sorted(set(range(self.count_in(reader))) - set(kept[reader.name])))
                if going:
                    hooks.enter_context(reader.module.register_forward_pre_hook(partial(zero_inputs, going)))
            yield

    def cut(self, kept: Kept) -> None:
        for reader in (reader for reader in self.readers if not reader.routed):
            for weight, axis in self.feeders[reader]:
                keep(weight, axis, self.rows_of(kept[reader.name], self.count_in(reader), weight.shape[axis]))
            keep(reader.weight, _input_axis(reader.module), self.features(kept[reader.name]))


def reads(model: Transformer, name: str, axis: int) -> bool:
    """Whether that axis of a tensor runs over a linear layer's inputs."""
    layer = model.owner(name)
    return name.endswith(".weight") and is_projection(layer) and axis == _input_axis(layer)


def _input_axis(layer: nn.Module) -> int:
    return int(not is_conv1d_projection(layer))
