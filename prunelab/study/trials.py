"""A sweep's trials in Optuna's storage: which one comes next, and who has it."""

import hashlib
import socket
import time
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path
from typing import Any

import optuna
from filelock import FileLock, Timeout
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import FrozenTrial, TrialState

from prunelab.core.errors import InputError, first_line
from prunelab.core.files import check_version
from prunelab.core.secrets import redacted
from prunelab.runs.identity import differences
from prunelab.runs.migrations import DEFAULTS_VERSION, defaults_of_sweep, renamed_classes
from prunelab.study.parameters import Parameter
from prunelab.study.sweep_file import Sweep, read_sweep

FORMAT_VERSION = 2
STORAGE = "sweep.journal"
_JOB, _NOBODY = "job ", ["", 0]
_SILENCE = 600  # seconds, after which another machine's trial counts as abandoned


def number_of(trial: FrozenTrial | optuna.Trial) -> int:
    """Optuna can't reopen a trial, so a retry is a new one that goes by the first one's number."""
    return trial.user_attrs.get("retries", trial.number)


def job_of(trial: FrozenTrial) -> str | None:
    """The Slurm job that has it, or had it last."""
    owner = trial.user_attrs.get("owner", [""])[0]
    return owner.removeprefix(_JOB) if owner.startswith(_JOB) else None


@dataclass
class Claim:
    """A trial that this worker has, for as long as it holds the lock."""

    trial: optuna.Trial
    values: dict[str, Any]
    lock: Any
    owner: str
    _heard: float = 0.0

    @property
    def number(self) -> int:
        return number_of(self.trial)

    def beat(self) -> None:
        if time.time() - self._heard > _SILENCE / 10:
            self._heard = time.time()
            self.trial.set_user_attr("owner", [self.owner, self._heard])

    def give_up(self) -> None:
        """So that a worker on another machine needn't wait to take it."""
        self.trial.set_user_attr("owner", _NOBODY)

    def is_behind(self, validations: int, value: float) -> bool:
        """Report a validation, and ask whether the trial should stop there."""
        with warnings.catch_warnings(action="ignore"):  # a trial that resumes reports its first ones again
            self.trial.report(value, validations)
        return self.trial.should_prune()


def defaults_version(attributes: dict[str, Any] | None, folder: Path) -> int:
    """Of the defaults that a sweep began with. Today's, if it hasn't begun."""
    return DEFAULTS_VERSION if attributes is None else defaults_of_sweep(attributes, folder)


def was_checked(sweep: Sweep, attributes: dict[str, Any] | None) -> bool:
    """Whether an earlier command has checked each of these very combinations."""
    return (attributes or {}).get("checked") == _combinations(sweep)


def _combinations(sweep: Sweep) -> str:
    return hashlib.sha256(repr([redacted(sweep.content["parameters"]), sweep.trials]).encode()).hexdigest()


def stored_attributes(name: str, folder: Path, storage: str | None) -> dict[str, Any] | None:
    """None if the sweep hasn't begun."""
    location = storage or str(folder / STORAGE)
    if "://" not in location and not Path(location).exists():
        return None
    try:
        return optuna.load_study(study_name=name if storage else "sweep", storage=_open(location)).user_attrs
    except KeyError:
        return None


class Trials:
    def __init__(
        self,
        sweep: Sweep,
        name: str,
        folder: Path,
        storage: str | None,
        define: Callable[[Sweep], dict[str, Any]] | None,
        job: str | None = None,
    ) -> None:
        """`define` gives whatever must stay the same for the stored trials to belong to a sweep.

        A Slurm `job` has none, as the command that submitted it has checked that.
        """
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._sweep, self._locks, definition = sweep, folder / ".locks", define(sweep) if define else {}
        # Whose locks say whether a trial is alive. A job may be requeued to another machine.
        machine = hashlib.sha256(f"{socket.gethostname()} {folder.resolve()}".encode()).hexdigest()[:8]
        self._owner = _JOB + job if job else machine
        self._is_named = storage is not None
        self._locks.mkdir(parents=True, exist_ok=True)
        direction: Any = "maximize" if sweep.maximises else "minimize"
        with FileLock(self._locks / "study"):
            self._storage = _open(storage or str(folder / STORAGE))
            name = name if storage else "sweep"  # a folder has one sweep, whatever its file is called now
            study = optuna.create_study(
                storage=self._storage, study_name=name, direction=direction, load_if_exists=True
            )
            if "format_version" not in study.user_attrs:
                study.set_user_attr("definition", definition)
                study.set_user_attr("defaults_version", DEFAULTS_VERSION)
                study.set_user_attr("format_version", FORMAT_VERSION)
        check_version(study.user_attrs["format_version"], FORMAT_VERSION, "The sweep's storage")
        self._study, self._id = study, self._storage.get_study_id_from_name(name)
        if define:
            self._admit(definition, define, direction)
        self._places: dict[int, int] = {}  # of each trial's number, in order
        self._settled, self._target_is_met = 0, False
        self._sweep = replace(sweep, earlier=renamed_classes(study.user_attrs.get("earlier_grids", [])))

    def _admit(self, definition: dict[str, Any], define: Callable[[Sweep], dict[str, Any]], direction: str) -> None:
        study = self._study
        stored, definition = renamed_classes(study.user_attrs["definition"]), renamed_classes(dict(definition))
        if not study.get_trials(states=[TrialState.COMPLETE]) and "metric" in stored:  # nothing rests on it yet
            study.set_user_attr("definition", stored := stored | {"metric": definition["metric"]})
        has_others = stored.get("parameters") != definition.get("parameters")
        before = self._before_additions(stored["parameters"]) if has_others else None
        comparable = renamed_classes(define(before)) if before else definition
        changed = differences(stored, comparable) + ["its goal"] * (study.direction.name.lower() != direction)
        if changed:
            remedy = "name and output_dir" if self._is_named else "output_dir"
            raise InputError(f"The sweep has changed since it began: {'; '.join(changed)}. Choose another {remedy}.")
        if before:
            self._take_additions(before, definition)
        if study.user_attrs.get("checked") != _combinations(self._sweep):
            study.set_user_attr("checked", _combinations(self._sweep))

    def _before_additions(self, parameters: Mapping[str, Any]) -> Sweep | None:
        """The sweep with the parameters that are stored, if today's only add to them."""
        sweep = self._sweep
        before = replace(read_sweep({**sweep.content, "parameters": parameters}, sweep.trials), command=sweep.command)
        return before if sweep.extends(before) else None

    def _take_additions(self, before: Sweep, definition: Mapping[str, Any]) -> None:
        study, sweep = self._study, self._sweep
        with FileLock(self._locks / "study"):
            if sweep.method == "grid" and before.parameters != sweep.parameters:
                grids = [*study.user_attrs.get("earlier_grids", []), before.content["parameters"]]
                study.set_user_attr("earlier_grids", grids)
                study.set_user_attr("format_version", FORMAT_VERSION)
            if before.seeds != sweep.seeds:
                self._reopen(TrialState.COMPLETE)
            study.set_user_attr("definition", definition)

    def _reopen(self, state: TrialState) -> None:
        for trial in (trial for trial in self.all if trial.state is state):
            known = {key: value for key, value in trial.user_attrs.items() if key == "values"}
            self._study.enqueue_trial(trial.params, known | {"retries": number_of(trial)})

    @property
    def all(self) -> list[FrozenTrial]:
        # Two machines may both ask for the last one.
        stored = self._study.get_trials(deepcopy=False)
        return list({number_of(trial): trial for trial in stored if "surplus" not in trial.user_attrs}.values())

    def left(self) -> int:
        """How many trials are still to be finished, those that are running included."""
        known = self.all
        unfinished = sum(not trial.state.is_finished() for trial in known)
        self._unsettled()
        return unfinished + (0 if self._target_is_met else max(0, self._sweep.trials - len(known)))

    def release(self, live_jobs: Collection[str]) -> None:
        """Let any job take the open trials, except those of these jobs. A live worker's lock still guards its own."""
        with FileLock(self._locks / "study"):
            for trial in self._study.get_trials(deepcopy=False, states=[TrialState.RUNNING]):
                if job_of(trial) not in live_jobs:
                    self._storage.set_trial_user_attr(self._trial_id(trial.number), "owner", _NOBODY)

    def retry_failed(self) -> None:
        with FileLock(self._locks / "study"):
            self._reopen(TrialState.FAIL)

    def claim(self) -> Claim | None:
        """An abandoned trial, a retry, or else a new one. None when there is no more to do."""
        with FileLock(self._locks / "study"):
            unsettled = self._unsettled()
            running = [trial for trial in unsettled if trial.state is TrialState.RUNNING]
            for earlier in sorted(running, key=lambda trial: trial.user_attrs.get("owner", [""])[0] != self._owner):
                claim = self._adopt(earlier)
                if claim:
                    return claim
            is_waiting = any(trial.state is TrialState.WAITING for trial in unsettled)
            if not is_waiting and (self._target_is_met or len(self._places) >= self._sweep.trials):
                return None
            trial = self._study.ask()
            self._unsettled()
            if self._places[number_of(trial)] >= self._sweep.trials:
                trial.set_user_attr("surplus", True)
                self._study.tell(trial, state=TrialState.FAIL)
                return None
            return self._take(trial.number)

    def finish(self, claim: Claim, objective: float | None = None, error: str | None = None) -> None:
        """With neither, the trial was stopped early."""
        if error is not None:
            claim.trial.set_user_attr("error", redacted(error))
        state = TrialState.FAIL if error else TrialState.PRUNED if objective is None else TrialState.COMPLETE
        self._study.tell(claim.trial.number, objective, state, skip_if_finished=True)

    def _unsettled(self) -> list[FrozenTrial]:
        """The stored trials from the first unfinished one on. Only those are read again, so a claim's cost is flat."""
        recent = self._study.get_trials(deepcopy=False)[self._settled :]
        if any("surplus" in trial.user_attrs or "retries" in trial.user_attrs for trial in recent):
            self._places, self._target_is_met, counted = {}, False, self.all  # these take or free others' places
        else:
            counted = recent
        has_target = "target" in self._sweep.content.get("metric", {})
        for trial in counted:
            self._places.setdefault(number_of(trial), len(self._places))
            if has_target and trial.state is TrialState.COMPLETE and self._sweep.is_met_by(trial.value or 0):
                self._target_is_met = True
        self._settled += sum(1 for _ in takewhile(lambda trial: trial.state.is_finished(), recent))
        return recent

    def _trial_id(self, stored_number: int) -> int:
        return self._storage.get_trial_id_from_study_id_trial_number(self._id, stored_number)

    def _adopt(self, trial: FrozenTrial) -> Claim | None:
        began = trial.datetime_start.timestamp() if trial.datetime_start else 0
        owner, heard = trial.user_attrs.get("owner", (None, began))
        # Each trial has a job. One that took a killed job's trial might be killed too, and would leave its own undone.
        is_silent = time.time() - heard > _SILENCE and not (self._owner.startswith(_JOB) and job_of(trial))
        return self._take(trial.number) if owner == self._owner or is_silent else None

    def _take(self, stored_number: int) -> Claim | None:
        trial_id = self._trial_id(stored_number)
        number, sweep = number_of(self._storage.get_trial(trial_id)), self._sweep
        lock = FileLock(self._locks / f"trial-{number}", blocking=False)
        try:
            lock.acquire()
        except Timeout:  # a live worker has it
            return None
        if self._storage.get_trial(trial_id).state.is_finished():  # by that worker, a moment ago
            lock.release()
            return None
        place = self._places[number]
        first, factor = sweep.halving or (1, 2)
        pruner = optuna.pruners.SuccessiveHalvingPruner(first, factor) if sweep.halving else optuna.pruners.NopPruner()
        study = optuna.load_study(
            study_name=self._study.study_name, storage=self._storage, sampler=self._sampler(place), pruner=pruner
        )
        study.get_trials(deepcopy=False)  # a database's cache must have seen the trial
        claim = Claim(optuna.Trial(study, trial_id), {}, lock, self._owner)
        claim.beat()
        if sweep.method == "grid":
            claim.values = sweep.grid_point(place)
        else:
            claim.values = {parameter.name: self._draw(claim.trial, parameter) for parameter in sweep.parameters}
        claim.trial.set_user_attr("values", redacted(claim.values))
        return claim

    def _sampler(self, place: int) -> optuna.samplers.BaseSampler:
        """Seeded by the trial's place, so that neither a restart nor the number of workers changes a draw."""
        if self._sweep.method == "bayes":
            return optuna.samplers.TPESampler(seed=place, n_startup_trials=5)
        return optuna.samplers.RandomSampler(place)

    def _draw(self, trial: optuna.Trial, parameter: Parameter) -> Any:
        if parameter.distribution in ("constant", "categorical"):
            choices = parameter.choices or []
            return choices[trial.suggest_categorical(parameter.name, range(len(choices)))]
        return parameter.quantile(trial.suggest_float(parameter.name, 0, 1))


def _open(storage: str) -> optuna.storages.BaseStorage:
    try:
        return optuna.storages.RDBStorage(storage) if "://" in storage else JournalStorage(JournalFileBackend(storage))
    except Exception as error:  # a driver's, the database's or the file's
        raise InputError(f"The sweep's storage {storage} can't be opened: {first_line(error)}") from error
