"""Keep a run's folder true of the run."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.loggers import Logger

from prunelab.callbacks.base import PipelineCallback, prunable
from prunelab.callbacks.budget import BudgetCallback
from prunelab.callbacks.pruning import pruning_of
from prunelab.compat.lightning import coming_checkpoint, datamodule_of, find_callback
from prunelab.core.errors import InputError
from prunelab.core.progress import timing
from prunelab.core.secrets import redacted
from prunelab.data.contents import contents_of
from prunelab.export.source import public_name
from prunelab.pruning.shrinking.goal import parameter_count
from prunelab.runs.environment import describe_environment
from prunelab.runs.folder import RUN_KEY, RunFolder
from prunelab.runs.inputs import own_inputs
from prunelab.runs.origin import inherited_origin
from prunelab.runs.result import DEFAULTS_VERSION, Origin
from prunelab.training.data_parallel import processes_of
from prunelab.training.logging import log_figures
from prunelab.training.private_run import withhold_figures
from prunelab.training.step import private_steps


class RunCallback(PipelineCallback):
    """Claims the folder and starts the loggers, once everything has been checked."""

    folder: RunFolder

    def __init__(self, folder: RunFolder, config: dict[str, Any], make_loggers: Callable[[], list[Logger]]) -> None:
        self.folder, self._result = folder, folder.result
        self._config = redacted(config)
        self._make_loggers = make_loggers
        self._claimed = False
        self._timers = {"finetune": ExitStack(), "evaluate": ExitStack()}

    def check_run(self, trainer: Trainer) -> None:
        processes, done = processes_of(trainer), [str(coming_checkpoint(trainer)), self._result.stage]
        if processes.any(processes.first(done) != done):
            raise InputError("The processes see different runs in output_dir. Put it on a disk that all can read.")

    def on_run_start(self, trainer: Trainer) -> None:
        result = self._result
        if contents := contents_of(datamodule_of(trainer)):
            if trainer.max_steps != 0:
                contents.split("train")
            if result.protocol.get("streamed") not in (None, contents.protocol().get("streamed")):
                raise InputError(
                    "The streamed data has changed since the run began. Choose another output_dir, or give the data "
                    "set's earlier revision."
                )
            result.protocol |= contents.protocol() | {"data_hashes": contents.hashes()}
        else:  # its setup may have written a cache beside the data
            now = own_inputs({"data": self._config["data"]}, has_splits=False)
            result.inputs |= {
                key: value for key, value in now.items() if key in result.inputs and key.endswith("files")
            }
        if result.defaults_version == DEFAULTS_VERSION:
            result.origin = result.origin or self._origin(trainer)
        result.protocol["model_revision"] = result.inputs.get("model.network")
        result.protocol["dtype"] = str(next(trainer.lightning_module.parameters()).dtype).removeprefix("torch.")
        result.environment = describe_environment(trainer.strategy.root_device)
        result.environment["seed"] = self._config["seed_everything"]
        result.environment["offload"] = prunable(trainer).store_on(trainer.strategy.root_device).offload
        result.environment["processes"] = trainer.world_size
        if trainer.strategy.root_device.type != "cpu":
            result.repeatable = False  # an accelerator's kernels add in no fixed order
        loggers = self._make_loggers()
        if prunable(trainer).recipe.privacy:
            withhold_figures(loggers)
        self.folder.claim(yaml.safe_dump(self._config, sort_keys=False, allow_unicode=True))
        self._claimed = True
        trainer.loggers = loggers  # only now, so that a refused run starts no W&B run
        for logger in loggers:
            logger.log_hyperparams(self._config)

    def _origin(self, trainer: Trainer) -> Origin | None:
        """A run that only trains a dense model has none: its export is where later runs begin."""
        network, settings = self._config["model"]["network"], pruning_of(trainer).settings
        inherited = inherited_origin(network) if isinstance(network, str) else None
        if inherited or not (settings.sparsity or settings.goal or settings.grid):
            return inherited
        parameters = parameter_count(prunable(trainer).network)
        if not isinstance(network, str):
            return Origin(name=network["class_path"], parameters=parameters)
        path = Path(network).expanduser()
        return Origin(
            name=public_name(network),
            network=str(path.absolute()) if path.exists() else network,
            revision=self._result.inputs.get("model.network"),
            files=self._result.inputs.get("model.network.files"),
            parameters=parameters,
        )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._result.trainable_parameters = sum(p.numel() for p in pl_module.parameters() if p.requires_grad)
        self._record_plan(trainer)
        self.folder.enter("finetune")
        self._timers["finetune"].enter_context(timing(self._result.seconds, "finetune"))

    def _record_plan(self, trainer: Trainer) -> None:
        budget, earlier = find_callback(trainer, BudgetCallback), self._result.budget or {}
        plan, pauses = budget.state_dict().get("plan", {}) if budget else {}, earlier.pop("pauses", [])
        if trainer.global_step and plan != earlier:
            self._result.mark_unrepeatable("it resumed under another budget")
        self._result.budget = plan | {"pauses": pauses} if budget or pauses else None

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._timers["evaluate"].enter_context(timing(self._result.seconds, "evaluate"))

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._timers["evaluate"].close()

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint[RUN_KEY] = self._result.run_id
        self._timers["finetune"].close()  # so that a kill loses only the time of steps that will be redone
        self.folder.save()
        self._timers["finetune"].enter_context(timing(self._result.seconds, "finetune"))

    def on_training_end(self, trainer: Trainer) -> None:
        self._timers["finetune"].close()
        self._result.steps = trainer.global_step
        if trainer.global_step and (private := private_steps(prunable(trainer).recipe.privacy, trainer)):
            self._result.privacy = private.describe(trainer.global_step)
            if private.privacy.seed is None:
                self._result.mark_unrepeatable("its privacy noise is secret")

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        result = self._result
        result.status = "complete"
        self.folder.enter("done")
        seconds = {f"seconds/{name}": value for name, value in result.seconds.items()}
        log_figures(trainer, seconds | {"peak_memory_bytes": result.peak_memory_bytes})

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if not self._claimed or self._result.complete:
            return
        stopped = isinstance(exception, KeyboardInterrupt | SystemExit)
        self._result.status = "interrupted" if stopped else "failed"
        self._result.error = None if stopped else redacted(f"{type(exception).__name__}: {exception}")
        with suppress(OSError):  # on a full disk, the first error is the one to show
            self.folder.save()
