"""Multiply-adds: counting them, and shrinking to a share of them."""

import pytest
import torch
from torch import nn

from prunelab import InputError, ResidualCNN, Shrink, Shrinking, prune
from prunelab.models.macs import multiply_adds
from prunelab.models.store import WeightStore
from tests.support import same_weights, snapshot, tiny_lm, token_batches

pytestmark = pytest.mark.filterwarnings("ignore::prunelab.PrunelabWarning")


def count(network, batch):
    return multiply_adds(WeightStore(network, torch.device("cpu")), batch)


def llama_by_hand(config, tokens):
    width, size = config.hidden_size, config.head_dim
    queries, keys = config.num_attention_heads * size, config.num_key_value_heads * size
    block = 2 * width * (queries + keys) + 3 * width * config.intermediate_size + 2 * tokens * queries
    return tokens * (config.num_hidden_layers * block + width * config.vocab_size)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_transformer_counts_its_layers_and_its_attention(attention):
    network = tiny_lm("llama")
    network.set_attn_implementation(attention)
    angles = 10 * network.config.head_dim // 2  # the rotary ones are a product too
    assert count(network, torch.ones(1, 10, dtype=torch.long)) - llama_by_hand(network.config, 10) in (0, angles)


@pytest.mark.parametrize(
    ("network", "shape", "expected"),
    [
        (nn.Conv2d(4, 6, 3, groups=2), (1, 4, 5, 5), 9 * 6 * 2 * 9),
        (nn.LSTM(4, 6, batch_first=True), (1, 5, 4), 5 * 4 * 6 * (4 + 6)),
        (nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), (1, 5, 8), 5 * (4 * 64 + 2 * 8 * 16 + 2 * 5 * 8)),
    ],
)
def test_fused_kernels_are_counted_too(network, shape, expected):
    assert count(network, torch.ones(shape)) == expected


def test_a_transformer_is_shrunk_to_a_share_of_the_first_models():
    network = tiny_lm("llama", num_hidden_layers=4, intermediate_size=128)
    before = llama_by_hand(network.config, 16)
    prune(network, stages=[Shrink(macs=0.8), Shrink(macs=0.6)], calibration=token_batches())
    assert 0.55 < llama_by_hand(network.config, 16) / before <= 0.6


def convolutions_by_hand(network, images):
    total = []
    layers = (module for module in network.modules() if isinstance(module, nn.Conv2d | nn.Linear))
    hooks = [
        each.register_forward_hook(lambda m, _, out: total.append(out.numel() * m.weight[0].numel())) for each in layers
    ]
    network.eval()(images)
    for hook in hooks:
        hook.remove()
    return sum(total)


def test_a_convolutional_network_is_shrunk_to_a_share():
    torch.manual_seed(0)
    network, images = ResidualCNN(channels=3, width=16), torch.rand(32, 3, 16, 16)
    before = convolutions_by_hand(network, images)
    prune(network, shrink=Shrinking(macs=0.5), calibration=[images])
    assert 0.48 < convolutions_by_hand(network, images) / before <= 0.5


def test_a_share_out_of_reach_is_refused_before_any_change():
    network = tiny_lm("llama")
    before = snapshot(network)
    with pytest.raises(InputError, match=r"shrink.macs is 0.01, but .* can't get below"):
        prune(network, shrink=Shrinking(macs=0.01), calibration=token_batches())
    assert same_weights(snapshot(network), before)
    with pytest.raises(InputError, match="Give one of"):
        Shrinking(0.5, macs=0.5)


def test_every_summary_shows_them(fit):
    block = 12 * 16 * 16 + 2 * 16 * 16
    dense, halved = (16 * (blocks * block + 16 * 64) for blocks in (2, 1))
    masked = fit("--trainer.max_steps=0", name="masked")
    assert masked.result["macs"] == {"input": [16], "start": dense, "final": dense}
    assert f"{dense:,}" in masked.out
    shrunk = fit("--trainer.max_steps=0", "--pruning.sparsity=null", "--shrink={macs: 0.6, units: [layers]}")
    assert shrunk.result["macs"]["final"] == halved
    assert shrunk.result["shrinking"]["macs"] == pytest.approx(halved / dense)
