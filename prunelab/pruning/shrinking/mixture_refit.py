"""Let the experts that stay make up for those that go."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.models.kinds.bare import ProductWatch
from prunelab.models.targets import Target
from prunelab.pruning.calibration.dense_targets import Problem
from prunelab.pruning.calibration.segments import Segment
from prunelab.pruning.calibration.statistics import InputStatistics, Statistic

_BATCHES_CHECKED = 4


def refit_experts(segment: Segment, writer: Target, staying: list[int]) -> None:
    """Fit each expert's last matrix to what the block's output lacks of the dense block's, on the tokens that it gets.

    A token's experts each aim at all of that over the sum of their gates, so together they add it once.
    """
    parts, device, processes = writer.parts(), segment.compute.device, segment.compute.processes
    statistics = {expert: InputStatistics(writer.shape[1], Statistic.INPUT_GRAM, device) for expert in staying}
    pulls = {expert: torch.zeros(parts[expert].shape, device=device) for expert in staying}
    alive = {expert: parts[expert].matrix().any(0) for expert in staying}
    for index in range(len(segment.batches)):
        output, (tokens, experts, gates) = _run_and_route(segment, index, writer.module)
        dense = segment.run_dense(index).flatten(0, -2)
        totals = gates.float().sum(1, keepdim=True).clamp(min=1e-6)
        lacking = (dense - output.flatten(0, -2)) / totals
        # The next norm divides by the stream's size, so an error counts relative to it.
        weights = (gates * totals).clamp(min=0).sqrt() / dense.norm(dim=1, keepdim=True).clamp(min=1e-6)
        for expert in experts.unique().tolist():
            rows, slots = (experts == expert).nonzero().T
            inputs = _inputs_of(writer, expert, tokens[rows].float()) * alive[expert] * weights[rows, slots, None]
            statistics[expert].add(inputs)
            pulls[expert] += (lacking[rows] * weights[rows, slots, None]).T @ inputs

    def error() -> float:
        checked = range(len(segment.batches))[:_BATCHES_CHECKED]
        return sum(processes.gather(sum(float((segment.run(i) - segment.run_dense(i)).norm()) for i in checked)))

    before, error_before = writer.values().clone(), error()
    for expert in staying:
        statistics[expert].sum_over(processes)
        processes.sum(pulls[expert])
        if statistics[expert].norm.any():
            solved = Problem(parts[expert], statistics.pop(expert), pulls[expert]).aim()
            parts[expert].assign(solved * (parts[expert].matrix() != 0))
    if not error() <= error_before:  # as when a norm follows the experts
        writer.values().copy_(before)


def _run_and_route(segment: Segment, index: int, holder: nn.Module) -> tuple[Tensor, tuple[Any, ...]]:
    """The block's output. And the experts' tokens, with each one's choices and their gates."""
    calls = []

    def watch(module: nn.Module, args: Any, kwargs: Any) -> None:
        calls.append(inspect.signature(type(module).forward).bind(module, *args, **kwargs).args[1:])

    with holder.register_forward_pre_hook(watch, with_kwargs=True):
        return segment.run(index), calls[0]


def _inputs_of(writer: Target, expert: int, tokens: Tensor) -> Tensor:
    seen: list[Tensor] = []
    choices = torch.full((len(tokens), 1), expert, device=tokens.device)
    with ProductWatch([writer], lambda _, inputs, __: seen.append(inputs)):
        writer.module.forward(tokens, choices, torch.ones_like(tokens[:, :1]))
    return seen[0]
