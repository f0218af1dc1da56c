"""Wanda++ (Yang et al., 2025), from the paper alone: there is no output of the authors' code to compare it with."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from prunelab import Block, BlockGradientSum, Group, InputError, InputStatistics, ScoredMethod, Statistic


class _RegionalGradient(BlockGradientSum):
    """The mean over samples of the squared gradient of the norm of the block's output."""

    adds_over_samples = True

    def term(self, weight: Tensor, gradient: Tensor) -> Tensor:
        return gradient.square()

    def block_losses(self, block: Block) -> Iterator[Tensor]:
        for sample in range(len(block)):
            yield block.output(sample).norm() / math.sqrt(block.total)


_REGIONAL = _RegionalGradient()


@dataclass(frozen=True)
class WandaPlusPlus(ScoredMethod):
    """Within each row, rank weights by |w|(aG + ‖X‖), where G is a gradient taken inside the block. Then fit the
    pruned block to the dense one with RMSprop.

    Args:
        gradient_weight: The factor a.
        rounds: Of the fit. Each ends with the pruned weights at zero again. 0 leaves only the score.
        samples: How many calibration samples a round draws. A step has one from each process.
        rate: The learning rate for steps of one sample. It grows with the root of their number (Malladi et al., 2022).
    """

    gradient_weight: float = 100.0
    rounds: int = 5
    samples: int = 32
    rate: float = 3e-7

    needs = Statistic.INPUT_NORM, _REGIONAL
    compares = Group.ROW
    refines_together = True

    def __post_init__(self) -> None:
        if not (self.gradient_weight >= 0 and self.rounds >= 0 and self.samples > 0 and self.rate > 0):
            raise InputError("WandaPlusPlus needs a gradient_weight and rounds from 0, and samples and a rate above 0.")

    def score(self, weight: Tensor, inputs: InputStatistics) -> Tensor:
        return weight.abs() * (self.gradient_weight * inputs[_REGIONAL].sqrt() + inputs.norm)

    @property
    def refines(self) -> bool:
        return self.rounds > 0

    def refine(self, block: Block) -> None:
        optimizer = torch.optim.RMSprop(block.weights, self.rate * math.sqrt(block.processes.count))
        for _ in range(self.rounds):
            for sample in block.draw(self.samples):
                block.backward(functional.mse_loss(block.output(sample), block.dense_output(sample)))
                optimizer.step()
            block.apply_masks()
