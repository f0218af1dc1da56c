"""Fine-tuning of biases alone."""

from dataclasses import dataclass
from typing import Literal

from torch import nn

from prunelab.core.errors import InputError, check_choice
from prunelab.finetune.base import Finetune
from prunelab.finetune.roles import attention_layers
from prunelab.models.blocks import find_blocks
from prunelab.models.targets import is_norm
from prunelab.pruning.masks import Masks

Biases = Literal["attention", "feed_forward", "norm", "all"]


@dataclass(frozen=True)
class BitFit(Finetune):
    """Train the biases, and nothing else (Ben Zaken et al., 2022).

    Args:
        biases: Whose: attention, feed_forward (the other layers inside the blocks), norm or all.
    """

    biases: Biases = "all"

    default_learning_rate = 1e-3

    freezes_weights = True

    def __post_init__(self) -> None:
        check_choice("model.finetune.biases", self.biases, Biases)

    def check(self, network: nn.Module) -> None:
        if not self._chosen(network):
            kind = "" if self.biases == "all" else f"{self.biases} "
            raise InputError(f"model.finetune is BitFit, but {type(network).__name__} has no {kind}biases. Use LoRA.")

    def attach(self, network: nn.Module, masks: Masks) -> None:
        network.requires_grad_(False)
        for bias in self._chosen(network):
            bias.requires_grad_(True)

    def _chosen(self, network: nn.Module) -> list[nn.Parameter]:
        everything = set(network.modules())
        norms, attention = set(filter(is_norm, everything)), attention_layers(network)
        in_blocks = {layer for block in find_blocks(network) for layer in block.modules()}
        owners = {
            "attention": attention - norms,
            "feed_forward": in_blocks - attention - norms,
            "norm": norms,
            "all": everything,
        }[self.biases]
        return [p for owner in owners for name, p in owner.named_parameters(recurse=False) if name.endswith("bias")]
