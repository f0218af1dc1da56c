"""A run's figures of size, which go back to the first dense model."""

from torch import nn

from prunelab.pruning.report import PruningReport
from prunelab.pruning.session import PruningSession
from prunelab.pruning.shrinking.goal import parameter_count
from prunelab.runs.result import Origin, Sparsity


def sparsity_of(session: PruningSession, report: PruningReport, origin: Origin | None) -> Sparsity:
    settings, parameters = session.settings, parameter_count(session.network)
    first = origin["parameters"] if origin else parameters
    if settings.shrinks:
        masked = _pruned_zeros(session.network, origin) if origin and origin.get("inherited") else 0
        removed = 1 - (parameters - masked) / first if origin else report.model_sparsity
        if settings.goal:
            return Sparsity(
                target=1 - settings.goal.share, achieved=report.model_sparsity, model=removed, unit="parameters"
            )
        return Sparsity(target=settings.sparsity, achieved=report.sparsity, model=removed, unit=str(settings.pattern))
    targeted = sum(layer.size for layer in report.layers)
    # An earlier run's rounding left zeros too. Pruning further takes them over.
    earlier = origin.get("rounded_zeros", 0) if origin and origin.get("inherited") and not settings.sparsity else 0
    pruned = report.model_sparsity - earlier / parameters
    figures = Sparsity(
        target=settings.sparsity,
        achieved=max(0.0, report.sparsity - earlier / targeted),
        model=pruned if parameters == first else 1 - (1 - pruned) * parameters / first,
        unit="weights",
    )
    if report.rounded_zeros or earlier:
        figures["rounded"] = (report.rounded_zeros + earlier) / targeted
    return figures


def _pruned_zeros(network: nn.Module, origin: Origin) -> int:
    """What is left of an earlier run's masks."""
    embeddings = {module.weight for module in network.modules() if isinstance(module, nn.Embedding)}
    matrices = (weight for weight in network.parameters() if weight.ndim > 1 and weight not in embeddings)
    zeros = sum(weight.numel() - int(weight.count_nonzero()) for weight in matrices)
    return max(0, zeros - origin.get("rounded_zeros", 0))
