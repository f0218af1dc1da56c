"""Figures in a paper's style."""

import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle
from pathlib import Path
from statistics import fmean
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, StrMethodFormatter
from PIL import Image

from prunelab.core.files import atomic
from prunelab.core.notes import note
from prunelab.study.comparison import Comparison, Row

# Okabe and Ito's colours, which the colour-blind can tell apart.
_COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
_HEIGHT, _LABEL_WIDTH = 3.4, 64  # inches, and characters
_BASELINE_STYLES = ("--", ":", "-.")
_MOST_TICKS = 10
_CREATOR = "prunelab"
_STYLE: Any = {
    "axes.prop_cycle": cycler(color=_COLOURS),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "font.size": 9,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "lines.markersize": 4,
    "errorbar.capsize": 2,
    "text.parse_math": False,  # labels hold users' text
    "pdf.fonttype": 42,  # publishers refuse Type 3
}


@contextmanager
def panels(count: int, path: Path) -> Iterator[list[Axes]]:
    """Draw side by side, and save in the format that the path's suffix names."""
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(4.6 * count, _HEIGHT), layout="constrained")
        yield list(figure.subplots(1, count, squeeze=False)[0])
        with atomic(path) as partial:
            legends = [legend for axes in figure.axes if (legend := axes.get_legend())]
            figure.savefig(
                partial,
                format=path.suffix[1:].lower(),
                dpi=200,
                metadata={"Creator": _CREATOR},
                bbox_inches="tight",
                bbox_extra_artists=[*figure.get_default_bbox_extra_artists(), *legends],
            )


def is_our_picture(path: Path) -> bool:
    """Whether `panels` drew a PNG file."""
    try:
        with Image.open(path) as picture:
            return picture.info.get("Creator") == _CREATOR
    except OSError:
        return False


def log_scale(axis: Any) -> None:
    """With plain numbers for ticks."""
    getattr(axis.axes, f"set_{axis.axis_name}scale")("log")
    low, high = sorted(axis.get_data_interval())
    by_decades = LogLocator(subs=(1, 2, 5) if high < 1000 * low else (1,))
    axis.set_major_locator(by_decades if high > 4 * low else MaxNLocator(5))
    axis.set_major_formatter(StrMethodFormatter("{x:,.10g}"))
    axis.set_minor_formatter(NullFormatter())


def draw_comparisons(comparisons: Sequence[Comparison], path: Path, logarithmic: Sequence[str] = ()) -> None:
    """Quality against sparsity: a panel for each protocol, and a line for runs that differ only in sparsity."""
    with panels(len(comparisons), path) as all_axes:
        for axes, comparison in zip(all_axes, comparisons, strict=True):
            _draw_runs(axes, comparison)
            _mark_axes(axes, comparison, logarithmic)
            _add_legend(axes)
            if len(comparisons) > 1:
                axes.set_title(textwrap.fill(comparison.description, 70), fontsize=7)


def _draw_runs(axes: Axes, comparison: Comparison) -> None:
    baselines, drawn = _baselines(comparison), _points(comparison)
    for (label, rows), marker in zip(_series(drawn).items(), cycle("osD^vP")):
        finals = [row.figures["final"] for row in rows]
        deviations = [final.deviation or 0 for final in finals]
        points = [row.sparsity for row in rows], [final.mean for final in finals]
        axes.errorbar(*points, deviations if any(deviations) else None, marker=marker, label=label)
    for (label, value), style in zip(baselines.items(), _BASELINE_STYLES, strict=False):
        axes.axhline(value, color="0.35", linestyle=style, linewidth=1, label=label)
    if len(drawn) > 1 and (front := [row for row in comparison.front if row in drawn]):
        split = "validation" if comparison.judged_on == "validation" else "test"
        points = [row.sparsity for row in front], [row.figures["final"].mean for row in front]
        label = f"Pareto front, chosen on the {split} split"
        axes.plot(*points, "o", color="0.3", fillstyle="none", markersize=10, label=label)


def _series(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """Beside the user's own label, only the settings that vary among the runs that have it."""
    values: dict[tuple[str, str], set[str]] = defaultdict(set)
    for row in rows:
        for key, value in row.settings.items():
            values[row.settings.get("label", ""), key].add(value)
    series = defaultdict(list)
    for row in rows:
        label = row.settings.get("label", "")
        constant = [key for key in row.settings if key != "label" and len(values[label, key]) == 1]
        unsaid = ["sparsity", *(key for key in constant if label or key != "method")]
        series[row.describe(unsaid, bare=["label", "method"])].append(row)
    return series


def _points(comparison: Comparison) -> list[Row]:
    """A dense control is a line, unless there are many, or nothing else."""
    pruned = [row for row in comparison.rows if not row.is_dense_control]
    few = len(_series([row for row in comparison.rows if row.is_dense_control])) <= len(_BASELINE_STYLES)
    return pruned if pruned and few else comparison.rows


def _baselines(comparison: Comparison) -> dict[str, float]:
    drawn = set(_points(comparison))
    controls = [row for row in comparison.rows if row not in drawn]
    if controls:
        return {label: fmean(row.figures["final"].mean for row in rows) for label, rows in _series(controls).items()}
    if not comparison.pretrained or "dense" not in comparison.stages:
        return {}
    by_model = {row.settings.get("network"): row.figures["dense"].mean for row in comparison.rows}
    named = {f"{model or ''} dense, not fine-tuned".strip(): value for model, value in by_model.items()}
    return named if len(named) <= len(_BASELINE_STYLES) else {}


def _mark_axes(axes: Axes, comparison: Comparison, logarithmic: Sequence[str]) -> None:
    means = [row.figures["final"].mean for row in comparison.rows] + list(_baselines(comparison).values())
    if "y" in logarithmic and min(means) <= 0:
        note(f"Some {comparison.metric} isn't above 0, so that axis stays linear")
    elif "y" in logarithmic or (comparison.metric == "perplexity" and max(means) > 4 * min(means)):
        log_scale(axes.yaxis)
    if "x" in logarithmic:  # of the share that is left, so that 90%, 99% and 99.9% are equally far apart
        axes.set_xscale("function", functions=(lambda x: -np.log(np.maximum(1 - x, 1e-9)), lambda x: 1 - np.exp(-x)))
    scale, ticks = axes.xaxis.get_transform().transform, sorted({round(row.sparsity, 4) for row in _points(comparison)})
    room = (scale(ticks[-1:])[0] - scale(ticks[:1])[0]) / _MOST_TICKS
    apart = ticks[:1]
    for tick in ticks[1:]:
        apart += [tick] * bool(scale([tick])[0] - scale(apart[-1:])[0] >= room)
    axes.set_xticks(apart, [f"{100 * tick:.3g}%" for tick in apart])
    axes.set(xlabel=f"Sparsity, over the {comparison.unit}", ylabel=f"Test {comparison.metric}")


def _add_legend(axes: Axes) -> None:
    handles: list[Any] = [*axes.containers, *axes.lines]
    handles = [each for each in handles if not str(each.get_label()).startswith(("_child", "_nolegend"))]
    labels = [textwrap.fill(str(each.get_label()), _LABEL_WIDTH) for each in handles]
    if sum(label.count("\n") + 1 for label in labels) <= 5:
        axes.legend(handles, labels)
        return
    # It would cover the data, so it goes below, and the page grows to hold it.
    axes.legend(handles, labels, loc="upper center", bbox_to_anchor=(0.5, -0.2)).set_in_layout(False)
