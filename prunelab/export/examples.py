"""The shapes of a network's inputs, so that it can be traced or timed without keeping any of the user's data."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.models.batches import NOT_INPUTS, call, positional_inputs, prediction

InputShapes = list[dict[str, Any]]  # each input's name (None if it is positional), shape, dtype and highest value


def describe_inputs(network: nn.Module, batch: Any) -> InputShapes:
    named: list[tuple[str | None, Any]] = (
        [(name, value) for name, value in batch.items() if name not in NOT_INPUTS]
        if isinstance(batch, Mapping)
        else [(None, value) for value in positional_inputs(network, batch)]
    )
    return [
        {
            "name": name,
            "shape": list(value.shape[1:]),
            "dtype": str(value.dtype).removeprefix("torch."),
            "highest": None if value.is_floating_point() else int(value.max()),
        }
        for name, value in named
        if isinstance(value, Tensor)
    ]


def is_sequence(spec: Mapping[str, Any]) -> bool:
    return spec["highest"] is not None and len(spec["shape"]) == 1


def random_inputs(shapes: InputShapes, samples: int, length: int | None = None) -> list[Tensor]:
    """`length` replaces that of token sequences. Masks are all ones."""
    generator, tensors = torch.Generator().manual_seed(0), []
    for spec in shapes:
        size, dtype = (samples, *([length] if length and is_sequence(spec) else spec["shape"])), spec["dtype"]
        if spec["highest"] is None:
            tensors.append(torch.rand(size, generator=generator))
        else:
            least = spec["highest"] if "mask" in (spec["name"] or "") else 0
            tensors.append(
                torch.randint(least, spec["highest"] + 1, size, generator=generator).to(getattr(torch, dtype))
            )
    return tensors


class Predictor(nn.Module):
    """A network as a function from those inputs, in order, to one tensor."""

    def __init__(self, network: nn.Module, shapes: InputShapes) -> None:
        super().__init__()
        self.network = network
        self.names = [spec["name"] for spec in shapes]

    def forward(self, *inputs: Tensor) -> Tensor:
        return prediction(call(self.network, dict(zip(self.names, inputs, strict=True)) if self.names[0] else inputs))
