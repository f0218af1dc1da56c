"""What a model brings with it from the runs that quantised it."""

from collections.abc import Sequence
from itertools import dropwhile, takewhile
from typing import Any

from torch import Tensor, nn

from prunelab.core.grids import CHANCE_ZEROS, GRIDS
from prunelab.models.kinds import target_at
from prunelab.pruning.methods.base import ScoredMethod
from prunelab.pruning.rounding import token_matrices
from prunelab.stages.quantize import Quantize

Lineage = Sequence[dict[str, Any]]


def roundings_of(lineage: Lineage) -> list[Quantize]:
    """What put a model's weights on their grids, in order, as far as nothing has moved them since."""
    latest_first = dropwhile(_may_follow_rounding, reversed(lineage))
    found: dict[str, Quantize] = {}
    for stage in takewhile(lambda stage: _format_of(stage) or _keeps_weights(stage), latest_first):
        settings = stage["settings"]
        if _format_of(stage):
            layers = {key: settings.get(key) for key in ("include", "exclude")}
            if "rounded" in stage:
                layers = {"include": stage["rounded"]}
            rounding = found.setdefault(str(layers), Quantize(_format_of(stage), **layers))
            rounding.embeddings = rounding.embeddings or settings.get("embeddings")
            rounding.repeats = True
    return list(found.values())[::-1]


def is_rounded_without_masks(lineage: Lineage) -> bool:
    return bool(roundings_of(lineage)) and not any(map(_is_masked, lineage))


def only_rounded(network: nn.Module, lineage: Lineage) -> set[Tensor]:
    """The weights whose zeros all come from rounding. Beside a mask's zeros, rounding's can't be told apart."""
    roundings = roundings_of(lineage)
    of_embeddings = [GRIDS[each.embeddings] for each in roundings if each.embeddings]
    embeddings = token_matrices(network).values() if of_embeddings else ()
    found: set[Tensor] = {weight for weight in embeddings if any(grid.holds(weight.detach()) for grid in of_embeddings)}
    if not is_rounded_without_masks(lineage):
        return found
    grids = {GRIDS[str(each.format)] for each in roundings}
    modules = dict(network.named_modules(remove_duplicate=False))
    targets = (target_at(path, modules) for path, weight in network.named_parameters() if weight.ndim > 1)
    return found | {each.weight for each in targets if each.known and any(grid.holds(each.matrix()) for grid in grids)}


def _format_of(stage: dict[str, Any]) -> Any:
    key = {"Quantize": "format", "Prune": "quantize"}.get(stage["name"])
    return key and stage["settings"].get(key)


def _may_follow_rounding(stage: dict[str, Any]) -> bool:
    """With no rounding after it, a Prune that would move the weights off their grid is refused."""
    return not _format_of(stage) and (stage["name"] == "Prune" or _keeps_weights(stage))


def _keeps_weights(stage: dict[str, Any]) -> bool:
    settings = stage["settings"]
    only_ranks = settings.get("method") in [kind.__name__ for kind in ScoredMethod.__subclasses__()]
    only_masks = stage["name"] == "Prune" and only_ranks and "reconstruction" not in settings
    return only_masks or bool(stage.get("skipped")) or (stage["name"] == "Train" and not stage.get("steps"))


def _is_masked(stage: dict[str, Any]) -> bool:
    return stage.get("sparsity", 0) > (0 if stage["name"] == "Prune" else CHANCE_ZEROS)
