"""Tell a multilingual translation model which language to write."""

from typing import Any

from torch import Tensor


def language_options(network: Any, tokenizer: Any, sources: Tensor) -> dict[str, Any]:
    """Arguments for `generate` that ask for the tokenizer's `tgt_lang`, if it has one."""
    if not (network.config.is_encoder_decoder and getattr(tokenizer, "tgt_lang", None)):
        return {}
    *opening, last = tokenizer(text_target="")["input_ids"]
    start = getattr(network.config, "decoder_start_token_id", None)
    # mBART ends a target with its language, and starts from that.
    prompt = [last] if last != tokenizer.eos_token_id else [last if start is None else start, *opening]
    return {"decoder_input_ids": sources.new_tensor([prompt] * len(sources)), "forced_bos_token_id": None}
