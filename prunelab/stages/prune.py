"""The stage that masks weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

from torch import Tensor, nn

from prunelab.core.errors import InputError
from prunelab.core.grids import GRIDS, GROUP
from prunelab.pruning.methods.base import ScoredMethod
from prunelab.pruning.patterns.shapes import NOfM, Pattern, Tiles, Units, parse_pattern
from prunelab.pruning.policies.base import MaskPolicy
from prunelab.pruning.session import PruningSession
from prunelab.pruning.settings import PruneArguments, Settings, no_zero_in
from prunelab.stages.base import Plan, Sections, Stage, inheriting, keys_left_out
from prunelab.stages.context import Context
from prunelab.stages.memory import Memory, Shapes, calibration_memory
from prunelab.stages.quantize import round_to_grid, solved_tensors
from prunelab.stages.remove_units import RemoveUnits


@dataclass(eq=False)
class Prune(PruneArguments, Stage):
    """Mask weights. An argument that is left out comes from the `pruning` section, except for `quantize`."""

    settings: Settings = field(init=False, repr=False)
    # Policies go on pruning during the Train that follows.
    policies: Sequence[MaskPolicy] = field(default=(), init=False, repr=False)

    keeps_masks = True

    def filled_from(self, sections: Sections) -> Stage:
        sets_sparsity = self.pattern is not None and isinstance(parse_pattern(self.pattern), NOfM)
        filled = inheriting(self, sections.pruning, but=["quantize", "sparsity"] if sets_sparsity else ["quantize"])
        filled.policies = sorted(sections.policies, key=lambda policy: policy.regrows)  # prune, then move what is left
        filled.settings = Settings.of(filled, sections.can_calibrate and not filled.policies)
        filled.check_arguments()
        if isinstance(filled.settings.pattern, Units):
            lacks_data = filled.settings.pattern is Units.EXPERTS and filled.refit is None and not sections.has_data
            return RemoveUnits(filled.settings, False if lacks_data else filled.refit)
        return filled

    def check_arguments(self) -> None:
        settings = self.settings
        has_sparsity = self.sparsity is not None or isinstance(settings.pattern, NOfM)
        if any(policy.rewinds for policy in self.policies):
            if isinstance(settings.pattern, NOfM):
                raise InputError(f"pruning.pattern is {settings.pattern}, which can't go on in rounds. Leave it out.")
            if has_sparsity:
                raise InputError(
                    "pruning.sparsity is set, but lottery.rounds and lottery.rate decide it. Leave it out."
                )
        elif not has_sparsity:
            raise InputError("pruning.sparsity is missing. Give the share of weights to remove, such as 0.5.")
        if isinstance(settings.pattern, Units):
            if self.policies:
                raise InputError(
                    f"pruning.pattern is {settings.pattern}, which shrinks the network once, before training. "
                    f"Leave the {self.policies[0].section} out."
                )
            return
        if self.refit is not None:
            raise InputError(f"pruning.refit is for a transformer's units, not {settings.pattern}. Leave it out.")
        settings.check_masking()
        if settings.needs.from_training and self.starting_sparsity:
            raise InputError(
                f"pruning.method is {type(settings.method).__name__}, which learns its scores in training, so it can't "
                "prune before that. Add a schedule that starts at a sparsity of 0, as in --schedule.end_step=1000."
            )

    @property
    def starting_sparsity(self) -> float | None:
        """What it prunes to before any training. None leaves the network as it is."""
        wanted = [policy.starting_sparsity(self.settings.sparsity) for policy in self.policies]
        return None if None in wanted else min(cast(list[float], wanted), default=self.settings.sparsity)

    def plan(self, plan: Plan) -> Plan:
        settings, pattern = self.settings, cast(Pattern, self.settings.pattern)
        if settings.fits_blocks or not isinstance(settings.method, ScoredMethod):
            plan.refuse_after_quantizing(type(settings.reconstruction or settings.method).__name__)
        if plan.quantized and not GRIDS[plan.quantized].has_zero:
            raise no_zero_in(plan.quantized)
        for earlier in plan.earlier:
            if isinstance(earlier, Prune) and earlier.goes_as_far_as(settings):
                raise InputError(
                    f"An earlier Prune has reached {earlier.settings.sparsity:g}, so this one would remove nothing. "
                    "Raise its sparsity, which counts the earlier zeros too."
                )
        for policy in self.policies:
            if not any(stage.trains for stage in plan.later):
                raise InputError(f"{policy.section} prunes during training, so a Train must follow the last Prune.")
            if not plan.later[0].trains and self.starting_sparsity != settings.sparsity:
                raise InputError(
                    f"{plan.later[0].name} follows one-shot pruning, but {policy.section} only reaches the sparsity in "
                    "training. Leave it out, or put it after the Train."
                )
            if policy.rewinds and plan.earlier:
                raise InputError(f"{policy.section} starts from the dense model, so no other stage can come before it.")
            if policy.regrows and any(str(each) != str(pattern) for each in plan.patterns):
                raise InputError(f"{policy.section} would move weights out of an earlier Prune's pattern.")
        return replace(plan, patterns=[*plan.patterns, pattern], quantized=self.quantize or plan.quantized)

    def goes_as_far_as(self, other: Settings) -> bool:
        own = self.settings
        is_alike = own.selection == other.selection and str(own.pattern) == str(other.pattern)
        return is_alike and own.sparsity >= other.sparsity

    def calibration(self, context: Context) -> list[Any]:
        if not self.settings.calibrates:
            return []
        user = f"Pruning with {type(self.settings.method).__name__} and these settings"
        return context.calibration(self.settings.samples, user)

    def check(self, model: nn.Module, context: Context) -> None:
        for policy in self.policies:
            self.settings = policy.applied_to(self.settings, model)
        settings = self.settings
        settings.check_shapes(context.scopes[settings.selection])
        context.masked.append(settings.selection)
        if settings.sparsity and settings.weigh_outputs:
            context.refuse_random_head("pruning.weigh_outputs")
        if settings.sparsity and settings.allocation.measures_importance:
            context.refuse_random_head(f"pruning.allocation={type(settings.allocation).__name__}")

    def run(self, model: nn.Module, context: Context) -> None:
        settings = self.settings
        settings.check_shapes(context.scopes[settings.selection])  # which may have shrunk
        self.restore(model, context, None)
        if self.starting_sparsity is not None:
            context.session.prune(self.starting_sparsity)
        context.unchanged = not (self.starting_sparsity or settings.grid)
        if settings.grid:
            pruned = replace(settings, dense_targets=False, reconstruction=None)  # those have been used
            round_to_grid(context, pruned, self.calibration(context))

    def restore(self, model: nn.Module, context: Context, record: None) -> None:
        settings = self.settings
        context.session = PruningSession(context, settings)
        context.pruned[settings.selection] = settings.sparsity
        if settings.quantize:
            context.quantized[settings.selection] = settings.quantize

    def memory(self, shapes: Shapes) -> Memory:
        memory = calibration_memory(shapes, self.settings) if self.settings.sparsity or self.policies else Memory()
        return replace(memory, masks=sum(target.size for target in shapes.targets(self.settings.selection)))

    def changes(self, context: Context) -> set[Tensor]:
        return solved_tensors(context, self.settings)

    def config_keys(self) -> list[str]:
        sections = ["schedule", "lottery", "regrowth", "pruning.policy"]
        return [key for key in keys_left_out(self, "pruning") if key != "pruning.quantize"] + sections

    @property
    def title(self) -> str:
        settings = self.settings
        aim = str(settings.pattern) if isinstance(settings.pattern, NOfM) else f"{100 * settings.sparsity:.4g}%"
        return ", ".join(filter(None, [f"Prune {aim}", self.quantize, *(policy.section for policy in self.policies)]))

    @property
    def width_multiple(self) -> int:
        pattern = cast(Pattern, self.settings.pattern)
        sides = (pattern.height, pattern.width) if isinstance(pattern, Tiles) else ()
        return math.lcm(*filter(None, sides), pattern.group_size or 1, GROUP if self.quantize else 1)
