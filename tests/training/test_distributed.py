"""Real processes over gloo on loopback, against one process with the same effective batch."""

import socket
from pathlib import Path

import pytest
import torch

from prunelab.runs.history import read_history
from tests.processes import launched, outcome_of
from tests.support import block_matrices, same_weights, sentences, sparsity_of, tiny_lm

pytestmark = pytest.mark.slow

# No share is even: there are 37 windows to train on, 15 to calibrate on and 13 to test on.
COMMON = ["--trainer.max_steps=8", "--pruning.method=SparseGPT", "--pruning.calibration_samples=15"]
COMMON += ["--model.optimizer=SGD", "--model.optimizer.momentum=0.9", "--trainer.gradient_clip_val=1"]
COMMON += ["--data.sequence_length=16", "--trainer.callbacks+=tests.runs.faults.Stop"]
TWO = ["--data.batch_size=3", "--trainer.callbacks+=tests.training.probe.Probe"]
SYNFLOW = ["--pruning.method=SynFlow", "--pruning.method.rounds=2"]
GRADUAL = ["--schedule.end_step=4", "--schedule.frequency=2"]


@pytest.fixture
def flags(config, save_lm):
    Path("train.txt").write_text("\n".join(sentences(62, seed=0)))
    return [*COMMON, f"--model.network={save_lm(tiny_lm(attn_pdrop=0, resid_pdrop=0, embd_pdrop=0))}"]


@pytest.fixture
def start(config, repository):
    def run(*args, name="two", **options):
        return launched(repository, ["fit", f"--config={config}", f"--output_dir={name}", *args], **options)

    return run


def finished(process, expect=0, name="two"):
    return outcome_of(process, expect, name=name, timeout=600)


def assert_agree(two, one):
    ours, theirs = block_matrices(two.weights), block_matrices(one.weights)
    alike = torch.cat([((ours[name] == 0) == (theirs[name] == 0)).flatten() for name in theirs])
    assert alike.float().mean() >= 0.999
    assert sparsity_of(two.weights) == 0.5
    for stage, figures in one.result["metrics"].items():
        assert two.result["metrics"][stage] == pytest.approx(figures, rel=1e-5)
    histories = [read_history(run.folder / "history.jsonl") for run in (two, one)]
    for name in ("train/loss", "validation/loss"):
        assert histories[0][name] == pytest.approx(histories[1][name], rel=1e-5)
    assert same_weights(*(torch.load(f"rank{rank}.pt")["masks"] for rank in range(2)))


@pytest.mark.parametrize(
    ("strategy", "options"),
    [
        ("ddp", GRADUAL),
        ("ddp", ["--model.finetune=LoRA"]),
        ("fsdp2", ["--model.distillation.weight=0.5"]),
        ("fsdp2", [*GRADUAL, "--model.finetune=LoRA", "--model.gradient_checkpointing=true"]),
        ("ddp", ["--regrowth.frequency=2", "--pruning.method=SNIP"]),
        ("ddp", ["--regrowth.frequency=2", "--regrowth.criterion=random", *SYNFLOW]),
        ("ddp", [*GRADUAL, "--regrowth.frequency=3", "--pruning.method=Movement", "--model.finetune=LoRA"]),
        ("fsdp2", [*GRADUAL, "--regrowth.frequency=3", "--pruning.method=Movement"]),
    ],
    ids=[
        "ddp gradual",
        "ddp lora",
        "fsdp2 distilled",
        "fsdp2 gradual lora",
        "ddp snip rigl",
        "ddp synflow set",
        "ddp movement rigl lora",
        "fsdp2 movement rigl",
    ],
)
def test_two_processes_agree_with_one(fit, start, flags, strategy, options):
    two = finished(start(*flags, *TWO, *options, "--trainer.devices=2", f"--trainer.strategy={strategy}"))
    assert_agree(two, fit(*flags, *options, "--data.batch_size=6"))
    assert two.out.count("Sparsity") == 1
    held = torch.load("rank1.pt")
    assert held["own mask entries"] == 2 * 12 * 16**2 // (2 if strategy == "fsdp2" else 1)
    assert not any("masks" in name for name in held["broadcast"])


@pytest.mark.parametrize("method", ["Full", "LoRA"])
def test_from_disk_no_process_holds_more_than_its_shards(fit, start, flags, save_lm, method):
    network = tiny_lm(attn_pdrop=0, resid_pdrop=0, embd_pdrop=0).bfloat16()
    flags += [f"--model.network={save_lm(network)}", f"--model.finetune={method}", "--export.dtype=float32"]
    flags += ["--pruning.method=Wanda"]
    sharded = [*flags, *TWO, "--trainer.devices=2", "--trainer.strategy=fsdp2", "--model.offload=disk"]
    finished(start(*sharded, SIGNAL_AT="0.2"), expect=1)
    assert_agree(finished(start(*sharded)), fit(*flags, "--data.batch_size=6"))
    assert [torch.load(f"whole{rank}.pt") for rank in range(2)] == [[0, 0], [0, 0]]


def test_two_torchrun_nodes_stop_resume_and_agree_with_one(fit, start, flags):
    def on_both_nodes(expect, **variables):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        launcher = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
        args = [*flags, *TWO, *GRADUAL, "--trainer.num_nodes=2", "--trainer.strategy=fsdp2"]
        nodes = [start(*args, launcher=[*launcher, f"--node-rank={rank}"], **variables) for rank in range(2)]
        return [finished(node, expect) for node in nodes][0]  # noqa: RUF015 - both are waited for

    assert "Saved step 3" in on_both_nodes(1, SIGNAL_AT="0.2").err
    two = on_both_nodes(0)
    assert "Resuming" in two.err
    assert_agree(two, fit(*flags, *GRADUAL, "--data.batch_size=6"))


@pytest.mark.parametrize("method", ["fp16", "{method: powersgd, rank: 2, start_step: 2}"])
def test_compressed_gradients_keep_the_zeros_and_stay_near_the_exact_ones(fit, start, flags, method):
    section = f"--compression={method}" if "{" in method else f"--compression.method={method}"
    two = finished(start(*flags, *TWO, section, "--trainer.devices=2"))
    one = fit(*flags, "--data.batch_size=6")
    assert torch.load("rank1.pt")["hooks"] == 1
    assert sparsity_of(two.weights) == 0.5
    assert not same_weights(two.weights, one.weights)
    losses = [run.result["metrics"]["final"]["loss"] for run in (two, one)]
    assert losses[0] == pytest.approx(losses[1], rel=0.01)


def test_processes_are_weighed_by_the_rows_of_a_users_own_task(fit, start, flags):
    own = [
        "--model.task=tests.training.test_rows.Echo",
        "--data=tests.training.test_rows.Uneven",
        "--trainer.max_steps=3",
    ]
    own += ["--pruning.method=Magnitude", flags[-1], "--model.optimizer=SGD"]
    one = fit(*own, "--data.batch_size=6")
    two = finished(start(*own, "--data.batch_size=3", "--trainer.devices=2"))
    torch.testing.assert_close(two.weights, one.weights)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_two_trainings_with_stages_between_agree_with_one_process(fit, start, flags, strategy):
    stages = ["--stages=[Train, Shrink, Prune, Train]", "--shrink.parameters=0.9", "--shrink.units=[neurons]"]
    flags = [*flags, *stages, "--trainer.max_steps=3"]
    process = start(*flags, *TWO, "--trainer.devices=2", f"--trainer.strategy={strategy}")
    one = fit(*flags, "--data.batch_size=6")
    assert_agree(finished(process), one)
