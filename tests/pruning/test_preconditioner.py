import pytest
import torch
from torch import nn

from prunelab import Masks
from prunelab.pruning.learning.preconditioner import _strongest, preconditioned
from prunelab.pruning.learning.student import Student


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def test_the_directions_converge_to_the_top_singular_vectors():
    rows = randn(200, 40) * torch.tensor([9.0, 5, 3] + [1] * 37) @ torch.linalg.qr(randn(40, 40, seed=1)).Q
    rows, state = rows / rows.norm(), {"step": torch.tensor(1.0)}
    for _ in range(20):
        basis, damping = _strongest(rows, 3, state, "columns")
    _, singular, vectors = torch.linalg.svd(rows)
    assert (vectors[:3] @ basis).abs().diagonal().tolist() == pytest.approx([1, 1, 1], abs=1e-4)
    expected = (singular[3:].square().mean() / singular[:3].square()) ** 0.5
    assert (1 - damping).square().tolist() == pytest.approx(expected.tolist(), rel=1e-3)


@pytest.mark.parametrize("shape", [(48, 64), (32, 16, 3, 3), (4, 32, 48), (1, 64), (3, 5)])
@pytest.mark.parametrize("density", [0, 0.05, 0.5, 1])
def test_a_step_keeps_its_length_its_pruned_entries_and_its_way_downhill(shape, density):
    step = 1e-4 * (randn(*shape) + 3 * randn(1, *shape[1:], seed=1))
    keep = torch.rand(shape, generator=torch.Generator().manual_seed(2)) < density
    found = preconditioned(step, keep, {"step": torch.tensor(1.0)}, 32)
    assert torch.equal(found[~keep], step[~keep])
    assert float(found.norm()) == pytest.approx(float(step.norm()), rel=1e-4)
    assert (found * step)[keep].sum() > 0 or not keep.any()


def test_a_layer_without_a_gradient_stays_still_and_moves_later():
    state = {"step": torch.tensor(1.0)}
    assert not preconditioned(torch.zeros(32, 32), None, state, 4).any()
    state["step"] += 1
    assert float(preconditioned(randn(32, 32), None, state, 4).norm()) == pytest.approx(float(randn(32, 32).norm()))


def test_it_nears_the_solution_where_a_few_inputs_and_outputs_dominate_the_loss():
    inputs = randn(1024, 128) + randn(1024, 4, seed=1) @ randn(4, 128, seed=2)
    later_layers, keep = torch.cat([torch.eye(128), randn(128, 4, seed=5)], 1), randn(128, 128, seed=4) > 0
    solution = randn(128, 128, seed=3) * keep

    def error(rate, rank):
        network = nn.Sequential(nn.Linear(128, 128, bias=False))
        network[0].weight.data = (solution + 0.1 * randn(128, 128, seed=7)) * keep
        student = Student(network, [network[0].weight], Masks(network, "0"), rate, rank)
        with student.learning():
            for step in range(60):
                student.rate_share = 1 - step / 60
                ((network(inputs) - inputs @ solution.T) @ later_layers).square().mean().backward()
                student.publish()
        return float((network[0].weight.detach() - solution).square().sum())

    preconditioned_error, plain_error = (min(error(rate, rank) for rate in (0.01, 0.03, 0.1)) for rank in (32, 0))
    assert preconditioned_error < 0.5 * plain_error
