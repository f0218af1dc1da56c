"""prunelab fit: run, resume or reprint."""

import os
import shlex
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, cast

from lightning.pytorch.utilities.exceptions import MisconfigurationException

from prunelab.cli.admission import admit
from prunelab.cli.cluster import end_with_first_process, join_job
from prunelab.cli.estimate import fitting_offload
from prunelab.cli.loggers import close_loggers, log_export, log_stages, say_how_to_sync
from prunelab.cli.messages import naming_the_stage
from prunelab.cli.parser import PrunelabCLI
from prunelab.cli.slurm import follow_fit, queue_for, stand_in_devices, submit_fit
from prunelab.cli.subject import calibration_of
from prunelab.cli.summary import print_summary
from prunelab.core.errors import InputError
from prunelab.core.notes import kept_in, note
from prunelab.core.progress import say
from prunelab.core.slurm import step_tasks
from prunelab.export.checksums import Exports, is_damaged, set_aside
from prunelab.export.formats import PATHS, Formats
from prunelab.models.pretrained import trusting
from prunelab.pipeline.run import Run
from prunelab.runs.folder import FolderTakenError, RunFolder
from prunelab.study.page import write_page
from prunelab.training.module import PrunableModule


def run(command: str, description: str, args: Sequence[str]) -> None:
    cli = PrunelabCLI(command, description, args)
    if cli.settings["slurm"] is not None:
        return _fit_in_a_job(cli, args)
    join_job(lambda: cli.build("trainer"))
    while True:
        try:
            fit(cli)
            return
        except FolderTakenError:
            if step_tasks() == 1 or "MASTER_PORT" in os.environ:
                raise
        while RunFolder(cli.output_dir).is_in_use():  # srun has given this same run to several tasks
            time.sleep(1)


def _fit_in_a_job(cli: PrunelabCLI, args: Sequence[str]) -> None:
    args, folder = [*args, f"--output_dir={cli.output_dir}", "--slurm=null"], RunFolder(cli.output_dir)
    queue = queue_for(folder.path, cli.settings, folder.path.absolute().name)
    if not queue.jobs():
        try:
            admit(stand_in_devices(cli, folder.result.environment.get("processes")), folder)
        finally:
            folder.release()
        if not folder.result.complete:
            submit_fit(queue, args)
    if not folder.result.complete:
        follow_fit(queue, folder.path)
    processes = RunFolder(folder.path).result.environment.get("processes")
    fit(stand_in_devices(cli, processes))  # which checks that it is this command's run, and prints it
    say_how_to_sync(folder.path)


def fit(cli: PrunelabCLI, shares_work: bool = True) -> RunFolder:
    folder = RunFolder(cli.output_dir)
    try:
        with (
            naming_the_stage(folder.result),
            kept_in(folder.result.notes),
            trusting(cli.config.model.trust_remote_code),
        ):
            _fit(cli, folder, shares_work)
        if folder.writes and not folder.report.exists() and os.access(folder.path, os.W_OK):
            write_page(folder)
    finally:
        folder.release()
    if folder.writes:
        print_summary(folder)
    return folder


def _fit(cli: PrunelabCLI, folder: RunFolder, shares_work: bool) -> None:
    run, model = admit(cli, folder)
    run.shared = run.shared if shares_work else None
    trainer = run.trainer
    folder.result.config_files = folder.result.config_files or cli.config_files or None
    if folder.result.complete and folder.writes:
        _mend_exports(folder)
    if folder.result.complete:
        say(f"The run in {folder.path} is already complete.")
        formats = cli.settings["export"]["formats"]
        if formats and not folder.export.exists():
            what = f"Its export, {folder.export}, is gone" if folder.result.export else "It kept no weights"
            say(f"{what}. Run it in another output_dir to get that back.")
        elif missing := [name for name in formats if not (folder.path / PATHS[name]).exists()]:
            adding = shlex.join(["prunelab", "export", str(folder.path), "--formats", missing[0]])
            say(f"It has no {missing[0]} export. Add one with: {adding}")
        if _awaits_upload(run):
            loggers = run.make_loggers()
            log_export(loggers, folder)
            close_loggers(loggers, succeeded=True)
        return
    if trainer.world_size > 1:
        end_with_first_process()
    model["offload"] = fitting_offload(run, model)
    say(f"Running in {folder.path}")
    module = PrunableModule(**model)
    try:
        run.execute(module)
        log_stages(trainer.loggers, folder)
        if _awaits_upload(run):
            log_export(trainer.loggers, folder)
    except SystemExit:  # how Lightning ends after Ctrl-C or SIGTERM
        raise KeyboardInterrupt from None
    except MisconfigurationException as error:
        raise InputError(f"In the trainer settings: {error}") from error
    finally:
        with suppress(OSError):
            close_loggers(trainer.loggers, succeeded=folder.result.complete)


def _awaits_upload(run: Run) -> bool:
    folder = run.folder
    is_new = "artifact" not in (folder.result.export or {})
    return run.export.artifact and folder.writes and folder.export.exists() and is_new


def _mend_exports(folder: RunFolder) -> None:
    """Convert the other formats again. If the model itself is damaged, the run goes back to its last checkpoint."""
    result, export = folder.result, folder.result.export or Exports(bytes={})
    paths = {name: path for name in export["bytes"] if (path := folder.path / PATHS[name]).exists()}
    damaged = [name for name, path in paths.items() if is_damaged(path, name, export)]
    if not damaged:
        return
    with folder.amended():
        if "safetensors" in damaged:
            result.status, result.stage = "interrupted", "export"
            for stage in ("final", "validation", "gguf", "onnx_int8"):
                result.metrics.pop(stage, None)
            result.write(folder.result_file)
        for name in damaged:
            note(f"{paths[name]} is damaged, so it is written again. It is kept as {set_aside(paths[name]).name}.")
        if result.complete:
            gguf_type = export.get("gguf_type") if "gguf" in damaged else None
            Formats(cast(Any, damaged), gguf_type).write(folder.path, export, partial(calibration_of, folder))
