"""The tables that commands end with."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from rich import box, filesize
from rich.console import Console
from rich.table import Table

from prunelab.core.errors import printable
from prunelab.core.files import as_argument, size_of
from prunelab.core.notes import describe_note
from prunelab.export.checksums import Exports
from prunelab.export.formats import PATHS
from prunelab.runs.folder import RunFolder
from prunelab.runs.result import TASKS, Figures, RunResult, figure_text, macs_text, metric_title, shown_metrics
from prunelab.study.comparison import STAGES
from prunelab.study.protocols import WINDOW_RULES
from prunelab.study.stage_table import stage_table

_LARGE_SHARE = 0.2


def print_summary(folder: RunFolder) -> None:
    result = folder.result
    if len(result.stages) > 1 or "stages.0" in result.identity:
        titles, *rows = stage_table(result)
        print_columns(titles, rows)
    console = print_table(_summary_rows(result))
    left_dense, losses = result.left_dense, {name: each["loss"] for name, each in result.metrics.items()}
    share = sum(left_dense.values())
    if share >= _LARGE_SHARE:
        reasons = "; ".join(f"{part:.0%} {reason}" for reason, part in left_dense.items() if part >= 0.005)
        console.print(f"{share:.0%} of the weights in the model's matrices were left dense: {reasons}.")
    if result.steps and losses.get("final", math.inf) < losses.get("pruned", -math.inf):
        console.print("The dense model wasn't fine-tuned, so part of final's gain comes from adapting to the data.")
    if result.sparsity["unit"] == "weights" and result.sparsity["target"] and result.export:
        run, packed = as_argument(folder.path), "packed" in result.export["bytes"]
        first = "" if packed else f"run `prunelab export {run} --formats packed`, and "
        console.print(
            f'Zeros alone make no model faster. To speed up linear layers, {first}load it with runtime="sparse".'
        )
    for message, layers in result.notes.items():
        console.print(f"Note: {describe_note(message, layers)}")
    if folder.checkpoints.is_dir() and (size := size_of(folder.checkpoints)):
        console.print(f"Checkpoints: {folder.checkpoints}, {filesize.decimal(size)}, which only resuming needs")
    model = folder.export if result.export else "not kept, as export.formats is empty"
    console.print(printable(f"Model: {model}\nFigures: {folder.result_file}\nReport: {folder.report}"))


def print_scores(name: str, split: str, figures: Figures, protocol: Mapping[str, Any]) -> None:
    rows = [(metric_title(name), figure_text(figures, name, 4)) for name in shown_metrics(figures)]
    if "count" in figures:
        rows.append(
            (
                "Tokens scored" if "tokens" in protocol or "perplexity" in figures else "Examples scored",
                f"{figures['count']:,}",
            )
        )
    rows += [(key.capitalize(), str(protocol[key])) for key in ("window", "stride") if key in protocol]
    rows += [(title, "yes") for key, title in WINDOW_RULES.items() if protocol.get(key)]
    print_table([("Model", name), ("Split", split), *rows])


def print_columns(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = Table(*map(printable, titles), box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows:
        table.add_row(*map(printable, row))
    Console(markup=False, highlight=False, width=10_000).print(table)  # wide, so that no name is cut short


def _summary_rows(result: RunResult) -> Iterator[tuple[str, str]]:
    sparsity, metrics, export = result.sparsity, result.metrics, result.export or Exports(bytes={})
    unit = "targeted weights" if sparsity["unit"] == "weights" else sparsity["unit"]
    yield "Sparsity", f"{sparsity['achieved']:.2%} of the {unit}"
    if result.origin and result.starts_pruned:
        yield "", f"{sparsity['model']:.2%} of all parameters of {result.origin['name']}, the first model"
    elif unit != "parameters":
        yield "", f"{sparsity['model']:.2%} of all parameters"
    if "rounded" in sparsity:
        yield "Rounded to zero", f"another {sparsity['rounded']:.2%} of the {unit}"
    search = result.shrinking
    if search:
        for name, size in search["sizes"].items():
            yield f"Kept, {name}", f"{size:,} of {search['dense'][name]:,}"
        for name, title in {"parameters": "parameters", "macs": "multiply-adds", "latency": "latency"}.items():
            if name in search:
                yield f"Kept, {title}", f"{search[name]:.1%}"
    if result.macs and "final" in result.macs:
        yield "Multiply-adds", macs_text(result.macs)
    for name in result.headline or ["loss"]:
        title = metric_title(name)
        digits = 2 if name.endswith("perplexity") else 4
        for stage in (*STAGES, "gguf", "onnx_int8"):
            if name in metrics.get(stage, {}) and not (stage == "validation" and name.startswith(TASKS)):
                yield f"{title}, {stage}", figure_text(metrics[stage], name, digits) + _remark(result, stage)
        for rounded in ("gguf", "onnx_int8"):
            if rounded in export["bytes"] and rounded not in metrics and name in metrics.get("final", {}):
                yield f"{title}, {rounded}", "not scored"
    privacy = result.privacy
    if privacy:
        yield "Privacy", f"epsilon {privacy['epsilon']:.3g} at delta {privacy['delta']:g}"
    if result.merge_drift is not None:
        yield "Drift on merging", f"{result.merge_drift:.1e} of the outputs' norm"
    for stage, seconds in result.seconds.items():
        yield f"Time, {stage}", f"{seconds:.1f} s"
    yield "Peak memory", filesize.decimal(result.peak_memory_bytes)
    offload = result.environment.get("offload")
    if offload:
        yield "Offload", offload
    if result.peak_device_memory_bytes is not None:
        yield "Peak device memory", filesize.decimal(result.peak_device_memory_bytes)
    for name, size in export["bytes"].items():
        dense = filesize.decimal(export["dense_bytes"])
        own_types = {"gguf": export.get("gguf_type"), "imatrix": "float32", "onnx": "float32", "onnx_int8": "int8"}
        stored = own_types.get(name, f"{export['dtype']} (dense: {dense})")
        yield f"On disk, {name}", f"{filesize.decimal(size)} in {stored}"


def _remark(result: RunResult, stage: str) -> str:
    """What a figure holds for, where that isn't plain."""
    export, remarks = result.export or Exports(bytes={}), []
    if result.steps:
        remarks += {"dense": ["not fine-tuned"], "final": [f"after {result.steps} steps"]}.get(stage, [])
    if "gguf" in export["bytes"] and stage in ("final", "validation"):
        remarks.append(f"of {PATHS['safetensors']}/")
    if stage == "gguf":
        remarks.append(f"of {PATHS['gguf']}, in {export.get('gguf_type')}")
    return f" ({', '.join(remarks)})" if remarks else ""


def print_table(rows: Iterable[tuple[str, str]]) -> Console:
    console = Console(markup=False, highlight=False, soft_wrap=True)
    table = Table(show_header=False)
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    console.print(table, soft_wrap=False)
    return console
