"""The machine's memory, battery and temperature, and this process's share of it."""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch
from pydantic import ByteSize, TypeAdapter, ValidationError

from prunelab.core.errors import InputError
from prunelab.core.slurm import job_memory

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def parse_size(key: str, value: int | str) -> int:
    with suppress(ValidationError):
        size = TypeAdapter(ByteSize).validate_python(re.sub(r"(?i)(?<=[kmgti])$", "b", str(value).strip()))
        if size >= 2**20:
            return int(size)
    raise InputError(f"{key} is {value}, but it must be a size with its unit, such as 6GB or 512MiB.")


def used_memory(device: torch.device) -> int:
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else psutil.Process().memory_info().rss


def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[1]
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _limits())])


def free_memory(device: torch.device) -> int:
    """What this process could still take."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return min([psutil.virtual_memory().available, *(limit - used for limit, used in _limits())])


def _limits() -> list[tuple[int, int]]:
    asked = job_memory()
    return _container_limits() + ([(asked, psutil.Process().memory_info().rss)] if asked else [])


def _container_limits() -> list[tuple[int, int]]:
    """The limit of each control group that holds this process, and its use without the file cache."""
    membership = _MEMBERSHIP.read_text() if _MEMBERSHIP.exists() else ""

    def groups(hierarchy: str) -> list[Path]:
        own = re.search(rf"^{hierarchy}:/(.*)$", membership, re.MULTILINE)
        group = Path(own[1] if own else "")
        return [group, *group.parents]

    version_2 = [(_CGROUPS / each / "memory.max", "anon") for each in groups("0:")]
    version_1 = [(_CGROUPS / "memory" / each / "memory.limit_in_bytes", "total_rss") for each in groups(r"\d+:memory")]
    limits = []
    for file, field in version_2 + version_1:
        if file.is_file() and (text := file.read_text().strip()).isdecimal():
            used = re.search(rf"^{field} (\d+)", file.with_name("memory.stat").read_text(), re.MULTILINE)
            limits.append((int(text), int(used[1]) if used else 0))
    return limits


def battery() -> tuple[float, bool] | None:
    """The charge from 0 to 1, and whether the machine is plugged in."""
    reading = getattr(psutil, "sensors_battery", lambda: None)()
    return None if reading is None else (reading.percent / 100, bool(reading.power_plugged))


def temperature() -> float | None:
    """The hottest sensor, in degrees Celsius."""
    groups: dict[str, Any] = getattr(psutil, "sensors_temperatures", dict)()
    return max((sensor.current for sensors in groups.values() for sensor in sensors), default=None)


def lower_priority() -> None:
    process = psutil.Process()
    if sys.platform == "win32":
        process.nice(psutil.IDLE_PRIORITY_CLASS)
        return
    for thread in [each.id for each in process.threads()] if sys.platform == "linux" else [0]:  # Linux has one each
        os.setpriority(os.PRIO_PROCESS, thread, 19)
