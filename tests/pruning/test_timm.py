"""timm's models. timm imports torchvision, so these run only where that suits the installed torch."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

from prunelab import load
from tests.test_docs import commands, examples

timm = pytest.importorskip("timm")
pytestmark = pytest.mark.filterwarnings("ignore::prunelab.PrunelabWarning")

CLASSES = ["cat", "dog", "eel"]
SMALL = {"input_size": (3, 32, 32), "test_input_size": (3, 32, 32), "crop_pct": 0.8, "mean": (0.1, 0.5, 0.9)}


def saved(architecture):
    torch.manual_seed(0)
    model = timm.create_model(architecture, num_classes=3, pretrained_cfg_overlay=SMALL)
    with torch.no_grad():
        for parameter in model.parameters():  # some begin as zeros
            parameter.add_(0.05 * torch.randn_like(parameter))
        for _ in range(30):
            model(torch.randn(8, 3, 32, 32))
    timm.models._hub.save_for_hf(model, "dense", {"label_names": CLASSES}, safe_serialization=True)
    return model.eval()


@pytest.fixture
def flags(config):
    generator = np.random.default_rng(0)
    for split, count in (("train", 24), ("test", 12)):
        for number in range(count):
            folder = Path("photos", split, CLASSES[number % 3])
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(generator.integers(256, size=(48, 56, 3), dtype=np.uint8)).save(folder / f"{number}.png")
    return [
        "--model.network=dense",
        "--data=ImageData",
        "--data.train=photos",
        "--data.test=null",
        "--data.batch_size=4",
    ]


def held_out(model):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    files = sorted(Path("photos/test").glob("*/*.png"))
    labels = torch.tensor([CLASSES.index(file.parent.name) for file in files])
    return torch.stack([transform(Image.open(file)) for file in files]), labels


def loss_of(logits, labels):
    return pytest.approx(float(torch.nn.functional.cross_entropy(torch.as_tensor(logits), labels)), rel=1e-4)


@pytest.mark.parametrize("architecture", ["test_resnet", "test_efficientnet", "test_convnext"])
def test_a_narrowed_model_reloads_serves_and_shrinks_again(fit, command, flags, architecture):
    dense = saved(architecture)
    images, labels = held_out(dense)
    shrink = ["--pruning.sparsity=null", "--shrink.macs=0.7", "--trainer.max_steps=0"]
    outcome = fit(*flags, *shrink, "--export.formats=[packed, onnx, onnx_int8]")
    metrics, macs, smaller = outcome.result["metrics"], outcome.result["macs"], load("out")
    with torch.no_grad():
        assert metrics["dense"]["loss"] == loss_of(dense(images), labels)
        assert metrics["final"]["loss"] == loss_of(smaller(images).logits, labels)
        assert metrics["final"]["loss"] == loss_of(load("out/packed")(images).logits, labels)
    assert macs["final"] <= 0.7 * macs["start"]
    assert list(smaller.config.id2label.values()) == CLASSES
    for stage, file in (("final", "model.onnx"), ("onnx_int8", "model_int8.onnx")):
        session = onnxruntime.InferenceSession(outcome.folder / file)
        logits = [session.run(["logits"], {"pixel_values": batch.numpy()})[0] for batch in images.split(4)]
        assert metrics[stage]["loss"] == loss_of(np.concatenate(logits), labels)
    again = fit(*flags, *shrink, "--model.network=out", "--trainer.max_steps=2", name="again").result
    assert again["metrics"]["start"]["loss"] == pytest.approx(metrics["final"]["loss"])
    assert again["macs"]["final"] <= 0.7 * macs["final"]


def test_masks_spare_the_classifier_and_the_export_opens_in_timm(fit, flags):
    images, labels = held_out(saved("test_resnet"))
    outcome = fit(*flags, "--trainer.max_steps=0")
    masked = timm.create_model("local-dir:out/model", pretrained=True).eval()
    assert masked.fc.weight.all()
    assert (masked.layer1[0].conv1.weight == 0).float().mean() == 0.5
    with torch.no_grad():
        assert outcome.result["metrics"]["final"]["loss"] == loss_of(masked(images), labels)


def test_the_guide_ends_with_a_file_that_serves(command, flags):
    saved("test_resnet")
    shutil.copytree("dense", "timm/resnet50.a1_in1k")
    Path("photos/test").rename("labelled")
    for file in list(Path("photos/train").glob("*/*")):
        shutil.copy(file.rename(Path("photos", file.name)), "photo.png")
    shutil.rmtree("photos/train")
    for args in commands("vision.md"):
        outcome = command(*args, *{"fit": ["--trainer.logger=false"], "bench": ["--no_controls"]}.get(args[0], []))
        assert outcome.status == 0, outcome.err
    exec(examples("vision.md", "python")[0], names := {})
    expected = load("runs/distilled")(names["pixels"]).logits.detach()
    np.testing.assert_allclose(names["logits"], expected, atol=1e-4)


def test_other_classes_get_a_new_classifier(fit, flags):
    saved("test_resnet")
    Path("photos/train/cat").rename("photos/train/ant")
    outcome = fit(*flags, "--model.labels=[]", "--trainer.max_steps=2")
    assert json.loads((outcome.folder / "model/config.json").read_text())["label_names"] == ["ant", *CLASSES]
    assert load("out").timm_model.fc.out_features == 4
