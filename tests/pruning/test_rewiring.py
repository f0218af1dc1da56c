"""Shrinking must keep a network's wiring, and whatever held its parameters before."""

from copy import deepcopy

import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import StochasticWeightAveraging, WeightAveraging
from torch import nn
from torch.nn import functional
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader

from prunelab import InputError, PrunableModule, PrunelabWarning, PruningCallback, ResidualCNN, prune
from tests.support import quiet_trainer, snapshot, tiny_lm, token_batches

IMAGES = torch.randn(8, 3, 8, 8, generator=torch.Generator().manual_seed(0))
LOADER = DataLoader([(image, index % 4) for index, image in enumerate(IMAGES)], batch_size=4)


class Wired(nn.Module):
    """`between` works on the second layer's channels."""

    def __init__(self, between):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.head = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3), nn.Linear(8, 4)
        self.between = between

    def forward(self, x):
        features = functional.dropout(self.first(x).relu(), 0.5, self.training)
        return self.head(self.between(self.second(features).mean((2, 3))))


def halve(network):
    return prune(network, sparsity=0.5, pattern="channels", calibration=[IMAGES])


@pytest.mark.parametrize(
    "between",
    [
        lambda y: y.flip(1),
        lambda y: y.roll(1, 1),
        lambda y: y.unflatten(1, (2, -1)).mT.flatten(1),
        lambda y: torch.cat(y.chunk(2, 1)[::-1], 1),
        lambda y: y * y.softmax(1),
    ],
    ids=["flip", "roll", "shuffle", "swapped halves", "softmax"],
)
def test_channels_that_would_be_rewired_stay_and_the_others_go(between):
    network = Wired(between)
    with pytest.warns(PrunelabWarning, match="second keeps its channels"):
        report = halve(network)
    assert (network.first.out_channels, network.second.out_channels) == (4, 8)
    assert "second.weight" in report.skipped


class Helped(Wired):
    def __init__(self):
        super().__init__(nn.Identity())
        self.helper = nn.Linear(8, 4)

    def forward(self, x):
        early = self.first(x)
        embedding = self.second(early).mean((2, 3))
        outputs = {"logits": self.head(embedding), "embedding": embedding}
        return outputs | {"help": self.helper(early.mean((2, 3)))} if self.training else outputs


@pytest.mark.filterwarnings("ignore::prunelab.PrunelabWarning")
@pytest.mark.parametrize("training", [False, True])
def test_removing_equals_zeroing_on_every_output_in_either_mode(training):
    network = Helped()
    zeroed = deepcopy(network).train(training).requires_grad_(False)
    halve(network)
    gone = ~torch.isin(zeroed.first.bias, network.first.bias)
    zeroed.first.weight[gone], zeroed.first.bias[gone] = 0, 0
    assert gone.sum() == 4
    torch.testing.assert_close(network.train(training)(IMAGES), zeroed(IMAGES))


@pytest.mark.parametrize(("heads", "groups"), [(32, 8), (12, 4), (16, 2), (6, 6)])
@pytest.mark.slow
def test_fewer_heads_never_make_a_larger_model(heads, groups, recwarn):
    sizes = []
    for removed in range(heads // 3, heads):
        network = tiny_lm(
            "qwen3", num_attention_heads=heads, num_key_value_heads=groups, head_dim=2, intermediate_size=8
        )
        prune(network, sparsity=removed / heads, pattern="heads", refit=False)
        sizes.append(network.num_parameters())
    assert sizes == sorted(sizes, reverse=True)
    assert sizes[-1] < sizes[0]


@pytest.mark.parametrize("pattern", ["neurons", "heads", "channels"])
def test_an_optimizer_and_a_graph_from_before_shrinking_do_no_harm(pattern):
    network, batch = (ResidualCNN(3, 8, 4), IMAGES) if pattern == "channels" else (tiny_lm("llama"), token_batches()[0])
    optimizer, earlier = torch.optim.SGD(network.parameters(), 0.1), network(batch)
    prune(network, sparsity=0.5, pattern=pattern, calibration=[batch])
    before = [weight.detach().clone() for weight in network.parameters()]
    network(batch)[0].square().mean().backward()
    optimizer.step()
    assert earlier[0].requires_grad
    assert not any(map(torch.equal, network.parameters(), before))


class Own(LightningModule):
    def __init__(self, optimizer):
        super().__init__()
        self.net = ResidualCNN(3, 8, 4)
        self.optimizer = optimizer(self.parameters(), lr=0.1)

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, index):
        return functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return self.optimizer


@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.Adagrad])
def test_an_optimizer_with_state_starts_afresh_and_says_so(optimizer):
    module = Own(optimizer)
    quiet_trainer(max_steps=1).fit(module, LOADER)
    with pytest.warns(PrunelabWarning, match="starts afresh"):
        quiet_trainer(PruningCallback(sparsity=0.5, pattern="channels"), max_steps=2).fit(module, LOADER)
    assert all(int(module.optimizer.state[weight]["step"]) == 2 for weight in module.parameters())


@pytest.mark.parametrize("averager", [WeightAveraging, lambda: StochasticWeightAveraging(0.01, 1, device=None)])
def test_weight_averaging_gives_the_same_before_or_after_the_pruning_callback(averager):
    results = []
    for order in (1, -1):
        torch.manual_seed(0)
        module, callbacks = (
            PrunableModule(ResidualCNN(3, 8, 4)),
            [averager(), PruningCallback(sparsity=0.5, pattern="channels")],
        )
        quiet_trainer(*callbacks[::order], max_epochs=2).fit(module, LOADER)
        results.append(snapshot(module))
    torch.testing.assert_close(*results)


def test_an_average_inside_the_module_is_refused():
    module = Own(torch.optim.SGD)
    module.average = AveragedModel(module.net)
    with pytest.raises(InputError, match="average is an average of the network"):
        quiet_trainer(PruningCallback(sparsity=0.5, pattern="channels"), max_steps=1).fit(module, LOADER)


class Remembering(nn.Module):
    def forward(self, y):
        self.last = y
        return y + self.training * torch.randn_like(y)


@pytest.mark.parametrize(
    "between", [nn.RReLU(), Remembering(), functional.normalize], ids=["rrelu", "noise", "normalize"]
)
def test_noise_and_norms_are_no_rewiring(between):
    halve(network := Wired(between))
    assert network.second.out_channels == 4


@pytest.mark.filterwarnings("ignore::prunelab.PrunelabWarning")
def test_a_depthwise_convolution_with_a_multiplier_is_shrunk():
    network = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 16, 3, groups=8), nn.Conv2d(16, 4, 1))
    halve(network)
    assert (network(IMAGES).shape[1], network[1].out_channels) == (4, 8)
