"""A run's figures of size, which go back to the first dense model."""

from torch import nn

from prunelab.pruning.report import PruningReport
from prunelab.pruning.shrinking.goal import parameter_count
from prunelab.runs.result import Origin, Sparsity
from prunelab.stages.context import Context
from prunelab.stages.cutting import Cutting
from prunelab.stages.inherited_rounding import is_rounded_without_masks
from prunelab.stages.runner import Runner
from prunelab.stages.shrink import Shrink


def sparsity_of(runner: Runner, report: PruningReport, origin: Origin | None) -> Sparsity:
    context, parameters = runner.context, parameter_count(runner.model)
    first = origin["parameters"] if origin else parameters
    if context.only_shrunk:
        return _after_shrinking(runner, report, origin)
    targeted = sum(layer.size for layer in report.layers)
    # Beside masks, an earlier run's rounding left zeros that are held too. Pruning further takes them over.
    is_free = is_rounded_without_masks(runner.stages.sections.lineage)
    keeps_rounding = origin and origin.get("inherited") and not is_free and not any(context.pruned.values())
    earlier = origin.get("rounded_zeros", 0) if origin and keeps_rounding else 0
    pruned = report.model_sparsity - earlier / parameters
    figures = Sparsity(
        target=_target(context),
        achieved=max(0.0, report.sparsity - earlier / targeted),
        model=pruned if parameters == first else 1 - (1 - pruned) * parameters / first,
        unit="weights",
    )
    if report.rounded_zeros or earlier:
        rounded = context.rounded_zeros()
        figures["rounded"] = (sum(rounded.get(each.path, 0) for each in context.scope.targets) + earlier) / targeted
        figures["rounded_zeros"] = report.rounded_zeros + earlier
    return figures


def _target(context: Context) -> float:
    """Stages may aim at other sparsities in other layers."""
    if len(context.pruned) < 2:
        return max(context.pruned.values(), default=0.0)
    aims: dict[str, float] = {}
    for selection, sparsity in sorted(context.pruned.items(), key=lambda item: item[1]):
        aims |= {target.path: sparsity for target in context.scopes[selection].targets}
    targets = context.scope.targets
    return sum(aims[target.path] * target.size for target in targets) / sum(target.size for target in targets)


def _after_shrinking(runner: Runner, report: PruningReport, origin: Origin | None) -> Sparsity:
    parameters = parameter_count(runner.model)
    masked = _pruned_zeros(runner.model, origin) if origin and origin.get("inherited") else 0
    removed = 1 - (parameters - masked) / origin["parameters"] if origin else report.model_sparsity
    *earlier, last = (stage for stage in runner.stages[: runner.done] if isinstance(stage, Cutting))
    if isinstance(last, Shrink) or earlier:
        achieved = 1 - parameters / runner.context.first_parameters
        target = 1 - last.goal.share if isinstance(last, Shrink) and not last.macs else achieved
        return Sparsity(target=target, achieved=achieved, model=removed, unit="parameters")
    settings = last.settings
    return Sparsity(target=settings.sparsity, achieved=report.sparsity, model=removed, unit=str(settings.pattern))


def _pruned_zeros(network: nn.Module, origin: Origin) -> int:
    """What is left of an earlier run's masks."""
    embeddings = {module.weight for module in network.modules() if isinstance(module, nn.Embedding)}
    matrices = (weight for weight in network.parameters() if weight.ndim > 1 and weight not in embeddings)
    zeros = sum(weight.numel() - int(weight.count_nonzero()) for weight in matrices)
    return max(0, zeros - origin.get("rounded_zeros", 0))
