"""How much memory a run needs, from shapes alone."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.compat.lightning import isolate_rng
from prunelab.compat.torch import FakeTensorMode
from prunelab.core.errors import first_line
from prunelab.core.notes import note, unreported
from prunelab.finetune.base import Finetune
from prunelab.finetune.distillation import Distillation
from prunelab.finetune.extension import Extended, Extension, base_of
from prunelab.finetune.lora import LoRA, narrow_frozen
from prunelab.finetune.optimizer import OptimizerFactory
from prunelab.finetune.recompute import recompute_blocks
from prunelab.models.blocks import find_blocks, find_stacks
from prunelab.models.modes import without_cache
from prunelab.pruning.masks import Masks
from prunelab.stages.base import Stage
from prunelab.stages.memory import Memory, Shapes
from prunelab.stages.stage_list import StageList
from prunelab.training.budget.footprint import Estimate
from prunelab.training.budget.tracing import AnyTask, empty_batch, empty_copy, peak_bytes

_TRACED_BLOCKS = (4, 8)  # a deeper stack is traced at these two depths, and the rest is a straight line

_MOST_SLACK = 300_000_000  # glibc's heap, as measured on distilgpt2


@dataclass(frozen=True)
class Step:
    """How a training step is run. `recompute_every` is as in `recompute_blocks`."""

    samples: int
    recompute_every: int = 0
    autocast: torch.dtype | None = None
    accumulates: bool = False  # whether earlier gradients wait while it runs


@dataclass
class Workload:
    """A run, as far as its memory goes. The network's values are never read, so it may be on the meta device.

    Attributes:
        example: A batch, of which only the shape of one sample counts.
        process: What Python and the libraries take.
        in_training: The stage that a mask policy goes on with.
        shards: Over how many processes the weights and their training state are spread.
        returns_freed: Whether the allocator has been told to keep nothing.
        frozen_dtype: What the weights under LoRA are held in.
    """

    network: nn.Module
    finetune: Finetune
    optimizer: OptimizerFactory
    example: Any
    device: torch.device
    process: int
    stages: StageList | None = None
    distillation: Distillation | None = None
    keeps_dense: bool = False
    private: bool = False
    in_training: Stage | None = None
    shards: int = 1
    returns_freed: bool = False
    export_dtype: torch.dtype | None = None
    frozen_dtype: torch.dtype | None = None

    @property
    def trainable_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self._trainable)

    def estimate(self, step: Step | None) -> Estimate:
        """With no step, that of a run that doesn't train."""
        dense = _bytes(chain(self.network.parameters(), self.network.buffers()))

        blocks = find_blocks(base_of(self.network))
        largest = max(weight.nbytes for weight in self.network.parameters())
        exported = sum(
            weight.numel() * (self.export_dtype or weight.dtype).itemsize for weight in self.network.parameters()
        )
        idle = Estimate(
            process=self.process,
            dense=dense,
            block=4 * max((sum(weight.numel() for weight in block.parameters()) for block in blocks), default=0),
            outside=dense - sum(_bytes(block.parameters()) for block in blocks),
            weights=dense,
            masks=max((memory.masks for memory in self._by_stage.values()), default=0),
            teacher=dense * (self.keeps_dense or self.distillation is not None),
            gradients=0,
            optimizer=0,
            activations=0,
            by_stage=self._by_stage,
            scoring=3 * largest // 2,
            exported=exported,
            slack=0,
            pruning_in_training=self.in_training.memory(self._shapes).peak if self.in_training else 0,
            saved_models=max(1, min(2, len(self._by_stage))) + sum(stage.trains for stage in (self.stages or [])[:-1]),
        )
        if step is None:
            return idle
        gradients = _bytes(self._trainable)
        peak = self._step_peak(replace(step, samples=1) if self.private else step)
        update = 2 * max(parameter.nbytes for parameter in self._trainable)  # the optimizer's own temporaries
        activations = max(update, peak if step.accumulates else peak - gradients)
        return replace(
            idle,
            trains=True,
            shards=self.shards,
            weights=_bytes(chain(self._attached.parameters(), self._attached.buffers())) // self.shards,
            gradients=gradients * (1 + self.private) // self.shards,
            optimizer=int(gradients * _state_per_byte(self.optimizer)) // self.shards,
            activations=activations,
            slack=self._slack(activations),
        )

    @cached_property
    def _attached(self) -> nn.Module:
        return self._attach(empty_copy(self.network))

    @cached_property
    def _trainable(self) -> list[nn.Parameter]:
        return [parameter for parameter in self._attached.parameters() if parameter.requires_grad]

    @property
    def _shapes(self) -> Shapes:
        return Shapes(base_of(self.network), self.example)

    @cached_property
    def _by_stage(self) -> dict[str, Memory]:
        return self.stages.memory(self._shapes) if self.stages else {}

    def _attach(self, network: nn.Module) -> nn.Module:
        with isolate_rng(), torch.device("meta"), warnings.catch_warnings(action="ignore"), unreported():
            if isinstance(self.finetune, Extension) and not isinstance(network, Extended):
                network = self.finetune.extend(network)
            self.finetune.attach(network, Masks())
        if self.frozen_dtype and isinstance(self.finetune, LoRA):
            narrow_frozen(network, self.frozen_dtype)
        return network

    def _step_peak(self, step: Step) -> int:
        """The activations and the gradients of one step."""
        stacks = find_stacks(base_of(self.network))
        few, more = _TRACED_BLOCKS
        try:
            if len(stacks) != 1 or (depth := len(stacks[0])) <= few + more or not hasattr(self.network, "config"):
                return max(self._trace(step, None))
            # The peak comes as the backward pass begins, or as it ends, and each is linear in the depth.
            pairs = zip(self._trace(step, few), self._trace(step, more), strict=True)
            return max(low + (high - low) * (depth - few) // (more - few) for low, high in pairs)
        except Exception as error:  # anything can happen in a network's own code
            note(f"The activations' memory is left out, as the network can't run on shapes alone: {first_line(error)}")
            return 0

    def _trace(self, step: Step, depth: int | None) -> tuple[int, int]:
        """The peak, and the bytes of the gradients."""
        network = empty_copy(self.network)
        if depth is not None:
            blocks = find_stacks(base_of(network))[0]
            del next(module for module in network.modules() if list(module.children()) == blocks)[depth:]
        dense, network = empty_copy(network), self._attach(network)
        recompute_blocks(base_of(network), step.recompute_every)
        with isolate_rng(), FakeTensorMode(allow_non_fake_inputs=True):
            network, dense = empty_copy(network, self.device).train(), empty_copy(dense, self.device).eval()
            batch, task = empty_batch(self.example, step.samples, self.device), AnyTask()

            def loss() -> Tensor:
                if self.distillation:
                    return self.distillation.losses(task, network, dense, batch)["loss"]
                return task.loss(*task.predict(network, batch))

            def work() -> None:
                with torch.autocast(self.device.type, step.autocast, step.autocast is not None, cache_enabled=False):
                    value = loss()
                value.backward()

            with without_cache(network), without_cache(dense):
                return peak_bytes(work), _bytes(weight for weight in network.parameters() if weight.requires_grad)

    def _slack(self, activations: int) -> int:
        return min(activations, _MOST_SLACK) * (self.device.type == "cpu" and not self.returns_freed)


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _state_per_byte(factory: OptimizerFactory) -> float:
    probe = nn.Parameter(torch.zeros(256, 256))
    probe.grad = torch.ones_like(probe)
    optimizer = factory([probe])
    optimizer.step()
    return _bytes(value for value in optimizer.state[probe].values() if isinstance(value, Tensor)) / probe.nbytes
