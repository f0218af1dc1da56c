"""Labelled text."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.core.errors import InputError, check_at_least
from prunelab.core.notes import note
from prunelab.data.contents import SplitData, tokenizer_of
from prunelab.data.examples import Examples
from prunelab.data.hub import Name
from prunelab.data.labelled import Labelled
from prunelab.data.protocol import RunProtocol
from prunelab.data.readers import find_column, has_column, read_table
from prunelab.data.sources import files_by_split


@dataclass(eq=False, repr=False, kw_only=True)
class TextClassificationData(SplitData):
    """Texts with a class each, from CSV, TSV, JSON Lines or Parquet files, folders of them, or hub data sets.

    Args:
        sequence_length: The most tokens of an example that are used.
        batch_size: Examples in a batch.
        text_column: By default, the one called text or sentence.
        pair_column: A second text, for tasks that compare two.
        label_column: Holds class numbers or class names.
    """

    sequence_length: int = 128
    batch_size: int = 32
    text_column: str | None = None
    pair_column: str | None = None
    label_column: str = "label"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_at_least("data.sequence_length", self.sequence_length, 4)
        self.contents = _Texts(self)


class _Texts(Labelled):
    head = "SequenceClassification"

    def __init__(self, data: TextClassificationData) -> None:
        super().__init__(data, data.label_column)
        self.text_column, self.pair_column, self.window = data.text_column, data.pair_column, data.sequence_length
        self.tokenizer: Any = None

    def open(self, key: str, name: Name) -> Mapping[str, Examples]:
        if (files := files_by_split(key, name)) is None:
            splits = self.dataset_splits(key, name)
            return {
                split: replace(self._examples([(str(name), rows)]), labels=labels) for split, rows, labels in splits
            }
        return {split: self._examples(map(self._table, paths)) for split, paths in files.items()}

    def _table(self, path: Path) -> tuple[str, Iterable[Mapping[str, Any]]]:
        return str(path), read_table(path, self.label_column, "label_column")

    def _examples(self, tables: Iterable[tuple[str, Iterable[Mapping[str, Any]]]]) -> Examples:
        texts: list[tuple[str, ...]] = []
        labels, starts = [], {}
        for where, rows in tables:
            starts[len(texts)] = where
            for number, row in enumerate(rows, start=1):
                cells = tuple(row[column] for column in self._text_columns(list(row), where))
                if not all(isinstance(cell, str) for cell in cells):
                    raise InputError(f"Row {number} of {where} has {cells[0]!r:.40} for text. Fix it, or remove it.")
                texts.append(tuple(cell.encode(errors="replace").decode() for cell in cells))
                labels.append(row[find_column(self.label_column, list(row), where, "label_column")])
                names_its_column = str(labels[-1]).strip().casefold() == self.label_column.casefold()
                if names_its_column and has_column(cells[0], list(row)):
                    raise InputError(
                        f"Row {number} of {where} repeats the header, with the label {labels[-1]!r}. Remove it."
                    )
        if empty := sum(not cells[0].strip() for cells in texts):
            note(f"{empty} of {len(texts)} examples have an empty text")
        return Examples(texts, labels, partial(map, _fingerprint, texts), starts)

    def _text_columns(self, present: Sequence[str], where: str) -> list[str]:
        usual = "sentence" if has_column("sentence", present) and not has_column("text", present) else "text"
        columns = {"text_column": self.text_column or usual, "pair_column": self.pair_column}
        return [find_column(column, present, where, key) for key, column in columns.items() if column]

    def adapt_to(self, model: nn.Module) -> None:
        self.tokenizer = tokenizer_of(model, self.window)
        if self.tokenizer.pad_token is None:
            raise InputError("The tokenizer has no padding token, so texts can't be batched. Set one, and save it.")

    def collate(self, samples: list[Any]) -> dict[str, Tensor]:
        texts, labels = zip(*samples, strict=True)
        columns = map(list, zip(*texts, strict=True))
        batch = self.tokenizer(*columns, padding=True, truncation=True, max_length=self.window, return_tensors="pt")
        return {**batch, "labels": torch.tensor(labels)}

    def protocol(self) -> RunProtocol:
        return super().protocol() | {"window": self.window, "tokenizer": self.tokenizer.name_or_path}


def _fingerprint(cells: tuple[str, ...]) -> bytes:
    return "\0".join(map(str.strip, cells)).encode()
