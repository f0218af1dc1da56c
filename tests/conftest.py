import gc
import os
from pathlib import Path

os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HF_HUB_DISABLE_TELEMETRY": "1"}
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "false"
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"

import pytest
import yaml
from tokenizers import ByteLevelBPETokenizer, Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from prunelab.cli import main
from prunelab.evaluation import continuations
from prunelab.study import page
from tests.support import BYTE_TEXT, WORDS, Outcome, sentences, tiny_lm


@pytest.fixture(scope="session", autouse=True)
def _private_caches(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    os.environ["PRUNELAB_CACHE"] = str(folder)
    os.environ["HF_DATASETS_CACHE"] = str(folder / "datasets")


@pytest.fixture(scope="session", autouse=True)
def _without_waiting():
    """Thousands of tiny runs would otherwise wait for the disk and the garbage collector."""
    gc.freeze()
    gc.set_threshold(50_000)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: None)
        yield


@pytest.fixture(autouse=True)
def _brief_reports(request, monkeypatch):
    """Most of a tiny run's time would go to the report's plots and sample texts, which few tests read."""
    if not request.node.get_closest_marker("whole_report"):
        monkeypatch.setattr(continuations, "_NEW_TOKENS", 2)
        monkeypatch.setattr(page, "_as_svg", lambda _: None)


@pytest.fixture(scope="session")
def repository():
    return Path(__file__).parent.parent


@pytest.fixture(scope="session")
def tokenizer():
    vocabulary = {word: index for index, word in enumerate(["<end>", "<unknown>", *WORDS])}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="<unknown>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="<unknown>", eos_token="<end>", pad_token="<end>"
    )


@pytest.fixture(scope="session")
def byte_tokenizer():
    backend = ByteLevelBPETokenizer()
    backend.train_from_iterator([BYTE_TEXT], vocab_size=300, special_tokens=["<end>"], show_progress=False)
    return PreTrainedTokenizerFast(tokenizer_object=backend._tokenizer, bos_token="<end>", eos_token="<end>")


@pytest.fixture(scope="session")
def save_lm(tmp_path_factory, tokenizer):
    def save(network):
        folder = tmp_path_factory.mktemp("model")
        network.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return folder

    return save


@pytest.fixture(scope="session")
def model_folder(save_lm):
    return save_lm(tiny_lm())


@pytest.fixture
def config(tmp_path, model_folder, monkeypatch):
    """A config file for a run of a second or so, in a fresh working directory."""
    monkeypatch.chdir(tmp_path)
    Path("train.txt").write_text("\n".join(sentences(64, seed=0)))  # 640 tokens: 38 windows once validation is cut
    Path("test.txt").write_text("\n".join(sentences(20, seed=1)))
    data = {"train": "train.txt", "test": "test.txt", "sequence_length": 16, "batch_size": 4}
    settings = {
        "model": {"network": str(model_folder), "learning_rate": 0.01},
        "data": {"class_path": "TextData", "init_args": data},
        "pruning": {"method": "Magnitude", "sparsity": 0.5, "calibration_samples": 16},
        "trainer": {"max_steps": 4, "logger": False, "accelerator": "cpu", "enable_progress_bar": False},
    }
    Path("run.yaml").write_text(yaml.safe_dump(settings))
    return tmp_path / "run.yaml"


@pytest.fixture
def command(capsys):
    def run(*args):
        capsys.readouterr()
        status = main([str(arg) for arg in args])
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture
def fit(config, command):
    def run(*flags, name="out", expect=0):
        outcome = command("fit", "--config", config, f"--output_dir={name}", *flags)
        assert expect in (None, outcome.status), outcome.err
        outcome.folder = config.parent / name
        return outcome

    return run
