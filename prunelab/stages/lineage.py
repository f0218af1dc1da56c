"""What each stage left, and the record of it that follows a model into its exports."""

import json
from pathlib import Path
from typing import Any

from torch import nn

from prunelab.core.grids import GRIDS, GROUP
from prunelab.pruning.report import HISTORY, StageReport, count_zeros
from prunelab.pruning.shrinking.goal import parameter_count
from prunelab.stages.base import Stage
from prunelab.stages.context import Context
from prunelab.stages.description import settings_of

_SCALE_BYTES = 2


def report_on(stage: Stage, context: Context, seconds: float) -> StageReport:
    size = size_of_model(context)
    return StageReport(name=stage.name, title=stage.title, settings=settings_of(stage), seconds=seconds, **size)


def size_of_model(context: Context) -> dict[str, Any]:
    rounded, targets = context.rounded_zeros(), context.scope.targets
    pruned = sum(count_zeros(target.values()) - rounded.get(target.path, 0) for target in targets)
    return {
        "parameters": parameter_count(context.network),
        "sparsity": pruned / max(1, sum(target.size for target in targets)),
        "packed_bytes": _packed_bytes(context),
    }


def _packed_bytes(context: Context) -> int:
    """What the packed format takes for the parameters: the values that aren't zero, and a bit for each place."""
    bits: dict[Any, int] = {}
    for selection, name in context.quantized.items():
        rounded = [target for target in context.scopes[selection].targets if target.shape[1] % GROUP == 0]
        bits |= dict.fromkeys((target.weight for target in rounded), GRIDS[name].bits)
    total = 0
    for weight in context.network.parameters():
        size, values = weight.numel(), weight.numel() - count_zeros(weight)
        if weight in bits:
            total += (values * bits[weight] + size) // 8 + _SCALE_BYTES * size // GROUP
        else:
            width = context.stored_width or weight.element_size()
            total += min(size * width, values * width + size // 8)
    return total


def remember(network: nn.Module, reports: list[StageReport], starting_parameters: int) -> None:
    """For `save`, which is given nothing but the network."""
    history = vars(network).setdefault(HISTORY, {"parameters": starting_parameters, "lineage": []})
    history["lineage"] += [report.for_export() for report in reports]


def first_parameters(network: nn.Module) -> int:
    """How many the first dense model had, if this one has been through stages here or comes from an export."""
    name = getattr(network, "name_or_path", None)
    manifest = Path(name, "prunelab.json") if name else None
    origin = json.loads(manifest.read_bytes()).get("origin") if manifest and manifest.is_file() else None
    return (origin or {}).get("parameters") or vars(network).get(HISTORY, {}).get("parameters", 0)
