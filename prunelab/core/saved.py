"""Files that torch.save writes: whole or not at all, checked before use, and read a little at a time."""

import hashlib
import mmap
import sys
import zipfile
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor, nn

from prunelab.core.files import atomic
from prunelab.core.notes import note
from prunelab.core.paging import is_spilled

_BYTES_AT_ONCE = 2**27


def save_tensors(content: Any, path: Path) -> None:
    with atomic(path) as partial, partial.open("wb") as file:  # given a name, torch hides why a write failed
        torch.save(content, file)


def read_checked(path: Path, key: str) -> dict[str, Any] | None:
    """None if the file isn't there, or is damaged."""
    return readable(path, key) if path.exists() and is_intact(path) else None


def streamed(path: Path, key: str) -> Iterator[tuple[str, Tensor]]:
    """The tensors under a key. What is read of a mapped file stays in memory until it closes, so it is reopened."""
    tensors, read = opened(path)[key], 0
    for name in list(tensors):
        if read > _BYTES_AT_ONCE:
            tensors, read = opened(path)[key], 0
        read += tensors[name].nbytes
        yield name, tensors[name]


def readable(path: Path, key: str) -> dict[str, Any] | None:
    try:
        saved = opened(path)
        saved[key]
    except Exception as error:  # a cut-off file fails in many ways
        _pass_over(path, f"can't be read ({type(error).__name__})")
        return None
    return saved


def is_intact(path: Path) -> bool:
    """torch stores a checksum with each tensor, and never looks at it."""
    try:
        with zipfile.ZipFile(path) as archive:
            intact = archive.testzip() is None
    except Exception:  # a damaged index fails in many ways
        intact = False
    if not intact:
        _pass_over(path, "doesn't match its checksums")
    return intact


def fingerprint(path: Path) -> str:
    """Of the tensors in a file, from the checksums that it has of them."""
    with zipfile.ZipFile(path) as archive:
        sums = [entry.CRC for entry in archive.infolist() if "/data/" in entry.filename]
    return hashlib.sha256(str(sums).encode()).hexdigest()


def opened(path: Path) -> dict[str, Any]:
    # Linux refuses a private mapping that is larger than memory.
    is_large = sys.platform == "linux" and path.stat().st_size > psutil.virtual_memory().total / 2
    with torch.serialization.set_default_mmap_options(mmap.MAP_SHARED) if is_large else nullcontext():
        return torch.load(path, "cpu", weights_only=True, mmap=True)


def _pass_over(path: Path, damage: str) -> None:
    damage = damage if zipfile.is_zipfile(path) else "is cut short"
    note(f"The checkpoint {path} {damage}, so it was skipped.")


def load_weights(network: nn.Module, path: Path) -> None:
    """From the state dict that a file has under `network`."""
    saved = opened(path)["network"]
    if not any(map(is_spilled, network.parameters())) or saved.keys() != network.state_dict().keys():
        network.load_state_dict(saved)
        return
    own = network.state_dict()
    for name, tensor in streamed(path, "network"):
        own[name].copy_(tensor)
