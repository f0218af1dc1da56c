from copy import deepcopy

import gguf
import pytest
import torch
from safetensors import safe_open
from transformers import ResNetConfig, ResNetForImageClassification

from prunelab import (
    ADMM,
    InputError,
    InputStatistics,
    Learning,
    Magnitude,
    Prune,
    Quantize,
    Reconstruction,
    SparseGPT,
    Statistic,
    load,
    prune,
)
from prunelab.core.grids import GRIDS
from prunelab.export.packed import read_packed
from prunelab.export.to_gguf import read_gguf
from prunelab.pruning import rounding
from tests.support import same_weights, snapshot, tiny_lm, token_batches

pytestmark = pytest.mark.filterwarnings("ignore::prunelab.PrunelabWarning")
WIDE = {"hidden_size": 32, "intermediate_size": 64}


@pytest.mark.parametrize("size", [1e-7, 1e-4, 1, 100])
@pytest.mark.parametrize("name", GRIDS)
def test_a_grid_is_exact_in_every_dtype_and_is_found_again(name, size):
    weight = size * torch.randn(16, 64, generator=torch.Generator().manual_seed(0))
    weight[0], weight[1, 1:] = 0, 0
    rounded = GRIDS[name].nearest(weight)
    assert torch.equal(rounded.bfloat16().float(), rounded)
    assert torch.equal(rounded.half().float(), rounded)
    levels, scales = GRIDS[name].split(rounded)
    table = torch.tensor(gguf.quants.IQ4_NL.kvalues)[levels.long() + 8] if name == "iq4_nl" else levels
    assert torch.equal((table * scales.repeat_interleave(32, 1)).bfloat16().float(), rounded)
    assert GRIDS[name].lowest <= levels.min() <= levels.max() <= GRIDS[name].highest
    assert not GRIDS[name].holds(weight)
    if size > 1e-7:  # a uniform error is a step over √12, and a group of 32 spans about ±2.4 deviations
        assert (rounded - weight).norm() < {"int4": 0.1, "int8": 0.012, "iq4_nl": 0.09}[name] * weight.norm()


@pytest.mark.parametrize("pattern", ["unstructured", "2:4", "block:2x2"])
@pytest.mark.parametrize(
    "options",
    [
        {"method": Magnitude()},
        {"method": SparseGPT()},
        {"method": ADMM(5), "dense_targets": True, "weigh_outputs": True, "reconstruction": Reconstruction(1)},
        {"method": ADMM(5), "learn": Learning(128)},
    ],
)
def test_every_recipe_ends_on_the_grid_with_its_pattern(options, pattern):
    network = tiny_lm("llama", **WIDE).bfloat16()
    report = prune(network, sparsity=0.5, pattern=pattern, quantize="int4", calibration=token_batches(2), **options)
    assert 0.5 <= report.sparsity < 0.55
    for layer in report.layers:
        weight = network.get_submodule(layer.name).weight.detach()
        assert GRIDS["int4"].holds(weight)
        assert pattern != "2:4" or weight.view(-1, 4).count_nonzero(1).max() == 2


@pytest.mark.parametrize("method", [SparseGPT(), ADMM()])
@torch.no_grad()
def test_solving_together_beats_rounding_afterwards(method):
    torch.manual_seed(0)
    inputs = torch.randn(512, 64) @ (torch.randn(64, 64) * torch.logspace(0, -2, 64)[:, None])
    dense = torch.nn.Sequential(torch.nn.Linear(64, 48), torch.nn.Identity())
    together, apart = deepcopy(dense), deepcopy(dense)
    options = {"sparsity": 0.25, "calibration": [inputs], "include": "0", "calibration_precision": "fp32"}
    prune(together, method, quantize="int4", **options)
    prune(apart, method, **options)
    apart[0].weight.copy_(GRIDS["int4"].nearest(apart[0].weight))
    assert (together(inputs) - dense(inputs)).norm() < 0.9 * (apart(inputs) - dense(inputs)).norm()


def test_a_layer_that_groups_do_not_divide_is_named():
    report = prune(tiny_lm("llama", hidden_size=32, intermediate_size=40), quantize="int8")
    (names,) = (layers for message, layers in report.notes.items() if "wasn't quantised" in message)
    assert names == [f"model.layers.{index}.mlp.down_proj" for index in range(2)]


def test_a_run_packs_the_levels(fit, save_lm):
    flags = [f"--model.network={save_lm(tiny_lm(**WIDE))}", "--pruning.quantize=int4", "--export.formats=[packed]"]

    run = fit(*flags, "--pruning.method=SparseGPT", "--trainer.max_steps=0")
    assert same_weights(load(run.folder).state_dict(), load(run.folder / "packed").state_dict())
    with safe_open(run.folder / "packed/packed.safetensors", "pt") as file:
        assert file.metadata()["format_version"] == "3"
        name = "transformer.h.0.mlp.c_fc.weight"
        assert file.get_tensor(f"{name}:values").nbytes == (run.weights[name].count_nonzero() + 1) // 2


@torch.no_grad()
def test_the_sweep_is_gptq_with_the_most_important_inputs_first(monkeypatch):
    monkeypatch.setattr(rounding, "_DESCENTS", 0)
    monkeypatch.setattr(rounding, "_STRIP", 24)
    generator, grid = torch.Generator().manual_seed(0), GRIDS["int4"]
    rows = torch.randn(512, 64, generator=generator) @ torch.randn(64, 64, generator=generator)
    rows *= torch.rand(64, generator=generator) + 0.2
    weight = torch.randn(5, 64, generator=generator)
    (inputs := InputStatistics(64, Statistic.INPUT_GRAM, rows.device)).add(rows)
    found = rounding.compensated(weight, torch.ones_like(weight).bool(), inputs, grid)

    energy = rows.square().sum(0)
    gram = (rows.T @ rows + (0.05 * (energy + energy.median())).diag()).double()
    order = energy.argsort(descending=True).tolist()
    inverses = {each: gram[order[place:]][:, order[place:]].inverse()[0] for place, each in enumerate(order)}
    costs = torch.tensor([1 / inverses[each][0] for each in range(64)], dtype=torch.float32)
    scales, values = grid.scales(weight.view(5, 2, 32), costs.view(2, 32))[..., 0].double(), weight.double()
    for place, each in enumerate(order):
        settled = grid.rounded(values[:, each], scales[:, each // 32])
        values[:, order[place:]] -= (values[:, each] - settled)[:, None] * inverses[each] / inverses[each][0]
    torch.testing.assert_close(found, values.float())


def test_a_scale_serves_the_important_weights():
    groups = torch.tensor([[5.0, *[0.57] * 31]])
    plain, weighted = (GRIDS["int4"].scales(groups, torch.tensor([first, *[1.0] * 31])) for first in (1.0, 1e4))
    assert (abs(float(plain)), float(weighted)) == (0.59375, -0.625)  # near the many, and exact for the one


@pytest.mark.parametrize("name", ["int4", "iq4_nl"])
@torch.no_grad()
def test_each_part_of_the_best_recipe_loses_less(name):
    dense, ids, errors = tiny_lm("llama", **WIDE, num_hidden_layers=4), torch.cat(token_batches(8, seed=1)), []
    for options in ({"calibrate": False}, {}, {"dense_targets": True, "weigh_outputs": True, "reconstruction": True}):
        network = deepcopy(dense)
        prune(network, stages=[Quantize(name, **options)], calibration=token_batches(32), calibration_precision="fp32")
        assert all(GRIDS[name].holds(w) for w in network.model.layers.parameters() if w.ndim == 2)
        errors.append((network(ids).logits - dense(ids).logits).norm())
    assert errors[0] > errors[1] > errors[2]


def test_a_grid_without_zero_is_refused_for_a_masked_model():
    prune(masked := tiny_lm("llama", **WIDE), sparsity=0.1)
    for network, options in (
        (masked, {"quantize": "iq4_nl"}),
        (tiny_lm("llama", **WIDE), {"quantize": "iq4_nl", "sparsity": 0.5}),
        (tiny_lm("llama", **WIDE), {"quantize": "iq4_nl", "pattern": "2:4", "calibration": token_batches()}),
        (tiny_lm("llama", **WIDE), {"stages": [Quantize("iq4_nl"), Prune(Magnitude(), 0.5)]}),
    ):
        before = snapshot(network)
        with pytest.raises(InputError, match="no level for zero"):
            prune(network, **options)
        assert same_weights(snapshot(network), before)


@pytest.mark.parametrize("embeddings", ["int8", "iq4_nl"])
def test_a_run_writes_iq4_nl_and_its_embedding_in_every_format(fit, byte_tokenizer, embeddings):
    network = tiny_lm("llama", **WIDE, vocab_size=320, tie_word_embeddings=True)
    network.model.layers[0].mlp.up_proj.weight.data[0, 0] = 0  # by chance
    network.save_pretrained("dense")
    byte_tokenizer.save_pretrained("dense")
    flags = ["--model.network=dense", "--pruning.method=SparseGPT", "--export.formats=[packed,gguf]"]
    flags += ["--export.gguf_type=IQ4_NL", "--trainer.max_steps=0"]
    assert "no level for zero" in fit(*flags, expect=2).err
    flags += ["--pruning.sparsity=null", "--pruning.quantize=iq4_nl", f"--pruning.quantize_embeddings={embeddings}"]
    run = fit(*flags)
    assert same_weights(load(run.folder).state_dict(), load(run.folder / "packed").state_dict())
    assert run.result["sparsity"]["model"] == 0
    sizes = {name: size for name, _, size in read_packed(run.folder / "packed/packed.safetensors")}
    assert sizes["model.embed_tokens.weight"] <= 320 * 32 * (GRIDS[embeddings].bits + 1.5) / 8
    stored = {name: (values, kind) for name, values, kind, _ in read_gguf(run.folder / "model.gguf")}
    for name, own in (("blk.1.ffn_down", "layers.1.mlp.down_proj"), ("token_embd", "embed_tokens")):
        assert torch.equal(stored[f"{name}.weight"][0].bfloat16().float(), run.weights[f"model.{own}.weight"])
    assert stored["token_embd.weight"][1] == {"int8": "Q8_0", "iq4_nl": "IQ4_NL"}[embeddings]
    ids = token_batches()[0]
    torch.testing.assert_close(load(run.folder, runtime="sparse")(ids).logits, load(run.folder)(ids).logits)


def test_a_model_without_embeddings_can_be_quantised():
    config = ResNetConfig(embedding_size=32, hidden_sizes=[32, 32], depths=[1, 1])
    network = ResNetForImageClassification(config)
    before = network.resnet.encoder.stages[1].layers[0].shortcut.convolution.weight.clone()
    prune(network, stages=[Quantize("int8", include=["*shortcut.convolution"])])
    after = network.resnet.encoder.stages[1].layers[0].shortcut.convolution.weight
    assert 0 < (after - before).abs().max() <= before.abs().max() / 100
