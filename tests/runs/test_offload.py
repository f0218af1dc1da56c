"""A run gives the same model wherever its blocks wait, and a killed one keeps its finished blocks."""

import os
import resource
import shutil
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import prunelab
from prunelab import CausalLM, PrunelabWarning, SparseGPT
from prunelab.evaluation.scoring import score
from prunelab.export import to_packed
from prunelab.models.store import WeightStore
from prunelab.training.budget import sensors
from tests.devices.pretend import pretend
from tests.devices.test_matrix import BEST, ONE_SHOT, TEXT
from tests.support import same_weights, snapshot, tiny_lm, token_batches

DISK = "--model.offload=disk"
QUICK = ["--pruning.calibration_precision=fp32", "--data.batch_size=1", "--evaluate.max_samples=4"]


@pytest.fixture(scope="module")
def llama(tmp_path_factory, byte_tokenizer):
    """In 16 bits and in several shards, as large models come."""
    folder = tmp_path_factory.mktemp("llama")
    network = tiny_lm(
        "llama", vocab_size=len(byte_tokenizer), num_hidden_layers=4, attention_bias=True, tie_word_embeddings=True
    )
    network.bfloat16().save_pretrained(folder, max_shard_size="10kB")
    byte_tokenizer.save_pretrained(folder)
    return f"--model.network={folder}"


def exported(run):
    return run.result["export"]["sha256"]


def assert_same_run(found, expected, slower=False):
    assert exported(found) == exported(expected)
    notes = {note: layers for note, layers in found.result["notes"].items() if "which is slower" not in note}
    assert (notes, len(found.result["notes"])) == (expected.result["notes"], len(notes) + slower)
    for stage, figures in expected.result["metrics"].items():
        if stage != "gguf":  # scoring that file takes the whole model in memory
            assert found.result["metrics"][stage] == pytest.approx(figures, rel=1e-5)


NEVER_OFFLOADED = ("budget", "learned")  # pruning.learn refuses it
OFTEN = ["SparseGPT", "neurons"]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name not in OFTEN))
        for name in TEXT
        if name not in NEVER_OFFLOADED
    ],
)
def test_the_disk_gives_the_bytes_that_memory_does(fit, llama, name, monkeypatch):
    flags = [llama, *QUICK, "--trainer.max_steps=2", *TEXT[name].split()]
    expected = fit(*flags, name="memory")
    monkeypatch.setattr(to_packed, "_LARGEST_HELD", 0)
    found = fit(*flags, DISK)
    assert [run.result["environment"]["offload"] for run in (expected, found)] == ["none", "disk"]
    assert_same_run(found, expected, slower=name == "PrefixTuning")  # its blocks share a cache, so can't run ahead


@pytest.mark.parametrize(
    ("kind", "changes", "flags"),
    [
        ("gpt2", {}, ["--model.dtype=bfloat16"]),
        ("gemma2", {}, []),
        ("bloom", {}, ["--model.dtype=float32"]),
        ("mixtral", {"intermediate_size": 32, "num_key_value_heads": 1, "num_local_experts": 4}, []),
    ],
)
@pytest.mark.slow
def test_other_architectures_and_dtypes_do_too_and_the_source_is_untouched(fit, save_lm, kind, changes, flags):
    source = save_lm(tiny_lm(kind, **changes).half())
    before = {file: file.read_bytes() for file in source.iterdir()}
    flags = [f"--model.network={source}", *QUICK, ONE_SHOT, "--pruning.method=SparseGPT", *flags]
    assert_same_run(fit(*flags, DISK), fit(*flags, name="memory"))
    assert {file: file.read_bytes() for file in source.iterdir()} == before


@pytest.mark.slow
def test_an_export_is_scored_and_pruned_further_from_disk(fit, command, llama):
    fit(llama, ONE_SHOT, "--export.formats=[packed]", name="first")
    assert command("test", "first", DISK).out == command("test", "first").out != ""
    flags = [ONE_SHOT, "--model.network=first/packed", "--pruning.sparsity=0.75"]
    assert same_weights(fit(*flags, DISK).weights, fit(*flags, name="memory").weights)


def test_weights_that_are_not_in_safetensors_are_refused_for_disk_and_auto_keeps_them_in_memory(
    fit, model_folder, monkeypatch
):
    shutil.copytree(model_folder, "old", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(load_file(model_folder / "model.safetensors"), "old/pytorch_model.bin")
    assert "reads safetensors files, and old has none" in fit("--model.network=old", DISK, expect=2).err
    monkeypatch.setattr(sensors, "free_memory", lambda _: 0)
    assert fit("--model.network=old", ONE_SHOT).result["environment"]["offload"] == "none"


@pytest.fixture
def deep(save_lm):
    network = tiny_lm("llama", num_hidden_layers=24, hidden_size=64, intermediate_size=128)
    return f"--model.network={save_lm(network)}", sum(weight.nbytes for weight in network.parameters())


@pytest.mark.parametrize(
    ("offload", "recipe"),
    [("cpu", "--pruning.method=SparseGPT"), ("disk", BEST)],
    ids=["SparseGPT", "best"],
)
@pytest.mark.slow
def test_the_device_holds_no_more_of_a_deeper_model_and_gives_the_cpus_result(fit, save_lm, offload, recipe):
    peaks = []
    for depth in (2, 8):
        network = save_lm(tiny_lm("llama", num_hidden_layers=depth, hidden_size=64, intermediate_size=128))
        flags = [f"--model.network={network}", *QUICK, ONE_SHOT, recipe, "--pruning.calibration_samples=1"]
        with pretend("cuda") as gpu:
            found = fit(*flags, f"--model.offload={offload}", "--trainer.accelerator=cuda", name=f"depth-{depth}")
        peaks.append(gpu.peak)
    assert 4 * 64 * (3 * 64 + 3 * 128) < peaks[1] < 1.02 * peaks[0]  # the first is one block
    expected = fit(*flags, name="host").result["metrics"]
    assert found.result["metrics"]["final"]["loss"] == pytest.approx(expected["final"]["loss"], rel=1e-3)


def test_evaluation_fetches_each_block_twice_however_many_batches_there_are():
    network, batches = tiny_lm("llama", num_hidden_layers=8, hidden_size=128), token_batches(12, size=1, length=4)
    size = sum(weight.nbytes for weight in network.parameters())
    with pretend("cuda") as gpu:
        found = score(WeightStore(network, gpu.device, offload="cpu"), CausalLM(), batches)
    assert found == pytest.approx(score(WeightStore(network, torch.device("cpu")), CausalLM(), batches), rel=1e-6)
    assert 2 * size < gpu.bytes_in < 2.2 * size  # the rest is activations
    assert gpu.bytes_out < 0.2 * size


class EveryLayer(CausalLM):
    def predict_in_parts(self, network, batch):
        states = network(batch, output_hidden_states=True).hidden_states
        yield network.lm_head(sum(states)).flatten(0, 1), batch.flatten()


def test_a_task_that_reads_every_blocks_output_gets_them():
    network, batches = tiny_lm("llama", num_hidden_layers=3), token_batches()
    with pytest.warns(PrunelabWarning, match="again for each batch"):
        found = score(WeightStore(network, torch.device("cpu"), offload="disk"), EveryLayer(), batches)
    assert found == score(WeightStore(network, torch.device("cpu")), EveryLayer(), batches)


class ShiftsItself(CausalLM):
    def predict_in_parts(self, network, batch):
        yield network(batch[0][:, :-1]).logits.flatten(0, 1), batch[0][:, 1:].flatten()


class DrawsItsInputs(CausalLM):
    def predict_in_parts(self, network, batch):
        self.__dict__["calls"] = vars(self).get("calls", 0) + 1
        network(batch[0].roll(self.calls, 1))
        yield self.predict(network, batch)


@pytest.mark.filterwarnings("ignore::prunelab.PrunelabWarning")
@pytest.mark.parametrize("task", [CausalLM, ShiftsItself, DrawsItsInputs])
def test_the_blocks_run_ahead_on_what_the_task_gives_them(task):
    network = tiny_lm("llama", num_hidden_layers=3)
    batches = [
        (ids, (torch.arange(16) >= 3 * index).long().expand_as(ids)) for index, ids in enumerate(token_batches())
    ]
    found, expected = (
        score(WeightStore(network, torch.device("cpu"), offload=where), task(), batches) for where in ("disk", "none")
    )
    assert found == pytest.approx(expected, rel=1e-6)


@pytest.mark.slow
def test_auto_takes_the_fastest_that_fits_and_says_so(fit, deep, monkeypatch):
    network, size = deep
    with pretend("cuda", capacity=size // 2):
        run = fit(network, *QUICK, ONE_SHOT, "--trainer.accelerator=cuda", name="gpu")
    assert "model.offload is cpu" in run.err
    monkeypatch.setattr(sensors, "free_memory", lambda _: 0)
    run = fit(network, *QUICK, ONE_SHOT)
    assert ("model.offload is disk" in run.err, run.result["environment"]["offload"]) == (True, "disk")


class Mortal(SparseGPT):
    """Counts the layers that it solves, and is stopped at the one that the environment names."""

    solved = 0

    def solve(self, weight, inputs, quota):
        if str(Mortal.solved) == os.environ.get("STOP_AT_LAYER"):
            raise KeyboardInterrupt
        Mortal.solved += 1
        return super().solve(weight + 1e-3 * torch.rand(weight.shape), inputs, quota)


@pytest.fixture
def stopped(fit, llama, monkeypatch):
    """Stop a run in its third block, of seven layers each. Returns the flags, and the same run done in one go."""

    def stop(*extra):
        flags = [
            llama,
            *QUICK,
            ONE_SHOT,
            *extra,
            "--pruning.method=tests.runs.test_offload.Mortal",
            "--pruning.calibration_samples=1",
        ]
        straight, Mortal.solved = fit(*flags, name="straight"), 0
        with monkeypatch.context() as patch:
            patch.setenv("STOP_AT_LAYER", "17")
            fit(*flags, expect=1)
        Mortal.solved = 0
        return flags, straight

    return stop


@pytest.mark.parametrize(
    "extra", [[], [DISK, BEST], ["--model.dtype=bfloat16"]], ids=["plain", "best from disk", "16 bits"]
)
@pytest.mark.slow
def test_a_stopped_run_solves_only_the_blocks_that_are_left(fit, stopped, extra):
    flags, straight = stopped(*extra)
    assert_same_run(fit(*flags), straight)
    assert Mortal.solved == 2 * 7
    assert not Path("out/checkpoints/blocks").exists()


@pytest.mark.slow
def test_a_damaged_block_is_solved_again(fit, stopped):
    flags, straight = stopped()
    (first,) = Path("out").rglob("block-000.pt")
    first.write_bytes(first.read_bytes()[:-100])
    run = fit(*flags)
    assert (exported(run), Mortal.solved) == (exported(straight), 3 * 7)
    assert "block-000.pt is cut short" in run.err


@pytest.mark.slow
def test_a_run_that_was_stopped_while_exporting_resumes_from_disk(fit, llama, monkeypatch):
    flags = [llama, ONE_SHOT, DISK, "--pruning.method=SparseGPT", "--trainer.callbacks+=tests.runs.faults.Stop"]
    with monkeypatch.context() as patch:
        patch.setenv("STOP_AT", "export")
        fit(*flags, expect=1)
    assert_same_run(fit(*flags), fit(*flags, name="straight"))


def test_too_little_disk_is_refused_before_any_work(fit, llama, monkeypatch):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=100_000))
    assert "of disk, but" in fit(llama, DISK, expect=2).err
    assert not Path("out").exists()


def test_a_disk_that_fills_up_is_named(fit, llama):
    before, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**25, before[1]))
    try:
        run = fit(llama, DISK, expect=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)
    assert "The disk has no room for the offloaded tensors" in run.err


def test_a_module_of_ones_own_can_be_offloaded():
    network = tiny_lm("llama")
    expected = snapshot(network)
    assert same_weights(snapshot(prunelab.PrunableModule(network, offload="disk").network), expected)
