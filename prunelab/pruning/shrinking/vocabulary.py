"""The tokens of a model's vocabulary."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from prunelab.compat.torch import tree_leaves
from prunelab.core.errors import InputError
from prunelab.core.notes import note
from prunelab.models.batches import OwnBatch, main_input, pieces, real_tokens, tensors_in
from prunelab.models.blueprint import ConfigChanges
from prunelab.models.modes import without_cache
from prunelab.models.pieces import Pieces
from prunelab.models.sampling import writes_text
from prunelab.models.slicing import keep
from prunelab.models.token_ids import configs_of, ids_in, phrases_in, renumbered
from prunelab.pruning.shrinking.base import Kept, ShrinkingContext
from prunelab.pruning.shrinking.units import Transformer, UnavailableError, Unit

PLACE = "vocabulary"
_SIZE_KEYS = ("vocab_size", "vocab_size_per_layer_input", "decoder_vocab_size")
_TOKEN_KEYS = ("input_ids", "decoder_input_ids")
_NATS_FOR_A_SPLIT = 7.0  # roughly what a token that must be spelled out adds to SmolLM2-135M's loss
_PREDICTED_TEXTS, _PREDICTED_LENGTH = 32, 128


@dataclass(frozen=True)
class CutVocabulary:
    """Attributes:
    new_ids: For each old id, the new one. A token that is gone has that of its first piece.
    apply: Cuts a copy of the model in the same way.
    """

    tokenizer: Any
    new_ids: Tensor
    apply: Callable[[nn.Module], None]


class Text(ABC):
    """The user's text, and the tokenizer that it is encoded by now."""

    tokenizer: Any

    @abstractmethod
    def tokens(self) -> Iterable[Tensor | np.ndarray]:
        """The ids of all the text that pruning may look at, in parts of any size."""

    @abstractmethod
    def follow(self, cut: CutVocabulary) -> None:
        """From now on, encode the text for the smaller model."""


def token_tensors(batch: Any, labels_too: bool) -> list[Tensor]:
    """Those of a batch that hold token ids, which may have negative marks among them."""
    if not isinstance(batch, Mapping):
        first, *others = tensors_in(batch)
        return [first, *(each for each in others if labels_too and each.ndim == 2 and each.max() > 1)]
    return [batch[key] for key in (*_TOKEN_KEYS, *["labels"] * labels_too) if isinstance(batch.get(key), Tensor)]


def with_ids(batch: Any, new_ids: Tensor, labels_too: bool) -> Any:
    """A batch with each token's id looked up in a table."""
    if isinstance(batch, OwnBatch):
        return replace(batch, content=with_ids(batch.content, new_ids, labels_too))
    tokens = {id(each) for each in token_tensors(batch, labels_too)}

    def looked_up(value: Any) -> Any:
        return value.where(value < 0, new_ids.to(value)[value.clamp(min=0)]) if id(value) in tokens else value

    if isinstance(batch, Mapping):
        return {key: looked_up(value) for key, value in batch.items()}
    return looked_up(batch) if isinstance(batch, Tensor) else [looked_up(each) for each in batch]


def predicts_tokens(model: Any) -> bool:
    return model.get_output_embeddings() is not None


def _expected_counts(context: ShrinkingContext) -> Tensor:
    """Each token's probability, summed over the starts of some calibration texts."""
    store, samples = context.store, [sample for batch in context.batches for sample in pieces(batch, 1)]
    sums = []
    with torch.no_grad(), store.whole(), without_cache(store.network):
        for sample in samples[:: math.ceil(len(samples) / _PREDICTED_TEXTS)]:
            ids = main_input(sample)
            real = next(iter(real_tokens(sample)), torch.ones_like(ids, dtype=torch.bool))
            start = ids[real][None, :_PREDICTED_LENGTH].to(store.device)
            sums.append(store.network(input_ids=start).logits[0].float().softmax(-1).sum(0).cpu())
    return torch.stack(sums).sum(0)


class Vocabulary(Unit):
    """Tokens stay in one order: those that the tokenizer needs, then the text's by their counts, then the likeliest.

    Each comes after those that it is merged from, so any number of the first is a working vocabulary.
    """

    name = PLACE

    def __init__(self, model: Transformer) -> None:
        super().__init__(model)
        self.size, text = model.setting("vocab_size"), model.text
        if not self.size:
            raise UnavailableError(f"a {model.config.model_type} has no tokens")
        if text is None or not hasattr(text.tokenizer, "get_vocab"):
            raise UnavailableError("that needs the model's tokenizer, and prunelab's own data or prune()'s batches")
        self._text: Text = text
        self._keys = [key for key in _SIZE_KEYS if model.setting(key) == self.size]
        axes = model.blueprint.axes(dict.fromkeys(self._keys, self.size + 1))
        if not axes or any(len(found) > 1 for found in axes.values()):
            raise UnavailableError(f"vocab_size doesn't set the embedding's size in a {model.config.model_type}")
        self.axes = {name: found[0] for name, found in axes.items()}
        try:
            self._pieces = Pieces(text.tokenizer)
            if not text.tokenizer.added_tokens_decoder.keys() >= set(range(self.size, len(text.tokenizer))):
                raise InputError(
                    f"the tokenizer has more tokens than the model's {self.size:,}, as the one from before a cut would"
                )
            self._counts = self._counted(text)
            self._likeliest = [token for token in self._pieces.likeliest_first if token < self.size]
            self._order, self._least = self._ordered()
            self._smaller_tokenizer(self.chosen(self._least))
        except InputError as error:
            raise UnavailableError(str(error)) from error

    def _counted(self, text: Text) -> np.ndarray:
        counts, templates = np.zeros(self.size, np.int64), tree_leaves(text.tokenizer.chat_template or [])
        words = (text.tokenizer(each, add_special_tokens=False, verbose=False).input_ids for each in templates)
        for part in chain(text.tokens(), words):
            ids = np.asarray(part, np.int64).ravel()
            counts += np.bincount(ids[(ids >= 0) & (ids < self.size)], minlength=self.size)
        return counts

    def _ordered(self) -> tuple[list[int], int]:
        """With how many of the first must stay."""
        order: dict[int, None] = {}

        def add(tokens: Iterable[int]) -> None:
            for token in tokens:
                if token not in order and token < self.size:
                    add(self._pieces.parts(token))
                    order[token] = None

        configs = list(configs_of(self.model.model))
        add(sorted(self._pieces.essential().union(*map(ids_in, configs), *map(phrases_in, configs))))
        least, seen = len(order), [token for token in self._likeliest if self._counts[token]]
        add(sorted(seen, key=lambda token: -self._counts[token]))
        add(self._likeliest)
        add(range(self.size))  # rows that only pad the embedding
        return list(order), least

    def rank_by_predictions(self, context: ShrinkingContext) -> None:
        """Which of the tokens that a text lacks would occur in more of it, a language model knows better than its
        tokenizer does."""
        if context.store.network is not self.model.model or not writes_text(self.model.model) or not context.batches:
            return
        expected = context.journal.once("tokens", lambda: {"counts": _expected_counts(context)})["counts"].tolist()
        self._likeliest = sorted(self._likeliest, key=lambda token: -expected[token])
        self._order, _ = self._ordered()

    def on(self, model: Transformer) -> Self:
        twin = copy(self)
        twin.model = model
        return twin

    def chosen(self, size: int) -> Kept:
        return {PLACE: sorted(self._order[:size])}

    def trials(self, size: int) -> list[Kept]:
        return [self.chosen(size)]

    def sizes(self) -> list[int]:
        return list(range(self.size, self._least - 1, -1))

    def fast_sizes(self, multiple: int) -> list[int]:
        return self._multiples(1)

    def counts(self) -> dict[str, int]:
        name, axis = next(iter(self.axes.items()))
        return {PLACE: self.model.tensor(name).shape[axis]}

    def changes(self, size: int) -> ConfigChanges:
        return dict.fromkeys(self._keys, size) | renumbered(self.model.config, self._new_ids(self.chosen(size)))

    def harms(self, sizes: list[int]) -> np.ndarray:
        """What each size should add to the loss on new text, for each of its tokens.

        New text has unseen tokens about as often as this text has tokens that occur only once (Good, 1953).
        """
        order, counts = np.array(self._order), self._counts
        ranks = np.full(self.size, self.size)
        ranks[self._likeliest] = np.arange(len(self._likeliest))
        dropped = counts.sum() - counts[order].cumsum()
        # How far the likeliest tokens reach, once those of the text are in.
        last_seen = max(self._least - 1, int(np.flatnonzero(counts[order]).max(initial=0)))
        reach = np.maximum.accumulate(np.where(np.arange(self.size) > last_seen, ranks[order], 0))
        once = np.sort(ranks[counts == 1])
        unseen = len(once) - np.searchsorted(once, reach, side="right")
        return (_NATS_FOR_A_SPLIT * (dropped + unseen) / max(1, counts.sum()))[np.array(sizes) - 1]

    def silenced(self, kept: Kept) -> AbstractContextManager[None]:
        return nullcontext()

    def remaining_outputs(self, outputs: Tensor, kept: Kept) -> Tensor:
        return outputs[..., kept[PLACE]]

    def before_and_after(self, batch: Any, kept: Kept) -> tuple[Any, Any]:
        """A token that goes is replaced by the commonest."""
        old_ids, new_ids = torch.tensor(kept[PLACE]), self._new_ids(kept)
        commonest = max(kept[PLACE], key=self._counts.__getitem__)
        table = torch.tensor([new_ids.get(token, new_ids[commonest]) for token in range(self.size)])
        labels_too = predicts_tokens(self.model.model)
        return with_ids(batch, old_ids[table], labels_too), with_ids(batch, table, labels_too)

    def cut(self, kept: Kept) -> None:
        model, new_ids = self.model, self._new_ids(kept)
        changes = [(config, renumbered(config, new_ids)) for config in configs_of(model.model)]
        for tensor, axis in {model.tensor(name): axis for name, axis in self.axes.items()}.items():
            keep(tensor, axis, kept[PLACE])
        model.blueprint.adopt(dict.fromkeys(self._keys, len(kept[PLACE])) | renumbered(model.config, new_ids))
        for config, own in changes:
            sizes = {key: len(kept[PLACE]) for key in _SIZE_KEYS if vars(config).get(key) == self.size}
            vars(config).update(own | sizes)

    def finish(self, kept: Kept) -> None:
        tokenizer, new_ids = self._smaller_tokenizer(kept), self._new_ids(kept)
        split = 1 - self._counts[kept[PLACE]].sum() / max(1, self._counts.sum())
        if split:
            note(f"The vocabulary is too small for all of the text's tokens, so the rarest {split:.2%} are spelled out")

        def new_id(token: int) -> int:
            if token in new_ids:
                return new_ids[token]
            piece = self._text.tokenizer.convert_ids_to_tokens(token) if self._counts[token] else None
            return tokenizer.backend_tokenizer.model.tokenize(piece)[0].id if piece else 0

        table = torch.tensor(list(map(new_id, range(self.size))))
        self._text.follow(CutVocabulary(tokenizer, table, lambda other: self.on(Transformer(other)).cut(kept)))

    def _new_ids(self, kept: Kept) -> dict[int, int]:
        return {old: new for new, old in enumerate(self._with_strays(kept))}

    def _smaller_tokenizer(self, kept: Kept) -> Any:
        return self._pieces.cut(list(self._with_strays(kept)))

    def _with_strays(self, kept: Kept) -> Iterator[int]:
        """A tokenizer may have added tokens for which the model has no row."""
        yield from kept[PLACE]
        yield from sorted(token for token in self._pieces.tokenizer.added_tokens_decoder if token >= self.size)
