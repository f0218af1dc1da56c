"""Images as people keep them: listed in a table, or with no labels at all."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional

from prunelab import Classification, Distillation, ImageData, InputError, PrunableModule, PrunelabWarning, ResidualCNN
from prunelab.data.contents import contents_of

CNN = ["--model.network=prunelab.ResidualCNN", "--data=ImageData", "--data.test=null"]


def save_images(folder, names, seed=0):
    generator = np.random.default_rng(seed)
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(generator.integers(256, size=(8, 8), dtype=np.uint8)).save(folder / name)


def prepared(**options):
    data = ImageData(**options)
    contents_of(data).prepare_for(PrunableModule(ResidualCNN(channels=1)), False)
    return data


def labels_of(folder, **options):
    return next(iter(prepared(test=str(folder), **options).test_dataloader()))["labels"].tolist()


@pytest.fixture
def folder(tmp_path):
    save_images(tmp_path / "photos", ["a.png", "b.png", "more/c.png"])
    return tmp_path / "photos"


@pytest.mark.filterwarnings("ignore::prunelab.PrunelabWarning")
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("metadata.csv", "file_name,label\na.png,7\nb.png,2\nmore/c.png,5\n"),
        ("Metadata.CSV", "\ufeffMy photos\n\nLabel;File_Name;by\r\n5.0;more\\c.png;x\r\n;;\r\n7;./a.png;\r\n2;b.png;y"),
        (
            "metadata.jsonl",
            "\n".join(
                json.dumps({"file_name": f, "label": n}) for f, n in [("b.png", 2), ("a.png", 7), ("more/c.png", 5)]
            ),
        ),
    ],
)
def test_a_table_labels_the_images_however_it_was_saved(folder, name, text):
    (folder / name).write_text(text, encoding="utf-8")
    assert labels_of(folder) == [7, 2, 5]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("gone.png,1", "Row 2 .* no such file"),
        ("../outside.png,1", "outside its folder"),
        ("/outside.png,1", "outside its folder"),
        ("a.png,2", "another label"),
        ("b.png,", "b.png has the label ''"),
    ],
)
@pytest.mark.filterwarnings("ignore::prunelab.PrunelabWarning")
def test_a_faulty_row_is_named(folder, row, message):
    (folder / "metadata.csv").write_text(f"file_name,label\na.png,1\n{row}\n")
    with pytest.raises(InputError, match=message):
        labels_of(folder)


def test_images_that_the_table_leaves_out_are_reported(folder):
    (folder / "metadata.csv").write_text("file_name,digit\nb.png,4\n")
    with pytest.warns(PrunelabWarning, match="Skipped 2 images"):
        assert labels_of(folder, label_column="digit") == [4]
    with pytest.raises(InputError, match="no column 'kind'"):
        labels_of(folder, label_column="kind")


@pytest.mark.filterwarnings("ignore::prunelab.PrunelabWarning")
def test_a_table_of_captions_leaves_the_class_folders_their_labels(tmp_path):
    save_images(tmp_path, ["3/a.png", "6/b.png"])
    (tmp_path / "metadata.csv").write_text("file_name,text\n3/a.png,A three\n6/b.png,A six\n")
    assert labels_of(tmp_path) == [3, 6]


def test_folders_are_not_taken_for_classes_that_the_table_seems_to_have(tmp_path):
    save_images(tmp_path, ["0/a.png", "1/b.png"])
    (tmp_path / "metadata.csv").write_text("file_name,Class\n0/a.png,7\n1/b.png,2\n")
    with pytest.raises(InputError, match="has 'Class', but no `label`"):
        labels_of(tmp_path)
    assert labels_of(tmp_path, label_column="class") == [7, 2]


def test_one_table_serves_the_splits_below_it(tmp_path):
    save_images(tmp_path, ["train/a.png", "val/b.png", "test/c.png"])
    (tmp_path / "metadata.csv").write_text("file_name,label\ntrain/a.png,1\nval/b.png,2\ntest/c.png,3\n")
    data = prepared(train=str(tmp_path))
    loaders = data.train_dataloader(), data.val_dataloader(), data.test_dataloader()
    assert [next(iter(loader))["labels"].tolist() for loader in loaders] == [[1], [2], [3]]


@pytest.mark.filterwarnings("ignore::prunelab.PrunelabWarning")
def test_unlabelled_test_images_beside_labelled_ones_are_passed_over(tmp_path):
    names = [f"train/{number}.png" for number in range(40)]
    save_images(tmp_path, [*names, "test/a.png"])
    rows = [f"{name},{number % 2}" for number, name in enumerate(names)]
    (tmp_path / "metadata.csv").write_text("\n".join(["file_name,label", *rows, "test/a.png,"]))
    for folder in (tmp_path, tmp_path / "train"):
        protocol = contents_of(prepared(train=str(folder))).protocol()
        assert protocol["examples"] == {"train": 36, "test": 2, "validation": 2}


@pytest.mark.filterwarnings("ignore::prunelab.PrunelabWarning")
def test_a_table_about_something_else_leaves_the_class_folders_their_labels(tmp_path):
    save_images(tmp_path, ["3/a.png", "6/b.png"])
    (tmp_path / "metadata.csv").write_text("name,photographer\na,b\n")
    assert labels_of(tmp_path) == [3, 6]


@pytest.fixture
def unlabelled(config):
    save_images(Path("plain"), [f"{number}.png" for number in range(24)])
    save_images(Path("labelled"), [f"{number % 2}/{number}.png" for number in range(6)], seed=1)
    return [*CNN, "--data.train=plain"]


def test_a_run_that_evaluates_nothing_needs_neither_labels_nor_test_data(fit, unlabelled):
    result = fit(*unlabelled, "--evaluate.enabled=false", "--trainer.max_steps=0").result
    assert result["protocol"]["examples"] == {"train": 24}
    assert result["sparsity"]["achieved"] == pytest.approx(0.5, abs=0.01)


def test_calibration_data_is_enough_for_a_run_that_neither_trains_nor_evaluates(fit, command, unlabelled):
    flags = ["--data.train=null", "--data.calibration=plain", "--evaluate.enabled=false", "--trainer.max_steps=0"]
    run = fit(*unlabelled, *flags, "--pruning.method=Wanda")
    assert run.result["sparsity"]["achieved"] == pytest.approx(0.5, abs=0.01)
    estimate = command("estimate", f"--config={run.folder / 'config.yaml'}")
    assert estimate.status == 0, estimate.err


@pytest.mark.parametrize("scoring", ["--data.test=labelled", "--evaluate.enabled=false"])
def test_a_plain_folder_serves_for_distillation(fit, unlabelled, scoring):
    assert fit(*unlabelled, scoring, "--trainer.max_steps=2", "--model.distillation.weight=0.5").result["steps"] == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--trainer.max_steps=0"], "no test split is cut from it"),
        (["--trainer.max_steps=0", "--data.train=labelled", "--data.test=plain"], "data.test has no labels"),
        (["--data.test=labelled", "--trainer.max_steps=2"], "set model.distillation"),
        (["--data.test=labelled", "--trainer.max_steps=0", "--pruning.method=SNIP"], "SNIP goes by the loss"),
    ],
)
def test_what_needs_labels_is_refused_before_any_work(fit, unlabelled, flags, message):
    outcome = fit(*unlabelled, *flags, expect=2)
    assert message in " ".join(outcome.err.split())
    assert not outcome.folder.exists()


def test_an_image_without_a_label_takes_the_dense_models_class(tmp_path):
    save_images(tmp_path, ["a.png", "b.png"])
    batch = next(iter(prepared(train=str(tmp_path)).train_dataloader()))
    student, dense = ResidualCNN(channels=1).eval(), ResidualCNN(channels=1).eval()
    expected = functional.cross_entropy(student(batch["pixel_values"]), dense(batch["pixel_values"]).argmax(1))
    torch.testing.assert_close(Distillation().losses(Classification(), student, dense, batch)["task_loss"], expected)
    with pytest.raises(InputError, match="no labels"):
        Classification().loss(*Classification().predict(student, batch))
