"""What pruning did: zeros counted from the weights, what was left alone, fallbacks and time."""

import re
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from prunelab.compat.torch import tree_map, whole
from prunelab.core.secrets import redacted
from prunelab.models.scope import Scope

HISTORY = "_prunelab_history"  # on a network that has been through stages, until `save` writes it down


@dataclass(frozen=True)
class LayerCount:
    name: str
    size: int
    zeros: int


@dataclass(kw_only=True)
class StageReport:
    """A model after one stage.

    Attributes:
        name: The stage's class, and `title` the same with its main settings.
        sparsity: The share of the targeted weights that are pruned.
        packed_bytes: The size of its parameters in the packed format.
        metrics: On the test split, in a run that is scored.
        steps: The optimizer steps of a Train.
        reused: Whether another run did the work.
        details: What else the stage has to tell, such as how far a Rotate moved the outputs.
    """

    name: str
    title: str
    settings: dict[str, Any] = field(default_factory=dict)
    parameters: int | None = None
    sparsity: float | None = None
    packed_bytes: int | None = None
    seconds: float = 0.0
    metrics: dict[str, float] = field(default_factory=dict)
    steps: int = 0
    reused: bool = False
    details: dict[str, Any] = field(default_factory=dict)

    def for_export(self) -> dict[str, Any]:
        """With nothing that comes from the data or the machine, and without the user's folders and secrets."""
        public = redacted(tree_map(_without_folders, self.settings))
        facts = {"name": self.name, "settings": public, "parameters": self.parameters, "sparsity": self.sparsity}
        facts |= {"steps": self.steps or None, "skipped": "skipped" in self.details or None}
        facts["rounded"] = self.details.get("rounded")
        return {key: value for key, value in facts.items() if value is not None}


def _without_folders(value: Any) -> Any:
    """A path may be one argument in a class's text, and may have any character. It ends where the next one begins."""
    return re.sub(r"[^=\[/\\]*[/\\](?:(?:(?!, \w+=).)*[/\\])?", "", value) if isinstance(value, str) else value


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
        stages: The model after each stage.
        tokenizer: The new one, if the vocabulary has been cut.
    """

    layers: list[LayerCount]
    skipped: dict[str, str]
    model_sparsity: float
    notes: dict[str, list[str]]
    seconds: dict[str, float]
    rounded_zeros: int = 0
    stages: list[StageReport] = field(default_factory=list)
    tokenizer: Any | None = None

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
