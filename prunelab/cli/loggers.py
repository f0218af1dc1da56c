"""A run's loggers: W&B unless the user chose others, offline when there is no login."""

import os
import secrets
import shlex
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger, WandbLogger
from lightning.pytorch.utilities import rank_zero_only

from prunelab.compat.overrides import overridden
from prunelab.compat.wandb import has_stored_login, init_options, is_offline, started_run
from prunelab.core.errors import first_line
from prunelab.core.notes import note
from prunelab.core.progress import say
from prunelab.core.secrets import redacted_flags
from prunelab.runs.folder import RunFolder
from prunelab.runs.history import append_history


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


def close_loggers(loggers: list[Logger], succeeded: bool) -> None:
    """Lightning closes its loggers before the final evaluation, and never ends a W&B run."""
    for logger in loggers:
        logger.finalize("success" if succeeded else "failed")
        if isinstance(logger, WandbLogger):
            vars(logger)["finish"](exit_code=0 if succeeded else 1)


def _outlive(logger: WandbLogger, folder: RunFolder) -> None:
    """If W&B fails, the run says so once and goes on without it."""
    failed = False

    def guarded(method: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        nonlocal failed
        try:
            if not failed:
                with _secrets_off_the_command_line():  # W&B records it when the run starts, which any call may do
                    method(*args, **kwargs)
        except Exception as error:  # its service, the network and the disk each fail in their own way
            failed = True
            note(f"W&B failed ({type(error).__name__}), so later figures are only in {folder.history.name}")

    def finish(exit_code: int) -> None:
        run = started_run(logger)
        if run is not None:
            run.finish(exit_code=exit_code)

    for method in (logger.log_metrics, logger.log_hyperparams, logger.finalize, logger.after_save_checkpoint, finish):
        vars(logger)[method.__name__] = partial(guarded, method)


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
        folder_name = shlex.quote(str(options["dir"]))
        say(f"Not logged in to W&B, so logging offline. Upload later with: wandb sync {folder_name}/wandb/offline-*")
        options["mode"], quiet.silent = "offline", True  # it would say the same in three more lines


def _logged_in(settings: Any) -> bool:
    import wandb

    own = settings if isinstance(settings, dict) else settings.model_dump(exclude_unset=True)
    known = wandb.setup().settings
    try:
        return bool(own.get("api_key") or known.api_key) or has_stored_login(own.get("base_url") or known.base_url)
    except wandb.Error as error:
        say(f"W&B can't use your login: {first_line(error)}")
        return False
