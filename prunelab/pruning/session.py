"""The masking of some layers by one method, at once or over the steps of a training."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from prunelab.core.errors import InputError, check_fraction, plain_number
from prunelab.core.notes import note
from prunelab.core.precision import Compute
from prunelab.core.progress import progress_bar
from prunelab.models.targets import Target
from prunelab.pruning.calibration.batches import working_batches
from prunelab.pruning.calibration.gradients import Totals
from prunelab.pruning.journal import Journal
from prunelab.pruning.patterns.quota import Quota
from prunelab.pruning.patterns.shapes import Pattern, Unstructured
from prunelab.pruning.report import PruningReport
from prunelab.pruning.settings import Settings
from prunelab.pruning.step import PruningStep
from prunelab.pruning.workspace import Workspace


class PruningSession:
    """What a `MaskPolicy` is given. Masks, weights and gradients are (outputs, inputs) matrices, whatever the layer.

    Attributes:
        step: The optimizer steps so far.
        applied: The sparsity that the latest `prune` aimed at, and `pruned_at` its step.
        generator: Random numbers that are the same in every process, and that checkpoints hold.
        untrained: The targets whose weights can't change in this fit.
        around_pruning: Entered for each `prune`.
    """

    def __init__(self, workspace: Workspace, settings: Settings) -> None:
        self.workspace, self.settings = workspace, settings
        self.network, self.masks = workspace.network, workspace.masks
        self.step = 0
        self.applied: float | None = None
        self.pruned_at: int | None = None
        self.untrained: list[Target] = []
        self.generator = torch.Generator().manual_seed(workspace.processes.first(torch.initial_seed()) ^ 1)
        self.gradients: Totals = {}  # of the last step, until the policies have used them
        self.training_sums: list[Totals] = [{} for _ in settings.needs.from_training]
        self.around_pruning: Callable[[], AbstractContextManager[Any]] = nullcontext

    @property
    def targets(self) -> list[Target]:
        """The weights to mask."""
        return self.workspace.scopes[self.settings.selection].targets

    @property
    def trained(self) -> list[Target]:
        """The targets whose weights can change in this fit."""
        return [target for target in self.targets if target not in self.untrained]

    @property
    def target_sparsity(self) -> float:
        return self.settings.sparsity

    @property
    def is_complete(self) -> bool:
        return self.applied == self.target_sparsity

    @property
    def report(self) -> PruningReport:
        """The zeros in each layer, counted now, with what was skipped and every fallback."""
        return self.workspace.report()

    def mask(self, target: Target) -> Tensor:
        return self.masks.matrix(target).clone()

    def set_mask(self, target: Target, mask: Tensor) -> None:
        """Weights may come back. They start from zero, with fresh optimizer state. The first process's mask counts."""
        fault = self.quota(target).fault_in(mask, any_count=True)
        if fault:
            raise InputError(
                f"The new mask of {target.name} {fault}. Make it with session.quota(target).select(scores)."
            )
        self.masks[target.path] = target.as_weight(self.workspace.processes.copy_first(mask.clone()))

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
            with self.workspace.working():
                self._note_surprises()
                if sparsity:
                    self._prune(sparsity)
            self.applied, self.pruned_at = plain_number(sparsity), self.step
            if self.is_complete:
                self.training_sums = [{} for _ in self.training_sums]

    def state_dict(self) -> dict[str, Any]:
        training = [self.step, self.generator.get_state(), self.gradients, self.training_sums]
        return {"applied": self.applied, "last_step": self.pruned_at, "training": training}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.applied, self.pruned_at = state["applied"], state["last_step"]
        if state["training"]:
            self.step, generator, self.gradients, self.training_sums = state["training"]
            self.generator.set_state(generator.cpu())

    def _prune(self, sparsity: float) -> None:
        workspace, settings = self.workspace, self.settings
        batches, compute = self._calibration()
        journal = workspace.journal if settings.calibrates else Journal()  # the others are soon done again
        rounds = settings.method.sparsity_stages(self.applied or 0.0, sparsity)
        changed = False
        for aim in progress_bar("Pruning", "round", rounds, shown=workspace.show_progress and len(rounds) > 1):
            step = PruningStep(
                workspace=workspace,
                settings=settings,
                batches=batches,
                compute=compute,
                training_sums=self.training_sums,
                journal=journal.part(f"{aim:.9f}"),
                show_progress=workspace.show_progress and len(rounds) == 1,
            )
            changed |= step.run(aim)
        if not changed:
            note("A pruning step changed nothing, as the layers were sparse enough already")

    def _calibration(self) -> tuple[list[Any], Compute]:
        workspace, settings, needs = self.workspace, self.settings, self.settings.needs
        by_sample = needs.by_sample or settings.method.refines
        batches, compute = working_batches(
            workspace.data.batches(settings.samples) if settings.calibrates else [],
            workspace.scopes[settings.selection],
            workspace.compute(settings.precision),
            takes_gradients=bool(settings.reconstruction or needs.from_calibration),
            by_sample=by_sample,
            can_share=needs.can_share and (settings.method.refines_together or not settings.method.refines),
        )
        if not settings.runs_blocks:
            return batches, replace(compute, bf16=False)
        return batches, workspace.checked_precision(compute, settings.precision, self.targets, batches[0])

    def _note_surprises(self) -> None:
        self.workspace.scopes.note_surprises(self.settings.selection)
        unseen = [target.name for target in self.targets if not target.axis_is_known]
        if unseen and not isinstance(self.settings.pattern, Unstructured):
            note("No calibration data showed the matrix in use, so its last axis was taken for the inputs", *unseen)
