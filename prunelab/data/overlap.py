"""Find the passages that two texts share, and keep held-out ones out of what a model learns from."""

from collections.abc import Iterable, Iterator

import numpy as np

from prunelab.core.errors import InputError
from prunelab.core.notes import note
from prunelab.data.tokens import cached, stretches

PASSAGE = 32  # tokens; shorter runs recur by chance
MOST_SHARED = 0.2  # of a held-out split. Real data sets share a few rows, and a slip shares most.
_BASE = 0x9E3779B97F4A7C15  # odd, so it has an inverse modulo 2⁶⁴
_TABLE_BITS = 22
_TOKENS_AT_ONCE = 2**19

Spans = list[tuple[int, int]]


class Passages:
    """Every run of `length` tokens in some texts."""

    def __init__(self, texts: Iterable[np.ndarray], length: int = PASSAGE) -> None:
        self.length = length
        found = [hashes for text in texts for _, hashes in self._hashes(text)]
        self._known = np.unique(np.concatenate([np.empty(0, np.uint64), *found]))
        self._likely = np.zeros(2**_TABLE_BITS, bool)  # spares nearly every run the search
        self._likely[self._known >> np.uint64(64 - _TABLE_BITS)] = True

    def spans_in(self, tokens: np.ndarray) -> Spans:
        """Where another text has them, with runs that touch joined."""
        found = [np.empty(0, np.int64)]
        for offset, hashes in self._hashes(tokens):
            places = np.flatnonzero(self._likely[hashes >> np.uint64(64 - _TABLE_BITS)])
            nearest = self._known.take(self._known.searchsorted(hashes[places]), mode="clip")
            found.append(offset + places[nearest == hashes[places]])
        starts = np.concatenate(found)
        runs = np.split(starts, np.flatnonzero(np.diff(starts) > self.length) + 1)
        return [(int(run[0]), int(run[-1]) + self.length) for run in runs if len(run)]

    def _hashes(self, tokens: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """A polynomial hash of each run, as a difference of running sums."""
        size = min(len(tokens), _TOKENS_AT_ONCE + self.length)
        powers = np.full(size, _BASE, np.uint64).cumprod()
        inverses = np.full(size, pow(_BASE, -1, 2**64), np.uint64).cumprod()
        for index, stretch in enumerate(stretches(tokens, self.length - 1, _TOKENS_AT_ONCE)):
            if len(stretch) >= self.length:
                sums = np.zeros(len(stretch) + 1, np.uint64)
                np.cumsum(np.asarray(stretch, np.uint64) * powers[: len(stretch)], out=sums[1:])
                runs = sums[self.length :] - sums[: -self.length]
                yield index * _TOKENS_AT_ONCE, runs * inverses[: len(runs)] * np.uint64(_BASE)


def without_passages(tokens: np.ndarray, split: str, held_out: np.ndarray, held_split: str, given: bool) -> np.ndarray:
    """A split's tokens, less the passages that a held-out split has too. `given` is false if we cut that split."""
    length = max(PASSAGE // 2, min(PASSAGE, len(held_out)))
    spans = Passages([held_out], length).spans_in(tokens)
    if not spans:
        return tokens
    if given:
        copies = Passages((tokens[start:end] for start, end in spans), length)
        check_share(_size(copies.spans_in(held_out)) / len(held_out), split, held_split)
    if len(tokens) - _size(spans) < 2:
        raise InputError(f"All of data.{split} repeats the {held_split} text. Give text that doesn't repeat itself.")
    note(f"{_size(spans):,} tokens of the {split} text were left out, as they also occur in the {held_split} text")
    edges = [0, *(edge for span in spans for edge in span), len(tokens)]
    kept = (tokens[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))
    return cached(stretch for part in kept for stretch in stretches(part))


def check_share(share: float, split: str, held_split: str) -> None:
    if share > MOST_SHARED:
        raise InputError(
            f"{share:.0%} of data.{held_split} also occurs in data.{split}, so the {held_split} figures would mean "
            f"little. Remove it from data.{split}, or leave data.{held_split} out to have it cut from data.train."
        )


def _size(spans: Spans) -> int:
    return sum(end - start for start, end in spans)
