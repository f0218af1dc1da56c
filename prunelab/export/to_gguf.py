"""Write a language model as GGUF, for llama.cpp."""

import re
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, Literal

import numpy as np
import torch
import yaml
from huggingface_hub import metadata_load
from torch import Tensor, nn

from prunelab.core.errors import ExportError, required
from prunelab.core.grids import GRIDS, GROUP
from prunelab.core.paging import VALUES_AT_ONCE, page_out
from prunelab.export.gguf_architectures import add_shape, architecture_of, named_tensors
from prunelab.export.gguf_vocabulary import add_vocabulary, splitting_rule, strips_spaces
from prunelab.export.loading import load_paged
from prunelab.export.manifest import read_manifest
from prunelab.models.pretrained import GGUF_CONFIG_KEY, load_tokenizer

GGUFType = Literal["F16", "Q8_0", "Q4_0"]  # these have no offset, so zero stays zero
_EXACT_GRIDS = {"Q4_0": ("int4",), "Q8_0": ("int8", "int4")}


def check_gguf(network: nn.Module, tokenizer: Any | None) -> None:
    required("gguf", "The format gguf", "gguf")
    architecture_of(network)
    splitting_rule(tokenizer)
    strips_spaces(tokenizer)


def write_gguf(source: Path, file: Path, kind: GGUFType) -> list[str]:
    """Returns the tensors that stayed in F16, as their rows don't divide into blocks."""
    gguf = required("gguf", "The format gguf", "gguf")
    network: Any = load_paged(source)
    architecture = architecture_of(network)
    writer, unquantised = gguf.GGUFWriter(file, architecture, use_temp_file=True), []
    writer.temp_file = TemporaryFile(dir=file.parent)  # noqa: SIM115 - the writer closes it. /tmp may be small, or shared
    tokenizer = load_tokenizer(str(source))
    _add_description(writer, source, architecture, strips_spaces(tokenizer))
    writer.add_string(GGUF_CONFIG_KEY, (source / "config.json").read_text(encoding="utf-8"))
    add_shape(writer, architecture, network.config)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    add_vocabulary(writer, tokenizer, network.config.vocab_size)
    for name, tensor in named_tensors(network, architecture, gguf):
        # The embedding is also the output head, which suffers most from 4 bits.
        stored = "Q8_0" if kind == "Q4_0" and not name.startswith("blk.") else kind
        if tensor.ndim > 1 and stored != "F16" and tensor.shape[1] % GROUP:
            stored = "F16"
            unquantised.append(name)
        dtype = gguf.GGMLQuantizationType["F32" if tensor.ndim == 1 or name.startswith("position") else stored]
        blocks = _solved_blocks(tensor, dtype.name)
        writer.add_tensor(name, gguf.quantize(tensor.numpy(), dtype) if blocks is None else blocks, raw_dtype=dtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    for (name, expected), (_, found, _, _) in zip(
        named_tensors(network, architecture, gguf), read_gguf(file), strict=True
    ):
        # Four bits leave at most an eighth of the largest value; NaN and infinity fail this too.
        largest = max(abs(end) for end in expected.aminmax())
        parts = zip(*(each.flatten().split(VALUES_AT_ONCE) for each in (found, expected)), strict=True)
        if not all((ours - own).abs().max() <= 0.13 * largest and not ours[own == 0].any() for ours, own in parts):
            raise ExportError(f"In the GGUF file, {name} has lost zeros or is far from the pruned network's.")
    return unquantised


def _add_description(writer: Any, source: Path, architecture: str, strips_as_phi3: bool) -> None:
    """The name, the base model, and the licence that the model's card states."""
    base = ((read_manifest(source) or {}).get("origin") or {}).get("name")
    name = f"{(base or architecture).rpartition('/')[2]} pruned"
    # llama.cpp applies Phi-3's rules for spaces to any model that is named so, and to no other.
    name = re.sub(r"(?i)(phi)-?(3)", r"\1 \2", name)
    writer.add_name(f"{name} (phi-3)" if strips_as_phi3 else name)
    if base:
        writer.add_base_model_count(1)
        writer.add_base_model_name(0, base.rpartition("/")[2])
        if "/" in base:
            writer.add_base_model_organization(0, base.partition("/")[0])
            writer.add_base_model_repo_url(0, f"https://huggingface.co/{base}")
    try:
        card = metadata_load(source / "README.md") or {}
    except (OSError, ValueError, yaml.YAMLError):
        card = {}
    for key in ("license", "license_name", "license_link"):
        value = card.get(key)
        if value:
            getattr(writer, f"add_{key}")(", ".join(value) if isinstance(value, list) else str(value))


def read_gguf(file: Path) -> Iterator[tuple[str, Tensor, str, int]]:
    """Each tensor's name, values, type and bytes."""
    gguf = required("gguf", "Reading a GGUF file", "gguf")
    reader = gguf.GGUFReader(file)
    page_out(reader.data.base)
    for stored in reader.tensors:
        values = np.require(gguf.dequantize(stored.data, stored.tensor_type), np.float32, ["WRITEABLE", "ENSUREARRAY"])
        yield stored.name, torch.from_numpy(values), stored.tensor_type.name, int(stored.n_bytes)


def _solved_blocks(matrix: Tensor, kind: str) -> np.ndarray | None:
    """The bytes of a matrix that `pruning.quantize` put on this type's grid. Rounding again would move its values."""
    for grid in _EXACT_GRIDS.get(kind, ()):
        found = GRIDS[grid].split(matrix)
        if found:
            levels, scales = found[0].view(len(matrix), -1, GROUP), found[1].half()[..., None]
            if kind == "Q4_0":  # from 0 to 15, with the group's second half in the high bits
                low, high = (levels + 8).view(torch.uint8).chunk(2, -1)
                levels = low | (high << 4)
            return torch.cat([scales.view(torch.uint8), levels.view(torch.uint8)], -1).flatten(1).numpy()
    return None
