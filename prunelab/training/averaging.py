"""Weight averages and optimizers that were made before the network was pruned."""

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from torch import Tensor
from torch.optim.swa_utils import AveragedModel

from prunelab.compat.lightning import callbacks_of
from prunelab.core.errors import InputError
from prunelab.core.notes import note

_AVERAGERS = WeightAveraging | StochasticWeightAveraging


def refuse_averagers(trainer: Trainer) -> None:
    averagers = [each for each in callbacks_of(trainer, Callback) if isinstance(each, _AVERAGERS)]
    if averagers:
        raise InputError(
            f"{type(averagers[0]).__name__} would average in the weights from before each pruning step. "
            "Leave it out, or prune once, before training."
        )


def refuse_own_average(module: LightningModule) -> None:
    names = [name for name, child in module.named_modules() if isinstance(child, AveragedModel)]
    if names:
        raise InputError(
            f"{names[0]} is an average of the network, and would keep its old shapes when that shrinks. "
            "Make it in on_fit_start, or use Lightning's WeightAveraging callback."
        )


def restart_averagers(trainer: Trainer, pruning: Callback) -> None:
    """Those that were set up before `pruning` copied the dense network."""
    callbacks = callbacks_of(trainer, Callback)
    for callback in callbacks[: callbacks.index(pruning)]:
        if isinstance(callback, _AVERAGERS):
            callback.setup(trainer, trainer.lightning_module, "fit")


def drop_stale_state(trainer: Trainer) -> None:
    """An optimizer that was made before shrinking may hold moments of the old shapes."""
    for optimizer in trainer.optimizers:
        sizes = ((weight, value) for weight, state in optimizer.state.items() for value in state.values())
        if any(isinstance(value, Tensor) and value.numel() > weight.numel() for weight, value in sizes):
            optimizer.state.clear()
            note(f"{type(optimizer).__name__} had state from before shrinking, and starts afresh")
