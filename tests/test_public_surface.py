"""What users may have written programs against. Entries are added to public_surface.txt, and never removed."""

import importlib
import inspect
import io
import re
from contextlib import redirect_stdout
from enum import EnumType
from pathlib import Path

import pytest

import prunelab
from prunelab.cli import _COMMANDS, main
from prunelab.cli.parser import PrunelabCLI

LISTED = Path(__file__).with_name("public_surface.txt")
NEVER_BUILT_BY_USERS = {"Calibration", "PruningSession", "Target"}


def own_flags(command):
    """Those of the commands that take no config."""
    if command in ("fit", "validate", "test", "estimate"):
        return []
    with redirect_stdout(io.StringIO()) as shown, pytest.raises(SystemExit):
        main([command, "--help"])
    return sorted(set(re.findall(r"(?<![\w-])--[\w.]+", shown.getvalue().partition("options:")[2])) - {"--help"})


def surface():
    for name in prunelab.__all__:
        yield name
        if name in NEVER_BUILT_BY_USERS:
            continue
        value = getattr(prunelab, name)
        if not isinstance(value, EnumType) and (inspect.isfunction(value) or inspect.isfunction(value.__init__)):
            for parameter in inspect.signature(value).parameters.values():
                default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
                yield f"{name}({parameter.name}{default})"
    for command in _COMMANDS:
        yield f"prunelab {command}"
        yield from (f"prunelab {command} {flag}" for flag in own_flags(command))
    settings = PrunelabCLI("fit", "", ["--model.network=any"]).settings
    for section, keys in settings.items():
        own = section in ("model", "pruning", "evaluate", "export")  # the others' keys are Lightning's, or a class's
        yield from (f"--{section}.{key}" for key in keys) if own else [f"--{section}"]


def test_the_public_names_arguments_and_config_keys_are_the_listed_ones():
    assert sorted(surface()) == sorted(LISTED.read_text().splitlines())


def test_all_that_version_1_offered_is_still_listed():
    released = set((LISTED.parent / "stored/version_1/public_surface.txt").read_text().splitlines())
    # These have other defaults now, which CHANGELOG.md explains.
    assert released - set(LISTED.read_text().splitlines()) == {
        "PrunableModule(learning_rate=0.0001)",
        "GradualScheduleCallback(frequency=100)",
        "TextClassificationData(sequence_length=128)",
    }
    assert prunelab.Full.default_learning_rate == prunelab.LoRA.default_learning_rate == 0.0001


@pytest.mark.parametrize(
    "path",
    [
        "errors.InputError",
        "module.PrunableModule",
        "networks.LeNet",
        "pruning.patterns.Quota",
        "pruning.plan.prune",
        "pruning.statistics.Statistic",
        "tasks.base.Task",
        "tasks.causal_lm.CausalLM",
        "tasks.supervised.Classification",
    ],
)
def test_a_name_is_still_found_in_the_module_that_version_1_had_it_in(path):
    module, _, name = path.rpartition(".")
    assert getattr(importlib.import_module(f"prunelab.{module}"), name) is getattr(prunelab, name)
