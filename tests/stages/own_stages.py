"""Stages as a user would write them."""

import os
import signal
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

from prunelab import Stage


@dataclass
class Nudge(Stage):
    amount: float = 0.01

    def run(self, model, context):
        for target in context.targets:
            target.assign(target.matrix() + self.amount)


@dataclass
class Threshold(Stage):
    least: float = 0.1

    def run(self, model, context):
        for target in context.targets:
            weight = target.matrix()
            target.assign(weight * (weight.abs() >= self.least))


class DropBlock(Stage):
    """It has no `restore`."""

    def run(self, model, context):
        del model.model.layers[-1]
        model.config.num_hidden_layers -= 1


class Careless(Stage):
    def __init__(self, fault: str):
        self.fault = fault

    def run(self, model, context):
        if self.fault == "config":
            del model.model.layers[-1]
        return {"copy": deepcopy(model), "record": {"path": Path()}}.get(self.fault)


class Watch(Stage):
    """Changes nothing. It notes each call in a file, and can end the process."""

    def run(self, model, context):
        with Path("watched.txt").open("a") as file:
            file.write(f"{len(context.batches)}\n")
        if os.environ.get("KILL_AT") == "watch":
            os.kill(os.getpid(), signal.SIGKILL)
