"""Choose a transformer's units for given sizes, and fit what survives to the dense model, a block at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from prunelab.core.distributed import Tensors
from prunelab.core.errors import InputError
from prunelab.core.notes import note
from prunelab.core.progress import timing
from prunelab.models.blocks import find_blocks
from prunelab.models.scope import find_scope
from prunelab.models.targets import Target
from prunelab.pruning.calibration.dense_targets import aim_at_dense
from prunelab.pruning.calibration.importance import Importance, measure_importance
from prunelab.pruning.calibration.observation import gather, trace
from prunelab.pruning.calibration.segments import IsolatedBlock, Segment
from prunelab.pruning.calibration.statistics import InputStatistics, Statistic
from prunelab.pruning.masks import Masks
from prunelab.pruning.methods.unit_method import UnitMethod
from prunelab.pruning.reconstruction import reconstruct
from prunelab.pruning.shrinking.base import Kept, ShrinkingContext
from prunelab.pruning.shrinking.depth import Layers
from prunelab.pruning.shrinking.hidden import Hidden
from prunelab.pruning.shrinking.least_squares import refit, removal_costs
from prunelab.pruning.shrinking.own_ranking import choose_layers, rank_widths
from prunelab.pruning.shrinking.units import RankedAhead, Transformer, UnavailableError, Unit
from prunelab.pruning.shrinking.width import Neurons, Width

Sizes = Mapping[str, int]  # how many of each kind of unit stay


def rank(units: Sequence[Unit], context: ShrinkingContext) -> None:
    """The kinds that are ranked on the dense model."""
    ahead = [unit for unit in units if isinstance(unit, RankedAhead)]
    if context.ranking == "weights":
        for unit in ahead:
            unit.rank_by_weights()
    elif ahead and (context.method is None or len(units) > 1):  # a search tries each kind by these ranks
        landmarks = ahead[0].model.landmarks()
        with context.shared(landmarks).walk(landmarks, False) as segments:
            for segment in segments:
                for unit in ahead:
                    unit.observe(_isolated(segment, unit))


@dataclass
class Solver:
    """No shape changes here: what is to go is zeroed or bypassed, which gives the same function."""

    model: Transformer
    units: Sequence[Unit]
    sizes: Sizes
    context: ShrinkingContext
    kept: Kept = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.units = [unit for unit in self.units if self.sizes[unit.name] < unit.size]
        self.widths = {reader.module: unit for unit in self.units if isinstance(unit, Width) for reader in unit.readers}
        self.layers = next((unit for unit in self.units if isinstance(unit, Layers)), None)
        self.hidden = next((unit for unit in self.units if isinstance(unit, Hidden)), None)
        self.importance, self._differs = Importance(), bool(self.widths or self.hidden)

    def solve(self) -> Kept:
        context = self.context
        for unit in self.units:
            if isinstance(unit, RankedAhead):
                self.kept |= unit.chosen(self.sizes[unit.name])
            elif isinstance(unit, Width) and context.ranking == "weights":
                self.kept |= {each.name: self._picked(unit, unit.weight_squares(each)) for each in unit.readers}
        if context.method:
            self._choose_with(context.method)
        if context.refit and (self._differs or self.layers):
            targets, journal = self._refitted(), context.journal.part("refit")
            self.kept, context = journal.processes.first(self.kept), context.shared(targets)
            if context.weigh_outputs and not (context.reconstruction or (self.widths and context.ranking == "error")):
                note("pruning.weigh_outputs was ignored. It needs reconstruction, or ADMM on neurons or heads")
            elif context.weigh_outputs:
                self.importance = measure_importance(
                    context.store, targets, context.batches, context.compute_for(targets), journal
                )
            with context.walk(targets, True) as segments:
                for index, segment in enumerate(segments):
                    if self._prepare(segment):
                        chosen = journal.change_once(index, segment, None, partial(self._refit, segment))
                        self.kept |= {name: units.tolist() for name, units in chosen.items()}
        elif self.widths and context.ranking in ("activations", "error"):
            readers = self.model.layers(self.widths)
            with context.shared(readers).walk(readers, False) as segments:
                for segment in segments:
                    self._slice(segment)
        for unit in (unit for unit in self.units if isinstance(unit, Width)):
            for reader in (reader for reader in unit.readers if reader.name not in self.kept):  # its block goes
                self.kept[reader.name] = self._picked(unit, torch.ones(unit.size))
        return self.kept

    def _choose_with(self, method: UnitMethod) -> None:
        context, widths = self.context, [unit for unit in self.units if isinstance(unit, Width)]
        if self.layers:
            self.kept[self.layers.place] = choose_layers(method, self.layers, self.sizes[self.layers.name], context)
        for reader, ranked in rank_widths(method, widths, context).items() if widths else ():
            unit, bias = self.widths[reader.module], getattr(reader.module, "bias", None)
            self.kept[reader.name] = self._picked(unit, ranked.scores)
            if ranked.stand_in is not None and bias is not None and not context.refit:
                constants = ranked.stand_in.to(bias.device, copy=True)
                constants[unit.features(self.kept[reader.name])] = 0
                bias.detach().add_(reader.matrix() @ constants)

    def _refitted(self) -> list[Target]:
        if self.context.every_layer or self.context.reconstruction or self.hidden:
            inside = {module for block in find_blocks(self.model.model) for module in block.modules()}
            return self.model.layers(t.module for t in find_scope(self.model.model).targets if t.module in inside)
        try:
            narrowing = [reader.module for reader in Neurons(self.model).readers]
        except UnavailableError:
            narrowing = []
        return self.model.layers([*self.model.attention_outputs(), *narrowing]) or self.model.landmarks()

    def _prepare(self, segment: Segment) -> bool:
        """Take from the block's run what is gone. True if there is something to make up for."""
        if (
            self.layers
            and self.layers.blocks.index(_isolated(segment, self.layers).module) not in self.kept[self.layers.place]
        ):
            cast(IsolatedBlock, segment).bypassed = self._differs = True
            return False
        if self.hidden:
            _isolated(segment, self.hidden).silence(self.hidden.going(self.kept))
        return self._differs  # each block after a gap makes up for what the stream lacks

    def _refit(self, segment: Segment) -> Tensors:
        """Gives the units that stay in the block."""
        vectors = [each for each in segment.own_parameters() if each.ndim == 1]
        if self.hidden:
            self.hidden.zero(vectors, self.kept)
        for problem in (each for _, problems in aim_at_dense(segment, trace(segment)) for each in problems):
            target, aim, inputs = problem.target, problem.aim().float(), problem.inputs
            with timing(self.context.seconds, "prune"):
                refit(target, aim, inputs, self._columns(target, aim, inputs))
                if self.hidden:
                    self.hidden.zero(target.parameters(), self.kept)
            inputs.report(target.name)
        if self.context.reconstruction:
            (masks := Masks()).cover(nn.Module(), segment.targets)
            metric = self.importance.of_block(segment.block, segment.compute.device)
            with timing(self.context.seconds, "prune"):
                if not reconstruct(segment, masks, self.context.reconstruction, metric):
                    note(
                        "Reconstruction raised the block's error, so it was undone", *(t.name for t in segment.targets)
                    )
            if self.hidden:
                self.hidden.zero(vectors, self.kept)
        return {each.name: torch.tensor(self.kept[each.name]) for each in segment.targets if each.name in self.kept}

    def _slice(self, segment: Segment) -> None:
        needs = Statistic.INPUT_GRAM if self.context.ranking == "error" else Statistic.INPUT_NORM
        for target, inputs in gather(segment, trace(segment), needs):
            survivors = self._columns(target, target.matrix().float(), inputs)
            zeroed = torch.zeros_like(target.matrix())  # so that the next block is ranked on what it will really get
            zeroed[:, survivors] = target.matrix()[:, survivors]
            target.assign(zeroed)

    def _columns(self, target: Target, aim: Tensor, inputs: InputStatistics) -> list[int] | None:
        unit = self.widths.get(target.module)
        if unit is None:
            return None
        if target.name not in self.kept:
            if self.context.ranking == "error":
                going = unit.size - self.sizes[unit.name]
                scores = removal_costs(aim, inputs, self.importance.of_layer(target), unit.span, going)
            else:
                scores = unit.sum_inputs(inputs.norm.square())
            self.kept[target.name] = self._picked(unit, scores)
        return unit.features(self.kept[target.name])

    def _picked(self, unit: Width, scores: Tensor) -> list[int]:
        return unit.pick(scores.cpu(), self.sizes[unit.name])


def _isolated(segment: Segment, unit: Unit) -> IsolatedBlock:
    if not isinstance(segment, IsolatedBlock):
        raise InputError(
            f"Removing {unit.name} needs the blocks to run alone, which they can't on this calibration data. "
            f"Remove other units, or use pruning.pattern={unit.name} with Magnitude and pruning.refit=false."
        )
    return segment
