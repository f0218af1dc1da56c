"""A finished run, as a table sees it: its settings as text, and its figures."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath
from typing import Any

from prunelab.runs.result import RunResult, metric_parts
from prunelab.study.comparison import DENSE_CONTROL, is_compressed, settings_of, without_library
from prunelab.study.protocols import protocol_of_metric

COSTS = {"seconds": "Seconds", "peak_memory": "Peak GB"}
_NEAR = 0.02
_CLASS_PATH = re.compile(r"(\w+\.)+(?=[A-Z]\w*$)")


@dataclass(frozen=True, eq=False)
class Entry:
    """`config` is the run's whole config, which has the defaults too."""

    result: RunResult
    config: Mapping[str, Any]

    @cached_property
    def given(self) -> dict[str, Any]:
        """The settings that aren't defaults, and the hashes of the inputs."""
        given = dict(settings_of(self.result))
        prunes = [index for index, stage in enumerate(self.result.stages) if stage.name == "Prune"]
        if prunes and "stages.0" in self.result.identity:  # its last Prune stands for the section
            given.pop(f"stages.{prunes[-1]}.method", None)  # which is in the list's title
            for name in ("sparsity", "pattern"):
                if f"stages.{prunes[-1]}.{name}" in given:
                    given[f"pruning.{name}"] = given.pop(f"stages.{prunes[-1]}.{name}")
        return given

    @cached_property
    def settings(self) -> dict[str, Any]:
        return dict(_flattened(self.config, "")) | self.given

    @property
    def seed(self) -> Any:
        return self.result.identity.get("seed_everything", 0)

    @property
    def _only_searches(self) -> bool:
        """Then `pruning.method` had no part in it."""
        stages = {stage.name: stage for stage in self.result.stages}
        return "Shrink" in stages and "Prune" not in stages and "method" not in stages["Shrink"].settings

    @property
    def missed_size(self) -> str:
        """What it reached, if whole units left it far from what was asked."""
        sparsity, asked = self.result.sparsity, self.given.get("shrink.parameters")
        kept = (self.result.shrinking or {}).get("parameters")
        if asked and kept and abs(kept - asked) > _NEAR:
            return f"{kept:.0%} kept"
        is_far = sparsity["unit"] != "parameters" and abs(sparsity["achieved"] - sparsity["target"]) > _NEAR
        return f"at {sparsity['achieved']:.0%}" if is_far and not self.result.lottery else ""

    def text(self, key: str, *, with_pattern: bool = True) -> str:
        value, pattern = self.settings.get(key), self.settings.get("pruning.pattern", "unstructured")
        if key == "pruning.method" and not is_compressed(self.result):
            return DENSE_CONTROL
        if key == "pruning.method" and "shrink" in self.given and self._only_searches:
            return "Shrink"
        if re.fullmatch(r"stages\.\d+\.sparsity", key) and isinstance(value, float):
            return f"{100 * value:.4g}%"
        if key == "pruning.sparsity":
            return self._size(value, pattern if with_pattern else "unstructured")
        if isinstance(value, str):
            return without_library(value)
        return f"{value:.6g}" if isinstance(value, float) else "none" if value is None else json.dumps(value)

    def _size(self, sparsity: float | None, pattern: str) -> str:
        kept = self.given.get("shrink.parameters")
        parts = [f"{100 * kept:.4g}% kept"] if kept else []
        if re.fullmatch(r"\d+:\d+", pattern):
            parts.append(pattern)
        elif sparsity is not None:
            parts.append(f"{100 * sparsity:.4g}%" + f" {pattern}" * (pattern != "unstructured"))
        return ", ".join(parts) or "none"

    def figure(self, metric: str, model: str = "final") -> float | None:
        if metric not in COSTS:
            return self.result.metrics.get(model, {}).get(metric)
        if model != "final" or any(stage.reused for stage in self.result.stages):  # another run paid for those
            return None
        if metric == "seconds":
            return sum(stage.seconds for stage in self.result.stages)
        return (self.result.peak_device_memory_bytes or self.result.peak_memory_bytes) / 1e9

    def protocol(self, metric: str) -> tuple[str, str]:
        """Exactly, and in words."""
        if metric not in COSTS:
            return protocol_of_metric(self.result, metric)
        hardware = self.result.environment.get("hardware", {})
        on_cpu = hardware.get("device") == "cpu"
        machine = f"{hardware.get('cpu')}, threads: {hardware.get('threads')}" if on_cpu else hardware.get("device")
        return str(machine), str(machine)

    def usual_metrics(self) -> list[str]:
        """One for each test set and task."""
        by_source: dict[tuple[str, str], list[str]] = {}
        for metric in self.result.headline:
            by_source.setdefault(metric_parts(metric)[:2], []).append(metric)
        return [
            next((name for wanted in (".acc_norm", ".acc") for name in names if name.endswith(wanted)), names[0])
            for names in by_source.values()
        ]

    def source_of(self, metric: str) -> str:
        """What a figure was measured on, in a word."""
        source = self.settings.get("data.test.path") or self.settings.get("data.test")
        return metric_parts(metric)[1] or (
            PurePath(source).name.partition(".")[0] if isinstance(source, str) else "test"
        )

    def windows(self, metric: str, model: str = "final") -> dict[str, tuple[float, int]] | None:
        """The final or the dense model's loss and tokens in each window, if the metric follows from them."""
        group, name, own = metric_parts(metric)
        windows = (self.result.window_losses or {}).get(
            "dense/" * (model == "dense") + (f"{group}.{name}" if group else "test")
        )
        if own not in ("loss", "perplexity") or not windows:
            return None
        mean = sum(loss for loss, _ in windows.values()) / sum(tokens for _, tokens in windows.values())
        is_its_own = abs(mean - self.result.metrics[model][metric.removesuffix(own) + "loss"]) <= 1e-5 * abs(mean)
        return windows if is_its_own else None


def without_modules(texts: set[str]) -> dict[str, str]:
    """A user's class goes by its own name, unless another has that too."""
    short = {text: _CLASS_PATH.sub("", text) if _CLASS_PATH.match(text) else text for text in texts}
    return {text: name if list(short.values()).count(name) == 1 else text for text, name in short.items()}


def _flattened(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and any(isinstance(item, Mapping) for item in value):
        value = dict(enumerate(value))
    if not isinstance(value, Mapping):
        yield key, value
        return
    for name, item in value.items():
        is_part = name in ("class_path", "init_args", "dict_kwargs")
        yield from _flattened(item, key if is_part else f"{key}.{name}".lstrip("."))
