"""What a fit shows and logs outside Lightning's loops."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from lightning.pytorch import Trainer

from prunelab.compat.lightning import steps_so_far
from prunelab.runs.result import RunResult
from prunelab.runs.sparsity import sparsity_of
from prunelab.stages.runner import Runner


def log_figures(trainer: Trainer, figures: Mapping[str, float]) -> None:
    """Log from any hook; `LightningModule.log` only works inside the loops."""
    for logger in trainer.loggers:
        logger.log_metrics(dict(figures), step=steps_so_far(trainer))
        logger.save()


def shows_progress(trainer: Trainer) -> bool:
    return trainer.progress_bar_callback is not None and trainer.is_global_zero


@contextmanager
def logging_changes(trainer: Trainer, runner: Runner, result: RunResult) -> Iterator[None]:
    """Log how many weights were dropped or regrown meanwhile, and the sparsity afterwards."""
    context = runner.context
    before = context.masks.pack()
    yield
    size = sum(target.size for target in context.scopes.union(context.pruned).targets)
    if size:
        log_figures(trainer, {"masks/turnover": context.masks.changed_since(before) / size})
    publish_sparsity(trainer, runner, result)


def publish_sparsity(trainer: Trainer, runner: Runner, result: RunResult) -> None:
    """Count the zeros, and give the figures to the loggers and the run's result."""
    context = runner.context
    report = context.report()
    result.sparsity, result.layers = sparsity_of(runner, report, result.origin), report.layers
    search, earlier = context.shrinker.search if context.shrinker else None, result.shrinking or {}
    if search:  # the sizes go back to the dense model's
        sizes = {
            "dense": search["dense"] | earlier.get("dense", {}),
            "sizes": earlier.get("sizes", {}) | search["sizes"],
        }
        result.shrinking = search | sizes
    result.left_dense = {} if context.only_shrunk else context.scope.left_dense(runner.model)
    result.skipped = [{"name": name, "reason": reason} for name, reason in report.skipped.items()]
    overall = {name: result.sparsity[name] for name in ("target", "achieved", "model")}
    by_layer = {f"layers/{layer.name}": layer.zeros / layer.size for layer in report.layers}
    log_figures(trainer, {f"sparsity/{name}": value for name, value in (overall | by_layer).items()})
