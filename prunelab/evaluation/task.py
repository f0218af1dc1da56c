"""What a task is."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

from torch import Tensor, nn
from torchmetrics import Metric

from prunelab.core.errors import InputError
from prunelab.data.windows import IGNORED
from prunelab.models.batches import sample_count
from prunelab.models.modes import evaluating, without_cache


class Task(ABC):
    """Turns a batch into predictions, and predictions into a loss and metrics.

    Attributes:
        holds_dense: Whether it has a dense model of its own, and measures the agreement with that itself.
    """

    holds_dense: ClassVar[bool] = False

    @abstractmethod
    def predict(self, network: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
        """Return the outputs and their labels, with one row for each thing that is scored and none for padding."""

    @abstractmethod
    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """The mean loss over the rows."""

    def metrics(self) -> dict[str, Metric]:
        """New metrics to report beside the loss. Each is updated with `(outputs, labels)`."""
        return {}

    def sequence_metrics(self, network: nn.Module) -> dict[str, Metric]:
        """Metrics of whole sequences, such as generated texts. Each is updated with what `sequences` returns."""
        return {}

    def sequences(self, network: nn.Module, batch: Any) -> tuple[list[Any], list[Any]]:
        """What the network makes of each example, and what it should."""
        return [], []

    def sequences_from(self, network: nn.Module, batch: Any, outputs: Tensor, labels: Tensor) -> tuple[Any, Any]:
        """`sequences`, given what `predict` returned, which may spare running the network again."""
        return self.sequences(network, batch)

    def dense_error(self, outputs: Tensor, dense_outputs: Tensor) -> Tensor:
        """What distillation lowers, where the labels aren't classes."""
        raise InputError(
            f"model.distillation.weight compares class scores, which {type(self).__name__} doesn't have. "
            "Make it 0, or give the task a `dense_error`."
        )

    def for_calibration(self, batch: Any) -> Any:
        """The batch as the stages are to run it, where the network's own output isn't the prediction."""
        return batch

    def fault_in_plan(self, network: nn.Module) -> str | None:
        """Why a smaller model wouldn't serve, if it wouldn't."""
        return None

    def rows_in(self, network: nn.Module, batch: Any) -> int:
        """What the loss of a batch is the mean over, so that the losses of its parts can be weighed."""
        with evaluating(network), without_cache(network):
            return count_rows(self.predict(network, batch)[1], batch)

    def predict_in_parts(self, network: nn.Module, batch: Any) -> Iterator[tuple[Tensor, Tensor]]:
        """`predict` for evaluation, where the rows may come a few at a time."""
        yield self.predict(network, batch)


def count_rows(labels: Any, batch: Any = None) -> int:
    if not isinstance(labels, Tensor):  # a detector's are lists of boxes
        return sample_count(batch)
    return labels.numel() if labels.is_floating_point() else int((labels.long() != IGNORED).sum())


class Counting(Task):
    """Another task, noting how many rows it last predicted. With none, the loss is zero and not NaN."""

    def __init__(self, task: Task) -> None:
        self.task, self.rows = task, 0

    def predict(self, network: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
        outputs, labels = self.task.predict(network, batch)
        self.rows = count_rows(labels, batch)
        return outputs, labels

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return self.task.loss(outputs, labels) if self.rows else 0 * outputs.float().sum()

    def dense_error(self, outputs: Tensor, dense_outputs: Tensor) -> Tensor:
        return self.task.dense_error(outputs, dense_outputs)


def summed_loss(task: Task, network: nn.Module, batch: Any) -> Tensor:
    counting = Counting(task)
    return counting.loss(*counting.predict(network, batch)) * counting.rows
