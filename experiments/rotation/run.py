"""What rotating gains before masking, rounding and removing hidden channels, and what each part of it adds."""

import json
import math
import os
from itertools import product
from pathlib import Path

import prunelab
from experiments.learned.run import beyond_perplexity
from experiments.quality.run import HERE as QUALITY, MODELS as USUAL_MODELS
from experiments.runner import METHODS, fit, in_this_process, print_header, print_row
from experiments.wikitext import PYTHIA, argument_parser

MODELS = USUAL_MODELS | {"pythia": PYTHIA}
# The stage that follows, and the flags that it takes its arguments from.
AIMS = {
    "2:4": ("Prune", [METHODS["best"], "--pruning.pattern=2:4"]),
    "int4": ("Quantize", ["--pruning.quantize=int4"]),
    "hidden": ("Prune", ["--pruning.method=Minitron", "--pruning.pattern=hidden", "--pruning.sparsity=0.125"]),
}
PARTS = {
    "none": None,
    "all": {},
    "no-stream": {"passes": 0},
    "no-heads": {"heads": False},
    "no-neurons": {"neurons": False},
    "exact-tie": {"tie_divergence": 0},
}


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("lambada", type=Path, help="LAMBADA's test file, in JSON Lines")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["pythia"])
    parser.add_argument("--aims", nargs="+", choices=AIMS, default=["2:4"])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=["none", "all"])
    parser.add_argument("--output_dir", type=Path, default=Path("runs/rotation"))
    args = parser.parse_args()
    os.environ.setdefault("PRUNELAB_SHARED", str(args.output_dir / ".shared"))
    protocol = [f"--config={QUALITY / 'protocol.yaml'}", f"--data.calibration={args.data / 'wiki.valid.raw'}"]
    protocol += [f"--data.test={args.data / 'wiki.test.raw'}"]
    rows = []
    for model, aim, parts in product(args.models, args.aims, args.parts):
        name = f"{model}-{aim}-{parts}".replace(":", "of")
        file = args.output_dir / f"{name}.json"
        if not file.is_file():
            flags = [*protocol, f"--model.network={MODELS[model]}", *flags_for(aim, parts)]
            result = fit(args.output_dir, name, *flags, command=in_this_process)
            network = prunelab.load(args.output_dir / name)
            row = {"Model": model, "Aim": aim, "Parts": parts} | figures_of(result)
            file.write_text(json.dumps(row | beyond_perplexity(network, MODELS[model], args.data, args.lambada)))
        rows.append(json.loads(file.read_text()))
    print_header(*rows[0])
    for row in rows:
        print_row(*(f"{value:.4g}" if isinstance(value, float) else value for value in row.values()))


def flags_for(aim: str, parts: str) -> list[str]:
    stage, flags = AIMS[aim]
    rotating = [] if PARTS[parts] is None else [{"class_path": "Rotate", "init_args": PARTS[parts]}]
    return [*flags, f"--stages={json.dumps([*rotating, {'class_path': stage}])}"]


def figures_of(result: dict) -> dict[str, float]:
    dense, final = (result["metrics"][stage]["perplexity"] for stage in ("dense", "final"))
    *rotating, last = result["stages"]
    return {
        "Dense": dense,
        "Perplexity": final,
        "Damage": math.log(final / dense),
        "Seconds to rotate": sum(stage["seconds"] for stage in rotating),
        "Seconds after": last["seconds"],
    }


if __name__ == "__main__":
    main()
