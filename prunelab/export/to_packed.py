"""Make a packed folder from the safetensors export."""

import shutil
from copy import deepcopy
from pathlib import Path

import torch
from torch import nn

from prunelab.core.errors import ExportError
from prunelab.core.files import size_of, write_json
from prunelab.core.paging import mapped_tensors
from prunelab.export.loading import load_dense, load_paged
from prunelab.export.manifest import MANIFEST, read_manifest, seal
from prunelab.export.packed import PACKED_WEIGHTS, save_packed
from prunelab.models.pretrained import weight_files

_LARGEST_HELD = 2**28  # bytes; a larger model passes through files


def write_packed(source: Path, folder: Path, network: nn.Module | None = None) -> None:
    paged = size_of(source) > _LARGEST_HELD
    shards = weight_files(str(source), None)
    dense = [*(shard.name for shard in shards), "model.safetensors.index.json"]
    shutil.copytree(source, folder, ignore=lambda where, _: dense if Path(where) == source else ())
    tensors = {name: tensor for shard in shards for name, tensor in mapped_tensors(shard).items()}
    save_packed(tensors, folder / PACKED_WEIGHTS, paged)
    write_json(folder / MANIFEST, (read_manifest(source) or {}) | {"format": "packed"})
    expected, found = (
        (load_paged if paged else load_dense)(each, deepcopy(network)).state_dict() for each in (source, folder)
    )
    if expected.keys() != found.keys() or not all(torch.equal(expected[name], found[name]) for name in expected):
        raise ExportError("The packed export, once reloaded, has other weights than the safetensors one.")
    seal(folder)
