"""Texts for a sentence-transformers model."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from prunelab.core.errors import InputError, check_at_least
from prunelab.core.notes import note
from prunelab.data.columns import has_column
from prunelab.data.contents import SplitData, spread_sample
from prunelab.data.csv_files import header_of
from prunelab.data.decoding import file_kind, text_lines
from prunelab.data.examples import Examples, Itemised, Selection, hashed
from prunelab.data.hub import Name
from prunelab.data.overlap import check_share
from prunelab.data.protocol import RunProtocol
from prunelab.data.readers import TEXT_KINDS, check_example, located_rows, numbered, reading
from prunelab.data.rows import Located, truncation
from prunelab.data.sentence_rows import USUAL_COLUMNS, Layout, Row
from prunelab.data.splits import held_out_among, key_of, pairs_apart
from prunelab.models.batches import DENSE_INPUTS, PLACES, POOLED_TOKENS

_ROWS_JUDGED = 200
_TOKENISED_AT_ONCE = 1000
ROW, COLUMN, TEXT, ROLE, SCORE = range(5)  # what PLACES says of each text
ROLES = ("text", "query", "document")


@dataclass(eq=False, repr=False, kw_only=True)
class SentenceData(SplitData):
    """Texts for a model of embeddings, or pairs for a cross-encoder: in tables, or a text to a line.

    They need no labels, as the dense model's outputs are what is learned. Test rows may be scored pairs, or queries
    with their documents.

    Args:
        sequence_length: The most tokens of a text that are used. By default, as many as sentence-transformers uses.
        batch_size: Texts in a training batch, and rows in a test batch.
        text_columns: By default, every column of text. A score is of the first two.
        score_column: How similar a pair is. By default, a column of numbers called score, label or similarity.
    """

    sequence_length: int | None = None
    batch_size: int = 32
    text_columns: list[str] | None = None
    score_column: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_at_least("data.sequence_length", self.sequence_length, 4)
        self.contents = _Sentences(self)


class _Sentences(Itemised):
    """A held-out split stays in rows. For an embedding model, the others become their distinct texts."""

    only_tokens = False

    def __init__(self, data: SentenceData) -> None:
        super().__init__(data)
        self._columns, self._score_column = data.text_columns, data.score_column
        self._columns_seen: set[str] = set()
        self._numbers: dict[Row | str, int] = {}
        self.tokenizer: Any = None

    def open(self, key: str, name: Name) -> Mapping[str, Examples]:
        files = self.files(key, name)
        if files is None:
            splits = self.dataset_rows(key, name)
            return {split: _examples(self._parsed(numbered(rows, str(name)), str(name))) for split, rows in splits}
        return {
            split: _examples(chain.from_iterable(self._parsed(self._rows_of(path), str(path)) for path in paths))
            for split, paths in files.items()
        }

    def _rows_of(self, path: Path) -> Located:
        with reading(path):
            if file_kind(path) in TEXT_KINDS:
                yield from numbered(({"text": line} for line in text_lines(path, self.encoding)), str(path))
                return
            usual, is_csv = [*(self._columns or ()), *USUAL_COLUMNS], file_kind(path) in (".csv", ".tsv")
            columns = header_of(path, usual, self.encoding)[:1] if is_csv else usual
        yield from located_rows(path, columns, "text_columns", self.encoding)

    def _parsed(self, rows: Located, where: str) -> Iterator[Row]:
        rows = ((place, row) for place, row in rows if any(str(cell or "").strip() for cell in row.values()))
        first = list(islice(rows, _ROWS_JUDGED))
        if not first:
            return
        self._columns_seen.update(first[0][1])
        layout = Layout.of([row for _, row in first], where, self._columns, self._score_column)
        for place, row in chain(first, rows):
            check_example(row, place)
            parsed = layout.parse(row, place)
            if parsed:
                yield parsed

    def adapt_to(self, model: nn.Module) -> None:
        if not hasattr(model, "sentence_task"):
            raise InputError("SentenceData needs a PrunableModule around the model.")
        self._task: Any = model.sentence_task()  # type: ignore[operator]
        tokenizer = self.tokenizer_for(model)
        if self._length is None and self._task.settings.longest:
            self.limit = min(self._task.settings.longest, self.limit or self._task.settings.longest)
        if tokenizer is self.tokenizer:
            return
        if tokenizer.pad_token is None:
            raise InputError("The tokenizer has no padding token, so texts can't be batched. Set one, and save it.")
        self.tokenizer, self._is_as_dense = tokenizer, tokenizer.get_vocab() == self._task.dense_tokenizer.get_vocab()
        self._check_rows(is_private=model.recipe.privacy is not None)  # type: ignore[union-attr]
        rows = [row for examples in self.sources.values() for row in self.as_used(examples).inputs]
        lengths: list[int] = []
        for start in range(0, len(rows), _TOKENISED_AT_ONCE):
            lengths += map(
                len, tokenizer(*self._inputs(rows[start : start + _TOKENISED_AT_ONCE]), verbose=False).input_ids
            )
        self.count_truncated(lengths, "pairs" if self._task.takes_pairs else "texts")

    def _check_rows(self, is_private: bool) -> None:
        rows = [row for examples in self.sources.values() for row in examples.inputs]
        for column in (column for column in self._columns or () if not has_column(column, list(self._columns_seen))):
            raise InputError(f"data.text_columns has {column}, but no table has such a column.")
        trained = (row for split in ("train", "replay") if split in self.sources for row in self.sources[split].inputs)
        if is_private and any(len(row.texts) > 1 + self._task.takes_pairs for row in trained):
            raise InputError(
                "model.privacy protects one example, but each row of data.train makes several. Name "
                f"{'two columns' if self._task.takes_pairs else 'one column'} in data.text_columns."
            )
        if self._score_column and all(row.score is None for row in rows):
            raise InputError(f"data.score_column is {self._score_column}, but no table has it beside two texts.")
        for split, examples in self.sources.items():
            if self._task.takes_pairs and any(len(row.texts) < 2 for row in examples.inputs):
                raise InputError(
                    f"The model is a cross-encoder, which needs two texts in every row of {key_of(split)}."
                )

    def as_used(self, examples: Examples) -> Examples:
        return _examples(chain.from_iterable(map(_pairs_in, examples.inputs))) if self._task.takes_pairs else examples

    def prepare_for(self, model: nn.Module, show_progress: bool) -> None:
        super().prepare_for(model, show_progress)
        held_out = [row for split in held_out_among(self.splits) for row in self._rows(split)]
        numbered_alike: list[Row | str] = [*held_out, *_texts_of(held_out)]
        self._numbers = {each: index for index, each in enumerate(dict.fromkeys(numbered_alike))}
        if self._task.takes_pairs:
            return
        apart = pairs_apart(self.splits)
        for split in [split for split in self.splits if split not in held_out_among(self.splits)]:
            pairs = (zip(row.texts, row.roles, strict=True) for row in self._rows(split))
            singles = dict.fromkeys(chain.from_iterable(pairs))
            count = len(singles)
            for held in (held for held, other in apart if other == split):
                unseen = set(_texts_of(self._rows(held)))
                if held in self.sources:
                    check_share(len(unseen & {text for text, _ in singles}) / len(unseen), split, held)
                singles = {(text, role): None for text, role in singles if text not in unseen}
            if not singles:
                raise InputError(f"Every text of {key_of(split)} is also in a held-out split. Give other texts.")
            if len(singles) < count:
                note(f"{count - len(singles):,} {split} texts were left out, as they also occur in a held-out split")
            examples = _examples(Row((text,), (role,)) for text, role in singles)
            self.splits[split] = Selection(examples, np.arange(len(singles)), None)

    def _rows(self, split: str) -> list[Row]:
        selection = self.split(split)
        return [selection.examples.inputs[row] for row in selection.rows]

    def scored_indices(self, split: str) -> list[int]:
        if self._task.takes_pairs:
            return super().scored_indices(split)
        hashes = (hashed(text.encode() for text in row.texts) for row in self._rows(split))
        unused = [index for index, each in enumerate(hashes) if self._calibrated.isdisjoint(each)]
        return [unused[place] for place in spread_sample(len(unused), self.max_samples)]

    def calibrates_apart(self) -> bool:
        def texts(*splits: str) -> set[str]:
            return {text for split in splits if split in self.sources for text in _texts_of(self.sources[split].inputs)}

        return "calibration" in self.sources and texts("calibration").isdisjoint(texts("train", "replay"))

    def _inputs(self, rows: Sequence[Row]) -> list[list[str]]:
        """A tokenizer's positional arguments."""
        settings = self._task.settings
        case = str.lower if settings.lower_case else str
        if self._task.takes_pairs:
            return [
                [case(settings.prompts["text"] + row.texts[0]) for row in rows],
                [case(row.texts[1]) for row in rows],
            ]
        each = chain.from_iterable(zip(row.texts, row.roles, strict=True) for row in rows)
        return [[case(settings.prompts[role] + text) for text, role in each]]

    def _encoded(self, rows: Sequence[Row], tokenizer: Any) -> dict[str, Any]:
        batch = dict(tokenizer(*self._inputs(rows), padding=True, **truncation(self.limit), return_tensors="pt"))
        settings = self._task.settings
        if not settings.pools_prompt:
            lengths = {role: _prompt_length(tokenizer, prompt) for role, prompt in settings.prompts.items()}
            skipped = torch.tensor([lengths[role] for row in rows for role in row.roles])
            batch[POOLED_TOKENS] = batch["attention_mask"] * (batch["attention_mask"].cumsum(1) > skipped[:, None])
        return batch

    def collate(self, samples: list[Row]) -> dict[str, Any]:
        batch = self._encoded(samples, self.tokenizer)
        return (
            batch if self._is_as_dense else batch | {DENSE_INPUTS: self._encoded(samples, self._task.dense_tokenizer)}
        )

    def collate_for_scoring(self, samples: list[Row]) -> dict[str, Any]:
        return self.collate(samples) | {PLACES: self._places(samples)}

    def _places(self, rows: Sequence[Row]) -> Tensor:
        """In integers, with each score's bits as one, since Lightning may round a batch's floats to 16 bits."""
        places = []
        for row in rows:
            for column, text in enumerate(row.texts[:1] if self._task.takes_pairs else row.texts):
                score = int(np.float32(math.nan if row.score is None else row.score).view(np.int32))
                places.append([self._numbers[row], column, self._numbers[text], ROLES.index(row.roles[column]), score])
        return torch.tensor(places, dtype=torch.int32)

    def tokens_of(self, split: str, labels_too: bool) -> Iterator[np.ndarray]:
        """With every prompt, as the model will be served with them all."""
        yield from super().tokens_of(split, labels_too)
        for prompt in filter(None, self._task.settings.prompts.values()):
            yield np.array(self.tokenizer(prompt).input_ids)

    def protocol(self) -> RunProtocol:
        return super().protocol() | {"window": self.limit, "tokenizer": self.tokenizer.name_or_path}


def read_places(places: Tensor) -> Tensor:
    """As floats."""
    return torch.cat([places[:, :SCORE].float(), places[:, SCORE:].clone().view(torch.float32)], 1)


def _pairs_in(row: Row) -> Iterator[Row]:
    """Its own, and that of its query with each negative."""
    yield Row(row.texts[:2], row.roles[:2], row.score)
    for text, role in zip(row.texts[2:], row.roles[2:], strict=True):
        if role == "document":
            yield Row((row.texts[0], text), row.roles[:2])


def _examples(parsed: Iterable[Row]) -> Examples:
    rows = list(parsed)
    return Examples(
        rows,
        [(row.score, row.texts[0] == min(row.texts)) for row in rows],
        partial(map, _fingerprint, rows),
        {0: "the data"},
    )


def _fingerprint(row: Row) -> bytes:
    return "\0".join(sorted(row.texts)).encode()


def _texts_of(rows: Iterable[Row]) -> Iterator[str]:
    return chain.from_iterable(row.texts for row in rows)


def _prompt_length(tokenizer: Any, prompt: str) -> int:
    """With the special tokens before it, as sentence-transformers counts."""
    ids = tokenizer(prompt).input_ids if prompt else []
    return len(ids) - bool(ids and ids[-1] in tokenizer.all_special_ids)
