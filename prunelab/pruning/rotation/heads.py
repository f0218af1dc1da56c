"""Rotate between each head's values and the layer that reads them. Attention only averages the values."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.models.store import WeightStore
from prunelab.models.targets import Target
from prunelab.pruning.rotation.aims import Aim
from prunelab.pruning.rotation.moments import Moments
from prunelab.pruning.rotation.orthogonal import Descent, Rotations
from prunelab.pruning.rotation.rewrite import Rewrite
from prunelab.pruning.rotation.stream import Sublayer, watch_products

_PROBE_TOKENS = 8
_STEPS = 100
_RATE = 2.0  # these rotations are small and their gradients exact, so large early steps find better minima


@dataclass(frozen=True, eq=False)
class Heads:
    """Those of one attention layer.

    Attributes:
        rows: For each head of values, its outputs of `values`, which may hold the queries and keys too.
        sources: For each head that `output` reads, the head of values that it averages.
    """

    values: Target
    output: Target
    rows: Tensor
    sources: Tensor

    @property
    def axes(self) -> dict[str, Tensor]:
        columns = torch.arange(self.output.shape[1]).view(len(self.sources), -1)
        return {self.values.path: self.rows, self.output.path: columns}

    def trial(self) -> Tensor:
        return Rotations(torch.zeros(self.rows.shape[1])).random().expand(len(self.rows), -1, -1)

    def fold(self, rewrite: Rewrite, rotations: Tensor) -> None:
        def rotate_values(matrix: Tensor) -> Tensor:
            rotated = matrix.clone()
            rotated[self.rows] = rotations.to(matrix).mT @ matrix[self.rows]
            return rotated

        rewrite.change_outputs(self.values, rotate_values)
        rewrite.change_inputs(self.output, lambda matrix: self._rotated_output(matrix, rotations.to(matrix)))

    def learn(self, moments: Moments, stream_rotation: Tensor, aim: Aim) -> Tensor:
        """(heads of values, size, size)"""
        reader, writer = moments.layers[self.values.path], moments.layers[self.output.path]
        values = reader.rotated(self.values.matrix(), stream_rotation)[self.rows]
        output = writer.rotated(self.output.matrix(), stream_rotation)
        input_costs, output_costs = (each.stream_side.costs(stream_rotation) for each in (reader, writer))
        value_side, output_side = moments.head_sides[self.values.path], moments.head_sides[self.output.path]

        def harms(rotations: Tensor) -> Tensor:
            rotated_values, value_costs = (rotations.mT @ values).flatten(0, 1), value_side.costs(rotations).flatten()
            head_costs = output_side.costs(rotations[self.sources]).flatten()
            of_output = aim.harm(self._rotated_output(output, rotations), output_costs, head_costs)
            return torch.stack([aim.harm(rotated_values, value_costs, input_costs), of_output])

        start = torch.eye(self.rows.shape[1]).repeat(len(self.rows), 1, 1).to(output)
        first = harms(start)
        scale = (first.sum() if reader.is_measured and writer.is_measured else first).clamp(min=1e-30)
        descent = Descent(Rotations(torch.zeros(self.rows.shape[1])), start, _STEPS, _RATE)
        for _ in range(_STEPS):
            descent.step(lambda rotations: (harms(rotations) / scale).sum())
        return descent.result()

    def _rotated_output(self, matrix: Tensor, rotations: Tensor) -> Tensor:
        by_head = matrix.unflatten(1, (len(self.sources), -1)).transpose(0, 1)
        return (by_head @ rotations[self.sources]).transpose(0, 1).flatten(1)


def find_heads(store: WeightStore, sublayers: Sequence[Sublayer]) -> list[Heads]:
    """On a text of one token, attention gives the values as they are. That shows where each one goes."""
    network: Any = store.network
    if getattr(network, "main_input_name", None) != "input_ids":
        return []
    count, size = getattr(network.config, "num_attention_heads", 0), len(network.get_input_embeddings().weight)
    tokens = torch.randint(size, (_PROBE_TOKENS, 1), generator=torch.Generator().manual_seed(0))
    batch = {"input_ids": tokens} | ({"decoder_input_ids": tokens} if network.config.is_encoder_decoder else {})
    seen: dict[Target, Tensor] = {}

    def see(target: Target, vectors: Tensor) -> None:
        seen[target] = vectors.reshape(-1, vectors.shape[-1]).T.to("cpu", copy=True)

    def see_output(target: Target, module: nn.Module, args: Any, output: Tensor) -> None:
        see(target, output)

    def watch_readers(hooks: ExitStack) -> None:
        for reader in (reader for each in sublayers for reader in each.readers if reader.observable):
            hooks.enter_context(reader.module.register_forward_hook(partial(see_output, reader)))

    watch_products(store, batch, [each.writer for each in sublayers if each.writer.observable], see, watch_readers)
    pairs = [(reader, each.writer) for each in sublayers for reader in each.readers]
    found = (
        _heads(reader, writer, seen[reader], seen[writer], count)
        for reader, writer in pairs
        if reader in seen and writer in seen
    )
    return [heads for heads in found if heads]


def _heads(reader: Target, writer: Target, given: Tensor, taken: Tensor, count: int) -> Heads | None:
    """`given` has the reader's outputs and `taken` the writer's inputs, with a column for each token."""
    if not count or len(taken) % count or given.shape[1] != taken.shape[1]:
        return None
    distances, rows = torch.cdist(taken, given, compute_mode="donot_use_mm_for_euclid_dist").min(1)
    if (distances > 1e-4 * taken.norm(dim=1)).any():
        return None
    rows, sources = rows.view(count, -1).unique(dim=0, return_inverse=True)
    return Heads(reader, writer, rows, sources) if rows.numel() == len(rows.unique()) else None
