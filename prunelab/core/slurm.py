"""The Slurm job that this process is in, as its environment describes it."""

import os
import subprocess
import time

import psutil

_ATTEMPTS = 10  # at asking a busy Slurm
SECONDS_TO_REQUEUE = 120  # that the other tasks give the first, as srun may end them all once one has ended


def in_job() -> bool:
    return "SLURM_JOB_ID" in os.environ


def job_id() -> str:
    """As squeue shows it."""
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ["SLURM_JOB_ID"]


def step_tasks() -> int:
    """How many copies of this command srun has started. A batch script or a shell is one, whatever --ntasks says."""
    is_shell = "SLURM_PTY_PORT" in os.environ or os.environ.get("SLURM_JOB_NAME") in ("bash", "interactive")
    return 1 if is_shell else _number("SLURM_STEP_NUM_TASKS") or 1


def own_cores() -> int:
    """Of the machine's, those that this task may use."""
    process, cores = psutil.Process(), psutil.cpu_count(logical=False) or 1
    allowed = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else cores
    tasks_here = max(1, step_tasks() // (_number("SLURM_STEP_NUM_NODES") or 1))
    on_node, asked = _number("SLURM_CPUS_ON_NODE"), _number("SLURM_CPUS_PER_TASK")
    share = max(1, on_node // tasks_here) if on_node else 0
    # A batch script has the cores of all its job's tasks on the node.
    given = (asked or share if "SLURM_STEP_NUM_TASKS" in os.environ else share or asked) or cores
    return max(1, min(cores, allowed, given))


def job_memory() -> int | None:
    """The bytes that the job asked for on this node, whether or not the cluster enforces that."""
    megabytes = _number("SLURM_MEM_PER_NODE") or _number("SLURM_MEM_PER_CPU") * _number("SLURM_CPUS_ON_NODE")
    return megabytes * 2**20 or None


def is_running() -> bool:
    """False once Slurm is ending the job. To requeue it then would bring back one that the user has cancelled."""
    for _ in range(_ATTEMPTS):
        state = subprocess.run(["squeue", "--noheader", "--format=%T", f"--jobs={job_id()}"], capture_output=True)
        if not state.returncode:
            return state.stdout.strip() == b"RUNNING"
        time.sleep(5)
    return True  # a cancelled job would have been killed by now


def as_one_task() -> dict[str, str]:
    """Variables under which a command that this task starts doesn't join the job's other tasks."""
    cores = str(own_cores())
    own = {"STEP_NUM_TASKS": "1", "STEP_NUM_NODES": "1", "CPUS_PER_TASK": cores, "CPUS_ON_NODE": cores}
    return {f"SLURM_{name}": value for name, value in own.items()} if in_job() else {}


def _number(name: str) -> int:
    return int(os.environ.get(name) or 0)
