"""What each stage left, and the record of it that follows a model into its exports."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from prunelab.core.grids import GRIDS, GROUP
from prunelab.pruning.report import HISTORY, StageReport, count_zeros
from prunelab.pruning.rounding import token_matrices
from prunelab.pruning.shrinking.goal import parameter_count
from prunelab.stages.base import Stage
from prunelab.stages.context import Context
from prunelab.stages.description import settings_of

_SCALE_BYTES = 2


def report_on(stage: Stage, context: Context, seconds: float) -> StageReport:
    figures: dict[str, Any] = size_of_model(context) | {"seconds": seconds, "details": context.details}
    return StageReport(name=stage.name, title=stage.title, settings=settings_of(stage), **figures)


def size_of_model(context: Context) -> dict[str, Any]:
    rounded, targets = context.rounded_zeros(), context.scope.targets
    pruned = sum(count_zeros(target.values()) - rounded.get(target.path, 0) for target in targets)
    pruned -= context.held_rounded_zeros(targets)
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
    if context.quantized_embeddings:
        bits |= dict.fromkeys(token_matrices(context.network).values(), GRIDS[context.quantized_embeddings].bits)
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


class Ancestry(NamedTuple):
    """The first dense model's number of parameters, or 0 if that is this one, and the stages since."""

    parameters: int
    lineage: list[dict[str, Any]]


def ancestry(network: nn.Module, in_this_process: bool = True) -> Ancestry:
    """From the export that a network was loaded from, and the stages that it has been through `in_this_process`."""
    file, history = (
        Path(getattr(network, "name_or_path", None) or os.devnull, "prunelab.json"),
        vars(network).get(HISTORY, {}) if in_this_process else {},
    )
    manifest = json.loads(file.read_bytes()) if file.is_file() else {}
    parameters = (manifest.get("origin") or {}).get("parameters") or history.get("parameters") or 0
    return Ancestry(parameters, manifest.get("lineage", []) + history.get("lineage", []))
