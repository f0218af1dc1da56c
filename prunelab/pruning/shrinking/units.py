"""A transformer, and what all its kinds of unit have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from prunelab.core.errors import InputError
from prunelab.models.blocks import find_blocks
from prunelab.models.blueprint import Blueprint, ConfigChanges
from prunelab.models.scope import model_to_shrink
from prunelab.models.targets import Target, is_projection
from prunelab.pruning.calibration.segments import IsolatedBlock
from prunelab.pruning.shrinking.base import Kept

_STEPS_IN_A_WIDTH = 32  # at least, so that a target can be met closely
_FAST_MULTIPLES = (128, 64, 32, 16, 8, 4, 2, 1)


class UnavailableError(InputError):
    """Why a model can't lose a kind of unit."""


def highest(scores: Tensor, count: int) -> list[int]:
    """The indices of the highest scores, in their own order. Of tied units the earlier go first, as weights do."""
    return sorted(scores.argsort(stable=True)[len(scores) - count :].tolist())


class Transformer:
    """A Hugging Face model, on its own or inside another module."""

    def __init__(self, network: nn.Module) -> None:
        model: Any = model_to_shrink(network)
        if model is None or not find_blocks(model):
            raise UnavailableError(f"the network is a {type(network).__name__}, not a transformer from transformers")
        model = getattr(model, "_orig_mod", model)  # under torch.compile
        self.model, self.config, self.blueprint = model, model.config, Blueprint(model)
        self.is_whole = set(network.parameters()) == set(model.parameters()) and model.base_model is not model
        self.names = {module: name for name, module in network.named_modules()}

    def tensor(self, name: str) -> Tensor:
        owner, _, attribute = name.rpartition(".")
        return getattr(self.model.get_submodule(owner), attribute)

    def owner(self, name: str) -> nn.Module:
        return self.model.get_submodule(name.rpartition(".")[0])

    def target(self, layer: nn.Module) -> Target:
        return Target(f"{self.names[layer]}.weight", layer)

    def layers(self, modules: Iterable[nn.Module]) -> list[Target]:
        """The linear layers among some modules, in the network's order."""
        chosen = set(modules)
        return [self.target(module) for module in self.names if module in chosen and is_projection(module)]

    def attention_outputs(self) -> list[nn.Module]:
        """The last linear layer of each attention module, which reads the heads."""
        found: list[nn.Module] = []
        inner: set[nn.Module] = set()
        for module in (each for block in find_blocks(self.model) for each in block.modules()):
            if type(module).__name__.endswith("Attention") and module not in inner:
                inner |= set(module.modules())
                layers = [each for each in module.modules() if is_projection(each)]
                found += [each for each in layers if self.names[each].endswith("o_proj")] or layers[-1:]
        return found

    def landmarks(self) -> list[Target]:
        """A layer or more of each block, for a walk that only needs the blocks."""
        return self.layers(
            self.attention_outputs() or (each for block in find_blocks(self.model) for each in block.modules())
        )


class Unit(ABC):
    """One kind of unit. A config has one number for it, so every block keeps as many.

    The constructor raises UnavailableError if the model can't lose any.

    Attributes:
        size: How many a place has at first.
        axes: By the name of each tensor that has these units, its axis that does.
    """

    name: ClassVar[str]
    size: int
    axes: dict[str, int]

    def __init__(self, model: Transformer) -> None:
        self.model = model

    @abstractmethod
    def changes(self, size: int) -> ConfigChanges:
        """What the config must say."""

    @abstractmethod
    def counts(self) -> dict[str, int]:
        """How many each place has now, counted from the shapes."""

    @abstractmethod
    def cut(self, kept: Kept) -> None: ...

    @abstractmethod
    def silenced(self, kept: Kept) -> AbstractContextManager[Any]:
        """Meanwhile the model, with its weights as they are, computes without the other units."""

    def pick(self, scores: Tensor, size: int) -> list[int]:
        """The units that stay."""
        return highest(scores, size)

    def trials(self, size: int) -> list[Kept]:
        """Choices of that many units, on which to check that cutting is right."""
        generator = torch.Generator().manual_seed(0)
        return [{place: self.pick(torch.rand(self.size, generator=generator), size) for place in self.counts()}]

    def trial_size(self) -> int:
        """One that a search may well choose."""
        smaller = [size for size in self.fast_sizes(1) if size < self.size]
        return min(smaller, key=lambda size: abs(size - 0.7 * self.size), default=self.size)

    def sizes(self) -> list[int]:
        """What can be kept, from the most to the least."""
        return list(range(self.size, 0, -1))

    def fast_sizes(self, multiple: int) -> list[int]:
        """Those that a search tries. `multiple` is what a layer's width must be divisible by."""
        return self.sizes()

    def shares(self, size: int) -> dict[str, float]:
        """The share of each tensor that stays."""
        return dict.fromkeys(self.axes, size / self.size)

    def nearest(self, wanted: float) -> int:
        return min(self.sizes(), key=lambda size: (round(abs(size - wanted), 6), size))

    def _multiples(self, multiple: int) -> list[int]:
        step = next(each for each in _FAST_MULTIPLES if each == 1 or each * _STEPS_IN_A_WIDTH <= self.size)
        return [size for size in self.sizes() if size == self.size or size % step == size % multiple == 0]


class RankedAhead(Unit):
    """A kind that is ranked once, on the dense model.

    Attributes:
        scores: For each place, how much each unit is worth.
    """

    scores: dict[str, Tensor]

    @abstractmethod
    def rank_by_weights(self) -> None: ...

    @abstractmethod
    def observe(self, segment: IsolatedBlock) -> None:
        """Add what one block shows to the scores."""

    def chosen(self, size: int) -> Kept:
        return {place: self.pick(scores, size) for place, scores in self.scores.items()}
