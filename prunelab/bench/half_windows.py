"""Windows of which only the second half is scored, as llama.cpp does it, laid so that those halves cover a text."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prunelab.core.errors import InputError
from prunelab.data.tokens import transcoded
from prunelab.data.windows import IGNORED

_LEAST_TOKENS = 16


@dataclass(frozen=True)
class HalfWindows:
    """Attributes:
    opening: The tokens that are only read, and `scored` those after them.
    length: Of the longest window that may be used.
    """

    opening: np.ndarray
    scored: np.ndarray
    tokenizer: Any
    length: int

    @classmethod
    def over(cls, tokens: np.ndarray, tokenizer: Any, length: int) -> "HalfWindows":
        if min(length, len(tokens)) < _LEAST_TOKENS:
            raise InputError(
                f"llama.cpp needs windows of {_LEAST_TOKENS} tokens or more, and a test text that fills one."
            )
        start = min(length, len(tokens)) // 2 + 1
        return cls(tokens[:start], tokens[start:], tokenizer, min(length, len(tokens)))

    def encoded_by(self, tokenizer: Any) -> "HalfWindows":
        """The same text is scored, whatever the vocabulary."""
        if tokenizer is self.tokenizer:
            return self
        whole = transcoded(np.concatenate([self.opening, self.scored]), self.tokenizer, tokenizer)
        start = len(transcoded(self.opening, self.tokenizer, tokenizer))
        return HalfWindows(whole[:start], whole[start:], tokenizer, min(self.length, 2 * start - 2))

    def windows(self) -> Tensor:
        """All are of one length, so a token or so for each is left over at the end."""
        count = math.ceil(len(self.scored) / (self.length // 2 - 1))
        step = len(self.scored) // count
        tokens = torch.from_numpy(np.concatenate([self.opening[-step - 2 :], self.scored])).long()
        windows = tokens.unfold(0, 2 * step + 2, step)[:count].clone()
        if self.tokenizer("a")["input_ids"][0] == self.tokenizer.bos_token_id:  # llama.cpp writes it over the first
            windows[:, 0] = self.tokenizer.bos_token_id
        return windows


def first_scored(windows: Tensor) -> int:
    return windows.shape[1] // 2 + 1


def as_batches(windows: Tensor, size: int) -> list[dict[str, Tensor]]:
    is_read = torch.arange(windows.shape[1]) < first_scored(windows)
    return [{"input_ids": each, "labels": each.masked_fill(is_read, IGNORED)} for each in windows.split(size)]
