"""Run each file in configs/ once, on a real model and real data, with flags that shorten it to minutes on a CPU."""

import argparse
import json
import os
from pathlib import Path

from experiments.runner import CONFIGS, fit, print_header, print_row, prunelab
from experiments.wikitext import DISTILGPT2, GPT2

STAGES = ("dense", "start", "pruned", "final")
FEW_WINDOWS = ["--data.sequence_length=128", "--pruning.calibration_samples=32", "--evaluate.max_samples=16"]
FEW_STEPS = ["--trainer.max_steps=10", "--trainer.limit_val_batches=0"]


def config(name: str) -> str:
    return f"--config={CONFIGS / name}.yaml"


def wikitext(data: Path) -> list[str]:
    return [f"--data.train={data / 'wikitext2/wiki.valid.raw'}", f"--data.test={data / 'wikitext2/wiki.test.raw'}"]


def runs(data: Path, output: Path) -> dict[str, tuple[str, list[str]]]:
    """Each run's metric and flags. A run that starts from another comes after it."""
    text, web = [*wikitext(data), *FEW_WINDOWS], data / "c4/train.jsonl.gz"
    one_shot = [f"--model.network={DISTILGPT2}", "--pruning.sparsity=0.5", "--trainer.max_steps=0", *text]
    tuning = [*text, "--data.batch_size=4", *FEW_STEPS]
    mnist = [f"--data.train={data / 'mnist'}", "--trainer.limit_val_batches=0", "--trainer.max_steps=200"]
    files = {"train": "train", "validation": "dev", "test": "test"}
    wnut = [f"--data.{split}={data / 'wnut17' / name}.conll" for split, name in files.items()]
    sst2 = [f"--data.calibration={data / 'sst2/train-part.tsv'}", f"--data.test={data / 'sst2/validation.tsv'}"]
    multi30k = [f"--data.calibration={data / 'multi30k/validation.jsonl.gz'}"]
    multi30k += [f"--data.test={data / 'multi30k/test.jsonl.gz'}", "--data.source_column=en", "--data.target_column=de"]
    paper = [f"--model.network={GPT2}", f"--data.calibration={web}", wikitext(data)[1], "--data.sequence_length=1024"]
    paper += ["--pruning.calibration_samples=16", "--evaluate.max_samples=8"]
    gradual = [
        "--schedule.start_step=20",
        "--schedule.end_step=120",
        "--schedule.frequency=20",
        "--data.augment=[crop]",
    ]
    later = [
        f"--model.network={output / 'finetune/bitfit'}",
        f"--data.train={web}",
        f"--data.replay={data / 'wikitext2/wiki.valid.raw'}",
    ]
    later += [f"--data.test={data / 'c4/test.jsonl.gz'}", "--data.sequence_length=128", "--evaluate.max_samples=16"]
    lora = ["--trainer.precision=32-true", "--trainer.accumulate_grad_batches=1"]
    methods = ("adapter", "bitfit", "laptop", "prefix", "prompt", "qlora")
    return {
        "quickstart": ("perplexity", []),
        "quickstart+dense": ("perplexity", ["--pruning.sparsity=0"]),
        "translation": ("bleu", multi30k),
        "speech": ("wer", speech_splits(data / "digits", output)),
        "text_classifier": ("accuracy", sst2),
        "chat": ("loss", [f"--data.train={data / 'instructions/instruction-data.json'}", FEW_STEPS[1]]),
        "entities": ("f1", [*wnut, "--trainer.max_steps=100", "--evaluate.max_samples=300", FEW_STEPS[1]]),
        "channels+dense": ("accuracy", [*mnist, "--pruning.sparsity=0"]),
        "channels": ("accuracy", [*mnist, f"--model.network={output / 'channels+dense'}"]),
        "cifar10": ("accuracy", [*mnist, "--data.image_column=null", *gradual, "--evaluate.max_samples=2000"]),
        "paper": ("perplexity", paper),
        "best": ("perplexity", one_shot),
        "learned": ("perplexity", [*one_shot, "--pruning.learn.tokens=8000"]),
        "shrink": ("perplexity", [*text, *FEW_STEPS]),
        "smaller": ("perplexity", text),
        "compress": ("perplexity", text),
        **{f"finetune/{name}": ("perplexity", tuning) for name in methods},
        "finetune/lora": ("perplexity", [*tuning, *lora]),
        "finetune/private": ("perplexity", [*tuning, f"--data.calibration={web}"]),
        "finetune/incremental": ("perplexity", [*later, "--data.batch_size=4", *FEW_STEPS]),
    }


def speech_splits(digits: Path, output: Path) -> list[str]:
    """Each speaker's first recording of a digit calibrates, and the second is scored."""
    rows = [line.split(",") for line in (digits / "metadata.csv").read_text().split()[1:]]
    for split, ending in (("calibration", "_0.wav"), ("test", "_1.wav")):
        chosen = [
            {"audio": str(digits.absolute() / name), "text": text} for name, text in rows if name.endswith(ending)
        ]
        (output / f"digits-{split}.json").write_text(json.dumps(chosen))
    return [f"--data.{split}={output / f'digits-{split}.json'}" for split in ("calibration", "test")]


def sweep(output: Path) -> None:
    """The sweep file names its config from the repository's root."""
    prunelab(
        "sweep", CONFIGS / "sweep.yaml", f"--output_dir={output}", "--trainer.logger=false", "--trainer.max_steps=4"
    )
    trials = [json.loads(file.read_text())["metrics"] for file in output.glob("trial-*/result.json")]
    show("sweep", "perplexity", min(trials, key=lambda metrics: metrics["validation"]["loss"]))


def show(name: str, metric: str, metrics: dict) -> None:
    print_row(name, metric, *(f"{metrics[stage][metric]:.4g}" if stage in metrics else "" for stage in STAGES))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", type=Path, help="with c4, digits, instructions, mnist, multi30k, sst2, wikitext2, wnut17"
    )
    parser.add_argument("--only", nargs="+", help="names from the table's first column")
    parser.add_argument("--output_dir", type=Path, default=Path("runs/configs"))
    args = parser.parse_args()
    args.output_dir.mkdir(parents=True, exist_ok=True)
    os.environ.setdefault("PRUNELAB_SHARED", str(args.output_dir / ".shared"))  # the fine-tuning runs prune once
    table = runs(args.data, args.output_dir)
    print_header("Config", "Metric", *map(str.capitalize, STAGES))
    for name in args.only or [*table, "sweep"]:
        if name == "sweep":
            sweep(args.output_dir / name)
        else:
            metric, flags = table[name]
            show(name, metric, fit(args.output_dir, name, config(name.partition("+")[0]), *flags)["metrics"])


if __name__ == "__main__":
    main()
