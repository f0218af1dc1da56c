"""Put a conversation in a chat template, and find which of its tokens are the assistant's."""

import json
from itertools import takewhile
from typing import Any

import numpy as np
from jinja2 import TemplateError

from prunelab.core.errors import InputError, first_line
from prunelab.data.conversations import ARGUMENTS, Conversation

_END = "\ue000"  # a private-use character, which no template treats specially
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_MUST_SHOW = (*_REASONING_KEYS, "tool_calls", "function_call", "tools", "documents")


def closing_tokens(tokenizer: Any) -> list[int]:
    added = tokenizer.added_tokens_decoder
    return [
        index
        for index, token in added.items()
        if token.special and (index != tokenizer.unk_token_id or index == tokenizer.eos_token_id)
    ]


def check_template_reads(conversation: Conversation, tokenizer: Any, where: str) -> None:
    """Refuse a field that carries part of the conversation, if the template never looks at it."""
    messages = list(map(json.loads, conversation))
    arguments = messages[0].get(ARGUMENTS, {})
    template = tokenizer.get_chat_template(tools=arguments.get("tools"))
    for key in _MUST_SHOW:
        if key not in template and any(each.get(key) for each in (arguments, *messages)):
            raise InputError(
                f"{where} has {key}, which the chat template would leave out. Set data.chat_template to one that "
                "shows it, or remove the field."
            )


def encode(conversation: Conversation, tokenizer: Any, where: str) -> tuple[np.ndarray, np.ndarray]:
    """The tokens, and which are to be learned: each answer with its reasoning, up to the special token that ends it.

    Templates trim and rearrange answers. So an answer ends at a mark that we add to it, and begins where the text
    first differs from that of the same conversation with empty answers.
    """
    messages = list(map(json.loads, conversation))
    arguments = messages[0].pop(ARGUMENTS, {})
    answers = [each for each in messages if each["role"] == "assistant"]

    def rendered(emptied: bool) -> list[str]:
        marked = [_marked(each, emptied) if each["role"] == "assistant" else each for each in messages]
        try:
            parts = tokenizer.apply_chat_template(marked, **arguments | {"tokenize": False}).split(_END)
        except (TemplateError, TypeError, ValueError) as error:
            raise InputError(f"{where} doesn't suit the chat template: {first_line(error)}") from error
        if len(parts) != len(answers) + 1:
            raise InputError(
                f"{where} doesn't suit the chat template, which leaves out or repeats some of its answers."
            )
        return parts

    parts, frames = rendered(emptied=False), rendered(emptied=True)
    encoded = tokenizer("".join(parts), add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    ids, (starts, stops) = np.array(encoded["input_ids"], np.int32), np.array(encoded["offset_mapping"]).T
    learned, special, end = np.zeros(len(ids), bool), np.isin(ids, closing_tokens(tokenizer)), 0
    for part, frame, answer in zip(parts, frames, answers, strict=False):
        alike = sum(takewhile(bool, map(str.__eq__, part, frame)))
        start, end = end + alike, end + len(part)
        if not answer.get("weight", 1):
            continue
        learned |= (stops > start) & (starts < end)
        following = np.flatnonzero(starts >= end)
        closing = following[special[following]][:1]
        if len(closing) and (closing[0] <= following[0] + 1 or "tool_calls" in answer):
            learned[following[0] : closing[0] + 1] = True
    return ids, learned


def _marked(answer: dict[str, Any], emptied: bool) -> dict[str, Any]:
    if emptied:
        return {key: value for key, value in answer.items() if key not in _REASONING_KEYS} | {"content": _END}
    return answer | {"content": answer["content"].rstrip() + _END}
