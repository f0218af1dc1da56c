"""Means that weigh every token or example alike, however they were batched."""

import math
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric


class WeightedMean(Metric):
    """The mean of a loss over all rows, from its mean over each batch. Unlike MeanMetric, it keeps a NaN."""

    full_state_update = False
    higher_is_better = False
    total: Tensor
    count: Tensor

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("total", torch.tensor(0.0, dtype=torch.float64), dist_reduce_fx="sum")
        self.add_state("count", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, mean: Tensor, rows: int) -> None:
        self.total += mean.detach().to(self.total.device).double() * rows
        self.count += rows

    def compute(self) -> Tensor:
        return self.total / self.count


class Perplexity(WeightedMean):
    """The exponential of the mean cross-entropy over tokens."""

    def compute(self) -> Tensor:
        return (self.total / self.count).exp()


class BitsPerByte(WeightedMean):
    """The cross-entropy for each byte of the text, which unlike perplexity can be compared across vocabularies."""

    def __init__(self, token_bytes: Tensor) -> None:
        super().__init__()
        self._token_bytes = torch.nn.functional.pad(token_bytes, (0, 1))  # for ids that the tokenizer lacks

    def update(self, mean: Tensor, labels: Tensor) -> None:  # type: ignore[override]
        self.total += mean.detach().to(self.total.device).double() * len(labels)
        self.count += int(self._token_bytes[labels.cpu().clamp(max=len(self._token_bytes) - 1)].sum())

    def compute(self) -> Tensor:
        return self.total / self.count.clamp(min=1) / math.log(2)


class Accuracy(Metric):
    """The share of rows whose highest score is their label. It need not be told the number of classes."""

    full_state_update = False
    higher_is_better = True
    correct: Tensor
    count: Tensor

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("correct", torch.tensor(0), dist_reduce_fx="sum")
        self.add_state("count", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, outputs: Tensor, labels: Tensor) -> None:
        self.correct += (outputs.argmax(-1) == labels).sum()
        self.count += len(labels)

    def compute(self) -> Tensor:
        return self.correct.cpu().double() / self.count.cpu()  # not every accelerator has float64
