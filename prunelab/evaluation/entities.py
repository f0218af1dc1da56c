"""Tagging words, scored by whole entities."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from prunelab.data.windows import IGNORED
from prunelab.evaluation.supervised import Classification, find_labels
from prunelab.evaluation.task import count_rows


def entities(tags: Sequence[str]) -> set[tuple[str, int, int]]:
    """(type, first word, last word), read as conlleval does: an I- tag that continues nothing starts an entity."""
    found: list[tuple[str, int, int]] = []
    open_type = None
    for index, tag in enumerate(tags):
        prefix, _, kind = tag.partition("-")
        if kind and prefix in "IEL" and kind == open_type:
            found[-1] = (kind, found[-1][1], index)
        elif kind:
            found.append((kind, index, index))
        open_type = kind if kind and prefix in "BI" else None
    return set(found)


class EntityF1(Metric):
    """Over all entities together. One counts as right if its type and both its ends are."""

    full_state_update = False
    higher_is_better = True
    right: Tensor
    total: Tensor

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("right", torch.tensor(0), dist_reduce_fx="sum")
        self.add_state("total", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, found: list[list[str]], wanted: list[list[str]]) -> None:
        for own, true in zip(map(entities, found), map(entities, wanted), strict=True):
            self.right += len(own & true)
            self.total += len(own) + len(true)

    def compute(self) -> Tensor:
        return 2 * self.right.cpu().double() / self.total.cpu().clamp(min=1)


@dataclass(frozen=True)
class TokenClassification(Classification):
    def rows_in(self, network: nn.Module, batch: Any) -> int:
        return count_rows(find_labels(batch))

    def sequence_metrics(self, network: Any) -> dict[str, Metric]:
        tags = network.config.id2label.values()
        return {"f1": EntityF1()} if any(str(tag).startswith(("B-", "I-")) for tag in tags) else {}

    def sequences_from(self, network: Any, batch: Any, outputs: Tensor, labels: Tensor) -> tuple[Any, Any]:
        """The rows of `predict` as each sentence's predicted and true tags."""
        padded: Any = find_labels(batch)
        lengths, names = (padded != IGNORED).sum(1).tolist(), network.config.id2label
        found, wanted = (
            [[names[tag] for tag in sentence.tolist()] for sentence in tags.cpu().split(lengths)]
            for tags in (outputs.argmax(-1), labels)
        )
        return found, wanted
