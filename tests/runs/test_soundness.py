"""A run that went wrong, or whose files did, must not pass for a good one."""

import json
import os
from pathlib import Path

import pytest

from prunelab import LotteryCallback, PrefixTuning, PrunableModule, PruningCallback
from tests.support import labelled_loader, mlp, quiet_trainer, same_weights, snapshot, tiny_lm

STOPPING = ["--trainer.callbacks+=tests.runs.faults.Stop", "--checkpoint.every_n_train_steps=1"]


def strict(text):
    return json.loads(text, parse_constant=lambda word: pytest.fail(f"{word} isn't JSON"))


@pytest.mark.parametrize(
    "flags",
    [
        ["--model.learning_rate=100"],
        ["--model.learning_rate=30", "--model.dtype=float16", "--model.finetune=LoRA"],
        [
            "--model.learning_rate=1e4",
            "--model.dtype=float16",
            "--model.finetune=LoRA",
            "--trainer.max_steps=1",
            "--evaluate.enabled=false",
        ],
        [*STOPPING, "--checkpoint.every_n_train_steps=null"],
    ],
    ids=["fp32", "fp16", "unscored", "last step"],
)
@pytest.mark.slow
def test_training_that_diverges_fails_and_leaves_valid_json(fit, save_lm, monkeypatch, flags):
    monkeypatch.setenv("SPOIL_AT", "0.3")
    network = f"--model.network={save_lm(tiny_lm('llama'))}"
    for _ in range(2):  # a second try must not pass it off as complete
        assert "Lower model.learning_rate" in fit(network, *flags, expect=1).err
    assert strict(Path("out/result.json").read_text())["status"] == "failed"
    assert all(map(strict, Path("out/history.jsonl").read_text().splitlines()))
    assert not Path("out/model").exists()


def test_a_final_model_worse_than_the_pruned_one_is_a_warning_and_no_gain(fit):
    run = fit("--model.optimizer=SGD", "--model.optimizer.maximize=true", "--model.learning_rate=0.1")
    assert "made the model worse" in run.err
    assert "gain" not in run.out


def spoil(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 4096] = bytes(4096)
    file.write_bytes(content)


@pytest.mark.parametrize(
    "names", [["epoch=0-step=3.ckpt"], ["epoch=0-step=3.ckpt", "epoch=0-step=2.ckpt", "pruned.pt"]]
)
@pytest.mark.slow
def test_a_checkpoint_with_a_hole_in_it_is_passed_over(fit, monkeypatch, names):
    with monkeypatch.context() as patch:
        patch.setenv("STOP_AT", "0.3")
        fit(*STOPPING, expect=1)
    for name in names:
        spoil(Path("out/checkpoints", name))
    resumed = fit(*STOPPING)
    assert resumed.err.count("doesn't match its checksums") == len(names)
    assert same_weights(resumed.weights, fit(*STOPPING, name="straight").weights)


@pytest.mark.parametrize("steps", [0, 4])
@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("model/model.safetensors", "hole"),
        ("model/model.safetensors", "cut"),
        ("model/config.json", "cut"),
        ("model/tokenizer.json", "gone"),
        ("packed/packed.safetensors", "hole"),
    ],
)
@pytest.mark.slow
def test_a_damaged_export_is_written_again(fit, steps, file, damage):
    flags, path = (
        ["--export.formats=[packed]", f"--trainer.max_steps={steps}", "--model.finetune=LoRA"],
        Path("out", file),
    )
    first, intact = fit(*flags).result, path.read_bytes()
    {"hole": spoil, "gone": Path.unlink, "cut": lambda path: path.write_bytes(intact[: len(intact) // 2])}[damage](path)
    again = fit(*flags)
    assert "is damaged, so it is written again" in again.err
    assert (path.read_bytes(), again.result["metrics"]) == (intact, first["metrics"])
    assert "damaged" not in fit(*flags).err


def test_files_that_the_user_adds_to_an_export_are_no_damage(fit):
    fit()
    Path("out/model/README.md").write_text("A pruned model.")
    assert "damaged" not in fit().err


@pytest.mark.parametrize("umask", [0o022, 0o007])
def test_every_exported_file_has_the_umasks_mode(fit, umask):
    before = os.umask(umask)
    try:
        fit("--export.formats=[packed]", "--model.finetune=Adapter")
    finally:
        os.umask(before)
    assert {file.stat().st_mode & 0o777 for file in Path("out").rglob("*.*") if file.name[0] != "."} == {0o666 & ~umask}


def test_a_module_trains_at_its_own_rate_after_a_lottery():
    modules = [PrunableModule(mlp(), learning_rate=0.01) for _ in range(2)]
    quiet_trainer(PruningCallback(), LotteryCallback(rounds=1, round_steps=2)).fit(
        modules[0], labelled_loader(), labelled_loader()
    )
    modules[1].network.load_state_dict(modules[0].network.state_dict())
    for module in modules:
        quiet_trainer(max_steps=8).fit(module, labelled_loader())
    assert same_weights(*(snapshot(module.network) for module in modules))


@pytest.mark.slow
def test_each_method_has_its_own_default_rate_but_an_earlier_run_keeps_the_one_it_had(fit, monkeypatch):
    assert PrunableModule(tiny_lm(), finetune=PrefixTuning()).learning_rate == 0.02
    flags, default = ["--model.finetune=PromptTuning", *STOPPING], "--model.learning_rate=null"
    assert fit(*flags, default, name="new").result["identity"]["model.learning_rate"] == 0.01
    expected = fit(*flags, "--model.learning_rate=1e-4", name="straight").result["metrics"]
    with monkeypatch.context() as patch:
        patch.setenv("STOP_AT", "0.2")
        result = fit(*flags, "--model.learning_rate=1e-4", expect=1).result
    assert "other settings" in fit(*flags, default, expect=2).err
    del result["defaults_version"]
    Path("out/result.json").write_text(json.dumps(result))
    assert fit(*flags, default).result["metrics"] == expected
