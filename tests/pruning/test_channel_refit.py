"""Choosing channels on data, and making up for those that go."""

from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.nn import functional

from prunelab import ADMM, ResidualCNN, Shrinking, Taylor, prune
from tests.support import same_weights, snapshot, tiny_resnet

pytestmark = pytest.mark.filterwarnings("ignore::prunelab.PrunelabWarning")

IMAGES, OTHERS = torch.randn(2, 64, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def halved(network, method=None, images=IMAGES, **options):
    smaller = deepcopy(network)
    options |= {"calibration": list(images.split(16)), "calibration_precision": "fp32"}
    prune(smaller, method, sparsity=0.5, pattern="channels", **options)
    return smaller


@torch.no_grad()
def error(smaller, dense, images=OTHERS):
    return float((smaller(images) - dense(images)).norm() / dense(images).norm())


@torch.no_grad()
def with_twins(*reader):
    """Channels 0 and 1 are alike, and so are 2 and 3, which have the smaller weights."""
    torch.manual_seed(0)
    first = nn.Conv2d(3, 4, 3, bias=False)
    first.weight.copy_(first.weight[[0, 0, 1, 1]] * torch.tensor([3.0, 4, 1, 1.5]).view(4, 1, 1, 1))
    return nn.Sequential(first, nn.ReLU(), *(make() for make in reader)).eval()


@pytest.mark.parametrize(
    "reader", [[lambda: nn.Conv2d(4, 5, 3)], [lambda: nn.AvgPool2d(3), nn.Flatten, lambda: nn.Linear(16, 5)]]
)
def test_a_channel_that_has_a_twin_goes_and_the_twin_makes_up_for_it(reader):
    dense = with_twins(*reader)
    assert error(halved(dense, ADMM()), dense) < 0.05
    assert error(halved(dense, refit=True), dense) > 2 * error(halved(dense, ADMM()), dense)
    assert error(halved(dense, ADMM(), refit=False), dense) > 0.2


@torch.no_grad()
def test_the_refit_is_near_the_least_squares_solution():
    torch.manual_seed(0)
    dense = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Tanh(), nn.Conv2d(8, 5, 1)).eval()
    smaller = halved(dense, refit=True)
    inputs, outputs = (each.movedim(1, -1).flatten(0, -2) for each in (smaller[:2](IMAGES), dense(IMAGES)))
    inputs = functional.pad(inputs, (0, 1), value=1)
    least = float((inputs @ torch.linalg.lstsq(inputs, outputs).solution - outputs).norm() / outputs.norm())
    assert least <= error(smaller, dense, IMAGES) < 1.01 * least


@torch.no_grad()
def test_batch_norms_give_the_dense_ones_means_and_variances():
    torch.manual_seed(0)
    blocks = [each for size in (3, 8) for each in (nn.Conv2d(size, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU())]
    dense = nn.Sequential(*blocks, nn.Conv2d(8, 2, 1)).eval()
    dense[4].bias.uniform_(0, 1)  # also tells the channels apart
    dense[4].running_mean.normal_(0, 0.1)
    smaller = halved(dense, ADMM())
    kept = torch.isin(dense[4].bias, smaller[4].bias)
    found, wanted = smaller[:5](IMAGES), dense[:5](IMAGES)[:, kept]
    torch.testing.assert_close(
        torch.var_mean(found, (0, 2, 3)), torch.var_mean(wanted, (0, 2, 3)), atol=1e-4, rtol=1e-2
    )


@torch.no_grad()
def test_the_refit_keeps_earlier_zeros_and_leaves_unrelated_layers():
    torch.manual_seed(0)
    dense = nn.Sequential(*(nn.Conv2d(a, b, 1) for a, b in ((3, 8), (8, 8), (8, 8), (8, 2)))).eval()
    dense[1].weight[:4] = 0
    smaller = halved(dense, ADMM(), include="0")
    assert smaller[1].weight.shape[:2] == (8, 4)
    assert not smaller[1].weight[:4].any()
    assert same_weights(snapshot(smaller[2:]), snapshot(dense[2:]))


def test_taylor_sums_over_the_weights_that_write_and_read_a_channel():
    torch.manual_seed(0)
    dense = nn.Sequential(nn.Conv2d(3, 12, 3), nn.ReLU(), nn.AvgPool2d(3), nn.Flatten(), nn.Linear(48, 5)).eval()
    labels, smaller = torch.arange(64) % 5, deepcopy(dense)

    prune(smaller, Taylor(), sparsity=0.5, pattern="channels", refit=False, calibration=[(IMAGES, labels)])
    functional.cross_entropy(dense(IMAGES), labels).backward()
    writes, reads = ((layer.weight * layer.weight.grad).abs() for layer in (dense[0], dense[4]))
    scores = writes.sum((1, 2, 3)) + reads.view(5, 12, 4).sum((0, 2))
    assert torch.equal(smaller[0].weight, dense[0].weight[scores.topk(6).indices.sort().values])


@torch.no_grad()
def test_the_search_narrows_the_layer_that_can_spare_its_channels():
    torch.manual_seed(0)
    layers = [each for a, b in ((3, 16), (16, 16), (16, 16)) for each in (nn.Conv2d(a, b, 3, padding=1), nn.Tanh())]
    dense = nn.Sequential(*layers[:-1]).eval()
    dense[2].weight.copy_(dense[2].weight[:2].repeat(8, 1, 1, 1))  # only two different channels
    dense[2].bias.zero_()
    smaller = deepcopy(dense)
    prune(smaller, shrink=Shrinking(macs=0.5), calibration=[IMAGES])
    assert smaller[0].out_channels == 16
    assert smaller[2].out_channels == 7  # (3 + 7 + 7) / (3 + 16 + 16) is the most below a half
    assert error(smaller, dense) < 0.05


@torch.no_grad()
def test_refitting_a_residual_network_beats_slicing_it():
    torch.manual_seed(0)
    dense = ResidualCNN(channels=3, width=8)
    shades, others = (torch.randn(256, 1, 1, 1).expand(-1, 3, 8, 8) for _ in range(2))  # so that channels are alike
    for _ in range(30):  # for the norms' statistics
        dense(shades)
    assert error(halved(dense.eval(), ADMM(), shades), dense, others) < 0.5 * error(halved(dense), dense, others)


@torch.no_grad()
def test_a_resnet_that_the_search_has_narrowed_reloads_in_transformers(tmp_path):
    network = tiny_resnet()
    prune(network, shrink=Shrinking(macs=0.6), calibration=[IMAGES])
    network.save_pretrained(tmp_path)
    torch.testing.assert_close(type(network).from_pretrained(tmp_path)(OTHERS).logits, network(OTHERS).logits)


class PadsItself(nn.Conv2d):
    def forward(self, inputs):
        return super().forward(functional.pad(inputs, (0, 2, 0, 2)))


@pytest.mark.parametrize("side", [8, 32])
@torch.no_grad()
def test_a_layer_that_pads_as_it_runs_keeps_its_weights(side):
    torch.manual_seed(0)
    dense = nn.Sequential(PadsItself(3, 8, 3), nn.ReLU(), PadsItself(8, 8, 3), nn.ReLU(), nn.Conv2d(8, 2, 1)).eval()
    images = torch.randn(32, 3, side, side)
    refitted, sliced = halved(dense, images=images, refit=True), halved(dense, images=images)
    assert same_weights(snapshot(refitted[:4]), snapshot(sliced[:4]))
    assert error(refitted, dense, images) < error(sliced, dense, images)


class Awkward(nn.Module):
    """One layer's channels are an output too, and another's are never above zero."""

    def __init__(self):
        super().__init__()
        self.stem, self.shown, self.body = nn.Conv2d(3, 16, 3), nn.Conv2d(16, 4, 1), nn.Conv2d(16, 16, 3)
        self.squeeze, self.excite, self.head = nn.Conv2d(16, 4, 1), nn.Conv2d(4, 16, 1), nn.Linear(16, 3)
        nn.init.constant_(self.squeeze.bias, -100)

    def forward(self, images):
        features = self.stem(images).relu()
        shown, features = self.shown(features), self.body(features)
        features = features * self.excite(self.squeeze(features).relu()).sigmoid()
        return self.head(features.mean((2, 3))), shown


def test_the_search_gets_past_fixed_and_dead_channels_and_lists_of_names():
    torch.manual_seed(0)
    network = Awkward().eval()
    before = sum(weight.numel() for weight in network.parameters())
    batches = [(images, ["name"] * len(images)) for images in IMAGES[:19].split(8)]
    prune(network, shrink=Shrinking(0.6), calibration=batches)
    assert sum(weight.numel() for weight in network.parameters()) <= 0.6 * before
    assert network.shown.out_channels == 4
