"""Shrink image classifiers to a share of their multiply-adds, on unlabelled photographs and with no training."""

import argparse
from pathlib import Path

from experiments.runner import fit, print_header, print_row, prunelab

RESNETS = {"resnet18": "timm/resnet18.a1_in1k", "resnet50": "timm/resnet50.a1_in1k"}
MODELS = RESNETS | {"vit": "google/vit-base-patch16-224"}
SHARES = (0.75, 0.5)
SAMPLES = 256
CASES = {f"{name}-{share}": (name, share) for name in RESNETS for share in SHARES} | {"vit-0.75": ("vit", 0.75)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with calibration/ and test/, which has ImageNet's labels")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--output_dir", type=Path, default=Path("runs/vision"))
    parser.add_argument("--time", action="store_true", help="also time each against the dense model, in onnxruntime")
    args = parser.parse_args()
    data = ["--data=ImageData", f"--data.calibration={args.data / 'calibration'}", "--trainer.max_steps=0"]
    print_header("Model", "Multiply-adds", "Parameters", "Dense", "Shrunk", "Seconds")
    for case in args.cases:
        name, share = CASES[case]
        flags = [f"--model.network={MODELS[name]}", *data, "--export.formats=[onnx]"]
        smaller = [f"--shrink.macs={share}", f"--pruning.calibration_samples={SAMPLES}"]
        smaller += [] if name in RESNETS else ["--pruning.weigh_outputs=true"]  # channels always weigh them
        result = fit(args.output_dir, case, *flags, *smaller, f"--data.test={args.data / 'test'}")
        shares = (f"{result['shrinking'][key]:.1%}" for key in ("macs", "parameters"))
        accuracies = (f"{result['metrics'][stage]['accuracy']:.1%}" for stage in ("dense", "final"))
        print_row(name, *shares, *accuracies, f"{result['stages'][0]['seconds']:.0f}")
        if args.time:
            fit(args.output_dir, name, *flags, "--pruning.sparsity=0", "--evaluate.enabled=false")
            print(prunelab("bench", *(args.output_dir / each / "model.onnx" for each in (name, case))), flush=True)


if __name__ == "__main__":
    main()
