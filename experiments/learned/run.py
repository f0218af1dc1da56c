"""Each recipe's damage, on the calibration text and on other text, against the time that it takes."""

import json
import math
import os
from contextlib import nullcontext
from itertools import islice, product
from pathlib import Path

import torch
from transformers import AutoTokenizer

import prunelab
from experiments.learned.gumbel import gumbel_choice
from experiments.quality.run import HERE as QUALITY, MODELS, REFERENCES
from experiments.runner import CONFIGS, METHODS, SPARSITIES, fit, in_this_process, print_header, print_row
from experiments.wikitext import argument_parser, held_out_windows, load_model
from prunelab.core.precision import FastProducts
from prunelab.models.divergence import kl_divergence
from prunelab.study.figures import log_scale, panels

LEARNED = f"--config={CONFIGS / 'learned.yaml'}"
ADAFACTOR = [LEARNED, "--pruning.learn.preconditioner_rank=0", "--pruning.learn.rate=0.0008"]
RECIPES = {name: [METHODS[name]] for name in ("Wanda", "SparseGPT", "ADMM", "best")} | {
    "distilled": [*ADAFACTOR, "--pruning.learn.move_masks=false", "--pruning.learn.hidden_weight=0"],
    "unpreconditioned": ADAFACTOR,
    "learned": [LEARNED],
    "half-sampled": [LEARNED, "--pruning.learn.sampled=0.5"],
    "unsampled": [LEARNED, "--pruning.learn.sampled=0"],
    "gumbel": [*ADAFACTOR, "--pruning.learn.move_masks=false"],
}


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("lambada", type=Path, help="LAMBADA's test file, in JSON Lines")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["distilgpt2", "smollm2"])
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=[each for each in RECIPES if each != "gumbel"])
    parser.add_argument("--sparsities", nargs="+", choices=SPARSITIES, default=list(SPARSITIES))
    parser.add_argument("--tokens", type=int, help="for the recipes that learn, in place of learned.yaml's")
    parser.add_argument("--seeds", nargs="+", type=int, default=[None], help="draw the calibration windows at random")
    parser.add_argument("--output_dir", type=Path, default=Path("runs/learned"))
    args = parser.parse_args()
    if "gumbel" in args.recipes and args.sparsities != ["2:4"]:
        parser.error("gumbel needs --sparsities 2:4")
    os.environ.setdefault("PRUNELAB_SHARED", str(args.output_dir / ".shared"))
    rows = []
    for model, sparsity, recipe, seed in product(args.models, args.sparsities, args.recipes, args.seeds):
        name, flags = cell(args.data, model, recipe, sparsity, args.tokens)
        if seed is not None:
            name += f"-seed{seed}"
            flags += ["--data.calibration_sampling=random", f"--seed_everything={seed}"]
        if not (file := args.output_dir / f"{name}.json").is_file():
            with gumbel_choice() if recipe == "gumbel" else nullcontext():
                result = fit(args.output_dir, name, *flags, command=in_this_process)
            dense, pruned = (result["metrics"][stage]["perplexity"] for stage in ("dense", "final"))
            ratio = math.log(pruned / dense) / math.log(REFERENCES[model, "SparseGPT"][sparsity] / dense)
            row = {"Model": model, "Sparsity": sparsity, "Recipe": recipe, "Perplexity": pruned, "Ratio": ratio}
            row |= {} if seed is None else {"Seed": seed}
            row |= beyond_perplexity(prunelab.load(args.output_dir / name), MODELS[model], args.data, args.lambada)
            row["Seconds"] = sum(result["seconds"].get(stage, 0) for stage in ("calibrate", "prune", "learn"))
            file.write_text(json.dumps(row))
        rows.append(json.loads(file.read_text()))
    print_header(*rows[0])
    for row in rows:
        print_row(*(f"{value:.4g}" if isinstance(value, float) else value for value in row.values()))
    plot(rows, args.output_dir / "figure.png")


def cell(data: Path, model: str, recipe: str, sparsity: str, tokens: int | None) -> tuple[str, list[str]]:
    """A run's name and flags."""
    name = f"{model}-{recipe}-{sparsity}".replace(":", "of").lower()
    flags = [f"--config={QUALITY / 'protocol.yaml'}", f"--data.calibration={data / 'wiki.valid.raw'}"]
    flags += [f"--data.test={data / 'wiki.test.raw'}", f"--model.network={MODELS[model]}"]
    flags += [*RECIPES[recipe], SPARSITIES[sparsity]]
    if tokens and LEARNED in flags:
        return f"{name}-{tokens}", [*flags, f"--pruning.learn.tokens={tokens}"]
    return name, flags


@torch.no_grad()
def beyond_perplexity(network, model: str, data: Path, lambada: Path) -> dict[str, float]:
    """KL divergence from the dense model on 8 test windows, and perplexity on 40 windows of LAMBADA."""
    with lambada.open(encoding="utf-8") as file:
        text = "\n\n".join(json.loads(line)["text"] for line in islice(file, 1000))
    tokens = AutoTokenizer.from_pretrained(model)(text, add_special_tokens=False, verbose=False)["input_ids"]
    dense = load_model(model)
    with FastProducts():
        windows = held_out_windows(data, model, 8).split(1)
        divergences = [kl_divergence(network(each).logits[0], dense(each).logits[0]) for each in windows]
        losses = [network(each, labels=each).loss for each in torch.tensor(tokens[: 40 * 512]).view(40, 1, 512)]
    return {"KL": float(sum(divergences) / 8), "LAMBADA": math.exp(sum(losses) / 40)}


def plot(rows: list[dict], file: Path) -> None:
    cells = list(dict.fromkeys((row["Model"], row["Sparsity"]) for row in rows))
    with panels(len(cells), file) as all_axes:
        for axes, (model, sparsity) in zip(all_axes, cells, strict=True):
            for row in (row for row in rows if (row["Model"], row["Sparsity"]) == (model, sparsity)):
                axes.plot(row["Seconds"], row["Ratio"], "o", label=row["Recipe"])
            log_scale(axes.xaxis)
            log_scale(axes.yaxis)
            axes.set(title=f"{model} at {sparsity}", xlabel="Seconds", ylabel="Damage over reference SparseGPT's")
            axes.legend(frameon=True)


if __name__ == "__main__":
    main()
