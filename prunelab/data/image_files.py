"""Find labelled images on disk: a folder for each class, or IDX files."""

import math
import re
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from prunelab.core.errors import InputError
from prunelab.core.files import input_files
from prunelab.core.notes import note
from prunelab.data.decoding import open_bytes
from prunelab.data.examples import Examples
from prunelab.data.hub import SPLIT_WORDS, UNSPLIT

_IDX_IMAGES = re.compile(r"images[-._]idx3", re.IGNORECASE)
_IDX_BYTES = b"\0\0\x08"
_KINDS = {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm"}


def image_splits(key: str, path: Path) -> dict[str, Examples]:
    if path.is_file():
        return {UNSPLIT: _idx_examples(key, path)}
    idx = [file for file in sorted(path.iterdir()) if _IDX_IMAGES.search(file.name) and file.is_file()]
    if idx:
        files: dict[str, Path] = {}
        for file in idx:
            first = files.setdefault(_idx_split(file), file)
            if first.name.removesuffix(".gz") != file.name.removesuffix(".gz"):
                raise InputError(
                    f"{key} is the folder {path}, which has both {first.name} and {file.name}. Name a file."
                )
        return {split: _idx_examples(key, file) for split, file in files.items()}
    folders = _subfolders(path)
    splits = {SPLIT_WORDS[name]: folder for folder in folders if (name := folder.name.lower()) in SPLIT_WORDS}
    if splits:
        others = [folder.name for folder in folders if folder not in splits.values()]
        if others:
            note(f"Skipped {', '.join(others)} in {path}, which is divided into splits.")
        return {split: _class_folders(key, folder) for split, folder in splits.items()}
    return {UNSPLIT: _class_folders(key, path)}


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and not path.name.startswith((".", "__MACOSX")))


def _class_folders(key: str, root: Path) -> Examples:
    present, classes = input_files(root), {folder.name for folder in _subfolders(root)}
    found = [(file, file.relative_to(root).parts[0]) for file in present if file.relative_to(root).parts[0] in classes]
    images = [(file, label) for file, label in found if file.suffix.lower() in _KINDS]
    if not images:
        raise InputError(f"{key} is the folder {root}, which has no images in a folder for each class (cat/1.png).")
    strays = sorted(set(present) - {file for file, _ in images})
    if strays:
        note(f"Skipped {len(strays)} files in {root} that aren't images in a class's folder, such as {strays[0]}.")
    if len({label for _, label in images}) == 1 and _subfolders(root / images[0][1]):
        raise InputError(
            f"{key} is the folder {root}, whose class folders seem to be in {images[0][1]}. Name that one."
        )
    files = [file for file, _ in images]
    for file in files:
        try:
            with Image.open(file) as image:
                image.verify()
        except (OSError, SyntaxError, Image.DecompressionBombError) as error:
            raise InputError(f"{file} can't be read as an image ({error}). Fix it, or remove it.") from error
    return Examples(files, [label for _, label in images], partial(map, Path.read_bytes, files), {0: str(root)})


def _idx_split(file: Path) -> str:
    words = re.split(r"[^a-z\d]+", file.name.lower().replace("t10k", "test"))
    return next((SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS), UNSPLIT)


def _idx_examples(key: str, file: Path) -> Examples:
    beside = file.name.lower().replace("images", "labels").replace("idx3", "idx1")
    labels_file = next((path for path in file.parent.iterdir() if path.name.lower() == beside), None)
    if not _IDX_IMAGES.search(file.name) or labels_file is None:
        raise InputError(
            f"{key} is the file {file}. A file must be IDX images with their labels beside them, as "
            "train-images-idx3-ubyte.gz has train-labels-idx1-ubyte.gz."
        )
    images, labels = _read_idx(file), _read_idx(labels_file)
    if images.ndim != 3 or labels.shape != images.shape[:1]:
        raise InputError(f"{file} has the shape {images.shape}, which doesn't go with its labels' {labels.shape}.")
    return Examples(images, labels.tolist(), partial(map, np.ndarray.tobytes, images), {0: str(labels_file)})


def _read_idx(file: Path) -> np.ndarray:
    try:
        with open_bytes(file) as stream:
            content = stream.read()
        shape = np.frombuffer(content, ">u4", content[3], 4).tolist()
        values = np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape))
    except (OSError, EOFError, IndexError, ValueError) as error:
        raise InputError(f"{file} can't be read as an IDX file: {error}.") from error
    if not content.startswith(_IDX_BYTES) or len(values) != math.prod(shape):
        raise InputError(f"{file} isn't a whole IDX file of bytes. Download it again.")
    return values.reshape(shape)
