"""A transformer's MLP neurons, in plain MLPs and inside routed experts."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from prunelab.models.blueprint import ConfigChanges
from prunelab.models.kinds.bare import Experts, expert_count
from prunelab.models.modes import method_replaced, substituted
from prunelab.models.slicing import resize
from prunelab.models.targets import Target
from prunelab.pruning.shrinking.base import Kept
from prunelab.pruning.shrinking.units import EXPERT_MULTIPLE, Transformer, UnavailableError
from prunelab.pruning.shrinking.width import Feeder, Width, reads

_WIDTH_KEYS = ["intermediate_size", "hidden_dim", "n_inner", "d_ff", "d_inner", "ffn_dim", "ffn_hidden_size", "mlp_dim"]
_WIDTH_KEYS += ["encoder_ffn_dim", "decoder_ffn_dim", "intermediate_size_mlp", "prefix_dense_intermediate_size"]
_WIDTH_KEYS += [f"{kind}_intermediate_size" for kind in ("moe", "shared", "shared_expert", "moe_shared_expert")]
_RATIO_KEYS = ["mlp_ratio", "mlp_ratios", "expansion_ratio", "ffn_multiplier"]
_DERIVED_STEPS = 32
_LARGEST_STEP = 384  # a multiple of whatever a pattern or a grid needs a width to be divisible by


class _Narrowed(NamedTuple):
    """A config's changes, and the width that each reader then has."""

    changes: ConfigChanges
    widths: dict[str, int]


class Neurons(Width):
    """`size` is the width that holds the most weights. MLPs of other widths lose the same share."""

    name = "neurons"

    def __init__(self, model: Transformer, places: Collection[str] | None = None) -> None:
        """`places` limits it to the settings whose readers are named there."""
        super().__init__(model)
        self.axes, self.readers, self._key_of = {}, [], dict[str, str]()
        for key in (key for key in _WIDTH_KEYS + _RATIO_KEYS if model.has_setting(key)):
            found = model.blueprint.axes(model.changed_setting(key, lambda _: 1))
            axes = {name: each[0] for name, each in found.items() if name not in self.axes}
            readers = list(filter(None, (self._reader(name, axis) for name, axis in axes.items())))
            holders = {reader.module for reader in readers if reader.routed}
            if places is not None and not all(reader.name in places for reader in readers):
                continue
            if readers and all(model.tensor(name).ndim <= 2 or model.owner(name) in holders for name in axes):
                self.axes, self.readers = self.axes | axes, self.readers + readers
                self._key_of |= {reader.name: key for reader in readers}
        if not self.readers:
            raise UnavailableError(f"no setting of a {model.config.model_type} config sets the width of its MLPs")
        self._dense, self._settings = self.counts(), {key: model.setting(key) for key in self._key_of.values()}
        weights = Counter[int]()
        for reader in self.readers:
            weights[self._dense[reader.name]] += reader.size
        self.size = weights.most_common(1)[0][0]
        routed = (self._dense[reader.name] for reader in self.readers if reader.routed)
        self._step = math.gcd(EXPERT_MULTIPLE, self.size, *routed) if any(each.routed for each in self.readers) else 1
        self._main = next(reader for reader in self.readers if self._dense[reader.name] == self.size)
        self._reader_of = {name: self._nearest_reader(name) for name in self.axes}
        self.feeders = {reader: [] for reader in self.readers}
        for name, reader in self._reader_of.items():
            if model.tensor(name) is not reader.weight:
                # A fused layer has all the neurons for the gate, and then all of them again.
                weight, axis, count = model.tensor(name), self.axes[name], self._dense[reader.name]
                rows = torch.arange(0, weight.shape[axis], count) + torch.arange(count)[:, None]
                self.feeders[reader].append(Feeder(weight, axis, rows))

    def _reader(self, name: str, axis: int) -> Target | None:
        owner, attribute = self.model.owner(name), name.rpartition(".")[2]
        if reads(self.model, name, axis):
            return self.model.target(owner)
        if self.model.tensor(name).ndim != 3 or not expert_count(owner, attribute):
            return None
        experts = Experts.of(f"{self.model.names[owner]}.{attribute}", owner)
        return experts if experts.axis_is_known and axis == _input_axis(experts) else None

    def _nearest_reader(self, name: str) -> Target:
        path = self.model.names[self.model.owner(name)].split(".")
        return max(self.readers, key=lambda reader: _shared_start(path, reader.name.split(".")))

    def on(self, model: Transformer) -> Self:
        twin = super().on(model)
        vars(twin).update(_derived=self._derived)  # it takes builds of the model
        return twin

    def changes(self, size: int) -> ConfigChanges:
        return self._narrowed(size).changes

    def staying(self, reader: Target, size: int) -> int:
        return self._derived[size].widths[reader.name] if self._derived else self._scaled_width(reader, size)

    def shares(self, size: int) -> dict[str, float]:
        widths = self._narrowed(size).widths
        return {name: widths[reader.name] / self._dense[reader.name] for name, reader in self._reader_of.items()}

    def sizes(self) -> list[int]:
        if self._derived:
            return list(self._derived)
        return [size for size in super().sizes() if size == self.size or size % self._step == 0]

    def fast_sizes(self, multiple: int) -> list[int]:
        if self._derived:
            return [size for size in self._derived if size == self.size or size % multiple == 0]
        return self._multiples(multiple)

    def nearest(self, wanted: float) -> int:
        return (
            super().nearest(wanted)
            if self._derived or self._step > 1
            else max(1, self.size - round(self.size - wanted))
        )

    def _narrowed(self, size: int) -> _Narrowed:
        return self._derived[size] if self._derived else self._in_proportion(size)

    def _in_proportion(self, size: int) -> _Narrowed:
        changes: dict[str, Any] = {}
        for key, name in {key: name for name, key in self._key_of.items()}.items():
            unset = self._dense[name]  # GPT-2 leaves it out
            changes = self.model.changed_setting(key, partial(self._scaled, size=size, unset=unset), changes)
        return _Narrowed(changes, {reader.name: self._scaled_width(reader, size) for reader in self.readers})

    def _scaled_width(self, reader: Target, size: int) -> int:
        """A reader may be several times as wide as its setting says, as shared experts are."""
        width = self._dense[reader.name]
        setting = self._settings[self._key_of[reader.name]]
        base = setting if isinstance(setting, int) and width % setting == 0 else width
        return self._scaled(base, size) * width // base

    def _scaled(self, width: int | None, size: int, unset: int = 0) -> int:
        width = width or unset
        if width == self.size:
            return size
        step = math.gcd(width, size, _LARGEST_STEP)
        return step * max(1, round(width * size / self.size / step))

    @cached_property
    def _derived(self) -> dict[int, _Narrowed]:
        """Where the config doesn't give the widths outright, what comes of some smaller settings. Else empty."""
        keys = list(self._settings)
        probe = self._in_proportion(max(1, self.size * 3 // 4))
        if set(keys).isdisjoint(_RATIO_KEYS) and self._built_widths(probe.changes) in (probe.widths, None):
            return {}
        found = {self.size: _Narrowed({}, self._dense)}
        for steps in range(_DERIVED_STEPS - 1, 0, -1):
            changes: dict[str, Any] = {}
            for key in keys:
                changes = self.model.changed_setting(key, partial(_part_of, steps / _DERIVED_STEPS), changes)
            widths = self._built_widths(changes)
            if widths and all(0 < widths[name] <= width for name, width in self._dense.items()):
                found.setdefault(widths[self._main.name], _Narrowed(changes, widths))
        return found

    def _built_widths(self, changes: ConfigChanges) -> dict[str, int] | None:
        built = self.model.blueprint.built(changes)
        if built is None:
            return None
        own = {name: reader for name, reader in self._reader_of.items() if self.model.tensor(name) is reader.weight}
        return {reader.name: built.get_parameter(name).shape[self.axes[name]] for name, reader in own.items()}

    def count_in(self, reader: Target) -> int:
        """An expert's are read from the tensor, since other experts may have gone from it."""
        return reader.weight.shape[_input_axis(reader)] if reader.routed else super().count_in(reader)

    def weight_squares(self, reader: Target) -> Tensor:
        if not reader.routed:
            return super().weight_squares(reader)
        every = torch.arange(self.count_in(reader)).expand(len(reader.parts()), -1)
        total = torch.zeros(every.shape)
        for weight, axis in self._experts_tensors(reader):
            if weight.ndim == 3:
                squares = weight.detach().float().square().sum(3 - axis).cpu()
                places = _places(reader, every, weight.shape[axis])
                total += squares.gather(1, places.flatten(1)).view(places.shape).sum(_copies_axis(reader))
        return total

    @contextmanager
    def silenced(self, kept: Kept) -> Iterator[None]:
        routed = (reader for reader in self.readers if reader.routed)
        forwards = {each.module: partial(_run_without, each, kept[each.name], each.module.forward) for each in routed}
        with super().silenced(kept), method_replaced("forward", forwards):
            yield

    def cut(self, kept: Kept) -> None:
        changes = self.changes(len(kept[self._main.name]) // len(self._main.parts()))
        super().cut(kept)
        for reader in (reader for reader in self.readers if reader.routed):
            units = torch.tensor(kept[reader.name]).view(len(reader.parts()), -1)
            for weight, axis in self._experts_tensors(reader):
                places = _places(reader, units, weight.shape[axis]).flatten(1).to(weight.device)
                each_expert = zip(weight.detach(), places, strict=True)
                resize(weight, torch.stack([matrix.index_select(axis - 1, own) for matrix, own in each_expert]))
        self.model.blueprint.adopt(changes)

    def _experts_tensors(self, reader: Target) -> list[tuple[Tensor, int]]:
        return [*((weight, axis) for weight, axis, _ in self.feeders[reader]), (reader.weight, _input_axis(reader))]


def _input_axis(experts: Any) -> int:
    return 1 if experts.transposed else 2


def _places(reader: Target, units: Tensor, length: int) -> Tensor:
    """Where each expert's units lie along an axis of that length, which may have them for the gate too."""
    count = reader.shape[1]
    copies = torch.arange(length // count)
    if _copies_axis(reader) == 1:
        return copies[:, None] * count + units[:, None]
    return units[..., None] * len(copies) + copies


def _copies_axis(reader: Target) -> int:
    """1 if all the gates come first, and 2 if each is next to its neuron."""
    return 1 if getattr(reader.module, "is_concatenated", True) else 2


def _run_without(reader: Target, kept: list[int], forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    units = torch.tensor(kept).view(len(reader.parts()), -1)
    stays = torch.zeros(len(units), reader.shape[1]).scatter_(1, units, 1).unsqueeze(3 - _input_axis(reader))
    with substituted({reader.weight: reader.weight.detach() * stays.to(reader.weight)}):
        return forward(*args, **kwargs)


def _part_of(share: float, value: float | None) -> float | None:
    """A whole number if it comes out as one, since a config may take nothing else."""
    if value is None:
        return None
    return int(share * value) if (share * value).is_integer() else share * value


def _shared_start(first: list[str], second: list[str]) -> int:
    return next(
        (index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other), len(first)
    )
