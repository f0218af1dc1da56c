"""Hold a model's zeros through one Train, and let mask policies move them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import product
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.optim import Optimizer

from prunelab.callbacks.base import TrainingCallback, own_callbacks, result_of, run_folder
from prunelab.compat.lightning import callbacks_of, find_callback, isolate_rng
from prunelab.compat.overrides import overridden
from prunelab.compat.torch import keep_from_ddp
from prunelab.core.errors import InputError
from prunelab.core.notes import kept_in, note
from prunelab.core.progress import timing
from prunelab.finetune.base import Finetune
from prunelab.finetune.privacy import Privacy
from prunelab.pruning.masks import Masks
from prunelab.pruning.policies.base import MaskPolicy
from prunelab.pruning.session import PruningSession
from prunelab.pruning.settings import Settings
from prunelab.stages.runner import Runner
from prunelab.stages.stage_list import StageList
from prunelab.training.averaging import drop_stale_state, refuse_averagers
from prunelab.training.checks import check_policy, check_private_policies, check_together, planned_steps
from prunelab.training.data_parallel import processes_of
from prunelab.training.logging import logging_changes
from prunelab.training.mask_keeper import MaskKeeper, forget_regrown


class MaskCallback(TrainingCallback):
    """Attributes:
    index: Of its Train in the list of stages.
    runner: Which has run the stages before that one, by the time that training begins.
    """

    runner: Runner

    def __init__(self, stage_list: StageList, index: int) -> None:
        self.stage_list, self.index = stage_list, index

    @property
    def state_key(self) -> str:
        """A run's checkpoints open with a PruningCallback too."""
        return "PruningCallback" if type(self) is MaskCallback else super().state_key

    @property
    def policies(self) -> Sequence[MaskPolicy]:
        return self.stage_list.policies_of(self.index)

    @property
    def policy_settings(self) -> Settings:
        """What the policies prune with."""
        assert self.stage_list.steered is not None
        return self.stage_list.steered.settings

    @property
    def session(self) -> PruningSession:
        return self.runner.context.session

    @property
    def masks(self) -> Masks:
        """Each masked weight's mask."""
        return self.session.masks

    def check_settings(self, trainer: Trainer, finetune: Finetune | None, privacy: Privacy | None) -> None:
        for policy in self.policies:
            check_policy(policy, finetune)
            refuse_averagers(trainer)
        check_together(self.policies)
        if privacy is not None and self.policies:
            check_private_policies(self.policy_settings, self.policies)

    def check_fit(self, trainer: Trainer) -> None:
        """Ask the policies and the other callbacks, once the stages have been checked."""
        for policy in self.policies:
            policy.check(self.policy_settings.sparsity, planned_steps(trainer))
        for callback in own_callbacks(trainer):
            callback.check_run(trainer)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.session.step = 0
        prefix = next(name for name, child in pl_module.named_children() if child is self.masks)
        keep_from_ddp(pl_module, dict(self.masks.named_buffers(prefix)))  # they are the same everywhere already

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.masks.follow_weights()
        self._fitting = ExitStack()
        self._fitting.enter_context(kept_in(self.runner.context.notes))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if any(weight.requires_grad and weight.dtype == torch.bfloat16 for weight in pl_module.parameters()):
            note(
                "Weights that train in bfloat16 lose any step below about 1/400 of their size, which is most steps at "
                "usual rates. Use LoRA, or float32 weights with trainer.precision=bf16-mixed"
            )
        if self.runner.context.shrinker:
            drop_stale_state(trainer)
        self._fitting.enter_context(overridden("around_pruning", [(self.session, lambda: self._pruning_step(trainer))]))
        self._keeper = self._fitting.enter_context(MaskKeeper(self.session, self.policies, trainer))
        self._fitting.callback(delattr, self, "_keeper")  # it holds the Trainer

    def on_train_batch_start(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self.advance(trainer)  # a checkpoint may have been saved just before an update
        self._keeper.before_batch()

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._keeper.after_backward()

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        self._keeper.before_step(optimizer)

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self.advance(trainer)

    def advance(self, trainer: Trainer) -> None:
        """Let the policies answer the optimizer step that was just taken, unless they have."""
        session, now = self.session, trainer.global_step
        steps = range(max(session.step, now - len(trainer.optimizers)) + 1, now + 1)
        if not steps:
            return
        session.step = now
        self._keeper.after_step()
        for policy, step in product(self.policies, steps):
            if policy.is_due(session, step) and (session.gradients or not policy.needs_gradients):
                with self.changing_masks(trainer), timing(self.runner.context.seconds, "prune"):
                    policy.update(session, step)
        session.gradients = {}
        for callback in own_callbacks(trainer):
            callback.on_step_end(trainer)

    @contextmanager
    def changing_masks(self, trainer: Trainer) -> Iterator[None]:
        with logging_changes(trainer, self.runner, result_of(trainer)):
            with self.runner.context.editing():
                yield
            forget_regrown(self.masks, trainer.optimizers)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step and processes_of(trainer).any(self.masks.revived()):
            self.masks.zero_weights()
            note("Something other than the optimizer brought pruned weights back, so they were zeroed again")
        if self._own_policy:
            achieved = self.session.report.sparsity
            if achieved < self.session.target_sparsity - 0.005:
                note(f"pruning.policy left the sparsity at {achieved:.1%}, short of pruning.sparsity")
        self._end_fitting()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._end_fitting()

    def state_dict(self) -> dict[str, Any]:
        return self.runner.state_dict() | ({"policy": self._own_policy.state_dict()} if self._own_policy else {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.runner.load_state_dict(state_dict, self.index)
        if self._own_policy and "policy" in state_dict:
            self._own_policy.load_state_dict(state_dict["policy"])

    @property
    def _own_policy(self) -> MaskPolicy | None:
        """That of pruning.policy. The others are callbacks, whose state Lightning saves."""
        own = getattr(self.stage_list.sections.pruning, "policy", None)
        return own if any(own is policy for policy in self.policies) else None

    @contextmanager
    def _pruning_step(self, trainer: Trainer) -> Iterator[None]:
        data, folder = self.runner.context.data, run_folder(trainer)
        if trainer.precision == "64-true":  # by now the weights have been widened
            data.read = trainer.precision_plugin.convert_input(data.read)
        # What follows draws the same numbers, whether or not a checkpoint was saved and loaded in between.
        with folder.phase("prune") if folder else nullcontext(), isolate_rng():
            yield
        if self.session.is_complete:
            for callback in own_callbacks(trainer):
                callback.on_target_reached(trainer)

    def _end_fitting(self) -> None:
        vars(self).pop("_fitting", ExitStack()).close()


class PolicyCallback(TrainingCallback):
    """A callback that directs the PruningCallback, and has a section of the config."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not find_callback(trainer, MaskCallback):
            raise InputError(f"{type(self).__name__} only says when to prune. Add a PruningCallback to say what.")


def masking_of(trainer: Trainer) -> MaskCallback:
    return callbacks_of(trainer, MaskCallback)[0]
