"""A sweep's parameters, with W&B's distributions."""

import math
from bisect import bisect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from statistics import NormalDist
from typing import Any

from prunelab.core.errors import InputError, nearest

_RANGE, _BELL = ("min", "max"), ("mu", "sigma")
_FIELDS = {
    "constant": ("value",),
    "categorical": ("values",),
    "categorical_w_probabilities": ("values", "probabilities"),
    "int_uniform": _RANGE,
    "inv_log_uniform": _RANGE,
    "inv_log_uniform_values": _RANGE,
    **dict.fromkeys(("uniform", "log_uniform", "log_uniform_values"), _RANGE),
    **dict.fromkeys(("q_uniform", "q_log_uniform", "q_log_uniform_values"), (*_RANGE, "q")),
    **dict.fromkeys(("normal", "log_normal"), _BELL),
    **dict.fromkeys(("q_normal", "q_log_normal"), (*_BELL, "q")),
}
_DEFAULTS = {"q": 1, "mu": 0, "sigma": 1}
_EDGE = 1e-12
MOST_GRID_VALUES = 10_000  # of one parameter


@dataclass(frozen=True)
class Parameter:
    name: str
    distribution: str
    spec: Mapping[str, Any]

    @property
    def choices(self) -> list[Any] | None:
        """Every value that it can take, if a grid can list them."""
        spec = self.spec
        if self.distribution in ("int_uniform", "q_uniform"):
            span = (spec["max"] - spec["min"]) / spec.get("q", 1)
            if not span < MOST_GRID_VALUES:
                raise InputError(
                    f"The sweep's {self.name} has over {MOST_GRID_VALUES:,} values, too many for a grid. "
                    "Narrow it, or use random."
                )
            steps = int(span + 1e-9)
            if self.distribution == "int_uniform":
                return list(range(spec["min"], spec["max"] + 1))
            return [round(spec["min"] + count * spec["q"], 12) for count in range(steps + 1)]
        return [spec["value"]] if "value" in spec else spec.get("values")

    def quantile(self, share: float) -> Any:
        """The value below which that share of the distribution lies. So a sampler need only draw from 0 to 1."""
        spec, share = self.spec, min(max(share, _EDGE), 1 - _EDGE)
        if self.distribution == "int_uniform":
            return spec["min"] + int(share * (spec["max"] - spec["min"] + 1))
        if "value" in spec or "values" in spec:
            values = self.choices or []
            weights = list(accumulate(spec.get("probabilities", [1] * len(values))))
            return values[bisect(weights, share * weights[-1])]
        if "mu" in spec:
            value = NormalDist(spec["mu"], spec["sigma"]).inv_cdf(share)
        else:
            low, high = (math.log(spec[end]) if self.distribution.endswith("_values") else spec[end] for end in _RANGE)
            value = low + share * (high - low)
        if "log" in self.distribution:
            value = math.exp(-value if self.distribution == "inv_log_uniform" else value)
        return _multiple(round(value / spec["q"]), spec["q"]) if "q" in spec else value


def read_parameters(specs: Any, prefix: str = "") -> Iterator[Parameter]:
    """Nested parameters get dotted names."""
    if not isinstance(specs, Mapping) or not specs:
        raise InputError(f"The sweep's {prefix}parameters must name some settings, such as model.learning_rate.")
    for key, spec in specs.items():
        name = f"{prefix}{key}"
        if not isinstance(spec, Mapping):
            raise InputError(f"The sweep's {name} is {spec!r}. Write it as value:, values:, or min: and max:.")
        if "parameters" in spec:
            yield from read_parameters(spec["parameters"], f"{name}.")
        else:
            yield _checked(name, dict(spec))


def _checked(name: str, spec: dict[str, Any]) -> Parameter:
    kind = spec.pop("distribution", None) or _implied(spec)
    if kind not in _FIELDS:
        raise InputError(
            f"The sweep's {name} has the distribution {kind}. The nearest are: {nearest(str(kind), _FIELDS)}."
        )
    fields = _FIELDS[kind]
    spec = {field: _DEFAULTS[field] for field in fields if field in _DEFAULTS} | spec
    if spec.keys() != set(fields):
        raise InputError(f"The sweep's {name} is {kind}, which takes {', '.join(fields)}, but has {', '.join(spec)}.")
    problem = _problem(kind, spec)
    if problem:
        raise InputError(f"The sweep's {name} can't be used: {problem}.")
    return Parameter(name, kind, spec)


def _implied(spec: Mapping[str, Any]) -> str:
    if "value" in spec:
        return "constant"
    if "values" in spec:
        return "categorical_w_probabilities" if "probabilities" in spec else "categorical"
    return "int_uniform" if all(isinstance(spec.get(end), int) for end in _RANGE) else "uniform"


def _problem(kind: str, spec: Mapping[str, Any]) -> str | None:
    if "value" in spec:
        return None
    if "values" in spec:
        if not isinstance(spec["values"], list) or not spec["values"]:
            return "values must be a list, such as [0.5, 0.7]"
        chances = spec.get("probabilities", [1 / len(spec["values"])] * len(spec["values"]))
        numbers = isinstance(chances, list) and all(isinstance(each, int | float) and each >= 0 for each in chances)
        fits = numbers and len(chances) == len(spec["values"]) and math.isclose(sum(chances), 1)
        return None if fits else "probabilities must be one for each value, and add up to 1"
    if not all(isinstance(value, int if kind == "int_uniform" else int | float) for value in spec.values()):
        return f"{' and '.join(spec)} must be {'whole ' * (kind == 'int_uniform')}numbers"
    if spec.get("min", 0) > spec.get("max", 0):
        return "min is above max"
    positive = [field for field in ("q", "sigma", "min" if kind.endswith("_values") else "") if field in spec]
    return next((f"{field} must be above 0" for field in positive if spec[field] <= 0), None)


def _multiple(count: int, step: float) -> float:
    return count * step if isinstance(step, int) else round(count * step, 12)
