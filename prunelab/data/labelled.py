"""Examples that have one class each."""

from collections.abc import Iterable
from functools import partial
from typing import Any, ClassVar

from torch import nn

from prunelab.core.errors import InputError
from prunelab.core.notes import note
from prunelab.data.classes import StrayLabelError, class_names, class_numbers, label_name, number_classes
from prunelab.data.columns import find_column
from prunelab.data.contents import SplitData, fit_head, needs_labels
from prunelab.data.examples import Itemised
from prunelab.data.hub import Name, is_streamed
from prunelab.data.protocol import RunProtocol
from prunelab.data.splits import held_out_among, key_of
from prunelab.models.heads import Head

HOW_TO_LABEL = "Put the images in a folder for each class, or give their metadata.csv a `label` column."
_SURELY_MIXED = 8  # examples, unless they are sorted


class Labelled(Itemised):
    head: ClassVar[Head]

    def __init__(self, data: SplitData, label_column: str) -> None:
        super().__init__(data)
        self._earlier: RunProtocol = {}
        self.label_column = label_column
        self._classes: dict[str, int] = {}
        self._numbered = True  # False where the labels are ignored
        self.stated_names: list[str] = []  # what a data set calls its class numbers

    def dataset_splits(self, key: str, name: Name) -> Iterable[tuple[str, Any, list[Any]]]:
        """Each split of a data set, with its rows and labels. Benchmarks hide their test labels behind -1."""
        for split, rows in self.dataset_rows(key, name):
            column = find_column(self.label_column, rows.column_names, str(name), "label_column")
            labels = list(rows[column])
            self.stated_names = getattr(rows.features[column], "names", None) or self.stated_names
            if all(label == -1 for label in labels):
                advice = f". To test on another, set data.test to {{path: {name}, split: validation}}."
                note(f"The {split} split of {name} has no labels, so it isn't used" + advice * (not self.names["test"]))
                continue
            if is_streamed(name) and len(labels) >= _SURELY_MIXED and len(set(map(str, labels))) == 1:
                raise InputError(
                    f"{key} is a stream, of which only the start is read, and all {len(labels):,} examples there have "
                    f"the label {labels[0]!r:.40}. It seems to be sorted, so set streaming to false."
                )
            yield split, rows, labels

    def follow(self, protocol: RunProtocol) -> None:
        super().follow(protocol)
        self._earlier = protocol

    def _recorded_classes(self) -> dict[str, int]:
        """On the same data, a run keeps the numbers that it began with."""
        same_data = self.hashes() == self._earlier.get("data_hashes")
        classes = {label_name(name): number for name, number in self._earlier.get("classes", {}).items()}
        return classes if same_data else {}

    def prepare_for(self, model: nn.Module, show_progress: bool) -> None:
        for split, examples in self.sources.items():
            if any(isinstance(label, list | dict) for label in examples.labels):
                raise InputError(f"{key_of(split)} has examples with several labels, but each must have one class.")
        labelled = [examples for examples in self.sources.values() if examples.labelled]
        names = {label_name(label) for examples in labelled for label in set(examples.labels)}
        if names:
            fit_head(model, self.head, partial(class_names, names, self.stated_names))
        self.adapt_to(model)
        self._numbered = needs_labels(model) and bool(names)
        try:
            classes = self._recorded_classes() if self._numbered else dict.fromkeys(sorted(names), 0)
            if names and not classes:
                classes = number_classes(names, self.stated_names, class_numbers(model))
        except StrayLabelError as stray:
            places = (
                examples.place(index)
                for examples in labelled
                for index, label in enumerate(examples.labels)
                if label_name(label) == stray.label
            )
            by_pandas = not stray.label and any(str(name) == "csv" for name in self.names.values())
            hint = " load_dataset reads None and NA as missing, unless given keep_default_na: false." * by_pandas
            raise InputError(f"{next(places, 'The data')} has {stray}{hint}") from None

        self._classes = classes
        self.divide(classes)
        if needs_labels(model):
            self.refuse_unlabelled(held_out_among(self.splits), f"Scoring needs them. {HOW_TO_LABEL}")

    def protocol(self) -> RunProtocol:
        return super().protocol() | {"classes": self._classes if self._numbered else {}}
