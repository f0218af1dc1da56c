"""A signal in any stage loses little, and the run ends with the bits of one that had none."""

import signal
from pathlib import Path

import pytest
import torch

from prunelab.core.notes import note, reported_together, unreported
from prunelab.evaluation import by_blocks
from prunelab.evaluation.scoring import Scorer
from prunelab.pipeline import scores
from prunelab.pruning import journal
from prunelab.pruning.allocations import by_score
from prunelab.pruning.calibration import gradients, importance
from prunelab.pruning.learning import distilling
from prunelab.pruning.learning.teacher import Teacher
from prunelab.pruning.rotation import moments
from prunelab.pruning.rotation.heads import Heads
from prunelab.pruning.rotation.residual import StreamHarm
from prunelab.pruning.shrinking import own_ranking
from prunelab.pruning.shrinking.depth import Layers
from prunelab.pruning.shrinking.search import UnitSearch
from prunelab.pruning.shrinking.solver import Solver
from tests.support import same_weights, sentences

ROTATED = ["--pruning.rotate=true", "--pruning.method=SparseGPT"]
NARROWED = ["--pruning.pattern=neurons", "--pruning.method=ADMM", "--pruning.reconstruction=true"]


def signalled_at(monkeypatch, owner, work, at):
    calls, original = [], getattr(owner, work)

    def signalled(*args):
        calls.append(1)
        if len(calls) == at:
            signal.raise_signal(signal.SIGTERM)
        return original(*args)

    monkeypatch.setattr(owner, work, signalled)
    return calls


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "work", "at", "lost", "flags"),
    [
        (StreamHarm, "of", 30, 0, ROTATED),
        (Heads, "learn", 2, 1, ROTATED),
        (Teacher, "loss", 12, 0, ["--pruning.learn.tokens=1400"]),
        (Solver, "_refit", 2, 1, NARROWED),
        (UnitSearch, "_try", 3, 1, ["--shrink.parameters=0.8", "--pruning.method=SparseGPT"]),
        (importance, "_sampled_gradient", 2, 1, ["--pruning.weigh_outputs=true"]),
        (gradients, "add_term", 17, 1, ["--pruning.method=SNIP"]),
        (by_score, "_sorted_unit_scores", 5, 1, ["--pruning.method=SparseGPT", "--pruning.allocation=Sensitivity"]),
        (by_score, "_sorted_unit_scores", 6, 2, ["--pruning.method=Wanda", "--pruning.allocation=Global"]),
        (Scorer, "update", 7, 1, ["--evaluate.kl_divergence=true"]),
        (Scorer, "update", 7, 1, ["--evaluate.datasets={other: other.txt}"]),
        (Scorer, "update", 6, 2, ["--model.offload=disk", "--data.batch_size=1"]),
        (moments, "_measure_block", 2, 1, ROTATED),
        (moments, "_measure_block", 2, 1, [*ROTATED, "--model.offload=disk"]),
        (Teacher, "record", 5, 1, ["--pruning.learn.tokens=1400"]),
        (Layers, "observe", 2, 1, ["--shrink.parameters=0.8", "--pruning.method=SparseGPT"]),
        (Solver, "_slice", 2, 1, ["--pruning.pattern=neurons", "--pruning.method=ADMM", "--pruning.refit=false"]),
        (own_ranking, "checked_scores", 2, 1, ["--pruning.pattern=neurons", "--pruning.method=FLAP"]),
        (own_ranking._Stack, "_losses", 3, 1, ["--pruning.pattern=layers", "--pruning.method=SLEB"]),
    ],
    ids=[
        *("the stream", "heads", "learning", "a refit", "a search", "importance", "gradients", "sensitivity"),
        *("a global threshold", "scoring", "a further test set", "offloaded scoring", "moments", "offloaded moments"),
        *("the dense model's outputs", "ranking layers", "slicing", "a method's ranking", "trying without blocks"),
    ],
)
def test_sigterm_loses_one_piece_of_work_at_most(fit, monkeypatch, owner, work, at, lost, flags):
    flags = [*flags, "--trainer.max_steps=0"]
    Path("other.txt").write_text("\n".join(sentences(20, seed=2)))
    calls = signalled_at(monkeypatch, owner, work, at)
    if work not in ("of", "learn", "loss", "_refit", "_try", "_slice"):  # the others only save now and then
        monkeypatch.setattr(journal, "SECONDS_BETWEEN_SAVES", 0)
        monkeypatch.setattr(by_blocks, "_TOKENS_AT_ONCE", 64)
    monkeypatch.setattr(distilling, "STEP_TOKENS", 64)
    assert fit(*flags, expect=1).result["status"] == "interrupted"
    resumed, in_two = fit(*flags), len(calls)
    straight = fit(*flags, name="straight")
    assert in_two == len(calls) - in_two + lost
    assert same_weights(resumed.weights, straight.weights)
    assert resumed.result["metrics"] == straight.result["metrics"]
    assert resumed.result["window_losses"] == straight.result["window_losses"]
    assert not (resumed.folder / "checkpoints/scoring").exists()


def test_sums_over_other_weights_are_not_resumed(fit, monkeypatch):
    """As when training is done again on a device that doesn't repeat itself."""
    monkeypatch.setattr(journal, "SECONDS_BETWEEN_SAVES", 0)
    calls = signalled_at(monkeypatch, Scorer, "update", 3)
    fit("--trainer.max_steps=0", expect=1)
    digest = scores.sample_digest
    monkeypatch.setattr(scores, "sample_digest", lambda network: digest(network) + "0")
    fit("--trainer.max_steps=0")
    in_two = len(calls)
    fit("--trainer.max_steps=0", name="straight")
    assert in_two == len(calls) - in_two + 3


def test_a_pass_that_stops_twice_gives_each_result_and_note_once(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "SECONDS_BETWEEN_SAVES", 0)
    worked, stops = [], {2, 4}

    def square(number):
        if number in stops:
            stops.remove(number)
            raise KeyboardInterrupt
        worked.append(number)
        note("Squared", str(number))
        return {"its square": torch.tensor(number**2)} if number else {}

    for _ in range(2):
        with pytest.raises(KeyboardInterrupt), unreported():
            journal.Journal(tmp_path).results("squares", square, range(5))
    with unreported(), reported_together() as notes:
        found = journal.Journal(tmp_path).results("squares", square, range(5))
    assert found == [{}, *({"its square": value} for value in (1, 4, 9, 16))]
    assert (worked, notes) == ([0, 1, 2, 3, 4], {"Squared": list("01234")})
