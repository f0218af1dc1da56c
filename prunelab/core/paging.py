"""Tensors that live in files, and are in memory only while they are used.

A mapped tensor is an ordinary one to all other code. The system can take its pages back when memory is short, and a
thread gives them back sooner, so that the process stays small.
"""

import ctypes
import json
import math
import mmap
import sys
import threading
import time
import warnings
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np
import psutil
import torch
from safetensors import safe_open
from torch import Tensor

from prunelab.compat.overrides import Interceptor
from prunelab.core.errors import InputError
from prunelab.core.files import cache_folder, naming_a_full_disk

VALUES_AT_ONCE = 2**22
_ALIGNMENT = 64  # as torch allocates, so that kernels take the same paths
_LEAST_FILE = 2**26
_GROWTH_ALLOWED = 2**26
_POLL_SECONDS = 0.005
_M_MMAP_THRESHOLD = -3
_DTYPES = {"BOOL": torch.bool, "BF16": torch.bfloat16, "C64": torch.complex64}
_DTYPES |= {f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)}
_DTYPES |= {
    f"{kind[0].upper()}{bits}": getattr(torch, f"{kind}{bits}") for kind in ("int", "uint") for bits in (8, 16, 32, 64)
}
_DTYPES |= {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2}

_mappings: "weakref.WeakKeyDictionary[mmap.mmap, int | None]" = weakref.WeakKeyDictionary()  # where each Spill's begins
_lock = threading.Lock()
_pager: threading.Thread | None = None


class Spill:
    """Copies tensors into nameless files, which vanish with the last of their tensors, or with the process."""

    def __init__(self) -> None:
        self._size = self._used = 0

    def __call__(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or tensor.dtype
        size = tensor.numel() * dtype.itemsize
        if not size:
            return tensor.detach().to("cpu", dtype)
        with naming_a_full_disk(f"the offloaded tensors in {cache_folder()}"):
            if self._used + size > self._size:
                self._begin_file(max(size, 2 * self._size, _LEAST_FILE))
            # Through the file, where a full disk is an error. Through the mapping, it would kill the process.
            self._file.seek(start := self._used)
            for part in tensor.detach().reshape(-1).split(VALUES_AT_ONCE):
                self._file.write(part.to("cpu", dtype).contiguous().view(torch.uint8).numpy().data)
            self._file.flush()
        self._used += size + -size % _ALIGNMENT
        return torch.frombuffer(self._mapping, dtype=dtype, count=tensor.numel(), offset=start).view(tensor.shape)

    def _begin_file(self, size: int) -> None:
        cache_folder().mkdir(parents=True, exist_ok=True)
        self._file = TemporaryFile(dir=cache_folder())  # noqa: SIM115 - it lives as long as its mapping
        self._file.truncate(size)
        self._mapping, self._size, self._used = mmap.mmap(self._file.fileno(), size), size, 0
        weakref.finalize(self._mapping, self._file.close)
        page_out(self._mapping, np.frombuffer(self._mapping, np.uint8).ctypes.data)


def spiller(on_disk: bool) -> Callable[..., Tensor]:
    """A new Spill, or else its twin that leaves tensors in memory."""
    return Spill() if on_disk else lambda tensor, dtype=None: tensor.to(dtype=dtype)


class _Spilling(Interceptor):
    _COPYING = frozenset({"cat", "stack", "clone", "contiguous", "index_select"})

    def __init__(self) -> None:
        super().__init__()
        self._spill = Spill()

    def call(self, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = func(*args, **kwargs)
        copied = getattr(func, "__name__", "") in self._COPYING and not (args and result is args[0])
        return self._spill(result) if copied and result.is_cpu and result.ndim > 1 else result


def spilling(on_disk: bool) -> AbstractContextManager[Any]:
    """Spill the matrices that code rearranges, as transformers does with experts in loading and in saving."""
    return _Spilling() if on_disk else nullcontext()


def mapped_tensors(file: Path) -> dict[str, Tensor]:
    """Those of a safetensors file, read-only. A writable mapping would be refused if it were larger than memory."""
    with safe_open(file, "numpy"), file.open("rb") as stream:  # which checks the header
        mapping = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    start = 8 + int.from_bytes(mapping[:8], "little")
    header, tensors = json.loads(mapping[8:start]), {}
    for name in sorted(header.keys() - {"__metadata__"}):
        shape, (offset, _) = header[name]["shape"], header[name]["data_offsets"]
        dtype = _DTYPES.get(header[name]["dtype"])
        if dtype is None:
            raise InputError(f"{file} has {name} in {header[name]['dtype']}, which isn't a plain float or integer.")
        count = math.prod(shape)
        if count:
            with warnings.catch_warnings(action="ignore"):  # that it isn't writable
                tensors[name] = torch.frombuffer(mapping, dtype=dtype, count=count, offset=start + offset).view(shape)
        else:
            tensors[name] = torch.empty(shape, dtype=dtype)
    page_out(mapping)
    return tensors


def is_spilled(tensor: Tensor) -> bool:
    return _place(tensor) is not None


def read_ahead(tensor: Tensor) -> None:
    """Have the system start on reading a spilled tensor."""
    place = _place(tensor)
    if place and hasattr(mmap, "MADV_WILLNEED"):
        mapping, start = place
        mapping.madvise(mmap.MADV_WILLNEED, start - start % mmap.PAGESIZE, tensor.nbytes)


def _place(tensor: Tensor) -> tuple[mmap.mmap, int] | None:
    with _lock:
        offsets = [(mapping, tensor.data_ptr() - start) for mapping, start in _mappings.items() if start]
    return next(((mapping, offset) for mapping, offset in offsets if 0 <= offset < len(mapping)), None)


def page_out(mapping: mmap.mmap, address: int | None = None) -> None:
    """From now on, keep a mapped file's pages from piling up in the process."""
    global _pager
    with _lock:
        _mappings[mapping] = address
        if hasattr(mmap, "MADV_DONTNEED") and not (_pager and _pager.is_alive()):  # Windows trims them by itself
            _pager = threading.Thread(target=_drop_pages, name="prunelab pager", daemon=True)
            _pager.start()


def _drop_pages() -> None:
    """Dropping is safe at any moment: a page is read again when it is next touched, with what was written to it."""
    global _pager
    process, floor = psutil.Process(), 0
    while True:
        with _lock:
            if not _mappings:
                _pager = None
                return
            resident = process.memory_info().rss
            if resident > floor + _GROWTH_ALLOWED:
                _drop_all()
                floor = resident = process.memory_info().rss
        floor = min(floor, resident)
        time.sleep(_POLL_SECONDS)


def _drop_all() -> None:
    for mapping in _mappings:
        mapping.madvise(mmap.MADV_DONTNEED)


def trim_heap(from_now_on: bool = False) -> None:
    """By default glibc keeps freed blocks of up to 32 MB, which is faster but can add a gigabyte."""
    library = ctypes.CDLL(None) if sys.platform == "linux" else None
    if library is not None and hasattr(library, "malloc_trim"):
        if from_now_on:
            library.mallopt(_M_MMAP_THRESHOLD, 2**20)
        library.malloc_trim(0)
