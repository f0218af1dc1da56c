"""Tasks whose batches are inputs with labels: `(inputs, labels)`, or a dict with a `labels` key."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn import functional
from torchmetrics import Metric

from prunelab.core.errors import InputError
from prunelab.data.windows import IGNORED, UNLABELLED
from prunelab.evaluation.metrics import Accuracy
from prunelab.evaluation.task import Task, count_rows
from prunelab.models.batches import LABEL_KEYS, call, prediction


def find_labels(batch: Any) -> Tensor | None:
    if isinstance(batch, Mapping):
        return next((batch[key] for key in LABEL_KEYS if key in batch), None)
    return batch[-1] if isinstance(batch, tuple | list) and len(batch) > 1 else None


def is_unlabelled(labels: Any) -> bool:
    """Whether any of the classes is missing."""
    has_values = type(labels) is Tensor and not labels.is_meta  # an estimate runs on shapes alone
    return has_values and not labels.is_floating_point() and bool((labels == UNLABELLED).any())


def _labels(batch: Any) -> Tensor:
    labels = find_labels(batch)
    if labels is None:
        raise InputError("The batch has no labels. Make it (inputs, labels), or a dict with a `labels` key.")
    return labels


@dataclass(frozen=True)
class Classification(Task):
    """Cross-entropy and accuracy, with the classes along the output's last dimension."""

    def predict(self, network: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
        labels = _labels(batch).flatten()
        scored = labels != IGNORED
        outputs = prediction(call(network, batch)).flatten(0, -2)
        highest = int(labels.max())
        if highest >= outputs.shape[1]:
            raise InputError(
                f"The data has the label {highest}, but the network has only {outputs.shape[1]} classes. "
                "A classifier needs labelled data, as from --data=TextClassificationData or ImageData."
            )
        return outputs[scored], labels[scored]

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        if is_unlabelled(labels):
            raise InputError("The images have no labels, so there is no loss. Label them, or train with distillation.")
        return functional.cross_entropy(outputs.float(), labels)

    def metrics(self) -> dict[str, Metric]:
        return {"accuracy": Accuracy()}

    def rows_in(self, network: nn.Module, batch: Any) -> int:
        return count_rows(_labels(batch)) if type(self) is Classification else super().rows_in(network, batch)


@dataclass(frozen=True)
class Regression(Task):
    """Mean squared error."""

    def predict(self, network: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
        labels = _labels(batch)
        return prediction(call(network, batch)).reshape(labels.shape), labels

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return functional.mse_loss(outputs.float(), labels.float())

    def dense_error(self, outputs: Tensor, dense_outputs: Tensor) -> Tensor:
        return functional.mse_loss(outputs.float(), dense_outputs.float())

    def rows_in(self, network: nn.Module, batch: Any) -> int:
        return count_rows(_labels(batch)) if type(self) is Regression else super().rows_in(network, batch)
