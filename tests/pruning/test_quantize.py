from copy import deepcopy

import pytest
import torch
from safetensors import safe_open

from prunelab import ADMM, Learning, Magnitude, Reconstruction, SparseGPT, load, prune
from prunelab.core.grids import GRIDS
from tests.support import same_weights, tiny_lm, token_batches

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
    assert torch.equal(levels * scales.repeat_interleave(32, 1), rounded)
    assert GRIDS[name].lowest <= levels.min() <= levels.max() <= GRIDS[name].highest
    assert not GRIDS[name].holds(weight)
    if size > 1e-7:  # a uniform error is a step over √12, and a group of 32 spans about ±2.4 deviations
        assert (rounded - weight).norm() < {"int4": 0.1, "int8": 0.012}[name] * weight.norm()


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
        assert file.metadata()["format_version"] == "2"
        name = "transformer.h.0.mlp.c_fc.weight"
        assert file.get_tensor(f"{name}:values").nbytes == (run.weights[name].count_nonzero() + 1) // 2
