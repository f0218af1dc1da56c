"""Where a split's data comes from: a file, a folder, or a data set."""

import hashlib
import re
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from prunelab.core.errors import InputError, first_line, nearest
from prunelab.core.files import digest, input_files
from prunelab.core.notes import note
from prunelab.core.progress import say
from prunelab.data.decoding import file_kind
from prunelab.data.hub import SPLIT_WORDS, UNSPLIT, Name, Request, was_saved_to_disk
from prunelab.data.readers import (
    SEPARATOR,
    TABLE_KINDS,
    TEXT_KINDS,
    find_column,
    joined,
    read_file,
    read_rows,
    texts_in,
)

ALL_TURNS = range(20)
_ROWS_HASHED = 32
_SPLIT_NAMES = SPLIT_WORDS | {"eval": "validation", "holdout": "test", "heldout": "test"}


class Source(ABC):
    noun = "text"

    @cached_property
    @abstractmethod
    def digest(self) -> str:
        """SHA-256 of the content, whatever form it was stored in."""

    def is_same_as(self, other: "Source") -> bool:
        return self.digest == other.digest

    def overlaps(self, other: "Source") -> bool:
        return self.is_same_as(other)


class TextSource(Source):
    @abstractmethod
    def pieces(self) -> Iterator[str]:
        """The text, in pieces to be put end to end."""

    @abstractmethod
    def documents(self) -> Iterator[str]:
        """Each row of a table, and each text file."""

    @cached_property
    def digest(self) -> str:
        total = hashlib.sha256()
        for piece in self.pieces():
            total.update(piece.encode(errors="replace"))
        return total.hexdigest()

    @cached_property
    def start_digest(self) -> str:
        start = joined(islice(self.documents(), _ROWS_HASHED))
        return hashlib.sha256("".join(start).encode(errors="replace")).hexdigest()

    def is_same_as(self, other: Source) -> bool:
        if isinstance(other, TextSource) and (isinstance(self, Stream) or isinstance(other, Stream)):
            return self.start_digest == other.start_digest
        return super().is_same_as(other)


@dataclass(eq=False)
class Files(TextSource):
    paths: list[Path]
    column: str
    encoding: str | None

    def pieces(self) -> Iterator[str]:
        for index, path in enumerate(self.paths):
            if index:
                yield SEPARATOR
            yield from read_file(path, self.column, self.encoding)

    def documents(self) -> Iterator[str]:
        for path in self.paths:
            if file_kind(path) in TABLE_KINDS:
                yield from read_rows(path, self.column, self.encoding)
            else:
                yield "".join(read_file(path, self.column, self.encoding))

    def overlaps(self, other: Source) -> bool:
        return super().overlaps(other) or (isinstance(other, Files) and self.without(other) is not self)

    def without(self, others: "Files") -> "Files":
        """These files less any copy of the others."""
        sizes = {path.stat().st_size for path in others.paths}
        unwanted = {digest([path]) for path in others.paths}
        kept = [path for path in self.paths if path.stat().st_size not in sizes or digest([path]) not in unwanted]
        return self if len(kept) == len(self.paths) else Files(kept, self.column, self.encoding)


@dataclass(eq=False)
class DatasetSplit(TextSource):
    name: str
    rows: Any
    column: str

    def pieces(self) -> Iterator[str]:
        return joined(self.documents())

    def documents(self) -> Iterator[str]:
        column = find_column(self.column, self.rows.column_names, self.name)
        batches = self.rows.select_columns([column]).iter(batch_size=1024)
        return texts_in((cell for batch in batches for cell in batch[column]), self.name, column)


@dataclass(eq=False)
class Stream(DatasetSplit):
    """A data set that may have no end in reach, so only its start is ever read.

    Attributes:
        turns: Which rows of each 20 belong to it. Held-out rows are dealt out of a training stream so.
    """

    turns: range = ALL_TURNS

    @cached_property
    def digest(self) -> str:
        return self.start_digest

    def documents(self) -> Iterator[str]:
        rows = (
            row for index, row in enumerate(streamed_rows(self.rows, self.name)) if index % len(ALL_TURNS) in self.turns
        )
        return texts_in((row[find_column(self.column, list(row), self.name)] for row in rows), self.name, self.column)


def streamed_rows(rows: Iterable[Any], name: str) -> Iterator[Any]:
    try:
        yield from rows
    except Exception as error:  # the library raises many kinds, all about the network or the files
        raise InputError(
            f"Streaming {name} failed: {first_line(error, 2)} Check its files and the connection."
        ) from error


def files_by_split(key: str, name: Name, kinds: set[str], merges: bool) -> dict[str, list[Path]] | None:
    """None if the name is a data set's. With `merges`, a folder is one text unless every file names its split."""
    path = local_path(key, name)
    if path is None:
        return None
    return {UNSPLIT: [path]} if path.is_file() else _folder_splits(key, path, kinds, merges)


def local_path(key: str, name: Name) -> Path | None:
    """The file or folder that a name stands for. None if it is a data set, on the hub or on disk."""
    if isinstance(name, Request):
        return None
    path = Path(name).expanduser()
    if not name.strip():
        raise InputError(f"{key} is empty. Name a file, a folder or a hub data set.")
    if path.exists():
        return None if path.is_dir() and _is_dataset(path) else path
    on_hub = re.fullmatch(r"[\w-]+/[\w.-]+", name) and file_kind(path) not in TEXT_KINDS | TABLE_KINDS
    if on_hub and not path.parent.is_dir():
        return None
    beside = nearest(path.name, (file.name for file in path.parent.iterdir())) if path.parent.is_dir() else ""
    raise InputError(
        f"{key} is {name}, but there is no such file or folder. "
        + (f"The nearest there are: {beside}." if beside else "A hub data set is named as owner/name.")
    )


def _is_dataset(folder: Path) -> bool:
    card = folder / "README.md"
    described = card.is_file() and re.search(r"^(configs|dataset_info):", card.read_text("utf-8", "replace"), re.M)
    return bool(described) or was_saved_to_disk(folder)


def _folder_splits(key: str, folder: Path, kinds: set[str], merges: bool) -> dict[str, list[Path]]:
    present = input_files(folder)
    readable = [file for file in present if file_kind(file) in kinds]
    usable = [file for file in readable if file.stem.upper() not in ("README", "LICENSE")]
    if not usable:
        listed = ", ".join(sorted(kinds))
        raise InputError(
            f"{key} is the folder {folder}, which has no data file. Its files must end in one of {listed}."
        )
    strays = sorted(set(present) - set(usable))
    if strays:
        note(f"Skipped {len(strays)} files in {folder} that aren't text data, such as {strays[0].name}.")
    by_split: dict[str, list[Path]] = defaultdict(list)
    for file in usable:
        words = re.split(r"[^a-z]+", str(file.relative_to(folder)).lower())
        by_split[next((SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS), UNSPLIT)].append(file)
    if UNSPLIT in by_split and "train" in by_split and len(by_split) > 2:
        raise InputError(
            f"{key} is the folder {folder}, whose files are named after splits, except {by_split[UNSPLIT][0].name}. "
            "Move that file, or name the files in data.train, data.validation and data.test."
        )
    if UNSPLIT in by_split:
        held_out = {} if merges else _plainly_held_out(folder, usable)
        if not held_out:
            return {UNSPLIT: usable}
        named = {file for files in held_out.values() for file in files}
        by_split = {"train": [file for file in usable if file not in named]} | held_out
    parts = (f"{files[0].name}{' and others' * (len(files) > 1)} for {split}" for split, files in by_split.items())
    say(f"Going by their names, {folder} has {', '.join(parts)}.")
    return by_split


def _plainly_held_out(folder: Path, files: list[Path]) -> dict[str, list[Path]]:
    """Among documents, test.txt, wiki.test.txt and a_test.txt beside a.txt name a split, and blood-test.txt doesn't."""

    def words_of(name: str) -> list[str]:
        return re.findall(r"[^\W\d_]+", name.lower())

    def topic(words: list[str]) -> tuple[str, ...]:
        return tuple(word for word in words if word not in _SPLIT_NAMES and word not in ("data", "set", "split", "of"))

    stems = {file: words_of(Path(file.name.removesuffix(".gz")).stem) for file in files}
    topics = Counter(topic(words) for words in stems.values())
    found: dict[str, list[Path]] = defaultdict(list)
    for file, stem in stems.items():
        words = [
            word
            for name in file.relative_to(folder).parent.parts
            for word in words_of(name)
            if not topic(words_of(name))
        ]
        words += stem if not topic(stem) or topics[topic(stem)] > 1 else file.name.lower().split(".")[1:]
        split = next((_SPLIT_NAMES[word] for word in words if word in _SPLIT_NAMES), "train")
        if split != "train":
            found[split].append(file)
    return found
