"""Score a run's GGUF export in llama.cpp, and its safetensors export here, on the same tokens."""

import math
import subprocess
from pathlib import Path

import torch

from experiments import wikitext
from experiments.runner import print_header, print_row, prunelab
from prunelab import CausalLM
from prunelab.evaluation.scoring import score
from prunelab.models.store import WeightStore

CHUNKS = 8


def llama_cpp_perplexity(file: Path, text: Path, chunks: int = CHUNKS) -> float:
    options = {"-m": file, "-f": text, "-c": 512, "--chunks": chunks, "-t": torch.get_num_threads()}
    command = ["llama-perplexity", *(str(part) for option in options.items() for part in option)]
    run = subprocess.run(command, check=True, capture_output=True, text=True, errors="replace")
    return float((run.stdout + run.stderr).partition("PPL = ")[2].split()[0])


def main() -> None:
    parser = wikitext.argument_parser(__doc__)
    parser.add_argument("run", type=Path, help="a finished run on a Llama whose tokenizer adds no first token")
    args = parser.parse_args()
    export = str(args.run / "model")
    ids = wikitext.held_out_windows(args.data, export, CHUNKS)
    batch = {"input_ids": ids, "labels": ids.masked_fill(torch.arange(512) <= 256, -100)}  # it scores second halves
    loss = score(WeightStore(wikitext.load_model(export), torch.device("cpu")), CausalLM(), [batch])["loss"]
    print_header("Format", "Perplexity", "MB")
    print_row("safetensors, in prunelab", f"{math.exp(loss):.3f}", "")
    for kind in ("Q4_0", "Q8_0", "F16"):
        prunelab("export", args.run, "--formats=gguf", f"--gguf_type={kind}")
        file = args.run / "model.gguf"
        perplexity = llama_cpp_perplexity(file, args.data / "wiki.test.raw")
        print_row(f"{kind}, in llama.cpp", f"{perplexity:.3f}", f"{file.stat().st_size / 1e6:.0f}")


if __name__ == "__main__":
    main()
