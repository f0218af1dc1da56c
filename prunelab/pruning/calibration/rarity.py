"""How much of a layer's inputs the calibration data has missed.

In a classifier's late blocks, a neuron may fire for one class in a thousand. A hundred samples leave most such neurons
idle, so they look useless. As in Good-Turing estimation, what single samples gave some inputs says what is in store
for the others.
"""

import torch
from torch import Tensor

from prunelab.pruning.calibration.statistics import InputStatistics, InputSum

_WEIGHT = 10  # a ViT did better on held-out photographs with this than with 3
_MOST_FROM_ONE = 10  # median energies, so that a few massive activations don't speak for all


class _SampleEnergy(InputSum):
    """Each input's energy in a sample, and its square: (2, inputs + 1). The last input is a constant."""

    by_sample = True

    def term(self, inputs: Tensor) -> Tensor:
        energy = torch.cat([inputs.square().sum(0), inputs.new_tensor([len(inputs)])]).cpu().double()
        return torch.stack([energy, energy.square()])


SAMPLE_ENERGY = _SampleEnergy()


def unseen_energy(inputs: InputStatistics) -> float:
    """To add to each input's own. It is near zero if every input fires about as much in every sample."""
    total, squares = inputs[SAMPLE_ENERGY]
    from_one = squares / total.clamp(min=1e-300)  # the energy that a typical sample gave, among those that gave it
    if_even = total * from_one[-1] / total[-1]
    excess = (from_one - if_even)[:-1].clamp(0, _MOST_FROM_ONE * float(total[:-1].median()))
    return _WEIGHT * float(excess.mean())


def credit_unseen(inputs: InputStatistics) -> None:
    """For statistics that no other layer shares."""
    inputs.gram.diagonal().add_(unseen_energy(inputs))
