"""Held-out data stays apart from what a model learns from."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from prunelab import InputError, PrunableModule, TextClassificationData, TextData
from prunelab.data import overlap
from prunelab.data.contents import spread_sample
from tests.matrix.families import byte_level_tokenizer
from tests.support import WORDS, tiny_classifier, tiny_lm

pytestmark = pytest.mark.filterwarnings("ignore::prunelab.PrunelabWarning")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def text(model_folder):
    def prepared(**options):
        data = TextData(sequence_length=16, **options)
        data.contents.prepare_for(PrunableModule(str(model_folder)), False)
        return data

    return prepared


@pytest.fixture
def table(save_lm):
    def prepared(**options):
        data = TextClassificationData(**options)
        data.contents.prepare_for(PrunableModule(str(save_lm(tiny_classifier()))), False)
        return data

    return prepared


def words(count, seed):
    return list(np.random.default_rng(seed).choice(WORDS, count))


def write(name, *parts):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(" ".join(word for part in parts for word in part))
    return name


def write_table(name, texts):
    Path(name).write_text("text,label\n" + "".join(f"{each},{index % 2}\n" for index, each in enumerate(texts)))
    return name


def texts_of(data, split):
    return [text for (text,), _ in data.contents.splits[split]]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(*[st.lists(st.integers(0, 2), max_size=40)] * 2, st.integers(1, 5))
def test_shared_passages_are_those_that_a_plain_search_finds(held, other, length):
    runs = {tuple(held[start : start + length]) for start in range(len(held) - length + 1)}
    starts = [start for start in range(len(other)) if tuple(other[start : start + length]) in runs]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(overlap, "_TOKENS_AT_ONCE", 7)
        spans = overlap.Passages([np.array(held, np.int32)], length).spans_in(np.array(other, np.int32))
    assert {place for span in spans for place in range(*span)} == {s + i for s in starts for i in range(length)}


def test_a_few_shared_passages_are_dropped_from_training_and_counted(text):
    test, train = words(400, 0), words(1000, 1)
    with pytest.warns(UserWarning, match="40 tokens of the train text were left out"):
        data = text(train=write("a.txt", train[:500], test[100:140], train[500:]), test=write("b.txt", test))
    clean = text(train=write("c.txt", train), test="b.txt")
    assert all(np.array_equal(data.contents.splits[split], tokens) for split, tokens in clean.contents.splits.items())


@pytest.mark.parametrize(
    ("held", "other"), [("test", "train"), ("validation", "train"), ("test", "calibration"), ("test", "validation")]
)
def test_held_out_text_inside_another_split_is_refused(text, held, other):
    names = {"train": write("train.txt", words(900, 5)), held: write("held.txt", words(100, 0))}
    with pytest.raises(InputError, match=rf"100% of data\.{held} also occurs in data\.{other}"):
        text(**names | {other: write("other.txt", words(300, 1), words(100, 0), words(300, 2))})


def test_our_own_cut_leaves_no_copy_of_it_in_training(text):
    splits = text(train=write("a.txt", words(1000, 0), words(1000, 0))).contents.splits
    assert len(splits["train"]) == 2000 - 2 * 200


@pytest.mark.parametrize("sampling", ["spaced", "random"])
def test_no_window_serves_both_calibration_and_validation(text, sampling):
    data = text(calibration=write("a.txt", words(800, 0)), validation="a.txt", calibration_sampling=sampling)
    calibrated = [row.tolist() for batch in data.calibration_dataloader(10) for row in batch["input_ids"]]
    scored = [row.tolist() for batch in data.val_dataloader() for row in batch["input_ids"]]
    halves = {tuple(row[start : start + 8]) for row in calibrated for start in range(9)}
    assert not any(tuple(row[start : start + 8]) in halves for row in scored for start in range(9))
    assert 30 <= len(scored) <= 41
    data.calibration_dataloader(1000)
    with pytest.raises(InputError, match="leaves none to score"):
        data.val_dataloader()


def test_validate_leaves_out_the_windows_that_its_run_did(fit, command):
    flags = ["--data.calibration=b.txt", f"--data.validation={write('b.txt', words(800, 0))}", "--trainer.max_steps=0"]
    figures = fit(*flags, "--pruning.method=Wanda").result["metrics"]["validation"]
    assert figures["count"] == (50 - 16) * 15
    assert f"{figures['loss']:.4f}" in command("validate", "out").out


def test_replay_leaves_out_what_the_earlier_run_held_out(text, table):
    earlier = text(train=write("old.txt", words(1000, 0))).contents.splits
    later = text(train=write("new.txt", words(1000, 1)), replay="old.txt").contents.splits
    assert np.array_equal(later["replay"], earlier["train"])
    earlier = table(train=write_table("old.csv", WORDS[:40]))
    later = table(train=write_table("new.csv", WORDS[40:]), replay="old.csv")
    assert texts_of(later, "replay") == texts_of(earlier, "train")


def test_a_table_is_cut_by_unique_example(table):
    data = table(train=write_table("a.csv", WORDS * 5))
    train, test, validation = (texts_of(data, split) for split in ("train", "test", "validation"))
    assert (len(train), len(set(test)), len(set(validation))) == (5 * 54, 3, 3)
    assert {*train, *test, *validation} == set(WORDS)


def test_a_few_shared_rows_are_dropped_from_training(table):
    with pytest.warns(UserWarning, match="2 train examples were left out"):
        data = table(train=write_table("a.csv", WORDS[:42]), test=write_table("b.csv", WORDS[40:]))
    assert sorted(texts_of(data, "train") + texts_of(data, "validation")) == WORDS[:40]
    assert texts_of(data, "test") == WORDS[40:]


def test_a_limited_evaluation_samples_all_of_a_sorted_split(table):
    Path("a.csv").write_text("text,label\n" + "".join(f"{word},{index // 30}\n" for index, word in enumerate(WORDS)))
    data = table(test="a.csv")
    data.contents.limit_evaluation(None, 8)
    assert next(iter(data.test_dataloader()))["labels"].tolist() == [0] * 4 + [1] * 4
    assert {index % 2 for index in spread_sample(1600, 16)} == {0, 1}  # nor does it fall in step with the rows


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["corpus.txt", "valid.txt", "test.txt"], ["train", "validation", "test"]),
        (["wiki.txt", "wiki.dev.txt", "wiki.test.txt"], ["train", "validation", "test"]),
        (["a.txt", "b.txt", "Test/c.txt"], ["train", "train", "test"]),
        (["anatomy.txt", "blood-test.txt", "surgery.txt"], ["train", "train", "train"]),
    ],
)
def test_a_folders_named_splits_are_kept_beside_files_with_other_names(names, expected):
    Path("data").mkdir()
    for seed, name in enumerate(names):
        write(f"data/{name}", words(50, seed))
    sources = TextData("data").contents.sources
    splits = {path.relative_to("data").as_posix(): split for split, each in sources.items() for path in each.paths}
    assert splits == dict(zip(names, expected, strict=True))


def test_a_run_inside_its_data_folder_is_not_data(fit):
    write("data/notes.txt", words(600, 0))
    first = fit("--data.train=data", name="data/runs/first").result
    Path("data/runs/first/model/vocab.txt").write_text("ba be bi")
    assert fit("--data.train=data", name="data/second").result["inputs"] == first["inputs"]
    assert "its own files" in fit("--data.train=data", name="data", expect=2).err


def test_other_test_data_is_scored_whole(fit, command):
    fit("--evaluate.max_samples=2", "--trainer.max_steps=0")
    Path("other.jsonl").write_text(json.dumps({"text": " ".join(words(160, 3))}))
    assert "│ 30 " in command("test", "out").out
    assert "│ 150 " in command("test", "out", "--data.test=other.jsonl").out
    assert "│ 45 " in command("test", "out", "--data.test=other.jsonl", "--evaluate.max_samples=3").out


@pytest.fixture
def rows(save_lm):
    """With a tokenizer that has line breaks, and rows of 20 letters after an opening."""
    folder = save_lm(tiny_lm(vocab_size=288))
    byte_level_tokenizer().save_pretrained(folder)

    def prepared(opening="", **splits):
        for split, seeds in splits.items():
            texts = ("".join(np.random.default_rng(seed).choice(list("abcdefgh"), 20)) for seed in seeds)
            Path(f"{split}.jsonl").write_text("\n".join(json.dumps({"text": opening + text}) for text in texts))
        data = TextData(sequence_length=16 if "test" in splits else 32, **{key: f"{key}.jsonl" for key in splits})
        data.contents.prepare_for(PrunableModule(str(folder)), False)
        return data.contents

    return prepared


def test_rows_shorter_than_a_passage_are_kept_apart_too(rows):
    with pytest.raises(InputError, match=r"of data\.test also occurs in data\.train"):
        rows(train=range(200), test=range(0, 200, 7))
    with pytest.warns(UserWarning, match="40 tokens of the train text were left out"):
        rows(train=range(200), test=[5, 50, *range(300, 330)])
    private = rows(train=range(200), calibration=range(0, 200, 7))
    private.calibration_set(16)
    assert private.calibration_is_trained_on()


def test_an_opening_that_every_row_has_is_no_overlap(rows):
    opening = "Below is an instruction. Answer: "
    splits = rows(opening, train=range(200), validation=range(200, 230), test=range(300, 330)).splits
    assert len(splits["train"]) == 200 * (len(opening) + 22) - 2


def test_an_input_takes_all_its_labels_into_the_cut(table):
    data = table(train=write_table("rows.csv", [word for word in WORDS[:20] for _ in range(4)]))
    assert [len(data.contents.splits[split]) for split in ("test", "validation", "train")] == [2, 2, 72]
