"""A sweep as a Slurm job array, with one job for each trial that is left."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

import yaml

from prunelab.core.errors import InputError
from prunelab.core.files import atomic
from prunelab.core.progress import say
from prunelab.study.queue import Job, Queue
from prunelab.study.sweep_file import Sweep
from prunelab.study.trials import Trials, job_of, number_of

_AT_ONCE = 256  # as submitit has it


def check_for_sweep(queue: Queue, sweep: Sweep, workers: int | None) -> None:
    if queue.options["nodes"] * queue.options["ntasks_per_node"] > 1:
        raise InputError("A sweep's trial is one Slurm task, on one node. Give it more devices with trainer.devices.")
    if workers and "array_parallelism" in queue.options:
        raise InputError("--workers and slurm.array_parallelism are one setting. Keep one.")
    for parameter in sweep.parameters:
        if parameter.name.startswith("slurm"):
            raise InputError(f"The sweep has {parameter.name} among its parameters, but all its jobs ask for the same.")
    queue.jobs()  # Slurm must answer


def submit_missing(queue: Queue, sweep: Sweep, trials: Trials, workers: int | None, plan: dict[str, Any]) -> None:
    """`plan` has the sweep's name, folder, storage and version of the defaults."""
    from prunelab.study.jobs import TrialJob, config_digests

    # A search that learns from finished trials would have none to go by if all began at once.
    at_once = workers or queue.options.get("array_parallelism") or (1 if sweep.method == "bayes" else _AT_ONCE)
    values = [str(value) for parameter in sweep.parameters for value in parameter.choices or ()]
    plan = plan | {"content": sweep.content, "trials": sweep.trials, "command": sweep.command}
    plan["digests"] = config_digests([*sweep.command, *values])
    with queue.submitting() as jobs:
        file = queue.folder / "sweep.yaml"
        with atomic(file) as partial:
            partial.write_text(yaml.safe_dump(plan, sort_keys=False), encoding="utf-8")
        trials.release([job.id for job in jobs])
        busy = _with_work_left(jobs, trials)
        missing, room = trials.left() - len(busy), at_once - len(busy)
        if missing > 0:
            queue.submit(TrialJob(file), missing, room if room > 0 else at_once, after=[] if room > 0 else busy)


def follow_trials(queue: Queue, trials: Trials) -> list[str]:
    """Show the progress until no job is left. Gives a sentence on each job that ended too soon."""
    said, seen = "", set[str]()
    reported = {trial.number for trial in trials.all if trial.state.is_finished()}
    for jobs in queue.watch():
        seen |= {job.id for job in jobs}
        for trial in trials.all:
            if trial.state.name == "FAIL" and trial.number not in reported:
                reported.add(trial.number)
                say(f"Trial {number_of(trial)}: failed: {trial.user_attrs.get('error', '')}")
        progress = _progress(jobs, trials)
        if progress != said:
            say(progress)
        said = progress
    owners = {job_of(trial): trial for trial in trials.all}
    unfinished = {job: trial for job, trial in owners.items() if job and not trial.state.is_finished()}
    lost = [
        f"Trial {number_of(trial)}'s job ended before it did. {_last_words(queue.log(job))}"
        for job, trial in unfinished.items()
    ]
    idle = [queue.log(job) for job in sorted(seen - owners.keys()) if queue.log(job).exists()]
    return lost + [f"A job ran no trial. {_last_words(log)}" for log in idle[:1] if trials.left() > len(lost)]


def _with_work_left(jobs: list[Job], trials: Trials) -> list[Job]:
    """A job stays in the queue for a moment after its trial has ended."""
    finished = {job_of(trial) for trial in trials.all if trial.state.is_finished()}
    return [job for job in jobs if job.id not in finished]


def _progress(jobs: list[Job], trials: Trials) -> str:
    states = Counter(trial.state.name for trial in trials.all)
    queued = [job for job in jobs if job.is_queued]
    running = [job for job in _with_work_left(jobs, trials) if not job.is_queued]
    reasons = f" ({queued[0].reason})" if queued and not running and queued[0].reason != "None" else ""
    done = states["COMPLETE"] + states["PRUNED"]
    return f"{len(queued)} queued{reasons}, {len(running)} running, {done} done, {states['FAIL']} failed"


def _last_words(log: Path) -> str:
    text = log.read_text("utf-8", "replace") if log.exists() else ""
    causes = re.findall(r"(?m)^(?:[\w.]+Error|slurmstepd\S*: error): (.*)", text)
    return f"{causes[-1].strip()} See {log}" if causes else f"See {log}"
