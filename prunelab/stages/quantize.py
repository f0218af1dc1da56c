"""The stage that rounds weights to a few bits."""

from contextlib import closing
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import Any, cast

from torch import Tensor, nn

from prunelab.core.errors import InputError, check_choice, some
from prunelab.core.grids import CHANCE_ZEROS, GRIDS, GROUP, Grid, Quantization
from prunelab.core.notes import note
from prunelab.core.precision import Precision
from prunelab.core.progress import progress_bar, timing
from prunelab.models.blocks import find_blocks
from prunelab.models.scope import Patterns
from prunelab.models.targets import Target
from prunelab.pruning.calibration.batches import working_batches
from prunelab.pruning.calibration.importance import Importance, measure_importance
from prunelab.pruning.calibration.segments import Segment, count_segments, walk
from prunelab.pruning.methods.scored import Magnitude
from prunelab.pruning.methods.sparsegpt import SparseGPT
from prunelab.pruning.reconstruction import Reconstruction, reconstruct
from prunelab.pruning.report import count_zeros
from prunelab.pruning.rounding import as_fitted, off_grid, round_segment, token_matrices
from prunelab.pruning.settings import PruneArguments, Settings, no_zero_in
from prunelab.stages.base import Plan, Sections, Stage, inheriting, keys_left_out
from prunelab.stages.context import Context
from prunelab.stages.memory import Memory, Shapes, calibration_memory


@dataclass(eq=False)
class Quantize(Stage):
    """Round the surviving weights to a few levels, with a scale for each 32 inputs. Pruned weights stay zero.

    An argument that is left out comes from the `pruning` section.

    Args:
        format: int8, int4, or iq4_nl, which is better but can't hold masks. By default, pruning.quantize.
        embeddings: Also round the embedding and the output head, to this format. By default,
            pruning.quantize_embeddings.
        calibrate: Let later weights make up for the rounding of earlier ones, as GPTQ does. With false, each goes to
            its nearest level. By default, true if there is calibration data.
        include: Which layers to round, as for pruning.
        exclude: The same, for layers to leave alone.
        calibration_samples: How many windows or examples to calibrate on.
        calibration_precision: The precision of calibration's forward passes.
        dense_targets: Let each layer make up for the rounding of the layers before it.
        weigh_outputs: In reconstruction, weigh each output's error by how much the predictions depend on it.
        reconstruction: Before a block is rounded, fit it to make up for the blocks before it. true gives the defaults.
    """

    format: Quantization | None = None
    _: KW_ONLY
    embeddings: Quantization | None = None
    calibrate: bool | None = None
    include: Patterns = None
    exclude: Patterns = None
    calibration_samples: int | None = None
    calibration_precision: Precision | None = None
    dense_targets: bool | None = None
    weigh_outputs: bool | None = None
    reconstruction: Reconstruction | bool | None = None

    settings: Settings = field(init=False, repr=False)
    # It repeats an earlier run's rounding, whose layers were chosen and checked in that run.
    repeats: bool = field(default=False, init=False, repr=False)

    keeps_masks = True

    def filled_from(self, sections: Sections) -> Stage:
        filled = inheriting(self, sections.pruning, but=["include", "exclude"] if self.repeats else [])
        filled.repeats = self.repeats
        filled.format = self.format or sections.pruning.quantize
        if filled.format is None:
            raise InputError("Its format is missing. Give int8, int4 or iq4_nl.")
        check_choice("format", filled.format, Quantization)
        filled.embeddings = self.embeddings or sections.pruning.quantize_embeddings
        check_choice("embeddings", filled.embeddings or "int8", Quantization)
        filled.calibrate = sections.has_data if self.calibrate is None else self.calibrate
        if not filled.calibrate and (self.dense_targets or self.weigh_outputs or self.reconstruction):
            raise InputError("dense_targets, weigh_outputs and reconstruction need calibration. Leave them out.")
        if self.weigh_outputs and not filled.reconstruction:
            raise InputError("weigh_outputs is for reconstruction, which is off. Add that, or leave it out.")
        arguments = PruneArguments(
            method=SparseGPT() if filled.calibrate else Magnitude(),  # whose statistics rounding needs too
            include=filled.include,
            exclude=filled.exclude,
            calibration_samples=filled.calibration_samples,
            calibration_precision=filled.calibration_precision,
            dense_targets=filled.calibrate and filled.dense_targets,
            weigh_outputs=filled.calibrate and filled.weigh_outputs and bool(filled.reconstruction),
            reconstruction=filled.calibrate and filled.reconstruction,
            quantize=filled.format,
        )
        filled.settings = Settings.of(arguments)
        return filled

    def plan(self, plan: Plan) -> Plan:
        if plan.patterns and not GRIDS[str(self.format)].has_zero:
            raise no_zero_in(str(self.format))
        return replace(plan, quantized=self.format)

    def calibration(self, context: Context) -> list[Any]:
        return context.calibration(self.calibration_samples, "Quantising with calibrate") if self.calibrate else []

    def check(self, model: nn.Module, context: Context) -> None:
        targets = context.scopes[self.settings.selection].targets
        may_be_masked = (target for target in targets if target.weight not in context.only_rounded)
        if not GRIDS[str(self.format)].has_zero and any(map(_is_sparse, may_be_masked)):
            raise no_zero_in(str(self.format))
        if self.settings.weigh_outputs:
            context.refuse_random_head("pruning.weigh_outputs")
        widths = [weight.shape[1] for weight in token_matrices(model).values()]
        if self.embeddings and (not widths or any(width % GROUP for width in widths)):
            raise InputError(f"Rounding the embeddings needs a language model whose width is a multiple of {GROUP}.")
        own = {target.path for target in targets}
        for earlier in () if self.repeats else context.plan.earlier:
            settings = getattr(earlier, "settings", None)
            if not isinstance(settings, Settings) or not settings.quantize:
                continue
            rounded = {target.path for target in context.scopes[settings.selection].targets}
            if own & rounded and settings.quantize not in ("int8", self.format):
                names = some(sorted(own & rounded))
                raise InputError(
                    f"An earlier stage has rounded {names} to {settings.quantize} already. Exclude them here."
                )
            if own <= rounded and settings.quantize == self.format and isinstance(earlier, Quantize):
                raise InputError("An earlier Quantize has rounded those weights as far already. Leave one out.")
        context.masked.append(self.settings.selection)

    def run(self, model: nn.Module, context: Context) -> None:
        self.restore(model, context, None)
        context.scopes.note_surprises(self.settings.selection)
        for weight in token_matrices(model).values() if self.embeddings else ():
            weight.detach().copy_(GRIDS[str(self.embeddings)].nearest(weight.detach().float()))
        context.unchanged = not (round_to_grid(context, self.settings, self.calibration(context)) or self.embeddings)

    def restore(self, model: nn.Module, context: Context, record: None) -> None:
        context.quantized[self.settings.selection] = str(self.format)
        context.quantized_embeddings = self.embeddings or context.quantized_embeddings

    def memory(self, shapes: Shapes) -> Memory:
        masks = sum(target.size for target in shapes.targets(self.settings.selection))
        return replace(calibration_memory(shapes, self.settings), masks=masks)

    def changes(self, context: Context) -> set[Tensor]:
        embeddings = token_matrices(context.network).values() if self.embeddings else ()
        return solved_tensors(context, self.settings) | set(embeddings)

    def config_keys(self) -> list[str]:
        return [*keys_left_out(self, "pruning"), "pruning.quantize", "pruning.quantize_embeddings"]

    @property
    def title(self) -> str:
        return f"Quantize {self.format}"

    @property
    def width_multiple(self) -> int:
        return GROUP


def round_to_grid(context: Context, settings: Settings, batches: list[Any]) -> bool:
    """Round the selected layers that aren't on the grid yet. False if there are none."""
    scope, grid = context.scopes[settings.selection], cast(Grid, settings.grid)
    if any(settings.selection) and context.shrinker:  # the patterns name the layers of the model before it shrank
        context.details["rounded"] = [target.path for target in scope.targets]
    targets = off_grid(scope.targets, grid)
    if not targets:
        return False
    for target in () if grid.has_zero else targets:
        context.masks[target.path].fill_(True)  # the few weights that were zero by chance can't stay so
    bar = partial(progress_bar, shown=context.show_progress)
    if not batches:
        note("With no calibration, each weight was rounded to the nearest level. SparseGPT and ADMM lose less")
        for target in bar("Quantising", "layer", targets):
            target.assign(grid.nearest(target.matrix()))
        return True
    compute = context.compute(settings.precision)
    batches, compute = working_batches(batches, scope, compute, takes_gradients=bool(settings.reconstruction))
    compute = context.checked_precision(compute, settings.precision, targets, batches[0])
    journal, importance = context.journal.part("rounding"), Importance()
    if settings.reconstruction and settings.weigh_outputs:
        tracked = bar("Measuring importance", "batch", batches)
        importance = measure_importance(context.store, [], tracked, compute, journal)

    def round_block(segment: Segment) -> None:
        if settings.reconstruction:
            with timing(context.seconds, "prune"):
                reconstruct(segment, context.masks, settings.reconstruction, importance)
            segment = as_fitted(segment) if settings.dense_targets else segment
        round_segment(segment, context.masks, grid, settings.dense_targets)

    with closing(walk(context.store, targets, batches, compute, settings.follows_dense)) as segments:
        for index, segment in enumerate(bar("Quantising", "block", segments, count_segments(context.network, targets))):
            journal.change_once(index, segment, context.masks, partial(round_block, segment))
    return True


def solved_tensors(context: Context, settings: Settings) -> set[Tensor]:
    """All that solving the selected layers may write to."""
    targets = context.scopes[settings.selection].targets
    own = {tensor for target in targets for tensor in (*target.parameters(), *target.module.buffers())}
    fitted = [*find_blocks(context.network), *(target.module for target in targets)] if settings.reconstruction else []
    return own | {weight for module in fitted for weight in module.parameters()}


def _is_sparse(target: Target) -> bool:
    return count_zeros(target.values()) > CHANCE_ZEROS * target.size
