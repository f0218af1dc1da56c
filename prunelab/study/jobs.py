"""What runs inside a Slurm job. It imports nothing heavy until it can hear Slurm's signals."""

import os
import signal
import threading
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import yaml
from submitit import JobEnvironment
from submitit.helpers import Checkpointable

from prunelab.core import slurm
from prunelab.core.errors import InputError, JobError
from prunelab.core.files import digest
from prunelab.study.fit_process import LAST_WORDS, FitProcess

STARTS = "Starting in job "


def config_digests(flags: Iterable[str]) -> dict[str, str]:
    """Of the YAML files that some flags name."""
    paths = (Path(flag.rpartition("=")[2]).expanduser() for flag in flags if flag.lower().endswith((".yaml", ".yml")))
    return {str(path): digest([path]) for path in paths if os.path.isfile(path)}  # noqa: PTH113 - it may be any text


def _check_unchanged(digests: dict[str, str]) -> None:
    """A job reads its config when it starts, which may be days after the command was given."""
    changed = [name for name, then in digests.items() if config_digests([name]).get(name) != then]
    if changed:
        raise InputError(f"{changed[0]} has changed since the job was submitted. Run the command again.")


class _Requeued(Checkpointable):
    """On a signal, the work stops and saves. submitit then requeues the job, and counts its time-outs."""

    @abstractmethod
    def work(self, stop: threading.Event) -> bool:
        """False if `stop` came first."""

    def __call__(self) -> None:
        stop, warning = threading.Event(), getattr(signal, f"SIG{JobEnvironment.USR_SIG}")
        requeue = signal.getsignal(warning)
        for number in {signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, warning}:
            signal.signal(number, lambda *_: threading.Thread(target=stop.set).start())  # `set` takes a lock
        if self.work(stop) or not slurm.is_running():
            return
        if JobEnvironment().global_rank:  # to end now would end the first task too, before it has requeued
            threading.Event().wait(slurm.SECONDS_TO_REQUEUE)
        elif callable(requeue):
            requeue(warning, None)


@dataclass
class FitJob(_Requeued):
    flags: list[str]
    log: Path
    digests: dict[str, str]

    def work(self, stop: threading.Event) -> bool:
        task = JobEnvironment().global_rank
        log = self.log.with_stem(f"{self.log.stem}-task-{task}") if task else self.log
        _append(log, STARTS + slurm.job_id())
        try:
            _check_unchanged(self.digests)
        except InputError as error:
            _append(log, f"{LAST_WORDS}error: {error}")
            raise
        with FitProcess(self.flags, log, logs_summary=False) as process:
            while process.is_running() and not stop.wait(0.5):
                pass
        cause = process.failure()
        if cause is None or stop.wait(0.5):  # Slurm's signal may have reached the run first
            return cause is None
        _append(log, LAST_WORDS + cause)
        raise JobError(cause)


@dataclass
class TrialJob(_Requeued):
    """Runs whichever trial is next. `plan` has the sweep as the latest command gave it, with any added values."""

    plan: Path

    def work(self, stop: threading.Event) -> bool:
        from prunelab.study.sweep_file import read_sweep
        from prunelab.study.trials import Trials
        from prunelab.study.workers import Workers

        plan = yaml.safe_load(self.plan.read_text("utf-8"))
        _check_unchanged(plan["digests"])
        sweep = replace(read_sweep(plan["content"], plan["trials"]), command=plan["command"])
        folder, name = Path(plan["folder"]), plan["name"]
        trials = Trials(sweep, name, folder, plan["storage"], None, slurm.job_id())
        workers = Workers(sweep, trials, folder, name, 1, defaults_version=plan["defaults_version"])
        return not stop.is_set() and workers.run_one(stop)


def _append(log: Path, line: str) -> None:
    with log.open("a", encoding="utf-8") as file:
        print(line, file=file)
