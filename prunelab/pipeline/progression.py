"""Go through a run's stages, taking from its own folder or from other runs whatever has been done already."""

import hashlib
from contextlib import nullcontext
from pathlib import Path

from prunelab.compat.lightning import count_steps_from, datamodule_of, isolate_rng
from prunelab.core.errors import InputError
from prunelab.core.notes import note
from prunelab.data.contents import contents_of
from prunelab.pipeline.export import Export
from prunelab.pipeline.fingerprints import fingerprints
from prunelab.pipeline.saved_models import SavedModels
from prunelab.pipeline.scores import Scores
from prunelab.pipeline.shared import SharedWork
from prunelab.pipeline.stage_results import StageResults
from prunelab.pipeline.trainings import Training
from prunelab.runs.folder import RunFolder
from prunelab.runs.migrations import migrate_journals
from prunelab.runs.result import Figures
from prunelab.stages.runner import Runner
from prunelab.training.logging import logging_changes, publish_sparsity
from prunelab.training.module import PrunableModule


class Progression:
    """`done` counts stages. The list has two parts: any trainings of the dense model, and the rest."""

    def __init__(
        self,
        folder: RunFolder,
        runner: Runner,
        module: PrunableModule,
        trainings: dict[int, Training],
        scores: Scores,
        export: Export,
    ) -> None:
        self._folder, self._result, self._runner, self._stages = folder, folder.result, runner, runner.stages
        self._module, self._trainer, self._trainings = module, module.trainer, trainings
        self._scores, self._export, self._saved = scores, export, SavedModels(folder, runner)
        self.results = StageResults(folder.result, runner, scores)
        runner.context.fit = self._fit
        runner.journals = folder.journal

        dense = self._stages.first_change
        self._own = {len(self._stages): self._latest_saved(dense, len(self._stages))}
        self._own[dense] = self._latest_saved(0, dense)
        seen = [self._own, [str(each.newest_checkpoint()) for each in trainings.values()], self._result.stage]
        processes = runner.context.processes
        if processes.any(processes.first(seen) != seen):
            raise InputError("The processes see different runs in output_dir. Put it on a disk that all can read.")

    def run(self, shared_folder: Path | None) -> None:
        stages, module = self._stages, self._module
        self._shared = SharedWork(shared_folder or Path(), self._fingerprints() if shared_folder else [], self._result)
        if self._folder.writes:
            migrate_journals(self._folder.journal)
        self._runner.context.processes.wait()
        if module.keeps_dense:
            module.recipe.dense_copy(module.network)
        self._score_start()
        self._advance(stages.first_change)
        if module.keeps_dense and 0 < stages.first_change < len(stages):
            module.recipe.forget_dense()  # the trained one teaches from here on
            module.recipe.dense_copy(module.network)
        self._prepare()
        self._advance(len(stages))
        self._result.steps = sum(stage.steps for stage in self._result.stages)

    def latest_figures(self) -> Figures:
        if self._scores.evaluation.kl_divergence and not self._stages:
            return self._result.metrics.get("pruned", {})
        return self.results.figures_before(len(self._stages))

    def _score_start(self) -> None:
        with self._shared.turn(0):
            if not self._result.metrics and self._shared.has(0):
                self._shared.take(0)
                self._result.reused = ["dense"]
            self._scores.score_start()
            self._shared.give(0)
        if self._stages.first_change == len(self._stages):  # nothing is pruned, and reports still want that figure
            is_same = not self._scores.evaluation.kl_divergence
            self._scores.record("pruned", self.results.figures_before(0) if is_same else None)

    def _prepare(self) -> None:
        runner, end = self._runner, len(self._stages)
        first = max(self._own[end], *(done for done in range(end + 1) if self._shared.has(done)), 0)
        if not runner.preparing(first):
            return
        with self._folder.phase("prune"), isolate_rng(), self._shared.notes_of(runner.preparing(first)[0] + 1):
            runner.prepare(first)
        for index in range(first, end):
            if self._result.stages[index].parameters is None:
                self._result.stages[index].seconds += runner.seconds[index]

    def _advance(self, end: int) -> None:
        runner = self._runner
        while runner.done < end:
            with self._shared.turn(runner.done + 1):
                if not self._restore(end):
                    self._run_next()
                if runner.is_restorable:
                    self._shared.give(runner.done, self._saved.file(runner.done))
            self._folder.save()

    def _run_next(self) -> None:
        runner, result, index = self._runner, self._result, self._runner.done
        training = self._trainings.get(index)
        if training:
            with isolate_rng():
                runner.run_next()
        else:
            with self._folder.phase("prune"), isolate_rng(), logging_changes(self._trainer, runner, result):
                runner.run_next()
        calibration = result.protocol.get("calibration", {})
        calibration["precision"] = "bf16" if runner.context.bf16 else calibration.get("precision", "fp32")
        self.results.enter(steps=training.trainer.global_step if training else 0)
        is_last = runner.done == len(self._stages)
        if training and (not is_last or self._shared.shares(runner.done)):
            self._export.check_trained(self._module, result)
        # A last Train has its checkpoints, and any other stage its journal.
        if not is_last or (self._export.keeps_weights and (not training or self._shared.shares(runner.done))):
            with self._folder.phase("prune") if not training else nullcontext():
                self._folder.save()
                self._saved.save()
                self._saved.tidy()
        self.results.score()

    def _fit(self, index: int) -> None:
        self._trainings[index].fit(
            self._module,
            self._saved,
            score_pruned=lambda: self._scores.record("pruned"),
            before_merging=lambda: self._export.remember_outputs(self._module),
        )

    def _restore(self, end: int) -> bool:
        """Skip to the latest model up to `end` that this run or another has saved. False if there is none ahead."""
        runner = self._runner
        own = self._own[end]
        done = max(own, self._take_shared(max(own, runner.done), end))
        if done <= runner.done:
            return False
        state = self._trainings[done].whole_state() if done in self._trainings else None
        with isolate_rng():
            if state:
                runner.restore(state, done)  # Lightning brings the weights
            else:
                self._saved.restore(done)
        count_steps_from(self._trainer, sum(stage.steps for stage in self._result.stages[:done]))
        for index in range(done if state else done - 1):
            self.results.publish(index)
        if not state:
            publish_sparsity(self._trainer, runner, self._result)
            self.results.score()
        return True

    def _take_shared(self, after: int, end: int) -> int:
        for done in range(end, after, -1):
            if self._shared.has(done):
                self._shared.take(done)
                self._folder.save()  # first, so that no model is ever there without its figures
                self._shared.take_model(done, self._saved.file(done))
                if self._saved.is_intact(done):
                    is_pruned = done >= self._stages.last_train > self._stages.first_change
                    self._result.reused = [*(self._result.reused or ()), *["pruned"] * is_pruned] or None
                    return done
                self._shared.discard(done)
        return 0

    def _latest_saved(self, start: int, end: int) -> int:
        """The most stages, above `start` and up to `end`, that earlier attempts at this run have done. Else 0."""
        for done in range(end, start, -1):
            training = self._trainings.get(done)
            if (training and training.whole_state()) or self._saved.is_intact(done):
                return done
            if training and training.frozen():
                file = self._saved.file(done)
                note(f"The checkpoint's frozen weights were in {file}, so the model was pruned again to get them")
        return 0

    def _fingerprints(self) -> list[str]:
        """Of as much of the run as another could use."""
        stages, result, module = self._stages, self._result, self._module
        contents = contents_of(datamodule_of(self._trainer))
        scored = contents.scored_indices("test") if contents and self._scores.evaluation.enabled else []
        circumstances = [
            self._trainer.strategy.root_device.type,
            module.needs_labels,
            [result.protocol.get(key) for key in ("window", "training_samples")],
            hashlib.sha256(repr(list(scored)).encode()).hexdigest(),  # calibration may have used some
            "gguf" in self._export.formats.names and any(hasattr(stage, "kinds") for stage in stages),
        ]
        # A named model's figures on prunelab's own data owe nothing to the seed.
        is_fixed = "model.network" in result.inputs and contents is not None
        width = self._runner.context.stored_width
        chain = fingerprints(result, stages, circumstances, dense_needs_seed=not is_fixed, stored_width=width)
        for index, stage in enumerate(stages):
            training = self._trainings.get(index)
            is_private = training is not None and module.recipe.privacy is not None
            is_last_fit = training is not None and index == len(stages) - 1
            is_unneeded = is_last_fit and (not stages.is_explicit or self._trainings[index].stage.adds_modules)
            if stage is stages.steered or is_private or is_unneeded:
                return chain[: index + 1]
        return chain
