"""The choices that make up a pruning, checked against each other and against a network."""

import inspect
import math
import numbers
from dataclasses import KW_ONLY, dataclass
from typing import Any

from torch import nn

from prunelab.core.errors import (
    InputError,
    check_at_least,
    check_choice,
    check_fraction,
    check_instance,
    plain_fields,
    plain_number,
    some,
)
from prunelab.core.grids import GRIDS, GROUP, Quantize
from prunelab.core.precision import Precision
from prunelab.models.scope import Patterns, Scope, as_patterns, find_scope
from prunelab.models.weights import check_present, is_ordinary, quantised_layers, refuse_adapters, refuse_quantised
from prunelab.pruning.allocations.base import Allocation
from prunelab.pruning.allocations.by_score import Global, Sensitivity
from prunelab.pruning.allocations.by_shape import Uniform
from prunelab.pruning.calibration.statistics import Needs
from prunelab.pruning.learning.options import Learning
from prunelab.pruning.methods.admm import ADMM
from prunelab.pruning.methods.base import Method, ScoredMethod, solves_as
from prunelab.pruning.methods.scored import Magnitude, Minitron
from prunelab.pruning.methods.sparsegpt import SparseGPT
from prunelab.pruning.patterns.shapes import NOfM, Pattern, Tiles, Units, Unstructured, parse_pattern
from prunelab.pruning.reconstruction import Reconstruction
from prunelab.pruning.shrinking.base import Ranking
from prunelab.pruning.shrinking.goal import Shrinking

_REFITTED = (Units.NEURONS, Units.HEADS, Units.LAYERS, Units.HIDDEN)


@dataclass(eq=False)
class PruningOptions:
    """What to prune, and how.

    Args:
        method: Which weights go, and what the survivors become. By default, SparseGPT for one-shot pruning with
            calibration data, and otherwise Magnitude.
        sparsity: The share of the targeted weights to remove, from 0 to below 1. An N:M pattern implies it.
        pattern: unstructured, N:M (2:4 keeps 2 of every 4 inputs), block:HxW, row or column, which mask weights;
            or neurons, heads, layers, hidden, experts or channels, which shrink the network.
        allocation: How the overall sparsity is divided among the layers. By default, Uniform.
        include: Glob patterns over module names, or layer type names. By default, every linear and convolution layer
            but the output head.
        exclude: The same, for layers to leave alone.
        calibration_samples: How many windows or examples to calibrate on.
        calibration_precision: The precision of calibration's forward passes. auto uses bf16 if the hardware supports
            it and the model stays accurate in it, and otherwise fp32.
        dense_targets: Fit each layer to the dense model's outputs, so that it corrects the errors of earlier layers.
        weigh_outputs: Weigh each output's error by how much the predictions depend on it.
        reconstruction: Follow the method with a short gradient fit of each block to the dense one.
            true gives the defaults.
        refit: After removing units, fit the survivors to the dense model. By default, true.
        learn: Then train masks and weights end to end, on the dense model's outputs. true gives the defaults.
        quantize: Also round the survivors to int8 or int4, with a scale for each 32 inputs.
    """

    method: Method | None = None
    sparsity: float | None = None
    _: KW_ONLY
    pattern: str | int = "unstructured"
    allocation: Allocation | None = None
    include: Patterns = None
    exclude: Patterns = None
    calibration_samples: int = 128
    calibration_precision: Precision = "auto"
    dense_targets: bool = False
    weigh_outputs: bool = False
    reconstruction: Reconstruction | bool | None = None
    refit: bool | None = None
    learn: Learning | bool | None = None
    quantize: Quantize | None = None


def default_method(options: PruningOptions, can_calibrate: bool) -> Method:
    """`can_calibrate` says whether the pruning is one-shot, and has data that it may use."""
    pattern = parse_pattern(options.pattern)
    removes = options.sparsity or isinstance(pattern, NOfM) or options.quantize
    needs_scores = isinstance(options.allocation, Global) or pattern is Units.CHANNELS
    return SparseGPT() if can_calibrate and removes and not needs_scores else Magnitude()


class Settings:
    """The options, with their defaults filled in, and checked against each other."""

    def __init__(self, options: PruningOptions, goal: Shrinking | None = None, can_calibrate: bool = False) -> None:
        self.options, self.goal, self.can_calibrate = options, goal, can_calibrate
        check_instance("shrink", goal, Shrinking)
        self.method = options.method or default_method(options, can_calibrate)
        self.allocation = options.allocation or Uniform()
        self.pattern = parse_pattern(options.pattern)
        self.has_sparsity = options.sparsity is not None or isinstance(self.pattern, NOfM)  # a lottery gives its own
        self.sparsity = _sparsity(options.sparsity, self.pattern)
        self.include, self.exclude = as_patterns(options.include), as_patterns(options.exclude)
        self.reconstruction = Reconstruction() if options.reconstruction is True else options.reconstruction or None
        self.learning = Learning() if options.learn is True else options.learn or None
        check_instance("pruning.learn", self.learning, Learning)
        check_choice("pruning.quantize", options.quantize or "int8", Quantize)
        self.grid = GRIDS.get(options.quantize or "")
        self.refit = (self.pattern in _REFITTED or goal is not None) and options.refit is not False
        # `shrinks` is for a run that has no masks at all.
        self.shrinks = isinstance(self.pattern, Units) or bool(goal and not (self.has_sparsity or self.grid))
        self.changes_shapes = self.shrinks or goal is not None
        for key, base in {"method": Method, "allocation": Allocation, "reconstruction": Reconstruction}.items():
            check_instance(f"pruning.{key}", getattr(self, key), base)
        self.needs = Needs(self.method.needs)
        self.follows_dense = options.dense_targets or self.reconstruction is not None or self.refit
        self._check()

    def _check(self) -> None:
        options = self.options
        check_at_least("pruning.calibration_samples", options.calibration_samples, 1)
        check_choice("pruning.calibration_precision", options.calibration_precision, Precision)
        if options.include is not None and not options.include:
            raise InputError("pruning.include is empty, so nothing would be pruned. Leave it out to prune every layer.")
        if self.goal and (isinstance(self.pattern, Units) or options.refit is not None):
            key = "pattern" if isinstance(self.pattern, Units) else "refit"
            raise InputError(
                f"shrink chooses and refits the units itself. Leave pruning.{key} out, and use shrink.units."
            )
        if self.goal and self.shrinks and not isinstance(self.pattern, Unstructured):
            raise InputError(f"pruning.pattern is {self.pattern}, but pruning.sparsity is missing.")
        if options.refit is not None and self.pattern not in _REFITTED:
            raise InputError(
                f"pruning.refit is for neurons, heads, layers and hidden, not {self.pattern}. Leave it out."
            )
        method, ranks_only = type(self.method).__name__, isinstance(self.method, ScoredMethod)
        if self.shrinks:
            self._check_shrinking()
        elif isinstance(self.method, Minitron) and str(self.pattern) != "column":
            raise InputError(
                f"pruning.method is Minitron, which ranks whole units, but pruning.pattern is {self.pattern}. "
                "Use neurons, heads, layers or column."
            )
        # Sensitivity is ignored instead, so that one recipe can be laid over every pattern.
        if isinstance(self.pattern, NOfM) and not isinstance(self.allocation, Uniform | Sensitivity):
            raise InputError(
                f"pruning.allocation is {type(self.allocation).__name__}, but pattern {self.pattern} fixes every "
                "layer's sparsity. Use Uniform, or another pattern."
            )
        if isinstance(self.allocation, Global) and not ranks_only:
            raise InputError(
                f"pruning.allocation is Global, which ranks a method's scores, and {method} has none. "
                "Use Sensitivity, or a method such as Magnitude."
            )
        if self.reconstruction and len(self.method.sparsity_stages(0, self.sparsity)) > 1:
            raise InputError(
                f"pruning.reconstruction needs the dense weights, but {method} prunes in several rounds. Remove it."
            )
        if options.dense_targets and ranks_only and not self.shrinks:
            raise InputError(
                f"pruning.dense_targets is true, but {method} never updates a weight. "
                "Use ADMM or SparseGPT, or pruning.reconstruction."
            )

    def _check_shrinking(self) -> None:
        by_graph = self.pattern is Units.CHANNELS
        methods = (Magnitude,) if by_graph else (Magnitude, Minitron, SparseGPT, ADMM)
        what = "the units that shrink removes" if self.goal else self.pattern
        ranker = next((method for method in methods if solves_as(self.method, method)), None)
        if ranker is None or (self.goal and ranker is Minitron):
            names = " or ".join(method.__name__ for method in methods)
            raise InputError(
                f"pruning.method is {type(self.method).__name__}, which can't rank {what}. "
                + ("Leave it out, or give a pruning.sparsity for it to mask." if self.goal else f"Use {names}.")
            )
        own, usual = _arguments(self.method), _arguments(ranker())
        if idle := [name for name in usual if own.get(name) != usual[name]]:
            raise InputError(
                f"pruning.method.{idle[0]} is for masks, and has no part in removing {what}. Leave it out."
            )
        for_masks = {
            "allocation": not isinstance(self.allocation, Uniform | Sensitivity),
            "include": self.include and not by_graph,
            "exclude": self.exclude and not by_graph,
            "quantize": self.grid,
        }
        fits = {"dense_targets": self.options.dense_targets, "weigh_outputs": self.options.weigh_outputs}
        fits["reconstruction"] = self.reconstruction is not None
        if not self.refit and self.pattern is not Units.EXPERTS:  # best.yaml may be laid over experts, and says so
            for_masks |= fits
        if given := [key for key, value in for_masks.items() if value]:
            rest = (
                "shrink alone"
                if self.goal
                else f"pattern {self.pattern}{' and no refit' * (self.options.refit is False)}"
            )
            raise InputError(f"pruning.{given[0]} can't be used with {rest}. Leave it out.")

    @property
    def ranking(self) -> Ranking:
        """What whole units are ranked by."""
        if self.goal or self.needs.gram:
            return "error"
        return "activations" if isinstance(self.method, Minitron) else "weights"

    @property
    def width_multiple(self) -> int:
        """What a layer's width must be divisible by after shrinking, for the masks and grids that follow."""
        sides = (self.pattern.height, self.pattern.width) if isinstance(self.pattern, Tiles) else ()
        return math.lcm(*filter(None, sides), getattr(self.pattern, "m", 1), GROUP if self.grid else 1)

    @property
    def runs_blocks(self) -> bool:
        return self.needs.inputs or self.allocation.calibrates or self.follows_dense or self.options.weigh_outputs

    @property
    def calibrates(self) -> bool:
        traces = self.pattern is Units.CHANNELS
        return self.runs_blocks or bool(self.needs.from_calibration) or traces or self.learning is not None

    def check_aim(self, first_sparsity: float) -> None:
        """`first_sparsity` is what the network is pruned to before any training."""
        if not (self.has_sparsity or self.goal or self.grid):
            raise InputError("pruning.sparsity is missing. Give the share of weights to remove, such as 0.5.")
        if self.learning and (not (self.sparsity or self.goal) or first_sparsity != self.sparsity):
            raise InputError(
                "pruning.learn follows one-shot pruning, but this run doesn't reach a sparsity above 0 before "
                "training. Leave it out, and use model.distillation to learn from the dense model in training."
            )
        if self.needs.from_training and first_sparsity:
            raise InputError(
                f"pruning.method is {type(self.method).__name__}, which learns its scores in training, so it can't "
                "prune before that. Add a schedule that starts at a sparsity of 0, as in --schedule.end_step=1000."
            )

    def defining(self) -> dict[str, Any]:
        """What a checkpoint must have been made with."""
        named: dict[str, Any] = {
            "method": type(self.method).__name__,
            "sparsity": self.sparsity,
            "pattern": str(self.pattern),
        }
        named |= {"shrink": plain_fields(self.goal) if self.goal else None}
        named |= {"include": list(self.include), "exclude": list(self.exclude), "refit": self.refit}
        named |= {"method's arguments": _described(_arguments(self.method)), "allocation": _described(self.allocation)}
        named |= {"reconstruction": _described(self.reconstruction), "learn": _described(self.learning)}
        keys = ("calibration_samples", "calibration_precision", "dense_targets", "weigh_outputs", "quantize")
        return named | {key: _described(getattr(self.options, key)) for key in keys}

    def check_weights(self, network: nn.Module) -> None:
        check_present(network, self.calibrates)

    def checked_scope(self, network: nn.Module) -> Scope:
        """Find the targets, and refuse weights that can't be pruned."""
        quantised = quantised_layers(network)
        if self.changes_shapes:
            refuse_quantised(quantised)
            refuse_adapters(network)
        if self.shrinks:
            return Scope([], {})
        if not self.include and not self.exclude:
            refuse_quantised(quantised, ", or name them in pruning.exclude")
        scope = find_scope(network, self.include, self.exclude)
        refuse_quantised(
            [target.name for target in scope.targets if not is_ordinary(target.weight)], ", or exclude them"
        )
        return scope

    def check_shapes(self, scope: Scope) -> None:
        if self.shrinks or isinstance(self.pattern, Units):
            return
        if misfits := [target for target in scope.targets if not self.pattern.fits(target.shape)]:
            shapes = [f"{target.name} ({target.shape[0]} outputs, {target.shape[1]} inputs)" for target in misfits]
            raise InputError(
                f"pruning.pattern is {self.pattern}, which doesn't divide {some(shapes)}. Use another pattern, or "
                f"leave them out, as in --pruning.exclude='[{misfits[0].name}]'."
            )
        self.allocation.check(scope.targets, self.sparsity)


def _arguments(instance: Any) -> dict[str, Any]:
    """Those of its constructor that it keeps under the same names."""
    names = inspect.signature(type(instance)).parameters
    return {name: value for name, value in getattr(instance, "__dict__", {}).items() if name in names}


def _described(value: Any) -> str:
    """As text that is the same in another process."""
    if isinstance(value, Method | Allocation | Reconstruction | Learning):
        return type(value).__name__ + _described(_arguments(value))
    if isinstance(value, dict):
        return f"({', '.join(f'{key}={_described(item)}' for key, item in value.items())})"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_described, value))}]"
    return str(value) if isinstance(value, numbers.Number | str | None) else type(value).__name__


def _sparsity(sparsity: float | None, pattern: Pattern | Units) -> float:
    if sparsity is not None:
        check_fraction("pruning.sparsity", sparsity)
    if isinstance(pattern, NOfM):
        if sparsity is not None and abs(sparsity - pattern.sparsity) > 5e-3:
            raise InputError(
                f"pruning.sparsity is {sparsity:g}, but pattern {pattern} keeps {pattern.n} of every {pattern.m} "
                f"weights, which is a sparsity of {pattern.sparsity:g}. Leave pruning.sparsity out."
            )
        return pattern.sparsity
    return plain_number(sparsity or 0.0)
