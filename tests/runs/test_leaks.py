"""Secrets and private data stay where they are, and users' text stays text."""

import csv
import json
import sys
from pathlib import Path

import pytest
import torch

from prunelab.core.secrets import redacted, redacted_flags
from tests.support import sentences

SECRET = "0123456789abcdef"
PRIVATE = ["--model.privacy.noise_multiplier=1", "--trainer.max_steps=2"]


@pytest.mark.parametrize(
    "setting",
    [
        f"https://{SECRET}@example.org/a.txt",
        f"postgresql://me:{SECRET}@example.org/db",
        *(f"https://example.org/a.txt?v=1&{key}={SECRET}" for key in ("sig", "X-Goog-Signature", "apiKey", "key")),
        {"headers": {"Authorization": f"Token {SECRET}"}},
        {"headers": [["X-Api-Key", SECRET]]},
        {"headers": [f"Authorization: Bearer {SECRET}"]},
        *({key: SECRET} for key in ("wandb_token", "openai_key", "openaiApiKey")),
        {"storage_options": {"aws_session_token": SECRET, "account_key": SECRET}},
    ],
)
def test_a_secret_is_hidden_in_any_usual_form(setting):
    assert SECRET not in str(redacted(setting))
    assert redacted(redacted(setting)) == redacted(setting)


def test_ordinary_settings_are_left_alone():
    settings = {"pad_token": "<pad>", "url": "https://example.org/a?rows=5", "prefix": "Basic questions: "}
    assert redacted(settings | {"token": True, "tokens": 5}) == settings | {"token": True, "tokens": 5}
    flags = ["fit", "--config", "a.yaml", "--seed_everything=1"]
    assert redacted_flags(flags) == flags


@pytest.mark.slow
def test_wandb_gets_no_secret_and_no_figure_without_noise(fit, monkeypatch):
    flags = [*PRIVATE, "--model.privacy.seed", "918273645", "--trainer.logger=true"]
    monkeypatch.setattr(sys, "argv", ["prunelab", "fit", *flags])
    fit(*flags)
    sent = b"".join(file.read_bytes() for file in Path("out/wandb").rglob("*") if file.is_file())
    assert b"privacy/epsilon" in sent
    assert b"--model.privacy.seed" in sent
    assert not any(words in sent for words in (b"918273645", b"train/loss", b"validation/loss", b"final/perplexity"))
    assert "train/loss" in Path("out/history.jsonl").read_text()


def test_a_private_runs_files_are_its_owners_and_its_secret_goes(fit, monkeypatch):
    monkeypatch.setenv("PRUNELAB_CACHE", "cache")
    fit(*PRIVATE, "--checkpoint.every_n_train_steps=1")
    checkpoints = list(Path("out/checkpoints").glob("*.ckpt"))
    assert len(checkpoints) == 2
    assert not any("secret" in torch.load(path)["prunelab"] for path in checkpoints)
    files = [*checkpoints, *Path("out").glob("[a-z]*.*"), *Path("cache").rglob("*.int32")]
    assert {path.stat().st_mode & 0o077 for path in files} == {0}


@pytest.mark.parametrize("sampling", ["spaced", "random"])
def test_calibrating_on_part_of_the_private_text_is_refused(fit, sampling):
    private = Path("train.txt").read_text()
    Path("public.txt").write_text("\n".join(sentences(8, seed=7)) + "\n" + private[: len(private) // 4])
    flags = [*PRIVATE, "--pruning.method=Wanda", "--data.calibration=public.txt", "--data.sequence_length=32"]
    assert "private training data" in fit(*flags, f"--data.calibration_sampling={sampling}", expect=2).err
    assert not Path("out").exists()


def test_the_report_quotes_no_data_unless_asked(fit):
    opening = " ".join(Path("test.txt").read_text().split()[:6])
    fit()
    assert not any(opening in Path("out", name).read_text() for name in ("result.json", "report.html"))
    assert fit("--evaluate.prompts=[ba be]", name="asked").result["continuations"]["prompts"] == ["ba be"]


def test_labels_and_names_stay_text(fit, command):
    fit("--trainer.max_steps=0")
    shown = command("report", "out", "--labels", "@SUM(1)\x1b[2J", "--output", "a.csv", "a.md")
    assert "\x1b" not in shown.out + Path("a.csv").read_text() + Path("a.md").read_text()
    fit("--trainer.max_steps=0", "--pruning.sparsity=0.6", name="other")
    command("report", "out", "other", "--labels", "=1+1", "b", "--output", "a.csv")
    assert [row["label"] for row in csv.DictReader(Path("a.csv").read_text().splitlines())] == ["'=1+1", "b"]
    Path("a.jsonl").write_text(json.dumps({"\x1b]0;title\x07": "ba"}))
    assert r"\x1b]0;title\x07" in fit("--data.train=a.jsonl", name="third", expect=2).err
