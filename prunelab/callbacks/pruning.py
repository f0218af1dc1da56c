"""Run a list of stages around the fit of a Trainer that the user has built."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from torch import nn

from prunelab.callbacks.base import own_callbacks, result_of
from prunelab.callbacks.masks import MaskCallback
from prunelab.callbacks.shrink import ShrinkCallback
from prunelab.compat.lightning import callbacks_of, coming_checkpoint, datamodule_of, find_callback, isolate_rng
from prunelab.core.errors import InputError, check_instance
from prunelab.core.saved import load_weights, opened
from prunelab.export.frozen_file import find_frozen, frozen_of_file
from prunelab.pruning.patterns.shapes import Units
from prunelab.pruning.policies.base import MaskPolicy
from prunelab.pruning.report import PruningReport, StageReport
from prunelab.pruning.session import PruningSession
from prunelab.pruning.settings import PruningOptions, Settings
from prunelab.stages.base import Sections, Stage
from prunelab.stages.cutting import Cutting
from prunelab.stages.lineage import ancestry, remember
from prunelab.stages.stage_list import StageList
from prunelab.stages.train import Train
from prunelab.training import own_module
from prunelab.training.averaging import refuse_own_average, restart_averagers
from prunelab.training.checks import has_calibration_data
from prunelab.training.frozen import FrozenWeights
from prunelab.training.logging import logging_changes
from prunelab.training.module import PrunableModule
from prunelab.training.staging import checked_runner, network_of


@dataclass(eq=False)
class PruningSection(PruningOptions):
    """What to prune, and how.

    Args:
        policy: A MaskPolicy of your own, which changes the masks during training.
    """

    policy: MaskPolicy | None = field(default=None, kw_only=True)


@dataclass(eq=False)
class PruningCallback(PruningSection, MaskCallback):
    """Prune before training, or when a policy says so, and keep pruned weights at zero.

    Args:
        stages: Run these, and no others. `Train()` marks the place of the fit, which is otherwise last.
    """

    stages: Sequence[Stage] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        check_instance("pruning.policy", self.policy, MaskPolicy)
        settings = Settings.of(self, can_calibrate=True)
        if self.stages is None and not isinstance(settings.pattern, Units) and settings.sparsity:
            settings.check_masking()
        self._reports: list[StageReport] = []
        self._known_layers: set[nn.Module] = set()  # those of the module before its configure_model

    @property
    def session(self) -> PruningSession:
        if not hasattr(self, "runner"):
            raise RuntimeError("PruningCallback has no report and no masks before Trainer.fit.")
        return self.runner.context.session

    @property
    def target_sparsity(self) -> float:
        return self.session.target_sparsity if hasattr(self, "runner") else Settings.of(self).sparsity

    @property
    def report(self) -> PruningReport:
        """The zeros in each layer, counted now, with what was skipped and every fallback."""
        return replace(self.session.report, stages=list(self._reports))

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != TrainerFn.FITTING:
            return
        own_module.set_up_early(pl_module, stage)
        self._check(trainer, pl_module)
        self._reports = []
        if isinstance(pl_module, PrunableModule):
            pl_module.keep_teacher()
        checkpoint = coming_checkpoint(trainer)
        if checkpoint is None:
            self._run_stages(trainer, self.index)
        else:
            self._make_ready_for(checkpoint, pl_module)
        if isinstance(pl_module, PrunableModule) and (checkpoint is None or pl_module.frozen.file):
            pl_module.frozen.narrowed = pl_module.finetune.narrows_frozen and not self.policies
        restart_averagers(trainer, self)
        super().setup(trainer, pl_module, stage)
        self._known_layers = set(pl_module.modules())

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        own_module.restore_setup(pl_module)
        super().on_fit_start(trainer, pl_module)
        if self.runner.done < self.index:  # the checkpoint is from before any pruning, and its weights are in now
            with self.runner.context.editing():
                self.runner.context.read_masks()
            self._run_stages(trainer, self.index)
        own_module.check_configured(pl_module, self.masks, self._known_layers)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_fit_end(trainer, pl_module)
        if isinstance(pl_module, PrunableModule) and self.stage_list[self.index + 1 :]:
            pl_module.detach_finetune()
        self._run_stages(trainer, len(self.stage_list))
        self._reports = [each for each in self._reports if each.name != "Train" or trainer.global_step]
        for report in self._reports:
            report.steps = trainer.global_step if report.name == "Train" else 0
        remember(self.runner.model, self._reports, self.runner.context.starting_parameters)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        own_module.restore_setup(pl_module)
        super().on_exception(trainer, pl_module, exception)
        self.teardown(trainer, pl_module, "fit")

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._known_layers = set()
        if hasattr(self, "runner"):
            self.runner.context.data.close()

    def state_dict(self) -> dict[str, Any]:
        if not hasattr(self, "runner"):
            return {}
        return super().state_dict() | {"reports": [asdict(report) for report in self._reports[: self.index]]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if hasattr(self, "runner"):  # it has none when the checkpoint is only loaded to be scored
            super().load_state_dict(state_dict)
            self._reports = [StageReport(**report) for report in state_dict.get("reports", ())]

    def _check(self, trainer: Trainer, module: LightningModule) -> None:
        if len(callbacks_of(trainer, MaskCallback)) > 1:
            raise InputError("The Trainer has two PruningCallbacks. Use one, with `stages` or with PerLayer.")
        train, privacy = Train(max_steps=0 if trainer.max_epochs == 0 else trainer.max_steps), None
        if isinstance(module, PrunableModule):
            module.check_fit_settings()
            module.detach_finetune()  # adapters that an interrupted fit left behind
            module.frozen = FrozenWeights()
            train.finetune, train.distillation = module.finetune, module.recipe.distillation
            privacy = module.recipe.privacy
        shrink = find_callback(trainer, ShrinkCallback)
        sections = Sections(
            pruning=self,
            shrink=shrink.goal if shrink else None,
            train=train,
            policies=[*callbacks_of(trainer, MaskPolicy), *filter(None, [self.policy])],  # type: ignore[type-abstract]
            has_data=has_calibration_data(datamodule_of(trainer), privacy),
            # Another module's step may do anything, so it isn't run by default unless it offers batches for this.
            prefers_calibration=isinstance(module, PrunableModule)
            or any(hasattr(owner, "calibration_dataloader") for owner in (datamodule_of(trainer), module)),
            # What the network has been through here may be the very stages that a checkpoint goes on with.
            lineage=ancestry(network_of(module), in_this_process=not coming_checkpoint(trainer)).lineage,
        )
        self.stage_list = StageList(sections, _with_the_fit(self.stages), trains=True)
        self.index = self.stage_list.last_train
        for callback in own_callbacks(trainer):
            callback.check_settings(trainer, train.finetune, privacy)
        if self._shrinks_first:
            refuse_own_average(module)

        earlier = getattr(self, "runner", None)
        if earlier and earlier.model is network_of(module) and earlier.context.shrinker and coming_checkpoint(trainer):
            earlier.done = min(earlier.done, self.index)  # the network has the checkpoint's shapes already
        else:
            first = ancestry(network_of(module)).parameters if self.stage_list.is_explicit else 0
            is_random = isinstance(module, PrunableModule) and module.head_is_random
            self.runner = checked_runner(trainer, self.stage_list, first_parameters=first, head_is_random=is_random)
        self.check_fit(trainer)

    @property
    def _shrinks_first(self) -> bool:
        return any(isinstance(stage, Cutting) for stage in self.stage_list[: self.index])

    @property
    def _may_reshape(self) -> bool:
        return self._shrinks_first or not all(stage.keeps_masks for stage in self.stage_list[: self.index])

    def _run_stages(self, trainer: Trainer, end: int) -> None:
        with isolate_rng(), logging_changes(trainer, self.runner, result_of(trainer)):
            self._reports += self.runner.run_until(end)

    def _make_ready_for(self, checkpoint: Any, module: LightningModule) -> None:
        """Lightning loads it next. Its weights must find their shapes, and those that it leaves out must be there."""
        if self.stage_list.first_change < self.index:
            self.runner.prepare(first=self.index)
        frozen = frozen_of_file(checkpoint)
        if frozen:
            file: Path = find_frozen(frozen, checkpoint)
            self.runner.restore(opened(file)["pruning"], self.index)
            load_weights(self.runner.model, file)
            if isinstance(module, PrunableModule):
                module.frozen.follow(file)
        elif self._may_reshape:
            state = torch.load(checkpoint, "cpu", weights_only=True, mmap=True).get("callbacks", {}).get(self.state_key)
            if state is None and self._shrinks_first:
                raise InputError(
                    "The checkpoint is of a dense model, and shrinking changes the shapes that its "
                    "optimizer state is for. Load its weights, and start a new fit."
                )
            if state is not None:
                self.load_state_dict(state)


def _with_the_fit(stages: Sequence[Stage] | None) -> Sequence[Stage] | None:
    if not stages or isinstance(stages, Stage):
        return stages
    trains = [stage for stage in stages if isinstance(stage, Train)]
    if len(trains) > 1 or any(value is not None for train in trains for value in vars(train).values()):
        raise InputError(
            "PruningCallback is part of one fit, so `stages` may have one Train(), with no arguments, to mark its "
            "place. Set them on the Trainer and the module. For several, call fit again or use `prunelab fit`."
        )
    return stages if trains else [*stages, Train()]
