"""A short masked gradient fit of each pruned block to the dense block, on the calibration data."""

import math
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from prunelab.core.errors import check_at_least, check_positive
from prunelab.core.notes import note
from prunelab.models.batches import real_tokens
from prunelab.models.divergence import as_rows, relative_error
from prunelab.models.modes import differentiating
from prunelab.models.sampling import reshuffled
from prunelab.models.targets import zero_outside
from prunelab.pruning.calibration.importance import Importance
from prunelab.pruning.calibration.segments import Segment
from prunelab.pruning.masks import Masks

_WARMUP_SHARE = 0.1
_BATCHES_CHECKED = 8
_TOLERATED_RISE = 1.1  # a rise of a few percent still gave distilgpt2 a better model, and larger ones spoiled Pythia
_VECTOR_SIZE = 0.075  # what `rate` is a share of for norms and biases, whose own size says little


@dataclass(frozen=True)
class Reconstruction:
    """Adam on a block's surviving weights, norms and biases, towards the dense block's output. It needs no labels.

    Args:
        passes: The number of passes over the calibration data, for each block.
        rate: The peak learning rate, as a share of each layer's mean surviving |w|.
    """

    passes: int = 4
    rate: float = 0.004

    def __post_init__(self) -> None:
        check_at_least("pruning.reconstruction.passes", self.passes, 1)
        check_positive("pruning.reconstruction.rate", self.rate)


def reconstruct(segment: Segment, masks: Masks, settings: Reconstruction, importance: Importance) -> None:
    """It is undone if it does harm. `importance` weighs the errors of the block's outputs."""
    processes, metric = segment.compute.processes, importance.of_block(segment.block, segment.compute.device)
    checked = range(0, len(segment.batches), math.ceil(len(segment.batches) * processes.count / _BATCHES_CHECKED))
    before = {parameter: parameter.detach().clone() for parameter in segment.own_parameters()}

    def error() -> float:
        return sum(processes.gather(sum(float(_error(segment, index, metric)) for index in checked)))

    error_before = error()
    if not error_before:
        return
    _fit(segment, masks, settings, metric)
    if not error() <= _TOLERATED_RISE * error_before:
        note("Reconstruction raised the block's error, so it was undone", *(each.name for each in segment.targets))
        for parameter, value in before.items():
            parameter.detach().copy_(value)


def _fit(segment: Segment, masks: Masks, settings: Reconstruction, metric: Tensor | None) -> None:
    """A masked weight gets no gradient, so it stays at zero. A step has a batch from each process."""
    keep = dict(pair for target in segment.targets for pair in target.held(masks[target.path].to(target.weight.device)))
    parameters, processes = segment.own_parameters(), segment.compute.processes
    groups = [
        {"params": [parameter], "lr": settings.rate * (_mean_size(parameter) if parameter in keep else _VECTOR_SIZE)}
        for parameter in parameters
    ]
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-12, fused=True)
    order = reshuffled(range(len(segment.batches)), torch.Generator().manual_seed(0))
    steps = list(islice(order, settings.passes * max(processes.gather(len(segment.batches)))))
    warmup = max(1, round(_WARMUP_SHARE * len(steps)))
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / warmup, (len(steps) - step) / (len(steps) - warmup + 1))
    )
    with differentiating(segment.module, parameters):
        for index in steps:
            loss = _error(segment, index, metric)
            if processes.any(not loss.isfinite()):
                raise FloatingPointError("The reconstruction loss is not finite. Lower pruning.reconstruction.rate.")
            if loss.requires_grad:
                loss.backward()
            elif processes.count == 1:  # none of the layers ran on this batch
                continue
            processes.average_gradients(parameters, segment.compute.bf16)
            for weight, mask in keep.items():
                if weight.grad is not None:
                    zero_outside(weight.grad, mask)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()


def _error(segment: Segment, index: int, metric: Tensor | None) -> Tensor:
    real = real_tokens(segment.batches[index])
    dense = as_rows(segment.run_dense(index), real)
    rows = as_rows(segment.run(index), real)
    with segment.compute.forward():
        return relative_error(rows, dense, metric)


def _mean_size(weight: Tensor) -> float:
    return float(weight.detach().abs().sum() / weight.count_nonzero().clamp(min=1))
