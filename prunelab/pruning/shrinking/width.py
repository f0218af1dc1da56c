"""What neurons and heads have in common: they are the inputs of one layer in each block."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from prunelab.models.slicing import keep
from prunelab.models.targets import Target, is_conv1d_projection, is_projection
from prunelab.pruning.shrinking.base import Kept
from prunelab.pruning.shrinking.rehearsal import zero_inputs
from prunelab.pruning.shrinking.units import Transformer, Unit


class Feeder(NamedTuple):
    """A parameter that makes a reader's inputs.

    Attributes:
        rows: Where each unit lies along the axis: (units, rows). Units may share rows, as heads do their keys.
    """

    weight: Tensor
    axis: int
    rows: Tensor


class Width(Unit):
    """Each unit is a run of inputs to a layer, its reader. This class handles readers that are plain layers."""

    readers: list[Target]
    feeders: dict[Target, list[Feeder]]

    def span(self, reader: Target) -> int:
        """How many inputs a unit has."""
        return 1

    def count_in(self, reader: Target) -> int:
        return reader.shape[1] // self.span(reader)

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

    def features(self, reader: Target, units: list[int]) -> list[int]:
        span = self.span(reader)
        return [unit * span + offset for unit in units for offset in range(span)]

    def matrices(self, reader: Target) -> list[Tensor]:
        """All that hold weights of a reader's units."""
        return [reader.weight, *(feeder.weight for feeder in self._feeding_matrices(reader))]

    def _feeding_matrices(self, reader: Target) -> list[Feeder]:
        """A norm of each head's queries has two axes too."""
        return [feeder for feeder in self.feeders[reader] if feeder.weight in self._linear_weights]

    @cached_property
    def _linear_weights(self) -> set[Tensor]:
        return {layer.weight for layer in self.model.layers(self.model.names)}

    def sum_inputs(self, reader: Target, scores: Tensor) -> Tensor:
        return scores.view(-1, self.span(reader)).sum(1)

    def sum_by_unit(self, reader: Target, scores_of: Callable[[Tensor], Tensor], shared: bool = True) -> Tensor:
        """`scores_of` gives a score for each weight of one of the `matrices`. `shared` rows are divided evenly."""
        total = self.sum_inputs(reader, reader.as_matrix(scores_of(reader.weight)).sum(0))
        for weight, axis, rows in self._feeding_matrices(reader):
            owners = rows.flatten().bincount().to(total.device)
            by_row = scores_of(weight).sum(1 - axis) * (1 / owners if shared else owners == 1)
            total += by_row[rows].sum(1)
        return total

    def weight_squares(self, reader: Target) -> Tensor:
        """For each unit, of the weights that are its alone."""
        return self.sum_by_unit(reader, lambda weight: weight.detach().float().square(), shared=False)

    @contextmanager
    def silenced(self, kept: Kept) -> Iterator[None]:
        with ExitStack() as hooks:
            for reader in (reader for reader in self.readers if not reader.routed):
                going = self.features(reader, sorted(set(range(self.count_in(reader))) - set(kept[reader.name])))
                if going:
                    hooks.enter_context(reader.module.register_forward_pre_hook(partial(zero_inputs, going)))
            yield

    def cut(self, kept: Kept) -> None:
        for reader in (reader for reader in self.readers if not reader.routed):
            for weight, axis, rows in self.feeders[reader]:
                keep(weight, axis, rows[kept[reader.name]].unique().tolist())
            keep(reader.weight, _input_axis(reader.module), self.features(reader, kept[reader.name]))


def reads(model: Transformer, name: str, axis: int) -> bool:
    """Whether that axis of a tensor runs over a linear layer's inputs."""
    layer = model.owner(name)
    return name.endswith(".weight") and is_projection(layer) and axis == _input_axis(layer)


def _input_axis(layer: nn.Module) -> int:
    return int(not is_conv1d_projection(layer))
