import json
from pathlib import Path

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM

from prunelab.compat.lm_eval import bars_replaced
from prunelab.core.progress import PlainBar
from prunelab.evaluation import zero_shot
from prunelab.evaluation.zero_shot import Suite
from prunelab.models.store import WeightStore
from prunelab.pruning import journal
from prunelab.runs.result import RunResult
from tests.processes import launched, outcome_of
from tests.support import WORDS, same_weights, sentences, snapshot, tiny_t5

ROWS = [
    {"text": line[:14], "choices": WORDS[i : i + 2], "label": i % 2} for i, line in enumerate(sentences(24, seed=3))
]
FLAGS = ["--evaluate.tasks=[choose]", "--evaluate.task_path=tasks"]


@pytest.fixture(autouse=True)
def _task(config):
    Path("tasks").mkdir()
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    task = {
        "task": "choose",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(Path("rows.jsonl").absolute())}},
    }
    task |= {"test_split": "test", "output_type": "multiple_choice", "doc_to_text": "text", "doc_to_target": "label"}
    Path("tasks/choose.yaml").write_text(
        yaml.safe_dump(task | {"doc_to_choice": "choices", "metric_list": [{"metric": "acc"}]})
    )


@torch.no_grad()
def accuracy(folder, tokenizer):
    network, right = AutoModelForCausalLM.from_pretrained(folder), 0
    for row in ROWS:
        logits = network(tokenizer(row["text"], return_tensors="pt").input_ids).logits[0, -1]
        right += int(logits[tokenizer.convert_tokens_to_ids(row["choices"])].argmax()) == row["label"]
    return right / len(ROWS)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--model.offload=disk", "--trainer.max_steps=0"]])
def test_each_stage_is_scored_and_reported(fit, command, model_folder, tokenizer, flags):
    run = fit(*FLAGS, *flags)
    metrics, expected = run.result["metrics"], accuracy(run.folder / "model", tokenizer)
    assert metrics["dense"]["tasks"]["choose"]["acc"] == pytest.approx(accuracy(model_folder, tokenizer))
    assert metrics["final"]["tasks"]["choose"] == pytest.approx(
        {"acc": expected, "acc_stderr": (expected * (1 - expected) / 23) ** 0.5}
    )
    assert "choose acc, pruned" in run.out
    assert "\r" not in run.err
    assert RunResult.read(run.folder / "result.json").metrics["validation"]["tasks.choose.acc"] == pytest.approx(
        expected
    )
    assert f"{expected:.4f} ±" in command("test", run.folder / "model", *FLAGS).out
    assert command("report", "out", "--metric=tasks.choose.acc").status == 0


@pytest.mark.slow
def test_a_misspelt_task_is_refused_before_any_work(fit):
    assert "The nearest are: piqa" in fit("--evaluate.tasks=[pikqa]", expect=2).err
    assert not Path("out/pruned.pt").exists()


@pytest.mark.slow
def test_the_bootstrap_prints_nothing_to_a_log(capsys):
    from lm_eval.api import metrics

    with bars_replaced(PlainBar):
        error = metrics.bootstrap_stderr(metrics.mean, [0, 1] * 50, 1000)
    assert error == pytest.approx(0.5 / 100**0.5, rel=0.1)
    assert capsys.readouterr() == ("", "")


@pytest.mark.slow
def test_a_suite_leaves_an_untied_head_alone_in_any_process(tokenizer, monkeypatch):
    """As Flan-T5 comes: its config says that the head is tied, and its weights say that it isn't."""
    monkeypatch.setenv("LOCAL_RANK", "1")
    network = tiny_t5()
    network.config.decoder_start_token_id = 0
    network.lm_head.weight = torch.nn.Parameter(torch.randn_like(network.shared.weight))
    before, suite = snapshot(network), Suite(["choose"], "tasks", None)
    suite.check(network, tokenizer)
    figures = suite.score(WeightStore(network, torch.device("cpu")), tokenizer)
    assert same_weights(snapshot(network), before)
    with torch.no_grad():
        ids = [tokenizer(row["text"], return_tensors="pt").input_ids for row in ROWS]
        logits = [network(each, decoder_input_ids=torch.zeros(1, 1, dtype=torch.long)).logits[0, 0] for each in ids]
    chosen = [
        each[tokenizer.convert_tokens_to_ids(row["choices"])].argmax() for each, row in zip(logits, ROWS, strict=True)
    ]
    assert figures["tasks.choose.acc"] == sum(
        each == row["label"] for each, row in zip(chosen, ROWS, strict=True)
    ).item() / len(ROWS)
    assert suite.protocol["choose"]["shots"] == 0


@pytest.mark.slow
def test_three_processes_share_the_requests(config, repository, model_folder, tokenizer):
    arguments = ["fit", f"--config={config}", *FLAGS, "--trainer.max_steps=0", "--trainer.devices=3"]
    run = outcome_of(launched(repository, [*arguments, "--output_dir=out"]), name="out", timeout=240)
    for name, folder in (("dense", model_folder), ("final", run.folder / "model")):
        assert run.result["metrics"][name]["tasks"]["choose"]["acc"] == pytest.approx(accuracy(folder, tokenizer))


@pytest.mark.slow
def test_a_stopped_suite_answers_no_request_twice(fit, monkeypatch, model_folder, tokenizer):
    from lm_eval.models.huggingface import HFLM

    asked, answer = [], HFLM.loglikelihood

    def stopped_once(model, requests):
        asked.append(len(requests))
        if len(asked) == 3:
            raise KeyboardInterrupt
        return answer(model, requests)

    monkeypatch.setattr(HFLM, "loglikelihood", stopped_once)
    monkeypatch.setattr(zero_shot, "_REQUESTS_AT_ONCE", 16)
    monkeypatch.setattr(journal, "SECONDS_BETWEEN_SAVES", 0)
    fit(*FLAGS, "--trainer.max_steps=0", expect=1)
    found = fit(*FLAGS, "--trainer.max_steps=0").result["metrics"]["dense"]["tasks"]["choose"]["acc"]
    assert sum(asked) == 2 * 2 * len(ROWS) + 16  # two models, two choices, and the requests in hand
    assert found == pytest.approx(accuracy(model_folder, tokenizer))
