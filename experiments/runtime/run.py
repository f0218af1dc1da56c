"""Time generation on the sparse runtime, in turn with transformers and llama.cpp on the dense model."""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from statistics import median

import torch
from transformers import AutoTokenizer

import prunelab
from experiments.runner import print_header, print_row
from experiments.wikitext import load_model
from prunelab.bench.speed import time_generation
from prunelab.export.to_gguf import write_gguf
from prunelab.models.pretrained import weight_files

CASES = {"50": {"sparsity": 0.5}, "70": {"sparsity": 0.7}, "50-int8": {"sparsity": 0.5, "quantize": "int8"}}
MEMORY = """
import sys, psutil, torch, transformers, prunelab, prunelab.runtime.conversion
load, _ = prunelab.load, transformers.LlamaForCausalLM
before = psutil.Process().memory_info().rss
network = load(sys.argv[1], runtime="sparse")
network.generate(torch.ones(1, 16, dtype=torch.long), max_new_tokens=4)
print(psutil.Process().memory_info().rss - before)
"""


def prepare(model: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if not (folder / "Q8_0.gguf").is_file():
        write_gguf(weight_files(model, None)[0].parent, folder / "F16.gguf", "F16")
        subprocess.run(
            ["llama-quantize", folder / "F16.gguf", folder / "Q8_0.gguf", "Q8_0", "1"], check=True, capture_output=True
        )
    for name, options in CASES.items():
        if not (folder / name).is_dir():
            prunelab.prune(network := load_model(model, torch.bfloat16), **options)
            prunelab.save(network, folder / name, tokenizer=AutoTokenizer.from_pretrained(model), format="packed")


def llama_cpp(file: Path) -> float:
    command = [
        "llama-bench",
        "-m",
        file,
        "-p",
        "0",
        "-n",
        "64",
        "-r",
        "1",
        "-t",
        str(torch.get_num_threads()),
        "-o",
        "json",
    ]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)[0]["avg_ts"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B")
    parser.add_argument("--output_dir", type=Path, default=Path("runs/runtime"))
    parser.add_argument("--rounds", type=int, default=3, help="0 only writes the files")
    args = parser.parse_args()
    prepare(args.model, args.output_dir)
    if not args.rounds:
        return
    networks = {"transformers, bf16": load_model(args.model, torch.bfloat16)}
    networks |= {name: prunelab.load(args.output_dir / name, runtime="sparse") for name in CASES}
    rates, waits, prompt = {}, {}, torch.randint(1000, (1, 512))
    for _ in range(args.rounds):
        for kind in ("F16", "Q8_0"):
            rates.setdefault(f"llama.cpp, {kind}", []).append(llama_cpp(args.output_dir / f"{kind}.gguf"))
        for name, network in networks.items():
            rates.setdefault(name, []).append(time_generation(network, prompt[:, :16], 64)[0])
            if name in ("transformers, bf16", "50"):
                waits.setdefault(name, []).append(time_generation(network, prompt, 2)[1])
    print_header("Model", "Tokens/s", "Each round", "Seconds for a prompt of 512")
    for name, own in rates.items():
        wait = f"{median(waits[name]):.2f}" if name in waits else ""
        print_row(name, f"{median(own):.1f}", ", ".join(f"{rate:.1f}" for rate in own), wait)
    del networks, network
    grown = int(
        subprocess.run(
            [sys.executable, "-c", MEMORY, args.output_dir / "50"], check=True, stdout=subprocess.PIPE
        ).stdout
    )
    size = (args.output_dir / "50/packed.safetensors").stat().st_size
    print(f"\nAt 50%, the file has {size / 1e9:.2f} GB, and the process grows by {grown / 1e9:.2f} GB.")


if __name__ == "__main__":
    main()
