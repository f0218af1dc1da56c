"""Score a run's model as it goes, and keep the figures in its result."""

import math
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from prunelab.compat.lightning import isolate_rng, steps_so_far
from prunelab.core.errors import InputError
from prunelab.core.notes import note
from prunelab.data.chat import ChatData
from prunelab.data.contents import contents_of
from prunelab.data.seq2seq import Seq2SeqData
from prunelab.evaluation.continuations import OPENINGS, QUESTIONS, SENTENCES, continuations
from prunelab.evaluation.scoring import check_fit, score
from prunelab.evaluation.window_losses import WindowLosses
from prunelab.export.loading import load
from prunelab.export.to_onnx import OnnxNetwork
from prunelab.models.batches import first_samples
from prunelab.models.store import WeightStore
from prunelab.models.unchanged import sample_digest
from prunelab.pipeline.evaluation import Evaluation
from prunelab.pipeline.first_model import open_first_model
from prunelab.runs.folder import RunFolder
from prunelab.runs.result import TASKS, Figures, Origin, is_count
from prunelab.training.checks import diverged
from prunelab.training.logging import log_figures
from prunelab.training.module import PrunableModule

_NOISE = 1e-3  # of the loss, as rounding the weights can move it
_DIVERGED = 10  # times the loss before training


class Scores:
    """A figure that an earlier attempt at the run has recorded isn't measured again."""

    def __init__(self, evaluation: Evaluation, module: PrunableModule, data: Any, folder: RunFolder) -> None:
        self.evaluation, self._module, self._data, self._folder = evaluation, module, data, folder
        self._result = folder.result

    @property
    def start_name(self) -> str:
        return "start" if self._result.starts_pruned else "dense"

    def score_start(self) -> None:
        result, evaluation = self._result, self.evaluation
        if not evaluation.enabled:
            return
        result.protocol["max_samples"] = evaluation.max_samples
        if evaluation.suite:
            result.protocol["tasks"] = evaluation.suite.protocol
        if evaluation.datasets:
            result.protocol["datasets"] = evaluation.datasets_protocol(result.protocol)
        if result.origin and result.starts_pruned and "start" not in result.metrics:
            self._score_first_model(result.origin)
        self.record(self.start_name)
        self._continue_prompts(self.start_name)

    def score_final(self, known: Figures, after_training: bool) -> Figures:
        """`known` has the test figures of these very weights, if they have been measured."""
        if not self.evaluation.enabled:
            return {}
        final = self.record("final", known, after_training=after_training)
        self.record("validation", split="validation")
        self._continue_prompts("final")
        return final

    def score_gguf(self, file: Path) -> None:
        """Its weights are rounded once more, so the final figures don't hold for it."""
        module, trainer = self._module, self._module.trainer
        is_offloaded = module.store_on(trainer.strategy.root_device).by_blocks
        if self.evaluation.enabled and trainer.world_size == 1 and not is_offloaded:
            with isolate_rng(), suppress(InputError):  # transformers can't read every file that llama.cpp can
                rounded = PrunableModule(load(file), task=module.task)
                rounded.tokenizer = module.tokenizer
                self.record("gguf", module=rounded)

    def score_onnx(self, file: Path) -> None:
        """The int8 file itself, in onnxruntime. With several processes, the metrics would wait for the others."""
        module, trainer = self._module, self._module.trainer
        if not self.evaluation.enabled or trainer.world_size > 1:
            return
        with self._folder.phase("evaluate"), isolate_rng():
            batches = iter(self.evaluation.batches(trainer, module, self._data, "test"))
            first = next(batches, None)
            if first is not None:
                store = WeightStore(OnnxNetwork(file, module.network), torch.device("cpu"))
                figures = score(store, module.task_for(first), chain([first], batches))
                self._result.metrics["onnx_int8"] = figures
                self.log("onnx_int8", figures)

    def record(self, name: str, known: Figures | None = None, **how: Any) -> Figures:
        """Put figures in the result's metrics under a name, and log them. `how` is for `measure`."""
        metrics = self._result.metrics
        figures = metrics.get(name) or known or self.measure(name, **how)
        if figures:
            metrics[name] = figures
            self.log(name, figures)
        return figures

    def log(self, prefix: str, figures: Figures) -> None:
        log_figures(self._module.trainer, {f"{prefix}/{key}": v for key, v in figures.items() if not is_count(key)})

    def measure(
        self, name: str, *, split: str = "test", module: PrunableModule | None = None, after_training: bool = False
    ) -> Figures:
        """Of the run's model, or of another `module`. Empty if nothing is evaluated."""
        evaluation, trainer, module = self.evaluation, self._module.trainer, module or self._module
        if not evaluation.enabled:
            return {}
        compares = evaluation.kl_divergence and name not in ("dense", "start")
        dense = self._module.recipe.dense_copy(module.network) if compares else None
        # Training that is done again may end in other weights, and sums over two models mustn't be mixed.
        progress = self._folder.scoring / f"{name}-{sample_digest(module.network)}"
        with self._folder.phase("evaluate"):
            batches = evaluation.batches(trainer, self._module, self._data, split)
            windows = defaultdict[str, WindowLosses](WindowLosses)
            own_windows = windows[split] if split == "test" else None
            figures = evaluation.score(module, batches, trainer, name, dense, own_windows, progress / split)
            if figures is None:
                note(f"The data has no {split} split, so metrics.{name} is missing")
                return {}
            self._check_sound(name, figures, after_training)
            if split == "test":
                figures |= evaluation.score_datasets(module, self._data, trainer, dense, windows, progress / "datasets")
                if (module is self._module or name == "dense") and not self._module.recipe.privacy:
                    self._keep_windows(windows, is_dense=name == "dense", is_own=module is self._module)
                return figures | evaluation.score_tasks(module, trainer, progress / "tasks")
        final = self._result.metrics.get("final", {})  # the same model, and a sweep reads its figures here
        return figures | {key: value for key, value in final.items() if key.startswith(TASKS)}

    def _keep_windows(self, windows: Mapping[str, WindowLosses], is_dense: bool, is_own: bool) -> None:
        prefixes = ["dense/"] * is_dense + [""] * is_own
        found = {prefix + key: dict(each) for prefix in prefixes for key, each in windows.items() if each}
        self._result.window_losses = (self._result.window_losses or {}) | found or None

    def _check_sound(self, name: str, figures: Figures, after_training: bool) -> None:
        finding = f"The loss of the {name.replace('validation', 'final')} model is {figures['loss']:.4g}"
        is_finite = all(math.isfinite(figures.get(key, 0)) for key in ("loss", "perplexity"))
        earlier = [self._result.metrics.get(each) for each in ("dense", "start", "pruned")]
        losses = [abs(each["loss"]) for each in (*earlier, *(stage.metrics for stage in self._result.stages)) if each]
        has_risen = after_training and losses and figures["loss"] > _DIVERGED * max(1, *losses)
        steps = steps_so_far(self._module.trainer)
        if has_risen or (steps and not is_finite):
            raise diverged(f"Training diverged. {finding} after step {steps}")
        if not is_finite:
            raise FloatingPointError(f"{finding}. If the network overflows in float16, set model.dtype=float32.")

    def _score_first_model(self, origin: Origin) -> None:
        """This run's model is pruned already, so `dense` is the one that the first run began with."""
        module, trainer = self._module, self._module.trainer
        try:
            with isolate_rng():
                first = open_first_model(origin, module)
                for batch in first_samples(self.evaluation.batches(trainer, module, self._data, "test"), 1):
                    check_fit(first.store_on(trainer.strategy.root_device), module.task_for(batch), batch)
        except InputError as error:
            note(f"The first, dense model wasn't scored, so metrics.dense is missing: {error}")
            return
        self.record("dense", module=first)

    def _continue_prompts(self, name: str) -> None:
        module, result, data, count = self._module, self._result, self._data, self.evaluation.continuations
        network, store = module.network, module.store_on(module.trainer.strategy.root_device)
        writes = hasattr(network, "generate") and getattr(network, "main_input_name", None) == "input_ids"
        # An offloaded model would be read again for each token, and a private run's might quote its data.
        if not (count and writes and contents_of(data)) or store.by_blocks or module.recipe.privacy:
            return
        chats, pairs = isinstance(data, ChatData), isinstance(data, Seq2SeqData)
        prompts = self.evaluation.prompts or list(QUESTIONS if chats else SENTENCES if pairs else OPENINGS)[:count]
        if result.continuations is None or result.continuations.get("prompts") != prompts:
            result.continuations = {"prompts": prompts}
        if name not in result.continuations:
            with self._folder.phase("evaluate"), isolate_rng():
                given = [data.prefix + prompt for prompt in prompts] if pairs else prompts
                result.continuations[name] = continuations(store, module.tokenizer, given, chats)


def note_if_worse(before: Figures, after: Figures) -> None:
    if before and after and after["loss"] - before["loss"] > _NOISE * abs(before["loss"]):
        note(
            f"Fine-tuning made the model worse: its test loss rose from {before['loss']:.4g} to "
            f"{after['loss']:.4g}. Try another model.learning_rate, or more steps",
        )
