"""Time the quickstart in turn with that of another checkout. Let nothing else run meanwhile."""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from experiments.runner import CONFIGS, print_header, print_row


def costs_in(checkout: Path, *flags: str) -> tuple[float, float, float]:
    """The seconds in all and those of SparseGPT, and the peak in GB. `python -m` imports from the working folder."""
    with TemporaryDirectory() as output:
        command = [sys.executable, "-m", "prunelab", "fit", "--config=configs/quickstart.yaml", *flags]
        start = time.perf_counter()
        subprocess.run([*command, f"--output_dir={output}"], cwd=checkout, check=True, capture_output=True)
        seconds = time.perf_counter() - start
        result = json.loads(Path(output, "result.json").read_text())
    return seconds, result["seconds"]["calibrate"] + result["seconds"]["prune"], result["peak_memory_bytes"] / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Any other flag goes to each fit.", allow_abbrev=False)
    parser.add_argument("other", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    args, flags = parser.parse_known_args()
    checkouts, ratios = [CONFIGS.parent, args.other], []
    print_header("Checkout", "Seconds", "Of SparseGPT", "Peak GB")
    for _ in range(args.rounds):
        costs = {checkout: costs_in(checkout, *flags) for checkout in checkouts}
        for checkout, figures in costs.items():
            print_row(checkout, *(f"{figure:.2f}" for figure in figures))
        ratios.append([own / other for own, other in zip(costs[CONFIGS.parent], costs[args.other], strict=True)])
        checkouts.reverse()
    print_row("Median ratio", *(f"{median(column):.3f}" for column in zip(*ratios, strict=True)))


if __name__ == "__main__":
    main()
