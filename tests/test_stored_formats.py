"""tests/stored/ holds what released versions wrote. It must open unchanged, so never write it anew."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import prunelab
from prunelab.export.to_onnx import open_onnx
from tests.study.test_trials import played, trials_of
from tests.support import same_weights, snapshot, sparsity_of, zeros

ADMM_ONCE = ["--pruning.method=ADMM", "--pruning.calibration_precision=fp32", "--trainer.max_steps=0"]


@pytest.fixture
def version_1(tmp_path, repository, monkeypatch):
    shutil.copytree(repository / "tests/stored/version_1", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def version_2(tmp_path, repository, monkeypatch):
    monkeypatch.setattr("prunelab.core.precision.has_fast_bf16", lambda device: False)  # as where they were made
    shutil.copytree(repository / "tests/stored/version_2", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


@pytest.mark.usefixtures("version_1")
def test_a_finished_run_of_version_1_opens_and_is_reprinted(command):
    network = prunelab.load("finished")
    assert zeros(network.blocks[2].body[2][0].weight) == 4 * 4 * 9 * 3 // 4
    assert same_weights(snapshot(prunelab.load("finished/packed")), snapshot(network))
    run = command("fit", "--config=finished/config.yaml")
    assert (run.status, "already complete" in run.err) == (0, True)
    run.folder = Path("finished")
    loss = float(re.search(r"Loss\D+([\d.]+)", command("test", "finished").out)[1])
    assert loss == pytest.approx(run.result["metrics"]["final"]["loss"], abs=1e-4)


@pytest.mark.usefixtures("version_1")
def test_an_interrupted_run_of_version_1_resumes_to_the_same_weights(command):
    run = command("fit", "--config=interrupted/config.yaml")
    assert (run.status, "step=2.ckpt" in run.err) == (0, True)
    torch.testing.assert_close(*(snapshot(prunelab.load(name)) for name in ("interrupted", "finished")))


@pytest.mark.usefixtures("version_1")
def test_a_sweep_of_version_1_goes_on_after_its_finished_trials():
    trials = trials_of(Path("sweep"), defining=["method"], method="grid", parameters={"x": {"values": [1, 2, 3]}})
    assert [trial.value for trial in trials.all] == [0.5, None]
    assert played(trials) == [{"x": 3}]


@pytest.mark.usefixtures("version_1")
@pytest.mark.parametrize("name", ["llama-run", "cnn-run"])
def test_version_1s_runs_are_complete_and_score_as_they_did(name, command):
    before = {path: path.read_bytes() for path in Path(name).rglob("*.*")}
    run = command("fit", f"--config={name}/config.yaml")
    assert (run.status, "already complete" in run.err) == (0, True)
    assert {path: path.read_bytes() for path in before} == before
    final = json.loads(Path(name, "result.json").read_text())["metrics"]["final"]
    loss = float(re.search(r"Loss\D+([\d.]+)", command("test", name).out)[1])
    assert loss == pytest.approx(final["loss"], abs=1e-4)
    assert command("report", name, "--output=table.csv").status == 0


@pytest.mark.usefixtures("version_1")
def test_version_1s_exports_of_a_language_model_open():
    weights = snapshot(AutoModelForCausalLM.from_pretrained("llama-run/model"))
    assert sparsity_of(weights) == 0.5
    assert same_weights(snapshot(prunelab.load("llama-run/model")), weights)
    assert same_weights(snapshot(prunelab.load("llama-run/packed")), weights)
    torch.testing.assert_close(snapshot(prunelab.load("llama-run/model.gguf")), weights, rtol=1e-3, atol=1e-4)


@pytest.mark.usefixtures("version_1")
def test_version_1s_onnx_export_runs():
    shape = json.loads(Path("cnn-run/model/prunelab.json").read_text())["inputs"][0]["shape"]
    images = torch.rand(3, *shape[-3:], generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(open_onnx(Path("cnn-run/model.onnx"))(images), prunelab.load("cnn-run")(images))


@pytest.mark.usefixtures("version_1")
@pytest.mark.parametrize("name", ["killed-gradual", "killed-lottery"])
def test_a_killed_run_of_version_1_ends_where_that_version_did(name, command):
    run = command("fit", f"--config={name}/config.yaml")
    assert (run.status, ".ckpt" in run.err) == (0, True), run.err
    ours, theirs = load_file(f"{name}/model/model.safetensors"), load_file(f"{name}.safetensors")
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)
    assert all(torch.equal(ours[key] == 0, theirs[key] == 0) for key in theirs)


@pytest.mark.usefixtures("version_1")
@pytest.mark.slow
def test_a_sweep_of_version_1_runs_only_the_trial_that_is_left(command):
    first = Path("swept/trial-000/result.json").read_bytes()
    run = command("sweep", "sweep.yaml", "--output_dir=swept")
    assert run.status == 0, run.err
    results = [json.loads(path.read_text()) for path in Path("swept").glob("*/result.json")]
    assert sorted(result["sparsity"]["target"] for result in results) == [0.25, 0.5]
    assert Path("swept/trial-000/result.json").read_bytes() == first


@pytest.mark.usefixtures("version_2")
@pytest.mark.parametrize(
    ("name", "folder", "flags"),
    [
        # With no method named, in the folder that it was given by default, on a folder of text that it merged.
        ("killed-llama", "runs/llama-magnitude-502fe440", ["--config=llama.yaml"]),
        # A guessed encoding, repeated rows, a second text, examples cut at 128 tokens, and a frequency of 100.
        ("killed-bert", "killed-bert", ["--config=bert.yaml", "--output_dir=killed-bert"]),
        ("killed-bert", "killed-bert", ["--config=killed-bert/config.yaml"]),
        ("killed-pruning", "killed-pruning", ["--config=killed-pruning/config.yaml"]),
        # With a damping that didn't follow the number of tokens.
        ("killed-admm", "killed-admm", ["--config=llama.yaml", *ADMM_ONCE, "--output_dir=killed-admm"]),
        ("killed-admm", "killed-admm", ["--config=killed-admm/config.yaml"]),
    ],
)
def test_a_killed_run_of_version_2_ends_where_that_version_did(name, folder, flags, command):
    run = command("fit", *flags)
    assert (run.status, folder in run.err) == (0, True), run.err
    ours, theirs = load_file(f"{folder}/model/model.safetensors"), load_file(f"{name}.safetensors")
    for key in [key for key in theirs if key.endswith("key.bias")]:  # its true gradient is 0, so Adam follows rounding
        del ours[key], theirs[key]
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)
    run.folder, expected = Path(folder), json.loads(Path(f"{name}.json").read_text())
    for stage, figures in expected.items():
        assert {key: run.result["metrics"][stage][key] for key in figures} == pytest.approx(figures, rel=1e-3)
    loss = float(re.search(r"Loss\D+([\d.]+)", command("test", folder).out)[1])
    assert loss == pytest.approx(expected["final"]["loss"], rel=1e-3)


@pytest.mark.usefixtures("version_2")
def test_version_2s_exports_open_and_a_run_from_one_goes_back_to_its_first_model(command):
    assert "already complete" in command("fit", "--config=quantised/config.yaml").err
    assert same_weights(snapshot(prunelab.load("quantised/packed")), snapshot(prunelab.load("quantised")))
    run = command("fit", "--config=llama.yaml", "--model.network=shrunk", "--pruning.sparsity=0", "--output_dir=out")
    run.folder, sizes = Path("out"), [prunelab.load(name).num_parameters() for name in ("shrunk", "llama")]
    assert run.result["sparsity"]["model"] == pytest.approx(1 - sizes[0] / sizes[1])
    assert run.result["metrics"]["dense"] != run.result["metrics"]["start"]


@pytest.mark.slow
@pytest.mark.usefixtures("version_2")
def test_a_sweep_of_version_2_goes_on_under_its_own_defaults(command):
    run = command("sweep", "sweep.yaml", "--output_dir=swept")
    assert run.status == 0, run.err
    first, second = (json.loads(path.read_text()) for path in sorted(Path("swept").glob("*/result.json")))
    assert second["identity"] == first["identity"] | {"pruning.sparsity": 0.5}
    assert second["metrics"]["dense"].pop("bits_per_byte") > 0  # which version 2 didn't measure
    assert second["metrics"]["dense"] == pytest.approx(first["metrics"]["dense"], rel=1e-5)
