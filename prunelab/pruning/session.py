"""The pruning of one network: its targets, its masks and its report."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from prunelab.compat.overrides import overridden
from prunelab.core.distributed import ALONE, Processes
from prunelab.core.errors import InputError, check_fraction, check_unchanged, plain_number
from prunelab.core.files import check_version
from prunelab.core.notes import Notes, note, reported_together
from prunelab.core.paging import spilling
from prunelab.core.precision import Compute, ieee_products
from prunelab.core.progress import progress_bar, timing
from prunelab.models.batches import call, leading, moved
from prunelab.models.kinds.bare import with_axes_seen
from prunelab.models.last_layer import find_last_layer
from prunelab.models.modes import calibrating, device_of
from prunelab.models.scope import OPAQUE, UNKNOWN_KIND, Scope, find_scope, pretrained_models
from prunelab.models.store import WeightStore
from prunelab.models.targets import Target
from prunelab.pruning.allocations.by_shape import Uniform
from prunelab.pruning.calibration.batches import read_batches, working_batches
from prunelab.pruning.calibration.bf16_check import trusted
from prunelab.pruning.calibration.gradients import Calibration, Totals
from prunelab.pruning.journal import Journal
from prunelab.pruning.learning.course import Course, check_learning
from prunelab.pruning.learning.inputs import Source, read_inputs
from prunelab.pruning.masks import Masks
from prunelab.pruning.patterns.quota import Quota
from prunelab.pruning.patterns.shapes import Pattern, Units, Unstructured
from prunelab.pruning.report import PruningReport, count_layers, count_zeros, share_of_zeros
from prunelab.pruning.settings import Settings
from prunelab.pruning.shrinking.base import Kept, Shrinker, ShrinkingContext
from prunelab.pruning.shrinking.channels import Channels
from prunelab.pruning.shrinking.goal import parameter_count
from prunelab.pruning.shrinking.proof import PlanCheck
from prunelab.pruning.shrinking.search import shrinker_for_goal
from prunelab.pruning.shrinking.transformer import OneKind
from prunelab.pruning.step import PruningStep

_STATE_VERSION = 1
_NEWEST_STATE_VERSION = 2  # which leaves the masks to the pruned model's file
_LEAST_SHARE_NOTED = 0.01
_STAGES = ("calibrate", "prune", "learn")


class PruningSession:
    """What `prune` and `PruningCallback` work through, and what a `MaskPolicy` is given.

    Building one refuses whatever would fail halfway, and changes nothing. Masks, weights and gradients are
    (outputs, inputs) matrices, whatever the layer's type.

    Attributes:
        step: The optimizer steps so far.
        applied: The sparsity that the latest `prune` aimed at, and `pruned_at` its step.
        generator: Random numbers that are the same in every process, and that checkpoints hold.
        trained: The targets whose weights can change in this fit.
        around_pruning: Entered for each `prune`.
    """

    def __init__(
        self,
        store: WeightStore,
        settings: Settings,
        calibration: Iterable[Any] | None,
        loss: Callable[[Any], Tensor],
        processes: Processes = ALONE,
        more_data: Source | None = None,
        check_plan: PlanCheck | None = None,
    ) -> None:
        self.store, self.network, self.settings = store, store.network, settings
        self._loss, self._processes = loss, processes
        settings.check_weights(self.network)
        self.batches = read_batches(settings, calibration)
        find_last_layer(self.network, lambda: next(iter(self.batches or calibration or ()), None))
        scope = settings.checked_scope(self.network)
        self.learning_batches: list[Any] = []
        if settings.learning:
            check_learning(store, settings.learning)
            self.learning_batches = read_inputs(more_data or (lambda _: self.batches), self.batches, settings.learning)
        self.scope = _with_axes(scope, self.network, self.batches or calibration or ())
        settings.check_shapes(self.scope)
        self._shrinker = _shrinker_for(store, settings, self.batches, check_plan)
        self.kept: Kept | None = None  # the units that stayed, once the network has shrunk
        self.bf16 = self.show_progress = False
        self.around_pruning: Callable[[], AbstractContextManager[Any]] = nullcontext
        self.after_shrinking: Callable[[], None] | None = None
        self.journal = Journal()
        self._editing = False

    def begin(self, masks: Masks) -> None:
        """Start from the network's zeros as they are."""
        self.masks, self.step, self.trained = masks, 0, self.targets
        masks.on_disk = self.store.on_disk
        masks.cover(self.network, self.targets)
        self.applied: float | None = None
        self.pruned_at: int | None = None
        self.notes: Notes = {}
        self.seconds = {"calibrate": 0.0, "prune": 0.0}
        self.generator = torch.Generator().manual_seed(self._processes.first(torch.initial_seed()) ^ 1)
        self.gradients: Totals = {}  # of the last step, until the policies have used them
        self.training_sums: list[Totals] = [{} for _ in self.settings.needs.from_training]

    @property
    def targets(self) -> list[Target]:
        """The weights to mask. Empty when the network shrinks instead."""
        return self.scope.targets

    @property
    def target_sparsity(self) -> float:
        return self.settings.sparsity

    @property
    def is_complete(self) -> bool:
        return self.applied == self.target_sparsity

    @property
    def report(self) -> PruningReport:
        """The zeros in each layer, counted now, with what was skipped and every fallback."""
        notes, seconds = (
            deepcopy(self.notes),
            {stage: self.seconds[stage] for stage in _STAGES if stage in self.seconds},
        )
        if (shrinker := self._shrinker) is not None and self.settings.shrinks:
            return PruningReport(shrinker.counts(), shrinker.skipped, shrinker.parameters_removed(), notes, seconds)
        layers, share, rounded = count_layers(self.scope), share_of_zeros(self.network), 0
        if self.settings.grid:
            masked = [count_zeros(self.masks[target.path]) for target in self.targets]
            rounded = sum(layer.zeros for layer in layers) - sum(masked)
            layers = [replace(layer, zeros=zeros) for layer, zeros in zip(layers, masked, strict=True)]
            share -= rounded / parameter_count(self.network)
        return PruningReport(layers, self.scope.skipped, share, notes, seconds, rounded)

    @property
    def search(self) -> dict[str, Any] | None:
        """What `shrink` tried and chose."""
        return None if self._shrinker is None else self._shrinker.search

    def mask(self, target: Target) -> Tensor:
        return self.masks.matrix(target).clone()

    def set_mask(self, target: Target, mask: Tensor) -> None:
        """Weights may come back. They start from zero, with fresh optimizer state. The first process's mask counts."""
        if fault := self.quota(target).fault_in(mask, any_count=True):
            raise InputError(
                f"The new mask of {target.name} {fault}. Make it with session.quota(target).select(scores)."
            )
        self.masks[target.path] = target.as_weight(self._processes.copy_first(mask.clone()))

    def quota(self, target: Target) -> Quota:
        """Selects, from all of a layer's weights, a mask with the pattern and the count that it has now."""
        pattern, mask = cast(Pattern, self.settings.pattern), self.masks.matrix(target)
        return Quota(pattern, pattern.removed(mask), torch.ones_like(mask))

    def gradient(self, target: Target) -> Tensor:
        """The last step's, at the pruned weights too. The policy must set `needs_gradients`."""
        if target.path not in self.gradients:
            raise InputError("No gradients were kept for this step. Set `needs_gradients = True` on the policy.")
        return target.as_matrix(self.gradients[target.path]).to(target.weight.device, torch.float32, copy=True)

    def prune(self, sparsity: float) -> None:
        """Raise the sparsity, by the method, the pattern and the allocation."""
        check_fraction("The sparsity to prune to", sparsity)
        with self.around_pruning():
            with self.editing(), reported_together():
                _note_scope(self.network, self.settings, self.scope)
                with calibrating(self.network), ieee_products(), timing(self.seconds, "calibrate"):
                    self._prune(sparsity)
                for tensor in (*self.network.parameters(), *self.masks.buffers()):  # devices may round differently
                    self._processes.copy_first(tensor.detach())
            self.applied, self.pruned_at = plain_number(sparsity), self.step
            if self.is_complete:
                self.training_sums = [{} for _ in self.training_sums]

    @contextmanager
    def editing(self) -> Iterator[None]:
        if self._editing:
            yield
            return
        with overridden("_editing", [(self, True)]), self.store.editing():
            self.masks.follow_weights()
            yield
        self.masks.follow_weights()

    def state_dict(self) -> dict[str, Any]:
        return {
            "format_version": _STATE_VERSION,
            "settings": self.settings.defining(),
            "applied": self.applied,
            "last_step": self.pruned_at,
            "masks": self.masks.pack(),
            "units": self._units(),
            "kept": self.kept,
            "training": [self.step, self.generator.get_state(), self.gradients, self.training_sums],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        check_version(state["format_version"], _NEWEST_STATE_VERSION, "The checkpoint")
        saved = dict(state["settings"])
        if self.settings.options.method is None and saved["method"] == "Magnitude":  # the default that it began with
            saved = {key: value for key, value in saved.items() if not key.startswith("method")}
        check_unchanged("pruning", self.settings.defining(), saved)
        if state["units"] != self._units():
            raise InputError("The checkpoint began from a network of other shapes. Resume with the dense network.")
        self.applied, self.pruned_at = state["applied"], state["last_step"]
        if "training" in state:  # the first release had none
            self.step, generator, self.gradients, self.training_sums = state["training"]
            self.generator.set_state(generator.cpu())
        self._shrink(state["kept"])
        if state["masks"] is None:
            return
        self.masks.unpack(state["masks"], self.network)
        masked = [target for target, _ in self.masks.items()]
        # An earlier release pruned fewer kinds of layer, and its run goes on with those.
        if unmasked := {
            target.path: "not pruned when the run began" for target in self.targets if target not in masked
        }:
            self.scope = Scope([t for t in self.targets if t in masked] or masked, self.scope.skipped | unmasked)

    def _prune(self, sparsity: float) -> None:
        settings, asked = self.settings, self.settings.options.calibration_precision
        compute = replace(Compute.choose(self.store.device, asked), processes=self._processes)
        batches, compute = working_batches(self.batches, settings, self.scope, compute)

        def settled(targets: list[Target]) -> Compute:
            runs = batches and (settings.runs_blocks or settings.learning)
            chosen = trusted(compute, asked, self.store, targets, batches[0]) if runs else replace(compute, bf16=False)
            self.bf16 = chosen.bf16
            return chosen

        course, layers = None, self.targets or (find_scope(self.network).targets if settings.learning else [])
        if settings.learning and self.applied is None:
            course = Course(
                self.store, settings.learning, settled(layers), self.journal.part("learn"), self.show_progress
            )
            course.record(self.learning_batches, self.batches[0], self.targets, settings.changes_shapes)
        if self._shrinker is not None and (sparsity or settings.goal):
            self._choose_units(self._shrinker, batches, settled)
        step = partial(
            PruningStep, self.store, settings, self.targets, self.masks, Calibration(self.network, batches, self._loss)
        )
        if sparsity and not settings.shrinks:
            chosen, grid = settled(self.targets), None if course else settings.grid
            journal = self.journal if settings.runs_blocks else Journal()  # the others are soon done again
            stages = settings.method.sparsity_stages(self.applied or 0.0, sparsity)
            rounds = progress_bar("Pruning", "round", stages, shown=self.show_progress and len(stages) > 1)
            shown = self.show_progress and len(stages) == 1
            if not sum(
                step(chosen, self.training_sums, self.seconds, shown, journal.part(f"{stage:.9f}"), grid).run(stage)
                for stage in rounds
            ):
                note("A pruning step changed nothing, as the layers were sparse enough already")
        if course:
            with timing(self.seconds, "learn"):
                pattern = None if settings.shrinks or isinstance(settings.pattern, Units) else settings.pattern
                course.train(self.targets or find_scope(self.network).targets, self.masks, pattern)
        if settings.grid:
            chosen, journal = settled(self.targets), self.journal.part("rounding")
            step(chosen, self.training_sums, self.seconds, self.show_progress, journal).finish_rounding(settings.grid)

    def _choose_units(self, shrinker: Shrinker, batches: list[Any], settled: Callable[[list[Target]], Compute]) -> None:
        settings, options = self.settings, self.settings.options
        for message in shrinker.notes:
            note(message)
        if settings.shrinks and not isinstance(settings.allocation, Uniform):
            note("Sensitivity was ignored, because every block keeps the same number of units")
        fits = (options.dense_targets, options.weigh_outputs, settings.reconstruction)
        if any(fits) and settings.shrinks and (isinstance(shrinker, Channels) or settings.pattern is Units.EXPERTS):
            note("dense_targets, weigh_outputs and reconstruction were ignored, because these units get no refit")
        progress = (self.journal.part("shrink"), self.seconds, self.show_progress)
        kept = shrinker.choose(
            ShrinkingContext(self.store, batches, settled, settings.ranking, settings.refit, *fits, *progress)
        )
        with timing(self.seconds, "prune"):
            self._shrink(self._processes.first(kept))
        if self.after_shrinking and not settings.shrinks:
            self.after_shrinking()

    def _shrink(self, kept: Kept | None) -> None:
        """Give the network the shapes that a choice of units leaves, unless it has them."""
        if self._shrinker is not None and kept is not None and self.kept is None:
            before = dict(self.network.named_modules(remove_duplicate=False))
            with spilling(self.store.on_disk):
                self._shrinker.cut(kept)
            self.kept = kept
            self.scope = _renamed(self.scope, before, self.network)
            self.settings.check_shapes(self.scope)
            self.trained = self.targets
            self.masks.cover(self.network, self.targets)

    def _units(self) -> dict[str, int]:
        """How many units each place had before shrinking."""
        return {} if self._shrinker is None else {count.name: count.size for count in self._shrinker.counts()}


def _with_axes(scope: Scope, network: nn.Module, batches: Iterable[Any]) -> Scope:
    """Only running a network shows which way it multiplies by a bare parameter."""
    if all(target.axis_is_known for target in scope.targets) or (batch := next(iter(batches), None)) is None:
        return scope
    with calibrating(network):
        run = partial(call, network, moved(leading(batch, 1), device_of(network)))
        return replace(scope, targets=with_axes_seen(scope.targets, run))


def _renamed(scope: Scope, before: dict[str, nn.Module], network: nn.Module) -> Scope:
    """Blocks may have gone and others moved up, but `include` and `exclude` meant the dense model's names."""
    names = {module: name for name, module in network.named_modules()}

    def now(path: str) -> str | None:
        owner, _, attribute = path.rpartition(".")
        return f"{names[before[owner]]}.{attribute}".lstrip(".") if before[owner] in names else None

    targets = [target.after_shrinking(path) for target in scope.targets if (path := now(target.path))]
    return Scope(targets, {path: reason for old, reason in scope.skipped.items() if (path := now(old))})


def _shrinker_for(
    store: WeightStore, settings: Settings, batches: list[Any], check_plan: PlanCheck | None
) -> Shrinker | None:
    if settings.goal:
        return shrinker_for_goal(store, settings.goal, batches[0], settings.width_multiple, check_plan)
    if settings.pattern is Units.CHANNELS:
        return Channels(store.network, settings.sparsity, settings.include, settings.exclude, batches[0])
    if settings.shrinks:
        return OneKind(store.network, settings.sparsity, str(settings.pattern), next(iter(batches), None), check_plan)
    return None


def _note_scope(network: nn.Module, settings: Settings, scope: Scope) -> None:
    if len(models := pretrained_models(network)) > 1 and not (settings.include or settings.exclude):
        note(f"The network holds several models ({', '.join(models)}), and all will be pruned. See pruning.exclude")
    for reason, share in scope.left_dense(network).items():
        if reason.startswith((UNKNOWN_KIND, OPAQUE)) and share >= _LEAST_SHARE_NOTED:
            paths = (path for path, its_reason in scope.skipped.items() if its_reason == reason)
            advice = "Remove it" if reason == OPAQUE else "Name them in pruning.include"
            note(f"{share:.0%} of the weights in matrices stay dense: {reason}. {advice} to prune them", *paths)
    unseen = [target.name for target in scope.targets if not target.axis_is_known]
    if unseen and not isinstance(settings.pattern, Unstructured):
        note("No calibration data showed the matrix in use, so its last axis was taken for the inputs", *unseen)
