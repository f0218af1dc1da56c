"""What earlier releases stored, turned into today's form as it is read. No other code knows their formats.

This imports nothing of prunelab's, so that every package may use it.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

DEFAULTS_VERSION = 3
DATA_VERSION = 2  # of the rules by which data is read, divided and sampled
DEFAULTS_VARIABLE = "PRUNELAB_DEFAULTS"  # by which a sweep tells its runs which version it began with
_FIRST_RATE = 1e-4  # version 1 had it for every method of fine-tuning
_FIRST_MODULES = re.compile(r"^prunelab\.(networks|tasks\.\w+)\.(?=[A-Z]\w*$)")
_SEQUENCE_LENGTHS = {"TextClassificationData": 128, "ChatData": 512, "Seq2SeqData": 256, "TokenClassificationData": 256}


@dataclass(frozen=True)
class Rules:
    """A run keeps the rules that it began with, so that it resumes to the same weights and figures. New runs have all.

    Attributes:
        keeps_splits_apart: Held-out data is left out of the other splits.
        spreads_samples: `evaluate.max_samples` takes examples from the whole split, and not the first ones.
        reads_whole_rows: Chat fields, class names, second texts, raw references and images' metadata count.
        splits_folders: A test file among a folder's documents is its test split.
        records_origin: The first dense model is in the result, and an earlier run's grid is kept.
        refuses_random_heads: No stage goes by the predictions of an untrained head.
    """

    keeps_splits_apart: bool
    spreads_samples: bool
    reads_whole_rows: bool
    splits_folders: bool
    records_origin: bool
    refuses_random_heads: bool


def rules_of_data(protocol: Mapping[str, Any]) -> Rules:
    return Rules(*[protocol.get("data_version", DATA_VERSION) == DATA_VERSION] * 6)


def rules_of_run(defaults_version: int) -> Rules:
    return Rules(*[defaults_version == DEFAULTS_VERSION] * 6)


def earlier_run(result_under: Callable[[int], Any]) -> Any:
    """The run that a config stood for in an earlier release. `result_under` looks where a version would have put it."""
    results = ((version, result_under(version)) for version in (2, 1))
    return next((result for version, result in results if result and result.defaults_version == version), None)


def defaults_of_sweep(stored: Mapping[str, Any], folder: Path) -> int:
    """Their version, from what a sweep's storage has. Versions 1 and 2 recorded it only in the trials' results."""
    if "format_version" not in stored:
        return DEFAULTS_VERSION
    results = (json.loads(file.read_bytes()) for file in sorted(folder.glob("trial-*/result.json")))
    return stored.get("defaults_version") or next((each.get("defaults_version", 1) for each in results), 2)


def renamed_classes(content: Any) -> Any:
    """Version 1's configs, results, sweeps and exports name some classes by the module that they were in."""
    if isinstance(content, dict):
        return {key: renamed_classes(value) for key, value in content.items()}
    if isinstance(content, list):
        return [renamed_classes(item) for item in content]
    return _FIRST_MODULES.sub("prunelab.", content) if isinstance(content, str) else content


def migrated_result(content: dict[str, Any]) -> dict[str, Any]:
    """result.json."""
    content = {"defaults_version": 1} | renamed_classes(content)
    if content["defaults_version"] < DEFAULTS_VERSION and content.get("protocol"):
        content["protocol"] = {"data_version": 1} | content["protocol"]
    if "stages" in content:
        return content
    return content | {
        "stages": _stages_of(content) if "pruned" in content.get("metrics", {}) or content.get("export") else []
    }


def _stages_of(result: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Those releases had one order, and measured only what came before training as a whole."""
    identity, metrics, seconds = result.get("identity", {}), result.get("metrics", {}), result.get("seconds", {})
    sparsity = result.get("sparsity", {})
    was_run = {
        "Shrink": "shrink" in identity,
        "Prune": sparsity.get("target") and sparsity.get("unit") != "parameters",
        "Learn": "pruning.learn" in identity,
        "Quantize": "pruning.quantize" in identity,
    }
    stages: list[dict[str, Any]] = [{"name": name, "title": name} for name, ran in was_run.items() if ran]
    if stages:
        stages[0]["metrics"] = metrics.get("shrunk", {})
        stages[-1]["metrics"] = metrics.get("pruned", {})
        stages[-1]["seconds"] = sum(seconds.get(key, 0) for key in ("calibrate", "prune", "learn"))
    if result.get("steps") and result.get("export"):
        figures = {"metrics": metrics.get("final", {}), "steps": result["steps"], "seconds": seconds.get("finetune", 0)}
        stages.append({"name": "Train", "title": "Train", **figures})
    if stages and sparsity.get("unit") == "weights":
        stages[-1]["sparsity"] = sparsity["achieved"]
    return json.loads(json.dumps(stages))


def origin_of(result: Any, run: Path, inherited_origin: Callable[[str], Any]) -> Any:
    """The `origin` that a finished run would have recorded today."""
    if result.defaults_version == DEFAULTS_VERSION:
        return result.origin
    parent = result.identity["model.network"]
    is_other = Path(parent).exists() and not Path(parent).resolve().is_relative_to(run.resolve())
    inherited = inherited_origin(parent) if is_other else None
    if inherited or not result.export or not any(stage.name != "Train" for stage in result.stages):
        return inherited
    return {
        "name": Path(parent).absolute().name if is_other or parent.count("/") > 1 else parent,
        "network": parent,
        "revision": result.inputs.get("model.network"),
        "parameters": result.export["dense_bytes"] // (int(re.sub(r"\D", "", result.export["dtype"])) // 8),
    }


def migrated_state(state: dict[str, Any], labels: Sequence[str], method_is_default: bool) -> dict[str, Any]:
    """The runner's state, in a checkpoint or in pruned.pt."""
    if "records" in state:
        return state
    settings = state["settings"]
    if method_is_default and settings["method"] == "Magnitude":  # the default that it began with
        settings = {key: value for key, value in settings.items() if not key.startswith("method")}
    if settings.get("shrink"):
        settings = settings | {"shrink": {"macs": None} | settings["shrink"]}
    cut = None if state["kept"] is None else {"units": state["units"], "kept": state["kept"]}
    return {
        "settings": settings,
        "records": {"shrink" if "shrink" in labels else "prune": cut},
        "masks": state["masks"],
        "session": {"applied": state["applied"], "last_step": state["last_step"], "training": state.get("training")},
        "only_masked_are_targets": True,  # version 1 pruned fewer kinds of layer
    }


def migrated_module_state(saved: dict[str, Any], own_rate: float | None) -> dict[str, Any]:
    """What PrunableModule keeps in a checkpoint. `own_rate` is the learning rate, if the user gave one."""
    state = {"trains_head": not saved.get("attached"), "narrowed": False} | saved  # version 1 froze a new head
    if own_rate is None and saved.get("settings", {}).get("learning_rate") == _FIRST_RATE:
        state["default_rate"] = _FIRST_RATE
    return state


def migrate_journals(folder: Path) -> None:
    """The finished blocks of a killed run, which weren't kept by stage."""
    for part in list(folder.glob("0.*")) + list(folder.glob("rounding")):
        stage = folder / ("quantize" if part.name == "rounding" else "prune")
        stage.mkdir(exist_ok=True)
        part.replace(stage / part.name)


def earlier_defaults(version: int, settings: Mapping[str, Any]) -> dict[str, Any]:
    """By their keys in the config. The identities of that version's runs leave these values out."""
    if version == DEFAULTS_VERSION:
        return {}
    defaults: dict[str, Any] = {"pruning.method": {"class_path": "prunelab.Magnitude"}}
    method = settings["pruning"]["method"]
    if method and method["class_path"] == "prunelab.ADMM":
        defaults["pruning.method.init_args.damping"] = 0.1
    if settings["schedule"] is not None:
        defaults["schedule.frequency"] = 100
    data = settings["data"]
    for kind in resolve_name(data["class_path"]).__mro__:
        is_ours = kind.__module__.startswith("prunelab.") and kind.__name__ in _SEQUENCE_LENGTHS
        if is_ours and "sequence_length" in data.get("init_args", {}):
            defaults["data.init_args.sequence_length"] = _SEQUENCE_LENGTHS[kind.__name__]
    if version == 1:
        defaults["model.learning_rate"] = _FIRST_RATE
    return defaults


def guessed_encoding(notes: Mapping[str, Any]) -> str | None:
    """Earlier releases guessed it, and said so in a note."""
    found = (re.search(r"isn't UTF-8, so it was read as ([\w-]+)", message) for message in notes)
    return next((match[1] for match in found if match), None)


def protocol_to_follow(version: int, recorded: Any) -> Any:
    """What a run has recorded of its data, with what that version did and didn't record."""
    if version == DEFAULTS_VERSION:
        return recorded
    return {"data_version": 1} | ({"bos": False} if recorded or version == 1 else {}) | recorded
