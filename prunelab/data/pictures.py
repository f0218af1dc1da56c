"""Turn an image, however it was saved, into the 8-bit picture that a viewer would show."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from prunelab.core.errors import InputError
from prunelab.core.notes import note

Stored = np.ndarray | Path | Mapping[str, Any]

_PALE = 200
_USUAL_DEPTHS = (8, 10, 12, 16, 24, 32)


@dataclass(frozen=True)
class Survey:
    """`depth` is that of the images of more than 8 bits, if there are any."""

    sizes: list[tuple[int, int]]
    depth: int | None


def survey(sources: Iterable[Stored], depth: int | None) -> Survey:
    """Decode every image, so that none can fail in the middle of training. Without a `depth`, their values give it."""
    sizes: dict[tuple[int, int], None] = {}
    peaks, black = {}, []
    for source in sources:
        image = opened(source)
        sizes[image.size] = None
        if image.mode == "F":
            raise InputError(f"An image holds floats of no known range ({_name(source)}). Save it with 8 or 16 bits.")
        if image.mode.startswith("I"):
            values = np.asarray(image)
            if values.min() < 0:
                raise InputError(f"An image holds negative values ({_name(source)}). Save it with 8 or 16 bits.")
            peaks[_name(source)] = int(values.max())
        elif image.getbbox(alpha_only=False) is None and not isinstance(source, np.ndarray):
            black.append(_name(source))
    highest = max(peaks.values(), default=0)
    if peaks and depth is None:
        depth = next(depth for depth in _USUAL_DEPTHS if highest < 2**depth)
        if depth != 16:
            note(f"The images of more than 8 bits go up to {highest}, so they were read as {depth}-bit ones")
    if depth is not None:
        if highest >= 2**depth:
            raise InputError(
                f"{max(peaks, key=peaks.__getitem__)} goes up to {highest}, but this model's images have {depth} bits. "
                "Scale it to those, or set data.image_depth."
            )
        black += [name for name, peak in peaks.items() if not peak >> (depth - 8)]
    if black:
        note(f"{len(black)} images are all black in 8 bits, such as {black[0]}")
    return Survey(list(sizes), depth)


def as_seen(image: Image.Image, depth: int | None) -> Image.Image:
    if image.mode.startswith("I"):  # converting would clip, not scale
        return Image.fromarray((np.asarray(image) >> ((depth or 16) - 8)).astype(np.uint8))
    if not image.has_transparency_data:
        return image
    image = image.convert("RGBA")
    on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    is_blank = np.asarray(on_white).min() >= _PALE  # the strokes are about white themselves
    return Image.alpha_composite(Image.new("RGBA", image.size, "black"), image) if is_blank else on_white


def stored_bytes(cell: Mapping[str, Any]) -> bytes:
    return cell["bytes"] or Path(cell["path"]).read_bytes()


def opened(source: Stored) -> Image.Image:
    if isinstance(source, np.ndarray):
        return Image.fromarray(source)
    try:
        with Image.open(source if isinstance(source, Path) else BytesIO(stored_bytes(source))) as image:
            return ImageOps.exif_transpose(image)
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"{_name(source)} can't be read as an image ({error}). Fix it, or remove it.") from error


def _name(source: Stored) -> str:
    return f"{source.get('path') or source if isinstance(source, Mapping) else source!s:.200}"
