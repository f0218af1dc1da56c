"""A run as a Slurm job: what it asks for, and following it from the login node."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from prunelab.cli.parser import PrunelabCLI
from prunelab.core.errors import InputError, JobError
from prunelab.core.files import nearest_folder
from prunelab.core.progress import say
from prunelab.runs.folder import RunFolder
from prunelab.study.fit_process import LAST_WORDS
from prunelab.study.queue import FOLDER, Queue, RefusedJobError

_LOG = "fit.log"
_GPU_KEYS = ("gpus_per_node", "gpus_per_task", "num_gpus", "gres")


def queue_for(output_dir: Path, settings: Mapping[str, Any], name: str) -> Queue:
    """By default a job has one task on each node, with a core for each device, and with its GPUs if they are named."""
    trainer, devices = settings["trainer"], _device_count(settings)
    defaults = {"job_name": "-".join(name.split()), "nodes": trainer["num_nodes"], "ntasks_per_node": 1}
    queue = Queue(output_dir, settings["slurm"], defaults)
    options = queue.options
    if options["nodes"] != trainer["num_nodes"]:
        raise InputError(f"slurm.nodes is {options['nodes']}, but trainer.num_nodes is {trainer['num_nodes']}.")
    if options["ntasks_per_node"] not in (1, devices):
        raise InputError("slurm.ntasks_per_node must be 1 or trainer.devices. Leave it out.")
    if "cpus_per_gpu" not in options:
        options.setdefault("cpus_per_task", (devices or 1) // options["ntasks_per_node"])
    further = options.get("additional_parameters") or {}
    names_gpus = options.keys() & set(_GPU_KEYS) or any("gpu" in key or key == "gres" for key in further)
    if trainer["accelerator"] in ("gpu", "cuda") and not names_gpus:
        options["gpus_per_node"] = devices or 1
    return queue


def stand_in_devices(cli: PrunelabCLI, processes: int | None = None) -> PrunelabCLI:
    """Let a job's config be checked on a login node, which has none of its devices."""
    cli.config.trainer.accelerator = "cpu"
    recorded = (processes or 1) // cli.settings["trainer"]["num_nodes"]
    cli.config.trainer.devices = _device_count(cli.settings) or max(1, recorded)
    return cli


@contextmanager
def undone_if_refused(output_dir: Path) -> Iterator[None]:
    """If Slurm refuses a run's or a sweep's first job, whatever was made for it goes."""
    output_dir = output_dir.resolve()
    existing = nearest_folder(output_dir)
    before = set(existing.iterdir()) if existing == output_dir and existing.is_dir() else None
    try:
        yield
    except RefusedJobError:
        if not any((output_dir / FOLDER).glob("*_submission.sh")) and output_dir.is_dir():
            for path in set(output_dir.iterdir()) - (before or set()):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            for folder in (each for each in (output_dir, *output_dir.parents) if existing in each.parents):
                if not any(folder.iterdir()):
                    folder.rmdir()
        raise


def submit_fit(queue: Queue, flags: Sequence[str]) -> None:
    from prunelab.study.jobs import FitJob, config_digests

    with queue.left_running(), undone_if_refused(queue.folder.parent), queue.submitting() as jobs:
        if not jobs:
            queue.submit(FitJob(list(flags), queue.folder / _LOG, config_digests(flags)), 1, 1, after=[])


def follow_fit(queue: Queue, output_dir: Path) -> None:
    """Show the job's state and its output until it ends. Raises unless the run is then complete."""
    from prunelab.study.jobs import STARTS

    log, job, said, shown, cause = queue.folder / _LOG, "", "", 0, ""
    with queue.left_running():
        for jobs in queue.watch():
            if jobs:
                job, state = jobs[0].id, f"queued ({jobs[0].reason})" if jobs[0].is_queued else "running"
                if state != said:
                    say(f"Job {job} is {state}")
                said = state
            text = log.read_text("utf-8", "replace") if log.exists() else ""
            lines = text.partition(f"{STARTS}{job}\n")[2].split("\n")[:-1]  # earlier jobs have written there too
            for line in lines[shown:]:
                if line.startswith(LAST_WORDS):
                    cause = line.removeprefix(LAST_WORDS)
                elif line.startswith(STARTS):
                    cause = ""
                else:
                    say(line)
            shown = len(lines)
    if RunFolder(output_dir).result.complete:
        return
    if cause.startswith("error: "):
        raise InputError(cause.removeprefix("error: "))
    if cause and not cause.startswith("interrupted"):
        raise JobError(f"{cause.removeprefix('failed: ')} See {log}")
    where = queue.log(job) if job else queue.folder
    raise JobError(f"The job ended before the run did. See {where}. The same command goes on from what was saved.")


def _device_count(settings: Mapping[str, Any]) -> int | None:
    """None if it is however many the job finds."""
    devices = settings["trainer"]["devices"]
    if isinstance(devices, list) or "," in str(devices):
        return len(devices if isinstance(devices, list) else devices.strip(",").split(","))
    return int(devices) if str(devices).isdecimal() else None
