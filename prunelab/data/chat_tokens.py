"""Put a conversation in a chat template, and find which of its tokens are the assistant's."""

import json
import re
from collections.abc import Callable
from itertools import takewhile
from typing import Any

import numpy as np
from jinja2 import TemplateError

from prunelab.core.errors import InputError, first_line
from prunelab.data.conversations import ARGUMENTS, REASONING_KEYS, Conversation

_END = "\ue000"  # a private-use character, which no template treats specially
_MUST_SHOW = (*REASONING_KEYS, "tool_calls", "function_call", "tools", "documents")
_THINK = re.compile(r"<think>(.*?)</think>", re.DOTALL)

Message = dict[str, Any]
Render = Callable[[list[Message]], str]
Spans = list[tuple[int, int]]  # of characters


def closing_tokens(tokenizer: Any) -> list[int]:
    added = tokenizer.added_tokens_decoder
    return [
        index
        for index, token in added.items()
        if token.special and (index != tokenizer.unk_token_id or index == tokenizer.eos_token_id)
    ]


def check_template_reads(conversation: Conversation, tokenizer: Any, where: str) -> None:
    """Refuse a field that carries part of the conversation, if the template leaves it out."""
    messages = list(map(json.loads, conversation))
    arguments = messages[0].get(ARGUMENTS, {})
    template = tokenizer.get_chat_template(tools=arguments.get("tools"))
    given = [key for key in _MUST_SHOW if any(each.get(key) for each in (arguments, *messages))]
    lost = [key for key in given if key not in template]
    thoughts = [thought for each in messages if each["role"] == "assistant" for thought in _thoughts(each)]
    if thoughts and not lost:
        messages, render = _prepared(conversation, tokenizer, where)
        text = render(messages)
        lost = [key for key, thought in thoughts if thought.strip() not in text]
    if lost:
        raise InputError(
            f"{where} has {lost[0]}, which the chat template would leave out. Set data.chat_template to one that "
            "shows it, or remove the field."
        )


def _thoughts(answer: Message) -> list[tuple[str, str]]:
    inline = [("reasoning in <think>", thought) for thought in _THINK.findall(answer["content"])]
    return inline + [(key, answer[key]) for key in REASONING_KEYS if isinstance(answer.get(key), str)]


def encode(conversation: Conversation, tokenizer: Any, where: str) -> tuple[np.ndarray, np.ndarray]:
    """The tokens, and which are to be learned: each answer with its reasoning, up to the special token that ends it."""
    messages, render = _prepared(conversation, tokenizer, where)
    text, answers = _answer_spans(messages, render, where)
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    ids, (starts, stops) = np.array(encoded["input_ids"], np.int32), np.array(encoded["offset_mapping"]).T
    learned, special = np.zeros(len(ids), bool), np.isin(ids, closing_tokens(tokenizer))
    for start, end in answers:
        learned |= (stops > start) & (starts < end)
        following = np.flatnonzero(starts >= end)[:2]
        closing = following[special[following]][:1]
        if len(closing):
            learned[following[0] : closing[0] + 1] = True
    for start, end in _call_spans(messages, render, text, where):
        inside = np.flatnonzero((stops > start) & (starts < end))
        learned[inside[0] : max(inside[special[inside]], default=inside[-1]) + 1] = True
    return ids, learned


def _prepared(conversation: Conversation, tokenizer: Any, where: str) -> tuple[list[Message], Render]:
    messages = list(map(json.loads, conversation))
    arguments = messages[0].pop(ARGUMENTS, {})

    def render(some: list[Message]) -> str:
        try:
            return tokenizer.apply_chat_template(some, **arguments | {"tokenize": False})
        except (TemplateError, TypeError, ValueError) as error:
            raise InputError(f"{where} doesn't suit the chat template: {first_line(error)}") from error

    # OpenAI's files have a call's arguments as JSON text, which most templates would encode once more.
    calls = (call for each in messages for call in each.get("tool_calls", []) if isinstance(call, dict))
    for function in (call.get("function", call) for call in calls):
        given = function.get("arguments") if isinstance(function, dict) else None
        if isinstance(given, str):
            try:
                function["arguments"] = json.loads(given)
                render(messages)
            except ValueError:  # it isn't JSON, or this template wants the text
                function["arguments"] = given
    return messages, render


def _answer_spans(messages: list[Message], render: Render, where: str) -> tuple[str, Spans]:
    """The text, and where it has the answers that call no tool.

    Templates trim and rearrange answers. So an answer ends at a mark that we add to it, and begins where the text
    first differs from that of the same conversation with empty answers.
    """
    answers = list(filter(_is_plain_answer, messages))
    parts, frames = (
        render([_marked(each, emptied) if _is_plain_answer(each) else each for each in messages]).split(_END)
        for emptied in (False, True)
    )
    if not len(parts) == len(frames) == len(answers) + 1:
        raise InputError(f"{where} doesn't suit the chat template, which leaves out or repeats some of its answers.")
    spans, end = [], 0
    for part, frame, answer in zip(parts, frames, answers, strict=False):
        start, end = end + _alike(part, frame), end + len(part)
        if answer.get("weight", 1):
            spans.append((start, end))
    return "".join(parts), spans


def _call_spans(messages: list[Message], render: Render, text: str, where: str) -> Spans:
    """A mark would change how a call is written. It is what ending the conversation there adds to an empty answer."""
    spans, end = [], 0
    for index, message in enumerate(messages):
        if message["role"] != "assistant" or _is_plain_answer(message):
            continue
        called = render(messages[: index + 1])
        frame = render([*messages[:index], {"role": "assistant", "content": _END}])
        call = called[_alike(called, frame) :]
        # Some templates end the whole conversation with more than they end a turn.
        found = ((text.find(call[:length], end), length) for length in range(len(call), len(call) * 2 // 3, -1))
        start, length = next((each for each in found if each[0] >= 0), (0, 0))
        if not length:
            raise InputError(f"{where} doesn't suit the chat template, which leaves out some of its tool calls.")
        end = start + length
        if message.get("weight", 1):
            spans.append((start, end))
    return spans


def _is_plain_answer(message: Message) -> bool:
    return message["role"] == "assistant" and not message.get("tool_calls")


def _alike(first: str, second: str) -> int:
    return sum(takewhile(bool, map(str.__eq__, first, second)))


def _marked(answer: Message, emptied: bool) -> Message:
    if emptied:
        return {key: value for key, value in answer.items() if key not in REASONING_KEYS} | {"content": _END}
    return answer | {"content": answer["content"].rstrip() + _END}
