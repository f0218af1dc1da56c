"""A result is reused only if all that it depends on is the same."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch.plugins.environments import SLURMEnvironment

from prunelab.runs.code import code_digest
from tests.support import same_weights, sentences, tiny_lm

METHOD = """
from prunelab import ScoredMethod

class Mine(ScoredMethod):
    def score(self, weight, inputs):
        from own_powers import POWER
        return weight.abs() ** POWER
"""
POINTS = """
import torch
from lightning.pytorch import LightningDataModule

class Points(LightningDataModule):
    def __init__(self, path: str):
        super().__init__()
        self.rows = torch.load(path)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(self.rows, 4)

    test_dataloader = train_dataloader
"""
QUICK = "--trainer.max_steps=0"


@pytest.fixture
def own_code(config, monkeypatch):
    """Writes modules, which are then imported afresh."""
    monkeypatch.syspath_prepend(config.parent)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    written = set()

    def write(**sources):
        written.update(sources)
        for name, source in sources.items():
            Path(f"{name}.py").write_text(source)
        for name in written:
            sys.modules.pop(name, None)

    yield write
    write()


@pytest.fixture
def model(config, tokenizer):
    tiny_lm().save_pretrained("m")
    tokenizer.save_pretrained("m")
    return "--model.network=m"


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def test_comments_and_layout_are_not_code(own_code):
    own_code(own_method=METHOD, own_powers="POWER = 1")
    before = code_digest("own_method")
    own_code(own_powers="# Why it is one.\nPOWER = (\n  1\n)\n")
    assert code_digest("own_method") == before


def test_an_edit_to_what_a_method_imports_is_noticed_by_fit_test_and_the_shared_work(
    fit, command, own_code, monkeypatch
):
    monkeypatch.setenv("PRUNELAB_SHARED", "shared")
    flags = [QUICK, "--pruning.method=own_method.Mine"]
    own_code(own_method=METHOD, own_powers="POWER = 1")
    first = fit(*flags).weights
    own_code(own_powers="POWER = -1")
    assert "code of pruning.method has changed" in fit(*flags, expect=2).err
    assert "code of pruning.method has changed" in command("test", "--config=run.yaml", "--output_dir=out", *flags).err
    second = fit(*flags, name="second")
    assert second.result["reused"] == ["dense"]
    name = "transformer.h.0.mlp.c_fc.weight"
    assert torch.equal(second.weights[name] == 0, first[name] != 0)


@pytest.mark.parametrize(
    ("file", "changes"),
    [("config.json", {"activation_function": "relu"}), ("tokenizer_config.json", {"unk_token": "<end>"})],
)
def test_a_change_to_any_file_that_the_model_is_read_from_is_noticed(fit, model, file, changes):
    fit(model, QUICK)
    Path("m/README.md").write_text("A card changes no result.")
    assert "already complete" in fit(model, QUICK).err
    edit_json(f"m/{file}", **changes)
    assert "file of model.network has changed" in fit(model, QUICK, expect=2).err


def test_a_file_that_ones_own_data_module_names_counts(fit, own_code):
    own_code(own_points=POINTS)
    flags = [QUICK, "--data=own_points.Points", "--data.path=rows.pt"]
    torch.save(torch.randint(2, 60, (8, 8)), "rows.pt")
    fit(*flags)
    assert "already complete" in fit(*flags).err
    torch.save(torch.load("rows.pt").flip(1), "rows.pt")
    assert "file of data.path has changed" in fit(*flags, expect=2).err


def test_scoring_a_config_does_not_take_another_runs_model_or_changed_data(fit, command):
    fit(QUICK)
    scoring = ["test", "--config=run.yaml", "--output_dir=out", QUICK]
    assert command(*scoring, "--evaluate.stride=8").status == 0
    assert "pruning.sparsity was 0.5" in command(*scoring, "--pruning.sparsity=0.7").err
    Path("test.txt").write_text("\n".join(sentences(20, seed=9)))
    assert "content of data.test has changed" in command("test", "out").err


@pytest.mark.slow
def test_a_sweep_does_not_go_on_with_another_model(command, model):
    sweep = {"method": "grid", "metric": {"name": "validation/loss"}}
    sweep |= {"parameters": {"pruning.sparsity": {"values": [0.25, 0.5]}}}
    sweep |= {"command": ["prunelab", "fit", "--config=run.yaml", model, QUICK, "${args}"]}
    Path("sweep.yaml").write_text(json.dumps(sweep))
    assert command("sweep", "sweep.yaml", "--output_dir=swept", "--count=1").status == 0
    edit_json("m/config.json", activation_function="relu")
    assert "file of model.network has changed" in command("sweep", "sweep.yaml", "--output_dir=swept").err
    assert len(list(Path("swept").glob("trial-*"))) == 1


@pytest.mark.slow
def test_a_run_reads_only_its_own_checkpoints(fit, monkeypatch):
    shared = ["--checkpoint.dirpath=scratch", "--checkpoint.every_n_train_steps=1"]
    flags = ["--seed_everything=1", "--trainer.callbacks+=tests.runs.faults.Stop"]
    expected = fit(*flags, name="alone").weights
    fit(*shared, name="other")
    with monkeypatch.context() as patch:
        patch.setenv("STOP_AT", "0.2")
        fit(*flags, *shared, expect=1)
    run = fit(*flags, *shared)
    assert "step=2" in run.err
    assert same_weights(run.weights, expected)
    Path("hpc_ckpt_1.ckpt").write_bytes(Path("scratch/epoch=0-step=4.ckpt").read_bytes())  # as a requeued job leaves it
    monkeypatch.setattr(SLURMEnvironment, "detect", staticmethod(lambda: True))
    for name, value in {"NTASKS": "1", "PROCID": "0", "LOCALID": "0", "NODEID": "0"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert same_weights(fit(*flags, name="job").weights, expected)


@pytest.mark.slow
def test_a_run_stays_with_its_commit_when_the_hubs_branch_moves(config, model_folder, save_lm):
    repository = Path("hub/models--someone--tiny")
    (repository / "refs").mkdir(parents=True)

    def fit_at(commit, folder):
        shutil.copytree(folder, repository / "snapshots" / commit)
        (repository / "refs/main").write_text(commit)
        command = [sys.executable, "-m", "prunelab", "fit", f"--config={config}", "--model.network=someone/tiny"]
        offline = os.environ | {"HF_HUB_CACHE": "hub", "HF_HUB_OFFLINE": "1"}
        return subprocess.run([*command, "--output_dir=out"], env=offline, capture_output=True, text=True)

    first = fit_at("a" * 40, model_folder)
    assert first.returncode == 0, first.stderr
    assert yaml.safe_load(Path("out/config.yaml").read_text())["model"]["revision"] == "a" * 40
    assert "already complete" in fit_at("b" * 40, save_lm(tiny_lm("llama"))).stderr


def test_what_a_data_module_writes_beside_its_data_is_no_change(fit, own_code):
    caching = """
class Caching(Points):
    def __init__(self, template: str):
        super().__init__(f"{template}/rows.pt")

    def setup(self, stage):
        torch.save(stage, "rows/cached.pt")
"""
    own_code(own_points=POINTS + caching)
    Path("rows").mkdir()
    torch.save(torch.randint(2, 60, (8, 8)), "rows/rows.pt")
    flags = [QUICK, "--data=own_points.Caching", "--data.template=rows"]
    fit(*flags)
    assert "already complete" in fit(*flags).err
    torch.save(torch.load("rows/rows.pt").flip(1), "rows/rows.pt")
    assert "file of data.template has changed" in fit(*flags, expect=2).err


def test_the_first_step_and_the_whole_run_are_other_schedules(fit):
    fit("--schedule.end_step=1")
    assert "schedule.end_step was 1 and is now 1.0" in fit("--schedule.end_step=1.0", expect=2).err
