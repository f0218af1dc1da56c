"""Metrics of embeddings, and of a cross-encoder's scores."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torchmetrics import Metric
from torchmetrics.functional import spearman_corrcoef
from torchmetrics.utilities import dim_zero_cat

from prunelab.data.sentences import COLUMN, ROLE, ROLES, ROW, SCORE, TEXT

NOT_MEASURED = torch.empty(0)  # the data has nothing for the metric
_RANKS = 10
_QUERIES_AT_ONCE = 256


class Agreement(Metric):
    """The mean cosine between each embedding and the dense model's."""

    full_state_update = False
    higher_is_better = True
    total: Tensor
    count: Tensor

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("total", torch.tensor(0.0), dist_reduce_fx="sum")
        self.add_state("count", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, outputs: Tensor, labels: Tensor) -> None:
        self.total += functional.cosine_similarity(outputs.float(), labels.float()).sum()
        self.count += len(labels)

    def compute(self) -> Tensor:
        return self.total / self.count


class _Collected(Metric):
    """Keeps rows until the end. They are flat, so that a process which saw none can be joined with the others."""

    full_state_update = False
    higher_is_better = True
    values: list[Tensor]
    width: Tensor

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("values", [], dist_reduce_fx="cat")
        self.add_state("width", torch.tensor(0), dist_reduce_fx="max")

    def keep(self, *columns: Tensor) -> None:
        rows = torch.cat([each.float() for each in columns], 1)
        self.values.append(rows.flatten())
        self.width = self.width.new_tensor(rows.shape[1])

    def kept(self) -> Tensor:
        return dim_zero_cat(self.values).cpu().view(-1, int(self.width))


class RankAgreement(_Collected):
    """Spearman's correlation between a cross-encoder's scores and the dense model's."""

    def update(self, outputs: Tensor, labels: Tensor) -> None:
        self.keep(outputs, labels)

    def compute(self) -> Tensor:
        return spearman_corrcoef(*self.kept().double().T)


class Spearman(_Collected):
    """Between the data's scores and the model's: the cosines of the pairs' embeddings, or a cross-encoder's own."""

    def update(self, outputs: Tensor, places: Tensor) -> None:
        scored = places[:, SCORE].isfinite() & (places[:, COLUMN] < 2)
        self.keep(places[scored], outputs[scored])

    def compute(self) -> Tensor:
        first, second = _pairs(self.kept())
        if len(first[:, SCORE].unique()) < 2:
            return NOT_MEASURED
        found = (
            functional.cosine_similarity(_outputs(first), _outputs(second)) if len(second) else _outputs(first)[:, 0]
        )
        return spearman_corrcoef(found.double(), first[:, SCORE].double())


class Retrieval(_Collected):
    """nDCG at 10, where each query searches all the documents. A pair's gain is its score, or 1 if it has none."""

    def __init__(self, similarity: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._similarity = similarity

    def update(self, outputs: Tensor, places: Tensor) -> None:
        searched = places[:, ROLE] != ROLES.index("text")
        self.keep(places[searched], outputs[searched])

    def compute(self) -> Tensor:
        from sentence_transformers import SimilarityFunction

        rows = self.kept()
        gains: dict[float, dict[float, float]] = {}
        for query, document in zip(
            *(each[:, : SCORE + 1].nan_to_num(1).tolist() for each in _pairs(rows)), strict=True
        ):
            if query[SCORE] > 0:
                gains.setdefault(query[TEXT], {})[document[TEXT]] = query[SCORE]
        if not gains:
            return NOT_MEASURED
        queries, documents = (_by_text(rows[rows[:, ROLE] == ROLES.index(role)]) for role in ("query", "document"))
        numbers, corpus = list(documents), torch.stack(list(documents.values()))
        similarity, best = SimilarityFunction.to_similarity_fn(self._similarity), list[list[int]]()
        for some in torch.stack([queries[number] for number in gains]).split(_QUERIES_AT_ONCE):
            best += similarity(some, corpus).topk(min(_RANKS, len(corpus))).indices.tolist()
        found = (
            [own.get(numbers[index], 0) for index in ranked] for own, ranked in zip(gains.values(), best, strict=True)
        )
        ideal = (sorted(own.values(), reverse=True)[:_RANKS] for own in gains.values())
        return torch.stack(
            [_discounted(own) / _discounted(most) for own, most in zip(found, ideal, strict=True)]
        ).mean()


def _outputs(rows: Tensor) -> Tensor:
    return rows[:, SCORE + 1 :]


def _pairs(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The first texts and the second ones, in the same order, however the batches and processes divided them."""
    rows = rows[rows[:, ROW].argsort(stable=True)]
    return rows[rows[:, COLUMN] == 0], rows[rows[:, COLUMN] == 1]


def _by_text(rows: Tensor) -> dict[float, Tensor]:
    rows = rows[rows[:, TEXT].argsort(stable=True)]
    return dict(zip(rows[:, TEXT].tolist(), _outputs(rows), strict=True))


def _discounted(gains: list[float]) -> Tensor:
    return (torch.tensor(gains, dtype=torch.float64) / torch.arange(2, len(gains) + 2).log2()).sum()
