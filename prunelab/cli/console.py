"""Keep the terminal for what concerns the user."""

import logging
import os
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import transformers

from prunelab.core.errors import PrunelabWarning
from prunelab.core.progress import say
from prunelab.core.slurm import in_job
from prunelab.core.stopping import STOP_SIGNALS, handling

# Advice from Lightning that doesn't hold here, or that only its own maintainers can follow.
_IRRELEVANT = (
    r".*does not have many workers",
    r".*your dataloader is not resumable",
    r"Checkpoint directory .* exists and is not empty",
    r".*isinstance\(treespec, LeafSpec\)",
    r"Total length of `\w+` across ranks is zero",
    r"You defined a `validation_step` but have no `val_dataloader`",
    r"The dirpath has changed from",
    r"LightningCLI's args parameter is intended",
    r".*fan_in_fan_out",
    r"The `srun` command is available",
    r"The number of training batches .* is smaller than the logging interval",
)
_LEVELS = {
    "lightning.pytorch": logging.WARNING,
    "lightning.fabric": logging.WARNING,
    "bitsandbytes.backends.cpu.ops": logging.ERROR,  # peft imports it, and it misses a kernel that prunelab never runs
    "lm_eval.models.huggingface": logging.ERROR,  # it warns about any model that it didn't load itself
}


@contextmanager
def tidy_console() -> Iterator[None]:
    """Print prunelab's warnings as plain lines, drop library chatter, and treat SIGTERM like Ctrl-C."""
    import lightning.pytorch  # noqa: F401 - it sets its loggers' levels on import

    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        for pattern in _IRRELEVANT:
            warnings.filterwarnings("ignore", pattern)
        show_others = warnings.showwarning

        def show(message: Any, category: type[Warning], *details: Any, **named: Any) -> None:
            if issubclass(category, PrunelabWarning):
                say(f"Warning: {message}")
            else:
                show_others(message, category, *details, **named)

        warnings.showwarning = show
        for name, level in _LEVELS.items():
            logger = logging.getLogger(name)
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(level)
        if not sys.stderr.isatty():
            os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")  # importing it to say so takes a second
            datasets = sys.modules.get("datasets")
            if datasets and not datasets.are_progress_bars_disabled():
                datasets.disable_progress_bars()  # it was imported too early to read the variable
                stack.callback(datasets.enable_progress_bars)
            if transformers.logging.is_progress_bar_enabled():
                transformers.logging.disable_progress_bar()
                stack.callback(transformers.logging.enable_progress_bar)
        stack.enter_context(handling(STOP_SIGNALS, _interrupt))
        yield


def _interrupt(number: int, frame: Any) -> None:
    if number == signal.SIGTERM and in_job():  # one pre-emption may bring several
        signal.signal(number, lambda *_: None)
    raise KeyboardInterrupt
