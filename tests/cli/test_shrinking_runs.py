"""Runs that shrink the network, and runs on classifiers."""

import json
import re
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import yaml
from PIL import Image
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, ConvNextImageProcessorPil

import prunelab
from tests.support import same_weights, sentences, tiny_classifier, tiny_lm, tiny_resnet, write_idx

STOPPABLE = ["--trainer.callbacks+=tests.runs.faults.Stop", "--checkpoint.every_n_train_steps=2"]


@pytest.fixture
def use_data(config):
    def use(class_path, **arguments):
        data = {"data": {"class_path": class_path, "init_args": arguments}}
        config.write_text(yaml.safe_dump(yaml.safe_load(config.read_text()) | data))

    return use


@pytest.fixture
def digits(use_data):
    """The class is how bright the image is."""
    random = np.random.default_rng(0)
    for name, count in (("train", 200), ("t10k", 40)):
        labels = random.integers(3, size=count)
        images = random.integers(40, size=(count, 8, 8)) + 100 * labels[:, None, None]
        write_idx(Path("digits"), name, images.astype(np.uint8), labels)
    use_data("ImageData", train="digits", batch_size=16)
    network = "{class_path: prunelab.ResidualCNN, init_args: {width: 8, classes: 3}}"
    return (
        [f"--model.network={network}", "--pruning.pattern=channels"],
        torch.tensor(images[:, None] / 255).float(),
        labels,
    )


def interrupted(fit, monkeypatch, flags):
    for moment in ("0.0", "0.3"):
        with monkeypatch.context() as patch:
            patch.setenv("STOP_AT", moment)
            fit(*flags, *STOPPABLE, name="stopped", expect=1)
    return fit(*flags, *STOPPABLE, name="stopped")


@pytest.mark.parametrize("pattern", ["neurons", "heads", "layers"])
@pytest.mark.parametrize("finetune", ["Full", "LoRA"])
@pytest.mark.slow
def test_a_shrunk_run_distils_resumes_and_feeds_another(fit, save_lm, monkeypatch, pattern, finetune):
    source = tiny_lm("llama", num_hidden_layers=4, num_attention_heads=4, num_key_value_heads=2)
    flags = [f"--model.network={save_lm(source)}", f"--pruning.pattern={pattern}", "--pruning.method=Minitron"]
    flags += [f"--model.finetune={finetune}", "--model.distillation.hidden_weight=1", "--evaluate.kl_divergence=true"]
    run = fit(*flags)
    left = AutoModelForCausalLM.from_pretrained("out/model").num_parameters() / source.num_parameters()
    assert run.result["sparsity"] == {"target": 0.5, "achieved": 0.5, "model": 1 - left, "unit": pattern}
    assert f"50.00% of the {pattern}" in run.out
    assert same_weights(interrupted(fit, monkeypatch, flags).weights, run.weights)
    again = fit("--model.network=out", name="again").result["metrics"]
    assert again["start"]["loss"] == run.result["metrics"]["final"]["loss"]
    assert again["dense"]["loss"] == run.result["metrics"]["dense"]["loss"]


def test_a_schedule_cannot_shrink(fit):
    assert "Leave the schedule out" in fit("--pruning.pattern=neurons", "--schedule.end_step=2", expect=2).err


@pytest.mark.slow
def test_a_cnn_loses_channels_resumes_and_runs_in_onnxruntime(fit, command, digits, monkeypatch):
    flags, images, labels = digits
    flags += ["--trainer.max_steps=60"]
    run = fit(*flags, "--export.formats=[packed, onnx]")
    accuracy = run.result["metrics"]["final"]["accuracy"]
    assert accuracy > 0.9
    (logits,) = onnxruntime.InferenceSession("out/model.onnx").run(None, {"pixel_values": images.numpy()})
    assert (logits.argmax(1) == labels).mean() == accuracy
    torch.testing.assert_close(prunelab.load("out/packed")(images), torch.from_numpy(logits))
    assert same_weights(interrupted(fit, monkeypatch, flags).weights, run.weights)
    assert fit(*flags, "--model.network=out/packed", name="again").result["metrics"]["start"]["accuracy"] == accuracy
    assert prunelab.load("again").head.in_features == 8
    assert f"{accuracy:.4f}" in command("test", "out").out
    assert "3x16" in command("inspect", "out/model.onnx").out
    assert "examples/s" in command("bench", "out/model.onnx", "again", "--rounds=2", "--batch_size=5").out


@pytest.mark.slow
def test_a_text_classifier_is_scored_by_accuracy_and_exported_later(fit, command, use_data, save_lm, tokenizer):
    rows = {
        name: [line[: 5 + 3 * (i % 7)] for i, line in enumerate(sentences(40, seed))] for seed, name in enumerate("ab")
    }
    for name, lines in rows.items():
        Path(f"{name}.csv").write_text("text,label\n" + "".join(f"{line},{int(line > 'k')}\n" for line in lines))
    use_data("TextClassificationData", train="a.csv", test="b.csv", sequence_length=16, batch_size=8)
    result = fit(f"--model.network={save_lm(tiny_classifier())}", "--pruning.method=SparseGPT").result
    network = AutoModelForSequenceClassification.from_pretrained("out/model")
    alone = torch.cat([network(**tokenizer(line, return_tensors="pt")).logits for line in rows["b"]]).detach()
    right = sum(int(scores.argmax()) == (line > "k") for scores, line in zip(alone, rows["b"], strict=True))
    assert result["metrics"]["final"]["accuracy"] == right / 40
    assert command("export", "out", "--formats", "onnx").status == 0
    padded = dict(tokenizer(rows["b"], padding=True, return_tensors="np"))
    (logits,) = onnxruntime.InferenceSession("out/model.onnx").run(None, padded)
    torch.testing.assert_close(torch.from_numpy(logits), alone, atol=1e-4, rtol=1e-4)
    stored = json.loads(Path("out/result.json").read_text())["export"]["bytes"]
    assert stored["onnx"] == Path("out/model.onnx").stat().st_size


def test_an_image_model_brings_its_processor_and_exports_it(fit, use_data, tmp_path):
    tiny_resnet().save_pretrained("resnet")
    ConvNextImageProcessorPil(size={"shortest_edge": 16}).save_pretrained("resnet")
    for index in range(40):
        Path(f"pets/{'cat' if index % 2 else 'dog'}").mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (20 + index, 20), (index, 0, 0)).save(f"pets/{'cat' if index % 2 else 'dog'}/{index}.png")
    use_data("ImageData", train="pets", batch_size=4)
    result = fit(f"--model.network={tmp_path / 'resnet'}", "--pruning.pattern=channels").result
    assert result["protocol"]["classes"] == {"cat": 0, "dog": 1}
    assert Path("out/model/preprocessor_config.json").exists()
    assert re.fullmatch(r"[0-9a-f]{64}", result["protocol"]["data_hashes"]["train"])
    assert prunelab.load("out").config.id2label == {0: "cat", 1: "dog"}


def test_data_that_does_not_suit_the_network_is_refused_up_front(fit, digits):
    assert "can't take the data's batches" in fit("--model.network={class_path: prunelab.LeNet}", expect=2).err
    assert not Path("out").exists()
    assert fit(*digits[0], "--model.dtype=bfloat16").result["export"]["dtype"] == "bfloat16"
