"""What removing whole units takes, whatever the unit."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from prunelab.core.errors import InputError
from prunelab.core.precision import Compute
from prunelab.core.progress import progress_bar
from prunelab.models.batches import sample_count, sliced
from prunelab.models.sampling import writes_text
from prunelab.models.store import WeightStore
from prunelab.models.targets import Target
from prunelab.pruning.calibration.batches import own_share
from prunelab.pruning.calibration.openings import openings
from prunelab.pruning.calibration.segments import Segment, count_segments, walk
from prunelab.pruning.journal import Journal
from prunelab.pruning.methods.base import Ranking
from prunelab.pruning.methods.unit_method import UnitMethod
from prunelab.pruning.reconstruction import Reconstruction
from prunelab.pruning.report import LayerCount

Kept = dict[str, list[int]]  # for each place that has units, the indices of those that stay


@dataclass(frozen=True)
class ShrinkingContext:
    """What a shrinker chooses and refits with.

    Attributes:
        method: What ranks the units, if `ranking` is "own".
        loss: Of a batch, summed over what it scores.
        every_layer: Refit every linear layer, and not only those that write to the residual stream.
        compute_for: Gives the precision in which the blocks around some targets can be calibrated.
    """

    store: WeightStore
    batches: list[Any]
    compute_for: Callable[[list[Target]], Compute]
    ranking: Ranking
    refit: bool
    loss: Callable[[Any], Tensor]
    method: UnitMethod | None = None
    every_layer: bool = False
    weigh_outputs: bool = False
    reconstruction: Reconstruction | None = None
    journal: Journal = field(default_factory=Journal)
    seconds: dict[str, float] = field(default_factory=dict)
    show_progress: bool = False

    def shared(self, targets: list[Target], with_openings: bool = False) -> "ShrinkingContext":
        """With this process's share of the batches, for work on those targets."""
        batches, compute = own_share(self.batches, replace(self.compute_for(targets), processes=self.journal.processes))
        for short in openings(self.batches) if with_openings and writes_text(self.store.network) else ():
            own = compute.processes.stretch(sample_count(short))
            batches = [*batches, sliced(short, own.start, own.stop)] if own.start < own.stop else batches
        return replace(self, batches=batches, compute_for=lambda _: compute)

    @contextmanager
    def walk(self, targets: list[Target], follow_dense: bool) -> Iterator[Iterable[Segment]]:
        with closing(walk(self.store, targets, self.batches, self.compute_for(targets), follow_dense)) as segments:
            total = count_segments(self.store.network, targets)
            yield progress_bar("Calibrating", "block", segments, total, shown=self.show_progress)


class Shrinker(ABC):
    """Removes whole units. Its constructor refuses what it can't do, and changes nothing.

    Attributes:
        notes: How the request was rounded.
        skipped: What keeps its size, and why.
    """

    def __init__(self, network: nn.Module, sparsity: float) -> None:
        self.network = network
        self.sparsity = sparsity
        self.notes: list[str] = []
        self.skipped: dict[str, str] = {}
        self.search: dict[str, Any] | None = None  # what a search for a size or a speed saw
        self._units_before = self.units()

    @abstractmethod
    def units(self) -> dict[str, int]:
        """How many units each place has now, counted from the shapes."""

    @abstractmethod
    def choose(self, context: ShrinkingContext) -> Kept:
        """Rank the units. Survivors' weights may be refitted, but no shape changes."""

    @abstractmethod
    def cut(self, kept: Kept) -> None:
        """Remove all other units from the weights and the config."""

    @contextmanager
    def refitting(self, kept: Kept, context: ShrinkingContext) -> Iterator[None]:
        """Around the cut, for a refit that needs the smaller network beside the dense one."""
        yield

    def limit_to(self, places: Collection[str]) -> None:  # noqa: B027
        """To the places that a stored run has. Version 2's lack routed experts, which only the model can name."""

    def finish(self, kept: Kept) -> None:  # noqa: B027
        """After the cut, bring along whatever lies outside the network."""

    def counts(self) -> list[LayerCount]:
        now = self.units()
        return [LayerCount(name, size, size - now[name]) for name, size in self._units_before.items()]

    def survivors(self, count: int) -> int:
        return max(1, count - round(self.sparsity * count))

    def settle_on(self, before: Iterable[int], after: Iterable[int], unit: str, why: str) -> None:
        """Say so if whole units, or what the config can express, miss the sparsity asked for."""
        total, left = sum(before), sum(after)
        if self.sparsity and left == total:
            raise InputError(
                f"pruning.sparsity is {self.sparsity:g}, which rounds to removing none of the {unit} ({why}). Raise it."
            )
        if abs(1 - left / total - self.sparsity) > 0.005:
            self.notes.append(f"pruning.sparsity was rounded to {1 - left / total:.3g}, as {why}")
