"""Turn SIGTERM and Ctrl-C into a checkpoint and a clean stop."""

from contextlib import ExitStack
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from prunelab.callbacks.base import TrainingCallback
from prunelab.compat.lightning import between_optimizer_steps, save_now, write_step_logs
from prunelab.core.progress import say
from prunelab.core.stopping import StopRequest
from prunelab.training.data_parallel import processes_of


class StopCallback(TrainingCallback, Checkpoint):
    """In training, the first signal waits for the optimizer step in hand. A second one stops at once.

    As a Checkpoint, it runs after the callbacks whose state is to be saved.
    """

    def __init__(self) -> None:
        self._stop = StopRequest()
        self._handlers = ExitStack()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._handlers.enter_context(self._stop.listening())

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if between_optimizer_steps(trainer) and processes_of(trainer).any(self._stop.is_made):
            if save_now(trainer):
                say(f"Saved step {trainer.global_step}.")
            write_step_logs(trainer)  # Lightning would log this step next
            raise KeyboardInterrupt

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._handlers.close()
        if processes_of(trainer).any(self._stop.is_made):
            raise KeyboardInterrupt

    def on_pause(self, trainer: Trainer) -> None:
        if self._stop.is_made:
            raise KeyboardInterrupt

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._handlers.close()
