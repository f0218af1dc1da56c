"""What a run ran on."""

import platform
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil
import torch

from prunelab import __version__

_PACKAGES = ("torch", "lightning", "transformers", "peft", "torchmetrics", "safetensors")


def describe_environment(device: torch.device) -> dict[str, Any]:
    hardware = {
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": _proc_field("cpuinfo", "model name") or platform.processor(),
        "threads": torch.get_num_threads(),
        "memory_bytes": psutil.virtual_memory().total,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
    }
    versions = {"prunelab": __version__, "python": platform.python_version()}
    return {"versions": versions | {name: version(name) for name in _PACKAGES}, "hardware": hardware}


def peak_memory_bytes() -> int:
    """The most memory that this process has had resident."""
    kilobytes = _proc_field("self/status", "VmHWM")
    if kilobytes:  # on Linux, getrusage would count the parent's peak too
        return 1024 * int(kilobytes.split()[0])
    peak = getattr(psutil.Process().memory_info(), "peak_wset", None)
    if peak:  # Windows
        return peak
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # macOS counts in bytes


def _proc_field(file: str, field: str) -> str | None:
    path = Path("/proc") / file
    match = re.search(rf"^{field}\s*:\s*(.+)$", path.read_text(), re.MULTILINE) if path.exists() else None
    return match[1] if match else None
