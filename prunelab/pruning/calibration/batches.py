"""The calibration batches: which are read, how they are cut, and which process gets each."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from torch import Tensor

from prunelab.compat.torch import tree_map_only
from prunelab.core.distributed import ALONE, Processes
from prunelab.core.errors import InputError
from prunelab.core.notes import note
from prunelab.core.precision import Compute
from prunelab.models.batches import divisible, first_samples, sample_count, sliced, split_by_tokens, unpadded
from prunelab.models.scope import Scope
from prunelab.pruning.allocations.by_score import Sensitivity
from prunelab.pruning.settings import Settings

GRADIENT_STEP_TOKENS = 512  # many small steps reconstruct better than a few large ones
_CPU_BATCH_TOKENS = 1024  # in fp32, and twice as many in bf16: larger batches fall out of the cache


def read_batches(settings: Settings, batches: Iterable[Any] | None) -> list[Any]:
    """Read the calibration data, if the settings need any."""
    if not settings.calibrates:
        return []
    if isinstance(batches, Tensor) or hasattr(batches, "keys"):
        raise InputError("The calibration data is one batch, but it must be a list of batches: write [batch].")
    taken = [] if batches is None else list(first_samples(batches, settings.options.calibration_samples))
    if not taken:
        raise InputError(
            f"Pruning with {type(settings.method).__name__} and these settings needs calibration data, and got none. "
            "Pass calibration=batches to prune(), or give the Trainer training data."
        )
    return tree_map_only(Tensor, lambda tensor: tensor.clone() if tensor.is_inference() else tensor, taken)


def _own_share(batches: list[Any], processes: Processes) -> list[Any]:
    total, shares, start = sum(map(sample_count, batches)), [], 0
    first, end = (total * index // processes.count for index in (processes.index, processes.index + 1))
    for batch in batches:
        if start < end and first < start + sample_count(batch):
            shares.append(sliced(batch, max(0, first - start), end - start))
        start += sample_count(batch)
    return shares


def working_batches(
    batches: list[Any], settings: Settings, scope: Scope, compute: Compute
) -> tuple[list[Any], Compute]:
    """This process's batches. The `compute` that comes back has the other processes only if the batches were shared."""
    if "router" in scope.skipped.values() or any(target.routed for target in scope.targets):
        batches = list(unpadded(batches))
    if compute.processes.count > 1 and batches:
        enough = sum(map(sample_count, batches)) >= compute.processes.count and all(map(divisible, batches))
        if enough and _only_sums(settings):
            batches = _own_share(batches, compute.processes)
        else:
            note("With these settings, calibration can't be divided among processes, so each did all of it")
            compute = replace(compute, processes=ALONE)
    if settings.reconstruction or settings.needs.from_calibration:
        return list(split_by_tokens(batches, GRADIENT_STEP_TOKENS)), compute
    if compute.device.type == "cpu":
        return list(split_by_tokens(batches, _CPU_BATCH_TOKENS * (2 if compute.bf16 else 1))), compute
    return batches, compute


def _only_sums(settings: Settings) -> bool:
    """Whether all that is taken from the batches is the norms or the Gram matrices of the layers' inputs."""
    more = settings.follows_dense or settings.options.weigh_outputs or settings.changes_shapes
    other_kinds = settings.needs.input_sums or settings.needs.from_calibration
    return not (more or other_kinds or isinstance(settings.allocation, Sensitivity))
