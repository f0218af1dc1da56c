"""Tokenise a source once, and keep the tokens on disk."""

import hashlib
import mmap
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from filelock import FileLock

from prunelab.core.files import atomic, cache_folder
from prunelab.core.progress import progress_bar
from prunelab.data.sources import TextSource

_CHUNK_CHARACTERS = 2**21
_WORD_GAP = re.compile(r"(?<=\w) (?=\w)")
_CACHE_VERSION = 1
_STRETCH = 2**22
_DECODED_AT_ONCE, _CONTEXT = 2**16, 8


def tokenise(source: TextSource, tokenizer: Any, show_progress: bool) -> np.ndarray:
    """The source's token ids, with no special tokens added, mapped from the cache."""
    key = hashlib.sha256(f"{_CACHE_VERSION} {source.digest} {_definition(tokenizer)}".encode()).hexdigest()
    path = _token_folder() / f"{key[:32]}.int32"
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            with atomic(path, private=True) as partial, partial.open("wb") as stream:
                for chunk in progress_bar(
                    "Tokenising", "chunk", _chunks(source.pieces(), _CHUNK_CHARACTERS), shown=show_progress
                ):
                    stream.write(encode(chunk, tokenizer).tobytes())
    return _mapped(path)


def tokenise_start(source: TextSource, tokenizer: Any, limit: int | None, show_progress: bool) -> np.ndarray:
    """The first `limit` token ids. What a stream holds is only known once it is read, so nothing is looked up."""
    left = limit or sys.maxsize
    chunks = _chunks(source.pieces(), min(left, _CHUNK_CHARACTERS))

    def parts(left: int) -> Iterator[np.ndarray]:
        for chunk in progress_bar("Streaming", "chunk", chunks, shown=show_progress):
            ids = encode(chunk, tokenizer)[:left]
            yield ids
            left -= len(ids)
            if not left:
                return

    return cached(parts(left))


def transcoded(ids: np.ndarray, old: Any, new: Any) -> np.ndarray:
    """The same text, in another tokenizer's ids."""

    def texts() -> Iterator[str]:
        # Decoding a stretch alone could split a character, or drop a space.
        before, start = ids[:0], 0
        while start < len(ids):
            end = min(len(ids), start + _DECODED_AT_ONCE)
            while end < len(ids) and decoded(ids[max(0, end - _CONTEXT) : end]).endswith("\ufffd"):
                end += 1
            yield decoded(np.concatenate([before, ids[start:end]]))[len(decoded(before)) :]
            before, start = ids[max(0, end - _CONTEXT) : end], end

    def decoded(part: np.ndarray) -> str:
        return old.backend_tokenizer.decode(part.tolist(), skip_special_tokens=False)

    return cached(encode(chunk, new) for chunk in _chunks(texts(), _CHUNK_CHARACTERS))


def cached(parts: Iterable[np.ndarray]) -> np.ndarray:
    """The parts joined, mapped from a file that is named by its content."""
    folder, content = _token_folder(), hashlib.sha256()
    with TemporaryDirectory(dir=folder) as scratch:
        file = Path(scratch, "tokens")
        file.touch(0o600)
        with file.open("wb") as stream:
            for ids in parts:
                stream.write(ids.tobytes())
                content.update(ids.tobytes())
        return _mapped(file.replace(folder / f"{content.hexdigest()[:32]}.int32"))


def _token_folder() -> Path:
    """Tokens decode to the text, so only their owner may read them."""
    folder = cache_folder() / "tokens"
    folder.mkdir(parents=True, exist_ok=True)
    folder.chmod(0o700)
    return folder


def encode(text: str, tokenizer: Any) -> np.ndarray:
    ids = tokenizer(_valid_unicode(text), add_special_tokens=False, verbose=False)["input_ids"]
    return np.asarray(ids, dtype=np.int32)


class _Mapped(np.memmap):
    """Pickled as its place in the file, so that a loader's spawned workers don't each get a copy."""

    def __reduce__(self) -> Any:
        if self.filename is None or not self.flags.c_contiguous:
            return np.array(self).__reduce__()
        whole: Any = self
        while isinstance(whole.base, np.ndarray):
            whole = whole.base
        start = (self.ctypes.data - whole.ctypes.data) // self.itemsize
        return _mapped, (Path(self.filename), slice(start, start + len(self)))


def _mapped(path: Path, part: slice = slice(None)) -> np.ndarray:
    return _Mapped(path, dtype=np.int32, mode="r")[part] if path.stat().st_size else np.empty(0, np.int32)


def stretches(tokens: np.ndarray, overlap: int = 0, size: int = _STRETCH) -> Iterator[np.ndarray]:
    """Go through all tokens, without leaving the cache file's pages in this process's memory."""
    for start in range(0, len(tokens), size):
        yield tokens[start : start + size + overlap]
        if hasattr(mapping := getattr(tokens, "_mmap", None), "madvise"):
            mapping.madvise(mmap.MADV_DONTNEED)  # type: ignore[union-attr]


def _definition(tokenizer: Any) -> str:
    if hasattr(tokenizer, "backend_tokenizer"):
        return tokenizer.backend_tokenizer.to_str()
    return f"{type(tokenizer)} {tokenizer.init_kwargs} {sorted(tokenizer.get_vocab().items())}"


def _valid_unicode(text: str) -> str:
    # JSON can spell half a surrogate pair, which no tokenizer takes.
    return text if text.isascii() else text.encode(errors="replace").decode()


def _chunks(pieces: Iterable[str], size: int) -> Iterator[str]:
    """A text of well over `size` characters is cut before a space, where tokens end anyway."""
    waiting: list[str] = []
    length = 0
    for piece in pieces:
        waiting.append(piece)
        length += len(piece)
        while length > 1.25 * size:
            text = "".join(waiting)
            gap = _WORD_GAP.search(text, size, size + _CHUNK_CHARACTERS)
            cut = gap.start() if gap else min(len(text), size + _CHUNK_CHARACTERS)
            yield text[:cut]
            waiting, length = [text[cut:]], len(text) - cut
    if length:
        yield "".join(waiting)
