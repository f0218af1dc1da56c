"""What a way of fine-tuning is, and the plainest one."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar

from torch import nn

from prunelab.pruning.masks import Masks


class Finetune(ABC):
    """Decides which parameters train. It changes the network in place and holds no state of its own.

    Attributes:
        freezes_weights: Whether the network's matrices stay as they are, so that checkpoints can leave them out.
        narrows_frozen: Whether they are held in the dtype that the model came in meanwhile.
    """

    default_learning_rate: ClassVar[float] = 1e-4
    freezes_weights: ClassVar[bool] = False
    narrows_frozen: ClassVar[bool] = False

    def check(self, network: nn.Module) -> None:  # noqa: B027
        """Raise InputError if this network can't be fine-tuned so. Runs before any work."""

    @abstractmethod
    def attach(self, network: nn.Module, masks: Masks) -> None:
        """Add whatever trains, and freeze the rest."""

    def detach(self, network: nn.Module) -> None:  # noqa: B027
        """Fold what was added into the network's own weights, keeping its outputs and its zeros."""

    @contextmanager
    def merged(self, network: nn.Module) -> Iterator[None]:
        """For a while, let the network's own weights be the effective ones, so that they can be ranked and pruned."""
        yield


@dataclass(frozen=True)
class Full(Finetune):
    """Train every parameter that the network hasn't frozen."""

    def attach(self, network: nn.Module, masks: Masks) -> None:
        pass
