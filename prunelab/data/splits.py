"""Decide which text is each split's, keeping held-out text away from training and calibration."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from prunelab.core.errors import InputError
from prunelab.core.notes import note
from prunelab.data.hub import UNSPLIT, Name
from prunelab.data.sources import ALL_TURNS, Files, Source, Stream, TextSource

S = TypeVar("S", bound=Source)

HELD_OUT = ("test", "validation")
FURTHER = "evaluate.datasets."  # a further test set is a split that goes by its key
_CUT_SHARE = 0.05
LONGEST_CUT = 2**18  # tokens


def key_of(split: str) -> str:
    return split if split.startswith(FURTHER) else f"data.{split}"


def held_out_among(splits: Collection[str]) -> list[str]:
    return [split for split in HELD_OUT if split in splits] + [split for split in splits if split.startswith(FURTHER)]


def pairs_apart(splits: Collection[str]) -> list[tuple[str, str]]:
    """Each held-out split, with each split that may hold none of its data."""
    learned = ("train", "calibration", "replay")
    others = {"test": ("train", "calibration", "validation", "replay"), "validation": ("train", "replay")}
    return [(held, other) for held in held_out_among(splits) for other in others.get(held, learned) if other in splits]


def choose_sources(
    names: Mapping[str, Name | None], open_splits: Callable[[str, Name], Mapping[str, S]], cut: Collection[str] = ()
) -> dict[str, S]:
    """The source of each split that has one of its own. Calibration has none when it is the training text.

    The splits in `cut` are to be cut from train, even if its data set offers them.
    """
    offered: dict[Name, Mapping[str, S]] = {}
    sources: dict[str, S] = {}
    for split, name in names.items():
        if name is None:
            continue
        if name not in offered:
            offered[name] = open_splits(key_of(split), name)
        wanted = "train" if split in ("calibration", "replay") else "test" if split.startswith(FURTHER) else split
        source = offered[name].get(wanted) or offered[name].get(UNSPLIT)
        if not source:
            raise InputError(
                f"{key_of(split)} is {name}, which has no {wanted} split, only {', '.join(offered[name])}. "
                f"Name one of its files, or one of a data set's splits, as in {{path: {name}, split: validation}}."
            )
        sources[split] = source
    named = [sources[split] for split in HELD_OUT if split in sources]  # GLUE's validation may be the test
    for split in HELD_OUT:
        own = offered.get(names["train"] or "", {}).get(split)
        if own and split not in (*sources, *cut) and not any(map(own.is_same_as, named)):
            sources[split] = own
    if "calibration" in sources and "train" in sources and sources["calibration"].is_same_as(sources["train"]):
        del sources["calibration"]  # so that it loses whatever is cut from train
    if "replay" in sources and "train" in sources and sources["replay"].is_same_as(sources["train"]):
        raise InputError("data.replay is the same as data.train. Name the earlier run's data, or leave it out.")
    for held, other in pairs_apart(sources):
        sources[other] = _kept_apart(sources[other], other, sources[held], held)
    return sources


def _kept_apart(source: Source, split: str, held_out: Source, held_split: str) -> Any:
    remainder = source.without(held_out) if isinstance(source, Files) and isinstance(held_out, Files) else source
    if source.is_same_as(held_out) or (isinstance(remainder, Files) and not remainder.paths):
        raise InputError(
            f"{key_of(split)} and {key_of(held_split)} are the same {source.noun}, so the {held_split} figures would "
            f"mean nothing. Give other {source.noun}{or_cut(held_split)}."
        )
    if remainder is not source:
        note(f"{key_of(split)} contains files of {key_of(held_split)}; they are used for {held_split} only.")
    return remainder


def or_cut(split: str) -> str:
    """The end of some advice."""
    return f", or leave data.{split} out to have it cut from data.train" if split in HELD_OUT else ""


def deal_missing(sources: dict[str, TextSource]) -> dict[str, TextSource]:
    """A stream has no end to cut from, so each missing held-out split gets one of every 20 rows."""
    train = sources.get("train")
    if not isinstance(train, Stream):
        return sources
    missing = [split for split in HELD_OUT if split not in sources]
    dealt = {split: replace(train, turns=ALL_TURNS[-1 - index :][:1]) for index, split in enumerate(missing)}
    return sources | dealt | {"train": replace(train, turns=ALL_TURNS[: len(ALL_TURNS) - len(missing)])}


def cut_missing(tokens: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Cut a missing test split, then a missing validation split, from the end of train."""
    splits = dict(tokens)
    if "train" in splits:
        size = _cut_size(splits["train"])
        for split in HELD_OUT:
            if split in splits:
                continue
            if size < 2:
                raise InputError(
                    f"data.train has {len(tokens['train'])} tokens, too few to cut a {split} split from. "
                    "Give more text."
                )
            splits["train"], splits[split] = splits["train"][:-size], splits["train"][-size:]
    return splits


def without_cuts(tokens: np.ndarray) -> np.ndarray:
    """What an earlier run trained on, if it cut both held-out splits from these tokens."""
    return tokens[: len(tokens) - len(HELD_OUT) * _cut_size(tokens)]


def _cut_size(tokens: np.ndarray) -> int:
    return min(int(_CUT_SHARE * len(tokens)), LONGEST_CUT)
