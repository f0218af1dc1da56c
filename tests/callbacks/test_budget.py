"""The real callback, with psutil's readings scripted."""

import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils.data import DataLoader

from prunelab import BudgetCallback, ConstantRate, Full, InputError, PrunableModule, PruningCallback
from prunelab.runs.history import read_history
from prunelab.training.budget.estimate import Step, Workload
from prunelab.training.budget.planning import plan_step
from tests.support import labelled_loader, mlp, quiet_trainer, same_weights, snapshot, tiny_lm, token_batches

EVERY_STEP = "--budget.poll_seconds=1e-9"


def script(monkeypatch, battery=(), heat=()):
    """Each sensor gives its readings in turn, then the last for ever. The first is taken to see if it exists."""
    left = {"battery": list(battery), "heat": list(heat)}

    def reading(name):
        return left[name].pop(0) if len(left[name]) > 1 else left[name][0]

    def sensors_battery():
        percent = reading("battery")
        return SimpleNamespace(percent=abs(percent), power_plugged=percent < 0)

    monkeypatch.setattr(psutil, "sensors_battery", sensors_battery if battery else lambda: None, raising=False)
    temperatures = (lambda: {"cpu": [SimpleNamespace(current=reading("heat"))]}) if heat else dict
    monkeypatch.setattr(psutil, "sensors_temperatures", temperatures, raising=False)


@pytest.mark.parametrize(
    ("readings", "reason"),
    [
        ({"battery": [50, 50, 25, 19, 25, 29, 30, 22]}, "the battery is at 19%"),
        ({"battery": [50, 50, 25, 19, 19, -19]}, "the battery is at 19%"),  # plugged in
        ({"heat": [50, 50, 85, 91, 89, 81, 80, 85]}, "the machine is at 91 °C"),
    ],
)
@pytest.mark.slow
def test_a_run_pauses_once_with_a_checkpoint_and_ends_with_the_same_weights(fit, monkeypatch, readings, reason):
    script(monkeypatch, **readings)
    paused = fit(EVERY_STEP)
    assert paused.result["budget"]["pauses"] == [{"step": 2, "reason": reason}]
    assert Path("out/checkpoints/epoch=0-step=2.ckpt").exists()
    assert same_weights(paused.weights, fit(name="straight").weights)
    assert list(read_history(Path("out/history.jsonl"))["budget/memory_bytes"]) == [0, 1, 2, 3, 4]


def test_a_machine_without_sensors_says_so_once_and_trains(fit, monkeypatch):
    script(monkeypatch)
    assert fit(EVERY_STEP).err.count("no battery and no temperature") == 1


@pytest.mark.slow
def test_a_file_pauses_a_run_until_it_is_removed(fit):
    Path("out").mkdir()
    (pause := Path("out/PAUSE").absolute()).touch()
    done = threading.Event()

    def lift():
        result = pause.with_name("result.json")
        while not done.wait(0.01) and not (result.exists() and "PAUSE exists" in result.read_text()):
            pass
        pause.unlink()

    threading.Thread(target=lift).start()
    try:
        assert fit("--budget.poll_seconds=0.01").result["seconds"]["paused"] > 0
    finally:
        done.set()


def test_a_program_can_pause_and_resume(capsys):
    budget = BudgetCallback(poll_seconds=0.01)

    def pause(trainer, *args):
        if trainer.global_step == 2:
            budget.pause()
            threading.Timer(0.3, budget.resume).start()

    quiet_trainer(LambdaCallback(on_train_batch_end=pause), budget, max_steps=4).fit(
        PrunableModule(mlp()), labelled_loader()
    )
    assert "Paused at step 2: pause() was called" in capsys.readouterr().err


def trained(*callbacks, spoil=None, precision="32-true"):
    options = {"learning_rate": 0.1, "optimizer": torch.optim.SGD, "lr_schedule": ConstantRate(warmup_steps=0)}
    module, sizes = PrunableModule(tiny_lm("llama"), **options), []
    module.network.lm_head.register_forward_hook(
        lambda _, __, out: sizes.append(len(out)) if type(out) is torch.Tensor else None
    )
    if spoil:
        module.network.model.layers[0].mlp.up_proj.weight.register_hook(spoil)
    batches = [{"input_ids": ids, "labels": ids.masked_fill(ids > 40, -100)} for ids in token_batches(size=8)]
    trainer = quiet_trainer(
        PruningCallback(sparsity=0.5), *callbacks, max_steps=2, accumulate_grad_batches=2, precision=precision
    )
    trainer.fit(module, DataLoader(batches, None))
    return snapshot(module.network), sizes


def test_micro_batches_give_the_whole_batchs_gradient():
    weights, sizes = trained(BudgetCallback(max_micro_batch=3))
    assert sizes == [3, 3, 2] * 4
    torch.testing.assert_close(weights, trained()[0])


def test_no_micro_batch_is_below_the_bound():
    assert trained(BudgetCallback(min_micro_batch=2, max_micro_batch=7))[1] == [4] * 8


def test_after_running_out_of_memory_in_a_backward_pass_it_shrinks_and_redoes_the_step():
    calls = iter(range(100))

    def fail_once(gradient):
        if type(gradient) is torch.Tensor and next(calls) == 1:
            raise torch.OutOfMemoryError

    with pytest.warns(UserWarning, match="shrank to 4 at step 0, after an out-of-memory error"):
        weights, sizes = trained(BudgetCallback(), spoil=fail_once)
    assert sizes == [8, 8] + [4] * 8
    torch.testing.assert_close(weights, trained()[0])


def test_under_pressure_it_shrinks_down_to_its_bound(monkeypatch):
    def squeeze(*args):
        monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=1000, available=1))

    _, sizes = trained(BudgetCallback(min_micro_batch=2), LambdaCallback(on_train_start=squeeze))
    assert sizes[:5] == [8, 4, 2, 2, 2]


def test_adapting_halves_the_batch_and_the_rate_on_battery_and_marks_the_run(fit, monkeypatch):
    script(monkeypatch, battery=[80])
    rates = []
    look = LambdaCallback(
        on_before_optimizer_step=lambda _, __, optimizer: rates.append(optimizer.param_groups[0]["lr"])
    )
    assert trained(BudgetCallback(adapt=True), look)[1] == [4] * 4
    assert rates == [0.05, 0.05]
    assert fit("--budget.adapt=true").result["repeatable"] is False


@pytest.mark.slow
def test_each_level_goes_further_to_fit():
    ids = torch.zeros(8, 64, dtype=torch.long)
    workload = Workload(tiny_lm(num_hidden_layers=6), Full(), torch.optim.AdamW, ids, ids.device, 0, returns_freed=True)

    def needs(*step):
        return workload.estimate(Step(*step, accumulates=True)).training

    def plan(room, level):
        share = {"conservative": 0.85, "moderate": 0.9}[level]
        return plan_step(workload, Step(8), int(room / share) + 2, level, range(2, 9))

    assert plan(needs(5), "conservative") == Step(5, accumulates=True)
    assert plan(needs(2, 2), "moderate") == Step(2, 2, accumulates=True)
    assert plan(needs(2, 1), "moderate") == Step(2, 1, accumulates=True)
    with pytest.raises(InputError, match=r"raise budget\.level"):
        plan(needs(2, 1), "conservative")


@pytest.mark.slow
def test_a_resumed_run_keeps_its_plan_and_may_get_another_budget(fit, monkeypatch):
    flags = ["--trainer.callbacks+=tests.runs.faults.Stop", "--checkpoint.every_n_train_steps=1"]
    for name in ("out", "other"):
        with monkeypatch.context() as patch:
            patch.setenv("STOP_AT", "0.2")
            fit(*flags, "--budget.max_micro_batch=2", name=name, expect=1)
    straight = fit(*flags, "--budget.max_micro_batch=2", name="straight")
    assert same_weights(fit(*flags, "--budget.max_micro_batch=2").weights, straight.weights)
    other = fit(*flags, "--budget.max_micro_batch=1", name="other").result
    assert (other["budget"]["micro_batch"], other["repeatable"]) == (1, False)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's priority of each thread")
def test_background_lowers_the_priority_of_every_thread(config):
    script = """
import os, psutil
from prunelab.cli import main
assert not main(["fit", "--config=run.yaml", "--budget.background=true"])
print({os.getpriority(os.PRIO_PROCESS, thread.id) for thread in psutil.Process().threads()})
"""
    run = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True)
    assert run.stdout.splitlines()[-1] == "{19}"
