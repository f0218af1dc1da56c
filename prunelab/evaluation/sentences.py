"""The tasks of sentence-transformers' models. They need no labels, as the dense model's outputs stand in."""

from abc import abstractmethod
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchmetrics import Metric

from prunelab.core.errors import InputError
from prunelab.data.sentences import read_places
from prunelab.evaluation.similarity import Agreement, RankAgreement, Retrieval, Spearman
from prunelab.evaluation.task import Task
from prunelab.models.batches import DENSE_INPUTS, PLACES, OwnBatch, call, prediction, sample_count
from prunelab.models.divergence import relative_error
from prunelab.models.modes import without_cache
from prunelab.models.sentences import Pooler, TextSettings, has_pooler, is_cross_encoder, text_settings


class Imitation(Task):
    """Args:
    dense: A frozen model of its own, with the tokenizer that it reads.
    is_first: Whether that is the first dense model. Agreement with any other isn't reported.
    """

    holds_dense = True
    takes_pairs: ClassVar[bool]
    settings: TextSettings

    def __init__(self, dense: nn.Module, dense_tokenizer: Any, is_first: bool) -> None:
        self._dense, self.dense_tokenizer, self.is_first = (
            dense.requires_grad_(False).eval(),
            dense_tokenizer,
            is_first,
        )

    @abstractmethod
    def outputs(self, network: nn.Module, batch: Any) -> Tensor:
        """A row for each sample."""

    def predict(self, network: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
        batch = batch.content if isinstance(batch, OwnBatch) else batch
        outputs = self.outputs(network, batch)
        with torch.no_grad(), without_cache(self._dense):
            return outputs, self.outputs(self._dense.to(outputs.device), batch.get(DENSE_INPUTS, batch)).float()

    def sequences_from(self, network: nn.Module, batch: Any, outputs: Tensor, labels: Tensor) -> tuple[Any, Any]:
        return outputs, read_places(batch[PLACES])

    def dense_error(self, outputs: Tensor, dense_outputs: Tensor) -> Tensor:
        return self.loss(outputs, dense_outputs)

    @abstractmethod
    def suits(self, network: Any) -> bool:
        """Whether another model reads its texts and makes its outputs in the same way."""

    def rows_in(self, network: nn.Module, batch: Any) -> int:
        return sample_count(batch)


class Embedding(Imitation):
    """The relative squared error of the embeddings. For unit vectors, that is 2 - 2 cos."""

    takes_pairs = False

    def __init__(self, network: Any, dense: nn.Module, dense_tokenizer: Any, is_first: bool) -> None:
        super().__init__(dense, dense_tokenizer, is_first)
        self._pooler, self._width = Pooler(network), network.config.get_text_config().hidden_size
        self.settings = self._pooler.text_settings

    def outputs(self, network: nn.Module, batch: Any) -> Tensor:
        return self._pooler.embed(network, batch)

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return relative_error(outputs, labels)

    def metrics(self) -> dict[str, Metric]:
        return {"agreement": Agreement()} if self.is_first else {}

    def sequence_metrics(self, network: nn.Module) -> dict[str, Metric]:
        return {"spearman": Spearman(), "ndcg_at_10": Retrieval(self._pooler.similarity)}

    def suits(self, network: Any) -> bool:
        return has_pooler(network) and self._pooler.is_like(Pooler(network)) and not self.fault_in_plan(network)

    def for_calibration(self, batch: Any) -> Any:
        return OwnBatch(batch, self.outputs, sample_count(batch))

    def fault_in_plan(self, network: Any) -> str | None:
        is_same = network.config.get_text_config().hidden_size == self._width
        return None if is_same else "the embeddings would have another size than the dense model's"


class PairScoring(Imitation):
    """The squared error of a cross-encoder's scores."""

    takes_pairs = True

    def __init__(self, network: Any, dense: nn.Module, dense_tokenizer: Any, is_first: bool) -> None:
        super().__init__(dense, dense_tokenizer, is_first)
        self.settings = text_settings(network)

    def outputs(self, network: nn.Module, batch: Any) -> Tensor:
        return prediction(call(network, batch))

    def suits(self, network: Any) -> bool:
        return is_cross_encoder(network) and text_settings(network) == self.settings

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return functional.mse_loss(outputs.float(), labels.float())

    def metrics(self) -> dict[str, Metric]:
        return {"agreement": RankAgreement()} if self.is_first else {}

    def sequence_metrics(self, network: nn.Module) -> dict[str, Metric]:
        return {"spearman": Spearman()}


def imitation_for(network: nn.Module) -> type[Embedding | PairScoring]:
    if has_pooler(network):
        return Embedding
    if is_cross_encoder(network):
        return PairScoring
    raise InputError(
        f"SentenceData is for a sentence-transformers model with a Pooling module, or a cross-encoder with one score, "
        f"and this {type(network).__name__} is neither. For classes, use TextClassificationData."
    )
