"""What makes two runs the same run: the settings that affect the result and differ from their defaults."""

import hashlib
import inspect
import json
import re
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from pkgutil import resolve_name
from typing import Any

from prunelab.core.secrets import redacted

Identity = dict[str, Any]

SPLITS = [f"data.{split}" for split in ("train", "validation", "test", "calibration", "replay")]
PROCESSES = "the number of processes"  # that the run began with, if more than one
_WITHOUT_EFFECT = (
    "output_dir",
    "budget",
    "budget.[!a]*",  # all but adapt: a run may go on with less memory than it began with
    "checkpoint.*",
    "data.encoding",  # the text that it gives is hashed
    "data.num_workers",
    "evaluate.continuations",
    "evaluate.prompts",
    "model.trust_remote_code",
    "export.artifact",
    "export.formats",
    "export.gguf_type",
    "model.offload",
    "slurm*",
    "trainer.accelerator",
    "trainer.check_val_every_n_epoch",
    "trainer.default_root_dir",
    "trainer.detect_anomaly",
    "trainer.devices",
    "trainer.enable_*",
    "trainer.log_every_n_steps",
    "trainer.logger*",
    "trainer.num_sanity_val_steps",
    "trainer.profiler*",
    "trainer.val_check_interval",
)


def identify(config: Mapping[str, Any], defaults: Mapping[str, Any], sections: Mapping[str, type]) -> Identity:
    """Flatten a resolved config to dotted keys. `sections` names the class behind each optional section."""
    usual = dict(_flattened("", defaults, sections))
    return {
        key: value for key, value in _flattened("", config, sections) if value != usual.get(key) and has_effect(key)
    }


def has_effect(key: str) -> bool:
    return not any(fnmatchcase(key, pattern) for pattern in _WITHOUT_EFFECT)


def _flattened(key: str, value: Any, sections: Mapping[str, type]) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping) and "class_path" in value:
        yield key, value["class_path"]
        arguments = {**value.get("init_args", {}), **value.get("dict_kwargs", {})}
        yield from _arguments(key, resolve_name(value["class_path"]), arguments, sections)
    elif isinstance(value, Mapping) and key in sections:
        yield key, True
        yield from _arguments(key, sections[key], value, sections)
    elif isinstance(value, Mapping) and "." not in key:
        for name, item in value.items():
            yield from _flattened(f"{key}.{name}".lstrip("."), item, sections)
    elif isinstance(value, list) and any(isinstance(item, Mapping) for item in value):
        for index, item in enumerate(value):
            yield from _flattened(f"{key}.{index}", item, sections)
    elif isinstance(value, Mapping) and key in SPLITS and "path" in value:
        yield key, _as_json(dict(sorted(value.items())))
    else:
        yield key, _as_json(list(value.items()) if isinstance(value, Mapping) else value)  # order can matter


def _arguments(
    key: str, cls: type, arguments: Mapping[str, Any], sections: Mapping[str, type]
) -> Iterator[tuple[str, Any]]:
    parameters = inspect.signature(cls).parameters
    for name, value in arguments.items():
        if name not in parameters or _as_json(value) != _as_json(parameters[name].default):
            yield from _flattened(f"{key}.{name}", value, sections)


def _as_json(value: Any) -> Any:
    return json.loads(json.dumps(value, default=str))


def differences(stored: Identity, wanted: Identity) -> list[str]:
    def shown(identity: Identity, key: str) -> str:
        return json.dumps(identity[key]) if key in identity else "the default"

    def differs(key: str) -> bool:
        is_step = key.endswith("_step") and {shown(stored, key), shown(wanted, key)} == {"1", "1.0"}  # or the whole run
        return is_step or stored.get(key, ...) != wanted.get(key, ...)

    stored = redacted(stored)  # it may have been written when fewer forms counted as secrets
    keys = sorted(key for key in stored.keys() | wanted.keys() if differs(key))
    return [f"{key} was {shown(stored, key)} and is now {shown(wanted, key)}" for key in keys]


def default_name(identity: Identity, model: str, method: str) -> str:
    """<model>-<method>-<hash>"""
    short_hash = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:8]
    return re.sub(r"[^\w.-]+", "_", f"{model}-{method}-{short_hash}").lower()
