"""A named network on the meta device: its shapes, with no weight read or downloaded."""

from pathlib import Path

import torch
from torch import nn

from prunelab.compat.transformers import build_model
from prunelab.export.additions import extension_of
from prunelab.export.loading import export_in, open_network
from prunelab.export.manifest import read_manifest
from prunelab.models.pretrained import is_gguf, read_config
from prunelab.models.timm import is_narrowed


def meta_network(name: str, dtype: torch.dtype, revision: str | None) -> nn.Module:
    name = export_in(name)
    manifest = read_manifest(Path(name))
    if is_gguf(Path(name)) or (manifest and not Path(name, "config.json").is_file()):
        return open_network(name, dtype, revision).to("meta")  # only the weights say what their shapes are
    model_class, config = read_config(name, revision)
    if is_narrowed(config):
        return open_network(name, dtype, revision).to("meta")
    with torch.device("meta"):
        empty = build_model(model_class, config, dtype)
        additions = (manifest or {}).get("additions")
        return extension_of(additions, Path(name)).extend(empty) if additions else empty


def stored_dtype(name: str, revision: str | None) -> torch.dtype | None:
    """As its config states it, if it has one."""
    name = export_in(name)
    has_config = not Path(name).exists() or Path(name, "config.json").is_file()
    return read_config(name, revision)[1].dtype if has_config else None
