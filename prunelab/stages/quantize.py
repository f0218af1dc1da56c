"""The stage that rounds weights to a few bits."""

from contextlib import closing
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import Any, cast

from torch import Tensor, nn

from prunelab.core.errors import InputError, check_choice, some
from prunelab.core.grids import GROUP, Grid, Quantization
from prunelab.core.notes import note
from prunelab.core.precision import Precision
from prunelab.core.progress import progress_bar
from prunelab.models.scope import Patterns
from prunelab.models.targets import Target
from prunelab.pruning.calibration.batches import working_batches
from prunelab.pruning.calibration.segments import count_segments, walk
from prunelab.pruning.methods.scored import Magnitude
from prunelab.pruning.methods.sparsegpt import SparseGPT
from prunelab.pruning.rounding import off_grid, round_segment
from prunelab.pruning.settings import PruneArguments, Settings
from prunelab.stages.base import Plan, Sections, Stage, inheriting, keys_left_out
from prunelab.stages.context import Context
from prunelab.stages.memory import Memory, Shapes, calibration_memory


@dataclass(eq=False)
class Quantize(Stage):
    """Round the surviving weights to integers, with a scale for each 32 inputs. Pruned weights stay zero.

    An argument that is left out comes from the `pruning` section.

    Args:
        format: int8 or int4. By default, pruning.quantize.
        calibrate: Let later weights make up for the rounding of earlier ones, as GPTQ does. With false, each goes to
            its nearest level. By default, true if there is calibration data.
        include: Which layers to round, as for pruning.
        exclude: The same, for layers to leave alone.
        calibration_samples: How many windows or examples to calibrate on.
        calibration_precision: The precision of calibration's forward passes.
    """

    format: Quantization | None = None
    _: KW_ONLY
    calibrate: bool | None = None
    include: Patterns = None
    exclude: Patterns = None
    calibration_samples: int | None = None
    calibration_precision: Precision | None = None

    settings: Settings = field(init=False, repr=False)

    keeps_masks = True

    def filled_from(self, sections: Sections) -> Stage:
        filled = inheriting(self, sections.pruning)
        filled.format = self.format or sections.pruning.quantize
        if filled.format is None:
            raise InputError("Its format is missing. Give int8 or int4.")
        check_choice("format", filled.format, Quantization)
        filled.calibrate = sections.has_data if self.calibrate is None else self.calibrate
        arguments = PruneArguments(
            method=SparseGPT() if filled.calibrate else Magnitude(),  # whose statistics rounding needs too
            include=filled.include,
            exclude=filled.exclude,
            calibration_samples=filled.calibration_samples,
            calibration_precision=filled.calibration_precision,
            quantize=filled.format,
        )
        filled.settings = Settings.of(arguments)
        return filled

    def plan(self, plan: Plan) -> Plan:
        return replace(plan, quantized=self.format)

    def calibration(self, context: Context) -> list[Any]:
        return context.calibration(self.calibration_samples, "Quantising with calibrate") if self.calibrate else []

    def check(self, model: nn.Module, context: Context) -> None:
        own = {target.path for target in context.scopes[self.settings.selection].targets}
        for earlier in context.plan.earlier:
            settings = getattr(earlier, "settings", None)
            if not isinstance(settings, Settings) or not settings.quantize:
                continue
            rounded = {target.path for target in context.scopes[settings.selection].targets}
            if own & rounded and (settings.quantize, self.format) == ("int4", "int8"):
                raise InputError(
                    f"An earlier stage has rounded {some(sorted(own & rounded))} to int4 already. Exclude them here."
                )
            if own <= rounded and settings.quantize == self.format and isinstance(earlier, Quantize):
                raise InputError("An earlier Quantize has rounded those weights as far already. Leave one out.")
        context.masked.append(self.settings.selection)

    def run(self, model: nn.Module, context: Context) -> None:
        self.restore(model, context, None)
        context.scopes.note_surprises(self.settings.selection)
        context.unchanged = not round_to_grid(context, self.settings, self.calibration(context))

    def restore(self, model: nn.Module, context: Context, record: None) -> None:
        context.quantized[self.settings.selection] = str(self.format)

    def memory(self, shapes: Shapes) -> Memory:
        masks = sum(target.size for target in shapes.targets(self.settings.selection))
        return replace(calibration_memory(shapes, self.settings), masks=masks)

    def changes(self, context: Context) -> set[Tensor]:
        return tensors_of(context.scopes[self.settings.selection].targets)

    def config_keys(self) -> list[str]:
        return keys_left_out(self, "pruning") + ["pruning.quantize"] * (self.format is None)

    @property
    def title(self) -> str:
        return f"Quantize {self.format}"

    @property
    def width_multiple(self) -> int:
        return GROUP


def round_to_grid(context: Context, settings: Settings, batches: list[Any]) -> bool:
    """Round the selected layers that aren't on the grid yet. False if there are none."""
    scope, grid = context.scopes[settings.selection], cast(Grid, settings.grid)
    targets = off_grid(scope.targets, grid)
    if not targets:
        return False
    bar = partial(progress_bar, "Quantising", shown=context.show_progress)
    if not batches:
        note("With no calibration, each weight was rounded to the nearest level. SparseGPT and ADMM lose less")
        for target in bar("layer", targets):
            target.assign(grid.nearest(target.matrix()))
        return True
    compute = context.compute(settings.precision)
    batches, compute = working_batches(batches, scope, compute, takes_gradients=False)
    compute = context.checked_precision(compute, settings.precision, targets, batches[0])
    journal = context.journal.part("rounding")
    with closing(walk(context.store, targets, batches, compute, follow_dense=False)) as segments:
        for index, segment in enumerate(bar("block", segments, count_segments(context.network, targets))):
            journal.change_once(index, segment, context.masks, partial(round_segment, segment, context.masks, grid))
    return True


def tensors_of(targets: list[Target]) -> set[Tensor]:
    return {tensor for target in targets for tensor in (*target.parameters(), *target.module.buffers())}
