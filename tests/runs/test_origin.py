"""A run's figures go back to the first model, and each names what it holds for."""

import json
import shutil
from pathlib import Path

import pytest

from prunelab import load
from tests.matrix.families import FAMILIES
from tests.support import tiny_lm

QUICK = "--trainer.max_steps=0"


@pytest.fixture
def llama(config):
    FAMILIES["Llama"].save(Path("llama"))
    return "--model.network=llama"


@pytest.mark.slow
def test_sizes_and_the_dense_score_go_back_through_two_runs(fit, llama, command):
    first = fit(llama, QUICK, "--pruning.pattern=layers", name="first").result
    second = fit("--model.network=first", QUICK, "--pruning.sparsity=null", "--pruning.quantize=int4", name="second")
    third = fit("--model.network=second", QUICK, "--pruning.sparsity=null", name="third")
    whole, half = load("llama").num_parameters(), load("first").num_parameters()
    for result in (second.result, third.result):
        assert result["metrics"]["dense"] == first["metrics"]["dense"]
        assert result["export"]["dense_bytes"] == 4 * whole
        assert result["sparsity"]["model"] == pytest.approx(1 - half / whole)
        assert result["sparsity"]["achieved"] == pytest.approx(0, abs=1e-9)
        assert result["sparsity"]["rounded"] > 0.05
    assert third.result["metrics"]["start"] == second.result["metrics"]["final"]
    assert "dense control" not in command("report", "third").out
    assert str(Path.cwd()) not in Path("third/model/prunelab.json").read_text()


def test_a_first_model_that_is_gone_is_not_replaced_by_the_pruned_one(fit, llama):
    fit(llama, QUICK, name="first")
    shutil.rmtree("llama")
    assert fit("--model.network=first", QUICK).result["metrics"].keys() == {"start", "pruned", "final", "validation"}


def test_a_run_that_only_trains_is_the_first_model_of_the_next(fit):
    trained = fit("--pruning.sparsity=0", name="trained").result
    assert fit("--model.network=trained", QUICK).result["metrics"]["dense"] == trained["metrics"]["final"]


def test_a_rounded_file_has_a_figure_of_its_own(fit, llama, command):
    run = fit(llama, QUICK, "--export.formats=[gguf]", "--export.gguf_type=Q4_0")
    final, rounded = (run.result["metrics"][name]["loss"] for name in ("final", "gguf"))
    assert abs(final - rounded) > 1e-3
    scored = command("test", "out/model.gguf", "--data.test=test.txt", "--data.sequence_length=16")
    assert f"{rounded:.4f}" in scored.out
    assert "(of model.gguf, in Q4_0)" in run.out
    command("export", "out", "--formats", "gguf")
    assert "gguf" not in json.loads(Path("out/result.json").read_text())["metrics"]


def test_masks_still_count_once_their_model_is_shrunk(fit, save_lm):
    source = tiny_lm("llama", num_hidden_layers=4)
    fit(f"--model.network={save_lm(source)}", "--trainer.max_steps=0", name="masked")
    run = fit("--model.network=masked", "--pruning.pattern=layers", "--pruning.refit=false", "--trainer.max_steps=0")
    left = sum(int(tensor.count_nonzero()) for tensor in run.weights.values())
    assert run.result["sparsity"]["model"] == pytest.approx(1 - left / source.num_parameters(), abs=0.002)


def test_a_first_model_with_another_config_is_not_scored_as_dense(fit, save_lm):
    source = save_lm(tiny_lm("llama"))
    fit(f"--model.network={source}", "--trainer.max_steps=0", name="first")
    (source / "config.json").write_text((source / "config.json").read_text().replace("silu", "relu"))
    assert "dense" not in fit("--model.network=first", "--trainer.max_steps=0").result["metrics"]
