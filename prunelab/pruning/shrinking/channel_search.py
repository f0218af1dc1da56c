"""Find the widths at which a convolutional network meets a size or a speed."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from math import gcd, lcm
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from prunelab.core.errors import InputError
from prunelab.core.notes import note
from prunelab.models.batches import call, leading
from prunelab.models.macs import multiply_adds
from prunelab.models.modes import evaluating
from prunelab.models.scope import Selection
from prunelab.models.store import WeightStore
from prunelab.pruning.journal import as_tensors, from_tensors
from prunelab.pruning.shrinking.base import Kept, ShrinkingContext
from prunelab.pruning.shrinking.channel_ranking import ChannelRanks, rank_by_error
from prunelab.pruning.shrinking.channels import Channels, Widths, not_offloaded
from prunelab.pruning.shrinking.goal import SLACK, Goal, latency_share, parameter_count
from prunelab.pruning.shrinking.rehearsal import copy_of

_HALVINGS = 10
_FAST_MULTIPLE, _LEAST_STEPS = 8, 8  # kernels work on blocks of channels; a narrow layer needs finer steps

Path = Callable[[float], Widths | None]  # ever narrower from 0 to 1, and None where the network can't be built


class ChannelSearch(Channels):
    """The channels go that do the least harm for what they save, until the goal is met.

    Every layer gives up the same share where the harms aren't measured, or where a config must state the widths.
    """

    def __init__(self, store: WeightStore, goal: Goal, batch: Any, multiple: int) -> None:
        super().__init__(store.network, 0.5, Selection(), multiple, batch)
        self.goal, self._batch, self._store, self._costs = goal, batch, store, dict[tuple[int, ...], float]()
        self.notes = [message for message in self.notes if "rounded" not in message]
        self._dense_macs = multiply_adds(store, leading(batch, 1)) if goal.macs else 0
        if not goal.latency:
            self._find(self._alike, any_will_do=True)

    def choose(self, context: ShrinkingContext) -> Kept:
        varies = context.ranking == "error" and self._config is None
        ranks = rank_by_error(self.couplings, not_offloaded(context), measures_harm=True) if varies else None

        def search() -> dict[str, Tensor]:
            widths = self._find(self._least_harm(ranks), may_fail=True) if ranks else None
            widths = widths or self._find(self._alike)
            return as_tensors(context.journal.processes.first([widths, self._costs]))

        self._widths, self._costs = from_tensors(context.journal.once("search", search))
        cost = self._cost(self._widths)
        if cost < self.goal.share * (1 - SLACK[self.goal.measure]):
            nearest = cost * self.goal.reached
            note(f"Channels come in whole steps, so the nearest to shrink.{self.goal.measure} was {nearest:.3f}")
        self.search = {
            "dense": {"channels": sum(self.units().values())},
            "sizes": {"channels": sum(self._widths.values())},
            "parameters": parameter_count(self._narrowed(self._widths)) / parameter_count(self.network),
            self.goal.measure: cost,
            "trials": [
                {"sizes": {"channels": sum(key)}, "cost": each, "harm": None} for key, each in self._costs.items()
            ],
        }
        return self._kept_by(self._scores(context) if ranks is None else {name: ranks[name].scores for name in ranks})

    def _find(self, path: Path, any_will_do: bool = False, may_fail: bool = False) -> Widths | None:
        """By halving, the widest on a path that meet the goal."""
        low, high, found = 0.0, 1.0, None
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            widths = path(middle)
            if widths is not None and self._cost(widths) > self.goal.share:
                low = middle
                continue
            high, found = middle, widths or found
            if found and any_will_do:
                break
        if found is None and not may_fail:
            raise self.goal.out_of_reach(min(self._costs.values(), default=1), ["channels"])
        return found

    def _alike(self, sparsity: float) -> Widths | None:
        self.sparsity = sparsity
        try:
            return self._wanted_widths()
        except InputError:  # a resnet would lose a shortcut
            return None

    def _least_harm(self, ranks: dict[str, ChannelRanks]) -> Path:
        """Each step narrows the set that adds the least harm for what it saves."""
        dense, sizes = self.units(), self._layer_sizes()
        layers, names = list(sizes), list(ranks)
        # Of each layer's inputs and outputs, for one channel of each set.
        shares = np.zeros((2, len(names), len(layers)))
        for index, name in enumerate(names):
            for each in self.couplings[name].slices:
                share = len(each.places) / each.size / dense[name]
                shares[int(each.is_output), index, layers.index(each.layer.module)] += share

        def costs(removed: np.ndarray) -> np.ndarray:
            return (1 - removed @ shares).prod(0) @ np.array(list(sizes.values()))

        steps, removed, path = np.array([self._step(name) for name in names]), np.zeros(len(names), int), [dense]
        while True:
            savings = costs(removed[None]) - costs(removed + np.diag(steps))
            prices = {
                index: float(ranks[name].harms[now + step] - ranks[name].harms[now]) / saving
                for index, (name, now, step, saving) in enumerate(zip(names, removed, steps, savings, strict=True))
                if now + step < dense[name] and saving > 0
            }
            if not prices:
                return lambda place: path[int(place * len(path))]
            cheapest = min(prices, key=prices.__getitem__)
            removed[cheapest] += steps[cheapest]
            path.append(path[-1] | {names[cheapest]: dense[names[cheapest]] - int(removed[cheapest])})

    def _step(self, name: str) -> int:
        parts = self._parts[name]
        width = self.units()[name] // parts
        is_wide = width >= _LEAST_STEPS * _FAST_MULTIPLE
        return parts * gcd(width, lcm(self._multiple, _FAST_MULTIPLE if is_wide else 1))

    def _layer_sizes(self) -> dict[nn.Module, float]:
        """Each one's weights, or unless the goal is of parameters, its multiply-adds."""
        layers = {each.layer.module: each.layer for coupling in self.couplings.values() for each in coupling.slices}
        if self.goal.parameters:
            return {module: layer.size for module, layer in layers.items()}
        sizes = dict.fromkeys(layers, 0.0)

        def count(module: nn.Module, args: Any, output: Tensor) -> None:
            sizes[module] += output.numel() * layers[module].shape[1]

        with ExitStack() as hooks, evaluating(self.network):
            for module in layers:
                hooks.enter_context(module.register_forward_hook(count))
            call(self.network, self._example)
        return sizes

    def _narrowed(self, widths: Widths) -> nn.Module:
        """Which channels go makes no difference to its cost."""
        smaller = copy_of(self.network)
        self._cut(smaller, {name: self._pick(name, torch.ones(all_), widths) for name, all_ in self.units().items()})
        return smaller

    def _cost(self, widths: Widths) -> float:
        key = tuple(widths.values())
        if key not in self._costs:
            self._costs[key] = self._measure(replace(self._store, network=self._narrowed(widths)))
        return self._costs[key]

    def _measure(self, smaller: WeightStore) -> float:
        if self.goal.parameters:
            return parameter_count(smaller.network) / parameter_count(self.network)
        if self.goal.macs:
            return multiply_adds(smaller, leading(self._batch, 1)) / self._dense_macs
        with self._store.whole(), smaller.whole():
            return latency_share(smaller.network, self.network, self._batch, smaller.device)
