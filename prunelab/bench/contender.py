"""One file in a comparison, and what has been measured of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from transformers.utils import cached_file

from prunelab.core.files import size_of
from prunelab.export.loading import EXPORT_FOLDER, export_in
from prunelab.export.manifest import read_manifest
from prunelab.export.packed import PACKED_WEIGHTS
from prunelab.models.pretrained import weight_files
from prunelab.runs.result import Figures, lower_is_better

Kind = Literal["gguf", "onnx", "packed", "torch"]
BYTES, KL, PROMPT, GENERATION, MEMORY = "bytes", "kl_divergence", "prompt_speed", "generation_speed", "peak_memory"


@dataclass
class Contender:
    """Attributes:
    name: As the user gave it, and `source` what opens it.
    engine: What ran it.
    figures: Its metrics, with its bytes, speeds and memory.
    """

    name: str
    source: str = ""
    is_control: bool = False
    engine: str = ""
    figures: Figures = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.source = self.source or export_in(self.name)

    @property
    def kind(self) -> Kind:
        path = Path(self.source)
        if (path / PACKED_WEIGHTS).is_file():
            return "packed"
        return "gguf" if path.suffix.lower() == ".gguf" else "onnx" if path.suffix.lower() == ".onnx" else "torch"

    def weights_bytes(self) -> int:
        """Of the files that hold its weights."""
        path = Path(self.source)
        if path.is_file():
            return size_of(path)
        folder = path if path.is_dir() else Path(str(cached_file(self.source, "config.json"))).parent
        files = [*folder.glob(PACKED_WEIGHTS)] or weight_files(self.source, None) or folder.glob("pytorch_model*.bin")
        return sum(file.stat().st_size for file in (*files, *folder.glob("additions/*.safetensors")))

    @property
    def described_by(self) -> str | None:
        """What has its tokenizer and its classes. An ONNX file has only the export beside it."""
        beside = Path(self.source).parent / EXPORT_FOLDER
        return self.source if self.kind != "onnx" else str(beside) if read_manifest(beside) else None

    def beats(self, other: "Contender", quality: str | None) -> bool:
        """Whether it is as good on every count and better on one. Both must have the same counts, KL aside."""
        counts = [name for name in (BYTES, quality, PROMPT, GENERATION, MEMORY) if name]
        if any((name in self.figures) != (name in other.figures) for name in counts):
            return False
        shared = [name for name in (*counts, KL) if name in self.figures and name in other.figures]
        gains = [(self.figures[name] - other.figures[name]) * (-1 if is_a_cost(name) else 1) for name in shared]
        return all(gain >= 0 for gain in gains) and any(gain > 0 for gain in gains)


def is_a_cost(name: str) -> bool:
    return name in (BYTES, MEMORY) or lower_is_better(name)


def beaten_by(contender: Contender, everyone: Sequence[Contender], quality: str | None) -> list[str]:
    return [other.name for other in everyone if other.beats(contender, quality)]
