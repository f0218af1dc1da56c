"""prunelab reproduce: run a finished run again, and say what differs."""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from prunelab.cli.cluster import join_job
from prunelab.cli.config_files import read_yaml
from prunelab.cli.fit import fit
from prunelab.cli.parser import PrunelabCLI
from prunelab.cli.summary import print_table
from prunelab.compat.torch import tree_leaves
from prunelab.core.errors import InputError, printable
from prunelab.core.progress import say
from prunelab.runs.folder import RunFolder
from prunelab.study.differences import differences_between


def run(command: str, description: str, args: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        f"prunelab {command}",
        description=description,
        epilog="Any other flag goes to fit, such as --data.test for a file that has moved.",
        allow_abbrev=False,
    )
    parser.add_argument("run", type=Path, help="a finished run's folder")
    parser.add_argument("--output_dir", type=Path, help="for the new run; by default, beside the first")
    options, flags = parser.parse_known_args(args)
    if any(flag.startswith("--slurm") for flag in flags):
        raise InputError("`prunelab reproduce` takes no slurm keys. Run it under srun.")
    first = RunFolder(options.run.expanduser().resolve())
    if not first.result.complete or not first.config.is_file():
        raise InputError(f"{options.run} isn't a finished run. Name the output_dir of one.")
    output = (options.output_dir or _free_folder(first.path)).expanduser().resolve()
    if output == first.path:
        raise InputError("--output_dir is the run itself. Choose another, or leave it out.")

    config = _config_of(first)
    with _where_inputs_are(first, config):
        flags = [f"--config={json.dumps(config, ensure_ascii=False)}", *flags, f"--output_dir={output}"]
        cli = PrunelabCLI("fit", description, flags, first.result.defaults_version)
        join_job(lambda: cli.build("trainer"))
        second = fit(cli, shares_work=False)
    if second.writes:
        print(printable(f"Compared with {options.run}:"))
        print_table(differences_between(first.result, second.result))


def _free_folder(run: Path) -> Path:
    """An unfinished attempt goes on."""
    names = (run.with_name(f"{run.name}-reproduced" + f"-{number}" * (number > 1)) for number in count(1))
    return next(path for path in names if not RunFolder(path).result.complete)


def _config_of(folder: RunFolder) -> dict[str, Any]:
    config = read_yaml(folder.config)
    commit = folder.result.protocol.get("model_revision")
    if commit and not commit.startswith("sha256:"):
        config["model"]["revision"] = commit
    config["checkpoint"]["dirpath"] = None  # or it would write among the first run's
    return config


@contextmanager
def _where_inputs_are(folder: RunFolder, config: dict[str, Any]) -> Iterator[None]:
    """Here, where the run began, or where that has moved with the run: whichever has most of what the config names."""
    began, from_run = folder.result.working_directory or (".", ".")
    places = [place.resolve() for place in (Path.cwd(), folder.path / from_run, Path(began)) if place.is_dir()]
    read = {key: value for key, value in config.items() if key != "output_dir"}
    names = {leaf for leaf in tree_leaves(read) if isinstance(leaf, str) and 0 < len(leaf) < 256 and "\0" not in leaf}
    names |= {f"{name.partition('.')[0]}{ending}" for name in names if "." in name[1:] for ending in (".py", "")}
    place = max(places, key=lambda place: sum((place / name).exists() for name in names))
    if place != Path.cwd():
        say(f"Reading the run's files and code from {place}")
    sys.path.append(str(place))
    try:
        with chdir(place):
            yield
    finally:
        sys.path.remove(str(place))
