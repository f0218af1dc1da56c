"""Choose a transformer's units for given sizes, and fit what survives to the dense model, a block at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import cast

import torch
from torch import Tensor, nn

from prunelab.core.distributed import Tensors
from prunelab.core.notes import note
from prunelab.core.progress import timing
from prunelab.models.sampling import writes_text
from prunelab.models.scope import find_scope
from prunelab.models.targets import Target
from prunelab.pruning.calibration.dense_targets import aim_at_dense
from prunelab.pruning.calibration.importance import Importance, measure_importance
from prunelab.pruning.calibration.observation import gather, trace
from prunelab.pruning.calibration.rarity import SAMPLE_ENERGY, credit_unseen
from prunelab.pruning.calibration.segments import IsolatedBlock, Segment
from prunelab.pruning.calibration.statistics import InputStatistics, Need, Statistic
from prunelab.pruning.journal import Journal
from prunelab.pruning.masks import Masks
from prunelab.pruning.methods.unit_method import UnitMethod
from prunelab.pruning.reconstruction import reconstruct
from prunelab.pruning.shrinking.base import Kept, ShrinkingContext
from prunelab.pruning.shrinking.depth import Layers
from prunelab.pruning.shrinking.experts import Experts
from prunelab.pruning.shrinking.hidden import Hidden
from prunelab.pruning.shrinking.least_squares import refit, removal_costs
from prunelab.pruning.shrinking.mixture_refit import refit_experts
from prunelab.pruning.shrinking.neurons import Neurons
from prunelab.pruning.shrinking.own_ranking import choose_layers, rank_widths
from prunelab.pruning.shrinking.units import RankedAhead, Transformer, UnavailableError, Unit
from prunelab.pruning.shrinking.vocabulary import Vocabulary
from prunelab.pruning.shrinking.width import Width

Sizes = Mapping[str, int]  # how many of each kind of unit stay


def rank(units: Sequence[Unit], context: ShrinkingContext) -> None:
    """The kinds that are ranked on the dense model."""
    for unit in units:
        if isinstance(unit, Vocabulary):
            unit.rank_by_predictions(context)
    ahead = [unit for unit in units if isinstance(unit, RankedAhead)]
    if context.ranking == "weights":
        for unit in ahead:
            unit.rank_by_weights()
    elif ahead and (context.method is None or len(units) > 1):  # a search tries each kind by these ranks
        _rank_on_data(ahead, context)


def _rank_on_data(units: Sequence[RankedAhead], context: ShrinkingContext) -> None:
    def scores() -> Tensors:
        return {f"{unit.name} {place}": each for unit in units for place, each in unit.scores.items()}

    def restore(saved: Tensors) -> None:
        for unit in units:
            unit.scores = {place: saved[f"{unit.name} {place}"].clone() for place in unit.scores}

    def observed() -> Tensors:
        landmarks = units[0].model.landmarks()
        with context.shared(landmarks).walk(landmarks, False) as segments:
            for segment in context.journal.remaining("ranking", segments, scores, restore):
                for unit in units:
                    unit.observe(segment)
        return scores()

    restore(context.journal.once("ranks", observed))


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
        widths = [unit for unit in self.units if isinstance(unit, Width)]
        self.readers = {reader: unit for unit in widths for reader in unit.readers}
        self._unit_of = {reader.weight: unit for reader, unit in self.readers.items()}
        self.layers = next((unit for unit in self.units if isinstance(unit, Layers)), None)
        self.hidden = next((unit for unit in self.units if isinstance(unit, Hidden)), None)
        self.experts = next((unit for unit in self.units if isinstance(unit, Experts)), None)
        self._writers = self.experts.writers() if self.experts else {}
        self._by_part: dict[str, dict[int, list[int]]] = defaultdict(dict)
        self.importance, self._differs = Importance(), bool(widths or self.hidden or self.experts)
        # A language model has a prediction for every token, and allowing for unseen samples made it worse.
        allows_for_unseen = widths and self.context.ranking == "error" and not writes_text(self.context.store.network)
        self._rarity: list[Need] = [SAMPLE_ENERGY] if allows_for_unseen else []

    def solve(self) -> Kept:
        context = self.context
        for unit in self.units:
            self.kept |= unit.chosen(self.sizes[unit.name])
        for reader, unit in self.readers.items() if context.ranking == "weights" else ():
            self.kept[reader.name] = self._picked(reader, unit.weight_squares(reader))
        if context.method:
            self._choose_with(context.method)
        unranked = [reader for reader in self.readers if reader.name not in self.kept]
        if context.refit and (self._differs or self.layers):
            self._refit_blocks()
        elif unranked:
            journal = context.journal.part("slices")
            with context.shared(unranked, context.ranking == "error").walk(self._in_order(unranked), False) as segments:
                for index, segment in enumerate(segments):
                    self._choose_once(journal, index, segment, self._slice)
        for reader in (reader for reader in self.readers if reader.name not in self.kept):  # its block goes
            self._settle(reader)
        return self.kept

    def _choose_with(self, method: UnitMethod) -> None:
        context, widths = self.context, [unit for unit in self.units if isinstance(unit, Width)]
        if self.layers:
            self.kept[self.layers.place] = choose_layers(method, self.layers, self.sizes[self.layers.name], context)
        if any(reader.routed for reader in self.readers):
            note(f"{type(method).__name__} ranks plain MLPs, so experts' neurons were ranked by their activations")
        for reader, ranked in rank_widths(method, widths, context).items() if widths else ():
            bias = getattr(reader.module, "bias", None)
            self.kept[reader.name] = self._picked(reader, ranked.scores)
            if ranked.stand_in is not None and bias is not None and not context.refit:
                constants = ranked.stand_in.to(bias.device, copy=True)
                constants[self.readers[reader].features(reader, self.kept[reader.name])] = 0
                bias.detach().add_(reader.matrix() @ constants)

    def _refit_blocks(self) -> None:
        targets, journal = self._refitted(), self.context.journal.part("refit")
        self.kept = journal.processes.first(self.kept)
        context = self.context.shared(targets, with_openings=True)
        if context.weigh_outputs and not (context.reconstruction or (self.readers and context.ranking == "error")):
            note("pruning.weigh_outputs was ignored. It needs reconstruction, or ADMM on neurons or heads")
        elif context.weigh_outputs:
            compute = context.compute_for(targets)
            self.importance = measure_importance(context.store, targets, context.batches, compute, journal)
        with context.walk(targets, True) as segments:
            for index, segment in enumerate(segments):
                if self._prepare(segment):
                    self._choose_once(journal, index, segment, self._refit)

    def _choose_once(self, journal: Journal, index: int, segment: Segment, change: Callable[[Segment], None]) -> None:
        """Change a block, and enter the units that stay in it."""

        def staying() -> Tensors:
            change(segment)
            readers = [target for target in segment.targets if target.weight in self._unit_of]
            return {reader.name: torch.tensor(self._settle(reader)) for reader in readers}

        chosen = journal.change_once(index, segment, None, staying)
        self.kept |= {name: units.tolist() for name, units in chosen.items()}

    def _refitted(self) -> list[Target]:
        model = self.model
        if self.context.every_layer or self.context.reconstruction or self.hidden:
            inside = {module for block in model.blocks for module in block.modules()}
            plain = model.layers(each.module for each in find_scope(model.model).targets if each.module in inside)
        else:
            try:
                narrowing = [reader.module for reader in Neurons(model).readers]
            except UnavailableError:
                narrowing = []
            plain = model.layers([*model.attention_outputs(), *narrowing]) or model.landmarks()
        routed = {each.weight: each for each in (*self.readers, *self._writers) if each.routed}
        return self._in_order([*plain, *routed.values()])

    def _in_order(self, targets: list[Target]) -> list[Target]:
        places = {module: place for place, module in enumerate(self.model.names)}
        return sorted(targets, key=lambda target: places[target.module])

    def _prepare(self, segment: Segment) -> bool:
        """Take from the block's run what is gone. True if there is something to make up for."""
        layers, alone = self.layers, isinstance(segment, IsolatedBlock)
        if layers and layers.blocks.index(cast(nn.Module, segment.block)) not in self.kept[layers.place]:
            if isinstance(segment, IsolatedBlock):
                segment.bypassed = True
            self._differs = True
            return False
        if self.hidden and isinstance(segment, IsolatedBlock):
            segment.silence(self.hidden.going(self.kept))
        segment.altered = partial(self._silenced, [self.experts] if alone else [self.experts, layers, self.hidden])
        return self._differs  # each block after a gap makes up for what the stream lacks

    @contextmanager
    def _silenced(self, units: Sequence[Unit | None]) -> Iterator[None]:
        with ExitStack() as silence:
            for unit in filter(None, units):
                silence.enter_context(unit.silenced(self.kept))
            yield

    def _refit(self, segment: Segment) -> None:
        vectors = [each for each in segment.own_parameters() if each.ndim == 1]
        if self.hidden:
            self.hidden.zero(vectors, self.kept)
        layout = trace(segment, self._parts(segment))
        for problem in (each for _, problems in aim_at_dense(segment, layout, self._rarity) for each in problems):
            self._allow_for_unseen(problem.target, problem.inputs)
            target, aim, inputs = problem.target, problem.aim().float(), problem.inputs
            with timing(self.context.seconds, "prune"):
                refit(target, aim, inputs, self._columns(target, aim, inputs))
                if self.hidden:
                    self.hidden.zero(target.parameters(), self.kept)
            inputs.report(target.name)
        with timing(self.context.seconds, "prune"):
            for writer, place in self._writers.items():
                if any(target.weight is writer.weight for target in segment.targets):
                    refit_experts(segment, writer, self.kept[place])
            if self.context.reconstruction:
                (masks := Masks()).cover(nn.Module(), segment.targets)
                reconstruct(segment, masks, self.context.reconstruction, self.importance)
        if self.hidden:
            self.hidden.zero(vectors, self.kept)

    def _parts(self, segment: Segment) -> list[Target]:
        """The plain layers, and of those experts that lose neurons, each one that stays."""
        parts = [target for target in segment.targets if not target.routed]
        for target in (target for target in segment.targets if target.routed and target.weight in self._unit_of):
            staying = self.kept.get(self.model.names[target.module], range(len(target.parts())))
            parts += [part for index, part in enumerate(target.parts()) if index in staying]
        return parts

    def _slice(self, segment: Segment) -> None:
        kind = Statistic.INPUT_GRAM if self.context.ranking == "error" else Statistic.INPUT_NORM
        for target, inputs in gather(segment, trace(segment, self._parts(segment)), [kind, *self._rarity]):
            self._allow_for_unseen(target, inputs)
            survivors = self._columns(target, target.matrix().float(), inputs)
            zeroed = torch.zeros_like(target.matrix())  # so that the next block is ranked on what it will really get
            zeroed[:, survivors] = target.matrix()[:, survivors]
            target.assign(zeroed)

    def _allow_for_unseen(self, part: Target, inputs: InputStatistics) -> None:
        """Not in an expert, which can't tell which sample a token is from."""
        if self._rarity and part.weight in self._unit_of and not part.routed:
            credit_unseen(inputs)

    def _columns(self, part: Target, aim: Tensor, inputs: InputStatistics) -> list[int] | None:
        unit = self._unit_of.get(part.weight)
        if unit is None:
            return None
        index, staying = getattr(part, "index", None) or 0, unit.staying(part, self.sizes[unit.name])
        if part.name in self.kept:
            return unit.features(part, self.kept[part.name][index * staying :][:staying])
        if self.context.ranking == "error":
            going = unit.count_in(part) - staying
            scores = removal_costs(aim, inputs, self.importance.of_layer(part), unit.span(part), going)
        else:
            scores = unit.sum_inputs(part, inputs.norm.square())
        self._by_part[part.name][index] = self._picked(part, scores)
        return unit.features(part, self._by_part[part.name][index])

    def _settle(self, reader: Target) -> list[int]:
        """Join what its parts keep. One that wasn't ranked is going, so any of its units will do."""
        if reader.name not in self.kept:
            chosen, anything = self._by_part[reader.name], torch.ones(self._unit_of[reader.weight].count_in(reader))
            by_part = (chosen.get(index) or self._picked(reader, anything) for index in range(len(reader.parts())))
            self.kept[reader.name] = list(chain.from_iterable(by_part))
        return self.kept[reader.name]

    def _picked(self, reader: Target, scores: Tensor) -> list[int]:
        unit = self._unit_of[reader.weight]
        return unit.pick_in(reader, scores, self.sizes[unit.name])
