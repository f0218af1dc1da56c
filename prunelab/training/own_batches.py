"""Calibrate a LightningModule that the user wrote through its own `training_step`, whatever its batches are."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from copy import copy
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities import move_data_to_device
from lightning.pytorch.utilities.data import extract_batch_size
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor, nn
from torchmetrics import Metric

from prunelab.core.errors import InputError, first_line
from prunelab.core.notes import note
from prunelab.core.precision import is_out_of_memory
from prunelab.evaluation.task import summed_loss
from prunelab.finetune.extension import base_of
from prunelab.models.batches import OwnBatch, call, plain, sample_count, tensors_in
from prunelab.models.modes import calibrating, device_of, method_replaced
from prunelab.training.module import PrunableModule

_TORCHS_OWN = set(vars(nn.Module()))


def through_own_step(module: LightningModule, batches: Iterable[Any]) -> Iterator[Any]:
    """The batches, each with the way to run the module on it. `forward` stands in for a step that can't run."""
    run = None
    for index, batch in enumerate(batches):
        run = _way_to_run(module, batch) if index == 0 else run
        yield batch if run is None else OwnBatch(plain(batch), run, _count(batch))


def calibration_loss(module: LightningModule, batch: Any) -> Tensor:
    """Summed over what the batch scores."""
    if isinstance(module, PrunableModule):
        return summed_loss(module.task_for(batch), base_of(module.network), batch)
    if not module.automatic_optimization:
        raise InputError(
            "The method needs gradients, but a manual training_step would train. Prune with prune() first."
        )
    return _loss(module, batch.content if isinstance(batch, OwnBatch) else batch) * sample_count(batch)


def _way_to_run(module: LightningModule, batch: Any) -> Any:
    obstacle = "a manual training_step would train"
    if module.automatic_optimization:
        learners = {name for name, each in module.named_modules() if any(w.requires_grad for w in each.parameters())}
        run = partial(_step_output, learners)
        try:
            with calibrating(module):
                run(module, batch)
            return run
        except Exception as error:  # the batches may be for calibration alone, or the step may need its optimizer
            if is_out_of_memory(error):
                raise
            obstacle = f"its training_step fails on the batch ({first_line(error).rstrip('.')})"
    inner = [name for name, child in module.named_children() if next(child.parameters(), None) is not None]
    if not tensors_in(batch):
        raise InputError(
            f"Calibration runs the model, and {obstacle}. Give it batches of tensors in calibration_dataloader."
        )
    if not is_overridden("forward", module) and len(inner) != 1:
        raise InputError(
            f"Calibration runs the model, and {obstacle}. Give {type(module).__name__} a `forward` method."
        )
    if module.automatic_optimization and not any(
        hasattr(owner, "calibration_dataloader") for owner in (module, vars(module.trainer).get("datamodule"))
    ):
        note(f"{type(module).__name__} was calibrated through its forward pass, as {obstacle}")
    return None if is_overridden("forward", module) else partial(_inner_output, inner[0])


def _inner_output(name: str, module: nn.Module, batch: Any) -> Any:
    return call(module.get_submodule(name), batch)


def _step_output(learners: set[str], module: Any, batch: Any) -> Any:
    """What the last part that trains gave. The step itself returns only a loss, and some methods need predictions."""
    outputs: list[Any] = []
    with ExitStack() as hooks:
        for name, part in module.named_modules():
            if name in learners:
                hooks.enter_context(part.register_forward_hook(lambda _, __, output: outputs.append(output)))
        loss = _loss(module, batch)
    last = outputs[-1] if outputs and tensors_in(outputs[-1]) else loss
    return (last, loss) if isinstance(last, Tensor) and last is not loss else last


def _loss(module: Any, batch: Any) -> Tensor:
    """The step runs on a stand-in with the same layers, so that nothing logs, counts or collects the batch."""
    stand_in = object.__new__(type(module))
    for name, value in vars(module).items():
        is_users_container = isinstance(value, list | dict | set) and name not in _TORCHS_OWN
        vars(stand_in)[name] = copy(value) if is_users_container else value
    vars(stand_in)["log"] = _ignore
    metrics: dict[nn.Module, Any] = {part: _ignore for part in module.modules() if isinstance(part, Metric)}
    arguments = (batch if tensors_in(batch) else move_data_to_device(batch, device_of(module)), 0)
    with method_replaced("forward", metrics), method_replaced("update", metrics):
        output = stand_in.training_step(*arguments[: len(inspect.signature(module.training_step).parameters)])
    loss = output["loss"] if isinstance(output, Mapping) else output
    return torch.zeros(()) if loss is None else loss


def _ignore(*args: Any, **kwargs: Any) -> Tensor:
    return torch.zeros(())


def _count(batch: Any) -> int:
    try:
        return sample_count(batch) if tensors_in(batch) else extract_batch_size(batch)
    except (MisconfigurationException, TypeError):  # it has no tensor with a length
        return 1
