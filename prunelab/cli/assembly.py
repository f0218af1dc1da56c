"""Build a run from its config."""

import os
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any, cast

from lightning.pytorch import Callback

from prunelab.callbacks.base import own_callbacks
from prunelab.callbacks.masks import MaskCallback
from prunelab.callbacks.resume import ExactResumeCallback
from prunelab.callbacks.run import RunCallback
from prunelab.callbacks.shrink import ShrinkCallback
from prunelab.cli.loggers import make_loggers, uses_wandb
from prunelab.cli.parser import PrunelabCLI
from prunelab.cli.sections import POLICY_SECTIONS, TRAINING_SECTIONS
from prunelab.cli.trainers import callbacks_in, checkpoint_for, outer_trainer, trainer_for
from prunelab.core.errors import InputError, check_instance
from prunelab.core.notes import note, unreported
from prunelab.core.secrets import redacted
from prunelab.export.loading import export_in
from prunelab.export.manifest import read_manifest
from prunelab.finetune.base import Full
from prunelab.finetune.optimizer import check_optimizer
from prunelab.pipeline.run import Run
from prunelab.pipeline.shared import SHARED_FOLDER, SHARED_VARIABLE
from prunelab.pipeline.trainings import Training
from prunelab.pruning.policies.base import MaskPolicy
from prunelab.runs.folder import RunFolder
from prunelab.runs.migrations import rules_of_run
from prunelab.runs.origin import inherited_stages
from prunelab.stages.base import Sections
from prunelab.stages.stage_list import StageList
from prunelab.stages.train import Train
from prunelab.training.checks import check_model_settings, check_trainer, has_calibration_data

_TRAINING_KEYS = [each.name for each in fields(Train) if not each.name.startswith("max_")]  # in the `model` section


def assemble(cli: PrunelabCLI, folder: RunFolder, model: dict[str, Any]) -> Run:
    """Whatever the settings alone rule out is refused here."""
    evaluation, export, options = cli.build("evaluate"), cli.build("export"), cli.build("trainer")
    if export.artifact and not uses_wandb(options["logger"]):
        raise InputError("export.artifact is true, but trainer.logger has no W&B. Leave one of them out.")
    data = cli.build_data(folder.result.protocol)
    evaluation.limit(data)
    export.recipe = redacted(_recipe(cli.settings["model"]["network"]))
    _check_training(Train(**{key: model[key] for key in _TRAINING_KEYS}), model)

    stages = _stage_list(cli, model, options, data)
    trains = {index: stage for index, stage in enumerate(stages) if isinstance(stage, Train)}
    if model["privacy"] is not None and stages.is_explicit and len(trains) != 1:
        raise InputError(f"model.privacy accounts for one training, but `stages` has {len(trains)}. Give it one Train.")
    trainings = {}
    for index, stage in trains.items():
        with stages.naming(index):
            export.formats.check_finetune(stage.finetune)
            trainings[index] = _training(cli, folder, model, stages, index, validates=evaluation.enabled)

    trainer = outer_trainer(options, [training.trainer for training in trainings.values()])
    check_trainer(trainer, None, None)
    vars(trainer)["datamodule"] = data
    return Run(
        folder=folder,
        config=redacted(cli.settings | {"output_dir": str(folder.path)}),
        stages=stages,
        data=data,
        trainer=trainer,
        trainings=trainings,
        evaluation=evaluation,
        export=export,
        make_loggers=partial(make_loggers, options["logger"], folder),
        shared=_shared_folder(folder) if trainer.world_size == 1 else None,
    )


def _stage_list(cli: PrunelabCLI, model: dict[str, Any], options: dict[str, Any], data: Any) -> StageList:
    pruning, shrink, own = cli.build("pruning"), cli.build("shrink"), callbacks_in(options)
    check_instance("pruning.policy", pruning.policy, MaskPolicy)
    policies = [
        *map(cli.build, POLICY_SECTIONS),
        *(each for each in own if isinstance(each, MaskPolicy)),
        pruning.policy,
    ]
    train = Train(options["max_steps"], max_epochs=options["max_epochs"], **{key: model[key] for key in _TRAINING_KEYS})
    shrink = shrink or next((each for each in own if isinstance(each, ShrinkCallback)), None)
    follows_lineage = isinstance(model["network"], str) and rules_of_run(cli.defaults_version).records_origin
    sections = Sections(
        pruning=pruning,
        shrink=shrink.goal if shrink else None,
        train=train,
        policies=[policy for policy in policies if policy is not None],
        has_data=has_calibration_data(data, model["privacy"]),
        lineage=inherited_stages(model["network"]) if follows_lineage else (),
    )
    # Callbacks have their hooks in a fit of no steps too.
    has_callbacks = bool(own or sections.policies or any(cli.settings[name] is not None for name in TRAINING_SECTIONS))
    stages = StageList(sections, cli.build("stages"), trains=has_callbacks or not train.is_idle)
    for index, (given, stage) in enumerate(zip(stages.given, stages, strict=True)):
        if stages.is_explicit and isinstance(given, Train) and cast(Train, stage).is_idle and not given.is_idle:
            with stages.naming(index):
                raise InputError("trainer.max_steps is 0, so it would train for no step. Give it max_steps.")
    unused = [name for name in TRAINING_SECTIONS if cli.settings[name] is not None] + ["trainer.callbacks"] * bool(own)
    unused += ["trainer.max_steps"] * (options["max_steps"] > 0)
    if unused and stages.last_train == len(stages):
        note(f"{unused[0]} has no effect, as `stages` has no Train")
    return stages


def _training(
    cli: PrunelabCLI, folder: RunFolder, model: dict[str, Any], stages: StageList, index: int, validates: bool
) -> Training:
    stage, masking, options = cast(Train, stages[index]), MaskCallback(stages, index), cli.build("trainer")
    _check_training(stage, model)
    if stages[index + 1 :] and str(options["precision"]) in ("16-true", "bf16-true", "64-true", "64"):
        raise InputError(
            f"trainer.precision is {options['precision']}, which would leave the weights in that dtype for the later "
            "stages. Use bf16-mixed, or set model.dtype."
        )
    own = [each for each in callbacks_in(options) if not isinstance(each, MaskPolicy)]
    policies = [policy for policy in masking.policies if isinstance(policy, Callback)]
    callbacks = [RunCallback(folder), ExactResumeCallback(), masking, *policies]
    callbacks += filter(None, map(cli.build, TRAINING_SECTIONS))
    options |= {"max_steps": -1 if stage.max_steps is None else stage.max_steps, "max_epochs": stage.max_epochs}
    subfolder = "" if index == stages.last_train else stages.labels[index]
    checkpoint = checkpoint_for(cli.build("checkpoint"), folder, subfolder)
    trainer = trainer_for(options, callbacks, own, checkpoint, validates=validates)

    check_trainer(trainer, stage.finetune, model["privacy"])
    for callback in own_callbacks(trainer):
        callback.check_settings(trainer, stage.finetune, model["privacy"])
    with unreported():
        for policy in masking.policies:
            policy.check(masking.policy_settings.sparsity, trainer.max_steps if trainer.max_steps >= 0 else None)
    return Training(stage, trainer, folder)


def _check_training(stage: Train, model: dict[str, Any]) -> None:
    rate = (stage.finetune or Full()).default_learning_rate if stage.learning_rate is None else stage.learning_rate
    check_optimizer(cast(Any, stage.optimizer), rate, stage.finetune)
    check_model_settings(stage.finetune, stage.teaching, model["gradient_checkpointing"])


def _shared_folder(folder: RunFolder) -> Path | None:
    if os.environ.get(SHARED_VARIABLE):
        return Path(os.environ[SHARED_VARIABLE])
    return folder.path.parent / SHARED_FOLDER if os.environ.get("WANDB_SWEEP_ID") else None


def _recipe(network: str | dict[str, Any]) -> dict[str, Any] | None:
    """How to build a network that isn't a Hugging Face model: by the config, or as the export that it names says."""
    return (read_manifest(Path(export_in(network))) or {}).get("network") if isinstance(network, str) else network
