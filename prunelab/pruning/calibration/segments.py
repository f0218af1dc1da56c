"""Walk through a network one block at a time, each block seeing the pruned blocks before it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.core.notes import note
from prunelab.core.precision import Compute
from prunelab.models.batches import call, first_tensor, moved, prediction
from prunelab.models.blocks import find_stacks
from prunelab.models.modes import substituted
from prunelab.models.store import WeightStore
from prunelab.models.targets import Target
from prunelab.pruning.calibration.recording import BlockCall, InseparableBlocksError, record_stack

DenseWeights = dict[Tensor, Tensor]


@dataclass(eq=False)
class Segment(ABC):
    """Layers that are calibrated together, and a way to run them on each calibration batch.

    Attributes:
        module: What is on the device while the segment is pruned.
        block: The block that holds the targets. None for layers outside any stack.
        altered: Set this to a context for `run` to be in. `run_dense` isn't.
    """

    module: nn.Module
    block: nn.Module | None
    targets: list[Target]
    batches: Sequence[Any]
    compute: Compute
    dense_weights: DenseWeights = field(default_factory=dict, init=False)
    altered: Callable[[], AbstractContextManager[Any]] = field(default_factory=lambda: nullcontext, init=False)

    def own_parameters(self) -> list[nn.Parameter]:
        """What pruning this segment may change: its targets, and the norms and biases around them."""
        owners = [self.block] if self.block else [target.module for target in self.targets]
        vectors = [parameter for owner in owners for parameter in owner.parameters() if parameter.ndim < 2]
        return list(dict.fromkeys([weight for target in self.targets for weight in target.parameters()] + vectors))

    def entering_and_leaving(self, index: int) -> tuple[Tensor, Tensor]:
        """The block's input and its output."""
        entering = []

        def keep(module: nn.Module, args: Any, kwargs: Any) -> None:
            entering.append(first_tensor((args, kwargs)).clone())

        with (self.block or self.module).register_forward_pre_hook(keep, with_kwargs=True):
            leaving = self.run(index)
        return entering[0], leaving

    @abstractmethod
    def run(self, index: int) -> Tensor:
        """The output for a batch, with the weights as they are now."""

    @abstractmethod
    def run_dense(self, index: int) -> Tensor:
        """The output for a batch had nothing been pruned. Hooks can't count on seeing it run to the end twice."""


@dataclass(eq=False)
class IsolatedBlock(Segment):
    """A block run on its own. Its outputs overwrite its inputs, so memory doesn't grow with depth.

    Attributes:
        bypassed: Set this to have the block's inputs passed on as they are, as if it were gone.
    """

    _calls: list[BlockCall]
    _hidden: list[Tensor]
    _dense_hidden: list[Tensor]
    bypassed: bool = False
    _dense_done: set[int] = field(default_factory=set)

    def run(self, index: int) -> Tensor:
        with self.altered():
            return self._widened(self._hidden[index]) if self.bypassed else self._run_block(index, self._hidden[index])

    def silence(self, channels: Tensor) -> None:
        """Zero some channels of the block's inputs. The dense block still gets them."""
        for hidden in self._hidden:
            hidden.index_fill_(-1, channels.to(hidden.device), 0)

    def run_dense(self, index: int) -> Tensor:
        if index not in self._dense_done:
            with torch.no_grad(), substituted(self.dense_weights):
                _overwrite(self._dense_hidden, index, self._run_block(index, self._dense_hidden[index]))
            self._dense_done.add(index)
        return self._widened(self._dense_hidden[index])

    def pass_on(self) -> None:
        """Turn this block's inputs into those of the next."""
        for index in range(len(self.batches)):
            _overwrite(self._hidden, index, self.run(index))
            if self._dense_hidden:
                self.run_dense(index)

    def _widened(self, hidden: Tensor) -> Tensor:
        # A copy, since a block may write to its input.
        return hidden.to(self.compute.device, torch.promote_types(hidden.dtype, torch.float32), copy=True)

    def _run_block(self, index: int, hidden: Tensor) -> Tensor:
        with self.compute.forward():
            return self._calls[index].run_block(self.module, self._widened(hidden))


class _BlockDone(Exception):
    """Unlike an observer's StopForward, this leaves an output to return."""


class WholePass(Segment):
    """Layers that can only be reached by running the network from its start."""

    def run(self, index: int) -> Tensor:
        with self.altered():
            return self._run_network(index)

    def _run_network(self, index: int) -> Tensor:
        batch = moved(self.batches[index], self.compute.device)
        if self.block is None:
            with self.compute.forward():
                return prediction(call(self.module, batch))
        outputs = []

        def stop(module: nn.Module, args: Any, output: Any) -> None:
            outputs.append(first_tensor(output))
            raise _BlockDone

        with self.block.register_forward_hook(stop), suppress(_BlockDone), self.compute.forward():
            outputs.append(prediction(call(self.module, batch)))  # if the block never runs
        return outputs[0]

    def run_dense(self, index: int) -> Tensor:
        with torch.no_grad(), substituted(self.dense_weights):
            return self._run_network(index)


def _overwrite(stored: list[Tensor], index: int, value: Tensor) -> None:
    # Reusing the storage keeps long-lived tensors from fragmenting the heap.
    if stored[index].shape == value.shape:
        stored[index].copy_(value)
    else:
        stored[index] = value.to(stored[index])


def walk(
    store: WeightStore, targets: list[Target], batches: Sequence[Any], compute: Compute, follow_dense: bool
) -> Generator[Segment, None, None]:
    """Yield the segments that hold the targets, each on the device while the caller works on it.

    With `follow_dense`, each segment can also be run as it was before any of them changed.
    """
    stacks, parts = _by_stack(network := store.network, targets)
    originals: DenseWeights = {}
    spill = store.spiller()

    def prepared(segment: Segment, needed_later: bool) -> Segment:
        if follow_dense:
            own = {parameter: parameter.detach().clone() for parameter in segment.own_parameters()}
            present = set(segment.module.parameters())
            earlier = {parameter: value.to(parameter) for parameter, value in originals.items() if parameter in present}
            segment.dense_weights = own | earlier
            if needed_later:
                originals.update({parameter: spill(value.cpu()) for parameter, value in segment.dense_weights.items()})
        return segment

    def whole_passes(blocks: Sequence[nn.Module | None], members: list[Target]) -> Iterator[Segment]:
        with store.whole(changes=True):
            for block in blocks:
                inside = members if block is None else _inside(block, members)
                if inside:
                    with store.block(block, widens=False) if block and store.by_blocks else nullcontext():
                        yield prepared(WholePass(network, block, inside, batches, compute), needed_later=True)

    for position, (stack_index, members) in enumerate(parts, start=1):
        if stack_index is None:
            yield from whole_passes([None], members)
            continue
        blocks = stacks[stack_index]
        blocks = blocks[: max(index for index, block in enumerate(blocks) if _inside(block, members)) + 1]
        try:
            with Compute(compute.device, bf16=False).forward():
                recording = record_stack(network, blocks, batches, store.on_disk)
                with substituted({parameter: value.to(parameter) for parameter, value in originals.items()}):
                    dense_hidden = (
                        record_stack(network, blocks[:1], batches, store.on_disk).hidden if follow_dense else []
                    )
        except InseparableBlocksError as reason:
            names = (target.name for target in members)
            note(f"Calibrated by whole forward passes, as the blocks can't be run alone: {reason}", *names)
            yield from whole_passes(blocks, members)
            continue
        for index, block in enumerate(blocks):
            calls = [calls[index] for calls in recording.calls]
            inside = _inside(block, members)
            segment = IsolatedBlock(block, block, inside, batches, compute, calls, recording.hidden, dense_hidden)
            with store.block(block, next(iter(blocks[index + 1 :]), None)):
                if inside:
                    yield prepared(segment, needed_later=position < len(parts))
                if block is not blocks[-1]:
                    segment.pass_on()
            segment.dense_weights = {}


def count_segments(network: nn.Module, targets: list[Target]) -> int:
    stacks, parts = _by_stack(network, targets)
    return sum(
        1 if index is None else sum(bool(_inside(b, members)) for b in stacks[index]) for index, members in parts
    )


def _by_stack(
    network: nn.Module, targets: list[Target]
) -> tuple[list[list[nn.Module]], list[tuple[int | None, list[Target]]]]:
    """The stacks, and each run of targets with the index of its stack."""
    stacks = find_stacks(network)
    stack_of = {module: index for index, blocks in enumerate(stacks) for block in blocks for module in block.modules()}
    return stacks, [(index, list(run)) for index, run in groupby(targets, lambda target: stack_of.get(target.module))]


def _inside(block: nn.Module, targets: list[Target]) -> list[Target]:
    modules = set(block.modules())
    return [target for target in targets if target.module in modules]
