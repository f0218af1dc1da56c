"""PrunableModule: a network, its masks, its task and its optimizer."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.cli import OptimizerCallable
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from transformers import PreTrainedModel

from prunelab.compat.fsdp import shard, unshard
from prunelab.compat.fsdp_strategy import FSDP2Strategy
from prunelab.compat.lightning import find_callback
from prunelab.core.errors import InputError, check_choice, check_instance, check_unchanged, plain_number, some
from prunelab.core.notes import note
from prunelab.core.paging import spilling
from prunelab.core.saved import load_weights
from prunelab.evaluation.causal_lm import CausalLM, refuse_encoder
from prunelab.evaluation.scoring import Scorer
from prunelab.evaluation.sentences import Imitation
from prunelab.evaluation.task import Task
from prunelab.evaluation.task_inference import infer_task, task_of_network
from prunelab.export.frozen_file import find_frozen, frozen_of
from prunelab.export.loading import export_in, find_tokenizer
from prunelab.export.manifest import read_manifest
from prunelab.export.opening import open_for_pruning
from prunelab.finetune.base import Finetune, Full
from prunelab.finetune.distillation import Distillation
from prunelab.finetune.extension import Extended, Extension, base_of
from prunelab.finetune.lora import narrow_frozen, widen_frozen
from prunelab.finetune.optimizer import check_half_precision, check_optimizer
from prunelab.finetune.privacy import Privacy
from prunelab.finetune.rates import LinearDecay, LRSchedule
from prunelab.finetune.recompute import recompute_blocks
from prunelab.models.batches import call
from prunelab.models.blocks import find_blocks
from prunelab.models.heads import Head, has_head, match_padding, with_new_head
from prunelab.models.modes import device_of
from prunelab.models.pretrained import trusting
from prunelab.models.store import Offload, WeightStore, spill_weights
from prunelab.pruning.masks import Masks
from prunelab.runs.migrations import migrated_module_state
from prunelab.training.attachment import Attachment, new_head
from prunelab.training.budget import sensors
from prunelab.training.checks import check_finite, check_model_settings, check_trainer, planned_steps
from prunelab.training.data_parallel import processes_of, without_repeats
from prunelab.training.frozen import FrozenWeights, fill_in
from prunelab.training.private_run import PrivateRunCallback
from prunelab.training.recipe import Recipe
from prunelab.training.sentence_task import sentence_task
from prunelab.training.step import TrainingStep

DType = Literal["float32", "bfloat16", "float16"]

_DEVICE_SHARE = 0.6  # the most of a GPU that the weights may take, and leave room for masks and work


class PrunableModule(LightningModule):
    """Any nn.Module, ready to be pruned and fine-tuned.

    Args:
        network: A hub name, a model's folder, a finished run's folder, or a module.
        task: The loss and metrics. Inferred from the network, or from the first batch, unless given.
        dtype: The dtype of the weights. By default a named network runs in float32 and is exported in the dtype it came
            in, and a module stays as it is.
        revision: The branch, tag or commit of a hub model.
        tokenizer: A hub name or a folder, for the tokenizer or the image processor. By default, the network's own.
        offload: Where the blocks wait, outside training: none (on the device that computes), cpu (in main memory) or
            disk. auto picks the fastest that fits.
        finetune: What trains. By default, Full.
        learning_rate: The peak learning rate. By default, one that suits `finetune`: 1e-4 for Full and LoRA.
        optimizer: Makes the optimizer from parameter groups. Norms and biases get no weight decay.
        lr_schedule: How the rate changes. By default, LinearDecay after 3% of warm-up.
        distillation: Also learn from the dense network, a copy of which is then kept.
        privacy: Train with differential privacy.
        gradient_checkpointing: Recompute each block in the backward pass, to save memory.
        labels: The classes of a new head, in order. A base model gets one anyway, for the data's own labels, and []
            asks for that in place of a model's own head.
        trust_remote_code: Let a model that comes with code of its own run it.
    """

    def __init__(
        self,
        network: str | nn.Module,
        *,
        task: Task | None = None,
        dtype: DType | None = None,
        revision: str | None = None,
        tokenizer: str | None = None,
        offload: Offload = "auto",
        finetune: Finetune | None = None,
        learning_rate: float | None = None,
        optimizer: OptimizerCallable = torch.optim.AdamW,
        lr_schedule: LRSchedule | None = None,
        distillation: Distillation | None = None,
        privacy: Privacy | None = None,
        gradient_checkpointing: bool = False,
        labels: list[str] | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        super().__init__()
        check_instance("model.task", task, Task)
        self.recipe = Recipe(optimizer, LinearDecay(), distillation, privacy, int(gradient_checkpointing))
        self.train_with(finetune, learning_rate, optimizer, lr_schedule, distillation)
        check_choice("model.dtype", dtype or "float32", DType)
        check_choice("model.offload", offload, Offload)
        name = None if isinstance(network, nn.Module) else export_in(os.fspath(network))
        if revision is not None and (name is None or Path(name).is_dir()):
            raise InputError(f"model.revision is {revision}, but model.network isn't a hub model. Leave it out.")

        wanted = None if dtype is None else getattr(torch, dtype)
        self.offload, on_disk = offload, offload == "disk"
        if labels and (len(labels) < 2 or len({str(label).casefold() for label in labels}) < len(labels)):
            raise InputError(f"model.labels is {labels}, but it must name two or more different classes.")
        with trusting(trust_remote_code):
            if isinstance(network, nn.Module):
                self.network = network.to(dtype=wanted)
                self.source_dtype = next((parameter.dtype for parameter in network.parameters()), torch.float32)
            else:
                self.network, self.source_dtype = open_for_pruning(str(name), wanted, revision, on_disk)
            self.tokenizer = find_tokenizer(self.network, tokenizer, name, revision)
        if on_disk:
            spill_weights(self.network)
        self.image_depth = (read_manifest(Path(name)) or {}).get("image_depth") if name else None
        self.has_own_tokenizer, self.head_is_random = tokenizer is None, False
        self.keeps_dense = False  # whether a run holds a copy of the dense model, whatever this fit needs
        self.needs_labels, self._labels, self._own_task = True, labels, task
        self.masks, self.frozen, self._trusts_code = Masks(), FrozenWeights(), trust_remote_code
        self.task = task or task_of_network(base_of(self.network), self.tokenizer)
        self.stepper = TrainingStep(self.recipe, self.masks, self.task_for)
        self._attachment = Attachment()
        self._scorer: Scorer | None = None
        self._validating = ExitStack()
        if type(self.task) is CausalLM:
            refuse_encoder(base_of(self.network))
        self.finetune.check(base_of(self.network))
        self.recipe.check(self.network)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.network(*args, **kwargs)

    def train_with(
        self,
        finetune: Finetune | None,
        learning_rate: float | None,
        optimizer: OptimizerCallable,
        lr_schedule: LRSchedule | None,
        distillation: Distillation | None,
    ) -> None:
        """Set how the next fit trains."""
        check_instance("model.finetune", finetune, Finetune)
        check_instance("model.lr_schedule", lr_schedule, LRSchedule)
        self.finetune, self._own_rate = finetune or Full(), learning_rate
        self.learning_rate = plain_number(
            self.finetune.default_learning_rate if learning_rate is None else learning_rate
        )
        check_optimizer(optimizer, self.learning_rate, finetune)
        check_model_settings(finetune, distillation, bool(self.recipe.recompute_every))
        self.recipe.optimizer, self.recipe.distillation = optimizer, distillation
        self.recipe.lr_schedule = lr_schedule or LinearDecay()

    def fit_head(self, kind: Head, names: Callable[[], list[str]]) -> None:
        """Labelled data calls this, with a way to find the names of its classes."""
        network, asked = self.network, self._labels is not None
        if not isinstance(network, PreTrainedModel):
            return
        pad_token_id = getattr(self.tokenizer, "pad_token_id", None)
        match_padding(network, pad_token_id)
        # A task of one's own may want the model as it is, and a class of one's own may be its own head.
        stock = type(network).__module__.startswith("transformers.")
        if not asked and (
            not stock or self._own_task or "Classification" in type(network).__name__ or not self.needs_labels
        ):
            return
        labels, self._labels = [str(label) for label in self._labels or names()], None
        if has_head(network, kind) and labels == list(network.config.id2label.values()):  # type: ignore[union-attr]
            return
        if self.recipe.distillation and self.recipe.distillation.weight:
            raise InputError(
                "model.distillation would learn from a new, random head. Train the head first, with "
                "pruning.sparsity=0, and name that run as model.network."
            )
        self.network = with_new_head(network, kind, labels, pad_token_id)
        match_padding(self.network, pad_token_id)
        if self.offload == "disk":
            spill_weights(self.network)
        self.task = self._own_task or task_of_network(self.network)
        self.head_is_random = True
        note(f"The model got a new head for {len(labels)} classes ({some(labels)}), random until it is trained")

    def sentence_task(self, shared: Imitation | None = None) -> Imitation:
        """SentenceData calls this, before any stage has changed the network. `shared` is another model's."""
        self._own_task = shared or self._own_task
        if self._own_task is None:
            with trusting(self._trusts_code):
                self._own_task = sentence_task(self.network, self.tokenizer)
        if not isinstance(self._own_task, Imitation):
            raise InputError("SentenceData brings its own task. Leave model.task out.")
        self.task = self._own_task
        return self._own_task

    def use_tokenizer(self, tokenizer: Any) -> None:
        """Once the network's vocabulary has been cut."""
        self.tokenizer, self.has_own_tokenizer = tokenizer, False
        self.task = self._own_task or task_of_network(base_of(self.network), tokenizer)

    def store_on(self, device: torch.device) -> WeightStore:
        offload = self.offload
        if offload == "auto":
            size = sum(weight.nbytes for weight in self.network.parameters())
            offload = "cpu" if device.type == "cuda" and size > _DEVICE_SHARE * sensors.total_memory(device) else "none"
        return WeightStore(self.network, device, self._merged, offload)

    def _merged(self, network: nn.Module) -> AbstractContextManager[Any]:
        return self.finetune.merged(network)  # whichever method trains by then

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Lightning moves a module to its device even if it isn't to train."""
        idle = self._trainer is not None and self.trainer.state.fn == TrainerFn.FITTING and self.trainer.max_steps == 0
        idle = idle and (self.trainer.world_size == 1 or self._shards)  # DDP wants the weights on its device
        if idle and args == (device := self.trainer.strategy.root_device,) and self.store_on(device).by_blocks:
            return self
        return super().to(*args, **kwargs)

    def setup(self, stage: str) -> None:
        if stage == TrainerFn.FITTING:
            self.check_fit_settings()
            self.stepper.reset()
            self.keep_teacher()

    def configure_callbacks(self) -> list[Callback]:
        is_fit = self.trainer.state.fn == TrainerFn.FITTING
        is_there = find_callback(self.trainer, PrivateRunCallback)
        return [PrivateRunCallback()] if self.recipe.privacy and is_fit and not is_there else []

    def configure_model(self) -> None:
        if self._trainer is not None and self.trainer.state.fn == TrainerFn.FITTING and self.trainer.max_steps != 0:
            with device_of(self.network):  # Lightning has made the GPU the default, though the network isn't there yet
                self._attach()
            strategy = self.trainer.strategy
            if isinstance(strategy, ModelParallelStrategy):
                shard(self.network, find_blocks(base_of(self.network)), strategy.device_mesh["data_parallel"])
                self.masks.follow_weights()  # before Lightning moves them to the device whole
            if isinstance(strategy, FSDP2Strategy):
                strategy.new_keeper = self.store_on(strategy.root_device).keeper

    @property
    def _shards(self) -> bool:
        return isinstance(self.trainer.strategy, ModelParallelStrategy)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        return self.recipe.optimizers(self.network, self.learning_rate, planned_steps(self.trainer))

    def on_fit_start(self) -> None:
        self.train()  # from_pretrained gives eval mode, and Lightning keeps the mode it finds

    def on_train_start(self) -> None:
        self.stepper.begin(self.trainer)
        self.frozen.note_start(self)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        return self.stepper.take(self, self.network, batch, batch_idx)

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: torch.optim.Optimizer) -> None:
        if not self.stepper.takes_gradients:  # Lightning calls this after training_step
            optimizer.zero_grad()

    def on_validation_epoch_start(self) -> None:
        if self._shards:  # processes may run the network unequally often
            self._validating.enter_context(self.store_on(self.trainer.strategy.root_device).whole())

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._scorer = self._scorer or Scorer(self.task_for(batch), self.device, processes=processes_of(self.trainer))
        loader = self.trainer.test_dataloaders if self.trainer.testing else self.trainer.val_dataloaders
        batch = without_repeats(loader, batch, batch_idx)
        if batch is not None:
            self._scorer.update(self.network, batch)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self.validation_step(batch, batch_idx)

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Any:
        return call(self.network, batch)

    def on_validation_epoch_end(self) -> None:
        self._validating.close()
        self._log_scores("validation")

    def on_test_epoch_end(self) -> None:
        self._log_scores("test")

    def on_train_end(self) -> None:
        check_finite(self.trainer)
        self.head_is_random = False

    def on_fit_end(self) -> None:
        self.stepper.forget_secret()
        self.frozen.follow(None)
        self.detach_finetune()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["prunelab"] = {
            "attached": self._attachment.is_attached,
            "extended": isinstance(self.network, Extended) and isinstance(self.finetune, Extension),
            "trains_head": self._attachment.trains_head,
            "narrowed": self.frozen.narrowed,
            "settings": self._training_settings(),
        }
        checkpoint["prunelab"] |= self.stepper.state_dict()
        self.frozen.leave_out(self, checkpoint)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = migrated_module_state(checkpoint.get("prunelab", {}), self._own_rate)
        if self._trainer is not None and self.trainer.state.fn == TrainerFn.FITTING:
            self.learning_rate = saved.get("default_rate", self.learning_rate)
            check_unchanged("model", self._training_settings(), saved.get("settings", {}))
        self.stepper.load_state_dict(saved)
        if not saved["trains_head"] and new_head(self.network):
            self.detach_finetune()  # the optimizer's state has no place for the head
            self._attachment.trains_head = False
        frozen = frozen_of(checkpoint)
        if frozen and self.frozen.file is None:  # in a fit, the stages have brought them
            file = find_frozen(frozen, self._trainer and self.trainer.ckpt_path)
            self.detach_finetune()
            load_weights(base_of(self.network), file)
        self.frozen.narrowed = saved["narrowed"]
        if saved.get("attached") or saved.get("extended"):
            self._attach()
        else:
            self.detach_finetune()
        if frozen:
            fill_in(self, checkpoint)

    def keep_teacher(self) -> None:
        if self.recipe.distillation:
            self.recipe.dense_copy(self.network)

    def check_labels(self) -> None:
        if self._labels is not None:
            raise InputError("model.labels is set, but it needs a Hugging Face model and prunelab's labelled data.")

    def check_fit_settings(self) -> None:
        check_trainer(self.trainer, self.finetune, self.recipe.privacy)
        self.check_labels()
        if self.trainer.max_steps != 0:
            check_half_precision(self.recipe.optimizer, self.network, self.finetune, self.trainer.precision)
        if isinstance(self.network, Extended) and self.trainer.max_steps and self.network.extension != self.finetune:
            raise InputError(
                f"model.network was trained with {self.network.extension}, which is part of it now. "
                "Give model.finetune the same settings to train that further."
            )

    def _training_settings(self) -> dict[str, Any]:
        privacy = self.recipe.privacy and repr(replace(self.recipe.privacy, seed=None))
        return {"learning_rate": self.learning_rate, "finetune": type(self.finetune).__name__, "privacy": privacy}

    def task_for(self, batch: Any) -> Task:
        self.task = self.task or infer_task(base_of(self.network), self.tokenizer, batch)
        return self.task

    def _attach(self) -> None:
        if not self._attachment.is_attached:
            self.network = self._attachment.attach(self.network, self.finetune, self.masks, self.tokenizer)
            recompute_blocks(base_of(self.network), self.recipe.recompute_every)
        if self.frozen.narrowed:
            narrow_frozen(self.network, self.source_dtype, self.offload == "disk")

    def unshard(self) -> None:
        """Each process gets the whole network back, in main memory or on disk."""
        unshard(self.network, self.store_on(torch.device("cpu")).keeper())
        self.masks.follow_weights()

    def detach_finetune(self) -> None:
        """Give the network back its own structure and parameter names."""
        if not self._attachment.is_attached:
            return
        self.unshard()
        if self.frozen.narrowed:
            widen_frozen(self.network, self.offload == "disk")
        with spilling(self.offload == "disk"):
            self._attachment.detach(self.network, self.finetune)

    def _log_scores(self, split: str) -> None:
        if self._scorer is not None:
            for name, value in self._scorer.compute().items():
                if name != "count":
                    self.log(f"{split}/{name}", value, prog_bar=name == "loss", sync_dist=True)
        self._scorer = None
