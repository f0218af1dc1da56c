"""Build a run's callbacks and Trainer from its config."""

import hashlib
import os
import sys
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar, TQDMProgressBar

from prunelab.callbacks.base import pipeline
from prunelab.callbacks.checkpoint import RunCheckpoint
from prunelab.callbacks.evaluation import EvaluationCallback
from prunelab.callbacks.progress import PlainProgressBar
from prunelab.callbacks.pruning import pruning_of
from prunelab.callbacks.resume import ExactResumeCallback
from prunelab.callbacks.reuse import SHARED_FOLDER, SHARED_VARIABLE, ReuseCallback
from prunelab.callbacks.run import RunCallback
from prunelab.callbacks.stopping import StopCallback
from prunelab.cli.loggers import make_loggers
from prunelab.cli.messages import reported
from prunelab.cli.parser import PrunelabCLI
from prunelab.cli.sections import CALLBACKS, OPTIONAL_CALLBACKS
from prunelab.compat.lightning import callbacks_of, starts_processes_afresh
from prunelab.core.errors import InputError, check_at_least
from prunelab.core.notes import unreported
from prunelab.core.secrets import redacted
from prunelab.export.loading import export_in
from prunelab.export.manifest import read_manifest
from prunelab.finetune.optimizer import check_optimizer
from prunelab.runs.folder import RunFolder
from prunelab.training.checks import check_model_settings, check_trainer
from prunelab.training.private_run import PrivateRunCallback

_VALIDATIONS_BY_DEFAULT = 2  # in a run that is counted in steps, before the one at its end


def assemble(cli: PrunelabCLI, folder: RunFolder, model: dict[str, Any]) -> tuple[Trainer, Any]:
    """The Trainer and the data module. Whatever the settings alone rule out is refused here."""
    built = {section: cli.build(section) for section in (*CALLBACKS, *OPTIONAL_CALLBACKS)}
    pruning, lottery, evaluation = built["pruning"], built["lottery"], built["evaluate"]
    data, options = cli.build_data(folder.result.protocol), cli.build("trainer")
    evaluation.limit(data)
    check_optimizer(model["optimizer"], model["learning_rate"], model["finetune"])
    check_model_settings(model["finetune"], model["distillation"], model["gradient_checkpointing"])
    built["export"].recipe = redacted(_recipe(cli.settings["model"]["network"]))
    config = cli.settings | {"output_dir": str(folder.path)}
    callbacks: list[Callback] = [
        RunCallback(folder, config, partial(make_loggers, options["logger"], folder)),
        ExactResumeCallback(),
    ]
    callbacks += filter(None, (*built.values(), _reuse(folder, options)))
    checkpoint = _checkpoint(cli.build("checkpoint"), folder)
    if model["privacy"] is not None:
        callbacks.insert(0, PrivateRunCallback())  # before any file is written
    if options["enable_checkpointing"] is not False:
        callbacks += [checkpoint, StopCallback()]
    if lottery is not None and options["max_steps"] == -1 and options["max_epochs"] is None:
        options["max_steps"] = lottery.total_steps
    # The lottery validates by itself, and Lightning might look just after a rewind.
    validates = evaluation.enabled and (lottery is None or options["val_check_interval"] is not None)
    trainer = _trainer(options, callbacks, validates)
    vars(trainer)["datamodule"] = data
    check_trainer(trainer, model["finetune"], model["privacy"])
    for callback in pipeline(trainer):
        callback.check_settings(trainer, model["finetune"], model["privacy"])
    with unreported():
        for policy in pruning.policies:
            policy.check(pruning.target_sparsity, trainer.max_steps if trainer.max_steps >= 0 else None)
    if not starts_processes_afresh(trainer):
        raise InputError(f"trainer.strategy is {options['strategy']}, which a run can't resume from. Use ddp or fsdp2.")
    return trainer, data


def needs_labels(trainer: Trainer) -> bool:
    """Pruning alone needs inputs, and no task."""
    scores = any(callback.enabled for callback in callbacks_of(trainer, EvaluationCallback))
    return scores or trainer.max_steps != 0 or bool(pruning_of(trainer).settings.needs.from_calibration)


def _reuse(folder: RunFolder, options: dict[str, Any]) -> ReuseCallback | None:
    beside = os.environ.get("WANDB_SWEEP_ID") and folder.path.parent / SHARED_FOLDER
    shared = os.environ.get(SHARED_VARIABLE) or beside
    alone = options["devices"] == options["num_nodes"] == 1
    return ReuseCallback(folder, Path(shared)) if shared and alone else None


def _recipe(network: str | dict[str, Any]) -> dict[str, Any] | None:
    """How to build a network that isn't a Hugging Face model: by the config, or as the export that it names says."""
    return (read_manifest(Path(export_in(network))) or {}).get("network") if isinstance(network, str) else network


def _checkpoint(options: dict[str, Any], folder: RunFolder) -> RunCheckpoint:
    with reported("checkpoint"):
        checkpoint = RunCheckpoint(**options | {"dirpath": options["dirpath"] or folder.checkpoints})
    if options["dirpath"]:  # which other runs may use too
        checkpoint.latest_name = f"latest-{hashlib.sha256(bytes(folder.path.absolute())).hexdigest()[:8]}.ckpt"
    return checkpoint


def _trainer(options: dict[str, Any], callbacks: list[Callback], validates: bool) -> Trainer:
    for key in ("fast_dev_run", "barebones"):
        if options[key]:
            raise InputError(f"trainer.{key} would leave a run that only looks complete. Use trainer.max_steps=1.")
    if options["limit_test_batches"] is not None:
        raise InputError("trainer.limit_test_batches doesn't reach prunelab's evaluation. Use evaluate.max_samples.")
    check_at_least("trainer.accumulate_grad_batches", options["accumulate_grad_batches"], 1)
    own = options["callbacks"] or []
    callbacks = callbacks + (own if isinstance(own, list) else [own])
    if options["enable_progress_bar"] is not False and not any(isinstance(each, ProgressBar) for each in callbacks):
        callbacks.append(TQDMProgressBar() if sys.stderr.isatty() else PlainProgressBar())  # like the other stages'
    options = options | {"callbacks": callbacks, "logger": False}
    if options["max_steps"] == -1 and options["max_epochs"] is None:
        options["max_epochs"] = 1
    if options["max_epochs"] == 0:
        options["max_steps"] = 0
    if not validates:
        options["limit_val_batches"] = 0
    by_steps = options["max_steps"] > 0 and options["max_epochs"] is None
    if by_steps and options["val_check_interval"] is None and options["check_val_every_n_epoch"] == 1:
        # Lightning validates after each epoch, which such a run may never finish.
        steps = max(1, options["max_steps"] // _VALIDATIONS_BY_DEFAULT)
        options["val_check_interval"] = steps * options["accumulate_grad_batches"]
    if type(options["val_check_interval"]) is int and options["check_val_every_n_epoch"] == 1:
        options["check_val_every_n_epoch"] = None  # count batches across epochs
    with reported("trainer"):
        return Trainer(**options)
