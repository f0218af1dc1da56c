"""New values for a network's parameters, which can be tried out before any is written."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.models.batches import call, moved, prediction, real_tokens
from prunelab.models.blocks import find_blocks
from prunelab.models.divergence import as_rows, gives_logits, kl_divergence, relative_error
from prunelab.models.modes import substituted
from prunelab.models.store import WeightStore
from prunelab.models.targets import Target

Change = Callable[[Tensor], Tensor]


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

    @contextmanager
    def tried(self, rounded: bool = False) -> Iterator[None]:
        """Meanwhile the network runs in fp32 on the new values. `rounded` first rounds them to their own dtypes."""
        network, blocks = self._store.network, find_blocks(self._store.network)
        inside = {parameter for block in blocks for parameter in block.parameters()}

        def substitution(parameters: Iterable[nn.Parameter]) -> AbstractContextManager[None]:
            floats = [each for each in parameters if each.is_floating_point()]
            return substituted({each: self._value(each, rounded) for each in floats})

        with self._store.whole(), ExitStack() as undo, ExitStack() as visit:
            undo.enter_context(substitution(each for each in network.parameters() if each not in inside))

            def enter(block: nn.Module, args: Any) -> None:
                visit.enter_context(substitution(block.parameters()))

            for block in blocks:
                undo.enter_context(block.register_forward_pre_hook(enter))
                undo.enter_context(block.register_forward_hook(lambda *_: visit.close()))
            yield

    def _value(self, parameter: Tensor, rounded: bool = False) -> Tensor:
        wide = torch.promote_types(parameter.dtype, torch.float32)
        value = parameter.detach().to(self._store.device, wide)
        for change in self._changes.get(parameter, ()):
            value = change(value)
        return (value.to(parameter.dtype).to(wide) if rounded else value).contiguous()


class Outputs:
    """What a network gives on a batch, to hold rewrites against."""

    def __init__(self, store: WeightStore, batch: Any, rewrite: Rewrite | None = None) -> None:
        self._store, self._batch = store, batch
        self._rows = self._run(rewrite or Rewrite(store))

    def error(self, rewrite: Rewrite) -> float:
        """The relative size of the change. Logits are centred, as a shift of all of them means nothing."""
        rows, expected = self._run(rewrite), self._rows
        if self._are_logits:
            rows, expected = (each - each.mean(1, keepdim=True) for each in (rows, expected))
        return float(((rows - expected).norm() / expected.norm()).nan_to_num(torch.inf))

    def divergence(self, rewrite: Rewrite, rounded: bool = False) -> float:
        """KL(before ‖ after), or the relative squared error for outputs that aren't logits."""
        measure = kl_divergence if self._are_logits else relative_error
        return max(0.0, float(measure(self._run(rewrite, rounded), self._rows).nan_to_num(torch.inf)))

    def _run(self, rewrite: Rewrite, rounded: bool = False) -> Tensor:
        with rewrite.tried(rounded), torch.random.fork_rng([]):
            output = call(self._store.network, moved(self._batch, self._store.device))
        self._are_logits = gives_logits(output)
        return as_rows(torch.atleast_2d(prediction(output)), real_tokens(self._batch))
