from copy import deepcopy

import pytest
import torch
from torch import nn

from prunelab import InputError, LeNet, ResidualCNN, load, prune
from prunelab.export.writing import Provenance, write_export
from tests.support import same_weights, snapshot, tiny_resnet

IMAGES = torch.rand(4, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def halve(network, **options):
    return prune(network, sparsity=0.5, pattern="channels", calibration=[IMAGES], **options)


@torch.no_grad()
def test_slicing_a_residual_network_gives_the_function_of_zeroing():
    torch.manual_seed(0)
    zeroed = ResidualCNN(channels=3, width=4).eval()
    norms = {name: module for name, module in zeroed.named_modules() if isinstance(module, nn.BatchNorm2d)}
    for norm in norms.values():
        norm.bias.uniform_(0, 0.2)  # also tells the channels apart
    sliced = deepcopy(zeroed)
    assert halve(sliced).sparsity == 0.5
    for name, norm in norms.items():
        gone = ~torch.isin(norm.bias, sliced.get_submodule(name).bias)
        assert 2 * gone.sum() == len(gone)
        norm.weight[gone] = norm.bias[gone] = 0
    torch.testing.assert_close(sliced(IMAGES), zeroed(IMAGES))
    assert {name: w.shape for name, w in snapshot(sliced).items()} == {
        name: w.shape for name, w in snapshot(ResidualCNN(channels=3, width=2)).items()
    }


@torch.no_grad()
def test_the_channels_with_the_least_norm_go():
    network = nn.Sequential(nn.Conv2d(3, 4, 1, bias=False), nn.Conv2d(4, 2, 1))
    network[0].weight.copy_(torch.tensor([2.0, 4, 1, 3]).view(4, 1, 1, 1))
    network[1].weight.fill_(1)
    halve(network)
    assert network[0].weight[:, 0].flatten().tolist() == [4, 3]


@torch.no_grad()
def test_slicing_around_a_grouped_convolution_gives_the_function_of_zeroing():
    torch.manual_seed(0)
    zeroed = nn.Sequential(nn.Conv2d(3, 16, 1), nn.ReLU(), nn.Conv2d(16, 8, 3, groups=2), nn.ReLU(), nn.Conv2d(8, 2, 1))
    sliced = deepcopy(zeroed)
    halve(sliced)
    for index in (0, 2):
        gone = ~torch.isin(zeroed[index].bias, sliced[index].bias)
        assert 2 * gone.sum() == len(gone)
        zeroed[index].weight[gone] = zeroed[index].bias[gone] = 0
    torch.testing.assert_close(sliced(IMAGES), zeroed(IMAGES))


def grouped():
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.Conv2d(16, 16, 3, groups=16), nn.Conv2d(16, 8, 3, groups=4)),
        *(nn.GroupNorm(2, 8), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(32, 5)),
    ).eval()


@torch.no_grad()
def test_grouped_and_depthwise_convolutions_shrink_and_reload(tmp_path):
    network = grouped()
    halve(network)
    assert [tuple(network[i].weight.shape[:2]) for i in (0, 2, 3, 7)] == [(8, 3), (8, 1), (4, 2), (5, 16)]
    write_export(tmp_path / "model", network, torch.float32, None, Provenance(), IMAGES)
    torch.testing.assert_close(load(tmp_path / "model", grouped())(IMAGES), network(IMAGES))


@pytest.mark.filterwarnings("ignore::prunelab.PrunelabWarning")
@pytest.mark.parametrize("layer_type", ["basic", "bottleneck"])
@pytest.mark.parametrize("sparsity", [0.3, 0.5])
@torch.no_grad()
def test_a_resnet_reloads_with_plain_transformers_and_keeps_its_classes(layer_type, sparsity, tmp_path):
    network = tiny_resnet(layer_type=layer_type)
    prune(
        nn.Sequential(network) if sparsity == 0.3 else network,
        sparsity=sparsity,
        pattern="channels",
        calibration=[IMAGES],
    )
    network.save_pretrained(tmp_path)
    loaded = type(network).from_pretrained(tmp_path)
    assert loaded.config.hidden_sizes[1] == pytest.approx(32 * (1 - sparsity), abs=2)
    assert loaded(IMAGES).logits.shape == (4, 2)
    torch.testing.assert_close(loaded(IMAGES).logits, network(IMAGES).logits)


def test_a_layer_coupled_to_an_excluded_one_is_reported():
    network = ResidualCNN(channels=3, width=4)
    network.blocks[2].requires_grad_(False)
    report = halve(network, exclude="stem")
    assert "coupled" in report.skipped["blocks.0.body.2.0.weight"]
    assert [network.blocks[0].body[i][0].out_channels for i in (0, 2)] == [2, 4]
    assert not any(parameter.requires_grad for parameter in network.blocks[2].parameters())
    assert network.training


def test_a_perceptron_loses_hidden_units():
    network = LeNet(inputs=3 * 16 * 16)
    halve(network)
    assert [layer.out_features for layer in list(network)[1::2]] == [150, 50, 10]


class Rigid(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.head = nn.Conv2d(3, 6, 16), nn.Linear(6, 2)

    def forward(self, images):
        return self.head(self.convolution(images).view(len(images), 6))


def test_a_size_written_into_forward_is_refused_before_any_change():
    network = Rigid()
    before = snapshot(network)
    with pytest.raises(InputError, match="doesn't run with fewer channels"):
        halve(network)
    assert same_weights(snapshot(network), before)
