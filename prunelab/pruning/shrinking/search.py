"""Find how much of each kind of unit to remove, by trying sizes on a copy of the model."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.core.errors import InputError
from prunelab.core.notes import note, unreported
from prunelab.core.progress import say
from prunelab.models.batches import leading
from prunelab.models.macs import multiply_adds
from prunelab.models.modes import calibrating
from prunelab.models.scope import model_to_shrink
from prunelab.models.store import WeightStore, twin_of
from prunelab.models.timm import is_timm
from prunelab.pruning.shrinking.base import Kept, Shrinker, ShrinkingContext
from prunelab.pruning.shrinking.channel_search import ChannelSearch
from prunelab.pruning.shrinking.goal import SLACK, Goal, latency_share, parameter_count
from prunelab.pruning.shrinking.judge import Judge
from prunelab.pruning.shrinking.plans import Plans
from prunelab.pruning.shrinking.proof import PlanCheck, Proof
from prunelab.pruning.shrinking.solver import Sizes, Solver, rank
from prunelab.pruning.shrinking.transformer import KINDS, USUAL_KINDS, TransformerShrinker
from prunelab.pruning.shrinking.units import Transformer, UnavailableError
from prunelab.pruning.shrinking.vocabulary import Text, Vocabulary

_TIMINGS = 4


def shrinker_for_goal(
    store: WeightStore, goal: Goal, batch: Any, multiple: int, check_plan: PlanCheck | None, text: Text | None
) -> Shrinker:
    if goal.latency and store.by_blocks:
        raise InputError("shrink.latency times the whole model on the device. Set model.offload to none.")
    model = model_to_shrink(store.network)
    has_only_channels = model is None or model.config.model_type == "resnet" or is_timm(model.config)
    may_lose_channels = not goal.units and "channels" in (goal.allowed or ["channels"])
    if list(goal.units or ()) == ["channels"] or (has_only_channels and may_lose_channels):
        return ChannelSearch(store, goal, batch, multiple)
    return UnitSearch(store, goal, multiple, batch, check_plan, text)


class UnitSearch(TransformerShrinker):
    """Each kind is tried alone at two sizes. The mixture that should then do the least harm is tried too."""

    def __init__(
        self, store: WeightStore, goal: Goal, multiple: int, batch: Any, check_plan: PlanCheck | None, text: Text | None
    ) -> None:
        if "channels" in (goal.units or ()):
            raise InputError("shrink.units has channels, which are for convolutional networks, beside other kinds.")
        kinds, reasons, network = [], {}, store.network
        self.goal, self._store, self._costs = goal, store, dict[str, float]()
        for name in (name for name in KINDS if name in (goal.allowed or USUAL_KINDS)):
            try:
                kind = KINDS[name](Transformer(network, text))
                if not hasattr(self, "proof"):  # it runs the model, and one serves every kind
                    self.proof = Proof(network, batch, check_plan)
                self.proof.check(kind, kind.trial_size())
                kinds.append(kind)
            except UnavailableError as error:
                reasons[name] = str(error)
        if reasons and (goal.units or not kinds):
            name, reason = next(iter(reasons.items()))
            raise InputError(
                f"shrink can't remove {name}, as {reason}. Name other kinds in shrink.units, or use masks."
            )
        super().__init__(network, 1 - goal.share, kinds)
        self.notes += [f"shrink removed no {name}, as {why}" for name, why in reasons.items() if "mixture" not in why]
        self.plans = Plans(kinds, multiple)
        self._vocabulary = next((kind for kind in kinds if isinstance(kind, Vocabulary)), None)
        self._outside = 1 - parameter_count(self.model.model) / parameter_count(network)  # such as a head of one's own
        self._batch = leading(batch, 1)
        self._dense_macs = multiply_adds(store, self._batch) if goal.macs else 0
        if not goal.latency and (least := self._cost(self.plans.smallest())) > goal.share:
            raise goal.out_of_reach(least, list(self.plans.kinds))

    def _parameter_share(self, sizes: Sizes) -> float:
        return self._outside + (1 - self._outside) * self.plans.parameters(sizes)

    def choose(self, context: ShrinkingContext) -> Kept:
        self._context = context
        if self.goal.latency and (least := self._cost(self.plans.smallest())) > self.goal.latency:
            raise self.goal.out_of_reach(least, list(self.plans.kinds))
        rank(self.kinds, context)

        def search() -> dict[str, Tensor]:
            return {"json": torch.tensor(list(json.dumps(self._search()).encode()), dtype=torch.uint8)}

        self.search = found = json.loads(bytes(context.journal.once("search", search)["json"].tolist()))
        return self.proven(Solver(self.model, self.kinds, found["sizes"], context).solve())

    def _search(self) -> dict[str, Any]:
        goal, plans, self._trials = self.goal, self.plans, list[dict[str, Any]]()
        names = [name for name, sizes in plans.options.items() if len(sizes) > 1]
        for name in () if goal.parameters else names:
            probe = plans.alone(name, 1 - goal.share)
            plans.savings[name] = max(0.01, (1 - self._cost(probe)) / (1 - plans.parameters(probe)))
        if len(names) > 1:
            self._judge = Judge(self.model, self._context)
            probes = {}
            for name in names:
                far = plans.alone(name, 1 - goal.share)
                probes[name] = plans.alone(name, (1 - plans.parameters(far)) * plans.savings[name] / 2), far
            self._try_each([sizes for pair in probes.values() for sizes in pair])
            for name, pair in probes.items():
                plans.learn_harm(name, [(sizes, self._harm(sizes)) for sizes in pair])
            if self._vocabulary:
                plans.harms[Vocabulary.name] = self._vocabulary.harms(plans.options[Vocabulary.name])
        # The best kind alone is a finalist too, so that a mixture has to earn its place.
        singles = [trial for trial in self._trials if self._cost(trial["sizes"]) <= goal.share + SLACK["latency"]]
        best = min(singles, key=lambda trial: trial["harm"])["sizes"] if singles else plans.dense
        choices = [names, *([name] for name in names if best[name] < plans.dense[name])]
        finalists = list(filter(None, map(self._meeting_goal, choices))) or [plans.smallest()]
        close = [sizes for sizes in finalists if self._cost(sizes) >= goal.share * (1 - SLACK[goal.measure])]
        chosen = finalists[0]
        if len(names) > 1:
            self._try_each(close or finalists)
            chosen = min(close or finalists, key=self._harm)
        if not close:
            closest = self._cost(chosen) * goal.reached
            note(f"Only whole units can go, so the closest shrink.{goal.measure} was {closest:.3f}")
        figures = {"parameters": self._parameter_share(chosen), goal.measure: self._cost(chosen)}
        return {"dense": plans.dense, "sizes": chosen, **figures, "trials": self._trials}

    def _cost(self, sizes: Sizes) -> float:
        if self.goal.parameters:
            return self._parameter_share(sizes)
        key = json.dumps(sizes)
        if key not in self._costs:
            self._costs[key] = self._measure(sizes)
        return self._costs[key]

    def _meeting_goal(self, names: Sequence[str]) -> Sizes | None:
        share, slack = self.goal.share, self.goal.share * SLACK[self.goal.measure]
        if self.goal.parameters:
            return self.plans.within((share - self._outside) / (1 - self._outside), slack, names)
        budget, met = share, list[Sizes]()
        for attempt in range(3 * _TIMINGS):
            if (met and attempt >= _TIMINGS) or (sizes := self.plans.within(budget, slack / 2, names)) is None:
                break
            measured = self._cost(sizes)
            if measured <= share:
                met.append(sizes)
                if measured >= share - slack:
                    break
            budget += share - slack / 2 - measured
        return max(met, key=self._cost, default=None)

    def _measure(self, sizes: Sizes) -> float:
        """The share of the multiply-adds or of the time. Which units go makes no difference to either."""
        store, twin = self._store, replace(self._store, network=twin_of(self.network))
        batch = smaller_batch = self._batch if self.goal.macs else self._context.batches[0]
        for kind in self._kinds_of(twin.network):
            if sizes[kind.name] < kind.size:
                kept = kind.trials(sizes[kind.name])[0]
                kind.cut(kept)
                batch, smaller_batch = kind.before_and_after(batch, kept) or (batch, smaller_batch)
        if self.goal.macs:
            dense = self._dense_macs if batch is self._batch else multiply_adds(store, batch)
            return multiply_adds(twin, smaller_batch) / dense
        with store.whole(), twin.whole():
            share = latency_share(twin.network, self.network, batch, store.device, smaller_batch)
        return self._context.journal.processes.first(share)

    def _kinds_of(self, twin: nn.Module) -> list[Any]:
        model = Transformer(twin)
        return [kind.on(model) for kind in self.kinds]

    def _harm(self, sizes: Sizes) -> float:
        """The KL divergence from the dense model, after a short refit."""
        return next(trial["harm"] for trial in self._trials if trial["sizes"] == sizes)

    def _try_each(self, candidates: Sequence[Sizes]) -> None:
        """The processes take one each at a time."""
        journal, tried = self._context.journal, [trial["sizes"] for trial in self._trials]
        new = {
            "-".join(f"{n}-{name}" for name, n in sizes.items()): sizes for sizes in candidates if sizes not in tried
        }
        for start in range(0, len(new), journal.processes.count):
            names = list(new)[start : start + journal.processes.count]
            found = journal.each_once({name: partial(self._try, new[name]) for name in names}, iter)
            for name, measured in zip(names, found, strict=True):
                self._enter(new[name], float(measured["harm"]))

    def _enter(self, sizes: Sizes, harm: float) -> None:
        self._trials.append({"sizes": sizes, "cost": self._cost(sizes), "harm": harm})
        if self._context.show_progress:
            smaller = ", ".join(f"{size} {name}" for name, size in sizes.items() if size < self.plans.dense[name])
            say(f"Searching: with {smaller}, {self._cost(sizes):.1%} of the {self.goal.noun}, KL {harm:.3f}")

    def _try(self, sizes: Sizes) -> dict[str, Tensor]:
        """A smaller vocabulary can't be judged on the same tokens, so its harm is estimated, and added."""
        estimate = self._vocabulary.harms([sizes[Vocabulary.name]])[0] if self._vocabulary else 0.0
        sizes = {name: self.plans.dense[name] if name == Vocabulary.name else size for name, size in sizes.items()}
        if sizes == self.plans.dense:
            return {"harm": torch.tensor(estimate, dtype=torch.float64)}
        twin, judge = replace(self._context.store, network=twin_of(self.network)), self._judge
        context = ShrinkingContext(twin, judge.fitting, lambda _: judge.compute, "error", True, self._context.loss)
        with unreported(), calibrating(twin.network):
            shrinker = TransformerShrinker(twin.network, 0, kinds := self._kinds_of(twin.network))
            shrinker.cut(Solver(kinds[0].model, kinds, sizes, context).solve())
            with twin.whole():
                harm = judge.harm(twin.network)
        return {"harm": torch.tensor(harm + estimate, dtype=torch.float64)}
