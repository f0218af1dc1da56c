from copy import deepcopy

import pytest
import torch
from torch import nn

from prunelab import ADMM, Magnitude, PrunelabWarning, Random, ScoredMethod, SparseGPT, Wanda, prune
from prunelab.core.precision import linear
from prunelab.models.targets import Target
from prunelab.pruning.calibration.statistics import InputStatistics, Statistic
from tests.support import zeros


def correlated_problem(outputs=12, inputs=48):
    torch.manual_seed(0)
    return nn.Linear(inputs, outputs, bias=False), torch.randn(512, inputs) @ (
        torch.randn(inputs, inputs) * 0.2 + torch.eye(inputs)
    )


def solved(layer, inputs, method, sparsity=None, **options):
    layer = deepcopy(layer)
    prune(layer, method, sparsity, calibration=inputs.split(100), calibration_precision="fp32", **options)
    return layer.weight.detach()


def slow_sparsegpt(weight, inputs, block, two_of_four):
    """Optimal Brain Surgeon an input at a time, inverting the Hessian of the remaining inputs anew each time."""
    weight, hessian = weight.detach().double().clone(), (inputs.T @ inputs).double()
    hessian += 0.01 * hessian.diagonal().mean() * torch.eye(len(hessian))
    inverses = [torch.linalg.inv(hessian[i:, i:])[0] for i in range(len(hessian))]
    pivots = torch.stack([inverse[0] for inverse in inverses])
    gone = torch.zeros_like(weight, dtype=torch.bool)
    span = 4 if two_of_four else block
    for i, inverse in enumerate(inverses):
        if i % span == 0:
            cost = weight[:, i : i + span] ** 2 / pivots[i : i + span]
            gone[:, i : i + span] = cost <= (cost.median(1, keepdim=True).values if two_of_four else cost.median())
        weight[:, i:] -= torch.outer(weight[:, i] * gone[:, i] / pivots[i], inverse)
    return weight.masked_fill(gone, 0).float()


@pytest.mark.parametrize("pattern", ["unstructured", "2:4"])
@pytest.mark.parametrize("block", [20, 128])
def test_sparsegpt_matches_a_slow_surgeon(pattern, block):
    layer, inputs = correlated_problem()
    expected = slow_sparsegpt(layer.weight, inputs, block, pattern == "2:4")
    found = solved(layer, inputs, SparseGPT(block_size=block), 0.5, pattern=pattern)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)


def test_wanda_ranks_within_each_row_by_weight_times_input_norm():
    layer = nn.Linear(4, 2)
    layer.weight.data = torch.tensor([[4.0, 3, 2, 1], [10, 20, 30, 40]])
    inputs = torch.diag(torch.tensor([0.1, 1, 1, 5]))  # scores: 0.4 3 2 5, and 1 20 30 200
    assert solved(layer, inputs, Wanda(), 0.5).tolist() == [[0, 3, 0, 1], [0, 0, 30, 40]]


def test_random_follows_the_seed():
    layer, inputs = correlated_problem()
    masks = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        masks.append(solved(layer, inputs, Random(), 0.5) == 0)
    assert torch.equal(masks[0], masks[1])
    assert not torch.equal(masks[0], masks[2])


@pytest.mark.parametrize("pattern", ["unstructured", "2:4", "block:2x2", "column"])
def test_admm_beats_sparsegpt_which_beats_magnitude(pattern):
    layer, inputs = correlated_problem()
    errors = [
        (inputs @ (solved(layer, inputs, method, 0.5, pattern=pattern) - layer.weight).T).norm()
        for method in (ADMM(), SparseGPT(block_size=8), Magnitude())  # like a real layer, this one has several blocks
    ]
    assert errors[0] < errors[1] < errors[2]


def test_admm_survivors_are_the_least_squares_fit_for_their_mask():
    layer, inputs = correlated_problem()
    weight = solved(layer, inputs, ADMM(iterations=400, damping=0), 0.5)
    for row, original in zip(weight, layer.weight.detach(), strict=True):
        best = torch.linalg.lstsq(inputs[:, row != 0], inputs @ original).solution
        torch.testing.assert_close(row[row != 0], best, atol=1e-3, rtol=1e-2)


@pytest.mark.parametrize(("method", "damping"), [(SparseGPT(), 0.1), (ADMM(), 0.2)], ids=repr)
def test_too_few_vectors_raise_the_damping_and_say_so(method, damping):
    layer, inputs = correlated_problem()
    with pytest.warns(PrunelabWarning, match=f"damping was raised to {damping}"):
        report = prune(nn.Sequential(layer), method, 0.5, calibration=[inputs[:5]])
    assert list(report.notes.values()) == [["0"]]
    assert zeros(layer.weight) == 288


@pytest.mark.parametrize(("tokens_for_each_input", "damping"), [(1, 0.1), (4, 0.05), (40, 0.01)])
def test_admms_damping_falls_as_the_tokens_grow(tokens_for_each_input, damping):
    layer, _ = correlated_problem()
    inputs = torch.randn(tokens_for_each_input * layer.in_features, layer.in_features).cumsum(1)
    found = solved(layer, inputs, ADMM(), 0.5)
    torch.testing.assert_close(found, solved(layer, inputs, ADMM(damping=damping), 0.5))
    assert not torch.allclose(found, solved(layer, inputs, ADMM(damping=2 * damping), 0.5))


def test_a_singular_gram_matrix_raises_the_damping_and_says_so():
    layer, inputs = correlated_problem()
    inputs[:, 3] = 0
    with pytest.warns(PrunelabWarning, match="singular"):
        weight = solved(layer, inputs, SparseGPT(damping=0), 0.5)
    assert weight.isfinite().all()
    assert zeros(weight) == 288


def test_a_method_of_ones_own_is_a_score():
    class KeepSmallest(ScoredMethod):
        def score(self, weight, inputs):
            return -weight.abs()

    layer = nn.Linear(4, 1)
    layer.weight.data = torch.tensor([[1.0, -4, 3, 2]])
    prune(layer, KeepSmallest(), 0.5)
    assert layer.weight.tolist() == [[1, 0, 0, 2]]


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv1d(3, 4, 3, stride=2, bias=False), (2, 3, 9)),
        (nn.Conv2d(3, 4, (3, 2), padding="same", dilation=2, padding_mode="reflect", bias=False), (2, 3, 7, 8)),
        (nn.Conv2d(3, 4, 3, padding=1, stride=(1, 2), bias=False), (3, 6, 6)),
        (nn.Conv3d(2, 4, 2, bias=False), (2, 2, 4, 4, 4)),
    ],
)
def test_a_convolution_is_its_matrix_times_its_patches(layer, shape):
    target, inputs = Target("weight", layer), torch.randn(shape)
    torch.testing.assert_close(target.input_rows(inputs) @ target.matrix().T, target.output_rows(layer(inputs)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_gram_matrix_is_summed_in_full_precision(dtype):
    rows = torch.randn(600, 500).to(dtype)
    statistics = InputStatistics(500, Statistic.INPUT_GRAM, torch.device("cpu"))
    for part in rows.split(400):
        statistics.add(part)
    torch.testing.assert_close(statistics.gram, (rows.double().T @ rows.double()).float(), atol=2e-3, rtol=1e-5)


@pytest.mark.parametrize("onednn", [False, True])
def test_the_fast_product_is_the_plain_one(onednn, monkeypatch):
    monkeypatch.setattr("prunelab.core.precision._ONEDNN_PAYS", onednn)
    inputs, weight, bias = torch.randn(2, 300, 256), torch.randn(256, 200).T, torch.randn(200)
    with torch.no_grad():
        torch.testing.assert_close(linear(inputs, weight, bias), inputs @ weight.T + bias, atol=1e-3, rtol=1e-4)
