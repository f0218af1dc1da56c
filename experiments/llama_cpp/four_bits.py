"""Dense SmolLM2-135M in four bits, by prunelab and by llama.cpp, each scored by llama-perplexity."""

import subprocess
from pathlib import Path

from experiments import wikitext
from experiments.llama_cpp.run import llama_cpp_perplexity
from experiments.runner import CONFIGS, fit, print_header, print_row

CHUNKS = 24
TYPES = {"int4": "Q4_0", "iq4_nl": "IQ4_NL"}


def main() -> None:
    parser = wikitext.argument_parser(__doc__)
    parser.add_argument("calibration", type=Path, help="C4's train.jsonl.gz")
    parser.add_argument("--output_dir", type=Path, default=Path("runs/four-bits"))
    args = parser.parse_args()
    common = [f"--model.network={wikitext.SMOLLM2}", f"--data.calibration={args.calibration}", "--trainer.max_steps=0"]
    common += [f"--data.test={args.data / 'wiki.test.raw'}", "--pruning.calibration_samples=32"]
    common += ["--evaluate.enabled=false", "--export.formats=[gguf]"]

    def report(title: str, file: Path) -> None:
        kept = file.with_suffix(".perplexity")
        if not kept.exists():
            kept.write_text(str(llama_cpp_perplexity(file, args.data / "wiki.test.raw", CHUNKS)))
        print_row(title, f"{float(kept.read_text()):.2f}", f"{file.stat().st_size / 1e6:.0f}")

    print_header("File", "Perplexity", "MB")
    for grid, kind in TYPES.items():
        flags = [f"--config={CONFIGS / 'best.yaml'}", f"--pruning.quantize={grid}", f"--export.gguf_type={kind}"]
        fit(args.output_dir, grid, *common, *flags)
        report(f"{kind}, best.yaml", args.output_dir / grid / "model.gguf")
    fit(args.output_dir, "dense", *common, "--pruning.sparsity=0", "--export.formats=[gguf,imatrix]")
    dense = args.output_dir / "dense"
    report("F16", dense / "model.gguf")
    for kind in TYPES.values():
        file = args.output_dir / f"{kind}.gguf"
        command = ["llama-quantize", "--imatrix", dense / "imatrix.gguf", dense / "model.gguf", file, kind]
        subprocess.run(command, check=True, capture_output=True)
        report(f"{kind}, llama-quantize with prunelab's importance matrix", file)


if __name__ == "__main__":
    main()
