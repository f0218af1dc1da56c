"""Put off a stop until the work in hand can be saved."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from prunelab.core.progress import say
from prunelab.core.slurm import in_job

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


@contextmanager
def handling(numbers: Iterable[int], handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Those signals, for a while. Only the main thread can, so in another this does nothing."""
    with ExitStack() as handlers:
        for number in numbers if threading.current_thread() is threading.main_thread() else ():
            handlers.callback(signal.signal, number, signal.signal(number, handler))
        yield


class StopRequest:
    """While it listens, SIGTERM and Ctrl-C only set `is_made`. A second signal stops at once."""

    def __init__(self) -> None:
        self.is_made = False

    def listening(self) -> AbstractContextManager[None]:
        return handling(STOP_SIGNALS, self._hear)

    def _hear(self, number: int, frame: Any) -> None:
        if not self.is_made:
            self.is_made = True
            say("Stopping after this step, with a checkpoint. Interrupt again to stop at once.")
        elif number == signal.SIGINT or not in_job():  # one pre-emption may bring several
            raise KeyboardInterrupt
