"""prunelab generate: continue a prompt."""

import argparse
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import torch
from transformers import TextStreamer

from prunelab.core.errors import InputError, check_at_least, first_line
from prunelab.core.progress import say
from prunelab.export.loading import export_in, find_packed, load
from prunelab.export.manifest import read_manifest
from prunelab.export.opening import open_for_inference
from prunelab.models.pretrained import load_tokenizer, setting_of
from prunelab.models.sampling import GREEDY


def run(command: str, description: str, args: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(f"prunelab {command}", description=description)
    parser.add_argument("model", metavar="RUN", help="a run, an export or a hub model")
    parser.add_argument("--prompt", required=True)
    parser.add_argument("--max_new_tokens", type=int, default=64)
    parser.add_argument("--temperature", type=float, default=0.0, help="0 takes the likeliest token each time")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--raw", action="store_true", help="don't put the prompt in the model's chat template")
    parser.add_argument(
        "--runtime", choices=["dense", "sparse"], help="by default sparse, where a packed export is faster"
    )
    parser.add_argument("--device", default="cpu", help="such as cuda")
    options = parser.parse_args(args)
    check_at_least("--max_new_tokens", options.max_new_tokens, 1)
    check_at_least("--temperature", options.temperature, 0)
    device = usable_device(options.device)
    network, runtime = open_generator(options.model, options.runtime, device)
    tokenizer = load_tokenizer(export_in(options.model))
    if tokenizer is None:
        raise InputError(f"{options.model} has no tokenizer, so it can't read a prompt.")
    chats = bool(tokenizer.chat_template) and not options.raw
    if chats:
        turn = [{"role": "user", "content": options.prompt}]
        inputs = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    else:
        inputs = tokenizer(options.prompt, return_tensors="pt", return_token_type_ids=False)
    if not inputs["input_ids"].numel():
        raise InputError("--prompt has no tokens. Give the text to continue.")
    check_context(network, inputs["input_ids"].shape[1], options.max_new_tokens)
    say(f"Generating on the {runtime} runtime{', with the chat template' * chats}.")
    torch.manual_seed(options.seed)
    sampling = GREEDY | {"do_sample": True, "temperature": options.temperature} if options.temperature else GREEDY
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    with torch.inference_mode():
        network.generate(**inputs.to(device), max_new_tokens=options.max_new_tokens, streamer=streamer, **sampling)


def usable_device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"--device is {name}, which can't be used: {first_line(error)}") from error


def open_generator(
    name: str, runtime: str | None, device: torch.device, dtype: torch.dtype | None = None
) -> tuple[Any, str]:
    """The model, and the runtime that it is on. A dense one is in its stored dtype, where that is fast."""
    packed = find_packed(name)
    can_be_sparse = packed and not (read_manifest(packed) or {}).get("additions") and find_spec("llvmlite")
    runtime = runtime or ("sparse" if can_be_sparse and _has_fast_kernels(device) else "dense")
    if runtime == "sparse":
        network: Any = load(name, runtime="sparse", device=device)
    else:
        network = open_for_inference(name, dtype, device)
    if not hasattr(network, "generate") or getattr(network, "main_input_name", "input_ids") != "input_ids":
        raise InputError(f"{name} is a {type(network).__name__}, which doesn't continue text.")
    return network, runtime


def _has_fast_kernels(device: torch.device) -> bool:
    """Without AVX-512 the kernels are slower than a dense product. So are a GPU's 2:4 tensors, for single tokens."""
    from prunelab.runtime.kernels import supported_instructions

    return device.type == "cpu" and supported_instructions()[0] == "avx512"


def check_context(network: Any, prompt: int, new: int) -> None:
    context = setting_of(network, "max_position_embeddings", 0)
    if context and prompt + new > context:
        raise InputError(
            f"The prompt's {prompt} tokens and {new} new ones don't fit in the model's context of {context}. "
            "Shorten the prompt, or lower --max_new_tokens."
        )
