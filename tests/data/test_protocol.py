"""The papers' protocol: random calibration windows, BOS, and the short last window."""

import json
import math
import pickle
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch
from tokenizers.processors import TemplateProcessing

from prunelab import InputError, PrunableModule, PrunelabWarning, TextData
from prunelab.data.contents import contents_of
from prunelab.data.windows import IGNORED, Windows
from tests.support import WORDS, sentences, tiny_lm

pytestmark = pytest.mark.usefixtures("config")  # for its working directory


def prepared(module, **options):
    data = TextData(**{"sequence_length": 16, "batch_size": 100} | options)
    contents_of(data).prepare_for(module, False)
    return data


def calibration(module, count, seed=0, **options):
    torch.manual_seed(seed)
    data = prepared(module, calibration_sampling="random", **options)
    return next(iter(data.calibration_dataloader(count)))["input_ids"]


@pytest.fixture
def module(model_folder):
    return PrunableModule(str(model_folder))


def write_documents(lengths):
    """Each repeats a word of its own, so a window shows which documents it touches."""
    rows = (json.dumps({"text": " ".join([word] * length)}) for word, length in zip(WORDS, lengths, strict=False))
    Path("rows.jsonl").write_text("\n".join(rows))
    return "rows.jsonl"


@pytest.mark.parametrize("streaming", [None, False, True])
def test_random_windows_lie_inside_documents_that_are_long_enough(module, streaming):
    name = write_documents([5, 40] * 30)
    source = name if streaming is None else {"path": "json", "data_files": name, "streaming": streaming}
    drawn = [calibration(module, 10, seed, calibration=source, test="test.txt") for seed in (0, 0, 1)]
    assert drawn[0].shape == (10, 16)
    assert (drawn[0] == drawn[0][:, :1]).all()
    assert (drawn[0] % 2 == 1).all()
    assert len(drawn[0].unique()) == 10
    assert torch.equal(drawn[0], drawn[1])
    assert not torch.equal(drawn[0], drawn[2])


def test_random_windows_never_come_from_what_was_cut_from_train(module):
    drawn = calibration(module, 100, train=write_documents([20] * 60))
    assert drawn.unique().tolist() == list(range(2, 2 + 54))  # the last tenth is the test and validation text


def test_short_documents_are_joined_and_that_is_said(module):
    with pytest.warns(PrunelabWarning, match="drawn from the joined text"):
        assert calibration(module, 10, calibration=write_documents([5] * 60), test="test.txt").shape == (10, 16)


def test_random_windows_of_one_text_start_anywhere(module, tokenizer):
    text = tokenizer(Path("train.txt").read_text(), return_tensors="pt")["input_ids"][0].unfold(0, 16, 1)
    starts = [int((text == window).all(1).nonzero()[0]) for window in calibration(module, 20, train="train.txt")]
    assert len({start % 16 for start in starts}) > 5


@pytest.fixture
def opening(tokenizer):
    """A tokenizer that puts BOS first, as Llama's does."""
    own = deepcopy(tokenizer)
    own.bos_token = "<end>"
    own.backend_tokenizer.post_processor = TemplateProcessing(single="<end> $A", special_tokens=[("<end>", 0)])
    return own


@pytest.mark.parametrize(
    ("kind", "adds", "bos", "expected"),
    [
        ("llama", True, "auto", True),
        ("llama", False, "auto", False),
        ("llama", True, "required", False),
        ("llama", True, False, False),
        ("llama", False, True, True),
        ("gemma2", False, "auto", True),
        ("gemma2", True, "required", True),
    ],
)
def test_every_window_opens_with_bos_where_the_model_needs_it(opening, kind, adds, bos, expected):
    if not adds:
        opening.backend_tokenizer.post_processor = TemplateProcessing(single="$A")
    module = PrunableModule(tiny_lm(kind))
    module.tokenizer = opening
    data = prepared(module, train="train.txt", bos=bos, calibration_sampling="random")
    for loader in (data.train_dataloader(), data.test_dataloader(), data.calibration_dataloader(4)):
        ids = next(iter(loader))["input_ids"]
        assert ids.shape[1] == 16
        assert (ids[:, 0] == 0).tolist() == [expected] * len(ids)


@pytest.mark.parametrize("stride", [16, 5])
def test_with_bos_every_token_is_scored_once(stride):
    windows = Windows(np.arange(1, 47), 16, stride, bos=0)
    labels = torch.cat([windows[index]["labels"][1:] for index in range(len(windows))])
    assert labels[labels != IGNORED].tolist() == list(range(1, 47))


def test_a_run_from_before_bos_is_scored_as_it_was(fit, command, opening):
    tiny_lm("llama").save_pretrained("llama")
    opening.save_pretrained("llama")
    assert fit("--model.network=llama", name="new").result["metrics"]["final"]["count"] == 200
    result = fit("--model.network=llama", "--data.bos=false").result
    del result["defaults_version"], result["protocol"]["bos"]
    Path("out/result.json").write_text(json.dumps(result))
    Path("out/config.yaml").write_text(Path("out/config.yaml").read_text().replace("    bos: false\n", ""))
    assert f"{result['metrics']['final']['loss']:.4f}" in command("test", "out").out
    assert "2 protocols" in command("report", "out", "new").out


def test_dropping_the_last_window_gives_the_papers_perplexity(fit, tokenizer):
    ids = torch.tensor(tokenizer(" ".join(sentences(20, seed=1)))["input_ids"][:192]).view(12, 16)
    expected = math.exp(tiny_lm()(ids, labels=ids).loss.item())
    assert fit("--data.drop_last_window=true").result["metrics"]["dense"]["perplexity"] == pytest.approx(expected)


def test_a_split_that_fills_no_window_is_refused(module):
    with pytest.raises(InputError, match="fill no window"):
        prepared(module, train="train.txt", sequence_length=64, drop_last_window=True)


def test_a_loaders_workers_get_the_tokens_place_and_not_a_copy(module):
    Path("long.txt").write_text(" ".join(sentences(2000, 3)))
    loader = prepared(module, train="long.txt").val_dataloader()
    assert len(sent := pickle.dumps((loader.dataset, loader.collate_fn))) < 1000 < loader.dataset.dataset.tokens.nbytes
    assert torch.equal(pickle.loads(sent)[0][3]["input_ids"], loader.dataset[3]["input_ids"])


def test_a_sweep_from_before_bos_goes_on_without_it_and_shares_nothing_with_later_runs(fit, opening, monkeypatch):
    tiny_lm("llama").save_pretrained("llama")
    opening.save_pretrained("llama")
    monkeypatch.setenv("PRUNELAB_SHARED", "shared")
    first = fit("--model.network=llama", "--data.bos=false", name="sweep/trial-000").result
    with monkeypatch.context() as patch:
        patch.setenv("PRUNELAB_DEFAULTS", "1")  # as such a sweep tells its trials
        assert fit("--model.network=llama", name="sweep/trial-001").result["metrics"] == first["metrics"]
    assert fit("--model.network=llama").result["metrics"]["dense"]["count"] == 200
