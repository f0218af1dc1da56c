import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

from tests.cli.test_loggers import read
from tests.support import same_weights, sentences

RATES = [0.003, 0.01, 0.03]


@pytest.fixture
def sweep_file(config):
    def write(**changes):
        content = {
            "method": "grid",
            "metric": {"name": "validation/loss", "goal": "minimize"},
            "parameters": {"model.learning_rate": {"values": RATES}},
            "command": ["${env}", "prunelab", "fit", "--config", "run.yaml", "${args}"],
        }
        Path("rates.yaml").write_text(yaml.safe_dump(content | changes))
        return "rates.yaml"

    return write


def result(folder):
    return json.loads(Path(folder, "result.json").read_text())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"metric": {"name": "final/perplexity"}}, "measured on the test split"),
        ({"metric": {"name": "validation/accuracy"}}, "choose the worst"),
        ({"method": "random"}, "run_cap"),
        ({"parameters": {"model.learning_rate": {"min": 0.1, "max": 0.2}}}, "is continuous"),
        ({"parameters": {"model.learnig_rate": {"values": RATES}}}, "nearest are: model.learning_rate"),
        ({"command": ["python", "train.py"]}, "must run prunelab fit"),
        ({"early_terminate": {"type": "hyperband"}}, "min_iter"),
        ({"parameters": {"model.learning_rat": {"values": RATES}}}, "nearest are: model.learning_rate"),
        ({"parameters": {"data.train": {"values": ["absent.txt"]}}}, "no such file"),
        ({"paramters": {}}, "nearest: parameters"),
        ({"parameters": {"data.sequence_length": {"values": [16, 8, 4096]}}}, "With data.sequence_length=4096"),
        ({"parameters": {"pruning.exclude": {"values": ["*c_fc", "*nope"]}}}, "With pruning.exclude=*nope"),
        ({"parameters": {"model.network": {"values": ["./nope"]}}}, "With model.network=./nope"),
        ({"parameters": {"data.validation": {"values": ["absent.txt", "valid.txt"]}}}, "With data.validation=absent"),
        (
            {"parameters": {"pruning.method": {"values": ["Wanda", "RIA", "Wnada", "ALPS"]}}},
            "With pruning.method=Wnada",
        ),
        (
            {"parameters": {"pruning.pattern": {"values": ["2:4", "row"]}, "pruning.sparsity": {"values": [0.5, 0.7]}}},
            "With pruning.pattern=2:4, pruning.sparsity=0.7",
        ),
    ],
)
def test_a_bad_sweep_is_refused_before_any_trial(command, sweep_file, changes, message):
    Path("valid.txt").write_text("\n".join(sentences(8, seed=2)))
    run = command("sweep", sweep_file(**changes))
    assert (run.status, Path("runs").exists()) == (2, False)
    assert message in run.err


def test_the_agents_own_command_lines_run_each_in_a_folder_and_share_the_pruning(fit, monkeypatch):
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    fixed = {
        "pruning.method": "Wanda",
        "pruning.include": ["*.c_fc"],
        "pruning.pattern": yaml.safe_load("2:4"),
        "evaluate.stride": None,
        "evaluate.enabled": True,
    }
    nested = {"model": {"finetune": {"class_path": "LoRA", "init_args": {"targets": None}}}}
    for run, form, values in (("a", "args", {"model.learning_rate": 1e-05}), ("b", "args_no_equals", nested)):
        monkeypatch.setenv("WANDB_RUN_ID", run)
        fit(*create_sweep_command_args({"args": {k: {"value": v} for k, v in (fixed | values).items()}})[form])
    assert result("out/a")["identity"]["model.learning_rate"] == 1e-5
    assert result("out/a")["identity"]["pruning.pattern"] == "2:4"
    assert (result("out/b")["identity"]["model.finetune"], result("out/b")["reused"]) == (
        "prunelab.LoRA",
        ["dense", "pruned"],
    )


@pytest.mark.parametrize(
    ("flag", "reused"),
    [
        ("--model.finetune=PromptTuning", ["dense", "pruned"]),
        ("--seed_everything=1", ["dense"]),
        ("--pruning.calibration_samples=8", ["dense"]),
        ("--schedule.end_step=2", ["dense"]),
        ("--evaluate.stride=8", None),
    ],
)
@pytest.mark.slow
def test_only_what_a_setting_cannot_affect_is_reused(fit, monkeypatch, flag, reused):
    alone = fit("--pruning.method=SparseGPT", flag, name="alone")
    monkeypatch.setenv("PRUNELAB_SHARED", "shared")
    fit("--pruning.method=SparseGPT", name="first")
    second = fit("--pruning.method=SparseGPT", flag)
    assert second.result.get("reused") == reused
    assert same_weights(second.weights, alone.weights)
    assert [second.result[key] for key in ("metrics", "notes")] == [alone.result[key] for key in ("metrics", "notes")]


@pytest.mark.slow
def test_a_killed_sweep_goes_on_past_a_failure_prunes_once_and_matches_separate_runs(
    sweep_file, command, fit, monkeypatch
):
    monkeypatch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))  # the last digits depend on the threads
    args = ["sweep", sweep_file(parameters={"model.learning_rate": {"values": [*RATES, 1e30]}}), "--workers=2"]
    args += ["--pruning.method=SparseGPT", "--trainer.logger=true"]
    killed = subprocess.Popen([sys.executable, "-m", "prunelab", *args])
    while killed.poll() is None and not Path("runs/rates/logs/trial-002.log").exists():
        time.sleep(0.1)
    os.kill(killed.pid, signal.SIGKILL)
    assert killed.wait() == -signal.SIGKILL
    run = command(*args)
    assert run.status == 0, run.err
    assert "Lower model.learning_rate" in run.out
    folders = sorted(Path("runs/rates").glob("trial-*"))
    assert [result(folder)["status"] for folder in folders] == ["complete"] * 3 + ["failed"]
    assert sum(result(folder)["seconds"]["prune"] > 0 for folder in folders) == 1
    # The last trial fails twice if the killed sweep had just begun it. Each start of work has one W&B run.
    log = Path("runs/rates/logs/trial-003.log").read_text()
    starts = log.count("Running in") - log.count("Another run has just taken")  # which does no work
    assert [len(list(folder.glob("wandb/offline-*"))) for folder in folders] == [1, 1, 1, starts]
    for folder, rate in zip(folders, RATES, strict=False):
        alone = fit("--pruning.method=SparseGPT", f"--model.learning_rate={rate}", name=folder.name)
        assert same_weights(load_file(folder / "model/model.safetensors"), alone.weights)
    best = min(folders[:3], key=lambda folder: result(folder)["metrics"]["validation"]["loss"])
    assert f"Best: {best}" in run.out
    assert b"rates" in next(folders[0].glob("wandb/offline-*/*.wandb")).read_bytes().replace(b"runs/rates", b"")
    assert read(next(folders[0].glob("wandb/offline-*")), "summary")["exit_code"] == 0


@pytest.mark.slow
def test_a_trial_is_the_mean_of_its_seeds_and_a_poor_one_stops_early(sweep_file, command):
    parameters = {"model.learning_rate": {"values": [0.03, 1e-9]}, "seed_everything": {"values": [4, 5]}}
    file = sweep_file(parameters=parameters, early_terminate={"type": "hyperband", "min_iter": 1, "eta": 2})
    run = command("sweep", file, "--trainer.max_steps=150", "--trainer.val_check_interval=10")
    losses = [result(f"runs/rates/trial-000-seed-{seed}")["metrics"]["validation"]["loss"] for seed in (4, 5)]
    assert f"{sum(losses) / 2:.5g}" in run.out
    assert "Trial 1: stopped early" in run.err
    assert not Path("runs/rates/trial-001-seed-5").exists()


@pytest.mark.slow
def test_a_failed_trial_is_retried_when_asked_and_each_protocol_has_its_best(sweep_file, command):
    args = ["sweep", sweep_file(parameters={"data.validation": {"values": ["a.txt", "b.txt"]}})]
    Path("a.txt").write_text("\n".join(sentences(8, seed=2)))
    Path("b.txt").write_text("\n".join(sentences(8, seed=3)))
    (in_the_way := Path("runs/rates/trial-001/model")).mkdir(parents=True)
    assert "--retry_failed" in command(*args).out
    in_the_way.rmdir()
    run = command(*args, "--retry_failed")
    assert "Running 1 of 2 trials" in run.err
    assert [f"Best: runs/rates/trial-00{number} (" in run.out for number in (0, 1)] == [True, True]


@pytest.mark.slow
def test_a_value_or_a_seed_that_is_added_runs_only_what_is_new_and_dense_is_scored_once(sweep_file, command):
    def sweep(**parameters):
        file = Path(sweep_file(parameters={key: {"values": values} for key, values in parameters.items()}))
        file.write_text(yaml.safe_dump({k: v for k, v in yaml.safe_load(file.read_text()).items() if k != "metric"}))
        run = command("sweep", file, "--export.formats=[]")
        assert run.status == 0, run.err
        return {path.parent.name: path.stat().st_mtime_ns for path in Path("runs/rates").glob("*/result.json")}

    first = sweep(**{"pruning.method": ["Wanda"]})
    second = sweep(**{"pruning.method": ["RIA", "Wanda"], "seed_everything": [0, 1]})
    assert first.items() <= second.items()
    runs = [result(Path("runs/rates", name)) for name in second]
    cells = sorted((run["identity"]["pruning.method"], run["environment"]["seed"]) for run in runs)
    assert cells == [(f"prunelab.{method}", seed) for method in ("RIA", "Wanda") for seed in (0, 1)]
    assert sum("dense" not in run.get("reused", ()) for run in runs) == 1
    assert [path for path in Path("runs").rglob("*") if path.suffix in (".pt", ".ckpt", ".safetensors")] == []


@pytest.mark.slow
def test_an_added_seed_keeps_to_the_inputs_and_the_seed_that_the_sweep_began_with(sweep_file, command):
    flags, method = ["--seed_everything=1", "--trainer.max_steps=0"], {"pruning.method": {"values": ["Random"]}}
    assert command("sweep", sweep_file(parameters=method), *flags).status == 0
    more, text = method | {"seed_everything": {"values": [0, 1]}}, Path("train.txt").read_text()
    Path("train.txt").write_text(text + " ba")
    assert "data.train has changed" in command("sweep", sweep_file(parameters=more), *flags).err
    Path("train.txt").write_text(text)
    assert command("sweep", sweep_file(parameters=more), *flags).status == 0
    assert sorted(result(path)["environment"]["seed"] for path in Path("runs/rates").glob("trial-*")) == [0, 1]
