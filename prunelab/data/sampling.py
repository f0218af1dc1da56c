"""Calibration windows drawn at random inside documents, as SparseGPT and Wanda draw theirs from C4."""

import heapq
from collections.abc import Iterable, Iterator
from itertools import cycle, islice
from typing import Any

import numpy as np

from prunelab.data.overlap import Passages
from prunelab.data.sources import Stream, TextSource
from prunelab.data.tokens import encode

POOL = 4  # a stream is read until it has given this many times the windows wanted
_PATIENCE = 200  # characters read for each token wanted, before a stream's documents count as too short
_CANDIDATES = 200  # for each window wanted. In C4, about one in ten of them has 2,048 tokens.
_LONGEST_DOCUMENT = 2**21  # characters
_PROBE = 16
_TRIES = 20


def long_documents(
    source: TextSource, tokenizer: Any, length: int, count: int, generator: np.random.Generator
) -> list[np.ndarray]:
    """The tokens of documents that hold a window. Empty if they are too few to stand for the source."""
    streamed, read = isinstance(source, Stream), 0

    def candidates() -> Iterator[str]:
        nonlocal read
        for text in source.documents():
            read += len(text)
            if len(text) >= length:  # spares tokenising most of the short ones
                start = generator.integers(max(1, len(text) - _LONGEST_DOCUMENT))
                yield text[start : start + _LONGEST_DOCUMENT]
            if streamed and read > _PATIENCE * count * length:
                return

    texts: Iterable[str] = candidates()
    if not streamed:
        texts = heapq.nsmallest(_CANDIDATES * count, texts, key=lambda _: generator.random())
    found, room, characters = [], 0, 0
    for text in texts:
        ids = encode(text, tokenizer)
        if len(ids) >= length:
            found.append(ids)
            room, characters = room + len(ids) // length, characters + len(text)
            if (room if streamed else len(found)) >= POOL * count:
                break
    return found if room >= count or 2 * characters > read else []


def draw(
    documents: list[np.ndarray],
    length: int,
    count: int,
    generator: np.random.Generator,
    held_out: bytes = b"",
    avoided: Passages | None = None,
) -> list[np.ndarray]:
    """A window from each document in a random order, and round again.

    None of them ends in the `held_out` tokens, or has an `avoided` passage.
    """
    order = islice(cycle(generator.permutation(len(documents))), _TRIES * count)
    places = ((documents[index], generator.integers(max(0, len(documents[index]) - length) + 1)) for index in order)
    windows = (document[start : start + length] for document, start in places)
    windows = (each for each in windows if avoided is None or not avoided.spans_in(each))
    # The very last token may be another when the document is tokenised with those after it.
    return list(
        islice((each for each in windows if not held_out or each[-_PROBE - 1 : -1].tobytes() not in held_out), count)
    )


def reaching_into(train: np.ndarray, cuts: list[np.ndarray], length: int) -> bytes:
    """The tokens that a window ends in if it runs into the splits that were cut from the end of train."""
    return np.concatenate([train[len(train) + 1 - min(_PROBE, length - 1) :], *cuts]).tobytes()
