"""The defaults that depend on other settings."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import asdict
from pkgutil import resolve_name
from typing import Any

from prunelab.data.contents import SplitData
from prunelab.finetune.base import Full
from prunelab.pruning.allocations.by_score import Global
from prunelab.pruning.policies.base import MaskPolicy
from prunelab.pruning.settings import PruningOptions, default_method
from prunelab.runs.migrations import earlier_defaults


def dependent_defaults(settings: Mapping[str, Any], version: int) -> dict[str, Any]:
    """By their keys in the config, as that version of the defaults has them."""
    if settings["stages"] is not None:
        return {}  # each stage finds its own
    finetune = settings["model"]["finetune"]
    rate = (resolve_name(finetune["class_path"]) if finetune else Full).default_learning_rate
    return {"model.learning_rate": rate, "pruning.method": _method(settings)} | earlier_defaults(version, settings)


def with_defaults(settings: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """A copy, with those of the keys that are null filled in."""
    filled = deepcopy(dict(settings))
    for key, value in defaults.items():
        *sections, name = key.split(".")
        section = filled
        for each in sections:
            section = section[each]
        if section.get(name) is None:
            section[name] = value
    return filled


def _method(settings: Mapping[str, Any]) -> dict[str, Any]:
    pruning = settings["pruning"]
    options = PruningOptions(
        sparsity=pruning["sparsity"],
        pattern=pruning["pattern"],
        quantize=pruning["quantize"],
        allocation=Global() if pruning["allocation"] and _class_of(pruning["allocation"]).ranks_scores else None,
    )
    method: Any = default_method(options, can_calibrate=_has_data(settings) and not _has_policy(settings))
    spec = {"class_path": f"prunelab.{type(method).__name__}"}
    return spec | {"init_args": asdict(method)} if asdict(method) else spec


def _has_policy(settings: Mapping[str, Any]) -> bool:
    callbacks = settings["trainer"]["callbacks"] or []
    sections = [settings["schedule"], settings["lottery"], settings["regrowth"], settings["pruning"]["policy"]]
    named = callbacks if isinstance(callbacks, list) else [callbacks]
    return any(section is not None for section in sections) or any(_is_a(each, MaskPolicy) for each in named)


def _has_data(settings: Mapping[str, Any]) -> bool:
    """That pruning may calibrate on. A private run's training data isn't."""
    data, is_private = settings["data"], settings["model"]["privacy"] is not None
    arguments = data.get("init_args", {})
    if not _is_a(data, SplitData):
        return not is_private or hasattr(resolve_name(data["class_path"]), "calibration_dataloader")
    if is_private:
        return arguments.get("calibration") not in (None, arguments.get("train"))
    only_scores = arguments.get("test") is not None or arguments.get("validation") is not None
    return arguments.get("train") is not None or arguments.get("calibration") is not None or not only_scores


def _class_of(spec: Mapping[str, Any]) -> Any:
    return resolve_name(spec["class_path"])


def _is_a(spec: Any, kind: type) -> bool:
    found = resolve_name(spec["class_path"]) if isinstance(spec, Mapping) and "class_path" in spec else None
    return isinstance(found, type) and issubclass(found, kind)
