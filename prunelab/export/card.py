"""An export's model card. It is meant to be published, so it has nothing of the user's data or paths."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import metadata_load

from prunelab import __version__
from prunelab.core.markdown import markdown_table, markdown_text
from prunelab.export.manifest import read_manifest

CARD, BASE_CARD = "README.md", "README.base.md"
LICENCE_KEYS = ("license", "license_name", "license_link")
_INHERITED_KEYS = (*LICENCE_KEYS, "language", "pipeline_tag", "library_name")
_TAG = "prunelab"
_TERMS = re.compile(r"(?i)licen[cs]e|copying|notice")
_HUB_NAME = re.compile(r"[\w][\w.-]*/[\w.-]+")
_INCIDENTAL = ("calibration_precision", "optional", "lr_schedule")


@dataclass(frozen=True)
class CardFigures:
    """Attributes:
    rows: A table, with its titles first.
    method: How they were measured, in a sentence or two.
    """

    rows: Sequence[Sequence[str]] = field(default_factory=list)
    method: str = "The model hasn't been scored."


def metadata_of(card: Path) -> dict[str, Any]:
    """Empty if there is no card, or its head can't be read."""
    try:
        return metadata_load(card) or {}
    except (OSError, ValueError, yaml.YAMLError):
        return {}


def is_our_card(card: Path) -> bool:
    """The user may have edited it since."""
    return card.with_name(BASE_CARD).exists() or _TAG in (metadata_of(card).get("tags") or ())


def base_name(folder: Path) -> str | None:
    """The first model behind an export. Behind a run that only trained, the card knows it and the manifest doesn't."""
    published = metadata_of(folder / CARD).get("base_model") if is_our_card(folder / CARD) else None
    origin = (read_manifest(folder) or {}).get("origin") or {}
    return published if isinstance(published, str) else origin.get("name")


def licence_files(folder: Path) -> list[Path]:
    return sorted(file for file in folder.iterdir() if _TERMS.match(file.name) and file.is_file())


def write_card(folder: Path, base: str | None, figures: CardFigures) -> None:
    """The card that came with the base model is kept beside it, as its terms may ask for."""
    text = card_text(folder, base, figures)
    if (folder / CARD).exists() and not is_our_card(folder / CARD):
        (folder / CARD).replace(folder / BASE_CARD)
    (folder / CARD).write_text(text, encoding="utf-8")


def card_text(folder: Path, base: str | None, figures: CardFigures) -> str:
    """For an export. `base` names the model that it was loaded from, unless the manifest has an earlier one."""
    manifest, inherited = read_manifest(folder) or {}, metadata_of(folder / CARD)
    origin = manifest.get("origin") or {}
    base = base_name(folder) or base
    is_on_hub = bool(base and _HUB_NAME.fullmatch(base))
    metadata = {key: inherited[key] for key in _INHERITED_KEYS if inherited.get(key)}
    if (folder / "config.json").exists():
        metadata.setdefault("library_name", "transformers")
    metadata |= {"base_model": base} if is_on_hub else {}
    metadata["tags"] = [_TAG, *["sentence-transformers"] * (folder / "modules.json").exists()]

    name = markdown_text(base or "A network")
    parameters = sum(math.prod(each["shape"]) for each in manifest.get("tensors", {}).values())
    before = f", against the base model's {origin['parameters']:,}" if origin.get("parameters") else ""
    parts = [
        f"---\n{yaml.safe_dump(metadata, sort_keys=False, allow_unicode=True)}---",
        f"# {markdown_text((base or 'A network').rpartition('/')[2])}, made with prunelab",
        f"The base model is {f'[{name}](https://huggingface.co/{base})' if is_on_hub else name}. This one was made "
        f"from it by prunelab {__version__}, and has {parameters:,} parameters{before}.",
        "## Licence",
        _licence(folder, metadata),
        "## Stages",
        _stages(manifest.get("lineage") or []),
        "## Figures",
        *([_table(figures.rows)] if figures.rows else []),
        markdown_text(figures.method),
        "## Use",
        _use(folder, manifest),
    ]
    return "\n\n".join(parts) + "\n"


def _table(rows: Sequence[Sequence[str]]) -> str:
    titles, *rest = ([markdown_text(cell) for cell in row] for row in rows)
    return markdown_table(titles, rest)


def _licence(folder: Path, metadata: Mapping[str, Any]) -> str:
    stated = metadata.get("license_name") or metadata.get("license")
    stated = ", ".join(map(str, stated)) if isinstance(stated, list) else stated
    files = [file.name for file in licence_files(folder)]
    has_card = (folder / BASE_CARD).exists() or ((folder / CARD).exists() and not is_our_card(folder / CARD))
    sentences = [f"The base model's licence is {stated}." if stated else "The base model's card names no licence."]
    sentences += [f"Its terms are in {' and '.join(files)}."] * bool(files)
    return markdown_text(" ".join(sentences + [f"Its own card is {BASE_CARD}."] * has_card))


def _stages(lineage: Sequence[Mapping[str, Any]]) -> str:
    rows = [["Stage", "Settings", "Parameters", "Pruned"]]
    for stage in (stage for stage in lineage if not stage.get("skipped")):
        settings = {key: value for key, value in stage.get("settings", {}).items() if key not in _INCIDENTAL}
        shown = [key if value is True else f"{key}: {value}" for key, value in settings.items() if value]
        parameters = f"{stage['parameters']:,}" if "parameters" in stage else ""
        rows.append([stage["name"], ", ".join(shown), parameters, f"{stage.get('sparsity', 0):.1%}"])
    return _table(rows) if rows[1:] else "None are recorded."


def _use(folder: Path, manifest: Mapping[str, Any]) -> str:
    if (folder / "config.json").exists() and not manifest.get("additions"):
        return (
            "The safetensors weights open with transformers' `from_pretrained`, and packed ones with `prunelab.load`."
        )
    return "Open it with `prunelab.load`."
