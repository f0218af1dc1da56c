"""Splits given as load_dataset's arguments, and streams."""

import gzip
import json
import os
import subprocess
import sys
from pathlib import Path

import datasets
import pytest
import yaml

from prunelab import InputError, PrunableModule, TextClassificationData, TextData
from prunelab.data.contents import contents_of, expect_training
from tests.servers import hub
from tests.support import WORDS, quiet_trainer, same_weights, sentences, tiny_classifier

pytestmark = pytest.mark.usefixtures("config")  # for its working directory


def json_lines(rows):
    return "".join(json.dumps(row if isinstance(row, dict) else {"text": row}) + "\n" for row in rows).encode()


def documents(count, seed):
    return [" ".join(sentences(3, 1000 * seed + index)) for index in range(count)]


def stream(name, rows):
    Path(name).write_bytes(json_lines(rows))
    return {"path": "json", "data_files": name, "streaming": True}


@pytest.mark.slow
def test_the_papers_config_streams_only_the_start_of_one_shard(repository, model_folder, tmp_path):
    first = "en/c4-train.00000-of-01024.json.gz"
    files = {
        first: gzip.compress(json_lines(documents(1000, 0)) * 400, compresslevel=0),
        "en/c4-train.00001-of-01024.json.gz": gzip.compress(json_lines(documents(10, 1))),
        "wiki/test.jsonl": json_lines(sentences(20, 2)),
    }
    command = [sys.executable, "-m", "prunelab", "fit", f"--config={repository / 'configs/paper.yaml'}"]
    command += [f"--model.network={model_folder}", "--data.sequence_length=16", "--trainer.logger=false"]
    command += ["--data.test={path: some/wiki, data_files: wiki/test.jsonl}", "--output_dir=out"]
    with hub(files) as server:
        own = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "0"}
        run = subprocess.run(command, env=os.environ | own, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr
    assert server.reached.keys() == {first, "wiki/test.jsonl"}
    assert server.reached[first] < len(files[first]) / 2
    result = json.loads(Path("out/result.json").read_text())
    assert result["protocol"]["calibration"]["samples"] == 128
    assert result["metrics"]["final"]["count"] == 200 // 16 * 15


def test_a_mapping_gives_what_its_file_does_whatever_the_order_of_its_keys(fit):
    Path("rows.jsonl").write_bytes(json_lines(sentences(64, 5)))
    expected = fit("--data.train=rows.jsonl", name="file")
    assert same_weights(fit("--data.train={path: json, data_files: rows.jsonl}").weights, expected.weights)
    assert "already complete" in fit("--data.train={data_files: rows.jsonl, path: json}").err


@pytest.mark.parametrize(
    ("mapping", "message"),
    [
        ("{data_files: train.txt}", "but no path"),
        ("{path: text, data_files: gone.txt}", "can't be loaded as a data set"),
        ("{path: text, data_files: train.txt, streming: true}", "streming"),
        ("{path: text, data_files: train.txt, split: dev}", "dev"),
        ("{path: json, data_files: train.txt, streaming: true}", "Streaming json failed"),
    ],
)
def test_a_bad_mapping_is_refused_before_any_work(fit, mapping, message):
    assert message in fit(f"--data.train={mapping}", expect=2).err
    assert not Path("out").exists()


def test_a_training_stream_is_read_as_far_as_the_steps_go_and_deals_out_held_out_rows(model_folder, tokenizer):
    rows, module = documents(2000, 0), PrunableModule(str(model_folder))
    for steps in (3, 30):
        data = TextData(stream("rows.jsonl", rows), sequence_length=16, batch_size=2)
        expect_training(data, quiet_trainer(max_steps=steps))
        contents_of(data).limit_evaluation(None, 5)
        contents_of(data).prepare_for(module, False)
        kept = [row for index, row in enumerate(rows) if index % 20 < 18]
        expected = {"train": (kept, steps * 2), "test": (rows[19::20], 5), "validation": (rows[18::20], 5)}
        for split, (own, windows) in expected.items():
            assert contents_of(data).splits[split].tolist() == tokenizer(" ".join(own))["input_ids"][: windows * 16]


def test_a_run_does_not_resume_on_a_stream_that_has_changed_past_its_start(fit, monkeypatch):
    rows = documents(100, 0)
    flags = [
        "--data.validation=train.txt",
        f"--data.train={json.dumps(stream('rows.jsonl', rows))}",
        "--trainer.max_steps=40",
    ]
    flags.append("--trainer.callbacks+=tests.runs.faults.Stop")
    monkeypatch.setenv("STOP_AT", "0.1")
    fit(*flags, expect=1)
    stream("rows.jsonl", rows[:50] + documents(50, 1))
    assert "streamed data has changed" in fit(*flags, expect=2).err


def test_the_seed_alone_decides_random_calibration(fit):
    flags = [f"--data.calibration={json.dumps(stream('rows.jsonl', documents(200, 0)))}", "--trainer.max_steps=0"]
    flags += ["--data.calibration_sampling=random", "--pruning.method=SparseGPT"]
    one, again, other = (fit(*flags, f"--seed_everything={seed}", name=str(i)) for i, seed in enumerate((1, 1, 2)))
    assert same_weights(one.weights, again.weights)
    assert not same_weights(one.weights, other.weights)


@pytest.fixture
def benchmark(config):
    """Like GLUE's MNLI, whose test labels are hidden."""
    sizes, start = {"train": 40, "validation_matched": 7, "test_matched": 5}, 0
    Path("glue").mkdir()
    for split, size in sizes.items():
        rows = [
            {"text": word, "label": -1 if "test" in split else i % 2} for i, word in enumerate(WORDS[start:][:size])
        ]
        datasets.Dataset.from_list(rows).to_parquet(f"glue/{split}.parquet")
        start += size
    files = [{"split": split, "path": f"{split}.parquet"} for split in sizes]
    Path("glue/README.md").write_text(
        f"---\n{yaml.safe_dump({'configs': [{'config_name': 'mnli', 'data_files': files}]})}---\n"
    )


@pytest.mark.filterwarnings("ignore::prunelab.PrunelabWarning")
@pytest.mark.usefixtures("benchmark")
@pytest.mark.parametrize(
    ("test", "earlier_cut", "sizes"),
    [
        (None, [], {"train": 38, "validation": 7, "test": 2}),
        (None, ["test", "validation"], {"train": 36, "validation": 2, "test": 2}),
        ({"split": "validation_matched"}, [], {"train": 38, "validation": 2, "test": 7}),
        ({"split": "validation_matched", "streaming": True}, [], {"train": 38, "validation": 2, "test": 7}),
    ],
)
def test_a_benchmarks_validation_split_is_used_and_can_be_the_test(save_lm, test, earlier_cut, sizes):
    test = test and {"path": "glue", "name": "mnli", **test}
    contents = contents_of(TextClassificationData("glue", test=test, subset="mnli", sequence_length=16))
    contents.follow({"cut_from_train": earlier_cut})
    contents.prepare_for(PrunableModule(str(save_lm(tiny_classifier()))), False)
    assert contents.protocol()["examples"] == sizes


def test_a_subset_that_no_named_data_set_takes_is_refused():
    with pytest.raises(InputError, match=r"data\.subset is en"):
        contents_of(TextData(stream("rows.jsonl", ["ba"]), subset="en")).hashes()


def test_a_labelled_streams_test_rows_do_not_depend_on_how_far_it_is_read(save_lm):
    rows = stream("rows.jsonl", [{"text": f"{text} {i}", "label": i % 2} for i, text in enumerate(sentences(4000, 0))])
    module, found = PrunableModule(str(save_lm(tiny_classifier()))), []
    for steps in (1, 100):
        expect_training(data := TextClassificationData(rows, sequence_length=16), quiet_trainer(max_steps=steps))
        contents_of(data).prepare_for(module, False)
        found.append({split: set(part.rows) for split, part in contents_of(data).splits.items()})
    assert found[0]["test"] == found[1]["test"]
    assert [len(each["train"] - each["test"]) for each in found] == [1800, 3200]


def test_calibrating_on_the_file_that_is_streamed_for_training_leaves_out_the_test_rows():
    contents = contents_of(TextData(stream("rows.jsonl", documents(100, 0)), calibration="rows.jsonl"))
    assert contents.sources.keys() == {"train", "validation", "test"}
