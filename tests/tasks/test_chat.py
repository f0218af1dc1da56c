import csv
import json
from copy import deepcopy
from pathlib import Path

import pyarrow
import pytest
import torch
from pyarrow import parquet
from transformers import AutoModelForCausalLM, AutoTokenizer

from prunelab import ChatData, InputError
from prunelab.data.chat_tokens import encode
from prunelab.data.conversations import conversation_in
from tests.support import sentences, sparsity_of, tiny_lm

TEMPLATE = "{% for m in messages %}{{ 'ba' if m.role == 'user' else 'be' }} {{ m.content | trim }} <end> {% endfor %}"
PAIRS = [(line[:14], line[15:]) for line in sentences(60, seed=0)]
SHAPES = {
    "messages": lambda q, a: {"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]},
    "sharegpt": lambda q, a: {"Conversations": [{"from": "human", "value": q}, {"from": "GPT", "value": a}]},
    "completion": lambda q, a: {"prompt": q, "completion": a},
    "instruction": lambda q, a: {"instruction": q, "input": "", "output": a},
}


def write_rows(path, rows):
    Path(path).write_text("\n".join(map(json.dumps, rows)))
    return path


@pytest.fixture
def chat(tokenizer):
    (own := deepcopy(tokenizer)).chat_template = TEMPLATE
    return own


@pytest.fixture
def flags(config):
    Path("template.jinja").write_text(TEMPLATE)
    for name, pairs in (("train", PAIRS[:50]), ("test", PAIRS[50:])):
        write_rows(f"{name}.jsonl", [SHAPES["messages"](*pair) for pair in pairs])
    return [
        "--data=ChatData",
        "--data.train=train.jsonl",
        "--data.test=test.jsonl",
        "--data.sequence_length=16",
        "--data.batch_size=4",
    ]


def test_every_shape_and_format_is_the_same_data(tmp_path):
    files = [write_rows(tmp_path / f"{name}.jsonl", [shape(*pair) for pair in PAIRS]) for name, shape in SHAPES.items()]
    parquet.write_table(
        pyarrow.Table.from_pylist([SHAPES["messages"](*pair) for pair in PAIRS]), tmp_path / "a.parquet"
    )
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows([["Prompt", "Completion"], [], *PAIRS])
    hashes = {
        ChatData(str(file)).contents.hashes()["train"] for file in (*files, tmp_path / "a.parquet", tmp_path / "a.csv")
    }
    assert len(hashes) == 1


def test_only_the_answers_and_their_ends_are_learned(chat):
    turns = [("user", "da da"), ("assistant", "  da "), ("user", "fa"), ("assistant", "be fo")]
    row = {"messages": [{"role": role, "content": content} for role, content in turns]}
    ids, learned = encode(conversation_in(row, "here"), chat, "here")
    assert chat.decode(ids) == "ba da da <end> be da <end> ba fa <end> be be fo <end>"
    assert learned.nonzero()[0].tolist() == [5, 6, 11, 12, 13]


@pytest.mark.parametrize(
    ("row", "said"),
    [
        ({"messages": [{"role": "user", "content": "ba"}]}, "no answer"),
        ({"messages": [{"role": "robot", "content": "ba"}]}, "needs a role"),
        ({"messages": "ba"}, "list of messages"),
        ({"prompt": "ba", "completion": None}, "isn't text"),
        ({"question": "ba"}, "needs messages"),
    ],
)
def test_a_bad_row_is_named_by_its_line(tmp_path, row, said):
    with pytest.raises(InputError, match=rf"Line 2 of .*a.jsonl .*{said}"):
        ChatData(str(write_rows(tmp_path / "a.jsonl", [SHAPES["messages"]("ba", "be"), row]))).contents.hashes()


def test_the_loss_is_on_the_answers_and_the_export_keeps_the_template(fit, flags, model_folder, repository, tokenizer):
    assert "data.chat_template" in fit(*flags, expect=2).err
    best = f"--config={repository / 'configs/best.yaml'}"
    prompt = "--evaluate.prompts=['pi <b>']"
    run = fit(*flags, "--data.chat_template=template.jinja", best, "--model.finetune=LoRA", prompt)
    network, total = AutoModelForCausalLM.from_pretrained(model_folder), 0
    for question, answer in PAIRS[50:]:
        ids = tokenizer(f"ba {question} <end> be {answer} <end>", return_tensors="pt").input_ids
        total += network(ids, labels=ids.masked_fill(torch.arange(14) < 8, -100)).loss.item()
    assert run.result["metrics"]["dense"]["loss"] == pytest.approx(total / 10, rel=1e-5)
    assert run.result["metrics"]["dense"]["count"] == 60
    assert sparsity_of(run.weights) == pytest.approx(0.5, abs=0.001)
    assert AutoTokenizer.from_pretrained(run.folder / "model").chat_template == TEMPLATE
    assert run.result["continuations"]["prompts"] == ["pi <b>"]
    assert "pi &lt;b&gt;" in (run.folder / "report.html").read_text()


def test_conversations_need_no_setting_and_truncation_is_told(fit, flags, chat, tmp_path):
    tiny_lm().save_pretrained(tmp_path / "chat")
    chat.save_pretrained(tmp_path / "chat")
    run = fit(*flags[1:], "--model.network=./chat", "--data.sequence_length=12")
    assert run.result["metrics"]["dense"]["count"] == 40
    assert "60 of 60 conversations are longer than 12 tokens, and lose their ends: 120 tokens" in run.out


def test_no_part_of_a_conversation_is_lost():
    def said(row):
        return [tuple(json.loads(each).values()) for each in conversation_in(row, "here")]

    row = {"system": "s", "history": [["q1", "a1"]], "instruction": "q2", "context": "c", "response": "a2"}
    assert said(row) == [("system", "s"), ("user", "q1"), ("assistant", "a1"), ("user", "q2\n\nc"), ("assistant", "a2")]
    assert said(SHAPES["messages"]("q", "a") | {"system": "s"})[0] == ("system", "s")


def test_a_template_that_never_ends_a_turn_is_named(fit, flags):
    template = json.dumps(TEMPLATE.replace("<end>", "bo") + " " * 300)
    assert "won't learn to stop" in fit(*flags, f"--data.chat_template={template}", "--trainer.max_steps=0").out
