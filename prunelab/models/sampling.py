"""Draw from a network's predictions or from a list, with the same numbers on every device."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

# For `generate`. These override what a model's own generation settings say.
GREEDY: dict[str, Any] = {
    "do_sample": False,
    "num_beams": 1,
    "repetition_penalty": 1.0,
    "use_cache": True,
    "max_length": None,
}
_CLASSES_AT_ONCE = 256


def writes_text(network: Any) -> bool:
    """Whether this is a decoder-only language model from transformers."""
    return hasattr(network, "can_generate") and network.can_generate() and not network.config.is_encoder_decoder


def reshuffled(items: Sequence[T], generator: torch.Generator) -> Iterator[T]:
    """Pass after pass without end, each in a new order."""
    while True:
        yield from (items[index] for index in torch.randperm(len(items), generator=generator).tolist())


def draw(probabilities: Tensor, generator: torch.Generator) -> Tensor:
    """One class for each row: (rows, 1)."""
    # A stretch of classes first, then one of them: a running sum over a whole vocabulary is slow.
    stretches = torch.stack([part.sum(1) for part in probabilities.split(_CLASSES_AT_ONCE, 1)], 1)
    offsets = torch.arange(_CLASSES_AT_ONCE, device=probabilities.device)
    classes, last = _CLASSES_AT_ONCE * _draw(stretches, generator) + offsets, probabilities.shape[1] - 1
    return classes.gather(1, _draw(probabilities.gather(1, classes.clamp(max=last)) * (classes <= last), generator))


def _draw(weights: Tensor, generator: torch.Generator) -> Tensor:
    if not weights.isfinite().all():
        raise FloatingPointError("The network's predictions on the calibration data are NaN or infinite.")
    return torch.multinomial(weights.cpu(), 1, generator=generator).to(weights.device)
