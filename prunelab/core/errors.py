"""How prunelab tells the user that something is wrong."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from difflib import get_close_matches
from importlib import import_module
from typing import Any, get_args

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class InputError(ValueError):
    """A problem with the user's settings or files. The command line prints it alone and exits with status 2."""


class ExportError(RuntimeError):
    """What was written is not the network."""


class SweepError(RuntimeError):
    """A sweep ended with nothing to choose from."""


class JobError(RuntimeError):
    """A Slurm job ended before its work did."""


class PrunelabWarning(UserWarning):
    """A skip or a fallback: the work went on, but not quite as asked."""


def printable(text: str) -> str:
    """With control characters spelled out, so that no name from a file can steer the terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def nearest(word: str, choices: Iterable[str], count: int = 3) -> str:
    """List the choices that look most like a word, for an error message."""
    return ", ".join(get_close_matches(word, sorted(set(choices)), n=count, cutoff=0))


def some(names: Sequence[str], count: int = 5) -> str:
    """List the first of many names, for a message."""
    return ", ".join(names[:count]) + (f" and {len(names) - count} more" if len(names) > count else "")


def check_at_least(key: str, value: float | None, least: float) -> None:
    if value is not None and not value >= least:  # also catches NaN
        raise InputError(f"{key} is {value}, but it must be {least} or more.")


def check_positive(key: str, value: float) -> None:
    if not 0 < value < float("inf"):
        raise InputError(f"{key} is {value}, but it must be a number above 0.")


def check_fraction(key: str, value: float) -> None:
    if isinstance(value, str):
        raise InputError(f"{key} is {value!r}, but it must be a number, such as 0.5.")
    if not 0 <= value < 1:
        hint = f" For {value:g}%, write {value / 100:g}." if 1 < value < 100 else ""
        raise InputError(f"{key} is {value:g}, but it is a fraction from 0 to below 1.{hint}")


def check_instance(key: str, value: Any, base: type) -> None:
    if value is not None and not isinstance(value, base):
        raise InputError(f"{key} is {value!r}, but it must be an instance of prunelab.{base.__name__}.")


def plain_number(value: Any) -> Any:
    """A checkpoint that holds one of numpy's numbers can't be loaded safely."""
    return value.item() if hasattr(value, "item") else value


def first_line(error: BaseException, count: int = 1) -> str:
    """The start of a library's message, as a sentence."""
    return " ".join(str(error).strip().splitlines()[:count]).rstrip(". ") + "."


def required(module: str, purpose: str, extra: str) -> Any:
    """Import an optional package, or say which extra has it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(
            f"{purpose} needs the package {error.name or module}. In prunelab's folder, run: pip install '.[{extra}]'"
        ) from error


def check_choice(key: str, value: Any, literal: Any) -> None:
    if value not in (choices := get_args(literal)):
        raise InputError(f"{key} is {value!r}, but it must be {', '.join(map(str, choices[:-1]))} or {choices[-1]}.")


def check_unchanged(section: str, now: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    for key in (key for key in saved if now[key] != saved[key]):
        raise InputError(
            f"{section}.{key} is {now[key]}, but the checkpoint was made with {saved[key]}. "
            "Resume with the same, or start a new fit from its weights."
        )


def plain_fields(settings: Any) -> dict[str, Any]:
    """A dataclass's fields, as a checkpoint can hold them."""
    return json.loads(
        json.dumps({each.name: getattr(settings, each.name) for each in fields(settings)}, default=plain_number)
    )
