"""The examples in docs/ run."""

import csv
import json
import os
import re
import shlex
import shutil
import subprocess
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch

import prunelab
from prunelab import load
from prunelab.cli.config_files import parse_yaml
from prunelab.study.sweep_file import read_sweep
from tests.support import sentences, sparsity_of, tiny_lm, write_idx

DOCS = Path(__file__).parent.parent / "docs"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def shell_lines(page):
    script = "".join(examples(page, "sh")).replace("\\\n", " ").replace("stride=64", "stride=8")
    script = script.replace("tokens=1000000", "tokens=128")
    return [shlex.split(line, comments=True) for line in script.splitlines()]


def commands(page):
    """The arguments of each `prunelab` command on a page."""
    return [args for program, *args in shell_lines(page) if program == "prunelab"]


@pytest.fixture
def succeed(config, command, repository):
    shutil.copytree(repository / "configs", "configs")

    def run(*args):
        outcome = command(*args)
        assert outcome.status == 0, outcome.err
        return outcome.out

    return run


@pytest.fixture
def stand_ins(config, byte_tokenizer):
    """A tiny Llama in place of the hub's, and noise in place of MNIST."""
    for part in (tiny_lm("llama", hidden_size=32, vocab_size=320), byte_tokenizer):
        part.save_pretrained(SMOLLM2)
    shutil.copy("train.txt", "corpus.txt")
    random = np.random.default_rng(0)
    for split in ("train", "t10k"):
        write_idx(Path("mnist"), split, random.integers(256, size=(40, 8, 8), dtype=np.uint8), np.arange(40) % 10)


@pytest.mark.parametrize(
    ("page", "last_name"), [("python.md", "lottery"), ("extending.md", "t5"), ("stages.md", "report")]
)
def test_the_python_examples_run_and_their_assertions_hold(page, last_name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    names = {"__name__": __name__}
    exec("\n".join(examples(page, "python")), names)
    assert last_name in names


def test_the_manuals_policy_is_short_and_alternates_when_a_config_names_it(fit, monkeypatch):
    (example,) = (code for code in examples("extending.md", "python") if "MaskPolicy" in code)
    assert len(example.splitlines()) < 40
    Path("alternate.py").write_text("import torch\n" + example.partition("pruning = ")[0])
    monkeypatch.syspath_prepend(".")
    policy = ["--pruning.policy=alternate.Alternate", "--pruning.policy.phase_steps=2", "--pruning.policy.cycles=2"]
    run = fit(*policy, "--trainer.max_steps=8")
    rows = map(json.loads, (run.folder / "history.jsonl").read_text().splitlines())
    logged = {row["step"]: row["sparsity/achieved"] for row in rows if "sparsity/achieved" in row}
    assert [logged[step] for step in (2, 4, 6, 8)] == [0.5, 0, 0.5, 0.5]
    assert sparsity_of(run.weights) == 0.5


@pytest.mark.parametrize("page", ["config.md", "pruning.md", "fine-tuning.md", "runs.md", "large-models.md"])
@pytest.mark.slow
def test_the_commands_run(page, fit, succeed, model_folder):
    """A folder stands in for the hub's model, and windows are shortened to its context."""
    shutil.copytree(model_folder, "distilbert/distilgpt2")
    shutil.copy("run.yaml", "my-run.yaml")
    for seed, name in enumerate(["corpus", "new", "old", "held_out"], start=2):
        Path(f"{name}.txt").write_text("\n".join(sentences(400, seed=seed)))
    for name in set(re.findall(r"runs/\w+", "".join(examples(page, "sh")))):
        fit(name=name)
    assert {program for program, *_ in shell_lines(page)} == {"prunelab"}
    for args in commands(page):
        succeed(*args, "--data.sequence_length=16", "--trainer.logger=false")


@pytest.mark.slow
def test_the_shrinking_commands_run(succeed, stand_ins):
    search, neurons, dense, channels = commands("shrinking.md")[:4]
    succeed(*search, "--data.sequence_length=16", "--trainer.logger=false", "--output_dir=runs/search")
    assert load("runs/search").num_parameters() <= 0.75 * load(SMOLLM2).num_parameters()
    succeed(*neurons, "--data.sequence_length=16", "--trainer.logger=false", "--output_dir=runs/neurons")
    succeed(*dense, "--trainer.logger=false")
    succeed(*channels, "--trainer.logger=false", "--output_dir=runs/channels")
    assert load("runs/neurons").config.intermediate_size < 32
    before, after = (Path("runs", name, "model.onnx").stat().st_size for name in ("dense", "channels"))
    assert after < before / 2


@pytest.mark.slow
def test_the_format_commands_run(fit, succeed, stand_ins):
    fit(f"--model.network={SMOLLM2}", name="runs/example")
    cnn = ["--config=configs/channels.yaml", "--data.train=mnist", "--trainer.logger=false"]
    succeed("fit", *cnn, "--output_dir=runs/a")
    shutil.copytree("runs/a", "runs/b")
    _, inspected, *timed = (succeed(*args) for args in commands("formats.md")[:4])
    assert {"model.gguf", "packed"} <= {path.name for path in Path("runs/example").iterdir()}
    assert "50.00%" in inspected
    assert ["as fast" in output for output in timed] == [True, True]


@pytest.mark.slow
def test_the_runtime_commands_run(succeed, stand_ins):
    Path("my-run.yaml").write_text(Path("run.yaml").read_text())
    fit, generate, bench = commands("formats.md")[4:]
    succeed(*fit, f"--model.network={SMOLLM2}")
    assert succeed(*generate).strip()
    assert "Tokens/s" in succeed(*bench)
    exec(examples("formats.md", "python")[0], names := {"prunelab": prunelab})
    assert "PackedLinear" in repr(names["model"])


@pytest.mark.slow
def test_the_sweep_commands_run(fit, succeed):
    Path("sweep.yaml").write_text(examples("sweeps.md", "yaml")[0])
    sweep, report, table = commands("sweeps.md")
    succeed(*sweep, "--count=1")
    fit(name="runs/other")
    succeed(*report)
    assert len(Path("table.csv").read_text().splitlines()) == 3  # the header, one trial's three seeds, the other run
    assert Path("figure.pdf").read_bytes().startswith(b"%PDF")
    assert "Dense" in succeed(*table)


@pytest.mark.slow
def test_the_tutorial_runs(succeed, byte_tokenizer):
    """A tiny model and made-up rows stand in for those that it fetches, and llama.cpp's own files are left out."""
    name = f"{SMOLLM2}-Instruct"
    tokenizer = deepcopy(byte_tokenizer)
    tokenizer.chat_template = "{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"
    sizes = {"hidden_size": 32, "intermediate_size": 256, "vocab_size": 1024, "max_position_embeddings": 256}
    for part in (tiny_lm("llama", **sizes, tie_word_embeddings=True), tokenizer):
        part.save_pretrained("tiny")
    rows = [{"instruction": line, "output": line[::-1]} for line in sentences(60, seed=0)]
    Path("instruction-data.json").write_text(json.dumps(rows))
    for file, text in zip(("chat", "small", "smaller"), examples("tutorial.md", "yaml"), strict=True):
        Path(f"{file}.yaml").write_text(text.replace(name, "tiny").replace("60", "1"))
    *fits, bench = commands("tutorial.md")
    for args in fits:
        succeed(*args, "--pruning.calibration_samples=8")
    succeed(*(arg for arg in bench if "/" in arg or not arg.endswith(".gguf")), "--rounds=2", "--no_controls")
    with Path("frontier.csv").open() as file:
        dense, small, smaller = (int(row["bytes"]) for row in csv.DictReader(file))
    assert dense > small > smaller
    assert load("runs/smaller").num_parameters() <= 0.7 * load("tiny").num_parameters()


@pytest.mark.slow
def test_the_shipping_guide_runs(succeed, stand_ins):
    shutil.copy("test.txt", "held_out.txt")
    for name, *args in commands("shrinking.md")[4:]:
        short = ["--data.sequence_length=16", "--trainer.logger=false"] * (name in ("fit", "estimate", "test"))
        succeed(name, *(arg.replace("=2000", "=2") for arg in args), *short)
    assert load("runs/final/model.gguf").config.intermediate_size < load("runs/sizes/20").config.intermediate_size


@pytest.mark.slow
def test_a_new_score_gets_to_a_compiled_table(succeed, model_folder, monkeypatch):
    """Files stand in for the hub's data, and the sweep is cut to two methods, one pattern and two seeds."""
    study, sweep_file = examples("reproducing.md", "yaml")
    sweep_file = re.sub(r", RIA, SparseGPT, ALPS|unstructured, |, 2(?=\])", "", sweep_file)
    files = {"study.yaml": re.sub(r"c4: .*", "c4: c4.txt", study), "table.yaml": sweep_file}
    files |= {
        "my_score.py": examples("reproducing.md", "python")[0],
        "paper.tex": examples("reproducing.md", "latex")[0],
    }
    for name, text in (files | {"c4.txt": "\n".join(sentences(20, seed=2))}).items():
        Path(name).write_text(text)
    (variable, _, *sweep), (_, *report), latex, (_, *reproduce) = shell_lines("reproducing.md")
    monkeypatch.setenv(*variable.split("="), prepend=os.pathsep)
    monkeypatch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))
    monkeypatch.syspath_prepend(Path.cwd())
    local = ["--data.calibration=train.txt", "--data.test=test.txt", f"--model.network={model_folder}"]
    succeed(*sweep, *local, "--data.sequence_length=16", "--trainer.logger=false")
    succeed(*report)
    table = Path("table.tex").read_text()
    assert [len(re.findall(rf"^{row} & ", table, re.MULTILINE)) for row in ("Dense", "RootWanda", "Wanda")] == [1, 2, 1]
    assert r"$\pm$" in table
    assert re.search(r"Figures\W+the same", succeed(*reproduce))
    if shutil.which("pdflatex"):
        subprocess.run(latex, check=True, stdin=subprocess.DEVNULL, capture_output=True)
        assert Path("paper.pdf").read_bytes().startswith(b"%PDF")


def test_the_api_reference_has_every_public_name():
    assert sorted(re.findall(r"::: prunelab\.(\w+)\n", (DOCS / "api.md").read_text())) == sorted(prunelab.__all__)


def test_the_fine_tuning_example_runs(fit):
    Path("example.yaml").write_text(examples("fine-tuning.md", "yaml")[0])
    result = fit("--config=example.yaml").result
    assert (result["sparsity"]["achieved"], result["identity"]["model.finetune.rank"]) == (0.5, 16)


@pytest.mark.parametrize(
    "page",
    [*sorted(DOCS.parent.glob("*.md")), *sorted(DOCS.glob("*.md")), *sorted(DOCS.parent.glob("experiments/*/*.md"))],
    ids=lambda page: f"{page.parent.name}/{page.name}",
)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / link).exists()


def test_the_budget_example_runs(fit):
    Path("example.yaml").write_text(examples("large-models.md", "yaml")[0])
    assert fit("--config=example.yaml").result["budget"]["micro_batch"] == 2


def test_the_readmes_config_runs(fit, model_folder):
    Path("example.yaml").write_text(examples("../README.md", "yaml")[0])
    Path("corpus.txt").write_text(Path("train.txt").read_text())
    result = fit("--config=example.yaml", f"--model.network={model_folder}", "--trainer.max_steps=2").result
    assert result["identity"]["model.finetune"] == "prunelab.LoRA"


def test_the_readmes_python_runs(config, model_folder):
    shutil.copytree(model_folder, "distilbert/distilgpt2")
    shutil.copy("train.txt", "corpus.txt")
    exec(examples("../README.md", "python")[0], {})
    assert sparsity_of(load("pruned").state_dict()) == 0.5


def test_the_sweep_example_is_a_sweep():
    sweep = read_sweep(parse_yaml(examples("sweeps.md", "yaml")[0], "The example"), None)
    assert (sweep.trials, sweep.seeds, sweep.halving) == (20, [0, 1, 2], (1, 3))


@pytest.mark.slow
def test_the_stage_recipes_run(fit, succeed, stand_ins, byte_tokenizer):
    tiny_lm("llama", hidden_size=32, intermediate_size=512, vocab_size=320).save_pretrained(SMOLLM2)
    (compress,) = commands("stages.md")
    succeed(*compress, "--data.sequence_length=16", "--trainer.logger=false", "--stages.1.max_steps=2")
    for number, recipe in enumerate(examples("stages.md", "yaml")):
        Path("recipe.yaml").write_text(recipe.replace("200", "2").replace("epochs", "steps"))
        result = fit("--config=recipe.yaml", f"--model.network={SMOLLM2}", name=f"recipe-{number}").result
        assert len(result["stages"]) == recipe.count("class_path")
