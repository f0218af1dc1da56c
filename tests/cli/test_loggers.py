import base64
import csv
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import wandb
import yaml

from prunelab.cli.loggers import make_loggers
from prunelab.runs.folder import RunFolder
from tests.servers import wandb_server

KEY = "0" * 40
GRADUAL = ["--trainer.logger=null", "--schedule.end_step=2", "--schedule.frequency=1", "--schedule.curve=linear"]


def read(run, *args):
    command = [sys.executable, "-m", "wandb", "leet", *args, str(run)]
    return json.loads(subprocess.run(command, check=True, capture_output=True, text=True).stdout)


def fit_with_wandb(config):
    return [sys.executable, "-m", "prunelab", "fit", f"--config={config}", "--trainer.logger=null", "--output_dir=out"]


def series(rows, key):
    return [row[key] for row in rows if key in row]


def test_wandb_gets_the_figures_and_the_whole_config(fit):
    metrics = fit(*GRADUAL, "--model.lr_schedule.warmup_steps=0").result["metrics"]
    (run,) = Path("out/wandb").glob("offline-run-*")
    rows = read(run, "history", "--keys", "sparsity/*,train/*,*/perplexity,validation/loss")["rows"]
    for stage in ("dense", "pruned", "final"):
        assert series(rows, f"{stage}/perplexity") == [pytest.approx(metrics[stage]["perplexity"])]
    assert series(rows, "sparsity/achieved") == [0, 0.25, 0.5, 0.5]
    assert series(rows, "sparsity/layers/transformer.h.1.mlp.c_fc") == [0, 0.25, 0.5, 0.5]
    assert series(rows, "train/learning_rate") == pytest.approx([0.01, 0.0075, 0.005, 0.0025])
    assert len(series(rows, "train/loss")) == 4
    validation = series(rows, "validation/loss")
    assert len(validation) == 3  # twice while training, and once at the end
    assert validation[-1] == pytest.approx(metrics["validation"]["loss"])
    summary = read(run, "summary")
    config = yaml.safe_load(Path("out/config.yaml").read_text())
    assert {key: summary["config"][key] for key in config} == config
    assert summary["exit_code"] == 0


@pytest.mark.slow
def test_a_resumed_run_continues_the_same_wandb_run(fit, monkeypatch):
    flags = [*GRADUAL, "--trainer.callbacks+=tests.runs.faults.Stop", "--checkpoint.every_n_train_steps=1"]
    with monkeypatch.context() as patch:
        patch.setenv("STOP_AT", "0.2")
        fit(*flags, expect=1)
    run_id = fit(*flags).result["wandb_id"]
    parts = sorted(Path("out/wandb").glob("offline-run-*/*.wandb"))
    assert [part.name for part in parts] == [f"run-{run_id}.wandb"] * 2
    rows = [row for part in parts for row in read(part, "history", "--keys", "train/loss")["rows"]]
    assert series(rows, "trainer/global_step") == [0, 1, 2, 3]


@pytest.mark.parametrize("key_in", ["netrc", "netrc with the host in the settings", "environment", None])
@pytest.mark.slow
def test_a_run_is_online_wherever_wandb_has_a_key(config, tmp_path, key_in):
    own = {name: value for name, value in os.environ.items() if not name.startswith("WANDB_")}
    own |= {"NETRC": str(tmp_path / "netrc"), "WANDB_CONFIG_DIR": str(tmp_path), "WANDB_ERROR_REPORTING": "false"}
    own |= {"WANDB_CACHE_DIR": str(tmp_path / "cache"), "WANDB_DATA_DIR": str(tmp_path / "data")}
    with wandb_server() as server:
        own |= {"WANDB_BASE_URL": server.url} | ({"WANDB_API_KEY": KEY} if key_in == "environment" else {})
        login = [sys.executable, "-m", "wandb", "login", KEY, f"--host={server.url}"]
        if str(key_in).startswith("netrc"):
            subprocess.run(login, env=own, check=True, capture_output=True, timeout=120)
        if "settings" in str(key_in):
            assert server.url in (tmp_path / "settings").read_text()
            del own["WANDB_BASE_URL"]
        run = subprocess.run(fit_with_wandb(config), env=own, check=True, capture_output=True, text=True, timeout=300)
    streamed = [(key, content) for path, key, content in server.requests if path.endswith("file_stream")]
    assert ("logging offline" in run.stderr) == any(Path("out/wandb").glob("offline-*")) == (key_in is None)
    assert ("final/perplexity" in str(streamed)) == (key_in is not None)
    assert all(KEY in base64.b64decode(key.split()[1]).decode() for key, _ in streamed)


def test_an_offline_run_is_marked_as_one_to_resume(tmp_path):
    logger, _ = make_loggers(None, RunFolder(tmp_path / "run"))  # no W&B run starts until something is logged
    assert logger._wandb_init["resume"] == "allow"


def test_other_lightning_loggers_get_the_same_figures(fit):
    run = fit("--trainer.logger=CSVLogger", "--trainer.logger.save_dir=logs")
    with next(Path("logs").rglob("metrics.csv")).open() as file:
        rows = [{key: float(value) for key, value in row.items() if value} for row in csv.DictReader(file)]
    assert series(rows, "final/perplexity") == [run.result["metrics"]["final"]["perplexity"]]
    assert len(series(rows, "train/loss")) == 4
    assert not Path("out/wandb").exists()


def test_each_stage_is_a_row_and_the_export_goes_up_only_when_asked(fit, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_DATA_DIR", str(tmp_path / "data"))
    monkeypatch.setenv("WANDB_CACHE_DIR", str(tmp_path / "cache"))
    wandb.teardown()
    result = fit("--trainer.logger=null").result
    (file,) = Path("out/wandb").glob("offline-run-*/files/media/table/stage_table*")
    table = json.loads(file.read_text())
    rows = [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
    assert [row["stage"] for row in rows[1:]] == ["Prune 50%", "Train"]
    assert [row["loss"] for row in rows] == [result["metrics"][name]["loss"] for name in ("dense", "pruned", "final")]

    def uploads():
        logs = [log.read_bytes() for log in Path("out/wandb").glob("offline-run-*/*.wandb")]
        return [log for log in logs if b"model/model.safetensors" in log]

    assert not uploads()
    for _ in range(2):
        name = fit("--trainer.logger=null", "--export.artifact=true").result["export"]["artifact"]
    (log,) = uploads()
    assert name.encode() in log
    assert b'"lineage"' in log
    assert "has no W&B" in fit("--export.artifact=true", name="other", expect=2).err
    wandb.teardown()


@pytest.mark.slow
def test_a_node_that_cannot_reach_wandb_logs_offline(config):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        own = {name: value for name, value in os.environ.items() if name not in ("WANDB_MODE", "WANDB_SERVICE")}
        own |= {"WANDB_BASE_URL": f"http://127.0.0.1:{closed.getsockname()[1]}", "WANDB_API_KEY": KEY}
        own["WANDB_INIT_TIMEOUT"] = "2"
        run = subprocess.run(fit_with_wandb(config), env=own, capture_output=True, text=True, timeout=200)
    assert "can't be reached, so logging offline" in run.stderr
    (log,) = Path("out/wandb").glob("offline-run-*")
    assert series(read(log, "history", "--keys", "final/*")["rows"], "final/perplexity")
