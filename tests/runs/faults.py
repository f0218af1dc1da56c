"""Callbacks that stop a run at a chosen moment. The environment says when, so the command stays the same."""

import os
import signal

import psutil
from lightning.pytorch import Callback


class Stop(Callback):
    def _maybe_stop(self, moment):
        if os.environ.get("KILL_AT") == moment:
            os.kill(os.getpid(), signal.SIGKILL)
        if os.environ.get("SIGNAL_AT") == moment and os.environ.get("RANK", "0") == "0":
            os.kill(os.getpid(), getattr(signal, os.environ.get("SIGNAL", "SIGTERM")))
        if os.environ.get("LOSE_WANDB_AT") == moment:
            for service in psutil.Process().children():
                service.kill()
        if os.environ.get("STOP_AT") == moment:
            raise KeyboardInterrupt

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        self._maybe_stop(f"{trainer.current_epoch}.{batch_idx}")

    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        if os.environ.get("SPOIL_AT") == f"0.{trainer.global_step}":
            next(pl_module.parameters()).grad.fill_(float("nan"))

    def on_fit_end(self, *args):
        self._maybe_stop("export")


class Notifier(Callback):
    def __init__(self, api_key: str, remarks: list[str]):
        pass
