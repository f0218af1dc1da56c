"""The Slurm jobs of one run or sweep: submit them through submitit, and ask Slurm which are left."""

import getpass
import math
import os
import re
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from prunelab.compat.submitit import in_slurms_words, slurm_keys
from prunelab.compat.torch import tree_leaves, tree_map
from prunelab.core.errors import InputError, JobError, first_line, nearest, required
from prunelab.core.progress import say

FOLDER = "slurm"
_DEFAULTS = {"time": 60, "signal_delay_s": 90, "max_num_timeout": 50, "stderr_to_stdout": True}
_SCRIPTS = ("setup", "teardown")  # which are shell commands by their nature
_LISTS = (*_SCRIPTS, "srun_args")
_CLUSTER_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
_LARGEST_ARRAY = 1000  # Slurm's default MaxArraySize allows no more
_FIRST_POLL, _LAST_POLL = 1.0, 30.0  # seconds
_TIME = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?")


class RefusedJobError(InputError):
    """sbatch didn't take it."""


@dataclass(frozen=True)
class Job:
    """`reason` says why it waits."""

    id: str
    state: str
    reason: str

    @property
    def array(self) -> str:
        return self.id.partition("_")[0]

    @property
    def is_queued(self) -> bool:
        return self.state not in ("RUNNING", "COMPLETING")


class Queue:
    """A job belongs to the folder that holds its script, so no record of them is kept that could go stale."""

    def __init__(self, output_dir: Path, options: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        self._submitit = required("submitit", "Running on Slurm", "slurm")
        self.folder = output_dir.resolve() / FOLDER
        self.options = _checked(options, {**_DEFAULTS, **defaults})
        if re.search(r"[%\\\n\r]", str(self.folder)):
            raise InputError(f"Slurm can't log to {self.folder.parent}, which has a %, a \\ or a line break in it.")
        missing = [name for name in ("sbatch", "srun", "squeue") if not shutil.which(name)]
        if missing:
            raise InputError(
                f"The slurm keys need Slurm's {missing[0]}, which isn't on the PATH. "
                "Run this on the cluster's login node, or leave them out to run here."
            )

    def jobs(self) -> list[Job]:
        """Those that are queued or running."""
        command = ["squeue", "--noheader", "--all", "--array", f"--user={getpass.getuser()}", "--format=%i|%T|%r|%o"]
        answer = subprocess.run(command, capture_output=True, text=True)
        if answer.returncode:
            raise JobError(f"Slurm doesn't answer: {answer.stderr.strip()}")
        rows = (line.split("|", 3) for line in answer.stdout.splitlines())
        return [Job(*row[:3]) for row in rows if len(row) == 4 and Path(row[3]).parent == self.folder]

    def log(self, job: str) -> Path:
        return self.folder / f"{job}_0_log.{'out' if self.options['stderr_to_stdout'] else 'err'}"

    @contextmanager
    def submitting(self) -> Iterator[list[Job]]:
        """Gives the jobs that are there already. No other command submits meanwhile."""
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # the jobs' flags may hold secrets
        with FileLock(self.folder / ".lock"):
            yield self.jobs()

    def submit(self, work: Callable[[], None], count: int, at_once: int, after: list[Job]) -> None:
        """That many jobs that do the same, once the jobs in `after` have ended."""
        options, awaited = dict(self.options), list(dict.fromkeys(job.array for job in after))
        executor = self._submitit.SlurmExecutor(self.folder, options.pop("max_num_timeout"))
        for start in range(0, count, _LARGEST_ARRAY):
            conditions = [self.options.get("dependency"), ":".join(["afterany", *awaited]) if awaited else None]
            dependency = ",".join(filter(None, conditions)) or None
            executor.update_parameters(**options | {"array_parallelism": at_once, "dependency": dependency})
            try:
                with self._outside_any_job(), executor.batch():
                    jobs = [executor.submit(work) for _ in range(min(_LARGEST_ARRAY, count - start))]
            except self._submitit.core.utils.FailedJobError as error:
                self._remove_unsubmitted()
                reason = " ".join(dict.fromkeys(re.findall(r"(?m)^sbatch: (?:error: )?(.*)", str(error))))
                raise RefusedJobError(f"Slurm refused the job: {reason or first_line(error)}") from error
            awaited = [jobs[0].job_id.partition("_")[0]]
            say(f"Submitted job {awaited[0]}" + f", an array of {len(jobs)}" * (len(jobs) > 1))

    def watch(self) -> Iterator[list[Job]]:
        """The jobs, less and less often, and last of all none. A Slurm that is busy is asked again."""
        pause, jobs, answers = _FIRST_POLL, self.jobs(), True
        while jobs:
            yield jobs
            time.sleep(pause)
            pause = min(_LAST_POLL, 1.03 * pause)
            try:
                jobs, answers = self.jobs(), True
            except JobError as error:
                if answers:
                    say(f"{error} Still waiting.")
                answers = False
        yield jobs

    @contextmanager
    def left_running(self) -> Iterator[None]:
        """An interruption ends the command, and says what becomes of the jobs."""
        try:
            yield
        except KeyboardInterrupt:
            jobs = self.jobs()
            if not jobs:
                raise
            count = f"{len(jobs)} jobs remain" if jobs[1:] else "1 job remains"
            cancel = " ".join(["scancel", *dict.fromkeys(job.array for job in jobs)])
            raise KeyboardInterrupt(f"{count} in Slurm. The same command waits again. To cancel: {cancel}") from None

    @contextmanager
    def _outside_any_job(self) -> Iterator[None]:
        """A job mustn't inherit the variables of one that submits it. submitit would drop the cluster's too."""
        cluster = {name: os.environ[name] for name in _CLUSTER_VARIABLES if name in os.environ}
        with self._submitit.helpers.clean_env():
            os.environ.update(cluster)
            yield

    def _remove_unsubmitted(self) -> None:
        for path in self.folder.iterdir():
            is_script = path.name.startswith(".submission_file_") and not path.is_symlink()
            if is_script or re.fullmatch(r"[0-9a-f]{32}\.pkl", path.name):
                path.unlink()


def _checked(given: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    given = {key.lower().replace("-", "_"): value for key, value in tree_map(_typed, dict(given)).items()}
    given = {key: value for key, value in given.items() if value is not None}
    if re.fullmatch(r"\d+\.?\d*", str(given.get("mem_gb"))):
        given["mem_gb"] = f"{round(1024 * float(given['mem_gb']))}MB"
    own, known = in_slurms_words(given), slurm_keys() | {"max_num_timeout"}
    if len(own) < len(given):
        raise InputError("slurm has one setting under two names, such as time and timeout_min. Keep one.")
    for key, value in own.items():
        if key not in known:
            raise InputError(f"slurm.{key} is not a setting. The nearest are: {nearest(key, known)}.")
        if key in _LISTS:
            own[key] = [str(each) for each in value] if isinstance(value, list) else [str(value)]
        elif isinstance(value, list | dict) != (key == "additional_parameters") or isinstance(value, list):
            kind = "a mapping" if key == "additional_parameters" else "one value. Put it in quotes"
            raise InputError(f"slurm.{key} is {value}, but it must be {kind}.")
        texts = tree_leaves([*value.items()] if isinstance(value, dict) else value)
        if key not in _SCRIPTS and any(re.search(r"[\n\r]", str(text)) for text in texts):
            raise InputError(f"slurm.{key} has a line break, which would make the rest a shell command.")
    options = {**defaults, **own}
    if options.get("exclusive") is False:  # submitit would pass the word on
        del options["exclusive"]
    if options.pop("use_srun", True) is not True:
        raise InputError("slurm.use_srun can't be off, as Slurm's warnings only reach what srun has started.")
    for key in ("nodes", "ntasks_per_node", "cpus_per_task", "signal_delay_s", "max_num_timeout", "array_parallelism"):
        least = int(key != "max_num_timeout")
        if key in options and (type(options[key]) is not int or options[key] < least):
            raise InputError(f"slurm.{key} is {options[key]}, but it must be a whole number from {least}.")
    options["time"] = _minutes(options["time"])
    if 60 * options["time"] <= options["signal_delay_s"] + 60:  # Slurm may signal a minute early
        raise InputError(
            f"slurm.time is {options['time']} min, but the job is told to stop {options['signal_delay_s']} s before "
            "that. Raise it, or lower slurm.signal_delay_s."
        )
    # Without this, a task that fails leaves the others waiting for it.
    return options | {"srun_args": ["--kill-on-bad-exit", *options.get("srun_args", [])]}


def _typed(value: Any) -> Any:
    """A flag's value comes as text."""
    if not isinstance(value, str):
        return value
    words = {"true": True, "false": False, "null": None}
    return int(value) if re.fullmatch(r"0|[1-9][0-9]*", value) else words.get(value.lower(), value)


def _minutes(time_limit: Any) -> int:
    """Of any of Slurm's ways to write a time."""
    match = _TIME.fullmatch(str(time_limit))
    if not match:
        raise InputError(f"slurm.time is {time_limit}, but it must be whole minutes, or as in 2:30:00 or 1-12.")
    days, *parts = (None if part is None else int(part) for part in match.groups())
    hours, minutes, seconds = parts if days is not None or parts[2] is not None else (0, *parts[:2])
    return 1440 * (days or 0) + 60 * (hours or 0) + (minutes or 0) + math.ceil((seconds or 0) / 60)
