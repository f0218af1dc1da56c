"""What a stage is, and what it is given."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, TypeVar

from torch import Tensor, nn

from prunelab.core.errors import InputError
from prunelab.pruning.patterns.shapes import Pattern
from prunelab.pruning.policies.base import MaskPolicy
from prunelab.pruning.settings import PruningOptions
from prunelab.pruning.shrinking.goal import Shrinking
from prunelab.stages.context import Context
from prunelab.stages.memory import Memory, Shapes

AnyStage = TypeVar("AnyStage", bound="Stage")


@dataclass(frozen=True)
class Sections:
    """The sections of a config, which stand for a list of stages or fill in the arguments of one.

    Attributes:
        train: A Train with the `model` and `trainer` sections' values, where a Trainer is at hand.
        has_data: Whether there is data that a stage may run the network on without being told to.
        prefers_calibration: Whether that also makes the default method one that calibrates.
        lineage: The stages that the model has been through already, as an export records them.
    """

    pruning: PruningOptions
    shrink: Shrinking | None = None
    train: "Stage | None" = None
    policies: Sequence[MaskPolicy] = ()
    has_data: bool = False
    prefers_calibration: bool = True
    lineage: Sequence[dict[str, Any]] = ()

    @property
    def can_calibrate(self) -> bool:
        """For choosing the default method."""
        return self.has_data and self.prefers_calibration


@dataclass(frozen=True)
class Plan:
    """What the model will be like when a stage begins.

    Attributes:
        earlier: The stages before it, and `later` those after it.
        shrunk_to: The share of the first model's `parameters`, `macs` or `latency` that is left, once it has shrunk.
        patterns: Those of its masks.
        quantized: The format that it has been rounded to.
        trained: Whether a Train has run.
    """

    earlier: Sequence["Stage"] = ()
    later: Sequence["Stage"] = ()
    shrunk_to: dict[str, float] | None = None
    patterns: Sequence[Pattern] = ()
    quantized: str | None = None
    trained: bool = False

    def refuse_after_quantizing(self, doing: str) -> None:
        if self.quantized:
            raise InputError(f"{doing} would move the weights off their {self.quantized} grid. Quantise afterwards.")


class Stage(ABC):
    """One step from a model to a better or a smaller one. Make it a dataclass, whose fields are its config.

    Only `run` is required. A stage knows nothing of folders, logging or resuming.

    Attributes:
        trains: Whether it is a Trainer's fit. The model before the first other stage is the one that teaches.
        keeps_masks: Whether it looks after the masks itself. If not, its changes to pruned weights are undone, and
            the weights that it zeroes count as pruned.
    """

    trains: ClassVar[bool] = False
    keeps_masks: ClassVar[bool] = False

    @abstractmethod
    def run(self, model: nn.Module, context: Context) -> Any:
        """Change the model in place. It is in eval mode, without gradients. Return anything that `restore` needs."""

    def plan(self, plan: Plan) -> Plan:
        """What the model will be like afterwards. Raise InputError if the stage can't follow the earlier ones."""
        return plan

    def check(self, model: nn.Module, context: Context) -> None:  # noqa: B027
        """Raise InputError if the stage can't work on this model, which no stage has changed yet."""

    def prepare(self, model: nn.Module, context: Context) -> None:  # noqa: B027
        """Take what it will need from the dense model, before that is changed."""

    def restore(self, model: nn.Module, context: Context, record: Any) -> None:  # noqa: B027
        """Give the model the shapes that `run` did, given what that returned. The saved weights are loaded next."""

    def memory(self, shapes: Shapes) -> Memory:
        """What it needs beside the weights, for `prunelab estimate`."""
        return Memory()

    def calibration(self, context: Context) -> list[Any]:
        """Read the batches that it will use. This comes before any scoring, which leaves them out."""
        with suppress(InputError):  # which the stage gets if it asks for them
            return context.batches
        return []

    def changes(self, context: Context) -> set[Tensor] | None:
        """The tensors that it may have written to, or None for any. The export checks that the others are intact."""
        return None

    def filled_from(self, sections: Sections) -> "Stage":
        """With the arguments that were left out taken from the config's sections."""
        return self

    def config_keys(self) -> list[str]:
        """The keys of those sections that its result depends on."""
        return ["pruning.include", "pruning.exclude", "pruning.calibration_samples"]

    def looks_ahead(self, plan: Plan) -> Any:
        """Whatever about the later stages its result depends on."""
        return None

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def title(self) -> str:
        """For tables and figures."""
        return self.name

    @property
    def width_multiple(self) -> int:
        """What a layer's width must be divisible by. Earlier stages that shrink keep to it."""
        return 1


def inheriting(stage: AnyStage, section: Any, *, but: Sequence[str] = ()) -> AnyStage:
    """A copy of a stage, in which each argument that is None has the section's value of that name."""
    values = {name: getattr(section, name, None) for name in _left_out(stage) if name not in but}
    return replace(stage, **values)  # type: ignore[type-var]


def keys_left_out(stage: Stage, section: str) -> list[str]:
    return [f"{section}.{name}" for name in _left_out(stage)]


def _left_out(stage: Any) -> list[str]:
    return [each.name for each in fields(stage) if each.init and getattr(stage, each.name) is None]
