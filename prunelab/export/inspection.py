"""Count the zeros in stored weights, and tell their pattern, whatever the format."""

import pickle
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from prunelab.core.errors import InputError, first_line, required
from prunelab.export.frozen_file import find_frozen, frozen_of
from prunelab.export.loading import export_in
from prunelab.export.packed import PACKED_WEIGHTS, read_packed
from prunelab.export.to_gguf import read_gguf
from prunelab.models.pretrained import load_pretrained
from prunelab.pruning.report import count_zeros

_LEAST_SPARSITY = 0.001  # trained weights have a few zeros by chance
_GROUP_SIZES = (4, 8, 16)
_TILE_SIDES = (32, 16, 8, 4, 2, 1)


@dataclass(frozen=True)
class StoredTensor:
    name: str
    shape: tuple[int, ...]
    dtype: str
    zeros: int
    size: int
    bytes: int
    pattern: str


def inspect_tensors(name: str) -> list[StoredTensor]:
    """Of a run, an export, a hub model, or a safetensors, GGUF, ONNX or checkpoint file."""
    try:
        found = [
            StoredTensor(key, tuple(values.shape), dtype, count_zeros(values), values.numel(), size, pattern_of(values))
            for key, values, dtype, size in _read(export_in(name))
        ]
    except InputError:
        raise
    except pickle.UnpicklingError as error:
        raise InputError(f"{name} can't be read as weights, or it holds code, which prunelab never runs.") from error
    except (OSError, RuntimeError, ValueError, LookupError, EOFError, SafetensorError) as error:
        raise InputError(f"{name} can't be read as weights: {first_line(error)}") from error
    if not found:
        raise InputError(f"{name} holds no weights. Name a run, a model's folder, or a checkpoint.")
    return found


def pattern_of(tensor: Tensor) -> str:
    """The coarsest pattern that the zeros follow, with rows and columns as they are stored."""
    if tensor.ndim < 2 or count_zeros(tensor) <= _LEAST_SPARSITY * tensor.numel():
        return ""
    present = tensor.flatten(1) != 0
    rows, columns = present.shape
    tiles = {"row": (1, columns), "column": (rows, 1)}
    sides = sorted(((h, w) for h in _TILE_SIDES for w in _TILE_SIDES), key=lambda side: -side[0] * side[1])
    tiles |= {f"block:{height}x{width}": (height, width) for height, width in sides}
    for name, (height, width) in tiles.items():
        fits = height * width > 1 and rows % height == columns % width == 0
        # The top rows rule out nearly every candidate cheaply.
        if fits and all(_is_tiled(part, height, width) for part in (present[:height], present)):
            return name
    for matrix, remark in ((present, ""), (present.T, " down the columns")):
        for size in _GROUP_SIZES:
            if matrix.shape[1] % size == 0:
                counts = matrix.reshape(-1, size).sum(1)
                most = int(counts.max())
                if most < size and (counts == most).float().mean() > 0.9:
                    return f"{most}:{size}{remark}"
    return "unstructured"


def _is_tiled(present: Tensor, height: int, width: int) -> bool:
    tiles = present.reshape(-1, height, present.shape[1] // width, width)
    return torch.equal(tiles.any((1, 3)), tiles.all((1, 3)))


def _read(name: str) -> Iterator[tuple[str, Tensor, str, int]]:
    path = Path(name)
    if not path.exists() and path.suffix in (".ckpt", ".pt", ".pth", ".bin", ".safetensors", ".gguf", ".onnx"):
        raise InputError(f"There is no file {name}.")
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path] * path.is_file()
    if not files:
        yield from _described(dict(load_pretrained(name).named_parameters()))
    for file in files:
        if file.name == PACKED_WEIGHTS:
            yield from ((key, values, _dtype(values), size) for key, values, size in read_packed(file))
        elif file.suffix.lower() == ".gguf":
            yield from read_gguf(file)
        elif file.suffix.lower() == ".onnx":
            onnx = required("onnx", "Reading an ONNX file", "onnx")
            stored = onnx.load(file).graph.initializer
            yield from _described({each.name: torch.tensor(onnx.numpy_helper.to_array(each)) for each in stored})
        elif file.suffix.lower() == ".safetensors":
            yield from _described(load_file(file))
        else:
            saved = torch.load(file, "cpu", weights_only=True)
            frozen = frozen_of(saved)
            if frozen:
                yield from _described(torch.load(find_frozen(frozen, file), "cpu", weights_only=True)["network"])
            yield from _described(saved.get("state_dict", saved.get("network", saved)) if hasattr(saved, "get") else {})


def _described(tensors: Mapping[str, object]) -> Iterator[tuple[str, Tensor, str, int]]:
    places = set()
    for key, values in tensors.items():
        if isinstance(values, Tensor) and (place := (values.data_ptr(), values.shape)) not in places:  # tied ones once
            places.add(place)
            yield key, values.detach(), _dtype(values), values.nbytes


def _dtype(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
