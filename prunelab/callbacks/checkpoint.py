"""Checkpoints that a run can resume from exactly."""

from datetime import timedelta
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins import TorchCheckpointIO

from prunelab.compat.lightning import StepCheckpoint, save_now
from prunelab.core.errors import InputError
from prunelab.core.saved import save_tensors
from prunelab.training.checks import check_finite

_DEFAULT_INTERVAL = timedelta(minutes=10)


class RunCheckpoint(StepCheckpoint):
    """Lightning's ModelCheckpoint, writing whole files, between optimizer steps only, and once more at the end."""

    latest_name = "latest.ckpt"  # for a step that the metric it ranks by wouldn't keep

    def __init__(self, **options: Any) -> None:
        if options.get("save_weights_only") or options.get("save_on_exception"):
            key = "save_weights_only" if options.get("save_weights_only") else "save_on_exception"
            raise InputError(f"checkpoint.{key} is true, but a run can't resume exactly from those. Leave it out.")
        triggers = ("every_n_train_steps", "every_n_epochs", "train_time_interval")
        if all(options.get(trigger) is None for trigger in triggers):
            options["train_time_interval"] = _DEFAULT_INTERVAL
        if options.get("monitor") is None:
            options |= {"monitor": "step", "mode": "max"}  # the newest are the best
        super().__init__(**options)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
            trainer.strategy.checkpoint_io = _AtomicCheckpointIO()

    def check_before_saving(self, trainer: Trainer) -> None:
        check_finite(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_end(trainer, pl_module)
        if self.monitor == "step":
            save_now(trainer)


class _AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own writes to the system's temporary folder and copies, which a kill can cut short."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        save_tensors(checkpoint, Path(path))
