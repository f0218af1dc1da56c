"""Time the quickstart in turn with that of another checkout. Let nothing else run meanwhile."""

import argparse
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from experiments.runner import CONFIGS


def seconds_in(checkout: Path) -> float:
    """`python -m` imports from the working folder first."""
    with TemporaryDirectory() as output:
        command = [
            sys.executable,
            "-m",
            "prunelab",
            "fit",
            "--config=configs/quickstart.yaml",
            f"--output_dir={output}",
        ]
        start = time.perf_counter()
        subprocess.run(command, cwd=checkout, check=True, capture_output=True)
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    checkouts, ratios = [CONFIGS.parent, args.other], []
    for _ in range(args.rounds):
        seconds = {checkout: seconds_in(checkout) for checkout in checkouts}
        ratios.append(seconds[CONFIGS.parent] / seconds[args.other])
        print(f"This one: {seconds[CONFIGS.parent]:.1f} s. The other: {seconds[args.other]:.1f} s.", flush=True)
        checkouts.reverse()
    print(f"Median ratio: {median(ratios):.3f}")


if __name__ == "__main__":
    main()
