import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from prunelab.pipeline.export import Export
from tests.support import same_weights

STOPPABLE = ["--trainer.callbacks+=tests.runs.faults.Stop"]
GRADUAL = [
    *STOPPABLE,
    "--pruning.method=Wanda",
    "--pruning.sparsity=0.8",
    "--schedule.end_step=16",
    "--schedule.frequency=4",
    "--trainer.max_steps=24",
    "--checkpoint.every_n_train_steps=1",
]
RIGL = [*STOPPABLE, "--regrowth.frequency=2", "--trainer.max_steps=24", "--checkpoint.every_n_train_steps=1"]
BY_EPOCHS = [*STOPPABLE, "--trainer.max_steps=-1", "--trainer.max_epochs=3", "--pruning.method=Random"]


@pytest.fixture
def stop(fit, monkeypatch):
    def stopped(flags, moment):
        with monkeypatch.context() as patch:
            patch.setenv("STOP_AT", moment)
            run = fit(*flags, expect=1)
        assert run.result["status"] == "interrupted"
        return run

    return stopped


@pytest.mark.parametrize("regrowth", [[], ["--regrowth.frequency=3", "--pruning.method=Movement"]], ids=["", "rigl"])
@pytest.mark.slow
def test_a_run_killed_in_mid_schedule_and_mid_epoch_exports_the_same_weights(fit, repository, regrowth):
    """The tiny model has GPT-2's dropout of 0.1, and an epoch is 10 batches."""
    flags = [*GRADUAL, "--checkpoint.every_n_train_steps=3", *regrowth]
    killed = subprocess.run(
        [sys.executable, "-m", "prunelab", "fit", "--config=run.yaml", "--output_dir=out", *flags],
        env=os.environ | {"KILL_AT": "1.4", "PYTHONPATH": str(repository)},
    )
    assert killed.returncode == -signal.SIGKILL
    result = json.loads(Path("out/result.json").read_text())
    assert (result["status"], result["stage"]) == ("running", "finetune")
    assert 0 < result["sparsity"]["achieved"] < 0.79
    resumed, straight = fit(*flags), fit(*flags, name="straight")
    assert "step=12.ckpt" in resumed.err
    assert Path("out/model/model.safetensors").read_bytes() == Path("straight/model/model.safetensors").read_bytes()
    assert resumed.result["metrics"] == straight.result["metrics"]
    assert sorted(path.name for path in Path("out/checkpoints").glob("*.ckpt")) == [
        "epoch=2-step=21.ckpt",
        "epoch=2-step=24.ckpt",
    ]


@pytest.mark.parametrize(
    "flags",
    [
        GRADUAL,
        [*GRADUAL, "--model.finetune=LoRA", "--model.finetune.dropout=0.1", "--pruning.method=SparseGPT"],
        [*GRADUAL, "--trainer.accumulate_grad_batches=3", "--model.distillation.weight=0.5"],
        [*BY_EPOCHS, "--checkpoint.every_n_train_steps=1", "--model.finetune=LoRA"],
        [*RIGL, "--pruning.method=SNIP", "--trainer.accumulate_grad_batches=2"],
        [*RIGL, "--pruning.pattern=2:4", "--model.finetune=LoRA", "--model.finetune.targets=all"],
        [*RIGL, "--pruning.method=SynFlow", "--pruning.method.rounds=2", "--regrowth.criterion=random"],
        [*GRADUAL, "--pruning.method=Movement", "--checkpoint.every_n_train_steps=3"],
        [*BY_EPOCHS, "--checkpoint.every_n_epochs=1", "--data.num_workers=1"],
        [*BY_EPOCHS, "--checkpoint.every_n_epochs=1", "--trainer.val_check_interval=0.5"],
        [*BY_EPOCHS, "--checkpoint.train_time_interval=0:00:00.000001", "--trainer.accumulate_grad_batches=4"],
        [
            *BY_EPOCHS,
            "--checkpoint.every_n_train_steps=2",
            "--data=tests.cli.test_fit.Points",
            "--model.network={class_path: tests.cli.test_fit.Net}",
        ],
    ],
    ids=[
        "gradual",
        "lora",
        "accumulated",
        "by epochs",
        "rigl",
        "rigl lora",
        "set",
        "movement",
        "epoch ends",
        "validation ends",
        "timed",
        "own data",
    ],
)
@pytest.mark.slow
def test_a_run_stopped_again_and_again_ends_the_same(fit, stop, flags):
    for moment in ("0.0", "0.5", "1.0", "1.1", "1.7", "2.0", "export"):
        stop(flags, moment)
    resumed, straight = fit(*flags), fit(*flags, name="straight")
    assert same_weights(resumed.weights, straight.weights)
    assert resumed.result["metrics"] == straight.result["metrics"]
    assert resumed.result["steps"] == straight.result["steps"]


def test_finished_stages_are_not_redone(fit, monkeypatch):
    flags = ["--pruning.method=SparseGPT", "--trainer.max_steps=0"]
    with monkeypatch.context() as patch:
        patch.setattr(Export, "write", lambda *_: signal.raise_signal(signal.SIGINT))
        before = fit(*flags, expect=1).result["seconds"]
    after = fit(*flags).result["seconds"]
    assert [after[stage] for stage in ("calibrate", "prune", "evaluate")] == [
        before[stage] for stage in ("calibrate", "prune", "evaluate")
    ]


@pytest.mark.slow
def test_a_truncated_checkpoint_gives_way_to_the_one_before(fit, stop):
    stop(GRADUAL, "0.7")
    newest = Path("out/checkpoints/epoch=0-step=7.ckpt")
    assert torch.load(newest, weights_only=True)["global_step"] == 7
    newest.write_bytes(newest.read_bytes()[:1000])
    resumed = fit(*GRADUAL)
    assert "is cut short" in resumed.err
    assert same_weights(resumed.weights, fit(*GRADUAL, name="straight").weights)
