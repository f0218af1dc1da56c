"""Find the step of a training at which the validation loss was least."""

from collections.abc import Iterable
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor

from prunelab.compat.lightning import datamodule_of, isolate_rng, loader_of
from prunelab.evaluation.scoring import score
from prunelab.models.batches import tensors_in
from prunelab.models.pieces import token_bytes
from prunelab.models.store import WeightStore
from prunelab.training.loaders import transferred
from prunelab.training.logging import log_figures
from prunelab.training.module import PrunableModule

_KEPT_BYTES = 2**28  # a validation split up to this size is loaded once, as it is scored hundreds of times


class EarlyStopPoint:
    def __init__(self) -> None:
        self.best: dict[str, Any] | None = None
        self._validation: Iterable[Any] = []
        self._test: Iterable[Any] = []

    @property
    def can_validate(self) -> bool:
        return self._validation != []

    def find_data(self, trainer: Trainer) -> None:
        if not isinstance(trainer.lightning_module, PrunableModule):
            return
        data = datamodule_of(trainer)
        with isolate_rng():
            self._validation = [] if (loader := loader_of(trainer, validation=True)) is None else _kept_if_small(loader)
        if data is not None and is_overridden("test_dataloader", data):
            data.setup("test")
            self._test = data.test_dataloader()

    def consider(self, trainer: Trainer, step: int) -> None:
        if not self.can_validate:
            return
        figures = _score(trainer, self._validation)
        log_figures(trainer, {"lottery/validation_loss": figures["loss"]})
        if self.best is None or figures["loss"] < self.best["validation"]["loss"]:
            self.best = {"step": step, "validation": figures, "weights": copy_of_weights(trainer)}

    def settle(self, trainer: Trainer) -> dict[str, Any]:
        """Go back to the best weights, and score those alone on the test split."""
        best, self.best = self.best, None
        if best is None:
            return {}
        trainer.lightning_module.load_state_dict(best["weights"])
        found = {"early_stop_step": best["step"], "validation": best["validation"]}
        return found | ({} if self._test == [] else {"test": _score(trainer, self._test)})


def copy_of_weights(trainer: Trainer) -> dict[str, Tensor]:
    return {name: tensor.to("cpu", copy=True) for name, tensor in trainer.lightning_module.state_dict().items()}


def _score(trainer: Trainer, batches: Iterable[Any]) -> dict[str, float]:
    module: Any = trainer.lightning_module
    with isolate_rng():
        batches = transferred(trainer, module, datamodule_of(trainer), batches)
        store = WeightStore(module.network, module.device)
        return score(store, module.task, batches, token_bytes=token_bytes(module.tokenizer))


def _kept_if_small(loader: Any) -> Iterable[Any]:
    batches, size = [], 0
    for batch in loader:
        batches.append(batch)
        size = size + sum(tensor.nbytes for tensor in tensors_in(batch))
        if size > _KEPT_BYTES:
            return loader
    return batches
