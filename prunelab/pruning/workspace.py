"""A network that is being compressed, with all that working on it takes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from prunelab.compat.overrides import overridden
from prunelab.core.distributed import ALONE, Processes
from prunelab.core.notes import Notes, reported_together
from prunelab.core.paging import spilling
from prunelab.core.precision import Compute, Precision, ieee_products
from prunelab.core.progress import timing
from prunelab.models.modes import calibrating
from prunelab.models.scope import Scope, Selection
from prunelab.models.store import WeightStore
from prunelab.models.targets import Target
from prunelab.pruning.calibration.batches import CalibrationData
from prunelab.pruning.calibration.bf16_check import trusted
from prunelab.pruning.journal import Journal
from prunelab.pruning.masks import Masks
from prunelab.pruning.report import PruningReport, count_layers, count_zeros, share_of_zeros
from prunelab.pruning.rounding import token_matrices
from prunelab.pruning.scopes import Scopes
from prunelab.pruning.shrinking.base import Shrinker
from prunelab.pruning.shrinking.goal import parameter_count


@dataclass(eq=False, kw_only=True)
class Workspace:
    """Attributes:
    loss: Of a calibration batch, summed over what it scores.
    usual: The layers that the `pruning` section selects.
    masked: The selections that have masks.
    pruned: The sparsity that each selection has been pruned to so far.
    quantized: The format that each selection has been rounded to so far.
    quantized_embeddings: The same, for the embedding and the output head.
    only_rounded: The weights that came with zeros from rounding, and with none from a mask. Those may grow again.
    shrinker: What removed units last.
    bf16: Whether the latest calibration ran in bf16.
    """

    store: WeightStore
    masks: Masks
    data: CalibrationData
    loss: Callable[[Any], Tensor]
    usual: Selection
    processes: Processes = ALONE
    show_progress: bool = False
    seconds: dict[str, float] = field(default_factory=lambda: {"calibrate": 0.0, "prune": 0.0})

    def __post_init__(self) -> None:
        self.network: nn.Module = self.store.network
        self.scopes = Scopes(self.network, self.data.example)
        self.masked: list[Selection] = []
        self.pruned: dict[Selection, float] = {}
        self.quantized: dict[Selection, str] = {}
        self.quantized_embeddings: str | None = None
        self.only_rounded: set[Tensor] = set()
        self._rounded_share = 0.0  # of the masks' zeros
        self.shrinker: Shrinker | None = None
        self.starting_parameters = parameter_count(self.network)
        self.notes: Notes = {}
        self.journal = Journal()
        self.bf16 = self._is_editing = False

    @property
    def scope(self) -> Scope:
        """The layers that sparsity is counted over."""
        return self.scopes.union(self.pruned or self.quantized or self.masked[:1] or [self.usual])

    @property
    def only_shrunk(self) -> bool:
        return self.shrinker is not None and not self.pruned and not self.quantized

    def read_masks(self) -> None:
        """Start afresh from the network's zeros."""
        self.masks.on_disk = self.store.on_disk
        self.masks.cover(self.network, self.scopes.union(self.masked).targets)
        for target in self._inherited():
            self.masks[target.path].fill_(True)

    def inherit_rounded_zeros(self, count: int) -> None:
        """That many of the zeros that the masks hold came from an earlier run's rounding. Nothing says which."""
        self._rounded_share = min(1, count / max(1, self._masked_zeros(self.masks.targets)))

    def held_rounded_zeros(self, targets: list[Target]) -> int:
        """Those targets' share of them. Pruning further takes them over."""
        if not self._rounded_share or any(self.pruned.values()):
            return 0
        return round(self._rounded_share * self._masked_zeros(targets))

    def _masked_zeros(self, targets: list[Target]) -> int:
        paths = set(self.masks) - token_matrices(self.network).keys()
        return sum(count_zeros(self.masks[target.path]) for target in targets if target.path in paths)

    def _inherited(self) -> list[Target]:
        return [target for target in self.masks.targets if target.weight in self.only_rounded]

    def compute(self, asked: Precision) -> Compute:
        return replace(Compute.choose(self.store.device, asked), processes=self.processes)

    def checked_precision(self, compute: Compute, asked: Precision, targets: list[Target], batch: Any) -> Compute:
        """`compute`, or its fp32 twin if the blocks around the targets aren't accurate in bf16."""
        compute = trusted(compute, asked, self.store, targets, batch)
        self.bf16 = compute.bf16
        return compute

    @contextmanager
    def editing(self) -> Iterator[None]:
        """Plain, whole weights and masks, however they are sharded or adapted in training."""
        if self._is_editing:
            yield
            return
        with overridden("_is_editing", [(self, True)]), self.store.editing():
            self.masks.follow_weights()
            yield
        self.masks.follow_weights()

    @contextmanager
    def working(self) -> Iterator[None]:
        """`editing`, in eval mode and without gradients. Afterwards every process has the first one's result."""
        with self.editing(), reported_together():
            with calibrating(self.network), ieee_products(), timing(self.seconds, "calibrate"):
                yield
            for tensor in (*self.network.parameters(), *self.masks.buffers()):  # devices may round differently
                self.processes.copy_first(tensor.detach())

    @contextmanager
    def reshaping(self) -> Iterator[None]:
        """Layers may change their shapes or go. The scopes and the masks follow."""
        before = dict(self.network.named_modules(remove_duplicate=False))
        self.only_rounded -= {target.weight for target in self._inherited() if not self.masks[target.path].all()}
        with spilling(self.store.on_disk):
            yield
        self.scopes.follow(before)
        self.read_masks()

    def report(self) -> PruningReport:
        """The zeros in each layer, counted now, with what was skipped and every fallback."""
        notes = {message: list(layers) for message, layers in self.notes.items()}
        seconds = {name: spent for name, spent in self.seconds.items() if name in ("calibrate", "prune", "learn")}
        parameters = parameter_count(self.network)
        if self.shrinker is not None and self.only_shrunk:
            removed = 1 - parameters / self.starting_parameters
            return PruningReport(self.shrinker.counts(), self.shrinker.skipped, removed, notes, seconds)
        scope, rounded = self.scope, self.rounded_zeros()
        layers = [
            replace(layer, zeros=layer.zeros - rounded.get(target.path, 0))
            for target, layer in zip(scope.targets, count_layers(scope), strict=True)
        ]
        embeddings = token_matrices(self.network).items() if self.quantized_embeddings or self.only_rounded else ()
        in_embeddings = sum(
            count_zeros(weight)
            for path, weight in embeddings
            if path not in rounded and (self.quantized_embeddings or weight in self.only_rounded)
        )
        share = share_of_zeros(self.network) - (sum(rounded.values()) + in_embeddings) / parameters
        return PruningReport(layers, scope.skipped, share, notes, seconds, sum(rounded.values()))

    def rounded_zeros(self) -> dict[str, int]:
        """For each quantised weight, its zeros that no mask made."""
        embeddings = set(token_matrices(self.network).values()) if self.only_rounded else ()
        inherited = [target for target in self._inherited() if target.weight not in embeddings]
        targets = [*self.scopes.union(self.quantized).targets, *inherited]
        return {each.path: count_zeros(each.values()) - count_zeros(self.masks[each.path]) for each in targets}
