"""Markdown in which users' text stays text."""

import re
from collections.abc import Sequence

from prunelab.core.errors import printable


def markdown_text(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|&]|\b_|_\b)", r"\\\1", printable(" ".join(text.split())))


def markdown_table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    header, *lines = (f"| {' | '.join(row)} |" for row in (titles, *rows))
    return "\n".join([header, "|---" * len(titles) + "|", *lines])
