"""One run, from its checks to its export."""

import shutil
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.trainer.states import TrainerFn

from prunelab.compat.lightning import attach, run_in_processes
from prunelab.core.errors import InputError
from prunelab.core.secrets import redacted
from prunelab.data.contents import contents_of
from prunelab.evaluation.sentences import Imitation
from prunelab.export.formats import PATHS
from prunelab.finetune.extension import Extension
from prunelab.pipeline.evaluation import Evaluation
from prunelab.pipeline.export import Export
from prunelab.pipeline.progression import Progression
from prunelab.pipeline.scores import Scores
from prunelab.pipeline.start import describe_calibration, describe_origin, describe_run
from prunelab.pipeline.trainings import Training
from prunelab.runs.folder import RunFolder
from prunelab.stages.cutting import Cutting
from prunelab.stages.inherited_rounding import is_rounded_without_masks
from prunelab.stages.runner import Runner
from prunelab.stages.stage_list import StageList
from prunelab.training.data_parallel import processes_of
from prunelab.training.logging import log_figures, publish_sparsity
from prunelab.training.module import PrunableModule
from prunelab.training.private_run import owner_only, remove_secrets, withhold_figures
from prunelab.training.staging import checked_runner


@dataclass(eq=False, kw_only=True)
class Run:
    """Attributes:
    config: Every setting, with any secrets redacted.
    trainer: Has the run's device, processes, data and loggers. It never fits.
    trainings: For the index of each Train.
    shared: The folder in which runs share their work, if they do.
    """

    folder: RunFolder
    config: dict[str, Any]
    stages: StageList
    data: Any
    trainer: Trainer
    trainings: dict[int, Training]
    evaluation: Evaluation
    export: Export
    make_loggers: Callable[[], list[Logger]]
    shared: Path | None

    @property
    def needs_labels(self) -> bool:
        """Pruning alone needs inputs, and no task."""
        return self.evaluation.enabled or self.trainer.max_steps != 0 or bool(self._methods_with_loss)

    @property
    def _methods_with_loss(self) -> list[str]:
        methods = (stage.settings.method for stage in self.stages if hasattr(stage, "settings"))
        return [type(method).__name__ for method in methods if method.uses_loss]

    def fit_module(self, module: PrunableModule) -> None:
        """Tell a new module what the run will ask of it, before the data is encoded for it."""
        module.needs_labels = self.needs_labels
        teaches = any(training.stage.teaching for training in self.trainings.values())
        module.keeps_dense = teaches or (self.evaluation.enabled and self.evaluation.kl_divergence)
        if self.stages.is_explicit and self.trainings:
            self.trainings[self.stages.last_train].set_up(module)  # whose prompts take up some of the context
            module.recipe.distillation = None

    def execute(self, module: PrunableModule) -> None:
        self.fit_module(module)
        attach(self.trainer, module, self.data)
        with owner_only() if module.recipe.privacy else nullcontext():
            run_in_processes(self.trainer, partial(self._execute, module))
        for training in self.trainings.values() if module.recipe.privacy and self.folder.writes else ():
            remove_secrets(self.folder.own_checkpoints(training.checkpoints or self.folder.checkpoints))

    def _execute(self, module: PrunableModule) -> None:
        result, scores = self.folder.result, Scores(self.evaluation, module, self.data, self.folder)
        runner = self._check(module)
        progression = Progression(self.folder, runner, module, self.trainings, scores, self.export)
        self._claim(module)
        try:
            describe_calibration(result, runner.context, self.stages)
            progression.run(self.shared)
            self._finish(module, runner, progression, scores)
        except BaseException as error:
            is_stopped = isinstance(error, KeyboardInterrupt | SystemExit)
            result.status = "interrupted" if is_stopped else "failed"
            result.error = None if is_stopped else redacted(f"{type(error).__name__}: {error}")
            with suppress(OSError):  # on a full disk, the first error is the one to show
                self.folder.save()
            raise
        self.data.teardown(stage=TrainerFn.FITTING)
        result.status = "complete"
        self.folder.enter("done")
        if self.folder.writes:
            shutil.rmtree(self.folder.scoring, ignore_errors=True)
        if not self.export.keeps_weights:
            self.folder.remove_checkpoints(each.checkpoints for each in self.trainings.values() if each.checkpoints)
        seconds = {f"seconds/{name}": value for name, value in result.seconds.items()}
        log_figures(self.trainer, seconds | {"peak_memory_bytes": result.peak_memory_bytes})

    def _check(self, module: PrunableModule) -> Runner:
        """Refuse what the model and the data rule out. Changes no weight, and writes nothing."""
        result = self.folder.result
        module.check_labels()
        self._refuse_unlabelled()
        if isinstance(module.task, Imitation):
            self._check_imitation()
        describe_origin(result, self.config, self.stages, module)
        self.evaluation.spreads_samples = result.rules.spreads_samples
        runner = checked_runner(
            self.trainer,
            self.stages,
            seconds=result.seconds,
            first_parameters=result.origin["parameters"] if result.origin and self.stages.is_explicit else 0,
            head_is_random=module.head_is_random and result.rules.refuses_random_heads,
            stored_width=self.export.dtype_for(module).itemsize,
            check_plan=self.export.formats.fault_in_plan,
        )
        if result.origin and result.starts_pruned and not is_rounded_without_masks(self.stages.sections.lineage):
            runner.context.inherit_rounded_zeros(result.origin.get("rounded_zeros", 0))
        for training in self.trainings.values():
            training.check(module, runner)
        self.evaluation.check(module, self.data)
        self.export.check(module)
        self.export.check_stages(module, runner)
        self.export.count_macs(module, result, "start")
        describe_run(result, self.config, module)
        if any(isinstance(stage, Cutting) and stage.cuts_vocabulary for stage in self.stages):
            result.protocol["cuts_vocabulary"] = True
        return runner

    def _refuse_unlabelled(self) -> None:
        contents = contents_of(self.data)
        if contents is None:
            return
        if any(not (each.stage.is_idle or each.stage.teaching) for each in self.trainings.values()):
            advice = "To learn from the dense model, set model.distillation. To only prune, set trainer.max_steps=0."
            contents.refuse_unlabelled(["train", "replay"], advice)
        for method in self._methods_with_loss:
            calibration = "calibration" if "calibration" in contents.splits else "train"
            contents.refuse_unlabelled([calibration], f"{method} goes by the loss, so it needs them.")

    def _check_imitation(self) -> None:
        if self.evaluation.kl_divergence:
            raise InputError(
                "evaluate.kl_divergence is for class scores. SentenceData reports `agreement`, so leave it out."
            )
        if any(isinstance(each.stage.finetune, Extension) for each in self.trainings.values()):
            raise InputError(
                "sentence-transformers couldn't open a model with adapters or prompts. Fine-tune with LoRA."
            )
        for settings in (stage.settings for stage in self.stages if hasattr(stage, "settings")):
            if settings.method.uses_loss and settings.needs.from_calibration:
                raise InputError(
                    f"{type(settings.method).__name__} goes by the loss's gradient, which is zero for a model that is "
                    "compared with itself. Use another method."
                )

    def _claim(self, module: PrunableModule) -> None:
        """Only now, so that a refused run leaves no folder and starts no W&B run."""
        loggers = self.make_loggers()
        if module.recipe.privacy:
            withhold_figures(loggers)
        self.folder.claim(yaml.safe_dump(self.config, sort_keys=False, allow_unicode=True))
        self.trainer.loggers = loggers
        for logger in loggers:
            logger.log_hyperparams(self.config)

    def _finish(self, module: PrunableModule, runner: Runner, progression: Progression, scores: Scores) -> None:
        result = self.folder.result
        with self.folder.phase("export"):
            is_rounded = self.export.round(module)
            ends_trained = bool(result.stages and result.stages[-1].steps)
            if ends_trained:
                self.export.check_trained(module, result)
            publish_sparsity(self.trainer, runner, result)
            self.export.count_macs(module, result, "final")
            known = {} if is_rounded or ends_trained else progression.latest_figures()
            progression.results.finish(scores.score_final(known, after_training=ends_trained))
            if self.trainer.is_global_zero and self.export.keeps_weights:
                self.export.write(module, self.folder, runner.untouched())
                if "gguf" in self.export.formats.names:
                    scores.score_gguf(self.folder.path / PATHS["gguf"])
                if "onnx_int8" in self.export.formats.names:
                    scores.score_onnx(self.folder.path / PATHS["onnx_int8"])
            processes_of(self.trainer).wait()  # a launcher may end a job soon after its first task ends
