"""A run's figures of size, which go back to the first dense model."""

from torch import nn

from prunelab.pruning.report import PruningReport
from prunelab.pruning.shrinking.goal import parameter_count
from prunelab.runs.result import Origin, Sparsity
from prunelab.stages.context import Context
from prunelab.stages.cutting import Cutting
from prunelab.stages.runner import Runner
from prunelab.stages.shrink import Shrink


def sparsity_of(runner: Runner, report: PruningReport, origin: Origin | None) -> Sparsity:
    context, parameters = runner.context, parameter_count(runner.model)
    first = origin["parameters"] if origin else parameters
    if context.only_shrunk:
        return _after_shrinking(runner, report, origin)
    targeted = sum(layer.size for layer in report.layers)
    earlier, earlier_in_all = map(context.held_rounded_zeros, (context.scope.targets, context.masks.targets))
    pruned = report.model_sparsity - earlier_in_all / parameters
    figures = Sparsity(
        target=_target(context),
        achieved=max(0.0, report.sparsity - earlier / targeted),
        model=pruned if parameters == first else 1 - (1 - pruned) * parameters / first,
        unit="weights",
    )
    if report.rounded_zeros or earlier_in_all:
        rounded = context.rounded_zeros()
        figures["rounded"] = (sum(rounded.get(each.path, 0) for each in context.scope.targets) + earlier) / targeted
        figures["rounded_zeros"] = report.rounded_zeros + earlier_in_all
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
