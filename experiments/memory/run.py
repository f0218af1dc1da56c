"""Set `prunelab estimate` beside the measured peak, and make a run fit in less than half of what it takes unaided."""

import argparse
import re
from itertools import product
from pathlib import Path

from experiments.runner import fit, print_header, print_row, prunelab
from experiments.wikitext import DISTILGPT2, SMOLLM2

COMMON = ["--data=PythonDocs", "--data.sequence_length=256", "--pruning.sparsity=0.5", "--evaluate.enabled=false"]
COMMON += ["--trainer.max_steps=2", "--trainer.enable_checkpointing=false", "--pruning.method=Magnitude"]
LEARNING = ["--trainer.max_steps=0", "--pruning.learn.tokens=3072"]


def compare(output: Path, model: str, method: str, batch: int, flags: list[str]) -> None:
    measured = fit(output, f"{Path(model).name}-{method}-{batch}", *flags)["peak_memory_bytes"]
    estimated = int(re.findall(r"([\d,]+) bytes", prunelab("estimate", *flags))[-1].replace(",", ""))
    sizes = (f"{size / 1e9:.2f}" for size in (estimated, measured))
    print_row(Path(model).name, method, batch, *sizes, f"{estimated / measured - 1:+.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output_dir", type=Path, default=Path("runs/memory"))
    output = parser.parse_args().output_dir
    print_header("Model", "Method", "Batch", "Estimated GB", "Measured GB", "Error")
    for model, method, batch in product((DISTILGPT2, SMOLLM2), ("Full", "LoRA", "QLoRA"), (1, 4)):
        flags = [*COMMON, f"--model.network={model}", f"--model.finetune={method}", f"--data.batch_size={batch}"]
        compare(output, model, method, batch, flags)
    for model in (DISTILGPT2, SMOLLM2):
        compare(output, model, "learn", 4, [*COMMON, f"--model.network={model}", *LEARNING])
    flags = [*COMMON, f"--model.network={DISTILGPT2}", "--data.batch_size=16"]
    for name, budget in (("unaided", []), ("within", ["--budget.memory=3GB"])):
        result = fit(output, name, *flags, *budget)
        print(f"{name}: {result['peak_memory_bytes'] / 1e9:.2f} GB", result.get("budget", ""))


if __name__ == "__main__":
    main()
