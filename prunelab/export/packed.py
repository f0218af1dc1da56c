"""A lossless format that doesn't store zeros: in safetensors, a tensor's other values and one bit for each place."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from prunelab.core.errors import InputError
from prunelab.core.files import check_version
from prunelab.core.paging import mapped_tensors, spiller
from prunelab.export.header import sort_metadata
from prunelab.runtime.packed_tensor import PackedTensor, pack

PACKED_WEIGHTS = "packed.safetensors"  # not model.safetensors, which transformers would open with random weights
_FORMAT_VERSION = 3
_PARTS = ("values", "mask", "scales")


def save_packed(tensors: Mapping[str, Tensor], file: Path, on_disk: bool = False) -> None:
    """A tensor that packing wouldn't make smaller is stored as it is."""
    stored, shapes, grids, spill = {}, {}, {}, spiller(on_disk)
    for name, tensor in tensors.items():
        packed = pack(tensor)
        if packed is None:
            stored[name] = tensor.contiguous()
            continue
        stored |= {f"{name}:{key}": spill(part) for key in _PARTS if (part := getattr(packed, key)) is not None}
        shapes[name] = list(tensor.shape)
        if packed.bits:
            dtype = str(packed.dtype).removeprefix("torch.")
            grids[name] = {"bits": packed.bits, "dtype": dtype, "transposed": packed.transposed, "table": packed.table}
    metadata = {"format_version": _FORMAT_VERSION, "shapes": shapes, "grids": grids}
    save_file(stored, file, {key: json.dumps(value) for key, value in metadata.items()})
    sort_metadata(file)


def read_stored(file: Path) -> Iterator[tuple[str, Tensor | PackedTensor]]:
    """Each tensor as it is stored, mapped from the file."""
    try:
        yield from _entries(file)
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{file} can't be loaded: it is damaged ({error!r:.100}). Export it again.") from error


def _entries(file: Path) -> Iterator[tuple[str, Tensor | PackedTensor]]:
    with safe_open(file, "numpy") as stored:
        metadata = stored.metadata()
    check_version(int(metadata["format_version"]), _FORMAT_VERSION, str(file))
    shapes, grids = (json.loads(metadata.get(key, "{}")) for key in ("shapes", "grids"))
    tensors = mapped_tensors(file)
    for key, values in tensors.items():
        name, _, part = key.rpartition(":")
        if name not in shapes:
            yield key, values
        elif part == "values":
            grid = dict(grids.get(name, {}))
            dtype = getattr(torch, grid.pop("dtype")) if grid else values.dtype
            mask, scales = tensors[f"{name}:mask"], tensors.get(f"{name}:scales")
            packed = PackedTensor(tuple(shapes[name]), dtype, values, mask, scales, **grid)
            if not packed.is_consistent():
                raise ValueError(f"the mask of {name} doesn't match its values")
            yield name, packed


def read_packed(file: Path) -> Iterator[tuple[str, Tensor, int]]:
    """Each tensor, whole again, with the bytes that it takes in the file."""
    for name, stored in read_stored(file):
        yield name, stored.clone() if isinstance(stored, Tensor) else stored.unpacked(), stored.nbytes
