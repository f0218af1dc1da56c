"""prunelab bench: its options, and timing two models in turn on the same inputs."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from statistics import median, quantiles
from typing import Any

import torch

from prunelab.bench.speed import USUAL_LENGTH, forward_timer, input_shapes
from prunelab.cli.bench_generation import bench_generation
from prunelab.cli.bench_table import bench_table
from prunelab.cli.generate import usable_device
from prunelab.cli.summary import print_columns
from prunelab.core.errors import InputError, check_at_least
from prunelab.export.examples import is_sequence, random_inputs
from prunelab.export.loading import export_in, open_network
from prunelab.export.to_onnx import open_onnx
from prunelab.models.pretrained import setting_of

_WARMUP_ROUNDS = 2
_SCORING_FLAGS = ("--data", "--evaluate.", "--config", "--model.")


def run(command: str, description: str, args: Sequence[str]) -> None:
    epilog = (
        "For quality, add test data as for `prunelab test`, such as --data.test FILE and --evaluate.max_samples 32."
    )
    parser = argparse.ArgumentParser(f"prunelab {command}", description=description, epilog=epilog, allow_abbrev=False)
    parser.add_argument("models", nargs="+", metavar="MODEL", help="runs, exports, hub models, GGUF or ONNX files")
    parser.add_argument(
        "--output", nargs="+", type=Path, default=[], help="the table as .csv or .md, the plot as .png or .pdf"
    )
    parser.add_argument(
        "--no_controls", dest="controls", action="store_false", help="don't add the dense model quantised"
    )
    parser.add_argument("--generate", action="store_true", help="time writing text; one run is timed dense and sparse")
    parser.add_argument("--max_new_tokens", type=int, help="to write in each round; by default 64")
    parser.add_argument("--batch_size", type=int, default=1)
    parser.add_argument(
        "--sequence_length", type=int, help=f"by default {USUAL_LENGTH}, or the context if shorter; 16 with --generate"
    )
    parser.add_argument("--rounds", type=int, help="by default 20 for two models, 3 with --generate, 5 in a table")
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        help="by default float32; with --generate or in a table, the stored one if fast",
    )
    parser.add_argument("--device", default="cpu", help="such as cuda")
    options, flags = parser.parse_known_args(args)
    strangers = [flag for flag in flags if flag.startswith("--") and not flag.startswith(_SCORING_FLAGS)]
    if strangers or (flags and not flags[0].startswith("--")):
        parser.error(f"unrecognized arguments: {' '.join(strangers or flags)}")
    for key, least in (("batch_size", 1), ("sequence_length", 1), ("rounds", 2), ("max_new_tokens", 2)):
        check_at_least(f"--{key}", getattr(options, key), least)
    device = usable_device(options.device)
    if not options.controls and not flags:
        raise InputError("--no_controls is for a comparison on test data. Add --data.test, or leave it out.")
    is_pair = len(options.models) == 2 or (options.generate and len(options.models) == 1)
    if flags or options.output or not is_pair or any(name.lower().endswith(".gguf") for name in options.models):
        return bench_table(options, flags, description, device)
    if options.generate:
        options.rounds, options.max_new_tokens = options.rounds or 3, options.max_new_tokens or 64
        return bench_generation(options, device)
    if options.max_new_tokens:
        raise InputError("--max_new_tokens is for timing generation. Add --generate.")
    options.rounds, options.dtype = options.rounds or 20, options.dtype or "float32"
    dtype = getattr(torch, options.dtype)

    models = [_open(name, dtype, device) for name in options.models]
    shapes = input_shapes(options.models, models)
    contexts = [setting_of(model, "max_position_embeddings", USUAL_LENGTH) for model in models]
    length = options.sequence_length or min(USUAL_LENGTH, *contexts)
    inputs = [
        x.to(device, dtype if x.is_floating_point() else None)
        for x in random_inputs(shapes, options.batch_size, length)
    ]
    timers = [forward_timer(name, model, shapes, inputs) for name, model in zip(options.models, models, strict=True)]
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
