"""The hooks through which prunelab's callbacks work together, whatever their order."""

from lightning.pytorch import Callback, Trainer

from prunelab.compat.lightning import callbacks_of
from prunelab.finetune.base import Finetune
from prunelab.finetune.privacy import Privacy
from prunelab.runs.folder import RunFolder
from prunelab.runs.result import RunResult


class TrainingCallback(Callback):
    folder: RunFolder | None = None  # of the one callback that keeps a run's folder

    def check_settings(self, trainer: Trainer, finetune: Finetune | None, privacy: Privacy | None) -> None:
        """Refuse what the settings alone rule out. The command line asks before it loads the model."""

    def check_run(self, trainer: Trainer) -> None:
        """Refuse what the model and the data rule out, before any stage has run."""

    def on_target_reached(self, trainer: Trainer) -> None:
        """A mask policy has pruned to the final sparsity."""

    def on_step_end(self, trainer: Trainer) -> None:
        """After each optimizer step, once the masks are what they should be."""

    def on_pause(self, trainer: Trainer) -> None:
        """Again and again, while the budget keeps training waiting."""


def own_callbacks(trainer: Trainer) -> list[TrainingCallback]:
    return callbacks_of(trainer, TrainingCallback)


def run_folder(trainer: Trainer) -> RunFolder | None:
    return next((callback.folder for callback in own_callbacks(trainer) if callback.folder), None)


def result_of(trainer: Trainer) -> RunResult:
    """The run's. With no run folder, one that nobody reads."""
    folder = run_folder(trainer)
    return folder.result if folder else RunResult()
