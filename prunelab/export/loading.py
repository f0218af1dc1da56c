"""Open an export."""

import os
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from prunelab.compat.transformers import build_model, loaded_names
from prunelab.core.errors import InputError, check_choice, first_line, required
from prunelab.core.paging import Spill, spiller
from prunelab.export.additions import with_additions
from prunelab.export.manifest import check_seal, read_manifest
from prunelab.export.packed import PACKED_WEIGHTS, read_packed, read_stored
from prunelab.models.pretrained import (
    OWN_TOKENIZER,
    is_gguf,
    load_gguf,
    load_image_processor,
    load_pretrained,
    load_tokenizer,
    read_config,
    trusting,
)
from prunelab.models.slicing import take_shapes
from prunelab.pruning.report import HISTORY
from prunelab.runtime.semi_structured import to_semi_structured

WEIGHTS = "model.safetensors"
EXPORT_FOLDER = "model"
PACKED_FOLDER = "packed"


Runtime = Literal["dense", "sparse"]


def load(
    path: str | os.PathLike[str],
    network: nn.Module | None = None,
    *,
    runtime: Runtime = "dense",
    device: torch.device | str = "cpu",
    trust_remote_code: bool = False,
) -> nn.Module:
    """Open an export, or the export of a run's folder, in eval mode and in its stored dtype.

    Args:
        path: A run's folder, or its model/, packed/ or model.gguf.
        network: A module to put the weights in, in place of building the class that the export names.
        runtime: sparse runs the pruned layers without their zeros, for inference alone. On a CPU, it takes float32.
        device: Where the model is to run.
        trust_remote_code: Let a model that comes with code of its own run it.
    """
    check_choice("runtime", runtime, Runtime)
    device = torch.device(device)
    with trusting(trust_remote_code):
        if runtime == "dense" or device.type != "cpu":
            check_seal(Path(export_in(os.fspath(path))))
        if runtime == "dense":
            loaded = load_dense(path, network)
            return loaded if device.type == "cpu" else loaded.to(device)
        if device.type != "cpu":
            return to_semi_structured(load_dense(path, network), device)
        required("llvmlite", "The sparse runtime", "runtime")
        return _load_sparse(packed_in(path), network)


def find_packed(path: str | os.PathLike[str]) -> Path | None:
    """A packed export, or that of a run."""
    folders = (Path(path).expanduser() / inside for inside in ("", PACKED_FOLDER))
    return next((folder for folder in folders if (folder / PACKED_WEIGHTS).is_file()), None)


def packed_in(path: str | os.PathLike[str]) -> Path:
    folder = find_packed(path)
    if folder is None:
        raise InputError(
            f"The sparse runtime needs a packed export, and {path} has none. Name a run's folder, after: "
            "prunelab export RUN --formats packed"
        )
    return folder


def _load_sparse(folder: Path, network: nn.Module | None) -> nn.Module:
    from prunelab.runtime.conversion import convert, packable

    if (read_manifest(folder) or {}).get("additions"):
        raise InputError(f"{folder} has adapters or prompts, which the sparse runtime can't run. Fine-tune with LoRA.")
    check_seal(folder)
    try:
        stored = dict(read_stored(folder / PACKED_WEIGHTS))
    except (OSError, RuntimeError, SafetensorError) as error:
        raise InputError(f"{folder / PACKED_WEIGHTS} can't be loaded: {first_line(error, 2)}") from error
    if network is not None or not (folder / "config.json").is_file():
        network = load_dense(folder, network)
        return convert(network, packable(network, stored))
    with torch.device("meta"):
        empty = build_model(*read_config(str(folder), None), torch.float32)
    # Some tensors have other names on disk. Those that transformers joins or splits can't stay packed.
    names, as_stored = loaded_names(empty, stored), loaded_names(empty, stored, only_renamed=True)
    packed = packable(empty, {as_stored.get(key, f"{key} as stored"): stored[key] for key in names})
    weights = {}
    for key in names:
        each = stored[key]
        if as_stored.get(key) in packed:  # memory that is never written takes no room
            weights[key] = torch.empty(each.shape, dtype=each.dtype)
        else:
            weights[key] = each.clone() if isinstance(each, Tensor) else each.unpacked()
    return convert(load_pretrained(str(folder), weights=weights), packed)


def load_dense(path: str | os.PathLike[str], network: nn.Module | None, dtype: torch.dtype | None = None) -> nn.Module:
    """Without a look at its checksums. `dtype` is for a Hugging Face model."""
    folder = Path(export_in(os.fspath(path)))
    if is_gguf(folder):
        return _handed_over(load_gguf(folder), network)
    if not folder.is_dir():
        hint = (
            "Open ONNX files with onnxruntime." if folder.suffix == ".onnx" else "Name one such as runs/example/model."
        )
        raise InputError(f"{path} is not an export's folder. {hint}")
    manifest, pretrained = read_manifest(folder), (folder / "config.json").is_file()
    if manifest is None and not pretrained:
        raise InputError(f"{folder} holds no export: it has neither config.json nor prunelab.json.")
    file = folder / (PACKED_WEIGHTS if manifest and manifest["format"] == "packed" else WEIGHTS)
    additions = (manifest or {}).get("additions")
    if pretrained and file.name == WEIGHTS:
        return _handed_over(with_additions(load_pretrained(str(folder), dtype), additions, folder), network)
    try:
        stored = load_file(file) if file.name == WEIGHTS else {name: tensor for name, tensor, _ in read_packed(file)}
        if pretrained:
            base = load_pretrained(str(folder), dtype, weights=stored)
            return _handed_over(with_additions(base, additions, folder), network)
        if network is None:
            network = _build((manifest or {})["network"], folder)
            for name, tensor in network.state_dict(keep_vars=True).items():
                tensor.data = tensor.data.to(stored.get(name, tensor).dtype)
        _fill(network, stored)
        names = (manifest or {})["id2label"]
        if names:
            vars(network)["id2label"] = {int(number): name for number, name in names.items()}
        if manifest and manifest.get("origin") and manifest.get("lineage"):  # it has no name to find them by
            vars(network)[HISTORY] = {
                "parameters": manifest["origin"].get("parameters"),
                "lineage": manifest["lineage"],
            }
    except (OSError, RuntimeError, SafetensorError) as error:
        raise InputError(f"{file} can't be loaded: {first_line(error, 2)}") from error
    return network.eval()


def _handed_over(loaded: nn.Module, network: nn.Module | None) -> nn.Module:
    if network is not None:
        network.load_state_dict(loaded.state_dict())
    return (loaded if network is None else network).eval()


def _fill(network: nn.Module, stored: dict[str, Tensor]) -> None:
    own = network.state_dict(keep_vars=True)
    filled = {own[name] for name in stored.keys() & own.keys()}  # a tied weight is stored under one of its names
    strangers = sorted(stored.keys() - own.keys()) + [name for name in own if own[name] not in filled]
    if strangers:
        raise RuntimeError(f"only one of the network and the file has {strangers[0]}")
    take_shapes(network, stored)
    network.load_state_dict(stored, strict=False)


def export_in(name: str) -> str:
    """A run's folder stands for the export inside it. Any other name stands for itself."""
    path = Path(name).expanduser()
    if not (path / "result.json").is_file():
        return str(path) if path.exists() else name
    if not (path / EXPORT_FOLDER).is_dir():
        raise InputError(
            f"The run in {name} has no export. Finish it with `prunelab fit`. If its export.formats was empty, get the "
            "model back with `prunelab reproduce` and --export.formats=[safetensors]."
        )
    return str(path / EXPORT_FOLDER)


def open_network(name: str, dtype: torch.dtype | None, revision: str | None, paged: bool = False) -> nn.Module:
    """A hub model, a Hugging Face folder or an export, in its stored dtype unless given another.

    `paged` is as in `load_pretrained`.
    """
    if is_gguf(Path(name)) or read_manifest(Path(name)):
        check_seal(Path(name))
        network, spill = (load_paged if paged else load_dense)(Path(name), None, dtype), spiller(paged)
        is_cast = Path(name, "config.json").is_file()  # by transformers, which knows what must stay in float32
        others = getattr(network, "additions", nn.Module()) if is_cast else network
        for tensor in others.state_dict(keep_vars=True).values():  # not the rotary angles, which need float32
            if tensor.is_floating_point() and dtype not in (None, tensor.dtype):
                tensor.data = spill(tensor.data, dtype)
        return network
    return load_pretrained(name, dtype, revision, paged=paged)


def load_paged(folder: Path, network: nn.Module | None = None, dtype: torch.dtype | None = None) -> nn.Module:
    """`load_dense`, for reading only. A Hugging Face model's weights stay in their files."""
    if network is not None or not (folder / "config.json").is_file():
        return load_dense(folder, network, dtype)
    manifest, weights = read_manifest(folder) or {}, None
    if manifest.get("format") == "packed":
        spill = Spill()
        weights = {
            name: spill(tensor, dtype if tensor.is_floating_point() and tensor.ndim > 1 else None)
            for name, tensor, _ in read_packed(folder / PACKED_WEIGHTS)
        }
    return with_additions(
        load_pretrained(str(folder), dtype, weights=weights, paged=True), manifest.get("additions"), folder
    ).eval()


def _build(recipe: dict[str, Any] | None, folder: Path) -> nn.Module:
    from jsonargparse import ArgumentError, ArgumentParser

    if recipe is None:
        raise InputError(f"{folder} doesn't say how its network is built. Pass one: load(path, network=MyNetwork()).")
    parser = ArgumentParser(exit_on_error=False)
    parser.add_subclass_arguments(nn.Module, "network", fail_untyped=False)
    try:
        return parser.instantiate(parser.parse_object({"network": recipe})).network
    except ArgumentError as error:
        raise InputError(
            f"{folder} is a {recipe['class_path']}, which can't be built here. Make that class importable, "
            "or pass the network: load(path, network=...)."
        ) from error


def find_tokenizer(network: nn.Module, name: str | None, network_name: str | None, revision: str | None) -> Any | None:
    sees_images = getattr(network, "main_input_name", None) == "pixel_values"
    load, kind = (load_image_processor, "image processor") if sees_images else (load_tokenizer, "tokenizer")
    if name is None and OWN_TOKENIZER in vars(network):
        return vars(network)[OWN_TOKENIZER]
    if name is None:
        network_name = network_name or getattr(network, "name_or_path", None)
        return load(network_name, revision) if network_name else None
    tokenizer = load(export_in(os.fspath(name)), None)
    if tokenizer is None:
        raise InputError(f"model.tokenizer is {name}, but no {kind} can be loaded from there. Check the name.")
    return tokenizer
