"""W&B's sweep configuration, checked."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from prunelab.core.errors import InputError, nearest
from prunelab.runs.result import lower_is_better
from prunelab.study.parameters import Parameter, read_parameters

_KEYS = {
    "": "method metric parameters command program early_terminate run_cap name description project entity",
    "metric.": "name goal target",
    "early_terminate.": "type min_iter max_iter s eta",
}
_ARGS = ("${args}", "${args_no_equals}")
_SEED = "seed_everything"


@dataclass(frozen=True)
class Sweep:
    """A trial is one point, run once with each seed.

    Attributes:
        metric: Its name among a run's validation figures.
        halving: The validations after which the worse trials first stop, and the factor between such moments.
    """

    content: Mapping[str, Any]
    method: str
    metric: str
    maximises: bool
    parameters: list[Parameter]
    seeds: list[int | None]
    trials: int
    halving: tuple[int, int] | None
    command: list[str]

    def grid_point(self, number: int) -> dict[str, int]:
        """The index of each parameter's value. The last parameter changes fastest."""
        indices = {}
        for parameter in reversed(self.parameters):
            number, indices[parameter.name] = divmod(number, len(parameter.choices or ()))
        return indices

    def flags(self, values: Mapping[str, Any], seed: int | None) -> list[str]:
        """Spelled as `wandb agent` spells them. Sorted, a class comes before its arguments."""
        own = [f"--{name}={value}" for name, value in sorted(values.items())]
        own += [] if seed is None else [f"--{_SEED}={seed}"]
        return [flag for part in self.command for flag in (own if part in _ARGS else [part])]

    def with_flags(self, extra: Sequence[str]) -> "Sweep":
        """They override the command's own, and the parameters override them."""
        place = next(index for index, part in enumerate(self.command) if part in _ARGS)
        return replace(self, command=[*self.command[:place], *extra, *self.command[place:]])

    def is_met_by(self, objective: float) -> bool:
        target = self.content["metric"].get("target")
        return target is not None and (objective >= target if self.maximises else objective <= target)


def read_sweep(content: Mapping[str, Any], count: int | None) -> Sweep:
    _check_keys(content, "")
    method = content.get("method")
    if method not in ("grid", "random", "bayes"):
        raise InputError(f"The sweep's method is {method}, but it must be grid, random or bayes.")
    metric, maximises = _objective(content.get("metric"))
    parameters = {parameter.name: parameter for parameter in read_parameters(content.get("parameters"))}
    if "output_dir" in parameters:
        raise InputError("The sweep has output_dir among its parameters, but each trial gets a folder of its own.")
    listed = _SEED in parameters and parameters[_SEED].distribution == "categorical"
    seeds = list(dict.fromkeys(parameters.pop(_SEED).spec["values"])) if listed else [None]
    trials = content.get("run_cap") if count is None else count
    if trials is not None and (not isinstance(trials, int) or trials < 1):
        raise InputError(f"The sweep's run_cap or --count is {trials}, but it must be a whole number from 1.")
    if method == "grid":
        endless = [name for name, parameter in parameters.items() if parameter.choices is None]
        if endless:
            raise InputError(f"The sweep is a grid, but {endless[0]} is continuous. List its values, or use random.")
        size = math.prod(len(parameter.choices or ()) for parameter in parameters.values())
        trials = min(size, trials or size)
    if trials is None:
        raise InputError(f"A {method} sweep never ends by itself. Give it a run_cap, or pass --count.")
    halving, command = _halving(content.get("early_terminate")), _fit_flags(content.get("command"))
    return Sweep(content, method, metric, maximises, list(parameters.values()), seeds, trials, halving, command)


def _check_keys(section: Any, prefix: str) -> None:
    known = _KEYS[prefix].split()
    if not isinstance(section, Mapping):
        raise InputError(f"The sweep needs {prefix.rstrip('.')}, with the keys {', '.join(known)}.")
    for key in section.keys() - set(known):
        raise InputError(
            f"The sweep has {prefix}{key}, which isn't supported. The nearest: {nearest(str(key), known)}."
        )


def _objective(metric: Any) -> tuple[str, bool]:
    _check_keys(metric, "metric.")
    split, _, name = str(metric.get("name")).partition("/")
    if split != "validation" or not name:
        kind = "is measured on the test split" if split in ("dense", "pruned", "final", "test") else "can't be used"
        raise InputError(
            f"The sweep's metric {metric.get('name')} {kind}, and trials are chosen on validation data. "
            "Use validation/loss, validation/perplexity or validation/accuracy."
        )
    goal = metric.get("goal", "minimize")
    if goal not in ("minimize", "maximize"):
        raise InputError(f"The sweep's metric.goal is {goal}, but it must be minimize or maximize.")
    rises = name.rpartition(".")[2] in ("accuracy", "f1", "bleu", "chrf", "acc", "acc_norm")
    if (rises or lower_is_better(name)) and (goal == "maximize") != rises:
        raise InputError(f"The sweep would {goal} the {name}, and so choose the worst trial. Set metric.goal.")
    if not isinstance(metric.get("target", 0), int | float):
        raise InputError(f"The sweep's metric.target is {metric['target']}, but it must be a number.")
    return name, goal == "maximize"


def _halving(spec: Any) -> tuple[int, int] | None:
    if spec is None:
        return None
    _check_keys(spec, "early_terminate.")
    numbers = {"eta": 3} | {key: value for key, value in spec.items() if key != "type"}
    whole = all(isinstance(value, int) and value >= 1 for value in numbers.values()) and numbers["eta"] > 1
    if (
        spec.get("type") != "hyperband"
        or not whole
        or numbers.keys() - {"eta"} not in ({"min_iter"}, {"max_iter", "s"})
    ):
        raise InputError(
            "The sweep's early_terminate needs type: hyperband, and either min_iter, or max_iter and s. "
            "Those are whole numbers from 1, and eta is from 2."
        )
    return numbers.get("min_iter") or max(1, numbers["max_iter"] // numbers["eta"] ** numbers["s"]), numbers["eta"]


def _fit_flags(command: Any) -> list[str]:
    parts = [str(part) for part in command] if isinstance(command, list) else []
    if "fit" not in parts or not set(_ARGS) & set(parts):
        raise InputError(
            "The sweep's command must run prunelab fit with ${args}, as in: "
            'command: [prunelab, fit, --config, run.yaml, "${args}"]'
        )
    flags = parts[parts.index("fit") + 1 :]
    return [re.sub(r"\$\{envvar:(\w+)\}", lambda match: os.environ.get(match[1], match[1]), flag) for flag in flags]
