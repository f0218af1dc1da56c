"""What a run was scored on: exactly, to tell which runs compare, and in words, for a caption."""

import json
from dataclasses import replace
from pathlib import PurePath
from typing import Any, cast

from prunelab.runs.migrations import rules_of_data
from prunelab.runs.result import RunResult, metric_parts

BY_TOKEN = ("loss", "perplexity")  # these don't compare across vocabularies
WINDOW_RULES = {"bos": "Each window opened by BOS", "drop_last_window": "Short last window dropped"}


def protocol_of(result: RunResult) -> str:
    protocol = result.protocol
    hashes = protocol.get("data_hashes", {})
    own_data = json.dumps({key: value for key, value in result.identity.items() if key.startswith("data")})
    parts = [
        f"{split}: {amount} of "
        + (hashes.get(split, "")[:8] or (f"a cut of {hashes['train'][:8]}" if "train" in hashes else own_data))
        for split, amount in _amounts(result).items()
    ]
    parts += _rules(result)
    if "examples" in protocol and protocol.get("max_samples") and not rules_of_data(protocol).spreads_samples:
        parts.append("the first examples, not a sample of all")
    parts += [
        f"code {value[:8]}" for key, value in result.inputs.items() if key in ("data.code", "model.task.code") and value
    ]
    parts += [f"{name} version {task['version']}" for name, task in protocol.get("tasks", {}).items()]
    parts += [f"the test split has {protocol['tokens']['test']:,} tokens"] if "tokens" in protocol else []
    return "; ".join(parts + _task(result))


def vocabulary_of(result: RunResult, metric: str) -> str:
    """For a figure by token, what tells a cut vocabulary from another, in which a text may be as long."""
    is_cut = result.protocol.get("cuts_vocabulary") and metric.endswith(BY_TOKEN)
    return f"; a cut vocabulary, in {result.stages[-1].parameters} parameters" if is_cut else ""


def before_the_cut(result: RunResult) -> RunResult:
    """For its protocol, which is then the same for runs that scored the same text with any part of a vocabulary."""
    counts = {"final": result.metrics.get("start") or result.metrics.get("dense") or result.metrics["final"]}
    if "validation" in result.metrics:
        sizes = result.protocol.get("tokens") or result.protocol.get("examples") or {}
        counts["validation"] = {"count": sizes.get("validation", 0)}
    return replace(result, metrics=counts)


def describe_protocol(result: RunResult) -> str:
    parts = [f"{split} on {amount} of {_data_name(result, split)}" for split, amount in _amounts(result).items()]
    return "; ".join(parts + _rules(result) + _task(result))


def protocol_of_metric(result: RunResult, metric: str) -> tuple[str, str]:
    """Of one test figure alone: exactly, and in words."""
    group, name, _ = metric_parts(metric)
    if group == "tasks":
        tasks = result.protocol.get("tasks", {})
        samples, shots = result.identity.get("evaluate.task_samples"), tasks.get(name, {}).get("shots", 0)
        exact = [tasks.get(name, tasks), samples, result.inputs.get("evaluate.task_path.files")]
        return json.dumps(exact), f"{shots} shots" + (f", first {samples:,} examples" if samples else "")
    protocol: Any = {key: value for key, value in result.protocol.items() if key != "tasks"}
    identity = {key: value for key, value in result.identity.items() if key != "evaluate.task_samples"}
    # The same text is scored whatever the vocabulary, and the dense model's tokens say how much that is.
    figures = result.metrics.get("dense" if metric.endswith("bits_per_byte") else "final") or result.metrics["final"]
    if group == "datasets":  # it is scored as the test split is
        own = protocol["datasets"][name]
        protocol |= {size: {"test": own[size]} for size in ("tokens", "examples") if size in own}
        protocol["data_hashes"], identity["data.test"] = {"test": own["hash"]}, own["source"]
        figures = figures | {"count": figures[f"datasets.{name}.count"]}
    alone = replace(result, protocol=protocol, identity=identity, metrics={"final": figures})
    vocabulary = vocabulary_of(result, metric)
    return protocol_of(alone) + vocabulary, describe_protocol(alone) + vocabulary


def _amounts(result: RunResult) -> dict[str, str]:
    unit, stages = (
        "tokens"
        if "tokens" in result.protocol or ("examples" in result.protocol and "perplexity" in result.metrics["final"])
        else "examples",
        {"test": "final", "validation": "validation"},
    )
    return {
        split: f"{result.metrics[stage]['count']:,} {unit}"
        for split, stage in stages.items()
        if stage in result.metrics
    }


def _rules(result: RunResult) -> list[str]:
    protocol = cast(dict[str, Any], result.protocol)
    sizes = [f"{key} {protocol[key]}" for key in ("window", "stride", "image_size") if protocol.get(key)]
    return sizes + [title.lower() for key, title in WINDOW_RULES.items() if protocol.get(key)]


def _task(result: RunResult) -> list[str]:
    titles = {"model.task": "task {}", "evaluate.task_samples": "zero-shot tasks on their first {} examples"}
    parts = [title.format(result.identity[key]) for key, title in titles.items() if result.identity.get(key)]
    tasks = result.protocol.get("tasks", {}).items()
    return parts + [f"{name} with {task['shots']} shots" for name, task in tasks if task["shots"]]


def _data_name(result: RunResult, split: str) -> str:
    identity = result.identity
    source = identity.get(f"data.{split}") or identity.get("data.train")
    if source is None:
        return str(identity.get("data", "the data")).rpartition(".")[2]
    return PurePath(str(source.get("path", "the data") if isinstance(source, dict) else source)).name
