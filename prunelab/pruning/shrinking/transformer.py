"""Remove a given share of one kind of a transformer's units."""

from collections.abc import Collection, Sequence
from typing import Any

from torch import nn

from prunelab.core.errors import InputError
from prunelab.pruning.shrinking.base import Kept, Shrinker, ShrinkingContext
from prunelab.pruning.shrinking.depth import Layers
from prunelab.pruning.shrinking.experts import Experts
from prunelab.pruning.shrinking.heads import Heads
from prunelab.pruning.shrinking.hidden import Hidden
from prunelab.pruning.shrinking.neurons import Neurons
from prunelab.pruning.shrinking.proof import PlanCheck, Proof
from prunelab.pruning.shrinking.solver import Sizes, Solver, rank
from prunelab.pruning.shrinking.units import Transformer, UnavailableError, Unit
from prunelab.pruning.shrinking.vocabulary import Text, Vocabulary

# In the order of cutting. A Llama's config wants its heads to divide its hidden size at every step.
KINDS: dict[str, type[Unit]] = {kind.name: kind for kind in (Neurons, Hidden, Heads, Experts, Layers, Vocabulary)}
USUAL_KINDS = [name for name in KINDS if name != Vocabulary.name]  # which changes the tokens' ids


class TransformerShrinker(Shrinker):
    sizes: Sizes
    proof: Proof

    def __init__(self, network: nn.Module, sparsity: float, kinds: Sequence[Unit]) -> None:
        self.kinds, self.model = kinds, kinds[0].model
        super().__init__(network, sparsity)

    def units(self) -> dict[str, int]:
        return {place: count for kind in self.kinds for place, count in kind.counts().items()}

    def choose(self, context: ShrinkingContext) -> Kept:
        rank(self.kinds, context)
        return self.proven(Solver(self.model, self.kinds, self.sizes, context).solve())

    def limit_to(self, places: Collection[str]) -> None:
        known = [kind for kind in self.kinds if not kind.counts().keys().isdisjoint(places)]
        self.kinds = [Neurons(self.model, places) if isinstance(kind, Neurons) else kind for kind in known]
        self._units_before = self.units()

    def proven(self, kept: Kept) -> Kept:
        """Each kind passed on other units. These may still be the ones that the model can't do without."""
        fault = self.proof.fault(self.kinds, kept) if kept else None
        if fault:
            raise InputError(f"The units that were chosen can't be removed, as {fault}. Name others in shrink.units.")
        return kept

    def cut(self, kept: Kept) -> None:
        for kind in self.kinds:
            if kind.counts().keys() <= kept.keys():
                kind.cut(kept)

    def finish(self, kept: Kept) -> None:
        for kind in self.kinds:
            if kind.counts().keys() <= kept.keys():
                kind.finish(kept)


class OneKind(TransformerShrinker):
    def __init__(
        self,
        network: nn.Module,
        sparsity: float,
        name: str,
        multiple: int,
        batch: Any | None,
        check_plan: PlanCheck,
        text: Text | None,
    ) -> None:
        try:
            self.proof = Proof(network, batch, check_plan)
            kind = KINDS[name](Transformer(network, text))
            wanted = (1 - sparsity) * kind.size
            size = kind.nearest(wanted)
            if multiple > 1:
                size = min(kind.fast_sizes(multiple), key=lambda size: abs(size - wanted))
            self.proof.check(kind, size)
        except UnavailableError as error:
            raise InputError(
                f"pruning.pattern is {name}, but {error}. Use the shrink section, which finds what a model can lose."
            ) from error
        super().__init__(network, sparsity, [kind])
        self.sizes = {name: size}
        self.settle_on(
            [kind.size], [size], name, f"the nearest that the config can express keeps {size} of {kind.size}"
        )
