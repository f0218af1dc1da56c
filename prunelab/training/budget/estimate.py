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
from prunelab.models.batches import first_tensor
from prunelab.models.blocks import find_blocks, find_stacks
from prunelab.models.modes import without_cache
from prunelab.models.scope import find_scope
from prunelab.models.targets import Target
from prunelab.pruning.allocations.by_score import Global, Sensitivity
from prunelab.pruning.calibration.batches import GRADIENT_STEP_TOKENS
from prunelab.pruning.calibration.importance import keeps_correlations
from prunelab.pruning.learning.inputs import STEP_TOKENS
from prunelab.pruning.learning.teacher import WATCHED_DEPTHS
from prunelab.pruning.masks import Masks
from prunelab.pruning.methods.base import solves_as
from prunelab.pruning.methods.sparsegpt import SparseGPT
from prunelab.pruning.settings import Settings
from prunelab.training.budget.footprint import Estimate
from prunelab.training.budget.tracing import AnyTask, empty_batch, empty_copy, peak_bytes

_TRACED_BLOCKS = (4, 8)  # a deeper stack is traced at these two depths, and the rest is a straight line
_LOGIT_COPIES = 4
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
    pruning: Settings | None = None
    distillation: Distillation | None = None
    keeps_dense: bool = False
    private: bool = False
    prunes_in_training: bool = False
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
        masked = self.pruning is not None and not self.pruning.shrinks
        stored, working = self._calibration()
        lessons, learning = self._learning()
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
            masks=sum(target.size for target in self._targets) * masked,
            teacher=dense * (self.keeps_dense or self.distillation is not None),
            gradients=0,
            optimizer=0,
            activations=0,
            trial_copy=dense if self.pruning is not None and self.pruning.changes_shapes else 0,
            calibration=stored + working,
            stored=stored,
            importance=(importance := self._importance()),
            logits=self._logits() if importance else 0,
            scores=self._scores(),
            lessons=lessons,
            learning=learning,
            scoring=3 * largest // 2,
            exported=exported,
            slack=0,
            prunes_in_training=self.prunes_in_training,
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

    @cached_property
    def _targets(self) -> list[Target]:
        pruning = self.pruning
        return [] if pruning is None else find_scope(base_of(self.network), pruning.include, pruning.exclude).targets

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

    def _importance(self) -> int:
        settings = self.pruning
        if settings is None or not (settings.options.weigh_outputs or isinstance(settings.allocation, Sensitivity)):
            return 0
        shapes = [target.shape for target in self._targets if target.observable]
        blocks = sum(map(len, find_stacks(base_of(self.network))))
        layers = sum(shape[0] ** (2 if keeps_correlations(shape) else 1) for shape in shapes)
        return 4 * (layers + blocks * min(map(min, shapes), default=0) ** 2)

    def _logits(self) -> int:
        head = getattr(self.network, "get_output_embeddings", lambda: None)()
        tokens = max(GRADIENT_STEP_TOKENS, first_tensor(self.example).shape[-1])
        return _LOGIT_COPIES * 4 * tokens * getattr(head, "out_features", 0)

    def _scores(self) -> int:
        if (settings := self.pruning) is None:
            return 0
        kinds = len(settings.needs.from_calibration + settings.needs.from_training)
        copies = kinds + bool(kinds) + isinstance(settings.allocation, Global)  # the sums, a gradient, sorted scores
        return 4 * copies * sum(target.size for target in self._targets)

    def _learning(self) -> tuple[int, int]:
        """The dense model's stored outputs; and the latent weights, with the work of one step."""
        if self.pruning is None or (options := self.pruning.learning) is None:
            return 0, 0
        latent, sample = 4 * sum(target.size for target in self._targets), first_tensor(self.example)[0]
        if sample.is_floating_point():
            note(
                "The memory of pruning.learn is only counted in full for text. Its activations and records are left out"
            )
            return 0, latent
        outputs = 1 + len(WATCHED_DEPTHS) * bool(options.hidden_weight)
        lessons = 2 * outputs * options.tokens * min(target.shape[1] for target in self._targets)
        # The backward pass keeps about one number for each input and each output of a layer.
        activations = 4 * max(STEP_TOKENS, sample.numel()) * sum(sum(target.shape) for target in self._targets)
        heads = 2 * max(weight.nbytes for weight in self.network.parameters())  # the dense one's copy, and the logits
        return lessons, latent + activations + heads + self._slack(activations)

    def _slack(self, activations: int) -> int:
        return min(activations, _MOST_SLACK) * (self.device.type == "cpu" and not self.returns_freed)

    def _calibration(self) -> tuple[int, int]:
        """The stored inputs of one block; and its weights, its statistics and the solver's copies of a layer."""
        settings = self.pruning
        if settings is None or not (settings.sparsity or settings.goal or settings.grid):
            return 0, 0
        solving = 4 * max(target.size for target in self._targets) * (4 if settings.calibrates else 3)
        if not settings.calibrates:
            return 0, solving
        stacks = find_stacks(base_of(self.network))
        block = set(stacks[0][0].modules()) if stacks else set(self.network.modules())
        layers = [target for target in self._targets if target.module in block] or self._targets
        sample, width = first_tensor(self.example)[0], min(target.shape[1] for target in layers)
        stored = (
            4 * settings.options.calibration_samples * sample.numel() * (1 if sample.is_floating_point() else width)
        )
        squares = [4 * target.shape[1] ** 2 for whole in layers for target in whole.parts()]
        if solves_as(settings.method, SparseGPT) and not settings.follows_dense:
            # Its one factor, beside the copy that it is made from or, later, the solver's copies of the layer.
            return stored, sum(squares) + max(squares) + max(*squares, solving)
        grams = sum(squares) + 3 * max(squares) if settings.needs.gram or settings.follows_dense else 0
        fitting = 4 * _bytes(target.weight for target in layers) if settings.reconstruction else 0
        return stored * (3 if settings.follows_dense else 1), grams + solving + fitting


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _state_per_byte(factory: OptimizerFactory) -> float:
    probe = nn.Parameter(torch.zeros(256, 256))
    probe.grad = torch.ones_like(probe)
    optimizer = factory([probe])
    optimizer.step()
    return _bytes(value for value in optimizer.state[probe].values() if isinstance(value, Tensor)) / probe.nbytes
