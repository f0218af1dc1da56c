"""The stage that fine-tunes, through a Trainer."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, cast

from torch import nn

from prunelab.core.errors import InputError, check_at_least, check_instance
from prunelab.finetune.base import Finetune, Full
from prunelab.finetune.distillation import Distillation
from prunelab.finetune.extension import Extension
from prunelab.finetune.optimizer import OptimizerFactory
from prunelab.finetune.rates import LRSchedule
from prunelab.stages.base import Plan, Sections, Stage, inheriting, keys_left_out
from prunelab.stages.context import Context
from prunelab.stages.cutting import Cutting


@dataclass(eq=False)
class Train(Stage):
    """Fine-tune, with the zeros held. An argument that is left out comes from the `model` or the `trainer` section.

    Args:
        max_steps: Optimizer steps.
        max_epochs: Passes over the training data.
        finetune: What trains.
        learning_rate: The peak learning rate.
        optimizer: Makes the optimizer from parameter groups.
        lr_schedule: How the rate changes over this stage's steps.
        distillation: Also learn from the dense model. true gives the defaults, or model.distillation's values.
    """

    max_steps: int | None = None
    _: KW_ONLY
    max_epochs: int | None = None
    finetune: Finetune | None = None
    learning_rate: float | None = None
    optimizer: OptimizerFactory | None = None
    lr_schedule: LRSchedule | None = None
    distillation: Distillation | bool | None = None

    trains = True
    keeps_masks = True

    def filled_from(self, sections: Sections) -> Stage:
        usual = cast(Train | None, sections.train)
        if usual is None:
            raise InputError("Train needs a Trainer, and prune() has none. Use Learn, or PruningCallback(stages=...).")
        check_at_least("max_steps", self.max_steps, -1)
        check_at_least("max_epochs", self.max_epochs, -1)
        check_instance("finetune", self.finetune, Finetune)
        has_length = self.max_steps is not None or self.max_epochs is not None
        filled = inheriting(self, usual, but=["max_steps", "max_epochs"] if has_length else [])
        if self.distillation is True:
            filled.distillation = usual.distillation or Distillation()

        return filled

    @property
    def is_idle(self) -> bool:
        return self.max_steps == 0 or self.max_epochs == 0

    @property
    def teaching(self) -> Distillation | None:
        return self.distillation if isinstance(self.distillation, Distillation) else None

    @property
    def adds_modules(self) -> bool:
        """Such as a prefix. They stay beside the network, whose own weights don't train."""
        return isinstance(self.finetune, Extension)

    def plan(self, plan: Plan) -> Plan:
        if self.is_idle:
            return plan
        if self.adds_modules and plan.later:
            name = type(self.finetune).__name__
            raise InputError(f"{name} adds modules that later stages don't see. Put this Train last, or use LoRA.")
        if not self.adds_modules:
            plan.refuse_after_quantizing("Training")
        if self.teaching and self.teaching.hidden_weight:
            kinds = [stage.kinds or ["hidden"] for stage in plan.earlier if isinstance(stage, Cutting)]
            if any("hidden" in each or list(each) == ["channels"] for each in kinds):
                raise InputError(
                    "model.distillation.hidden_weight compares features that channels and hidden remove. "
                    "Make it 0, or remove other units."
                )
        return replace(plan, trained=True)

    def calibration(self, context: Context) -> list[Any]:
        return []

    def check(self, model: nn.Module, context: Context) -> None:
        (self.finetune or Full()).check(model)
        if self.teaching:
            self.teaching.check(model)
        if self.teaching and self.teaching.weight:
            context.refuse_random_head("model.distillation", of_teacher=True)

    def run(self, model: nn.Module, context: Context) -> None:
        if context.fit:  # otherwise the user's own Trainer has just done it
            context.fit(len(context.plan.earlier))

    def config_keys(self) -> list[str]:
        others = ["trainer", "budget", "compression", "model.privacy", "model.gradient_checkpointing"]
        return keys_left_out(self, "model") + ["model.distillation"] * (self.distillation is True) + others

    @property
    def title(self) -> str:
        how = type(self.finetune).__name__ if self.finetune and not isinstance(self.finetune, Full) else None
        return ", ".join(filter(None, ["Train", how, "distilled" if self.teaching else None]))
