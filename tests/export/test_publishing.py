"""The model card, and `prunelab push`."""

import getpass
import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

from prunelab import Magnitude, load, prune, save
from prunelab.pruning.report import StageReport
from tests.servers import model_hub
from tests.support import WORDS, same_weights, tiny_lm

BASE_CARD = "---\nlicense: apache-2.0\nlanguage: [en]\nmodel-index: [{name: dense, results: []}]\n---\nThe base model."


@pytest.fixture
def base(config, model_folder):
    shutil.copytree(model_folder, "private folder/base")
    Path("private folder/base/README.md").write_text(BASE_CARD)
    return f"--model.network={Path('private folder/base').absolute()}"


@pytest.fixture
def hub(monkeypatch):
    with model_hub() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_TOKEN", "hf_made_up")
        yield server.repositories


def test_the_card_has_the_base_model_its_licence_the_stages_and_the_figures(fit, base):
    Path("secret-client.txt").write_text(" ".join(WORDS[::-1] * 2))
    run = fit(base, "--evaluate.datasets={acme: secret-client.txt}", "--export.formats=[packed]")
    card = ModelCard.load(run.folder / "model/README.md")
    assert card.data.to_dict() == {
        "license": "apache-2.0",
        "language": ["en"],
        "library_name": "transformers",
        "tags": ["prunelab"],
    }
    dense, final = (f"{run.result['metrics'][name]['perplexity']:.2f}" for name in ("dense", "final"))
    for words in (
        "base model is base",
        "licence is apache-2.0",
        "method: Magnitude",
        "50.0%",
        f"| {dense} | {final} |",
    ):
        assert words in card.text
    for private in (str(Path.cwd()), "private folder", "train.txt", "acme", "secret", f"/{getpass.getuser()}"):
        assert private not in card.content
    assert (run.folder / "model/README.base.md").read_text() == BASE_CARD
    assert (run.folder / "packed/README.md").read_text() == card.content

    again = fit("--model.network=out", "--pruning.sparsity=0.75", "--trainer.max_steps=0", name="again")
    later = ModelCard.load(again.folder / "model/README.md")
    assert later.data.license == "apache-2.0"
    assert later.text.count("| Prune |") == 2
    assert (again.folder / "model/README.base.md").read_text() == BASE_CARD


def test_a_private_runs_card_has_no_scores(fit):
    run = fit("--model.privacy.target_epsilon=8", "--model.finetune=LoRA")
    text = (run.folder / "model/README.md").read_text()
    assert "differential privacy" in text
    assert "Perplexity" not in text


def test_the_text_that_a_prompt_began_as_is_in_no_exported_file(fit):
    flags = ["--model.finetune=PromptTuning", "--model.finetune.init=text", "--model.finetune.text=be acme, bi"]
    run = fit(*flags, "--model.finetune.length=4")
    assert not [file for file in (run.folder / "model").rglob("*.*") if b"acme" in file.read_bytes()]
    fit(*flags, "--model.finetune.length=4", "--model.network=out", "--pruning.sparsity=0", name="further")


def test_a_model_in_a_runs_folder_goes_by_the_runs_name(fit):
    fit("--pruning.sparsity=0", name="tuned")
    run = fit("--model.network=tuned/model", "--trainer.max_steps=0")
    assert "The base model is tuned." in (run.folder / "model/README.md").read_text()


def test_a_model_saved_from_python_has_a_card(tmp_path):
    prune(network := tiny_lm(), Magnitude(), 0.25)
    save(network, tmp_path / "out")
    assert "| Prune | method: Magnitude, sparsity: 0.25" in (tmp_path / "out/README.md").read_text()


def test_push_makes_a_private_repository_of_what_the_run_wrote(fit, command, base, hub):
    run = fit(base, "--trainer.max_steps=0", "--export.formats=[packed]")
    (run.folder / "model/licenses").mkdir()
    for name in ("notes.txt", "license_keys.txt", "licenses/seats.txt"):
        (run.folder / "model" / name).write_text("Not for others.")
    pushed = command("push", "out", "team/small")
    assert pushed.status == 0, pushed.err
    assert "which is private" in pushed.out
    assert "notes.txt" in pushed.err
    assert hub["team/small"]["private"]
    files = hub["team/small"]["files"]
    assert not {"result.json", "config.yaml"} & files.keys()
    assert b"Not for others." not in files.values()
    for name, content in files.items():
        Path("fetched", name).parent.mkdir(parents=True, exist_ok=True)
        Path("fetched", name).write_bytes(content)
        assert str(Path.cwd()).encode() not in content
    for folder in ("fetched", "fetched/packed"):
        assert same_weights(load(folder).state_dict(), load("out").state_dict())


def test_push_neither_publishes_nor_replaces_unasked(fit, command, hub, monkeypatch):
    fit("--trainer.max_steps=0")
    hub["team/open"] = {"private": False, "files": {}}
    hub["team/used"] = {"private": True, "files": {"pytorch_model.bin": b"old", "notes.md": b"kept"}}
    hub["team/used"]["files"] |= {"adapter_config.json": b"{}", "chat_template.jinja": b""}
    for arguments, said in (
        (["out", "team/open"], "is public"),
        (["out", "team/used"], "--overwrite"),
        (["out", "a/b/c"], "can't be a repository's name"),
        (["out", "team/new", "--formats", "gguf"], "has no gguf export"),
        (["nowhere", "team/new"], "isn't a finished run"),
    ):
        outcome = command("push", *arguments)
        assert (outcome.status, said in outcome.err) == (2, True)
    assert (hub["team/open"]["files"], "team/new" in hub) == ({}, False)
    assert command("push", "out", "team/used", "--overwrite", "--public").status == 0
    assert {"pytorch_model.bin", "notes.md", "model.safetensors"} & hub["team/used"]["files"].keys() == {
        "notes.md",
        "model.safetensors",
    }
    assert not {"adapter_config.json", "chat_template.jinja"} & hub["team/used"]["files"].keys()
    assert not hub["team/used"]["private"]


def test_push_takes_the_card_as_it_was_edited_and_always_the_licence(fit, command, base, hub):
    Path("private folder/base/LICENSE").write_text("The terms.")
    run = fit(base, "--trainer.max_steps=0", "--export.formats=[packed]")
    (run.folder / "model/README.md").write_text("Nothing else.")
    assert command("push", "out", "team/small", "--formats", "packed").status == 0
    files = hub["team/small"]["files"]
    assert files["README.md"] == files["packed/README.md"] == b"Nothing else."
    assert (files["LICENSE"], files["README.base.md"]) == (b"The terms.", BASE_CARD.encode())


def test_push_leaves_out_a_networks_arguments_that_name_files(fit, command, hub):
    manifest = fit("--trainer.max_steps=0").folder / "model/prunelab.json"
    recipe = {"class_path": "mine.Network", "init_args": {"weights": "/home/ada/start.pt"}}
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"network": recipe}))
    assert command("push", "out", "team/small").status == 0
    assert json.loads(hub["team/small"]["files"]["prunelab.json"])["network"] is None


@pytest.mark.parametrize(
    ("setting", "public"),
    [
        ("/home/ada/Client (new), 2/a.pt", "a.pt"),
        (
            "Mine(file=/my data/a.pt, n=5, other=C:\\A L\\b.pt)",
            "Mine(file=a.pt, n=5, other=b.pt)",
        ),
        ("ADMM(steps=20)", "ADMM(steps=20)"),
    ],
)
def test_a_stages_settings_lose_their_folders(setting, public):
    assert StageReport(name="Prune", title="", settings={"method": setting}).for_export()["settings"] == {
        "method": public
    }


def test_a_run_of_an_earlier_release_gets_a_card_on_the_way(command, repository, hub):
    assert command("push", repository / "tests/stored/version_2/shrunk", "team/old").status == 0
    assert b"## Figures" in hub["team/old"]["files"]["README.md"]
