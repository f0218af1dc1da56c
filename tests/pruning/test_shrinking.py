"""The patterns neurons, heads and layers."""

from copy import deepcopy

import pytest
import torch

from prunelab import ERK, InputError, Magnitude, Minitron, PrunelabWarning, Wanda, prune
from tests.support import mlp, same_weights, snapshot, tiny_classifier, tiny_lm, token_batches

DEEP = {"num_hidden_layers": 4}
GROUPED = DEEP | {"hidden_size": 24, "num_attention_heads": 6, "num_key_value_heads": 2}
IDS = token_batches(seed=1)[0]
EXACT = {"calibration": token_batches(16), "calibration_precision": "fp32"}


def build(kind):
    if kind in ("bert", "distilbert", "roberta", "xlm-roberta", "electra"):
        return tiny_classifier(kind, **DEEP)
    wide = {"intermediate_size": 32, "head_dim": 4} | GROUPED
    return tiny_lm(kind, **DEEP if kind == "gpt2" else wide)


def reloaded(network, folder):
    network.save_pretrained(folder)
    loaded, info = type(network).from_pretrained(folder, output_loading_info=True)
    assert not any(info.values())
    return loaded


LLAMAS = ["llama", "mistral", "qwen2", "qwen3", "gemma"]
OTHERS = ["gpt2", "bert", "distilbert", "roberta", "xlm-roberta", "electra"]
CASES = [(kind, pattern) for kind in LLAMAS + OTHERS for pattern in ("neurons", "layers")]
CASES += [(kind, "heads") for kind in LLAMAS]


@pytest.mark.parametrize("method", [Magnitude(), Minitron()], ids=repr)
@pytest.mark.parametrize(("kind", "pattern"), CASES)
@torch.no_grad()
@pytest.mark.slow
def test_a_shrunk_model_is_smaller_and_opens_with_plain_transformers(kind, pattern, method, tmp_path):
    network = build(kind)
    before = network.num_parameters()
    report = prune(network, method, 0.5, pattern=pattern, calibration=token_batches(8))
    loaded = reloaded(network, tmp_path)
    assert report.sparsity == 0.5
    assert report.model_sparsity == 1 - loaded.num_parameters() / before > 0
    torch.testing.assert_close(loaded(IDS).logits, network(IDS).logits)
    if loaded.can_generate():
        cached, plain = (network.generate(IDS[:1], max_new_tokens=6, use_cache=cache) for cache in (True, False))
        assert torch.equal(cached, plain)
        assert torch.equal(loaded.generate(IDS[:1], max_new_tokens=6), plain)


def surviving(before, after):
    """Which rows of a matrix are still there."""
    return (before[:, None] == after[None]).all(2).any(1)


@pytest.mark.parametrize("method", [Magnitude(), Minitron()], ids=repr)
@pytest.mark.parametrize(
    ("kind", "pattern", "sparsity", "feeder", "reader"),
    [
        ("llama", "neurons", 0.25, "model.layers.{}.mlp.up_proj", "model.layers.{}.mlp.down_proj"),
        ("llama", "heads", 1 / 3, "model.layers.{}.self_attn.q_proj", "model.layers.{}.self_attn.o_proj"),
        ("qwen2", "heads", 0.5, "model.layers.{}.self_attn.q_proj", "model.layers.{}.self_attn.o_proj"),
        ("gpt2", "neurons", 0.5, "transformer.h.{}.mlp.c_fc", "transformer.h.{}.mlp.c_proj"),
        ("bert", "neurons", 0.5, "bert.encoder.layer.{}.intermediate.dense", "bert.encoder.layer.{}.output.dense"),
    ],
)
@torch.no_grad()
def test_slicing_gives_the_function_of_zeroing(kind, pattern, sparsity, feeder, reader, method):
    def matrix(network, name):
        return network.get_submodule(name).weight.T if kind == "gpt2" else network.get_submodule(name).weight

    zeroed = build(kind)
    sliced = deepcopy(zeroed)
    prune(sliced, method, sparsity, pattern=pattern, refit=False, **EXACT)
    for block in range(4):
        stays = surviving(*(matrix(network, feeder.format(block)) for network in (zeroed, sliced)))
        assert stays.float().mean() == pytest.approx(1 - sparsity)
        matrix(zeroed, reader.format(block))[:, ~stays] = 0
    torch.testing.assert_close(sliced(IDS).logits, zeroed(IDS).logits)


@pytest.mark.parametrize("method", [Magnitude(), Minitron()], ids=repr)
@torch.no_grad()
def test_the_layer_that_does_nothing_is_the_one_to_go(method):
    network = build("llama")
    for writer in (network.model.layers[1].mlp.down_proj, network.model.layers[1].self_attn.o_proj):
        writer.weight.zero_()
    expected = network(IDS).logits
    prune(network, method, 0.25, pattern="layers", **EXACT)
    assert network.config.num_hidden_layers == 3
    torch.testing.assert_close(network(IDS).logits, expected)


@torch.no_grad()
def test_minitron_ranks_by_activation_and_magnitude_by_weight():
    dense = build("gpt2")
    layer = dense.transformer.h[0].mlp.c_fc
    layer.weight[:, :16] *= 5
    layer.bias[:16] = -100  # large weights, but the neurons never fire
    for method, left in ((Magnitude(), 16), (Minitron(), 0)):
        network = deepcopy(dense)
        prune(network, method, 0.25, pattern="neurons", **EXACT)
        assert (network.transformer.h[0].mlp.c_fc.bias == -100).sum() == left


@pytest.mark.parametrize(("kind", "pattern"), [case for case in CASES if case[0] in ("llama", "gpt2", "bert")])
@torch.no_grad()
def test_the_refit_beats_slicing_alone_on_held_out_inputs(kind, pattern):
    errors = []
    for refit in (True, False):
        network = build(kind)
        first = next(block for block in network.modules() if isinstance(block, torch.nn.ModuleList))[0]
        for weight in (weight for weight in first.parameters() if weight.ndim == 2):
            weight *= 0.8  # so that the layer to go is one that others follow
        dense = network.base_model(IDS)[0]
        prune(network, Magnitude(), 0.5 if pattern == "heads" else 0.25, pattern=pattern, refit=refit, **EXACT)
        errors.append((network.base_model(IDS)[0] - dense).norm())
    assert errors[0] < errors[1]


def test_a_head_count_that_the_config_cannot_express_is_rounded_and_said_so(tmp_path):
    network = tiny_lm("llama", hidden_size=36, num_attention_heads=9, num_key_value_heads=3)
    with pytest.warns(PrunelabWarning, match="rounded to 0.333"):  # 7 and 8 don't divide 36
        prune(network, sparsity=0.25, pattern="heads", refit=False)
    config = reloaded(network, tmp_path).config
    assert (config.num_attention_heads, config.num_key_value_heads, config.head_dim) == (6, 3, 4)


def test_earlier_zeros_survive_the_refit():
    network = build("llama")
    prune(network, pattern="2:4")
    prune(network, Minitron(), 0.25, pattern="layers", **EXACT)
    assert all(2 * w.count_nonzero() == w.numel() for w in network.model.layers.parameters() if w.ndim == 2)


@pytest.mark.parametrize(
    ("network", "options", "message"),
    [
        (tiny_lm, {"pattern": "heads"}, "ties the number of heads"),
        (tiny_classifier, {"pattern": "heads"}, "ties the number of heads"),
        (tiny_lm, {"pattern": "hidden"}, "has no RMSNorm"),
        (tiny_lm, {"pattern": "experts"}, "isn't a mixture"),
        (mlp, {"pattern": "layers"}, "is a Sequential"),
        (tiny_lm, {"pattern": "channels"}, "use neurons"),
        (tiny_lm, {"pattern": "layers", "sparsity": 0.1}, "removing none"),
        (tiny_lm, {"pattern": "neurons", "method": Wanda()}, "Magnitude or Minitron"),
        (tiny_lm, {"pattern": "neurons", "allocation": ERK()}, "pruning.allocation"),
        (tiny_lm, {"pattern": "neurons", "exclude": "*.c_fc"}, "pruning.exclude"),
        (tiny_lm, {"method": Minitron()}, "whole units"),
        (tiny_lm, {"refit": False}, "pruning.refit"),
    ],
)
def test_what_cannot_shrink_is_refused_before_any_change(network, options, message):
    network = network()
    before = snapshot(network)
    with pytest.raises(InputError, match=message):
        prune(network, **{"sparsity": 0.5, "calibration": token_batches()} | options)
    assert same_weights(snapshot(network), before)
