"""One step of masking from start to end: allocate, calibrate, solve, reconstruct."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import starmap
from typing import Any, cast

import torch

from prunelab.core.distributed import Tensors
from prunelab.core.errors import InputError
from prunelab.core.notes import note
from prunelab.core.precision import Compute, is_finite
from prunelab.core.progress import progress_bar, timing
from prunelab.models.batches import split_by_tokens
from prunelab.models.modes import differentiating
from prunelab.models.targets import Target
from prunelab.pruning.allocations.base import Measure, Survey, unit_counts
from prunelab.pruning.allocations.by_shape import Uniform
from prunelab.pruning.calibration.batches import GRADIENT_STEP_TOKENS
from prunelab.pruning.calibration.block import Block, BlockGradientSum, measure_block_gradients
from prunelab.pruning.calibration.dense_targets import Problem, aim_at_dense
from prunelab.pruning.calibration.gradients import Calibration, Totals, measure_gradients
from prunelab.pruning.calibration.importance import Importance, measure_importance
from prunelab.pruning.calibration.observation import gather, trace
from prunelab.pruning.calibration.segments import Segment, count_segments, walk
from prunelab.pruning.calibration.statistics import InputStatistics, Need, Needs, Statistic
from prunelab.pruning.journal import Journal
from prunelab.pruning.methods.base import ScoredMethod
from prunelab.pruning.patterns.quota import Quota
from prunelab.pruning.patterns.shapes import NOfM, Pattern
from prunelab.pruning.reconstruction import reconstruct
from prunelab.pruning.rounding import as_fitted, compensated, descended, divides, round_segment
from prunelab.pruning.settings import Settings
from prunelab.pruning.workspace import Workspace


@dataclass(kw_only=True)
class PruningStep:
    """Raises a network's sparsity once. Statistics are gathered afresh, from the network as it is now."""

    workspace: Workspace
    settings: Settings
    batches: list[Any]
    compute: Compute
    training_sums: list[Totals]
    journal: Journal
    show_progress: bool

    def __post_init__(self) -> None:
        self.store, self.masks, self.seconds = self.workspace.store, self.workspace.masks, self.workspace.seconds
        self.targets = self.workspace.scopes[self.settings.selection].targets
        self.pattern, self.grid = cast(Pattern, self.settings.pattern), self.settings.grid
        self.bar = partial(progress_bar, shown=self.show_progress)
        self.parts = {target: self._parts(target) for target in self.targets}
        self._surveys = 0
        self._totals = dict(zip(map(id, self.settings.needs.from_training), self.training_sums, strict=True))

    def run(self, sparsity: float) -> bool:
        """False if the layers were sparse enough already."""
        self._measure_gradients(self.settings.needs)
        plan = self.journal.once("counts", lambda: {t.path: torch.tensor(n) for t, n in self._counts(sparsity).items()})
        counts = {target: int(plan[target.path]) for target in self.targets}
        if all(count <= self.pattern.removed(self.masks.matrix(target)) for target, count in counts.items()):
            return False
        self._prune_to(self._by_part(counts), self._weighs_outputs(sparsity))
        return True

    def _counts(self, sparsity: float) -> dict[Target, int]:
        settings = self.settings
        survey = Survey(
            self.store.network,
            self.targets,
            self.masks,
            settings.method,
            self.pattern,
            settings.sparsity,
            self._survey_statistics,
            self._survey_measure,
            lambda: self._importance,
            self.store.spiller(),
        )
        allocation = settings.allocation
        if isinstance(settings.pattern, NOfM) and not isinstance(allocation, Uniform):
            name = type(allocation).__name__
            note(f"{name} was ignored, because pattern {settings.pattern} fixes every layer's sparsity")
            allocation = Uniform()
        sparsities = allocation.allocate(survey, sparsity)
        wrong = [target.name for target in self.targets if not 0 <= sparsities.get(target, -1) <= 1]
        if wrong:
            raise ValueError(f"{type(settings.allocation).__name__} gave {wrong[0]} no sparsity from 0 to 1.")
        return unit_counts(sparsities, survey)

    def _parts(self, target: Target) -> list[Target]:
        """Each expert is solved on its own inputs, unless the pattern's units span several."""
        parts, pattern = target.parts(), self.pattern
        apart = pattern.fits(parts[0].shape) and pattern.unit(parts[0].shape) == pattern.unit(target.shape)
        return parts if apart and self.settings.needs.inputs else [target]

    def _by_part(self, counts: dict[Target, int]) -> dict[Target, int]:
        shared = {}
        for target, parts in self.parts.items():
            gone = {part: self.pattern.removed(self.masks.matrix(part)) for part in parts if len(parts) > 1}
            left = counts[target]
            for done, part in enumerate(sorted(parts, key=lambda part: -gone.get(part, 0))):
                shared[part] = max(gone.get(part, 0), left // (len(parts) - done))
                left -= shared[part]
        return shared

    def _weighs_outputs(self, sparsity: float) -> bool:
        settings, method, pattern = self.settings, self.settings.method, self.pattern
        if not settings.weigh_outputs or settings.reconstruction or method.weighs_outputs(pattern, sparsity):
            return settings.weigh_outputs
        note(
            f"pruning.weigh_outputs has no effect, as {type(method).__name__} with pattern {pattern} doesn't weigh "
            "one output's weights against another's. Use ADMM, or add pruning.reconstruction"
        )
        return False

    def _prune_to(self, counts: dict[Target, int], weigh_outputs: bool) -> None:
        settings = self.settings
        importance = self._importance if weigh_outputs else Importance()
        if not settings.goes_by_blocks:
            layers = self.bar("Pruning", "layer", items=self._no_statistics(self.targets), total=len(self.targets))
            for target, inputs in layers:
                self._apply(target, self._solve(Problem(target, inputs), counts[target], importance))
            return
        total = count_segments(self.store.network, self.targets)
        with self._walk(settings.follows_dense) as segments:
            for index, segment in enumerate(self.bar("Pruning", "block", items=segments, total=total)):
                work = partial(self._prune_segment, segment, counts, importance)
                self.journal.change_once(index, segment, self.masks, work)

    def _prune_segment(self, segment: Segment, counts: dict[Target, int], importance: Importance) -> None:
        settings = self.settings
        parts = [part for target in segment.targets for part in self.parts[target]]
        block = Block(segment, self.masks) if settings.method.refines else None
        self._measure_block_gradients(segment, settings.needs)
        for targets, problems in self._problems(segment, parts):
            for target, solution in zip(targets, self._solutions(targets, problems, counts, importance), strict=True):
                self._apply(target, solution)
        with timing(self.seconds, "prune"):
            if block is not None:
                self._refine(segment, block)
            if settings.reconstruction:
                reconstruct(segment, self.masks, settings.reconstruction, importance)
            if settings.fits_blocks and self.grid and settings.needs.gram:  # now, so the next block can make up for it
                aimed = as_fitted(segment) if settings.dense_targets else segment
                round_segment(aimed, self.masks, self.grid, settings.dense_targets)

    def _problems(self, segment: Segment, parts: list[Target]) -> Iterator[tuple[list[Target], Iterator[Problem]]]:
        """In sets whose members don't depend on each other's solutions."""
        needs = self.settings.needs
        if self.settings.dense_targets:
            yield from aim_at_dense(segment, trace(segment, parts), needs.all)
        elif needs.inputs:
            layout = trace(segment, parts)
            yield layout.targets, starmap(Problem, gather(segment, layout, needs.all))
        else:
            yield parts, starmap(Problem, self._no_statistics(parts))

    def _solutions(
        self, targets: list[Target], problems: Iterator[Problem], counts: dict[Target, int], importance: Importance
    ) -> Iterator[Tensors]:
        """The processes each take some of the layers. With too few for that, they all work on each, if they can."""
        processes = self.workspace.processes
        if len(targets) >= processes.count or not self.settings.method.solves_together:
            jobs = (partial(self._solve, each, counts[each.target], importance) for each in problems)
            yield from processes.divide(jobs, [target.size * target.shape[1] for target in targets])
            return
        for problem in problems:
            problem.inputs.solvers = processes
            solution = self._solve(problem, counts[problem.target], importance)
            yield {name: processes.copy_first(tensor) for name, tensor in solution.items()}

    def _refine(self, segment: Segment, block: Block) -> None:
        with differentiating(segment.module, block.weights):
            self.settings.method.refine(block)
        if not all(map(is_finite, block.weights)):
            raise FloatingPointError(f"{type(self.settings.method).__name__}.refine left weights that aren't finite.")
        block.apply_masks()

    def _solve(self, problem: Problem, count: int, importance: Importance) -> Tensors:
        """The new mask and the new weight, as far as they change."""
        method, pattern, target = self.settings.method, self.pattern, problem.target
        quota = Quota(pattern, count, self.masks.matrix(target))
        if count <= pattern.removed(quota.mask) and not self.settings.dense_targets:
            return {}
        weight = problem.aim().float() if self.settings.dense_targets else problem.aim()
        inputs = self._with_gradients(target, problem.inputs, self.settings.needs)
        with timing(self.seconds, "prune"):
            weight = weight if isinstance(method, ScoredMethod) else weight.float()  # the statistics' dtype
            rounds_now = self.grid and self.settings.needs.gram and not self.settings.fits_blocks
            grid = self.grid if rounds_now and divides(target) else None
            outputs = importance.of_layer(target)
            if grid and outputs is None and method.solves_on_grid:
                solved, mask = method.solve_on_grid(weight, inputs, quota, grid)
                solved, grid = descended(weight, solved, mask, inputs, grid), None
            elif outputs is None:
                solved, mask = method.solve(weight, inputs, quota)
            else:
                solved, mask = method.solve_weighed(weight, inputs, quota, outputs)
            fault = quota.fault_in(mask)
            if fault:
                raise InputError(
                    f"{type(method).__name__}.solve gave {target.name} a mask that {fault}. "
                    "Make it with quota.select(scores)."
                )
            solution = {"mask": mask}
            if not isinstance(method, ScoredMethod):
                if not solved.isfinite().all():
                    raise FloatingPointError(f"{type(method).__name__} gave {target.name} weights that aren't finite.")
                solution["weight"] = compensated(solved * mask, mask, inputs, grid) if grid else solved
        inputs.report(target.name)
        return solution

    def _apply(self, target: Target, solution: Tensors) -> None:
        with timing(self.seconds, "prune"):
            if "weight" in solution:
                target.assign(solution["weight"].to(target.weight.device))
            if "mask" in solution:
                self.masks.tighten(target, solution["mask"])

    @cached_property
    def _importance(self) -> Importance:
        batches = list(split_by_tokens(self.batches, GRADIENT_STEP_TOKENS))
        tracked = self.bar("Measuring importance", "batch", items=batches)
        importance = measure_importance(self.store, self.targets, tracked, self.compute, self.journal)
        for target in self.targets:
            if not target.observable:
                note("Importance is only measured for linear and convolution layers", target.name)
            elif target not in importance.outputs:
                note("No gradient reached the layer, so its importance wasn't measured", target.name)
        return importance

    def _walk(self, follow_dense: bool) -> "closing[Generator[Segment, None, None]]":
        # Closed on an error too, which puts the block in hand back on its own device and dtype.
        return closing(walk(self.store, self.targets, self.batches, self.compute, follow_dense))

    def _measure_gradients(self, needs: Needs) -> None:
        processes = self.compute.processes
        for kind in (kind for kind in needs.from_calibration if id(kind) not in self._totals):
            calibration = Calibration(self.store.network, self.batches, self.workspace.loss)
            journal = self.journal.part(f"{type(kind).__name__}-{len(self._totals)}")
            self._totals[id(kind)] = measure_gradients(kind, self.store, self.targets, calibration, processes, journal)

    def _measure_block_gradients(self, segment: Segment, needs: Needs) -> None:
        for kind in needs.from_blocks:
            self._totals[id(kind)] = measure_block_gradients(cast(BlockGradientSum, kind), segment, self.masks)

    def _with_gradients(self, target: Target, inputs: InputStatistics, needs: Needs) -> InputStatistics:
        own = []
        for kind in (*needs.from_calibration, *needs.from_training, *needs.from_blocks):
            total = self._totals[id(kind)].get(target.path)
            if total is None:
                raise InputError(f"{type(self.settings.method).__name__} has seen no training step to rank weights by.")
            if not total.any():
                note("No gradient reached the layer, so its scores are not meaningful", target.name)
            own.append((kind, target.as_matrix(total).to(target.weight.device, copy=True)))
        return inputs.with_sums(own)

    def _survey_measure(self, asked: Need | Sequence[Need], measure: Measure) -> dict[Target, torch.Tensor]:
        found: Tensors = {}
        spill = self.store.spiller()

        def keep(measured: Tensors) -> None:
            found.update({path: spill(tensor.to("cpu", copy=True)) for path, tensor in measured.items()})

        self._surveys += 1
        remaining = partial(self.journal.remaining, f"survey-{self._surveys}", state=found.copy, restore=keep)
        for target, inputs in self._survey_statistics(asked, remaining):
            measured = measure(target, inputs)
            if measured is not None:
                keep({target.path: measured})
        return {target: found[target.path] for target in self.targets if target.path in found}

    def _survey_statistics(
        self, asked: Need | Sequence[Need], remaining: Callable[[Iterable[Segment]], Iterator[Segment]] = iter
    ) -> Iterator[tuple[Target, InputStatistics]]:
        needs = Needs(asked)
        if (needs.runs_blocks or needs.from_calibration) and not self.batches:
            raise ValueError(f"{type(self.settings.allocation).__name__} reads statistics: set `calibrates = True`.")
        if not needs.can_share and self.compute.processes.count > 1:
            raise InputError(
                f"{type(self.settings.allocation).__name__} reads a statistic that processes can't add up. "
                "Name it in the method's `needs` too, or use one device."
            )
        self._measure_gradients(needs)
        with self._walk(follow_dense=False) as segments:
            layers = (
                self._watched(remaining(segments), needs) if needs.runs_blocks else self._no_statistics(self.targets)
            )
            for target, inputs in self.bar("Allocating", "layer", items=layers, total=len(self.targets)):
                yield target, self._with_gradients(target, inputs, needs)

    def _watched(self, segments: Iterator[Segment], needs: Needs) -> Iterator[tuple[Target, InputStatistics]]:
        for segment in segments:
            self._measure_block_gradients(segment, needs)
            yield from self._statistics(segment, segment.targets, needs)

    def _statistics(
        self, segment: Segment, targets: list[Target], needs: Needs
    ) -> Iterator[tuple[Target, InputStatistics]]:
        return gather(segment, trace(segment, targets), needs.all) if needs.inputs else self._no_statistics(targets)

    @staticmethod
    def _no_statistics(targets: list[Target]) -> Iterator[tuple[Target, InputStatistics]]:
        for target in targets:
            yield target, InputStatistics(target.shape[1], Statistic.NONE, target.weight.device)
