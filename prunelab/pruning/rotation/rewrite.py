"""New values for a network's parameters, which can be tried out before any is written."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.compat.torch import tree_map_only
from prunelab.core.precision import HALF_DTYPES
from prunelab.models.batches import call, moved, prediction, real_tokens, tensors_in
from prunelab.models.blocks import find_blocks
from prunelab.models.divergence import as_rows, gives_logits, kl_divergence, relative_error
from prunelab.models.modes import substituted
from prunelab.models.store import WeightStore, tensors_of
from prunelab.models.targets import Target

Change = Callable[[Tensor], Tensor]

_INNER_STATES = ("hidden_state", "attentions", "past_key_values", "cache")  # in the keys of transformers' outputs


def bias_of(target: Target) -> Tensor | None:
    name = "bias" if target.attribute == "weight" else f"{target.attribute}_bias"
    bias = getattr(target.module, name, None)
    return bias if isinstance(bias, Tensor) else None


class Rewrite:
    """Each new value is computed when it is needed, in fp32, so the network is never copied.

    A change may depend on its own parameter, but must not read any other.
    """

    def __init__(self, store: WeightStore) -> None:
        self._store = store
        self._changes: dict[Tensor, list[Change]] = defaultdict(list)

    def change(self, parameter: Tensor, change: Change) -> None:
        self._changes[parameter].append(change)

    def change_inputs(self, target: Target, change: Change) -> None:
        """`change` gets the weight as (outputs, inputs)."""
        self.change(target.weight, lambda weight: target.as_weight(change(target.as_matrix(weight))))

    def change_outputs(self, target: Target, change: Change) -> None:
        """The same, and then it gets the bias as (outputs, 1)."""
        self.change_inputs(target, change)
        bias = bias_of(target)
        if bias is not None:
            self.change(bias, lambda values: change(values.reshape(-1, 1)).reshape(values.shape))

    def apply(self) -> None:
        for parameter in self._changes:
            parameter.detach().copy_(self._value(parameter))

    def run(self, batch: Any, rounded: bool = False) -> Any:
        """The network's output in fp32, on the new values. `rounded` first rounds them to their own dtypes."""
        with self._tried(rounded), torch.random.fork_rng([]):
            return call(self._store.network, tree_map_only(Tensor, _widened, moved(batch, self._store.device)))

    @contextmanager
    def _tried(self, rounded: bool) -> Iterator[None]:
        network, blocks = self._store.network, find_blocks(self._store.network)
        inside = {tensor for block in blocks for tensor in tensors_of(block)}

        def substitution(tensors: Iterable[Tensor]) -> AbstractContextManager[None]:
            floats = [each for each in tensors if each.is_floating_point()]
            return substituted({each: self._value(each, rounded) for each in floats})

        with self._store.whole(), ExitStack() as undo, ExitStack() as visit:
            undo.enter_context(substitution(each for each in tensors_of(network) if each not in inside))

            def enter(block: nn.Module, args: Any) -> None:
                visit.enter_context(substitution(tensors_of(block)))

            for block in blocks:
                undo.enter_context(block.register_forward_pre_hook(enter))
                undo.enter_context(block.register_forward_hook(lambda *_: visit.close()))
            yield

    def _value(self, parameter: Tensor, rounded: bool = False) -> Tensor:
        value = original = _widened(parameter.detach().to(self._store.device))
        for change in self._changes.get(parameter, ()):
            value = change(value)
        return (value.to(parameter.dtype).to(original.dtype) if rounded else value).contiguous()


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALF_DTYPES else tensor


class Outputs:
    """What a network gives on some batches, to hold rewrites against."""

    def __init__(self, rewrite: Rewrite, batches: Sequence[Any]) -> None:
        self._batches = batches
        self._expected = [self._results(rewrite, batch) for batch in batches]

    def error(self, rewrite: Rewrite) -> float:
        """The largest relative change of any output on the first batch. A shift of all logits doesn't count."""
        found, expected = self._results(rewrite, self._batches[0]), list(self._expected[0])
        if self._are_logits:
            found[0], expected[0] = (each - each.mean(1, keepdim=True) for each in (found[0], expected[0]))
        errors = [(own - other).norm() / (other.norm() + 1e-30) for own, other in zip(found, expected, strict=True)]
        return max(float(error.nan_to_num(torch.inf)) for error in errors)

    def divergence(self, rewrite: Rewrite, rounded: bool = False) -> float:
        """KL(before ‖ after), or the relative squared error for outputs that aren't logits."""
        measure, total = kl_divergence if self._are_logits else relative_error, 0.0
        for batch, (rows, *_) in zip(self._batches, self._expected, strict=True):
            total += len(rows) * float(measure(self._results(rewrite, batch, rounded)[0], rows).nan_to_num(torch.inf))
        return max(0.0, total / sum(len(rows) for rows, *_ in self._expected))

    def _results(self, rewrite: Rewrite, batch: Any, rounded: bool = False) -> list[Tensor]:
        """The rows of the prediction, and then any other outputs, such as those of a second head."""
        output = rewrite.run(batch, rounded)
        self._are_logits, main = gives_logits(output), prediction(output)
        if isinstance(output, Mapping):
            output = [value for key, value in output.items() if not any(word in str(key) for word in _INNER_STATES)]
        others = [each for each in tensors_in(output) if each is not main and each.is_floating_point()]
        return [as_rows(torch.atleast_2d(main), real_tokens(batch)), *others]
