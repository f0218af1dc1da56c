"""Iterative pruning with rewinding."""

from copy import deepcopy
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn

from prunelab.callbacks.base import result_of
from prunelab.callbacks.masks import PolicyCallback
from prunelab.core.errors import InputError, check_unchanged, plain_fields
from prunelab.core.files import check_version
from prunelab.core.notes import note
from prunelab.finetune.base import Finetune
from prunelab.finetune.privacy import Privacy
from prunelab.pruning.policies.lottery import Lottery
from prunelab.training.early_stop import EarlyStopPoint, copy_of_weights
from prunelab.training.logging import log_figures
from prunelab.training.module import PrunableModule

_STATE_VERSION = 1
_UNSET_EPOCHS = 1000  # what Lightning puts in when it is given no limit


class LotteryCallback(Lottery, PolicyCallback):
    """Train, prune, rewind and train again. It sets the sparsity and the number of steps."""

    _trainer: Trainer

    def __post_init__(self) -> None:
        super().__post_init__()
        self._stop, self.total_steps = EarlyStopPoint(), self.trainings[-1].last_step

    @property
    def results(self) -> list[dict[str, Any]]:
        """Each finished training's round, kind and sparsity, its early-stop step, and its figures at that step."""
        return deepcopy(self._results)

    def check_settings(self, trainer: Trainer, finetune: Finetune | None, privacy: Privacy | None) -> None:
        if privacy is not None:
            raise InputError("model.privacy doesn't work with lottery, which chooses on held-out data. Use schedule.")
        if trainer.max_steps not in (-1, self.total_steps) or trainer.max_epochs not in (None, -1, _UNSET_EPOCHS):
            raise InputError(
                f"The lottery takes {self.total_steps} steps. Leave trainer.max_steps and trainer.max_epochs out."
            )
        if trainer.world_size > 1:
            raise InputError("lottery runs on one device. Set trainer.devices=1, and run seeds side by side.")

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage != TrainerFn.FITTING:
            return
        self.check_settings(trainer, None, None)
        self._trainer = trainer
        trainer.fit_loop.epoch_loop.max_steps, trainer.fit_loop.max_epochs = self.total_steps, -1
        if isinstance(pl_module, PrunableModule):
            pl_module.recipe.cycle = self.round_steps

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop.find_data(trainer)
        if not self._stop.can_validate:
            note("With no PrunableModule or no validation data, the lottery's trainings aren't scored")
        if not trainer.global_step:
            self._results, self._saved = [], dict.fromkeys(("start", "rewind"), self.snapshot())
        result_of(trainer).lottery = self._results

    def on_step_end(self, trainer: Trainer) -> None:
        step = trainer.global_step
        if step == self.rewind_step:
            self._saved["rewind"] = self.snapshot()
        left = next(training.last_step - step for training in self.trainings if training.last_step >= step)
        if left and (position := self.round_steps - left) % self.validate_every == 0:
            self._stop.consider(trainer, position)

    def score_training(self) -> dict[str, Any]:
        self._stop.consider(self._trainer, self.round_steps)
        scores, kind = self._stop.settle(self._trainer), self.trainings[len(self._results)].kind
        for split in ("validation", "test") if scores else ():
            log_figures(self._trainer, {f"lottery/{kind}/{split}_{k}": v for k, v in scores.get(split, {}).items()})
        return scores

    def snapshot(self, weights_only: bool = False) -> dict[str, Any]:
        states = {} if weights_only else {"states": [deepcopy(each.state_dict()) for each in self._stateful]}
        return {"weights": copy_of_weights(self._trainer)} | states

    def restore(self, snapshot: dict[str, Any], fresh_moments: bool = False) -> None:
        self._trainer.lightning_module.load_state_dict(snapshot["weights"])
        for each, state in zip(self._stateful, snapshot.get("states", ()), strict=False):
            each.load_state_dict(deepcopy(state))  # an optimizer would go on to write to the snapshot's tensors
        for optimizer in self._trainer.optimizers if fresh_moments else ():
            optimizer.state.clear()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if len(self._results) < len(self.trainings):
            note(f"Training stopped at step {trainer.global_step}, before the lottery's last round ended")

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if isinstance(pl_module, PrunableModule):
            pl_module.recipe.cycle = None

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")

    def state_dict(self) -> dict[str, Any]:
        state = {"results": self._results, "saved": self._saved, "best": self._stop.best}
        return state | {"format_version": _STATE_VERSION, "settings": plain_fields(self)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_version(state_dict["format_version"], _STATE_VERSION, "The checkpoint")
        check_unchanged("lottery", plain_fields(self), state_dict["settings"])
        self._results, self._saved, self._stop.best = (state_dict[key] for key in ("results", "saved", "best"))

    @property
    def _stateful(self) -> list[Any]:
        return [*self._trainer.optimizers, *(config.scheduler for config in self._trainer.lr_scheduler_configs)]
