"""A transformer's attention heads."""

import math
from itertools import product

import torch
from torch import Tensor

from prunelab.models.blueprint import ConfigChanges
from prunelab.models.targets import Target, is_norm
from prunelab.pruning.shrinking.base import Kept
from prunelab.pruning.shrinking.units import Transformer, UnavailableError, highest
from prunelab.pruning.shrinking.width import Feeder, Width, reads

_GROUPS = "num_key_value_heads"


class Heads(Width):
    """Query heads come in groups that share keys and values. Whole groups go, and as many heads from each other.

    All groups stay if blocks have different numbers of them, or use each other's keys and values. A config that
    names no groups counts as one group that shares nothing.
    """

    name = "heads"

    def __init__(self, model: Transformer) -> None:
        super().__init__(model)
        config, self.readers = model.config, model.layers(model.attention_outputs())
        tied = f"a {config.model_type} config ties the number of heads to the hidden size, so it couldn't be loaded"
        if model.differs_by_layer("num_attention_heads"):
            raise UnavailableError("the number of heads differs from layer to layer")
        if not self.readers or not model.setting("num_attention_heads"):
            raise UnavailableError(tied)
        self.size = config.num_attention_heads
        self._spans = {reader.name: reader.shape[1] // self.size for reader in self.readers}
        self._groups_in = {reader.name: self._stated_groups(reader) for reader in self.readers}
        self.groups = math.lcm(*self._groups_in.values())
        self._keeps_groups = not model.setting(_GROUPS) or bool(model.setting("num_kv_shared_layers"))
        self._fewest_groups = self.groups if self._keeps_groups else 1
        states_size = model.differs_by_layer("head_dim") or model.setting("head_dim")
        self._head_size = {} if states_size else {"head_dim": self.span(self.readers[0])}

        self.axes = {
            name: found[0] for name, found in model.blueprint.axes(self._changes(self._fewest_groups, 1)).items()
        }
        if not any(reads(model, name, axis) for name, axis in self.axes.items()):
            raise UnavailableError(tied if self.size > self._fewest_groups else "the model has no head to spare")
        self._rows_per_head = self._count_rows_per_head()
        lengths = {name: model.tensor(name).shape[axis] for name, axis in self.axes.items()}
        self._own_shares = {name: self.size * rows / lengths[name] for name, rows in self._rows_per_head.items()}
        self.feeders = {reader: [] for reader in self.readers}
        for name, axis in self.axes.items():
            reader = self._reader_beside(name)
            if model.tensor(name) is not reader.weight:
                self.feeders[reader].append(Feeder(model.tensor(name), axis, self._rows(name, reader)))
        self._shapes = {groups * members: (groups, members) for groups, members in self._shrinking_shapes()}

    def span(self, reader: Target) -> int:
        return self._spans[reader.name]

    def _stated_groups(self, reader: Target) -> int:
        model = self.model
        if not model.differs_by_layer(_GROUPS):
            return model.setting(_GROUPS) or 1
        index = next(index for index, block in enumerate(model.blocks) if reader.module in block.modules())
        return getattr(model.config.per_layer_config[index], _GROUPS)

    def _count_rows_per_head(self) -> dict[str, int]:
        """How much each tensor grows with a query head. The rest of it belongs to the groups."""
        groups = self._fewest_groups
        one, two = (self.model.blueprint.built(self._changes(groups, members)) for members in (1, 2))
        if one is None or two is None:
            raise UnavailableError(f"a {self.model.config.model_type} can't be built with other numbers of heads")
        fewer, more = one.state_dict(), two.state_dict()
        return {name: (more[name].shape[axis] - fewer[name].shape[axis]) // groups for name, axis in self.axes.items()}

    def _reader_beside(self, name: str) -> Target:
        owner = self.model.owner(name)
        path = f"{self.model.names[owner]}."
        found = next((each for each in self.readers if path.startswith(f"{each.name.rpartition('.')[0]}.")), None)
        if found is None or (is_norm(owner) and self.model.tensor(name).ndim == 1):
            raise UnavailableError(f"{name} spans several heads")
        return found

    def _rows(self, name: str, reader: Target) -> Tensor:
        """A head's own rows, and then its group's. A fused layer has all the queries, the keys, and the values."""
        groups, own = self._groups_in[reader.name], self.size * self._rows_per_head[name]
        rows = torch.arange(self.model.tensor(name).shape[self.axes[name]])
        runs = 2 if own else 1
        if own > len(rows) or (len(rows) - own) % (runs * groups):
            raise UnavailableError(f"{name} spans several heads")
        shared = rows[own:].view(runs, groups, (len(rows) - own) // (runs * groups)).transpose(0, 1).flatten(1)
        by_head = rows[:own].view(self.size, self._rows_per_head[name])
        return torch.cat([by_head, shared.repeat_interleave(self.size // groups, 0)], 1)

    def _shrinking_shapes(self) -> list[tuple[int, int]]:
        """(groups, heads in each), such that fewer heads never bring more keys and values than they save."""
        shapes = product(range(self._fewest_groups, self.groups + 1), range(1, self.size // self.groups + 1))
        chain: list[tuple[int, int]] = []
        heads, size = math.inf, math.inf
        for groups, members in sorted(shapes, key=lambda shape: (shape[0] * shape[1], shape[0]), reverse=True):
            smaller = groups * members < heads and groups * (members + 1) <= size
            if smaller and self.model.blueprint.configured(self._changes(groups, members)):
                chain.append((groups, members))
                heads, size = groups * members, groups * (members + 1)
        return chain

    def _changes(self, groups: int, members: int) -> ConfigChanges:
        of_groups = {} if self._keeps_groups else {_GROUPS: groups}
        return {"num_attention_heads": groups * members} | of_groups | self._head_size

    def changes(self, size: int) -> ConfigChanges:
        return self._changes(*self._shapes[size])

    def sizes(self) -> list[int]:
        return list(self._shapes)

    def fast_sizes(self, multiple: int) -> list[int]:
        span = math.gcd(*self._spans.values())
        return [size for size in self.sizes() if size == self.size or size * span % multiple == 0]

    def nearest(self, wanted: float) -> int:
        return min(self._shapes, key=lambda size: (round(abs(size - wanted), 6), -self._shapes[size][0], size))

    def shares(self, size: int) -> dict[str, float]:
        return {
            name: own * size / self.size + (1 - own) * self._shapes[size][0] / self.groups
            for name, own in self._own_shares.items()
        }

    def pick_in(self, reader: Target, scores: Tensor, size: int) -> list[int]:
        by_group = scores.cpu().view(self._groups_in[reader.name], -1)
        groups = len(by_group) if self._keeps_groups else self._shapes[size][0]
        members = size // groups
        chosen = highest(by_group.topk(members).values.sum(1), groups)
        return [group * by_group.shape[1] + member for group in chosen for member in highest(by_group[group], members)]

    def cut(self, kept: Kept) -> None:
        super().cut(kept)
        heads = kept[self.readers[0].name]
        groups = self.groups if self._keeps_groups else len({head * self.groups // self.size for head in heads})
        self.model.blueprint.adopt(self._changes(groups, len(heads) // groups))
