"""SNIP, SynFlow and movement pruning, and the kinds of statistic that a user's method can ask for."""

from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from prunelab import (
    SNIP,
    ConstantRate,
    Global,
    GradientSum,
    GradualScheduleCallback,
    InputError,
    InputSum,
    LoRA,
    Magnitude,
    Movement,
    PrunableModule,
    PrunelabWarning,
    PruningCallback,
    Regression,
    ScoredMethod,
    Statistic,
    SynFlow,
    prune,
)
from tests.callbacks.test_regrowth import Own
from tests.pruning.networks import NETWORKS
from tests.support import (
    ARCHITECTURES,
    labelled_loader,
    mlp,
    quiet_trainer,
    same_weights,
    snapshot,
    tiny_lm,
    tiny_resnet,
    token_batches,
)

INPUTS, LABELS = labelled_loader().dataset.tensors


def kept(network):
    return torch.cat([network[index].weight.flatten() != 0 for index in (0, 2)])


def highest(scores, count):
    flat = torch.cat([each.flatten() for each in scores])
    return flat >= flat.topk(count).values[-1]


def smooth_mlp():
    network = mlp()
    network[1] = network[3] = nn.Tanh()  # so that no two gradients tie at zero
    return network


@pytest.mark.parametrize("way", ["prune", "callback", "own module"])
def test_snip_keeps_the_connections_whose_removal_would_change_the_loss_most(way):
    network = smooth_mlp()
    gates = {
        name: torch.ones_like(network.get_parameter(name), requires_grad=True) for name in ("0.weight", "2.weight")
    }
    gated = {name: gate * network.get_parameter(name) for name, gate in gates.items()}
    loss = cross_entropy(torch.func.functional_call(network, gated, INPUTS), LABELS)
    expected = highest([each.abs() for each in torch.autograd.grad(loss, list(gates.values()))], 96)
    options = {"allocation": Global(), "calibration_samples": 64}
    loader = labelled_loader(batch_size=24)  # the last batch is short, and mustn't count for more
    if way == "prune":
        prune(network, SNIP(), 0.75, calibration=loader, **options)
    else:
        module = PrunableModule(network) if way == "callback" else Own(network, manual=False)
        quiet_trainer(PruningCallback(SNIP(), 0.75, **options), max_steps=0).fit(module, loader)
    assert torch.equal(kept(network), expected)
    assert all(weight.grad is None for weight in network.parameters())


def test_snip_on_a_language_model_uses_the_loss_that_transformers_computes():
    network, batches = tiny_lm("llama"), token_batches()
    ids, weight = torch.cat(batches), network.model.layers[0].mlp.up_proj.weight
    expected = highest([(weight * torch.autograd.grad(network(ids, labels=ids).loss, weight)[0]).abs()], 256)
    prune(network, SNIP(), 0.5, calibration=batches)
    assert torch.equal(weight.flatten() != 0, expected)


def test_synflow_follows_the_papers_algorithm_and_leaves_the_survivors_as_they_were():
    network = mlp()
    before, positive = snapshot(network), deepcopy(network).double()
    weights = [positive[index].weight for index in (0, 2)]
    for weight in positive.parameters():
        weight.data.abs_()
    for done in range(1, 11):
        gradients = torch.autograd.grad(positive(torch.ones(1, 8).double()).sum(), weights)
        mask = highest([w * g for w, g in zip(weights, gradients, strict=True)], round(384 * 0.125 ** (done / 10)))
        for weight, part in zip(weights, mask.split([128, 256]), strict=True):
            weight.data *= part.view_as(weight)
    prune(network, SynFlow(rounds=10), 0.875, allocation=Global(), calibration=[INPUTS])
    assert torch.equal(kept(network), mask)
    assert same_weights(snapshot(network), {name: w * (network.state_dict()[name] != 0) for name, w in before.items()})


def test_synflow_keeps_a_path_through_the_network_where_magnitude_leaves_none():
    flows = []
    for method in (Magnitude(), SynFlow()):
        network = mlp(8, 64, 256, 64, 3)
        for layer in network[::2]:
            layer.bias = None
        prune(network, method, 0.997, allocation=Global(), calibration=[INPUTS])
        flows.append(bool(network(INPUTS).any()))
    assert flows == [False, True]


def test_synflow_survives_a_network_whose_flow_overflows():
    network = mlp(8, *[16] * 30, 3)
    for layer in network[::2]:
        layer.weight.data *= 100
    with pytest.warns(PrunelabWarning, match="float64"):
        report = prune(network, SynFlow(rounds=2), 0.5, allocation=Global(), calibration=[INPUTS])
    assert (report.sparsity, network[0].weight.dtype) == (0.5, torch.float32)


@pytest.mark.filterwarnings("ignore::prunelab.PrunelabWarning")
@pytest.mark.parametrize("method", [SNIP(), SynFlow(rounds=2)], ids=["SNIP", "SynFlow"])
@pytest.mark.parametrize("name", [*NETWORKS, *ARCHITECTURES, "resnet"])
def test_every_kind_of_network_is_pruned_by_its_gradients(name, method):
    if name == "resnet":
        network, batches = tiny_resnet(), [{"pixel_values": torch.randn(4, 3, 32, 32), "labels": torch.arange(4) % 2}]
    else:
        network, batches = NETWORKS[name]() if name in NETWORKS else (tiny_lm(name), token_batches(2))
    if name in NETWORKS and batches[0].is_floating_point():
        batches = [(batch, torch.randn_like(network(batch).detach())) for batch in batches]
    report = prune(network, method, 0.5, calibration=batches)
    assert {layer.zeros / layer.size for layer in report.layers} == {0.5}
    one_step_long = name in ("gru", "packed") and isinstance(method, SynFlow)  # so nothing flows through weight_hh
    assert any("not meaningful" in note for note in report.notes) == one_step_long


def test_snip_without_labels_says_so_and_changes_nothing():
    network = mlp()
    before = snapshot(network)
    with pytest.raises(InputError, match="labels"):
        prune(network, SNIP(), 0.5, calibration=[INPUTS], task=Regression())
    assert same_weights(snapshot(network), before)


def test_movement_keeps_the_weights_that_training_has_pushed_away_from_zero():
    network, scores = smooth_mlp(), [0, 0]
    expected = deepcopy(network)
    optimizer = torch.optim.SGD(expected.parameters(), 0.1)
    for inputs, labels in labelled_loader():
        optimizer.zero_grad()
        cross_entropy(expected(inputs), labels).backward()
        scores = [
            score - layer.weight.data * layer.weight.grad for score, layer in zip(scores, expected[:3:2], strict=True)
        ]
        optimizer.step()
    module = PrunableModule(
        network, optimizer=torch.optim.SGD, learning_rate=0.1, lr_schedule=ConstantRate(warmup_steps=0)
    )
    callbacks = PruningCallback(Movement(), 0.5), GradualScheduleCallback(start_step=8, end_step=8)
    quiet_trainer(*callbacks, max_steps=8).fit(module, labelled_loader())
    assert torch.equal(kept(network), torch.cat([highest([score], score.numel() // 2) for score in scores]))


def test_movement_under_lora_ranks_the_frozen_weights_by_their_own_gradients():
    network = smooth_mlp()
    weight = network[2].weight
    (gradient,) = torch.autograd.grad(cross_entropy(network(INPUTS), LABELS), weight)
    expected = highest([-weight * gradient], 128)
    callbacks = PruningCallback(Movement(), 0.5), GradualScheduleCallback(end_step=1)
    module = PrunableModule(network, finetune=LoRA(2, targets="all"))
    quiet_trainer(*callbacks, max_steps=2).fit(module, labelled_loader(batch_size=64))
    assert torch.equal(weight.flatten() != 0, expected)


@pytest.mark.parametrize("flags", [[], ["--schedule.end_step=2", "--schedule.initial_sparsity=0.1"]])
def test_movement_before_any_training_is_refused(fit, flags):
    assert "Add a schedule that starts at a sparsity of 0" in fit("--pruning.method=Movement", *flags, expect=2).err


class Peak(InputSum):
    def term(self, inputs):
        return inputs.abs().amax(0)

    def combine(self, total, term):
        return total.maximum(term)


class Absolute(GradientSum):
    def term(self, weight, gradient):
        return gradient.abs()


def test_a_method_gets_each_statistic_that_it_names():
    class Curious(ScoredMethod):
        needs = (Statistic.INPUT_GRAM, Statistic.GRADIENT, Statistic.FISHER, Peak(), Absolute())

        def score(self, weight, inputs):
            found.extend(inputs[kind] for kind in self.needs)
            return weight.abs()

    network, found = smooth_mlp(), []
    hidden = network[:2](INPUTS).detach()
    losses = cross_entropy(network(INPUTS), LABELS, reduction="none")
    each = torch.stack([torch.autograd.grad(loss, network[2].weight, retain_graph=True)[0] for loss in losses])
    by_batch = each.view(8, 8, 16, 16).sum(1)
    prune(network, Curious(), 0.5, include="2", calibration=labelled_loader(), calibration_precision="fp32")
    expected = [hidden.T @ hidden, each.sum(0), each.square().sum(0), hidden.abs().amax(0), by_batch.abs().sum(0)]
    torch.testing.assert_close(found, expected)


def test_a_kind_of_statistic_must_be_an_instance():
    class Mistaken(Magnitude):
        needs = Peak

    with pytest.raises(InputError, match=r"InputSum\(\)"):
        prune(mlp(), Mistaken(), 0.5, calibration=[INPUTS])
