"""Encoder-decoder models: the loss on the target, and metrics of the text that they write."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric
from torchmetrics.text import SacreBLEUScore, WordErrorRate
from transformers import GenerationMixin
from transformers.models.whisper.english_normalizer import BasicTextNormalizer

from prunelab.data.windows import IGNORED
from prunelab.evaluation.metrics import Perplexity
from prunelab.evaluation.supervised import Classification
from prunelab.evaluation.task import count_rows
from prunelab.models.sampling import GREEDY

_CHRF_ORDERS = 6


class Bleu(SacreBLEUScore):
    """With sacreBLEU's default smoothing: the k-th order that has no match counts as 1/2ᵏ of one."""

    def compute(self) -> Tensor:
        matches, totals = self.numerator.cpu(), self.denominator.cpu()
        if not matches.any() or not totals.all():
            return torch.zeros(())
        smoothed = torch.where(matches > 0, matches, 0.5 ** (matches == 0).cumsum(0))
        brevity = (1 - self.target_len / self.preds_len).clamp(max=0).cpu()
        return ((smoothed / totals).log().mean() + brevity).exp()


class ChrF(Metric):
    """Popović (2015), as sacreBLEU computes it. torchmetrics leaves out the references of texts that match nothing."""

    full_state_update = False
    higher_is_better = True
    counts: Tensor

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.add_state("counts", torch.zeros(_CHRF_ORDERS, 3, dtype=torch.long), dist_reduce_fx="sum")

    def update(self, found: list[str], wanted: list[list[str]]) -> None:
        for text, (reference,) in zip(found, wanted, strict=True):
            for order in range(_CHRF_ORDERS):
                own, true = (_character_grams(each, order + 1) for each in (text, reference))
                self.counts[order] += self.counts.new_tensor(
                    [(own & true).total(), own.total() * bool(true), true.total()]
                )

    def compute(self) -> Tensor:
        matches, own, true = self.counts.cpu().double().T
        precision, recall = ((matches / each)[(own > 0) & (true > 0)].mean() for each in (own, true))
        return (5 * precision * recall / (4 * precision + recall)).nan_to_num()


def _character_grams(text: str, size: int) -> Counter[str]:
    text = "".join(text.split())
    return Counter(text[start : start + size] for start in range(len(text) - size + 1))


@dataclass(frozen=True)
class Seq2Seq(Classification):
    """Without a tokenizer, there are no metrics of text."""

    tokenizer: Any = None

    def predict(self, network: Any, batch: Any) -> tuple[Tensor, Tensor]:
        if isinstance(batch, Mapping) and "decoder_input_ids" not in batch and "labels" in batch:
            scored = batch["labels"] != IGNORED  # given the labels, the network shifts them itself
            return network(**batch).logits[scored], batch["labels"][scored]
        return super().predict(network, batch)

    def rows_in(self, network: nn.Module, batch: Any) -> int:
        return count_rows(batch["labels"])

    def metrics(self) -> dict[str, Metric]:
        return {"perplexity": Perplexity()}

    def sequence_metrics(self, network: nn.Module) -> dict[str, Metric]:
        return {"bleu": Bleu(), "chrf": ChrF()} if self.tokenizer else {}

    def sequences(self, network: Any, batch: Any) -> tuple[list[Any], list[Any]]:
        inputs = {key: batch[key] for key in ("input_ids", "attention_mask") if key in batch}
        written = network.generate(**inputs, **GREEDY, max_new_tokens=self._limit(network))
        return self._texts(written), [[text] for text in self._texts(batch["labels"])]

    def _texts(self, rows: Tensor) -> list[str]:
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return [self.tokenizer.decode(row[row != IGNORED], **options) for row in rows.cpu()]

    def _limit(self, network: Any) -> int:
        """The same for every batch, so that a figure doesn't depend on how the examples are batched."""
        positions = (getattr(network.config, key, None) for key in ("max_target_positions", "max_position_embeddings"))
        return min(256, next(filter(None, positions), 1024) // 2)


@dataclass(frozen=True)
class Transcription(Seq2Seq):
    def sequence_metrics(self, network: nn.Module) -> dict[str, Metric]:
        return {"wer": WordErrorRate()} if self.tokenizer else {}

    def sequences(self, network: Any, batch: Any) -> tuple[list[Any], list[Any]]:
        """Whisper's own `generate` would guess the language, which the batch states."""
        given = int(torch.argmax((batch["labels"][0] != IGNORED).int())) + 1
        prompt = {"decoder_input_ids": batch["decoder_input_ids"][:, :given]} if "decoder_input_ids" in batch else {}
        model = getattr(network, "base", network)
        generate: Any = GenerationMixin.generate
        written = generate(model, batch["input_features"], **prompt, **GREEDY, max_new_tokens=self._limit(network))
        found, wanted = (list(map(BasicTextNormalizer(), self._texts(rows))) for rows in (written, batch["labels"]))
        return found, wanted
