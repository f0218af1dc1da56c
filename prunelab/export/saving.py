"""`save`: any export, from Python."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import nn

from prunelab.core.errors import InputError, check_choice
from prunelab.export.formats import Format, Formats
from prunelab.export.loading import EXPORT_FOLDER, find_tokenizer
from prunelab.export.manifest import read_manifest
from prunelab.export.source import public_name
from prunelab.export.to_gguf import GGUFType
from prunelab.export.writing import Provenance, blank_copy, is_pretrained, write_export
from prunelab.finetune.extension import base_of
from prunelab.models.batches import leading
from prunelab.models.pretrained import OWN_TOKENIZER
from prunelab.models.weights import refuse_adapters
from prunelab.pruning.masks import Masks
from prunelab.stages.lineage import ancestry


def save(
    network: nn.Module,
    path: str | os.PathLike[str],
    format: Format = "safetensors",
    *,
    tokenizer: Any | None = None,
    example: Any | None = None,
    gguf_type: GGUFType | None = None,
) -> None:
    """Write a network in its own dtype, then reload and check it. `load` opens it.

    Args:
        path: A new folder for safetensors and packed, or a new file for gguf and onnx.
        tokenizer: Or an image processor. By default, the one from where a Hugging Face model was loaded.
        example: A batch, on which the outputs are compared. onnx needs one, for the shapes of the inputs. imatrix and
            onnx_int8 are calibrated on it, so give those a large one.
        gguf_type: How gguf stores the layers. By default, F16.
    """
    check_choice("format", format, Format)
    path, formats = Path(path).expanduser(), Formats([format], gguf_type)
    if not isinstance(network, nn.Module) or any(isinstance(module, Masks) for module in network.modules()):
        raise InputError("save takes the network itself. Of a PrunableModule, pass `module.network`.")
    if path.exists() and (path.is_file() or any(path.iterdir())):
        raise InputError(f"{path} exists already. Remove it, or choose another path.")
    suffix = path.suffix.lower()[1:]
    wanted = {"imatrix": "gguf", "onnx_int8": "onnx"}.get(format, format)
    if suffix != wanted and {suffix, wanted} & {"gguf", "onnx"}:
        advice = f'Pass format="{suffix}"' if suffix in ("gguf", "onnx") else f"End its name in .{wanted}"
        raise InputError(f"The format is {format}, but the path is {path}. {advice}.")
    if format in ("onnx", "onnx_int8", "imatrix") and example is None:
        raise InputError(f"The format {format} needs inputs to run the network on. Pass example=batch.")
    refuse_adapters(network)
    cut = vars(network).get(OWN_TOKENIZER)
    if cut is not None and tokenizer is not None and len(tokenizer) != len(cut):
        raise InputError("The network's vocabulary has been cut, and this tokenizer's hasn't. Leave it out.")
    provenance = Provenance(details=_ancestry(base_of(network)), own_tokenizer=tokenizer is None and cut is None)
    tokenizer = tokenizer or find_tokenizer(network, None, None, None)
    formats.check(network, tokenizer)
    sample = None if example is None else leading(example, 1)
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=path.parent, prefix=".") as scratch:
        source = path if format == "safetensors" else Path(scratch, EXPORT_FOLDER)
        write_export(source, network, None, tokenizer, provenance, sample)
        if source != path:
            blank = None if is_pretrained(network) else blank_copy(network).cpu()
            formats.convert(source, format, path, lambda: [example], blank)


def _ancestry(network: nn.Module) -> dict[str, Any]:
    """What the export that it was loaded from records, and the stages that it has been through since."""
    name, (parameters, lineage) = getattr(network, "name_or_path", None), ancestry(network)
    earlier = (read_manifest(Path(name)) if name else None) or {}
    origin = earlier.get("origin") or {"name": public_name(name) if name else type(network).__name__}
    return {"origin": origin | ({"parameters": parameters} if parameters else {}), "lineage": lineage}
