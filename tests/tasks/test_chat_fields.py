"""A conversation's fields are passed on or refused, never lost."""

import json

import pytest

from prunelab import InputError
from prunelab.data.chat_tokens import check_template_reads, encode
from prunelab.data.conversations import conversation_in
from tests.matrix.families import byte_level_tokenizer

PLAIN = "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
RICH = (
    "{% if tools %}{{ tools | map(attribute='name') | join }}{% endif %}{% for m in messages %}[{{ m.role }}]"
    "{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}"
    "{{ m.content | replace('<t>', '<t>\n') | replace('</t>', '\n</t>\n') }}</s>{% endfor %}"
)


def turns(*answers):
    asked = {"role": "user", "content": "Q"}
    return {"messages": [each for answer in answers for each in (asked, {"role": "assistant"} | answer)]}


def texts(row, template):
    """All of it, and what is learned."""
    tokenizer = byte_level_tokenizer()
    tokenizer.chat_template = template
    conversation = conversation_in(row, "Row 1")
    check_template_reads(conversation, tokenizer, "Row 1")
    ids, learned = encode(conversation, tokenizer, "Row 1")
    return tokenizer.decode(ids), tokenizer.decode(ids[learned])


@pytest.mark.parametrize(
    ("row", "learned"),
    [
        (turns({"content": "A", "reasoning_content": "why"}), "(why)A</s>"),
        (turns({"content": "<t>why</t>A"}), "<t>\nwhy\n</t>\nA</s>"),
        (turns({"content": "bad", "weight": 0}, {"content": "good", "weight": 1}), "good</s>"),
        (turns({"content": "good"}, {"content": "bad", "train": False}), "good</s>"),
    ],
)
def test_reasoning_is_learned_and_an_answer_without_weight_is_not(row, learned):
    assert texts(row, RICH)[1] == learned


@pytest.mark.parametrize(
    ("more", "start"),
    [
        ({"System_Prompt": "S"}, "[system]S</s>"),
        ({"history": json.dumps([["P", "B"]])}, "[user]P</s>[assistant]B</s>"),
        ({"tools": json.dumps([{"name": "add"}])}, "add"),
        ({"id": 7, "source": "web", "tools": []}, ""),
    ],
)
def test_a_rows_other_columns_reach_the_template(more, start):
    assert texts({"prompt": "Q", "response": "A"} | more, RICH)[0] == f"{start}[user]Q</s>[assistant]A</s>"


@pytest.mark.parametrize(
    ("row", "said"),
    [
        (turns({"content": "A", "reasoning_content": "why"}), "reasoning_content, which the chat template"),
        (turns({"content": "A", "tool_calls": [{"name": "add"}]}), "tool_calls, which the chat template"),
        (turns({"content": "A"}) | {"tools": [{"name": "add"}]}, "tools, which the chat template"),
        (turns({"content": "A", "weight": 0.5}), "must be 0 or 1"),
        (turns({"content": "A", "weight": 0}), "no answer"),
        (turns({"content": "A"}) | {"history": "[('P', 'B')]"}, "in JSON"),
        (turns({"content": "A"}) | {"system": "S", "system_prompt": "T"}, "Keep one"),
    ],
)
def test_a_field_that_would_be_lost_is_refused(row, said):
    with pytest.raises(InputError, match=said):
        texts(row, PLAIN)


CALLING = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% if m.content and m.tool_calls %} and {% endif %}"
    "{% for c in m.tool_calls %}call {{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}</s>\n"
    "{% endfor %}"
)


@pytest.mark.parametrize("arguments", [{"a": 1}, '{"a": 1}'])
def test_a_tool_call_is_learned_as_the_template_writes_it(arguments):
    row = turns({"content": None, "tool_calls": [{"function": {"name": "add", "arguments": arguments}}]})
    row["messages"] += [{"role": "tool", "content": "2"}, {"role": "assistant", "content": "A"}]
    text = '[user]Q</s>\n[assistant]call add{"a": 1}</s>\n[tool]2</s>\n[assistant]A</s>\n'
    assert texts(row, CALLING) == (text, 'call add{"a": 1}</s>A</s>')


@pytest.mark.parametrize(
    "row", [turns({"content": "<think>why</think>A"}), {"question": "Q", "reasoning": "why", "answer": "A"}]
)
def test_reasoning_that_a_template_names_but_strips_is_refused(row):
    stripping = "{# reasoning_content #}" + PLAIN.replace("m.content", "m.content.split('</think>')[-1]")
    with pytest.raises(InputError, match="would leave out"):
        texts(row, stripping)
