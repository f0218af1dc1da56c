"""What a Prune becomes when its pattern is a kind of unit: a given share of that kind goes."""

import inspect
from dataclasses import dataclass
from typing import Any

from torch import nn

from prunelab.core.errors import InputError
from prunelab.core.notes import note
from prunelab.pruning.allocations.by_shape import Uniform
from prunelab.pruning.methods.base import Ranking
from prunelab.pruning.methods.unit_method import UnitMethod
from prunelab.pruning.patterns.shapes import Units
from prunelab.pruning.settings import Settings
from prunelab.pruning.shrinking.base import Shrinker
from prunelab.pruning.shrinking.channels import Channels
from prunelab.pruning.shrinking.transformer import OneKind
from prunelab.stages.context import Context
from prunelab.stages.cutting import Cutting

_REFITTED = (Units.NEURONS, Units.HEADS, Units.LAYERS, Units.HIDDEN, Units.EXPERTS)


@dataclass(eq=False)
class RemoveUnits(Cutting):
    settings: Settings
    refit: bool | None

    def __post_init__(self) -> None:
        settings, pattern = self.settings, self.settings.pattern
        if self.refit is not None and pattern is Units.VOCABULARY:
            raise InputError(f"pruning.refit is for other units than the {pattern}. Leave it out.")
        self.kinds, self.refits = [str(pattern)], pattern in _REFITTED and self.refit is not False
        if pattern is Units.CHANNELS:  # with Magnitude, the data is only an example unless a refit is asked for
            self.refits = settings.method.ranks_units != "weights" if self.refit is None else self.refit
        if self.own_method:
            self.own_method.check_units(self.kinds)
        self.ranking = ranking_of(settings, str(pattern))
        rest = f"pattern {pattern}" + " and no refit" * (self.refit is False)
        refuse_masking_options(settings, rest, takes_selection=pattern is Units.CHANNELS)
        fits = {"dense_targets": settings.dense_targets, "weigh_outputs": settings.weigh_outputs}
        asked = [key for key, value in (fits | {"reconstruction": settings.reconstruction}).items() if value]
        if asked and (pattern is Units.CHANNELS or not self.refits):
            raise InputError(f"pruning.{asked[0]} can't be used with {rest}. Leave it out.")

    def calibration(self, context: Context) -> list[Any]:
        if not (self.settings.calibrates or self.refits or self.settings.pattern in (Units.CHANNELS, Units.VOCABULARY)):
            return []
        user = f"Pruning with {type(self.settings.method).__name__} and these settings"
        return context.calibration(self.settings.samples, user)

    def check(self, model: nn.Module, context: Context) -> None:
        super().check(model, context)
        if self.settings.weigh_outputs:
            context.refuse_random_head("pruning.weigh_outputs")

    def shrinker(self, model: nn.Module, context: Context) -> Shrinker:
        settings, multiple = self.settings, self.looks_ahead(context.plan)
        example = next(iter(self.calibration(context)), None)
        if settings.pattern is Units.CHANNELS:
            return Channels(model, settings.sparsity, settings.selection, multiple, example)
        return OneKind(
            model, settings.sparsity, str(settings.pattern), multiple, example, context.check_plan, context.text
        )

    def run(self, model: nn.Module, context: Context) -> dict[str, Any] | None:
        if not self.settings.sparsity:
            context.shrinker, context.unchanged = self._for_now(model, context), True
            return {"units": context.shrinker.units() if context.shrinker else {}, "kept": {}}
        note_idle_allocation(self.settings)
        return super().run(model, context)

    @property
    def name(self) -> str:
        return "Prune"

    @property
    def title(self) -> str:
        return f"Prune {100 * self.settings.sparsity:.4g}% of the {self.settings.pattern}"


def ranking_of(settings: Settings, units: str, advice: str | None = None) -> Ranking:
    """What the method ranks whole units by."""
    method, by_graph = settings.method, settings.pattern is Units.CHANNELS
    if method.ranks_units is None or (by_graph and method.ranks_units == "activations"):
        advice = advice or f"Use Magnitude or {'Taylor' if by_graph else 'Minitron'} or SparseGPT or ADMM."
        raise InputError(f"pruning.method is {type(method).__name__}, which can't rank {units}. {advice}")
    if isinstance(method, UnitMethod):
        return "own"
    declaring = next(kind for kind in type(method).__mro__ if "ranks_units" in vars(kind))
    for name, parameter in inspect.signature(declaring).parameters.items():
        if getattr(method, name, parameter.default) != parameter.default:
            raise InputError(f"pruning.method.{name} is for masks, and has no part in removing {units}. Leave it out.")
    return method.ranks_units


def refuse_masking_options(settings: Settings, rest: str, takes_selection: bool = False) -> None:
    given = {
        "allocation": not settings.allocation.is_optional,
        "include": settings.selection.include and not takes_selection,
        "exclude": settings.selection.exclude and not takes_selection,
        "quantize": settings.quantize,
    }
    for key, is_given in given.items():
        if is_given:
            raise InputError(f"pruning.{key} can't be used with {rest}. Leave it out.")


def note_idle_allocation(settings: Settings) -> None:
    if not isinstance(settings.allocation, Uniform):
        note(f"{type(settings.allocation).__name__} was ignored, because every block keeps the same number of units")
