"""Files that appear whole or not at all, and their hashes."""

import errno
import hashlib
import json
import os
import shlex
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from prunelab.core.errors import InputError

AFTER_A_FULL_DISK = "Free some space, and run the same command again."
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def atomic(path: Path, private: bool = False) -> Iterator[Path]:
    """Yield a place to write a file or a folder, which takes the name `path` only if all goes well.

    Only its owner can read a `private` one.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    _remove(partial)  # left by a process that was killed
    try:
        with naming_a_full_disk(path):
            partial.touch(0o600 if private else 0o666)
            usual_mode = partial.stat().st_mode  # what the umask allows; safetensors would let only the owner read
            partial.unlink()
            yield partial
            for file in files_in(partial):
                if file.stat().st_mode != usual_mode:
                    file.chmod(usual_mode)
                with file.open("r+b") as written:
                    os.fsync(written.fileno())
            if partial.is_dir():
                _remove(path)  # a folder can't be renamed over another
            partial.replace(path)
    finally:
        _remove(partial)


@contextmanager
def naming_a_full_disk(what: Path | str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_space(error) or AFTER_A_FULL_DISK in str(error):
            raise
        raise OSError(
            f"The disk has no room for {what}. What was saved before is intact. {AFTER_A_FULL_DISK}"
        ) from error


def is_out_of_space(error: BaseException | None) -> bool:
    """Libraries wrap the system's error in their own, or only quote it."""
    while error is not None and not any(os.strerror(code) in str(error) for code in _NO_ROOM):
        error = error.__cause__ or error.__context__
    return error is not None


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def files_in(path: Path) -> list[Path]:
    """A file itself, or the files below a folder that aren't hidden, in a fixed order."""
    if not path.is_dir():
        return [path]
    visible = (file for file in path.rglob("*") if not any(part[0] == "." for part in file.relative_to(path).parts))
    return sorted(file for file in visible if file.is_file())


def input_files(path: Path) -> list[Path]:
    """`files_in`, without the runs, sweeps and exports that prunelab has written below the folder."""
    files = files_in(path)
    ours = {file.parent for file in files if _marks_output(file)} - {path}
    return [file for file in files if ours.isdisjoint(file.parents)]


def _marks_output(file: Path) -> bool:
    if file.name == "result.json":  # a name that anyone may use
        with file.open("rb") as stream:
            return b'"format_version"' in stream.read(64)
    return file.name in ("prunelab.json", "sweep.journal")


def size_of(path: Path) -> int:
    return sum(file.stat().st_size for file in files_in(path))


def digest(files: Iterable[Path]) -> str:
    """SHA-256 of the files' bytes, one after another."""
    total = hashlib.sha256()
    for file in files:
        with file.open("rb") as stream:
            hashlib.file_digest(stream, lambda: total)
    return total.hexdigest()


def without_nan(content: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    return json.loads(json.dumps(content), parse_constant=lambda _: None)


def write_json(path: Path, content: Any, private: bool = False) -> None:
    with atomic(path, private) as partial:
        partial.write_text(json.dumps(without_nan(content), indent=2) + "\n", encoding="utf-8")


def read_versioned_json(path: Path, newest: int) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
        check_version(content["format_version"], newest, str(path))
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged, or prunelab didn't write it ({error!r}).") from error
    return content


def check_version(version: int, newest: int, what: str) -> None:
    if version > newest:
        raise InputError(f"{what} has format version {version}, and this prunelab reads up to {newest}. Upgrade it.")


def cache_folder() -> Path:
    shared = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("PRUNELAB_CACHE") or shared / "prunelab")


def nearest_folder(path: Path) -> Path:
    """The path, or the first of its parents that exists."""
    return next(each for each in (path.absolute(), *path.absolute().parents) if each.exists())


def link_or_copy(source: Path, target: Path) -> None:
    with atomic(target) as partial:
        try:
            os.link(source, partial)
        except OSError:  # not every file system has hard links
            shutil.copyfile(source, partial)


def as_argument(path: Path | str) -> str:
    """For a command that the user may paste, where a leading dash would make it an option."""
    return shlex.quote(f"./{path}" if str(path).startswith("-") else str(path))
