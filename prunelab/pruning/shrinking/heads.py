"""A transformer's attention heads."""

import math
from collections.abc import Callable
from itertools import product

from torch import Tensor

from prunelab.models.blueprint import ConfigChanges
from prunelab.models.slicing import keep
from prunelab.models.targets import Target
from prunelab.pruning.shrinking.base import Kept
from prunelab.pruning.shrinking.units import Transformer, UnavailableError, highest
from prunelab.pruning.shrinking.width import Width, reads


class Heads(Width):
    """Query heads come in groups that share keys and values. Whole groups go, and as many heads from each other."""

    name = "heads"

    def __init__(self, model: Transformer) -> None:
        super().__init__(model)
        config, self.readers = model.config, model.layers(model.attention_outputs())
        tied = f"a {config.model_type} config ties the number of heads to the hidden size, so it couldn't be loaded"
        if any(map(model.differs_by_layer, ("head_dim", "num_key_value_heads", "num_attention_heads"))):
            raise UnavailableError("the model's heads differ from layer to layer")
        if not self.readers or not getattr(config, "num_key_value_heads", None):
            raise UnavailableError(tied)
        self.size, self.groups = config.num_attention_heads, config.num_key_value_heads
        self.span, self.members = self.readers[0].shape[1] // self.size, self.size // self.groups
        axes = model.blueprint.axes(self._changes(1, 1))
        self.axes = {name: found[0] for name, found in axes.items()}
        if not any(reads(model, name, axis) for name, axis in self.axes.items()):
            raise UnavailableError(tied if self.size > 1 else "the model has one head")
        strangers = [name for name in axes if name.split(".")[-2] not in ("q_proj", "k_proj", "v_proj", "o_proj")]
        if strangers:
            raise UnavailableError(f"{strangers[0]} spans several heads")
        self.feeders = {reader: self._beside(reader, "q_proj") for reader in self.readers}
        self._keys_and_values = {reader: self._beside(reader, "k_proj", "v_proj") for reader in self.readers}
        self._shapes = {groups * members: (groups, members) for groups, members in self._shrinking_shapes()}

    def rows_of(self, units: list[int], count: int, length: int) -> list[int]:
        """A gated head has its gate right after its queries."""
        rows = length // count
        return [unit * rows + offset for unit in units for offset in range(rows)]

    def matrices(self, reader: Target) -> list[Tensor]:
        return super().matrices(reader) + [weight for weight, _ in self._keys_and_values[reader] if weight.ndim == 2]

    def sum_by_unit(self, reader: Target, scores_of: Callable[[Tensor], Tensor]) -> Tensor:
        total = super().sum_by_unit(reader, scores_of)
        for weight in (weight for weight, _ in self._keys_and_values[reader] if weight.ndim == 2):
            total += scores_of(weight).reshape(self.groups, -1).sum(1).repeat_interleave(self.members) / self.members
        return total

    def _beside(self, reader: Target, *names: str) -> list[tuple[Tensor, int]]:
        wanted = [f"{reader.name.rpartition('.')[0]}.{name}" for name in names]
        return [(each, 0) for layer, name in self.model.names.items() if name in wanted for each in layer.parameters()]

    def _shrinking_shapes(self) -> list[tuple[int, int]]:
        """(groups, heads in each), such that fewer heads never bring more keys and values than they save."""
        shapes = product(range(1, self.groups + 1), range(1, self.members + 1))
        chain: list[tuple[int, int]] = []
        heads, size = math.inf, math.inf
        for groups, members in sorted(shapes, key=lambda shape: (shape[0] * shape[1], shape[0]), reverse=True):
            smaller = groups * members < heads and groups * (members + 1) <= size
            if smaller and self.model.blueprint.configured(self._changes(groups, members)):
                chain.append((groups, members))
                heads, size = groups * members, groups * (members + 1)
        return chain

    def _changes(self, groups: int, members: int) -> ConfigChanges:
        return {"num_attention_heads": groups * members, "num_key_value_heads": groups, "head_dim": self.span}

    def changes(self, size: int) -> ConfigChanges:
        return self._changes(*self._shapes[size])

    def sizes(self) -> list[int]:
        return list(self._shapes)

    def fast_sizes(self, multiple: int) -> list[int]:
        return [size for size in self.sizes() if size == self.size or size * self.span % multiple == 0]

    def nearest(self, wanted: float) -> int:
        return min(self._shapes, key=lambda size: (round(abs(size - wanted), 6), -self._shapes[size][0], size))

    def shares(self, size: int) -> dict[str, float]:
        of_groups = self._shapes[size][0] / self.groups
        return {name: size / self.size if name.split(".")[-2][0] in "qo" else of_groups for name in self.axes}

    def pick(self, scores: Tensor, size: int) -> list[int]:
        by_group, (groups, members) = scores.view(self.groups, self.members), self._shapes[size]
        chosen = highest(by_group.topk(members).values.sum(1), groups)
        return [group * self.members + member for group in chosen for member in highest(by_group[group], members)]

    def cut(self, kept: Kept) -> None:
        super().cut(kept)
        for reader in self.readers:
            groups = sorted({head // self.members for head in kept[reader.name]})
            for weight, axis in self._keys_and_values[reader]:
                keep(weight, axis, self.features(groups))
        self.model.blueprint.adopt(self._changes(len(groups), len(kept[reader.name]) // len(groups)))
