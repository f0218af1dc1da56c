"""Prune a model, and hold its zeros through training."""

import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from typing import Any, cast

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from torch import nn
from torch.optim import Optimizer

from prunelab.callbacks.base import (
    PipelineCallback,
    PolicyCallback,
    began_earlier,
    in_stage,
    pipeline,
    result_of,
    run_folder,
)
from prunelab.callbacks.shrink import ShrinkCallback
from prunelab.compat.lightning import callbacks_of, coming_checkpoint, datamodule_of, isolate_rng
from prunelab.compat.torch import keep_from_ddp
from prunelab.core.errors import InputError, check_instance
from prunelab.core.notes import kept_in, note
from prunelab.core.progress import timing
from prunelab.core.saved import fingerprint, load_weights, read_checked, save_tensors
from prunelab.export.frozen_file import find_frozen, frozen_of_file
from prunelab.finetune.base import Finetune
from prunelab.finetune.bitfit import BitFit
from prunelab.finetune.extension import Extension, base_of
from prunelab.finetune.lora import LoRA
from prunelab.finetune.privacy import Privacy
from prunelab.models.batches import sample_count
from prunelab.models.store import WeightStore
from prunelab.models.weights import refuse_adapters
from prunelab.pruning.journal import Journal
from prunelab.pruning.learning.inputs import Source
from prunelab.pruning.masks import Masks
from prunelab.pruning.patterns.shapes import Units
from prunelab.pruning.policies.base import MaskPolicy
from prunelab.pruning.report import PruningReport
from prunelab.pruning.session import PruningSession
from prunelab.pruning.settings import PruningOptions, Settings
from prunelab.runs.sparsity import sparsity_of
from prunelab.training import own_module
from prunelab.training.averaging import drop_stale_state, refuse_averagers, refuse_own_average, restart_averagers
from prunelab.training.checks import (
    can_calibrate,
    check_policy,
    check_private_calibration,
    check_private_pruning,
    check_together,
    check_trained_head,
    check_training_after,
    planned_steps,
)
from prunelab.training.data_parallel import processes_of
from prunelab.training.frozen import FrozenWeights
from prunelab.training.loaders import calibration_loader, first_batch
from prunelab.training.logging import log_figures, shows_progress
from prunelab.training.mask_keeper import MaskKeeper, forget_regrown
from prunelab.training.module import PrunableModule


@dataclass(eq=False)
class PruningCallback(PruningOptions, PipelineCallback):
    """Prune before training, or when a policy says so, and keep pruned weights at zero.

    Args:
        policy: A MaskPolicy of your own, which changes the masks during training.
    """

    policy: MaskPolicy | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        check_instance("pruning.policy", self.policy, MaskPolicy)
        self.settings = Settings(self, can_calibrate=True)  # until the Trainer shows whether it can
        self.policies: list[MaskPolicy] = []
        self._session: PruningSession | None = None
        self._fitting = ExitStack()
        self._known_layers: set[nn.Module] = set()  # those of the module before its configure_model

    @property
    def session(self) -> PruningSession:
        if self._session is None:
            raise RuntimeError("PruningCallback has no report and no masks before Trainer.fit.")
        return self._session

    @property
    def target_sparsity(self) -> float:
        return self.settings.sparsity

    @property
    def report(self) -> PruningReport:
        """The zeros in each layer, counted now, with what was skipped and every fallback."""
        return self.session.report

    @property
    def masks(self) -> Masks:
        return self.session.masks

    def check_settings(self, trainer: Trainer, finetune: Finetune | None, privacy: Privacy | None) -> None:
        if len(callbacks_of(trainer, PruningCallback)) > 1:
            raise InputError("The Trainer has two PruningCallbacks. Use one, with PerLayer for different sparsities.")
        policies = [*callbacks_of(trainer, MaskPolicy), *filter(None, [self.policy])]  # type: ignore[type-abstract]
        self.policies = sorted(policies, key=lambda policy: policy.regrows)  # prune first, then move what is left
        calibrates = not policies and can_calibrate(datamodule_of(trainer), trainer.lightning_module, privacy)
        self.settings = Settings(self, can_calibrate=calibrates)
        if policies and any(isinstance(callback, ShrinkCallback) for callback in pipeline(trainer)):
            raise InputError(
                f"shrink acts once, before training. Run it first, and {policies[0].section} on its export."
            )
        for policy in policies:
            check_policy(policy, self.settings, finetune)
            refuse_averagers(trainer)
        check_together(self.policies)
        for callback in callbacks_of(trainer, PolicyCallback):
            network = None if trainer.lightning_module is None else _network_of(trainer.lightning_module)
            self.settings = callback.settings_for(trainer, self.settings, network)
        self.settings.check_aim(self._starting_sparsity or 0)
        if privacy is not None:
            check_private_pruning(self.settings, self.policies, datamodule_of(trainer))

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != TrainerFn.FITTING:
            return
        own_module.set_up_early(pl_module, stage)
        self._check(trainer, pl_module)
        session = self.session
        session.begin(own_module.attached_masks(pl_module))
        session.seconds, session.show_progress = result_of(trainer).seconds, shows_progress(trainer)
        session.around_pruning = partial(self._pruning_step, trainer)
        self._fitting.callback(setattr, session, "around_pruning", nullcontext)
        session.after_shrinking = partial(self._announce_shrunk, trainer)
        self._fitting.callback(setattr, session, "after_shrinking", None)
        self._fitting.enter_context(kept_in(session.notes))
        if isinstance(pl_module, PrunableModule):
            pl_module.keep_teacher()
        for callback in pipeline(trainer):
            callback.on_run_start(trainer)
        for callback in pipeline(trainer):
            callback.on_dense_model(trainer)
        self._describe_calibration(trainer)
        for callback in pipeline(trainer):
            callback.on_pruning_start(trainer)
        self._prune_or_restore(trainer, pl_module)
        for callback in pipeline(trainer):
            callback.on_setup_end(trainer)
        restart_averagers(trainer, self)
        prefix = next(name for name, child in pl_module.named_children() if child is session.masks)
        keep_from_ddp(pl_module, dict(session.masks.named_buffers(prefix)))  # they are the same everywhere already
        self._known_layers = set(pl_module.modules())

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        own_module.restore_setup(pl_module)
        self.masks.follow_weights()
        if trainer.ckpt_path is not None and self.session.applied is None:
            # The checkpoint comes from before any pruning: its zeros count, not those of the weights it replaced.
            self.masks.refresh()
            self._prune_at_start(trainer)
        own_module.check_configured(pl_module, self.masks, self._known_layers)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if any(weight.requires_grad and weight.dtype == torch.bfloat16 for weight in pl_module.parameters()):
            note(
                "Weights that train in bfloat16 lose any step below about 1/400 of their size, which is most steps at "
                "usual rates. Use LoRA, or float32 weights with trainer.precision=bf16-mixed"
            )
        if self.settings.changes_shapes:
            drop_stale_state(trainer)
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
        if not (steps := range(max(session.step, now - len(trainer.optimizers)) + 1, now + 1)):
            return
        session.step = now
        self._keeper.after_step()
        for policy, step in product(self.policies, steps):
            if policy.is_due(session, step) and (session.gradients or not policy.needs_gradients):
                with self.changing_masks(trainer), timing(session.seconds, "prune"):
                    policy.update(session, step)
        session.gradients = {}
        for callback in pipeline(trainer):
            callback.on_step_end(trainer)

    @contextmanager
    def changing_masks(self, trainer: Trainer) -> Iterator[None]:
        session, before = self.session, self.masks.pack()
        with session.editing():
            yield
        forget_regrown(session.masks, trainer.optimizers)
        if size := sum(target.size for target in session.targets):
            log_figures(trainer, {"masks/turnover": session.masks.changed_since(before) / size})
        self.publish(trainer)

    def publish(self, trainer: Trainer) -> None:
        """Count the zeros, and give the figures to the loggers and the run's result."""
        session, report, result = self.session, self.report, result_of(trainer)
        result.sparsity = sparsity_of(session, report, result.origin)
        result.shrinking = session.search or result.shrinking
        overall = {name: result.sparsity[name] for name in ("target", "achieved", "model")}
        by_layer = {f"layers/{layer.name}": layer.zeros / layer.size for layer in report.layers}
        log_figures(trainer, {f"sparsity/{name}": value for name, value in (overall | by_layer).items()})
        result.layers, result.left_dense = report.layers, session.scope.left_dense(session.network)
        result.skipped = [{"name": name, "reason": reason} for name, reason in report.skipped.items()]

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step and processes_of(trainer).any(self.masks.revived()):
            self.masks.zero_weights()
            note("Something other than the optimizer brought pruned weights back, so they were zeroed again")
        if self.policy and (achieved := self.report.sparsity) < self.target_sparsity - 0.005:
            note(f"pruning.policy left the sparsity at {achieved:.1%}, short of pruning.sparsity")
        for callback in pipeline(trainer):
            callback.on_training_end(trainer)
        for callback in pipeline(trainer):
            callback.export(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        own_module.restore_setup(pl_module)
        self.teardown(trainer, pl_module, "fit")

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._fitting.close()
        self._known_layers = set()
        if self._session is not None:
            self._session.batches, self._session.learning_batches = [], []

    def state_dict(self) -> dict[str, Any]:
        if self._session is None:
            return {}
        return self._session.state_dict() | ({"policy": self.policy.state_dict()} if self.policy else {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._session is not None:  # None when the checkpoint is only loaded to be scored
            with self._runnable(self._session.network):
                self._session.load_state_dict(state_dict)
        if self.policy and "policy" in state_dict:
            self.policy.load_state_dict(state_dict["policy"])

    def _check(self, trainer: Trainer, module: LightningModule) -> None:
        finetune, privacy, distillation = None, None, None
        if isinstance(module, PrunableModule):
            module.check_fit_settings()
            module.detach_finetune()  # adapters that an interrupted fit left behind
            module.frozen = FrozenWeights()
            finetune, privacy, distillation = module.finetune, module.recipe.privacy, module.recipe.distillation
        for callback in pipeline(trainer):
            callback.check_settings(trainer, finetune, privacy)
        network, settings, earlier = _network_of(module), self.settings, self._session
        for policy in self.policies:
            policy.check(settings.sparsity, planned_steps(trainer))
        refuse_adapters(network)
        check_training_after(settings, trainer, distillation)
        if settings.changes_shapes:
            refuse_own_average(module)
        if isinstance(module, PrunableModule) and module.head_is_random and not began_earlier(trainer):
            check_trained_head(settings)
        resumes_shrunk = earlier and earlier.network is network and earlier.kept and coming_checkpoint(trainer)
        if not resumes_shrunk:
            store = WeightStore(network, device := trainer.strategy.root_device)
            if isinstance(module, PrunableModule):
                store = replace(module.store_on(device), network=network)
            with isolate_rng(), self._runnable(network):
                loader = (
                    calibration_loader(trainer, self.calibration_samples)
                    if settings.calibrates
                    else first_batch(trainer)
                )
                loss = partial(own_module.calibration_loss, module)
                more_data = cast(Source, partial(calibration_loader, trainer))
                check_plan = partial(_fault_in_plan, pipeline(trainer))
                self._session = PruningSession(
                    store, settings, loader, loss, processes_of(trainer), more_data, check_plan
                )
        if privacy is not None:
            check_private_calibration(settings, datamodule_of(trainer))
        for callback in pipeline(trainer):
            callback.check_run(trainer)

    @property
    def _starting_sparsity(self) -> float | None:
        wanted = [policy.starting_sparsity(self.target_sparsity) for policy in self.policies]
        return None if None in wanted else min(cast(list[float], wanted), default=self.target_sparsity)

    def _prune_or_restore(self, trainer: Trainer, module: LightningModule) -> None:
        folder, coming = run_folder(trainer), coming_checkpoint(trainer)
        frozen = None if coming is None else frozen_of_file(coming)
        if coming is not None and frozen is None:
            if self.settings.changes_shapes:  # its weights are yet to come, and must find their shapes
                self._take_shapes(torch.load(coming, "cpu", weights_only=True, mmap=True))
            return
        file = folder.pruned if folder else find_frozen(frozen, coming) if frozen else None
        if file and (saved := read_checked(file, "network")):
            with self.changing_masks(trainer):
                self.load_state_dict(saved["pruning"])
                load_weights(self.session.network, file)
                self._announce_if_complete(trainer)
        else:
            if frozen:
                note(f"The checkpoint's frozen weights were in {file}, so the model was pruned again to get them")
            self._prune_at_start(trainer)
        if frozen and file and trainer.is_global_zero and fingerprint(file) != frozen["fingerprint"]:
            result_of(trainer).mark_unrepeatable("its pruned model isn't bit for bit the one that training began on")
        if isinstance(module, PrunableModule):
            stays = not self.policies and isinstance(module.finetune, LoRA | Extension | BitFit)
            module.frozen.follow(file, leaves_out=stays and folder is not None)
            module.frozen.narrowed = stays and isinstance(module.finetune, LoRA)

    def _prune_at_start(self, trainer: Trainer) -> None:
        if (sparsity := self._starting_sparsity) is not None:
            with self.changing_masks(trainer):
                self.session.prune(sparsity)

    @contextmanager
    def _pruning_step(self, trainer: Trainer) -> Iterator[None]:
        session, folder = self.session, run_folder(trainer)
        if trainer.precision == "64-true" and trainer.optimizers:  # by now the weights have been widened
            session.batches = trainer.precision_plugin.convert_input(session.batches)
        saves = folder is not None and not trainer.optimizers and trainer.is_global_zero  # before training
        session.journal = Journal(folder.journal if folder and saves and trainer.world_size == 1 else None)
        # What follows draws the same numbers, whether or not this step was saved and loaded.
        with in_stage(trainer, "prune"), isolate_rng(), self._runnable(session.network):
            yield
            if calibration := result_of(trainer).protocol.get("calibration"):
                calibration["precision"] = "bf16" if session.bf16 else "fp32"
        if folder and saves:
            save_tensors({"pruning": self.state_dict(), "network": session.network.state_dict()}, folder.pruned)
            shutil.rmtree(folder.journal, ignore_errors=True)
        self._announce_if_complete(trainer)

    def _announce_shrunk(self, trainer: Trainer) -> None:
        for callback in pipeline(trainer):
            callback.on_shrunk(trainer)

    def _announce_if_complete(self, trainer: Trainer) -> None:
        for callback in pipeline(trainer) if self.session.is_complete else ():
            callback.on_target_reached(trainer)

    def _take_shapes(self, checkpoint: dict[str, Any]) -> None:
        if (state := checkpoint.get("callbacks", {}).get(self.state_key)) is None:
            raise InputError(
                "The checkpoint is of a dense model, and shrinking changes the shapes that its "
                "optimizer state is for. Load its weights, and start a new fit."
            )
        self.load_state_dict(state)

    def _describe_calibration(self, trainer: Trainer) -> None:
        if self.settings.calibrates and self.settings.pattern is not Units.CHANNELS:
            if (samples := sum(map(sample_count, self.session.batches))) < self.calibration_samples:
                note(f"pruning.calibration_samples is {self.calibration_samples}, but the data has only {samples}")
            result_of(trainer).protocol.setdefault("calibration", {})["samples"] = samples

    def _runnable(self, network: nn.Module) -> AbstractContextManager[None]:
        return own_module.runnable(network) if self.settings.calibrates else nullcontext()


def _fault_in_plan(callbacks: list[PipelineCallback], network: nn.Module) -> str | None:
    return next(filter(None, (callback.fault_in_plan(network) for callback in callbacks)), None)


def _network_of(module: LightningModule) -> nn.Module:
    return base_of(module.network) if isinstance(module, PrunableModule) else module


def pruning_of(trainer: Trainer) -> PruningCallback:
    return callbacks_of(trainer, PruningCallback)[0]


def prunes_later(trainer: Trainer) -> bool:
    return any(pruning.policies for pruning in callbacks_of(trainer, PruningCallback))
