"""Read CoNLL columns: a word to a line with its tag, and blank lines between sentences."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

from prunelab.core.errors import InputError
from prunelab.data.decoding import text_lines
from prunelab.data.readers import reading

_WORD_NAMES = ("tokens", "token", "words", "word", "form", "text")
_TAG_NAMES = ("ner_tags", "ner_tag", "ner", "tags", "tag", "labels", "label", "entity")
_SENTENCE_NAME = re.compile(r"(sentence|sent)[ _]?(id|idx|#|no|number|index)?")
_ENTITY_TAG = re.compile(r"O|[BIESUL](-\S+)?", re.IGNORECASE)
_CHUNK_TAG = re.compile(r"O|[BIES]-(NP|VP|PP|ADJP|ADVP|SBAR|PRT|CONJP|INTJ|LST|UCP|[A-Z]C)")
_REMARK = re.compile(r"-DOCSTART-|# [\w ]+ = |# id ")
_ADD_HEADER = "Add a first line that names the columns, with `tokens` over the words and `ner_tags` over the tags."

Line = tuple[int, list[str]]  # its number and its cells
Sentence = list[Line]


def read_conll(
    path: Path, word_column: str, tag_column: str | None, encoding: str | None
) -> Iterator[tuple[str, list[str], list[str]]]:
    """Each sentence's place, words and tags."""
    with reading(path):
        sentences = _blocks(path, encoding)
    if not sentences:
        return
    word_names = [word_column.casefold(), *_WORD_NAMES]
    tag_names = [tag_column.casefold()] if tag_column else list(_TAG_NAMES)
    header = _take_header(sentences, word_names, tag_names, path)
    sentences = [sentence for sentence in sentences if sentence]
    if not sentences:
        return
    width = len(header or sentences[0][0][1])
    for number, cells in (line for sentence in sentences for line in sentence):
        if len(cells) != width or width < 2:
            raise InputError(
                f"Line {number} of {path} has {len(cells)} columns. Each needs a word and a tag, in {max(2, width)}."
            )
    word, tag = _named(header, word_names), _named(header, tag_names)
    if tag is None and tag_column:
        raise InputError(f"data.label_column is {tag_column}, but {path} has no header line with that name.")
    if word is None or tag is None:
        word, tag = _unnamed_columns(sentences, path)
    for place in (place for place, name in enumerate(header) if _SENTENCE_NAME.fullmatch(name)):
        sentences = [part for sentence in sentences for part in _split_by(sentence, place)]
    if all(" " in cells[tag] or " " not in cells[word] for sentence in sentences for _, cells in sentence) and any(
        " " in cells[tag] for sentence in sentences for _, cells in sentence
    ):  # a sentence to a line
        for number, cells in (line for sentence in sentences for line in sentence):
            yield f"Line {number} of {path}", cells[word].split(), cells[tag].split()
        return
    for sentence in sentences:
        yield f"Line {sentence[0][0]} of {path}", _column([sentence], word), _column([sentence], tag)


def _blocks(path: Path, encoding: str | None) -> list[Sentence]:
    blocks = []
    numbered = enumerate(text_lines(path, encoding), start=1)
    for filled, lines in groupby(numbered, lambda line: bool(line[1].strip())):
        kept = [(number, _cells(line)) for number, line in lines if filled and not _REMARK.match(line.lstrip())]
        if kept:
            blocks.append(kept)
    return blocks


def _cells(line: str) -> list[str]:
    line = line.rstrip(" \t\n")
    return (
        [cell.strip(" ") for cell in re.split(r"\t+", line)] if "\t" in line.lstrip() else re.findall(r"[^ \t]+", line)
    )


def _take_header(sentences: list[Sentence], word_names: list[str], tag_names: list[str], path: Path) -> list[str]:
    """Remove the header, known by a name, or by lacking the entity tag that every other line has."""
    first = sentences[0][0][1]
    names = [cell.casefold() for cell in first]
    others = [cells for sentence in sentences for _, cells in sentence][1:]
    is_named = _named(names, tag_names) is not None and not any(map(_ENTITY_TAG.fullmatch, first))
    lacks_tag = (
        any("-" in cells[-1] for cells in others)
        and all(_ENTITY_TAG.fullmatch(cells[-1]) for cells in others)
        and not _ENTITY_TAG.fullmatch(first[-1])
    )
    if lacks_tag and not is_named and _named(names, word_names) is None:
        raise InputError(f"Line {sentences[0][0][0]} of {path} has no tag like the other lines'. {_ADD_HEADER}")
    if not (is_named or lacks_tag):
        return []
    del sentences[0][0]
    return names


def _named(header: Sequence[str], names: Sequence[str]) -> int | None:
    return next((header.index(name) for name in names if name in header), None)


def _unnamed_columns(sentences: list[Sentence], path: Path) -> tuple[int, int]:
    """The word comes first and the tag last, unless the columns' contents leave only one other reading."""
    columns = {place: _column(sentences, place) for place in range(len(sentences[0][0][1]))}
    numbered = len(columns) > 2 and all(re.fullmatch(r"\d+([-.]\d+)?", cell) for cell in columns[0])
    if numbered:
        if not all(_counts_up(_column([sentence], 0)) for sentence in sentences):
            raise InputError(f"{path} begins its lines with numbers that don't count the words. {_ADD_HEADER}")
        del columns[0]
    entities = [
        place
        for place, cells in columns.items()
        if all(_ENTITY_TAG.fullmatch(tag) for cell in cells for tag in cell.split())
    ]
    last = max(columns)
    # CoNLL-2003 has chunks before its entities.
    entities = [place for place in entities if place == last or not all(map(_CHUNK_TAG.fullmatch, columns[place]))]
    tag = entities[0] if entities else last
    word = next(place for place in columns if place != tag)
    is_id = len(columns) > 2 and all(len(set(_column([sentence], word))) == 1 for sentence in sentences)
    is_clear = len(entities) == 1
    if not entities:
        is_filled = not set(columns[tag]) <= {"_", "-"}
        is_clear = (
            is_filled and len(set(columns[tag])) <= len(set(columns[word])) and not (numbered and len(columns) > 2)
        )
    if not is_clear or (is_id and max(map(len, sentences)) > 1):
        raise InputError(f"It isn't clear which columns of {path} hold the words and the tags. {_ADD_HEADER}")
    return word, tag


def _counts_up(cells: list[str]) -> bool:
    return any(cells == [str(start + index) for index in range(len(cells))] for start in (0, 1))


def _split_by(sentence: Sentence, place: int) -> list[Sentence]:
    """Wherever the column has a new id. It may be empty on a sentence's later lines."""
    parts: list[Sentence] = []
    current = None
    for line in sentence:
        if not parts or line[1][place] not in (current, ""):
            parts.append([])
            current = line[1][place]
        parts[-1].append(line)
    return parts


def _column(sentences: list[Sentence], place: int) -> list[str]:
    return [cells[place] for sentence in sentences for _, cells in sentence]
