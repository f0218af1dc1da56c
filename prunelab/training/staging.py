"""Give a list of stages a Trainer's model, device and data."""

from dataclasses import replace
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import nn

from prunelab.compat.lightning import datamodule_of, isolate_rng
from prunelab.data.contents import contents_of
from prunelab.finetune.extension import base_of
from prunelab.models.scope import selection_of
from prunelab.models.store import WeightStore
from prunelab.models.weights import refuse_adapters
from prunelab.pruning.calibration.batches import CalibrationData
from prunelab.stages.context import Context
from prunelab.stages.runner import Runner
from prunelab.stages.stage_list import StageList
from prunelab.training import own_module
from prunelab.training.checks import check_private_calibration
from prunelab.training.data_parallel import processes_of
from prunelab.training.loaders import calibration_loader, first_batch
from prunelab.training.logging import shows_progress
from prunelab.training.module import PrunableModule
from prunelab.training.module_text import ModuleText
from prunelab.training.own_batches import calibration_loss, through_own_step


def checked_runner(trainer: Trainer, stages: StageList, **more: Any) -> Runner:
    """`more` has further fields of the stages' context."""
    module, device, pruning = trainer.lightning_module, trainer.strategy.root_device, stages.sections.pruning
    network, prunable = network_of(module), module if isinstance(module, PrunableModule) else None
    refuse_adapters(network)

    def batches(samples: int | None) -> Any:
        loader = calibration_loader(trainer, samples or 0)
        if loader is None:
            return None
        if prunable:
            return map(prunable.task.for_calibration, loader) if prunable.task else loader
        return through_own_step(module, loader)

    context = Context(
        store=replace(prunable.store_on(device), network=network) if prunable else WeightStore(network, device),
        masks=own_module.attached_masks(module),
        data=CalibrationData(batches, examples=first_batch(trainer)),
        loss=partial(calibration_loss, module),
        usual=selection_of(pruning.include, pruning.exclude),
        processes=processes_of(trainer),
        show_progress=shows_progress(trainer),
        samples=pruning.calibration_samples,
        has_data=stages.sections.has_data,
        **more,
    )
    if prunable and prunable.task:
        checks = context.check_plan, prunable.task.fault_in_plan
        context.check_plan = lambda smaller: checks[0](smaller) or checks[1](smaller)
    contents = contents_of(datamodule_of(trainer))
    context.text = ModuleText(trainer, prunable, contents, context.data) if prunable and contents else None
    runner = Runner(stages, context)
    with isolate_rng():
        runner.check()
    if prunable and prunable.recipe.privacy and runner.calibrates:
        check_private_calibration(datamodule_of(trainer))
    return runner


def network_of(module: LightningModule) -> nn.Module:
    return base_of(module.network) if isinstance(module, PrunableModule) else module
