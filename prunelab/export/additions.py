"""The part of an export that holds a prefix, a prompt or bottleneck adapters."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_model
from torch import nn

from prunelab.compat.lightning import isolate_rng
from prunelab.core.errors import InputError, first_line
from prunelab.finetune.adapter import Adapter
from prunelab.finetune.extension import Extended, Extension
from prunelab.finetune.prompts import PrefixTuning, PromptTuning

_WEIGHTS = Path("additions", "weights.safetensors")  # in a folder, where transformers won't take it for a shard
_KINDS: dict[str, type[Extension]] = {cls.__name__: cls for cls in (Adapter, PrefixTuning, PromptTuning)}


def describe_additions(network: nn.Module) -> dict[str, Any] | None:
    if not isinstance(network, Extended):
        return None
    kind = next(name for name, cls in _KINDS.items() if isinstance(network.extension, cls))
    return without_text({"kind": kind, "settings": asdict(network.extension)})  # type: ignore[call-overload]


def without_text(description: dict[str, Any]) -> dict[str, Any]:
    """The text that a prompt began as is the user's, and its trained embeddings load without it."""
    settings = description["settings"]
    return (
        description | {"settings": settings | {"init": "random", "text": None}} if settings.get("text") else description
    )


def save_additions(network: Extended, folder: Path) -> None:
    (folder / _WEIGHTS).parent.mkdir()
    save_model(network.additions, str(folder / _WEIGHTS))


def extension_of(description: dict[str, Any], folder: Path) -> Extension:
    if description["kind"] not in _KINDS:
        raise InputError(f"{folder} holds a {description['kind']}, which this prunelab doesn't know. Upgrade it.")
    return _KINDS[description["kind"]](**description["settings"])


def with_additions(network: nn.Module, description: dict[str, Any] | None, folder: Path) -> nn.Module:
    if description is None:
        return network
    with isolate_rng():
        extended = extension_of(description, folder).extend(network)
    try:
        extended.additions.load_state_dict(load_file(folder / _WEIGHTS), assign=True)
    except (OSError, RuntimeError, SafetensorError) as error:
        raise InputError(f"{folder / _WEIGHTS} can't be loaded: {first_line(error, 2)}") from error
    return extended
