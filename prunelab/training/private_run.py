"""Keep what has had no noise, and the noise's secret, from anyone but the user."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger

from prunelab.compat.lightning import callbacks_of
from prunelab.core.saved import save_tensors

OWNER_ONLY = 0o077  # as a umask
# These follow from the settings, the masks and the machine, and not from the private data.
_PUBLIC = ("privacy/", "sparsity/", "masks/", "budget/", "seconds/", "peak_memory", "train/learning_rate", "epoch")


@contextmanager
def owner_only() -> Iterator[None]:
    """Nobody else can read the files that are made meanwhile."""
    earlier = os.umask(OWNER_ONLY)
    try:
        yield
    finally:
        os.umask(earlier)


class PrivateRunCallback(Callback):
    """PrunableModule adds this to a fit that has `privacy`."""

    def __init__(self) -> None:
        self._fitting = ExitStack()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        withhold_figures(trainer.loggers)
        self._fitting.enter_context(owner_only())

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Lightning calls this only if all went well."""
        for keeper in callbacks_of(trainer, ModelCheckpoint):
            paths = {*keeper.best_k_models, keeper.best_model_path, keeper.last_model_path}
            remove_secrets(Path(path) for path in paths if path)

        self._fitting.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._fitting.close()


def withhold_figures(loggers: Iterable[Logger]) -> None:
    """A logger that may send things off the machine gets no loss, no metric and no checkpoint."""
    for logger in loggers:
        if not (isinstance(logger, CSVLogger | TensorBoardLogger) or getattr(logger, "is_local", False)):
            vars(logger)["log_metrics"] = partial(_log_public, logger.log_metrics)
            vars(logger)["after_save_checkpoint"] = lambda *_, **__: None


def _log_public(log: Callable[..., None], metrics: Mapping[str, Any], step: int | None = None) -> None:
    log({name: value for name, value in metrics.items() if name.startswith(_PUBLIC)}, step=step)


def remove_secrets(checkpoints: Iterable[Path]) -> None:
    """With the secret, the noise could be taken off the weights. Only a run that has steps left needs it."""
    for path in filter(Path.is_file, checkpoints):
        try:
            saved = torch.load(path, "cpu", weights_only=True, mmap=True)
        except (RuntimeError, UnpicklingError):  # damaged, or with objects of the user's own
            continue
        if saved.get("prunelab", {}).pop("secret", None):
            save_tensors(saved, path)
