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
from prunelab.study.stage_table import stage_figure, stage_table

_PICTURES, _SIDE = 4, 192
_MOST_POINTS = 2000


def write_page(folder: RunFolder) -> None:
    result = folder.result
    environment = jinja2.Environment(loader=jinja2.PackageLoader("prunelab.study", "."), autoescape=True)
    page = environment.get_template("page.html.jinja").render(
        name=folder.path.absolute().name,
        result=result,
        method=_method(result),
        stage_table=stage_table(result) if result.stages else None,
        stage_figure=_as_svg(stage_figure(result)),
        pretrained=is_pretrained(result),
        columns={
            stage: stage_title(stage, is_pretrained(result))
            for stage in (*STAGES, "gguf", "onnx_int8")
            if stage in result.metrics
        },
        metric_title=metric_title,
        notes=[describe_note(message, layers) for message, layers in result.notes.items()],
        curves=_as_svg(_curves(read_history(folder.history), result.steps)) if result.steps else None,
        masks=list(_masks(folder)),
        command=shlex.join(["prunelab", "fit", f"--config={folder.config}", f"--output_dir={folder.path}-again"]),
        config=folder.config.read_text(encoding="utf-8"),
    )
    with atomic(folder.report, folder.result.is_private) as partial:
        partial.write_text(page, encoding="utf-8")


def _method(result: RunResult) -> str:
    if "stages.0" in result.identity:
        return "the stages below"
    method, pattern = (setting(result.identity, f"pruning.{key}") for key in ("method", "pattern"))
    return method if pattern == "unstructured" else f"{method} with the pattern {pattern}"


def _curves(history: History, steps: int) -> Figure | None:
    """Over the optimizer steps: the loss, and the sparsity and the masks' turnover if those changed in training."""
    # Lightning counts from 0, and logs a validation under the step before it.
    measured = {min(step + 1, steps): value for step, value in history.get("validation/loss", {}).items()}
    losses = {"train": history.get("train/loss", {}), "validation": history.get("lottery/validation_loss") or measured}
    achieved = history.get("sparsity/achieved", {})
    turnover = {step: share for step, share in history.get("masks/turnover", {}).items() if step}
    shown = {
        "Loss": any(losses.values()),
        "Sparsity": len({round(share, 4) for step, share in achieved.items() if step < steps}) > 1,
        "Mask turnover": len(turnover) > 1 and any(share for step, share in turnover.items() if step < steps),
    }
    titles = [title for title, has_something in shown.items() if has_something]
    if not titles:
        return None
    figure, margins = Figure(figsize=(9, 3)), {"left": 0.07, "right": 0.98, "bottom": 0.17, "wspace": 0.35}
    panels = dict(zip(titles, figure.subplots(1, len(titles), squeeze=False, gridspec_kw=margins)[0], strict=True))
    for name, values in losses.items():
        points = list(values.items())[:: 1 + len(values) // _MOST_POINTS]
        if points:
            panels["Loss"].plot(*zip(*points, strict=True), "o-" if len(points) < 20 else "-", label=name, linewidth=1)
            panels["Loss"].legend(frameon=False)
    if "Sparsity" in panels:
        panels["Sparsity"].step([*achieved, steps], [*achieved.values(), achieved[max(achieved)]], where="post")
        panels["Sparsity"].set_ylim(0, 1)
    if "Mask turnover" in panels:
        panels["Mask turnover"].plot(list(turnover), list(turnover.values()), "o-", markersize=3, linewidth=1)
        panels["Mask turnover"].set(xlim=(0, steps), ylim=(0, None))
    for title, axes in panels.items():
        axes.set(title=title, xlabel="Optimizer step")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.spines[["top", "right"]].set_visible(False)
        if title != "Loss":
            axes.yaxis.set_major_formatter(PercentFormatter(1))
    return figure


def _as_svg(figure: Figure | None) -> str | None:
    if figure is None:
        return None
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None})
    return _inline(image, "svg+xml")


def _masks(folder: RunFolder) -> Iterator[dict[str, Any]]:
    """A few layers, from the exported weights."""
    has_masks = folder.result.sparsity["unit"] == "weights"
    layers = [layer for layer in folder.result.layers if has_masks and layer.zeros]
    wanted = [layers[index * (len(layers) - 1) // (_PICTURES - 1)].name for index in range(_PICTURES) if layers]
    for path in sorted(folder.export.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            keys = set(file.keys())
            for name in dict.fromkeys(wanted):
                key = next((key for key in (f"{name}.weight", name) if key in keys), None)
                if key:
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
