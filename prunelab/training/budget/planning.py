"""Choose how to run a training step so that it fits in a memory budget."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

import torch
from rich.filesize import decimal

from prunelab.core.errors import InputError
from prunelab.core.precision import has_fast_bf16
from prunelab.finetune.prompts import PrefixTuning
from prunelab.finetune.recompute import can_recompute
from prunelab.training.budget.estimate import Step, Workload

Level = Literal["conservative", "moderate", "aggressive", "extreme"]

_HEADROOM = {"conservative": 0.85, "moderate": 0.9, "aggressive": 0.9, "extreme": 0.97}  # the share that is planned


def plan_step(workload: Workload, wanted: Step, budget: int, level: Level, sizes: range) -> Step:
    """The step nearest to the one wanted that fits: smaller micro-batches first, then recomputing, then bf16."""
    room = _HEADROOM[level] * budget
    check_outside_training(workload, budget)
    for step in _economies(workload, wanted, level):

        def sized(samples: int, step: Step = step) -> Step:
            return replace(step, samples=samples, accumulates=step.accumulates or samples < wanted.samples)

        def overflows(samples: int) -> bool:
            return workload.estimate(sized(samples)).training > room

        if not overflows(sizes[-1]):
            return sized(sizes[-1])
        least = workload.estimate(sized(sizes[0])).training
        if least <= room:
            return sized(sizes[bisect_left(sizes, True, 1, len(sizes) - 1, key=overflows) - 1])
    further = "" if level == "extreme" else "raise budget.level, "
    raise InputError(
        f"Training needs about {decimal(int(least / _HEADROOM[level]))} at level {level} with micro-batches of "
        f"{sizes[0]}, but the budget is {decimal(budget)}. Raise budget.memory, {further}shorten "
        "data.sequence_length, or use model.finetune=LoRA or QLoRA."
    )


def check_outside_training(workload: Workload, budget: int) -> None:
    if workload.device.type == "cpu" and (fixed := workload.estimate(None).outside_training) > budget:
        raise InputError(
            f"Pruning and exporting need about {decimal(fixed)}, but the budget is {decimal(budget)}. "
            "Raise budget.memory, lower pruning.calibration_samples, or set model.dtype=bfloat16."
        )


def _economies(workload: Workload, step: Step, level: Level) -> Iterator[Step]:
    yield step
    if level == "conservative":
        return
    if not step.recompute_every and can_recompute(workload.network) and not isinstance(workload.finetune, PrefixTuning):
        yield replace(step, recompute_every=2)
        yield (step := replace(step, recompute_every=1))
    if step.autocast is None and (level == "extreme" or (level == "aggressive" and has_fast_bf16(workload.device))):
        yield replace(step, autocast=torch.bfloat16)
