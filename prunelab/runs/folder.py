"""A run's folder: who may write to it, and where to pick up."""

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from prunelab.core.errors import InputError
from prunelab.core.files import atomic, nearest_folder
from prunelab.core.notes import kept_in
from prunelab.core.progress import timing
from prunelab.core.saved import is_intact, readable
from prunelab.export.formats import PATHS
from prunelab.export.loading import EXPORT_FOLDER
from prunelab.runs.environment import peak_memory_bytes
from prunelab.runs.identity import PROCESSES, Identity, differences
from prunelab.runs.inputs import Inputs, changed_inputs
from prunelab.runs.migrations import DEFAULTS_VERSION
from prunelab.runs.result import Phase, RunResult

RUN_KEY = "prunelab_run"  # in a checkpoint, the id of the run that saved it


class FolderTakenError(InputError):
    """Another process has the folder."""


class RunFolder:
    """Nothing is written until `claim`, so a refused run leaves no trace."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.result_file = path / "result.json"
        self.history = path / "history.jsonl"
        self.report = path / "report.html"
        self.export = path / EXPORT_FOLDER
        self.checkpoints = path / "checkpoints"
        self.pruned = self.checkpoints / "pruned.pt"
        self.journal = self.checkpoints / "blocks"
        self.scoring = self.checkpoints / "scoring"
        self._lock = FileLock(path / ".lock", blocking=False)
        self._started = self.result_file.exists()
        self.result = RunResult.read(self.result_file) if self._started else RunResult()
        self.writes = True  # of a run's processes, only the first does

    def save(self) -> None:
        """Write the result, counting this process's memory as the run's."""
        result = self.result
        result.peak_memory_bytes = max(result.peak_memory_bytes, peak_memory_bytes())
        if torch.cuda.is_initialized():
            result.peak_device_memory_bytes = max(
                result.peak_device_memory_bytes or 0, torch.cuda.max_memory_allocated()
            )
        if self.writes:
            result.write(self.result_file)

    def enter(self, phase: Phase) -> None:
        self.result.stage = phase
        self.save()

    @contextmanager
    def phase(self, phase: Phase) -> Iterator[None]:
        """Time some work. If it fails, the result still names it."""
        outer = self.result.stage
        self.enter(phase)
        with timing(self.result.seconds, phase):
            yield
        self.enter(outer)

    def admit(self, identity: Identity, inputs: Inputs, defaults_version: int = DEFAULTS_VERSION) -> None:
        """Refuse unless the folder is free, or holds this very run. `inputs` are hashes of the model and the data."""
        if self._started:
            self.check_same_run(identity, inputs)
        else:
            self._check_free()
            self.result.identity, self.result.inputs = identity, dict(inputs)
            self.result.working_directory = [str(Path.cwd()), os.path.relpath(Path.cwd(), self.path.resolve())]
            self.result.defaults_version, self.result.run_id = defaults_version, secrets.token_hex(8)
        if not self.result.complete and self.writes:
            self._check_writable()
            if self._started:
                self._acquire()

    def claim(self, config: str) -> None:
        if not self.writes:
            return
        self.path.mkdir(parents=True, exist_ok=True)
        self._acquire()
        self._check_not_just_taken()
        self._started = True
        self.result.status, self.result.error = "running", None
        self.save()
        with atomic(self.config) as partial:
            partial.write_text(config, encoding="utf-8")

    def release(self) -> None:
        self._lock.release(force=True)

    @contextmanager
    def held(self) -> Iterator[None]:
        self._acquire()
        try:
            yield
        finally:
            self.release()

    @contextmanager
    def amended(self) -> Iterator[None]:
        """Change a finished run's files and its result."""
        with self.held(), kept_in(self.result.notes):
            try:
                yield
            finally:
                self.result.write(self.result_file)

    def is_in_use(self) -> bool:
        try:
            with self.held() if self.path.is_dir() else nullcontext():
                return False
        except InputError:
            return True

    def newest_checkpoint(self, folder: Path) -> Path | None:
        """This run's checkpoint of the latest step that can still be read. Other runs may use the folder too."""
        steps = self.own_checkpoints(folder)
        return next(filter(is_intact, sorted(steps, key=steps.__getitem__, reverse=True)), None)

    def own_checkpoints(self, folder: Path) -> dict[Path, int]:
        """With their steps."""
        steps = {}
        for path in sorted(folder.glob("*.ckpt")) if self._started else []:
            saved = readable(path, "global_step")
            if saved and saved.get(RUN_KEY) == self.result.run_id:
                steps[path] = saved["global_step"]
        return steps

    def remove_checkpoints(self, elsewhere: Iterable[Path]) -> None:
        """Only this run's, in the folders that it was told to use."""
        if self.writes:
            for path in [path for folder in elsewhere for path in self.own_checkpoints(folder)]:
                path.unlink(missing_ok=True)
            shutil.rmtree(self.checkpoints, ignore_errors=True)

    def check_same_run(self, identity: Identity, inputs: Inputs) -> None:
        stored, identity = dict(self.result.identity), dict(identity)
        commit = self.result.inputs.get("model.network", False)
        if commit in (stored.get("model.revision"), identity.get("model.revision")):  # the inputs compare the commits
            stored.pop("model.revision", None)
            identity.pop("model.revision", None)
        for key in (PROCESSES, "trainer.num_nodes"):  # a run may go on with others
            stored.pop(key, None)
            identity.pop(key, None)
        changed = differences(stored, identity)
        if changed:
            raise InputError(
                f"output_dir {self.path} holds a run with other settings: {'; '.join(changed)}. "
                "Choose another output_dir, or put those settings back."
            )
        self.check_inputs(inputs)

    def check_inputs(self, inputs: Inputs, advice: str = "Choose another output_dir") -> None:
        changed = " and ".join(changed_inputs(self.result.inputs, inputs))
        if changed:
            raise InputError(
                f"{changed[0].upper()}{changed[1:]} has changed since the run in {self.path} began. "
                f"{advice}, or put the earlier version back."
            )

    def _check_free(self) -> None:
        pretrained = any(self.path.glob("config.json")) and any(self.path.glob("*model*.*"))
        if pretrained or (self.path / "prunelab.json").exists():
            raise InputError(
                f"output_dir {self.path} holds a model, and a run there would take over its name. Choose another."
            )
        own = [self.config, self.history, self.report, self.checkpoints, *(self.path / name for name in PATHS.values())]
        taken = [path.name for path in own if path.exists()]
        if taken:
            self._check_not_just_taken()  # a run writes its result before any of these
            raise InputError(
                f"output_dir {self.path} isn't a run, but has {', '.join(taken)}, which a run would overwrite. "
                "Choose another output_dir."
            )

    def _check_not_just_taken(self) -> None:
        if not self._started and self.result_file.exists():
            raise FolderTakenError(f"Another run has just taken output_dir {self.path}. Choose another output_dir.")

    def _check_writable(self) -> None:
        existing = nearest_folder(self.path)
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise InputError(f"output_dir is {self.path}, but {existing} isn't a folder that you can write to.")

    def _acquire(self) -> None:
        try:
            self._lock.acquire()
        except Timeout:
            raise FolderTakenError(
                f"Another prunelab process is running in output_dir {self.path}. Wait for it, or choose another."
            ) from None
