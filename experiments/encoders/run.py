"""Halve a model of embeddings, cut a multilingual one to two languages, and make a classifier twice as fast."""

import argparse
import json
from pathlib import Path

from experiments.runner import CONFIGS, fit, print_header, print_row, prunelab

MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
ONNX = "--export.formats=[onnx, onnx_int8]"


def halved(data: Path, output: Path) -> list[str]:
    stsb = data / "stsb"
    flags = [f"--config={CONFIGS / 'embeddings.yaml'}", f"--data.train={stsb / 'en-train.jsonl.gz'}", ONNX]
    flags += [f"--data.validation={stsb / 'en-dev.jsonl.gz'}", f"--data.test={stsb / 'en-test.jsonl.gz'}"]
    flags += [f"--evaluate.datasets={json.dumps({'c4': str(data / 'c4' / 'test.jsonl.gz')})}"]
    metrics = fit(output, "halved", *flags, "--trainer.limit_val_batches=0")["metrics"]
    print_header("Model", "Spearman", "Agreement", "Agreement on C4")
    for stage in ("dense", "pruned", "final", "onnx_int8"):
        figures = metrics[stage]
        on_c4 = f"{figures['datasets']['c4']['agreement']:.3f}" if "datasets" in figures else ""
        print_row(stage, f"{figures['spearman']:.4f}", f"{figures['agreement']:.3f}", on_c4)
    return [*flags, "--pruning.pattern=unstructured", "--pruning.sparsity=0", "--pruning.dense_targets=false"]


def two_languages(data: Path, output: Path) -> None:
    stsb = data / "stsb"
    train = {"path": "json", "data_files": [str(stsb / f"{language}-train.jsonl.gz") for language in ("en", "de")]}
    flags = [f"--model.network={MULTILINGUAL}", "--data=SentenceData", f"--data.calibration={json.dumps(train)}"]
    flags += [f"--data.test={stsb / 'en-test.jsonl.gz'}", "--shrink.parameters=0.3", "--shrink.units=[vocabulary]"]
    flags += [f"--evaluate.datasets={json.dumps({'german': str(stsb / 'de-test.jsonl.gz')})}", "--trainer.max_steps=0"]
    result = fit(output, "two-languages", *flags)
    print_header("Model", "Parameters", "English", "German")
    for stage, share in (("dense", 1), ("final", result["shrinking"]["parameters"])):
        figures = result["metrics"][stage]
        scores = (f"{each['spearman']:.4f}" for each in (figures, figures["datasets"]["german"]))
        print_row(stage, f"{share:.1%}", *scores)


def classifier(data: Path, output: Path) -> list[str]:
    flags = [f"--model.network={CLASSIFIER}", "--data=TextClassificationData", ONNX]
    flags += [f"--data.train={data / 'sst2' / 'train-part.tsv'}", f"--data.test={data / 'sst2' / 'validation.tsv'}"]
    smaller = ["--shrink.macs=0.47", "--shrink.units=[neurons]", "--pruning.calibration_samples=1024"]
    smaller += ["--pruning.dense_targets=true", "--pruning.weigh_outputs=true"]
    smaller += ["--model.distillation.weight=0.9", "--model.distillation.temperature=4", "--model.learning_rate=2e-5"]
    smaller += ["--model.distillation.hidden_weight=1", "--trainer.precision=bf16-mixed"]
    metrics = fit(output, "classifier", *flags, *smaller, "--trainer.max_epochs=2")["metrics"]
    print_header("Model", "Right answers")
    for stage in ("dense", "pruned", "final", "onnx_int8"):
        print_row(stage, round(metrics[stage]["accuracy"] * metrics[stage]["count"]))
    return [*flags, "--pruning.sparsity=0"]


CASES = {"halved": halved, "two-languages": two_languages, "classifier": classifier}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with stsb/, c4/ and sst2/")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--output_dir", type=Path, default=Path("runs/encoders"))
    parser.add_argument("--time", action="store_true", help="also time each against the dense model, in onnxruntime")
    args = parser.parse_args()
    for name in args.cases:
        dense_flags = CASES[name](args.data, args.output_dir)
        if args.time and dense_flags:
            flags = [flag for flag in dense_flags if not flag.startswith("--evaluate")]
            idle = ["--evaluate.enabled=false", "--trainer.max_steps=0", "--export.formats=[onnx]"]
            fit(args.output_dir, f"{name}-dense", *flags, *idle)
            dense = args.output_dir / f"{name}-dense" / "model.onnx"
            for file in ("model.onnx", "model_int8.onnx"):
                sizes = ["--batch_size=16", "--sequence_length=32", "--rounds=50"]
                print(prunelab("bench", dense, args.output_dir / name / file, *sizes), flush=True)


if __name__ == "__main__":
    main()
