"""A signal in any stage loses little, and the run ends with the bits of one that had none."""

import signal

import pytest

from prunelab.pruning.learning import distilling
from prunelab.pruning.learning.teacher import Teacher
from prunelab.pruning.rotation.heads import Heads
from prunelab.pruning.rotation.residual import StreamHarm
from prunelab.pruning.shrinking.search import UnitSearch
from prunelab.pruning.shrinking.solver import Solver
from tests.support import same_weights

ROTATED = ["--pruning.rotate=true", "--pruning.method=SparseGPT"]
NARROWED = ["--pruning.pattern=neurons", "--pruning.method=ADMM", "--pruning.reconstruction=true"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "work", "at", "lost", "flags"),
    [
        (StreamHarm, "of", 30, 0, ROTATED),
        (Heads, "learn", 2, 1, ROTATED),
        (Teacher, "loss", 12, 0, ["--pruning.learn.tokens=1400"]),
        (Solver, "_refit", 2, 1, NARROWED),
        (UnitSearch, "_try", 3, 1, ["--shrink.parameters=0.8", "--pruning.method=SparseGPT"]),
    ],
    ids=["the stream", "heads", "learning", "a refit", "a search"],
)
def test_sigterm_loses_one_piece_of_work_at_most(fit, monkeypatch, owner, work, at, lost, flags):
    calls, original, flags = [], getattr(owner, work), [*flags, "--trainer.max_steps=0"]

    def signalled(*args):
        calls.append(1)
        if len(calls) == at:
            signal.raise_signal(signal.SIGTERM)
        return original(*args)

    monkeypatch.setattr(distilling, "STEP_TOKENS", 64)
    monkeypatch.setattr(owner, work, signalled)
    assert fit(*flags, expect=1).result["status"] == "interrupted"
    resumed, in_two = fit(*flags), len(calls)
    straight = fit(*flags, name="straight")
    assert in_two == len(calls) - in_two + lost
    assert same_weights(resumed.weights, straight.weights)
