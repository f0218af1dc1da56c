import re
from pathlib import Path

import pytest
import torch
import transformers

from prunelab import Full
from prunelab.evaluation.causal_lm import CausalLM
from prunelab.pruning.settings import PruningOptions
from prunelab.stages.base import Sections
from prunelab.stages.stage_list import StageList
from prunelab.training.budget import sensors
from prunelab.training.budget.estimate import Step, Workload
from prunelab.training.budget.tracing import peak_bytes
from tests.support import tiny_lm


def row(outcome, name):
    return re.search(rf"│ {name} +│ (.*?) *│", outcome.out)[1]


@pytest.fixture
def llama_70b(config):
    """Llama-2-70B's published shapes, and no weights."""
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "max_position_embeddings": 4096}
    transformers.LlamaConfig(num_attention_heads=64, num_key_value_heads=8, **sizes).save_pretrained("large")
    return "--model.network=./large"


def test_a_70b_model_is_estimated_from_its_config(config, command, llama_70b):
    flags = ["--model.finetune=QLoRA", "--model.finetune.targets=qv", "--model.dtype=bfloat16"]
    run = command("estimate", "--config", config, llama_70b, *flags)
    assert run.status == 0, run.err
    assert "Warning" not in run.err
    assert row(run, "Parameters") == "68,976,648,192"
    assert row(run, "Trainable") == f"{80 * 8 * (8192 + 8192 + 8192 + 1024):,}"
    assert row(run, "Weights") == "39.6 GB"  # 68.45 G at 4.5 bits, 0.52 G at 16, and the adapters at 32
    assert row(run, "Fits here").startswith("no")


@pytest.mark.slow
def test_no_text_is_needed_and_nothing_that_is_set_is_advised(command, llama_70b):
    flags = ["estimate", llama_70b, "--pruning.sparsity=0.5", "--data.batch_size=1", "--model.finetune=LoRA"]
    assert command(*flags).out.count("Use model.finetune=QLoRA, or set model.dtype=bfloat16.") == 1
    advice = command(*flags, "--model.dtype=bfloat16").out
    assert "Use model.finetune=QLoRA." in advice
    assert "model.dtype" not in advice


def test_fit_refuses_what_clearly_cannot_fit_before_it_looks_for_weights(fit, llama_70b):
    assert "Use model.finetune=LoRA or QLoRA" in fit(llama_70b, expect=2).err
    assert not Path("out").exists()


@pytest.mark.parametrize("method", ["Full", "LoRA", "PrefixTuning", "PromptTuning", "Adapter", "BitFit"])
@pytest.mark.slow
def test_the_trainable_parameters_are_those_of_the_run(config, command, fit, method):
    flags = [f"--model.finetune={method}", "--model.distillation.weight=0.5", "--trainer.max_steps=1"]
    run = command("estimate", "--config", config, *flags)
    assert "Warning" not in run.err
    assert row(run, "Trainable") == f"{fit(*flags).result['trainable_parameters']:,}"
    assert row(run, "Fits here").startswith("yes")


def test_a_network_and_data_of_ones_own_are_estimated(config, command):
    own = ["--data=tests.cli.test_fit.Points", "--model.network={class_path: tests.cli.test_fit.Net}"]
    assert row(command("estimate", "--config", config, *own), "Activations")


def test_live_bytes_are_counted_until_they_are_freed():
    def work():
        kept = torch.zeros(1000)
        for _ in range(3):
            (kept[:500] + 1).add_(1)

    assert peak_bytes(work) == 4 * 1500


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_the_traced_activations_of_a_deep_stack_are_those_of_a_real_step(kind):
    network, ids, task = tiny_lm(kind, num_hidden_layers=16).train(), torch.randint(64, (8, 64)), CausalLM()
    network.config.use_cache = False
    estimate = Workload(network, Full(), torch.optim.AdamW, ids, ids.device, 0).estimate(Step(8))
    real = peak_bytes(lambda: task.loss(*task.predict(network, ids)).backward())
    assert estimate.activations + estimate.gradients == pytest.approx(real, rel=0.05)
    assert estimate.optimizer == pytest.approx(2 * estimate.gradients, rel=1e-3)


def test_a_containers_limit_counts(tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text("3000000\n")
    (tmp_path / "memory.stat").write_text("anon 1000000\nfile 1500000\n")
    monkeypatch.setattr(sensors, "_CGROUPS", tmp_path)
    assert (sensors.total_memory(torch.device("cpu")), sensors.free_memory(torch.device("cpu"))) == (3e6, 2e6)


def test_a_large_vocabulary_counts_where_importance_is_measured():
    network, ids = tiny_lm("llama", vocab_size=50_000), torch.zeros(1, 2048, dtype=torch.long)
    plain, weighed = (
        Workload(
            network,
            Full(),
            torch.optim.AdamW,
            ids,
            ids.device,
            0,
            StageList(Sections(PruningOptions(sparsity=0.5, weigh_outputs=on)), None),
        ).estimate(None)
        for on in (False, True)
    )
    logits = 2048 * 50_000 * 4
    assert plain.on_device < logits < weighed.on_device / 2


def test_learning_is_counted_and_never_offloaded(config, command, fit, llama_70b):
    flags = [llama_70b, "--model.dtype=bfloat16", "--trainer.max_steps=0", "--pruning.learn.tokens=100000"]
    run = command("estimate", "--config", config, *flags)
    assert row(run, "Offload") == "none"
    assert row(run, "Recorded outputs") == "6.6 GB"  # 100,000 tokens, 8,192 channels, four outputs, 2 bytes
    # 138 GB of weights, and for 68.45 G of them a mask's byte and an fp32 copy; then records and activations.
    assert 138 + 5 * 68.45 + 6.6 < float(row(run, "Peak in Learn").removesuffix(" GB")) < 560
    assert "Leave pruning.learn out" in fit(*flags, expect=2).err


def test_the_estimate_says_what_it_leaves_out_of_learning_on_other_inputs(config, command):
    own = ["--data=tests.cli.test_fit.Points", "--model.network={class_path: tests.cli.test_fit.Net}"]
    run = command("estimate", "--config", config, *own, "--pruning.learn=true")
    assert row(run, "Peak in Learn")
    assert "only counted in full for text" in run.err


@pytest.mark.parametrize("work", ["--shrink.parameters=0.8", "--pruning.quantize=int4"])
def test_calibration_is_counted_when_a_run_only_shrinks_or_quantises(command, llama_70b, work):
    run = command("estimate", llama_70b, work, "--trainer.max_steps=0")
    assert float(row(run, "Calibration").removesuffix(" GB")) > 4 * 28672**2 / 1e9  # the widest Gram matrix
