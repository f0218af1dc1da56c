"""prunelab sweep: run a W&B sweep file on Optuna, with no account and no server."""

import argparse
import json
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from prunelab.cli.assembly import assemble
from prunelab.cli.config_files import read_yaml
from prunelab.cli.estimate import fitting_offload
from prunelab.cli.loggers import say_how_to_sync
from prunelab.cli.parser import PrunelabCLI
from prunelab.cli.slurm import queue_for, stand_in_devices, undone_if_refused
from prunelab.cli.summary import print_columns
from prunelab.core.errors import InputError, JobError, SweepError, check_at_least, required
from prunelab.core.files import as_argument
from prunelab.core.notes import unreported
from prunelab.core.progress import say
from prunelab.core.secrets import REDACTED, redacted
from prunelab.data.contents import contents_of, expect_training
from prunelab.models.pretrained import trusting
from prunelab.pipeline.shared import SHARED_FOLDER, forget_models
from prunelab.runs.folder import RunFolder
from prunelab.runs.inputs import input_hashes
from prunelab.runs.result import RunResult
from prunelab.study.protocols import protocol_of
from prunelab.study.sweep_file import Sweep, read_sweep

if TYPE_CHECKING:
    from prunelab.study.trials import Trials

_STATES = {"COMPLETE": "complete", "PRUNED": "stopped early", "FAIL": "failed"}


def run(command: str, description: str, args: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        f"prunelab {command}",
        description=description,
        epilog="Any other flag goes to each run's fit. With --slurm.partition NAME, each trial is a Slurm job.",
        allow_abbrev=False,
    )
    parser.add_argument("file", type=Path, help="the sweep, in W&B's format")
    parser.add_argument("--output_dir", type=Path, help="each run gets a folder in it; by default runs/<name>")
    parser.add_argument("--workers", type=int, help="how many trials run at a time; by default 1, or under Slurm many")
    parser.add_argument("--count", type=int, help="how many trials in all, in place of the file's run_cap")
    parser.add_argument("--storage", help="a journal file or a database's URL; by default, a journal in output_dir")
    parser.add_argument("--retry_failed", action="store_true", help="run failed trials again, from their checkpoints")
    options, extra = parser.parse_known_args(args)
    check_at_least("--workers", options.workers, 1)
    sweep = read_sweep(read_yaml(options.file), options.count).with_flags(extra)
    required("optuna", "prunelab sweep", "sweep")
    from prunelab.cli.slurm_sweep import check_for_sweep, follow_trials, submit_missing
    from prunelab.study.trials import Trials, defaults_version, stored_attributes, was_checked
    from prunelab.study.workers import Workers

    name = str(sweep.content.get("name") or options.file.stem)
    folder = (options.output_dir or Path("runs", Path(name).name)).expanduser()
    attributes = stored_attributes(name, folder, options.storage)
    version = defaults_version(attributes, folder)
    sample = _sample_trial(sweep, version)
    queue = None if sample.settings["slurm"] is None else queue_for(folder, sample.settings, name)
    if queue:
        check_for_sweep(queue, sweep, options.workers)
    if not was_checked(sweep, attributes):
        _check_grid(sweep, version, folder, runs_here=queue is None)

    def define(defined: Sweep) -> dict[str, Any]:
        return _definition(defined, sample if defined is sweep else _sample_trial(defined, version))

    with undone_if_refused(folder) if queue else nullcontext():
        trials = Trials(sweep, name, folder, options.storage, define)
        sweep = _resumed(sweep, sample, trials, folder, version)
        if options.retry_failed:
            trials.retry_failed()
        say(f"Running {trials.left()} of {sweep.trials} trials in {folder}, with their output in logs/")
        if queue:
            plan = {"name": name, "folder": str(folder), "storage": options.storage, "defaults_version": version}
            with queue.left_running():
                submit_missing(queue, sweep, trials, options.workers, plan)
    lost = []
    if queue:
        with queue.left_running():
            lost = follow_trials(queue, trials)
    else:
        Workers(sweep, trials, folder, name, options.workers or 1, sample.settings["trainer"]["devices"], version).run()
    if not sample.settings["export"]["formats"] and not trials.left():
        forget_models(folder / SHARED_FOLDER)
    _print_trials(sweep, trials, folder, "unfinished" if queue else "with another worker")
    if queue and trials.left():
        advice = f"Trials that are left: {trials.left()}. The same command submits them."
        raise JobError("\n".join([advice, *lost]))


def _resumed(sweep: Sweep, sample: PrunelabCLI, trials: "Trials", folder: Path, version: int) -> Sweep:
    """Checked against the runs that it has made so far, and on their model's commit."""
    from prunelab.study.trials import number_of
    from prunelab.study.workers import run_folder

    started = {
        run_folder(folder, number_of(trial), seed): trial.user_attrs["values"]
        for trial in trials.all
        for seed in (None, *sweep.seeds)
        if "values" in trial.user_attrs and trial.state.name != "FAIL"
    }
    started = {path: values for path, values in started.items() if path.exists()}
    _check_inputs(sweep, version, started)
    return _pinned(sweep, sample, next((RunFolder(path).result for path in started), RunResult()))


def _print_trials(sweep: Sweep, trials: "Trials", folder: Path, if_open: str) -> None:
    from prunelab.study.trials import number_of
    from prunelab.study.workers import run_folder

    names, done = [parameter.name for parameter in sweep.parameters], trials.all
    rows = [
        [
            str(number_of(trial)),
            *(_shown(trial.user_attrs.get("values", {}).get(name)) for name in names),
            *[_shown(trial.value) if trial.state.name == "COMPLETE" else ""] * bool(sweep.metric),
            f"{_STATES.get(trial.state.name, if_open)} {trial.user_attrs.get('error', '')}".strip(),
        ]
        for trial in done
    ]
    print_columns(["Trial", *names, *[f"validation/{sweep.metric}"] * bool(sweep.metric), "State"], rows)
    if any(trial.state.name == "FAIL" for trial in done):
        print("To run the failed trials again, add --retry_failed.")
    complete = [trial for trial in done if trial.state.name == "COMPLETE"]
    if complete:
        values = {run_folder(folder, number_of(trial), sweep.seeds[0]): trial.value or 0 for trial in complete}
        if sweep.metric:
            _print_best(values, sweep.maximises)
        print(f"Compare with: prunelab report {as_argument(folder)}")
        say_how_to_sync(folder, "trial-*/")
    elif not trials.left():
        raise SweepError("No trial completed.")


def _check_grid(sweep: Sweep, version: int, folder: Path, runs_here: bool) -> None:
    """Refuse any combination that its settings, its data or the model's shapes rule out."""
    read = set()
    for number in range(sweep.trials) if sweep.method == "grid" else ():
        values = sweep.grid_point(number)
        try:
            with unreported():
                cli = PrunelabCLI("fit", "", sweep.flags(values, sweep.seeds[0]), version)
                if not runs_here:
                    stand_in_devices(cli)
                model = cli.build("model")
                run = assemble(cli, RunFolder(folder / "unused"), model)
                named = json.dumps({key: value for key, value in cli.identity.items() if _shapes_the_input(key)})
                if named not in read:
                    read.add(named)
                    input_hashes(cli.settings, run.data)
                    expect_training(run.data, run.trainer)
                    with trusting(model["trust_remote_code"]):
                        fitting_offload(run, model, runs_here)  # which builds the model without its weights
        except InputError as error:
            flags = ", ".join(f"{name}={_shown(value)}" for name, value in values.items())
            raise InputError(f"With {flags}: {error}") from error
    for seed in sweep.seeds[1:]:
        if isinstance(seed, bool) or not isinstance(seed, int) or not 0 <= seed < 2**32:
            raise InputError(f"The sweep has the seed {seed!r}, but each must be a whole number from 0 to {2**32 - 1}.")


def _shapes_the_input(key: str) -> bool:
    return key.startswith(("data", "evaluate.datasets", "model.network")) or key.endswith(("include", "exclude"))


def _check_inputs(sweep: Sweep, version: int, started: dict[Path, dict[str, Any]]) -> None:
    """The earlier trials only compare with later ones if their model, data and code are still the same."""
    seen = set()
    for path, values in started.items():
        names = json.dumps({key: value for key, value in values.items() if not isinstance(value, int | float)})
        folder = RunFolder(path)
        if names in seen or not folder.result.inputs or REDACTED in names:  # numbers name no input
            continue
        seen.add(names)
        cli = PrunelabCLI("fit", "", sweep.flags(values, sweep.seeds[0]), version)
        cli.pin_revision(folder.result)
        folder.check_inputs(input_hashes(cli.settings, cli.build_data(folder.result.protocol)))


def _pinned(sweep: Sweep, sample: PrunelabCLI, first: RunResult) -> Sweep:
    """With every trial on the commit of the hub model that the first one had."""
    if any(parameter.name in ("config", "model", "model.network", "model.revision") for parameter in sweep.parameters):
        return sweep
    sample.pin_revision(first)
    commit = sample.settings["model"]["revision"]
    return sweep if commit is None else replace(sweep, command=[*sweep.command, f"--model.revision={commit}"])


def _print_best(values: dict[Path, float], maximises: bool) -> None:
    by_protocol: dict[str, list[Path]] = defaultdict(list)
    for path in values:
        result = RunFolder(path).result
        by_protocol[protocol_of(result) if result.complete else "run on another machine"].append(path)
    known = by_protocol.keys() - {"run on another machine"}
    if len(known) > 1:
        print(f"The trials were scored under {len(known)} protocols, whose figures don't compare.")
    for protocol, paths in by_protocol.items() if len(known) > 1 else [("", list(values))]:
        best = (max if maximises else min)(paths, key=values.__getitem__)
        print(f"Best: {best}" + f" ({protocol})" * bool(protocol))


def _definition(sweep: Sweep, cli: PrunelabCLI) -> dict[str, Any]:
    """What must stay the same for a sweep to go on. It doesn't depend on which of the data files exist yet."""
    if sweep.metric and not cli.settings["evaluate"]["enabled"]:
        raise InputError("evaluate.enabled is false, so the sweep would have nothing to choose by. Leave it out.")
    if sweep.halving and cli.settings["lottery"] and cli.settings["trainer"]["val_check_interval"] is None:
        raise InputError("With a lottery, early_terminate needs trainer.val_check_interval.")
    own = {key: sweep.content.get(key) for key in ("method", "parameters", "early_terminate")}
    own |= {"metric": sweep.metric, "the parameters' order": [parameter.name for parameter in sweep.parameters]}
    given = {
        key: value for key, value in cli.identity.items() if key != "model.learning_rate" or not cli.rate_is_default
    }
    return json.loads(json.dumps(redacted(own))) | given


def _sample_trial(sweep: Sweep, version: int) -> PrunelabCLI:
    """The first of three trials whose config reads. A mistake in all three is refused once, not in every trial."""
    errors, readable = [], []
    for share in (0.5, 0.0, 1.0):
        values = {parameter.name: parameter.quantile(share) for parameter in sweep.parameters}
        try:
            readable.append(PrunelabCLI("fit", "", sweep.flags(values, sweep.seeds[0]), version))
            contents = contents_of(readable[-1].build_data({}))
            if contents:
                contents.hashes()
            return readable[0]
        except InputError as error:
            errors.append(error)
    raise errors[0]


def _shown(value: Any) -> str:
    return f"{value:.5g}" if isinstance(value, float) else str(value)
