"""What pruning did: zeros counted from the weights, what was left alone, fallbacks and time."""

from dataclasses import dataclass

from torch import Tensor, nn

from prunelab.compat.torch import whole
from prunelab.models.scope import Scope


@dataclass(frozen=True)
class LayerCount:
    name: str
    size: int
    zeros: int


@dataclass(frozen=True)
class PruningReport:
    """The state of a pruned network. For a pattern that shrinks it, read "units removed" for zeros.

    Attributes:
        layers: Each target's name, size and zeros.
        skipped: Each parameter left alone, and why.
        model_sparsity: The share of zeros among all parameters.
        notes: Each fallback, with the layers that it applied to.
        seconds: The time taken to `calibrate` and to `prune`.
        rounded_zeros: How many weights quantising has rounded to zero. The other figures leave them out.
    """

    layers: list[LayerCount]
    skipped: dict[str, str]
    model_sparsity: float
    notes: dict[str, list[str]]
    seconds: dict[str, float]
    rounded_zeros: int = 0

    @property
    def sparsity(self) -> float:
        """The share of zeros among the targeted weights."""
        return sum(layer.zeros for layer in self.layers) / sum(layer.size for layer in self.layers)


def count_zeros(tensor: Tensor) -> int:
    return tensor.numel() - int(whole(tensor.detach()).count_nonzero())


def share_of_zeros(network: nn.Module) -> float:
    parameters = list(network.parameters())
    return sum(map(count_zeros, parameters)) / sum(parameter.numel() for parameter in parameters)


def count_layers(scope: Scope) -> list[LayerCount]:
    return [LayerCount(target.name, target.size, count_zeros(target.values())) for target in scope.targets]
