"""Round an ONNX export to 8 bits, with onnxruntime's quantiser."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import nn

from prunelab.export.manifest import read_manifest
from prunelab.export.to_onnx import as_array, write_onnx
from prunelab.models.batches import OwnBatch, pieces, tensors_in
from prunelab.models.targets import CONVOLUTIONS

_SAMPLES_AT_ONCE = 8


def is_convolutional(network: nn.Module) -> bool:
    """Whether most of its weights are, so that the ranges of its activations must be fixed on calibration data."""
    convolutions = sum(module.weight.numel() for module in network.modules() if isinstance(module, CONVOLUTIONS))
    return convolutions > sum(module.weight.numel() for module in network.modules() if isinstance(module, nn.Linear))


def write_onnx_int8(
    source: Path, file: Path, network: nn.Module | None, calibration: Callable[[], list[Any]] | None
) -> None:
    """With no `calibration`, each activation's range is found as the model runs, which suits transformers."""
    import onnx
    from onnxruntime import quantization

    with TemporaryDirectory(dir=file.parent, prefix=".") as scratch, _quiet():
        whole = Path(scratch, "model.onnx")
        write_onnx(source, whole, network)
        model = onnx.load(whole)
        model.graph.ClearField("value_info")  # the quantiser transposes weights, and would find their old shapes here
        onnx.save(model, whole)
        # Without VNNI, an x86 processor's sums of 8-bit products overflow, unless the weights have 7 bits.
        options = {"per_channel": True, "reduce_range": True, "weight_type": quantization.QuantType.QInt8}
        if calibration is None:
            quantization.quantize_dynamic(whole, file, ["MatMul", "Gather"], **options)
            return
        names = [each.name for each in model.graph.input]
        is_named = (read_manifest(source) or {})["inputs"][0]["name"] is not None
        reader = _Reader(calibration(), names, is_named)
        quantization.quantize_static(whole, file, reader, activation_type=quantization.QuantType.QUInt8, **options)


class _Reader:
    """What onnxruntime calls a CalibrationDataReader."""

    def __init__(self, batches: list[Any], names: list[str], is_named: bool) -> None:
        contents = (batch.content if isinstance(batch, OwnBatch) else batch for batch in batches)
        self._batches = (piece for batch in contents for piece in pieces(batch, _SAMPLES_AT_ONCE))
        self._names, self._is_named = names, is_named

    def get_next(self) -> Mapping[str, Any] | None:
        batch = next(self._batches, None)
        if batch is None:
            return None
        named = batch if self._is_named else dict(zip(self._names, tensors_in(batch), strict=False))
        return {name: as_array(named[name]) for name in self._names}


@contextmanager
def _quiet() -> Iterator[None]:
    """The quantiser gives advice through the root logger."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)
