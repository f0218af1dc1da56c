"""Read a text file: as UTF-8, as its byte-order mark says, or in the encoding that the user names."""

import codecs
import gzip
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import webencodings

from prunelab.core.errors import InputError

LONGEST_LINE = 2**29  # characters; a JSON list of rows may be all on one line
_BYTES_AT_ONCE = 2**20
_NAME_THE_ENCODING = "Save it as UTF-8, or name its encoding in data.encoding, such as cp1252."


def file_kind(path: Path) -> str:
    """The suffix in lower case, seen through `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def open_bytes(path: Path) -> Any:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def check_encoding(encoding: str | None) -> None:
    try:
        "a".encode(encoding or "utf-8")
    except LookupError:
        raise InputError(
            f"data.encoding is {encoding}, which Python doesn't know. Use a name such as cp1252."
        ) from None


def text_pieces(path: Path, encoding: str | None = None, advice: str = _NAME_THE_ENCODING) -> Iterator[str]:
    """The text a piece at a time, with \\n for every line ending."""
    codec = codecs.lookup(encoding or "utf-8")
    decoder = webencodings.IncrementalDecoder(webencodings.Encoding(codec.name, codec), errors="strict")
    newlines = io.IncrementalNewlineDecoder(decoder, translate=True)
    line = 1
    with open_bytes(path) as stream:
        while True:
            chunk = stream.read(_BYTES_AT_ONCE)
            try:
                piece = newlines.decode(chunk, final=not chunk)
            except UnicodeError as error:
                if isinstance(error, UnicodeDecodeError):
                    line += error.object.count(b"\n", 0, error.start)
                raise InputError(f"Line {line} of {path} isn't {encoding or 'UTF-8'} text. {advice}") from None
            if "\0" in piece:  # valid in UTF-8, but what UTF-16 and binary files look like
                line += piece.count("\n", 0, piece.index("\0"))
                raise InputError(f"Line {line} of {path} has a zero byte, so it isn't plain text. {advice}")
            line += piece.count("\n")
            yield piece
            if not chunk:
                return


def text_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Each line with its ending."""
    begun: list[str] = []
    for piece in text_pieces(path, encoding):
        for part in io.StringIO(piece):
            begun.append(part)
            if part.endswith("\n"):
                yield "".join(begun)
                begun = []
        if sum(map(len, begun)) > LONGEST_LINE:
            raise InputError(f"{path} has a line of over {LONGEST_LINE:,} characters. Write a row to a line.")
    if begun:
        yield "".join(begun)
