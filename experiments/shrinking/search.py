"""Shrink SmolLM2-135M to 76% of its parameters on several calibration seeds, at once or in steps, or to a latency."""

import json
from pathlib import Path

from experiments import wikitext
from experiments.runner import CONFIGS, fit, print_header, print_row, prunelab

SHARE, LATENCY = 0.76, 0.75
BEST = f"--config={CONFIGS / 'best.yaml'}"
AT_ONCE = [BEST, f"--shrink.parameters={SHARE}"]
RANDOM = "--data.calibration_sampling=random"
CASES = {f"seed-{seed}": [*AT_ONCE, RANDOM, f"--seed_everything={seed}"] for seed in range(3)}
CASES |= {f"{name}-96": [*flags, "--pruning.calibration_samples=96"] for name, flags in CASES.items()}
CASES["spaced"] = AT_ONCE
CASES["moved"] = [*AT_ONCE, "--data.train={valid}", "--data.batch_size=4"]
CASES["latency"] = [BEST, f"--shrink.latency={LATENCY}", "--data.batch_size=1"]
CASES["steps"] = [BEST, "--stages={stages}", "--data.train={valid}", "--data.batch_size=2"]
CASES["steps"] += ["--trainer.limit_val_batches=0", "--trainer.precision=bf16-mixed"]


def in_steps(tokens: int) -> list[dict]:
    """A quarter of the tokens follow the first cut. The second cut, which does more harm, gets more calibration."""
    stages = []
    for share, windows, part in ((0.88, 32, 1 / 4), (SHARE, 64, 3 / 4)):
        cut = {"parameters": share, "units": ["neurons", "layers"], "calibration_samples": windows}
        training = {"max_steps": int(part * tokens / (2 * 512)), "distillation": True, "learning_rate": 2e-4}
        stages += [{"class_path": "Shrink", "init_args": cut}, {"class_path": "Train", "init_args": training}]
    return stages


def main() -> None:
    parser = wikitext.argument_parser(__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--output_dir", type=Path, default=Path("runs/shrink-search"))
    parser.add_argument("--tokens", type=int, default=400_000, help="of distillation, in the case `steps`")
    parser.add_argument("--time", action="store_true", help="also time each against the dense model")
    args = parser.parse_args()
    valid = str(args.data / "wiki.valid.raw")
    common = [f"--model.network={wikitext.SMOLLM2}", "--model.dtype=float32", "--data.sequence_length=512"]
    common += [f"--data.calibration={valid}", f"--data.test={args.data / 'wiki.test.raw'}"]
    common += ["--pruning.calibration_samples=32", "--evaluate.max_samples=16", "--trainer.max_steps=0"]
    print_header("Case", "Parameters", "Perplexity", "Kept", "Seconds")
    for name in args.cases:
        flags = [flag.format(valid=valid, stages=json.dumps(in_steps(args.tokens))) for flag in CASES[name]]
        result = fit(args.output_dir, name, *common, *flags)
        found, seconds = result["shrinking"], sum(stage["seconds"] for stage in result["stages"])
        perplexity = result["metrics"]["final"]["perplexity"]
        print_row(name, f"{found['parameters']:.1%}", f"{perplexity:.2f}", found["sizes"], f"{seconds:.0f}")
    for name in args.cases if args.time else ():
        print(prunelab("bench", wikitext.SMOLLM2, args.output_dir / name, "--rounds=20"), flush=True)


if __name__ == "__main__":
    main()
