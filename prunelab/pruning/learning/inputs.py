"""What `pruning.learn` trains on: calibration data, and text that the dense model writes."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.core.errors import InputError
from prunelab.models.batches import main_input, real_tokens, sample_count, split_by_tokens
from prunelab.models.sampling import draw, writes_text
from prunelab.pruning.calibration.batches import Source
from prunelab.pruning.learning.options import Learning

STEP_TOKENS = 1024
_SAMPLED_LENGTH = 256  # longer texts cost more to write, token for token
_SAMPLED_AT_ONCE = 64  # more is faster, but their cache would outgrow the weights that learning copies


def token_count(batch: Any) -> int:
    inputs = main_input(batch)
    if inputs.ndim != 2 or inputs.is_floating_point():
        return len(inputs)
    return int(real[0].sum()) if (real := real_tokens(batch)) else inputs.numel()


def check_sampling(network: nn.Module, options: Learning) -> None:
    if options.sampled and not writes_text(network):
        raise InputError("pruning.learn.sampled needs a causal language model from transformers. Leave it out.")


def read_inputs(source: Source, calibration: list[Any], options: Learning) -> list[Any]:
    """One batch for each step, up to the share of the budget that isn't sampled."""
    wanted = round(options.tokens * (1 - (options.sampled or 0)))
    if not wanted:
        return []
    per_sample = sum(map(token_count, calibration)) / sum(map(sample_count, calibration))
    return list(within(split_by_tokens(source(math.ceil(wanted / per_sample)) or (), STEP_TOKENS), wanted))


def within(batches: Iterable[Any], tokens: int) -> Iterator[Any]:
    """As many batches as the budget pays for, and one at least."""
    for index, batch in enumerate(batches):
        tokens -= token_count(batch)
        if index and tokens < 0:
            return
        yield batch


def sampling_rounds(network: nn.Module, read: list[Any], like: Any, options: Learning) -> list[tuple[int, int]]:
    """How many texts to write in each round, and how long."""
    if options.sampled == 0 or not writes_text(network):
        return []
    lacking = options.tokens - sum(map(token_count, read))
    if options.sampled is None and lacking < max(map(token_count, read)):  # the data only failed to divide evenly
        return []
    length = max(2, min(_SAMPLED_LENGTH, main_input(like).shape[1]))
    texts = max(1, (round(options.tokens * options.sampled) if options.sampled else lacking) // length)
    return [(min(_SAMPLED_AT_ONCE, texts - start), length) for start in range(0, texts, _SAMPLED_AT_ONCE)]


def sample_texts(network: Any, count: int, length: int, like: Any, generator: torch.Generator) -> Tensor:
    """Each starts from one token of real text, as in LLM-QAT (Liu et al., 2023), and goes on at temperature 1."""
    real = like["attention_mask"].bool() if isinstance(like, Mapping) and "attention_mask" in like else ...
    starts = main_input(like)[real].flatten().cpu()
    tokens, cache = [starts[torch.randint(len(starts), (count, 1), generator=generator)].to(network.device)], None
    for _ in range(length - 1):
        unseen = torch.cat(tokens, 1) if cache is None else tokens[-1]
        output = network(input_ids=unseen, cache=cache, use_cache=True)
        cache = output.get("cache")
        tokens.append(draw(output.logits[:, -1].softmax(-1, dtype=torch.float32), generator))
    return torch.cat(tokens, 1).cpu()
