"""Flags that reach into the list of stages, such as --stages.1.sparsity=0.6. The parser only takes it whole."""

import json
from collections.abc import Sequence
from typing import Any

from prunelab.core.errors import InputError


def with_stages_merged(args: Sequence[str]) -> list[str]:
    """The same flags, with one --stages at the end in place of all that set it. Config files are JSON by now."""
    stages: Any = None
    others = []
    for argument in args:
        flag, _, text = argument.partition("=")
        section, *path = flag.removeprefix("--").split(".")
        if flag == "--config" and text.startswith("{"):
            config = json.loads(text)
            stages = config.pop("stages", stages)
            others.append(f"--config={json.dumps(config, ensure_ascii=False)}")
        elif not flag.startswith("--") or section not in ("stages", "stages+") or "help" in path:
            others.append(argument)
        elif section == "stages+":
            added = _value(text)
            stages = _as_list(stages) + (added if isinstance(added, list) else [added])
        elif path:
            stages = _as_list(stages)
            _set_in_list(stages, path, _value(text), flag)
        else:
            stages = _value(text)
    if stages is None:
        return others
    return [*others, f"--stages={json.dumps([_as_class(stage) for stage in _as_list(stages)], ensure_ascii=False)}"]


def _value(text: str) -> Any:
    """Other values stay text, which the parser reads as the key's type."""
    try:
        return json.loads(text) if text.startswith(("{", "[")) or text == "null" else text
    except json.JSONDecodeError:  # such as a glob pattern
        return text


def _as_list(stages: Any) -> list[Any]:
    if not isinstance(stages, list | None):
        raise InputError("stages must be a list, such as [{class_path: Prune, init_args: {sparsity: 0.5}}, Train].")
    return stages or []


def _as_class(stage: Any) -> dict[str, Any]:
    if isinstance(stage, str):
        return {"class_path": stage}
    if not isinstance(stage, dict) or "class_path" not in stage:
        raise InputError(
            f"stages has {json.dumps(stage):.200}, which names no class. "
            "Write each as {class_path: Prune, init_args: {sparsity: 0.5}}."
        )
    return stage


def _set_in_list(stages: list[Any], path: list[str], value: Any, flag: str) -> None:
    """With no number, a flag is for the last stage."""
    index = int(path.pop(0)) if path[0].isdecimal() else len(stages) - 1
    if not 0 <= index < len(stages):
        raise InputError(f"{flag} names no stage: the list has {len(stages)}, and they are numbered from 0.")
    stages[index] = _changed(stages[index], [key for key in path if key != "init_args"], value)


def _changed(setting: Any, path: list[str], value: Any) -> Any:
    if not path or path == ["class_path"]:
        return value
    if isinstance(setting, str) and setting.lower() not in ("true", "false"):
        setting = {"class_path": setting}
    setting = dict(setting) if isinstance(setting, dict) else {}
    if "class_path" in setting:
        return setting | {"init_args": _changed(setting.get("init_args"), path, value)}
    return setting | {path[0]: _changed(setting.get(path[0]), path[1:], value)}
