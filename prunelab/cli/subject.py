"""A model that a command looks at, and the data to do that with."""

import json
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer

from prunelab.cli.cluster import join_job, plugins_for
from prunelab.cli.config_files import read_yaml
from prunelab.cli.estimate import offload_for_scoring
from prunelab.cli.messages import reported
from prunelab.cli.parser import PrunelabCLI
from prunelab.cli.sections import OPTIONAL_SECTIONS
from prunelab.core.errors import InputError
from prunelab.data.contents import contents_of
from prunelab.data.protocol import RunProtocol
from prunelab.export.manifest import read_manifest
from prunelab.models.batches import first_samples
from prunelab.models.pretrained import load_image_processor, load_tokenizer, trusting
from prunelab.runs.folder import RunFolder
from prunelab.runs.inputs import input_hashes
from prunelab.runs.migrations import DATA_VERSION
from prunelab.runs.result import RunResult
from prunelab.training.checks import check_private_calibration
from prunelab.training.module import PrunableModule

_IDLE_KEYS = ["stages", "stages+", "pruning", *OPTIONAL_SECTIONS, "checkpoint", "export", "slurm"]
_IDLE_KEYS += [f"model.{key}" for key in ("network", "finetune", "learning_rate", "optimizer", "lr_schedule")]
_LAYOUT_KEYS = {"data.batch_size", "data.sequence_length"}


class Subject:
    """A run, a hub model or a file, with the data that the flags name. A run brings its own settings.

    Attributes:
        data: None if only zero-shot tasks are asked for.
        recorded: A run's protocol.
    """

    def __init__(self, command: str, description: str, name: str | None, flags: list[str]) -> None:
        self.split = "validation" if command == "validate" else "test"
        if name:
            _refuse_idle_flags(command, name, flags)
        else:
            cli = PrunelabCLI(command, description, flags)
            if not any(flag.startswith("--model.network") for flag in flags) and _has_finished(cli):
                name = str(cli.output_dir)
        run = RunFolder(Path(name)) if name and _is_run(name) else None
        if run:
            cli = _with_settings_of(run, command, description, flags, self.split)
        elif name:
            cli = PrunelabCLI(command, description, [*flags, f"--model.network={name}"])
        self.settings = cli.settings
        self.evaluation, model, options = map(cli.build, ("evaluate", "model", "trainer"))
        names_data = any(key.startswith(("data", "evaluate.datasets")) for key in cli.identity)
        self.recorded = run.result.protocol if run else RunProtocol()
        is_new_data = run is not None and _is_other_data(cli, run.result, self.split)
        followed = self.recorded | {"data_version": DATA_VERSION} if is_new_data else self.recorded
        self.data: Any = cli.build_data(followed) if names_data or not self.evaluation.suite else None
        self.evaluation.limit(self.data)
        if run:
            model["revision"] = None
            _check_inputs(cli, run, self.data)
        self._has_new_tokenizer = bool(self.recorded.get("cuts_vocabulary"))
        earlier = [run.result.identity.get("model.network"), (run.result.origin or {}).get("network")] if run else []
        self._earlier = {Path(name).resolve() for name in earlier if isinstance(name, str)}
        self.trainer = _lone_trainer(options)
        self._model, self.trusts_code = model, model["trust_remote_code"]

    @cached_property
    def module(self) -> PrunableModule:
        return self.open(self._model["network"])

    @property
    def name(self) -> str:
        network = self._model["network"]
        return network if isinstance(network, str) else type(network).__name__

    def open(self, network: Any) -> PrunableModule:
        """That network, with the other settings of the `model` section."""
        model = self._model | {"network": network}
        with trusting(self.trusts_code):
            if model["tokenizer"] and not self._takes_named_tokenizer(network):
                model["tokenizer"] = None
            keys = ("network", "task", "dtype", "revision", "tokenizer", "labels", "trust_remote_code")
            return PrunableModule(**{key: model[key] for key in keys}, offload=offload_for_scoring(model))

    def _takes_named_tokenizer(self, network: Any) -> bool:
        """`model.tokenizer` is for the subject and the model that it came from. Any other has its own, or none."""
        if network == self._model["network"]:
            return not self._has_new_tokenizer
        if read_manifest(Path(network)):
            return False
        return Path(network).resolve() in self._earlier or not (
            load_tokenizer(network) or load_image_processor(network)
        )

    def prepare_data(self) -> None:
        data, contents = self.data, contents_of(self.data)
        if contents is None:
            data.trainer = self.trainer
            data.prepare_data()
            data.setup("validate" if self.split == "validation" else "test")
            return
        contents.prepare_for(self.module, self.trainer.progress_bar_callback is not None)
        for count in self.recorded.get("calibration_counts", ()) if "calibration" in contents.sources else ():
            data.calibration_dataloader(count)  # so that the same windows are left unscored

    def batches(self) -> Iterable[Any]:
        return self.evaluation.batches(self.trainer, self.module, self.data, self.split)


def calibration_of(run: RunFolder) -> list[Any]:
    """The batches that a finished run's `pruning` section calibrates on."""
    subject = Subject("test", "", str(run.path), [])
    subject.prepare_data()
    samples = subject.settings["pruning"]["calibration_samples"]
    if not hasattr(subject.data, "calibration_dataloader"):
        raise InputError("That format needs the run's data module to have a calibration_dataloader.")
    batches = list(first_samples(subject.data.calibration_dataloader(samples), samples))
    if run.result.privacy:
        check_private_calibration(subject.data)
    return batches


def _lone_trainer(options: dict[str, Any]) -> Trainer:
    with reported("trainer"):
        devices = options["devices"][:1] if isinstance(options["devices"], list) else 1  # no other process is started
        alone = {"accelerator": options["accelerator"], "devices": devices, "num_nodes": 1, "plugins": None}
        join_job(lambda: alone)
        alone |= {"plugins": plugins_for(alone), "enable_progress_bar": options["enable_progress_bar"]}
        return Trainer(logger=False, enable_checkpointing=False, **alone)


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
