"""Let a sweep's runs reuse each other's dense evaluation and pruned model."""

import hashlib
import json
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock
from lightning.pytorch import LightningModule, Trainer

from prunelab import __version__
from prunelab.callbacks.base import PipelineCallback
from prunelab.callbacks.pruning import prunes_later
from prunelab.compat.lightning import datamodule_of
from prunelab.core.files import atomic, read_versioned_json, write_json
from prunelab.data.contents import contents_of
from prunelab.runs.folder import RunFolder

SHARED_VARIABLE = "PRUNELAB_SHARED"
SHARED_FOLDER = ".shared"
_FORMAT_VERSION = 1
# What is known to come later is listed, so that a setting added in future separates runs until it is listed too.
_AFTER_PRUNING = [f"model.{key}" for key in ("finetune", "learning_rate", "optimizer", "lr_schedule", "distillation")]
_AFTER_PRUNING += ["model.privacy", "model.gradient_checkpointing", "trainer", "budget", "export"]
_AFTER_DENSE = [*_AFTER_PRUNING, "pruning", "schedule", "lottery", "regrowth", "shrink"]


class ReuseCallback(PipelineCallback):
    """The first run to get to a stage does it, and others wait."""

    def __init__(self, folder: RunFolder, shared: Path) -> None:
        self._folder, self._result, self._shared = folder, folder.result, shared
        self._owed: tuple[Path, Any] | None = None  # the entry that this run is to write, and its lock

    def check_run(self, trainer: Trainer) -> None:
        # A named model's figures on prunelab's own data owe nothing to the seed.
        fixed = "model.network" in self._result.inputs and contents_of(datamodule_of(trainer)) is not None
        if not self._result.metrics:
            self._take("dense", self._entry(trainer, "dense", _AFTER_DENSE + ["seed_everything"] * fixed))

    def on_pruning_start(self, trainer: Trainer) -> None:
        self._give("dense")
        if not prunes_later(trainer) and not self._result.sparsity:
            entry = self._entry(trainer, "pruned", _AFTER_PRUNING)
            if self._take("pruned", entry):
                _link(entry.with_suffix(".pt"), self._folder.pruned)

    def on_setup_end(self, trainer: Trainer) -> None:
        if self._owed:
            _link(self._folder.pruned, self._owed[0].with_suffix(".pt"))
        self._give("pruned")

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._owed:
            self._owed[1].release()

    def _entry(self, trainer: Trainer, stage: str, later: Sequence[str]) -> Path:
        result = self._result

        def earlier(values: Mapping[str, Any]) -> dict[str, Any]:
            return {
                key: value
                for key, value in values.items()
                if key.startswith("trainer.callbacks") or not any(f"{key}.".startswith(f"{name}.") for name in later)
            }

        device = trainer.strategy.root_device.type
        facts = [earlier(result.identity), earlier(result.inputs), result.defaults_version, device, __version__]
        key = hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]
        return self._shared / f"{stage}-{key}.json"

    def _take(self, stage: str, entry: Path) -> bool:
        self._shared.mkdir(parents=True, exist_ok=True)
        (lock := FileLock(entry.with_suffix(".lock"))).acquire()
        if not entry.exists() or (stage == "pruned" and not entry.with_suffix(".pt").exists()):
            self._owed = entry, lock
            return False
        lock.release()
        content = read_versioned_json(entry, _FORMAT_VERSION)
        self._result.metrics.update(content["metrics"])
        self._result.notes.update(content["notes"])
        self._result.protocol.update(content.get("protocol", {}))
        self._result.shrinking = content.get("shrinking") or self._result.shrinking
        self._result.reused = [*(self._result.reused or ()), stage]
        return True

    def _give(self, stage: str) -> None:
        if self._owed:
            (entry, lock), self._owed = self._owed, None
            stages = ("shrunk" if stage == "pruned" else "start", stage)
            metrics = {name: figures for name, figures in self._result.metrics.items() if name in stages}
            protocol = {key: value for key, value in self._result.protocol.items() if key == "calibration"}
            content = {
                "metrics": metrics,
                "notes": self._result.notes,
                "protocol": protocol,
                "shrinking": self._result.shrinking,
            }
            write_json(entry, {"format_version": _FORMAT_VERSION, **content})
            lock.release()


def _link(source: Path, target: Path) -> None:
    with atomic(target) as partial:
        try:
            os.link(source, partial)
        except OSError:  # not every file system has hard links
            shutil.copyfile(source, partial)
