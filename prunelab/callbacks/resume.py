"""Make a resumed fit take exactly the steps that an uninterrupted one would."""

import hashlib
import random
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch.utils.data import DistributedSampler

from prunelab.compat.lightning import align_logged_step, begin_epoch, isolate_rng, wrap_training_loaders


class ExactResumeCallback(Callback):
    """Derives the data order and each batch's random numbers from the seed and the position alone.

    Restoring saved generator states isn't enough: loaders and validation draw from them too, at moments that differ
    after a resume.
    """

    state_key = "ReplayCallback"  # as checkpoints have it

    def __init__(self) -> None:
        self.seed = torch.initial_seed()
        self._epoch = 0
        self._batches_done = 0
        self._epoch_ended = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._epoch_ended:
            begin_epoch(trainer, self._epoch + 1)
        wrap_training_loaders(trainer, lambda loader: _ResumedLoader(loader, self, trainer))

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._epoch, self._batches_done = trainer.current_epoch, batch_idx + 1
        self._epoch_ended = trainer.is_last_batch
        align_logged_step(trainer)
        _seed_generators(self.seed_for("step", trainer.current_epoch, batch_idx, trainer.global_rank))

    def state_dict(self) -> dict[str, Any]:
        position = {"epoch": self._epoch, "batches_done": self._batches_done, "ended": self._epoch_ended}
        return {"seed": self.seed, **position}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.seed, self._epoch, self._batches_done = (state_dict[key] for key in ("seed", "epoch", "batches_done"))
        self._epoch_ended = state_dict["ended"]

    def batches_done_in(self, epoch: int) -> int:
        return self._batches_done if epoch == self._epoch else 0

    def seed_for(self, *position: object) -> int:
        return int.from_bytes(hashlib.sha256(repr((self.seed, *position)).encode()).digest()[:4])


def _seed_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    if torch.accelerator.is_available():
        torch.manual_seed(seed)
    else:  # manual_seed records a traceback for each kind of device, which takes as long as a small network's step
        torch.default_generator.manual_seed(seed)


def _shuffle_as_one_process(sampler: DistributedSampler[Any], epoch: int) -> None:
    """A plain loader draws a seed for its workers, then one for its order. With that, the batches add up the same."""
    with isolate_rng():
        _, sampler.seed = (int(torch.empty((), dtype=torch.int64).random_()) - epoch for _ in range(2))
    sampler.set_epoch(epoch)


class _ResumedLoader:
    """A loader that starts its epoch where the checkpoint left it. Batches before that are read and dropped."""

    def __init__(self, loader: Iterable[Any], resume: ExactResumeCallback, trainer: Trainer) -> None:
        self._loader = loader
        self._resume = resume
        self._trainer = trainer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]  # Lightning takes the TypeError to mean "no length"

    def __iter__(self) -> Iterator[Any]:
        epoch = self._trainer.current_epoch
        skipped = self._resume.batches_done_in(epoch)
        generator = getattr(self._loader, "generator", None)
        if generator is not None:
            generator.manual_seed(self._resume.seed_for("order", epoch))
        batches, sampler = None, getattr(self._loader, "sampler", None)
        for index in count():
            with isolate_rng():
                _seed_generators(self._resume.seed_for("load", epoch, index))
                if batches is None and isinstance(sampler, DistributedSampler):
                    _shuffle_as_one_process(sampler, epoch)
                batches = iter(self._loader) if batches is None else batches
                batch = next(batches, self)
                if batch is self:
                    return
            if index >= skipped:
                yield batch
