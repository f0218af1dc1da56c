"""How far a smaller model's predictions are from the dense one's, on a few calibration samples."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from torch import Tensor, nn

from prunelab.compat.overrides import overridden
from prunelab.compat.torch import tree_map_only
from prunelab.models.batches import concatenated, divisible, main_input, pieces, tensors_in
from prunelab.pruning.learning.inputs import token_count
from prunelab.pruning.learning.teacher import Teacher, TeacherOutputs
from prunelab.pruning.shrinking.base import ShrinkingContext
from prunelab.pruning.shrinking.units import Transformer

_JUDGING_TOKENS = 3072
_JUDGED_LENGTH = 256  # the starts of many texts say more than a few whole ones
_FITTING_TOKENS = 4096  # or twice the widest layer's inputs
_MOST_JUDGED = 96  # samples, which matters for images and short texts


class Judge:
    """The samples are spread over all the calibration data, however that is batched.

    Attributes:
        fitting: Other samples than those that it judges by, if there are two or more, for a trial's refit.
    """

    def __init__(self, model: Transformer, context: ShrinkingContext) -> None:
        samples = [sample for batch in context.batches for sample in pieces(batch, 1)]
        starts = list(map(_start_of, samples))
        judged = _spread(list(range(len(samples))), starts, _JUDGING_TOKENS, min(_MOST_JUDGED, len(samples) // 2))
        others = [index for index in range(len(samples)) if index not in judged] or judged
        tokens = max(_FITTING_TOKENS, 2 * max(layer.shape[1] for layer in model.layers(model.names)))
        self.fitting = _joined([samples[index] for index in _spread(others, samples, tokens, len(others))])
        self.compute, network = context.compute_for(model.landmarks()), context.store.network
        with context.store.whole():
            self._teacher = Teacher(network, [], set(network.modules()), samples[0], self.compute)
            batches = _joined([starts[index] for index in judged])
            self._records = [TeacherOutputs.of(batch, self._teacher.record(batch)) for batch in batches]

    def harm(self, network: nn.Module) -> float:
        """The mean KL divergence, or the relative error if the outputs aren't logits."""
        counts = [token_count(record.batch) for record in self._records]
        with overridden("network", [(self._teacher, network)]):
            losses = [float(self._teacher.loss(record, 0)) for record in self._records]
        return fmean(losses, counts)


def _spread(indices: list[int], samples: Sequence[Any], tokens: int, most: int) -> list[int]:
    """One from the middle of each of some equal stretches, as many as have about that many tokens."""
    usual = sum(token_count(samples[index]) for index in indices) / len(indices)
    count = max(1, min(most, round(tokens / usual)))
    return [indices[(2 * place + 1) * len(indices) // (2 * count)] for place in range(count)]


def _start_of(sample: Any) -> Any:
    """Of a text with no padding. Anything else stays whole."""
    ids = main_input(sample)
    is_text = ids.ndim == 2 and not ids.is_floating_point() and token_count(sample) == ids.numel()
    if not is_text or not isinstance(sample, Tensor | Mapping) or any(t.shape != ids.shape for t in tensors_in(sample)):
        return sample
    return tree_map_only(Tensor, lambda tensor: tensor[:, :_JUDGED_LENGTH], sample)


def _joined(samples: list[Any]) -> list[Any]:
    """Neighbours of one shape run faster together."""
    batches: list[Any] = []
    for sample in samples:
        last = batches[-1] if batches else None
        if last is None or not _can_join(last, sample) or token_count(last) + token_count(sample) > 4 * _JUDGED_LENGTH:
            batches.append(sample)
        else:
            batches[-1] = concatenated([last, sample])
    return batches


def _can_join(batch: Any, sample: Any) -> bool:
    def shapes(each: Any) -> Any:
        named = each if isinstance(each, Mapping) else {"": each}
        is_plain = divisible(each) and all(isinstance(value, Tensor) and value.ndim for value in named.values())
        return is_plain and {key: value.shape[1:] for key, value in named.items()}

    return bool(shapes(batch)) and shapes(batch) == shapes(sample) and len(main_input(batch)) < 8
