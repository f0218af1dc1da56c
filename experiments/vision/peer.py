"""Torch-Pruning's own criteria on the same models and photographs, with fresh batch-norm statistics."""

import argparse
import csv
import json
from copy import deepcopy
from itertools import product
from pathlib import Path

import timm
import torch
import torch_pruning
from PIL import Image
from torch.nn import functional
from torch.optim.swa_utils import update_bn
from torch.utils.flop_counter import FlopCounterMode

from experiments.runner import print_header, print_row
from experiments.vision.run import RESNETS, SAMPLES, SHARES

CRITERIA = {
    "magnitude": torch_pruning.importance.GroupMagnitudeImportance,
    "taylor": torch_pruning.importance.GroupTaylorImportance,
}


def read(folder: Path, transform) -> tuple[torch.Tensor, torch.Tensor]:
    with (folder / "metadata.csv").open(encoding="utf-8") as file:
        rows = sorted(csv.DictReader(file), key=lambda row: row["file_name"])
    images = [transform(Image.open(folder / row["file_name"]).convert("RGB")) for row in rows]
    return torch.stack(images), torch.tensor([int(row["label"]) for row in rows])


@torch.no_grad()
def flops(model, image) -> int:
    with FlopCounterMode(display=False) as counter:
        model(image)
    return counter.get_total_flops()


def pruned(dense, image, criterion: str, is_global: bool, share: float):
    """The least pruning ratio that meets the share, found by halving."""
    low, high, found, allowed = 0.0, 0.75, None, share * flops(dense, image)
    for _ in range(7):
        ratio, model = (low + high) / 2, deepcopy(dense)
        for own, twin in zip(model.parameters(), dense.parameters(), strict=True):
            own.grad = twin.grad.clone()
        options = {"pruning_ratio": ratio, "global_pruning": is_global, "ignored_layers": [model.get_classifier()]}
        torch_pruning.pruner.BasePruner(model, image, CRITERIA[criterion](), **options).step()
        low, high, found = (low, ratio, model) if flops(model, image) <= allowed else (ratio, high, found)
    return found


def measure(name: str, data: Path, done: dict[str, float], file: Path) -> None:
    dense = timm.create_model(f"hf_hub:{RESNETS[name]}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(dense))
    (images, labels), (test_images, test_labels) = (read(data / split, transform) for split in ("calibration", "test"))
    chosen = torch.linspace(0, len(images) - 1, min(SAMPLES, len(images))).long()
    for some in chosen.split(16):  # Taylor gets the labels, which prunelab's search does without
        functional.cross_entropy(dense(images[some]), labels[some], reduction="sum").backward()
    for share, criterion, is_global in product(SHARES, CRITERIA, (False, True)):
        key = f"{name} {share} {criterion} {'global' if is_global else 'uniform'}"
        if key not in done:
            model = pruned(dense, images[:1], criterion, is_global, share).to(memory_format=torch.channels_last)
            update_bn(images[chosen].split(64), model)
            with torch.no_grad():
                predicted = torch.cat([model.eval()(some).argmax(1) for some in test_images.split(8)])
            done[key] = float((predicted == test_labels).float().mean())
            file.write_text(json.dumps(done))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with calibration/ and test/")
    parser.add_argument("--output_dir", type=Path, default=Path("runs/vision"))
    args = parser.parse_args()
    args.output_dir.mkdir(parents=True, exist_ok=True)
    file = args.output_dir / "peer.json"
    done = json.loads(file.read_text()) if file.exists() else {}
    for name in RESNETS:
        if sum(key.startswith(name) for key in done) < 2 * len(SHARES) * len(CRITERIA):
            measure(name, args.data, done, file)
    print_header("Model", "Multiply-adds", "Criterion", "Shares", "Accuracy")
    for key, accuracy in done.items():
        print_row(*key.split(), f"{accuracy:.1%}")


if __name__ == "__main__":
    main()
