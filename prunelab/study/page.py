"""A run's report.html."""

import base64
import io
import shlex
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import jinja2
import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from PIL import Image
from safetensors import safe_open
from torch.nn import functional

from prunelab.core.files import atomic
from prunelab.core.notes import describe_note
from prunelab.runs.folder import RunFolder
from prunelab.runs.history import History, read_history
from prunelab.runs.result import RunResult, metric_title
from prunelab.study.comparison import STAGES, is_pretrained, setting, stage_title

_PICTURES, _SIDE = 4, 192
_MOST_POINTS = 2000


def write_page(folder: RunFolder) -> None:
    result = folder.result
    environment = jinja2.Environment(loader=jinja2.PackageLoader("prunelab.study", "."), autoescape=True)
    page = environment.get_template("page.html.jinja").render(
        name=folder.path.absolute().name,
        result=result,
        method=_method(result),
        pretrained=is_pretrained(result),
        stages={
            stage: stage_title(stage, is_pretrained(result)) for stage in (*STAGES, "gguf") if stage in result.metrics
        },
        metric_title=metric_title,
        notes=[describe_note(message, layers) for message, layers in result.notes.items()],
        curves=_curves(read_history(folder.history), result.steps) if result.steps else None,
        masks=list(_masks(folder)),
        command=shlex.join(["prunelab", "fit", f"--config={folder.config}", f"--output_dir={folder.path}-again"]),
        config=folder.config.read_text(encoding="utf-8"),
    )
    with atomic(folder.report, folder.result.is_private) as partial:
        partial.write_text(page, encoding="utf-8")


def _method(result: RunResult) -> str:
    method, pattern = (setting(result.identity, f"pruning.{key}") for key in ("method", "pattern"))
    return method if pattern == "unstructured" else f"{method} with the pattern {pattern}"


def _curves(history: History, steps: int) -> str:
    figure = Figure(figsize=(9, 3))
    margins = {"left": 0.07, "right": 0.98, "bottom": 0.17, "wspace": 0.35}
    loss, sparsity, turnover = figure.subplots(1, 3, gridspec_kw=margins)
    # Lightning counts from 0, and logs a validation under the step before it.
    measured = {min(step + 1, steps): value for step, value in history.get("validation/loss", {}).items()}
    validation = history.get("lottery/validation_loss") or measured
    for name, values in (("train", history.get("train/loss", {})), ("validation", validation)):
        if points := list(values.items()):
            style = "o-" if len(points) < 20 else "-"
            loss.plot(*zip(*points[:: 1 + len(points) // _MOST_POINTS], strict=True), style, label=name, linewidth=1)
            loss.legend(frameon=False)
    achieved = {0: 0.0} | history.get("sparsity/achieved", {})
    sparsity.step([*achieved, steps], [*achieved.values(), achieved[max(achieved)]], where="post")
    sparsity.set_ylim(0, 1)
    changes = history.get("masks/turnover", {})
    changes = {step: share for step, share in changes.items() if step} or changes  # the first pruning dwarfs the rest
    turnover.plot(list(changes), list(changes.values()), "o-", markersize=3, linewidth=1, clip_on=False)
    turnover.set(xlim=sparsity.get_xlim(), ylim=(0, None))
    for axes in (sparsity, turnover):
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    for axes, title in ((loss, "Loss"), (sparsity, "Sparsity"), (turnover, "Mask turnover")):
        axes.set(title=title, xlabel="Optimizer step")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(image := io.BytesIO(), format="svg", metadata={"Date": None})
    return _inline(image, "svg+xml")


def _masks(folder: RunFolder) -> Iterator[dict[str, Any]]:
    """A few layers, from the exported weights."""
    layers = folder.result.layers if folder.result.sparsity["unit"] == "weights" else []
    wanted = [layers[index * (len(layers) - 1) // (_PICTURES - 1)].name for index in range(_PICTURES) if layers]
    for path in sorted(folder.export.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            keys = set(file.keys())
            for name in dict.fromkeys(wanted):
                if key := next((key for key in (f"{name}.weight", name) if key in keys), None):
                    _zeros_picture(file.get_slice(key)).save(image := io.BytesIO(), "png")
                    yield {"name": name, "source": _inline(image, "png")}


def _zeros_picture(weight: Any) -> Image.Image:
    """Each pixel is the share of zeros in a tile of the weight, which is read a band of rows at a time."""
    rows = weight.get_shape()[0]
    edges = np.linspace(0, rows, min(rows, _SIDE) + 1).round().astype(int).tolist()
    bands = torch.stack([weight[top:end].eq(0).float().mean(0).flatten() for top, end in pairwise(edges)])
    shares = functional.adaptive_avg_pool1d(bands, min(bands.shape[1], _SIDE))
    return Image.fromarray((255 * shares).round().byte().numpy())


def _inline(image: io.BytesIO, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(image.getvalue()).decode()}"
