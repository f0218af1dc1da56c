"""`prune`: a list of stages, with no Trainer."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from copy import copy
from dataclasses import dataclass, replace
from itertools import tee
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec

import torch
from torch import Tensor, nn

from prunelab.core.errors import InputError
from prunelab.core.notes import kept_in, note
from prunelab.models.batches import plain
from prunelab.models.modes import device_of, outside_inference_mode
from prunelab.models.pretrained import OWN_TOKENIZER
from prunelab.models.scope import selection_of
from prunelab.models.store import WeightStore
from prunelab.models.weights import adapted_layers
from prunelab.pruning.calibration.batches import CalibrationData
from prunelab.pruning.masks import Masks
from prunelab.pruning.report import PruningReport
from prunelab.pruning.settings import PruningOptions
from prunelab.pruning.shrinking.goal import Shrinking
from prunelab.stages.base import Sections, Stage
from prunelab.stages.batch_text import BatchText
from prunelab.stages.context import Context
from prunelab.stages.lineage import ancestry, remember
from prunelab.stages.runner import Runner
from prunelab.stages.stage_list import StageList

if TYPE_CHECKING:
    from prunelab.evaluation.task import Task

P = ParamSpec("P")
_ADAPTERS_MERGED = (
    "peft's adapters were merged into the weights before pruning. Call merge_and_unload() before saving or training"
)


@dataclass(eq=False, kw_only=True)
class _PruneOptions(PruningOptions):
    calibration: Iterable[Any] | None = None
    calibration_samples: int | None = None
    task: "Task | None" = None
    tokenizer: Any | None = None
    shrink: Shrinking | None = None
    stages: Sequence[Stage] | None = None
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
        tokenizer: For cutting the vocabulary, after which the report has the new one. By default, the model's own.
        shrink: A size or a speed to reach by removing whole units, before any masks.
        stages: Run these, and no others. An argument that one leaves out comes from those of this call.
        device: Where to compute, a block at a time. By default, where the network is.
    """

    def loss(batch: Any) -> Tensor:
        from prunelab.evaluation.task import summed_loss  # these take seconds, and few methods need them
        from prunelab.evaluation.task_inference import infer_task

        return summed_loss(options.task or infer_task(network, None, batch), network, batch)

    if isinstance(options.method, list | tuple):
        raise InputError("The method is a list. For a list of stages, write stages=[...].")
    has_data, earlier = options.calibration is not None, ancestry(network)
    stages = StageList(Sections(options, options.shrink, has_data=has_data, lineage=earlier.lineage), options.stages)
    with outside_inference_mode(network):
        context = Context(
            store=WeightStore(network, torch.device(options.device or device_of(network))),
            masks=Masks(),
            data=_calibration_data(options.calibration),
            loss=loss,
            usual=selection_of(options.include, options.exclude),
            samples=options.calibration_samples,
            has_data=has_data,
            first_parameters=earlier.parameters if stages.is_explicit else 0,
        )
        context.text = BatchText(network, context.data, options.tokenizer)
        runner = Runner(stages, context)
        runner.check()
        adapted = adapted_layers(network)
        if adapted:
            for layer in (layer for layer in adapted.values() if not layer.merged):
                layer.merge()
            context.read_masks()
            with kept_in(context.notes):
                note(_ADAPTERS_MERGED, *adapted)
        reports = runner.run_until(len(stages))
        remember(network, reports, context.starting_parameters)
        return replace(context.report(), stages=reports, tokenizer=vars(network).get(OWN_TOKENIZER))


def _calibration_data(batches: Iterable[Any] | None) -> CalibrationData:
    if batches is None or isinstance(batches, Tensor) or hasattr(batches, "keys"):
        return CalibrationData(lambda _: batches)
    if isinstance(batches, Sized) or not isinstance(batches, Iterator):
        return CalibrationData(lambda _: map(plain, batches), examples=batches)
    start = tee(batches, 1)[0]  # it can be gone through only once, and several stages may read it
    return CalibrationData(lambda _: map(plain, copy(start)), examples=copy(start))


prune = _spelled_out(_PruneOptions, _prune)
