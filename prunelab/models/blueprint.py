"""Find a Hugging Face model's structure by building it, with no weights, under other settings."""

import re
from collections.abc import Collection, Mapping
from copy import deepcopy
from typing import Any

import torch
from torch import nn

from prunelab.compat.transformers import build_model

ConfigChanges = Mapping[str, Any]
_HARMLESS = re.compile(r"^_|drop|^p$|^training$|layer_(id|idx|index|num|number)$|^(layer|block)_?(id|idx)?$")


class Blueprint:
    """Whatever it accepts, `from_pretrained` can build too. Changes are to the text model's config."""

    def __init__(self, model: Any) -> None:
        self.model, self.config = model, model.config
        stock = (kind for kind in type(model).__mro__ if kind.__module__.startswith("transformers.models"))
        self._class = next((kind for kind in stock if not kind.__name__.endswith("PreTrainedModel")), type(model))

    def configured(self, changes: ConfigChanges) -> Any | None:
        config = deepcopy(self.config)
        try:
            config.get_text_config().update(dict(changes))
            return type(config).from_dict(config.to_dict())
        except Exception:  # each config class validates in its own way
            return None

    def built(self, changes: ConfigChanges) -> nn.Module | None:
        try:
            with torch.device("meta"):
                return build_model(self._class, self.configured(changes), torch.float32)
        except Exception:  # and so does each model
            return None

    def axes(self, changes: ConfigChanges) -> dict[str, list[int]]:
        """The axes of each parameter or stored buffer that the changes would shorten. Empty if they can't be made."""
        before, after = (each.state_dict() if each else {} for each in (self.built({}), self.built(changes)))
        if before.keys() != after.keys():
            return {}
        shapes = {name: zip(before[name].shape, after[name].shape, strict=True) for name in before}
        found = {name: [axis for axis, (old, new) in enumerate(pairs) if old != new] for name, pairs in shapes.items()}
        return {name: axes for name, axes in found.items() if axes}

    def adopt(self, changes: ConfigChanges, but: Collection[nn.Module] = ()) -> None:
        """Update the config, and the numbers that modules took from it, `but` some. The caller cuts the weights."""
        before, after = (dict(each.named_modules()) if each else {} for each in (self.built({}), self.built(changes)))
        for name, module in self.model.named_modules():
            for key, value in vars(after[name]).items() if name in after and module not in but else ():
                if isinstance(value, int | float | tuple) and value != vars(before[name]).get(key):
                    vars(module)[key] = value
        self.update_config(changes)

    def update_config(self, changes: ConfigChanges) -> None:
        """And the copies of it that modules hold."""
        text = self.config.get_text_config()
        held = [vars(module).get("config") for module in self.model.modules()] if text is not self.config else []
        for config in {id(each): each for each in (text, *held) if type(each) is type(text)}.values():
            config.update(deepcopy(dict(changes)))


def differing_setting(block: nn.Module, twin: nn.Module) -> tuple[str, str] | None:
    """The name of a module in a block, and a number or word that the same module in its twin has otherwise."""
    twins = dict(twin.named_modules())
    for name, module in block.named_modules():
        for key, value in vars(module).items():
            is_setting = isinstance(value, int | float | str | None) and not _HARMLESS.search(key)
            if is_setting and vars(twins.get(name, module)).get(key, value) != value:
                return name, key
    return None
