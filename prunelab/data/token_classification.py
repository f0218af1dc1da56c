"""Sentences with a tag for each word."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from pyarrow import parquet
from torch import Tensor, nn

from prunelab.core.errors import InputError, check_at_least, nearest
from prunelab.core.notes import note
from prunelab.data.classes import class_names, class_numbers, label_name
from prunelab.data.columns import find_column, has_column
from prunelab.data.conll import read_conll
from prunelab.data.contents import SplitData, fit_head, needs_labels
from prunelab.data.decoding import file_kind
from prunelab.data.protocol import RunProtocol
from prunelab.data.readers import numbered, reading
from prunelab.data.rows import Located, Rows, padded, truncation
from prunelab.data.windows import IGNORED

_COLUMN_KINDS = {".conll", ".conll03", ".iob", ".iob2", ".bio", ".txt", ".tsv"}
_TABLE_KINDS = {".jsonl", ".ndjson", ".json", ".parquet"}
_USUAL_TAG_COLUMNS = ("ner_tags", "tags", "labels")


@dataclass(eq=False, repr=False, kw_only=True)
class TokenClassificationData(SplitData):
    """Words with a tag each: CoNLL columns, or rows with a list of each in JSON Lines, Parquet or a hub data set.

    Args:
        sequence_length: The most tokens of a sentence that are used. By default, all that the model can take.
        batch_size: Sentences in a batch.
        text_column: The list of words, in a table.
        label_column: The list of tags. By default, the one called ner_tags, tags or labels.
    """

    sequence_length: int | None = None
    batch_size: int = 32
    text_column: str = "tokens"
    label_column: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_at_least("data.sequence_length", self.sequence_length, 4)
        self.contents = _Sentences(self)


class _Sentences(Rows):
    file_kinds = _COLUMN_KINDS | _TABLE_KINDS

    def __init__(self, data: TokenClassificationData) -> None:
        super().__init__(data, [data.text_column], "text_column")
        self._words, self._named_tags = data.text_column, data.label_column
        self._tags = [data.label_column] if data.label_column else _USUAL_TAG_COLUMNS
        self._classes: dict[str, int] = {}

    def rows_of_file(self, path: Path) -> Located:
        if file_kind(path) == ".parquet":  # which may hold the names of its tags' numbers
            import datasets

            with reading(path):
                return self.rows_of_dataset(datasets.Dataset(parquet.read_table(path)), str(path))
        if file_kind(path) in _TABLE_KINDS:
            return super().rows_of_file(path)
        sentences = read_conll(path, self._words, self._named_tags, self.encoding)
        return ((where, {self._words: words, self._tags[0]: tags}) for where, words, tags in sentences)

    def rows_of_dataset(self, rows: Any, name: str) -> Located:
        column = self._tag_column(rows.column_names, name)
        names = getattr(getattr(rows.features[column], "feature", None), "names", None)
        return numbered((row | {column: [names[tag] for tag in row[column]]} if names else row for row in rows), name)

    def _tag_column(self, present: list[str], where: str) -> str:
        column = next((name for name in self._tags if has_column(name, present)), self._tags[0])
        return find_column(column, present, where, "label_column")

    def parse(self, row: Mapping[str, Any], where: str, folder: Path | None) -> tuple[tuple[str, ...], tuple[str, ...]]:
        words, tags = row[find_column(self._words, list(row), where)], row[self._tag_column(list(row), where)]
        if not (isinstance(words, list) and isinstance(tags, list) and 0 < len(words) == len(tags)):
            raise InputError(
                f"{where} must have a list of words and an equally long list of tags. Fix it, or remove it."
            )
        if not all(isinstance(word, str) for word in words) or not all(isinstance(tag, str | int) for tag in tags):
            raise InputError(f"{where} has a word that isn't text, or a tag that is missing. Fix it, or remove it.")
        return tuple(words), tuple(map(_tag_name, tags))

    def adapt_to(self, model: nn.Module) -> None:
        examples = self.all_examples()
        tags = set(chain.from_iterable(own for _, own in examples))
        fit_head(model, "TokenClassification", lambda: class_names(tags, ()))
        known = class_numbers(model)
        if needs_labels(model) and all(tag.isdecimal() for tag in tags):
            note(
                "The tags are numbers, which are taken for the model's own. For a new head, name them in order in "
                "model.labels, as entity F1 needs names such as B-person"
            )
        for tag in sorted(tags):
            number = known.get(tag.casefold(), int(tag) if tag.isdecimal() and int(tag) < len(known) else None)
            if number is None and needs_labels(model):
                where = next(self.places[each] for each in examples if tag in each[1])
                raise InputError(
                    f"{where} has the tag {tag!r}, which the model doesn't know. Its nearest are: "
                    f"{nearest(tag, known)}. For a new head on the data's own tags, set model.labels to []."
                )
            self._classes[tag] = number or 0
        tokenizer = self.tokenizer_for(model)
        if tokenizer is not self.tokenizer:
            if tokenizer.pad_token is None:
                raise InputError("The tokenizer has no padding token, so texts can't be batched. Set one, and save it.")
            self.tokenizer = tokenizer
            lengths = list(map(len, self._encoded(examples, verbose=False)["input_ids"]))
            self.count_truncated(lengths, "sentences")

    def _encoded(self, samples: list[Any], **options: Any) -> Any:
        """A word that gives no token, such as a zero-width space, would lose its tag. It is read as unknown."""
        tokenizer, sentences = self.tokenizer, [list(words) for words, _ in samples]
        if tokenizer.tokenize(" a") != tokenizer.tokenize("a") and not getattr(tokenizer, "add_prefix_space", False):
            sentences = [[f" {word}" for word in words] for words in sentences]  # as byte-level models saw them
        whole = tokenizer(sentences, is_split_into_words=True, verbose=False)
        for row, words in enumerate(sentences):
            for lost in set(range(len(words))) - set(whole.word_ids(row)):
                words[lost] = tokenizer.unk_token or "?"
        return tokenizer(sentences, is_split_into_words=True, **options)

    def collate(self, samples: list[Any]) -> dict[str, Tensor]:
        options = {"padding": True, "padding_side": "right", **truncation(self.limit)}
        batch, labels = self._encoded(samples, **options, return_tensors="pt"), []
        for row, (_, tags) in enumerate(samples):  # a word's tag goes to its first token
            words = batch.word_ids(row)
            firsts = (word if word != before else None for word, before in zip(words, [None, *words], strict=False))
            labels.append([IGNORED if word is None else self._classes[tags[word]] for word in firsts])
        return {**batch, "labels": padded(labels, IGNORED)}

    def protocol(self) -> RunProtocol:
        return super().protocol() | {"window": self.limit}


def _tag_name(tag: str | int) -> str:
    return re.sub(r"^[obiesul](-|$)", lambda start: start[0].upper(), label_name(tag))
