"""The stage that removes whole units until the model is small or fast enough."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

from torch import nn

from prunelab.core.errors import InputError, check_instance
from prunelab.core.notes import note
from prunelab.core.precision import Precision
from prunelab.pruning.methods.unit_method import UnitMethod
from prunelab.pruning.reconstruction import Reconstruction
from prunelab.pruning.settings import PruneArguments, Settings
from prunelab.pruning.shrinking.base import Shrinker
from prunelab.pruning.shrinking.channels import Channels
from prunelab.pruning.shrinking.goal import SLACK, Goal, Shrinking, UnitName, parameter_count
from prunelab.pruning.shrinking.search import shrinker_for_goal
from prunelab.stages.base import Plan, Sections, Stage, inheriting, keys_left_out
from prunelab.stages.context import Context
from prunelab.stages.cutting import Cutting


@dataclass(eq=False)
class Shrink(Cutting):
    """Remove neurons, heads, layers, channels, experts or tokens, and refit what is left.

    An argument that is left out comes from the `shrink` section or the `pruning` section.

    Args:
        parameters: Keep at most this share of the first dense model's parameters.
        latency: Take at most this share of its time for a batch of calibration data, as timed on this machine.
        units: The kinds that may go. By default, all that the model can lose, except for its vocabulary.
        macs: Do at most this share of its multiply-adds for a sample of calibration data.
        method: A method for units, such as FLAP. By default, pruning.method if that is one. With none, units are ranked
            by the error that is left after a refit.
        calibration_samples: How many windows or examples to calibrate on.
        calibration_precision: The precision of calibration's forward passes.
        dense_targets: Refit every linear layer, and not only those that write to the residual stream.
        weigh_outputs: Weigh each output's error by how much the predictions depend on it.
        reconstruction: Follow the refit with a short gradient fit of each block. true gives the defaults.
    """

    parameters: float | None = None
    latency: float | None = None
    units: Sequence[UnitName] | None = None
    _: KW_ONLY
    macs: float | None = None
    method: UnitMethod | None = None
    calibration_samples: int | None = None
    calibration_precision: Precision | None = None
    dense_targets: bool | None = None
    weigh_outputs: bool | None = None
    reconstruction: Reconstruction | bool | None = None

    goal: Shrinking = field(init=False, repr=False)

    refits = True

    def filled_from(self, sections: Sections) -> Stage:
        has_goal = any(getattr(self, measure) is not None for measure in SLACK)
        filled = inheriting(self, sections.shrink, but=list(SLACK) if has_goal else [])
        check_instance("method", self.method, UnitMethod)
        filled = inheriting(
            filled, sections.pruning, but=[] if isinstance(sections.pruning.method, UnitMethod) else ["method"]
        )
        filled.ranking = "own" if filled.method else "error"
        if filled.method:
            filled.method.check_units(filled.units or ())
        filled.goal = Shrinking(filled.parameters, filled.latency, filled.units, macs=filled.macs)
        filled.kinds = filled.units
        if filled.method and not filled.units:
            filled.kinds = filled.method.units
        shared = vars(filled).keys() & vars(PruneArguments()).keys()
        filled.settings = Settings.of(PruneArguments(**{name: vars(filled)[name] for name in shared}))
        return filled

    def plan(self, plan: Plan) -> Plan:
        goal, earlier = self.goal, plan.shrunk_to
        if not goal.parameters and earlier is not None and goal.measure not in earlier:
            verb = "time" if goal.latency else "count"
            raise InputError(
                f"Its {goal.measure} is a share of the first model's, which an earlier stage didn't {verb}."
            )
        if earlier and goal.share >= earlier.get(goal.measure, 1):
            raise InputError(
                f"An earlier Shrink has reached {earlier[goal.measure]:g}, so {goal.share:g} would remove nothing. "
                "Each share is of the first dense model."
            )
        return replace(super().plan(plan), shrunk_to={goal.measure: goal.share})

    def calibration(self, context: Context) -> list[Any]:
        return context.calibration(self.calibration_samples, "Shrinking")

    def check(self, model: nn.Module, context: Context) -> None:
        if self.goal.share >= self._share_now(model, context):
            raise InputError(
                f"The model has {self._share_now(model, context):.3g} of the first dense model's parameters already, "
                f"so {self.goal.share:g} would remove nothing. Each share is of the first dense model."
            )
        super().check(model, context)
        if self.weigh_outputs:
            context.refuse_random_head("pruning.weigh_outputs")
        if self.kinds is None or len(self.kinds) > 1:
            context.refuse_random_head("shrink's choice among kinds of unit")

    def shrinker(self, model: nn.Module, context: Context) -> Shrinker | None:
        reached = self._share_now(model, context)
        if self.goal.share >= reached:
            return None
        parameters, latency, macs = (share and share / reached for share in (self.parameters, self.latency, self.macs))
        goal = Goal(parameters, latency, self.units, reached, self.kinds, macs=macs)
        example, multiple = self.calibration(context)[0], self.looks_ahead(context.plan)
        return shrinker_for_goal(context.store, goal, example, multiple, context.check_plan, context.text)

    def run(self, model: nn.Module, context: Context) -> dict[str, Any] | None:
        before, reached = parameter_count(model) / context.first_parameters, self._share_now(model, context)
        record = super().run(model, context)
        if record is None or context.shrinker is None:
            return None
        if isinstance(context.shrinker, Channels) and (self.dense_targets or self.weigh_outputs or self.reconstruction):
            note("dense_targets, weigh_outputs and reconstruction were ignored, as channels have their own refit")
        search = context.shrinker.search or {}
        search["parameters"] *= before
        for trial in search["trials"]:
            trial["cost"] *= reached
        if not self.parameters:
            context.measured_share = search[self.goal.measure] = search[self.goal.measure] * reached
        return record | {self.goal.measure: context.measured_share}

    def restore(self, model: nn.Module, context: Context, record: dict[str, Any] | None) -> None:
        super().restore(model, context, record)
        context.measured_share = (record or {}).get(self.goal.measure, context.measured_share)

    def config_keys(self) -> list[str]:
        others = [key for key in keys_left_out(self, "pruning") if key != "pruning.method"]
        return keys_left_out(self, "shrink") + others + ["pruning.method"] * (self.method is not None)

    @property
    def title(self) -> str:
        return f"Shrink to {100 * self.goal.share:.4g}%" + ("" if self.parameters else f" {self.goal.noun}")

    def _share_now(self, model: nn.Module, context: Context) -> float:
        return parameter_count(model) / context.first_parameters if self.parameters else context.measured_share
