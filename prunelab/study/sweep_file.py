"""W&B's sweep configuration, checked."""

import json
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice, product
from typing import Any

from prunelab.core.errors import InputError, nearest
from prunelab.core.secrets import redacted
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
        metric: Its name among a run's validation figures. A grid needs none.
        earlier: The parameters that a grid had before values were added, oldest first. Their points keep their numbers.
        halving: The validations after which the worse trials first stop, and the factor between such moments.
    """

    content: Mapping[str, Any]
    method: str
    metric: str | None
    maximises: bool
    parameters: list[Parameter]
    seeds: list[int | None]
    trials: int
    halving: tuple[int, int] | None
    command: list[str]
    earlier: Sequence[Mapping[str, Any]] = ()

    def grid_point(self, number: int) -> dict[str, Any]:
        """The parameters' values. The last parameter changes fastest."""
        indices = self._added_point(number) if self.earlier else self._plain_point(number)
        return {each.name: (each.choices or [])[index] for each, index in zip(self.parameters, indices, strict=True)}

    def _plain_point(self, number: int) -> list[int]:
        indices: list[int] = []
        for parameter in reversed(self.parameters):
            number, index = divmod(number, len(parameter.choices or ()))
            indices.insert(0, index)
        return indices

    def _added_point(self, number: int) -> list[int]:
        grids = [*map(self._indices_of, self.earlier), [list(range(len(p.choices or ()))) for p in self.parameters]]

        def new_in(place: int) -> Iterator[tuple[int, ...]]:
            before = [set(indices) for indices in grids[place - 1]]
            return (
                point for point in product(*grids[place]) if not place or not all(map(set.__contains__, before, point))
            )

        return list(next(islice(chain.from_iterable(map(new_in, range(len(grids)))), number, None)))

    def _indices_of(self, specs: Mapping[str, Any]) -> list[list[int]]:
        """Where each of an earlier grid's values is now. Raises ValueError if one is gone."""
        earlier = {parameter.name: _stored_choices(parameter) for parameter in read_parameters(specs)}
        return [list(map(_stored_choices(each).index, earlier[each.name])) for each in self.parameters]

    def extends(self, earlier: "Sweep") -> bool:
        """Whether it is that sweep with nothing but seeds, or a grid's values, added."""
        has_seeds = set(earlier.seeds) <= set(self.seeds) or earlier.seeds == [None]
        if not has_seeds or [each.name for each in self.parameters] != [each.name for each in earlier.parameters]:
            return False
        pairs = list(zip(earlier.parameters, self.parameters, strict=True))
        if self.method == "grid":
            return all(set(_stored_choices(old)) <= set(_stored_choices(new)) for old, new in pairs)
        return all(old.spec == redacted(new.spec) for old, new in pairs)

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
        target = self.content.get("metric", {}).get("target")
        return target is not None and (objective >= target if self.maximises else objective <= target)


def read_sweep(content: Mapping[str, Any], count: int | None) -> Sweep:
    _check_keys(content, "")
    method = content.get("method")
    if method not in ("grid", "random", "bayes"):
        raise InputError(f"The sweep's method is {method}, but it must be grid, random or bayes.")
    chooses = method != "grid" or "metric" in content or "early_terminate" in content
    metric, maximises = _objective(content.get("metric")) if chooses else (None, False)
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


def _stored_choices(parameter: Parameter) -> list[str]:
    """As a sweep's storage has them."""
    values = (redacted({parameter.name: value}) for value in parameter.choices or ())
    return [json.dumps(value, sort_keys=True, default=str) for value in values]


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
