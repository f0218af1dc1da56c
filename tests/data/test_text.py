import csv
import gzip
import json
from pathlib import Path

import datasets
import numpy as np
import pyarrow
import pytest
import torch
from pyarrow import parquet

from prunelab import InputError, PrunableModule, PrunelabWarning, PythonDocs, TextData
from prunelab.data import tokens
from prunelab.data.contents import contents_of
from prunelab.data.readers import read_file
from prunelab.data.windows import Windows
from tests.support import sentences

ROWS = ["Café, crème; brûlée", 'two "quoted"\nlines', "last"]
TEXT = "\n\n".join(ROWS)


@pytest.fixture
def prepare(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = PrunableModule(str(model_folder))

    def prepared(**options):
        data = TextData(**{"sequence_length": 16} | options)
        contents_of(data).prepare_for(module, show_progress=False)
        return data

    return prepared


def write(name, seed, count=40):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("\n".join(sentences(count, seed)))
    return name


def ids(tokenizer, seed, count=40):
    return tokenizer(" ".join(sentences(count, seed)))["input_ids"]


def splits(data):
    return {split: values.tolist() for split, values in contents_of(data).splits.items()}


def text_of(path):
    return "".join(read_file(path, "text"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    content = TEXT.replace("\n", newline).encode(encoding)
    (tmp_path / "a.txt").write_bytes(content)
    (tmp_path / "a.TXT.gz").write_bytes(gzip.compress(content))
    assert text_of(tmp_path / "a.txt") == text_of(tmp_path / "a.TXT.gz") == TEXT


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Это небольшой русский текст для проверки", "koi8-r"),
        ("Zażółć gęślą jaźń, to jest polski tekst który", "iso-8859-2"),
        ("Où est le café?", "mac_roman"),
        ("Größe und Maß", "cp850"),
        ("“Déjà vu” for £5", "cp1252"),
        ("これは日本語のテキストです", "cp932"),
    ],
)
def test_another_code_page_is_never_guessed(tmp_path, text, encoding):
    text = "Plain lines come first.\n" * 50000 + text
    (tmp_path / "a.txt").write_bytes(text.encode(encoding))
    with pytest.raises(InputError, match=r"Line 50001 of .*a\.txt isn't UTF-8.*data\.encoding"):
        text_of(tmp_path / "a.txt")
    assert "".join(read_file(tmp_path / "a.txt", "text", encoding)) == text


def test_a_byte_order_mark_overrides_the_named_encoding(tmp_path):
    (tmp_path / "a.txt").write_bytes(TEXT.encode("utf-16"))
    assert "".join(read_file(tmp_path / "a.txt", "text", "cp1252")) == TEXT


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_csv_rows_are_joined_by_blank_lines(tmp_path, delimiter):
    with (tmp_path / "a.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows([["Report"], [], ["id", " Text"], *enumerate(ROWS), ["", ""]])
    with pytest.warns(PrunelabWarning, match="2 lines above the header"):
        assert text_of(tmp_path / "a.csv") == TEXT


def test_json_lines_json_and_parquet_give_the_same_text(tmp_path):
    rows = [{"text": row} for row in ROWS]
    (tmp_path / "a.jsonl").write_text("\n\n".join(map(json.dumps, rows)))
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=1))
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert [text_of(tmp_path / f"a.{kind}") for kind in ("jsonl", "json", "parquet")] == [TEXT] * 3


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"text": \n', "Line 2 .* isn't valid JSON"),
        ("a.jsonl", b'{"body": "a"}', "no column 'text'.*body"),
        ("a.jsonl", b'{"text": 5}', "not text"),
        ("a.csv", b"id,body\n1,a\n", "no column 'text'.*id,body"),
        ("a.csv", b"id,text\n1,a, b\n", "Line 2 .* 3 cells"),
        ("a.parquet", b"not parquet", "can't be read"),
        ("a.txt", b"\x89PNG\0\0", "isn't UTF-8"),
        ("a.txt", "no mark".encode("utf-16-le"), "zero byte"),
        ("a.txt", "ééé".encode() + b"\xff", "Line 1 .* isn't UTF-8"),
        ("a.txt.gz", b"not gzip", "can't be read"),
    ],
)
def test_broken_files_get_a_message_that_names_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        text_of(tmp_path / name)


@pytest.mark.parametrize("calibration", [None, "a.txt"])
def test_missing_splits_are_cut_from_train_and_never_calibrated_on(prepare, tokenizer, calibration):
    data, whole = prepare(train=write("a.txt", 0), calibration=calibration), ids(tokenizer, 0)
    assert splits(data) == {"train": whole[:360], "validation": whole[360:380], "test": whole[380:]}
    windows = torch.cat([batch["input_ids"] for batch in data.calibration_dataloader(1000)])
    assert windows.flatten().tolist() == whole[:352]


def test_calibration_windows_are_evenly_spaced_and_full():
    assert Windows(np.arange(95), 10).evenly_spaced(3) == [0, 4, 8]


@pytest.mark.parametrize("split", ["train", "calibration", "validation"])
def test_test_text_in_another_split_is_refused_under_any_name(prepare, split):
    with pytest.raises(InputError, match=rf"data\.{split} and data\.test are the same text"):
        prepare(**{"train": write("a.txt", 0), "test": write("b.txt", 1)} | {split: write("copy.txt", 1)})


def test_a_test_file_inside_the_train_folder_is_kept_out_of_it(prepare, tokenizer):
    write("all/a.txt", 0)
    with pytest.warns(PrunelabWarning, match="used for test only"):
        data = prepare(train="all", test=write("all/b.txt", 1))
    assert splits(data)["train"] == ids(tokenizer, 0)[:380]


def test_test_text_pasted_into_train_is_refused(prepare):
    with pytest.raises(InputError, match=r"100% of data\.test also occurs in data\.train"):
        prepare(train=write("a.txt", 0, count=80), test=write("b.txt", 0, count=20))


def test_a_folder_of_files_named_after_splits_supplies_them(prepare, tokenizer):
    for seed, split in enumerate(("train", "valid", "test")):
        write(f"wiki/wiki.{split}.raw", seed)
    assert splits(prepare(train="wiki")) == {
        s: ids(tokenizer, i) for i, s in enumerate(("train", "validation", "test"))
    }


@pytest.mark.parametrize("saved_to_disk", [False, True])
def test_a_data_set_supplies_its_own_splits(prepare, tokenizer, saved_to_disk):
    names = ("train", "validation", "test")
    rows = datasets.DatasetDict(
        {s: datasets.Dataset.from_dict({"text": sentences(40, i)}) for i, s in enumerate(names)}
    )
    if saved_to_disk:
        rows.save_to_disk("wikitext")
    else:  # laid out like Salesforce/wikitext on the hub
        card = {"configs": []}
        for subset in ("small", "large"):
            files = [{"split": split, "path": f"{subset}/{split}-*"} for split in names]
            card["configs"].append({"config_name": subset, "data_files": files})
            for split in names:
                rows[split].to_parquet(f"wikitext/{subset}/{split}-00000-of-00001.parquet")
        Path("wikitext/README.md").write_text(f"---\nconfigs: {json.dumps(card['configs'])}\n---\n")
        with pytest.raises(InputError, match=r"small.*data\.subset"):
            prepare(train="wikitext")
    data = prepare(train="wikitext", subset=None if saved_to_disk else "small")
    assert splits(data) == {split: ids(tokenizer, seed) for seed, split in enumerate(names)}


def test_long_text_is_tokenised_in_chunks_to_the_same_tokens(prepare, tokenizer, monkeypatch):
    monkeypatch.setattr(tokens, "_CHUNK_CHARACTERS", 100)
    assert splits(prepare(test=write("a.txt", 99)))["test"] == ids(tokenizer, 99)


def test_python_docs_repeat_no_paragraph():
    text = "".join(contents_of(PythonDocs()).sources["train"].pieces())
    paragraphs = text.split("\n\n")
    assert len(text) > 300_000
    assert len(set(paragraphs)) == len(paragraphs)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("line", ["It costs £5", "Well…", "naïve", "25 °C", "a\u00a0b", "\u2013", "½"])
def test_utf8_with_one_unusual_character_is_utf8(tmp_path, line):
    (tmp_path / "a.txt").write_text(text := "Plain lines.\n" * 50 + line, encoding="utf-8")
    assert text_of(tmp_path / "a.txt") == text
