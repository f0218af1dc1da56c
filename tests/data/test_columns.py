"""A column is named or unambiguous, never guessed, and nothing in a row is lost on the way."""

import json
from pathlib import Path

import datasets
import numpy as np
import pytest
from PIL import Image

from prunelab import (
    ChatData,
    ImageData,
    InputError,
    LeNet,
    PrunableModule,
    Seq2SeqData,
    TextClassificationData,
    TextData,
    TokenClassificationData,
)
from prunelab.data import decoding
from tests.support import WORDS, tiny_classifier

pytestmark = pytest.mark.filterwarnings("ignore::prunelab.PrunelabWarning")
TAGGED = [(("Ada", "wrote"), ("B-PER", "O")), (("In", "New", "York"), ("O", "B-LOC", "I-LOC"))]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(kind, name, content, **options):
    Path(name).write_text(content)
    return list(kind(train=name, **options).contents.sources["train"].inputs)


def columns(line, header="", between="\n"):
    """`line` is a format, with the sentence's number s, the word's number n, the word w and the tag t."""
    blocks = [
        "".join(line.format(s=s, n=n, w=w, t=t) + "\n" for n, (w, t) in enumerate(zip(*sentence, strict=True), 1))
        for s, sentence in enumerate(TAGGED, 7)
    ]
    return header + between.join(blocks)


@pytest.mark.parametrize(
    "content",
    [
        columns("{w} NN B-NP {t}"),
        columns("{n}\t{w}\t{t}"),
        columns("{n}\t{w}\t{t}\t_\t_"),
        columns("{t} {w}"),
        columns("{w}\t{t}\t"),
        columns("{w}\t{t}\tNN", "Word\tNER\tPOS\n"),
        columns("{w}\t{t}", "Token\tKind\n"),
        columns("{s}\t{w}\t{t}", "sent_id\tword\ttag\n", between=""),
        "tokens\ttags\n" + "".join(f"{' '.join(words)}\t{' '.join(tags)}\n" for words, tags in TAGGED),
    ],
)
def test_columns_in_any_plain_layout_give_the_same_sentences(content):
    assert read(TokenClassificationData, "a.tsv", content) == TAGGED


@pytest.mark.parametrize(
    "content",
    [
        columns("{s}\t{w}\t{t}", between=""),
        columns("{n}\t{w}\t{t}\tO"),
        columns("{n}\t{w}\t{w}\tNOUN\t_"),
        columns("NOUN {w}"),
    ],
)
def test_columns_that_could_be_read_in_two_ways_ask_for_a_header(content):
    with pytest.raises(InputError, match="names the columns"):
        read(TokenClassificationData, "a.conll", content)


def test_stray_quotes_never_join_a_tsvs_rows():
    rows = [('"Come', "Komm"), ("here", "her"), ('now"', "jetzt")]
    lines = "source\ttarget\n" + "".join(f"{source}\t{target}\n" for source, target in rows)
    assert read(Seq2SeqData, "a.tsv", lines.replace("her\n", "her\t\t\n")) == rows
    with pytest.raises(InputError, match="spans several rows"):
        read(Seq2SeqData, "a.tsv", lines.replace("here\ther", "here"))
    assert read(Seq2SeqData, "a.tsv", 'source\ttarget\n"two\nlines"\tzwei\n') == [("two\nlines", "zwei")]


@pytest.mark.parametrize("second", ["question", "headline"])
def test_a_second_text_is_used_or_refused(second):
    content = f"id,{second},sentence,label_text,label\n"
    content += "".join(f"{i},what is {word} for,{word},not at all,0\n" for i, word in enumerate(WORDS[:4]))
    with pytest.raises(InputError, match=f"text in both 'sentence' and '{second}'"):
        read(TextClassificationData, "a.csv", content)
    pairs = read(TextClassificationData, "a.csv", content, text_column=second, pair_column="sentence")
    assert pairs[0] == ("what is ba for", "ba")
    assert read(TextClassificationData, "a.csv", content, text_column="sentence")[0] == ("ba",)


def test_columns_that_the_task_has_no_use_for_are_ignored():
    content = "id,source,text,label_text,label\n"
    content += "".join(f"a{i},https://example.org/{i},{word},not at all,0\n" for i, word in enumerate(WORDS[:4]))
    assert read(TextClassificationData, "a.csv", content) == [(word,) for word in WORDS[:4]]


@pytest.mark.parametrize(("kind", "limit"), [("bert", 300), ("roberta", 298)])
def test_examples_are_cut_only_at_the_models_context_and_counted(save_lm, kind, limit):
    Path("a.csv").write_text(f"text,label\n{'ba ' * 200},0\n{'be ' * 400},1\n")
    data = TextClassificationData(test="a.csv")
    module = PrunableModule(str(save_lm(tiny_classifier(kind, max_position_embeddings=300))))
    data.contents.prepare_for(module, False)
    batch = next(iter(data.test_dataloader()))
    assert batch["attention_mask"].sum(1).tolist() == [200, limit]
    assert module(**batch).logits.shape == (2, 2)
    assert data.contents.protocol()["truncated_examples"] == 1


def test_labels_that_the_model_has_other_names_for_are_refused(save_lm):
    Path("a.csv").write_text("text,label\nba,happy\nbe,sad\n")
    module = PrunableModule(str(save_lm(tiny_classifier(id2label={0: "NEGATIVE", 1: "POSITIVE"}))))
    with pytest.raises(InputError, match=r"'happy'.*model\.labels"):
        TextClassificationData(test="a.csv").contents.prepare_for(module, False)


@pytest.mark.parametrize(
    ("kind", "row", "said"),
    [
        (ChatData, json.dumps({"prompt": "a", "completion": "b" * 5_000_001}), "5,000,000"),
        (Seq2SeqData, json.dumps({"source": "a" * 5_000_001, "target": "b"}), "5,000,000"),
        (TextClassificationData, json.dumps({"text": "a" * 5_000_001, "label": 0}), "5,000,000"),
        (ChatData, '{"prompt": "a", "completion": "b", "tools": ' + "[" * 70 + "]" * 70 + "}", "nested"),
        (TextData, '{"text": ' + "[" * 50_000 + "]" * 50_000 + "}", "nested"),
        (TextData, '{"text": "a", "id": ' + "1" * 5000 + "}", "digits"),
    ],
    ids=["chat", "pair", "classified", "deep", "too deep to parse", "number"],
)
def test_a_row_past_a_limit_is_refused_with_its_place(kind, row, said):
    Path("a.jsonl").write_text(row)
    with pytest.raises(InputError, match=rf"(Line|Row) 1 of a\.jsonl .*{said}"):
        kind("a.jsonl").contents.hashes()


def test_a_line_with_no_end_is_refused(monkeypatch):
    monkeypatch.setattr(decoding, "LONGEST_LINE", 1000)
    Path("a.csv").write_text("text\n" + "a" * 2000)
    with pytest.raises(InputError, match="a line of over 1,000 characters"):
        TextData("a.csv").contents.hashes()


def test_the_depth_of_an_image_is_that_of_its_models_run(fit, command):
    for folder, peak in (("bright", 4000), ("dim", 1000)):
        for index in range(24):
            Path(folder, str(index % 2)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.full((4, 4), peak - index, np.uint16)).save(f"{folder}/{index % 2}/{index}.png")
    network = "--model.network={class_path: prunelab.LeNet, init_args: {inputs: 16, classes: 2}}"
    common = ["--pruning.sparsity=0.5", "--trainer.max_steps=0", "--trainer.logger=false", "--data=ImageData"]
    assert command("fit", network, *common, "--data.train=bright", "--output_dir=out").status == 0

    def pixel(module):
        data = ImageData(test="dim")
        data.contents.prepare_for(module, False)
        return round(255 * float(next(iter(data.test_dataloader()))["pixel_values"].max()))

    assert pixel(PrunableModule("out")) == 1000 >> 4
    assert pixel(PrunableModule(LeNet(16, 2))) == 1000 >> 2


@pytest.mark.parametrize("names", [["positive", "negative"], ["pos", "neg"], ["happy", "sad"]])
def test_a_parquet_files_class_names_are_matched_with_the_models(save_lm, names):
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=names))
    datasets.Dataset.from_dict({"text": WORDS[:2], "label": [0, 1]}, features).to_parquet("rows.parquet")
    network = tiny_classifier()
    network.config.id2label = {0: "NEGATIVE", 1: "POSITIVE"}
    contents, model = TextClassificationData(test="rows.parquet").contents, PrunableModule(str(save_lm(network)))
    if "happy" in names:
        with pytest.raises(InputError, match=r"model\.labels"):
            contents.prepare_for(model, False)
    else:
        contents.prepare_for(model, False)
        assert [label for _, label in contents.splits["test"]] == [1, 0]


def test_chunks_are_never_taken_for_entities():
    found = read(TokenClassificationData, "a.conll", "Ada NNP B-NP PER\nwrote VBD B-VP O\n")
    assert found == [(("Ada", "wrote"), ("PER", "O"))]


@pytest.mark.parametrize("line", ["{w}\t{t}\t{t}", "doc{s}\t{w}\t{t}"])
def test_a_second_tag_or_an_id_needs_a_header(line):
    with pytest.raises(InputError, match="isn't clear which columns"):
        read(TokenClassificationData, "a.conll", columns(line))
