"""The config file and its flags, as a LightningCLI."""

import json
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, ClassVar

import yaml
from jsonargparse import ArgumentError, Namespace, set_parsing_settings
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

import prunelab
from prunelab.cli.defaults import dependent_defaults, with_defaults
from prunelab.cli.messages import explain, reported
from prunelab.cli.sections import OPTIONAL_SECTIONS, SECTIONS
from prunelab.cli.spelling import respelled
from prunelab.cli.stage_flags import with_stages_merged
from prunelab.core.errors import InputError
from prunelab.core.secrets import redacted
from prunelab.data.chat import chat_if_meant
from prunelab.data.contents import contents_of
from prunelab.data.protocol import RunProtocol
from prunelab.export.loading import export_in
from prunelab.export.manifest import read_manifest
from prunelab.finetune.base import Full
from prunelab.finetune.distillation import Distillation
from prunelab.finetune.privacy import Privacy
from prunelab.models.pretrained import revision_of
from prunelab.pruning.learning.options import Learning
from prunelab.pruning.patterns.shapes import NOfM, parse_pattern
from prunelab.pruning.reconstruction import Reconstruction
from prunelab.runs.identity import Identity, default_name, identify
from prunelab.runs.migrations import (
    DEFAULTS_VARIABLE,
    DEFAULTS_VERSION,
    earlier_defaults,
    earlier_run,
    guessed_encoding,
    protocol_to_follow,
)
from prunelab.runs.result import RunResult
from prunelab.stages.base import Stage
from prunelab.training.module import PrunableModule

_PLAIN_CLASSES = OPTIONAL_SECTIONS | {
    "pruning.reconstruction": Reconstruction,
    "pruning.learn": Learning,
    "model.distillation": Distillation,
    "model.privacy": Privacy,
}
_DEFAULT_CLASSES = {
    "data": "prunelab.TextData",
    "model.finetune": "prunelab.Full",
    "model.lr_schedule": "prunelab.LinearDecay",
    "model.optimizer": "torch.optim.AdamW",
    "pruning.allocation": "prunelab.Uniform",
}
_DEFAULTS = {
    **{key: {"class_path": path} for key, path in _DEFAULT_CLASSES.items()},
    "checkpoint.save_top_k": 2,
    "trainer.devices": 1,
    "trainer.log_every_n_steps": 1,
    "trainer.num_sanity_val_steps": 0,
    "trainer.enable_model_summary": False,
}


class _Parser(LightningArgumentParser):
    def get_defaults(self, *args: Any, **kwargs: Any) -> Namespace:
        """Leave out the default classes' arguments, which another class would inherit: SGD would get AdamW's decay."""
        defaults = super().get_defaults(*args, **kwargs)
        for key, path in _DEFAULT_CLASSES.items():
            if defaults.get(f"{key}.class_path") == path:  # each class's own parser is one of these too
                defaults[key] = Namespace(class_path=path)
        return defaults


class PrunelabCLI(LightningCLI):
    """Parses and seeds, but builds each section only when asked, so that bad input is refused before a model loads.

    Attributes:
        settings: Every setting, resolved, as plain values.
        defaults_version: Whose defaults fill them in: those that the run in `output_dir` began with, unless given.
    """

    # These are slow to make, and the same for each of a sweep's configs.
    _parsers: ClassVar[dict[tuple[str, str], LightningArgumentParser]] = {}
    _usual_settings: ClassVar[dict[str, Any]] = {}

    def __init__(self, command: str, description: str, args: Sequence[str], version: int | None = None) -> None:
        self._version = version or int(os.environ.get(DEFAULTS_VARIABLE, 0))
        values = (argument.rpartition("=")[2] for argument in args)
        self.config_files = [Path(value).name for value in values if value.lower().endswith((".yaml", ".yml"))]
        for name in prunelab.__all__:
            getattr(prunelab, name)  # jsonargparse knows a class by its short name once it is imported
        set_parsing_settings(subclasses_disabled=list(OPTIONAL_SECTIONS.values()))
        super().__init__(
            PrunableModule,
            save_config_callback=None,
            seed_everything_default=0,
            parser_kwargs={
                "prog": f"prunelab {command}",
                "description": description,
                "exit_on_error": False,
                "allow_abbrev": False,  # or a key added later could break a command line that works
            },
            args=with_stages_merged(respelled(args)),
            run=False,
            parser_class=_Parser,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )

    def setup_parser(
        self, add_subcommands: bool, main_kwargs: dict[str, Any], subparser_kwargs: dict[str, Any]
    ) -> None:
        key = main_kwargs["prog"], main_kwargs["description"]
        if key not in self._parsers:
            super().setup_parser(add_subcommands, main_kwargs, subparser_kwargs)
            self._parsers[key] = self.parser
        self.parser = self._parsers[key]

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument(
            "--output_dir", type=str | None, help="The run's folder. By default, runs/<model>-<method>-<hash>."
        )
        parser.add_class_arguments(PrunableModule, "model", instantiate=False)
        parser.add_subclass_arguments(LightningDataModule, "data", fail_untyped=False)
        parser.add_argument(
            "--stages",
            type=list[Stage] | None,
            help="Run these, and no others. An argument that one leaves out comes from the other sections.",
        )
        parser.add_class_arguments(SECTIONS["pruning"], "pruning")
        for section, callback in OPTIONAL_SECTIONS.items():
            parser.add_argument(f"--{section}", type=callback | None, help=callback.__doc__.splitlines()[0])  # type: ignore[union-attr]
        parser.add_class_arguments(SECTIONS["evaluate"], "evaluate")
        parser.add_class_arguments(ModelCheckpoint, "checkpoint", instantiate=False)
        parser.add_class_arguments(SECTIONS["export"], "export")
        parser.add_lightning_class_args(Trainer, "trainer")
        parser.add_argument(
            "--slurm",
            type=dict[str, str | int | float | bool | list | dict | None] | None,  # with Any, 1:30:00 would be 5400
            help="Run as a Slurm job, with submitit's keys, such as partition.",
        )
        parser.set_defaults(_DEFAULTS)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        try:
            super().parse_arguments(parser, args)
            if str(network := self.config.model.network).startswith("{"):  # a flag's value is tried as a name first
                self.config = parser.parse_object({"model": {"network": yaml.safe_load(network)}}, self.config)
        except (ArgumentError, UnicodeError, yaml.YAMLError) as error:
            raise InputError(_numbered(explain(error, parser), parser, args)) from error
        config = self.config
        seed = config.seed_everything
        if not isinstance(seed, bool) and not 0 <= seed < 2**32:
            raise InputError(f"seed_everything is {seed}, but it must be from 0 to {2**32 - 1}.")
        pattern = parse_pattern(_as_typed(config.pruning.pattern))
        config.pruning.pattern = str(pattern)
        if isinstance(pattern, NOfM) and config.pruning.sparsity is None:
            config.pruning.sparsity = pattern.sparsity
        says_nothing = config.pruning.sparsity is config.lottery is config.shrink is config.stages is None
        if says_nothing and _is_export(config.model.network):
            config.pruning.sparsity = 0.0  # training goes on from an earlier run, and its zeros stay
        for key, defaults in {"pruning.reconstruction": Reconstruction(), "pruning.learn": Learning()}.items():
            if isinstance(config[key], bool):
                config[key] = Namespace(vars(defaults)) if config[key] else None

    def instantiate_classes(self) -> None:
        given = self._plain(self.config)
        self.rate_is_default = self.config.model.learning_rate is None
        earlier = None if self._version else earlier_run(partial(self._result_under, given))
        self.defaults_version = earlier.defaults_version if earlier else self._version or DEFAULTS_VERSION
        defaults = dependent_defaults(given, self.defaults_version)
        if earlier and "encoding" in given["data"].get("init_args", {}):
            defaults["data.init_args.encoding"] = guessed_encoding(earlier.notes)
        self.settings: dict[str, Any] = with_defaults(given, defaults)
        for key, value in defaults.items():
            if self.config.get(key) is None:
                self.config[key] = _as_namespace(value)
        self.identity = self._identity(self.settings, self.defaults_version)
        self.output_dir = self._output_dir(self.settings, self.defaults_version)

    def _result_under(self, given: dict[str, Any], version: int) -> RunResult | None:
        file = self._output_dir(with_defaults(given, dependent_defaults(given, version)), version) / "result.json"
        return RunResult.read(file) if file.is_file() else None

    def build_data(self, recorded: RunProtocol) -> Any:
        """The data module, keeping to what a run has recorded of it."""
        implied = earlier_defaults(self.defaults_version, self.settings)  # which an identity leaves out
        length_given = "data.sequence_length" in self.identity or bool(implied)
        data = chat_if_meant(self.build("data"), length_given)
        contents = contents_of(data)
        if contents:
            contents.add_test_sets(self.settings["evaluate"]["datasets"] or {})
            contents.follow(protocol_to_follow(self.defaults_version, recorded))
        return data

    def pin_revision(self, recorded: RunResult) -> None:
        """Settle on one commit of a hub model: the one that the run began with, wherever its branch is now."""
        model = self.settings["model"]
        if not isinstance(model["network"], str) or Path(model["network"]).expanduser().exists():
            return
        same_model = recorded.identity.get("model.network") == self.identity["model.network"]
        same_revision = self.identity.get("model.revision") in (None, recorded.identity.get("model.revision"))
        commit = recorded.inputs.get("model.network") if same_model and same_revision else None
        commit = commit or revision_of(model["network"], model["revision"]) or model["revision"]
        self.config.model.revision = model["revision"] = commit

    def build(self, section: str) -> Any:
        """The object of a section. For `model`, `trainer` and `checkpoint`, its arguments as a dict."""
        with reported(section):
            alone = Namespace({section: self.config[section]})
            built = self.parser.instantiate(alone, instantiate_groups=False)[section]
            return SECTIONS.get(section, dict)(**vars(built)) if isinstance(built, Namespace) else built

    def _usual(self) -> dict[str, Any]:
        """What an identity leaves out."""
        if not self._usual_settings:
            model = {"network": "", "learning_rate": Full.default_learning_rate}
            parsed = self.parser.parse_object({"model": model, "pruning": {"method": "prunelab.Magnitude"}})
            self._usual_settings.update(self._plain(parsed))
        return self._usual_settings

    def _identity(self, settings: dict[str, Any], version: int) -> Identity:
        usual = self._usual()
        if settings["stages"] is not None:  # each stage has its own defaults for these
            usual = usual | {"model": usual["model"] | {"learning_rate": None}}
            usual |= {"pruning": usual["pruning"] | {"method": None}}
        identity = identify(redacted(settings), usual, _PLAIN_CLASSES)
        implied = {key.replace(".init_args", ""): value for key, value in earlier_defaults(version, settings).items()}
        return {key: value for key, value in identity.items() if key not in implied or implied[key] != value}

    def _output_dir(self, settings: dict[str, Any], version: int) -> Path:
        sweep, run = os.environ.get("WANDB_SWEEP_ID"), os.environ.get("WANDB_RUN_ID")
        if sweep and run:  # under `wandb agent`
            return Path(settings["output_dir"] or f"runs/sweep-{sweep}", run).expanduser()
        if settings["output_dir"] is not None:
            return Path(settings["output_dir"]).expanduser()
        network, method = settings["model"]["network"], settings["pruning"]["method"]
        model = Path(network).name if isinstance(network, str) else _class_name(network)
        what = _class_name(method) if settings["stages"] is None else "stages"
        return Path("runs") / default_name(self._identity(settings, version), model, what)

    def _plain(self, config: Namespace) -> dict[str, Any]:
        return yaml.safe_load(self.parser.dump(config, skip_unset=False, skip_validation=True))  # it was parsed


def _numbered(message: str, parser: LightningArgumentParser, args: Sequence[str]) -> str:
    """The parser doesn't say which item of a list is at fault."""
    if message.startswith("stages") and args[-1].startswith("--stages="):
        for index, stage in enumerate(json.loads(args[-1].removeprefix("--stages="))):
            try:
                parser.parse_object({"model": {"network": ""}, "stages": [stage]})
            except ArgumentError:
                return message.replace("stages", f"stages.{index}", 1)
    return message


def _as_typed(pattern: str | int) -> str | int:
    """The YAML of `wandb sweep` and other programs turns an unquoted 2:4 into 124. But 128 is likelier a slip."""
    was_base_60 = str(pattern) in ("124", "248") or (str(pattern).isdecimal() and os.environ.get("WANDB_SWEEP_ID"))
    return int(pattern) if was_base_60 else str(pattern)


def _as_namespace(value: Any) -> Any:
    return Namespace({key: _as_namespace(item) for key, item in value.items()}) if isinstance(value, dict) else value


def _is_export(network: Any) -> bool:
    return isinstance(network, str) and read_manifest(Path(export_in(network))) is not None


def _class_name(spec: dict[str, Any]) -> str:
    return resolve_name(spec["class_path"]).__name__
