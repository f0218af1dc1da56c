"""The stage that trains masks and weights on the dense model's outputs."""

from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any

from torch import nn

from prunelab.core.errors import InputError, check_instance
from prunelab.core.notes import note
from prunelab.core.precision import Precision
from prunelab.core.progress import timing
from prunelab.models.batches import first_tensor
from prunelab.models.scope import Selection, selection_of
from prunelab.models.targets import Target
from prunelab.pruning.learning.distilling import DistillationRun, check_learning
from prunelab.pruning.learning.inputs import STEP_TOKENS, read_inputs
from prunelab.pruning.learning.options import Learning
from prunelab.pruning.learning.teacher import WATCHED_DEPTHS
from prunelab.stages.base import Plan, Sections, Stage, inheriting
from prunelab.stages.context import Context
from prunelab.stages.cutting import Cutting
from prunelab.stages.memory import Memory, Shapes
from prunelab.stages.prune import Prune

_MOST_SLACK = 300_000_000  # what glibc's heap keeps, as measured on distilgpt2


@dataclass(eq=False)
class Learn(Stage):
    """Train masks and weights together on the dense model's outputs. It needs no labels and no Trainer.

    Its arguments are those of `Learning`. One that is left out comes from `pruning.learn`.
    """

    tokens: int | None = None
    _: KW_ONLY
    rate: float | None = None
    sampled: float | None = None
    hidden_weight: float | None = None
    move_masks: bool | None = None
    preconditioner_rank: int | None = None

    options: Learning = field(init=False, repr=False)
    precision: Precision = field(init=False, repr=False)
    usual: Selection = field(init=False, repr=False)

    keeps_masks = True

    def filled_from(self, sections: Sections) -> Stage:
        pruning = sections.pruning
        usual = Learning() if isinstance(pruning.learn, bool | None) else pruning.learn
        check_instance("pruning.learn", usual, Learning)
        filled = inheriting(self, usual)
        filled.options = Learning(**{each.name: getattr(filled, each.name) for each in fields(Learning)})
        filled.precision, filled.usual = pruning.calibration_precision, selection_of(pruning.include, pruning.exclude)
        return filled

    def plan(self, plan: Plan) -> Plan:
        plan.refuse_after_quantizing("Learning")
        if any(isinstance(stage, Cutting) and stage.cuts_vocabulary for stage in plan.earlier):
            raise InputError(
                "pruning.learn records the dense model's outputs before anything changes, so the vocabulary can't be "
                "cut before it. Cut that in a later stage or an earlier run, or use distillation."
            )
        if all(stage.trains for stage in plan.earlier):
            raise InputError(
                "pruning.learn follows one-shot pruning, but nothing before it changes the dense model. "
                "Prune or shrink first."
            )
        return plan

    def calibration(self, context: Context) -> list[Any]:
        return context.calibration(context.samples, "pruning.learn")

    def check(self, model: nn.Module, context: Context) -> None:
        check_learning(context.store, self.options)
        context.refuse_random_head("pruning.learn", of_teacher=True)
        self._inputs = read_inputs(context.data.source, self.calibration(context), self.options)
        self._targets(context)

    def prepare(self, model: nn.Module, context: Context) -> None:
        example, targets = self.calibration(context)[0], self._targets(context)
        compute = context.checked_precision(context.compute(self.precision), self.precision, targets, example)
        self._run = DistillationRun(context.store, self.options, compute, context.journal, context.show_progress)
        self._run.record(self._inputs, example, targets, shrinks=context.plan.shrunk_to is not None)
        self._inputs = []

    def run(self, model: nn.Module, context: Context) -> None:
        # Masks move within one pattern, and within all that was pruned to it.
        patterns = {str(pattern): pattern for pattern in context.plan.patterns}
        if len(patterns) > 1 and self.options.move_masks:
            note("The model has been pruned in several patterns, so Learn left its masks as they were")
        pattern = patterns.popitem()[1] if len(patterns) == 1 else None
        with timing(context.seconds, "learn"):
            self._run.train(self._targets(context), context.masks, pattern)
        del self._run  # with the dense model's outputs

    def memory(self, shapes: Shapes) -> Memory:
        targets, sample = shapes.targets(self.usual), first_tensor(shapes.example)[0]
        latent = 4 * sum(target.size for target in targets)
        if sample.is_floating_point():
            note(
                "The memory of pruning.learn is only counted in full for text. Its activations and records are left out"
            )
            return Memory(learning=latent)
        outputs = 1 + len(WATCHED_DEPTHS) * bool(self.options.hidden_weight)
        # The backward pass keeps about one number for each input and each output of a layer.
        activations = 4 * max(STEP_TOKENS, sample.numel()) * sum(sum(target.shape) for target in targets)
        heads = 2 * max(weight.nbytes for weight in shapes.network.parameters())  # the dense one's copy, and the logits
        return Memory(
            recorded=2 * outputs * self.options.tokens * min(target.shape[1] for target in targets),
            learning=latent + activations + heads + min(activations, _MOST_SLACK),
        )

    def config_keys(self) -> list[str]:
        return [
            f"pruning.{key}" for key in ("learn", "include", "exclude", "calibration_samples", "calibration_precision")
        ]

    def _targets(self, context: Context) -> list[Target]:
        """Those of the earlier Prunes, or else the usual ones."""
        pruned: list[Selection] = [each.settings.selection for each in context.plan.earlier if isinstance(each, Prune)]
        return context.scopes.union(pruned or [self.usual]).targets
