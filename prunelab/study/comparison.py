"""Group runs by their settings and by how they were scored."""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, Literal

from prunelab.core.errors import InputError
from prunelab.core.notes import note
from prunelab.runs.result import RunResult, is_count, lower_is_better
from prunelab.study.protocols import (
    BY_TOKEN,
    before_the_cut,
    describe_protocol,
    protocol_of,
    protocol_of_metric,
    vocabulary_of,
)

STAGES = ("dense", "start", "shrunk", "pruned", "final", "validation")
DENSE_CONTROL = "dense control"  # in place of the method of a run that pruned nothing
# A run's identity leaves out defaults, and these are worth a name in a table.
_USUAL = {"pruning.method": "Magnitude", "pruning.pattern": "unstructured", "pruning.allocation": "Uniform"}
_USUAL |= {"model.finetune": "Full", "model.learning_rate": "0.0001", "label": ""}
_UNSET = ("default", "")


@dataclass(frozen=True)
class Spread:
    """Over seeds. One run has no standard deviation."""

    mean: float
    deviation: float | None

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        return cls(fmean(values), stdev(values) if len(values) > 1 else None)

    def text(self, digits: int) -> str:
        return f"{self.mean:.{digits}f}" + ("" if self.deviation is None else f" ± {self.deviation:.{digits}f}")


@dataclass(frozen=True, eq=False)
class Row:
    """Runs that differ only in their seed.

    Attributes:
        settings: The method, and those that tell the runs from the table's other rows, under short names.
        given: All that differ from the defaults, under their whole keys.
    """

    settings: dict[str, str]
    runs: int
    sparsity: float
    figures: dict[str, Spread]
    given: dict[str, Any] = field(default_factory=dict)

    @property
    def is_dense_control(self) -> bool:
        return self.settings.get("method") == DENSE_CONTROL

    def describe(self, without: Sequence[str] = (), bare: Sequence[str] = ()) -> str:
        named = {key: value for key, value in self.settings.items() if key not in without and value not in _UNSET}
        return ", ".join(value if key in bare else f"{key}={value}" for key, value in named.items())


@dataclass(frozen=True)
class Comparison:
    """Runs that were scored alike.

    Attributes:
        protocol: What they were scored on, with the data's hashes. `description` says it for a reader.
        unit: What their sparsity is a share of.
        pretrained: False if any network was built from a class, so that its dense figure is from before any training.
    """

    protocol: str
    metric: str
    unit: str
    rows: list[Row]
    description: str = ""
    pretrained: bool = True

    @cached_property
    def stages(self) -> list[str]:
        return [stage for stage in STAGES if all(stage in row.figures for row in self.rows)]

    @property
    def judged_on(self) -> str:
        return "validation" if "validation" in self.stages else "final"

    @cached_property
    def front(self) -> list[Row]:
        """The rows that no other matches in both sparsity and quality while beating it in one."""
        sign = -1 if lower_is_better(self.metric) else 1
        points = [(round(row.sparsity, 4), sign * row.figures[self.judged_on].mean) for row in self.rows]
        unbeaten, best = set(), -math.inf
        for sparsity, quality in sorted(points, reverse=True):
            if quality > best:
                unbeaten.add((sparsity, best := quality))
        return [row for row, point in zip(self.rows, points, strict=True) if point in unbeaten]


def stage_title(stage: str, pretrained: bool) -> str:
    return "Initial" if stage == "dense" and not pretrained else stage.capitalize()


def is_pretrained(result: RunResult) -> bool:
    return "model.network" in result.inputs  # which has the revision of a named model


def setting(settings: Mapping[str, Any], key: str) -> str:
    """As a table shows it."""
    value = settings.get(key, _USUAL.get(key, "default"))
    return f"{value:.4g}" if isinstance(value, float) else without_library(str(value))


def without_library(name: str) -> str:
    return re.sub(r"^(prunelab|torch)\.(\w+\.)*", "", name)


def find_runs(paths: Sequence[Path], labels: Sequence[str] = ()) -> dict[Path, RunResult]:
    """By their folders. Each path is a run, or a folder with runs in it. Whatever is left out is warned of."""
    files: dict[Path, tuple[Path, str]] = {}
    for path, label in zip(paths, labels or [""] * len(paths), strict=True):
        found = sorted(path.rglob("result.json")) if path.is_dir() else []
        if not found:
            raise InputError(f"{path} holds no run. Name the output_dir of a fit or of a sweep.")
        files |= {file.resolve(): (file, label) for file in found}
    results, seen = {}, set()
    for file, label in files.values():
        result = RunResult.read(file)
        same = json.dumps([result.identity, result.inputs], sort_keys=True)
        if not result.complete or "final" not in result.metrics:
            _leave_out(file, f"it is {result.status}" if not result.complete else "it wasn't evaluated")
        elif not all(math.isfinite(value) for figures in result.metrics.values() for value in figures.values()):
            _leave_out(file, "some of its figures are NaN or infinite")
        elif same in seen:
            _leave_out(file, "it repeats another run, seed and all")
        else:
            seen.add(same)
            results[file.parent] = replace(result, identity=result.identity | {"label": label}) if label else result
    if not results:
        raise InputError("None of those runs is complete and evaluated, so there is nothing to compare.")
    return results


def compare(results: Iterable[RunResult], metric: str | None = None) -> list[Comparison]:
    results, by_protocol = list(results), defaultdict[str, list[RunResult]](list)
    by_text = any(map(_cuts_vocabulary, results)) and not (metric or "").endswith(BY_TOKEN)
    for result in results:
        protocol = protocol_of(before_the_cut(result) if by_text else result) + vocabulary_of(result, metric or "")
        by_protocol[protocol] += trainings_of(result)
    comparisons = [_comparison(protocol, group, metric) for protocol, group in by_protocol.items()]
    alike = Counter(each.description for each in comparisons)
    return [
        replace(each, description=f"{each.description}; variant {number} of the data or its tokens")
        if alike[each.description] > 1
        else each
        for number, each in enumerate(comparisons, start=1)
    ]


def _cuts_vocabulary(result: RunResult) -> bool:
    return result.protocol.get("cuts_vocabulary", False)


def _leave_out(file: Path, reason: str) -> None:
    note(f"{file.parent} is left out: {reason}.")


def _comparison(protocol: str, results: Sequence[RunResult], metric: str | None) -> Comparison:
    shared = [name for name in results[0].metrics["final"] if all(name in r.metrics["final"] for r in results)]
    shared = [name for name in shared if not is_count(name)]
    is_cut = any(map(_cuts_vocabulary, results))
    metric = metric or next((name for name in shared if name not in (BY_TOKEN if is_cut else ["loss"])), "loss")
    stages = ("final", "validation") if is_cut and metric.endswith(BY_TOKEN) else STAGES
    if metric not in shared:
        raise InputError(f"--metric is {metric}, but these runs have only {', '.join(shared)}.")
    groups: dict[str, list[RunResult]] = defaultdict(list)
    for result in results:
        groups[json.dumps(dict(settings_of(result)), sort_keys=True)].append(result)
    settings = [json.loads(key) for key in groups]
    present = {key for each in settings for key in each}
    keys = sorted(key for key in present if any(each.get(key) != settings[0].get(key) for each in settings))
    for content in [key for key in keys if key.startswith("content of ")]:  # it adds nothing where the names differ
        named = content.removeprefix("content of ")
        owner = named.removesuffix(".code") if named.endswith(".code") else named.partition(".")[0]
        is_partly_known = any(content not in each for each in settings)
        if (
            any(key == owner or (key.startswith(owner) and not named.endswith(".code")) for key in keys)
            or is_partly_known
        ):
            keys.remove(content)
    keys = list(dict.fromkeys(["label"] * ("label" in present) + ["pruning.method", *keys]))
    share, unit = _common_share(results)
    rows = [
        Row(
            _row_settings(each, keys, dense=not any(is_compressed(result) for result in group)),
            len(group),
            fmean(result.sparsity[share] for result in group),
            {
                stage: Spread.of([result.metrics[stage][metric] for result in group])
                for stage in stages
                if all(metric in result.metrics.get(stage, {}) for result in group)
            },
            each,
        )
        for each, group in zip(settings, groups.values(), strict=True)
    ]
    rows.sort(key=lambda row: round(row.sparsity, 4))
    description = protocol_of_metric(results[0], metric)[1] if is_cut else describe_protocol(results[0])
    return Comparison(protocol, metric, unit, rows, description, all(map(is_pretrained, results)))


def is_compressed(result: RunResult) -> bool:
    has_other_stages = "stages.0" in result.identity and result.origin is not None
    is_smaller = any(stage.name in ("Shrink", "Quantize") for stage in result.stages)
    return bool(result.sparsity["achieved"] or result.starts_pruned or has_other_stages or is_smaller)


def _row_settings(settings: dict[str, Any], keys: Sequence[str], dense: bool) -> dict[str, str]:
    shown = {key: "" if dense and key.startswith("pruning.") else setting(settings, key) for key in keys}
    shown |= {"pruning.method": DENSE_CONTROL} if dense else {}
    return {"method" if key == "pruning.method" else short_key(key, keys): value for key, value in shown.items()}


def _common_share(results: Sequence[RunResult]) -> tuple[Literal["achieved", "model"], str]:
    """Half of some layers isn't half of others, so then sparsity is counted over all parameters."""
    units = {result.sparsity["unit"] for result in results}
    totals = {(r.identity.get("model.network"), sum(layer.size for layer in r.layers)) for r in results}
    alike = len(units) == 1 and len(totals) == len(dict(totals)) and not any(r.starts_pruned for r in results)
    return ("achieved", units.pop()) if alike else ("model", "parameters")


def trainings_of(result: RunResult) -> list[RunResult]:
    """A lottery's tickets and controls, each as a run of its own."""
    scored, sparsity = [each for each in result.lottery or () if "test" in each], result.sparsity
    of_model = sparsity["model"] / (sparsity["achieved"] or 1)
    return [
        replace(
            result,
            identity=result.identity | {"training": each["kind"], "pruning.sparsity": round(each["sparsity"], 4)},
            sparsity=sparsity | {"achieved": each["sparsity"], "model": each["sparsity"] * of_model},
            metrics={"final": each["test"], "validation": each["validation"]},
        )
        for each in scored
    ] or [result]


def settings_of(result: RunResult) -> Iterator[tuple[str, Any]]:
    """A list of stages takes the place of the method, and its arguments are settings like any other."""
    if "stages.0" in result.identity:
        result = replace(result, identity=_with_stages_as_method(result))
    elif result.shrinking and result.stages and all(stage.name != "Prune" for stage in result.stages):
        result = replace(result, identity={"pruning.method": "Shrink"} | result.identity)
    yield from ((key, value) for key, value in result.identity.items() if key != "seed_everything")
    yield from ((f"content of {key}", value[-8:]) for key, value in result.inputs.items() if value)


def _with_stages_as_method(result: RunResult) -> dict[str, Any]:
    names = [
        " ".join(filter(None, [each.name, each.settings.get("method", "").partition("(")[0]])) for each in result.stages
    ]
    others = {key: value for key, value in result.identity.items() if not re.fullmatch(r"stages\.\d+", key)}
    return others | {"pruning.method": " > ".join(names)}


def short_key(key: str, keys: Sequence[str]) -> str:
    last = key.rpartition(".")[2]
    return last if " " not in key and sum(other.rpartition(".")[2] == last for other in keys) == 1 else key
