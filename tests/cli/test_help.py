"""What answers before torch is imported. To write keys.json anew, run: python -m tests.cli.test_help"""

import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import prunelab
from prunelab import InputError
from prunelab.cli import main
from prunelab.cli.help import SHORT_HELP
from prunelab.cli.messages import _BASES
from prunelab.cli.parser import PrunelabCLI
from prunelab.cli.sections import OPTIONAL_CALLBACKS
from prunelab.cli.typos import KEYS_FILE, refuse_typos


def known_keys():
    settings = PrunelabCLI("fit", "", ["--model.network=any"]).settings
    plain = {"model.distillation": prunelab.Distillation, "model.privacy": prunelab.Privacy}
    plain |= {
        "pruning.reconstruction": prunelab.Reconstruction,
        "pruning.learn": prunelab.Learning,
        **OPTIONAL_CALLBACKS,
    }
    sections = {name: list(keys) for name, keys in settings.items() if isinstance(keys, dict) and name != "data"}
    sections |= {name: list(inspect.signature(cls).parameters) for name, cls in plain.items()}
    public = {name: value for name in prunelab.__all__ if inspect.isclass(value := getattr(prunelab, name))}
    chosen = {name: cls for name, cls in public.items() if issubclass(cls, tuple(_BASES.values()))}
    defaults = {
        key: settings["data"] if key == "data" else settings[key.split(".")[0]][key.split(".")[1]] for key in _BASES
    }
    defaults["pruning.method"] = None  # it depends on other settings
    return {
        "sections": {"": list(settings), **sections},
        "classes": {name: list(inspect.signature(cls).parameters) for name, cls in sorted(chosen.items())},
        "defaults": {key: spec and spec["class_path"].removeprefix("prunelab.") for key, spec in defaults.items()},
    }


def test_the_listed_keys_are_the_parsers():
    assert json.loads(KEYS_FILE.read_text()) == known_keys()


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (["fit", "--help"], "--data.train"),
        (["test", "-h"], "prunelab test runs/example"),
        (["fit", "--pruning.sparsty=0.5"], "The nearest are: pruning.sparsity"),
        (["estimate", "--config", "typo.yaml"], "data.trian is not a setting of TextData. Its nearest are: train"),
    ],
)
def test_help_and_typos_are_answered_without_torch(args, said, tmp_path):
    (tmp_path / "typo.yaml").write_text("Data:\n  init_args: {trian: a.txt}\n")
    code = f"import sys, prunelab.cli\ntry: prunelab.cli.main({args})\nfinally: print('torch' in sys.modules)"
    run = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert said in run.stdout + run.stderr
    assert run.stdout.endswith("False\n")


@pytest.mark.parametrize("text", sorted(set(SHORT_HELP.values())), ids=len)
def test_the_short_help_fits_two_screens_and_names_real_keys(text):
    known = known_keys()
    sections = known["sections"] | {"data": known["classes"]["TextData"]}
    assert len(text.splitlines()) <= 60
    for section, key in re.findall(r"^  --(\w+)\.(\w+)", text, re.MULTILINE):
        assert key in (*sections[section], "help")


def test_the_full_list_comes_on_request(capsys):
    with pytest.raises(SystemExit):
        main(["fit", "--help-all"])
    assert "--trainer.sync_batchnorm" in capsys.readouterr().out


@pytest.mark.parametrize(
    "args",
    [
        "--model.finetune=lora --model.finetune.init_args.Rank=4 --Pruning.Calibration-Samples 3",
        "--data=my.Data --data.trains=1",
        "--data {class_path:my.Data} --data.init_args.trains=1",
        "--config={data:my.Data} --data.trains=1",
        "--pruning.allocation=PerLayer --pruning.allocation.sparsities.sparsitie=0.5",
        "--trainer.callbacks+=A --trainer.callbacks.max_step=1 --model.network.dtypes=1",
        "--pruning.method.help SparseGPT --print_config",
    ],
)
def test_what_the_parser_may_take_is_let_through(args):
    assert refuse_typos(args.split()) is None


def test_every_config_passes_and_a_classs_own_arguments_are_checked(repository):
    for file in [*repository.glob("configs/**/*.yaml"), *repository.glob("tests/stored/**/config.yaml")]:
        assert refuse_typos([f"--config={file}"]) is None
    with pytest.raises(InputError, match=r"model\.finetune\.rnak is not a setting of LoRA"):
        refuse_typos(["--model.finetune", "LoRA", "--model.finetune.rnak=4"])


if __name__ == "__main__":
    Path(KEYS_FILE).write_text(json.dumps(known_keys(), indent=1) + "\n")
