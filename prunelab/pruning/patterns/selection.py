"""Pick the lowest scores: exact counts, with ties broken by position."""

from bisect import bisect_right

import numpy as np
import torch
from torch import Tensor

_WIDEST_COMPARED_IN_PAIRS = 8


def kth_lowest(scores: Tensor, k: int) -> Tensor:
    """The k-th lowest score along the last dimension, counting from 1, with that dimension kept."""
    if scores.is_cpu:  # numpy selects several times as fast
        return torch.from_numpy(np.partition(scores.numpy(), k - 1)[..., k - 1 : k].copy())
    # On CUDA, kthvalue gives each row one block of threads, and a whole layer is one row.
    return scores.topk(k, largest=False, sorted=False).values.amax(-1, keepdim=True)


def lowest(scores: Tensor, count: int) -> Tensor:
    """Mark the `count` lowest scores along the last dimension."""
    if count == 0:
        return torch.zeros_like(scores, dtype=torch.bool)
    width = scores.shape[-1]
    if scores.ndim > 1 and width <= _WIDEST_COMPARED_IN_PAIRS:
        return _ranks(scores) < count
    threshold = kth_lowest(scores, count)
    chosen = scores <= threshold
    if chosen.count_nonzero() == count * (scores.numel() // width):
        return chosen
    below, tied = scores < threshold, scores == threshold
    return below | (tied & (tied.cumsum(-1) <= count - below.sum(-1, keepdim=True)))


def lowest_by_row(scores: Tensor, count: int, gone: Tensor) -> Tensor:
    """Mark `count` entries, spread as evenly over the rows as those that are already `gone` allow."""
    gone_by_row = gone.sum(1)
    levels = range(scores.shape[1] + 1)
    level = bisect_right(levels, count, key=lambda level: int(gone_by_row.clamp(min=level).sum())) - 1
    if level < 0:
        return gone.clone()
    chosen = lowest(scores.masked_fill(gone, -torch.inf), level) | gone
    left_over = count - int(chosen.count_nonzero())
    if left_over:
        next_scores, columns = scores.masked_fill(chosen, torch.inf).min(1)
        rows = lowest(next_scores.masked_fill(gone_by_row > level, torch.inf), left_over)
        chosen[rows, columns[rows]] = True
    return chosen


def _ranks(scores: Tensor) -> Tensor:
    """Each score's place along a short last dimension. Comparing all pairs beats millions of tiny sorts."""
    columns = scores.movedim(-1, 0).contiguous()
    ranks = torch.zeros_like(columns, dtype=torch.uint8)
    for later in range(len(columns)):
        for earlier in range(later):
            in_order = columns[earlier] <= columns[later]
            ranks[later] += in_order
            ranks[earlier] += ~in_order
    return ranks.movedim(0, -1)
