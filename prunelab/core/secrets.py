"""Keep tokens and keys out of whatever a run writes or prints."""

import os
import re
from collections.abc import Sequence
from typing import Any

REDACTED = "<redacted>"
_KINDS = (
    r"api[_-]?key|(access|account|client|private|subscription)[_-]?key|secret([_-]key)?|pass(word|wd|phrase)"
    r"|credentials?|authorization|cookies?|connection[_-]string"
    r"|(access|api|auth|bearer|bot|github|hf|hub|id|private|refresh|sas|security|session)[_-]?token"
)
_SECRET_KEY = re.compile(rf"((^|[._-])({_KINDS})|(^|\.)(token|auth))$", re.IGNORECASE)  # not a tokenizer's pad_token
_MAYBE_SECRET_KEY = re.compile(r"(token|key)$", re.IGNORECASE)
_RANDOM_TEXT = re.compile(r"(?=.*\d)[\w.=+/-]{16,}")
_SECRET_VARIABLE = re.compile(rf"(^|_)({_KINDS}|token)$", re.IGNORECASE)
_DOTTED_NAME = re.compile(r"\w{1,20}([./]\w{1,20})+")  # of a layer or a metric
_KNOWN_FORMS = (
    r"\bhf_[A-Za-z0-9]{30,}|\bwandb_v1_\w{30,}|\bgh[pousr]_[A-Za-z0-9]{30,}|\bgithub_pat_\w{30,}|\bglpat-[\w-]{20,}"
    r"|\bsk-[\w-]{30,}|\bxox[abps]-[\w-]{20,}|\beyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]{8,}"
)
_IN_TEXT = [
    re.compile(rf"()(?:{_KNOWN_FORMS})"),
    re.compile(r"(://)(?!git@)[^/\s?#]+(?=@)"),  # a URL's user may be a token, with no password after it
    re.compile(rf"(?i)([?&;][\w.-]*?(?:{_KINDS}|token|key|sig|signature|auth|jwt|code)=)[^&;\s'\"]+"),
    re.compile(r"(?i)(\bauthorization['\"]?: *['\"]?(?:\w+ )?|^(?:Bearer|Basic) (?=\S*\d\S*$))[^\s'\"]{8,}"),
]
_SHORTEST = 8  # a shorter value of an environment variable would be found in ordinary words


def redacted(value: Any, key: str = "") -> Any:
    """By the name of its key, by its form, or by being the value of a secret in the environment."""
    if isinstance(value, dict):
        if key == "privacy" and value.get("seed") is not None:  # with it, the noise could be taken off again
            value = value | {"seed": REDACTED}
        return {name: redacted(item, key if _SECRET_KEY.search(key) else str(name)) for name, item in value.items()}
    if isinstance(value, list | tuple):
        is_pair = len(value) == 2 and isinstance(value[0], str) and _SECRET_KEY.search(value[0])
        return [value[0], redacted(value[1], value[0])] if is_pair else [redacted(item, key) for item in value]
    if _SECRET_KEY.search(key) and (isinstance(value, str) or type(value) is int):
        return REDACTED
    if not isinstance(value, str):
        return value
    if _MAYBE_SECRET_KEY.search(key) and _RANDOM_TEXT.fullmatch(value) and not _DOTTED_NAME.fullmatch(value):
        return REDACTED
    for name in filter(_SECRET_VARIABLE.search, os.environ):
        if len(os.environ[name]) >= _SHORTEST:
            value = value.replace(os.environ[name], REDACTED)
    for pattern in _IN_TEXT:
        value = pattern.sub(rf"\1{REDACTED}", value)
    return value


def redacted_flags(arguments: Sequence[str]) -> list[str]:
    """A command line. A mapping's keys may be spelled in many ways there, so it is hidden whole."""
    shown, key = [], ""
    for argument in arguments:
        flag, equals, value = argument.partition("=") if argument.startswith("-") else ("", "", argument)
        key = flag.lstrip("-") or key
        is_secret = "{" in value or re.search(r"privacy(\.seed)?$", key.lower())
        shown.append(flag + equals + (REDACTED if value and is_secret else redacted(value, key) if value else ""))
    return shown
