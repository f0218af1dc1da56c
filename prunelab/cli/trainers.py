"""Lightning's Trainers, from the `trainer` and `checkpoint` sections."""

import hashlib
import sys
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar, TQDMProgressBar

from prunelab.callbacks.checkpoint import RunCheckpoint
from prunelab.callbacks.lottery import LotteryCallback
from prunelab.callbacks.progress import PlainProgressBar
from prunelab.callbacks.stopping import StopCallback
from prunelab.cli.cluster import plugins_for
from prunelab.cli.messages import reported
from prunelab.compat.lightning import starts_processes_afresh
from prunelab.core.errors import InputError, check_at_least
from prunelab.runs.folder import RunFolder

_VALIDATIONS_BY_DEFAULT = 2  # in a training that is counted in steps, before the one at its end


def callbacks_in(options: dict[str, Any]) -> list[Callback]:
    own = options["callbacks"] or []
    return own if isinstance(own, list) else [own]


def checkpoint_for(options: dict[str, Any], folder: RunFolder, subfolder: str) -> RunCheckpoint:
    with reported("checkpoint"):
        checkpoint = RunCheckpoint(**options | {"dirpath": Path(options["dirpath"] or folder.checkpoints, subfolder)})
    if options["dirpath"]:  # which other runs may use too
        checkpoint.latest_name = f"latest-{hashlib.sha256(bytes(folder.path.absolute())).hexdigest()[:8]}.ckpt"
    return checkpoint


def trainer_for(
    options: dict[str, Any], ours: list[Callback], own: list[Callback], checkpoint: RunCheckpoint, *, validates: bool
) -> Trainer:
    """For one Train. `own` are the user's callbacks."""
    options = dict(options)
    lottery = next((callback for callback in ours if isinstance(callback, LotteryCallback)), None)
    if options["max_steps"] == -1 and options["max_epochs"] is None:
        options |= {"max_steps": lottery.total_steps} if lottery else {"max_epochs": 1}
    if options["max_epochs"] == 0:
        options["max_steps"] = 0
    # The lottery validates by itself, and Lightning might look just after a rewind.
    if not validates or (lottery and options["val_check_interval"] is None):
        options["limit_val_batches"] = 0
    check_at_least("trainer.accumulate_grad_batches", options["accumulate_grad_batches"], 1)
    by_steps = options["max_steps"] > 0 and options["max_epochs"] is None
    if by_steps and options["val_check_interval"] is None and options["check_val_every_n_epoch"] == 1:
        # Lightning validates after each epoch, which such a run may never finish.
        steps = max(1, options["max_steps"] // _VALIDATIONS_BY_DEFAULT)
        options["val_check_interval"] = steps * options["accumulate_grad_batches"]
    if type(options["val_check_interval"]) is int and options["check_val_every_n_epoch"] == 1:
        options["check_val_every_n_epoch"] = None  # count batches across epochs
    saving = [] if options["enable_checkpointing"] is False else [checkpoint, StopCallback()]
    return _trainer(options, [*ours, *saving, *own])


def outer_trainer(options: dict[str, Any], trainers: list[Trainer]) -> Trainer:
    """The run's own. Its steps are those of all the others, which tells the data how much will be read."""
    steps = [trainer.max_steps for trainer in trainers]
    total = -1 if -1 in steps else sum(steps)
    trainer = _trainer(options | {"max_steps": total, "max_epochs": -1, "enable_checkpointing": False}, [])
    if not starts_processes_afresh(trainer):
        raise InputError(f"trainer.strategy is {options['strategy']}, which a run can't resume from. Use ddp or fsdp2.")
    return trainer


def _trainer(options: dict[str, Any], callbacks: list[Callback]) -> Trainer:
    for key in ("fast_dev_run", "barebones"):
        if options[key]:
            raise InputError(f"trainer.{key} would leave a run that only looks complete. Use trainer.max_steps=1.")
    if options["limit_test_batches"] is not None:
        raise InputError("trainer.limit_test_batches doesn't reach prunelab's evaluation. Use evaluate.max_samples.")
    if options["enable_progress_bar"] is not False and not any(isinstance(each, ProgressBar) for each in callbacks):
        callbacks = [*callbacks, TQDMProgressBar() if sys.stderr.isatty() else PlainProgressBar()]
    with reported("trainer"):
        options = options | {"callbacks": callbacks, "logger": False, "plugins": plugins_for(options)}
        return Trainer(**options)
