"""The hooks through which prunelab's callbacks work together, whatever their order."""

from contextlib import AbstractContextManager, nullcontext
from typing import cast

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn

from prunelab.compat.lightning import callbacks_of
from prunelab.core.errors import InputError
from prunelab.finetune.base import Finetune
from prunelab.finetune.privacy import Privacy
from prunelab.pruning.settings import PruningOptions, Settings
from prunelab.runs.folder import RunFolder
from prunelab.runs.result import DEFAULTS_VERSION, RunResult, Stage
from prunelab.training.module import PrunableModule


class PipelineCallback(Callback):
    """PruningCallback calls these hooks in the order below, each on all callbacks before the next."""

    folder: RunFolder | None = None  # of the one callback that keeps a run's folder

    def check_settings(self, trainer: Trainer, finetune: Finetune | None, privacy: Privacy | None) -> None:
        """Refuse what the settings alone rule out. The command line asks before it loads the model."""

    def fault_in_plan(self, network: nn.Module) -> str | None:
        """Why the run couldn't go on with a smaller model that shrinking might choose, if it couldn't."""
        return None

    def check_run(self, trainer: Trainer) -> None:
        """Refuse what the model and the data rule out. Changes no weight, and writes nothing."""

    def on_run_start(self, trainer: Trainer) -> None: ...

    def on_dense_model(self, trainer: Trainer) -> None: ...

    def on_pruning_start(self, trainer: Trainer) -> None: ...

    def on_shrunk(self, trainer: Trainer) -> None:
        """Only if masks are to follow."""

    def on_target_reached(self, trainer: Trainer) -> None:
        """In `setup`, or later under a schedule."""

    def on_setup_end(self, trainer: Trainer) -> None: ...

    def on_step_end(self, trainer: Trainer) -> None:
        """After each optimizer step, once the masks are what they should be."""

    def on_pause(self, trainer: Trainer) -> None: ...

    def on_training_end(self, trainer: Trainer) -> None: ...

    def export(self, trainer: Trainer) -> None: ...

    def on_final_model(self, trainer: Trainer, rounded: bool) -> None:
        """During `export`, once adapters are merged. `rounded` says whether the export's dtype changed any weight."""


class PolicyCallback(PipelineCallback):
    """A callback that directs the PruningCallback, and has a section of the config."""

    def settings_for(self, trainer: Trainer, settings: Settings, network: nn.Module | None) -> Settings:
        return settings

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not any(isinstance(callback, PruningOptions) for callback in pipeline(trainer)):
            raise InputError(f"{type(self).__name__} only says when to prune. Add a PruningCallback to say what.")


def pipeline(trainer: Trainer) -> list[PipelineCallback]:
    return callbacks_of(trainer, PipelineCallback)


def run_folder(trainer: Trainer) -> RunFolder | None:
    return next((callback.folder for callback in pipeline(trainer) if callback.folder), None)


def result_of(trainer: Trainer) -> RunResult:
    """The run's. With no run folder, one that nobody reads."""
    return folder.result if (folder := run_folder(trainer)) else RunResult()


def began_earlier(trainer: Trainer) -> bool:
    """Whether the run began under an earlier release's defaults, and so keeps to those."""
    folder = run_folder(trainer)
    return folder is not None and folder.result.defaults_version != DEFAULTS_VERSION


def in_stage(trainer: Trainer, stage: Stage) -> AbstractContextManager[None]:
    return folder.stage(stage) if (folder := run_folder(trainer)) else nullcontext()


def prunable(trainer: Trainer) -> PrunableModule:
    """For the callbacks that only the command line adds."""
    return cast(PrunableModule, trainer.lightning_module)
