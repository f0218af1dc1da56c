"""A whole block, for the methods that look beyond one matrix."""

import math
from abc import abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor

from prunelab.models.batches import real_tokens
from prunelab.models.divergence import as_rows
from prunelab.models.modes import differentiating, substituted
from prunelab.pruning.calibration.gradients import GradientSum, Totals, add_term
from prunelab.pruning.calibration.segments import Segment
from prunelab.pruning.masks import Masks


class Block:
    """It runs on what the pruned blocks before it give, one calibration sample at a time. `len` counts the samples.

    Attributes:
        weights: The parameters that are pruned. They get gradients.
        processes: Those that share the samples, if the method lets them. `len` then counts this one's alone.
        total: How many samples they have together.
    """

    def __init__(self, segment: Segment, masks: Masks) -> None:
        self._segment, self._masks = segment, masks
        self.weights = list(dict.fromkeys(weight for target in segment.targets for weight in target.parameters()))
        self._dense: dict[Tensor, Tensor] = {weight: weight.detach().clone() for weight in self.weights}
        self._dense_outputs: dict[int, Tensor] = {}
        self.processes = segment.compute.processes
        self._shares = self.processes.gather(len(self))
        self.total = sum(self._shares)

    def __len__(self) -> int:
        return len(self._segment.batches)

    def output(self, sample: int) -> Tensor:
        """With a row for each token, and none for padding."""
        return as_rows(self._segment.run(sample), real_tokens(self._segment.batches[sample])).float()

    def dense_output(self, sample: int) -> Tensor:
        """From the same input, with the block's weights as they were before it was pruned."""
        if sample not in self._dense_outputs:
            with torch.no_grad(), substituted(self._dense):
                self._dense_outputs[sample] = self.output(sample).cpu()
        return self._dense_outputs[sample].to(self._segment.compute.device)

    def draw(self, count: int) -> list[int]:
        """Up to that many random samples. Processes each get an equal part of the count, from their own samples."""
        own = [sample for sample in torch.randperm(max(self._shares)).tolist() if sample < len(self)]
        return own[: min(math.ceil(count / self.processes.count), *self._shares)]

    def backward(self, loss: Tensor) -> None:
        """Set the weights' gradients to those of the mean of the processes' losses."""
        for weight in self.weights:
            weight.grad = None
        if loss.requires_grad:  # an expert may get none of the sample's tokens
            loss.backward()
        self.processes.average_gradients(self.weights, self._segment.compute.bf16)

    def apply_masks(self) -> None:
        """Zero the pruned weights again."""
        for target in self._segment.targets:
            target.apply_mask(self._masks[target.path].to(target.weight.device))


class BlockGradientSum(GradientSum):
    """A statistic of the gradients of a loss on each block's own output. It needs no labels, and no whole model."""

    by_block = True

    @abstractmethod
    def block_losses(self, block: Block) -> Iterator[Tensor]:
        """What to differentiate."""

    @property
    def adds_over_samples(self) -> bool:
        return False


def measure_block_gradients(kind: BlockGradientSum, segment: Segment, masks: Masks) -> Totals:
    block = Block(segment, masks)
    totals = {target.path: torch.zeros_like(target.weight, dtype=torch.float32) for target in segment.targets}
    with differentiating(segment.module, block.weights):
        for loss in (loss for loss in kind.block_losses(block) if loss.requires_grad):
            loss.backward()
            for target in segment.targets:
                add_term(totals, kind, target, target.values(), target.gradient())
            segment.module.zero_grad()
    return {path: block.processes.sum(total) for path, total in totals.items()}
