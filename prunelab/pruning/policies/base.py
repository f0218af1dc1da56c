"""What a mask policy is."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from torch import nn

from prunelab.pruning.session import PruningSession
from prunelab.pruning.settings import Settings


class MaskPolicy(ABC):
    """Answers what the masks should be after an optimizer step. With no policy, they stay as they were first pruned.

    Attributes:
        needs_gradients: Whether `update` reads `session.gradient`.
        regrows: Whether it brings weights back, which only helps where the weights train.
        rewinds: Whether it takes the network back to its start, and sets the sparsity itself.
    """

    section: ClassVar[str] = "pruning.policy"
    regrows: ClassVar[bool] = False
    rewinds: ClassVar[bool] = False

    @property
    def needs_gradients(self) -> bool:
        return False

    def check(self, sparsity: float, steps: int | None) -> None:  # noqa: B027
        """Raise InputError if that sparsity can't be served in that many steps. Runs before any work."""

    def applied_to(self, settings: Settings, network: nn.Module) -> Settings:
        """The settings to prune with, given the user's."""
        return settings

    def starting_sparsity(self, target: float) -> float | None:
        """What to prune to before training. None leaves the network as it is."""
        return target

    @abstractmethod
    def is_due(self, session: PruningSession, step: int) -> bool:
        """Whether `update` is to follow that optimizer step, counting from 1. It is asked often, and ahead of time."""

    @abstractmethod
    def update(self, session: PruningSession, step: int) -> None:
        """Change the masks, through `session.prune` or `session.set_mask`."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint must hold for the policy to go on: tensors and plain values."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:  # noqa: B027
        pass
