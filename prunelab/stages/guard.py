"""Hold a stage of the user's to what the earlier ones have made."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.compat.torch import tree_leaves
from prunelab.core.errors import InputError
from prunelab.core.grids import GRIDS, GROUP
from prunelab.core.precision import is_finite
from prunelab.models.blueprint import Blueprint
from prunelab.stages.context import Context


@contextmanager
def guarded(context: Context) -> Iterator[None]:
    """Afterwards pruned weights are zero again, new zeros count as pruned, and quantised weights are on their grid."""
    model, shapes = context.network, shapes_of(context.network)
    held = dict(context.masks.items())
    with following(context):
        yield
        present = set(model.modules())
        for target, mask in held.items():
            if target.module in present and mask.shape == target.weight.shape:
                target.apply_mask(mask.to(target.weight.device))
    broken = [name for name, weight in model.named_parameters() if not is_finite(weight)]
    if broken:
        raise InputError(f"It left NaN or infinity in {broken[0]}.")
    if shapes_of(model) != shapes and hasattr(model, "save_pretrained"):
        rebuilt = Blueprint(model).built({})
        if rebuilt is None or shapes_of(rebuilt) != shapes_of(model):
            raise InputError("It changed the model's shapes, but model.config doesn't describe them. Update that too.")
    masks = {(target.module, target.attribute): mask for target, mask in held.items()}
    for selection, name in context.quantized.items():
        for target in context.scopes[selection].targets:
            if target.shape[1] % GROUP == 0 and not GRIDS[name].holds(target.matrix()):
                raise InputError(f"It moved {target.name} off its {name} grid. Quantise afterwards.")
            before = masks.get((target.module, target.attribute))
            if before is not None and before.shape == target.weight.shape:
                context.masks[target.path].copy_(before)  # the zeros of rounding aren't pruning


@contextmanager
def following(context: Context) -> Iterator[None]:
    """The stage may change any shape, and zero any weight."""
    with context.reshaping():
        yield
    if context.only_shrunk:
        context.pruned[context.usual] = 0.0  # so that its zeros are counted


def checked_record(record: Any, model: nn.Module) -> Any:
    """What `run` returned, if a checkpoint can hold it."""
    if record is model:
        return None
    if isinstance(record, nn.Module):
        raise InputError("Its `run` returned another model, but must change the one that it is given in place.")
    for leaf in tree_leaves(record):
        if type(leaf) not in (Tensor, str, int, float, bool, type(None)):
            raise InputError(
                f"Its `run` returned a {type(leaf).__name__}, but may return tensors and plain values only."
            )
    return record


def shapes_of(model: nn.Module) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in model.state_dict().items()}
