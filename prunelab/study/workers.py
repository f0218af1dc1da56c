"""Run a sweep's trials, each run in a process of its own."""

import math
import os
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from prunelab.core.errors import InputError, SweepError
from prunelab.core.files import AFTER_A_FULL_DISK
from prunelab.core.progress import say
from prunelab.core.slurm import as_one_task, in_job, own_cores
from prunelab.pipeline.shared import SHARED_FOLDER, SHARED_VARIABLE
from prunelab.runs.folder import RunFolder
from prunelab.runs.history import read_history
from prunelab.runs.migrations import DEFAULTS_VARIABLE, DEFAULTS_VERSION
from prunelab.study.fit_process import FitProcess
from prunelab.study.sweep_file import Sweep
from prunelab.study.trials import Claim, Trials

_POLL_SECONDS = 0.5


class _FailedError(Exception):
    pass


class _StoppedEarlyError(Exception):
    pass


def run_folder(sweep_folder: Path, number: int, seed: int | None) -> Path:
    """A trial may have run with this seed before the sweep listed any."""
    plain = sweep_folder / f"trial-{number:03d}"
    if seed is None or (plain.exists() and RunFolder(plain).result.identity.get("seed_everything", 0) == seed):
        return plain
    return Path(f"{plain}-seed-{seed}")


def gpu_shares(workers: int, devices: Any) -> list[dict[str, str]]:
    """For each worker, the environment that shows it GPUs of its own. With more workers than GPUs, they share."""
    present = torch.cuda.device_count()
    if workers == 1 or not str(devices).isdecimal() or not 0 < (each := int(devices)) < present:
        return [{}] * workers
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",")[:present] if visible else list(map(str, range(present)))
    turns = cycle(names)
    return [{"CUDA_VISIBLE_DEVICES": ",".join(islice(turns, each))} for _ in range(workers)]


class Workers:
    def __init__(
        self,
        sweep: Sweep,
        trials: Trials,
        folder: Path,
        name: str,
        count: int,
        devices: Any = 1,
        defaults_version: int = DEFAULTS_VERSION,
    ) -> None:
        """`devices` is a trial's `trainer.devices`."""
        self._sweep, self._trials, self._folder, self._count = sweep, trials, folder, count
        self._interrupted = threading.Event()
        threads = {"OMP_NUM_THREADS": str(max(1, own_cores() // count))} if count > 1 else {}
        named = {
            f"WANDB_{key.upper()}": str(sweep.content[key]) for key in ("project", "entity") if key in sweep.content
        }
        inherited = {key: value for key, value in os.environ.items() if key not in ("WANDB_RUN_ID", "WANDB_SWEEP_ID")}
        own = {
            "WANDB_RUN_GROUP": name,
            SHARED_VARIABLE: str(folder / SHARED_FOLDER),
            DEFAULTS_VARIABLE: str(defaults_version),
        }
        self._environment = threads | inherited | named | own | as_one_task()
        self._gpus = gpu_shares(count, devices)

    def run(self) -> None:
        with ThreadPoolExecutor(self._count) as pool:
            try:
                for worker in as_completed([pool.submit(self._work, self._environment | gpus) for gpus in self._gpus]):
                    worker.result()
            finally:
                self._interrupted.set()

    def run_one(self, stop: threading.Event) -> bool:
        """The next trial, in this thread. False if `stop` came first."""
        self._interrupted, claim = stop, self._trials.claim()
        return claim is None or self._run_trial(claim, self._environment)

    def _work(self, environment: dict[str, str]) -> None:
        while not self._interrupted.is_set() and (claim := self._trials.claim()):
            if not self._run_trial(claim, environment):
                claim.give_up()
                return

    def _run_trial(self, claim: Claim, environment: dict[str, str]) -> bool:
        """False if it was interrupted. It then stays open, for the next start."""
        try:
            objective = fmean(self._run(claim, seed, environment) for seed in self._sweep.seeds)
            self._trials.finish(claim, objective)
            outcome = f"validation/{self._sweep.metric} is {objective:.5g}" if self._sweep.metric else "complete"
        except _StoppedEarlyError:
            self._trials.finish(claim)
            outcome = "stopped early"
        except _FailedError as error:
            if self._interrupted.wait(_POLL_SECONDS * in_job()):  # Slurm's signal may have reached the run first
                return False
            self._trials.finish(claim, error=str(error))
            outcome = f"failed: {error}"
        except KeyboardInterrupt:
            return False
        finally:
            claim.lock.release()
        say(f"Trial {claim.number}: {outcome}")
        return True

    def _run(self, claim: Claim, seed: int | None, environment: dict[str, str]) -> float:
        path = run_folder(self._folder, claim.number, seed)
        while not ("retries" in claim.trial.user_attrs and RunFolder(path).result.complete):
            claim.beat()
            while RunFolder(path).is_in_use():  # by a run that outlived a killed sweep
                self._wait(claim)
            try:
                self._fit(claim, seed, path, environment)  # of a complete run, this only checks that it is the same
                break
            except _FailedError as error:
                if AFTER_A_FULL_DISK in str(error):  # no fault of the trial's, and the next would fare no better
                    raise SweepError(str(error)) from None
                if not str(error).startswith("error: Another"):  # that run, which hadn't locked the folder yet
                    raise
        figures, metric = RunFolder(path).result.metrics.get("validation", {}), self._sweep.metric
        if metric is None:
            return 0.0
        if metric not in figures:
            present = ", ".join(name for name in figures if name != "count") or "no validation data"
            raise InputError(f"The sweep's metric is validation/{metric}, but its runs have {present}. Change it.")
        if not math.isfinite(figures[metric]):
            raise _FailedError(f"validation/{metric} is {figures[metric]}.")
        return figures[metric]

    def _fit(self, claim: Claim, seed: int | None, path: Path, environment: dict[str, str]) -> None:
        flags = [*self._sweep.flags(claim.values, seed), f"--output_dir={path}", "--trainer.enable_progress_bar=false"]
        with FitProcess([*flags, "--slurm=null"], self._folder / "logs" / f"{path.name}.log", environment) as process:
            self._follow(process, claim, RunFolder(path) if seed == self._sweep.seeds[0] else None)
        cause = process.failure()
        if cause is not None:
            raise _FailedError(f"{cause} See {process.log}")

    def _follow(self, process: FitProcess, claim: Claim, judged: RunFolder | None) -> None:
        reported = 0
        while True:
            running = process.is_running()
            if judged and self._sweep.halving:
                values = list(read_history(judged.history).get(f"validation/{self._sweep.metric}", {}).values())
                for count, value in enumerate(values[reported:], start=reported + 1):
                    if claim.is_behind(count, value) and running and RunFolder(judged.path).result.steps is None:
                        raise _StoppedEarlyError
                reported = len(values)
            if not running:
                return
            self._wait(claim)

    def _wait(self, claim: Claim) -> None:
        claim.beat()
        if self._interrupted.wait(_POLL_SECONDS):
            raise KeyboardInterrupt
