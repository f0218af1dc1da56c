"""Signals, a full disk, a failing logger, and files that try to run code or hold secrets."""

import json
import os
import resource
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from tests.support import same_weights, tiny_lm

STOPPABLE = ["--trainer.callbacks+=tests.runs.faults.Stop"]


@pytest.fixture
def in_a_process(config, repository):
    def run(*flags, module="prunelab", **variables):
        command = [sys.executable, "-m", module, "fit", f"--config={config}", "--output_dir=out", *flags]
        environment = os.environ | {"PYTHONPATH": str(repository)} | variables
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)

    return run


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
@pytest.mark.slow
def test_a_signal_saves_the_step_in_hand_and_stops(fit, monkeypatch, name):
    flags = [*STOPPABLE, "--trainer.accumulate_grad_batches=2", "--schedule.end_step=2"]
    with monkeypatch.context() as patch:
        patch.setenv("SIGNAL_AT", "0.2")
        patch.setenv("SIGNAL", name)
        stopped = fit(*flags, expect=1)
    assert (stopped.result["status"], "Saved step 2" in stopped.err) == ("interrupted", True)
    resumed = fit(*flags)
    assert "step=2.ckpt" in resumed.err
    assert same_weights(resumed.weights, fit(*flags, name="straight").weights)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks to spare the imports")
def test_a_run_killed_at_random_moments_in_every_stage_ends_with_the_same_weights(fit, in_a_process):
    flags = ["--pruning.method=SparseGPT", "--trainer.max_steps=12", "--checkpoint.every_n_train_steps=1"]
    flags += ["--export.formats=[packed]", "--model.finetune=LoRA", "--schedule.end_step=6", "--schedule.frequency=3"]
    flags += ["--schedule.initial_sparsity=0.2"]
    killer = in_a_process(*flags, module="tests.runs.killer")
    assert killer.returncode == 0, killer.stderr
    kills = json.loads(Path("kills.json").read_text())
    assert {kill["stage"] for kill in kills} >= {"evaluate", "prune", "finetune", "export"}
    assert {name.rpartition(".")[2] for kill in kills for name in kill["writing"]} >= {"ckpt", "pt", "model", "packed"}
    resumed, straight = fit(*flags), fit(*flags, name="straight")
    for file in ("model/model.safetensors", "packed/packed.safetensors"):
        assert Path("out", file).read_bytes() == Path("straight", file).read_bytes()
    assert resumed.result["metrics"] == straight.result["metrics"]


@contextmanager
def files_of_at_most(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize(("moment", "file"), [("0.2", "step=3.ckpt"), ("export", "out/model")])
@pytest.mark.slow
def test_a_disk_without_room_gets_a_message_and_spoils_nothing(fit, monkeypatch, moment, file):
    flags = [*STOPPABLE, "--checkpoint.every_n_train_steps=1"]
    with monkeypatch.context() as patch:
        patch.setenv("STOP_AT", moment)
        fit(*flags, expect=1)
    saved = {path: path.read_bytes() for path in Path("out/checkpoints").iterdir()}
    with files_of_at_most(30_000):
        failed = fit(*flags, expect=1)
    assert f"{file}. What was saved before is intact" in failed.err
    assert {path: path.read_bytes() for path in Path("out/checkpoints").iterdir()} == saved
    assert same_weights(fit(*flags).weights, fit(*flags, name="straight").weights)


def test_weights_that_turn_nan_never_replace_a_good_checkpoint(fit, monkeypatch):
    monkeypatch.setenv("SPOIL_AT", "0.2")
    run = fit(*STOPPABLE, "--checkpoint.every_n_train_steps=1", "--checkpoint.save_top_k=1", expect=1)
    assert "NaN or infinite after step 3" in run.err
    assert [path.name for path in Path("out/checkpoints").glob("*.ckpt")] == ["epoch=0-step=2.ckpt"]


@pytest.mark.slow
def test_a_run_outlives_its_wandb_service(in_a_process, monkeypatch):
    monkeypatch.delenv("WANDB_SERVICE", raising=False)  # or it would use the one that an earlier test started
    run = in_a_process(*STOPPABLE, "--trainer.logger=true", "--trainer.max_steps=40", LOSE_WANDB_AT="0.1")
    assert (run.returncode, run.stderr.count("W&B failed")) == (0, 1), run.stderr
    result = json.loads(Path("out/result.json").read_text())
    assert result["status"] == "complete"
    assert any("W&B failed" in note for note in result["notes"])


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, (str(Path("made").absolute()),)


def test_no_pickle_and_no_models_own_code_is_run(fit, command, save_lm):
    folder = save_lm(tiny_lm())
    (folder / "model.safetensors").unlink()
    torch.save({"weight": MakesAFolder()}, folder / "pytorch_model.bin")
    assert "holds code" in fit(f"--model.network={folder}", expect=2).err
    assert command("inspect", folder / "pytorch_model.bin").status == 2
    (folder / "own.py").write_text(f"import os\nos.mkdir({str(Path('made').absolute())!r})")
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    assert "code of its own" in fit(f"--model.network={folder}", expect=2).err
    fit("--model.learning_rate=1e30", expect=1)
    torch.save({"global_step": MakesAFolder()}, "out/checkpoints/epoch=0-step=9.ckpt")
    torch.save({"network": MakesAFolder()}, "out/checkpoints/pruned.pt")
    assert "was skipped" in fit("--model.learning_rate=1e30", expect=1).err
    assert not Path("made").exists()


def test_no_secret_reaches_a_file_or_the_terminal(fit, command, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "from-the-environment")
    secrets = ["by-its-key", "from-the-environment", "hunter22", "hf_" + "x" * 34]
    arguments = {"api_key": secrets[0], "remarks": [secrets[1], f"postgres://me:{secrets[2]}@db/runs", secrets[3]]}
    callback = {"class_path": "tests.runs.faults.Notifier", "init_args": arguments}
    run = fit(f"--trainer.callbacks+={json.dumps(callback)}", "--trainer.logger=true")
    refused = fit(f"--data.train=./{secrets[3]}", name="other", expect=2)
    written = b"".join(path.read_bytes() for path in Path("out").rglob("*") if path.is_file())
    assert [
        secret for secret in secrets if secret.encode() in written or secret in run.out + run.err + refused.err
    ] == []
    assert "held a secret" in command("fit", "--config=out/config.yaml").err
