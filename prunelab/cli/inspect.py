"""prunelab inspect: each layer's sparsity, pattern and bytes."""

import argparse
from collections.abc import Sequence

from rich import filesize

from prunelab.cli.summary import print_columns
from prunelab.export.inspection import StoredTensor, inspect_tensors


def run(command: str, description: str, args: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(f"prunelab {command}", description=description)
    parser.add_argument("path", help="a run, an export, a hub model, or a safetensors, GGUF, ONNX or checkpoint file")
    tensors = inspect_tensors(parser.parse_args(args).path)
    rows = [
        [each.name, "x".join(map(str, each.shape)), each.dtype, *_totals([each]), each.pattern]
        for each in sorted(tensors, key=_natural_order)
        if len(each.shape) > 1
    ]
    vectors = [each for each in tensors if len(each.shape) <= 1]
    if vectors:
        rows.append([f"{len(vectors)} biases, norms and scalars", "", "", *_totals(vectors), ""])
    rows.append(["Total", f"{sum(each.size for each in tensors):,}", "", *_totals(tensors), ""])
    print_columns(["Tensor", "Shape", "Type", "Sparsity", "Stored", "Pattern"], rows)


def _totals(tensors: list[StoredTensor]) -> list[str]:
    sparsity = sum(each.zeros for each in tensors) / max(1, sum(each.size for each in tensors))
    return [f"{sparsity:.2%}", filesize.decimal(sum(each.bytes for each in tensors))]


def _natural_order(tensor: StoredTensor) -> list[str]:
    return [part.zfill(9) if part.isdecimal() else part for part in tensor.name.split(".")]
