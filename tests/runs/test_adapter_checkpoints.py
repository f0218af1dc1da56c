"""Under an adapter, a run's checkpoints hold only what trains."""

from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from torch.utils.data import DataLoader

from prunelab import InputError, LoRA, PrunableModule, load
from tests.support import quiet_trainer, same_weights, tiny_lm, token_batches

LORA = "--model.finetune=LoRA"
STOPS = ["--trainer.callbacks+=tests.runs.faults.Stop", "--checkpoint.every_n_train_steps=1"]


def last_checkpoint():
    return max(Path("out/checkpoints").glob("*.ckpt"))


def stop(fit, monkeypatch, *flags):
    with monkeypatch.context() as patch:
        patch.setenv("STOP_AT", "0.2")
        fit(*flags, expect=1)


@pytest.mark.parametrize("method", ["LoRA", "QLoRA", "Adapter"])
@pytest.mark.slow
def test_the_file_is_the_adapters_and_adams_two_moments(fit, save_lm, method):
    network = save_lm(tiny_lm("llama", hidden_size=512, intermediate_size=1024))
    run = fit(f"--model.network={network}", f"--model.finetune={method}", "--trainer.max_steps=1")
    assert 1 < last_checkpoint().stat().st_size / (3 * 4 * run.result["trainable_parameters"]) < 1.2


@pytest.mark.slow
def test_a_run_whose_pruned_model_was_deleted_prunes_again_and_says_so(fit, monkeypatch):
    flags = [LORA, "--pruning.method=SparseGPT", *STOPS]
    stop(fit, monkeypatch, *flags)
    Path("out/checkpoints/pruned.pt").unlink()
    run = fit(*flags)
    assert "pruned again" in run.err
    assert same_weights(run.weights, fit(*flags, name="straight").weights)


@pytest.mark.slow
def test_a_moved_run_resumes(fit, monkeypatch):
    stop(fit, monkeypatch, LORA, *STOPS)
    Path("out").rename("moved")
    run = fit(LORA, *STOPS, name="moved")
    assert "pruned again" not in run.err
    assert same_weights(run.weights, fit(LORA, *STOPS, name="straight").weights)


class Meddler(Callback):
    def on_train_batch_end(self, trainer, module, *_):
        module.network.transformer.ln_f.weight.mul_(0.9)


@pytest.mark.slow
def test_frozen_weights_that_something_changes_are_saved(fit, monkeypatch):
    flags = [LORA, *STOPS, "--trainer.callbacks+=tests.runs.test_adapter_checkpoints.Meddler"]
    stop(fit, monkeypatch, *flags)
    assert same_weights(fit(*flags).weights, fit(*flags, name="straight").weights)


def test_lightning_loads_such_a_checkpoint_whole(fit, model_folder):
    fit(LORA)
    options = {"network": str(model_folder), "finetune": LoRA()}
    module, (ids,) = PrunableModule.load_from_checkpoint(last_checkpoint(), **options).eval(), token_batches(1)
    torch.testing.assert_close(module(ids).logits, load("out")(ids).logits)
    Path("out/checkpoints/pruned.pt").unlink()
    with pytest.raises(InputError, match="holds only what trained"):
        PrunableModule.load_from_checkpoint(last_checkpoint(), **options)


def test_a_checkpoint_never_takes_another_runs_weights(fit, command, model_folder):
    fit(LORA)
    checkpoint = Path("old/checkpoints", last_checkpoint().name)
    Path("out").rename("old")
    fit(LORA, "--pruning.sparsity=0.75")
    options = {"network": str(model_folder), "finetune": LoRA()}
    with pytest.raises(InputError, match="another run's"):
        PrunableModule.load_from_checkpoint(checkpoint, **options)
    module, batches = PrunableModule(**options), token_batches(1)
    quiet_trainer().test(module, DataLoader(batches, batch_size=None), ckpt_path=checkpoint, verbose=False)
    torch.testing.assert_close(module.eval()(batches[0]).logits, load("old")(batches[0]).logits)
    assert "50.00%" in command("inspect", checkpoint).out


class Weigher(Callback):
    held = None

    def on_train_batch_end(self, trainer, module, *_):
        frozen = [weight for name, weight in module.named_parameters() if name.endswith("base_layer.weight")]
        Weigher.held = {weight.dtype for weight in frozen}


WEIGHED = [LORA, "--trainer.callbacks+=tests.runs.test_adapter_checkpoints.Weigher"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@pytest.mark.slow
def test_frozen_weights_stay_in_16_bits_and_train_as_in_32(fit, save_lm, kind, dtype):
    flags = [f"--model.network={save_lm(tiny_lm(kind).to(dtype))}", *WEIGHED, "--export.dtype=float32"]
    narrow = fit(*flags)
    assert Weigher.held == {dtype}
    wide = fit(*flags, "--model.dtype=float32", name="wide")
    assert Weigher.held == {torch.float32}
    assert same_weights(narrow.weights, wide.weights)  # Magnitude changes no survivor, so nothing was rounded


@pytest.mark.parametrize("extra", ["--model.offload=none", "--model.offload=disk", "--schedule.end_step=2"])
@pytest.mark.slow
def test_such_a_run_resumes_to_the_same_bits(fit, save_lm, monkeypatch, extra):
    flags = [f"--model.network={save_lm(tiny_lm().bfloat16())}", *WEIGHED, *STOPS, "--pruning.method=SparseGPT", extra]
    stop(fit, monkeypatch, *flags)
    resumed = fit(*flags)
    assert Weigher.held == {torch.float32 if "schedule" in extra else torch.bfloat16}  # a schedule rewrites them
    assert same_weights(resumed.weights, fit(*flags, name="straight").weights)
