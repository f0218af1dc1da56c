"""A run's loggers: W&B unless the user chose others, offline when there is no login."""

import os
import re
import secrets
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger, WandbLogger
from lightning.pytorch.utilities import rank_zero_only

from prunelab.compat.overrides import overridden
from prunelab.compat.wandb import has_stored_login, init_options, is_offline, started_run
from prunelab.core.errors import first_line
from prunelab.core.files import as_argument, without_nan
from prunelab.core.notes import note
from prunelab.core.progress import say
from prunelab.core.secrets import redacted_flags
from prunelab.export.formats import PATHS
from prunelab.export.manifest import read_manifest
from prunelab.runs.folder import RunFolder
from prunelab.runs.history import append_history
from prunelab.study.stage_table import models_of

_OFFLINE_LOGS = "wandb/offline-*"


class _HistoryLogger(Logger):
    is_local = True

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path

    @property
    def name(self) -> str:
        return "history"

    @property
    def version(self) -> str:
        return ""

    @rank_zero_only
    def log_metrics(self, metrics: dict[str, float], step: int | None = None) -> None:
        append_history(self._path, step or 0, metrics)

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        pass  # config.yaml has them


def make_loggers(chosen: Any, folder: RunFolder) -> list[Logger]:
    """`chosen` is the value of `trainer.logger`."""
    history = _HistoryLogger(folder.history)
    if chosen is False:
        return [history]
    if chosen is None or chosen is True:
        chosen = WandbLogger(project=os.environ.get("WANDB_PROJECT", "prunelab"))
    loggers = [chosen] if isinstance(chosen, Logger) else list(chosen)
    for logger in loggers:
        if isinstance(logger, WandbLogger):
            _tie_to_run(logger, folder)
            _outlive(logger, folder)
    return [*loggers, history]


def uses_wandb(chosen: Any) -> bool:
    loggers = chosen if isinstance(chosen, list) else [chosen]
    return any(logger is None or logger is True or isinstance(logger, WandbLogger) for logger in loggers)


def log_stages(loggers: list[Logger], folder: RunFolder) -> None:
    """As a table, with a row for the first model and for each stage."""
    models, sizes = models_of(folder.result), ["parameters", "sparsity", "packed_bytes", "seconds", "steps"]
    metrics = list(dict.fromkeys(name for model in models for name in model.metrics))
    rows = [[each.title, *map(each.metrics.get, metrics), *map(vars(each).get, sizes)] for each in models]
    for logger in (logger for logger in loggers if isinstance(logger, WandbLogger)):
        logger.log_table("stage_table", ["stage", *metrics, *sizes], without_nan(rows), step=folder.result.steps)


def log_export(loggers: list[Logger], folder: RunFolder) -> None:
    for logger in (logger for logger in loggers if isinstance(logger, WandbLogger)):
        vars(logger)["upload"]()


def say_how_to_sync(folder: Path, runs: str = "") -> None:
    """`runs` is a pattern for the runs inside a sweep's folder."""
    if any(folder.glob(runs + _OFFLINE_LOGS)):
        say(f"W&B's logs are offline. Upload them all with: {_sync_command(folder, runs)}")


def _sync_command(folder: Path | str, runs: str = "") -> str:
    return f"wandb sync {as_argument(folder)}/{runs}{_OFFLINE_LOGS}"


def close_loggers(loggers: list[Logger], succeeded: bool) -> None:
    """Lightning closes its loggers before the final evaluation, and never ends a W&B run."""
    for logger in loggers:
        logger.finalize("success" if succeeded else "failed")
        if isinstance(logger, WandbLogger):
            vars(logger)["finish"](exit_code=0 if succeeded else 1)


def _outlive(logger: WandbLogger, folder: RunFolder) -> None:
    """If W&B fails, the run says so once and goes on without it."""
    import wandb

    failed = False

    def guarded(method: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        nonlocal failed
        try:
            if not failed:
                with _secrets_off_the_command_line():  # W&B records it when the run starts, which any call may do
                    method(*args, **kwargs)
        except Exception as error:  # its service, the network and the disk each fail in their own way
            options = init_options(logger)
            if started_run(logger) is None and options.get("mode") != "offline":  # as on a node with no network
                _go_offline(options, "W&B can't be reached")
                wandb.teardown()  # its service still holds the run's id
                return guarded(method, *args, **kwargs)
            failed = True
            note(f"W&B failed ({type(error).__name__}), so later figures are only in {folder.history.name}")
            if isinstance(error, ConnectionError):  # its service is gone, and it would print a traceback at exit
                with suppress(ConnectionError):
                    wandb.teardown()

    def finish(exit_code: int) -> None:
        run = started_run(logger)
        if run is not None:
            run.finish(exit_code=exit_code)

    def upload() -> None:
        _upload(logger.experiment, folder)

    own = (logger.log_metrics, logger.log_hyperparams, logger.finalize, logger.after_save_checkpoint)
    for method in (*own, finish, upload):
        vars(logger)[method.__name__] = partial(guarded, method)


def _upload(run: Any, folder: RunFolder) -> None:
    import wandb

    manifest, export = read_manifest(folder.export) or {}, folder.result.export
    assert export is not None
    name = re.sub(r"[^\w.-]+", "-", folder.path.absolute().name, flags=re.ASCII)[:100] + f"-{run.id}"
    artifact = wandb.Artifact(name, "model", metadata={key: manifest.get(key) for key in ("origin", "lineage")})
    for path in (folder.path / PATHS[kind] for kind in export["bytes"]):
        add: Any = artifact.add_dir if path.is_dir() else artifact.add_file
        add(str(path), name=path.name, skip_cache=True, policy="immutable")  # or W&B keeps two more copies
    run.log_artifact(artifact)
    if not run.offline:
        artifact.wait()  # so that an upload that is cut short is made again
    with folder.amended():
        export["artifact"] = name


def _secrets_off_the_command_line() -> AbstractContextManager[None]:
    return overridden("argv", [(sys, [*sys.argv[:1], *redacted_flags(sys.argv[1:])])])


def _tie_to_run(logger: WandbLogger, folder: RunFolder) -> None:
    """Fill in what the user left open, so that a resumed run continues the same W&B run."""
    import wandb

    options = init_options(logger)
    if options.get("anonymous") is None:
        options.pop("anonymous", None)  # Lightning always passes it, and W&B warns that it is retired
    new_id = options["id"] or os.environ.get("WANDB_RUN_ID") or secrets.token_hex(4)
    options["id"] = folder.result.wandb_id = folder.result.wandb_id or new_id
    options["name"] = options["name"] or os.environ.get("WANDB_NAME") or folder.path.absolute().name
    if options["dir"] == ".":
        options["dir"] = str(folder.path.absolute())
    options.setdefault("settings", quiet := wandb.Settings(quiet=True, console="off"))
    mode = options.get("mode") or os.environ.get("WANDB_MODE")
    if is_offline(logger) or mode in ("offline", "dryrun", "disabled"):
        quiet.silent = True  # it would spend three lines on what the user asked for
        return  # `resume` stays, or syncing a resumed run would replace its first part
    if not _logged_in(options["settings"]):
        _go_offline(options, "Not logged in to W&B")


def _go_offline(options: dict[str, Any], reason: str) -> None:
    say(f"{reason}, so logging offline. Upload later with: {_sync_command(options['dir'])}")
    options["mode"] = "offline"
    if not isinstance(options["settings"], dict):
        options["settings"].silent = True  # it would say the same in three more lines


def _logged_in(settings: Any) -> bool:
    import wandb

    own = settings if isinstance(settings, dict) else settings.model_dump(exclude_unset=True)
    known = wandb.setup().settings
    try:
        return bool(own.get("api_key") or known.api_key) or has_stored_login(own.get("base_url") or known.base_url)
    except wandb.Error as error:
        say(f"W&B can't use your login: {first_line(error)}")
        return False
