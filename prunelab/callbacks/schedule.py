"""Raise sparsity during training."""

from collections.abc import Sequence
from pathlib import Path

from lightning.pytorch import LightningModule, Trainer

from prunelab.callbacks.base import run_folder
from prunelab.callbacks.masks import MaskCallback, PolicyCallback, masking_of
from prunelab.core.errors import InputError
from prunelab.core.notes import note
from prunelab.pruning.policies.gradual import Gradual
from prunelab.pruning.session import PruningSession


class GradualScheduleCallback(Gradual, PolicyCallback):
    """Tell the Trainer's PruningCallback when to prune, and how far."""

    _masking: MaskCallback | None = None
    _best_before_the_end: Sequence[tuple[str, int]] = ()

    @property
    def _session(self) -> PruningSession | None:
        return self._masking.session if self._masking else None

    def enable(self) -> None:
        """Go on pruning, catching up with the schedule after the next batch."""
        self.enabled = True

    def disable(self) -> None:
        """Prune no further. The zeros so far are still held."""
        self.enabled = False

    @property
    def target_sparsity(self) -> float | None:
        """Where the schedule ends. None until a fit has begun."""
        return self._session.target_sparsity if self._session else None

    @property
    def current_sparsity(self) -> float:
        """The share of zeros among the targeted weights, counted now."""
        return self._session.report.sparsity if self._session else 0.0

    @property
    def weights_pruned(self) -> int:
        return sum(layer.zeros for layer in self._session.report.layers) if self._session else 0

    @property
    def last_pruning_step(self) -> int | None:
        return self._session.pruned_at if self._session else None

    @property
    def progress(self) -> float:
        """The share of the steps from start_step to end_step that have passed."""
        return self._progress(self._session.step) if self._session else 0.0

    @property
    def is_complete(self) -> bool:
        return self._session is not None and self._session.is_complete

    def check_run(self, trainer: Trainer) -> None:
        if not self.is_settled:
            raise InputError("The schedule is in shares of the run, whose length isn't known. Set trainer.max_steps.")

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._masking, self._best_before_the_end = masking_of(trainer), []

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self.is_complete and not self.enabled:
            note("The schedule was switched off when training ended, so the target sparsity wasn't reached")
        elif not self.is_complete:
            note(
                f"Training stopped at step {trainer.global_step}, before the schedule's end, "
                "so the model was pruned to the final sparsity at once"
            )
            masking = masking_of(trainer)
            with masking.changing_masks(trainer):
                masking.session.prune(masking.session.target_sparsity)

    def on_target_reached(self, trainer: Trainer) -> None:
        self._best_before_the_end = _best_checkpoints(trainer)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if run_folder(trainer) is None:  # a run exports its final weights, whichever checkpoint is best
            for path, _ in set(self._best_before_the_end) & set(_best_checkpoints(trainer)):
                note(
                    f"The best checkpoint, {path}, is from before the last pruning step, so it is short of the target "
                    "sparsity. trainer.save_checkpoint saves the final weights"
                )


def _best_checkpoints(trainer: Trainer) -> list[tuple[str, int]]:
    """With the times that they were written, since a better one may take the same name."""
    paths = (getattr(keeper, "best_model_path", "") for keeper in trainer.checkpoint_callbacks)
    return [(path, Path(path).stat().st_mtime_ns) for path in paths if Path(path).is_file()]
