"""Zero-shot suites, through lm-eval."""

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext, redirect_stdout
from copy import deepcopy
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from prunelab.compat.lm_eval import as_first_process, bars_replaced
from prunelab.core.distributed import Tensors
from prunelab.core.errors import InputError, first_line, nearest, required
from prunelab.core.precision import FastProducts
from prunelab.core.progress import PlainBar
from prunelab.models.modes import evaluating, method_replaced, without_cache
from prunelab.models.store import WeightStore
from prunelab.models.unchanged import left_unchanged
from prunelab.pruning.journal import Journal, as_tensors, from_tensors

_BATCH_SIZE = 8
_REQUESTS_AT_ONCE = 1024  # between two chances to save. lm-eval sorts them by length, so more means less padding
_BOOTSTRAP_ROUNDS = 1000  # for a perplexity's standard error; lm-eval's 100,000 can outlast the scoring


class Suite:
    def __init__(self, names: Sequence[str], folder: str | None, limit: int | None) -> None:
        self.names, self.folder, self.limit = list(names), folder and Path(folder).expanduser(), limit
        self.protocol: dict[str, dict[str, Any]] = {}  # each task's shots and version, once checked
        if self.folder and not self.folder.is_dir():
            raise InputError(f"evaluate.task_path is {folder}, but there is no such folder.")

    @cached_property
    def _manager(self) -> Any:
        """Listing lm-eval's own tasks takes seconds, so that is left out if none is asked for."""
        library = required("lm_eval.tasks", "evaluate.tasks", "tasks")
        manager = library.TaskManager(include_path=self.folder, include_defaults=not self.folder)
        if self.folder and not set(self.names) <= set(manager.all_tasks):
            manager = library.TaskManager(include_path=self.folder)
        unknown = [name for name in self.names if name not in manager.all_tasks]
        if unknown:
            raise InputError(
                f"evaluate.tasks has {unknown[0]}, which lm-eval doesn't know. "
                f"The nearest are: {nearest(unknown[0], manager.all_tasks)}."
            )
        return manager

    def check(self, network: Any, tokenizer: Any) -> None:
        """This also fetches each task's data."""
        if (
            not hasattr(network, "generate")
            or not hasattr(tokenizer, "get_vocab")
            or network.main_input_name != "input_ids"
        ):
            raise InputError(f"evaluate.tasks needs a language model with a tokenizer, not a {type(network).__name__}.")
        manager = self._manager
        try:
            tasks = manager.load(self.names)["tasks"]
        except Exception as error:  # a task file may raise anything
            raise InputError(f"evaluate.tasks can't be loaded: {first_line(error, 2)}") from error
        unsafe = [name for name, task in tasks.items() if getattr(task, "UNSAFE_CODE", False)]
        if unsafe:
            raise InputError(
                f"The task {unsafe[0]} runs code that the model writes. Run it with lm-eval, on the export."
            )
        self.protocol = {
            name: {"shots": task.config.num_fewshot or 0, "version": str(task.VERSION)} for name, task in tasks.items()
        }

    def score(self, store: WeightStore, tokenizer: Any, journal: Journal | None = None) -> dict[str, float]:
        """Under `tasks.<task>.<metric>`, with lm-eval's names. The journal's processes share the work."""
        from lm_eval import simple_evaluate
        from lm_eval.models.huggingface import HFLM

        os.environ.setdefault("DISABLE_MULTIPROC", "1")  # or its bootstrap would fork this process
        network = store.network
        with (
            left_unchanged(network),
            evaluating(network),
            store.whole(),
            without_cache(network),
            FastProducts(),
            redirect_stdout(sys.stderr),
            as_first_process(),
        ):
            # lm-eval ties the head to the embedding, whether or not the model came so. It also gives a tokenizer
            # that has no padding token one, which mustn't reach the export.
            with method_replaced("tie_weights", {network: lambda *_, **__: None}):
                model = HFLM(network, tokenizer=deepcopy(tokenizer), batch_size=_BATCH_SIZE)
            for name in ("loglikelihood", "loglikelihood_rolling", "generate_until"):
                vars(model)[name] = partial(_answered_together, getattr(model, name), (journal or Journal()).part(name))
            options = {"limit": self.limit, "bootstrap_iters": _BOOTSTRAP_ROUNDS, "log_samples": False}
            with nullcontext() if sys.stderr.isatty() else bars_replaced(PlainBar):
                results = simple_evaluate(model, tasks=self.names, task_manager=self._manager, **options)["results"]
        return {
            f"tasks.{task}.{key.removesuffix(',none')}": float(value)
            for task, figures in results.items()
            for key, value in figures.items()
            if "," in key and not isinstance(value, str)
        }


def _answered_together(answer: Callable[[Any], list[Any]], journal: Journal, requests: list[Any]) -> list[Any]:
    own, answers = journal.processes.share(requests), list[Any]()

    def restore(saved: Tensors) -> None:
        answers.extend(from_tensors(saved))

    starts = range(0, len(own), _REQUESTS_AT_ONCE)
    for start in journal.own().remaining("answers", starts, partial(as_tensors, answers), restore):
        answers.extend(answer(own[start : start + _REQUESTS_AT_ONCE]))
    return [each for share in journal.processes.gather(answers) for each in share]
