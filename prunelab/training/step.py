"""What PrunableModule does with a training batch."""

import secrets
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn

from prunelab.compat.lightning import as_in_training, callbacks_of, loader_of, logs_are_due
from prunelab.core.errors import InputError
from prunelab.evaluation.task import Task
from prunelab.finetune.privacy import Privacy, PrivateSteps
from prunelab.models.batches import sample_count
from prunelab.pruning.masks import Masks
from prunelab.training.checks import diverged, planned_steps
from prunelab.training.data_parallel import over_all_processes, processes_of, without_repeats
from prunelab.training.micro_batches import Losses, MicroBatches
from prunelab.training.recipe import Recipe


class TrainingStep:
    """Usually it only computes the loss. For privacy, or to save memory, it runs the backward passes too."""

    def __init__(self, recipe: Recipe, masks: Masks, task_for: Callable[[Any], Task]) -> None:
        self._recipe, self._masks, self._task_for = recipe, masks, task_for
        self.micro_batches: MicroBatches | None = None
        self.private: PrivateSteps | None = None
        self._secret = 0
        self._accounted: list[float] | None = None  # the noise and the sample rate of the steps before a resume
        self._is_watched = True

    @property
    def takes_gradients(self) -> bool:
        return self.private is not None or self.micro_batches is not None

    def reset(self) -> None:
        """Two fits with the same noise would give it away."""
        self._secret, self._accounted = secrets.randbits(128), None

    def state_dict(self) -> dict[str, Any]:
        if not self._accounted:
            return {}
        return {"accounted": self._accounted} | ({"secret": hex(self._secret)} if self._secret else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The checkpoint of a finished fit has no secret, so any further steps get a new one."""
        self._accounted = state.get("accounted", self._accounted)
        if "secret" in state:
            self._secret = int(state["secret"], 16)

    def forget_secret(self) -> None:
        self._secret = 0

    def begin(self, trainer: Trainer) -> None:
        self.private = private_steps(self._recipe.privacy, trainer)
        if self.private is not None:
            now = [float(self.private.noise_multiplier), self.private.sample_rate]
            if self._accounted not in (None, now):
                raise InputError(
                    f"The checkpoint's noise multiplier and sample rate are {self._accounted}, and now they would be "
                    f"{now}, so epsilon would be wrong. Resume with the same data, batch size and number of steps."
                )
            self._accounted = now
        # `log` takes a fifth of a small network's step, and between two writes only a callback could read it.
        self._is_watched = not trainer.loggers or any(
            not type(callback).__module__.startswith("prunelab.") or getattr(callback, "monitor", "step") != "step"
            for callback in callbacks_of(trainer, Callback)
        )

    def take(self, module: LightningModule, network: nn.Module, batch: Any, batch_index: int) -> Tensor:
        """The loss for Lightning to differentiate, which is a constant if the gradients are there already."""
        trainer = module.trainer
        if batch_index % trainer.accumulate_grad_batches == 0:
            network.zero_grad()  # Lightning would hold the last ones through the forward pass
        if self.takes_gradients:
            losses = self._with_gradients(module, network, batch, batch_index)
            loss = losses.get("loss", torch.zeros((), device=module.device)).detach().requires_grad_()
        elif trainer.world_size > 1:
            own = without_repeats(trainer.train_dataloader, batch, batch_index)
            losses, rows = self._losses(module, network, batch if own is None else own)
            loss, losses = over_all_processes(losses, 0 if own is None else rows, processes_of(trainer))
        else:
            losses, _ = self._losses(module, network, batch)
            loss = losses["loss"]
        if "loss" in losses and not losses["loss"].isfinite():
            raise diverged(f"The loss is {float(losses['loss'].detach())} at step {module.global_step}")
        self._log(module, losses, batch)
        return loss

    def _log(self, module: LightningModule, losses: Losses, batch: Any) -> None:
        due = logs_are_due(module.trainer)
        for name, value in losses.items() if due or self._is_watched else ():
            module.log(f"train/{name}", value, prog_bar=name == "loss", batch_size=sample_count(batch))
        if due:
            module.log("train/learning_rate", module.trainer.optimizers[0].param_groups[0]["lr"], batch_size=1)
        if due and self.private:
            module.log("privacy/epsilon", self.private.epsilon(module.global_step + 1), batch_size=1)

    def _with_gradients(self, module: LightningModule, network: nn.Module, batch: Any, batch_index: int) -> Losses:
        factor = module.trainer.accumulate_grad_batches
        if self.private is not None:
            return self._private(module, network, self.private)
        assert self.micro_batches is not None
        if batch_index % factor == 0:
            self.micro_batches.begin_window()
        return self.micro_batches.accumulate(
            batch,
            lambda part: self._losses(module, network, part)[0],
            partial(self._task_for(batch).rows_in, network),
            lambda loss: _backward(module, loss / factor),
            network.zero_grad,
        )

    def _private(self, module: LightningModule, network: nn.Module, steps: PrivateSteps) -> Losses:
        seen: list[Tensor] = []

        def backward(example: Any) -> None:
            loss = self._losses(module, network, as_in_training(module, example))[0]["loss"]
            _backward(module, loss)
            self._masks.zero_gradients()  # before clipping, so that pruned weights take none of the allowance
            seen.append(loss.detach())

        secret = self._secret if steps.privacy.seed is None else steps.privacy.seed
        steps.set_gradients(module.trainer.optimizers[0], backward, secret, module.global_step)
        return {"loss": torch.stack(seen).mean()} if seen else {}

    def _losses(self, module: LightningModule, network: nn.Module, batch: Any) -> tuple[Losses, int]:
        bf16 = self.micro_batches is not None and self.micro_batches.bf16
        with torch.autocast(module.device.type, torch.bfloat16, cache_enabled=False) if bf16 else nullcontext():
            return self._recipe.losses(self._task_for(batch), network, batch)


def private_steps(privacy: Privacy | None, trainer: Trainer) -> PrivateSteps | None:
    return None if privacy is None else PrivateSteps(privacy, loader_of(trainer), planned_steps(trainer))


def _backward(module: LightningModule, loss: Tensor) -> None:
    scaler = getattr(module.trainer.precision_plugin, "scaler", None)
    with torch.autocast(module.device.type, enabled=False):
        (loss if scaler is None else scaler.scale(loss)).backward()
