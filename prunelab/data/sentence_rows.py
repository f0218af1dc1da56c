"""Read a table's rows as texts, scored pairs, or queries with their documents."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from prunelab.core.errors import InputError
from prunelab.core.notes import note
from prunelab.data.columns import find_column, has_column
from prunelab.models.sentences import Role

_QUERIES = ("query", "question", "anchor")
_DOCUMENTS = ("document", "passage", "positive", "answer")
_SCORES = ("score", "label", "similarity", "similarity_score", "relatedness_score")
_PAIRS = (("sentence1", "sentence2"), ("text1", "text2"), ("sentence_a", "sentence_b"), ("premise", "hypothesis"))
USUAL_COLUMNS = ("text", "sentence", *(first for first, _ in _PAIRS), *_QUERIES, *_SCORES)


class Row(NamedTuple):
    """The first two texts are the pair that the score is of, or the query and its document."""

    texts: tuple[str, ...]
    roles: tuple[Role, ...]
    score: float | None = None


@dataclass(frozen=True)
class Layout:
    """The columns of one table."""

    texts: list[str]
    roles: list[Role]
    score: str | None

    @classmethod
    def of(
        cls, rows: Sequence[Mapping[str, Any]], where: str, text_columns: Sequence[str] | None, score_column: str | None
    ) -> "Layout":
        """From its first rows."""
        present, score = list(rows[0]), None
        is_named = any(has_column(column, present) for column in text_columns or ())
        text_columns = text_columns if is_named else None  # they may be another table's
        if score_column and has_column(score_column, present):
            score = find_column(score_column, present, where, "score_column")
        else:
            is_entailment = has_column("premise", present)  # its label is a class, and no degree of similarity
            named = _first_of([name for name in _SCORES if not (is_entailment and name == "label")], present)
            score = named if not score_column and named and _holds_numbers(rows, named) else None
        if text_columns:
            texts = [find_column(column, present, where, "text_columns") for column in text_columns]
        else:
            texts = [column for column in present if column != score and _holds_text(rows, column)]
            lists = [column for column in present if _holds_lists(rows, column)]
            texts += [column for column in lists if _is_negative(column)]
            for column in (column for column in lists if not _is_negative(column)):
                note(f"The column {column} of {where} holds lists, so it isn't used")
        if not texts:
            raise InputError(f"{where} has no column of text among {', '.join(present):.200}. Set data.text_columns.")
        query, document = _first_of(_QUERIES, texts), _first_of(_DOCUMENTS, texts)
        rest = [column for column in texts if column != query and not _is_negative(column)]
        document = document or (rest[0] if len(rest) == 1 else None)
        if query and document:
            others = [column for column in texts if column not in (query, document)]
            negatives = [column for column in others if _is_negative(column)]
            rest = [column for column in others if column not in negatives]
            roles: list[Any] = ["query", *["document"] * (1 + len(negatives)), *["text"] * len(rest)]
            return cls([query, document, *negatives, *rest], roles, score)
        pairs = ([_first_of([name], texts) for name in pair] for pair in _PAIRS)
        pair = [str(column) for column in next((pair for pair in pairs if all(pair)), []) if not text_columns]
        if score and len(texts) > 2 and not (pair or text_columns):
            raise InputError(
                f"{where} has a {score}, and text in {', '.join(texts):.200}. Name the two that it compares in "
                "data.text_columns."
            )
        texts = pair + [column for column in texts if column not in pair]
        return cls(texts, ["text"] * len(texts), score if len(texts) > 1 else None)

    def parse(self, row: Mapping[str, Any], where: str) -> Row | None:
        """None for a row with no text."""
        cells, roles = list[Any](), list[Role]()
        for column, role in zip(self.texts, self.roles, strict=True):
            own = row.get(column)
            listed = own if isinstance(own, list) and _is_negative(column) else [own]
            cells += listed
            roles += [role] * len(listed)
            cell = next((each for each in listed if not isinstance(each, str | None)), None)
            if cell is not None:
                raise InputError(f"{where} has {cell!r:.40} for {column}, which isn't text. Fix it, or remove it.")
        texts = [(cell or "").replace("\r\n", "\n").encode(errors="replace").decode().strip() for cell in cells]
        if not any(texts):
            return None
        if (self.score or self.roles[0] == "query") and not all(texts[:2]):
            raise InputError(f"{where} lacks its {self.texts[bool(texts[0])]}. Fix it, or remove it.")
        score = None if self.score is None else _number(row.get(self.score))
        if self.score and score is None:
            raise InputError(f"{where} has {row.get(self.score)!r:.40} for {self.score}, which isn't a number. Fix it.")
        there = [place for place, text in enumerate(texts) if text]
        return Row(tuple(texts[place] for place in there), tuple(roles[place] for place in there), score)


def _first_of(names: Sequence[str], present: Sequence[str]) -> str | None:
    return next((column for name in names for column in present if has_column(name, [column])), None)


def _number(cell: Any) -> float | None:
    try:
        number = float(cell.replace(",", ".") if isinstance(cell, str) else cell)
    except (TypeError, ValueError):
        return None
    return number if math.isfinite(number) else None


def _is_negative(column: str) -> bool:
    return "negative" in column.casefold()


def _holds_lists(rows: Sequence[Mapping[str, Any]], column: str) -> bool:
    return any(isinstance(cell := row.get(column), list) and cell and isinstance(cell[0], str) for row in rows)


def _holds_numbers(rows: Sequence[Mapping[str, Any]], column: str) -> bool:
    return 2 * sum(_number(row.get(column)) is not None for row in rows) > len(rows)


def _holds_text(rows: Sequence[Mapping[str, Any]], column: str) -> bool:
    """Not numbers, and not the single words of ids, dates, addresses and categories."""
    cells = [cell.strip() for row in rows if isinstance(cell := row.get(column), str) and cell.strip()]
    if not cells:
        return False
    known = (*USUAL_COLUMNS, *_DOCUMENTS, *(second for _, second in _PAIRS), "negative")
    if len(rows[0]) == 1 or (has_column(column.strip(), known) and not has_column(column.strip(), _SCORES)):
        return True
    phrases = [cell for cell in cells if (" " in cell or not cell.isascii()) and sum(map(str.isalpha, cell[:200])) > 3]
    return 2 * len(phrases) > len(cells)
