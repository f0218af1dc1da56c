"""Find the share of a convolutional network's channels that meets a size or a speed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from prunelab.core.errors import InputError
from prunelab.models.scope import Selection
from prunelab.pruning.shrinking.base import Kept, ShrinkingContext
from prunelab.pruning.shrinking.channels import Channels
from prunelab.pruning.shrinking.goal import SLACK, Goal, latency_share, parameter_count
from prunelab.pruning.shrinking.rehearsal import copy_of

_HALVINGS = 8


class ChannelSearch(Channels):
    """Every layer gives up the same share, which is found by halving."""

    def __init__(self, network: nn.Module, goal: Goal, batch: Any, multiple: int) -> None:
        super().__init__(network, 0.5, Selection(), multiple, batch)
        self.goal, self._batch = goal, batch
        self.notes = [message for message in self.notes if "rounded" not in message]
        if goal.parameters:
            self._find(partial(_parameter_share, network))

    def choose(self, context: ShrinkingContext) -> Kept:
        def timed(smaller: nn.Module) -> float:
            with context.store.whole():
                return latency_share(smaller.to(context.store.device), self.network, self._batch, context.store.device)

        if self.goal.latency:
            self._find(timed)
        return super().choose(context)

    def _find(self, cost_of: Callable[[nn.Module], float]) -> None:
        low, high, trials = 0.0, 1.0, list[tuple[Any, float, float]]()
        for _ in range(_HALVINGS):
            self.sparsity = (low + high) / 2
            try:
                self._widths = self._wanted_widths()
            except InputError:  # a resnet would lose a shortcut
                high = self.sparsity
                continue
            self._cut(
                smaller := copy_of(self.network), {n: self._pick(n, torch.ones(w)) for n, w in self.units().items()}
            )
            trial: dict[str, Any] = {
                "sizes": {"channels": sum(self._widths.values())},
                "cost": cost_of(smaller),
                "harm": None,
            }
            trials.append((trial, self.sparsity, _parameter_share(self.network, smaller)))
            low, high = (low, self.sparsity) if trial["cost"] <= self.goal.share else (self.sparsity, high)
        met = [each for each in trials if each[0]["cost"] <= self.goal.share]
        if not met:
            raise self.goal.out_of_reach(min(each[0]["cost"] for each in trials), ["channels"])
        chosen, self.sparsity, parameters = min(met, key=lambda each: each[1])
        self._widths = self._wanted_widths()
        if chosen["cost"] < self.goal.share * (1 - SLACK[self.goal.measure]):
            nearest = chosen["cost"] * self.goal.reached
            self.notes.append(
                f"Channels come in whole steps, so the nearest to shrink.{self.goal.measure} was {nearest:.3f}"
            )
        self.search = {
            "dense": {"channels": sum(self.units().values())},
            "sizes": chosen["sizes"],
            "parameters": parameters,
        }
        self.search |= {self.goal.measure: chosen["cost"], "trials": [each[0] for each in trials]}


def _parameter_share(dense: nn.Module, smaller: nn.Module) -> float:
    return parameter_count(smaller) / parameter_count(dense)
