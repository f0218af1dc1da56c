"""What the stages that remove whole units have in common."""

import math
from abc import abstractmethod
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from torch import nn

from prunelab.core.distributed import ALONE
from prunelab.core.errors import InputError
from prunelab.core.notes import note
from prunelab.core.precision import Compute
from prunelab.core.progress import timing
from prunelab.models.targets import Target
from prunelab.models.weights import quantised_layers, refuse_adapters, refuse_quantised
from prunelab.pruning.calibration.batches import working_batches
from prunelab.pruning.methods.base import Ranking
from prunelab.pruning.methods.unit_method import UnitMethod
from prunelab.pruning.patterns.shapes import Unstructured
from prunelab.pruning.settings import Settings
from prunelab.pruning.shrinking.base import Shrinker, ShrinkingContext
from prunelab.pruning.shrinking.channels import Channels
from prunelab.stages.base import Plan, Stage
from prunelab.stages.context import Context
from prunelab.stages.memory import Memory, Shapes, calibration_memory

_KEEP_EACH_LAYERS_SHAPE = {"layers", "experts", "vocabulary"}


class Cutting(Stage):
    """Attributes:
    settings: How it calibrates and refits.
    kinds: The kinds of unit that may go, or None for any.
    """

    keeps_masks = True

    settings: Settings
    kinds: Collection[str] | None
    ranking: Ranking
    refits: bool
    _checked: Shrinker | None = None

    @abstractmethod
    def shrinker(self, model: nn.Module, context: Context) -> Shrinker | None:
        """For the model as it is now. None if that is small enough."""

    def plan(self, plan: Plan) -> Plan:
        plan.refuse_after_quantizing("Shrinking")
        grouped = [pattern for pattern in plan.patterns if not isinstance(pattern, Unstructured)]
        if grouped and not (self.kinds and set(self.kinds) <= _KEEP_EACH_LAYERS_SHAPE):
            raise InputError(
                f"Narrowing a layer would break up its {grouped[0]} pattern. Shrink before that Prune, or remove only "
                "layers, experts or tokens."
            )
        return replace(plan, shrunk_to={})

    @property
    def cuts_vocabulary(self) -> bool:
        return "vocabulary" in (self.kinds or ())

    @property
    def own_method(self) -> UnitMethod | None:
        return self.settings.method if isinstance(self.settings.method, UnitMethod) else None

    def looks_ahead(self, plan: Plan) -> int:
        return math.lcm(*(stage.width_multiple for stage in plan.later))

    def check(self, model: nn.Module, context: Context) -> None:
        refuse_quantised(quantised_layers(model))
        refuse_adapters(model)
        if self.own_method and self.own_method.uses_loss:
            context.refuse_random_head(type(self.own_method).__name__)
        shrinker = self.shrinker(model, context)
        if isinstance(shrinker, Channels):
            self._check_channels(context)
        context.scopes.find(context.usual)
        self._checked = None if context.plan.earlier else shrinker  # building one runs the model

    def _check_channels(self, context: Context) -> None:
        if self.ranking == "error":
            context.refuse_random_head("The ranking of channels")
        if any(getattr(getattr(stage, "teaching", None), "hidden_weight", 0) for stage in context.plan.later):
            raise InputError("model.distillation.hidden_weight compares features that channels remove. Make it 0.")

    def run(self, model: nn.Module, context: Context) -> dict[str, Any] | None:
        shrinker = self._for_now(model, context)
        if shrinker is None:
            note(f"{self.title} removed nothing, as an earlier stage had gone further than asked")
            context.unchanged = True
            return None
        for message in shrinker.notes:
            note(message)
        choosing = self._choosing(context)
        record: dict[str, Any] = {"units": shrinker.units(), "kept": context.processes.first(shrinker.choose(choosing))}
        with shrinker.refitting(record["kept"], choosing), timing(context.seconds, "prune"):
            _cut(shrinker, context, record)
        return record

    def restore(self, model: nn.Module, context: Context, record: dict[str, Any] | None) -> None:
        shrinker = self._for_now(model, context)
        if record is None:
            return
        if shrinker is not None and shrinker.units().keys() > record["units"].keys():
            shrinker.limit_to(record["units"])
        if shrinker is None or shrinker.units() != record["units"]:
            raise InputError("The checkpoint began from a network of other shapes. Resume with the dense network.")
        _cut(shrinker, context, record)

    def memory(self, shapes: Shapes) -> Memory:
        weights = sum(tensor.nbytes for tensor in (*shapes.network.parameters(), *shapes.network.buffers()))
        return replace(calibration_memory(shapes, self.settings, refits=self.refits), trial_copy=weights)

    def _for_now(self, model: nn.Module, context: Context) -> Shrinker | None:
        shrinker, self._checked = self._checked or self.shrinker(model, context), None
        return shrinker

    def _choosing(self, context: Context) -> ShrinkingContext:
        settings = self.settings
        batches, compute = working_batches(
            self.calibration(context),
            context.scopes[context.usual],
            replace(context.compute(settings.precision), processes=ALONE),  # each part of the work takes its share
            takes_gradients=bool(settings.reconstruction or settings.needs.from_calibration),
            by_sample=settings.needs.by_sample,
        )

        def compute_for(targets: list[Target]) -> Compute:
            return context.checked_precision(compute, settings.precision, targets, batches[0])

        return ShrinkingContext(
            store=context.store,
            batches=batches,
            compute_for=compute_for,
            ranking=self.ranking,
            refit=self.refits,
            loss=context.loss,
            method=self.own_method,
            every_layer=settings.dense_targets,
            weigh_outputs=settings.weigh_outputs,
            reconstruction=settings.reconstruction,
            journal=context.journal,
            seconds=context.seconds,
            show_progress=context.show_progress,
        )


def _cut(shrinker: Shrinker, context: Context, record: dict[str, Any]) -> None:
    with context.reshaping():
        shrinker.cut(record["kept"])
        shrinker.finish(record["kept"])
    context.shrinker = shrinker
