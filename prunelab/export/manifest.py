"""prunelab.json: what an export holds."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from prunelab import __version__
from prunelab.core.errors import InputError
from prunelab.core.files import digest, read_versioned_json, write_json
from prunelab.export.additions import describe_additions
from prunelab.export.examples import InputShapes
from prunelab.pruning.report import count_zeros
from prunelab.runs.migrations import renamed_classes

MANIFEST = "prunelab.json"
FORMAT_VERSION = 1


def count_tensors(network: nn.Module) -> dict[str, dict[str, Any]]:
    counts = {}
    for name, tensor in network.named_parameters():
        zeros = count_zeros(tensor)
        counts[name] = {"shape": list(tensor.shape), "zeros": zeros, "sparsity": zeros / max(1, tensor.numel())}
    return counts


def write_manifest(folder: Path, network: nn.Module, inputs: InputShapes | None, details: Mapping[str, Any]) -> None:
    """`details` may have `network`: the `class_path` and `init_args` of one that isn't a Hugging Face model."""
    content = {
        "format_version": FORMAT_VERSION,
        "format": "safetensors",
        "prunelab": __version__,
        "network": None,
        "has_card": True,
        "additions": describe_additions(network),
        "inputs": inputs,
        "id2label": vars(network).get("id2label"),
        "tensors": count_tensors(network),
    }
    write_json(folder / MANIFEST, content | dict(details))


def seal(folder: Path) -> None:
    """Enter the checksums of the weights, which loading then checks."""
    files = [*sorted(folder.glob("*.safetensors")), *folder.glob("additions/*.safetensors")]
    sums = {file.relative_to(folder).as_posix(): digest([file]) for file in files}
    write_json(folder / MANIFEST, (read_manifest(folder) or {}) | {"sha256": sums})


def check_seal(folder: Path) -> None:
    for name, expected in (read_manifest(folder) or {}).get("sha256", {}).items():
        if not (folder / name).is_file() or digest([folder / name]) != expected:
            raise InputError(
                f"{folder / name} can't be loaded: it is missing or damaged, as it doesn't match its checksum. Export "
                f"it again. If you changed it yourself, remove sha256 from {MANIFEST}."
            )


def read_manifest(folder: Path) -> dict[str, Any] | None:
    file = folder / MANIFEST
    return renamed_classes(read_versioned_json(file, FORMAT_VERSION)) if file.is_file() else None
