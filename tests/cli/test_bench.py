"""prunelab bench over several files, with test data."""

import csv
import math
import shutil
import subprocess
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional

from prunelab import load, save
from prunelab.bench import llama_cpp
from prunelab.bench.contender import Contender
from prunelab.bench.half_windows import HalfWindows, first_scored
from tests.support import BYTE_TEXT, sentences, tiny_classifier, tiny_lm

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "vocab_size": 320}
QUICK = ["--rounds=2", "--max_new_tokens=3", "--output=table.csv"]


@pytest.fixture
def dense(config, byte_tokenizer):
    tiny_lm("llama", **SIZES, initializer_range=0.1).save_pretrained("dense")
    byte_tokenizer.save_pretrained("dense")
    return ["--model.network=dense", "--trainer.max_steps=0", "--data.sequence_length=32"]


def table():
    with Path("table.csv").open() as file:
        return {row["model"]: row for row in csv.DictReader(file)}


@pytest.mark.parametrize(("tokens", "length"), [(300, 32), (20, 512), (97, 17), (2000, 64)])
def test_the_scored_halves_cover_the_text_once(byte_tokenizer, tokens, length):
    windows = HalfWindows.over(np.arange(1, tokens + 1), byte_tokenizer, length).windows()
    scored, start = windows[:, first_scored(windows) :].flatten().tolist(), min(tokens, length) // 2 + 2
    assert scored == list(range(start, start + len(scored)))
    assert tokens - scored[-1] < len(windows)
    assert windows.shape[1] <= length


def test_a_file_is_beaten_only_on_every_count():
    def file(**figures):
        return Contender("a", "a", figures={"bytes": 10, "perplexity": 5, "prompt_speed": 9} | figures)

    assert file(bytes=9).beats(file(), "perplexity")
    assert not file().beats(file(), "perplexity")
    assert not file(bytes=9, prompt_speed=8).beats(file(), "perplexity")
    assert not file(bytes=9, peak_memory=1).beats(file(), "perplexity")
    assert not file(bytes=9, kl_divergence=0.2).beats(file(kl_divergence=0.1), "perplexity")


@pytest.mark.slow
def test_without_llama_cpp_the_figures_are_those_of_the_run(fit, command, dense, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: None)
    run = fit(
        *dense, "--export.formats=[gguf]", "--export.gguf_type=Q4_0", "--evaluate.kl_divergence=true", name="=run"
    )
    outcome = command("bench", "=run", "=run/model.gguf", "--data.test=test.txt", *QUICK)
    assert outcome.status == 0, outcome.err
    rows, metrics = table(), run.result["metrics"]
    names = [str(Path("dense").absolute()), "'=run", "'=run/model.gguf", "control: dense Q8_0", "control: dense Q4_0"]
    assert list(rows) == names
    for name, stage in zip(names, ("dense", "final", "gguf"), strict=False):
        assert float(rows[name]["perplexity"]) == pytest.approx(metrics[stage]["perplexity"], rel=1e-4)
    assert float(rows["'=run"]["kl_divergence"]) == pytest.approx(metrics["final"]["kl_divergence"], rel=1e-4)
    assert int(rows["'=run/model.gguf"]["bytes"]) == Path("=run/model.gguf").stat().st_size
    assert min(float(rows["'=run"][key]) for key in ("prompt_speed", "generation_speed", "peak_memory")) > 0
    assert rows["'=run/model.gguf"]["prompt_speed"] == ""
    assert "beaten on every count" in outcome.out
    assert "weren't scored in llama.cpp" in outcome.out
    assert "compared only with each other: =run/model.gguf, control" in outcome.out
    assert Path("table.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.skipif(not (shutil.which("llama-perplexity") and shutil.which("llama-bench")), reason="needs llama.cpp")
@torch.no_grad()
def test_llama_cpp_finds_the_figures_that_torch_does_whatever_the_vocabulary(fit, command, dense, byte_tokenizer):
    fit(*dense, "--export.formats=[gguf]")
    flags = ["--pruning.pattern=vocabulary", "--pruning.sparsity=0.15", "--export.formats=[gguf]"]
    fit(*dense, *flags, name="cut")
    files = ["dense", "out", "out/model.gguf", "cut", "cut/model.gguf"]
    Path("other.txt").write_text(BYTE_TEXT)
    outcome = command("bench", *files, "--data.test=other.txt", "--no_controls", *QUICK)
    assert outcome.status == 0, outcome.err
    rows = table()
    for run in ("out", "cut"):
        ours, theirs = (float(rows[name]["bits_per_byte"]) for name in (run, f"{run}/model.gguf"))
        assert theirs == pytest.approx(ours, rel=2e-3)
    windows = HalfWindows.over(np.array(byte_tokenizer(BYTE_TEXT).input_ids), byte_tokenizer, 32).windows()
    halves = [
        load(name)(windows).logits[:, first_scored(windows) - 1 : -1].log_softmax(-1) for name in ("dense", "out")
    ]
    divergence = float(functional.kl_div(*halves[::-1], log_target=True, reduction="none").sum(-1).mean())
    for name in ("out", "out/model.gguf"):
        assert float(rows[name]["kl_divergence"]) == pytest.approx(divergence, rel=0.01)
    assert rows["cut/model.gguf"]["kl_divergence"] == ""
    assert min(float(rows["cut/model.gguf"][key]) for key in ("prompt_speed", "generation_speed", "peak_memory")) > 0
    assert "Bits a byte" in outcome.out


@pytest.mark.slow
def test_an_onnx_file_is_scored_in_onnxruntime(fit, command, save_lm):
    for name, seed in (("train.csv", 0), ("test.csv", 1)):
        rows = (f"{line},{index % 2}" for index, line in enumerate(sentences(40, seed)))
        Path(name).write_text("\n".join(["text,label", *rows]))
    data = ["--data=TextClassificationData", "--data.train=train.csv", "--data.test=test.csv"]
    network = save_lm(tiny_classifier(hidden_size=32))
    run = fit(f"--model.network={network}", *data, "--trainer.max_steps=0", "--export.formats=[onnx]")
    outcome = command("bench", "out/model.onnx", "--data.test=test.csv", "--rounds=2", "--output=table.csv")
    assert outcome.status == 0, outcome.err
    rows = table()
    assert [row["engine"] for row in rows.values()] == ["torch", "onnxruntime", "sparse runtime", "sparse runtime"]
    assert float(rows["out/model.onnx"]["loss"]) == pytest.approx(run.result["metrics"]["final"]["loss"], rel=1e-4)
    assert 0 < float(rows["control: dense int8"]["kl_divergence"]) < float(rows["control: dense int4"]["kl_divergence"])
    assert not math.isnan(float(rows["out/model.onnx"]["accuracy"]))


@pytest.fixture
def untimed(monkeypatch):
    """Timing starts a process for each file."""
    monkeypatch.setattr("prunelab.cli.bench_table.measure_speed", lambda *_: {})


def test_each_classifier_reads_the_labels_by_its_own_names(command, config, save_lm, untimed):
    rows = (f"{line},{'yes' if index % 4 else 'no'}" for index, line in enumerate(sentences(40, 1)))
    Path("test.csv").write_text("\n".join(["text,label", *rows]))
    network = tiny_classifier(hidden_size=32, id2label={0: "no", 1: "yes"})
    network.classifier.bias.data = torch.tensor([-2.0, 2.0])
    shutil.copytree(save_lm(network), "first")
    shutil.copytree("first", "swapped")
    for tensor in network.classifier.parameters():
        tensor.data = tensor.data.flip(0)
    network.config.id2label = {0: "yes", 1: "no"}
    network.save_pretrained("swapped")
    data = ["--data=TextClassificationData", "--data.test=test.csv"]
    outcome = command("bench", "first", "swapped", *data, "--no_controls", "--output=table.csv")
    assert outcome.status == 0, outcome.err
    first, swapped = table().values()
    assert float(first["accuracy"]) == float(swapped["accuracy"]) == 0.75
    assert swapped["kl_divergence"] == ""


def test_a_padded_vocabulary_has_no_divergence(command, dense, byte_tokenizer, untimed):
    tiny_lm("llama", **SIZES | {"vocab_size": 384}).save_pretrained("padded")
    byte_tokenizer.save_pretrained("padded")
    shutil.copy("padded/model.safetensors", "padded/consolidated.safetensors")
    data = ["--data.test=test.txt", "--data.sequence_length=32"]
    outcome = command("bench", "dense", "padded", *data, "--no_controls", "--output=table.csv")
    assert outcome.status == 0, outcome.err
    assert table()["padded"]["kl_divergence"] == ""
    assert int(table()["padded"]["bytes"]) == Path("padded/model.safetensors").stat().st_size


def test_a_runs_tokenizer_is_not_forced_on_a_model_that_has_its_own(fit, command, dense, tokenizer, untimed):
    tiny_lm("llama", **SIZES).save_pretrained("rival")
    tokenizer.save_pretrained("rival")
    fit(*dense, "--model.tokenizer=dense")
    outcome = command(
        "bench", "out", "out/model", "rival", "--data.test=test.txt", "--no_controls", "--output=table.csv"
    )
    assert outcome.status == 0, outcome.err
    assert list(table())[1:] == ["out", "rival"]
    assert table()["rival"]["kl_divergence"] == ""
    assert "Bits a byte" in outcome.out


@pytest.mark.slow
def test_a_gguf_files_padding_tokens_make_no_other_vocabulary(fit, command, dense, untimed, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: None)
    run = fit(*dense, "--evaluate.kl_divergence=true")
    save(load("dense"), "dense.gguf", "gguf")
    outcome = command("bench", "dense.gguf", "out", "--data.test=test.txt", "--no_controls", "--output=table.csv")
    assert outcome.status == 0, outcome.err
    expected = run.result["metrics"]["final"]["kl_divergence"]
    assert float(table()["out"]["kl_divergence"]) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(("hidden", "neurons", "controls"), [(48, 80, []), (32, 48, [", 18% left unrounded"] * 2)])
def test_a_control_says_what_could_not_be_rounded(command, config, byte_tokenizer, untimed, hidden, neurons, controls):
    sizes = {"hidden_size": hidden, "intermediate_size": neurons, "num_key_value_heads": 4}
    for part in (tiny_lm("llama", **SIZES | sizes), byte_tokenizer):
        part.save_pretrained("odd")
    flags = ["--data.test=test.txt", "--data.sequence_length=32", "--batch_size=2", "--output=table.csv"]
    assert command("bench", "odd", *flags).status == 0
    # Of a block's 4 * 32 * 32 + 3 * 32 * 48 weights, the last matrix's 32 * 48 have 48 inputs.
    assert [name[name.index(",") :] for name in list(table())[1:]] == controls


@pytest.mark.skipif(not shutil.which("llama-gguf-split"), reason="needs llama.cpp")
def test_a_path_with_a_comma_is_timed_and_a_part_of_a_file_is_refused(command, dense):
    save(load("dense"), "lr=1,s=5/a,b.gguf", "gguf")
    assert llama_cpp.time_file(Path("lr=1,s=5/a,b.gguf"), 8, 2, 2, torch.device("cpu"))["prompt_speed"] > 0
    split = ["llama-gguf-split", "--split-max-tensors", "9", "lr=1,s=5/a,b.gguf", "part"]
    subprocess.run(split, check=True, capture_output=True)
    outcome = command("bench", str(min(Path().glob("part-*"))))
    assert (outcome.status, "llama-gguf-split --merge" in outcome.err) == (2, True)


def test_the_plot_replaces_only_an_earlier_plot(command, dense, untimed):
    flags = ["dense", "--data.test=test.txt", "--data.sequence_length=32", "--no_controls", "--output=table.csv"]
    assert [command("bench", *flags).status for _ in range(2)] == [0, 0]
    Path("table.png").write_text("mine")
    assert "would replace table.png" in command("bench", *flags).err
    assert Path("table.png").read_text() == "mine"


def test_a_dense_model_that_has_changed_is_not_taken_for_the_runs(fit, command, dense):
    fit(*dense)
    tiny_lm("llama", **SIZES, initializer_range=0.2).save_pretrained("dense")
    outcome = command("bench", "out", "--data.test=test.txt")
    assert (outcome.status, "has changed" in outcome.err) == (2, True)


@pytest.mark.slow
def test_an_onnx_file_takes_the_ids_of_its_own_vocabulary(fit, command, config, byte_tokenizer, untimed):
    tokenizer = deepcopy(byte_tokenizer)
    tokenizer.pad_token = tokenizer.eos_token
    for part in (tiny_classifier(hidden_size=32, vocab_size=320, initializer_range=0.5), tokenizer):
        part.save_pretrained("dense")
    words = BYTE_TEXT.replace(",", " ").replace('"', " ").split()
    Path("test.csv").write_text("\n".join(["text,label", *(f"{word},{len(word) % 2}" for word in sorted(set(words)))]))
    Path("train.csv").write_text("\n".join(["text,label", *(f"{index},{index % 2}" for index in range(40))]))
    data = ["--data=TextClassificationData", "--data.train=train.csv", "--data.test=test.csv", "--trainer.max_steps=0"]
    cut = ["--pruning.pattern=vocabulary", "--pruning.sparsity=0.15"]
    fit("--model.network=dense", *data, *cut, "--export.formats=[onnx]")
    outcome = command("bench", "out", "out/model.onnx", "--data.test=test.csv", "--no_controls", "--output=table.csv")
    assert outcome.status == 0, outcome.err
    in_torch, in_onnx = (float(table()[name]["loss"]) for name in ("out", "out/model.onnx"))
    assert in_onnx == pytest.approx(in_torch, rel=1e-4)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("dense absent.gguf", "can't be opened"),
        ("dense dense --output=a.txt", "must be a .csv"),
        ("dense --output=a.png", "needs test data"),
        ("dense --no_controls", "Add --data.test"),
        ("dense --output=test.txt/a.csv", "is a file"),
        ("absent.gguf --dtype=float16", "run in torch"),
        ("dense --data.test=test.txt --evaluate.kl_divergence=false", "would do nothing"),
        ("dense --data.test=absent.txt --data.sequence_length=16", "absent.txt"),
        ("dense --data.test=test.txt --evaluate.tasks=[piqa]", "data.test alone"),
        ("dense --data.test=test.txt --model.revision=v2", "which model"),
        ("dense --output=a.csv --sequence_length=5000", "has room for"),
    ],
)
def test_refusals(command, dense, arguments, said):
    outcome = command("bench", *arguments.split())
    assert (outcome.status, said in outcome.err) == (2, True), outcome.err
