"""Score the dense, the pruned and the final model."""

import math
from collections.abc import Iterable, Sized
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import nn
from torch.utils.data import DistributedSampler

from prunelab.callbacks.base import PipelineCallback, began_earlier, in_stage, prunable, result_of
from prunelab.compat.lightning import datamodule_of, isolate_rng
from prunelab.core.errors import InputError, check_at_least
from prunelab.core.notes import note
from prunelab.core.progress import progress_bar
from prunelab.data.chat import ChatData
from prunelab.data.contents import contents_of
from prunelab.data.seq2seq import Seq2SeqData
from prunelab.evaluation.continuations import OPENINGS, QUESTIONS, SENTENCES, continuations
from prunelab.evaluation.scoring import check_fit, score
from prunelab.evaluation.zero_shot import Suite
from prunelab.export.loading import load
from prunelab.models.batches import first_samples
from prunelab.runs.result import TASKS, Figures, Origin
from prunelab.training.checks import diverged
from prunelab.training.data_parallel import processes_of
from prunelab.training.first_model import open_first_model
from prunelab.training.loaders import sampled, transferred
from prunelab.training.logging import log_figures, shows_progress
from prunelab.training.module import PrunableModule

_LOADERS = {"test": "test_dataloader", "validation": "val_dataloader"}
_NOISE = 1e-3  # of the loss, as rounding the weights can move it
_DIVERGED = 10  # times the loss before training


@dataclass(eq=False)
class EvaluationCallback(PipelineCallback):
    """Score the test split before pruning, right after it and at the end, and the validation split at the end.

    Args:
        enabled: Whether to score anything, during fine-tuning included.
        max_samples: Score only the first windows of a text, or a fixed sample of all of a split's examples.
        stride: Tokens between the starts of windows. By default they don't overlap.
        kl_divergence: Also report KL(dense ‖ pruned), for which a copy of the dense model is kept and run.
        tasks: Zero-shot tasks to score each model on too, by lm-eval's names, such as [lambada_openai, piqa].
        task_path: A folder of lm-eval task files of your own.
        task_samples: Score only the first examples of each task.
        continuations: How many neutral prompts the report shows continued, by the dense model and the final one.
        prompts: Your own, in place of those. The report quotes them.
    """

    enabled: bool = True
    max_samples: int | None = None
    stride: int | None = None
    kl_divergence: bool = False
    tasks: list[str] | None = None
    task_path: str | None = None
    task_samples: int | None = None
    continuations: int = 3
    prompts: list[str] | None = None

    def __post_init__(self) -> None:
        check_at_least("evaluate.max_samples", self.max_samples, 1)
        check_at_least("evaluate.stride", self.stride, 1)
        check_at_least("evaluate.task_samples", self.task_samples, 1)
        check_at_least("evaluate.continuations", self.continuations, 0)
        if self.continuations > len(OPENINGS) and not self.prompts:
            note(f"There are {len(OPENINGS)} neutral prompts. For more continuations, set evaluate.prompts")
        if self.prompts and not (self.continuations and self.enabled):
            raise InputError("evaluate.prompts is set, but evaluate.continuations is 0 or nothing is evaluated.")
        if not self.tasks and (self.task_path or self.task_samples):
            raise InputError(
                "evaluate.task_path or task_samples is set, but evaluate.tasks isn't. Name the tasks there."
            )
        if self.tasks and not self.enabled:
            raise InputError("evaluate.tasks is set, but evaluate.enabled is false. Leave one of them out.")
        self.suite = Suite(self.tasks, self.task_path, self.task_samples) if self.tasks else None
        self._current: Figures | None = None  # the test figures of the weights as they are now

    def limit(self, data: Any) -> None:
        """Apply `stride` and `max_samples` to a data module."""
        if contents := contents_of(data):
            contents.limit_evaluation(self.stride, self.max_samples)
        elif self.stride is not None:
            raise InputError(f"evaluate.stride is {self.stride}, but only TextData has windows. Leave it out.")

    def batches(self, trainer: Trainer, module: LightningModule, data: Any, split: str) -> Iterable[Any]:
        """A split's batches. Empty if the data module has no such split."""
        if not is_overridden(_LOADERS[split], data):
            return []
        loader = getattr(data, _LOADERS[split])()
        if contents_of(data):
            return transferred(trainer, module, data, loader)
        loader = loader if began_earlier(trainer) else sampled(loader, self.max_samples)
        return first_samples(transferred(trainer, module, data, loader), self.max_samples)

    def score(
        self,
        module: PrunableModule,
        batches: Iterable[Any],
        trainer: Trainer,
        title: str,
        dense: nn.Module | None = None,
    ) -> Figures | None:
        """The figures over some batches, or None if there are none."""
        # Loaders draw random numbers, and a resumed run skips finished evaluations.
        with isolate_rng():
            if (first := next(remaining := iter(batches), None)) is None:
                return None
            total = len(batches) if isinstance(batches, Sized) else None
            bar = partial(progress_bar, f"Evaluating {title}", total=total, shown=shows_progress(trainer))
            store = module.store_on(trainer.strategy.root_device)
            return score(store, module.task_for(first), chain([first], remaining), dense, processes_of(trainer), bar)

    def check_run(self, trainer: Trainer) -> None:
        data = datamodule_of(trainer)
        if not self.enabled:
            return
        if self.suite:
            self.suite.check(prunable(trainer).network, prunable(trainer).tokenizer)
        if not is_overridden("test_dataloader", data):
            raise InputError(
                f"{type(data).__name__} has no test_dataloader to evaluate on. Add one, or set evaluate.enabled=false."
            )
        data.setup("test")
        if contents_of(data):
            data.val_dataloader()  # which calibration may have used up
        if isinstance(getattr(data.test_dataloader(), "sampler", None), DistributedSampler):
            raise InputError(
                "test_dataloader has a DistributedSampler, but prunelab shares out its batches. Remove it."
            )

    def on_dense_model(self, trainer: Trainer) -> None:
        if self.enabled:
            result = result_of(trainer)
            result.protocol["max_samples"] = self.max_samples
            if self.suite:
                result.protocol["tasks"] = self.suite.protocol
            if self.kl_divergence:
                prunable(trainer).recipe.dense_copy(prunable(trainer).network)
            stage = "start" if result.starts_pruned else "dense"
            if result.origin and stage == "start" and "start" not in result.metrics:
                self._evaluate_first_model(trainer, result.origin)
            self._evaluate(trainer, stage, "test")
            self._continue_prompts(trainer, stage)

    def _evaluate_first_model(self, trainer: Trainer, origin: Origin) -> None:
        """This run's model is pruned already, so `dense` is the one that the first run began with."""
        module = prunable(trainer)
        try:
            with isolate_rng():
                first = open_first_model(origin, module)
                for batch in first_samples(self.batches(trainer, module, datamodule_of(trainer), "test"), 1):
                    check_fit(first.store_on(trainer.strategy.root_device), module.task_for(batch), batch)
        except InputError as error:
            note(f"The first, dense model wasn't scored, so metrics.dense is missing: {error}")
            return
        self._evaluate(trainer, "dense", "test", first)

    def score_gguf(self, trainer: Trainer, file: Path) -> None:
        """Its weights are rounded once more, so the final figures don't hold for it."""
        module = prunable(trainer)
        if self.enabled and trainer.world_size == 1 and not module.store_on(trainer.strategy.root_device).by_blocks:
            with isolate_rng(), suppress(InputError):  # transformers can't read every file that llama.cpp can
                rounded = PrunableModule(load(file), task=module.task)
                rounded.tokenizer = module.tokenizer
                self._evaluate(trainer, "gguf", "test", rounded)

    def on_shrunk(self, trainer: Trainer) -> None:
        if self.enabled:
            self._evaluate(trainer, "shrunk", "test")

    def on_target_reached(self, trainer: Trainer) -> None:
        if self.enabled:
            self._current = self._evaluate(trainer, "pruned", "test")

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._current = None

    def on_final_model(self, trainer: Trainer, rounded: bool) -> None:
        if not self.enabled:
            return
        if self._current is not None and not rounded and trainer.global_step == 0:
            result_of(trainer).metrics["final"] = self._current
        final, pruned = self._evaluate(trainer, "final", "test"), result_of(trainer).metrics.get("pruned")
        if trainer.global_step and final and pruned and final["loss"] - pruned["loss"] > _NOISE * abs(pruned["loss"]):
            note(
                f"Fine-tuning made the model worse: its test loss rose from {pruned['loss']:.4g} to "
                f"{final['loss']:.4g}. Try another model.learning_rate, or more steps",
            )
        self._evaluate(trainer, "validation", "validation")
        self._continue_prompts(trainer, "final")

    def _continue_prompts(self, trainer: Trainer, name: str) -> None:
        module, result, data = prunable(trainer), result_of(trainer), datamodule_of(trainer)
        network, store = module.network, module.store_on(trainer.strategy.root_device)
        writes = hasattr(network, "generate") and getattr(network, "main_input_name", None) == "input_ids"
        # An offloaded model would be read again for each token, and a private run's might quote its data.
        wanted = self.continuations and not store.by_blocks and not module.recipe.privacy and contents_of(data)
        if not (wanted and writes):
            return
        chats, pairs = isinstance(data, ChatData), isinstance(data, Seq2SeqData)
        prompts = self.prompts or list(QUESTIONS if chats else SENTENCES if pairs else OPENINGS)[: self.continuations]
        if (result.continuations or {}).get("prompts") != prompts:
            result.continuations = {"prompts": prompts}
        if result.continuations is not None and name not in result.continuations:
            with in_stage(trainer, "evaluate"), isolate_rng():
                given = [data.prefix + prompt for prompt in prompts] if pairs else prompts
                result.continuations[name] = continuations(store, module.tokenizer, given, chats)

    def score_tasks(self, module: PrunableModule, trainer: Trainer) -> Figures:
        with isolate_rng():
            return (
                self.suite.score(module.store_on(trainer.strategy.root_device), module.tokenizer) if self.suite else {}
            )

    def _evaluate(self, trainer: Trainer, name: str, split: str, other: PrunableModule | None = None) -> Figures | None:
        """Score a split unless an earlier attempt at this run already has, and log the figures."""
        module, metrics = other or prunable(trainer), result_of(trainer).metrics
        if name not in metrics:
            compares = self.kl_divergence and name not in ("dense", "start")
            dense = prunable(trainer).recipe.dense_copy(module.network) if compares else None
            with in_stage(trainer, "evaluate"):
                batches = self.batches(trainer, prunable(trainer), datamodule_of(trainer), split)
                figures = self.score(module, batches, trainer, name, dense)
                if figures is None:
                    note(f"The data has no {split} split, so metrics.{name} is missing")
                    return None
                _check_sound(name, figures, metrics, trainer.global_step)
                if name == "validation":  # the same model, and a sweep reads its figures here
                    metrics[name] = figures | {
                        key: v for key, v in metrics.get("final", {}).items() if key.startswith(TASKS)
                    }
                else:
                    metrics[name] = figures | self.score_tasks(module, trainer)
        log_figures(trainer, {f"{name}/{key}": value for key, value in metrics[name].items() if key != "count"})
        return metrics[name]


def _check_sound(name: str, figures: Figures, earlier: dict[str, Figures], steps: int) -> None:
    finding = f"The loss of the {name.replace('validation', 'final')} model is {figures['loss']:.4g}"
    finite = all(math.isfinite(figures.get(key, 0)) for key in ("loss", "perplexity"))
    before = [abs(earlier[stage]["loss"]) for stage in ("dense", "start", "pruned") if stage in earlier]
    if steps and (not finite or (name == "final" and before and figures["loss"] > _DIVERGED * max(1, *before))):
        raise diverged(f"Training diverged. {finding} after step {steps}")
    if not finite:
        raise FloatingPointError(f"{finding}. If the network overflows in float16, set model.dtype=float32.")
