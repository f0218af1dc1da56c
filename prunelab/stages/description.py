"""Stages and their settings as plain values, which are the same in another process."""

import inspect
import numbers
from dataclasses import fields, is_dataclass
from typing import Any

from prunelab.core.errors import plain_fields, plain_number
from prunelab.pruning.learning.options import Learning
from prunelab.pruning.patterns.shapes import Units
from prunelab.pruning.settings import Settings
from prunelab.stages.base import Sections, Stage


def arguments_of(instance: Any) -> dict[str, Any]:
    """Those of its constructor that it keeps under the same names. Fields marked as private could end up in a card."""
    private = {each.name for each in fields(instance) if each.metadata.get("private")} if is_dataclass(instance) else ()
    names = [name for name in inspect.signature(type(instance)).parameters if name not in private]
    return {name: value for name, value in getattr(instance, "__dict__", {}).items() if name in names}


def as_text(value: Any) -> str:
    if isinstance(value, dict):
        return f"({', '.join(f'{key}={as_text(item)}' for key, item in value.items())})"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(as_text, value))}]"
    if isinstance(value, numbers.Number | str | None):
        return str(value)
    is_ours = any(kind.__module__.startswith("prunelab.") for kind in type(value).__mro__)
    return type(value).__name__ + (as_text(arguments_of(value)) if is_ours else "")


def settings_of(stage: Stage) -> dict[str, Any]:
    """For a reader: the arguments that have a value, with those of a class as text."""
    arguments = arguments_of(stage)
    settings = getattr(stage, "settings", None)
    if isinstance(settings, Settings) and stage.name == "Prune":
        arguments = arguments_of(settings) | settings.selection._asdict() | {"pattern": str(settings.pattern)}
        arguments["calibration_samples"] = arguments.pop("samples") if settings.calibrates else None
        arguments = {key: value for key, value in arguments.items() if value and key not in ("selection", "precision")}
    arguments.pop("optimizer", None)  # a function, which has no name to show
    return {key: _plain(value) for key, value in arguments.items() if value is not None}


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return plain_number(value) if isinstance(value, numbers.Number | str) else as_text(value).removesuffix("()")


def sections_as_text(sections: Sections, steered: Settings | None) -> dict[str, Any]:
    """`steered` has the settings as a mask policy has changed them."""
    options, goal = sections.pruning, sections.shrink
    settings = steered or Settings.of(options, sections.can_calibrate)
    refitted = isinstance(settings.pattern, Units) and settings.pattern not in (Units.CHANNELS, Units.EXPERTS)
    refitted |= settings.pattern is Units.CHANNELS and bool(options.refit or settings.method.ranks_units != "weights")
    keys = ("calibration_samples", "calibration_precision", "dense_targets", "weigh_outputs", "quantize")
    return {
        "method": type(settings.method).__name__,
        "sparsity": settings.sparsity,
        "pattern": str(settings.pattern),
        "shrink": plain_fields(goal) if goal else None,
        "include": list(settings.selection.include),
        "exclude": list(settings.selection.exclude),
        "refit": (refitted or goal is not None) and options.refit is not False,
        "method's arguments": as_text(arguments_of(settings.method)),
        "allocation": as_text(settings.allocation),
        "reconstruction": as_text(settings.reconstruction),
        "learn": as_text(Learning() if options.learn is True else options.learn or None),
        **{key: as_text(getattr(options, key)) for key in keys},
        **{key: getattr(options, key) for key in ("rotate", "quantize_embeddings") if getattr(options, key)},
    }
