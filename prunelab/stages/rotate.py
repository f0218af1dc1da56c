"""The stage that changes a model's axes to ones in which pruning or rounding does less harm."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from prunelab.core.errors import InputError, check_at_least
from prunelab.core.grids import CHANCE_ZEROS
from prunelab.core.notes import note
from prunelab.core.precision import Precision, ieee_products
from prunelab.core.progress import progress_bar, timing
from prunelab.models.batches import first_samples, main_input, split_by_tokens
from prunelab.models.blocks import find_blocks, remember_rotation
from prunelab.models.modes import calibrating
from prunelab.models.pretrained import embeds_sentences, has_draft_head
from prunelab.models.scope import Selection
from prunelab.models.targets import Target
from prunelab.models.weights import adapted_layers, quantised_layers
from prunelab.pruning.calibration.batches import working_batches
from prunelab.pruning.calibration.importance import Importance, measure_importance
from prunelab.pruning.patterns.shapes import NOfM, Pattern, Units
from prunelab.pruning.report import count_zeros
from prunelab.pruning.rotation.aims import Aim, Masking, Rounding
from prunelab.pruning.rotation.moments import Moments, gather_moments
from prunelab.pruning.rotation.rotator import Bases, Rotator
from prunelab.pruning.rotation.stream import NotRotatableError
from prunelab.pruning.settings import PruneArguments, Settings
from prunelab.stages.base import Plan, Sections, Stage, inheriting, keys_left_out
from prunelab.stages.context import Context
from prunelab.stages.cutting import Cutting
from prunelab.stages.memory import Memory, Shapes, calibration_memory
from prunelab.stages.prune import Prune
from prunelab.stages.quantize import Quantize

MOST_DIVERGENCE = 0.01
_CHECKED_SAMPLES, _CHECKED_TOKENS = 16, 512


@dataclass(eq=False)
class Rotate(Stage):
    """Change the axes to ones in which the next Prune does less harm. The outputs and the architecture stay the same.

    With no Prune to come, it aims at a Quantize, at a Shrink of hidden channels, or at the `pruning` section.

    Args:
        passes: Over all layers, to learn the rotation of the residual stream. With 0 it isn't rotated.
        heads: Also rotate between each head's values and its output layer.
        neurons: Also reorder each MLP's neurons, if the pattern is N:M.
        tie_divergence: With tied embeddings, near gains of the last norm are made equal, so that their channels can
            be mixed. This is the KL divergence that that may cost, from 0 to 0.01.
        optional: Skip the stage, with a warning, where it would be refused.
        calibration_samples: How many windows or examples to calibrate on. By default, the `pruning` section's.
        calibration_precision: The precision of calibration's forward passes. By default, the same.
    """

    passes: int = 50
    _: KW_ONLY
    heads: bool = True
    neurons: bool = True
    tie_divergence: float = 0.005
    optional: bool = False
    calibration_samples: int | None = None
    calibration_precision: Precision | None = None

    sections: Sections = field(init=False, repr=False)
    _aimed: Settings = field(init=False, repr=False)
    _refusal: str | None = field(default=None, init=False, repr=False)
    _checked: Rotator | None = field(default=None, init=False, repr=False)

    keeps_masks = True

    def filled_from(self, sections: Sections) -> Stage:
        check_at_least("passes", self.passes, 0)
        if not 0 <= self.tie_divergence <= MOST_DIVERGENCE:
            raise InputError(f"tie_divergence is {self.tie_divergence}, but it must be from 0 to {MOST_DIVERGENCE}.")
        filled = inheriting(self, sections.pruning)
        filled.sections = sections
        return filled

    def plan(self, plan: Plan) -> Plan:
        self._aimed = _settings_aimed_at(plan) or Settings.of(self.sections.pruning)
        with self._refusable():
            if not self.sections.has_data:
                raise NotRotatableError("there is no calibration data to choose its axes by")
            if plan.patterns or plan.quantized:
                raise NotRotatableError("that would undo its zeros or its rounding. Rotate first")
            if any(isinstance(each, Prune) and any(p.rewinds for p in each.policies) for each in plan.later):
                raise NotRotatableError("a lottery starts from the model as it is")
            if self._aimed.pattern is Units.HIDDEN and not self.passes:
                raise InputError("passes is 0, which leaves the hidden channels as they are. Leave it out.")
            if self._aimed.pattern is not Units.HIDDEN and not self._aim():
                raise NotRotatableError("nothing follows that masks, quantises or removes hidden channels")
        return plan

    def calibration(self, context: Context) -> list[Any]:
        return [] if self._refusal else context.calibration(self.calibration_samples, "Rotating")

    def check(self, model: nn.Module, context: Context) -> None:
        with self._refusable():
            rotator = None if self._refusal else self._rotator(model, context)
            self._checked = None if context.plan.earlier else rotator  # building one runs the model

    def run(self, model: nn.Module, context: Context) -> dict[str, Any]:
        record: dict[str, Any] = {}
        with self._refusable():
            if not self._refusal:
                rotator, self._checked = self._checked or self._rotator(model, context), None
                record = self._rotate(rotator, context)
        if self._refusal:
            note(f"The model wasn't rotated: {self._refusal}")
            context.unchanged, context.details = True, {"skipped": self._refusal}
            record = {"refusal": self._refusal}
        self.restore(model, context, record)
        return record

    def restore(self, model: nn.Module, context: Context, record: dict[str, Any]) -> None:
        self._refusal, self._checked = record.get("refusal"), None
        if not self._refusal:
            remember_rotation(model, record["rotation"])

    def memory(self, shapes: Shapes) -> Memory:
        if self._refusal:
            return Memory()
        arguments = PruneArguments(sparsity=0.5, calibration_samples=self.calibration_samples, weigh_outputs=True)
        memory = calibration_memory(shapes, Settings.of(arguments, can_calibrate=True))
        blocks = find_blocks(shapes.network)
        inside = {weight for block in blocks for weight in block.parameters()}
        outside = sum(weight.numel() for weight in shapes.network.parameters() if weight not in inside)
        width = min(min(target.parts()[0].shape) for target in shapes.targets(Selection()))
        # A block has four sides on the stream, each with its moments and their inverse.
        moments = 4 * 8 * len(blocks) * width**2
        return replace(memory, importance=memory.importance + moments, logits=memory.logits + 2 * 4 * outside)

    def changes(self, context: Context) -> set[Tensor]:
        return set() if self._refusal else set(context.network.parameters())

    def config_keys(self) -> list[str]:
        return [*keys_left_out(self, "pruning"), "pruning.rotate"]

    def looks_ahead(self, plan: Plan) -> Any:
        return [str(self._aimed.pattern), str(self._aim()), self._aimed.selection, self._refusal]

    @property
    def title(self) -> str:
        return "Rotate, skipped" if self._refusal else "Rotate"

    @contextmanager
    def _refusable(self) -> Iterator[None]:
        try:
            yield
        except NotRotatableError as error:
            if not self.optional:
                raise InputError(f"{error} Leave the rotation out, or let pruning.rotate=auto skip it.") from None
            self._refusal = self._refusal or error.reason

    def _aim(self) -> Aim | None:
        aimed = self._aimed
        if isinstance(aimed.pattern, Pattern) and aimed.sparsity:
            return Masking(aimed.pattern, aimed.sparsity)
        return Rounding() if aimed.quantize else None

    def _rotator(self, model: nn.Module, context: Context) -> Rotator:
        if quantised_layers(model) or adapted_layers(model):
            raise NotRotatableError("it has quantised layers or peft's adapters")
        if embeds_sentences(model):
            raise NotRotatableError("that would change the hidden states that its modules.json pools")
        if self.optional and has_draft_head(model):
            raise NotRotatableError("its draft head would be lost. Set pruning.rotate=true if you don't need that")
        selection = self._aimed.selection
        chosen, usual = (context.scopes[each].targets for each in (selection, Selection()))
        if selection.exclude or {each.path for each in usual} - {each.path for each in chosen}:
            raise NotRotatableError("that changes every layer, also those that include and exclude spare")
        if isinstance(self._aim(), Masking):
            self._aimed.check_shapes(context.scopes[selection])
        for target in usual:
            if count_zeros(target.values()) > max(1, CHANCE_ZEROS * target.size):
                raise NotRotatableError(f"that would fill in the zeros of {target.name}")
        with calibrating(model), ieee_products():
            return Rotator(context.store, _examples(self.calibration(context)))

    def _rotate(self, rotator: Rotator, context: Context) -> dict[str, Any]:
        aim, on_stream = self._aim(), {target.path for target in rotator.stream.matrices}
        targets = [target for target in context.scopes[Selection()].targets if target.path in on_stream]
        if not targets:
            raise NotRotatableError("none of the layers to prune reads or writes its residual stream")
        regroups = self.neurons and isinstance(self._aimed.pattern, NOfM)
        rotator.find_parts({target.path for target in targets}, heads=self.heads and bool(aim), neurons=regroups)
        tied_gain = rotator.level_gains(self.tie_divergence if self.passes else 0, context.processes)

        def choose() -> Bases:
            moments = self._moments(rotator, targets, context)
            if aim is None:
                return rotator.principal_axes(moments, tied_gain)
            with timing(context.seconds, "prune"):
                bar = partial(progress_bar, shown=context.show_progress)
                return rotator.learn(moments, aim, tied_gain, self.passes, context.journal, bar)

        bases = context.processes.first(context.journal.once("bases", choose))
        rewrite = rotator.rewrite(bases, tied_gain)
        divergence = rotator.outputs.divergence(rewrite, rounded=True)
        if divergence > MOST_DIVERGENCE:
            raise NotRotatableError(f"in its dtype that would cost a KL divergence of {divergence:.2g}. Use float32")
        rewrite.apply()
        context.read_masks()
        context.details = {"kl_divergence": divergence, "heads": len(rotator.heads), "neurons": len(rotator.neurons)}
        context.details |= {"harm": float(bases["harm"])} if aim else {}
        return {"rotation": bases["stream"]}

    def _moments(self, rotator: Rotator, targets: list[Target], context: Context) -> Moments:
        asked: Precision = self.calibration_precision or "auto"
        scope = context.scopes[Selection()]
        batches, compute = working_batches(
            self.calibration(context), scope, context.compute(asked), takes_gradients=True
        )
        compute = context.checked_precision(compute, asked, targets, batches[0])
        bar = partial(progress_bar, shown=context.show_progress)
        importance = Importance()
        if self._aim() and (context.plan.trained or not context.head_is_random):
            tracked = bar("Weighing outputs", "batch", batches)
            importance = measure_importance(context.store, targets, tracked, compute, context.journal)
        axes = {path: axes for heads in rotator.heads for path, axes in heads.axes.items()}
        calibrating_bar = partial(bar, "Calibrating")
        moments = gather_moments(
            context.store, rotator.stream, targets, axes, importance, batches, compute, context.journal, calibrating_bar
        )
        for layer in moments.layers.values():
            layer.bf16 = context.compute(asked).bf16  # even if the network itself doesn't run well in it
        return moments


def _examples(batches: list[Any]) -> list[Any]:
    """Enough to estimate a divergence on."""
    examples: list[Any] = []
    for batch in split_by_tokens(first_samples(batches, _CHECKED_SAMPLES), _CHECKED_TOKENS):
        if sum(main_input(each).numel() for each in examples) < _CHECKED_TOKENS:
            examples.append(batch)
    return examples


def _settings_aimed_at(plan: Plan) -> Settings | None:
    for stage in plan.later[:1]:
        if isinstance(stage, Cutting) and list(stage.kinds or ()) == ["hidden"]:
            return replace(stage.settings, pattern=Units.HIDDEN)
    masking = [stage.settings for stage in plan.later if isinstance(stage, Prune)]
    return next(iter(masking + [stage.settings for stage in plan.later if isinstance(stage, Quantize)]), None)
