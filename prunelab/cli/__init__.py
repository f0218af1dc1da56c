"""The `prunelab` command. This file imports nothing heavy, so that --help answers at once."""

import argparse
import gc
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from importlib import import_module
from pathlib import Path

from prunelab import __version__
from prunelab.cli.help import SHORT_HELP
from prunelab.core.errors import ExportError, InputError, JobError, SweepError, printable
from prunelab.core.files import AFTER_A_FULL_DISK, is_out_of_space
from prunelab.core.secrets import redacted

_COMMANDS = {
    "fit": ("fit", "Calibrate, prune, fine-tune, evaluate and export a model."),
    "validate": ("score", "Score a run or any model on the validation split."),
    "test": ("score", "Score a run or any model on the test split."),
    "estimate": ("estimate", "Work out the memory that a config needs, without loading any weights."),
    "export": ("export", "Write a finished run's model in more formats."),
    "inspect": ("inspect", "Show the layers, sparsity, pattern and bytes of a model or a checkpoint."),
    "generate": ("generate", "Continue a prompt, on the sparse runtime if the run has a packed export."),
    "bench": ("bench", "Compare models and files by their bytes, quality, speed and memory."),
    "push": ("push", "Upload a finished run's exports to the Hugging Face hub, as a private repository."),
    "sweep": ("sweep", "Run a W&B sweep file, with no account or server."),
    "report": ("report", "Compare runs or a sweep, in tables and figures."),
    "reproduce": ("reproduce", "Run a finished run again from its folder, and say what differs."),
}


@contextmanager
def _uncollected() -> Iterator[None]:
    """The libraries' objects live until the end, and searching them for garbage costs seconds."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def main(args: Sequence[str] | None = None) -> int:
    """Run a command. Returns 0 for success, 2 for a problem with the user's settings or files, and 1 otherwise."""
    owns_process = args is None
    args = list(sys.argv[1:] if args is None else args)
    parser = argparse.ArgumentParser(
        prog="prunelab",
        description="Pruning experiments on PyTorch Lightning.",
        epilog="Start with: prunelab fit --config configs/quickstart.yaml. Each command has its own --help.",
    )
    parser.add_argument("--version", action="version", version=f"prunelab {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (_, summary) in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(args[:1]).command
    module, summary = _COMMANDS[command]
    if command in SHORT_HELP and {"-h", "--help"} & set(args):
        print(SHORT_HELP[command].format(command=command, summary=summary), end="")
        raise SystemExit(0)  # as argparse does
    args = ["--help" if argument == "--help-all" else argument for argument in args]
    if Path("/sys/kernel/mm/transparent_hugepage").is_dir():
        # torch reads this on import. With small pages, the kernel spends seconds on handing out each step's memory.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    try:
        with _uncollected() if owns_process else nullcontext():
            console = import_module("prunelab.cli.console")
            import_module("lightning.pytorch")
            cluster = import_module("prunelab.cli.cluster") if command in ("fit", "sweep", "reproduce") else None
        with console.tidy_console(), cluster.requeued_on_signal() if cluster else nullcontext():
            import_module(f"prunelab.cli.{module}").run(command, summary, args[1:])
    except InputError as error:
        print(f"prunelab: error: {printable(redacted(str(error)))}", file=sys.stderr)
        return 2
    except (ExportError, JobError, SweepError, FloatingPointError, MemoryError, OSError) as error:
        advice = f" {AFTER_A_FULL_DISK}" * (is_out_of_space(error) and AFTER_A_FULL_DISK not in str(error))
        print(f"prunelab: failed: {printable(redacted(str(error)))}{advice}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as stop:
        advice = str(stop) or "The same command picks up from the last checkpoint."
        print(f"prunelab: interrupted. {advice}", file=sys.stderr)
        return 1
    return 0
