"""Choose a network's bases for what is to be done to it, and fold them into its weights."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any, TypeVar

import torch
from torch import Tensor

from prunelab.core.distributed import ALONE, Processes
from prunelab.core.errors import first_line
from prunelab.core.precision import is_out_of_memory
from prunelab.models.store import WeightStore
from prunelab.pruning.journal import Journal
from prunelab.pruning.patterns.shapes import NOfM
from prunelab.pruning.rotation.aims import Aim, Masking
from prunelab.pruning.rotation.folding import fold, levelled
from prunelab.pruning.rotation.heads import Heads, find_heads
from prunelab.pruning.rotation.moments import Moments
from prunelab.pruning.rotation.neurons import Neurons, find_neurons
from prunelab.pruning.rotation.orthogonal import Descent, Rotations
from prunelab.pruning.rotation.residual import StreamHarm
from prunelab.pruning.rotation.rewrite import Outputs, Rewrite
from prunelab.pruning.rotation.stream import NotRotatableError, find_stream

Part = TypeVar("Part", Heads, Neurons)
# The stream's rotation, the harm that it leaves, and each part's change by the path of its writer.
Bases = dict[str, Tensor]

Bar = Callable[..., Any]

_TOLERANCE = 2e-3
_RATE = 0.1
_SPREADS = (1.3, 1.2, 1.1, 1.05, 1.02)


@dataclass(eq=False)
class Rotator:
    """Making one checks on `examples` that a random rotation keeps the outputs, or raises NotRotatableError."""

    store: WeightStore
    examples: Sequence[Any]

    def __post_init__(self) -> None:
        self.heads: list[Heads] = []
        self.neurons: list[Neurons] = []
        with _trial():
            self.stream = find_stream(self.store, self.examples[0])
            self.outputs = Outputs(Rewrite(self.store), self.examples)
            error = self._error_of_a_rotation()
        if error > _TOLERANCE:
            raise NotRotatableError("a trial rotation changed its outputs")

    def rotations(self, tied_gain: Tensor | None) -> Rotations:
        return Rotations(torch.zeros(self.stream.width) if tied_gain is None else tied_gain, self.stream.centres)

    def find_parts(self, paths: set[str], heads: bool, neurons: bool) -> None:
        """Among the layers at those paths. A kind of part that would change the outputs is left out."""
        sublayers = [each for each in self.stream.sublayers if each.writer.path in paths]
        attention = {
            inner
            for module in self.store.network.modules()
            if "Attention" in type(module).__name__
            for inner in module.modules()
        }
        if heads:
            with suppress(NotRotatableError), _trial():
                found = find_heads(self.store, [each for each in sublayers if each.writer.module in attention])
                self.heads = self._proven([each for each in found if each.values.path in paths])
        if neurons:
            with suppress(NotRotatableError), _trial():
                mlps = find_neurons([each for each in sublayers if each.writer.module not in attention])
                self.neurons = self._proven(mlps)

    def level_gains(self, most_divergence: float, processes: Processes = ALONE) -> Tensor | None:
        """The gain that the norm before a tied head keeps. Near ones are made equal, so that they can be mixed.

        The difference goes into the embedding, so the head stays exact and the first block's inputs change a little.
        """
        if not self.stream.tied:
            return None
        gain = self.stream.tied.gain
        for start in range(0, len(_SPREADS) if most_divergence else 0, processes.count):
            tried = [levelled(gain, spread) for spread in _SPREADS[start : start + processes.count]]
            own = [self.outputs.divergence(self._folded(None, levels)) for levels in processes.share(tried)]
            for levels, divergence in zip(tried, chain(*processes.gather(own)), strict=True):
                if divergence <= most_divergence:
                    return levels
        return gain

    def learn(
        self, moments: Moments, aim: Aim, tied_gain: Tensor | None, passes: int, journal: Journal, bar: Bar
    ) -> Bases:
        bases = journal.once("stream", partial(self._learn_stream, moments, aim, tied_gain, passes, journal, bar))
        rotation = bases["stream"].to(self.store.device)
        heads = {each.output.path: partial(each.learn, moments, rotation, aim) for each in self.heads}
        bases |= _learn_each(heads, journal.part("heads"), partial(bar, "Rotating heads", "round"))
        if isinstance(aim, Masking) and isinstance(aim.pattern, NOfM):
            neurons = {
                each.writer.path: partial(each.learn, moments.layers[each.writer.path], rotation, aim.pattern)
                for each in self.neurons
            }
            bases |= _learn_each(neurons, journal.part("neurons"), partial(bar, "Reordering neurons", "round"))
        return bases

    def _learn_stream(
        self, moments: Moments, aim: Aim, tied_gain: Tensor | None, passes: int, journal: Journal, bar: Bar
    ) -> Bases:
        identity = torch.eye(self.stream.width, device=self.store.device)
        harm = StreamHarm(moments.layers.values(), aim, identity, journal.processes)
        steps = passes * harm.steps_in_a_pass
        descent, saved = Descent(self.rotations(tied_gain), identity, steps, _RATE), journal.recall("descent")
        if saved is not None:
            descent.restore(dict(saved))
        samples = islice(harm.samples(), descent.done, None)
        with journal.checkpoints("descent", descent.state) as after_step:
            for _ in bar("Rotating", "step", range(descent.done, steps)):
                descent.step(partial(harm.of, next(samples)), journal.processes)
                after_step()
        rotation = descent.result()
        return {"stream": rotation.cpu(), "harm": torch.tensor(harm.total(rotation))}

    def principal_axes(self, moments: Moments, tied_gain: Tensor | None) -> Bases:
        """Of all that the norms give. The last of those carry least, and so are the channels to remove."""
        sides = {layer.stream_side: None for layer in moments.layers.values() if layer.gain is not None}
        total = sum((side.moments.cpu() for side in sides), torch.zeros(()))
        return {"stream": self.rotations(tied_gain).principal_axes(total)}

    def rewrite(self, bases: Bases, tied_gain: Tensor | None) -> Rewrite:
        rewrite = self._folded(bases["stream"], tied_gain)
        for heads in self.heads:
            heads.fold(rewrite, bases[heads.output.path])
        for neurons in self.neurons:
            neurons.fold(rewrite, bases[neurons.writer.path])
        return rewrite

    def _folded(self, rotation: Tensor | None, tied_gain: Tensor | None) -> Rewrite:
        rewrite = Rewrite(self.store)
        fold(rewrite, self.stream, rotation, tied_gain)
        return rewrite

    def _error_of_a_rotation(self) -> float:
        rotation, tied = self.rotations(None).random(), self.stream.tied
        if tied is None:
            return self.outputs.error(self._folded(rotation, None))
        # A tied head's gains may all differ, and allow no rotation. So that is tried on a model with gains of 1.
        ones = torch.ones(self.stream.width)
        plain = Outputs(self._folded(None, ones), self.examples[:1])
        return max(self.outputs.error(self._folded(None, tied.gain)), plain.error(self._folded(rotation, ones)))

    def _proven(self, parts: list[Part]) -> list[Part]:
        rewrite = Rewrite(self.store)
        for part in parts:
            part.fold(rewrite, part.trial())
        return parts if parts and self.outputs.error(rewrite) <= _TOLERANCE else []


def _learn_each(parts: Mapping[str, Callable[[], Tensor]], journal: Journal, bar: Bar) -> Bases:
    def learned(path: str) -> Bases:
        return {path: parts[path]().cpu()}

    found = journal.each_once({str(place): partial(learned, path) for place, path in enumerate(parts)}, bar)
    return {path: change for each in found for path, change in each.items()}


@contextmanager
def _trial() -> Iterator[None]:
    """A trial runs the network in ways that its authors didn't foresee, so it may fail in any way."""
    try:
        yield
    except Exception as error:
        if isinstance(error, NotRotatableError) or is_out_of_memory(error):
            raise
        raise NotRotatableError(f"a trial run failed with {first_line(error).rstrip('.')!r}") from error
