"""Write a language model as GGUF, for llama.cpp."""

import re
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from prunelab.core.errors import ExportError, InputError, first_line, required
from prunelab.core.grids import CHANCE_ZEROS, GRIDS, GROUP
from prunelab.core.paging import VALUES_AT_ONCE, page_out
from prunelab.export.card import CARD, LICENCE_KEYS, base_name, metadata_of
from prunelab.export.gguf_architectures import add_shape, architecture_of, named_tensors
from prunelab.export.gguf_vocabulary import add_vocabulary, splitting_rule, strips_spaces
from prunelab.export.loading import load_paged
from prunelab.models.blocks import find_blocks
from prunelab.models.pretrained import GGUF_CONFIG_KEY, gguf_model_reader, load_tokenizer
from prunelab.pruning.report import count_zeros

GGUFType = Literal["F16", "Q8_0", "Q4_0", "IQ4_NL"]
WITHOUT_ZERO = "IQ4_NL"
_EXACT_GRIDS = {"Q4_0": ("int4",), "Q8_0": ("int8", "int4"), "IQ4_NL": ("iq4_nl",)}
_FOUR_BITS = ("Q4_0", "IQ4_NL")


def loses_zeros() -> InputError:
    return InputError(
        f"The GGUF type {WITHOUT_ZERO} has no level for zero, so it can't hold a model that is masked or rounded to "
        "integers. Use Q4_0, or quantise a dense or shrunk model to iq4_nl."
    )


def check_gguf(network: nn.Module, tokenizer: Any | None, kind: GGUFType | None = None) -> None:
    required("gguf", "The format gguf", "gguf")
    architecture_of(network)
    splitting_rule(tokenizer)
    strips_spaces(tokenizer)
    matrices = (each for block in find_blocks(network) for each in block.parameters() if each.ndim > 1)
    if kind == WITHOUT_ZERO and any(not w.is_meta and count_zeros(w) > CHANCE_ZEROS * w.numel() for w in matrices):
        raise loses_zeros()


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
        stored = _type_of_embedding(tensor) if kind in _FOUR_BITS and not name.startswith("blk.") else kind
        if tensor.ndim > 1 and stored != "F16" and tensor.shape[1] % GROUP:
            stored = "F16"
            unquantised.append(name)
        dtype = gguf.GGMLQuantizationType["F32" if tensor.ndim == 1 or name.startswith("position") else stored]
        blocks = _solved_blocks(tensor, dtype.name)
        if blocks is None and dtype.name == WITHOUT_ZERO:  # which the gguf package can only read
            blocks = _solved_blocks(GRIDS["iq4_nl"].nearest(tensor), dtype.name)
        writer.add_tensor(name, gguf.quantize(tensor.numpy(), dtype) if blocks is None else blocks, raw_dtype=dtype)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    for (name, expected), (_, found, stored_as, _) in zip(
        named_tensors(network, architecture, gguf), read_gguf(file), strict=True
    ):
        # Four bits leave at most an eighth of the largest value; NaN and infinity fail this too.
        largest = max(abs(end) for end in expected.aminmax())
        parts = zip(*(each.flatten().split(VALUES_AT_ONCE) for each in (found, expected)), strict=True)
        for ours, own in parts:
            has_lost_zeros = stored_as != WITHOUT_ZERO and ours[own == 0].any()
            if has_lost_zeros or not (ours - own).abs().max() <= 0.13 * largest:
                raise ExportError(f"In the GGUF file, {name} has lost zeros or is far from the pruned network's.")
    return unquantised


def _type_of_embedding(tensor: Tensor) -> str:
    """It is also the output head, which suffers most from 4 bits. So it only has them if it was rounded to them."""
    fitting = (kind for kind in _FOUR_BITS if tensor.ndim == 2 and GRIDS[_EXACT_GRIDS[kind][0]].holds(tensor))
    return next(fitting, "Q8_0")


def _add_description(writer: Any, source: Path, architecture: str, strips_as_phi3: bool) -> None:
    """The name, the base model, and the licence that the model's card states."""
    card, base = metadata_of(source / CARD), base_name(source)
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
    for key in LICENCE_KEYS:
        value = card.get(key)
        if value:
            getattr(writer, f"add_{key}")(", ".join(value) if isinstance(value, list) else str(value))


def gguf_tokens(file: Path) -> list[str]:
    return _gguf_field(file, "tokenizer.ggml.tokens")


def gguf_context(file: Path) -> int:
    return _gguf_field(file, "{architecture}.context_length")


def _gguf_field(file: Path, key: str) -> Any:
    try:
        fields = gguf_model_reader(file).fields
        return fields[key.format(architecture=fields["general.architecture"].contents())].contents()
    except (OSError, ValueError, LookupError) as error:
        raise InputError(f"{file} can't be opened as a language model in GGUF: {first_line(error)}") from error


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
            if kind in _FOUR_BITS:  # from 0 to 15, with the group's second half in the high bits
                low, high = (levels + 8).view(torch.uint8).chunk(2, -1)
                levels = low | (high << 4)
            return torch.cat([scales.view(torch.uint8), levels.view(torch.uint8)], -1).flatten(1).numpy()
    return None
