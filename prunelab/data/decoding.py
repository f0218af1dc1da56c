"""Open text files however they were saved."""

import codecs
import gzip
import io
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Any

import chardet

from prunelab.core.errors import InputError
from prunelab.core.notes import note

# By chardet's names. Shift JIS is read as Windows writes it, which is a superset.
_NAMES = ["UTF-8", "UTF-8-SIG", "UTF-16", "UTF-16LE", "UTF-16BE", "UTF-32", "GB18030", "Big5", "KOI8-R", "ISO-8859-5"]
_NAMES += ["EUC-JP", "IBM866", "CP874", "CP932", "CP949", *(f"Windows-{page}" for page in range(1250, 1257))]
_ENCODINGS = {name.upper(): name for name in _NAMES} | {"SHIFT_JIS": "CP932", "EUC-KR": "CP949", "TIS-620": "CP874"}
_BYTES_JUDGED = 2**14
_PRIORS = {"Windows-1252": 0.04}  # an accent or two fit any code page


def file_kind(path: Path) -> str:
    """The suffix in lower case, seen through `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def open_bytes(path: Path) -> Any:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def open_text(path: Path) -> IO[str]:
    with open_bytes(path) as stream:  # plain ASCII says nothing of the encoding, and a corpus may not fit in memory
        lines = iter(partial(stream.readline, 2**16), b"")
        sample = b"".join(islice((line for line in lines if not line.isascii() or b"\0" in line), 1000))
    if b"\0" not in sample and _is_utf8(sample):  # chardet takes a lone £ for another code page
        return io.TextIOWrapper(open_bytes(path), encoding="utf-8-sig")
    guesses = [
        (guess["confidence"] + _PRIORS.get(name, 0), name)
        for guess in chardet.detect_all(sample, ignore_threshold=True, max_bytes=_BYTES_JUDGED)
        if (name := _ENCODINGS.get((guess["encoding"] or "").upper()))
    ]
    if (encoding := max(guesses, default=(0, None))[1]) is None:
        raise InputError(f"{path} isn't text, or its encoding can't be told. Save it as UTF-8.")
    if not encoding.lower().startswith("utf"):
        _refuse_damaged_utf8(path, sample)
        note(f"{path} isn't UTF-8, so it was read as {encoding}. If that is wrong, save it as UTF-8")
    return io.TextIOWrapper(open_bytes(path), encoding=encoding)


def _is_utf8(sample: bytes) -> bool:
    try:
        codecs.getincrementaldecoder("utf-8")().decode(sample)  # which lets the sample end inside a character
    except UnicodeDecodeError:
        return False
    return True


def _refuse_damaged_utf8(path: Path, sample: bytes) -> None:
    valid = sample.decode(errors="ignore")
    if sum(not character.isascii() for character in valid) > (strays := len(sample) - len(valid.encode())):
        raise InputError(f"{path} is UTF-8 but for {strays} bytes that aren't. Fix them, and save it as UTF-8.")
