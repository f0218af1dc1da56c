"""How much the network's predictions depend on each layer's outputs: a Fisher estimate that needs no labels."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.compat.torch import is_view, tree_map_only
from prunelab.core.distributed import Tensors
from prunelab.core.notes import note
from prunelab.core.precision import Compute, columns_of, is_out_of_memory, wide_product
from prunelab.models.batches import call, first_tensor, moved, prediction, real_tokens, without_padding
from prunelab.models.blocks import find_blocks
from prunelab.models.divergence import gives_logits
from prunelab.models.modes import device_of, differentiating
from prunelab.models.sampling import draw
from prunelab.models.store import WeightStore
from prunelab.models.targets import Target
from prunelab.pruning.journal import Journal

OUTPUT_FLOOR = 0.3  # added to each output's importance, as a share of the mean: a rare feature may not have fired
_CORRELATION_TRUST = 0.9
_EVENING_FLOOR = 0.1
_SO_FAR = "importance-so-far"


@dataclass
class Importance:
    """Second moments of the gradient of log p(y), with y drawn from the network's own prediction.

    Attributes:
        outputs: For each target that ran, the moments at its outputs: (outputs, outputs), or only their diagonal.
        blocks: For each block, the moments at its output.
    """

    outputs: dict[Target, Tensor] = field(default_factory=dict)
    blocks: dict[nn.Module, Tensor] = field(default_factory=dict)

    def energy(self, target: Target) -> Tensor:
        """The sum of squared gradients at each of a target's outputs: (outputs,)."""
        moments = self.outputs[target]
        return moments if moments.ndim == 1 else moments.diagonal()

    def of_layer(self, target: Target) -> Tensor | None:
        """G such that an output error e does the harm eᵀGe, or G's diagonal. None if nothing was measured."""
        return _damped(self.outputs.get(target), target.weight.device)

    def of_block(self, block: nn.Module | None, device: torch.device) -> Tensor | None:
        return None if block is None else _damped(self.blocks.get(block), device)


def keeps_correlations(shape: tuple[int, int]) -> bool:
    """A widening layer feeds an elementwise activation, so its outputs hardly correlate; not so fused q, k and v."""
    outputs, inputs = shape
    return outputs <= inputs or outputs == 3 * inputs


def _damped(moments: Tensor | None, device: torch.device) -> Tensor | None:
    if moments is None or not moments.any():
        return None
    if moments.ndim == 1:
        return moments.to(device) / moments.mean() + OUTPUT_FLOOR
    moments = moments.to(device) / moments.diagonal().mean()
    return torch.diagonal_scatter(moments * _CORRELATION_TRUST, moments.diagonal() + OUTPUT_FLOOR)


def measure_importance(
    store: WeightStore, targets: list[Target], batches: Iterable[Any], compute: Compute, journal: Journal | None = None
) -> Importance:
    """One forward and one backward pass over the batches of all processes, unless the journal has the result.

    With no targets, only the blocks are measured.
    """
    journal = journal or Journal()

    def measure() -> Tensors:
        return compute.processes.sum_each(_measure_where_it_fits(store, targets, batches, compute, journal.own()))

    named = journal.once("importance", measure, store.spiller() if store.on_disk else Tensor.clone)
    journal.own().forget(_SO_FAR)
    return Importance(
        {target: named[target.path] for target in targets if target.path in named},
        {block: named[key] for block, key in _block_keys(store.network).items() if key in named},
    )


def _block_keys(network: nn.Module) -> dict[nn.Module, str]:
    return {block: str(index) for index, block in enumerate(find_blocks(network))}


def _measure_where_it_fits(
    store: WeightStore, targets: list[Target], batches: Iterable[Any], compute: Compute, journal: Journal
) -> Tensors:
    if any(weight.dtype == torch.float16 for weight in store.network.parameters()):
        compute = replace(compute, bf16=False)  # autocast can't mix the two
    try:
        return _measure(store, targets, batches, compute, journal)
    except RuntimeError as error:
        if compute.device.type == "cpu" or store.by_blocks or not is_out_of_memory(error):
            raise
    note("The model didn't fit on the device while measuring importance, so its blocks were loaded one at a time")
    return _measure(replace(store, offload="cpu"), targets, batches, compute, journal)


def _measure(
    store: WeightStore, targets: list[Target], batches: Iterable[Any], compute: Compute, journal: Journal
) -> Tensors:
    """By each target's path, and each block's number."""
    sums: Tensors = {}
    network, home, spill = store.network, "cpu" if store.by_blocks else compute.device, store.spiller()
    blocks, generator = _block_keys(network), torch.Generator().manual_seed(compute.processes.index)
    # No weight needs a gradient, but every layer's output does.
    anchor = torch.zeros((), device=compute.device, requires_grad=True)
    real: list[Tensor] = []

    def add(key: str, moments: Tensor) -> None:
        sums[key] = sums[key].add_(moments.to(home)) if key in sums else spill(moments.to(home))

    def restore(saved: Tensors) -> None:
        generator.set_state(saved.pop("generator").clone())
        for key, moments in saved.items():
            add(key, moments.clone())

    def add_layer(target: Target, gradient: Tensor) -> None:
        rows = without_padding(target.output_rows(gradient), real)
        add(target.path, _moments(rows, keeps_correlations(target.shape), compute.bf16))

    def add_block(block: nn.Module, gradient: Tensor) -> None:
        if gradient.ndim <= 3:  # a feature map has no one feature axis to weigh
            add(blocks[block], _moments(without_padding(gradient.flatten(0, -2), real), True, compute.bf16))

    def watch_layer(target: Target, module: nn.Module, args: Any, output: Tensor) -> Tensor:
        output = output if output.requires_grad else output + anchor
        output.register_hook(partial(add_layer, target))
        return output.clone() if is_view(output) else output  # writing to a view would drop its hook

    def begin_graph(block: nn.Module, args: Any, output: Any) -> Any:
        return tree_map_only(Tensor, lambda each: each + anchor if each.is_floating_point() else each, output)

    def watch_block(block: nn.Module, args: Any, output: Any) -> None:
        hidden = first_tensor(output)
        if hidden.requires_grad:
            hidden.register_hook(partial(add_block, block))

    has_room = store.device.type == "cpu" == device_of(network).type and not store.by_blocks
    with (
        store.whole(recomputed_in=None if has_room else compute.forward),
        differentiating(network, []),
        ExitStack() as hooks,
    ):
        for target in targets:
            if target.observable:
                hooks.enter_context(target.module.register_forward_hook(partial(watch_layer, target)))
        for block in blocks:
            if not targets:
                hooks.enter_context(block.register_forward_hook(begin_graph))
            hooks.enter_context(block.register_forward_hook(watch_block))
        for batch in journal.remaining(_SO_FAR, batches, lambda: sums | {"generator": generator.get_state()}, restore):
            real = real_tokens(batch)
            with compute.forward():
                output = call(network, moved(batch, compute.device))
            predicted = without_padding(torch.atleast_2d(prediction(output)).flatten(0, -2), real)
            if predicted.requires_grad:
                predicted.backward(_sampled_gradient(predicted.detach(), gives_logits(output), generator))
    return {key: moments.cpu() for key, moments in sums.items()}


def _sampled_gradient(predicted: Tensor, logits: bool, generator: torch.Generator) -> Tensor:
    """The loss's gradient for a label drawn from the prediction: categorical for logits, else Gaussian."""
    if not logits:
        return torch.randn(predicted.shape, generator=generator).to(predicted)
    probabilities = predicted.softmax(-1, dtype=torch.float32)
    labels = draw(probabilities, generator)
    return probabilities.scatter_add_(1, labels, -torch.ones_like(labels, dtype=torch.float32)).to(predicted.dtype)


def _moments(rows: Tensor, whole: bool, bf16: bool) -> Tensor:
    """rowsᵀ·rows or its diagonal. A few tokens have huge gradients, so sizes are evened out halfway, sum kept."""
    energy = torch.linalg.vector_norm(rows.float(), dim=1).square()
    shares = (energy + _EVENING_FLOOR * energy.mean()).clamp(min=1e-30).rsqrt()
    shares *= energy.sum() / (energy @ shares).clamp(min=1e-30)
    if not whole:
        return shares @ rows.float().square()
    columns = columns_of(rows) * shares.sqrt()
    return wide_product(columns, columns, bf16)
