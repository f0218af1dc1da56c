import json
import math
from pathlib import Path

import pytest
import torch
import yaml
from lightning.pytorch import LightningDataModule
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import prunelab
from prunelab.data.contents import spread_sample
from tests.support import block_matrices, labelled_loader, same_weights, sparsity_of, tiny_lm, zeros


@torch.no_grad()
def plain_perplexity(folder, text="test.txt"):
    network = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    windows = AutoTokenizer.from_pretrained(folder)(Path(text).read_text(), return_tensors="pt").input_ids.split(16, 1)
    total = sum(network(window, labels=window).loss.item() * (window.numel() - 1) for window in windows)
    return math.exp(total / sum(window.numel() - 1 for window in windows))


def test_a_run_reports_what_plain_transformers_finds_in_its_export(fit, model_folder):
    run = fit("--pruning.method=SparseGPT", "--trainer.max_steps=30")
    result, metrics = run.result, run.result["metrics"]
    assert (result["format_version"], result["status"], result["steps"]) == (1, "complete", 30)
    assert metrics["dense"]["perplexity"] == pytest.approx(plain_perplexity(model_folder), rel=1e-5)
    assert metrics["final"]["perplexity"] == pytest.approx(plain_perplexity("out/model"), rel=1e-5)
    assert metrics["final"]["perplexity"] < metrics["pruned"]["perplexity"]
    assert metrics["validation"]["count"] == 30
    counted = {name.removesuffix(".weight"): zeros(weight) for name, weight in block_matrices(run.weights).items()}
    assert {layer["name"]: layer["zeros"] for layer in result["layers"]} == counted
    assert result["sparsity"]["achieved"] == sparsity_of(run.weights) == 0.5
    assert result["sparsity"]["model"] == sum(map(zeros, run.weights.values())) / sum(
        map(torch.numel, run.weights.values())
    )
    assert all(result["seconds"][stage] > 0 for stage in ("calibrate", "prune", "finetune", "evaluate", "export"))
    assert result["protocol"]["tokens"] == {"train": 608, "test": 200, "validation": 32}
    assert (result["protocol"]["window"], result["protocol"]["stride"]) == (16, 16)
    assert result["export"]["bytes"]["safetensors"] == sum(file.stat().st_size for file in Path("out/model").iterdir())
    record = json.loads(Path("out/model/prunelab.json").read_text())["tensors"]
    assert {name: entry["zeros"] for name, entry in record.items()} == {n: zeros(w) for n, w in run.weights.items()}
    exported = prunelab.load("out")
    assert exported.lm_head.weight is exported.transformer.wte.weight
    for shown in (f"{metrics['final']['perplexity']:.2f}", "50.00%", "wasn't fine-tuned", "Peak memory", "On disk"):
        assert shown in run.out


def test_pruned_is_measured_right_after_the_last_pruning_step(fit):
    flags = ["--schedule.end_step=4", "--schedule.frequency=2", "--model.lr_schedule=ConstantRate"]
    ending, going_on = fit(*flags, name="a"), fit(*flags, "--trainer.max_steps=8", name="b")
    assert (
        going_on.result["metrics"]["pruned"] == ending.result["metrics"]["final"] != going_on.result["metrics"]["final"]
    )


@pytest.mark.parametrize(("flags", "dtype"), [([], torch.bfloat16), (["--export.dtype=float32"], torch.float32)])
def test_the_export_keeps_the_source_dtype_and_final_is_true_of_it(fit, save_lm, flags, dtype):
    source = save_lm(tiny_lm("llama").bfloat16())
    run = fit(f"--model.network={source}", "--pruning.method=SparseGPT", "--trainer.max_steps=0", *flags)
    assert {weight.dtype for weight in run.weights.values()} == {dtype}
    assert AutoModelForCausalLM.from_pretrained("out/model").dtype == dtype
    assert run.result["metrics"]["final"]["perplexity"] == pytest.approx(plain_perplexity("out/model"), rel=1e-6)


def test_what_is_exported_has_the_target_sparsity_even_if_validation_was_best_earlier(fit):
    stop = "{class_path: EarlyStopping, init_args: {monitor: validation/loss, patience: 1, min_delta: 9}}"
    flags = [
        "--schedule.end_step=8",
        "--schedule.frequency=1",
        "--trainer.max_steps=8",
        "--trainer.val_check_interval=1",
    ]
    run = fit(*flags, "--checkpoint.monitor=validation/loss", f"--trainer.callbacks+={stop}")
    assert run.result["steps"] == 2
    assert sparsity_of(run.weights) == 0.5


def test_an_unquoted_two_four_means_two_of_four(fit, config):
    config.write_text(config.read_text().replace("sparsity: 0.5", "pattern: 2:4"))
    run = fit("--model.finetune=LoRA", "--model.finetune.rank=2", "--pruning.exclude=None")
    assert all((weight.T.reshape(-1, 4).count_nonzero(1) == 2).all() for weight in block_matrices(run.weights).values())
    assert yaml.safe_load(Path("out/config.yaml").read_text())["pruning"]["pattern"] == "2:4"


def test_flags_alone_run_one_epoch_in_a_folder_named_after_the_config(config, command, model_folder):
    flags = [
        f"--model.network={model_folder}",
        "--data=TextData",
        "--data.train=train.txt",
        "--data.sequence_length=16",
    ]
    flags += ["--pruning.sparsity=0.5", "--trainer.logger=false", "--pruning.exclude=['*.c_fc', '*.c_attn']"]
    assert command("fit", *flags).status == 0
    assert "already complete" in command("fit", *flags, "--pruning.method=SparseGPT", "--data.num_workers=1").err
    (folder,) = Path("runs").iterdir()
    assert folder.name.startswith(f"{model_folder.name}-sparsegpt-")
    result = json.loads((folder / "result.json").read_text())
    assert (result["steps"], len(result["layers"])) == (5, 4)  # 36 windows in batches of 8


def test_the_saved_config_repeats_the_run(fit, command):
    flags = [
        "--pruning.method=Random",
        "--seed_everything=true",
        "--schedule.end_step=2",
        "--pruning.reconstruction=true",
    ]
    first = fit(*flags, "--model.optimizer=SGD", "--model.optimizer.momentum=0.9", "--model.distillation.weight=0.3")
    assert "already complete" in command("fit", "--config=out/config.yaml").err
    second = command("fit", "--config=out/config.yaml", "--output_dir=again")
    second.folder = Path("again")
    assert same_weights(first.weights, second.weights)


def test_a_long_declared_context_costs_nothing(fit, save_lm):
    network = tiny_lm("llama", max_position_embeddings=131_072)
    run = fit(f"--model.network={save_lm(network)}", "--pruning.method=Wanda", "--evaluate.stride=8")
    assert run.result["protocol"]["window"] == 16
    assert run.result["metrics"]["final"]["count"] == 199
    assert run.result["peak_memory_bytes"] < 131_072**2 // 4


def test_evaluation_can_be_limited_extended_or_switched_off(fit):
    metrics = fit("--evaluate.max_samples=3", "--evaluate.kl_divergence=true", name="a").result["metrics"]
    assert metrics["dense"]["count"] == 3 * 15
    assert metrics["pruned"]["kl_divergence"] > 0
    assert fit("--evaluate.enabled=false", name="b").result["metrics"] == {}


def test_sparsity_zero_is_a_dense_control(fit):
    run = fit("--pruning.sparsity=0", "--pruning.method=SparseGPT", "--trainer.max_steps=0")
    assert run.result["metrics"]["final"] == run.result["metrics"]["dense"]


def test_an_export_is_a_network_for_another_run(fit):
    first, second = fit(name="a"), fit("--model.network=a", "--pruning.sparsity=0.75", name="b")
    assert second.result["metrics"]["start"] == first.result["metrics"]["final"]
    assert second.result["metrics"]["dense"] == first.result["metrics"]["dense"]
    assert not any(second.weights[name][weight == 0].any() for name, weight in block_matrices(first.weights).items())


def test_validate_and_test_score_a_run_or_any_model(fit, command, model_folder):
    metrics = fit().result["metrics"]
    for args, name in [
        (["test", "out"], "final"),
        (["validate", "out"], "validation"),
        (["test", "--config=run.yaml", "--output_dir=out"], "final"),
        (["test", "--config=run.yaml"], "dense"),
        (["test", model_folder, "--data.test=test.txt", "--data.sequence_length=16"], "dense"),
    ]:
        assert f"{metrics[name]['loss']:.4f}" in command(*args).out, args


class Net(nn.Sequential):
    def __init__(self, width: int = 4):
        super().__init__(nn.Linear(8, width), nn.ReLU(), nn.Linear(width, 3))


class Points(LightningDataModule):
    def train_dataloader(self):
        return labelled_loader(shuffle=True)

    def test_dataloader(self):
        return labelled_loader()


def test_a_users_own_network_and_data_module_are_named_by_import_path(fit):
    network = f"{{class_path: {__name__}.Net, init_args: {{width: 12}}}}"
    run = fit(f"--model.network={network}", f"--data={__name__}.Points", "--evaluate.max_samples=20")
    loaded, (inputs, labels) = prunelab.load("out/model"), labelled_loader().dataset.tensors
    assert zeros(loaded[0].weight) == 48
    rows = spread_sample(len(inputs), 20)
    assert (
        run.result["metrics"]["final"]["accuracy"] == (loaded(inputs[rows]).argmax(1) == labels[rows]).sum().item() / 20
    )
    assert "no validation split" in run.out


class RawPoints(Points):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        return batch[0] * 4, batch[1]

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] + 1 + self.trainer.training, batch[1]


def test_a_data_modules_transfer_hooks_count_in_the_figures(fit, command):
    run = fit(f"--model.network={__name__}.Net", f"--data={__name__}.RawPoints")
    inputs, labels = labelled_loader().dataset.tensors
    loss = nn.functional.cross_entropy(prunelab.load("out/model")(inputs * 4 + 1), labels).item()
    assert run.result["metrics"]["final"]["loss"] == pytest.approx(loss)
    assert f"{run.result['metrics']['final']['loss']:.4f}" in command("test", "out").out


@pytest.mark.parametrize(("finetune", "warns"), [("Full", True), ("LoRA", False)])
def test_training_bfloat16_weights_is_warned_of(fit, finetune, warns):
    notes = fit("--model.dtype=bfloat16", f"--model.finetune={finetune}").result["notes"]
    assert any("train in bfloat16" in note for note in notes) == warns


@pytest.mark.parametrize("finetune", ["Adapter", "PrefixTuning", "PromptTuning"])
def test_additions_train_beside_float16_weights(fit, finetune):
    run = fit("--model.dtype=float16", f"--model.finetune={finetune}", "--model.learning_rate=1e-2")
    pruned, final = (run.result["metrics"][stage]["loss"] for stage in ("pruned", "final"))
    assert final != pruned
    assert final == pytest.approx(pruned, rel=0.2)


def test_divergence_is_measured_behind_a_prompt(fit, model_folder):
    flags = ["--model.finetune=PromptTuning", "--evaluate.kl_divergence=true", "--evaluate.max_samples=4"]
    figures = fit(*flags, "--model.distillation=true").result["metrics"]["final"]
    ids = AutoTokenizer.from_pretrained(model_folder)(Path("test.txt").read_text(), return_tensors="pt").input_ids
    dense, tuned = (prunelab.load(name)(ids[0, :64].view(4, 16)).logits[:, :-1] for name in (model_folder, "out"))
    each = (dense.softmax(-1) * (dense.log_softmax(-1) - tuned.log_softmax(-1))).sum(-1)
    assert figures["kl_divergence"] == pytest.approx(each.mean().item(), rel=1e-4)
