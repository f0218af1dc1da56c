"""Put off a stop until the work in hand can be saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from prunelab.core.progress import say
from prunelab.core.slurm import in_job


class StopRequest:
    """While it listens, SIGTERM and Ctrl-C only set `is_made`. A second signal stops at once."""

    def __init__(self) -> None:
        self.is_made = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        with ExitStack() as handlers:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGTERM, signal.SIGINT):
                    handlers.callback(signal.signal, number, signal.signal(number, self._hear))
            yield

    def _hear(self, number: int, frame: Any) -> None:
        if not self.is_made:
            self.is_made = True
            say("Stopping after this step, with a checkpoint. Interrupt again to stop at once.")
        elif number == signal.SIGINT or not in_job():  # one pre-emption may bring several
            raise KeyboardInterrupt
