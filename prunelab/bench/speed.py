"""Time a file, in a process of its own so that the peak memory is its own too."""

import multiprocessing
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.generation import BaseStreamer

from prunelab.bench import llama_cpp
from prunelab.bench.contender import GENERATION, MEMORY, PROMPT, Contender
from prunelab.core.errors import InputError, first_line
from prunelab.export.examples import InputShapes, Predictor, is_sequence, random_inputs
from prunelab.export.loading import EXPORT_FOLDER, export_in, load
from prunelab.export.manifest import read_manifest
from prunelab.export.opening import open_for_inference
from prunelab.export.to_onnx import open_onnx
from prunelab.models.modes import evaluating, without_cache
from prunelab.models.pretrained import setting_of, trusting
from prunelab.models.sampling import GREEDY, writes_text
from prunelab.runs.environment import peak_memory_bytes
from prunelab.runs.result import Figures

USUAL_LENGTH = 512


@dataclass(frozen=True, kw_only=True)
class Workload:
    """Attributes:
    length: The tokens of a prompt.
    dtype: Of a torch model. By default the stored one, where that is fast.
    """

    batch_size: int
    length: int
    new_tokens: int
    rounds: int
    dtype: torch.dtype | None
    device: torch.device
    trusts_code: bool


def measure_speed(contender: Contender, workload: Workload) -> Figures:
    """Empty for a GGUF file if llama.cpp isn't installed."""
    if contender.kind != "gguf":
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(_measure_here, contender, workload, torch.get_num_threads()).result()
    if not llama_cpp.is_installed(llama_cpp.TIMER):
        return {}
    sizes = workload.length, workload.new_tokens, workload.rounds
    return llama_cpp.time_file(Path(contender.source), *sizes, workload.device)


def _measure_here(contender: Contender, workload: Workload, threads: int) -> Figures:
    warnings.simplefilter("ignore")  # the command has opened the model already, and has said what there is to say
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(threads)
    device = workload.device
    with trusting(workload.trusts_code):
        if contender.kind == "onnx":
            model, device = open_onnx(Path(contender.source)), torch.device("cpu")
        elif contender.engine == "sparse runtime":
            model = load(contender.source, runtime="sparse", device=device)
        else:
            model = open_for_inference(contender.source, workload.dtype, device)
    shapes, dtype = input_shapes([contender.source], [model]), torch.float32
    if contender.engine == "torch":
        dtype = next(model.parameters()).dtype  # type: ignore[attr-defined]
    inputs = [
        each.to(device, dtype if each.is_floating_point() else None)
        for each in random_inputs(shapes, workload.batch_size, workload.length)
    ]
    count = inputs[0].numel() if is_sequence(shapes[0]) else workload.batch_size
    if writes_text(model):  # as when serving, the head only runs on the last position
        time_generation(model, inputs[0], 2)
        prompts = [count / time_generation(model, inputs[0], 2)[1] for _ in range(workload.rounds)]
        tokens = [time_generation(model, inputs[0][:, :1], workload.new_tokens)[0] for _ in range(workload.rounds)]
        figures = {PROMPT: median(prompts), GENERATION: median(tokens)}
    else:
        timer = forward_timer(contender.name, model, shapes, inputs)
        figures = {PROMPT: count / median([timer() for _ in range(1 + workload.rounds)][1:])}
    return figures | {MEMORY: peak_memory_bytes() if device.type != "cuda" else torch.cuda.max_memory_allocated(device)}


class _Clock(BaseStreamer):
    """It is given the prompt first, and then each token, already on the CPU."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None: ...


def time_generation(network: Any, prompts: Tensor, new: int) -> tuple[float, float]:
    """Tokens a second after the first, and the seconds to the first."""
    clock, lengths = _Clock(), {"min_new_tokens": new, "max_new_tokens": new}
    with torch.inference_mode():
        network.generate(prompts, attention_mask=torch.ones_like(prompts), streamer=clock, **GREEDY, **lengths)
    start, first, *_, last = clock.times
    return len(prompts) * (new - 1) / (last - first), first - start


def input_shapes(names: Sequence[str], models: Sequence[Any]) -> InputShapes:
    """Of inputs that all those models take."""
    highest = min(setting_of(model, "vocab_size", 2**62) for model in models) - 1
    for name in names:
        folder = Path(name).parent / EXPORT_FOLDER if name.endswith(".onnx") else Path(export_in(name))
        shapes = (read_manifest(folder) or {}).get("inputs")
        if shapes:
            return [spec | {"highest": min(spec["highest"], highest)} if is_sequence(spec) else spec for spec in shapes]
    main_input = getattr(models[0], "main_input_name", None)
    if main_input == "input_ids":
        keys = [main_input, "decoder_input_ids"] if models[0].config.is_encoder_decoder else [main_input]
        return [{"name": key, "shape": [USUAL_LENGTH], "dtype": "int64", "highest": highest} for key in keys]
    if main_input == "pixel_values":
        shape = [setting_of(models[0], "num_channels", 3), *[setting_of(models[0], "image_size", 224)] * 2]
        return [{"name": main_input, "shape": shape, "dtype": "float32", "highest": None}]
    raise InputError(f"{' and '.join(names)} can't say what the inputs are. Name a run, or a file inside one.")


def forward_timer(name: str, model: Any, shapes: InputShapes, inputs: list[Tensor]) -> Callable[[], float]:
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
