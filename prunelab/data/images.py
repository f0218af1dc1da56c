"""Images to classify."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn

from prunelab.core.errors import InputError, check_at_least, check_choice
from prunelab.core.notes import note
from prunelab.data.columns import find_column
from prunelab.data.contents import SplitData, config_of
from prunelab.data.examples import Examples
from prunelab.data.hub import Name
from prunelab.data.image_files import image_splits
from prunelab.data.image_metadata import USUAL_LABEL_COLUMN
from prunelab.data.labelled import Labelled
from prunelab.data.pictures import Survey, as_seen, opened, stored_bytes, survey
from prunelab.data.protocol import RunProtocol
from prunelab.data.sources import local_path
from prunelab.data.splits import HELD_OUT

Augmentation = Literal["crop", "flip"]

_GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B")
_UNPROCESSED = "The model has no image processor, so it gets pixels from 0 to 1. Name one in model.tokenizer"


@dataclass(eq=False, repr=False, kw_only=True)
class ImageData(SplitData):
    """Images in a folder for each class, in a folder with a metadata.csv, in IDX files or in a hub data set.

    A plain folder has no labels, and serves for calibration and distillation.
    A Hugging Face model's own image processor prepares them. For any other network, pixels run from 0 to 1.

    Args:
        batch_size: Images in a batch.
        image_size: Scale and crop to a square with this side. Not with an image processor, which has its own.
        image_column: In a data set.
        label_column: In a data set or a metadata.csv.
        augment: In training: crop shifts each image by up to an eighth of its side, and flip mirrors half of them.
        image_depth: The bits that grey images of more than 8 use. By default, as in the run that made the model, or
            else the fewest that hold the data's highest value.
    """

    batch_size: int = 64
    image_size: int | None = None
    image_column: str = "image"
    label_column: str = USUAL_LABEL_COLUMN
    augment: list[Augmentation] | None = None
    image_depth: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_at_least("data.image_size", self.image_size, 1)
        if self.image_depth is not None and not 8 <= self.image_depth <= 32:
            raise InputError(f"data.image_depth is {self.image_depth}, but it must be from 8 to 32.")
        for each in self.augment or ():
            check_choice("data.augment", each, Augmentation)
        self.contents = _Images(self)


class _Images(Labelled):
    head = "ImageClassification"

    def __init__(self, data: ImageData) -> None:
        super().__init__(data, data.label_column)
        self.image_column, self.size = data.image_column, data.image_size
        self.processor: Any = None
        self.augment = data.augment or []
        self.mode, self._depth = "RGB", data.image_depth
        self.dtype = torch.float32

    def open(self, key: str, name: Name) -> Mapping[str, Examples]:
        path = local_path(key, name)
        if path is not None:
            found = image_splits(key, path, self.label_column, self.encoding, self.rules.reads_whole_rows)
            for split in [split for split in HELD_OUT if split in found and not found[split].labelled]:
                note(f"The {split} split of {name} has no labels, so it isn't used")
                del found[split]
            return found
        import datasets

        splits = {}
        for split, rows, labels in self.dataset_splits(key, name):
            column = find_column(self.image_column, rows.column_names, str(name), "image_column")
            cells = rows.cast_column(column, datasets.Image(decode=False))[column]
            splits[split] = Examples(cells, labels, partial(map, stored_bytes, cells), {0: str(name)})
        return splits

    def adapt_to(self, model: nn.Module) -> None:
        processor = getattr(model, "tokenizer", None)
        self.processor = processor if hasattr(processor, "preprocess") else None
        if self.processor is not None and self.size is not None:
            raise InputError(f"data.image_size is {self.size}, but the model's processor sets the size. Leave it out.")
        if self.processor is None and config_of(model) is not None:
            note(_UNPROCESSED)
        self._depth = self._depth or self._earlier.get("image_depth") or getattr(model, "image_depth", None)
        self.dtype = next(model.parameters()).dtype
        first = opened(next(iter(self.sources.values())).inputs[0])
        usual = 1 if first.mode in _GREY_MODES else 3
        channels = next((module.in_channels for module in model.modules() if isinstance(module, nn.Conv2d)), usual)
        if channels not in (1, 3):
            raise InputError(f"The network takes {channels} channels, but ImageData gives 1 or 3.")
        self.mode = "L" if channels == 1 else "RGB"
        if self.processor is None and self.size is None and len(sizes := list(self._survey.sizes)) > 1:
            raise InputError(f"The images differ in size ({sizes[0]} and {sizes[1]}). Set data.image_size.")
        self._survey  # noqa: B018 - every image is decoded before any work

    @cached_property
    def _survey(self) -> Survey:
        inputs = (examples.inputs for examples in self.sources.values())
        return survey(
            chain.from_iterable(each[:1] if isinstance(each, np.ndarray) else each for each in inputs), self._depth
        )

    def collate(self, samples: list[Any]) -> dict[str, Tensor]:
        sources, labels = zip(*samples, strict=True)
        if self.processor is not None:
            pixels = self.processor([self._image(source) for source in sources], return_tensors="pt")["pixel_values"]
        else:
            ready = isinstance(sources[0], np.ndarray) and self.mode == "L" and self.size is None
            arrays = sources if ready else [np.asarray(self._image(source)) for source in sources]
            pixels = (
                torch.from_numpy(np.array(arrays).reshape(len(arrays), *arrays[0].shape[:2], -1)).movedim(3, 1) / 255
            )
        return {"pixel_values": pixels.contiguous().to(self.dtype), "labels": torch.tensor(labels)}

    def collate_for_training(self, samples: list[Any]) -> dict[str, Tensor]:
        """The draws come from torch's generator, which a run seeds for each batch, so it resumes exactly."""
        batch = self.collate(samples)
        pixels, (height, width) = batch["pixel_values"], batch["pixel_values"].shape[2:]
        if "crop" in self.augment:
            margin = min(height, width) // 8
            corners = torch.randint(2 * margin + 1, (len(pixels), 2)).tolist()
            padded = zip(nn.functional.pad(pixels, (margin,) * 4), corners, strict=True)
            pixels = torch.stack([image[:, top : top + height, left : left + width] for image, (top, left) in padded])
        if "flip" in self.augment:
            pixels = torch.where(torch.rand(len(pixels), 1, 1, 1) < 0.5, pixels.flip(-1), pixels)
        return batch | {"pixel_values": pixels}

    def protocol(self) -> RunProtocol:
        protocol = super().protocol() | {"image_size": self.size}
        return protocol if self._survey.depth is None else protocol | {"image_depth": self._survey.depth}

    def _image(self, source: Any) -> Image.Image:
        image = as_seen(opened(source), self._survey.depth).convert(self.mode)
        return image if self.size is None else ImageOps.fit(image, (self.size, self.size))
