"""Notice when a finished run's exports have been damaged."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, TypedDict

from safetensors import SafetensorError, safe_open

from prunelab.core.files import atomic, digest, files_in, size_of
from prunelab.core.notes import note
from prunelab.export.manifest import read_manifest

_WEIGHTS = (".safetensors", ".gguf", ".onnx")  # users may well edit the other files


class Exports(TypedDict, total=False):
    """The `export` of result.json."""

    dtype: str
    bytes: dict[str, int]
    dense_bytes: int
    verified: bool
    sha256: dict[str, dict[str, str]]
    gguf_type: Any
    artifact: str


def checksums(export: Path) -> dict[str, str]:
    """The SHA-256 of each file, by its path in the run's folder."""
    sealed = (read_manifest(export) or {}).get("sha256", {})  # taken a moment ago
    return {
        file.relative_to(export.parent).as_posix(): sealed.get(file.relative_to(export).as_posix()) or digest([file])
        for file in files_in(export)
    }


def is_damaged(export: Path, name: str, exports: Exports) -> bool:
    for path, expected in exports.get("sha256", {}).get(name, {}).items():
        file = export.parent / path
        if not file.is_file() or (file.suffix in _WEIGHTS and digest([file]) != expected):
            return True
    if export.is_file():
        return export.stat().st_size != exports["bytes"][name]
    try:
        for file in export.glob("*.json"):
            json.loads(file.read_bytes())
        for file in export.glob("*.safetensors"):
            safe_open(file, "numpy")
    except (ValueError, SafetensorError):
        return True
    return False


def is_as_written(export: Path, name: str, exports: Exports) -> bool:
    """Whether all that is there is what a run wrote, so that replacing it loses nothing of the user's."""
    recorded = exports.get("sha256", {}).get(name)
    if recorded is None:
        return size_of(export) == exports["bytes"].get(name)
    return (
        _contents(export).items()
        <= {Path(path).relative_to(export.name): each for path, each in recorded.items()}.items()
    )


@contextmanager
def replacing(export: Path, is_ours: bool = False) -> Iterator[Path]:
    """`atomic`, but whatever is in the way is kept, unless it is ours or the new export has all of it too."""
    with atomic(export) as partial:
        yield partial
        if export.exists() and not is_ours and not _contents(export).items() <= _contents(partial).items():
            note(f"{export} had other content, which is kept as {set_aside(export, 'kept').name}")


def _contents(export: Path) -> dict[Path, str]:
    """Hidden files too."""
    files = [file for file in export.rglob("*") if file.is_file()] if export.is_dir() else [export]
    return {file.relative_to(export): digest([file]) for file in files}


def set_aside(export: Path, why: str = "damaged") -> Path:
    names = (export.with_name(f"{export.name}.{why}-{number}") for number in count(1))
    return export.rename(next(name for name in names if not name.exists()))
