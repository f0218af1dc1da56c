"""The `shrink` section: a size or a speed to reach."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any, Literal

import torch
from torch import nn

from prunelab.core.errors import InputError, check_choice
from prunelab.models.batches import call, moved, prediction
from prunelab.models.modes import evaluating, without_cache

UnitName = Literal["neurons", "heads", "layers", "hidden", "experts", "vocabulary", "channels"]
SLACK = {"parameters": 0.02, "macs": 0.02, "latency": 0.05}  # how far under the target is near enough, as a share of it
_LEAST_ROUNDS, _LEAST_SECONDS = 5, 0.5


@dataclass(frozen=True)
class Shrinking:
    """Remove whole units until the model is small or fast enough. This comes before any masks.

    Args:
        parameters: Keep at most this share of the parameters.
        latency: Take at most this share of the time for a batch of calibration data, as timed on this machine.
        units: The kinds that may go. By default, all that the model can lose, except for its vocabulary.
        macs: Do at most this share of the multiply-adds for a sample of calibration data.
    """

    parameters: float | None = None
    latency: float | None = None
    units: Sequence[UnitName] | None = None
    macs: float | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if sum(getattr(self, measure) is not None for measure in SLACK) != 1:
            raise InputError(
                "Give one of shrink.parameters, shrink.macs and shrink.latency: the share to keep, such as 0.75."
            )
        if not 0 < self.share < 1:
            hint = f" For {self.share:g}%, write {self.share / 100:g}." if 1 < self.share < 100 else ""
            raise InputError(
                f"shrink.{self.measure} is {self.share:g}, but it is the share to keep, above 0 and below 1.{hint}"
            )
        if self.units is not None and not self.units:
            raise InputError("shrink.units is empty. Leave it out to allow every kind.")
        for unit in self.units or ():
            check_choice("shrink.units", unit, UnitName)

    @property
    def measure(self) -> str:
        return next(measure for measure in SLACK if getattr(self, measure) is not None)

    @property
    def noun(self) -> str:
        return "multiply-adds" if self.macs else self.measure

    @property
    def share(self) -> float:
        return getattr(self, self.measure)


@dataclass(frozen=True)
class Goal(Shrinking):
    """With shares of the model in hand, which has `reached` that share of the first one. Messages use the first's.

    Attributes:
        allowed: The kinds to try, or None for all. Those in `units` must be there.
    """

    reached: float = 1.0
    allowed: Collection[str] | None = None

    def out_of_reach(self, least: float, units: Sequence[str]) -> InputError:
        return InputError(
            f"shrink.{self.measure} is {self.share * self.reached:g}, but removing {' and '.join(units)} can't get "
            f"below {least * self.reached + 0.0005:.3f}. Ask for that or more."
        )


def latency_share(
    smaller: nn.Module, dense: nn.Module, batch: Any, device: torch.device, smaller_batch: Any | None = None
) -> float:
    """The median ratio of forward passes taken in turn, so that a busy machine slows both alike."""
    batches = {smaller: moved(batch if smaller_batch is None else smaller_batch, device), dense: moved(batch, device)}
    ratios: list[float] = []

    def seconds(network: nn.Module) -> float:
        with evaluating(network), without_cache(network):
            start = time.perf_counter()
            prediction(call(network, batches[network])).flatten()[0].item()  # reading a value waits for an accelerator
            return time.perf_counter() - start

    seconds(smaller)
    start = time.perf_counter()
    while len(ratios) < _LEAST_ROUNDS or time.perf_counter() - start < _LEAST_SECONDS:
        ratios.append(seconds(smaller) / seconds(dense))
    return median(ratios)


def parameter_count(network: nn.Module) -> int:
    return sum(parameter.numel() for parameter in network.parameters())
