"""Train within what the machine can give."""

import time
from dataclasses import KW_ONLY, asdict, dataclass
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.trainer.states import TrainerFn
from rich.filesize import decimal
from torch.optim import Optimizer

from prunelab.callbacks.base import TrainingCallback, own_callbacks, result_of, run_folder
from prunelab.callbacks.masks import MaskCallback
from prunelab.compat.lightning import (
    between_optimizer_steps,
    callbacks_of,
    datamodule_of,
    find_callback,
    loader_of,
    save_now,
)
from prunelab.core.errors import InputError, check_at_least, check_choice, check_fraction, check_positive
from prunelab.core.notes import note
from prunelab.core.paging import trim_heap
from prunelab.core.progress import say, timing
from prunelab.finetune.base import Finetune
from prunelab.finetune.privacy import Privacy
from prunelab.finetune.recompute import recompute_blocks
from prunelab.training.budget import sensors
from prunelab.training.budget.estimate import Step, Workload
from prunelab.training.budget.planning import Level, check_outside_training, plan_step
from prunelab.training.budget.power import Power
from prunelab.training.budget.tracing import empty_copy
from prunelab.training.budget.workload import typical_batch, wanted_step
from prunelab.training.logging import log_figures
from prunelab.training.micro_batches import MicroBatches
from prunelab.training.module import PrunableModule

PAUSE_FILE = "PAUSE"
_CAST = {"bf16-true": torch.bfloat16, "16-true": torch.float16, "64-true": torch.float64}
_PRESSURE = 0.95  # of the budget
_SCARCE = 0.03  # of the machine's memory
_LEAST_PROCESS = 500_000_000


@dataclass(eq=False)
class BudgetCallback(TrainingCallback):
    """Fit training into a memory budget, and pause it on a low battery or a hot machine.

    Args:
        memory: The most that the process may hold, or the GPU if there is one, such as 6GB. By default, what is free.
        level: What may change to fit. conservative: the micro-batch. moderate: also gradient checkpointing.
            aggressive: also bf16, where the hardware has it. extreme: bf16 anywhere, and almost no headroom.
        min_micro_batch: The fewest samples to run at once.
        max_micro_batch: The most. By default, a whole batch.
        min_battery: Pause below this charge, from 0 to 1, until plugged in or 0.1 above it.
        max_temperature: Pause above this many degrees Celsius, until 10 below it.
        adapt: On battery, or within 10 degrees of the limit, use half of each batch at half the learning rate.
        background: Give other programs priority, for the rest of this process.
        poll_seconds: Between readings of the sensors.
    """

    memory: int | str | None = None
    _: KW_ONLY
    level: Level = "moderate"
    min_micro_batch: int = 1
    max_micro_batch: int | None = None
    min_battery: float = 0.2
    max_temperature: float = 90.0
    adapt: bool = False
    background: bool = False
    poll_seconds: float = 5.0

    def __post_init__(self) -> None:
        check_choice("budget.level", self.level, Level)
        check_at_least("budget.min_micro_batch", self.min_micro_batch, 1)
        check_at_least("budget.max_micro_batch", self.max_micro_batch, self.min_micro_batch)
        check_fraction("budget.min_battery", self.min_battery)
        check_positive("budget.max_temperature", self.max_temperature)
        check_positive("budget.poll_seconds", self.poll_seconds)
        self._memory = None if self.memory is None else sensors.parse_size("budget.memory", self.memory)
        self._power = Power(self.min_battery, self.max_temperature)
        self._micro_batches: MicroBatches | None = None
        self._recompute_every = 0
        self._asked_to_pause = False
        self._read_at = -float("inf")

    def pause(self) -> None:
        """Pause after the optimizer step in hand. Any thread may call this."""
        self._asked_to_pause = True

    def resume(self) -> None:
        self._asked_to_pause = False

    def check_run(self, trainer: Trainer) -> None:
        pl_module = trainer.lightning_module
        if not isinstance(pl_module, PrunableModule):
            if self._memory or self.max_micro_batch or self.adapt:
                raise InputError(
                    "BudgetCallback can only split the batches of a PrunableModule. "
                    "Leave memory, max_micro_batch and adapt out."
                )
            return
        batch = typical_batch(trainer, pl_module, datamodule_of(trainer), partial(loader_of, trainer))
        if batch is None:
            return
        held = sum(weight.nbytes for weight in pl_module.parameters() if weight.is_cpu)
        on_host = trainer.strategy.root_device.type != "cuda"
        process = max(_LEAST_PROCESS, sensors.used_memory(torch.device("cpu")) - held) * on_host
        step = self.plan(workload_of(trainer, pl_module, batch, process), wanted_step(trainer, pl_module, batch))
        if step is not None:
            bf16 = step.autocast is not None and trainer.precision != "16-mixed"
            self._micro_batches = MicroBatches(step.samples, self.min_micro_batch, bf16)
            self._recompute_every = step.recompute_every

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != TrainerFn.FITTING:
            return
        self.restrain_process()
        if not find_callback(trainer, MaskCallback):  # which would ask
            privacy = pl_module.recipe.privacy if isinstance(pl_module, PrunableModule) else None
            self.check_settings(trainer, None, privacy)
            self.check_run(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        missing = self._power.missing_sensors()
        if missing:
            note(f"This machine reports no {missing}, so the budget can't pause for that")
        if isinstance(pl_module, PrunableModule) and (micro_batches := self._micro_batches):
            micro_batches.pressure = lambda: self._pressure(pl_module.device)
            micro_batches.on_shrink = lambda reason: self._shrunk(trainer, reason)
            pl_module.stepper.micro_batches = micro_batches
            recompute_blocks(pl_module.network, self._recompute_every)
        self._watch(trainer)

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        for group in optimizer.param_groups if self._micro_batches else ():
            group["lr"] *= self._micro_batches.share  # type: ignore[union-attr]  # the schedule sets it afresh

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        due = self._asked_to_pause or time.monotonic() - self._read_at >= self.poll_seconds
        if due and between_optimizer_steps(trainer):
            for masking in callbacks_of(trainer, MaskCallback):
                masking.advance(trainer)  # before a pause saves the step
            self._watch(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if isinstance(pl_module, PrunableModule):
            pl_module.stepper.micro_batches = None

    def state_dict(self) -> dict[str, Any]:
        micro = self._micro_batches
        if micro is None:
            return {}
        plan = {"micro_batch": micro.size, "bf16": micro.bf16, "recompute_every": self._recompute_every}
        return {"plan": plan, "bounds": self._bounds}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Under the same bounds the plan stays, whatever is free now, so that the same weights result."""
        if state_dict["bounds"] == self._bounds:
            plan = state_dict["plan"]
            self._micro_batches = MicroBatches(plan["micro_batch"], self.min_micro_batch, plan["bf16"])
            self._recompute_every = plan["recompute_every"]

    @property
    def _bounds(self) -> list[Any]:
        return [self._memory, self.level, self.min_micro_batch, self.max_micro_batch]

    def check_settings(self, trainer: Trainer, finetune: Finetune | None, privacy: Privacy | None) -> None:
        if trainer.world_size > 1:
            raise InputError("budget works on one device. Leave it out, or set trainer.devices=1.")
        if self.adapt and privacy is not None:
            raise InputError("budget.adapt changes the batch size, and so model.privacy's epsilon. Remove one.")

    def restrain_process(self) -> None:
        if self.background:
            sensors.lower_priority()
        if self._memory:
            trim_heap(from_now_on=True)

    def plan(self, workload: Workload, wanted: Step | None) -> Step | None:
        workload.returns_freed = self._memory is not None
        limit = self._memory or sensors.used_memory(workload.device) + sensors.free_memory(workload.device)
        if wanted is None:
            check_outside_training(workload, limit)
            return None
        if self.min_micro_batch > wanted.samples:
            raise InputError(
                f"budget.min_micro_batch is {self.min_micro_batch}, but a batch has {wanted.samples}. Lower it."
            )
        sizes = range(self.min_micro_batch, min(wanted.samples, self.max_micro_batch or wanted.samples) + 1)
        return plan_step(workload, wanted, limit, self.level, sizes)

    def _pressure(self, device: torch.device) -> str | None:
        if self._memory and (used := sensors.used_memory(device)) > _PRESSURE * self._memory:
            return f"{decimal(used)} of the budget's {decimal(self._memory)} in use"
        scarce = sensors.free_memory(device) < _SCARCE * sensors.total_memory(device)
        return "the machine running out of memory" if scarce else None

    def _shrunk(self, trainer: Trainer, reason: str) -> None:
        assert self._micro_batches is not None
        size = self._micro_batches.size
        note(f"The micro-batch shrank to {size} at step {trainer.global_step}, after {reason}")
        folder = run_folder(trainer)
        if folder:
            folder.result.budget = (folder.result.budget or {}) | {"micro_batch": size}
            folder.result.mark_unrepeatable("its micro-batch shrank on the way")

    def _watch(self, trainer: Trainer) -> None:
        self._read_at = time.monotonic()
        reason = self._reason_to_pause(trainer)
        if reason:
            self._wait(trainer, reason)
        used = sensors.used_memory(trainer.strategy.root_device)
        readings = {f"budget/{name}": value for name, value in asdict(self._power.reading).items() if value is not None}
        log_figures(trainer, readings | {"budget/memory_bytes": used})
        if self.adapt and self._micro_batches:
            self._micro_batches.share = 0.5 if self._power.strained else 1.0
            folder = run_folder(trainer)
            if folder:
                folder.result.mark_unrepeatable("budget.adapt follows the machine's state")

    def _reason_to_pause(self, trainer: Trainer) -> str | None:
        reason, folder = self._power.reason_to_pause(), run_folder(trainer)
        if folder and (folder.path / PAUSE_FILE).exists():
            return f"{folder.path / PAUSE_FILE} exists"
        return "pause() was called" if self._asked_to_pause else reason

    def _wait(self, trainer: Trainer, reason: str) -> None:
        folder, step = run_folder(trainer), trainer.global_step
        saved = ", with a checkpoint" if save_now(trainer) else ""
        say(f"Paused at step {step}{saved}: {reason}.")
        log_figures(trainer, {"budget/paused": 1})
        if folder:
            budget = folder.result.budget or {}
            folder.result.budget = budget | {"pauses": [*budget.get("pauses", ()), {"step": step, "reason": reason}]}
            folder.save()
        with timing(result_of(trainer).seconds, "paused"):
            time.sleep(self.poll_seconds)
            while self._reason_to_pause(trainer):
                for callback in own_callbacks(trainer):
                    callback.on_pause(trainer)
                time.sleep(self.poll_seconds)
        say("Resuming training.")
        log_figures(trainer, {"budget/paused": 0})


def workload_of(trainer: Trainer, module: PrunableModule, batch: Any, process: int) -> Workload:
    masking = find_callback(trainer, MaskCallback)
    return Workload(
        empty_copy(module.network, dtype=_CAST[trainer.precision]) if trainer.precision in _CAST else module.network,
        module.finetune,
        module.recipe.optimizer,
        batch,
        trainer.strategy.root_device,
        process,
        stages=masking.stage_list if masking else None,
        distillation=module.recipe.distillation,
        keeps_dense=module.keeps_dense or (module.task is not None and module.task.holds_dense),
        private=module.recipe.privacy is not None,
        in_training=masking.stage_list.steered if masking and masking.policies else None,
        shards=trainer.world_size if isinstance(trainer.strategy, ModelParallelStrategy) else 1,
        frozen_dtype=module.source_dtype if masking and not masking.policies else None,
    )
