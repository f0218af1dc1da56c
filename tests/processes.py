"""prunelab as a process of its own, which talks to others over loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

from tests.support import Outcome


def launched(repository, args, before=(), launcher=(), **variables):
    """`before` goes in front of Python, and `launcher` just after it. A variable that is None is left out."""
    own = {"PYTHONPATH": str(repository), "GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "OMP_NUM_THREADS": "1"}
    environment = {name: value for name, value in (os.environ | own | variables).items() if value is not None}
    command = [*before, sys.executable, *launcher, "-m", "prunelab", *map(str, args)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def outcome_of(process, expect=0, *, name, timeout):
    try:
        out, err = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert expect in (None, process.returncode), err[-4000:]
    return Outcome(process.returncode, out, err, Path(name))
