"""Callbacks that stop a run at a chosen moment. The environment says when, so the command stays the same."""

import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
from lightning.pytorch import Callback

from prunelab import SparseGPT
from prunelab.core.slurm import in_job, job_id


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


@dataclass(frozen=True)
class Watched(SparseGPT):
    """Adds a line to solved.txt for each layer. If the file `trap` is there, it springs once, in the second block."""

    def solve(self, weight, inputs, quota):
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        with Path("solved.txt").open("a") as file:
            print(rank, file=file)
        order = Path("trap").read_text().split() if Path("trap").exists() else None
        if order and len(Path("solved.txt").read_text().split()) > 4 and int(order[0]) == rank:
            Path("trap").rename("sprung")
            Path("job").write_text(job_id() if in_job() else "")
            if order[1:]:
                os.kill(os.getpid(), getattr(signal, order[1]))
            time.sleep(120)
        return super().solve(weight, inputs, quota)
