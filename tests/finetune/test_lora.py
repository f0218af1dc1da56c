import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils.data import DataLoader

from prunelab import (
    GradualScheduleCallback,
    InputError,
    LoRA,
    Magnitude,
    PrunableModule,
    PruningCallback,
    SparseGPT,
    prune,
)
from prunelab.pruning.masks import Masks
from tests.support import block_matrices, quiet_trainer, snapshot, sparsity_of, tiny_lm, token_batches


def loader():
    return DataLoader(torch.cat(token_batches()), batch_size=4)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@pytest.mark.parametrize("dropout", [0.0, 0.2])
def test_merging_keeps_the_zeros_and_the_adapters_logits(kind, dropout):
    module, ids = PrunableModule(tiny_lm(kind), finetune=LoRA(dropout=dropout), learning_rate=0.01), token_batches()[0]
    expected, adapted = tiny_lm(kind), []
    prune(expected, sparsity=0.8)
    look = LambdaCallback(on_train_end=lambda *_: adapted.append(module.eval()(ids).logits))
    quiet_trainer(PruningCallback(Magnitude(), 0.8), look, max_steps=4).fit(module, loader())
    torch.testing.assert_close(module.network(ids).logits, adapted[0])
    before, after = snapshot(expected), snapshot(module.network)
    assert after.keys() == before.keys()
    for name in before:
        assert torch.equal(after[name] == 0, before[name] == 0)
        assert torch.equal(after[name], before[name]) == (name not in block_matrices(before))
    assert all(parameter.requires_grad for parameter in module.parameters())


def test_the_layer_computes_weight_plus_mask_times_update():
    network = tiny_lm("llama")
    prune(network, sparsity=0.5)
    LoRA(rank=2, alpha=6, targets="*.up_proj").attach(network, Masks())
    layer, inputs = network.model.layers[0].mlp.up_proj, torch.randn(3, 16)
    a, b, weight = layer.lora_A.default.weight, layer.lora_B.default.weight, layer.base_layer.weight
    torch.nn.init.normal_(b)
    torch.testing.assert_close(layer(inputs), inputs @ (weight + (weight != 0) * (b @ a) * 3).T)
    assert sum(parameter.numel() for parameter in network.parameters() if parameter.requires_grad) == 2 * 2 * (16 + 32)


def test_a_schedule_ranks_the_merged_weight():
    module, merged = PrunableModule(tiny_lm("llama"), finetune=LoRA(), learning_rate=0.05), []

    def look(*args):
        layer = module.network.model.layers[0].mlp.up_proj
        merged.append((layer.base_layer.weight + 2 * layer.lora_B.default.weight @ layer.lora_A.default.weight).abs())

    callbacks = LambdaCallback(on_train_batch_end=look), GradualScheduleCallback(start_step=3, end_step=3)
    quiet_trainer(*callbacks, PruningCallback(sparsity=0.5), max_steps=3).fit(module, loader())
    assert torch.equal(module.network.model.layers[0].mlp.up_proj.weight == 0, merged[-1] <= merged[-1].median())


@pytest.mark.parametrize("options", [{}, {"dense_targets": True, "weigh_outputs": True, "reconstruction": True}])
def test_a_calibrating_schedule_works_through_the_adapters(options):
    module = PrunableModule(tiny_lm(), finetune=LoRA(), learning_rate=0.01, gradient_checkpointing=True)
    pruning = PruningCallback(SparseGPT(), 0.75, calibration_samples=16, **options)
    quiet_trainer(pruning, GradualScheduleCallback(end_step=4, frequency=2), max_steps=6).fit(module, loader())
    assert sparsity_of(module.network.state_dict()) == 0.75


def test_targets_that_match_nothing_are_refused():
    with pytest.raises(InputError, match=r"model\.finetune\.targets has 'q_proj'"):
        PrunableModule(tiny_lm(), finetune=LoRA(targets=["q_proj"]))
