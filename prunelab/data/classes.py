"""Number a data set's labels as the model numbers its classes."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from torch import nn

from prunelab.core.errors import InputError, nearest, some
from prunelab.core.notes import note

_NO_CLASS = {"", "nan", "inf", "-1"}
_MISSING_MARKS = {"na", "n/a", "#n/a", "<na>", "null", "?", "-"}


class StrayLabelError(InputError):
    """Whoever knows the rows adds where the label is."""

    def __init__(self, label: str, fault: str) -> None:
        super().__init__(f"the label {label!r}, {fault}")
        self.label = label


@lru_cache(4096, typed=True)
def label_name(label: Any) -> str:
    text = "" if label is None else unicodedata.normalize("NFKC", str(label)).strip()
    return number[1] if (number := re.fullmatch(r"\+?(\d+)(\.0+)?", text)) else text


def class_numbers(model: nn.Module) -> dict[str, int]:
    """The names that a model has for its classes: in its config, or from the run that trained it."""
    owners = (getattr(module, "config", module) for module in model.modules())
    names: Any = next((owner.id2label for owner in owners if getattr(owner, "id2label", None)), {})
    return {str(name).casefold(): int(number) for number, name in names.items()}


def name_classes(network: nn.Module, classes: Mapping[str, int]) -> None:
    """Store names that were numbered alphabetically in the network, so that its export reads other data alike."""
    if any(not name.isdecimal() and name.casefold() not in class_numbers(network) for name in classes):
        owner: Any = getattr(network, "config", network)
        owner.id2label = getattr(owner, "id2label", {}) | {number: name for name, number in classes.items()}
        owner.label2id = {name: number for number, name in owner.id2label.items()}


def number_classes(names: set[str], stated: Sequence[str], known: Mapping[str, int]) -> dict[str, int]:
    """Number the labels where a data set has names for its numbers, which a file for another split may use."""
    numbers = {name.casefold(): number for number, name in enumerate(stated) if not name.isdecimal()}
    as_number = {name: str(numbers.get(name.casefold(), name)) for name in sorted(names)}
    classes = _number_classes(set(as_number.values()), known)
    if _is_unnamed(known):  # for the export to keep
        used = [number for number in numbers.values() if str(number) in classes]
        classes |= {stated[number]: number for number in used}
    elif not _is_unnamed(numbers):
        classes |= {str(own): number for own, number in _models_numbers(numbers, known).items() if str(own) in classes}
    return classes | {name: classes[number] for name, number in as_number.items()}


def _models_numbers(stated: Mapping[str, int], known: Mapping[str, int]) -> dict[int, int]:
    """For each of a data set's numbers, since the two may order the same names differently."""
    matched = {}
    for name, number in stated.items():
        alike = [each for each in known if each.startswith(name) or name.startswith(each)]  # neg for negative
        if name in known or len(alike) == 1:
            matched[number] = known[name if name in known else alike[0]]
    if len(set(matched.values())) == len(stated):
        return matched
    if 2 * sum(own == number for own, number in matched.items()) > len(stated):  # the same list, but for spellings
        return {}
    raise InputError(
        f"The data's classes are {some(list(stated), 4)}, but the model's are {some(list(known), 4)}. Use the model's "
        "names, or plain numbers. For a new head on the data's own classes, set model.labels to []."
    )


def class_names(names: set[str], stated: Sequence[str]) -> list[str]:
    """For a new head, in the order of their numbers."""
    by_number = {number: name for name, number in number_classes(names, stated, {}).items()}
    return list(stated) or [by_number.get(number, str(number)) for number in range(max(2, max(by_number) + 1))]


def _is_unnamed(known: Mapping[str, int]) -> bool:
    return not known or "label_0" in known


def _number_classes(names: set[str], known: Mapping[str, int]) -> dict[str, int]:
    """Numbers stand for themselves. Names take the model's numbers, or else their alphabetical order."""
    blank = sorted(name for name in names if name.casefold() in _NO_CLASS - known.keys())
    if blank:
        raise StrayLabelError(blank[0], "which is no class. Label the example, or remove it.")
    count = max(known.values(), default=-1) + 1
    if all(name.casefold() in known for name in names):
        classes = {name: known[name.casefold()] for name in sorted(names)}
    elif all(name.isdecimal() for name in names):
        classes = {name: int(name) for name in sorted(names, key=int)}
    elif fractions := [name for name in sorted(names) if name.replace(".", "", 1).isdecimal() and "." in name]:
        raise StrayLabelError(fractions[0], "but labels must be whole numbers or class names.")
    else:
        folded = sorted({name.casefold() for name in names})
        classes = {name: folded.index(name.casefold()) for name in sorted(names)}
        _refuse_strays(classes, count)
        if not _is_unnamed(known):
            stranger = min(name for name in names if name.casefold() not in known)
            raise StrayLabelError(
                stranger,
                f"which the model doesn't know. Its nearest are: {nearest(stranger, known)}. Use the model's names, "
                "or its numbers. For a new head on the data's own classes, set model.labels to [].",
            )
        if len(folded) < count:
            raise InputError(
                f"The data names only {len(folded)} of the model's {count} classes, which have no names, so it isn't "
                "known which they are. Label the data with the model's numbers, or set model.labels to [] for a new "
                "head."
            )
    if count and max(classes.values()) >= count:
        raise InputError(
            f"The data's labels go up to {max(classes.values())}, but the model has {count} classes, numbered from 0."
        )
    return classes


def _refuse_strays(classes: Mapping[str, int], count: int) -> None:
    """Digits and letters together may all be classes. A word or two among numbers are slips."""
    words, numbers = ([name for name in classes if name.isdecimal() == wanted] for wanted in (False, True))
    marks = [word for word in words if word.casefold() in _MISSING_MARKS]
    moved = any(classes[number] != int(number) for number in numbers)
    if numbers and (marks or (len(numbers) >= len(words) and (moved or len(words) <= 2))):
        raise StrayLabelError((marks or words)[0], "but the other labels are numbers. Fix it, or remove the example.")
    if marks and 0 < count <= max(classes.values()):
        raise StrayLabelError(marks[0], "which is no class. Label the example, or remove it.")
    if marks:
        note(f"The label {marks[0]!r} is taken for a class, not for a missing label.")
