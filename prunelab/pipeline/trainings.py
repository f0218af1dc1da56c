"""A run's Train stages, each one fit of a Trainer of its own."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any, cast

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn

from prunelab.callbacks.budget import BudgetCallback
from prunelab.callbacks.checkpoint import RunCheckpoint
from prunelab.callbacks.masks import masking_of
from prunelab.callbacks.resume import ExactResumeCallback
from prunelab.callbacks.run import RunCallback
from prunelab.compat.lightning import (
    attach,
    callbacks_of,
    count_steps_from,
    datamodule_of,
    find_callback,
    isolate_rng,
    resume_only_from,
    steps_so_far,
)
from prunelab.core.progress import say
from prunelab.core.saved import fingerprint, opened
from prunelab.export.frozen_file import Frozen, frozen_of
from prunelab.models.modes import method_replaced
from prunelab.pipeline.saved_models import SavedModels
from prunelab.runs.folder import RunFolder
from prunelab.stages.runner import Runner, can_be_restored
from prunelab.stages.train import Train
from prunelab.training.data_parallel import processes_of
from prunelab.training.frozen import FrozenWeights
from prunelab.training.module import PrunableModule


class Training:
    """One of them. Between fits, the module belongs to the run's own Trainer, which never fits."""

    def __init__(self, stage: Train, trainer: Trainer, folder: RunFolder) -> None:
        self.stage, self.trainer, self._folder = stage, trainer, folder
        keeper = find_callback(trainer, RunCheckpoint)
        self.checkpoints = Path(keeper.dirpath or "") if keeper else None
        self.newest_checkpoint: Callable[[], Path | None] = cache(self._newest_checkpoint)

    def set_up(self, module: PrunableModule) -> None:
        stage = self.stage
        module.train_with(
            stage.finetune, stage.learning_rate, cast(Any, stage.optimizer), stage.lr_schedule, stage.teaching
        )

    def check(self, module: PrunableModule, runner: Runner) -> None:
        outer, masking = module.trainer, masking_of(self.trainer)
        masking.runner = runner
        for budget in callbacks_of(self.trainer, BudgetCallback):
            budget.restrain_process()
        self.set_up(module)
        attach(self.trainer, module, datamodule_of(outer))
        with isolate_rng():
            module.check_fit_settings()
            masking.check_fit(self.trainer)
        attach(outer, module, datamodule_of(outer))

    def frozen(self) -> Frozen | None:
        """Where the other weights are, if the checkpoint to resume from holds only what trained."""
        checkpoint = self.newest_checkpoint()
        return frozen_of(opened(checkpoint)) if checkpoint else None

    def whole_state(self) -> dict[str, Any] | None:
        """The runner's, if the checkpoint to resume from has every weight, so that no earlier stage is needed."""
        checkpoint = self.newest_checkpoint()
        if checkpoint is None or self.frozen():
            return None
        state = opened(checkpoint)["callbacks"][masking_of(self.trainer).state_key]
        return state if can_be_restored(state) else None

    def fit(self, module: PrunableModule, saved: SavedModels, **hooks: Callable[[], Any]) -> None:
        """`hooks` are RunCallback's."""
        outer, data, checkpoint = module.trainer, datamodule_of(module.trainer), self.newest_checkpoint()
        self.set_up(module)
        module.frozen = FrozenWeights()
        if checkpoint is None or self.frozen():
            self._follow_frozen_weights(module, saved)
        if checkpoint:
            say(f"Resuming from {checkpoint}")
        vars(find_callback(self.trainer, RunCallback)).update(hooks, loggers=outer.loggers)
        for resume in callbacks_of(self.trainer, ExactResumeCallback):
            resume.seed = torch.initial_seed()  # each Train has its own, and DDP puts the run's back as it starts
        count_steps_from(self.trainer, steps_so_far(outer))
        resume_only_from(self.trainer, checkpoint)

        set_up = data.setup
        once: dict[str, Callable[..., Any]] = {
            "prepare_data": lambda: None,
            "setup": lambda stage: None if stage == TrainerFn.FITTING else set_up(stage),  # it might split anew
            "teardown": lambda stage: None,
        }
        try:
            with ExitStack() as replaced:
                for name, method in once.items():
                    replaced.enter_context(method_replaced(name, {data: method}))
                self.trainer.fit(module, datamodule=data, ckpt_path=checkpoint, weights_only=True)
        except SystemExit:  # how Lightning ends after Ctrl-C or SIGTERM
            raise KeyboardInterrupt from None
        count_steps_from(outer, steps_so_far(self.trainer))
        attach(outer, module, data)
        for buffer in module.network.buffers():  # each process has its own last batch in its norms' statistics
            processes_of(outer).copy_first(buffer)

    def _follow_frozen_weights(self, module: PrunableModule, saved: SavedModels) -> None:
        masking, frozen = masking_of(self.trainer), self.frozen()
        file, stays = saved.file(masking.index), module.finetune.freezes_weights and not masking.policies
        if stays and masking.index == 0 and processes_of(module.trainer).any(not saved.is_intact(0)):
            saved.save()
        if frozen and self._folder.writes and fingerprint(file) != frozen["fingerprint"]:
            self._folder.result.mark_unrepeatable("its pruned model isn't bit for bit the one that training began on")
        module.frozen.follow(file, leaves_out=stays)
        module.frozen.narrowed = stays and module.finetune.narrows_frozen

    def _newest_checkpoint(self) -> Path | None:
        return self._folder.newest_checkpoint(self.checkpoints) if self.checkpoints else None
