"""Encoder-decoder models: the loss on the target, and metrics of the text that they write."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric
from torchmetrics.text import WordErrorRate
from torchmetrics.utilities import dim_zero_cat
from transformers import GenerationMixin
from transformers.models.whisper.english_normalizer import BasicTextNormalizer, EnglishTextNormalizer

from prunelab.core.errors import required
from prunelab.data.windows import IGNORED
from prunelab.evaluation.languages import language_options
from prunelab.evaluation.metrics import Perplexity
from prunelab.evaluation.supervised import Classification
from prunelab.evaluation.task import count_rows
from prunelab.models.batches import REFERENCES
from prunelab.models.sampling import GREEDY

_USUAL_OUTPUT = 256  # tokens


class CorpusScore(Metric):
    """One of sacrebleu's metrics, from 0 to 1. It keeps the texts, since those score a whole corpus at once."""

    full_state_update = False
    higher_is_better = True
    pairs: list[Tensor]

    def __init__(self, name: str) -> None:
        super().__init__()
        self._metric = getattr(required("sacrebleu.metrics", "Scoring translations", "translation"), name)()
        self.add_state("pairs", [], dist_reduce_fx="cat")

    def update(self, found: list[str], wanted: list[str]) -> None:
        """As bytes, which processes can exchange."""
        lines = "".join(f"{json.dumps(pair)}\n" for pair in zip(found, wanted, strict=True))
        self.pairs.append(torch.tensor(list(lines.encode()), dtype=torch.int32).to(self.device, self.dtype))

    def compute(self) -> Tensor:
        lines = bytes(dim_zero_cat(self.pairs).int().tolist()).splitlines()
        found, wanted = zip(*map(json.loads, lines), strict=True)
        return torch.tensor(self._metric.corpus_score(found, [wanted]).score / 100, dtype=torch.float64)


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
        return {"bleu": CorpusScore("BLEU"), "chrf": CorpusScore("CHRF")} if self.tokenizer else {}

    def sequences(self, network: Any, batch: Any) -> tuple[list[Any], list[Any]]:
        inputs = {key: batch[key] for key in ("input_ids", "attention_mask") if key in batch}
        # Each has a limit of its own, so that a figure doesn't depend on how the examples are batched.
        limits = [self._limit(network, int(count)) for count in (batch["labels"] != IGNORED).sum(1)]
        inputs |= language_options(network, self.tokenizer, batch["labels"])
        given = inputs["decoder_input_ids"].shape[1] if "decoder_input_ids" in inputs else 1
        written = network.generate(**inputs, **GREEDY, max_new_tokens=max(limits))
        found = self._texts([row[given : given + limit] for row, limit in zip(written, limits, strict=True)])
        return found, self._references(batch)

    def _references(self, batch: Any) -> list[str]:
        if REFERENCES not in batch:
            return self._texts(batch["labels"])
        return [bytes(row[row != IGNORED].tolist()).decode() for row in batch[REFERENCES].cpu()]

    def _texts(self, rows: Iterable[Tensor]) -> list[str]:
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return [self.tokenizer.decode(row[row != IGNORED].tolist(), **options) for row in rows]

    def _limit(self, network: Any, reference_tokens: int = 0) -> int:
        """How many tokens the model may write."""
        positions = (getattr(network.config, key, None) for key in ("max_target_positions", "max_position_embeddings"))
        room = next(filter(None, positions), 2**20)
        return max(min(_USUAL_OUTPUT, room // 2), min(2 * reference_tokens, room - 2))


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
        normalise = self._normaliser(batch)
        return list(map(normalise, self._texts(written))), list(map(normalise, self._references(batch)))

    def _normaliser(self, batch: Any) -> Callable[[str], str]:
        """As in Whisper's paper. The English one makes "7" equal "seven"."""
        if REFERENCES in batch and (self.tokenizer.language or "en").lower() in ("en", "english"):
            return EnglishTextNormalizer(self.tokenizer.english_spelling_normalizer or {})
        return BasicTextNormalizer()
