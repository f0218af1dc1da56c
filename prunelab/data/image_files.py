"""Find images on disk: in a folder for each class, listed in a table, with no labels, or in IDX files."""

import math
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from prunelab.core.errors import InputError
from prunelab.core.files import input_files
from prunelab.core.notes import note
from prunelab.data.classes import label_name
from prunelab.data.decoding import open_bytes
from prunelab.data.examples import Examples
from prunelab.data.hub import SPLIT_WORDS, UNSPLIT
from prunelab.data.image_metadata import listed_images, metadata_in, names_files

_IDX_IMAGES = re.compile(r"images[-._]idx3", re.IGNORECASE)
_IDX_BYTES = b"\0\0\x08"
_KINDS = {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm"}


def image_splits(
    key: str, path: Path, label_column: str, encoding: str | None, reads_tables: bool
) -> dict[str, Examples]:
    """Without `reads_tables`, a metadata file is skipped like any other that isn't an image."""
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
    others = [folder.name for folder in folders if folder not in splits.values()]
    if splits and others:
        note(f"Skipped {', '.join(others)} in {path}, which is divided into splits.")
    found = {}
    for split, folder in (splits or {UNSPLIT: path}).items():
        table = _table_for(folder) if reads_tables else None
        found[split] = _listed(key, folder, table, label_column, encoding) if table else _unlisted(key, folder)
    return found


def _table_for(folder: Path) -> Path | None:
    """A split's may lie above it."""
    return metadata_in(folder) or (metadata_in(folder.parent) if folder.name.lower() in SPLIT_WORDS else None)


def _listed(key: str, root: Path, table: Path, label_column: str, encoding: str | None) -> Examples:
    present = _images_in(root)
    if _is_in_class_folders(root, present) and not names_files(table, encoding):
        return _class_folders(key, root)
    listed = listed_images(table, label_column, encoding)
    images = {file: label for file, label in sorted(listed.items()) if file.is_relative_to(root)}
    if not images and table.parent != root:
        return _unlisted(key, root)
    if not images:
        raise InputError(f"{key} is the folder {root}, but {table} lists no image in it.")
    if set(images.values()) == {None} and _is_in_class_folders(root, present):  # a table of captions, say
        return _class_folders(key, root)
    unlisted = sorted(set(present) - images.keys())
    if unlisted:
        note(f"Skipped {len(unlisted)} images in {root} that {table.name} doesn't list, such as {unlisted[0]}.")
    return _examples(root, list(images), list(images.values()))


def _unlisted(key: str, root: Path) -> Examples:
    images = _images_in(root)
    if not images or any(file.parent != root for file in images):
        return _class_folders(key, root)
    return _examples(root, images, [None] * len(images))


def _images_in(root: Path) -> list[Path]:
    return [file for file in input_files(root) if file.suffix.lower() in _KINDS]


def _is_in_class_folders(root: Path, images: list[Path]) -> bool:
    return len({file.relative_to(root).parts[0] for file in images if file.parent != root}) > 1


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and not path.name.startswith((".", "__MACOSX")))


def _class_folders(key: str, root: Path) -> Examples:
    present, classes = input_files(root), {folder.name for folder in _subfolders(root)}
    found = [(file, file.relative_to(root).parts[0]) for file in present if file.relative_to(root).parts[0] in classes]
    images = [(file, label) for file, label in found if file.suffix.lower() in _KINDS]
    if not images:
        raise InputError(f"{key} is the folder {root}, which has no images.")
    strays = sorted(set(present) - {file for file, _ in images})
    if strays:
        note(f"Skipped {len(strays)} files in {root} that aren't images in a class's folder, such as {strays[0]}.")
    if len({label for _, label in images}) == 1 and _subfolders(root / images[0][1]):
        raise InputError(
            f"{key} is the folder {root}, whose class folders seem to be in {images[0][1]}. Name that one."
        )
    return _examples(root, [file for file, _ in images], [label for _, label in images])


def _examples(root: Path, files: list[Path], labels: Sequence[Any]) -> Examples:
    for file in files:
        try:
            with Image.open(file) as image:
                image.verify()
        except (OSError, SyntaxError, Image.DecompressionBombError) as error:
            raise InputError(f"{file} can't be read as an image ({error}). Fix it, or remove it.") from error
    labelled = any(label_name(label) for label in labels)
    return Examples(files, labels, partial(map, Path.read_bytes, files), {0: str(root)}, labelled=labelled)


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
