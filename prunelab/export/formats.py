"""The formats of a run's model. Each of the others is made from the verified safetensors export."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from torch import nn

from prunelab.core.errors import InputError, check_choice
from prunelab.core.files import size_of
from prunelab.core.notes import note, withdraw
from prunelab.export.checksums import Exports, checksums, is_as_written, replacing
from prunelab.export.gguf_architectures import unfit_setting
from prunelab.export.loading import EXPORT_FOLDER, PACKED_FOLDER, load_paged
from prunelab.export.to_gguf import GGUFType, check_gguf, write_gguf
from prunelab.export.to_imatrix import write_imatrix
from prunelab.export.to_onnx import check_onnx, write_onnx
from prunelab.export.to_onnx_int8 import is_convolutional, write_onnx_int8
from prunelab.export.to_packed import write_packed
from prunelab.finetune.base import Finetune
from prunelab.finetune.extension import Extended, Extension
from prunelab.models.store import WeightStore

Format = Literal["safetensors", "packed", "gguf", "imatrix", "onnx", "onnx_int8"]
PATHS = {
    "safetensors": EXPORT_FOLDER,
    "packed": PACKED_FOLDER,
    "gguf": "model.gguf",
    "imatrix": "imatrix.gguf",
    "onnx": "model.onnx",
    "onnx_int8": "model_int8.onnx",
}
Calibration = Callable[[], list[Any]]
_UNQUANTISED = "In the GGUF file, layers whose inputs aren't a multiple of 32 stayed in F16"


@dataclass(frozen=True)
class Formats:
    names: Sequence[Format]
    gguf_type: GGUFType | None

    def __post_init__(self) -> None:
        if str(self.gguf_type).upper().startswith(("Q", "IQ")) and self.gguf_type not in get_args(GGUFType):
            raise InputError(
                f"export.gguf_type is {self.gguf_type}, but prunelab writes {', '.join(get_args(GGUFType))}. For other "
                "types, export the formats gguf and imatrix, and give both files to llama-quantize."
            )
        check_choice("export.gguf_type", self.gguf_type or "F16", GGUFType)
        if self.gguf_type is not None and "gguf" not in self.names:
            raise InputError(f"export.gguf_type is {self.gguf_type}, but export.formats doesn't have gguf. Add it.")

    def check_finetune(self, finetune: Finetune | None) -> None:
        if isinstance(finetune, Extension) and (
            unfit := [name for name in self.names if name not in ("safetensors", "packed")]
        ):
            raise InputError(
                f"export.formats has {unfit[0]}, which has no place for what {type(finetune).__name__} adds. "
                "Use safetensors or packed, or fine-tune with LoRA."
            )

    def check(self, network: nn.Module, tokenizer: Any | None) -> None:
        self.check_finetune(network.extension if isinstance(network, Extended) else None)
        if "gguf" in self.names or "imatrix" in self.names:
            check_gguf(network, tokenizer, self.gguf_type)
        if "onnx" in self.names or "onnx_int8" in self.names:
            check_onnx(network)

    def calibrating(self, network: nn.Module) -> str | None:
        """One of them that needs calibration data for this network, if any does."""
        needing = ["imatrix", *["onnx_int8"] * is_convolutional(network)]
        return next((name for name in needing if name in self.names), None)

    def fault_in_plan(self, network: nn.Module) -> str | None:
        """Why a smaller model couldn't be written, if it couldn't."""
        name = next((name for name in self.names if name in ("gguf", "imatrix")), None)
        setting = unfit_setting(network) if name else None
        return setting and f"export.formats has {name}, which can't express a model with {setting}"

    def check_room(self, run: Path, exports: Exports) -> None:
        for name in self.names:
            path = run / PATHS[name]
            if name != "safetensors" and path.exists() and not is_as_written(path, name, exports):
                raise InputError(f"{path} holds something that prunelab didn't write there. Move it away first.")

    def write(self, run: Path, exports: Exports, calibration: Calibration) -> None:
        """Convert the export in a run's folder, and enter what was written. The batches are read only if needed."""
        for name in (name for name in dict.fromkeys(self.names) if name != "safetensors"):
            path = run / PATHS[name]
            is_ours = path.exists() and is_as_written(path, name, exports)
            self.convert(run / EXPORT_FOLDER, name, path, calibration, is_ours=is_ours)
            enter_export(run, name, exports)
            if name == "gguf":
                exports["gguf_type"] = self.gguf_type or "F16"

    def convert(
        self,
        source: Path,
        name: str,
        path: Path,
        calibration: Calibration,
        network: nn.Module | None = None,
        is_ours: bool = False,
    ) -> None:
        """`network` is one to load the weights into, where the export doesn't say how to build it."""
        with replacing(path, is_ours) as partial:
            if name == "imatrix":
                store = WeightStore(load_paged(source), torch.device("cpu"), offload="disk")
                return write_imatrix(store, calibration(), partial)
            if name == "onnx_int8":
                is_static = is_convolutional(load_paged(source) if network is None else network)
                return write_onnx_int8(source, partial, network, calibration if is_static else None)
            if name != "gguf":
                return {"packed": write_packed, "onnx": write_onnx}[name](source, partial, network)
            withdraw(_UNQUANTISED)
            unquantised = write_gguf(source, partial, self.gguf_type or "F16")
            if unquantised:
                note(_UNQUANTISED, *unquantised)


def enter_export(run: Path, name: str, exports: Exports) -> None:
    exports["bytes"][name] = size_of(run / PATHS[name])
    exports.setdefault("sha256", {})[name] = checksums(run / PATHS[name])
