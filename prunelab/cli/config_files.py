"""Read a YAML file however it was saved, within limits."""

import re
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from prunelab.core.errors import InputError
from prunelab.data.decoding import text_pieces

MOST_CHARACTERS = 2**20
MOST_DEPTH = 32
MOST_VALUES = 10_000  # with every alias written out


class _Loader(yaml.SafeLoader):
    """YAML 1.1 reads 2:4 as 124, 1e-4 as text, and the last of two equal keys without a word."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = self._values = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Check the limits as the text is read, and count what an alias stands for each time that it is used."""
        is_alias = self.check_event(yaml.AliasEvent)
        self._depth += 1
        self._check(self._depth)
        node = super().compose_node(parent, index)
        self._count(node, self._depth, whole=is_alias)
        self._depth -= 1
        return node

    def _count(self, node: Any, depth: int, whole: bool) -> None:
        if node.end_mark is None:
            raise OverflowError("has an alias inside itself")
        is_scalar = isinstance(node, yaml.ScalarNode)
        self._values += 1 + is_scalar * len(node.value) // 1000
        self._check(depth)
        children = chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value
        for child in children if whole and not is_scalar else ():
            self._count(child, depth + 1, whole)

    def _check(self, depth: int) -> None:
        if depth > MOST_DEPTH + 1:  # the innermost value is a level too
            raise OverflowError(f"is nested more than {MOST_DEPTH} deep")
        if self._values > MOST_VALUES:
            raise OverflowError(f"has over {MOST_VALUES:,} values, once its aliases are written out")

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} is there twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def number(self, node: Any) -> Any:
        if ":" in node.value:
            return node.value
        return self.construct_yaml_int(node) if node.tag.endswith("int") else self.construct_yaml_float(node)


_EXPONENT_FORM = re.compile(r"^[-+]?\d{1,3}(\.\d*)?[eE][-+]?\d\d?$")  # not a commit such as 1234e56
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT_FORM, "-+0123456789")
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.number)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.number)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        text = ""
        for piece in text_pieces(path, advice="Save it as UTF-8."):
            text += piece
            if len(text) > MOST_CHARACTERS:
                break
    except (OSError, EOFError) as error:
        raise InputError(f"The config {path} can't be read: {getattr(error, 'strerror', None) or error}.") from error
    content = parse_yaml(text, f"The config {path}")
    if not isinstance(content, dict):
        raise InputError(f"The config {path} must hold keys with their values, such as `model:`.")
    return content


def parse_yaml(text: str, what: str) -> Any:
    if len(text) > MOST_CHARACTERS:
        raise InputError(f"{what} is over {MOST_CHARACTERS:,} characters. Is it a data file?")
    try:
        return yaml.load(text, _Loader)
    except OverflowError as error:
        raise InputError(f"{what} {error}.") from None
    except yaml.MarkedYAMLError as error:
        line = f", at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Indent with spaces, not tabs." if r"'\t'" in str(error.problem) else ""
        if "alias" in str(error.context):
            hint = " Put quotes around a pattern that starts with *."
        raise InputError(f"{what} isn't valid YAML{line}: {error.problem}.{hint}") from error
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{what} isn't valid YAML: {' '.join(str(error).split())}.") from error


def plain_key(key: str) -> str:
    return re.sub(r"[ -]", "_", key.strip().lower())
