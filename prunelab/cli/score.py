"""prunelab validate and prunelab test: score a run or any model, and write nothing."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from prunelab.cli.cluster import join_job, plugins_for
from prunelab.cli.config_files import read_yaml
from prunelab.cli.estimate import offload_for_scoring
from prunelab.cli.messages import naming_the_stage, reported
from prunelab.cli.parser import PrunelabCLI
from prunelab.cli.sections import OPTIONAL_SECTIONS
from prunelab.cli.summary import print_scores
from prunelab.core.errors import InputError
from prunelab.core.notes import note
from prunelab.data.contents import contents_of
from prunelab.data.protocol import RunProtocol
from prunelab.evaluation.scoring import check_fit
from prunelab.models.batches import first_samples
from prunelab.models.pretrained import trusting
from prunelab.runs.folder import RunFolder
from prunelab.runs.inputs import input_hashes
from prunelab.runs.migrations import DATA_VERSION
from prunelab.runs.result import RunResult
from prunelab.training.module import PrunableModule

_IDLE_KEYS = ["stages", "stages+", "pruning", *OPTIONAL_SECTIONS, "checkpoint", "export", "slurm"]
_IDLE_KEYS += [f"model.{key}" for key in ("network", "finetune", "learning_rate", "optimizer", "lr_schedule")]


_LAYOUT_KEYS = {"data.batch_size", "data.sequence_length"}


def run(command: str, description: str, args: Sequence[str]) -> None:
    subject = args[0] if args and not args[0].startswith("-") else None
    flags = list(args[1:] if subject else args)
    split = "test" if command == "test" else "validation"
    if subject:
        _refuse_idle_flags(command, subject, flags)
    else:
        cli = PrunelabCLI(command, description, flags)
        if not any(flag.startswith("--model.network") for flag in flags) and _has_finished(cli):
            subject = str(cli.output_dir)
    scored_run = RunFolder(Path(subject)) if subject and _is_run(subject) else None
    if scored_run:
        cli = _with_settings_of(scored_run, command, description, flags, split)
    elif subject:
        cli = PrunelabCLI(command, description, [*flags, f"--model.network={subject}"])
    evaluation, model, options = map(cli.build, ("evaluate", "model", "trainer"))
    has_data = not evaluation.suite or any(key.startswith(("data", "evaluate.datasets")) for key in cli.identity)
    recorded = scored_run.result.protocol if scored_run else RunProtocol()
    is_new_data = scored_run is not None and _is_other_data(cli, scored_run.result, split)
    data = cli.build_data(recorded | {"data_version": DATA_VERSION} if is_new_data else recorded) if has_data else None
    evaluation.limit(data)
    if scored_run:
        model["revision"] = None
        _check_inputs(cli, scored_run, data)
    if evaluation.kl_divergence:
        note("evaluate.kl_divergence is left out: only `prunelab fit` has the dense model to compare with.")

    with reported("trainer"):
        devices = options["devices"][:1] if isinstance(options["devices"], list) else 1  # no other process is started
        alone = {"accelerator": options["accelerator"], "devices": devices, "num_nodes": 1, "plugins": None}
        join_job(lambda: alone)
        alone |= {"plugins": plugins_for(alone), "enable_progress_bar": options["enable_progress_bar"]}
        trainer = Trainer(logger=False, enable_checkpointing=False, **alone)
    with trusting(model["trust_remote_code"]):
        keys = ("network", "task", "dtype", "revision", "tokenizer", "labels", "trust_remote_code")
        module = PrunableModule(**{key: model[key] for key in keys}, offload=offload_for_scoring(model))
    name = model["network"] if isinstance(model["network"], str) else type(module.network).__name__
    if evaluation.suite:
        evaluation.suite.check(module.network, module.tokenizer)
    if data is None:
        return print_scores(name, "each task's own", evaluation.score_tasks(module, trainer), {})
    contents = contents_of(data)
    if contents:
        contents.prepare_for(module, trainer.progress_bar_callback is not None)
        contents.split(split)
        for count in recorded.get("calibration_counts", ()) if "calibration" in contents.sources else ():
            data.calibration_dataloader(count)  # so that the same windows are left unscored
    else:
        data.trainer = trainer
        data.prepare_data()
        data.setup(command)
    with naming_the_stage(RunResult(stage="evaluate")):
        for batch in first_samples(evaluation.batches(trainer, module, data, split), 1):
            check_fit(module.store_on(trainer.strategy.root_device), module.task_for(batch), batch)
        figures = evaluation.score(module, evaluation.batches(trainer, module, data, split), trainer, split)
    if figures is None:
        raise InputError(f"{type(data).__name__} has no {split} data.")
    if split == "test":
        figures |= evaluation.score_datasets(module, data, trainer)
    print_scores(
        name, split, figures | evaluation.score_tasks(module, trainer), contents.protocol() if contents else {}
    )


def _refuse_idle_flags(command: str, subject: str, flags: Sequence[str]) -> None:
    for key in (flag.removeprefix("--").partition("=")[0] for flag in flags if flag.startswith("--")):
        if not key.endswith("help") and any(f"{key}.".startswith(f"{idle}.") for idle in _IDLE_KEYS):
            raise InputError(
                f"`prunelab {command}` scores {subject} as it is, so --{key} would do nothing. Leave it out."
            )


def _with_settings_of(run: RunFolder, command: str, description: str, flags: list[str], split: str) -> PrunelabCLI:
    """The flags override them. A limit on the run's own data doesn't carry over to other data."""

    def parsed(*between: str) -> PrunelabCLI:
        arguments = [f"--config={_scoring_settings(run.path)}", *between, *flags, f"--model.network={run.path}"]
        return PrunelabCLI(command, description, arguments, run.result.defaults_version)

    cli = parsed()
    is_limited = cli.settings["evaluate"]["max_samples"] is not None
    return parsed("--evaluate.max_samples=null") if is_limited and _is_other_data(cli, run.result, split) else cli


def _is_other_data(cli: PrunelabCLI, result: RunResult, split: str) -> bool:
    def source(identity: dict[str, Any]) -> Any:
        named = identity.get(f"data.{split}") or identity.get("data.train")
        own = {key: value for key, value in identity.items() if key.startswith("data.") and key != "data.batch_size"}
        return named if "data_hashes" in result.protocol else own

    return source(cli.identity) != source(result.identity) or cli.identity.get("data") != result.identity.get("data")


def _check_inputs(cli: PrunelabCLI, run: RunFolder, data: Any) -> None:
    """What is still named as in the run must be as it was, or a figure would pass for the run's and not be."""
    ours, theirs = cli.identity, run.result.identity
    network = read_yaml(run.config)["model"]["network"]  # a class of the user's builds the export too
    model = {"network": network if isinstance(network, dict) else None, "tokenizer": None}
    watched = ["model.network.code"]
    if all(ours.get(key) == theirs.get(key) for key in {*ours, *theirs} - _LAYOUT_KEYS if key.startswith("data")):
        watched += [key for key in run.result.inputs if key.startswith("data")]
    if ours.get("evaluate.datasets") == theirs.get("evaluate.datasets"):
        watched += [key for key in run.result.inputs if key.startswith("evaluate.datasets")]
    if ours.get("model.task") == theirs.get("model.task"):
        watched.append("model.task.code")
    hashes = input_hashes(cli.settings | {"model": cli.settings["model"] | model}, data)
    inputs = {key: value for key, value in hashes.items() if key in watched}
    run.check_inputs(inputs, "Name other data or another task with a flag")


def _scoring_settings(run: Path) -> str:
    """A run's config without the parts that only training needs, which may have held secrets."""
    config = read_yaml(RunFolder(run).config)
    for section, key in (
        ("model", "privacy"),
        ("model", "trust_remote_code"),
        ("model", "labels"),
        ("trainer", "callbacks"),
        ("trainer", "logger"),
    ):
        config[section].pop(key, None)
    config.pop("stages", None)
    return json.dumps(config, ensure_ascii=False)


def _is_run(name: str) -> bool:
    return RunFolder(Path(name)).result_file.is_file()


def _has_finished(cli: PrunelabCLI) -> bool:
    """Whether the config's run is there. What is scored, and on what, may differ from that run's."""
    folder = RunFolder(cli.output_dir)
    stored = folder.result.identity
    if not folder.result.complete or stored.get("model.network") != cli.identity["model.network"]:
        return False
    scoring = ("data", "evaluate", "model.task")
    identity = {key: value for key, value in cli.identity.items() if not key.startswith(scoring)}
    identity |= {key: value for key, value in stored.items() if key.startswith(scoring)}
    cli.pin_revision(folder.result)
    inputs = {key: value for key, value in input_hashes(cli.settings, None).items() if not key.startswith(scoring)}
    folder.check_same_run(identity, inputs)
    return True
