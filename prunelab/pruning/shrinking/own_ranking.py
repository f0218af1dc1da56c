"""Let a `UnitMethod` choose the units."""

from collections import ChainMap
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.compat.torch import tree_map_only
from prunelab.core.distributed import Tensors
from prunelab.core.errors import InputError
from prunelab.core.notes import note
from prunelab.core.progress import progress_bar
from prunelab.models.batches import first_samples, moved
from prunelab.models.modes import method_replaced
from prunelab.models.targets import Target
from prunelab.pruning.calibration.gradients import Calibration, GradientSum, Totals, measure_gradients
from prunelab.pruning.calibration.observation import gather, trace
from prunelab.pruning.calibration.segments import Segment
from prunelab.pruning.calibration.statistics import InputStatistics, Needs, Statistic
from prunelab.pruning.methods.unit_method import Score, Stack, UnitMethod, UnitWeights
from prunelab.pruning.shrinking.base import ShrinkingContext
from prunelab.pruning.shrinking.depth import Layers, passed_on
from prunelab.pruning.shrinking.width import Width


@dataclass(frozen=True)
class Ranked:
    """One reader's units."""

    scores: Tensor
    stand_in: Tensor | None


def rank_widths(method: UnitMethod, units: Sequence[Width], context: ShrinkingContext) -> dict[Target, Ranked]:
    needs, model = unit_needs(method), units[0].model
    owners: dict[Tensor, Target] = {layer.weight: layer for layer in model.layers(model.names)}
    groups = {reader: (unit, unit.matrices(reader)) for unit in units for reader in unit.readers if not reader.routed}
    if not groups:
        return {}
    layers = model.layers(owners[weight].module for _, matrices in groups.values() for weight in matrices)
    context = context.shared(layers) if needs.can_share else context
    totals = gradient_sums(needs, layers, context)

    def rank(seen: dict[Tensor, InputStatistics]) -> Tensors:
        def statistics(weight: Tensor) -> InputStatistics:
            layer = owners[weight]
            return seen[weight].with_sums([(k, layer.as_matrix(t[layer.path]).to(weight.device)) for k, t in totals])

        def summed(unit: Width, reader: Target, score: Score) -> Tensor:
            return unit.sum_by_unit(reader, lambda w: owners[w].as_weight(score(owners[w].matrix(), statistics(w))))

        found = {}
        for reader, (unit, _) in groups.items():
            if reader.weight in seen:
                inputs = statistics(reader.weight)
                sums = partial(unit.sum_inputs, reader), partial(summed, unit, reader)
                given = UnitWeights(unit.name, reader.matrix(), inputs, *sums)
                found[reader.name] = checked_scores(method, method.score_units(given), unit.count_in(reader))
                if (stand_in := method.stand_in(inputs)) is not None:
                    found[f"{reader.name} stand-in"] = stand_in
                inputs.report(reader.name)
        return found

    def rank_block(segment: Segment) -> Tensors:
        return rank({layer.weight: inputs for layer, inputs in gather(segment, trace(segment), needs.all)})

    if needs.inputs:
        with context.walk(layers, False) as segments:
            found = dict(ChainMap(*context.journal.results("widths", rank_block, segments)))
    else:
        found = rank(
            {each.weight: InputStatistics(each.shape[1], Statistic.NONE, each.weight.device) for each in layers}
        )
    return {each: Ranked(found[each.name], found.get(f"{each.name} stand-in")) for each in groups if each.name in found}


def unit_needs(method: UnitMethod) -> Needs:
    needs = Needs(method.needs)
    if needs.from_training or needs.from_blocks:
        raise InputError(
            f"{type(method).__name__} ranks units, so its `needs` are of inputs or of the loss's gradient."
        )
    return needs


def gradient_sums(needs: Needs, layers: list[Target], context: ShrinkingContext) -> list[tuple[GradientSum, Totals]]:
    calibration, totals = Calibration(context.store.network, context.batches, context.loss), []
    for number, kind in enumerate(needs.from_calibration):
        journal, processes = context.journal.part(f"gradients-{number}"), context.compute_for(layers).processes
        totals.append((kind, measure_gradients(kind, context.store, layers, calibration, processes, journal)))
    return totals


def checked_scores(method: UnitMethod, scores: Tensor, count: int) -> Tensor:
    if scores.shape != (count,) or not scores.isfinite().all():
        raise ValueError(f"{type(method).__name__}.score_units must return {count} finite scores.")
    return scores


def choose_layers(method: UnitMethod, layers: Layers, size: int, context: ShrinkingContext) -> list[int]:
    """The blocks that stay."""
    kept = sorted(set(range(layers.size)) - set(method.choose_layers(_Stack(layers, context), layers.size - size)))
    if len(kept) != size:
        raise ValueError(f"{type(method).__name__}.choose_layers must return {layers.size - size} different blocks.")
    possible = layers.pick(torch.isin(torch.arange(layers.size), torch.tensor(kept)).int(), size)
    if possible != kept:
        note(f"{type(method).__name__} chose blocks that the model's config can't do without, so others went")
    return possible


class _Stack(Stack):
    def __init__(self, layers: Layers, context: ShrinkingContext) -> None:
        self._layers, self._blocks, self._context = layers, layers.blocks, context
        self._compute = context.compute_for(layers.model.landmarks())

    def __len__(self) -> int:
        return len(self._blocks)

    def losses_without(
        self, removed: Sequence[int], candidates: Sequence[int], samples: int | None = None
    ) -> dict[int, float]:
        name = f"without-{hash((tuple(removed), tuple(candidates), samples or 0)):x}"

        def on_batch(batch: Any) -> Tensors:
            losses = self._losses(moved(batch, self._context.store.device), removed, candidates)
            return {"losses": torch.tensor(losses, dtype=torch.float64)}

        def measure() -> Tensors:
            context = replace(self._context, batches=list(first_samples(self._context.batches, samples)))
            context = context.shared(self._layers.model.landmarks())
            with context.store.whole():
                tracked = progress_bar(
                    "Trying without each block", "batch", context.batches, shown=context.show_progress
                )
                found = context.journal.own().results(name, on_batch, tracked)
            total = context.compute_for([]).processes.sum(torch.stack([each["losses"] for each in found]).sum(0))
            return {"losses": total.nan_to_num(torch.inf)}

        return dict(zip(candidates, self._context.journal.once(name, measure)["losses"].tolist(), strict=True))

    def _losses(self, batch: Any, removed: Sequence[int], candidates: Sequence[int]) -> list[float]:
        """The blocks before a candidate give what they gave before, so they only run once."""
        outputs: dict[nn.Module, Any] = {}

        kept = [index for index in range(len(self)) if index not in removed]

        def remember(block: nn.Module, args: Any, output: Any) -> None:
            outputs[block] = _copied(output)

        with self._layers.silenced({self._layers.place: kept}), ExitStack() as hooks, self._compute.forward():
            for block in self._blocks:
                hooks.enter_context(block.register_forward_hook(remember))
            self._context.loss(batch)
        losses = []
        for candidate in candidates:
            forwards: dict[nn.Module, Callable[..., Any]] = {}
            for index, block in enumerate(self._blocks):
                if index == candidate or index in removed:
                    forwards[block] = partial(passed_on, outputs[block])
                elif index < candidate and self._layers.are_alike:  # others may hand on more than their outputs
                    forwards[block] = partial(_copied, outputs[block])
            with method_replaced("forward", forwards), self._compute.forward():
                losses.append(float(self._context.loss(batch)))
        return losses


def _copied(output: Any, /, *args: Any, **kwargs: Any) -> Any:
    return tree_map_only(Tensor, torch.clone, output)
