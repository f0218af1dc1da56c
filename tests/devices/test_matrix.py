"""Everything gives on a GPU what it gives on the CPU: on a pretend one here, and on a real one in `make test-gpu`."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader

import prunelab
from prunelab import ADMM, Reconstruction, Sensitivity, SparseGPT, prune
from tests.pruning.networks import NETWORKS
from tests.support import WORDS, sentences, snapshot, tiny_classifier, tiny_lm, tiny_resnet, write_idx, zeros

BEST = f"--config={Path(__file__).parents[2] / 'configs/best.yaml'}"
ONE_SHOT = "--trainer.max_steps=0"
TEXT = {
    **{name: f"{ONE_SHOT} --pruning.method={name}" for name in ("Magnitude", "Random", "Wanda", "SparseGPT", "ADMM")},
    **{name: f"{ONE_SHOT} --pruning.allocation={name}" for name in ("Global", "ERK", "OWL", "Sensitivity")},
    "PerLayer": f'{ONE_SHOT} --pruning.allocation=PerLayer --pruning.allocation.sparsities={{"*.q_proj":0.25}}',
    **{p: f"{ONE_SHOT} --pruning.method=SparseGPT --pruning.pattern={p}" for p in ("2:4", "block:2x2", "row")},
    "column": f"{ONE_SHOT} --pruning.method=Minitron --pruning.pattern=column",
    **{unit: f"--pruning.method=Minitron --pruning.pattern={unit}" for unit in ("neurons", "heads", "layers")},
    "best": f"{ONE_SHOT} {BEST}",
    "best 2:4": f"{ONE_SHOT} {BEST} --pruning.pattern=2:4",
    "best in bf16": f"{ONE_SHOT} {BEST} --pruning.calibration_precision=bf16",
    "best on a schedule": f"{BEST} --schedule.end_step=1 --model.finetune=LoRA",
    "learned": f"{ONE_SHOT} --pruning.method=SparseGPT --pruning.learn.tokens=700 --pruning.learn.sampled=0",
    "int4": f"{ONE_SHOT} --pruning.method=SparseGPT --pruning.quantize=int4",
    "shrink": f"{ONE_SHOT} {BEST} --shrink.parameters=0.9 --pruning.sparsity=null",
    "Full": "--trainer.gradient_clip_val=1 --model.gradient_checkpointing=true --evaluate.kl_divergence=true",
    **{name: f"--model.finetune={name}" for name in ("LoRA", "QLoRA", "Adapter", "PromptTuning")},
    "QLoRA in 8 bits": "--model.finetune=QLoRA --model.finetune.bits=8",
    "PrefixTuning": "--model.finetune=PrefixTuning --model.finetune.reparameterised=true",
    "BitFit": "--model.finetune=BitFit",
    "distillation": "--model.distillation.hidden_weight=1",
    "privacy": "--model.privacy.noise_multiplier=1e-6 --model.privacy.seed=1 --model.optimizer=SGD",
    "mixed precision": "--trainer.precision=bf16-mixed",
    "budget": "--budget.memory=30GB",
    "lottery": "--trainer.max_steps=-1 --pruning.sparsity=null --lottery.rounds=1 --lottery.round_steps=2 "
    "--lottery.controls=[reinitialised,random_mask]",
    "SNIP and RigL": "--pruning.method=SNIP --regrowth.frequency=1 --regrowth.end_step=2 --pruning.pattern=2:4",
    "SynFlow and SET": "--pruning.method=SynFlow --pruning.method.rounds=2 --pruning.allocation=Global "
    "--regrowth.criterion=random --regrowth.frequency=1 --regrowth.end_step=2",
    "Movement": "--pruning.method=Movement --schedule.end_step=1 --model.finetune=LoRA",
    "exports": f"{ONE_SHOT} --export.formats=[packed,gguf] --export.dtype=bfloat16",
}


def assert_same_as_on_the_cpu(fit, device, *flags):
    flags = ["--trainer.max_steps=2", "--pruning.calibration_samples=4", "--pruning.calibration_precision=fp32", *flags]
    expected = fit(*flags, name="cpu")
    with device.present() as pretence:
        found = fit(*flags, f"--trainer.accelerator={device.kind}")
    assert found.result["environment"]["hardware"]["device"] != "cpu"
    assert device.is_real or pretence.kernels.total() > 100
    assert found.result["sparsity"]["achieved"] == pytest.approx(expected.result["sparsity"]["achieved"], abs=2e-3)
    assert found.result["export"]["bytes"].keys() == expected.result["export"]["bytes"].keys()
    for stage, figures in expected.result["metrics"].items():
        assert found.result["metrics"][stage]["loss"] == pytest.approx(figures["loss"], rel=device.tolerance)
    return found


@pytest.fixture(scope="module")
def llama(tmp_path_factory, byte_tokenizer):
    folder = tmp_path_factory.mktemp("llama")
    tiny_lm("llama", vocab_size=len(byte_tokenizer), attention_bias=True).save_pretrained(folder)
    byte_tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize("name", TEXT)
@pytest.mark.slow
def test_a_language_model(fit, device, llama, name):
    assert_same_as_on_the_cpu(fit, device, f"--model.network={llama}", "--evaluate.max_samples=4", *TEXT[name].split())


@pytest.mark.slow
def test_a_text_classifier(fit, command, device, save_lm):
    network = save_lm(tiny_classifier(hidden_dropout_prob=0, attention_probs_dropout_prob=0))
    rows = (
        json.dumps({"text": text[: 3 * (2 + i % 8)], "label": int(text < WORDS[30])})
        for i, text in enumerate(sentences(80, 0))
    )
    Path("rows.jsonl").write_text("\n".join(rows))
    data = ["--data=TextClassificationData", "--data.train=rows.jsonl", "--data.test=null"]
    data += ["--pruning.calibration_samples=64"]  # fewer tokens than inputs would let rounding decide the fit
    run = assert_same_as_on_the_cpu(fit, device, BEST, f"--model.network={network}", *data)
    with device.present():
        assert f"{run.result['metrics']['final']['accuracy']:.4f}" in command("test", run.folder).out


@pytest.mark.parametrize(
    "flags", [[BEST], ["--pruning.pattern=channels", "--export.formats=[onnx]"]], ids=["best", "channels"]
)
@pytest.mark.slow
def test_an_image_classifier(fit, device, flags):
    tiny_resnet(num_channels=1).save_pretrained("resnet")
    write_idx(
        Path("digits"), "train", np.random.default_rng(0).integers(256, size=(80, 16, 16), dtype=np.uint8), [0, 1] * 40
    )
    data = ["--data=ImageData", "--data.train=digits", "--data.test=null"]
    assert_same_as_on_the_cpu(fit, device, "--model.network=resnet", "--model.learning_rate=1e-4", *data, *flags)


class Sums(LightningDataModule):
    def train_dataloader(self):
        inputs = torch.randn(32, 8, generator=torch.Generator().manual_seed(0))
        return DataLoader(list(zip(inputs, inputs.sum(1), strict=True)), batch_size=8)

    test_dataloader = train_dataloader


def test_a_regression(fit, device):
    network = '{"class_path": "prunelab.LeNet", "init_args": {"inputs": 8, "classes": 1}}'
    assert_same_as_on_the_cpu(fit, device, f"--model.network={network}", "--data=tests.devices.test_matrix.Sums")


@pytest.mark.slow
def test_a_run_resumes(fit, device, llama, monkeypatch):
    flags = [f"--model.network={llama}", f"--trainer.accelerator={device.kind}", "--model.finetune=LoRA"]
    flags += ["--trainer.callbacks+=tests.runs.faults.Stop", "--checkpoint.every_n_train_steps=1"]
    with device.present():
        fit(*flags, name="straight")
        with monkeypatch.context() as patch:
            patch.setenv("STOP_AT", "0.2")
            fit(*flags, expect=1)
        assert "Resuming" in fit(*flags).err
    torch.testing.assert_close(*(snapshot(prunelab.load(name)) for name in ("out", "straight")), atol=1e-3, rtol=0)


@pytest.mark.filterwarnings("ignore::prunelab.PrunelabWarning")
@pytest.mark.parametrize("recipe", ["SparseGPT", "best"])
@pytest.mark.parametrize("name", NETWORKS)
def test_every_kind_of_matrix(device, name, recipe):
    best = {
        "allocation": Sensitivity(),
        "dense_targets": True,
        "weigh_outputs": True,
        "reconstruction": Reconstruction(1),
    }
    options = {"method": ADMM(5), **best} if recipe == "best" else {"method": SparseGPT()}
    (expected, batches), (found, _) = NETWORKS[name](), NETWORKS[name]()
    options |= {"sparsity": 0.5, "calibration": batches, "calibration_precision": "fp32"}
    prune(expected, **options)
    with device.present():
        prune(found, **options, device=device.kind)
        assert all(weight.is_cpu for weight in found.parameters())
    own, other = (torch.cat([weight.detach().flatten() for weight in each.parameters()]) for each in (found, expected))
    assert zeros(own) == zeros(other)
    assert ((own == 0) != (other == 0)).float().mean() < device.tolerance
