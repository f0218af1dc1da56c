"""Low-rank adaptation that keeps a network's zeros."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import nn

from prunelab.core.errors import InputError, check_at_least, check_fraction, check_positive
from prunelab.core.notes import note
from prunelab.core.paging import spiller
from prunelab.finetune.base import Finetune
from prunelab.finetune.roles import FUSED, KEY, QUERY, VALUE, attention_layers
from prunelab.models.scope import Patterns, as_patterns, find_scope
from prunelab.models.targets import Target, is_conv1d_projection, is_projection
from prunelab.pruning.masks import Masks

PRESETS = {"qv": QUERY | VALUE | FUSED, "qkv": QUERY | KEY | VALUE | FUSED, "attention": set(), "all": set()}


@dataclass(frozen=True)
class LoRA(Finetune):
    """Train W + mask * (B @ A) * alpha / rank, with W frozen (Hu et al., 2021). Merging keeps every zero.

    Args:
        rank: The inner width of B @ A.
        alpha: Scales the update.
        dropout: On the adapter's input.
        targets: qv (query and value), qkv, attention, all (the default: every linear layer but the head), or glob
            patterns over module names.
    """

    rank: int = 8
    alpha: float = 16.0
    dropout: float = 0.0
    targets: Patterns = None

    freezes_weights = True
    narrows_frozen = True

    def __post_init__(self) -> None:
        check_at_least("model.finetune.rank", self.rank, 1)
        check_positive("model.finetune.alpha", self.alpha)
        check_fraction("model.finetune.dropout", self.dropout)

    def check(self, network: nn.Module) -> None:
        self._layers(network)

    def attach(self, network: nn.Module, masks: Masks) -> None:
        from peft import LoraConfig  # takes seconds

        from prunelab.compat.peft import MaskedLoRALayer

        layers, others = self._layers(network)
        if others:
            note(f"LoRA leaves {len(others)} layers frozen that aren't plain linear ones, such as {others[0].name}.")
        if self.targets == "qv" and (fused := [layer.name for layer in layers if _last_name(layer) in FUSED]):
            note(f"Query, key and value are one layer in {fused[0]}, so LoRA adapts the keys too.")
        network.requires_grad_(False)
        config = LoraConfig(r=self.rank, lora_alpha=cast(int, self.alpha), lora_dropout=self.dropout)
        for target in layers:  # one by one: given names, peft would also adapt a mixture's fused experts, with no mask
            layer = MaskedLoRALayer(target.module, is_conv1d_projection(target.module), masks.of, config)
            network.set_submodule(target.name, layer)

    def detach(self, network: nn.Module) -> None:
        for name, layer in lora_layers(network):
            layer.merge()
            network.set_submodule(name, layer.get_base_layer())

    @contextmanager
    def merged(self, network: nn.Module) -> Iterator[None]:
        layers = [layer for _, layer in lora_layers(network)]
        for layer in layers:
            layer.merge()
        try:
            yield
        finally:
            for layer in layers:
                layer.unmerge()  # through the mask as it is now, so newly pruned weights stay at zero

    def _layers(self, network: nn.Module) -> tuple[list[Target], list[Target]]:
        """The selected layers that can be adapted, and the others."""
        if isinstance(self.targets, str) and self.targets in PRESETS:
            layers, others = linear_layers(network)
            if self.targets != "all":
                attention, names = attention_layers(network), PRESETS[self.targets]
                layers = [t for t in layers if t.module in attention and (not names or _last_name(t) in names)]
                others = []
        else:
            layers, others = linear_layers(network, as_patterns(self.targets))
        if not layers:
            raise InputError(
                f"model.finetune is {type(self).__name__}, but it finds no untied linear layer to adapt. "
                "Change model.finetune.targets, or use Full."
            )
        return layers, others


def linear_layers(network: nn.Module, patterns: Sequence[str] = ()) -> tuple[list[Target], list[Target]]:
    """The selected layers that are plain linear ones, and the others."""
    selected = find_scope(network, patterns, include_key="model.finetune.targets").targets
    uses = Counter(weight for _, weight in network.named_parameters(remove_duplicate=False))
    layers = [
        target
        for target in selected
        if type(target) is Target  # the other kinds are computed, or read without calling their layer
        and target.observable
        and is_projection(target.module)
        and target.module is not network
        and uses[target.weight] == 1  # merging would change what it is tied to
    ]
    return layers, [target for target in selected if target not in layers]


def _last_name(target: Target) -> str:
    return target.name.rpartition(".")[2]


def lora_layers(network: nn.Module) -> list[tuple[str, Any]]:
    return [(name, module) for name, module in network.named_modules() if hasattr(module, "lora_A")]


def narrow_frozen(network: nn.Module, dtype: torch.dtype, on_disk: bool = False) -> None:
    """Hold the weights under LoRA's adapters in `dtype`, if that is smaller. They are widened for each product."""
    convert = spiller(on_disk)
    for _, layer in lora_layers(network):
        layer.narrow(dtype, convert)


def widen_frozen(network: nn.Module, on_disk: bool = False) -> None:
    convert = spiller(on_disk)
    for _, layer in lora_layers(network):
        layer.widen(convert)
