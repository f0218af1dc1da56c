import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
from filelock import FileLock

from tests.processes import launched, outcome_of

WATCHED = ["--pruning.method=tests.runs.faults.Watched", "--trainer.max_steps=0"]


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def slurm_says(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def send(job, *signals):
    """To its step. scancel fails if the job is requeued before it returns, so its status says nothing."""
    step = slurm_says("squeue", "--noheader", "--steps", "--format=%i", f"--jobs={job}").split()
    for name in signals:
        subprocess.run(["scancel", f"--signal={name}", *(each for each in step if each.endswith(".0"))], timeout=60)


def hurry(job):
    """Slurm holds a requeued job back for two minutes."""
    until(lambda: slurm_says("squeue", "--noheader", "--format=%T", f"--jobs={job}") == "PENDING")
    time.sleep(2)  # within the same second, the node takes the job's new credential for the revoked one
    slurm_says("scontrol", "update", f"JobId={job}", "StartTime=now")


def finished(process, expect=0, name="out"):
    return outcome_of(process, expect, name=name, timeout=240)


@pytest.fixture
def start(config, repository):
    processes = []

    def run(*args, **options):
        processes.append(launched(repository, args, **options))
        return processes[-1]

    yield run
    for process in processes:
        process.kill()


@pytest.fixture
def slurm(repository, monkeypatch):
    """A real Slurm of one node, whose partition is `main`. Its ports are fixed, so tests take turns."""
    script = repository.parent / "shared/slurm/local-slurm"
    if not script.exists() or not shutil.which("slurmctld") or os.geteuid():
        pytest.skip("needs the local-slurm script, Slurm's packages and root")
    hold = ["bash", str(script), "sh", "-c", 'echo "$SLURM_CONF"; cat']
    with (
        FileLock(Path(tempfile.gettempdir(), "prunelab-slurm.lock")),
        subprocess.Popen(hold, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as cluster,
    ):
        configuration = cluster.stdout.readline().strip()
        monkeypatch.setenv("SLURM_CONF", configuration)
        state = subprocess.run(["sinfo", "--noheader", "--format=%t"], capture_output=True) if configuration else None
        if state is None or state.stdout.strip() != b"idle":
            pytest.skip("Slurm doesn't start here")
        yield
