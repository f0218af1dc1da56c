"""A Trainer's batches, for use outside its loops."""

import inspect
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.utils.data import BatchSampler, DataLoader, SequentialSampler, Subset

from prunelab.compat.lightning import datamodule_of, loader_of, training_batches
from prunelab.compat.overrides import overridden
from prunelab.data.contents import spread_sample
from prunelab.models.batches import moved
from prunelab.models.modes import device_of

_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


def transferred(trainer: Trainer, module: LightningModule, data: Any, batches: Iterable[Any]) -> Iterable[Any]:
    """The batches as a validation step would get them, but on the CPU. The hooks often normalise them."""
    owners = [data if data is not None and is_overridden(hook, data) else module for hook in _HOOKS]
    if not any(map(is_overridden, _HOOKS, owners)):
        return batches
    before, transfer, after = map(getattr, owners, _HOOKS)

    def each() -> Iterator[Any]:
        for batch in batches:
            # In the training stage, they may augment.
            with overridden("stage", [(trainer.state, RunningStage.VALIDATING)]), torch.no_grad():
                ready = after(transfer(before(batch, 0), device_of(module), 0), 0)
            yield moved(ready, torch.device("cpu"))

    return each()


def calibration_loader(trainer: Trainer, samples: int) -> Iterable[Any] | None:
    """`calibration_dataloader` of the data module or the LightningModule, or else the training data."""
    data, module = datamodule_of(trainer), trainer.lightning_module
    hook = getattr(data, "calibration_dataloader", None) or getattr(module, "calibration_dataloader", None)
    if hook is None:
        loader = training_batches(trainer)
    elif inspect.signature(hook).parameters:
        loader = hook(samples)
    else:
        loader = hook()
    return None if loader is None else transferred(trainer, module, data, loader)


def first_batch(trainer: Trainer) -> Iterator[Any]:
    """Of the training data, read only if it is asked for. A loader that can be gone through only once is spared."""
    loader = loader_of(trainer)
    if hasattr(loader, "__len__"):
        yield from islice(transferred(trainer, trainer.lightning_module, datamodule_of(trainer), loader), 1)


def sampled(loader: Any, count: int | None) -> Any:
    """A loader over a fixed sample of all its examples, if it is a plain one. They may be sorted."""
    if count is None or type(loader) is not DataLoader or type(loader.sampler) is not SequentialSampler:
        return loader
    if loader.batch_size is None or type(loader.batch_sampler) is not BatchSampler:
        return loader
    examples = Subset(loader.dataset, spread_sample(len(loader.sampler), count))
    return DataLoader(examples, loader.batch_size, collate_fn=loader.collate_fn)
