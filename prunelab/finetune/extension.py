"""Fine-tuning that adds parameters which can't be folded into the network's own."""

from abc import abstractmethod
from typing import Any

from torch import nn

from prunelab.core.errors import InputError
from prunelab.finetune.base import Finetune
from prunelab.pruning.masks import Masks


class Extended(nn.Module):
    """A Hugging Face model with what was trained beside it. Any other attribute, such as `config`, is the model's."""

    def __init__(self, base: nn.Module, additions: nn.Module, extension: "Extension") -> None:
        super().__init__()
        self.base = base
        self.additions = additions
        self.extension = extension
        self.train(base.training)

    def forward(self, input_ids: Any = None, **inputs: Any) -> Any:
        return self.base(**inputs) if input_ids is None else self.base(input_ids, **inputs)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name in ("base", "save_pretrained"):  # that would leave the additions out
                raise
            return getattr(self.base, name)


class Extension(Finetune):
    """A dataclass whose fields the export stores, so that `load` can build the same additions."""

    freezes_weights = True

    @abstractmethod
    def extend(self, network: nn.Module) -> Extended:
        """Build the additions. Their values come later, from `initialise` or from an export."""

    def initialise(self, network: Extended, tokenizer: Any | None) -> None:
        pass

    @property
    def virtual_tokens(self) -> int:
        """How much of the model's context the additions take."""
        return 0

    def check(self, network: nn.Module) -> None:
        if not hasattr(network, "base_model_prefix"):
            raise InputError(
                f"model.finetune is {type(self).__name__}, which needs a Hugging Face model, and "
                f"{type(network).__name__} isn't one. Use LoRA, BitFit or Full."
            )

    def attach(self, network: nn.Module, masks: Masks) -> None:
        assert isinstance(network, Extended)
        network.base.requires_grad_(False)
        network.additions.requires_grad_(True)


def base_of(network: nn.Module) -> nn.Module:
    """The part of a network that gets pruned."""
    return network.base if isinstance(network, Extended) else network
