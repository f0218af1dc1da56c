"""prunelab export, inspect and bench."""

import re
from pathlib import Path

import pytest
import torch

from prunelab import prune
from prunelab.cli import bench
from prunelab.export.inspection import pattern_of
from tests.support import tiny_lm


def row(output, name):
    return next(line.split() for line in output.splitlines() if name in line)


def test_inspect_reads_runs_packed_exports_and_checkpoints(fit, command):
    fit("--pruning.pattern=2:4")
    assert "prunelab export out --formats packed" in fit("--pruning.pattern=2:4", "--export.formats=[packed]").err
    assert command("export", "out", "--formats=[packed]").status == 0
    checkpoint = next(Path("out/checkpoints").glob("*.ckpt"))
    for path, size in [
        ("out", "4.1"),
        (checkpoint, "4.1"),
        ("out/checkpoints/pruned.pt", "4.1"),
        ("out/packed", "2.2"),
    ]:
        output = command("inspect", path).out  # 1,024 floats, or half of them and 1,024 bits
        assert " ".join(row(output, "h.1.mlp.c_fc")[1:]) == f"16x64 float32 50.00% {size} kB 2:4 down the columns"
        assert row(output, "Total")[1] == f"{tiny_lm().num_parameters():,}"


@pytest.mark.parametrize("pattern", ["unstructured", "2:4", "4:8", "block:4x4", "block:1x8", "row", "column"])
def test_a_pattern_is_told_from_the_zeros(pattern):
    torch.manual_seed(0)
    layer = torch.nn.Linear(64, 48)
    assert pattern_of(layer.weight) == ""
    prune(layer, sparsity=0.5, pattern=pattern)
    assert pattern_of(layer.weight) == pattern


def test_bench_finds_the_shallower_model_faster(command, save_lm):
    deep, shallow = (save_lm(tiny_lm(num_hidden_layers=depth)) for depth in (24, 1))
    output = command("bench", deep, shallow, "--rounds=5", "--batch_size=2").out
    assert float(re.search(r"is ([\d.]+) times as fast", output)[1]) > 2
    _, latency, _, throughput, unit = row(output, str(deep))
    assert unit == "tokens/s"
    assert float(throughput.replace(",", "")) == pytest.approx(2 * 64 / float(latency) * 1000, rel=0.01)


def test_benchs_ratio_is_that_of_the_latencies_that_it_prints(command, model_folder, monkeypatch):
    """The median of these rounds' own ratios is 0.99."""
    seconds = iter([[1, 1, 0.300, 0.313, 0.400], [1, 1, 0.303, 0.309, 0.404]])
    monkeypatch.setattr(bench, "forward_timer", lambda *_: iter(next(seconds)).__next__)
    output = command("bench", model_folder, model_folder, "--rounds=3").out
    assert re.findall(r"([\d.]+) ms", output) == ["313.00", "309.00"]
    assert "is 1.01 times as fast" in output
    assert "neither is measurably faster" in output


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("inspect train.txt", "can't be read as weights"),
        ("inspect absent.ckpt", "no file"),
        ("inspect ./absent", "no such folder"),
        ("export absent --formats packed", "isn't a finished run"),
        ("export out --formats zip", "formats are"),
        ("export out --formats gguf", "needs a tokenizer that splits"),
        ("export out --formats onnx", "for classifiers"),
        ("export out --formats packed --gguf_type Q4_0", "doesn't have gguf"),
        ("bench out out --sequence_length=65", "can't take inputs"),
        ("bench out absent.onnx", "can't be opened"),
        ("bench out out --rounds=0", "--rounds is 0"),
    ],
)
def test_bad_input_gets_one_message(fit, command, args, message):
    fit("--trainer.max_steps=0")
    run = command(*args.split())
    assert run.status == 2
    assert message in run.err
    assert len(run.err.splitlines()) == 1


def test_a_format_that_does_not_suit_the_model_is_refused_before_pruning(fit):
    assert "needs a tokenizer that splits" in fit("--export.formats=[gguf]", expect=2).err
    assert not Path("out").exists()
