"""A user's own mask policy, and callbacks in any order."""

from itertools import permutations

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint

from prunelab import (
    BudgetCallback,
    GradualScheduleCallback,
    InputError,
    LotteryCallback,
    MaskPolicy,
    PrunableModule,
    PruningCallback,
    RegrowthCallback,
    note,
)
from tests.support import labelled_loader, mlp, quiet_trainer, same_weights, snapshot, sparsity_of


class Rotating(MaskPolicy):
    """Shifts each mask one place further than the last time, so a resume must remember how far that was."""

    regrows = True

    def __init__(self, every: int = 1):
        self.every, self.shift = every, 0

    def is_due(self, session, step):
        return step % self.every == 0

    def update(self, session, step):
        self.shift += 1
        note("The masks were rotated")
        for target in session.targets:
            session.set_mask(target, session.mask(target).roll(self.shift, 1))

    def state_dict(self):
        return {"shift": self.shift}

    def load_state_dict(self, state_dict):
        self.shift = state_dict["shift"]


@pytest.mark.slow
def test_a_policy_is_named_in_the_config_and_resumes_with_its_state(fit, monkeypatch):
    flags = ["--pruning.policy=tests.callbacks.test_policies.Rotating", "--pruning.policy.every=2"]
    flags += ["--trainer.callbacks+=tests.runs.faults.Stop", "--checkpoint.every_n_train_steps=1"]
    straight, still = fit(*flags, name="straight"), fit(name="still")
    with monkeypatch.context() as patch:
        patch.setenv("STOP_AT", "0.3")
        fit(*flags, expect=1)
    assert same_weights(fit(*flags).weights, straight.weights)
    name = "transformer.h.0.mlp.c_fc.weight"  # stored as (inputs, outputs)
    assert torch.equal(straight.weights[name] != 0, (still.weights[name] != 0).roll(1 + 2, 0))
    assert sparsity_of(straight.weights) == 0.5
    assert "The masks were rotated" in straight.result["notes"]


def test_a_policys_mask_must_keep_the_pattern():
    pruning = PruningCallback(pattern="2:4", policy=Rotating())
    with pytest.raises(InputError, match="doesn't have the pattern 2:4"):
        quiet_trainer(pruning, max_steps=2).fit(PrunableModule(mlp()), labelled_loader())


def test_a_policy_that_reads_gradients_is_told_to_ask_for_them():
    class Forgetful(Rotating):
        def update(self, session, step):
            session.gradient(session.targets[0])

    with pytest.raises(InputError, match="needs_gradients = True"):
        quiet_trainer(PruningCallback(sparsity=0.5, policy=Forgetful()), max_steps=2).fit(
            PrunableModule(mlp()), labelled_loader()
        )


class Namesake(Callback):
    """A user's callback, whose methods happen to have the names of prunelab's hooks."""

    def set_target(self):
        raise AssertionError

    check_settings = check_run = on_dense_model = on_step_end = export = set_target


@pytest.mark.filterwarnings("ignore::prunelab.PrunelabWarning")
@pytest.mark.parametrize(
    "makers",
    [
        [
            lambda: PruningCallback(sparsity=0.5),
            lambda: GradualScheduleCallback(end_step=4, frequency=2),
            lambda: RegrowthCallback(frequency=1),
            lambda: BudgetCallback(max_micro_batch=4),
        ],
        [PruningCallback, lambda: LotteryCallback(rounds=1, round_steps=3), Namesake],
    ],
    ids=["schedule", "lottery"],
)
def test_callbacks_give_the_same_weights_in_any_order(makers):
    def trained(order):
        module = PrunableModule(mlp(), learning_rate=0.01)
        quiet_trainer(*(make() for make in order), max_steps=6).fit(module, labelled_loader(), labelled_loader())
        return snapshot(module.network)

    first, *others = map(trained, permutations(makers))
    assert (first["2.weight"] == 0).any()
    assert all(same_weights(first, other) for other in others)


def test_lightnings_own_checkpoint_resumes_rigl_to_the_same_bits(tmp_path):
    def trained(**options):
        module = PrunableModule(mlp(), learning_rate=0.01)
        keeper = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
        callbacks = RegrowthCallback(frequency=4), keeper, PruningCallback(sparsity=0.5)
        quiet_trainer(*callbacks, max_epochs=3, enable_checkpointing=True).fit(module, labelled_loader(), **options)
        return snapshot(module.network)

    assert same_weights(trained(), trained(ckpt_path=tmp_path / "epoch=0.ckpt"))
