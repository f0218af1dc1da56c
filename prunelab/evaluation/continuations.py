"""A few texts that a model writes, for a reader to see what pruning did."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from prunelab.core.precision import FastProducts
from prunelab.evaluation.languages import language_options
from prunelab.models.modes import evaluating
from prunelab.models.sampling import GREEDY
from prunelab.models.store import WeightStore
from prunelab.models.unchanged import left_unchanged

# A report gets passed around, so it never quotes the user's data unasked.
OPENINGS = (
    "The river runs through the old town, and",
    "To make a good cup of tea, you first",
    "Scientists have long known that the moon",
    "When the train finally arrived, the passengers",
    "A function is a piece of code that",
)
QUESTIONS = (
    "Why is the sky blue?",
    "Name three fruits.",
    "How do I make a cup of tea?",
    "What is the capital of France?",
    "Explain what a river is.",
)
SENTENCES = (
    "The river runs through the old town.",
    "Two children are playing in the garden.",
    "We will meet at the station tomorrow morning.",
    "The moon goes around the earth once a month.",
    "She opened the window because the room was warm.",
)
_NEW_TOKENS = 24


def continuations(store: WeightStore, tokenizer: Any, prompts: Sequence[str], chats: bool) -> list[str]:
    """What follows each prompt. With `chats`, the answer to it."""
    network: Any = store.network
    context = getattr(network.config, "max_position_embeddings", None) or 2**20
    room = context - getattr(getattr(network, "extension", None), "virtual_tokens", 0)
    rows = [torch.tensor(_encoded(tokenizer, prompt, chats)[-max(1, room - 1) :]) for prompt in prompts]
    pairs = network.config.is_encoder_decoder
    side = "right" if pairs else "left"
    ids = pad_sequence(rows, True, 0, side).to(store.device)
    mask = pad_sequence(list(map(torch.ones_like, rows)), True, 0, side).to(store.device)
    with left_unchanged(network), evaluating(network), store.whole(), FastProducts():
        written = network.generate(
            input_ids=ids,
            attention_mask=mask,
            max_new_tokens=max(1, min(_NEW_TOKENS, room - ids.shape[1])),
            **GREEDY,
            **language_options(network, tokenizer, ids),
            pad_token_id=tokenizer.pad_token_id or tokenizer.eos_token_id or 0,
        )
    new = written if pairs else written[:, ids.shape[1] :]
    return [tokenizer.decode(row, skip_special_tokens=True) for row in new.cpu()]


def _encoded(tokenizer: Any, prompt: str, chats: bool) -> list[int]:
    if chats:
        turn = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
    return tokenizer(prompt, add_special_tokens=not chats)["input_ids"] or [tokenizer.eos_token_id or 0]
