"""What a LightningModule that the user wrote needs, for it to be pruned during the callbacks' `setup`."""

from collections.abc import Collection

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import nn

from prunelab.core.errors import InputError
from prunelab.core.notes import note
from prunelab.models.targets import is_matrix_layer
from prunelab.pruning.masks import Masks
from prunelab.training.module import PrunableModule

_TOO_LATE = "which runs after pruning. Build the network and load its weights in __init__ or setup."


def set_up_early(module: LightningModule, stage: str) -> None:
    """Lightning sets a module up after its callbacks, too late if that is where it builds its network or its data."""
    if _has_own("setup", module):
        module.setup(stage)
        vars(module)["setup"] = _done_already  # a second call would replace the pruned network
    if _has_own("configure_model", module) and next(module.parameters(), None) is None:
        raise InputError(f"{type(module).__name__} has no weights before configure_model, {_TOO_LATE}")


def restore_setup(module: LightningModule) -> None:
    if vars(module).get("setup") is _done_already:
        del module.setup


def check_configured(module: LightningModule, masks: Masks, layers_before: Collection[nn.Module]) -> None:
    if isinstance(module, PrunableModule) or not _has_own("configure_model", module):
        return
    present = set(module.modules())
    if masks.revived() or any(target.module not in present for target, _ in masks.items()):
        raise InputError(f"{type(module).__name__} replaces its weights in configure_model, {_TOO_LATE}")
    added = [name for name, each in module.named_modules() if is_matrix_layer(each) and each not in layers_before]
    if added:
        note("configure_model runs after pruning, so the layers that it added stay dense", *added)


def _has_own(hook: str, module: LightningModule) -> bool:
    return is_overridden(hook, module, PrunableModule if isinstance(module, PrunableModule) else LightningModule)


def _done_already(stage: str) -> None:
    pass


def attached_masks(module: LightningModule) -> Masks:
    masks = next((child for child in module.children() if isinstance(child, Masks)), None)
    if masks is None:
        masks = Masks()
        module.add_module("pruning_masks" if hasattr(module, "masks") else "masks", masks)
    return masks
