"""The choices that make up a pruning, checked against each other and against a network."""

from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Literal, cast

from prunelab.core.errors import (
    InputError,
    check_at_least,
    check_choice,
    check_fraction,
    check_instance,
    plain_number,
    some,
)
from prunelab.core.grids import GRIDS, Grid, Quantization
from prunelab.core.precision import Precision
from prunelab.models.scope import Patterns, Scope, Selection, selection_of
from prunelab.pruning.allocations.base import Allocation
from prunelab.pruning.allocations.by_shape import Uniform
from prunelab.pruning.calibration.statistics import Needs
from prunelab.pruning.learning.options import Learning
from prunelab.pruning.methods.base import Method, ScoredMethod
from prunelab.pruning.methods.scored import Magnitude
from prunelab.pruning.methods.sparsegpt import SparseGPT
from prunelab.pruning.patterns.shapes import NOfM, Pattern, Units, parse_pattern
from prunelab.pruning.reconstruction import Reconstruction


@dataclass(eq=False)
class PruneArguments:
    """What to prune, and how.

    Args:
        method: Which weights go, and what the survivors become. By default, SparseGPT for one-shot pruning with
            calibration data, and otherwise Magnitude.
        sparsity: The share of the targeted weights to remove, from 0 to below 1. An N:M pattern implies it.
        pattern: unstructured, N:M (2:4 keeps 2 of every 4 inputs), block:HxW, row or column, which mask weights;
            or neurons, heads, layers, hidden, experts, vocabulary or channels, which shrink the network.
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
        quantize: Also round the survivors to int8 or int4, with a scale for each 32 inputs. iq4_nl is a better grid of
            four bits, for a model with no masks.
    """

    method: Method | None = None
    sparsity: float | None = None
    _: KW_ONLY
    pattern: str | int | None = None
    allocation: Allocation | None = None
    include: Patterns = None
    exclude: Patterns = None
    calibration_samples: int | None = None
    calibration_precision: Precision | None = None
    dense_targets: bool | None = None
    weigh_outputs: bool | None = None
    reconstruction: Reconstruction | bool | None = None
    refit: bool | None = None
    quantize: Quantization | None = None


@dataclass(eq=False, kw_only=True)
class PruningOptions(PruneArguments):
    """The `pruning` section.

    Args:
        rotate: First change the model's axes to ones in which pruning and rounding do less harm. auto skips a model
            that can't be rotated, and a run that neither masks nor quantises.
        quantize_embeddings: With `quantize`, also round the embedding and the output head, to this format.
        learn: Then train masks and weights end to end, on the dense model's outputs. true gives the defaults.
    """

    pattern: str | int = "unstructured"
    calibration_samples: int | None = 128
    calibration_precision: Precision = "auto"
    dense_targets: bool = False
    weigh_outputs: bool = False
    rotate: bool | Literal["auto"] = False
    quantize_embeddings: Quantization | None = None
    learn: Learning | bool | None = None


def default_method(arguments: PruneArguments, can_calibrate: bool) -> Method:
    """`can_calibrate` says whether the pruning is one-shot, and has data that it may use."""
    pattern = parse_pattern(arguments.pattern or "unstructured")
    removes = arguments.sparsity or isinstance(pattern, NOfM) or arguments.quantize
    needs_scores = pattern is Units.CHANNELS or (arguments.allocation or Uniform()).ranks_scores
    return SparseGPT() if can_calibrate and removes and not needs_scores else Magnitude()


@dataclass(frozen=True, kw_only=True)
class Settings:
    """`PruneArguments`, each checked and with its default filled in."""

    method: Method
    sparsity: float
    pattern: Pattern | Units
    allocation: Allocation
    selection: Selection
    samples: int | None
    precision: Precision
    dense_targets: bool
    weigh_outputs: bool
    reconstruction: Reconstruction | None
    quantize: Quantization | None

    @classmethod
    def of(cls, given: PruneArguments, can_calibrate: bool = False) -> "Settings":
        reconstruction = Reconstruction() if given.reconstruction is True else given.reconstruction or None
        check_instance("pruning.method", given.method, Method)
        check_instance("pruning.allocation", given.allocation, Allocation)
        check_instance("pruning.reconstruction", reconstruction, Reconstruction)
        check_choice("pruning.quantize", given.quantize or "int8", Quantization)
        check_choice("pruning.calibration_precision", given.calibration_precision or "auto", Precision)
        check_at_least("pruning.calibration_samples", given.calibration_samples, 1)
        if given.include is not None and not given.include:
            raise InputError("pruning.include is empty, so nothing would be pruned. Leave it out to prune every layer.")
        pattern = parse_pattern("unstructured" if given.pattern is None else given.pattern)
        return cls(
            method=given.method or default_method(given, can_calibrate),
            sparsity=_sparsity(given.sparsity, pattern),
            pattern=pattern,
            allocation=given.allocation or Uniform(),
            selection=selection_of(given.include, given.exclude),
            samples=given.calibration_samples,
            precision=given.calibration_precision or "auto",
            dense_targets=bool(given.dense_targets),
            weigh_outputs=bool(given.weigh_outputs),
            reconstruction=reconstruction,
            quantize=given.quantize,
        )

    @cached_property
    def needs(self) -> Needs:
        return Needs(self.method.needs)

    @property
    def grid(self) -> Grid | None:
        return GRIDS.get(self.quantize or "")

    @property
    def follows_dense(self) -> bool:
        return self.dense_targets or self.reconstruction is not None

    @property
    def fits_blocks(self) -> bool:
        """Whether a block's weights move again after its layers have been solved."""
        return self.reconstruction is not None or self.method.refines

    @property
    def goes_by_blocks(self) -> bool:
        return self.needs.runs_blocks or self.follows_dense or self.fits_blocks

    @property
    def runs_blocks(self) -> bool:
        return self.goes_by_blocks or self.allocation.calibrates or self.weigh_outputs

    @property
    def calibrates(self) -> bool:
        return self.runs_blocks or self.method.uses_loss

    def check_masking(self) -> None:
        """Refuse choices that don't go together for a pattern that masks."""
        method, allocation = type(self.method).__name__, type(self.allocation).__name__
        only_ranks = isinstance(self.method, ScoredMethod)
        self.method.check(cast(Pattern, self.pattern))
        if self.grid and not self.grid.has_zero:
            raise no_zero_in(str(self.quantize))
        if isinstance(self.pattern, NOfM) and not self.allocation.is_optional:
            raise InputError(
                f"pruning.allocation is {allocation}, but pattern {self.pattern} fixes every layer's sparsity. "
                "Use Uniform, or another pattern."
            )
        if self.allocation.ranks_scores and not only_ranks:
            raise InputError(
                f"pruning.allocation is {allocation}, which ranks a method's scores, and {method} has none. "
                "Use Sensitivity, or a method such as Magnitude."
            )
        if self.reconstruction and len(self.method.sparsity_stages(0, self.sparsity)) > 1:
            raise InputError(
                f"pruning.reconstruction needs the dense weights, but {method} prunes in several rounds. Remove it."
            )
        if self.dense_targets and only_ranks:
            raise InputError(
                f"pruning.dense_targets is true, but {method} never updates a layer's weights to fit its outputs. "
                "Set it to false, or use ADMM or SparseGPT."
            )

    def check_shapes(self, scope: Scope) -> None:
        misfits = [target for target in scope.targets if not cast(Pattern, self.pattern).fits(target.shape)]
        if misfits:
            shapes = [f"{target.name} ({target.shape[0]} outputs, {target.shape[1]} inputs)" for target in misfits]
            raise InputError(
                f"pruning.pattern is {self.pattern}, which doesn't divide {some(shapes)}. Use another pattern, or "
                f"leave them out, as in --pruning.exclude='[{misfits[0].name}]'."
            )
        self.allocation.check(scope.targets, self.sparsity)


def no_zero_in(grid: str) -> InputError:
    return InputError(f"{grid} has no level for zero, so it can't hold a masked model. Use int4, or shrink instead.")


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
