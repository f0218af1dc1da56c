"""Time each recipe in one process and in two, each of one thread. The same command goes on after a kill."""

import argparse
import os
import time
from pathlib import Path

from experiments.runner import CONFIGS, fit, print_header, print_row

PROTOCOL = Path(__file__).parents[1] / "quality/protocol.yaml"
RECIPES = {
    "SparseGPT": ["--pruning.method=SparseGPT", "--pruning.calibration_samples=128"],
    "best.yaml": [f"--config={CONFIGS / 'best.yaml'}"],
    "Learn": ["--pruning.method=SparseGPT", "--pruning.learn.tokens=100000", "--data.sequence_length=256"],
}


def timed(output: Path, name: str, flags: list[str]) -> tuple[dict, float]:
    """The result, and the whole command's seconds."""
    record = output / f"{name}.seconds"
    start = time.perf_counter()
    result = fit(output, name, *flags)
    if not record.exists():
        record.write_text(str(time.perf_counter() - start))
    return result, float(record.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Any other flag goes to each fit.")
    parser.add_argument("wikitext", type=Path, help="has wiki.valid.raw and wiki.test.raw")
    parser.add_argument("--network", default="distilbert/distilgpt2")
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--output_dir", type=Path, default=Path("runs/parallel"))
    args, extra = parser.parse_known_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    common = [
        f"--config={PROTOCOL}",
        f"--model.network={args.network}",
        "--pruning.sparsity=0.5",
        "--export.formats=[]",
    ]
    common += [f"--data.calibration={args.wikitext}/wiki.valid.raw", f"--data.test={args.wikitext}/wiki.test.raw"]
    common += ["--evaluate.continuations=0", "--trainer.accelerator=cpu"]

    titles = ["Stages, one process", "Two", "Speed-up", "Of the whole command", "Of scoring", "Perplexity, one", "Two"]
    print_header("Recipe", *titles)
    for recipe in args.recipes:
        runs = [
            timed(
                args.output_dir,
                f"{Path(args.network).name}-{recipe}-{count}",
                [*common, *RECIPES[recipe], *extra, f"--trainer.devices={count}"],
            )
            for count in (1, 2)
        ]
        one, two = (sum(stage["seconds"] for stage in result["stages"]) for result, _ in runs)
        perplexities = (f"{result['metrics']['final']['perplexity']:.2f}" for result, _ in runs)
        scoring = [result["seconds"]["evaluate"] for result, _ in runs]
        ratios = (f"{ratio:.2f}" for ratio in (one / two, runs[0][1] / runs[1][1], scoring[0] / scoring[1]))
        print_row(recipe, f"{one:.0f} s", f"{two:.0f} s", *ratios, *perplexities)


if __name__ == "__main__":
    main()
