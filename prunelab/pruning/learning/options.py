"""The settings of `pruning.learn`."""

from dataclasses import dataclass

from prunelab.core.errors import InputError, check_at_least, check_positive


@dataclass(frozen=True)
class Learning:
    """After one-shot pruning, train masks and weights together on the dense model's outputs. It needs no labels.

    Args:
        tokens: How many to train on. An example that isn't text, such as an image, counts as one.
        rate: The peak learning rate, as a share of each layer's root mean square weight.
        sampled: The share of the tokens that a dense language model writes itself. By default, as many as the
            calibration data lacks. With 0, short data is repeated.
        hidden_weight: How much the errors of a few blocks' outputs count, beside the KL divergence.
        move_masks: Let a pruned weight come back in another's place, once its gradients show that it is worth more.
        preconditioner_rank: How many of the strongest directions to damp in each matrix's steps, among its inputs and
            among its outputs. With 0, the steps are Adafactor's own, and need about a third of the rate.
    """

    tokens: int = 200_000
    rate: float = 0.0025
    sampled: float | None = None
    hidden_weight: float = 2.0
    move_masks: bool = True
    preconditioner_rank: int = 32

    def __post_init__(self) -> None:
        check_at_least("pruning.learn.tokens", self.tokens, 1)
        check_positive("pruning.learn.rate", self.rate)
        check_at_least("pruning.learn.hidden_weight", self.hidden_weight, 0)
        check_at_least("pruning.learn.preconditioner_rank", self.preconditioner_rank, 0)
        if self.sampled is not None and not 0 <= self.sampled <= 1:
            raise InputError(f"pruning.learn.sampled is {self.sampled}, but it is a share from 0 to 1.")
