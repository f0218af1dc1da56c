"""Fold the norms' gains and a rotation of the stream into the weights (Ashkboos et al., 2024).

A norm without gains commutes with an orthogonal Q. So readers and embeddings become WQ, and writers become QᵀW.
"""

from functools import partial

import torch
from torch import Tensor

from prunelab.pruning.rotation.rewrite import Rewrite, bias_of
from prunelab.pruning.rotation.stream import Norm, Stream, quotient


def fold(rewrite: Rewrite, stream: Stream, rotation: Tensor | None, tied_gain: Tensor | None) -> None:
    """`tied_gain` is what the norm before a tied head keeps. The rotation may only mix channels that share it."""
    tables = set(stream.tables)
    for norm in stream.norms:
        _fold_norm(rewrite, norm, rotation, tied_gain if norm is stream.tied else None)
    if rotation is None:
        return

    def rotate_rows(matrix: Tensor) -> Tensor:
        return matrix @ rotation.to(matrix)

    def rotate_columns(matrices: Tensor) -> Tensor:
        return (rotation.to(matrices).T @ matrices.unflatten(0, (-1, stream.width))).flatten(0, 1)

    for table in stream.tables:
        rewrite.change(table, rotate_rows)
    for reader in (reader for norm in stream.norms for reader in norm.readers if reader.weight not in tables):
        rewrite.change_inputs(reader, rotate_rows)
    for sublayer in stream.sublayers:
        rewrite.change_outputs(sublayer.writer, rotate_columns)


def _fold_norm(rewrite: Rewrite, norm: Norm, rotation: Tensor | None, kept_gain: Tensor | None) -> None:
    kept_gain = torch.ones(norm.width) if kept_gain is None else kept_gain
    moving = torch.where(norm.gain == kept_gain, 1, norm.gain / kept_gain)
    if norm.weight is not None:
        rewrite.change(norm.weight, partial(_replaced, kept_gain - norm.offset))
    for reader in norm.readers:
        rewrite.change_inputs(reader, lambda matrix: matrix * moving.to(matrix))
    if norm.bias is None:
        return
    shift = norm.bias.detach().cpu().float()
    if norm.keeps_bias:
        kept = quotient(shift, moving)
        rewrite.change(norm.bias, partial(_replaced, kept if rotation is None else kept @ rotation.cpu()))
        return
    rewrite.change(norm.bias, torch.zeros_like)
    for reader in norm.readers:
        matrix, bias = reader.matrix(), bias_of(reader)
        assert bias is not None
        rewrite.change(bias, partial(_shifted, matrix @ shift.to(matrix)))


def _replaced(new: Tensor, old: Tensor) -> Tensor:
    return new.to(old)


def _shifted(shift: Tensor, bias: Tensor) -> Tensor:
    return bias + shift.to(bias).view_as(bias)


def levelled(gain: Tensor, spread: float) -> Tensor:
    """Make gains equal that are within a factor of `spread`, starting with the largest such group."""
    levels, left = gain.clone(), gain.nonzero()[:, 0]
    while len(left):
        ratios = gain[left] / gain[left, None]
        groups = (ratios >= 1) & (ratios <= spread)
        group = groups[groups.sum(1).argmax()]
        levels[left[group]] = gain[left[group]].median()
        left = left[~group]
    return levels
