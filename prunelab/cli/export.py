"""prunelab export: write a finished run's model in more formats."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

from rich import filesize

from prunelab.cli.subject import calibration_of
from prunelab.core.errors import InputError
from prunelab.core.files import as_argument
from prunelab.export.formats import PATHS, Formats
from prunelab.export.loading import export_in, load
from prunelab.export.to_gguf import GGUFType
from prunelab.models.pretrained import load_tokenizer
from prunelab.runs.folder import RunFolder


def run(command: str, description: str, args: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(f"prunelab {command}", description=description)
    parser.add_argument("run", type=Path, help="the run's folder")
    parser.add_argument(
        "--formats", "--export.formats", nargs="+", required=True, help="of packed, gguf, imatrix, onnx, onnx_int8"
    )
    parser.add_argument("--gguf_type", "--export.gguf_type", help=f"{', '.join(get_args(GGUFType))}; F16 by default")
    options = parser.parse_args(args)
    names = ",".join(options.formats).strip("[]").replace(",", " ").split()  # also as fit takes them: [packed, gguf]
    unknown = [name for name in names if name not in PATHS]
    if unknown:
        raise InputError(f"--formats has {unknown[0]}, but the formats are {', '.join(PATHS)}.")
    formats, folder = Formats(names, options.gguf_type), RunFolder(options.run)  # type: ignore[arg-type]
    if folder.result.complete:
        export_in(str(folder.path))  # which says so if it kept no weights
    exports = folder.result.export
    if not folder.result.complete or exports is None:
        raise InputError(f"{folder.path} isn't a finished run. Name the output_dir of a `prunelab fit` that has ended.")
    formats.check_room(folder.path, exports)
    network = load(folder.export)
    formats.check(network, load_tokenizer(str(folder.export)))
    batches = calibration_of(folder) if formats.calibrating(network) else []
    del network
    with folder.amended():
        if "gguf" in names and (options.gguf_type or "F16") != exports.get("gguf_type"):
            folder.result.metrics.pop("gguf", None)
        if "onnx_int8" in names:
            folder.result.metrics.pop("onnx_int8", None)
        formats.write(folder.path, exports, lambda: batches)
    for name in names:
        print(f"{folder.path / PATHS[name]}: {filesize.decimal(exports['bytes'][name])}")
    if "onnx_int8" in names:
        files = " ".join(map(as_argument, (folder.path, folder.path / PATHS["onnx_int8"])))
        print(f"The run's figures don't hold for int8. Score it with `prunelab bench {files}` and --data.test.")
    if "gguf" in names:
        file = as_argument(folder.path / PATHS["gguf"])
        print(f"GGUF rounds the weights, so the run's figures don't hold for it. Score it with: prunelab test {file}")
