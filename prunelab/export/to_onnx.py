"""Write a classifier or an encoder as ONNX, and check it in onnxruntime."""

import logging
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from prunelab.core.errors import ExportError, InputError, first_line, required
from prunelab.export.examples import InputShapes, Predictor, is_sequence, random_inputs
from prunelab.export.loading import load
from prunelab.export.manifest import read_manifest
from prunelab.models.batches import tensors_in
from prunelab.models.modes import without_cache
from prunelab.models.pretrained import is_bare
from prunelab.models.sentences import Pooler, has_pooler, token_states

_LARGEST_FILE = 2**31  # protobuf's limit


def check_onnx(network: nn.Module) -> None:
    for package in ("onnxscript", "onnxruntime"):
        required(package, "The format onnx", "onnx")
    if has_pooler(network):
        Pooler(network)
    elif getattr(network, "can_generate", lambda: False)():
        raise InputError(f"The format onnx is for classifiers, and {type(network).__name__} generates text. Try gguf.")
    if 4 * sum(parameter.numel() for parameter in network.parameters()) >= _LARGEST_FILE:
        raise InputError("The format onnx holds 2 GB in one file, and this network is larger in float32. Use packed.")


def write_onnx(source: Path, file: Path, network: nn.Module | None = None) -> None:
    """In float32, for any batch size and any number of tokens."""
    shapes = (read_manifest(source) or {}).get("inputs")
    if not shapes:
        raise InputError(f"{source} doesn't record the shapes of its inputs, which the format onnx needs.")
    loaded = load(source, network).float()
    predictor: Predictor
    if has_pooler(loaded):
        predictor, outputs = _Embedder(loaded, shapes).eval(), ["last_hidden_state", "sentence_embedding"]
    else:
        predictor, outputs = Predictor(loaded, shapes).eval(), ["last_hidden_state" if is_bare(loaded) else "logits"]
    axes = tuple({0: "batch_size"} | ({1: "sequence_length"} if is_sequence(spec) else {}) for spec in shapes)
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
                output_names=outputs,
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
        expected = tensors_in(predictor(*inputs))
    for found, wanted in zip(OnnxNetwork(file).outputs(*inputs), expected, strict=True):
        if not torch.allclose(found, wanted, rtol=0, atol=1e-3 * float(wanted.abs().max())):
            raise ExportError("In onnxruntime, the ONNX export gives other outputs than the pruned network.")


class _Embedder(Predictor):
    """Gives the token states, which sentence-transformers pools itself, and the embeddings for other servers."""

    def __init__(self, network: nn.Module, shapes: InputShapes) -> None:
        super().__init__(network, shapes)
        self.pooler = Pooler(network)

    def forward(self, *inputs: Tensor) -> Any:
        batch = dict(zip(self.names, inputs, strict=True))
        with without_cache(self.network):
            states = token_states(self.network, batch)
        return states, self.pooler(states, batch["attention_mask"])


class OnnxNetwork(nn.Module):
    """An ONNX file, which can be called on a batch as the network that it was made from is.

    Args:
        like: That network, whose config names the classes.
    """

    def __init__(self, file: Path, like: nn.Module | None = None) -> None:
        super().__init__()
        self._session = _session(file)
        if like is not None and hasattr(like, "config"):
            self.config = like.config

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        return self.outputs(*args, **kwargs)[0]

    def outputs(self, *args: Tensor, **kwargs: Tensor) -> list[Tensor]:
        names = [each.name for each in self._session.get_inputs()]
        given = dict(zip(names, args, strict=False)) | kwargs
        missing = [name for name in names if name not in given]
        if missing:
            raise InputError(f"The ONNX file needs {missing[0]}, which the data's batches don't have.")
        return list(map(torch.from_numpy, self._session.run(None, {name: as_array(given[name]) for name in names})))


def as_array(tensor: Tensor) -> np.ndarray:
    """As the files take it."""
    return (tensor.float() if tensor.is_floating_point() else tensor).cpu().numpy()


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
