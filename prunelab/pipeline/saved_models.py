"""The model after each stage, kept so that a run can go on from there."""

import shutil
from contextlib import suppress
from pathlib import Path

from prunelab.core.saved import load_weights, opened, read_checked, save_tensors
from prunelab.runs.folder import RunFolder
from prunelab.stages.runner import Runner, can_be_restored


class SavedModels:
    """`done` counts the stages that a model has been through."""

    def __init__(self, folder: RunFolder, runner: Runner) -> None:
        self._folder, self._runner, self._stages = folder, runner, runner.stages

    def file(self, done: int) -> Path:
        if done == self._stages.last_train:
            return self._folder.pruned
        return self._folder.checkpoints / f"{self._stages.labels[done - 1] if done else 'start'}.pt"

    def is_intact(self, done: int) -> bool:
        saved = read_checked(self.file(done), "network")
        return saved is not None and can_be_restored(saved["pruning"])

    def save(self) -> None:
        if self._folder.writes:
            content = {"pruning": self._runner.state_dict(), "network": self._runner.model.state_dict()}
            save_tensors(content, self.file(self._runner.done))
        self._runner.context.processes.wait()

    def tidy(self) -> None:
        """Remove what the latest model makes needless. The dense model and those that trainings began with stay."""
        last = self._runner.done - 1
        if not self._folder.writes:
            return
        shutil.rmtree(self._folder.journal / self._stages.labels[last], ignore_errors=True)
        with suppress(OSError):  # a later stage has begun to keep something there
            self._folder.journal.rmdir()
        if last != self._stages.first_change and not self._stages[last].trains and self._runner.is_restorable:
            self.file(last).unlink(missing_ok=True)

    def restore(self, done: int) -> None:
        runner, file = self._runner, self.file(done)
        with runner.context.editing():
            runner.restore(opened(file)["pruning"], done)
            load_weights(runner.model, file)
            runner.cover_later_targets()
