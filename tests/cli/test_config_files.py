import gzip
import time
from pathlib import Path

import pytest
import yaml
from lightning.pytorch import LightningDataModule

from prunelab import InputError
from prunelab.cli.parser import PrunelabCLI

CLEAN = """# Données
model: {network: café, finetune: LoRA, learning_rate: 0.0001, optimizer: torch.optim.SGD, dtype: bfloat16}
data: {class_path: TextData, init_args: {train: Ünï Corpus.TXT}}
pruning: {method: SparseGPT, sparsity: 0.5, pattern: "2:4"}
"""
SLOPPY = """Model: {Network: café, FINETUNE: lora, learning-rate: 1e-4, optimizer: sgd, dtype: BFloat16}

DATA: {Class_Path: textdata, init_args: {Train: Ünï Corpus.TXT}}
pruning:
  method: sparsegpt
  Sparsity: 50%
  pattern: 2:4
"""


def settings(content, *flags, name="my réglages.yaml"):
    Path(name).write_bytes(content)
    return PrunelabCLI("fit", "", ["--config", name, *flags]).settings


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_means_the_same_however_it_was_written_and_saved(encoding):
    assert settings(SLOPPY.replace("\n", "\r\n").encode(encoding)) == settings(CLEAN.encode())


def test_a_config_may_be_gzipped():
    assert settings(gzip.compress(CLEAN.encode()), name="a.yaml.gz") == settings(CLEAN.encode())


def test_a_section_with_its_keys_commented_out_changes_nothing():
    Path("more.yaml").write_text("model:\ndata:\n  init_args:\npruning:\nevaluate:\ncheckpoint:\nexport:\ntrainer:\n")
    assert settings(CLEAN.encode(), "--config=more.yaml") == settings(CLEAN.encode())


def test_a_count_may_have_an_exponent():
    assert settings(f"{CLEAN}trainer: {{max_steps: 1e4}}".encode())["trainer"]["max_steps"] == 10_000


def test_flags_are_as_forgiving_and_leave_names_and_texts_alone():
    flags = ["--Pruning.Sparsity", "70 %", "--pruning.pattern=Row", "--pruning.allocation=perlayer"]
    flags += ["--pruning.allocation.sparsities={Rank: 12.3%}", "--data.train=100%"]
    found = settings(CLEAN.encode(), *flags)
    assert (found["pruning"]["sparsity"], found["pruning"]["pattern"]) == (0.7, "row")
    assert found["pruning"]["allocation"]["init_args"]["sparsities"] == {"Rank": 0.123}
    assert found["data"]["init_args"]["train"] == "100%"


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 20))
DEEP_BY_ALIASES = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 50))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (BOMB, "over 10,000 values"),
        ("a: " + "[" * 100_000, "nested more than 32"),
        (DEEP_BY_ALIASES, "nested more than 32"),
        ("a: &a [*a]", "inside itself"),
        ("# " + "x" * 2**21, "1,048,576 characters"),
        ("model: {}\nmodel: {}", "line 2: model is there twice"),
        ("model: {}\nMODEL: {}", "twice"),
        ("model:\n\tnetwork: a", "not tabs"),
        ("model: !!python/object/apply:os.mkdir [made]", "constructor"),
        ("model: {network: a}\npruning: {sparsity: '0,5'}", "must be a number"),
        ("pruning:\n  include: *.q_proj", "Put quotes around"),
        ("model: {finetune: {class_path: LoRA, rank: 4}}", r"model\.finetune has rank beside .* under init_args"),
    ],
    ids=range(12),
)
def test_what_cannot_be_meant_is_refused_quickly(content, message):
    start = time.process_time()
    with pytest.raises(InputError, match=message):
        settings(content.encode())
    assert time.process_time() - start < 5
    assert not Path("made").exists()


class Own(LightningDataModule):
    def __init__(self, task: str = "", curve: str = "", Rank: int = 1, mask_token: str = ""):
        super().__init__()


def test_the_arguments_of_ones_own_class_are_left_as_they_are():
    own = {"task": "classification", "curve": "Linear", "Rank": 3, "mask_token": "[🤗]"}
    flags = [f"--data={__name__}.Own", *(f"--data.{key}={value}" for key, value in own.items() if key != "mask_token")]
    Path("data.yaml").write_text(yaml.safe_dump({"class_path": f"{__name__}.Own", "init_args": own}))
    cli = PrunelabCLI("fit", "", ["--model.network=a", "--data=data.yaml", *flags])
    assert (cli.settings["data"]["init_args"], cli.identity["data.mask_token"]) == (own, "[🤗]")
