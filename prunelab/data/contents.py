"""What the rest of prunelab knows about its own data modules."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from lightning.pytorch import LightningDataModule, Trainer
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset

from prunelab.core.errors import InputError, check_at_least, check_choice
from prunelab.core.notes import note
from prunelab.data.decoding import check_encoding
from prunelab.data.hub import Name, Split, is_streamed, name_of
from prunelab.data.protocol import RunProtocol
from prunelab.data.readers import TABLE_KINDS, TEXT_KINDS
from prunelab.data.sources import Source, files_by_split
from prunelab.data.splits import FURTHER, HELD_OUT, held_out_among, key_of
from prunelab.models.heads import Head
from prunelab.runs.migrations import DATA_VERSION, rules_of_data

Sampling = Literal["spaced", "random"]

_USUAL_REPLAY_SHARE = 0.1
_COUNTED_AT_ONCE = 64
_NO_LIMIT = 10**9  # a tokenizer without one states 10³⁰
_SKIP_TWO_POSITIONS = ("roberta", "camembert", "mpnet", "longformer")


class Contents(ABC):
    """The splits behind a data module. Reads nothing until asked, and encodes only once it is told the model.

    Attributes:
        splits: Each split's tokens or examples, once prepared.
        max_samples: How many windows or examples of a held-out split are scored.
        training_samples: How many the training steps will take, if they are counted.
        rules: For reading and dividing the data.
        calibration_counts: How many windows or examples calibration has asked for, each time.
    """

    file_kinds: ClassVar[set[str]] = TEXT_KINDS | TABLE_KINDS
    only_tokens: ClassVar[bool] = True  # whether a batch's size follows from `window` alone, if that is known
    window: int | None  # at most, the tokens of a window or an example

    def __init__(self, data: "SplitData") -> None:
        splits = ("train", "validation", "test", "calibration", "replay")
        self.names = {split: name_of(key_of(split), getattr(data, split)) for split in splits}
        self.subset, self.sampling, self.encoding = data.subset, data.calibration_sampling, data.encoding
        check_encoding(self.encoding)
        check_choice("data.calibration_sampling", self.sampling, Sampling)
        if all(name is None for name in self.names.values()):
            raise InputError("data.train is missing. Name a file, a folder or a hub data set.")
        self.splits: Mapping[str, Sized] = {}
        self.max_samples: int | None = None
        self.training_samples: int | None = 0
        self._version, self.rules = DATA_VERSION, rules_of_data({})
        self.calibration_counts: list[int] = []
        self._cut_before: list[str] = []

    @property
    @abstractmethod
    def sources(self) -> Mapping[str, Source]:
        """The splits that have a source of their own."""

    @abstractmethod
    def prepare_for(self, model: nn.Module, show_progress: bool) -> None:
        """Fill `splits`, refusing data that doesn't suit the model."""

    @abstractmethod
    def dataset(self, split: str) -> Dataset[Any]:
        """All of a split's windows or examples."""

    @abstractmethod
    def spaced_indices(self, split: str, count: int) -> list[int]:
        """Up to `count`, spread over the split."""

    @abstractmethod
    def calibration_set(self, count: int) -> Dataset[Any]:
        """Up to `count` windows or examples of the calibration split, or else of train."""

    @abstractmethod
    def scored_indices(self, split: str) -> Sequence[int]:
        """Up to `max_samples` of a held-out split's windows or examples, none of which calibration has used."""

    @abstractmethod
    def calibration_is_trained_on(self) -> bool:
        """Whether any of what calibration has used also occurs in the training data."""

    @abstractmethod
    def collate(self, samples: list[Any]) -> Any: ...

    def collate_for_scoring(self, samples: list[Any]) -> Any:
        return self.collate(samples)

    def tokens_of(self, split: str, labels_too: bool) -> Iterator[np.ndarray]:
        """All of a split's token ids, in parts. Padding and negative marks may be among them."""
        for batch in DataLoader(
            self.dataset(split), _COUNTED_AT_ONCE, collate_fn=self.collate, generator=torch.Generator()
        ):
            yield from (batch[key].numpy() for key in ("input_ids", *["labels"] * labels_too) if key in batch)

    def encode_again(self, model: nn.Module) -> None:
        """The same splits, for a model that has another tokenizer."""
        self.prepare_for(model, show_progress=False)

    def add_test_sets(self, named: Mapping[str, Split]) -> None:
        """Before anything is read."""
        self.names |= {FURTHER + name: name_of(FURTHER + name, given) for name, given in named.items()}

    def files(self, key: str, name: Name) -> dict[str, list[Path]] | None:
        return files_by_split(key, name, self.file_kinds, merges=not self.rules.splits_folders)

    def collate_for_training(self, samples: list[Any]) -> Any:
        return self.collate(samples)

    def note_whole_stream(self, split: str) -> None:
        key = {"train": "trainer.max_steps", "replay": "a smaller data_files"}.get(split, "evaluate.max_samples")
        note(f"{key_of(split)} is streamed to its end before the work begins. Set {key} to read less of it")

    def wanted(self, split: str) -> int | None:
        """How many windows or examples of a split the run will use. None for all."""
        return self.max_samples if held_out_among([split]) else self.training_samples if split == "train" else None

    def refuse_subset(self) -> None:
        raise InputError(
            f"data.subset is {self.subset}, but the data comes from plain files, or from mappings that have a `name` "
            "for it. Leave it out."
        )

    def follow(self, protocol: RunProtocol) -> None:
        """Keep to what a run's record says of choices that the config left open."""
        self._version, self.rules = protocol.get("data_version", DATA_VERSION), rules_of_data(protocol)
        self._cut_before = protocol.get("cut_from_train", [])
        self.training_samples = protocol.get("training_samples", self.training_samples)

    def hashes(self) -> dict[str, str]:
        return {split: source.digest for split, source in self.sources.items()}

    def calibrates_apart(self) -> bool:
        """Whether calibration has data of its own, none of which is trained on."""
        own = self.sources.get("calibration")
        trained = (self.sources[split] for split in ("train", "replay") if split in self.sources)
        return own is not None and not any(own.overlaps(source) for source in trained)

    def protocol(self) -> RunProtocol:
        cut = [split for split in HELD_OUT if split in self.splits and split not in self.sources]
        protocol = RunProtocol(
            data_version=self._version,
            cut_from_train=cut,
            calibration_sampling=self.sampling,
            calibration_counts=self.calibration_counts,
        )
        return protocol | {"training_samples": self.training_samples} if is_streamed(self.names["train"]) else protocol

    def refuse_unlabelled(self, splits: Iterable[str], advice: str) -> None:  # noqa: B027
        """If any of those splits that there are lacks labels which its task needs."""

    def limit_evaluation(self, stride: int | None, max_samples: int | None) -> None:
        if stride is not None:
            raise InputError(f"evaluate.stride is {stride}, but only TextData has windows. Leave it out.")
        self.max_samples = max_samples

    def split(self, name: str) -> Any:
        if name not in self.splits:
            other = "" if name == "train" else ", or data.train to cut it from"
            raise InputError(f"There is no {name} data. Set data.{name}{other}.")
        return self.splits[name]


@dataclass(eq=False, repr=False)
class SplitData(LightningDataModule):
    """Loaders over some contents.

    Args:
        train: A file, a folder, a hub data set, or a mapping of load_dataset's arguments. One with validation and test
            splits of its own supplies those too.
        validation: The same. By default, 5% cut from train.
        test: The same. By default, another 5% cut from train.
        calibration: The same. By default, the training data.
        batch_size: Windows or examples in a batch.
        subset: Which configuration of a data set to use, such as wikitext-2-raw-v1.
        replay: An earlier run's training data, a share of which is mixed in so that less of it is forgotten.
        replay_share: How much of that data, spread evenly over it. By default, 0.1.
        num_workers: Processes that load training batches.
        calibration_sampling: spaced samples run evenly over the data. random ones go by the seed, inside documents.
        encoding: Of text files that are neither UTF-8 nor begin with a byte-order mark, such as cp1252.
    """

    train: Split = None
    validation: Split = None
    test: Split = None
    calibration: Split = None
    _: KW_ONLY
    batch_size: int = 8
    subset: str | None = None
    replay: Split = None
    replay_share: float | None = None
    num_workers: int = 0
    calibration_sampling: Sampling = "spaced"
    encoding: str | None = None

    def __post_init__(self) -> None:
        super().__init__()
        if self.replay_share is not None and self.replay is None:
            raise InputError("data.replay_share is set, but data.replay isn't. Name the earlier data there.")
        if self.replay_share is not None and not 0 < self.replay_share <= 1:
            raise InputError(f"data.replay_share is {self.replay_share}, but it is a share above 0 and up to 1.")
        check_at_least("data.batch_size", self.batch_size, 1)
        check_at_least("data.num_workers", self.num_workers, 0)
        self.contents: Contents

    def setup(self, stage: str) -> None:
        if self.trainer is None:
            raise InputError(f"{type(self).__name__} encodes its data to suit the model, so hand both to a Trainer.")
        if stage == "fit":
            expect_training(self, self.trainer)
        self.contents.prepare_for(self.trainer.lightning_module, self.trainer.progress_bar_callback is not None)

    def train_dataloader(self) -> DataLoader[Any]:
        if "train" not in self.contents.splits and self.trainer is not None and self.trainer.max_steps == 0:
            return self._loader(Subset(Dataset(), []))
        collate = self.contents.collate_for_training
        return DataLoader(
            self._training_set(), self.batch_size, shuffle=True, collate_fn=collate, num_workers=self.num_workers
        )

    def val_dataloader(self) -> DataLoader[Any] | list[DataLoader[Any]]:
        return self.held_out_dataloader("validation") if "validation" in self.contents.splits else []

    def test_dataloader(self) -> DataLoader[Any]:
        return self.held_out_dataloader("test")

    def calibration_dataloader(self, samples: int) -> DataLoader[Any]:
        """That many windows or examples of the calibration split, or else of train."""
        if samples not in self.contents.calibration_counts:
            self.contents.calibration_counts.append(samples)
        return self._loader(self.contents.calibration_set(samples))

    def _training_set(self) -> Dataset[Any]:
        contents = self.contents
        if "replay" not in contents.splits:
            return contents.dataset("train")
        earlier: Any = contents.dataset("replay")
        count = max(1, round((self.replay_share or _USUAL_REPLAY_SHARE) * len(earlier)))
        return contents.dataset("train") + Subset(earlier, contents.spaced_indices("replay", count))

    def held_out_dataloader(self, split: str) -> DataLoader[Any]:
        contents = self.contents
        dataset, indices = contents.dataset(split), contents.scored_indices(split)
        if not indices:
            raise InputError(
                f"Calibration uses all of {key_of(split)}, which leaves none to score. Lower "
                f"pruning.calibration_samples and pruning.learn.tokens, or name other data in {key_of(split)}."
            )
        return DataLoader(Subset(dataset, indices), self.batch_size, collate_fn=contents.collate_for_scoring)

    def _loader(self, dataset: Dataset[Any]) -> DataLoader[Any]:
        return DataLoader(dataset, self.batch_size, collate_fn=self.contents.collate)


def contents_of(data: LightningDataModule | None) -> Contents | None:
    """None for a data module of the user's own."""
    return data.contents if isinstance(data, SplitData) else None


def expect_training(data: LightningDataModule, trainer: Trainer) -> None:
    """Tell prunelab's own data how much of a training stream to read."""
    if isinstance(data, SplitData):
        step = data.batch_size * trainer.accumulate_grad_batches * trainer.world_size
        data.contents.training_samples = trainer.max_steps * step if trainer.max_steps >= 0 else None


def sampling_generator() -> np.random.Generator:
    """From the run's seed alone, so that a resumed run draws the same."""
    return np.random.default_rng(torch.initial_seed())


def spread_sample(size: int, count: int | None) -> list[int]:
    """A fixed random place in each of `count` equal stretches, so that no order of the data biases the sample."""
    if count is None or count >= size:
        return list(range(size))
    edges = np.arange(count + 1) * size // count
    return np.random.RandomState(0).randint(edges[:-1], edges[1:]).tolist()


def config_of(model: nn.Module) -> Any | None:
    return next((module.config for module in model.modules() if hasattr(module, "config")), None)


def needs_labels(model: nn.Module) -> bool:
    """False in a run that only prunes."""
    return getattr(model, "needs_labels", True)


def fit_head(model: nn.Module, kind: Head, names: Callable[[], list[str]]) -> None:
    """A PrunableModule gives its network a new head, if that has none for such labels."""
    hook = getattr(model, "fit_head", None)
    if hook:
        hook(kind, names)


def tokenizer_of(model: nn.Module, length: int | None) -> Any:
    """The model's tokenizer, if the model can take that many tokens."""
    tokenizer = getattr(model, "tokenizer", None)
    if not hasattr(tokenizer, "get_vocab"):
        raise InputError("Text needs a tokenizer, and the model has none. Set model.tokenizer.")
    if length is not None:
        check_context(model, length)
    return tokenizer


def longest_example(model: nn.Module, length: int | None) -> int | None:
    """The tokens that an example is cut to: `length`, or else all that the model can take, if it has a limit."""
    if length is not None:
        return length
    # RoBERTa has two positions more than it takes tokens, and T5 has none. Their tokenizers know.
    stated = getattr(getattr(model, "tokenizer", None), "model_max_length", _NO_LIMIT)
    context = _context(model)
    if context is None or context - 2 <= stated <= context:
        context = stated
    elif getattr(config_of(model), "model_type", "").endswith(_SKIP_TWO_POSITIONS):
        context -= 2
    return None if context >= _NO_LIMIT else context - _virtual_tokens(model)


def _context(model: nn.Module) -> int | None:
    config: Any = config_of(model)
    config = config.get_text_config() if hasattr(config, "get_text_config") else config
    context = getattr(config, "max_position_embeddings", None)
    return context if context and context > 0 else None


def _virtual_tokens(model: nn.Module) -> int:
    extension = getattr(getattr(model, "network", None), "extension", getattr(model, "finetune", None))
    return getattr(extension, "virtual_tokens", 0)


def check_context(model: nn.Module, length: int) -> None:
    context, virtual = _context(model), _virtual_tokens(model)
    if context and length + virtual > context:
        taken = f", of which {virtual} are virtual" if virtual else ""
        raise InputError(
            f"data.sequence_length is {length}, but the model's context is {context} tokens{taken}. "
            f"Make it {context - virtual} or less."
        )
