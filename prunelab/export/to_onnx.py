"""Write a classifier as ONNX, and check it in onnxruntime."""

import logging
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.core.errors import ExportError, InputError, first_line, required
from prunelab.export.examples import Predictor, is_sequence, random_inputs
from prunelab.export.loading import load
from prunelab.export.manifest import read_manifest

_LARGEST_FILE = 2**31  # protobuf's limit


def check_onnx(network: nn.Module) -> None:
    for package in ("onnxscript", "onnxruntime"):
        required(package, "The format onnx", "onnx")
    if getattr(network, "can_generate", lambda: False)():
        raise InputError(f"The format onnx is for classifiers, and {type(network).__name__} generates text. Try gguf.")
    if 4 * sum(parameter.numel() for parameter in network.parameters()) >= _LARGEST_FILE:
        raise InputError("The format onnx holds 2 GB in one file, and this network is larger in float32. Use packed.")


def write_onnx(source: Path, file: Path, network: nn.Module | None = None) -> None:
    """In float32, for any batch size and any number of tokens."""
    shapes = (read_manifest(source) or {}).get("inputs")
    if not shapes:
        raise InputError(f"{source} doesn't record the shapes of its inputs, which the format onnx needs.")
    predictor = Predictor(load(source, network).float(), shapes).eval()
    axes = tuple({0: "batch", 1: "tokens"} if is_sequence(spec) else {0: "batch"} for spec in shapes)
    with ExitStack() as quiet:  # the exporter talks about its own internals
        quiet.enter_context(warnings.catch_warnings(action="ignore"))
        logger = logging.getLogger("torch.onnx")
        quiet.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        try:
            program: Any = torch.onnx.export(
                predictor,
                tuple(random_inputs(shapes, 2)),
                input_names=[spec["name"] or f"input_{index}" for index, spec in enumerate(shapes)],
                output_names=["logits"],
                dynamic_shapes=(axes,),
                verbose=False,
            )
        except torch.onnx.OnnxExporterError as error:
            raise ExportError(
                f"torch can't write the network as ONNX: {first_line(error.__cause__ or error)}"
            ) from error
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the user's paths in them
    program.save(file, external_data=False)
    inputs = random_inputs(shapes, 3)
    for spec, tensor in zip(shapes, inputs, strict=True):
        if spec["name"] == "attention_mask":
            tensor[0, -1] = 0  # a trace without padding must still heed it
    with torch.no_grad():
        expected = predictor(*inputs)
    if not torch.allclose(open_onnx(file)(*inputs), expected, rtol=0, atol=1e-3 * float(expected.abs().max())):
        raise ExportError("In onnxruntime, the ONNX export gives other outputs than the pruned network.")


class OnnxNetwork(nn.Module):
    """An ONNX file, which can be called on a batch as the network that it was made from is."""

    def __init__(self, file: Path) -> None:
        super().__init__()
        self._session = _session(file)

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        names = [each.name for each in self._session.get_inputs()]
        given = dict(zip(names, args, strict=False)) | kwargs
        missing = [name for name in names if name not in given]
        if missing:
            raise InputError(f"The ONNX file needs {missing[0]}, which the data's batches don't have.")
        return torch.from_numpy(self._session.run(None, {name: given[name].cpu().numpy() for name in names})[0])


def open_onnx(file: Path) -> Callable[..., Tensor]:
    """As a function of its inputs, in order."""
    return OnnxNetwork(file).forward


def _session(file: Path) -> Any:
    runtime = required("onnxruntime", "Running an ONNX file", "onnx")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or idle threads slow what runs next
    try:
        return runtime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # its errors share no base class
        raise InputError(f"{file} can't be opened by onnxruntime: {first_line(error)}") from error
