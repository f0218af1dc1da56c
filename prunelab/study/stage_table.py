"""A run's quality and size by stage, as the summary and the report show them."""

from matplotlib.figure import Figure
from rich import filesize

from prunelab.pruning.report import StageReport
from prunelab.runs.result import RunResult, figure_text, metric_title
from prunelab.study.comparison import is_pretrained, stage_title
from prunelab.study.figures import log_scale

_COLOUR = "#0072B2"


def main_metric(result: RunResult) -> str | None:
    return next(iter(result.headline), None)


def models_of(result: RunResult) -> list[StageReport]:
    """The one that the run began with, and the one after each stage."""
    name = "start" if result.starts_pruned else "dense"
    title = stage_title(name, is_pretrained(result))
    return [
        StageReport(name=name, title=title, metrics=result.metrics.get(name, {}), **result.start or {}),
        *result.stages,
    ]


def stage_table(result: RunResult) -> list[list[str]]:
    """With the titles first. What wasn't measured is blank."""
    metric = main_metric(result)
    rows = [["Stage", *([metric_title(metric)] if metric else []), "Parameters", "Pruned", "Packed size", "Time"]]
    for place, model in enumerate(models_of(result)):
        digits = 2 if metric and metric.endswith("perplexity") else 4
        quality = [figure_text(model.metrics, metric, digits) if metric in model.metrics else ""] if metric else []
        rows.append(
            [
                model.title + (f", {model.steps:,} steps" if model.steps else ""),
                *quality,
                "" if model.parameters is None else f"{model.parameters:,}",
                "" if model.sparsity is None else f"{model.sparsity:.1%}",
                "" if model.packed_bytes is None else filesize.decimal(model.packed_bytes),
                "reused" if model.reused else f"{model.seconds:.1f} s" if place else "",
            ]
        )
    return rows


def stage_figure(result: RunResult) -> Figure | None:
    """Quality and size side by side, with the stages from the top down. None if neither was measured twice."""
    models, metric = models_of(result), main_metric(result)
    quality = {place: each.metrics[metric] for place, each in enumerate(models) if metric and metric in each.metrics}
    sizes = {place: each.packed_bytes for place, each in enumerate(models) if each.packed_bytes is not None}
    panels = [values for values in (quality, sizes) if len(values) > 1]
    if not panels:
        return None
    height, label_share = 0.8 + 0.35 * len(models), min(0.4, 0.03 + 0.009 * max(len(each.title) for each in models))
    margins = {"left": label_share, "right": 0.98, "top": 1 - 0.4 / height, "bottom": 0.35 / height, "wspace": 0.1}
    figure = Figure(figsize=(9, height))
    all_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False, gridspec_kw=margins)[0]
    for axes, values in zip(all_axes, panels, strict=True):
        if values is quality:
            axes.plot(list(values.values()), list(values), "o-", color=_COLOUR)
            axes.set_title(f"Test {metric}", parse_math=False)
            axes.grid(axis="x", alpha=0.25)
            if metric == "perplexity" and max(values.values()) > 4 * min(values.values()):
                log_scale(axes.xaxis)
        else:
            bars = axes.barh(list(values), list(values.values()), 0.6, color=_COLOUR)
            axes.bar_label(bars, [filesize.decimal(int(size)) for size in values.values()], padding=3)
            axes.set(title="Packed size", xticks=[], xlim=(0, 1.2 * max(values.values())))
            axes.spines["bottom"].set_visible(False)
        axes.spines[["top", "right"]].set_visible(False)
    all_axes[0].set_yticks(range(len(models)), [each.title for each in models], parse_math=False)
    all_axes[0].invert_yaxis()
    return figure
