"""The `stages` of a run's result."""

from dataclasses import replace
from itertools import zip_longest

from prunelab.pipeline.scores import Scores, note_if_worse
from prunelab.pruning.report import StageReport
from prunelab.runs.result import Figures, RunResult
from prunelab.stages.cutting import Cutting
from prunelab.stages.description import settings_of
from prunelab.stages.lineage import size_of_model
from prunelab.stages.prune import Prune
from prunelab.stages.runner import Runner

_NOT_A_STAGES_OWN = ("evaluate", "export", "paused")


class StageResults:
    """Each stage has its entry from the start, and gets its figures once it has run."""

    def __init__(self, result: RunResult, runner: Runner, scores: Scores) -> None:
        self._result, self._runner, self._stages, self._scores = result, runner, runner.stages, scores
        recorded, result.stages = result.stages, []
        for stage, entry in zip_longest(runner.stages, recorded[: len(runner.stages)]):
            entry = entry if entry and entry.name == stage.name else StageReport(name=stage.name, title="")
            result.stages.append(replace(entry, title=stage.title, settings=settings_of(stage)))
        result.start = result.start or size_of_model(runner.context)

    def enter(self, steps: int) -> None:
        """The stage that has just run. Its time includes that of earlier attempts at the run."""
        index, entries = self._runner.done - 1, self._result.stages
        work = sum(seconds for name, seconds in self._result.seconds.items() if name not in _NOT_A_STAGES_OWN)
        others = sum(entry.seconds for entry in entries) - entries[index].seconds
        entries[index] = replace(self._runner.report(), seconds=max(0.0, work - others), steps=steps)
        has_new_teacher = index == self._stages.first_change and self._scores.evaluation.kl_divergence
        if self._runner.context.unchanged and not has_new_teacher:
            entries[index].metrics = self.figures_before(index)

    def score(self) -> None:
        """Score the model after the latest stage, unless that is known or the final scoring will do it."""
        index = self._runner.done - 1
        entry, names = self._result.stages[index], self._names(index)
        if not entry.metrics and (names or self._runner.done < len(self._stages)):
            known = next((self._result.metrics[name] for name in names if name in self._result.metrics), None)
            title = names[-1] if names and not self._stages.is_explicit else self._stages.labels[index]
            entry.metrics = known or self._scores.measure(title, after_training=self._stages[index].trains)
        self.publish(index)

    def finish(self, final: Figures) -> None:
        """The last stage's figures are those of the weights that are exported."""
        if self._stages and self._result.stages[-1].metrics != final:
            self._result.stages[-1].metrics = final
            self.publish(len(self._stages) - 1)

    def publish(self, index: int) -> None:
        entry, stage = self._result.stages[index], self._stages[index]
        sizes = {key: getattr(entry, key) for key in ("parameters", "sparsity", "packed_bytes", "seconds")}
        figures = {key: value for key, value in sizes.items() if value is not None}
        self._scores.log(f"stages/{self._stages.labels[index]}", entry.metrics | figures)
        for name in self._names(index) if entry.metrics else ():
            self._scores.record(name, entry.metrics)
        if stage.trains and entry.steps:
            is_steered = bool(self._stages.policies_of(index))
            before = self._result.metrics.get("pruned", {}) if is_steered else self.figures_before(index)
            note_if_worse(before, entry.metrics)

    def figures_before(self, index: int) -> Figures:
        return (
            self._result.stages[index - 1].metrics if index else self._result.metrics.get(self._scores.start_name, {})
        )

    def _names(self, index: int) -> list[str]:
        """The keys of the result's `metrics` that a stage's figures go under too."""
        stages = self._stages
        cuts = [place for place, stage in enumerate(stages) if isinstance(stage, Cutting)]
        masks = [place for place, stage in enumerate(stages) if isinstance(stage, Prune)]
        pruned = max(cuts + masks, default=stages.first_change)
        while pruned + 1 < len(stages) and not stages[pruned + 1].trains:
            pruned += 1
        steered = stages.steered
        waits = steered is not None and steered.starting_sparsity != steered.settings.sparsity
        is_shrunk = bool(cuts) and index == cuts[-1] < pruned
        return ["shrunk"] * is_shrunk + ["pruned"] * (index == pruned and not waits)
