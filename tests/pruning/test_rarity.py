"""Neurons that the calibration data happens to leave idle."""

import pytest
import torch

from prunelab import ADMM, prune
from prunelab.pruning.calibration.rarity import SAMPLE_ENERGY, unseen_energy
from prunelab.pruning.calibration.statistics import InputStatistics
from tests.support import tiny_lm

pytestmark = pytest.mark.filterwarnings("ignore::prunelab.PrunelabWarning")


def unseen(rows, lengths):
    inputs = InputStatistics(rows.shape[1], SAMPLE_ENERGY, rows.device)
    inputs.add(rows, lengths)
    return unseen_energy(inputs)


def test_nothing_is_unseen_where_every_sample_fires_alike():
    assert unseen(torch.tensor([1.0, 5, 0]).expand(9, 3), [1, 3, 5]) == pytest.approx(0, abs=1e-9)


def test_inputs_that_one_sample_each_has_fired_say_how_much_is_unseen():
    """Each has 2 * 2 from its one sample, where four even samples would each give a quarter of that."""
    assert unseen(2 * torch.eye(4), [1] * 4) == pytest.approx(10 * (4 - 1))


@pytest.mark.parametrize("refit", [True, False])
@pytest.mark.parametrize("batch_size", [1, 12])
@torch.no_grad()
def test_strong_neurons_for_topics_that_calibration_lacks_stay(batch_size, refit):
    """Neuron t fires for token t. Each text repeats one of the first 12 tokens, whose neurons do the least."""
    network = tiny_lm("gpt2", vocab_size=16, hidden_size=32, n_inner=16, num_hidden_layers=1).transformer
    block, axes = network.h[0], torch.eye(32)
    network.wte.weight.copy_(axes[:16])
    network.wpe.weight.zero_()
    block.attn.c_proj.weight.zero_()
    block.mlp.c_fc.weight.copy_(axes[:, :16])
    block.mlp.c_fc.bias.fill_(-3)
    block.mlp.c_proj.weight.copy_(axes[16:] * torch.tensor([0.01] * 4 + [0.02] * 8 + [0.04] * 4)[:, None])
    texts = list(torch.arange(12)[:, None].repeat(1, 8).split(batch_size))
    prune(network, ADMM(), 0.25, pattern="neurons", refit=refit, calibration=texts, calibration_precision="fp32")
    assert block.mlp.c_fc.weight[:16].argmax(0).tolist() == list(range(4, 16))
