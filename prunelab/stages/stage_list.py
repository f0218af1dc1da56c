"""A list of stages, with their arguments filled in and their order checked."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import takewhile
from typing import Any

from prunelab.core.errors import InputError
from prunelab.core.notes import note
from prunelab.pruning.patterns.shapes import NOfM, Pattern, Tiles, parse_pattern
from prunelab.pruning.policies.base import MaskPolicy
from prunelab.stages.base import Plan, Sections, Stage
from prunelab.stages.description import arguments_of, as_text, sections_as_text
from prunelab.stages.inherited_rounding import roundings_of
from prunelab.stages.learn import Learn
from prunelab.stages.memory import Memory, Shapes
from prunelab.stages.prune import Prune
from prunelab.stages.quantize import Quantize
from prunelab.stages.rotate import Rotate
from prunelab.stages.shorthand import stages_of
from prunelab.stages.shrink import Shrink


class StageList(list[Stage]):
    """Building one needs no model, and refuses whatever the settings alone rule out.

    Args:
        given: The user's list. With None, the sections stand for one, with a Train if `trains`.

    Attributes:
        plans: What each stage begins with.
        labels: A name for each that is unique in the list, such as train and train_2.
    """

    def __init__(self, sections: Sections, given: Sequence[Stage] | None, trains: bool = False) -> None:
        super().__init__()
        self.sections, self.is_explicit = sections, given is not None
        self.given = stages_of(sections, trains) if given is None else _checked(given, sections)
        steered = max((index for index, stage in enumerate(self.given) if isinstance(stage, Prune)), default=None)
        if sections.policies and steered is None:
            raise InputError(f"{sections.policies[0].section} says when to prune, but `stages` has no Prune.")
        for index, stage in enumerate(self.given):
            with self.naming(index):
                self.append(stage.filled_from(sections if index == steered else replace(sections, policies=())))

        self.plans: list[Plan] = []
        self.labels: list[str] = []
        plan, seen = self._first_plan(), Counter[str]()
        for index, stage in enumerate(self):
            self.plans.append(replace(plan, earlier=self[:index], later=self[index + 1 :]))
            with self.naming(index):
                plan = stage.plan(self.plans[-1]) or self.plans[-1]
            seen[stage.name] += 1
            self.labels.append(stage.name.lower() + (f"_{seen[stage.name]}" if seen[stage.name] > 1 else ""))

    def _first_plan(self) -> Plan:
        """What earlier runs have made of the model holds for this one's stages too."""
        lineage = self.sections.lineage
        prunings = [stage["settings"] for stage in lineage if stage["name"] == "Prune"]
        patterns = [parse_pattern(settings["pattern"]) for settings in prunings if "pattern" in settings]
        grouped: list[Pattern] = [pattern for pattern in patterns if isinstance(pattern, NOfM | Tiles)]
        roundings = [] if any(isinstance(stage, Quantize) for stage in self) else roundings_of(lineage)
        return Plan(patterns=grouped, quantized=roundings[-1].format if roundings else None)

    @property
    def first_change(self) -> int:
        """The index of the first stage that isn't a Train. The model before it is the dense one, which teaches."""
        return next((index for index, stage in enumerate(self) if not stage.trains), len(self))

    @property
    def last_train(self) -> int:
        """Its index, or the length of a list that has none."""
        return max((index for index, stage in enumerate(self) if stage.trains), default=len(self))

    @property
    def steered(self) -> Prune | None:
        """The Prune that mask policies go on with."""
        return next((stage for stage in self if isinstance(stage, Prune) and stage.policies), None)

    def policies_of(self, train: int) -> Sequence[MaskPolicy]:
        """Those that work during the Train at an index: the first one after their Prune."""
        since_last_train = takewhile(lambda stage: not stage.trains, reversed(self[:train]))
        return next((stage.policies for stage in since_last_train if isinstance(stage, Prune)), ())

    @contextmanager
    def naming(self, index: int) -> Iterator[None]:
        """Say which stage an error is about, if the user wrote the list."""
        try:
            yield
        except InputError as error:
            if not self.is_explicit:
                raise
            raise InputError(f"In stages.{index}, {self.given[index].name}: {error}") from error

    def memory(self, shapes: Shapes) -> dict[str, Memory]:
        """What each stage but a Train needs, by its title."""
        needs = {}
        for index, stage in enumerate(self):
            if not stage.trains:
                with self.naming(index):
                    needs[f"{stage.title}, stages.{index}" if stage.title in needs else stage.title] = stage.memory(
                        shapes
                    )
        return needs

    def defining(self) -> dict[str, Any]:
        """What a checkpoint must have been made with."""
        if self.is_explicit:
            return {"stages": [f"{stage.name}{as_text(arguments_of(stage))}" for stage in self if not stage.trains]}
        return sections_as_text(self.sections, self.steered.settings if self.steered else None)


def _checked(given: Sequence[Stage], sections: Sections) -> list[Stage]:
    if isinstance(given, Stage) or not all(isinstance(stage, Stage) for stage in given):
        raise InputError("stages must be a list of instances of prunelab.Stage, such as [Prune(sparsity=0.5)].")
    if not given:
        raise InputError("stages is empty. Leave it out, or name a stage such as Prune.")
    pruning = sections.pruning
    asked = [
        (Shrink, "shrink", sections.shrink),
        (Rotate, "pruning.rotate", pruning.rotate is True),
        (Prune, "pruning.sparsity", pruning.sparsity and not any(isinstance(stage, Rotate) for stage in given)),
        (Learn, "pruning.learn", pruning.learn),
        (Quantize, "pruning.quantize", pruning.quantize),
        (Quantize, "pruning.quantize_embeddings", pruning.quantize_embeddings),
    ]
    for kind, key, value in asked:
        if value and not any(isinstance(stage, kind) for stage in given):
            note(f"{key} has no effect, as `stages` has no {kind.__name__}")
    takers = [stage for stage in given if isinstance(stage, Prune | Rotate)]
    if pruning.sparsity and takers and all(getattr(stage, "sparsity", None) is not None for stage in takers):
        note("pruning.sparsity has no effect, as each Prune in `stages` has its own")
    return list(given)
