"""Find what reads and writes a network's residual stream, by watching it run."""

import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from prunelab.core.errors import InputError
from prunelab.models.batches import first_tensor
from prunelab.models.blocks import find_blocks
from prunelab.models.kinds import target_at
from prunelab.models.kinds.bare import Bare, ProductWatch
from prunelab.models.store import WeightStore
from prunelab.models.targets import Target, is_norm
from prunelab.pruning.rotation.rewrite import Rewrite, bias_of

_PROBES = 8  # random directions, along which vectors are told apart
_SAME_DIRECTION = 1e-4


class NotRotatableError(InputError):
    def __init__(self, reason: str) -> None:
        super().__init__(f"The model can't be rotated: {reason}.")
        self.reason = reason


@dataclass(eq=False)
class Norm:
    """A norm of the stream. It gives gain · normalised + bias.

    Attributes:
        offset: 1 if it multiplies by 1 + weight, and otherwise 0.
        centres: Whether it subtracts the mean, as LayerNorm does and RMSNorm doesn't.
    """

    module: Any
    width: int
    offset: int = 0
    centres: bool = False
    readers: list[Target] = field(default_factory=list)

    @property
    def weight(self) -> Tensor | None:
        return getattr(self.module, "weight", None)

    @property
    def bias(self) -> Tensor | None:
        return getattr(self.module, "bias", None)

    @property
    def gain(self) -> Tensor:
        return torch.ones(self.width) if self.weight is None else self.weight.detach().cpu().float() + self.offset

    @property
    def keeps_bias(self) -> bool:
        """Whether a reader has no bias of its own to take it."""
        return self.bias is not None and any(bias_of(reader) is None for reader in self.readers)

    def folded_output(self, stream: Tensor) -> Tensor:
        """What it gives once its gain is in the readers."""
        normalised = (functional.layer_norm if self.centres else functional.rms_norm)(stream, [self.width], eps=1e-6)
        if self.bias is None or not self.keeps_bias:
            return normalised
        return normalised + quotient(self.bias.float(), self.gain.to(stream.device))


@dataclass(eq=False)
class Sublayer:
    """A matrix that writes to the stream, and those that have read the stream since the last one did."""

    writer: Target
    readers: list[Target]


@dataclass(eq=False)
class Stream:
    """Attributes:
    tables: Embeddings, and other vectors that are added to the stream as they are.
    tied: The norm whose reader, the head, is also an embedding.
    """

    width: int
    norms: list[Norm]
    sublayers: list[Sublayer]
    tables: list[nn.Parameter]
    tied: Norm | None

    @property
    def centres(self) -> bool:
        return any(norm.centres for norm in self.norms)

    @property
    def matrices(self) -> list[Target]:
        return [reader for norm in self.norms for reader in norm.readers] + [each.writer for each in self.sublayers]


def quotient(numerator: Tensor, denominator: Tensor) -> Tensor:
    """With 0 / 0 as 0."""
    return torch.where(numerator == 0, 0, numerator / denominator)


def find_stream(store: WeightStore, batch: Any) -> Stream:
    """This is a guess, which the caller must check against the outputs."""
    network = store.network
    if not find_blocks(network):
        raise NotRotatableError("it has no stack of blocks")
    modules = dict(network.named_modules(remove_duplicate=False))
    uses = [
        target_at(path, modules) for path, each in network.named_parameters(remove_duplicate=False) if each.ndim > 1
    ]
    matrices = [use for use in uses if use.watchable]
    trace = _Trace(network)
    watch_products(store, batch, matrices, trace.see_product, trace.hooks)

    width, norms = trace.width, [norm for norm in trace.norms.values() if norm.readers]
    if not norms:
        raise NotRotatableError("no layer reads a LayerNorm or an RMSNorm of its residual stream")
    _place_idle_experts(trace, matrices)
    multiplied = {target.weight for target in trace.seen.values()}
    for target in matrices:
        may_be_on_stream = target.known and not target.grouped and width in target.parts()[0].shape
        if may_be_on_stream and target.weight not in multiplied:
            raise NotRotatableError(f"{target.name} didn't run on the calibration data, so its place is unknown")
    looked_up = [use.weight for use in uses if isinstance(use.module, nn.Embedding)]
    others = [use.weight for use in uses if use.weight not in multiplied and "bias" not in use.attribute]
    tables = [each for each in dict.fromkeys(looked_up + others) if each.shape[-1] == width]
    tied = next((norm for norm in norms if any(reader.weight in set(tables) for reader in norm.readers)), None)
    return Stream(width, norms, trace.sublayers, tables, tied)


def watch_products(
    store: WeightStore,
    batch: Any,
    matrices: Sequence[Target],
    see: Callable[[Target, Tensor], None],
    more_hooks: Callable[[ExitStack], None],
) -> None:
    """Run the network in fp32, and show `see` each matrix with its inputs."""

    def see_bare(target: Bare, inputs: Tensor, transposed: bool) -> None:
        see(replace(target, transposed=transposed), inputs)

    with ExitStack() as hooks:
        more_hooks(hooks)
        for target in matrices:
            if not target.in_products:
                hooks.enter_context(target.watch(partial(see, target)))
        with ProductWatch([target for target in matrices if target.in_products], see_bare):
            Rewrite(store).run(batch)


class _Trace:
    """A matrix is a norm's reader if its inputs point the way that the norm's outputs do.

    That holds too for an expert, which gets some of the tokens, and for a head whose inputs are scaled.
    """

    def __init__(self, network: nn.Module) -> None:
        self._network, self.width = network, 0
        self.norms: dict[nn.Module, Norm] = {}
        self.sublayers: list[Sublayer] = []
        self.seen: dict[str, Target] = {}
        self._outputs: list[tuple[Norm, Tensor]] = []
        self._unwritten: list[Target] = []
        self._before_blocks: list[Target] = []

    def hooks(self, hooks: ExitStack) -> None:
        for block in find_blocks(self._network):
            hooks.enter_context(block.register_forward_pre_hook(self._see_block, with_kwargs=True))
        for module in filter(is_norm, self._network.modules()):
            hooks.enter_context(module.register_forward_hook(self._see_norm))

    def see_product(self, target: Target, inputs: Tensor) -> None:
        if target.path in self.seen or not inputs.any():
            return
        self.seen[target.path] = target
        if not self.width:
            self._before_blocks.append(target)
            return
        norm = self._source_of(inputs) if inputs.shape[-1] == self.width and not target.convolves else None
        if norm:
            norm.readers.append(target)
            self._unwritten.append(target)
        elif target.parts()[0].shape[0] == self.width:
            self.sublayers.append(Sublayer(target, self._unwritten))
            self._unwritten = []

    def _see_block(self, block: nn.Module, args: Any, kwargs: Any) -> None:
        if not self.width:
            self.width = first_tensor((args, kwargs)).shape[-1]
            self.sublayers += [Sublayer(each, []) for each in self._before_blocks if each.shape[0] == self.width]

    def _see_norm(self, module: nn.Module, args: Any, output: Any) -> None:
        if len(args) == 1 and isinstance(output, Tensor) and output.shape[-1] == self.width:
            if module not in self.norms:
                self.norms[module] = _probed(module, args[0])
            self._outputs.append((self.norms[module], self._directions(output)))

    def _source_of(self, inputs: Tensor) -> Norm | None:
        rows = inputs.reshape(-1, self.width)
        direction = self._directions(rows[rows.norm(dim=1).argmax()])
        for norm, directions in reversed(self._outputs):
            if (directions - direction).abs().amax(1).min() < _SAME_DIRECTION:
                return norm
        return None

    def _directions(self, vectors: Tensor) -> Tensor:
        probes = torch.randn(self.width, _PROBES, generator=torch.Generator().manual_seed(0))
        return functional.normalize(vectors.reshape(-1, self.width)) @ probes.to(vectors)


def _probed(module: nn.Module, like: Tensor) -> Norm:
    """Norms differ in ways that their class doesn't tell."""
    norm = Norm(module, like.shape[-1])
    signs = torch.ones_like(like)
    signs[..., ::2] = -1
    plus, minus, shifted = (module.forward(each) for each in (signs, -signs, signs + 1))
    norm.centres = torch.allclose(plus, shifted, rtol=1e-3, atol=1e-3)
    if norm.weight is not None:
        if norm.weight.shape != (norm.width,):
            raise NotRotatableError(f"its {type(module).__name__} has no gain for each channel of the stream")
        norm.offset = round(float(((plus - minus) * signs / 2 - norm.weight).cpu().median()))
    return norm


def _place_idle_experts(trace: _Trace, matrices: Sequence[Target]) -> None:
    """An expert that got no token has the place of its siblings."""

    def family(target: Target) -> str:
        return re.sub(r"(experts\.\D*)\d+", r"\1", target.path)

    readers = {family(reader): norm for norm in trace.norms.values() for reader in norm.readers}
    writers = {family(sublayer.writer) for sublayer in trace.sublayers}
    for target in (each for each in matrices if each.path not in trace.seen):
        if family(target) in readers:
            readers[family(target)].readers.append(target)
        elif family(target) in writers:
            trace.sublayers.append(Sublayer(target, []))
        else:
            continue
        trace.seen[target.path] = target
