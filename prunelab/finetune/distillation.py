"""Learn from the dense network while fine-tuning."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.core.errors import InputError, check_at_least, check_positive
from prunelab.data.windows import UNLABELLED
from prunelab.evaluation.supervised import is_unlabelled
from prunelab.evaluation.task import Task
from prunelab.models.batches import real_tokens
from prunelab.models.blocks import TEACHER_INDEX, find_blocks, find_stacks, outputs_of
from prunelab.models.divergence import as_rows, hidden_error, kl_divergence


@dataclass(frozen=True)
class Distillation:
    """Train on (1 - weight) task loss + weight T² KL(dense ‖ pruned) + hidden_weight hidden error (Hinton et al.).

    Args:
        weight: The share of the loss that comes from the dense network's logits, from 0 to 1.
        temperature: T, which softens both networks' predictions.
        hidden_weight: Weighs the relative squared error of the blocks' outputs, averaged over the blocks.
    """

    weight: float = 0.5
    temperature: float = 1.0
    hidden_weight: float = 0.0

    def __post_init__(self) -> None:
        if not 0 <= self.weight <= 1:
            raise InputError(f"model.distillation.weight is {self.weight}, but it is a share from 0 to 1.")
        check_positive("model.distillation.temperature", self.temperature)
        check_at_least("model.distillation.hidden_weight", self.hidden_weight, 0)
        if not self.weight and not self.hidden_weight:
            raise InputError("model.distillation has weight and hidden_weight at 0. Raise one, or leave it out.")

    def check(self, network: nn.Module) -> None:
        if self.hidden_weight and not find_stacks(network):
            raise InputError("model.distillation.hidden_weight needs a network with a stack of blocks. Leave it at 0.")

    def losses(self, task: Task, network: nn.Module, dense: nn.Module, batch: Any) -> dict[str, Tensor]:
        """The loss to train on, under `loss`, and its parts."""
        blocks, dense_blocks = (find_blocks(each) if self.hidden_weight else [] for each in (network, dense))
        with torch.no_grad(), outputs_of(dense_blocks) as dense_hidden:
            dense_outputs, _ = task.predict(dense, batch)
        with outputs_of(blocks) as hidden:
            outputs, labels = task.predict(network, batch)
        if is_unlabelled(labels):
            labels = labels.where(labels != UNLABELLED, dense_outputs.argmax(-1))
        parts = {"task_loss": task.loss(outputs, labels)}
        loss = (1 - self.weight) * parts["task_loss"]
        if self.weight and labels.is_floating_point():
            parts["dense_error"] = task.dense_error(outputs, dense_outputs)
            loss = loss + self.weight * parts["dense_error"]
        elif self.weight and len(labels):
            parts["kl_divergence"] = kl_divergence(outputs, dense_outputs, self.temperature)
            loss = loss + self.weight * self.temperature**2 * parts["kl_divergence"]
        if self.hidden_weight:
            real = real_tokens(batch)
            twins = [dense_blocks[vars(block).get(TEACHER_INDEX, blocks.index(block))] for block in hidden]
            rows = [as_rows(output, real) for output in hidden.values()]
            parts["hidden_error"] = hidden_error(rows, [as_rows(dense_hidden[twin], real) for twin in twins])
            loss = loss + self.hidden_weight * parts["hidden_error"]
        return {"loss": loss, **parts}
