"""Take settings as people write them: in another letter case, or as a percentage."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import prunelab
from prunelab.cli.config_files import parse_yaml, plain_key, read_yaml
from prunelab.cli.sections import OPTIONAL_SECTIONS, REQUIRED_SECTIONS
from prunelab.cli.vocabulary import CLASS_PARTS, vocabulary
from prunelab.compat.torch import tree_map
from prunelab.core.errors import InputError
from prunelab.core.secrets import REDACTED
from prunelab.runs.migrations import renamed_classes

_SECTIONS = (*REQUIRED_SECTIONS, *OPTIONAL_SECTIONS)
_TRUE_FOR_DEFAULTS = ("budget", "regrowth", "model.distillation")

_Path = tuple[str, ...]


def respelled(args: Sequence[str]) -> list[str]:
    """The same command line, with each config file read and every setting spelled as the parser wants it."""
    result, remaining, speller = [], list(args), _Speller()
    while remaining:
        flag, has_value, value = remaining.pop(0).partition("=")
        if not flag.startswith("-") and flag.lower().endswith((".yaml", ".yml")):
            raise InputError(f"A config file needs its flag: --config {flag}")
        takes_next = not has_value and remaining and not remaining[0].startswith("--") and "help" not in flag
        if not (flag.startswith("--") or flag == "-c") or not (has_value or takes_next):
            result.append(flag + has_value + value)
            continue
        path: _Path = ()
        for part in ["config"] if flag == "-c" else flag.lstrip("-").split("."):
            path += (speller.key(part, path),)
        result.append(f"--{'.'.join(path)}={speller.flag_value(value if has_value else remaining.pop(0), path)}")
    return result


class _Speller:
    """The arguments of a class that isn't prunelab's are left as they are, so it remembers where those were named."""

    def __init__(self) -> None:
        self._foreign: dict[_Path, bool] = {("slurm",): True}

    def flag_value(self, text: str, path: _Path) -> str:
        names_file = path[0] in _SECTIONS and len(path) == 1 and text.lower().endswith((".yaml", ".yml"))
        content: Any = text
        if text.startswith(("{", "[")):
            try:
                content = parse_yaml(text, f"--{'.'.join(path)}")
            except InputError as error:
                if error.__cause__ is None:  # past a limit. Otherwise it may be a glob pattern or a text.
                    raise
        elif path == ("config",) or names_file:
            content = read_yaml(Path(text).expanduser())
            content = content[path[0]] if names_file and list(content) == [path[0]] else content  # as best.yaml is
        if path != ("config",):  # `wandb agent` spells a null as None
            content = tree_map(lambda leaf: None if leaf == "None" else leaf, content)
        if content in (None, "null", "") and _holds_settings(path):
            raise InputError(
                f"{'.'.join(path)} can't be left out as a whole. Set its keys, as in --{path[0]}.KEY=VALUE."
            )
        content = self._value(content, () if path == ("config",) else path)
        return content if isinstance(content, str) else json.dumps(content, default=str, ensure_ascii=False)

    def key(self, key: str, path: _Path) -> str:
        plain = plain_key(key)
        is_ours = plain.rstrip("+") in vocabulary().keys and self._is_own(path) and "sparsities" not in path
        return plain if is_ours else key

    def _is_own(self, path: _Path) -> bool:
        return not any(self._foreign.get(_bare(path)[:length]) for length in range(1, len(path) + 1))

    def _value(self, value: Any, path: _Path) -> Any:
        if ".".join(path) in _TRUE_FOR_DEFAULTS and str(value).lower() in ("true", "false"):
            return {} if str(value).lower() == "true" else None
        if isinstance(value, list):
            return [self._value(item, path) for item in value]
        if isinstance(value, dict):
            return self._mapping(value, path)
        if (
            isinstance(value, float)
            and value.is_integer()
            and path
            and path[-1] in vocabulary().counts - vocabulary().shares
        ):
            return int(value) if self._is_own(path[:-1]) else value  # 1e4 steps
        if not isinstance(value, str) or not path:
            return value
        if REDACTED in value:
            raise InputError(f"{'.'.join(path)} held a secret, which wasn't saved. Put it back, or take the key out.")
        value, key = renamed_classes(value), _bare(path)[-1]
        if path[-1] == "class_path" or (key in vocabulary().bases and self._is_own(_bare(path)[:-1])):
            name = vocabulary().class_named(key, value)
            self._foreign[_bare(path)] = name not in prunelab.__all__ and not name.startswith("prunelab.")
            return name
        if path == ("model", "network") and _names_a_class(value):
            self._foreign[path] = not value.startswith("prunelab.")
            return {"class_path": value}
        if not self._is_own(path[:-1]):
            return value
        percent = re.fullmatch(r"(\d+\.?\d*) ?%", value.strip())
        if percent and (path[-1] in vocabulary().shares or "sparsities" in path):
            return float(f"{percent[1]}e-2")
        return vocabulary().choices.get(path[-1], {}).get(value.strip().lower(), value)

    def _mapping(self, mapping: dict[Any, Any], path: _Path) -> dict[str, Any]:
        result = {}
        names = [str(key).lower() for key in mapping]
        if (
            "class_path" in names
            and self._is_own(path[:-1])
            and (loose := [name for name in names if name not in CLASS_PARTS])
        ):
            where = ".".join(path)
            raise InputError(f"{where} has {loose[0]} beside class_path. Put it under init_args.")
        for given in sorted(mapping, key=lambda key: str(key).lower() != "class_path"):  # it decides about the rest
            key = self.key(str(given), path)
            if key in result:
                raise InputError(f"{'.'.join((*path, key))} is there twice, in different letter case.")
            if mapping[given] is not None or not _holds_settings((*path, key)):  # else its keys are commented out
                result[key] = self._value(mapping[given], (*path, key))
        return result


def _holds_settings(path: _Path) -> bool:
    return ".".join(path) in REQUIRED_SECTIONS or path[-1] == "init_args"


def _names_a_class(name: str) -> bool:
    """A hub name has a slash or no dot."""
    return bool(re.fullmatch(r"(\w+\.)+[A-Z]\w*", name)) and not Path(name).exists()


def _bare(path: _Path) -> _Path:
    return tuple(part.rstrip("+") for part in path if part not in ("class_path", "init_args") and not part.isdecimal())
