"""Raise sparsity during training (Zhu and Gupta, 2017)."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal

from prunelab.core.errors import InputError, check_at_least, check_choice, check_fraction, check_unchanged, plain_fields
from prunelab.pruning.policies.base import MaskPolicy
from prunelab.pruning.session import PruningSession

Curve = Literal["cubic", "linear"]
_POWERS = {"cubic": 3, "linear": 1}
_USUAL_FREQUENCY, _LEAST_PRUNINGS = 100, 10


@dataclass(eq=False, kw_only=True)
class Gradual(MaskPolicy):
    """Prune to final + (initial - final)(1 - progress)ᵖ, from start_step to end_step. Steps are optimizer steps.

    Args:
        end_step: When the target sparsity is reached. A fraction, such as 0.7, is that share of the run's steps.
        start_step: The first pruning step. Equal to end_step, it prunes once, at that step. It may be a fraction too.
        frequency: Steps between pruning steps. By default 100, or fewer if that would give fewer than ten.
        initial_sparsity: The sparsity at start_step.
        curve: cubic prunes fast at first and slowly at the end; linear prunes evenly.
    """

    end_step: int | float
    start_step: int | float = 0
    frequency: int | None = None
    initial_sparsity: float = 0.0
    curve: Curve = "cubic"

    section = "schedule"

    def __post_init__(self) -> None:
        self.enabled = True
        check_at_least("schedule.start_step", self.start_step, 0)
        check_at_least("schedule.frequency", self.frequency, 1)
        check_fraction("schedule.initial_sparsity", self.initial_sparsity)
        check_choice("schedule.curve", self.curve, Curve)
        check_at_least("schedule.end_step", self.end_step, 0)
        for key in ("start_step", "end_step"):
            step = getattr(self, key)
            if not _is_share(step) and step % 1:
                raise InputError(f"schedule.{key} is {step}, but it is a whole step, or a share of the run up to 1.")
        self.start = self.end = self.interval = 0  # in steps, once the run's length is known
        self.is_settled = False
        self._settle(None)

    def _settle(self, steps: int | None) -> None:
        if steps is None and (_is_share(self.start_step) or _is_share(self.end_step)):
            return
        self.start, self.end = (
            round(step * (steps or 0)) if _is_share(step) else int(step) for step in (self.start_step, self.end_step)
        )
        self.interval = self.frequency or max(1, min(_USUAL_FREQUENCY, (self.end - self.start) // _LEAST_PRUNINGS))
        self.is_settled = True
        if self.end < self.start:
            raise InputError(
                f"schedule.end_step is {self.end_step}, before schedule.start_step ({self.start_step}). "
                "Make it later, or equal to prune once at that step."
            )
        if self.end == self.start and self.end_step != self.start_step:
            raise InputError(f"schedule.end_step is {self.end_step}, which leaves no step of {steps} to prune in.")
        if self.end == self.start and self.initial_sparsity:
            raise InputError(
                f"schedule.initial_sparsity is {self.initial_sparsity}, but with start_step equal to end_step the "
                "network is pruned once, to pruning.sparsity. Leave it out, or make end_step later."
            )

    def check(self, sparsity: float, steps: int | None) -> None:
        self._settle(steps)
        if self.initial_sparsity > sparsity:
            raise InputError(
                f"schedule.initial_sparsity is {self.initial_sparsity}, above pruning.sparsity ({sparsity:g}), "
                "and pruned weights never come back. Lower it."
            )
        if steps is not None and self.end > steps:
            raise InputError(
                f"schedule.end_step is {self.end_step}, but training ends after {steps} optimizer steps, so the "
                f"target would never be reached. Make it {steps} or less, or train for longer."
            )

    def starting_sparsity(self, target: float) -> float | None:
        if not self.is_settled:
            return self.initial_sparsity if self.enabled and not self.start_step else None
        return self._sparsity(0, target)

    def is_due(self, session: PruningSession, step: int) -> bool:
        sparsity = self._sparsity(step, session.target_sparsity)
        return sparsity is not None and (session.applied is None or sparsity > session.applied)

    def update(self, session: PruningSession, step: int) -> None:
        session.prune(self._sparsity(step, session.target_sparsity) or 0.0)

    def state_dict(self) -> dict[str, Any]:
        return {"schedule": self._in_steps(), "enabled": self.enabled}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.frequency is None:
            self.interval = state_dict["schedule"]["frequency"]
        if self.is_settled:  # it isn't when a checkpoint is only scored
            check_unchanged("schedule", self._in_steps(), state_dict["schedule"])
        self.enabled = state_dict["enabled"]

    def _in_steps(self) -> dict[str, Any]:
        return plain_fields(self) | {"start_step": self.start, "end_step": self.end, "frequency": int(self.interval)}

    def _progress(self, step: int) -> float:
        return 1.0 if step >= self.end else max(0, step - self.start) / max(1, self.end - self.start)

    def _sparsity(self, step: int, final: float) -> float | None:
        """That of the last pruning step up to and including `step`."""
        if not self.enabled or step < self.start:
            return None
        latest = step if step >= self.end else step - (step - self.start) % self.interval
        return final + (self.initial_sparsity - final) * (1 - self._progress(latest)) ** _POWERS[self.curve]


def _is_share(step: float) -> bool:
    return not isinstance(step, Integral) and 0 < step <= 1
