"""Calibration for the first position of a text.

A language model parks its attention on the first token, which some neurons mark with a massive activation (Sun et al.,
2024). Which neurons do that depends on the token. A few dozen windows have only as many first tokens, so the neurons
for all the others look idle. Without them, every text that begins with one of those is predicted badly throughout.
"""

from collections.abc import Mapping
from typing import Any

import torch

from prunelab.models.batches import main_input, real_tokens

_COMMON, _RARE = 256, 256
_AT_ONCE = 256


def openings(batches: list[Any]) -> list[Any]:
    """Texts of two tokens, which begin with many different ones of the data's. None if its texts all begin alike."""
    texts = [main_input(batch) for batch in batches if isinstance(batch, Mapping | torch.Tensor)]
    if len(texts) < len(batches) or any(ids.ndim != 2 or ids.is_floating_point() or ids.shape[1] < 2 for ids in texts):
        return []
    firsts = torch.cat([ids[:, 0] for ids in texts])
    if len(firsts) > 1 and len(firsts.unique()) == 1:
        return []
    pairs = []
    for batch, ids in zip(batches, texts, strict=True):
        real = next(iter(real_tokens(batch)), torch.ones_like(ids, dtype=torch.bool))
        pairs.append(ids.unfold(1, 2, 1)[real[:, :-1] & real[:, 1:]].cpu())
    every = torch.cat(pairs)
    _, kinds, counts = every[:, 0].unique(return_inverse=True, return_counts=True)
    places = torch.full_like(counts, len(every)).scatter_reduce_(0, kinds, torch.arange(len(every)), "amin")
    by_count = places[counts.argsort(descending=True, stable=True)]
    rare = by_count[_COMMON:]
    chosen = every[torch.cat([by_count[:_COMMON], rare[:: -(-len(rare) // _RARE) or 1]])]
    return [{"input_ids": ids} if isinstance(batches[0], Mapping) else ids for ids in chosen.split(_AT_ONCE)]
