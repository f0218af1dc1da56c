"""Statistics of a weight's gradients."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from prunelab.compat.torch import tree_map_only
from prunelab.core.distributed import ALONE, Processes
from prunelab.core.errors import InputError
from prunelab.core.notes import note
from prunelab.core.paging import Spill
from prunelab.models.batches import call, leading, pieces, prediction
from prunelab.models.modes import differentiating
from prunelab.models.store import WeightStore
from prunelab.models.targets import Target
from prunelab.pruning.journal import Journal

Totals = dict[str, Tensor]  # by each target's path, shaped like its weight


@dataclass(frozen=True)
class Calibration:
    """A network in eval mode, and its calibration batches.

    Attributes:
        loss: The task's loss on a batch, summed over the tokens or examples that it scores.
    """

    network: nn.Module
    batches: Iterable[Any]
    loss: Callable[[Any], Tensor]

    def predict_on_ones(self) -> Tensor:
        """The output for one sample whose inputs are all 1."""
        return prediction(
            call(self.network, tree_map_only(Tensor, torch.ones_like, leading(next(iter(self.batches)), 1)))
        )


class GradientSum(ABC):
    """A kind of statistic that adds up over backward passes.

    Attributes:
        during_training: Sum over the optimizer steps so far, in place of `losses`.
    """

    during_training: ClassVar[bool] = False
    by_block: ClassVar[bool] = False

    @abstractmethod
    def term(self, weight: Tensor, gradient: Tensor) -> Tensor:
        """What one backward pass contributes. All three are (outputs, inputs)."""

    def losses(self, calibration: Calibration) -> Iterator[Tensor]:
        """What to differentiate. Each is used before the next is asked for."""
        yield from map(calibration.loss, calibration.batches)

    @property
    def adds_over_samples(self) -> bool:
        """Whether processes can each take some of the samples. Nobody knows that of a subclass's own `losses`."""
        return type(self).losses in (GradientSum.losses, Fisher.losses)


class Gradient(GradientSum):
    """Of the loss over all calibration data."""

    def term(self, weight: Tensor, gradient: Tensor) -> Tensor:
        return gradient


class Fisher(GradientSum):
    """The diagonal of the empirical Fisher information: each sample's gradient, squared."""

    def term(self, weight: Tensor, gradient: Tensor) -> Tensor:
        return gradient.square()

    def losses(self, calibration: Calibration) -> Iterator[Tensor]:
        yield from (calibration.loss(sample) for batch in calibration.batches for sample in pieces(batch, 1))


def add_term(totals: Totals, kind: GradientSum, target: Target, weight: Tensor, gradient: Tensor) -> None:
    """`weight` and `gradient` are shaped like the target's weight."""
    wide = torch.promote_types(weight.dtype, torch.float32)
    term = target.as_weight(kind.term(*(target.as_matrix(each).to(wide, copy=True) for each in (weight, gradient))))
    totals[target.path] = term.float() + totals.get(target.path, term.new_zeros(())).to(term.device, torch.float32)


def measure_gradients(
    kind: GradientSum,
    store: WeightStore,
    targets: list[Target],
    calibration: Calibration,
    processes: Processes = ALONE,
    journal: Journal | None = None,
) -> Totals:
    """In the weights' own precision, unless that overflows."""
    for place, dtype in ((store, None), (replace(store, device=torch.device("cpu")), torch.float64)):
        totals = _measure(kind, place, targets, calibration, dtype, (journal or Journal()).own())
        if all(total.isfinite().all() for total in totals.values()):
            return processes.sum_each(totals)
        note("The gradients overflowed, so they were taken again in float64 on the CPU")
    raise FloatingPointError("The gradients on the calibration data are NaN or infinite, even in float64.")


def _measure(
    kind: GradientSum,
    store: WeightStore,
    targets: list[Target],
    calibration: Calibration,
    dtype: torch.dtype | None,
    journal: Journal,
) -> Totals:
    def placed(tensor: Tensor) -> Tensor:
        return tensor.to(store.device, dtype if tensor.is_floating_point() else None)

    def restore(saved: Totals) -> None:
        spill = store.spiller()
        totals.update({path: spill(total.clone()) for path, total in saved.items()})

    totals: Totals = {}
    batches: Iterable[Any] = [tree_map_only(Tensor, placed, batch) for batch in calibration.batches]
    if kind.adds_over_samples:
        batches = journal.remaining("gradients" if dtype is None else "wide-gradients", batches, totals.copy, restore)
    calibration = replace(calibration, batches=batches)
    weights = [weight for target in targets for weight in target.parameters()]
    with differentiating(store.network, weights), store.whole(dtype=dtype), ExitStack() as cleanup:
        cleanup.callback(getattr(losses := kind.losses(calibration), "close", lambda: None))
        cleanup.callback(store.network.zero_grad)
        for loss in (loss for loss in losses if loss.requires_grad):
            with _gradients_spilled(weights if store.on_disk and dtype is None else []):
                loss.backward()
            spill = store.spiller()
            for target in targets:
                add_term(totals, kind, target, target.values(), target.gradient())
                totals[target.path] = spill(totals[target.path])
            store.network.zero_grad()
    if not totals:
        raise InputError("The loss on the calibration data doesn't depend on any weight that is to be pruned.")
    return {path: total.cpu() for path, total in totals.items()}


@contextmanager
def _gradients_spilled(weights: list[nn.Parameter]) -> Iterator[None]:
    spill = Spill()

    def move(weight: Any) -> None:
        weight.grad = spill(weight.grad)

    with ExitStack() as hooks:
        for weight in (weight for weight in weights if weight.is_cpu):
            hooks.enter_context(weight.register_post_accumulate_grad_hook(move))
        yield
