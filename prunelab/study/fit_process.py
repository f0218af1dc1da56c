"""`prunelab fit` as a process of its own, with its output in a file. This imports nothing heavy."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from prunelab.core.slurm import in_job

LAST_WORDS = "prunelab: "  # how the command's last line begins, if all didn't go well


class FitProcess:
    """Leaving it as a context stops the run, and waits until that has saved."""

    def __init__(
        self, flags: Sequence[str], log: Path, environment: Mapping[str, str] = os.environ, logs_summary: bool = True
    ) -> None:
        self.log = log
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as output, _deaf_to_requeueing():
            self._start = output.tell()
            # In a session of its own, it gets one signal from here, not a second from the terminal.
            self._process = subprocess.Popen(
                [sys.executable, "-m", "prunelab", "fit", *flags],
                stdin=subprocess.DEVNULL,
                stdout=output if logs_summary else None,
                stderr=output,
                env=environment,
                start_new_session=True,
            )

    def __enter__(self) -> "FitProcess":
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.terminate()
        self._process.wait()

    def is_running(self) -> bool:
        return self._process.poll() is None

    def failure(self) -> str | None:
        """Why it ended, unless all went well."""
        status = self._process.returncode
        if not status:
            return None
        if status < 0:
            return f"It was killed by signal {-status}."
        lines = self.log.read_bytes()[self._start :].decode("utf-8", "replace").strip().splitlines()
        cause = ([line for line in lines if line.startswith(LAST_WORDS)] or lines or [""])[-1].removeprefix(LAST_WORDS)
        return "It was interrupted." if cause.startswith("interrupted") else cause


@contextmanager
def _deaf_to_requeueing() -> Iterator[None]:
    """Slurm signals every process of a job, and only this one is to requeue it. A child inherits the mask."""
    if not in_job():
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1, signal.SIGUSR2})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
