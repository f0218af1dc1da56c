"""The keys and values that prunelab's own classes take, read from their signatures."""

import inspect
from collections.abc import Iterator
from functools import cache
from typing import Any, Literal, get_args, get_origin

import torch
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

import prunelab
from prunelab.cli.sections import OPTIONAL_SECTIONS, REQUIRED_SECTIONS, SECTIONS
from prunelab.finetune.lora import PRESETS
from prunelab.pruning.patterns.shapes import Units

CLASS_PARTS = ("class_path", "init_args", "dict_kwargs")


class Vocabulary:
    """Attributes:
    shares: The keys that take a fraction, and `counts` those that take a whole number.
    bases: For each key that names a class, what that must derive from.
    choices: For each key that has a few values or classes, those by their names in lower case.
    """

    def __init__(self) -> None:
        self.public = [value for name in prunelab.__all__ if inspect.isclass(value := getattr(prunelab, name))]
        self.keys = {*REQUIRED_SECTIONS, *OPTIONAL_SECTIONS, *CLASS_PARTS, "seed_everything", "output_dir", "config"}
        self.keys.add("slurm")
        self.shares: set[str] = set()
        self.counts: set[str] = set()
        self.bases: dict[str, type] = {"data": LightningDataModule, "optimizer": torch.optim.Optimizer}
        self.choices = {
            "pattern": {str(pattern): str(pattern) for pattern in ("unstructured", "row", "column", *Units)},
            "targets": {preset: preset for preset in PRESETS},
        }
        configured = [cls for cls in self.public if cls not in (prunelab.Context, prunelab.Plan, prunelab.Survey)]
        for cls in (*configured, *SECTIONS.values(), Trainer, ModelCheckpoint):
            for name, parameter in inspect.signature(cls.__init__).parameters.items():  # type: ignore[misc]
                self._add(name, parameter.annotation)

    def class_named(self, key: str, name: str) -> str:
        if key == "optimizer":  # in full, as bitsandbytes has optimizers of the same names
            names = {each.lower(): f"torch.optim.{each}" for each in torch.optim.__all__}
        else:
            names = {cls.__name__.lower(): cls.__name__ for cls in self.public if key in self.bases}
        return names.get(name.strip().lower(), name)

    def _add(self, name: str, annotation: Any) -> None:
        self.keys.add(name)
        for leaf in _leaves(annotation):
            if leaf is float:
                self.shares.add(name)
            elif leaf is int:
                self.counts.add(name)
            elif isinstance(leaf, str):
                self.choices.setdefault(name, {})[leaf.lower()] = leaf
            elif leaf in self.public and inspect.isabstract(leaf):
                self.bases[name] = leaf


@cache
def vocabulary() -> Vocabulary:
    return Vocabulary()


def classes_for(key: str) -> list[str]:
    """The names of prunelab's classes that a key takes."""
    base = vocabulary().bases.get(key)
    return [
        cls.__name__ for cls in vocabulary().public if base and issubclass(cls, base) and not inspect.isabstract(cls)
    ]


def _leaves(annotation: Any) -> Iterator[Any]:
    """The types in an annotation, and the values of its Literals."""
    if get_origin(annotation) is Literal:
        yield from get_args(annotation)
    elif get_args(annotation):
        yield from (leaf for argument in get_args(annotation) for leaf in _leaves(argument))
    elif not isinstance(annotation, str):
        yield annotation
