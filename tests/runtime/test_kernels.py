from copy import deepcopy
from dataclasses import replace

import pytest
import torch

from prunelab import InputError
from prunelab.core.grids import GRIDS
from prunelab.runtime.kernels import supported_instructions
from prunelab.runtime.linear import PackedLinear
from prunelab.runtime.packed_tensor import as_levels, without_zeros


def pruned(shape, sparsity):
    torch.manual_seed(0)
    weight = torch.randn(shape).masked_fill(torch.rand(shape) < sparsity, 0)
    weight[1:2] = 0
    return weight


def check_products(layer, weight, bias):
    for tokens in (0, 1, 3, 20):
        inputs = torch.randn(2, tokens, weight.shape[1])
        expected = inputs.double() @ weight.double().T + (0 if bias is None else bias)
        in_tiles_of_bf16 = weight.dtype == torch.bfloat16 and tokens > 4
        assert (layer(inputs) - expected).norm() <= (1e-2 if in_tiles_of_bf16 else 1e-5) * expected.norm()


@pytest.mark.parametrize("instructions", supported_instructions())
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_floats_give_the_dense_product(instructions, dtype):
    for shape in [(1, 1), (5, 31), (7, 33), (130, 300), (64, 1024)]:
        for sparsity in (0, 0.5, 0.95, 1):
            weight, bias = pruned(shape, sparsity).to(dtype), torch.randn(shape[0])
            check_products(PackedLinear(without_zeros(weight), bias, instructions), weight, bias)
    check_products(PackedLinear(weight := pruned((9, 96), 0).to(dtype), None, instructions), weight, None)


@pytest.mark.parametrize("instructions", supported_instructions())
@pytest.mark.parametrize("grid", ["int4", "int8"])
def test_levels_give_the_dense_product(instructions, grid):
    for shape in [(1, 32), (7, 96), (131, 320)]:
        for sparsity, dtype in ((0, torch.float32), (0.5, torch.bfloat16), (0.9, torch.float16)):
            weight = GRIDS[grid].nearest(pruned(shape, sparsity)).to(dtype)
            packed = as_levels(weight)
            assert torch.equal(packed.unpacked(), weight)
            check_products(PackedLinear(packed, None, instructions), weight, None)


def test_a_layer_of_several_tiles_and_its_copy(monkeypatch):
    monkeypatch.setattr("prunelab.runtime.linear._TILE_WEIGHTS", 32 * 64)
    weight = pruned((75, 64), 0.5)
    check_products(deepcopy(PackedLinear(without_zeros(weight), None)), weight, None)


def test_what_would_read_out_of_bounds_is_refused():
    packed = without_zeros(pruned((8, 64), 0.5))
    for damaged in (replace(packed, values=packed.values[:-1]), replace(packed, mask=packed.mask[:-1])):
        with pytest.raises(InputError, match="damaged"):
            PackedLinear(damaged, None)
    with pytest.raises(InputError, match="takes 64 inputs"):
        PackedLinear(packed, None)(torch.ones(2, 32))
