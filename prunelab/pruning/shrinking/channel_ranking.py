"""Rank coupled channels on calibration data."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from prunelab.core.distributed import Tensors
from prunelab.core.precision import cholesky_inverse, cholesky_solve, linear
from prunelab.core.progress import progress_bar
from prunelab.models.batches import call, moved, pieces
from prunelab.models.modes import substituted
from prunelab.models.targets import Target
from prunelab.pruning.calibration.damping import cholesky, damped_correlation, enough_damping
from prunelab.pruning.calibration.importance import OUTPUT_FLOOR, measure_importance
from prunelab.pruning.calibration.statistics import InputStatistics, Need, Needs, Statistic
from prunelab.pruning.learning.teacher import Teacher, TeacherOutputs
from prunelab.pruning.methods.unit_method import Score, UnitMethod, UnitWeights
from prunelab.pruning.shrinking.base import ShrinkingContext
from prunelab.pruning.shrinking.coupling import Coupling
from prunelab.pruning.shrinking.least_squares import DAMPING, ROUNDS, refit
from prunelab.pruning.shrinking.own_ranking import checked_scores, gradient_sums, unit_needs
from prunelab.pruning.shrinking.row_samples import in_small_batches, some_rows
from prunelab.pruning.shrinking.units import highest

_JUDGED_ONE_IN, _MOST_JUDGED_BATCHES = 4, 8


@dataclass(frozen=True)
class ChannelRanks:
    """Attributes:
    scores: For each channel. The lowest go first.
    harms: What it costs to remove none of them, one, and so on up to all.
    """

    scores: Tensor
    harms: Tensor


def rank_by_error(
    couplings: Mapping[str, Coupling], context: ShrinkingContext, measures_harm: bool
) -> dict[str, ChannelRanks]:
    """By the error that is left once the layers that read them have made up for their loss.

    With `measures_harm`, the harms of different sets can be compared: each is scaled to the divergence that removing
    half of that set alone causes. A set that no layer can make up for is left out.
    """
    couplings = {name: coupling for name, coupling in couplings.items() if coupling.readers()}
    layers = {module: layer for coupling in couplings.values() for module, (layer, _) in coupling.readers().items()}
    if not layers:
        return {}
    targets, store, journal = list(layers.values()), context.store, context.journal.part("ranking")
    fitting, judged = _apart(context.batches) if measures_harm else (context.batches, [])
    shared = replace(context, batches=fitting).shared(targets)
    compute = shared.compute_for(targets)
    importance = measure_importance(store, targets, in_small_batches(shared.batches), compute, journal)
    energy = {target.module: importance.energy(target) for target in targets if target in importance.outputs}
    statistics = _statistics(targets, Statistic.INPUT_GRAM, shared, samples_rows=True)
    with store.whole():
        teacher = Teacher(store.network, [], set(store.network.modules()), context.batches[0], compute)
        records = [TeacherOutputs.of(batch, teacher.record(batch)) for batch in judged]

        def rank(coupling: Coupling) -> Tensors:
            readers = [
                _Reader(layer, columns, statistics[module], energy.get(module))
                for module, (layer, columns) in coupling.readers().items()
                if statistics[module].gram.any()
            ]
            if not readers:  # nothing that the calibration data shows depends on them
                return {"scores": torch.zeros(coupling.width), "harms": torch.zeros(coupling.width + 1)}
            scores, harms = _remove_in_turn(readers, coupling.width)
            going = coupling.width // 2
            if records and going and harms[going] > 0:
                with substituted({each.layer.weight: each.layer.values().clone() for each in readers}):
                    for reader in readers:
                        reader.do_without(highest(-scores, going))
                    harm = np.mean([float(teacher.loss(record, 0)) for record in records])
                harms *= max(float(harm), 1e-12) / harms[going]
            return {"scores": scores, "harms": harms}

        sets = progress_bar("Ranking", "layer", couplings.values(), len(couplings), shown=context.show_progress)
        found = journal.results("channels", rank, sets)
    return {name: ChannelRanks(**ranks) for name, ranks in zip(couplings, found, strict=True)}


def _apart(batches: list[Any]) -> tuple[list[Any], list[Any]]:
    """Batches to fit on, and others to judge by. A wide layer would fit the few vectors that it has seen exactly."""
    small = in_small_batches(batches)
    small = small if len(small) >= _JUDGED_ONE_IN else [each for batch in small for each in pieces(batch, 1)]
    judged = list(range(len(small)))[:: max(_JUDGED_ONE_IN, len(small) // _MOST_JUDGED_BATCHES)]
    return [each for index, each in enumerate(small) if index not in judged] or small, [
        small[index] for index in judged
    ]


class _Reader:
    """A layer's weights, which make up for each channel that goes, as in Optimal Brain Surgeon."""

    def __init__(self, layer: Target, columns: Tensor, inputs: InputStatistics, energy: Tensor | None) -> None:
        """`energy` says how much the predictions depend on each output."""
        self.layer, self._inputs, self._all_columns = layer, inputs, columns
        self._columns = columns.to(layer.weight.device)  # of the channels that are left, among the inputs that are
        correlation, scale = damped_correlation(inputs, enough_damping(inputs, DAMPING))
        self._inverse, self._weight = cholesky_inverse(cholesky(inputs, correlation)), layer.matrix().float() * scale
        if energy is not None:  # a sum over the vectors, as the Gram matrix is
            self._weight *= (
                ((energy + OUTPUT_FLOOR * energy.mean()) / max(1, inputs.count)).sqrt().to(scale.device)[:, None]
            )

    def costs(self) -> Tensor:
        """Of removing each channel that is left, alone."""
        columns = self._columns
        weights, blocks = self._weight[:, columns], self._inverse[columns[:, :, None], columns[:, None]]
        products = torch.einsum("oci,ocj->cij", weights, weights)
        return torch.linalg.solve(blocks, products).diagonal(dim1=1, dim2=2).sum(1).cpu()

    def remove(self, going: Tensor, staying: Tensor) -> float:
        """By their places among the channels that are left. Returns the error that this adds."""
        columns, is_left = self._columns[going].flatten(), torch.ones_like(self._inverse[0], dtype=torch.bool)
        is_left[columns] = False
        rows, lost = self._inverse[columns], self._weight[:, columns]
        factor = torch.linalg.cholesky(rows[:, columns])
        shares = cholesky_solve(rows[:, is_left], factor).T
        self._weight = self._weight[:, is_left] - linear(lost, shares)
        self._inverse = self._inverse[is_left][:, is_left].sub_(linear(rows[:, is_left].T, shares))
        self._columns = (is_left.cumsum(0) - 1)[self._columns[staying]]
        return float((cholesky_solve(lost.T, factor) * lost.T).sum())

    def do_without(self, channels: list[int]) -> None:
        """Change the layer itself."""
        staying = sorted(set(range(self.layer.shape[1])) - set(self._all_columns[channels].flatten().tolist()))
        refit(self.layer, self.layer.matrix().float(), self._inputs, staying)


def _remove_in_turn(readers: list[_Reader], width: int) -> tuple[Tensor, Tensor]:
    """A few at a time, since a channel that has a stand-in is only cheap while that other stays."""
    left, step = torch.arange(width), math.ceil(width / ROUNDS)
    order, counts, errors = [], [0], [0.0]
    while len(left):
        by_cost = torch.stack([reader.costs() for reader in readers]).sum(0).argsort(stable=True)
        going, staying = by_cost[:step], by_cost[step:]
        order.append(left[going])
        left = left[staying]
        counts.append(width - len(left))
        errors.append(errors[-1] + sum(reader.remove(going, staying) for reader in readers))
    return torch.cat(order).argsort().float(), torch.from_numpy(np.interp(range(width + 1), counts, errors))


def rank_with(method: UnitMethod, couplings: Mapping[str, Coupling], context: ShrinkingContext) -> dict[str, Tensor]:
    """Each set's scores. The method sees the first layer that reads the set, and can sum over all of its layers."""
    needs = unit_needs(method)
    targets = list({each.layer.module: each.layer for one in couplings.values() for each in one.slices}.values())
    context = context.shared(targets) if needs.can_share else context
    totals, seen = gradient_sums(needs, targets, context), _statistics(targets, needs.all, context)

    def statistics(layer: Target) -> InputStatistics:
        sums = [(kind, layer.as_matrix(total[layer.path]).to(layer.weight.device)) for kind, total in totals]
        return seen[layer.module].with_sums(sums)

    def over_weights(coupling: Coupling, score: Score) -> Tensor:
        scored = ((each, score(each.layer.matrix(), statistics(each.layer))) for each in coupling.slices)
        return torch.stack([each.sum_by_channel(scores, coupling.width) for each, scores in scored]).sum(0)

    def over_inputs(columns: Tensor, scores: Tensor) -> Tensor:
        return scores.cpu()[columns].sum(1)

    def units() -> Iterator[tuple[str, UnitWeights]]:
        for name, coupling in couplings.items():
            first = coupling.slices[0].layer
            layer, columns = next(iter(coupling.readers().values()), (first, torch.empty(coupling.width, 0).long()))
            sums = partial(over_inputs, columns), partial(over_weights, coupling)
            yield name, UnitWeights("channels", layer.matrix(), statistics(layer), *sums)

    with context.store.whole():
        return {name: checked_scores(method, method.score_units(each), couplings[name].width) for name, each in units()}


def _statistics(
    targets: list[Target], needs: Need | Sequence[Need], context: ShrinkingContext, samples_rows: bool = False
) -> dict[nn.Module, InputStatistics]:
    compute, store = context.compute_for(targets), context.store
    found = {target.module: InputStatistics(target.shape[1], needs, compute.device) for target in targets}
    if not Needs(needs).inputs:
        return found

    batches = in_small_batches(context.batches)

    def see(target: Target, number: int, inputs: Tensor) -> None:
        with compute.full_precision():
            rows = target.input_rows(inputs)
            found[target.module].add(some_rows(rows, target, number, len(batches)) if samples_rows else rows)

    with store.whole():
        for number, batch in enumerate(batches):
            with ExitStack() as hooks, compute.forward():
                for target in targets:
                    hooks.enter_context(target.watch(partial(see, target, number)))
                call(store.network, moved(batch, compute.device))
    for inputs in found.values():
        inputs.sum_over(compute.processes)
    return found
