import json
import pickle
import re
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from PIL import Image

from prunelab import ImageData, InputError, PrunableModule, PrunelabWarning, ResidualCNN, TextClassificationData
from prunelab.data.classes import name_classes
from prunelab.data.contents import contents_of
from tests.support import WORDS, tiny_classifier, write_idx

ROWS = [("ba be", "good"), ("ci co, cu", "bad"), ("da", "good")]


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def classifier(save_lm):
    return PrunableModule(str(save_lm(tiny_classifier(id2label={0: "GOOD", 1: "BAD"}))))


def prepared(data, module):
    contents_of(data).prepare_for(module, show_progress=False)
    return data


def first_test_batch(data, module):
    return next(iter(prepared(data, module).test_dataloader()))


def texts(**options):
    return TextClassificationData(sequence_length=16, **options)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "text,label\n" + "".join(f'"{text}",{label}\n' for text, label in ROWS)),
        ("a.csv", "\ufeffLabel;Sentence\r\n0;ba be\r\n\r\n1.0;ci co, cu\r\n 0;da\r\n"),
        ("a.csv", '"text", "label"\n' + "".join(f'"{text}", "{label}"\n' for text, label in ROWS)),
        ("a.tsv", "sentence\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in ROWS)),
        ("a.jsonl", "".join(json.dumps({"text": text, "label": int(label == "bad")}) + "\n" for text, label in ROWS)),
    ],
)
def test_tables_give_padded_tokens_and_the_models_class_numbers(classifier, name, content):
    Path(name).write_text(content, newline="")
    batch = first_test_batch(texts(test=name), classifier)
    assert batch["labels"].tolist() == [0, 1, 0]
    assert batch["input_ids"].tolist() == [[2, 3, 0, 0], [9, 10, 1, 11], [12, 0, 0, 0]]
    assert batch["attention_mask"].sum(1).tolist() == [2, 4, 1]


def test_a_stray_quote_in_tab_separated_text_swallows_no_row(classifier):
    Path("a.tsv").write_text('text\tlabel\n"ba\t0\nbe\t1\nbi"\t0\n')
    assert first_test_batch(texts(test="a.tsv"), classifier)["labels"].tolist() == [0, 1, 0]


def test_empty_texts_are_reported(classifier):
    Path("a.csv").write_text("text,label\nba,0\n,1\n")
    with pytest.warns(PrunelabWarning, match="1 of 2 examples have an empty text"):
        prepared(texts(test="a.csv"), classifier)


def test_a_pair_of_texts_is_one_input(classifier):
    Path("a.csv").write_text("premise,hypothesis,y\nba,be bi,1\n")
    data = texts(test="a.csv", text_column="premise", pair_column="hypothesis", label_column="y")
    assert first_test_batch(data, classifier)["input_ids"].tolist() == [[2, 3, 4]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,label\nba,goood\nbe,bad", "'goood', which the model doesn't know"),
        ("text,label\nba,2", "has 2 classes"),
        ("text,label\nba,", "no class"),
        ("text,label\nba,nan", "no class"),
        ("text,label\nba,0.5", "whole numbers"),
        ("text,class\nba,1", "data.label_column"),
        ("words,label\nba,1", "data.text_column"),
        ("text,label\n", "no examples"),
    ],
)
def test_bad_tables_are_refused(classifier, content, message):
    Path("a.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        prepared(texts(test="a.csv"), classifier)


def test_missing_splits_are_cut_at_random_and_overlap_nothing(classifier):
    Path("a.csv").write_text("text,label\n" + "".join(f"{a} {b},{int(a > 'k')}\n" for a in WORDS for b in WORDS[:10]))
    data = prepared(texts(train="a.csv", batch_size=600), classifier)
    loaders = (data.calibration_dataloader(600), data.val_dataloader(), data.test_dataloader())
    batches = [next(iter(loader)) for loader in loaders]
    assert [len(batch["labels"]) for batch in batches] == [540, 30, 30]
    assert len(torch.cat([batch["input_ids"] for batch in batches]).unique(dim=0)) == 600
    assert set(batches[2]["labels"].tolist()) == {0, 1}


def test_test_examples_in_train_are_refused_if_they_are_many(classifier):
    Path("train.csv").write_text("text,label\n" + "".join(f"{word},0\n" for word in WORDS))
    Path("test.csv").write_text("text,label\nba be,0\n" + "".join(f"{word},0\n" for word in WORDS[:2]))
    with pytest.raises(InputError, match=r"67% of data\.test also occurs in data\.train"):
        prepared(texts(train="train.csv", test="test.csv"), classifier)
    with pytest.raises(InputError, match="the same examples"):
        prepared(texts(train="train.csv", test="train.csv"), classifier)


def test_a_data_set_supplies_its_splits_but_not_one_with_hidden_labels(classifier):
    rows = {"train": (WORDS[:40], 1), "validation": (WORDS[40:45], 0), "test": (WORDS[45:], -1)}
    parts = {k: datasets.Dataset.from_dict({"sentence": w, "label": [y] * len(w)}) for k, (w, y) in rows.items()}
    datasets.DatasetDict(parts).save_to_disk("set")
    with pytest.warns(PrunelabWarning, match="test split of set has no labels"):
        protocol = contents_of(prepared(texts(train="set"), classifier)).protocol()
    assert (protocol["examples"], protocol["cut_from_train"]) == ({"train": 38, "validation": 5, "test": 2}, ["test"])


def save_image(name, mode, colour, size=(4, 4)):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.new(mode, size, colour).save(name)


def test_class_folders_of_any_mode_give_pixels_from_zero_to_one():
    save_image("pets/dog/a.PNG", "RGBA", (255, 0, 51, 255))
    save_image("pets/cat/a.bmp", "L", 51)
    save_image("pets/cat/b.png", "I;16", 65535)
    Path("pets/cat/Thumbs.db").write_text("stray")
    with pytest.warns(PrunelabWarning, match="Skipped 1 files"):
        batch = first_test_batch(ImageData(test="pets"), PrunableModule(ResidualCNN(channels=3)))
    assert batch["labels"].tolist() == [0, 0, 1]
    torch.testing.assert_close(batch["pixel_values"][:, :, 0, 0], torch.tensor([[0.2] * 3, [1.0] * 3, [1, 0, 0.2]]))


def test_images_of_different_sizes_need_a_size():
    save_image("pets/dog/a.png", "L", 0)
    save_image("pets/cat/a.png", "RGB", 0, (6, 9))
    module = PrunableModule(ResidualCNN())
    with pytest.raises(InputError, match=r"Set data\.image_size"):
        prepared(ImageData(test="pets"), module)
    assert first_test_batch(ImageData(test="pets", image_size=5), module)["pixel_values"].shape == (2, 1, 5, 5)
    Path("pets/cat/b.png").write_text("not an image")
    with pytest.raises(InputError, match=r"b\.png can't be read"):
        prepared(ImageData(test="pets", image_size=5), module)


def test_idx_files_and_a_data_set_give_the_same_images():
    images, labels = np.arange(3 * 20, dtype=np.uint8).reshape(3, 4, 5), [2, 0, 1]
    write_idx(Path("digits"), "t10k", images, labels)
    datasets.Dataset.from_dict({"image": list(map(Image.fromarray, images)), "label": labels}).save_to_disk("set")
    for name in ("digits", "digits/t10k-images-idx3-ubyte.gz", "set"):
        batch = first_test_batch(ImageData(test=name), PrunableModule(ResidualCNN()))
        assert batch["labels"].tolist() == labels
        assert torch.equal(batch["pixel_values"], torch.arange(60).view(3, 1, 4, 5) / 255)


def test_a_truncated_idx_file_is_refused():
    write_idx(Path("digits"), "t10k", np.zeros((3, 4, 5), np.uint8), [0, 1, 2])
    file = Path("digits/t10k-images-idx3-ubyte.gz")
    file.write_bytes(file.read_bytes()[:20])
    with pytest.raises(InputError, match="IDX"):
        prepared(ImageData(test="digits"), PrunableModule(ResidualCNN()))


def test_a_data_sets_class_names_are_matched_to_the_models(classifier):
    rows = datasets.Dataset.from_dict({"text": ["ba", "be", "bi"], "label": [0, 0, 1]})
    rows.cast_column("label", datasets.ClassLabel(names=["bad", "good"])).save_to_disk("set")
    assert first_test_batch(texts(test="set"), classifier)["labels"].tolist() == [1, 1, 0]


def test_a_data_sets_class_names_hold_for_a_file_and_for_the_export(save_lm):
    module = PrunableModule(str(save_lm(tiny_classifier(num_labels=3))))
    rows = datasets.Dataset.from_dict({"text": WORDS[:30], "label": [0, 1, 2] * 10})
    rows.cast_column("label", datasets.ClassLabel(names=["good", "fair", "bad"])).save_to_disk("set")
    Path("a.csv").write_text("text,label\nsa,bad\nse,Good\n")
    data = texts(train="set", test="a.csv")
    assert first_test_batch(data, module)["labels"].tolist() == [2, 0]
    name_classes(module.network, contents_of(data).protocol()["classes"])
    assert first_test_batch(texts(test="a.csv"), module)["labels"].tolist() == [2, 0]


def test_numbering_only_some_of_a_models_classes_is_refused(save_lm):
    Path("a.csv").write_text("text,label\nsa,bad\nse,good\n")
    with pytest.raises(InputError, match="only 2 of the model's 3 classes"):
        prepared(texts(test="a.csv"), PrunableModule(str(save_lm(tiny_classifier(num_labels=3)))))


def test_folders_of_splits_are_never_taken_for_classes():
    for folder in ("test/cat", "test/dog", "unlabelled/some"):
        save_image(f"all/pets/{folder}/a.png", "L", 0)
    module = PrunableModule(ResidualCNN())
    with pytest.warns(PrunelabWarning, match="Skipped unlabelled"):
        data = prepared(ImageData(test="all/pets"), module)
    assert pickle.loads(pickle.dumps(data.test_dataloader())).collate_fn.__self__.protocol()["classes"] == {
        "cat": 0,
        "dog": 1,
    }
    with pytest.raises(InputError, match="seem to be in pets"):
        prepared(ImageData(test="all"), module)


def labels_of(save_lm, labels, classes):
    Path("a.csv").write_text(
        "text,label\n" + "".join(f"{word},{label}\n" for word, label in zip(WORDS, labels, strict=False))
    )
    module = PrunableModule(str(save_lm(tiny_classifier(num_labels=classes))))
    return first_test_batch(texts(test="a.csv"), module)["labels"].tolist()


@pytest.mark.parametrize(
    ("labels", "classes", "numbers"),
    [
        (["+1", "0", "1.0"], 2, [1, 0, 1]),
        (["2", "1"], 3, [2, 1]),
        (["None", "Mild", "Severe"], 3, [1, 0, 2]),
        (list("0123abc"), 7, list(range(7))),
    ],
)
def test_numbers_stay_themselves_and_any_name_can_be_a_class(save_lm, labels, classes, numbers):
    assert labels_of(save_lm, labels, classes) == numbers


@pytest.mark.parametrize("stray", ["NA", "?", "label", "null", "l", "", "NaN", "1.5"])
@pytest.mark.parametrize("others", [["1", "2"], ["0", "1"]])
def test_a_stray_label_is_named_with_its_row(save_lm, others, stray):
    with pytest.raises(InputError, match=rf"Row 3 of a\.csv has the label '{re.escape(stray)}'"):
        labels_of(save_lm, [*others, stray, *others], 3)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,label,label\nba,0,1", "2 columns called 'label'"),
        ("text,text,label\nba,be,1", "2 columns called 'text'"),
        ("text,label\nba,good\ntext,label\nbe,bad", "Row 2 of a.csv repeats the header"),
    ],
)
def test_a_table_with_two_headers_or_two_like_columns_is_refused(classifier, content, message):
    Path("a.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        prepared(texts(test="a.csv"), classifier)


def test_a_run_keeps_the_numbers_that_it_began_with(classifier):
    Path("a.csv").write_text("text,label\nba,+1\nbe,0")
    data = texts(test="a.csv")
    contents_of(data).follow({"classes": {"+1": 0, "0": 1}, "data_hashes": contents_of(data).hashes()})
    assert first_test_batch(data, classifier)["labels"].tolist() == [0, 1]
