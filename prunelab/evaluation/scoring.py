"""Score a network on held-out batches."""

import warnings
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchmetrics import Metric

from prunelab.compat.torch import tree_map_only
from prunelab.core.distributed import ALONE, Processes, Tensors
from prunelab.core.errors import InputError, first_line
from prunelab.core.precision import FastProducts, ieee_products, is_out_of_memory
from prunelab.evaluation.by_blocks import Bar, in_groups, with_blocks_run_ahead
from prunelab.evaluation.causal_lm import CausalLM, check_causal
from prunelab.evaluation.metrics import BitsPerByte, WeightedMean
from prunelab.evaluation.supervised import find_labels, is_unlabelled
from prunelab.evaluation.task import Task
from prunelab.evaluation.window_losses import WindowLosses
from prunelab.models.batches import call, divisible, moved, sample_count, sliced
from prunelab.models.divergence import kl_divergence
from prunelab.models.modes import evaluating, without_cache
from prunelab.models.store import WeightStore
from prunelab.models.unchanged import left_unchanged
from prunelab.pruning.journal import Journal, as_tensors, from_tensors


class _Rows:
    """A network's outputs in parts of any size, since two networks may cut a batch differently."""

    def __init__(self, parts: Iterable[tuple[Tensor, Tensor]]) -> None:
        self._parts, self._held = iter(parts), torch.empty(0)

    def take(self, count: int) -> Tensor:
        while len(self._held) < count:
            outputs = next(self._parts)[0]
            self._held = torch.cat([self._held, outputs]) if len(self._held) else outputs
        taken, self._held = self._held[:count], self._held[count:]
        return taken


class Scorer:
    """Accumulates a task's loss and metrics, and the KL divergence from a dense network if given one."""

    def __init__(
        self,
        task: Task,
        device: torch.device,
        dense: nn.Module | None = None,
        processes: Processes = ALONE,
        keeps_windows: bool = False,
        token_bytes: Tensor | None = None,
    ) -> None:
        self.task = task
        self.processes = processes
        self.dense = None if task.holds_dense else dense
        means = device if device.type == "cuda" else "cpu"  # not every accelerator has float64
        self.loss = WeightedMean().to(means)
        self.divergence = WeightedMean().to(means)
        self.windows, self._keeps_windows = WindowLosses(), keeps_windows
        self.device = device
        self.sequence_metrics: dict[str, Metric] = {}
        self.metrics = {
            name: metric.to(means if isinstance(metric, WeightedMean) else device)
            for name, metric in task.metrics().items()
        }
        self.bits = BitsPerByte(token_bytes).to(means) if token_bytes is not None and type(task) is CausalLM else None

    def update(self, network: nn.Module, batch: Any) -> None:
        dense_rows = None if self.dense is None else _Rows(self.task.predict_in_parts(self.dense, batch))
        token_losses = []
        with without_cache(network), FastProducts():
            for outputs, labels in self.task.predict_in_parts(network, batch):
                if not len(labels):
                    continue
                if type(self.task) is CausalLM:  # a subclass may have another loss
                    token_losses.append(functional.cross_entropy(outputs.float(), labels, reduction="none"))
                    loss = token_losses[-1].mean()
                else:
                    loss = self.task.loss(outputs, labels)
                self.loss.update(loss, len(labels))
                if self.bits is not None:
                    self.bits.update(loss, labels)
                for metric in self.metrics.values():
                    metric.update(*((loss, len(labels)) if isinstance(metric, WeightedMean) else (outputs, labels)))
                if dense_rows is not None:
                    self.divergence.update(kl_divergence(outputs, dense_rows.take(len(outputs))), len(labels))
        if self._keeps_windows and token_losses:
            self.windows.add_batch(batch, token_losses)
        if self.prepare(network):
            with FastProducts():
                found, wanted = self.task.sequences_from(network, batch, outputs, labels)
            for metric in self.sequence_metrics.values():
                metric.update(found, wanted)

    def prepare(self, network: nn.Module) -> dict[str, Metric]:
        """A process that gets no batch must still have every metric, to sum with the others."""
        if not self.sequence_metrics:
            self.sequence_metrics = {
                name: each.to(self.device) for name, each in self.task.sequence_metrics(network).items()
            }
        return self.sequence_metrics

    def state(self) -> Tensors:
        sums = {name: metric.metric_state for name, metric in self._every_metric().items()}
        return as_tensors({"sums": sums, "windows": dict(self.windows)})

    def restore(self, state: Tensors) -> None:
        saved = from_tensors(state)
        self.windows.update(saved["windows"])
        for name, metric in self._every_metric().items():
            for key, value in saved["sums"][name].items():
                setattr(metric, key, tree_map_only(Tensor, partial(Tensor.to, device=metric.device), value))

    def _every_metric(self) -> dict[str, Metric]:
        bits = {} if self.bits is None else {"bits_per_byte": self.bits}
        divergence = {"kl_divergence": self.divergence} if self.dense else {}
        return {"loss": self.loss, **self.sequence_metrics, **self.metrics, **bits, **divergence}

    @property
    def can_resume(self) -> bool:
        """A metric of the user's may keep its sums elsewhere, as in the metrics that it is made of."""
        return all(metric.metric_state and not any(metric.children()) for metric in self._every_metric().values())

    def compute(self) -> dict[str, float]:
        """The figures, and under `count` how many tokens or examples they are over."""
        count = int(self.processes.sum(self.loss.count.clone()))
        if not count:
            raise InputError("The held-out data has nothing to score.")
        metrics = self._every_metric()
        with warnings.catch_warnings():  # a process may have had no batch; torchmetrics sums over them all
            warnings.filterwarnings("ignore", ".*was called before the ``update`` method")
            values = {name: torch.as_tensor(metric.compute()) for name, metric in metrics.items()}
        return {name: float(value) for name, value in values.items() if value.numel()} | {"count": count}


def check_fit(store: WeightStore, task: Task | None, batch: Any) -> None:
    """Refuse data that the network or its task can't take."""
    network = store.network
    try:
        if task is not None:
            task.sequence_metrics(network)  # which may need a package
        with left_unchanged(network), evaluating(network), store.whole(), without_cache(network), FastProducts():
            batch = moved(batch, store.device)
            if task is None or is_unlabelled(find_labels(batch)):
                call(network, batch)
            else:
                task.loss(*task.predict(network, batch))
            if type(task) is CausalLM:
                check_causal(network, batch)
    except InputError:
        raise
    except (RuntimeError, ValueError, LookupError, TypeError) as error:
        if is_out_of_memory(error):
            raise
        with_task = f", with the task {type(task).__name__}," if task else ""
        raise InputError(
            f"{type(network).__name__}{with_task} can't take the data's batches: "
            f"{first_line(error)} Check that model.network, model.task and data go together."
        ) from error


def score(
    store: WeightStore,
    task: Task,
    batches: Iterable[Any],
    dense: nn.Module | None = None,
    processes: Processes = ALONE,
    bar: Bar = lambda unit, items, **_: items,
    windows: WindowLosses | None = None,
    journal: Journal | None = None,
    token_bytes: Tensor | None = None,
) -> dict[str, float]:
    """Evaluate in the precision of the weights, whatever the Trainer's. The network is left as it was.

    `windows` gets a language model's loss on each window. `journal` is for these weights and batches alone.
    """
    scorer = Scorer(task, store.device, dense, processes, windows is not None, token_bytes)
    scorer.prepare(store.network)
    own = batches if processes.count == 1 else _own_samples(batches, processes)
    journal = journal.own() if journal and scorer.can_resume else Journal()
    remaining = partial(journal.remaining, state=scorer.state, restore=scorer.restore)
    placed = (
        with_blocks_run_ahead(store, task, remaining("groups", in_groups(own)), bar)
        if store.by_blocks
        else _with_whole_network(store, remaining("batches", bar("batch", own)))
    )
    with (
        left_unchanged(store.network),
        ieee_products(),
        evaluating(store.network),
        replace(store, network=dense or nn.Identity()).whole(),
        closing(placed),
    ):
        for batch in placed:
            scorer.update(store.network, batch)
    if windows is not None:
        for share in processes.gather(scorer.windows):
            for window, (loss, tokens) in share.items():
                windows.add(window, loss, tokens)
    return scorer.compute()


def _own_samples(batches: Iterable[Any], processes: Processes) -> Iterator[Any]:
    """A stretch of each batch. The processes take turns at the longer ones, and at batches that can't be divided."""
    for number, batch in enumerate(batches):
        turn = replace(processes, index=(processes.index + number) % processes.count)
        own = turn.share(range(sample_count(batch) if divisible(batch) else 1))
        if own:
            yield sliced(batch, own[0], own[-1] + 1) if divisible(batch) else batch


def _with_whole_network(store: WeightStore, batches: Iterable[Any]) -> Generator[Any, None, None]:
    with store.whole():
        yield from (moved(batch, store.device) for batch in batches)
