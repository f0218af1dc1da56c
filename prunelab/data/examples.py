"""Splits of separate examples, whatever they hold."""

import hashlib
import math
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn
from torch.utils.data import Dataset, Subset

from prunelab.core.errors import InputError
from prunelab.core.notes import note
from prunelab.data.classes import label_name
from prunelab.data.contents import Contents, SplitData, longest_example, sampling_generator, spread_sample, tokenizer_of
from prunelab.data.hub import Name, is_streamed, load_splits
from prunelab.data.overlap import check_share
from prunelab.data.protocol import RunProtocol
from prunelab.data.sources import Source, streamed_rows
from prunelab.data.splits import HELD_OUT, choose_sources, held_out_among, key_of, pairs_apart
from prunelab.data.windows import UNLABELLED

_CUT_SHARE = 0.05
_MOST_CUT = 5000
_LEAST_TO_CUT = 20  # rows, for one example in each held-out split
_LEAST_STREAMED = 2000  # examples to calibrate on, and to cut held-out splits from


@dataclass(eq=False)
class Examples(Source):
    """`fingerprints` yields, for each example, bytes that tell its input from any other.

    `starts` has each file's name under the index of its first example. Where examples with one fingerprint may still
    be different ones, `identities` tells those apart.
    """

    inputs: Any
    labels: Sequence[Any]
    fingerprints: Callable[[], Iterable[bytes]]
    starts: Mapping[int, str]

    identities: Callable[[], Iterable[bytes]] | None = None
    labelled: bool = True

    noun = "examples"

    def place(self, index: int) -> str:
        start = max(start for start in self.starts if start <= index)
        is_file = isinstance(self.inputs[index], Path)
        return str(self.inputs[index]) if is_file else f"Row {index - start + 1} of {self.starts[start]}"

    @cached_property
    def hashes(self) -> list[bytes]:
        """Equal for examples that are the same one, whatever their labels."""
        return hashed((self.identities or self.fingerprints)())

    @cached_property
    def digest(self) -> str:
        labels = "\n".join(str(label).strip() for label in self.labels)
        inputs = hashed(self.fingerprints()) if self.identities else self.hashes
        return hashlib.sha256(b"".join(inputs) + labels.encode()).hexdigest()

    def overlaps(self, other: Source) -> bool:
        return isinstance(other, Examples) and not set(self.hashes).isdisjoint(other.hashes)


@dataclass
class Selection(Dataset[Any]):
    examples: Examples
    rows: np.ndarray
    classes: Mapping[str, int] | None

    def __len__(self) -> int:
        return len(self.rows)

    def hashes(self) -> list[bytes]:
        return [self.examples.hashes[row] for row in self.rows]

    def __getitem__(self, index: int) -> Any:
        row = int(self.rows[index])
        if self.classes is None:
            return self.examples.inputs[row]
        if not self.examples.labelled:
            return self.examples.inputs[row], UNLABELLED
        return self.examples.inputs[row], self.classes[label_name(self.examples.labels[row])]


class Itemised(Contents):
    splits: dict[str, Selection]

    def __init__(self, data: SplitData) -> None:
        super().__init__(data)
        self._subset_used = False
        self._calibrated: set[bytes] = set()
        self._truncated: dict[str, int] = {}
        self._length: int | None = getattr(data, "sequence_length", None)
        self.window = self.limit = self._length  # `limit` is where an example is cut

    @abstractmethod
    def open(self, key: str, name: Name) -> Mapping[str, Examples]:
        """The splits that a name offers."""

    @abstractmethod
    def adapt_to(self, model: nn.Module) -> None:
        """Take from the model whatever encodes the inputs."""

    @cached_property
    def sources(self) -> dict[str, Examples]:
        sources = choose_sources(self.names, self.open, self._cut_before)
        if self.subset is not None and not self._subset_used:
            self.refuse_subset()
        for split, examples in sources.items():
            if not len(examples.labels):
                raise InputError(f"{key_of(split)} ({self.names[split] or self.names['train']}) has no examples.")
        return sources

    def dataset_rows(self, key: str, name: Name) -> Iterable[tuple[str, Any]]:
        """Each split of a data set, or the start of a stream."""
        self._subset_used |= isinstance(name, str)
        for split, loaded in load_splits(key, name, self.subset).items():
            role = split if split in HELD_OUT else key.removeprefix("data.")
            yield split, self._start_of(loaded, role, str(name)) if is_streamed(name) else loaded

    def _start_of(self, stream: Any, split: str, name: str) -> Any:
        import datasets

        wanted = 0 if split == "calibration" else self.wanted(split)
        if wanted is None:
            self.note_whole_stream(split)
        elif not held_out_among([split]):
            wanted = max(wanted + round(2 * _CUT_SHARE * _LEAST_STREAMED), _LEAST_STREAMED)
        rows = streamed_rows(stream.decode(False) if stream.features else stream, name)
        return datasets.Dataset.from_list(list(islice(rows, wanted)), features=stream.features)

    def prepare_for(self, model: nn.Module, show_progress: bool) -> None:
        self.adapt_to(model)
        self.divide(None)

    def as_used(self, examples: Examples) -> Examples:
        """What the model gets of a source. Splits are kept apart by that."""
        return examples

    def divide(self, classes: Mapping[str, int] | None) -> None:
        used = {split: self.as_used(examples) for split, examples in self.sources.items()}
        self.splits = {
            split: Selection(examples, np.arange(len(examples.labels)), classes) for split, examples in used.items()
        }
        replay = self.splits.get("replay")
        if replay is not None and self.rules.keeps_splits_apart:  # less what its own run may have held out
            _leave_out(replay, {replay.examples.hashes[row] for cut in self._cuts(replay, "replay") for row in cut})
        given = held_out_among(self.splits)
        self._keep_apart(given)
        self._cut_missing()
        self._keep_apart([split for split in HELD_OUT if split not in given])

    def refuse_unlabelled(self, splits: Iterable[str], advice: str) -> None:
        for split in splits:
            if split in self.splits and not self.splits[split].examples.labelled:
                raise InputError(f"{key_of(split)} has no labels. {advice}")

    def split(self, name: str) -> Any:
        """A held-out split that couldn't be cut is only missed by a run that scores it."""
        if name in HELD_OUT and name not in self.splits and "train" in self.splits:
            advice = f"Set data.{name}, or evaluate.enabled=false."
            self.refuse_unlabelled(["train"], f"So no {name} split is cut from it. {advice}")
            raise InputError(f"data.train has too few different examples to cut a {name} split from. {advice}")
        return super().split(name)

    def dataset(self, split: str) -> Dataset[Any]:
        return self.split(split)

    def calibration_set(self, count: int) -> Dataset[Any]:
        split = "calibration" if "calibration" in self.splits else "train"
        selection = self.split(split)
        if self.sampling == "spaced":
            indices = self.spaced_indices(split, count)
        else:
            indices = sampling_generator().permutation(len(selection))[:count].tolist()
        self._calibrated.update(selection.examples.hashes[row] for row in selection.rows[indices])
        return Subset(selection, indices)

    def scored_indices(self, split: str) -> list[int]:
        hashes = self.split(split).hashes()
        if not self.rules.spreads_samples:
            return list(range(len(hashes))[: self.max_samples])
        unused = [index for index, each in enumerate(hashes) if each not in self._calibrated]
        return [unused[place] for place in spread_sample(len(unused), self.max_samples)]

    def calibration_is_trained_on(self) -> bool:
        return not self.calibrates_apart()

    def spaced_indices(self, split: str, count: int) -> list[int]:
        size = len(self.split(split))
        return np.linspace(0, size - 1, min(count, size)).astype(int).tolist()

    def protocol(self) -> RunProtocol:
        sizes = {split: len(selection) for split, selection in self.splits.items()}
        return super().protocol() | {"examples": sizes, "truncated_examples": sum(self._truncated.values())}

    def tokenizer_for(self, model: nn.Module) -> Any:
        """The model's tokenizer. Its context sets `limit`, unless the user has."""
        tokenizer, self.limit = tokenizer_of(model, self._length), longest_example(model, self._length)
        return tokenizer

    def count_truncated(self, lengths: Sequence[int], what: str) -> None:
        """Of examples that have that many tokens."""
        limit = self.limit
        self.window = limit if max(lengths) > (limit or math.inf) else max(*lengths, self.window or 0)
        cut = [length for length in lengths if limit is not None and length > limit]
        self._truncated[what] = len(cut)
        if limit is not None and cut:
            note(
                f"{len(cut):,} of {len(lengths):,} {what} are longer than {limit:,} tokens, and lose their ends: "
                f"{sum(cut) - limit * len(cut):,} tokens in all. The longest has {max(cut):,}"
            )

    def _cut_missing(self) -> None:
        train = self.splits.get("train")
        if train is None or not train.examples.labelled:
            return
        missing = [split for split in HELD_OUT if split not in self.splits]
        for split, rows in zip(missing, self._cuts(train, "train"), strict=False):
            if len(rows):
                self.splits[split] = Selection(train.examples, rows, train.classes)
                train.rows = np.setdiff1d(train.rows, rows)

    def _cuts(self, whole: Selection, split: str) -> list[np.ndarray]:
        """The rows for two held-out splits: at random, since files are often sorted, but the same for every seed."""
        # A stream's cut mustn't depend on how far it was read.
        pool = whole.rows[:_LEAST_STREAMED] if is_streamed(self.names[split]) else whole.rows
        order = pool[np.random.RandomState(0).permutation(len(pool))]
        by_input: dict[Any, dict[str, int]] = defaultdict(dict)  # a row for each label or answer that an input has
        for row in order:
            key = whole.examples.hashes[row] if self.rules.keeps_splits_apart else row
            by_input[key][str(whole.examples.labels[row])] = row
        groups = [list(rows.values()) for rows in by_input.values()]
        size = min(max(int(_CUT_SHARE * len(groups)), len(pool) >= _LEAST_TO_CUT), _MOST_CUT, (len(groups) - 1) // 2)
        return [np.array(list(chain(*chosen)), int) for chosen in (groups[:size], groups[size : 2 * size])]

    def _keep_apart(self, held_splits: list[str]) -> None:
        """Leave those held-out splits' examples out of the others."""
        for held, other in pairs_apart(self.splits) if self.rules.keeps_splits_apart else ():
            if held not in held_splits:
                continue
            held_out, before = self.splits[held].hashes(), self.splits[other].hashes()
            count = _leave_out(self.splits[other], set(held_out))
            if count and held in self.sources:
                seen = set(before)
                check_share(sum(each in seen for each in held_out) / len(held_out), other, held)
            if count == len(before):
                raise InputError(f"Every example of {key_of(other)} is also in the {held} split. Give other examples.")
            if count:
                note(f"{count:,} {other} examples were left out, as they also occur in the {held} split")


def _leave_out(selection: Selection, hashes: set[bytes]) -> int:
    """Returns how many went."""
    going = np.array([each in hashes for each in selection.hashes()], bool)
    selection.rows = selection.rows[~going]
    return int(going.sum())


def hashed(fingerprints: Iterable[bytes]) -> list[bytes]:
    return [hashlib.sha256(fingerprint).digest() for fingerprint in fingerprints]
