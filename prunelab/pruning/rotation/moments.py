"""What an error costs on each side of a layer, in any basis."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.core.distributed import Processes, Tensors
from prunelab.core.precision import Compute, linear
from prunelab.models.batches import real_tokens, without_padding
from prunelab.models.store import WeightStore
from prunelab.models.targets import Target
from prunelab.pruning.calibration.importance import OUTPUT_FLOOR, Importance
from prunelab.pruning.calibration.observation import gather, settled, trace
from prunelab.pruning.calibration.segments import Segment, count_segments, walk
from prunelab.pruning.calibration.statistics import InputStatistics, Statistic
from prunelab.pruning.journal import Journal
from prunelab.pruning.rotation.stream import Norm, Stream

_DAMPING = 0.1  # of the median diagonal entry


@dataclass(frozen=True, eq=False)
class Side:
    """The second moments M of a layer's inputs, or of the gradients at its outputs. It may be a batch of them.

    An error along an axis costs M's diagonal if nothing makes up for it, and 1 / diag(M⁻¹) if all other axes do. Half
    of those are pruned too, so the cost is taken to be the geometric mean.
    """

    moments: Tensor
    inverse: Tensor

    @classmethod
    def of(cls, moments: Tensor) -> "Side":
        diagonal = moments.diagonal().cpu()
        ridge = _DAMPING * diagonal.median() + 1e-5 * diagonal.max() + 1e-30
        damped = moments + ridge * torch.eye(len(moments), device=moments.device)
        return cls(damped, torch.linalg.inv(damped))

    def costs(self, rotation: Tensor | None = None) -> Tensor:
        if rotation is None:
            return (self.moments.diagonal(0, -2, -1) / self.inverse.diagonal(0, -2, -1)).sqrt()
        return (_rotated_diagonal(self.moments, rotation) / _rotated_diagonal(self.inverse, rotation)).sqrt()

    def blocks(self, members: Tensor) -> "Side":
        """For each row of (blocks, size) indices, the moments among those axes."""
        index = members[:, :, None], members[:, None]
        return Side(self.moments[index], self.inverse[index])

    def named(self, name: str) -> Tensors:
        return {f"{name} moments": self.moments, f"{name} inverse": self.inverse}

    @classmethod
    def among(cls, tensors: Tensors, name: str) -> "Side":
        return cls(tensors[f"{name} moments"], tensors[f"{name} inverse"])


def _rotated_diagonal(symmetric: Tensor, rotation: Tensor) -> Tensor:
    """diag(QᵀMQ). Its gradient is 2MQ, which spares the backward pass a product."""
    with torch.no_grad():
        symmetric = symmetric.to(rotation)
        product = linear(rotation.T, symmetric).T if symmetric.ndim == 2 else symmetric @ rotation
    diagonal = (rotation * product).sum(-2)
    return 2 * diagonal - diagonal.detach()


@dataclass(eq=False)
class Layer:
    """A reader or a writer that is to be pruned.

    Attributes:
        gain: What is folded into a reader's inputs. None for a writer.
        stream_side: A reader's inputs, or a writer's outputs.
        costs: For each axis of its other side.
        is_measured: Whether its harm is on the scale of the model's loss, and so compares with other layers'.
        bf16: Whether its trial rotations may be that rough. They only serve to choose.
    """

    target: Target
    gain: Tensor | None
    stream_side: Side
    costs: Tensor
    is_measured: bool
    bf16: bool = False

    def rotated(self, matrix: Tensor, rotation: Tensor) -> Tensor:
        """`matrix` is the weight, or a slice of it that spans the stream."""
        matrix = matrix.to(rotation)
        with torch.autocast(rotation.device.type, torch.bfloat16, enabled=self.bf16):
            product = rotation.T @ matrix if self.gain is None else (matrix * self.gain.to(matrix)) @ rotation
        return product.float()


@dataclass(eq=False)
class Moments:
    """Attributes:
    layers: By their paths.
    head_sides: For the layers on either side of the heads' values, the moments within each head.
    """

    layers: dict[str, Layer]
    head_sides: dict[str, Side]


def gather_moments(
    store: WeightStore,
    stream: Stream,
    targets: list[Target],
    head_axes: dict[str, Tensor],
    importance: Importance,
    batches: Sequence[Any],
    compute: Compute,
    journal: Journal,
    bar: Callable[..., Iterable[Segment]],
) -> Moments:
    """`head_axes` has, for some layers, the axes of each head on the side that isn't the stream."""
    keep = store.keeper() if store.by_blocks else lambda tensor: tensor.to(compute.device)
    norms = {reader.path: norm for norm in stream.norms for reader in norm.readers}
    measure = partial(_measure_block, norms, head_axes, importance, stream.width)
    with closing(walk(store, targets, batches, compute, follow_dense=False)) as segments:
        tracked = bar("block", segments, count_segments(store.network, targets))
        blocks = journal.results("moments", measure, tracked, keep)
    found = Moments({}, {})
    for tensors in blocks:
        sides: dict[Norm | Target, Side] = {}
        for target in (target for target in targets if f"{target.path} costs" in tensors):
            path, norm = target.path, norms.get(target.path)
            side = sides[norm or target] = sides.get(norm or target) or Side.among(tensors, f"{path} stream")
            costs, is_measured = tensors[f"{path} costs"].cpu(), bool(tensors[f"{path} is measured"])
            found.layers[path] = Layer(target, norm.gain if norm else None, side, costs, is_measured)
            if path in head_axes:
                found.head_sides[path] = Side.among(tensors, f"{path} heads")
    return found


def _measure_block(
    norms: dict[str, Norm], head_axes: dict[str, Tensor], importance: Importance, width: int, segment: Segment
) -> Tensors:
    """By each layer's path. A norm's side is under the first of its readers."""
    device = segment.compute.device
    readers = {target: norms[target.path] for target in segment.targets if target.path in norms}
    grams = _grams(segment, readers)
    measured = {target: _measured(importance, target, device) for target in segment.targets}
    costs = {target: _output_costs(importance, target, measured[target]) for target in readers}
    outputs = {}
    for target, moments in measured.items():
        if target in readers and target.path not in head_axes:
            continue
        if moments is not None and moments.ndim == 2:
            outputs[target] = moments
        elif target in readers:
            outputs[target] = costs[target].to(device).diag()
        else:
            block = importance.blocks.get(segment.module)
            outputs[target] = (torch.eye(width) if block is None or not block.any() else block).to(device)
    sides = _sides([*grams.values(), *outputs.values()], segment.compute.processes)
    at_inputs = dict(zip(grams, sides[: len(grams)], strict=True))
    at_outputs = dict(zip(outputs, sides[len(grams) :], strict=True))
    found: Tensors = {}
    for target, moments in measured.items():
        path = target.path
        if target in readers:
            side, other = at_inputs.pop(readers[target], None), at_outputs.get(target)
            is_measured = moments is not None
        else:
            side, other = at_outputs[target], at_inputs[target]
            is_measured, costs[target] = moments is not None and moments.ndim == 2, other.costs()
        found |= {f"{path} costs": costs[target], f"{path} is measured": torch.tensor(is_measured)}
        if side:
            found |= side.named(f"{path} stream")
        if other and path in head_axes:
            found |= other.blocks(head_axes[path]).named(f"{path} heads")
    return found


def _measured(importance: Importance, target: Target, device: torch.device) -> Tensor | None:
    moments = importance.outputs.get(target)
    return None if moments is None or not moments.any() else moments.to(device)


def _output_costs(importance: Importance, reader: Target, measured: Tensor | None) -> Tensor:
    energy = torch.ones(reader.parts()[0].shape[0]) if measured is None else importance.energy(reader)
    return energy + OUTPUT_FLOOR * energy.mean()


def _sides(moments: list[Tensor], processes: Processes) -> list[Side]:
    def inverted(matrix: Tensor) -> Tensors:
        return dict(vars(Side.of(matrix)))

    found = processes.divide([partial(inverted, each) for each in moments], [len(each) ** 3 for each in moments])
    return [
        Side(**{name: tensor.to(matrix.device) for name, tensor in fields.items()})
        for matrix, fields in zip(moments, found, strict=True)
    ]


def _grams(segment: Segment, readers: dict[Target, Norm]) -> dict[Norm | Target, Tensor]:
    """Of each writer's inputs, and of what each norm will give."""
    writers = [target for target in segment.targets if target not in readers]
    layout, device = trace(segment, writers), segment.compute.device
    seen = {norm: InputStatistics(norm.width, Statistic.INPUT_GRAM, device) for norm in readers.values()}
    real = [real_tokens(batch) for batch in segment.batches]
    calls = dict.fromkeys(seen, 0)

    def see(norm: Norm, module: nn.Module, args: Any) -> None:
        with segment.compute.full_precision():
            rows = norm.folded_output(args[0].float()).flatten(0, -2)
            seen[norm].add(without_padding(rows, real[calls[norm] % len(real)]))
        calls[norm] += 1

    with ExitStack() as hooks:
        for norm in seen:
            hooks.enter_context(norm.module.register_forward_pre_hook(partial(see, norm)))
        grams: dict[Norm | Target, Tensor] = {
            target: inputs.gram for target, inputs in gather(segment, layout, Statistic.INPUT_GRAM)
        }
    for inputs in seen.values():
        inputs.sum_over(segment.compute.processes)
    return grams | {norm: settled(norm.readers[0], inputs).gram for norm, inputs in seen.items()}
