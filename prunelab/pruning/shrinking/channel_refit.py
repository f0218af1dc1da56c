"""Fit a network that has lost channels to the dense one, a layer at a time, in the order in which they run."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.core.notes import note
from prunelab.core.precision import cholesky_solve, columns_of, wide_product
from prunelab.models.batches import call, first_tensor, joined, moved, sample_count
from prunelab.models.targets import Target
from prunelab.pruning.calibration.damping import cholesky, damped_correlation, enough_damping
from prunelab.pruning.calibration.statistics import InputStatistics, Statistic
from prunelab.pruning.shrinking.base import ShrinkingContext
from prunelab.pruning.shrinking.least_squares import DAMPING
from prunelab.pruning.shrinking.row_samples import in_small_batches, some_rows

_ROWS_CHECKED, _TOLERANCE = 256, 0.05  # which bf16 stays within
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class ChannelRefit:
    """The smaller network runs once, on all the samples together, and each layer is fitted as that reaches it.

    Args:
        dense: The network as it was. The context has the smaller one.
        kept: By the name of each layer or norm that has lost outputs, those that it has kept.
        layers: The names of the linear and convolution layers that may change.
    """

    def __init__(
        self, dense: nn.Module, kept: Mapping[str, list[int]], layers: Collection[str], context: ShrinkingContext
    ) -> None:
        self._store, self._dense, self._kept = context.store, dense, kept
        modules = dict(context.store.network.named_modules())
        self._layers = {name: Target(f"{name}.weight", modules[name]) for name in layers}
        self._norms: dict[str, Any] = {
            name: each for name, each in modules.items() if isinstance(each, _BATCH_NORMS) and each.track_running_stats
        }
        shared = context.shared(list(self._layers.values()))
        self._compute = shared.compute_for(list(self._layers.values()))
        self._whole, self._batches = joined(in_small_batches(shared.batches))
        self._skipped: set[str] = set()
        self._wanted: dict[str, list[Tensor]] = defaultdict(list)  # for each batch, a layer's rows or a norm's sums

    def run(self) -> None:
        with replace(self._store, network=self._dense).whole():
            self._record_dense()
        # What runs twice in a pass can't be fitted to one of its uses.
        once = [name for name, recorded in self._wanted.items() if len(recorded) == len(self._batches)]
        with self._store.whole(changes=True), ExitStack() as hooks:
            for name in (name for name in once if name not in self._skipped):
                module = self._store.network.get_submodule(name)
                hooks.enter_context(module.register_forward_pre_hook(partial(self._fit, name), with_kwargs=True))
            with self._compute.forward():
                call(self._store.network, moved(self._whole, self._compute.device))

    def _record_dense(self) -> None:
        def see_layer(name: str, module: nn.Module, args: Any, output: Tensor) -> None:
            twin = Target(f"{name}.weight", module)
            rows = twin.output_rows(output)
            if not self._wanted[name] and not (args and _is_plain_product(twin, args[0], rows)):
                note("Layers that pad their inputs or change their weights as they run weren't refitted", name)
                self._skipped.add(name)
            rows = some_rows(rows, self._layers[name], len(self._wanted[name]), len(self._batches))
            self._wanted[name].append(rows[:, self._kept.get(name, slice(None))].to("cpu", copy=True))

        def see_norm(name: str, module: nn.Module, args: Any) -> None:
            self._wanted[name].append(_sums(args[0])[:, self._kept.get(name, slice(None))])

        with ExitStack() as hooks:
            for name in self._layers:
                hooks.enter_context(self._dense.get_submodule(name).register_forward_hook(partial(see_layer, name)))
            for name in self._norms:
                hooks.enter_context(self._dense.get_submodule(name).register_forward_pre_hook(partial(see_norm, name)))
            for batch in self._batches:
                with self._compute.forward():
                    call(self._dense, moved(batch, self._compute.device))

    def _fit(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        given, counts = first_tensor((args, kwargs)), [sample_count(batch) for batch in self._batches]
        if len(given) % sum(counts):  # it doesn't see the samples one after another
            return
        parts = given.split([count * len(given) // sum(counts) for count in counts])
        with self._compute.full_precision():
            (self._fit_norm if name in self._norms else self._fit_layer)(name, parts, self._wanted.pop(name))

    def _fit_layer(self, name: str, parts: tuple[Tensor, ...], wanted: list[Tensor]) -> None:
        """Least squares for the dense layer's outputs, from this one's inputs. The ridge pulls to its own weights."""
        layer, processes = self._layers[name], self._compute.processes
        matrix, bias = layer.matrix().float(), getattr(layer.module, "bias", None)
        inputs = InputStatistics(layer.shape[1], Statistic.INPUT_GRAM, matrix.device)
        cross, input_sum, output_sum = (
            torch.zeros_like(matrix),
            torch.zeros_like(matrix[0]),
            torch.zeros_like(matrix[:, 0]),
        )
        for batch, (part, outputs) in enumerate(zip(parts, wanted, strict=True)):
            rows = some_rows(layer.input_rows(part), layer, batch, len(parts)).to(outputs.dtype)
            outputs = outputs.to(rows.device, torch.float32) - (0 if bias is None else bias)
            inputs.add(rows)
            cross += wide_product(columns_of(outputs), columns_of(rows), bf16=False)
            input_sum += rows.sum(0, dtype=torch.float32)
            output_sum += outputs.sum(0)
        inputs.sum_over(processes)
        for sums in (cross, input_sum, output_sum):
            processes.sum(sums)
        if not inputs.gram.any():
            return

        cross -= wide_product(matrix, inputs.gram, bf16=False)  # now of the errors
        correlation, scale = damped_correlation(inputs, enough_damping(inputs, DAMPING))
        change = cholesky_solve((cross / scale).T, cholesky(inputs, correlation)).T / scale
        if not matrix.all():  # earlier zeros stay zero, and what is left of the change goes only as far as it helps
            change *= matrix != 0
            share = (change * cross).sum(1) / (change @ inputs.gram * change).sum(1)
            change *= share.nan_to_num(0).clamp(0, 1)[:, None]
        inputs.report(name)
        fitted = matrix + change
        layer.assign(fitted)
        if bias is not None:
            bias.detach().add_(((output_sum - fitted @ input_sum) / inputs.count).to(bias.dtype))

    def _fit_norm(self, name: str, parts: tuple[Tensor, ...], dense_sums: list[Tensor]) -> None:
        """Statistics under which its outputs have the dense one's mean and variance on the calibration data.

        Taking that data's own statistics would also carry in how it differs from what the network was trained on.
        """
        norm = self._norms[name]
        mean, variance = self._moments([_sums(part) for part in parts])
        dense_mean, dense_variance = self._moments(dense_sums)
        ratio = (variance + norm.eps) / (dense_variance + norm.eps)
        norm.running_mean.copy_(mean + (norm.running_mean.cpu() - dense_mean) * ratio.sqrt())
        norm.running_var.copy_(((norm.running_var.cpu() + norm.eps) * ratio - norm.eps).clamp(min=0))

    def _moments(self, sums: list[Tensor]) -> tuple[Tensor, Tensor]:
        count, total, squares = self._compute.processes.sum(torch.stack(sums).sum(0))
        return total / count, (squares / count - (total / count) ** 2).clamp(min=0)


def _is_plain_product(layer: Target, inputs: Tensor, outputs: Tensor) -> bool:
    rows, bias = layer.input_rows(inputs), getattr(layer.module, "bias", None)
    if len(rows) != len(outputs):
        return False
    step = max(1, len(rows) // _ROWS_CHECKED)
    expected = rows[::step].float() @ layer.matrix().float().T + (0 if bias is None else bias)
    return bool((expected - outputs[::step]).norm() <= _TOLERANCE * expected.norm())


def _sums(inputs: Tensor) -> Tensor:
    """For each channel, how many values it has, their sum, and the sum of their squares: (3, channels)."""
    others = [0, *range(2, inputs.ndim)]
    variance, mean = (each.cpu().double() for each in torch.var_mean(inputs.float(), others, correction=0))
    return inputs[:, 0].numel() * torch.stack([torch.ones_like(mean), mean, variance + mean**2])
