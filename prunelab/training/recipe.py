"""How a PrunableModule trains."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import nn

from prunelab.core.errors import InputError
from prunelab.evaluation.task import Counting, Task
from prunelab.finetune.distillation import Distillation
from prunelab.finetune.optimizer import OptimizerFactory, build_optimizer
from prunelab.finetune.privacy import Privacy
from prunelab.finetune.rates import ConstantRate, LRSchedule
from prunelab.finetune.recompute import can_recompute
from prunelab.models.blocks import TEACHER_INDEX, find_blocks
from prunelab.models.modes import device_of, without_cache
from prunelab.models.store import twin_of
from prunelab.training.micro_batches import Losses


@dataclass
class Recipe:
    """The optimizer, the learning rate's schedule and the loss.

    Attributes:
        recompute_every: As in `recompute_blocks`.
        cycle: The steps that the learning rate's schedule spans, if not all of them.
    """

    optimizer: OptimizerFactory
    lr_schedule: LRSchedule
    distillation: Distillation | None
    privacy: Privacy | None
    recompute_every: int
    cycle: int | None = None
    _dense: nn.Module | None = None

    def check(self, network: nn.Module) -> None:
        if self.privacy:
            self.privacy.check(network)
        if self.distillation:
            self.distillation.check(network)
        if self.recompute_every and not can_recompute(network):
            raise InputError(
                f"model.gradient_checkpointing is true, but {type(network).__name__} doesn't support it. "
                "It needs a Hugging Face model."
            )

    def optimizers(self, network: nn.Module, learning_rate: float, steps: int | None) -> OptimizerLRScheduler:
        optimizer = build_optimizer(self.optimizer, network, learning_rate)
        schedule, total = self.lr_schedule, self.cycle or steps
        if total is None and not (isinstance(schedule, ConstantRate) and schedule.warmup_steps is not None):
            raise InputError(
                "model.lr_schedule needs to know how many steps there will be. Set trainer.max_steps, or use "
                "ConstantRate with warmup_steps."
            )
        rate = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: schedule.factor(step, total or 0))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": rate, "interval": "step"}}

    def change_dense(self, change: Callable[[nn.Module], None]) -> bool:
        """False if no copy is kept."""
        if self._dense is not None:
            change(self._dense)
        return self._dense is not None

    def forget_dense(self) -> None:
        self._dense = None

    def dense_copy(self, network: nn.Module) -> nn.Module:
        """A frozen copy of the network as it was when this was first called."""
        if self._dense is None:
            for index, block in enumerate(find_blocks(network)):
                vars(block)[TEACHER_INDEX] = index
            self._dense = twin_of(network).requires_grad_(False).eval()
        return self._dense

    def losses(self, task: Task, network: nn.Module, batch: Any) -> tuple[Losses, int]:
        """With the number of rows that they are the mean over."""
        task = Counting(task)
        with without_cache(network):
            if self.distillation:
                dense = self.dense_copy(network).to(device_of(network))
                return self.distillation.losses(task, network, dense, batch), task.rows
            return {"loss": task.loss(*task.predict(network, batch))}, task.rows
