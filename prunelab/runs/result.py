"""result.json: a run's figures. docs/runs.md describes each."""

import math
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, TypedDict, cast

from prunelab.core.files import read_versioned_json, write_json
from prunelab.core.notes import Notes, note
from prunelab.data.protocol import RunProtocol
from prunelab.export.checksums import Exports
from prunelab.pruning.report import LayerCount, StageReport
from prunelab.runs.identity import Identity
from prunelab.runs.migrations import DEFAULTS_VERSION, Rules, migrated_result, rules_of_run

FORMAT_VERSION = 1


Phase = Literal["check", "evaluate", "prune", "finetune", "export", "done"]
Figures = dict[str, float]
# Figures are flat in memory, as in tasks.<task>.<metric>, and nested in the file.
TASKS, DATASETS = "tasks.", "datasets."


class Sparsity(TypedDict, total=False):
    target: float
    achieved: float
    model: float
    unit: str
    rounded: float
    rounded_zeros: int


class MultiplyAdds(TypedDict, total=False):
    """For one sample, whose main input has the shape `input`. Zeros count like any other weight."""

    input: list[int]
    start: int
    final: int


class Origin(TypedDict, total=False):
    """The first, dense model.

    Attributes:
        name: For others to read, where `network` says how to open it here.
        files: The hash of a local model's config and tokenizer.
        rounded_zeros: How many of the pruned model's zeros come from quantising.
        inherited: Whether earlier runs lie between it and this one.
    """

    name: str
    network: str
    revision: str | None
    files: str | None
    parameters: int
    rounded_zeros: int
    inherited: bool


@dataclass
class RunResult:
    """What is None is left out of the file.

    Attributes:
        config_files: The names of those that the command was given.
        working_directory: What its relative paths were relative to, as it was and as seen from the run's folder.
        window_losses: For each test set, the summed loss and the tokens of each window, at the latest scoring.
            Those of the dense model are under dense/<name>.
    """

    format_version: int = FORMAT_VERSION
    status: Literal["running", "complete", "interrupted", "failed"] = "running"
    stage: Phase = "check"
    error: str | None = None
    sparsity: Sparsity = field(default_factory=Sparsity)
    metrics: dict[str, Figures] = field(default_factory=dict)
    stages: list[StageReport] = field(default_factory=list)
    seconds: Figures = field(
        default_factory=lambda: dict.fromkeys(("calibrate", "prune", "finetune", "evaluate", "export"), 0.0)
    )
    peak_memory_bytes: int = 0
    peak_device_memory_bytes: int | None = None
    protocol: RunProtocol = field(default_factory=RunProtocol)
    notes: Notes = field(default_factory=dict)
    identity: Identity = field(default_factory=dict)
    inputs: dict[str, str | None] = field(default_factory=dict)
    defaults_version: int = DEFAULTS_VERSION
    run_id: str | None = None
    origin: Origin | None = None
    start: dict[str, Any] | None = None
    earlier_stages: list[dict[str, Any]] | None = None
    environment: dict[str, Any] = field(default_factory=dict)
    wandb_id: str | None = None
    reused: list[str] | None = None
    layers: list[LayerCount] = field(default_factory=list)
    skipped: list[dict[str, str]] = field(default_factory=list)
    left_dense: Figures = field(default_factory=dict)
    trainable_parameters: int | None = None
    steps: int | None = None
    lottery: list[dict[str, Any]] | None = None
    shrinking: dict[str, Any] | None = None
    macs: MultiplyAdds | None = None
    continuations: dict[str, list[str]] | None = None
    budget: dict[str, Any] | None = None
    privacy: Figures | None = None
    repeatable: bool | None = None
    merge_drift: float | None = None
    export: Exports | None = None
    config_files: list[str] | None = None
    working_directory: list[str] | None = None
    window_losses: dict[str, dict[str, tuple[float, int]]] | None = None
    unknown: dict[str, Any] = field(default_factory=dict)  # keys that someone added to the file, kept as they are

    @classmethod
    def read(cls, path: Path) -> "RunResult":
        content = migrated_result(read_versioned_json(path, FORMAT_VERSION))
        result = cls(**{each.name: content.pop(each.name) for each in fields(cls) if each.name in content})
        result.unknown, result.layers = content, [LayerCount(**cast(Any, layer)) for layer in result.layers]
        result.stages = [StageReport(**cast(Any, stage)) for stage in result.stages]
        for figures in [*result.metrics.values(), *(stage.metrics for stage in result.stages)]:
            for group in (DATASETS, TASKS):
                for name, own in cast(Any, figures.pop(group[:-1], {})).items():
                    figures.update({f"{group}{name}.{metric}": value for metric, value in own.items()})
            figures.update({name: math.nan for name, value in figures.items() if value is None})
        return result

    def write(self, path: Path) -> None:
        content = {key: value for key, value in asdict(self).items() if value is not None or key == "error"}
        unknown = content.pop("unknown")
        for figures in [*content["metrics"].values(), *(stage["metrics"] for stage in content["stages"])]:
            for key in [key for key in figures if key.startswith((DATASETS, TASKS))]:
                group, name, metric = metric_parts(key)
                figures.setdefault(group, {}).setdefault(name, {})[metric] = figures.pop(key)
        write_json(path, content | unknown, self.is_private)

    @property
    def lineage(self) -> list[dict[str, Any]]:
        """The stages that made its model, in this run and in those before."""
        return [*(self.earlier_stages or ()), *(stage.for_export() for stage in self.stages)]

    @property
    def headline(self) -> list[str]:
        """The metrics to show first."""
        return headline_metrics(self.metrics.get("final", {}), self.protocol.get("cuts_vocabulary", False))

    @property
    def rules(self) -> Rules:
        return rules_of_run(self.defaults_version)

    @property
    def starts_pruned(self) -> bool:
        """Whether an earlier run has pruned the model that this one begins with."""
        return bool(self.origin and self.origin.get("inherited"))

    @property
    def is_private(self) -> bool:
        """Its figures come from private data, and have had no noise."""
        return "model.privacy" in self.identity

    @property
    def complete(self) -> bool:
        return self.status == "complete"

    def mark_unrepeatable(self, reason: str) -> None:
        self.repeatable = False
        note(f"The same config won't give the same weights, as {reason}")


def macs_text(macs: MultiplyAdds) -> str:
    start, final = macs["start"], macs["final"]
    share = f", which is {final / start:.1%} of {start:,}" if final != start and start else ""
    return f"{final:,} for an input of {' by '.join(map(str, macs['input'])) or 'one sample'}{share}"


def lower_is_better(metric: str) -> bool:
    return metric.rpartition(".")[2].endswith(("loss", "perplexity", "kl_divergence", "wer", "bits_per_byte"))


def metric_parts(metric: str) -> tuple[str, str, str]:
    """Such as datasets, c4 and perplexity. The first two are empty for the test split's own."""
    if not metric.startswith((DATASETS, TASKS)):
        return "", "", metric
    group, _, rest = metric.partition(".")
    name, _, own = rest.rpartition(".")
    return group, name, own


def is_count(metric: str) -> bool:
    return metric_parts(metric)[2] == "count"


def metric_title(metric: str) -> str:
    if metric.startswith((DATASETS, TASKS)):
        return " ".join(metric_parts(metric)[1:])
    titles = {"kl_divergence": "KL divergence", "bleu": "BLEU", "chrf": "chrF", "wer": "Word error rate"}
    titles["ndcg_at_10"] = "nDCG at 10"
    return titles.get(metric, "Bits a byte" if metric == "bits_per_byte" else metric.capitalize())


def shown_metrics(figures: Figures) -> list[str]:
    """A standard error is shown beside its figure, by `figure_text`."""
    return [name for name in figures if not is_count(name) and "_stderr" not in name]


def headline_metrics(figures: Figures, by_bytes: bool = False) -> list[str]:
    """Without the losses, unless there is nothing else. `by_bytes` is for models of several vocabularies."""
    shown = shown_metrics(figures)
    left_out = ("loss", "perplexity" if by_bytes else "bits_per_byte")
    return [name for name in shown if name.startswith(TASKS) or metric_parts(name)[2] not in left_out] or shown


def figure_text(figures: Figures, metric: str, digits: int) -> str:
    name, comma, answer_filter = metric.partition(",")
    error = figures.get(f"{name}_stderr{comma}{answer_filter}")
    return f"{figures[metric]:.{digits}f}" + ("" if error is None else f" ± {error:.{digits}f}")
