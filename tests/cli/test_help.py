import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import prunelab
from prunelab.cli import main
from prunelab.cli.help import SHORT_HELP
from prunelab.cli.parser import PrunelabCLI
from prunelab.cli.sections import OPTIONAL_SECTIONS
from prunelab.compat.submitit import slurm_keys


@pytest.mark.parametrize(
    ("args", "said"), [(["fit", "--help"], "--data.train"), (["test", "-h"], "prunelab test runs/")]
)
def test_help_is_answered_without_torch(args, said):
    code = f"import sys, prunelab.cli\ntry: prunelab.cli.main({args})\nfinally: print('torch' in sys.modules)"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert said in run.stdout
    assert run.stdout.endswith("False\n")


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (["fit", "--pruning.sparsty=0.5"], "The nearest are: pruning.sparsity"),
        (["estimate", "--config", "typo.yaml"], "data.trian is not a setting of TextData. Its nearest are: train"),
        (
            ["fit", "--model.finetune", "LoRA", "--model.finetune.rnak=4"],
            "model.finetune.rnak is not a setting of LoRA",
        ),
        (
            ["fit", "--stages=[Prune]", "--stages.0.sparsty=0.5"],
            "sparsty is not a setting of Prune. Its nearest are: sp",
        ),
        (["fit", "--stages=[Prun]"], "Learn, Prune, Quantize, Rotate, Shrink, Train or your own"),
    ],
)
def test_a_typo_gets_the_nearest_keys(args, said, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("typo.yaml").write_text("Data:\n  init_args: {trian: a.txt}\n")
    run = command(*args, "--model.network=any")
    assert (run.status, said in run.err) == (2, True), run.err


@pytest.mark.parametrize("text", sorted(set(SHORT_HELP.values())), ids=len)
def test_the_short_help_fits_two_screens_and_names_real_keys(text):
    sections = PrunelabCLI("fit", "", ["--model.network=any"]).settings | {"stages": ["N"], "slurm": slurm_keys()}
    classes = OPTIONAL_SECTIONS | {"data": prunelab.TextData}
    sections |= {name: inspect.signature(cls).parameters for name, cls in classes.items()}
    assert len(text.splitlines()) <= 60
    for section, key in re.findall(r"^  --(\w+)\.(\w+)", text, re.MULTILINE):
        assert key in (*sections[section], "help")


def test_the_full_list_comes_on_request(capsys):
    with pytest.raises(SystemExit):
        main(["fit", "--help-all"])
    assert "--trainer.sync_batchnorm" in capsys.readouterr().out
