"""Keep a run's folder true of one Train."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, cast

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers import Logger

from prunelab.callbacks.base import TrainingCallback
from prunelab.callbacks.budget import BudgetCallback
from prunelab.compat.lightning import find_callback
from prunelab.core.progress import timing
from prunelab.runs.folder import RUN_KEY, RunFolder
from prunelab.training.module import PrunableModule
from prunelab.training.step import private_steps


class RunCallback(TrainingCallback):
    """Attributes:
    loggers: The run's. The Trainer gets them late, as it would start a W&B run that has failed once more.
    score_pruned: Called once a mask policy has reached its target.
    before_merging: Called after the last step, while any adapters are still there.
    """

    folder: RunFolder
    loggers: list[Logger]
    score_pruned: Callable[[], None]
    before_merging: Callable[[], None]

    def __init__(self, folder: RunFolder) -> None:
        self.folder, self._result = folder, folder.result
        self._timers = {"finetune": ExitStack(), "evaluate": ExitStack()}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        trainer.loggers = self.loggers

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._result.trainable_parameters = sum(p.numel() for p in pl_module.parameters() if p.requires_grad)
        self._record_plan(trainer)
        self.folder.enter("finetune")
        self._start("finetune")

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start("evaluate")

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._timers["evaluate"].close()

    def on_target_reached(self, trainer: Trainer) -> None:
        self.score_pruned()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint[RUN_KEY] = self._result.run_id
        self._timers["finetune"].close()  # so that a kill loses only the time of steps that will be redone
        self.folder.save()
        self._start("finetune")

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._timers["finetune"].close()
        privacy = cast(PrunableModule, pl_module).recipe.privacy
        private = private_steps(privacy, trainer) if trainer.global_step else None
        if private:
            self._result.privacy = private.describe(trainer.global_step)
            if private.privacy.seed is None:
                self._result.mark_unrepeatable("its privacy noise is secret")
        for optimizer in trainer.optimizers:
            optimizer.state.clear()  # twice the weights' size, and what follows needs the room
        self.before_merging()

    def _start(self, timer: str) -> None:
        self._timers[timer].enter_context(timing(self._result.seconds, timer))

    def _record_plan(self, trainer: Trainer) -> None:
        budget, earlier = find_callback(trainer, BudgetCallback), self._result.budget or {}
        plan, pauses = budget.state_dict().get("plan", {}) if budget else {}, earlier.pop("pauses", [])
        if trainer.global_step and plan != earlier:
            self._result.mark_unrepeatable("it resumed under another budget")
        self._result.budget = plan | {"pauses": pauses} if budget or pauses else None
