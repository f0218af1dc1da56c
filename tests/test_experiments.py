"""A seconds-long version of each paper experiment."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from experiments.gradual import run as gradual
from experiments.lottery import run as lottery
from experiments.quality import run as quality
from experiments.sparse_training import run as sparse_training
from experiments.wikitext import download
from tests.support import sentences, write_idx


@pytest.fixture
def digits(tmp_path):
    generator = np.random.default_rng(0)
    for split in ("train", "t10k"):
        write_idx(tmp_path / "digits", split, generator.integers(256, size=(80, 28, 28), dtype=np.uint8), [0, 1] * 40)
    return str(tmp_path / "digits")


def results(folder):
    assert Image.open(folder / "figure.png").width > 500
    return list(csv.DictReader((folder / "results.csv").read_text().splitlines()))


def test_lottery(digits, tmp_path):
    short = ["--lottery.rounds=2", "--lottery.round_steps=2", "--lottery.control_rounds=[2]"]
    lottery.main([digits, f"--output_dir={tmp_path}", "--seeds", "0", "1", *short])
    left = (0.8**2 * (784 * 300 + 300 * 100) + 0.9**2 * 1000) / 266_200
    assert [float(row["percent_left"]) for row in results(tmp_path)][-3:] == [round(100 * left, 2)] * 3


@pytest.mark.slow
def test_gradual_against_one_shot(digits, tmp_path):
    short = ["--trainer.max_steps=4", "--schedule.start_step=1", "--schedule.end_step=3", "--one_shot_step=2"]
    gradual.main([digits, f"--output_dir={tmp_path}", "--seeds", "0", "--sparsities", "0.9", *short])
    assert [float(row["sparsity"]) for row in results(tmp_path)] == [0, 0.9, 0.9]


@pytest.mark.slow
def test_sparse_training(digits, tmp_path, capsys):
    short = [digits, f"--output_dir={tmp_path}", "--steps=4"]
    sparse_training.main([*short, "--seeds", "0", "--sparsities", "0.9"])
    assert [float(row["sparsity"]) for row in results(tmp_path)] == [0, *[0.9] * 6]
    sparse_training.main([*short, "--time=1"])
    assert "times as long as static training" in capsys.readouterr().out


@pytest.mark.slow
def test_one_shot_pruning_of_language_models(model_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("PRUNELAB_SHARED", str(tmp_path / "shared"))
    hub = tmp_path / "hub"
    hub.mkdir()
    for seed, split in enumerate(("validation", "test")):
        rows = ["", *(f" {line} \n" for line in sentences(30, seed))]
        (hub / f"{split}.jsonl").write_text("\n".join(json.dumps({"text": row}) for row in rows))
    (hub / "README.md").write_text("---\nconfigs:\n- config_name: wikitext-2-raw-v1\n  data_dir: .\n---\n")
    data = download(tmp_path / "text", str(hub))
    assert Path(data, "wiki.test.raw").read_text().startswith(f" \n {sentences(1, 1)[0]} \n")
    short = ["--data.sequence_length=16", "--pruning.calibration_samples=8", "--sparsities", "2:4"]
    quality.main([str(data), f"--output_dir={tmp_path}", "--models", str(model_folder), *short])
    assert len({row["pruned"] for row in results(tmp_path)}) == 5
