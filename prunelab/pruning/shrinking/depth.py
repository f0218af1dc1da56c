"""A transformer's whole blocks."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from prunelab.models.batches import first_tensor, real_tokens
from prunelab.models.blocks import find_stacks
from prunelab.models.blueprint import ConfigChanges, differing_setting
from prunelab.models.divergence import as_rows
from prunelab.models.slicing import keep
from prunelab.pruning.calibration.segments import Segment
from prunelab.pruning.shrinking.base import Kept
from prunelab.pruning.shrinking.units import RankedAhead, Transformer, UnavailableError

# Lists that may be as long as the stack by chance.
_NOT_BY_LAYER = re.compile(r"_(ids?|tokens|section)$|^architectures$|^(conv|tdnn|_?out|stage)_|(?<!intermediate)_size$")
_OF_LAYERS = re.compile(r"_layers$|_layer_indices$|_attn_idxs$")  # may name some blocks by their places


def passed_on(like: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A block's input, in the form of its output `like`."""
    hidden = first_tensor((args, kwargs))
    return hidden if isinstance(like, Tensor) else (hidden, *like[1:])


class Layers(RankedAhead):
    """Where the blocks aren't alike, only those of the commonest shapes go."""

    name = "layers"

    def __init__(self, model: Transformer) -> None:
        super().__init__(model)
        stacks = find_stacks(model.body)
        if len(stacks) != 1:
            raise UnavailableError(
                f"the model has {len(stacks)} stacks of blocks, and only a single one can be shortened"
            )
        if getattr(model.config, "scale_attn_by_inverse_layer_idx", False):
            raise UnavailableError("this model's attention depends on its depth")
        self.blocks, self.size = stacks[0], len(stacks[0])
        shapes = list(map(_shapes, self.blocks))
        commonest = Counter(shapes).most_common(1)[0][0]
        self._usual = [index for index, each in enumerate(shapes) if each == commonest]  # so each saves as much
        self.are_alike = len(self._usual) == self.size
        self.stack, self.place = next(
            (each, name) for each, name in model.names.items() if list(each.children()) == self.blocks
        )
        self._by_layer = [
            key
            for key, values in vars(model.config).items()
            if isinstance(values, list | tuple) and len(values) == self.size and not _NOT_BY_LAYER.search(key)
        ]
        self._naming_layers = [
            key for key, values in vars(model.config).items() if _OF_LAYERS.search(key) and _are_places(values)
        ]
        inside = {weight for index in self._usual for weight in self.blocks[index].parameters()}
        self.axes = {name: 0 for name, each in model.model.named_parameters() if each in inside}
        self.scores = {self.place: torch.zeros(self.size)}

    def on(self, model: Transformer) -> Self:
        twin = super().on(model)
        vars(twin).update(_removable=self._removable, _outside=self._outside)  # each takes builds of the model
        return twin

    @cached_property
    def _removable(self) -> list[int]:
        """Some blocks that can go one after another."""
        going = self._going(self._usual[::-1], self.size - 1)
        if self.size > 1 and (
            not going or self.model.blueprint.configured(self._changes(self._but(going[:1]))) is None
        ):
            raise UnavailableError("the config has settings for each layer that prunelab can't shorten")
        return going

    @cached_property
    def _outside(self) -> dict[str, int]:
        """Tensors outside the stack that have a stretch for each block, with its axis. Gemma's embeddings may."""
        shorter = self.model.blueprint.built(self.changes(self.sizes()[:2][-1]))
        inside, found = set(self.stack.parameters()), {}
        outside = {name: each for name, each in self.model.model.named_parameters() if each not in inside}
        for name, weight in shorter.named_parameters() if shorter else ():
            if name in outside and outside[name].shape != weight.shape:
                found[name] = next(axis for axis, size in enumerate(outside[name].shape) if size != weight.shape[axis])
        return found

    def _going(self, order: list[int], count: int) -> list[int]:
        """Up to that many blocks in that order, without those that the config couldn't do without by then."""
        if self.are_alike:
            return order[:count]
        going: list[int] = []
        for index in order:
            if len(going) < count and self._can_describe(self._but([*going, index])):
                going.append(index)
        return going

    def _can_describe(self, indices: list[int]) -> bool:
        built = self.model.blueprint.built(self._changes(indices))
        if built is None:
            return False
        blocks = list(built.get_submodule(self._path).children())
        pairs = zip(blocks, (self.blocks[index] for index in indices), strict=True)
        return all(_shapes(new) == _shapes(old) and not differing_setting(new, old) for new, old in pairs)

    @property
    def _path(self) -> str:
        return next(name for name, module in self.model.model.named_modules() if module is self.stack)

    def _but(self, going: list[int]) -> list[int]:
        return [index for index in range(self.size) if index not in going]

    def changes(self, size: int) -> ConfigChanges:
        return self._changes(self._but(self._removable[: self.size - size]))

    def _changes(self, indices: list[int]) -> ConfigChanges:
        changes: dict[str, Any] = {"num_hidden_layers": len(indices)}
        for key in self._by_layer:  # read now, as cutting the neurons may have changed them
            changes[key] = [vars(self.model.config)[key][index] for index in indices]
        for key in self._naming_layers:
            changes[key] = [indices.index(index) for index in vars(self.model.config)[key] if index in indices]
        overrides = self.model.overrides()
        if overrides:
            own = {position: overrides.get(index) for position, index in enumerate(indices)}
            changes["per_layer_config"] = {position: each for position, each in own.items() if each}
        return changes

    def sizes(self) -> list[int]:
        return list(range(self.size, self.size - len(self._removable) - 1, -1))

    def shares(self, size: int) -> dict[str, float]:
        inside = dict.fromkeys(self.axes, 1 - (self.size - size) / len(self._usual))
        return inside | dict.fromkeys(self._outside, size / self.size)

    def pick(self, scores: Tensor, size: int) -> list[int]:
        order = [index for index in scores.argsort(stable=True).tolist() if index in self._usual]
        going = self._going(order, self.size - size)
        return self._but(going if len(going) == self.size - size else self._removable[: self.size - size])

    def counts(self) -> dict[str, int]:
        return {self.place: len(list(self.stack.children()))}

    def nearest(self, wanted: float) -> int:
        return max(self.sizes()[-1], self.size - round(self.size - wanted))

    def trials(self, size: int) -> list[Kept]:
        """The first blocks go, or the last. Or the second does, which shifts any pattern that repeats."""
        places = torch.arange(self.size)
        orders = (places, -places, places.where(places > 0, self.size))
        return [{self.place: list(each)} for each in dict.fromkeys(tuple(self.pick(order, size)) for order in orders)]

    @contextmanager
    def silenced(self, kept: Kept) -> Iterator[None]:
        def pass_on(block: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
            return passed_on(output, *args, **kwargs)

        with ExitStack() as hooks:
            for index in set(range(self.size)) - set(kept[self.place]):
                hooks.enter_context(self.blocks[index].register_forward_hook(pass_on, with_kwargs=True))
            yield

    def rank_by_weights(self) -> None:
        matrices = ([weight for weight in block.parameters() if weight.ndim > 1] for block in self.blocks)
        self.scores[self.place] = torch.tensor(
            [sum(float(w.float().square().sum()) for w in each) for each in matrices]
        )

    def observe(self, segment: Segment) -> None:
        """One minus the mean cosine between a block's input and output (Men et al., 2024)."""
        cosines: list[Tensor] = []
        for index, batch in enumerate(segment.batches):
            entering, leaving = (as_rows(x, real_tokens(batch)) for x in segment.entering_and_leaving(index))
            cosines.append(functional.cosine_similarity(entering, leaving.float()))
        every = torch.cat(segment.compute.processes.gather(torch.cat(cosines).cpu()))
        self.scores[self.place][self.blocks.index(cast(nn.Module, segment.block))] = 1 - float(every.mean())

    def cut(self, kept: Kept) -> None:
        indices, outside = kept[self.place], self._outside
        changes = self._changes(indices)
        if outside:
            self.model.blueprint.adopt(changes, but=set(self.stack.modules()))
        for name, axis in outside.items():
            tensor = self.model.tensor(name)
            keep(tensor, axis, torch.arange(tensor.shape[axis]).view(self.size, -1)[indices].flatten().tolist())
        del cast(nn.ModuleList, self.stack)[:]
        for position, index in enumerate(indices):
            self.stack.add_module(str(position), self.blocks[index])

            for module in self.blocks[index].modules():
                for key in vars(module).keys() & {"layer_idx", "layer_id"}:  # its place in the cache
                    vars(module)[key] = position
        self.model.blueprint.update_config(changes)


def _shapes(block: nn.Module) -> tuple[tuple[str, torch.Size], ...]:
    return tuple((name, each.shape) for name, each in block.named_parameters())


def _are_places(values: Any) -> bool:
    """And not a flag for each block, which two of could pass for."""
    is_list = isinstance(values, list) and all(type(value) is int for value in values)
    return is_list and values == sorted(set(values)) and values != [0, 1]
