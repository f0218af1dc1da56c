"""Perplexity against bytes and speed: sparse and quantised models, beside llama.cpp's dense ones."""

import argparse
import subprocess
from pathlib import Path

import torch

import prunelab
from experiments import wikitext
from experiments.runner import print_header, print_row
from experiments.runtime.run import llama_cpp
from prunelab.bench.speed import time_generation
from prunelab.core.grids import GRIDS
from prunelab.core.precision import FastProducts
from prunelab.export.to_gguf import write_gguf
from prunelab.models.pretrained import weight_files
from prunelab.models.scope import find_scope
from prunelab.study.figures import log_scale, panels

WINDOWS = 8
OURS = ("50%", "50%, int8", "50%, int4", "50%, then int4")
THEIRS = ("F16", "Q8_0", "Q4_0", "Q3_K", "Q2_K")


def prepare(args: argparse.Namespace, folder: Path) -> None:
    windows = wikitext.calibration_windows(args.data, args.model, args.samples).split(4)
    for name, quantize in (("50%", None), ("50%, int4", "int4")):
        if not (folder / name).is_dir():
            network = wikitext.load_model(args.model, torch.bfloat16)
            prunelab.prune(network, prunelab.SparseGPT(), 0.5, calibration=windows, quantize=quantize)
            prunelab.save(network, folder / name, "packed")
    for name, grid in (("50%, int8", "int8"), ("50%, then int4", "int4")):
        if not (folder / name).is_dir():
            for target in find_scope(network := prunelab.load(folder / "50%")).targets:
                target.assign(GRIDS[grid].nearest(target.matrix()))
            prunelab.save(network, folder / name, "packed")
    if not (folder / f"{THEIRS[-1]}.gguf").is_file():
        write_gguf(weight_files(args.model, None)[0].parent, folder / "F16.gguf", "F16")
        for kind in THEIRS[1:]:
            subprocess.run(
                ["llama-quantize", folder / "F16.gguf", folder / f"{kind}.gguf", kind], check=True, capture_output=True
            )


@torch.no_grad()
def second_halves(network, windows: torch.Tensor) -> float:
    """As llama-perplexity scores."""
    with FastProducts():
        losses = [
            network(each, labels=each.masked_fill(torch.arange(512) <= 256, -100)).loss for each in windows.split(1)
        ]
    return float(torch.stack(losses).mean().exp())


def llama_perplexity(file: Path, text: Path) -> float:
    command = [
        "llama-perplexity",
        "-m",
        file,
        "-f",
        text,
        "-c",
        "512",
        "--chunks",
        str(WINDOWS + 1),  # the end of its log is sometimes lost
        "-b",
        "512",
        "-t",
        str(torch.get_num_threads()),
    ]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return float(printed.partition(f"[{WINDOWS}]")[2].partition(",")[0])


def main() -> None:
    parser = wikitext.argument_parser(__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M")
    parser.add_argument("--samples", type=int, default=32, help="calibration windows")
    parser.add_argument("--output_dir", type=Path, default=Path("runs/quantised"))
    parser.add_argument("--only_prepare", action="store_true")
    args = parser.parse_args()
    (folder := args.output_dir / Path(args.model).name).mkdir(parents=True, exist_ok=True)
    prepare(args, folder)
    if args.only_prepare:
        return
    windows, rows = wikitext.held_out_windows(args.data, args.model, WINDOWS), {}
    print_header("Model", "Perplexity", "MB", "Tokens/s")
    for name in (*THEIRS, *OURS):
        if name in THEIRS:
            file = folder / f"{name}.gguf"
            perplexity, rate = llama_perplexity(file, args.data / "wiki.test.raw"), llama_cpp(file)
        else:
            file, network = folder / name / "packed.safetensors", prunelab.load(folder / name, runtime="sparse")
            perplexity, rate = second_halves(network, windows), time_generation(network, windows[:1, :16], 64)[0]
        rows[name] = (perplexity, file.stat().st_size / 1e6, rate)
        print_row(name, *(f"{value:.4g}" for value in rows[name]))
    print(f"\nUnpacked and in float32, 50% scores {second_halves(prunelab.load(folder / '50%').float(), windows):.4g}.")
    with panels(2, folder / "figure.png") as all_axes:
        for axes, column, title in zip(all_axes, (1, 2), ("Megabytes", "Tokens a second"), strict=True):
            for name, row in rows.items():
                axes.plot(row[column], row[0], "s" if name in THEIRS else "o", label=name)
            log_scale(axes.yaxis)
            axes.set(xlabel=title, ylabel="Perplexity")
        all_axes[0].figure.legend(*all_axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)


if __name__ == "__main__":
    main()
