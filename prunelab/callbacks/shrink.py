"""The `shrink` section."""

from prunelab.callbacks.masks import PolicyCallback
from prunelab.pruning.shrinking.goal import Shrinking, UnitName


class ShrinkCallback(PolicyCallback):
    """Have the Trainer's PruningCallback remove whole units first, until the model is small or fast enough.

    Args:
        parameters: Keep at most this share of the parameters.
        latency: Take at most this share of the time for a batch of calibration data, as timed on this machine.
        units: The kinds that may go. By default, all that the model can lose.
        macs: Do at most this share of the multiply-adds for a sample of calibration data.
    """

    def __init__(
        self,
        parameters: float | None = None,
        latency: float | None = None,
        units: list[UnitName] | None = None,
        *,
        macs: float | None = None,
    ) -> None:
        self.goal = Shrinking(parameters, latency, units, macs=macs)
