"""Take a command's place among the processes and the tasks of the job that it runs in."""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning.pytorch.utilities import rank_zero_only

from prunelab.cli.messages import reported
from prunelab.core import slurm
from prunelab.core.errors import InputError, JobError
from prunelab.core.progress import is_first_process, say
from prunelab.core.stopping import handling

_PARENT_VARIABLE = "PRUNELAB_FIRST_PROCESS"


def plugins_for(options: dict[str, Any]) -> Any:
    """A Trainer's. Lightning would take each of a job's tasks for a process, whatever trainer.devices says."""
    return [*_listed(options["plugins"]), LightningEnvironment()] if _is_ours(options) else options["plugins"]


def join_job(trainer_section: Callable[[], dict[str, Any]]) -> None:
    """Give this process its rank and its threads, before any Trainer is built. Outside a job, it builds nothing."""
    options = trainer_section() if _is_under_slurm() else None
    if options is None or not _is_ours(options):
        return
    with reported("trainer"):
        wanted = {key: options[key] for key in ("accelerator", "devices")}
        devices = Trainer(plugins=[LightningEnvironment()], logger=False, **wanted).num_devices
    tasks_are_processes = _join_tasks(devices, options["num_nodes"])
    vars(rank_zero_only)["rank"] = int(not is_first_process())  # Lightning has read it from SLURM_PROCID
    if "OMP_NUM_THREADS" not in os.environ:
        threads = max(1, slurm.own_cores() // (1 if tasks_are_processes else devices))
        torch.set_num_threads(threads)
        os.environ["OMP_NUM_THREADS"] = str(threads)


def _is_ours(options: dict[str, Any]) -> bool:
    """Whether this is a Slurm job in which neither torchrun nor the user has said who is who."""
    has_own = any(isinstance(each, ClusterEnvironment) for each in _listed(options["plugins"]))
    return _is_under_slurm() and not has_own and not TorchElasticEnvironment.detect()


def _is_under_slurm() -> bool:
    return slurm.in_job() or "SLURM_NTASKS" in os.environ  # which is what Lightning goes by


def _listed(plugins: Any) -> list[Any]:
    return plugins if isinstance(plugins, list) else [plugins] if plugins else []


def _join_tasks(devices: int, nodes: int) -> bool:
    """True if srun has started each of the run's processes. Otherwise Lightning starts the others of a node."""
    tasks, given_nodes = slurm.step_tasks(), int(os.environ.get("SLURM_STEP_NUM_NODES", 1))
    tasks_are_processes = tasks == devices * nodes > 1 and given_nodes == nodes
    if nodes > 1 and tasks == 1 and "NODE_RANK" in os.environ:  # the user launches each node
        return False
    if nodes > 1 and not (tasks_are_processes or tasks == given_nodes == nodes):
        raise InputError(
            f"trainer.num_nodes is {nodes}, but the command runs as {tasks} tasks on {given_nodes} nodes. "
            f"Start it with: srun --nodes={nodes} --ntasks-per-node=1"
        )
    if tasks_are_processes or nodes > 1:
        first_node = SLURMEnvironment.resolve_root_node_address(os.environ["SLURM_STEP_NODELIST"])
        os.environ.setdefault("MASTER_ADDR", first_node if nodes > 1 else "127.0.0.1")
        os.environ.setdefault("MASTER_PORT", str(15000 + int(os.environ["SLURM_JOB_ID"]) % 10000))  # Lightning's
        os.environ["NODE_RANK"] = os.environ["SLURM_NODEID"]
    if tasks_are_processes:
        os.environ["LOCAL_RANK"] = os.environ["SLURM_LOCALID"]
    return tasks_are_processes


def end_with_first_process() -> None:
    """Of those that it starts. NCCL would leave them waiting for it."""
    first = os.environ.get(_PARENT_VARIABLE)
    os.environ[_PARENT_VARIABLE] = str(os.getpid())

    def watch() -> None:
        while str(os.getppid()) == first:
            time.sleep(1)
        os._exit(1)

    if first == str(os.getppid()) and not is_first_process():
        threading.Thread(target=watch, daemon=True).start()


@contextmanager
def requeued_on_signal() -> Iterator[None]:
    """In a job, SIGUSR1 and SIGUSR2 stop the work as SIGTERM does, and then put the job back in the queue."""
    heard, own = [], os.getpid()

    def hear(number: int, frame: Any) -> None:
        heard.append(number)
        if len(heard) == 1 and os.getpid() == own and is_first_process():  # a loader's workers inherit this handler
            signal.raise_signal(signal.SIGTERM)

    with handling((signal.SIGUSR1, signal.SIGUSR2) if slurm.in_job() else (), hear):
        try:
            yield
        except InputError:
            if not is_first_process():
                time.sleep(2)  # the first has likely met the same, and will say so and end this one
            raise
        except (KeyboardInterrupt, ConnectionError):
            if heard and is_first_process():
                _requeue()
            elif heard:
                time.sleep(slurm.SECONDS_TO_REQUEUE)
            raise


def _requeue() -> None:
    if not slurm.is_running():
        return
    say(f"Requeueing job {slurm.job_id()}.")
    answer = subprocess.run(["scontrol", "requeue", slurm.job_id()], capture_output=True, text=True)
    if answer.returncode > 0:  # Slurm may end the command along with the job
        raise JobError(f"The run is saved, but Slurm didn't requeue it: {answer.stderr.strip()}. Submit it again.")
