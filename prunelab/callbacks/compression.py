"""Compress the gradients that DDP's processes exchange."""

from typing import Any, Literal

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch.nn.parallel import DistributedDataParallel

from prunelab.callbacks.base import TrainingCallback, run_folder
from prunelab.compat.lightning import set_ddp_bucket
from prunelab.core.errors import InputError, check_at_least
from prunelab.finetune.base import Finetune
from prunelab.finetune.privacy import Privacy


class CompressionCallback(TrainingCallback):
    """Send less between processes.

    Args:
        method: fp16 halves the bytes. powersgd sends a low-rank sketch of each matrix (Vogels et al., 2019).
        rank: Of PowerSGD's sketch.
        start_step: PowerSGD sends whole gradients until then. At least 2.
    """

    def __init__(self, method: Literal["fp16", "powersgd"], rank: int = 4, start_step: int = 10) -> None:
        if method not in ("fp16", "powersgd"):
            raise InputError(f"compression.method is {method!r}, but it must be fp16 or powersgd.")
        if method == "fp16" and (rank, start_step) != (4, 10):
            raise InputError("compression.rank and compression.start_step are for powersgd. Leave them out.")
        check_at_least("compression.rank", rank, 1)
        check_at_least("compression.start_step", start_step, 2)
        self._method, self._rank, self._start_step = method, rank, start_step

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.check_settings(trainer, None, None)
        if self._method == "powersgd" and trainer.strategy.root_device.type == "cpu":
            # Its chained exchanges block each other on gloo, unless there is only one bucket.
            set_ddp_bucket(trainer.strategy, 1 + sum(weight.nbytes for weight in pl_module.parameters()) // 2**19)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Lightning's own `ddp_comm_hook` is ignored on a CPU."""
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

        model: Any = trainer.strategy.model
        assert isinstance(model, DistributedDataParallel)
        if self._method == "fp16":
            model.register_comm_hook(None, default_hooks.fp16_compress_hook)
            return
        waiting = max(2, self._start_step - trainer.global_step)
        model.register_comm_hook(powerSGD_hook.PowerSGDState(None, self._rank, waiting), powerSGD_hook.powerSGD_hook)
        if trainer.global_step and (folder := run_folder(trainer)):
            folder.result.mark_unrepeatable("it resumed without PowerSGD's running error, which no checkpoint holds")

    def check_settings(self, trainer: Trainer, finetune: Finetune | None, privacy: Privacy | None) -> None:
        if not isinstance(trainer.strategy, DDPStrategy) or trainer.world_size == 1:
            raise InputError("compression needs trainer.strategy=ddp and several devices. Leave it out.")
