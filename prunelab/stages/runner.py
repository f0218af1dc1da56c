"""Take a model through a list of stages."""

import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from prunelab.core.errors import InputError, check_unchanged
from prunelab.core.files import check_version
from prunelab.core.notes import kept_in
from prunelab.models.last_layer import find_last_layer
from prunelab.models.scope import Scope
from prunelab.models.weights import check_present
from prunelab.pruning.journal import Journal
from prunelab.pruning.report import StageReport
from prunelab.runs.migrations import migrated_state
from prunelab.stages.base import Stage
from prunelab.stages.context import Context
from prunelab.stages.guard import checked_record, following, guarded, shapes_of
from prunelab.stages.inherited_rounding import only_rounded
from prunelab.stages.lineage import report_on
from prunelab.stages.stage_list import StageList

STATE_VERSION = 3


class Runner:
    """Its state, with the model's weights, is all that going on later takes.

    Attributes:
        done: How many stages have run, or been restored.
        journals: The folder in which each stage keeps its finished parts, if there is one.
        seconds: What each stage has taken in this process.
        is_restorable: False once a stage with no `restore` has changed the model's shapes. It is then run again.
        calibrates: Whether any stage runs the model on data, once they are checked.
    """

    def __init__(self, stages: StageList, context: Context) -> None:
        self.stages, self.context, self.model = stages, context, context.network
        self.done, self.calibrates, self.is_restorable = 0, False, True
        self.journals: Path | None = None
        self.seconds = [0.0] * len(stages)
        self._records: dict[str, Any] = {}

    def check(self) -> None:
        """Refuse whatever would fail halfway. Changes no weight."""
        context = self.context
        check_present(self.model, runs=False)
        for index, stage in enumerate(self.stages):
            with self._at(index):
                self.calibrates |= bool(stage.calibration(context))
        check_present(self.model, runs=self.calibrates)
        find_last_layer(self.model, context.data.example)
        context.only_rounded = only_rounded(self.model, self.stages.sections.lineage)
        for index, stage in enumerate(self.stages):
            with self._at(index):
                stage.check(self.model, context)
        if not context.masked or not all(stage.keeps_masks for stage in self.stages):
            context.scopes.find(context.usual)
        if not context.masked and all(stage.trains for stage in self.stages):
            context.masked.append(context.usual)  # so that a callback can set masks during the fit
        context.read_masks()

    def preparing(self, first: int = 0) -> list[int]:
        """The indices of the stages, from `first` on, that are still to run and want to see the dense model."""
        waiting = range(max(first, self.done), len(self.stages))
        return [index for index in waiting if type(self.stages[index]).prepare is not Stage.prepare]

    def prepare(self, first: int = 0) -> None:
        for index in self.preparing(first):
            with self._timed(index), self.context.working():
                self.stages[index].prepare(self.model, self.context)

    def run_until(self, end: int) -> list[StageReport]:
        reports = []
        while self.done < end:
            if self.done == self.stages.first_change:
                self.prepare()
            self.run_next()
            reports.append(self.report())
        return reports

    def run_next(self) -> None:
        index, context = self.done, self.context
        stage, context.unchanged, context.details = self.stages[index], False, {}
        with self._timed(index), self._own_random_numbers(index), nullcontext() if stage.trains else context.working():
            record = stage.run(self.model, context) if stage.keeps_masks else self._run_guarded(stage)
        self._records[self.stages.labels[index]] = record
        self.done += 1

    def report(self) -> StageReport:
        """Of the model after the latest stage."""
        return report_on(self.stages[self.done - 1], self.context, self.seconds[self.done - 1])

    def untouched(self) -> set[str]:
        """The names of the tensors that no stage was to change."""
        changes = [stage.changes(self.context) for stage in self.stages]
        if any(each is None for each in changes):
            return set()
        touched: set[Tensor] = set().union(*changes)  # type: ignore[arg-type]
        return {name for name, tensor in self.model.state_dict(keep_vars=True).items() if tensor not in touched}

    def state_dict(self) -> dict[str, Any]:
        return {
            "format_version": STATE_VERSION,
            "settings": self.stages.defining(),
            "records": dict(self._records),
            "is_restorable": self.is_restorable,
            "masks": self.context.masks.pack(),
            "session": self.context.session.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any], done: int) -> None:
        """`restore`, from a checkpoint that must have been made with the same settings."""
        now, saved = self.stages.defining(), self._migrated(state)["settings"]
        if ("stages" in now) != ("stages" in saved):
            raise InputError("Only one of the checkpoint and this fit has `stages`. Resume with the same.")
        check_unchanged("pruning", now, saved)
        self.restore(state, done)

    def restore(self, state: dict[str, Any], done: int) -> None:
        """Go on after that many stages. The model gets its shapes and masks here, and its weights from the caller."""
        state, context = self._migrated(state), self.context
        if done > self.done and not can_be_restored(state):
            raise InputError("A stage changed the model's shapes, and has no `restore`. Give it one, and start anew.")
        for index in range(self.done, done):
            stage, label = self.stages[index], self.stages.labels[index]
            self._records[label] = state["records"].get(label)
            with self._at(index), torch.no_grad(), nullcontext() if stage.keeps_masks else following(context):
                stage.restore(self.model, context, self._records[label])
        self.done = max(self.done, done)
        context.session.load_state_dict(state["session"])
        if state["masks"] is not None:
            context.masks.unpack(state["masks"], self.model)
            if state.get("only_masked_are_targets"):
                self._narrow_scopes()

    def cover_later_targets(self) -> None:
        """Once saved weights are in place. The run that saved them may have had other stages to come."""
        self.context.masks.extend(self.context.scopes.union(self.context.masked).targets)

    def _migrated(self, state: dict[str, Any]) -> dict[str, Any]:
        check_version(state["format_version"], STATE_VERSION, "The checkpoint")
        return migrated_state(state, self.stages.labels, self.stages.sections.pruning.method is None)

    def _run_guarded(self, stage: Stage) -> Any:
        shapes = shapes_of(self.model)
        with guarded(self.context):
            record = checked_record(stage.run(self.model, self.context), self.model)
        if shapes_of(self.model) != shapes and type(stage).restore is Stage.restore:
            self.is_restorable = False
        return record

    def _narrow_scopes(self) -> None:
        masked = set(self.context.masks)
        for selection in self.context.pruned:
            scope = self.context.scopes[selection]
            others = {each.path: "not pruned when the run began" for each in scope.targets if each.path not in masked}
            targets = [target for target in scope.targets if target.path in masked]
            self.context.scopes[selection] = Scope(targets or scope.targets, scope.skipped | others)

    @contextmanager
    def _at(self, index: int) -> Iterator[None]:
        self.context.plan = self.stages.plans[index]
        with self.stages.naming(index), kept_in(self.context.notes):
            yield

    @contextmanager
    def _timed(self, index: int) -> Iterator[None]:
        start = time.perf_counter()
        # A policy's pruning steps are redone from the last checkpoint.
        folder = self.journals / self.stages.labels[index] if self.journals and not self.stages[index].trains else None
        self.context.journal = Journal(folder, self.context.processes)
        with self._at(index):
            yield
        self.seconds[index] += time.perf_counter() - start

    @contextmanager
    def _own_random_numbers(self, index: int) -> Iterator[None]:
        """A stage that comes again mustn't draw the same numbers, and so train on the same batches."""
        repeats = sum(stage.name == self.stages[index].name for stage in self.stages[:index])
        with torch.random.fork_rng([], enabled=repeats > 0):
            if repeats:
                torch.default_generator.manual_seed(zlib.crc32(f"{torch.initial_seed()} {repeats}".encode()))
            yield


def can_be_restored(state: dict[str, Any]) -> bool:
    return state.get("is_restorable", True)
