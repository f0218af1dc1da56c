"""Describe a fit to the memory estimate."""

from typing import Any

import torch
from lightning.pytorch import Trainer

from prunelab.compat.lightning import isolate_rng
from prunelab.data.contents import contents_of
from prunelab.models.batches import sample_count
from prunelab.training.budget.estimate import Step
from prunelab.training.loaders import transferred
from prunelab.training.module import PrunableModule

_AUTOCAST = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


def wanted_step(trainer: Trainer, module: PrunableModule, batch: Any) -> Step | None:
    if trainer.max_steps == 0:
        return None
    autocast = _AUTOCAST.get(trainer.precision)
    return Step(sample_count(batch), module.recipe.recompute_every, autocast, trainer.accumulate_grad_batches > 1)


def typical_batch(trainer: Trainer, module: PrunableModule, data: Any, loader: Any) -> Any:
    """A batch of the longest text. None is read if the config says how long. `loader` makes the training loader."""
    contents = contents_of(data)
    batch = None
    if contents is None or not (contents.only_tokens and contents.window):
        with isolate_rng():  # making the loader tokenises the data, which may settle `window`
            batch = next(iter(transferred(trainer, module, data, loader())), None)
    if contents and contents.only_tokens and contents.window:
        return {"input_ids": torch.zeros(data.batch_size, contents.window, dtype=torch.long)}
    return batch
