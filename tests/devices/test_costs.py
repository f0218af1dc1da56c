"""What a GPU has to hold, and what crosses the bus."""

import pytest
import torch

from experiments.gpu.run import measure
from prunelab import ADMM, Magnitude, PrunelabWarning, SparseGPT, prune
from prunelab.study.workers import gpu_shares
from tests.devices.pretend import pretend
from tests.devices.test_matrix import BEST
from tests.support import same_weights, snapshot, tiny_lm, token_batches


def deep_llama():
    return tiny_lm("llama", num_hidden_layers=12, hidden_size=32, intermediate_size=128)


def weight_bytes(network):
    return sum(weight.nbytes for weight in network.parameters())


def weighed(batches, kind="cuda", **options):
    network, calibration = deep_llama(), token_batches(batches, size=1, length=4)
    with pretend(kind, **options) as gpu:
        prune(
            network,
            Magnitude(),
            sparsity=0.5,
            calibration=calibration,
            weigh_outputs=True,
            calibration_precision="fp32",
            device=kind,
        )
    return network, gpu


@pytest.mark.slow
def test_more_batches_move_neither_weights_nor_moments_again():
    (network, few), (_, many) = weighed(2), weighed(6)
    assert many.bytes_in + many.bytes_out - few.bytes_in - few.bytes_out < weight_bytes(network) / 20


@pytest.mark.parametrize("kind", ["cuda", "mps"])
@pytest.mark.slow
def test_blocks_take_turns_on_a_device_that_cannot_hold_the_model(kind):
    expected, _ = weighed(2, kind)
    with pytest.warns(PrunelabWarning, match="one at a time"):
        network, _ = weighed(2, kind, capacity=weight_bytes(expected) * 2 // 3)
    assert same_weights(snapshot(network), snapshot(expected))


@pytest.mark.parametrize("method", [SparseGPT(), ADMM(5)], ids=["SparseGPT", "ADMM"])
@pytest.mark.slow
def test_a_method_holds_a_block_at_a_time_and_never_selects_with_kthvalue(method):
    network = tiny_lm("llama", num_hidden_layers=16, hidden_size=32)
    with pretend("cuda") as gpu:
        prune(network, method, 0.5, calibration=token_batches(2, size=1), device="cuda")
    assert gpu.peak < weight_bytes(network) / 2
    assert gpu.kernels["topk"] > 0 == gpu.kernels["kthvalue"]


@pytest.mark.parametrize(("flags", "stage"), [([], "evaluating"), (["--evaluate.enabled=false"], "fine-tuning")])
def test_running_out_of_memory_names_the_stage_and_a_setting(fit, flags, stage):
    with pretend("mps", capacity=130_000):
        run = fit("--trainer.accelerator=mps", "--data.batch_size=32", "--data.sequence_length=32", *flags, expect=1)
    assert f"Memory ran out while {stage}. Lower data.batch_size" in run.err
    assert run.result["status"] == "failed"


def test_the_estimate_counts_calibration_and_the_moments(command, config):
    with pretend("cuda"):
        flags = ["estimate", f"--config={config}", "--trainer.accelerator=cuda", "--trainer.max_steps=0"]
        plain, best = command(*flags).out, command(*flags, BEST).out
    # Two blocks of width 16: moments of 48² for q, k and v, 16² for two layers and the block, and 64 for one layer.
    # Rotating adds 16² for each of a block's four sides on the stream, and for their inverses.
    assert f"{4 * 2 * (48**2 + 3 * 16**2 + 64 + 8 * 16**2) / 1000:.1f} kB" in next(
        line for line in best.splitlines() if "moments" in line
    )
    needs = [next(line for line in out.splitlines() if "Peak on the cuda" in line).split()[-3] for out in (plain, best)]
    assert float(needs[1]) > 2 * float(needs[0])


@pytest.mark.parametrize(
    ("visible", "workers", "devices", "expected"),
    [
        (None, 3, 1, ["0", "1", "2"]),
        ("7,5,3,1", 5, 1, ["7", "5", "3", "1", "7"]),
        (None, 2, 2, ["0,1", "2,3"]),
        (None, 2, "auto", [None] * 2),
    ],
)
def test_each_worker_of_a_sweep_has_gpus_of_its_own(monkeypatch, visible, workers, devices, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "")
    assert [each.get("CUDA_VISIBLE_DEVICES") for each in gpu_shares(workers, devices)] == expected


@pytest.mark.slow
def test_the_timing_of_make_test_gpu_runs():
    with pretend("cuda") as gpu:
        lines = measure(gpu.device, width=32, blocks=2, windows=8, length=16)
    assert [line.partition(":")[0] for line in lines if "sparsity 0.5000" in line] == ["SparseGPT", "best.yaml"]
