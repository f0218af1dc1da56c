"""Cut a stream of tokens into windows for a language model."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

IGNORED = -100  # the label of a token that isn't scored, as in torch's cross_entropy
UNLABELLED = -2  # in place of the class of an image that has none


class Windows(Dataset[dict[str, Tensor]]):
    """Windows that start every `stride` tokens. No token is labelled twice.

    With `bos`, each begins with that token, and holds one fewer of the text's.
    """

    def __init__(
        self,
        tokens: np.ndarray,
        length: int,
        stride: int | None = None,
        bos: int | None = None,
        drop_last: bool = False,
    ) -> None:
        self.tokens = tokens
        self.opening = np.array([] if bos is None else [bos], np.int64)
        self.length = length - len(self.opening)
        self.stride = min(stride or length, self.length)
        self.drop_last = drop_last

    def __len__(self) -> int:
        if self.drop_last:
            return max(0, 1 + (len(self.tokens) - self.length) // self.stride)
        count = 1 + max(0, math.ceil((len(self.tokens) - self.length) / self.stride))
        last = len(self.opening) + len(self.tokens) - (count - 1) * self.stride
        return count - (last < 2)  # a single token leaves nothing to predict

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        if not 0 <= index < len(self):
            raise IndexError(index)
        ids = torch.from_numpy(np.concatenate([self.opening, self.text_of(index)]))
        labels = ids.clone()
        if index:
            labels[: len(self.opening) + self.length - self.stride] = IGNORED
        return {"input_ids": ids, "labels": labels}

    def text_of(self, index: int) -> np.ndarray:
        return self.tokens[index * self.stride : index * self.stride + self.length]

    def evenly_spaced(self, count: int) -> list[int]:
        """The indices of up to `count` full windows, from the first to the last."""
        full = 1 + max(0, (len(self.tokens) - self.length) // self.stride)
        return np.linspace(0, full - 1, min(count, full)).astype(int).tolist()


def collate(windows: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    ids = [window["input_ids"] for window in windows]
    return {
        "input_ids": pad_sequence(ids, batch_first=True),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], batch_first=True),
        "labels": pad_sequence([window["labels"] for window in windows], batch_first=True, padding_value=IGNORED),
    }
