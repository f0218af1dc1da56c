"""Drop and grow at a constant count: RigL (Evci et al., 2020) and SET (Mocanu et al., 2018)."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch

from prunelab import InputError, MaskPolicy, PruningSession, note


@dataclass(eq=False, kw_only=True)
class Regrowth(MaskPolicy):
    """Now and then, each layer drops its smallest weights and grows as many, in the same pattern.

    After step t, the share that is dropped is fraction * (1 + cos(πt / end_step)) / 2.

    Args:
        criterion: Which weights grow: those with the largest gradient (RigL), or random ones (SET).
        fraction: The share of a layer's weights that is dropped, before the decay.
        frequency: Optimizer steps between updates.
        end_step: From this step on, the masks stay. By default, three quarters of the way through training.
    """

    criterion: Literal["gradient", "random"] = "gradient"
    fraction: float = 0.3
    frequency: int = 100
    end_step: int | None = None

    section = "regrowth"
    regrows = True

    def __post_init__(self) -> None:
        if self.criterion not in ("gradient", "random"):
            raise InputError(f"regrowth.criterion is {self.criterion!r}, but it must be gradient or random.")
        if not 0 < self.fraction <= 1:
            raise InputError(f"regrowth.fraction is {self.fraction}, but it is a share above 0 and up to 1.")
        if not self.frequency >= 1:
            raise InputError(f"regrowth.frequency is {self.frequency}, but it must be 1 or more.")
        if self.end_step is not None and self.end_step % 1:
            raise InputError(f"regrowth.end_step is {self.end_step}, but it must be a whole number of steps.")
        self.last_step = self.end_step

    @property
    def needs_gradients(self) -> bool:
        return self.criterion == "gradient"

    def check(self, sparsity: float, steps: int | None) -> None:
        self.last_step = 3 * steps // 4 if self.end_step is None and steps is not None else self.end_step
        end = 0 if steps == 0 else self.last_step
        if end is not None and self.frequency >= end:
            raise InputError(
                f"regrowth.frequency is {self.frequency}, but regrowth ends at step {end}, so no mask would change. "
                "Lower it, or raise regrowth.end_step and trainer.max_steps."
            )
        if steps is not None and (self.last_step or 0) > steps:
            note(f"Training ends before regrowth.end_step ({self.last_step}), so the masks won't have settled")

    def state_dict(self) -> dict[str, Any]:
        return {"criterion": self.criterion, "fraction": float(self.fraction), "frequency": int(self.frequency)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict != self.state_dict():
            raise InputError(f"The checkpoint's regrowth has {state_dict}. Resume with the same.")

    def is_due(self, session: PruningSession, step: int) -> bool:
        return step % self.frequency == 0 and step < (self.last_step or 0)

    def update(self, session: PruningSession, step: int) -> None:
        share = self.fraction * (1 + math.cos(math.pi * step / (self.last_step or step))) / 2
        for target in session.trained:
            weight, quota = target.matrix(), session.quota(target)
            kept = quota.pattern.thinned(weight.abs(), session.mask(target), share)
            if self.needs_gradients:
                promise = session.gradient(target).abs()
            else:
                promise = torch.rand(weight.shape, generator=session.generator).to(weight.device)
            session.set_mask(target, quota.select(promise.masked_fill(kept, torch.inf)))
