"""A few texts that a model writes, for a reader to see what pruning did."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from prunelab.core.precision import FastProducts
from prunelab.data.windows import IGNORED
from prunelab.models.batches import main_input
from prunelab.models.modes import evaluating
from prunelab.models.sampling import GREEDY
from prunelab.models.store import WeightStore

_PROMPT_TOKENS, _NEW_TOKENS = 24, 24


def continuations(store: WeightStore, tokenizer: Any, batch: Any, count: int, answers: bool) -> list[tuple[str, str]]:
    """(prompt, what follows) for the batch's first examples. With `answers`, a prompt ends where its answer begins."""
    network: Any = store.network
    fields, pairs = batch if isinstance(batch, Mapping) else {}, network.config.is_encoder_decoder
    prompts: list[Tensor] = []
    for index, ids in enumerate(main_input(batch)[:count]):
        ids = ids[fields["attention_mask"][index].bool()] if "attention_mask" in fields else ids
        if answers and not pairs:
            ids = ids[: max(1, int((fields["labels"][index] != IGNORED).int().argmax()))]
        prompts.append(ids if answers or pairs else ids[: max(1, min(_PROMPT_TOKENS, len(ids) // 2))])
    ids, mask = (
        pad_sequence(rows, True, 0, "left").to(store.device) for rows in (prompts, list(map(torch.ones_like, prompts)))
    )
    room = (getattr(network.config, "max_position_embeddings", None) or 2**20) - getattr(
        getattr(network, "extension", None), "virtual_tokens", 0
    )
    new = max(1, min(_NEW_TOKENS, room - ids.shape[1]))
    with evaluating(network), store.whole(), FastProducts():
        written = network.generate(
            input_ids=ids,
            attention_mask=mask,
            max_new_tokens=new,
            **GREEDY,
            pad_token_id=tokenizer.pad_token_id or tokenizer.eos_token_id or 0,
        )
    rows = written if pairs else written[:, ids.shape[1] :]
    return [
        (tokenizer.decode(prompt), tokenizer.decode(row, skip_special_tokens=True))
        for prompt, row in zip(prompts, rows.cpu(), strict=True)
    ]
