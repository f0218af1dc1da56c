"""The list of stages that a config's sections stand for."""

from dataclasses import replace
from typing import Any

from prunelab.core.errors import InputError, check_instance
from prunelab.core.notes import note
from prunelab.pruning.patterns.shapes import NOfM, Units, Unstructured
from prunelab.pruning.settings import Settings
from prunelab.pruning.shrinking.goal import Shrinking
from prunelab.stages.base import Sections, Stage
from prunelab.stages.inherited_rounding import roundings_of
from prunelab.stages.learn import Learn
from prunelab.stages.prune import Prune
from prunelab.stages.quantize import Quantize
from prunelab.stages.remove_units import ranking_of, refuse_masking_options
from prunelab.stages.rotate import Rotate
from prunelab.stages.shrink import Shrink


def stages_of(sections: Sections, trains: bool) -> list[Stage]:
    """Shrink, Rotate, Prune, Learn, Train and Quantize, each if a section asks for it."""
    pruning, goal = sections.pruning, sections.shrink
    check_instance("shrink", goal, Shrinking)
    settings = Settings.of(pruning, sections.can_calibrate and not sections.policies)
    has_sparsity = pruning.sparsity is not None or isinstance(settings.pattern, NOfM)
    if goal:
        _check_beside_shrink(sections, settings, masks=bool(has_sparsity or pruning.quantize or sections.policies))
    prunes = bool(settings.sparsity or sections.policies or isinstance(settings.pattern, Units))
    if pruning.quantize_embeddings and not pruning.quantize:
        raise InputError("pruning.quantize_embeddings is set, but pruning.quantize isn't. Give the layers' format too.")
    if not prunes and not (goal or pruning.quantize):
        Prune().filled_from(sections)  # which checks the section, although nothing is to be pruned
    if isinstance(settings.pattern, Units) and pruning.quantize:
        raise InputError(f"pruning.quantize can't be used with pattern {settings.pattern}. Use `stages` for both.")

    train: Any = sections.train if trains else None
    rounds_first = train is None or train.is_idle or train.adds_modules  # no later stage would move the weights
    solves_both = pruning.quantize and rounds_first and settings.needs.gram and not (pruning.learn or sections.policies)
    stages: list[Stage] = []
    if goal:
        stages.append(Shrink())
    if pruning.rotate not in (True, False, "auto"):
        raise InputError(f"pruning.rotate is {pruning.rotate!r}, but it must be true, false or auto.")
    has_use = pruning.quantize or (prunes and not isinstance(settings.pattern, Units))
    rewinds = any(policy.rewinds for policy in sections.policies)  # to the weights that the model came with
    if pruning.rotate and (pruning.rotate != "auto" or (has_use and not rewinds)):
        stages.append(Rotate(optional=pruning.rotate == "auto"))
    if prunes:
        stages.append(Prune(quantize=pruning.quantize if solves_both else None))
    if pruning.learn:
        stages.append(Learn())
    if pruning.quantize:
        calibrates = settings.calibrates or goal is not None or bool(pruning.learn)
        stages.append(Quantize(calibrate=calibrates or (not rounds_first and sections.has_data)))
    if train:
        is_before_rounding = pruning.quantize and not (rounds_first and not sections.policies)
        stages.insert(len(stages) - 1 if is_before_rounding else len(stages), type(train)())
    return stages if pruning.quantize else _rounded_again(stages, sections)


def _rounded_again(stages: list[Stage], sections: Sections) -> list[Stage]:
    """A quantised model stays so, as a pruned one keeps its zeros."""
    roundings = roundings_of(sections.lineage)
    train: Any = sections.train
    leaves_weights = bool(stages) and stages[-1].trains and (train.is_idle or train.adds_modules)
    end = len(stages) - leaves_weights
    if not roundings or not end:
        return stages
    formats = " and ".join(dict.fromkeys(str(each.format) for each in roundings))
    note(f"The model came quantised to {formats}, so it is rounded to that again")
    return [*stages[:end], *roundings, *stages[end:]]


def _check_beside_shrink(sections: Sections, settings: Settings, masks: bool) -> None:
    if isinstance(settings.pattern, Units) or sections.pruning.refit is not None:
        key = "pattern" if isinstance(settings.pattern, Units) else "refit"
        raise InputError(f"shrink chooses and refits the units itself. Leave pruning.{key} out, and use shrink.units.")
    if masks:
        return
    if not isinstance(settings.pattern, Unstructured):
        raise InputError(f"pruning.pattern is {settings.pattern}, but pruning.sparsity is missing.")
    advice = "Leave it out, or give a pruning.sparsity for it to mask."
    if ranking_of(settings, "the units that shrink removes", advice) == "activations":
        name = type(settings.method).__name__
        raise InputError(f"pruning.method is {name}, which can't rank the units that shrink removes. {advice}")
    refuse_masking_options(replace(settings, quantize=None), "shrink alone")
