"""Build a run, and check that its folder is free or holds that very run."""

from pathlib import Path
from typing import Any

from prunelab.cli.assembly import assemble
from prunelab.cli.parser import PrunelabCLI
from prunelab.core.errors import InputError
from prunelab.core.progress import say
from prunelab.data.contents import contents_of, expect_training
from prunelab.pipeline.run import Run
from prunelab.runs.folder import RunFolder
from prunelab.runs.identity import PROCESSES, SPLITS
from prunelab.runs.inputs import input_hashes


def admit(cli: PrunelabCLI, folder: RunFolder) -> tuple[Run, dict[str, Any]]:
    """The run and its model's arguments, unless the settings, the inputs or the folder rule it out."""
    cli.pin_revision(folder.result)
    model = cli.build("model")
    run = assemble(cli, folder, model)
    trainer, data = run.trainer, run.data
    folder.writes = trainer.is_global_zero
    expect_training(data, trainer)
    _check_apart_from_data(cli, folder)
    contents = contents_of(data)
    if contents:
        contents.training_samples = folder.result.protocol.get("training_samples", contents.training_samples)
    elif trainer.is_global_zero:
        data.trainer = trainer
        data.prepare_data()  # which may download the files that are about to be hashed
    processes = {PROCESSES: trainer.world_size} if trainer.world_size > 1 else {}
    folder.admit(cli.identity | processes, input_hashes(cli.settings, data), cli.defaults_version)
    _follow_first_processes(run)
    return run, model


def _follow_first_processes(run: Run) -> None:
    """A run may go on with another number of processes. Its training steps then keep their size."""
    result, count = run.folder.result, run.trainer.world_size
    first, latest = result.identity.get(PROCESSES, 1), result.environment.get("processes")
    if result.complete and count not in (first, latest):
        raise InputError(
            f"output_dir {run.folder.path} holds a run with other settings: {PROCESSES} was {first} and is now "
            f"{count}. Choose another output_dir, or put that back."
        )
    if result.complete or count == first:
        return
    if run.trainer.max_steps != 0:
        size = getattr(run.data, "batch_size", None)
        if not isinstance(size, int) or size * first % count:
            what = f"{size * first} samples don't divide among them" if size else "data module has no batch_size"
            raise InputError(f"The run began with {first} processes, and can't train with {count}: its {what}.")
        run.data.batch_size = size * first // count
        say(f"Each process takes batches of {run.data.batch_size}, so that a step stays as large as it was.")
    result.mark_unrepeatable("it went on with another number of processes")


def _check_apart_from_data(cli: PrunelabCLI, folder: RunFolder) -> None:
    for key in SPLITS:
        name = cli.identity.get(key)
        if isinstance(name, str) and Path(name).expanduser().resolve() == folder.path.resolve():
            raise InputError(f"output_dir is the folder of {key}, so the run would read its own files. Choose another.")
