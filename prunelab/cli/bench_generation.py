"""prunelab bench --generate: time two models in turn as they write text."""

from argparse import Namespace
from statistics import median, quantiles

import psutil
import torch
from rich import filesize

from prunelab.bench.speed import time_generation
from prunelab.cli.generate import check_context, open_generator
from prunelab.cli.summary import print_columns
from prunelab.core.paging import trim_heap
from prunelab.export.loading import packed_in

_PROMPT_LENGTH = 16


def bench_generation(options: Namespace, device: torch.device) -> None:
    """One model is timed on the dense runtime and on the sparse one. Each of two gets the best that it has."""
    contenders: list[tuple[str, str | None]] = [(name, None) for name in options.models]
    if len(contenders) == 1:
        packed_in(options.models[0])
        contenders = [(options.models[0], "dense"), (options.models[0], "sparse")]
    shape, dtype = (
        (options.batch_size, options.sequence_length or _PROMPT_LENGTH),
        options.dtype and getattr(torch, options.dtype),
    )
    timers, rows = [], []
    for name, wanted in contenders:
        before = _memory(device)
        network, runtime = open_generator(name, wanted, device, dtype)
        check_context(network, shape[1], options.max_new_tokens)
        vocabulary = network.config.get_text_config().vocab_size
        prompts = torch.randint(vocabulary, shape, generator=torch.Generator().manual_seed(0)).to(device)
        time_generation(network, prompts, 2)  # which also reads mapped weights in
        timers.append((network, prompts))
        shown = runtime if runtime == "sparse" else f"dense, {str(network.dtype).removeprefix('torch.')}"
        rows.append([name, shown, filesize.decimal(max(0, _memory(device) - before))])
    rounds = [[time_generation(*timer, options.max_new_tokens) for timer in timers] for _ in range(options.rounds)]
    for row, timings in zip(rows, zip(*rounds, strict=True), strict=True):
        rate, wait = map(median, zip(*timings, strict=True))
        row += [f"{rate:.1f}", f"{1e3 * wait:.0f} ms"]
    print_columns(["Model", "Runtime", "Memory", "Tokens/s", "First token"], rows)
    low, ratio, high = quantiles([second[0] / first[0] for first, second in rounds], method="inclusive")
    print(
        f"The second is {ratio:.2f} times as fast as the first (quartiles {low:.2f} and {high:.2f}), over "
        f"{options.rounds} rounds of {options.max_new_tokens} tokens after a prompt of {shape[1]}, on {device}."
    )
    if low <= 1 <= high:
        print("That is within the noise, so neither is measurably faster.")


def _memory(device: torch.device) -> int:
    trim_heap()
    return psutil.Process().memory_info().rss if device.type == "cpu" else torch.accelerator.memory_allocated(device)
