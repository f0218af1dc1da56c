"""The files that a Hugging Face model was loaded from. What pruning didn't touch is to reach the export as it was."""

import json
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.modeling_utils import load_state_dict
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME

from prunelab.compat.transformers import always_in_fp32, build_model, loaded_names, loaded_revision
from prunelab.core.errors import ExportError, InputError
from prunelab.core.paging import VALUES_AT_ONCE, mapped_tensors
from prunelab.export.packed import PACKED_WEIGHTS, read_stored
from prunelab.finetune.extension import base_of
from prunelab.models.blocks import is_rotated
from prunelab.models.pretrained import DRAFT_LAYER_KEYS, read_config, weight_files
from prunelab.models.targets import bits_of
from prunelab.runtime.packed_tensor import PackedTensor

Stored = Mapping[str, Tensor | PackedTensor]


@dataclass(frozen=True)
class Source:
    """`folder` is a local one, or the hub cache's copy of the commit that was loaded."""

    model: Any
    folder: Path

    @classmethod
    def of(cls, network: nn.Module) -> "Source | None":
        model = base_of(network)
        name = model.name_or_path if isinstance(model, PreTrainedModel) else None
        if not name:
            return None
        if Path(name).exists():
            return cls(model, Path(name)) if Path(name, "config.json").is_file() else None
        try:
            config = try_to_load_from_cache(name, "config.json", revision=loaded_revision(model.config))
        except ValueError:  # a path that is gone
            return None
        return cls(model, Path(config).parent) if isinstance(config, str) else None

    @property
    def is_local(self) -> bool:
        return Path(self.model.name_or_path).is_dir()

    @cached_property
    def tensors(self) -> Stored:
        return stored_tensors(self.folder)

    @cached_property
    def names(self) -> dict[str, str]:
        """The model's name for each stored tensor that it has."""
        return loaded_names(self.model, self.tensors)

    @cached_property
    def _as_stored(self) -> nn.Module | None:
        """With no weights. None if it was saved as another class, as before a new head."""
        try:
            saved_as, config = read_config(str(self.folder), None)
        except InputError:
            return None
        is_stand_in = saved_as is AutoModelForCausalLM and self.model.can_generate()  # for a class of its makers' own
        if config.architectures and config.architectures[0] != type(self.model).__name__ and not is_stand_in:
            return None
        with torch.device("meta"):
            return build_model(type(self.model), config, torch.float32)

    @cached_property
    def is_reshaped(self) -> bool:
        return self._as_stored is not None and _shapes(self._as_stored) != _shapes(self.model)

    @property
    def keeps_unused(self) -> bool:
        """They fit only the class, the shapes and the axes that they were saved with."""
        return self._as_stored is not None and not self.is_reshaped and not is_rotated(self.model)

    @cached_property
    def unused(self) -> list[str]:
        """Tensors that transformers ignores, such as a draft head for speculative decoding."""
        if self._as_stored is None:
            return []
        return sorted(self.tensors.keys() - loaded_names(self._as_stored, self.tensors).keys())

    @property
    def unused_bytes(self) -> int:
        tensors = (self.tensors[key] for key in self.unused)
        return sum(torch.Size(tensor.shape).numel() * tensor.dtype.itemsize for tensor in tensors)

    def drop_draft_layers(self) -> None:
        """The config of an export without them mustn't promise them."""
        for config in {id(each): each for each in (self.model.config, self.model.config.get_text_config())}.values():
            config.update({key: 0 for key in DRAFT_LAYER_KEYS if getattr(config, key, None)})

    def add_unused_to(self, export: Path) -> None:
        """transformers can't be given them, since it would rename some."""
        last = weight_files(str(export), None)[-1]
        extra = {key: _whole(self.tensors[key]).clone() for key in self.unused}  # a pickle's may share their memory
        save_file(mapped_tensors(last) | extra, rewritten := last.with_suffix(".more"), {"format": "pt"})
        rewritten.replace(last)
        index_file = export / SAFE_WEIGHTS_INDEX_NAME
        if index_file.exists():
            index = json.loads(index_file.read_bytes())
            index["weight_map"] |= dict.fromkeys(extra, last.name)
            index["metadata"]["total_size"] += sum(tensor.nbytes for tensor in extra.values())
            index_file.write_text(json.dumps(index, indent=2, sort_keys=True) + "\n", encoding="utf-8")

    def verify(self, export: Path, untouched: Collection[str]) -> None:
        """Compare the two sets of files. `untouched` names the model's tensors that no step may have changed."""
        written, in_memory = stored_tensors(export), self.model.state_dict()
        by_name = {name: key for key, name in loaded_names(self.model, written).items()}
        for key in self.unused if self.keeps_unused else []:
            if key not in written or not _same_bits(_whole(written[key]), _whole(self.tensors[key])):
                raise ExportError(f"The export lacks the source model's {key}.")
        for key, name in self.names.items():
            own = written.get(key, written.get(by_name.get(name, "")))  # a tied weight is written once
            if name not in untouched or own is None or own.shape != self.tensors[key].shape:
                continue
            if not _same_bits(_whole(own), _whole(self.tensors[key]), through=in_memory[name].dtype):
                raise ExportError(f"{name} differs from the source model's, although no step was to change it.")


def public_name(name: str) -> str:
    """A hub model's name, or the last part of a path, since the rest may say who and where the user is."""
    is_path = Path(name).exists() or name.count("/") > 1 or name.startswith(("~", ".", "/"))
    if not is_path:
        return name
    path = Path(name).expanduser().absolute()
    is_in_run = path.is_dir() and (path.parent / "result.json").is_file()  # where every model is called `model`
    return path.parent.name if is_in_run else path.name


def stored_tensors(folder: Path) -> Stored:
    """Mapped from their files, so that only what is used is read."""
    if (folder / PACKED_WEIGHTS).is_file():
        return dict(read_stored(folder / PACKED_WEIGHTS))
    files = weight_files(str(folder), None)
    if files:
        return {key: tensor for file in files for key, tensor in mapped_tensors(file).items()}
    pickled = sorted(folder.glob("pytorch_model*.bin"))
    return {key: tensor for file in pickled for key, tensor in load_state_dict(str(file)).items()}


def main_dtype(tensors: Stored) -> torch.dtype:
    """That of most of the weights."""
    sizes = Counter[torch.dtype]()
    for tensor in tensors.values():
        if tensor.dtype.is_floating_point:
            sizes[tensor.dtype] += torch.Size(tensor.shape).numel()
    return max(sizes, key=sizes.__getitem__, default=torch.float32)


def export_dtypes(network: nn.Module, dtype: torch.dtype | None, source: Source | None) -> dict[Tensor, torch.dtype]:
    """For each float tensor, `dtype`, unless the model stores that tensor more precisely than its others."""
    floats = {tensor for tensor in network.state_dict(keep_vars=True).values() if tensor.is_floating_point()}
    dtypes = {tensor: dtype or tensor.dtype for tensor in floats}
    if dtype is None or source is None:
        return dtypes
    own, usual = source.model.state_dict(keep_vars=True), main_dtype(source.tensors)
    for key, name in source.names.items():
        tensor, stored = own[name], source.tensors[key].dtype
        is_special = stored != usual or any(part in name for part in always_in_fp32(source.model))
        is_held = stored.is_floating_point and stored.itemsize <= tensor.dtype.itemsize
        if tensor in dtypes and is_special and is_held and (dtype == usual or stored.itemsize > dtype.itemsize):
            dtypes[tensor] = stored
    return dtypes


def _shapes(network: nn.Module) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in network.state_dict().items()}


def _whole(stored: Tensor | PackedTensor) -> Tensor:
    return stored.contiguous() if isinstance(stored, Tensor) else stored.unpacked()


def _same_bits(found: Tensor, source: Tensor, through: torch.dtype | None = None) -> bool:
    """Once the source is cast as the user asked: to the dtype that it ran in, and then to the export's."""
    pairs = zip(found.reshape(-1).split(VALUES_AT_ONCE), source.reshape(-1).split(VALUES_AT_ONCE), strict=True)
    return all(torch.equal(bits_of(own), bits_of(other.to(through or own.dtype).to(own.dtype))) for own, other in pairs)
