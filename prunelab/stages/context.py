"""What a stage works with, beside the model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import nn

from prunelab.core.errors import InputError
from prunelab.models.batches import OwnBatch
from prunelab.models.targets import Target
from prunelab.pruning.session import PruningSession
from prunelab.pruning.settings import PruneArguments, Settings
from prunelab.pruning.shrinking.proof import PlanCheck
from prunelab.pruning.shrinking.vocabulary import Text
from prunelab.pruning.workspace import Workspace

if TYPE_CHECKING:
    from prunelab.stages.base import Plan


def _no_fault(network: nn.Module) -> None:
    return None


@dataclass(eq=False, kw_only=True)
class Context(Workspace):
    """The model's masks and calibration data, and where it stands in the list of stages.

    Attributes:
        masks: The model's masks.
        plan: What the earlier stages leave.
        unchanged: A stage that finds nothing to do sets this, and the model isn't scored again.
        details: A stage may set this to plain values, for its entry in the result.
        samples: The `pruning` section's number of calibration samples.
        has_data: Whether there is data that a stage may run the network on without being told to.
        first_parameters: How many parameters the model has that `Shrink`'s shares are of. By default, this one.
        head_is_random: Whether the model starts with a head that has never been trained.
        stored_width: The bytes of a weight in the export, if not as many as in memory.
        check_plan: Says why a smaller model couldn't be exported.
        text: All of the user's text with its tokenizer, if the vocabulary can be cut by it.
        fit: Trains the model, for the Train at an index of the list.
        session: That of the latest Prune, which mask policies go on with.
    """

    samples: int | None
    has_data: bool
    first_parameters: int = 0
    head_is_random: bool = False
    stored_width: int | None = None
    check_plan: PlanCheck = _no_fault
    text: Text | None = None
    fit: Callable[[int], None] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.first_parameters = self.first_parameters or self.starting_parameters
        self.session = PruningSession(self, Settings.of(PruneArguments()))
        self.plan: Plan
        self.unchanged = False
        self.details: dict[str, Any] = {}
        self.measured_share = 1.0  # of the first model's time or multiply-adds, as far as shrinking has measured it

    @property
    def targets(self) -> list[Target]:
        """The weight matrices that the `pruning` section selects: by default, all but the embeddings and the head."""
        return self.scopes[self.usual].targets

    @property
    def batches(self) -> list[Any]:
        """The calibration batches, on the CPU."""
        if not self.has_data:
            raise InputError("It needs calibration data. Name some in data.calibration, or pass it to prune().")
        batches = self.calibration(self.samples, "It")
        return [batch.content if isinstance(batch, OwnBatch) else batch for batch in batches]

    def calibration(self, samples: int | None, user: str) -> list[Any]:
        """Batches that a stage can't do without. `user` names it, for the message."""
        batches = self.data.batches(samples)
        if not batches:
            raise InputError(
                f"{user} needs calibration data, and got none. "
                "Pass calibration=batches to prune(), or give the Trainer training data."
            )
        return batches

    def refuse_random_head(self, user: str, *, of_teacher: bool = False) -> None:
        """For what goes by the predictions of the model, or of the dense one that teaches it."""
        earlier = self.plan.earlier
        is_trained = bool(earlier) and earlier[0].trains if of_teacher else self.plan.trained
        if self.head_is_random and not is_trained:
            raise InputError(
                f"{user} goes by the model's predictions, but its head is new and random. Train the head first: begin "
                "`stages` with a Train, or run with pruning.sparsity=0 and name that run as model.network."
            )
