"""A transformer, and what all its kinds of unit have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from copy import deepcopy
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch
from torch import Tensor, nn

from prunelab.core.errors import InputError
from prunelab.models.blocks import find_blocks
from prunelab.models.blueprint import Blueprint, ConfigChanges
from prunelab.models.scope import model_to_shrink
from prunelab.models.targets import Target, is_projection
from prunelab.pruning.calibration.segments import Segment
from prunelab.pruning.shrinking.base import Kept

if TYPE_CHECKING:
    from prunelab.pruning.shrinking.vocabulary import Text

EXPERT_MULTIPLE = 8  # of both sides of an expert's matrices, since torch's grouped product takes rows of 16 bytes
_STEPS_IN_A_WIDTH = 32  # at least, so that a target can be met closely
_FAST_MULTIPLES = (128, 64, 32, 16, 8, 4, 2, 1)


class UnavailableError(InputError):
    """Why a model can't lose a kind of unit."""


def highest(scores: Tensor, count: int) -> list[int]:
    """The indices of the highest scores, in their own order. Of tied units the earlier go first, as weights do."""
    return sorted(scores.argsort(stable=True)[len(scores) - count :].tolist())


class Transformer:
    """A Hugging Face model, on its own or inside another module.

    Attributes:
        body: The model without its head. Of one that also sees or hears, only the text model, as is `config`.
        text: What the vocabulary is cut by.
    """

    def __init__(self, network: nn.Module, text: "Text | None" = None) -> None:
        self.text = text
        model: Any = model_to_shrink(network)
        if model is None or not find_blocks(model):
            raise UnavailableError(f"the network is a {type(network).__name__}, not a transformer from transformers")
        model = getattr(model, "_orig_mod", model)  # under torch.compile
        self.model, self.config, self.blueprint = model, model.config.get_text_config(), Blueprint(model)
        self.body = model.base_model
        if self.config is not model.config:
            kind = type(self.config)
            inner = (each for each in model.modules() if type(vars(each).get("config")) is kind and find_blocks(each))
            found = next(inner, self.body)
            self.body = getattr(found, "base_model", found)
        self.blocks = find_blocks(self.body)
        has_head = model.base_model is not model or model.get_output_embeddings() is not None
        self.is_whole = has_head and set(network.parameters()) == set(model.parameters())
        self.names = {module: name for name, module in network.named_modules()}

    def differs_by_layer(self, key: str) -> bool:
        """Whether `per_layer_config` overrides a setting, which then can't be read from the config itself."""
        return any(key in overrides for overrides in self.overrides().values())

    def overrides(self) -> dict[int, dict[str, Any]]:
        stated = self.config.to_dict().get("per_layer_config") if getattr(self.config, "is_heterogeneous", 0) else {}
        return {int(index): overrides for index, overrides in stated.items()}

    def has_setting(self, key: str) -> bool:
        return self.differs_by_layer(key) or hasattr(self.config, key)

    def setting(self, key: str) -> Any:
        """None if the layers don't share it."""
        return None if self.differs_by_layer(key) else getattr(self.config, key, None)

    def changed_setting(
        self, key: str, change: Callable[[Any], Any], others: ConfigChanges | None = None
    ) -> dict[str, Any]:
        """`others`, and a setting changed wherever it has a value: once, in a list, or for single layers."""
        changes = dict(others or {})
        value = self.config.to_dict().get(key) if self.differs_by_layer(key) else getattr(self.config, key)
        changes[key] = list(map(change, value)) if isinstance(value, list | tuple) else change(value)
        if self.differs_by_layer(key):
            by_layer = changes.pop("per_layer_config", self.overrides()).items()
            changes["per_layer_config"] = {
                i: own | {key: change(own[key])} if key in own else own for i, own in by_layer
            }
        return changes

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
        for module in (each for block in self.blocks for each in block.modules()):
            if type(module).__name__.endswith("Attention") and module not in inner:
                inner |= set(module.modules())
                layers = [each for each in module.modules() if is_projection(each)]
                found += [each for each in layers if self.names[each].endswith("o_proj")] or layers[-1:]
        return found

    def landmarks(self) -> list[Target]:
        """A layer or more of each block, for a walk that only needs the blocks."""
        return self.layers(self.attention_outputs() or (each for block in self.blocks for each in block.modules()))


class Unit(ABC):
    """One kind of unit. A config has one number for it, so every block keeps as many.

    The constructor raises UnavailableError if the model can't lose any.

    Attributes:
        size: How many a place has at first.
        axes: By the name of each tensor that has these units, its axis that does.
        reaches_head: Whether the output head has them too.
    """

    name: ClassVar[str]
    reaches_head: ClassVar[bool] = False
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

    def on(self, model: Transformer) -> Self:
        """The same kind in a copy of the model, with whatever has been found out about it."""
        return type(self)(model)

    def chosen(self, size: int) -> Kept:
        """The units that stay, if that is known before the blocks are solved."""
        return {}

    def finish(self, kept: Kept) -> None:  # noqa: B027
        """Follow the cut of the model itself, and not of a copy, with whatever lies outside it."""

    def remaining_outputs(self, outputs: Tensor, kept: Kept) -> Tensor:
        """Those of the whole model's that the smaller one still has."""
        return outputs

    def before_and_after(self, batch: Any, kept: Kept) -> tuple[Any, Any] | None:
        """If the smaller model takes other inputs: a batch like this one for each model, which mean the same."""
        return None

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
    def observe(self, segment: Segment) -> None:
        """Add what one block shows to the scores."""

    def on(self, model: Transformer) -> Self:
        twin = super().on(model)
        twin.scores = deepcopy(self.scores)
        return twin

    def chosen(self, size: int) -> Kept:
        return {place: self.pick(scores, size) for place, scores in self.scores.items()}
