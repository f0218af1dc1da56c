import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from prunelab import Global, LotteryCallback, PrunableModule, PruningCallback
from tests.support import labelled_loader, mlp, quiet_trainer, same_weights, snapshot, zeros


def played(allocation=None, pattern="unstructured", **options):
    """The weights before each step and at the end, each step's learning rate, and the callback."""
    module, lottery = PrunableModule(mlp(8, 25, 20, 5), learning_rate=0.05), LotteryCallback(round_steps=6, **options)
    before, after, rates = [], [], []

    def look(trainer, *args):
        before.append(snapshot(module.network))
        rates.append(trainer.optimizers[0].param_groups[0]["lr"])

    watch = LambdaCallback(
        on_train_batch_start=look, on_train_batch_end=lambda *_: after.append(snapshot(module.network))
    )
    quiet_trainer(watch, PruningCallback(allocation=allocation, pattern=pattern), lottery).fit(
        module, labelled_loader(), labelled_loader()
    )
    return before, after, rates, lottery, module


@pytest.mark.parametrize("step", [0, 2])
def test_in_every_round_the_survivors_are_the_largest_and_go_back_to_the_snapshot(step):
    before, after, rates, *_ = played(rounds=3, rewind_step=step)
    assert rates == rates[:6] + 3 * rates[step:6]
    for number, start in enumerate(range(6, len(before), 6 - step), start=1):
        weight, trained = before[start]["2.weight"], after[start - 1]["2.weight"].abs()
        assert zeros(weight) == round(500 * (1 - 0.8**number))
        assert trained[weight == 0].max() <= trained[weight != 0].min()
        assert same_weights(before[start], {name: w * (before[start][name] != 0) for name, w in before[step].items()})
        assert zeros(before[start]["4.weight"]) == 0


def test_rewinding_the_learning_rate_alone_keeps_the_trained_weights():
    before, after, rates, *_ = played(rounds=1, rewind="learning_rate", controls=["random_mask"])
    assert torch.equal(before[12]["0.weight"], after[5]["0.weight"] * (before[12]["0.weight"] != 0))
    assert rates[12:] == rates[:6]


@pytest.mark.parametrize("allocation", [None, Global()])
def test_the_output_layer_has_a_rate_of_its_own(allocation):
    last = played(allocation, rounds=2, rate=0.5, output_rate=0.1)[0][-1]
    assert (zeros(last["0.weight"]) + zeros(last["2.weight"]), zeros(last["4.weight"])) == (525, 19)


def test_the_controls_change_only_the_values_or_only_the_mask():
    before, _, _, lottery, _ = played(rounds=2, controls=["reinitialised", "random_mask"], control_rounds=[2])
    assert [each["kind"] for each in lottery.results] == ["ticket", "ticket", "reinitialised", "random_mask", "ticket"]
    start, fresh, shuffled, ticket = (before[step]["2.weight"] for step in (0, 12, 18, 24))
    assert torch.equal(fresh == 0, ticket == 0)
    assert (fresh == ticket)[ticket != 0].float().mean() < 0.05
    assert zeros(shuffled) == zeros(ticket)
    assert not torch.equal(shuffled == 0, ticket == 0)
    assert torch.equal(shuffled, start * (shuffled != 0))


def test_a_random_mask_removes_as_many_whole_rows_as_the_ticket():
    before = played(pattern="row", rounds=1, rate=0.5, controls=["random_mask"])[0]
    control, ticket = (before[step]["2.weight"] for step in (6, 12))
    assert (zeros(control), zeros(control.any(1))) == (250, 10)
    assert not torch.equal(control.any(1), ticket.any(1))


def test_a_training_is_scored_where_its_validation_loss_was_least():
    _, after, _, lottery, module = played(rounds=1, validate_every=2)
    inputs, labels = labelled_loader().dataset.tensors
    outputs = {s: torch.func.functional_call(module.network, after[5 + s], inputs) for s in (2, 4, 6)}
    losses = {step: float(torch.nn.functional.cross_entropy(each, labels)) for step, each in outputs.items()}
    best = min(losses, key=losses.get)
    assert lottery.results[1]["early_stop_step"] == best
    assert lottery.results[1]["validation"]["loss"] == pytest.approx(losses[best])
    assert same_weights(snapshot(module.network), after[5 + best])


@pytest.mark.slow
def test_it_resumes_in_mid_round(fit, monkeypatch):
    flags = ["--pruning.sparsity=null", "--trainer.max_steps=-1", "--lottery.rounds=2", "--lottery.round_steps=4"]
    flags += ["--lottery.rewind_step=1", "--lottery.controls=[random_mask]", "--lottery.validate_every=2"]
    flags += ["--trainer.callbacks+=tests.runs.faults.Stop", "--checkpoint.every_n_train_steps=1"]
    for moment in ("0.2", "0.5", "0.7", "1.2", "export"):
        with monkeypatch.context() as patch:
            patch.setenv("STOP_AT", moment)
            fit(*flags, expect=1)
    resumed, straight = fit(*flags), fit(*flags, name="straight")
    assert same_weights(resumed.weights, straight.weights)
    assert resumed.result["lottery"] == straight.result["lottery"]
    assert straight.result["lottery"][-1]["test"] == straight.result["metrics"]["final"]
    assert straight.result["sparsity"]["achieved"] == pytest.approx(0.36, abs=1e-3)
