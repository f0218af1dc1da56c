"""The splits of a text, from their names to their tokens."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from torch import nn
from torch.utils.data import ConcatDataset, Dataset

from prunelab.core.errors import InputError
from prunelab.core.notes import note
from prunelab.data import sampling, windows
from prunelab.data.contents import Contents, SplitData, config_of, sampling_generator, tokenizer_of
from prunelab.data.decoding import file_kind
from prunelab.data.hub import Name, is_streamed, load_splits
from prunelab.data.overlap import PASSAGE, Lines, Passages, without_passages
from prunelab.data.protocol import RunProtocol
from prunelab.data.readers import TABLE_KINDS
from prunelab.data.sources import ALL_TURNS, DatasetSplit, Files, Stream, TextSource
from prunelab.data.splits import (
    HELD_OUT,
    LONGEST_CUT,
    choose_sources,
    cut_missing,
    deal_missing,
    held_out_among,
    key_of,
    pairs_apart,
    without_cuts,
)
from prunelab.data.tokens import stretches, tokenise, tokenise_start, transcoded

Bos = bool | Literal["auto", "required"]


class Corpus(Contents):
    splits: dict[str, np.ndarray]
    window: int

    def __init__(self, data: SplitData, column: str, window: int, bos: Bos, drop_last: bool) -> None:
        super().__init__(data)
        if bos not in (True, False, "auto", "required"):
            raise InputError(f"data.bos is {bos!r}, but it must be auto, required, true or false.")
        self.column = column
        self.window = window
        self.stride = window  # of held-out windows
        self.bos = bos
        self.drop_last = drop_last
        self._tokenizer: Any = None
        self._bos_id: int | None = None
        self._vocabulary: int | None = None
        self._show_progress = self._is_cut_to_scored = False
        self._calibrated: dict[int, list[np.ndarray]] = {}  # the windows given for each count that was asked for
        self._streamed: dict[str, tuple[int | None, str]] = {}  # each stream's limit, and the hash of its tokens

    @cached_property
    def sources(self) -> dict[str, TextSource]:
        sources = choose_sources(self.names, self._open, self._cut_before)
        by_name = (source for split, source in sources.items() if isinstance(self.names[split], str))
        if self.subset is not None and not any(isinstance(source, DatasetSplit) for source in by_name):
            self.refuse_subset()
        replay = sources.get("replay")
        if isinstance(replay, Stream) and self.rules.keeps_splits_apart:
            sources["replay"] = replace(replay, turns=ALL_TURNS[: -len(HELD_OUT)])
        return deal_missing(sources)

    def _open(self, key: str, name: Name) -> dict[str, TextSource]:
        """The splits that a name offers. Text that isn't divided into splits comes under UNSPLIT."""
        files = self.files(key, name)
        if files is not None:
            return {split: Files(paths, self.column, self.encoding) for split, paths in files.items()}
        kind = Stream if is_streamed(name) else DatasetSplit
        return {
            split: kind(str(name), rows, self.column) for split, rows in load_splits(key, name, self.subset).items()
        }

    def protocol(self) -> RunProtocol:
        streamed = {split: content for split, (_, content) in self._streamed.items()}
        protocol = super().protocol() | {
            "window": self.window,
            "stride": self.stride,
            "bos": self._bos_id is not None,
            "drop_last_window": self.drop_last,
            "tokenizer": self._tokenizer.name_or_path,
            "tokens": {split: len(tokens) for split, tokens in self.splits.items()},
        }
        return protocol | {"streamed": streamed} if streamed else protocol

    def follow(self, protocol: RunProtocol) -> None:
        super().follow(protocol)
        if self.bos == "auto":
            self.bos = protocol.get("bos", "auto")

    def limit_evaluation(self, stride: int | None, max_samples: int | None) -> None:
        if stride is not None and stride > self.window:
            raise InputError(
                f"evaluate.stride is {stride}, which would skip tokens. "
                f"Make it at most data.sequence_length, {self.window}."
            )
        self.stride, self.max_samples = stride or self.window, max_samples

    def dataset(self, split: str) -> windows.Windows:
        if held_out_among([split]):
            return windows.Windows(self.split(split), self.window, self.stride, self._bos_id, self.drop_last)
        return self._windows(self.split(split))

    def spaced_indices(self, split: str, count: int) -> list[int]:
        return self.dataset(split).evenly_spaced(count)

    def calibration_set(self, count: int) -> Dataset[Any]:
        split = "calibration" if "calibration" in self.sources else "train"
        if split not in self.sources:
            self.split(split)
        if self.sampling == "spaced":
            spaced = self._windows(self._pool(split, count))
            chosen = [spaced.text_of(index) for index in spaced.evenly_spaced(count)]
        else:
            chosen = self._drawn(split, count)
            self._checked(split, np.concatenate(chosen))
        self._calibrated[count] = chosen
        return ConcatDataset([self._windows(tokens) for tokens in chosen])

    def scored_indices(self, split: str) -> Sequence[int]:
        """The first windows, as the papers' protocols have it."""
        held_out = self.dataset(split)
        indices: Sequence[int] = range(len(held_out))
        may_overlap = split == "validation" and "calibration" in self.sources and self._calibrated
        if may_overlap and self.rules.keeps_splits_apart:
            same_text = split in self.sources and self.sources[split].is_same_as(self.sources["calibration"])
            length = min(PASSAGE, self.window // 2 if same_text else held_out.length)
            used = np.zeros(len(held_out.tokens), bool)
            for start, end in self._calibrated_passages(length).spans_in(held_out.tokens):
                used[start:end] = True
            stride = held_out.stride
            indices = [index for index in indices if not used[index * stride :][: held_out.length].any()]
        return indices if self._is_cut_to_scored else indices[: self.max_samples]

    def calibration_is_trained_on(self) -> bool:
        passages = self._calibrated_passages(min(PASSAGE, self.window - (self._bos_id is not None)))
        cuts = [split for split in HELD_OUT if split not in self.sources]
        lines = Lines([window for chosen in self._calibrated.values() for window in chosen], self._tokenizer)
        private = [self.splits[name] for name in ("train", "replay", *cuts) if name in self.splits]
        return any(passages.spans_in(tokens) or lines.spans_in(tokens) for tokens in private)

    def _calibrated_passages(self, length: int) -> Passages:
        return Passages((window for chosen in self._calibrated.values() for window in chosen), length)

    @staticmethod  # a method would carry the whole corpus to each of a loader's workers
    def collate(samples: list[Any]) -> Any:
        return windows.collate(samples)

    collate_for_scoring = collate_for_training = collate

    def prepare_for(self, model: nn.Module, show_progress: bool) -> None:
        tokenizer, config = tokenizer_of(model, self.window), config_of(model)
        read_enough = all(limit == self._limit(split) for split, (limit, _) in self._streamed.items())
        if tokenizer is self._tokenizer and read_enough:
            return
        self._tokenizer, self._show_progress, self._is_cut_to_scored = None, show_progress, False
        self._vocabulary, self._bos_id = getattr(config, "vocab_size", None), _bos_id(self.bos, tokenizer, config)
        tokens = {
            split: self._read(split, tokenizer, self._limit(split))
            for split, source in self.sources.items()
            # These are read once it is known how many windows calibration wants.
            if split != "calibration" or not (isinstance(source, Stream) or self.sampling == "random")
        }
        for split, ids in tokens.items():
            if isinstance(self.sources[split], Stream):
                self._streamed[split] = self._limit(split), hashlib.sha256(ids.data).hexdigest()
        if "replay" in tokens and "replay" not in self._streamed and self.rules.keeps_splits_apart:
            tokens["replay"] = without_cuts(tokens["replay"])
        given = held_out_among(tokens)
        self.splits = cut_missing(self._apart(tokens, given, tokenizer))
        self.splits = self._apart(self.splits, [split for split in HELD_OUT if split not in given], tokenizer)
        self._calibrated = {}
        short = [split for split in held_out_among(self.splits) if not len(self.dataset(split))]
        if short:
            raise InputError(
                f"data.drop_last_window is true, but the {short[0]} split has {len(self.splits[short[0]])} tokens, "
                "which fill no window. Lower data.sequence_length."
            )
        self._tokenizer = tokenizer

    def scored_tokens(self, split: str) -> np.ndarray:
        """A held-out split, as far as it is scored."""
        scored, held_out = self.scored_indices(split), self.dataset(split)
        return held_out.tokens[: (scored[-1] if scored else 0) * held_out.stride + held_out.length]

    def tokens_of(self, split: str, labels_too: bool) -> Iterator[np.ndarray]:
        return stretches(self._pool(split, max(self.calibration_counts, default=1), whole=True))

    def encode_again(self, model: nn.Module) -> None:
        """From the tokens in hand, so that each split has the same text as before, and the same text is scored."""
        old, new, config = self._tokenizer, tokenizer_of(model, None), config_of(model)
        splits = self.splits | {split: self.scored_tokens(split) for split in held_out_among(self.splits)}
        self.splits = {split: transcoded(ids, old, new) for split, ids in splits.items()}
        earlier = [transcoded(window, old, new) for chosen in self._calibrated.values() for window in chosen]
        self._calibrated = {0: earlier} if earlier else {}
        self._tokenizer, self._vocabulary, self._is_cut_to_scored = new, getattr(config, "vocab_size", None), True
        self._bos_id, self.drop_last = None if self._bos_id is None else new.bos_token_id, False

    def _apart(self, splits: dict[str, np.ndarray], held_splits: list[str], tokenizer: Any) -> dict[str, np.ndarray]:
        """The splits without any passage of those held-out ones."""
        splits = dict(splits)
        for held, other in pairs_apart(splits) if self.rules.keeps_splits_apart else ():
            if held in held_splits:
                is_given = held in self.sources
                splits[other] = without_passages(splits[other], other, splits[held], held, is_given, tokenizer)
        return splits

    def _windows(self, tokens: np.ndarray) -> windows.Windows:
        return windows.Windows(tokens, self.window, bos=self._bos_id)

    def _limit(self, split: str) -> int | None:
        """How many tokens of a stream the run will use. None for all."""
        wanted = self.wanted(split)
        limit = None if wanted is None else max(1, wanted) * self.window
        dealt = split in HELD_OUT and getattr(self.sources[split], "turns", ALL_TURNS) != ALL_TURNS
        return min(limit or LONGEST_CUT, max(LONGEST_CUT, self.window)) if dealt else limit

    def _read(self, split: str, tokenizer: Any, limit: int | None) -> np.ndarray:
        source = self.sources[split]
        if not isinstance(source, Stream):
            return self._checked(split, tokenise(source, tokenizer, self._show_progress))
        if limit is None:
            self.note_whole_stream(split)
        return self._checked(split, tokenise_start(source, tokenizer, limit, self._show_progress))

    def _checked(self, split: str, ids: np.ndarray) -> np.ndarray:
        if len(ids) < 2:
            raise InputError(
                f"{key_of(split)} ({self.names[split] or self.names['train']}) is empty. Name a file with text."
            )
        highest = max(stretch.max() for stretch in stretches(ids))
        if self._vocabulary and highest >= self._vocabulary:
            raise InputError(
                f"The tokenizer gives id {highest}, but the model knows {self._vocabulary} tokens. "
                "Set model.tokenizer to the model's own."
            )
        return ids

    def _pool(self, split: str, count: int, whole: bool = False) -> np.ndarray:
        """The text that calibration chooses from, joined. With `whole`, all that the run has of a stream."""
        if split in self.splits and (whole or not isinstance(self.sources[split], Stream)):
            return self.splits[split]
        pool = self._read(split, self._tokenizer, sampling.POOL * count * self.window)
        held_out = {name: self.splits[name] for name in held_out_among(self.splits)}
        return self._apart(held_out | {split: pool}, list(held_out), self._tokenizer)[split]

    def _drawn(self, split: str, count: int) -> list[np.ndarray]:
        source, generator, length = self.sources[split], sampling_generator(), self.window - (self._bos_id is not None)
        if not (isinstance(source, Files) and len(source.paths) == 1 and file_kind(source.paths[0]) not in TABLE_KINDS):
            cuts = [self.splits[name] for name in reversed(HELD_OUT) if split == "train" and name not in self.sources]
            held_out = sampling.reaching_into(self.splits[split], cuts, length) if cuts else b""
            documents = sampling.long_documents(source, self._tokenizer, length, count, generator)
            unseen = [name for name in held_out_among(self.splits) if split == "train" or name != "validation"]
            avoided = Passages(self.splits[name] for name in unseen if self.rules.keeps_splits_apart)
            drawn = sampling.draw(documents, length, count, generator, held_out, avoided)
            if len(drawn) == count:
                return drawn
            note(
                f"Too few documents of {key_of(split)} have {length} tokens, so calibration windows were drawn from "
                "the joined text"
            )
        pool = self._pool(split, count)
        return sampling.draw([pool], length, min(count, max(1, len(pool) - length + 1)), generator)


def _bos_id(bos: Bos, tokenizer: Any, config: Any) -> int | None:
    token = tokenizer.bos_token_id
    if bos is True and token is None:
        raise InputError("data.bos is true, but the tokenizer has no beginning-of-sequence token. Leave it out.")
    required = "gemma" in getattr(config, "model_type", "")  # its perplexity is meaningless without one
    added = tokenizer("")["input_ids"][:1] == [token]
    return token if {"auto": required or added, "required": required}.get(str(bos), bos) else None
