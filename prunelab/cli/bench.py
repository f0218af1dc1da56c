"""prunelab bench: time two models in turn on the same inputs."""

import argparse
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median, quantiles
from typing import Any

import torch
from torch import Tensor

from prunelab.cli.bench_generation import bench_generation
from prunelab.cli.generate import usable_device
from prunelab.cli.summary import print_columns
from prunelab.core.errors import InputError, check_at_least, first_line
from prunelab.export.examples import InputShapes, Predictor, is_sequence, random_inputs
from prunelab.export.loading import EXPORT_FOLDER, export_in, open_network
from prunelab.export.manifest import read_manifest
from prunelab.export.to_onnx import open_onnx
from prunelab.models.modes import evaluating, without_cache

_WARMUP_ROUNDS = 2
_USUAL_LENGTH = 512


def run(command: str, description: str, args: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(f"prunelab {command}", description=description)
    parser.add_argument(
        "models", nargs="+", metavar="MODEL", help="a run, an export, a hub model or a run's model.onnx"
    )
    parser.add_argument("--generate", action="store_true", help="time writing text; one run is timed dense and sparse")
    parser.add_argument("--max_new_tokens", type=int, help="with --generate; by default 64")
    parser.add_argument("--batch_size", type=int, default=1)
    parser.add_argument(
        "--sequence_length", type=int, help=f"by default {_USUAL_LENGTH}, or the context if shorter; 16 with --generate"
    )
    parser.add_argument("--rounds", type=int, help="by default 20, or 3 with --generate")
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        help="by default float32; with --generate, the stored one if fast",
    )
    parser.add_argument("--device", default="cpu", help="such as cuda")
    options = parser.parse_args(args)
    for key, least in (("batch_size", 1), ("sequence_length", 1), ("rounds", 2), ("max_new_tokens", 2)):
        check_at_least(f"--{key}", getattr(options, key), least)
    if len(options.models) != 2 and not (options.generate and len(options.models) == 1):
        raise InputError("bench takes two models, or one run with --generate.")
    device = usable_device(options.device)
    if options.generate:
        options.rounds, options.max_new_tokens = options.rounds or 3, options.max_new_tokens or 64
        return bench_generation(options, device)
    if options.max_new_tokens:
        raise InputError("--max_new_tokens is for timing generation. Add --generate.")
    options.rounds, options.dtype = options.rounds or 20, options.dtype or "float32"
    dtype = getattr(torch, options.dtype)

    models = [_open(name, dtype, device) for name in options.models]
    shapes = _input_shapes(options.models, models)
    contexts = [_config(model, "max_position_embeddings", _USUAL_LENGTH) for model in models]
    length = options.sequence_length or min(_USUAL_LENGTH, *contexts)
    inputs = [
        x.to(device, dtype if x.is_floating_point() else None)
        for x in random_inputs(shapes, options.batch_size, length)
    ]
    timers = [_timer(name, model, shapes, inputs) for name, model in zip(options.models, models, strict=True)]
    rounds = [[timer() for timer in timers] for _ in range(_WARMUP_ROUNDS + options.rounds)][_WARMUP_ROUNDS:]

    count, unit = (inputs[0].numel(), "tokens") if is_sequence(shapes[0]) else (options.batch_size, "examples")
    latencies = [median(seconds) for seconds in zip(*rounds, strict=True)]
    rows = [
        [name, f"{1e3 * t:.2f} ms", f"{count / t:,.0f} {unit}/s"]
        for name, t in zip(options.models, latencies, strict=True)
    ]
    print_columns(["Model", "Latency", "Throughput"], rows)
    low, _, high = quantiles([first / second for first, second in rounds])
    ratio = latencies[0] / latencies[1]
    print(
        f"The second is {ratio:.2f} times as fast as the first (quartiles {low:.2f} and {high:.2f}), over "
        f"{options.rounds} forward passes of {'x'.join(map(str, inputs[0].shape))} in {options.dtype} on {device}."
    )
    if min(low, ratio) <= 1 <= max(high, ratio):
        print("That is within the noise, so neither is measurably faster.")


def _open(name: str, dtype: torch.dtype, device: torch.device) -> Any:
    if not name.endswith(".onnx"):
        return open_network(export_in(name), dtype, None).to(device)
    if dtype != torch.float32 or device.type != "cpu":
        raise InputError(f"{name} runs in float32 on the CPU. Leave --dtype and --device out.")
    return open_onnx(Path(name))


def _config(model: Any, key: str, default: int) -> int:
    return getattr(getattr(model, "config", None), key, None) or default


def _input_shapes(names: Sequence[str], models: Sequence[Any]) -> InputShapes:
    for name in names:
        folder = Path(name).parent / EXPORT_FOLDER if name.endswith(".onnx") else Path(export_in(name))
        shapes = (read_manifest(folder) or {}).get("inputs")
        if shapes:
            return shapes
    main_input = getattr(models[0], "main_input_name", None)
    if main_input == "input_ids":
        highest = min(_config(model, "vocab_size", 2) for model in models) - 1
        keys = [main_input, "decoder_input_ids"] if models[0].config.is_encoder_decoder else [main_input]
        return [{"name": key, "shape": [_USUAL_LENGTH], "dtype": "int64", "highest": highest} for key in keys]
    if main_input == "pixel_values":
        shape = [_config(models[0], "num_channels", 3), *[_config(models[0], "image_size", 224)] * 2]
        return [{"name": main_input, "shape": shape, "dtype": "float32", "highest": None}]
    raise InputError(f"Neither {' nor '.join(names)} says what its inputs are. Name a run, or a file inside one.")


def _timer(name: str, model: Any, shapes: InputShapes, inputs: list[Tensor]) -> Callable[[], float]:
    network = model if isinstance(model, torch.nn.Module) else torch.nn.Identity()
    forward = Predictor(model, shapes) if network is model else model

    def timed() -> float:
        with evaluating(network), without_cache(network):
            start = time.perf_counter()
            try:
                forward(*inputs).flatten()[0].item()  # reading a value waits for an accelerator
            except Exception as error:  # torch, transformers and onnxruntime each have their own
                raise InputError(f"{name} can't take inputs of {list(inputs[0].shape)}: {first_line(error)}") from error
            return time.perf_counter() - start

    return timed
