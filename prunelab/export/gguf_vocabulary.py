"""A Hugging Face tokenizer, as the metadata of a GGUF file."""

import re
from typing import Any

from prunelab.core.errors import InputError
from prunelab.models.pieces import definition_of, merges_of

_LLAMA_3_SPLIT = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}|"
_QWEN_SPLIT = _LLAMA_3_SPLIT.replace("{1,3}", "")
_PHI3_PLAIN = ("<unk>", "<s>", "<|endoftext|>")
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = range(1, 7)  # GGUF's types of token


def splitting_rule(tokenizer: Any) -> str:
    """llama.cpp's name for how the text is split before merging. It only knows rules by name."""
    definition = definition_of(tokenizer)
    splitter = definition.get("pre_tokenizer") or {}
    steps = splitter.get("pretokenizers", [splitter])
    kinds = [step.get("type") for step in steps]
    if definition.get("model", {}).get("type") == "BPE":
        if definition["model"].get("byte_fallback") and "ByteLevel" not in kinds:
            return "default"  # SentencePiece
        if kinds == ["ByteLevel"] and steps[0].get("use_regex", True) and not steps[0].get("add_prefix_space"):
            return "gpt-2"
        if kinds == ["Digits", "ByteLevel"] and steps[0].get("individual_digits"):
            return "smollm"
        if kinds == ["Split", "ByteLevel"] and steps[0]["pattern"].get("Regex", "").startswith(_LLAMA_3_SPLIT):
            return "llama-bpe"
        if kinds == ["Split", "ByteLevel"] and steps[0]["pattern"].get("Regex", "").startswith(_QWEN_SPLIT):
            return "qwen2"
    raise InputError(
        "The format gguf needs a tokenizer that splits text as that of GPT-2, SmolLM, Qwen, Llama 2 or Llama 3 does, "
        "and this model's doesn't. Export safetensors, and try llama.cpp's own converter."
    )


def add_vocabulary(writer: Any, tokenizer: Any, size: int) -> None:
    rule, by_id = splitting_rule(tokenizer), {index: token for token, index in tokenizer.get_vocab().items()}
    added = tokenizer.added_tokens_decoder

    def kind(index: int) -> int:
        if index not in by_id:
            return _UNUSED
        if rule == "default" and index == tokenizer.unk_token_id:
            return _UNKNOWN
        if index in added:
            return _CONTROL if added[index].special else _USER_DEFINED
        return _BYTE if rule == "default" and re.fullmatch(r"<0x[0-9A-F]{2}>", by_id[index]) else _NORMAL

    writer.add_tokenizer_model("llama" if rule == "default" else "gpt2")
    writer.add_tokenizer_pre(rule)
    tokens = [by_id.get(index, f"[PAD{index}]") for index in range(size)]
    if rule == "default":  # llama.cpp looks for added tokens in the text before it turns spaces into ▁
        for index in (index for index, token in added.items() if _stands_for_spaces(token, tokenizer)):
            tokens[index] = tokens[index].replace("▁", " ")
    writer.add_token_list(tokens)
    writer.add_token_types([kind(index) for index in range(size)])
    merges = merges_of(definition_of(tokenizer)["model"])
    if rule == "default":  # llama.cpp merges the pair whose result scores highest
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        writer.add_token_scores([-float(ranks.get(by_id.get(index, ""), len(merges))) for index in range(size)])
    else:
        writer.add_token_merges([" ".join(pair) for pair in merges])
    for role in ("bos", "eos", "unk", "pad"):
        index = getattr(tokenizer, f"{role}_token_id")
        if index is not None:
            getattr(writer, f"add_{role}_token_id")(index)
    if rule == "default":  # Llama 2 puts a space before the text, and Gemma doesn't
        writer.add_add_space_prefix(tokenizer.tokenize("a")[0].startswith("▁"))
    writer.add_add_bos_token(tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id)
    if isinstance(tokenizer.chat_template, str):
        writer.add_chat_template(tokenizer.chat_template)
    elif tokenizer.chat_template:
        writer.add_chat_template([{"name": name, "template": each} for name, each in tokenizer.chat_template.items()])


def strips_spaces(tokenizer: Any) -> bool:
    """Whether added tokens swallow the spaces after them. llama.cpp has that only as Phi-3 does it."""
    added = [token for token in tokenizer.added_tokens_decoder.values() if token.content != tokenizer.mask_token]
    stripping = {token.content for token in added if token.rstrip}
    as_in_phi3 = {token.content for token in added} - set(_PHI3_PLAIN)
    is_phi3 = stripping == as_in_phi3 and {"</s>", *_PHI3_PLAIN} <= tokenizer.get_vocab().keys()
    if any(token.lstrip for token in added) or (stripping and not is_phi3):
        raise InputError(
            "The format gguf can't express this tokenizer, whose added tokens swallow the spaces beside them. "
            "Use packed."
        )
    return bool(stripping)


def _stands_for_spaces(token: Any, tokenizer: Any) -> bool:
    spelled = token.content.replace("▁", " ")
    return not token.special and spelled != token.content and token.content in tokenizer.tokenize(f"a{spelled}a")
