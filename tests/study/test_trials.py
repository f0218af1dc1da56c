"""Choosing trials, on real Optuna storage but with arithmetic in place of runs."""

from itertools import product
from statistics import median

import pytest

from prunelab import InputError
from prunelab.study.sweep_file import read_sweep
from prunelab.study.trials import Trials


def trials_of(folder, storage=None, defining=("method", "parameters"), **content):
    content = {"metric": {"name": "validation/loss"}, "command": ["prunelab", "fit", "${args}"]} | content
    return Trials(
        read_sweep(content, None), "name", folder, storage, lambda sweep: {key: sweep.content[key] for key in defining}
    )


def played(trials, objective=lambda **values: 0.0):
    seen = []
    while claim := trials.claim():
        seen.append(claim.values)
        trials.finish(claim, objective(**claim.values))
    return seen


def test_a_grid_has_each_point_once(tmp_path):
    parameters = {"a": {"values": [[1], None]}, "b": {"min": 1, "max": 3}}
    seen = played(trials_of(tmp_path, method="grid", parameters=parameters))
    assert seen == [{"a": a, "b": b} for a, b in product([[1], None], [1, 2, 3])]


def test_bayes_closes_in_on_the_least_where_random_does_not(tmp_path):
    distances = {}
    for method in ("random", "bayes"):
        trials = trials_of(tmp_path / method, method=method, parameters={"x": {"min": 0.0, "max": 1.0}}, run_cap=40)
        distances[method] = median(abs(each["x"] - 0.3) for each in played(trials, lambda x: abs(x - 0.3))[20:])
    assert distances["bayes"] < distances["random"] / 2


@pytest.mark.parametrize("method", ["grid", "bayes"])
def test_a_retry_has_the_failed_trials_number_and_values(tmp_path, method):
    content = {"method": method, "parameters": {"x": {"min": 1, "max": 8}}, "run_cap": 8}
    trials = trials_of(tmp_path, **content)
    for _ in range(6):
        trials.finish(claim := trials.claim(), claim.values["x"])
    trials.finish(failed := trials.claim(), error="Killed")
    failed.lock.release()
    assert (len(played(trials)), trials.claim()) == (1, None)
    trials.retry_failed()
    trials.finish(again := trials.claim(), 0.0)
    assert (again.number, again.values, trials.claim()) == (6, failed.values, None)
    assert [trial.state.name for trial in trials.all] == ["COMPLETE"] * 8


def test_a_target_ends_the_sweep(tmp_path):
    metric = {"name": "validation/loss", "target": 2}
    trials = trials_of(tmp_path, method="grid", parameters={"x": {"values": [3, 2, 1]}}, metric=metric)
    assert len(played(trials, lambda x: x)) == 2


@pytest.mark.parametrize("storage", ["{}/journal", "sqlite:///{}/trials.db"])
def test_workers_share_a_storage_and_take_over_only_what_was_abandoned(tmp_path, storage):
    content = {"method": "random", "parameters": {"x": {"min": 0.0, "max": 1.0}}, "run_cap": 3}
    first, second = (trials_of(tmp_path, storage.format(tmp_path), **content) for _ in range(2))
    held = first.claim()
    assert len(played(second)) == 2
    held.lock.release()
    assert played(second) == [held.values]
    with pytest.raises(InputError, match='method was "random"'):
        trials_of(tmp_path, storage.format(tmp_path), **content | {"method": "bayes"})


def test_a_live_trial_of_another_folder_is_left_alone(tmp_path):
    content = {"method": "grid", "parameters": {"x": {"values": [1, 2]}}}
    claims = [trials_of(tmp_path / name, str(tmp_path / "journal"), **content).claim() for name in "ab"]
    assert [claim.values for claim in claims] == [{"x": 1}, {"x": 2}]


def test_a_grid_that_gains_values_runs_only_the_new_points(tmp_path):
    done = []
    for a, b in (([1, 2], ["x"]), ([3, 1, 2], ["x"]), ([3, 1, 2], ["y", "x"])):
        trials = trials_of(tmp_path, method="grid", parameters={"a": {"values": a}, "b": {"values": b}})
        new = [(each["a"], each["b"]) for each in played(trials)]
        assert sorted(new) == sorted(set(product(a, b)) - set(done))
        done += new
    assert [tuple(trial.user_attrs["values"].values()) for trial in trials.all] == done
    with pytest.raises(InputError, match="has changed since it began"):
        trials_of(tmp_path, method="grid", parameters={"a": {"values": [1, 4]}, "b": {"values": ["y", "x"]}})


def test_a_job_takes_its_own_trial_or_a_new_one_and_never_a_silent_jobs(tmp_path, monkeypatch):
    content = {"method": "grid", "parameters": {"a": {"values": [1, 2, 3]}}, "command": ["prunelab", "fit", "${args}"]}

    def claimed_by(job):
        claim = Trials(read_sweep(content, None), "name", tmp_path, None, None, job).claim()
        claim.lock.release()
        return claim.values["a"]

    command = Trials(read_sweep(content, None), "name", tmp_path, None, lambda _: {})
    monkeypatch.setattr("prunelab.study.trials._SILENCE", -1)
    assert [claimed_by(job) for job in ("7_0", "7_1", "7_0")] == [1, 2, 1]
    command.release(live_jobs=["7_0"])
    assert claimed_by("8") == 2


def test_an_interrupted_trial_can_go_on_elsewhere_at_once(tmp_path, monkeypatch):
    grid = {"method": "grid", "parameters": {"a": {"values": [1]}}}
    claim = trials_of(tmp_path, **grid).claim()
    claim.lock.release()
    monkeypatch.setattr("socket.gethostname", lambda: "another")
    assert trials_of(tmp_path, **grid).claim() is None
    claim.give_up()
    assert trials_of(tmp_path, **grid).claim().values == {"a": 1}
