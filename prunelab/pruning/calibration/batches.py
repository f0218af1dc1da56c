"""The calibration data: which batches are read, how they are cut, and which process gets each."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import islice
from typing import Any

from torch import Tensor

from prunelab.compat.torch import tree_map_only
from prunelab.core.distributed import ALONE
from prunelab.core.errors import InputError
from prunelab.core.notes import note
from prunelab.core.precision import Compute
from prunelab.models.batches import divisible, first_samples, pieces, sample_count, sliced, split_by_tokens, unpadded
from prunelab.models.scope import Scope

GRADIENT_STEP_TOKENS = 512  # many small steps reconstruct better than a few large ones
_CPU_BATCH_TOKENS = 1024  # in fp32, and twice as many in bf16: larger batches fall out of the cache

Source = Callable[[int | None], Iterable[Any] | None]  # given a number of samples, yields batches with about as many


class CalibrationData:
    """Reads each number of samples once.

    Attributes:
        examples: Any batches that the network takes, for when no stage calibrates.
        read: The batches for each number that was asked for.
    """

    def __init__(self, source: Source, examples: Iterable[Any] = ()) -> None:
        self.source, self.examples = source, examples
        self.read: dict[int | None, list[Any]] = {}

    def batches(self, samples: int | None) -> list[Any]:
        if samples not in self.read:
            loader = self.source(samples)
            if isinstance(loader, Tensor) or hasattr(loader, "keys"):
                raise InputError("The calibration data is one batch, but it must be a list of batches: write [batch].")
            taken = [] if loader is None else list(first_samples(loader, samples))
            self.read[samples] = tree_map_only(Tensor, _outside_inference_mode, taken)
        return self.read[samples]

    def example(self) -> Any | None:
        batches = next(iter(self.read.values()), None)
        if not batches:
            self.examples = batches = list(islice(self.examples, 1))
        return next(iter(batches), None)

    def forget(self, examples: Iterable[Any]) -> None:
        """Once the source gives other batches."""
        self.examples, self.read = examples, {}

    def close(self) -> None:
        """Let go of the batches, and of whatever they came from."""
        self.source, self.examples, self.read = _no_batches, (), {}


def _no_batches(samples: int | None) -> None:
    return None


def _outside_inference_mode(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.is_inference() else tensor


def working_batches(
    batches: list[Any],
    scope: Scope,
    compute: Compute,
    *,
    takes_gradients: bool,
    by_sample: bool = False,
    can_share: bool = True,
) -> tuple[list[Any], Compute]:
    """This process's batches. The `compute` that comes back has the other processes only if the batches were shared."""
    if "router" in scope.skipped.values() or any(target.routed for target in scope.targets):
        batches = list(unpadded(batches))
    if batches and not can_share and compute.processes.count > 1:
        note("The method needs all the calibration data at once, so each process ran all of it")
        compute = replace(compute, processes=ALONE)
    batches, compute = own_share(batches, compute)
    if by_sample:
        return [sample for batch in batches for sample in pieces(batch, 1)], compute
    if takes_gradients:
        return list(split_by_tokens(batches, GRADIENT_STEP_TOKENS)), compute
    if compute.device.type == "cpu":
        return list(split_by_tokens(batches, _CPU_BATCH_TOKENS * (2 if compute.bf16 else 1))), compute
    return batches, compute


def own_share(batches: list[Any], compute: Compute) -> tuple[list[Any], Compute]:
    """A stretch of the samples, or all of them and a `compute` of this process alone if there are too few."""
    processes = compute.processes
    if processes.count == 1 or not batches:
        return batches, compute
    by_sample = all(map(divisible, batches))
    total = sum(map(sample_count, batches)) if by_sample else len(batches)
    if total < processes.count:
        note("There are too few calibration samples to divide among the processes, so each ran all of them")
        return batches, replace(compute, processes=ALONE)
    if not by_sample:
        return list(processes.share(batches)), compute
    own, shares, start = processes.share(range(total)), [], 0
    first, end = own[0], own[-1] + 1
    for batch in batches:
        if start < end and first < start + sample_count(batch):
            shares.append(sliced(batch, max(0, first - start), end - start))
        start += sample_count(batch)
    return shares, compute
