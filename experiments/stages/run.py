"""Lists of stages on WikiText-2: configs/compress.yaml, and shrinking in steps against shrinking at once."""

import json
from pathlib import Path

from experiments import wikitext
from experiments.runner import CONFIGS, fit, in_this_process, print_header, print_row
from prunelab.runs.result import RunResult
from prunelab.study.stage_table import stage_figure, stage_table

SHARES = (0.9, 0.8, 0.7)


def shrink_and_distil(shares: tuple[float, ...], steps: int) -> list[str]:
    stages = []
    for share in shares:
        stages.append({"class_path": "Shrink", "init_args": {"parameters": share}})
        stages.append({"class_path": "Train", "init_args": {"max_steps": steps // len(shares), "distillation": True}})
    flags = [f"--model.network={wikitext.DISTILGPT2}", "--data.batch_size=1", "--pruning.calibration_samples=16"]
    return [*flags, "--evaluate.max_samples=8", f"--stages={json.dumps(stages)}"]


def main() -> None:
    parser = wikitext.argument_parser(__doc__)
    parser.add_argument(
        "--cases", nargs="+", choices=["compress", "once", "steps"], default=["compress", "once", "steps"]
    )
    parser.add_argument("--steps", type=int, default=60, help="of distillation, in all")
    parser.add_argument("--output_dir", type=Path, default=Path("runs/stages"))
    args = parser.parse_args()
    cases = {
        "compress": [f"--config={CONFIGS / 'compress.yaml'}"],
        "once": shrink_and_distil(SHARES[-1:], args.steps),
        "steps": shrink_and_distil(SHARES, args.steps),
    }
    common = [f"--data.train={args.data / 'wiki.valid.raw'}", f"--data.test={args.data / 'wiki.test.raw'}"]
    common += ["--trainer.limit_val_batches=0", "--evaluate.continuations=0"]
    for name in args.cases:
        fit(args.output_dir, name, *cases[name], *common, command=in_this_process)
        result = RunResult.read(args.output_dir / name / "result.json")
        titles, *rows = stage_table(result)
        print_header(*titles)
        for row in rows:
            print_row(*row)
        stage_figure(result).savefig(args.output_dir / f"{name}.png", dpi=120)


if __name__ == "__main__":
    main()
