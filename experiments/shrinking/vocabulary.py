"""Shrink SmolLM2-135M by its vocabulary alone, on C4, with no training."""

import argparse
from pathlib import Path

from experiments.runner import fit, print_header, print_row
from experiments.wikitext import SMOLLM2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of C4's train.jsonl.gz and test.jsonl.gz")
    parser.add_argument("--output_dir", type=Path, default=Path("runs/vocabulary"))
    args = parser.parse_args()
    common = [f"--model.network={SMOLLM2}", "--shrink.units=[vocabulary]", "--trainer.max_steps=0"]
    common += [f"--data.calibration={args.data / 'train.jsonl.gz'}", f"--data.test={args.data / 'test.jsonl.gz'}"]
    print_header("Parameters", "Tokens kept", "Bits a byte, dense", "Cut", "Ratio", "Tokens for the text")
    for share in (0.95, 0.9):
        result = fit(args.output_dir, str(share), *common, f"--shrink.parameters={share}", "--evaluate.max_samples=40")
        dense, cut = (result["metrics"][name] for name in ("dense", "final"))
        found, bits = result["shrinking"], [each["bits_per_byte"] for each in (dense, cut)]
        figures = (f"{value:.4f}" for value in (*bits, bits[1] / bits[0], cut["count"] / dense["count"]))
        print_row(f"{found['parameters']:.1%}", f"{found['sizes']['vocabulary']:,}", *figures)


if __name__ == "__main__":
    main()
