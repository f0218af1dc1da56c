"""Iterative pruning with rewinding: the trainings, and each one's masks."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor, nn

from prunelab.core.errors import InputError, check_at_least, check_choice, check_fraction, check_positive, plain_fields
from prunelab.models.scope import Selection, find_scope, output_heads
from prunelab.models.targets import Target
from prunelab.pruning.allocations.base import Allocation, Measure, Survey
from prunelab.pruning.calibration.statistics import InputStatistics, Need
from prunelab.pruning.patterns.shapes import Group, Pattern, Tiles, Units
from prunelab.pruning.policies.base import MaskPolicy
from prunelab.pruning.session import PruningSession
from prunelab.pruning.settings import Settings

Rewind = Literal["weights", "learning_rate"]
Control = Literal["reinitialised", "random_mask"]


@dataclass(frozen=True)
class Training:
    """`kind` is ticket or a control. `last_step` counts all the steps of the run."""

    round: int
    kind: str
    last_step: int


@dataclass(eq=False, kw_only=True)
class Lottery(MaskPolicy):
    """Train, prune, rewind and train again (Frankle and Carbin, 2019). It sets the sparsity and the number of steps.

    Args:
        rounds: How often to prune. The dense training comes first, as round 0.
        round_steps: Optimizer steps in a training. The learning rate's schedule spans one.
        rate: The share of the remaining weights that a round removes.
        output_rate: The same for the output layer, which by default is left alone.
        rewind: weights takes the weights, the optimizer and the learning rate back. learning_rate keeps the weights.
        rewind_step: The step of the dense training to go back to. Later trainings are shorter by as much.
        controls: Also train the ticket's mask reinitialised, or a random_mask with as many weights in each layer.
        control_rounds: In which rounds. By default, in all.
        validate_every: Steps between validations. A training is scored at its least validation loss.
    """

    rounds: int
    round_steps: int
    rate: float = 0.2
    output_rate: float = 0.0
    rewind: Rewind = "weights"
    rewind_step: int = 0
    controls: list[Control] | None = None
    control_rounds: list[int] | None = None
    validate_every: int = 100

    section = "lottery"
    rewinds = True

    def __post_init__(self) -> None:
        self.controls, self.control_rounds = self.controls or [], self.control_rounds or []
        vars(self).update(plain_fields(self))
        for key in ("rounds", "round_steps", "validate_every"):
            check_at_least(f"lottery.{key}", getattr(self, key), 1)
        check_fraction("lottery.rate", self.rate)
        check_positive("lottery.rate", self.rate)
        check_fraction("lottery.output_rate", self.output_rate)
        check_choice("lottery.rewind", self.rewind, Rewind)
        if not 0 <= self.rewind_step < self.round_steps:
            raise InputError(f"lottery.rewind_step is {self.rewind_step}, but it must be from 0 to below round_steps.")
        unknown = set(self.controls) - set(get_args(Control))
        if unknown:
            raise InputError(f"lottery.controls has {unknown.pop()!r}, but they are reinitialised and random_mask.")
        if self.control_rounds and not self.controls:
            raise InputError("lottery.control_rounds is set, but lottery.controls is empty. Name a control.")
        outside = [number for number in self.control_rounds if not 1 <= number <= self.rounds]
        if outside:
            raise InputError(f"lottery.control_rounds has {outside[0]}, but the rounds are 1 to {self.rounds}.")
        self.trainings = self._plan_trainings()
        self._results: list[dict[str, Any]] = []
        self._sparsities: list[float] = []
        self._saved: dict[str, Any] = {}  # the start, the rewind point, and the ticket while its controls train

    @abstractmethod
    def snapshot(self, weights_only: bool = False) -> dict[str, Any]:
        """Copies of the `weights`, and of the optimizers' and the schedulers' `states`."""

    @abstractmethod
    def restore(self, snapshot: dict[str, Any], fresh_moments: bool = False) -> None: ...

    @abstractmethod
    def score_training(self) -> dict[str, Any]:
        """The figures of the training that has just ended. It may leave other weights in the network."""

    def starting_sparsity(self, target: float) -> None:
        return None

    def is_due(self, session: PruningSession, step: int) -> bool:
        return any(training.last_step == step for training in self.trainings[len(self._results) :][:1])

    def update(self, session: PruningSession, step: int) -> None:
        training, trained = self.trainings[len(self._results)], self.snapshot(weights_only=True)
        result = {"round": training.round, "kind": training.kind, "sparsity": session.report.sparsity}
        self._results.append(result | self.score_training())
        if training is self.trainings[-1]:
            return  # with the weights of its early-stop point
        if training.kind == "ticket":
            self.restore(trained)
            session.prune(self._sparsities[training.round + 1])
            self._saved["ticket"] = self.snapshot(weights_only=True) | {"masks": session.masks.pack()}
        self._begin(session, self.trainings[len(self._results)].kind)

    def _begin(self, session: PruningSession, kind: str) -> None:
        self.restore(self._saved["start" if kind == "reinitialised" else "rewind"])
        session.masks.unpack(self._saved["ticket"]["masks"], session.network)
        session.training_sums = [{} for _ in session.training_sums]
        if kind == "reinitialised":  # shuffled, the values have the distribution that they were drawn from
            for parameter in session.network.parameters():
                _shuffle(parameter.detach())
        elif kind == "random_mask":
            for target in session.targets:
                _shuffle_mask(session.masks[target.path], target, session.settings.pattern)
        elif self.rewind == "learning_rate":
            self.restore(self._saved["ticket"], fresh_moments=True)
        for target, mask in session.masks.items():
            target.apply_mask(mask)

    def _plan_trainings(self) -> list[Training]:
        """Round 0 is dense. A round's controls come before its ticket, so that the run ends on a ticket."""
        found = [Training(0, "ticket", self.round_steps)]
        for number in range(1, self.rounds + 1):
            controls = self.controls or [] if number in (self.control_rounds or [number]) else []
            for kind in (*dict.fromkeys(controls), "ticket"):
                steps = self.round_steps - self.rewind_step * (kind != "reinitialised")
                found.append(Training(number, kind, found[-1].last_step + steps))
        return found

    def applied_to(self, settings: Settings, network: nn.Module) -> Settings:
        """The settings for the last round."""
        names = {module: name for name, module in network.named_modules()}
        heads = sorted(names[head] for head in output_heads(network)) if self.output_rate else []
        if self.output_rate and not heads:
            raise InputError("lottery.output_rate is set, but no output layer was found. Leave it out.")
        embeddings = {module.weight for module in network.modules() if isinstance(module, nn.Embedding)}
        tied = [head for head in heads if network.get_submodule(head).weight in embeddings]
        if tied:
            raise InputError(f"lottery.output_rate is set, but {tied[0]} is tied to the embedding. Leave it out.")
        selection = settings.selection
        if heads:
            selection = Selection((*(selection.include or ("*",)), *heads), selection.exclude)
        targets = find_scope(network, *selection).targets
        at_output = sum(t.size for t in targets if t.name in heads) / sum(target.size for target in targets)
        shares = {}
        for number in range(self.rounds + 1):
            inner, output = (1 - (1 - rate) ** number for rate in (self.rate, self.output_rate))
            shares[inner * (1 - at_output) + output * at_output] = (inner, output)
        self._sparsities = list(shares)
        allocation = _OutputApart(settings.allocation, heads, shares) if heads else settings.allocation
        return replace(settings, sparsity=max(shares), selection=selection, allocation=allocation)


class _OutputApart(Allocation):
    """`shares` splits each round's overall sparsity into that of the inner layers and that of the output layers."""

    def __init__(self, inner: Allocation, heads: list[str], shares: Mapping[float, tuple[float, float]]) -> None:
        self.inner, self.heads, self.shares = inner, heads, shares
        vars(self).update(calibrates=inner.calibrates, measures_importance=inner.measures_importance)

    def check(self, targets: Sequence[Target], sparsity: float) -> None:
        self.inner.check([target for target in targets if target.name not in self.heads], self.shares[sparsity][0])

    def allocate(self, survey: Survey, sparsity: float) -> Mapping[Target, float]:
        inner, output = (
            float(np.interp(sparsity, list(self.shares), each)) for each in zip(*self.shares.values(), strict=True)
        )
        targets = [target for target in survey.targets if target.name not in self.heads]

        def statistics(needs: Need | Sequence[Need]) -> Iterator[tuple[Target, InputStatistics]]:
            return (pair for pair in survey.statistics(needs) if pair[0] in targets)

        def measure(needs: Need | Sequence[Need], of: Measure) -> dict[Target, Tensor]:
            return survey.measure(needs, lambda target, inputs: of(target, inputs) if target in targets else None)

        final = self.shares[survey.final_sparsity][0]
        narrowed = replace(survey, targets=targets, statistics=statistics, measure=measure, final_sparsity=final)
        return dict.fromkeys(survey.targets, output) | dict(self.inner.allocate(narrowed, inner))


def _shuffle(tensor: Tensor) -> None:
    tensor.copy_(tensor.flatten()[torch.randperm(tensor.numel())].view(tensor.shape))


def _shuffle_mask(mask: Tensor, target: Target, pattern: Pattern | Units) -> None:
    if isinstance(pattern, Tiles):  # whole tiles go, as they did in the ticket
        matrix = target.as_matrix(mask)
        scores, whole = torch.rand(matrix.shape).to(mask.device), torch.ones_like(matrix)
        mask.copy_(target.as_weight(pattern.select(scores, whole, pattern.removed(matrix), Group.LAYER)))
    else:
        _shuffle(mask)
