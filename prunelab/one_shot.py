"""`prune`: one-shot pruning with no Trainer."""

import inspect
from collections.abc import Callable, Iterable, Sized
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec

import torch
from torch import Tensor, nn

from prunelab.core.notes import kept_in, note
from prunelab.models.batches import plain
from prunelab.models.modes import device_of, outside_inference_mode
from prunelab.models.store import WeightStore
from prunelab.models.weights import adapted_layers
from prunelab.pruning.masks import Masks
from prunelab.pruning.report import PruningReport
from prunelab.pruning.session import PruningSession
from prunelab.pruning.settings import PruningOptions, Settings
from prunelab.pruning.shrinking.goal import Shrinking

if TYPE_CHECKING:
    from prunelab.evaluation.task import Task

P = ParamSpec("P")
_ADAPTERS_MERGED = (
    "peft's adapters were merged into the weights before pruning. Call merge_and_unload() before saving or training"
)


@dataclass(eq=False, kw_only=True)
class _PruneOptions(PruningOptions):
    calibration: Iterable[Any] | None = None
    calibration_samples: int | None = None  # type: ignore[assignment]
    task: "Task | None" = None
    shrink: Shrinking | None = None
    device: torch.device | str | None = None


def _spelled_out(
    options: Callable[P, _PruneOptions], function: Callable[[nn.Module, _PruneOptions], PruningReport]
) -> Callable[Concatenate[nn.Module, P], PruningReport]:
    """Give a function the fields of its options as arguments."""

    def prune(network: nn.Module, *args: P.args, **kwargs: P.kwargs) -> PruningReport:
        return function(network, options(*args, **kwargs))

    own, given = (list(inspect.signature(each).parameters.values()) for each in (function, options))
    prune.__doc__, prune.__qualname__ = function.__doc__, "prune"
    vars(prune)["__signature__"] = inspect.signature(function).replace(parameters=own[:1] + given)
    return prune


def _prune(network: nn.Module, options: _PruneOptions) -> PruningReport:
    """Prune a network in place, with no Trainer. The other arguments are those of `PruningCallback`.

    Args:
        calibration: Batches, each a tensor, a tuple or a dict. All are used unless `calibration_samples` is given.
        task: Has the loss, for a method that needs gradients. By default, inferred from the network or the batches.
        shrink: A size or a speed to reach by removing whole units, before any masks.
        device: Where to compute, a block at a time. By default, where the network is.
    """

    def loss(batch: Any) -> Tensor:
        from prunelab.evaluation.task import summed_loss  # these take seconds, and few methods need them
        from prunelab.evaluation.task_inference import infer_task

        return summed_loss(options.task or infer_task(network, None, batch), network, batch)

    settings = Settings(options, options.shrink, can_calibrate=options.calibration is not None)
    settings.check_aim(settings.sparsity)
    with outside_inference_mode(network):
        store = WeightStore(network, torch.device(options.device or device_of(network)))
        rereads = isinstance(options.calibration, Sized)  # so that `learn` can go beyond `calibration_samples`
        more_data = (lambda _: map(plain, options.calibration or ())) if rereads else None
        session = PruningSession(store, settings, options.calibration, loss, more_data=more_data)
        adapted = adapted_layers(network)
        for layer in (layer for layer in adapted.values() if not layer.merged):
            layer.merge()
        session.begin(Masks())
        with kept_in(session.notes):
            if adapted:
                note(_ADAPTERS_MERGED, *adapted)
            session.prune(settings.sparsity)
        return session.report


prune = _spelled_out(_PruneOptions, _prune)
