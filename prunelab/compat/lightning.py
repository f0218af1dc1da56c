"""What Lightning's Trainer and ModelCheckpoint know, and don't say in public."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from datetime import timedelta
from itertools import tee
from pathlib import Path
from typing import Any, TypeVar

import torch
from lightning.fabric.plugins.collectives.torch_collective import default_pg_timeout
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies.launchers import _SubprocessScriptLauncher
from lightning.pytorch.trainer.call import _call_and_handle_interrupt
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import CombinedLoader, seed
from torch.distributed.distributed_c10d import _set_pg_timeout

T = TypeVar("T")
_PATIENCE = timedelta(days=1)  # of the others, while the first process writes a large model
_select_checkpoint = _CheckpointConnector._select_ckpt_path


def _remember_checkpoint(connector: Any, *args: Any, **kwargs: Any) -> Any:
    chosen = _select_checkpoint(connector, *args, **kwargs)
    connector.coming_checkpoint = getattr(connector, "only_checkpoint", chosen)
    return connector.coming_checkpoint


_CheckpointConnector._select_ckpt_path = _remember_checkpoint  # type: ignore[method-assign, assignment]


def resume_only_from(trainer: Trainer, path: Path | None) -> None:
    """Given no path under Slurm, Lightning takes any hpc_ckpt file in the working folder, whichever job left it."""
    vars(trainer._checkpoint_connector)["only_checkpoint"] = path


def attach(trainer: Trainer, module: LightningModule, data: Any) -> None:
    """As `fit` does first, so that the Trainer's data and device can be used outside it."""
    trainer.state.fn = TrainerFn.FITTING
    trainer.fit_loop.max_epochs = -1 if trainer.max_epochs is None else trainer.max_epochs
    trainer.strategy.connect(module)
    trainer._data_connector.attach_data(module, datamodule=data)


def run_in_processes(trainer: Trainer, work: Callable[[], None]) -> None:
    """Start and join the Trainer's processes and set its data up, as `fit` would. Then do the work in each."""

    def set_up_and_work() -> None:
        trainer.strategy.setup_environment()
        if trainer.world_size > 1 and getattr(trainer.strategy, "_timeout", None) == default_pg_timeout:
            _set_pg_timeout(_PATIENCE)
        try:
            trainer._data_connector.prepare_data()
            trainer.strategy.barrier()
            datamodule_of(trainer).setup(stage=TrainerFn.FITTING)
            work()
        except BaseException:
            # Lightning would kill this process once it saw the others end, before it had closed its logs.
            others = getattr(trainer.strategy.launcher, "procs", [])
            while others:
                others.pop().kill()
            raise

    _call_and_handle_interrupt(trainer, set_up_and_work)


def count_steps_from(trainer: Trainer, steps: int) -> None:
    """The logs of a run's trainings share one x-axis."""
    vars(trainer)["earlier_steps"] = steps


def steps_so_far(trainer: Trainer) -> int:
    return vars(trainer).get("earlier_steps", 0) + trainer.global_step


def isolate_rng() -> AbstractContextManager[None]:
    """Lightning's would start CUDA to read its generators, even in a run on the CPU."""
    return seed.isolate_rng(include_cuda=torch.cuda.is_initialized())


def coming_checkpoint(trainer: Trainer) -> Any | None:
    """The path that this fit was given. `trainer.ckpt_path` has it only after `setup`, where pruning happens."""
    return getattr(trainer._checkpoint_connector, "coming_checkpoint", None)


def callbacks_of(trainer: Any, kind: type[T]) -> list[T]:
    return [callback for callback in trainer.callbacks if isinstance(callback, kind)]


def find_callback(trainer: Trainer, kind: type[T]) -> T | None:
    return next(iter(callbacks_of(trainer, kind)), None)


def datamodule_of(trainer: Trainer) -> Any:
    return vars(trainer).get("datamodule")


def loader_of(trainer: Trainer, validation: bool = False) -> Any:
    """A new loader of the training or the validation data, if the fit has any."""
    source = (trainer.fit_loop.epoch_loop.val_loop if validation else trainer.fit_loop)._data_source
    return source.dataloader() if source.is_defined() else None


def training_batches(trainer: Trainer) -> Iterable[Any] | None:
    """As the training steps get them. Reading these leaves a generator's batches there for the fit."""
    source: Any = trainer.fit_loop._data_source
    loader = loader_of(trainer)
    if isinstance(loader, Iterator) and loader is source.instance:
        source.instance, loader = tee(loader)
    if isinstance(loader, list | tuple | Mapping):
        loader = CombinedLoader(loader, "max_size_cycle")
    if isinstance(loader, CombinedLoader):
        return (batch for batch, _, _ in CombinedLoader(loader.iterables, loader._mode))
    return loader


def as_in_training(module: LightningModule, batch: Any) -> Any:
    batch = module._on_before_batch_transfer(module.trainer.precision_plugin.convert_input(batch))
    return module.trainer.strategy.batch_to_device(batch)


def between_optimizer_steps(trainer: Trainer) -> bool:
    """Whether no gradients are waiting to be accumulated."""
    return not trainer.fit_loop._should_accumulate()


def logs_are_due(trainer: Trainer) -> bool:
    return trainer._logger_connector.should_update_logs


def write_step_logs(trainer: Trainer) -> None:
    trainer._logger_connector.update_train_step_metrics()


def starts_processes_afresh(trainer: Trainer) -> bool:
    return isinstance(trainer.strategy.launcher, _SubprocessScriptLauncher | None)


def set_ddp_bucket(strategy: Any, megabytes: int) -> None:
    strategy._ddp_kwargs["bucket_cap_mb"] = megabytes


def setting_names(parser: Any) -> list[str]:
    return [action.dest for action in parser._actions if not action.dest.endswith("help")]


def wrap_training_loaders(trainer: Any, wrap: Callable[[Any], Any]) -> None:
    loaders = trainer.fit_loop._combined_loader
    loaders.flattened = list(map(wrap, loaders.flattened))
    iter(trainer.fit_loop._data_fetcher)


def align_logged_step(trainer: Trainer) -> None:
    """The logs' x-axis lags after a resume."""
    trainer.fit_loop.epoch_loop._batches_that_stepped = steps_so_far(trainer)


def begin_epoch(trainer: Trainer, epoch: int) -> None:
    """Resumed from an epoch's last batch, Lightning miscounts epochs, and a second resume then repeats or skips one."""
    loop: Any = trainer.fit_loop
    for counts in (loop.epoch_progress.total, loop.epoch_progress.current):
        counts.ready = counts.started = counts.processed = counts.completed = epoch
    batches = loop.epoch_loop.batch_progress.total
    batches.completed = batches.ready
    loop.restarting = False
    for each in (loop, loop.epoch_loop, loop.epoch_loop.val_loop):
        each.reset_restart_stage()


def save_now(trainer: Trainer) -> bool:
    """Have the Trainer's ModelCheckpoint save this step, unless it has. False if there is none, or no step yet."""
    keeper = trainer.checkpoint_callback
    if not isinstance(keeper, ModelCheckpoint) or not trainer.global_step:
        return False
    if not keeper._should_skip_saving_checkpoint(trainer):
        if keeper.monitor in ("step", None) and keeper.save_top_k:
            keeper._save_topk_checkpoint(trainer, keeper._monitor_candidates(trainer))
        else:  # ranked by a metric, it might not be kept
            trainer.save_checkpoint(Path(keeper.dirpath or "") / getattr(keeper, "latest_name", "latest.ckpt"))
    return True


class StepCheckpoint(ModelCheckpoint):
    """Saves between optimizer steps only, and never the step that the fit resumed from."""

    @abstractmethod
    def check_before_saving(self, trainer: Trainer) -> None: ...

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._last_global_step_saved = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        if between_optimizer_steps(trainer):
            super().on_train_batch_end(trainer, *args, **kwargs)

    def _save_checkpoint(self, trainer: Trainer, filepath: str) -> None:
        self.check_before_saving(trainer)
        super()._save_checkpoint(trainer, filepath)

    def _should_skip_saving_checkpoint(self, trainer: Trainer) -> bool:
        return super()._should_skip_saving_checkpoint(trainer) or not between_optimizer_steps(trainer)

    def _should_remove_checkpoint(self, trainer: Trainer, previous: str, current: str) -> bool:
        # Lightning spares the checkpoint that a fit resumed from, so they would pile up over restarts.
        return previous != current and Path(self.dirpath or "").resolve() in Path(previous).resolve().parents


def loss_scale(trainer: Trainer, optimizer: Any, is_optimized: bool) -> float:
    """What a gradient is still multiplied by just before an fp16 step. A fused optimizer divides by it itself."""
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    unscaled = is_optimized and not getattr(optimizer, "_step_supports_amp_scaling", False)
    return 1.0 if scaler is None or unscaled else scaler.get_scale()
