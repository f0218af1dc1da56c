"""The `evaluate` section: what is scored, and on which batches."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sized
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import nn
from torch.utils.data import DistributedSampler

from prunelab.compat.lightning import isolate_rng
from prunelab.core.errors import InputError, check_at_least
from prunelab.core.notes import note
from prunelab.core.progress import progress_bar
from prunelab.core.secrets import redacted
from prunelab.data.contents import contents_of
from prunelab.data.hub import Split
from prunelab.data.protocol import RunProtocol
from prunelab.data.splits import FURTHER
from prunelab.evaluation.continuations import OPENINGS
from prunelab.evaluation.scoring import score
from prunelab.evaluation.window_losses import WindowLosses
from prunelab.evaluation.zero_shot import Suite
from prunelab.models.batches import first_samples
from prunelab.models.pieces import token_bytes
from prunelab.pruning.journal import Journal
from prunelab.runs.result import DATASETS, Figures
from prunelab.training.data_parallel import processes_of
from prunelab.training.loaders import sampled, transferred
from prunelab.training.logging import shows_progress
from prunelab.training.module import PrunableModule

_LOADERS = {"test": "test_dataloader", "validation": "val_dataloader"}


@dataclass(eq=False)
class Evaluation:
    """Score the test split at the start and after each stage, and the validation split at the end.

    Args:
        enabled: Whether to score anything, during fine-tuning included.
        max_samples: Score only the first windows of a text, or a fixed sample of all of a split's examples.
        stride: Tokens between the starts of windows. By default they don't overlap.
        kl_divergence: Also report KL(dense ‖ pruned), for which a copy of the dense model is kept and run.
        datasets: Further test sets by name, such as {c4: c4/test.jsonl.gz}. Each takes what data.test takes.
        tasks: Zero-shot tasks to score each model on too, by lm-eval's names, such as [lambada_openai, piqa].
        task_path: A folder of lm-eval task files of your own.
        task_samples: Score only the first examples of each task.
        continuations: How many neutral prompts the report shows continued, by the dense model and the final one.
        prompts: Your own, in place of those. The report quotes them.
    """

    enabled: bool = True
    max_samples: int | None = None
    stride: int | None = None
    kl_divergence: bool = False
    datasets: dict[str, Split] | None = None
    tasks: list[str] | None = None
    task_path: str | None = None
    task_samples: int | None = None
    continuations: int = 3
    prompts: list[str] | None = None

    def __post_init__(self) -> None:
        check_at_least("evaluate.max_samples", self.max_samples, 1)
        check_at_least("evaluate.stride", self.stride, 1)
        check_at_least("evaluate.task_samples", self.task_samples, 1)
        check_at_least("evaluate.continuations", self.continuations, 0)
        if self.continuations > len(OPENINGS) and not self.prompts:
            note(f"There are {len(OPENINGS)} neutral prompts. For more continuations, set evaluate.prompts")
        if self.prompts and not (self.continuations and self.enabled):
            raise InputError("evaluate.prompts is set, but evaluate.continuations is 0 or nothing is evaluated.")
        if not self.tasks and (self.task_path or self.task_samples):
            raise InputError(
                "evaluate.task_path or task_samples is set, but evaluate.tasks isn't. Name the tasks there."
            )
        if (self.tasks or self.datasets) and not self.enabled:
            key = "tasks" if self.tasks else "datasets"
            raise InputError(f"evaluate.{key} is set, but evaluate.enabled is false. Leave one of them out.")
        for name, source in (self.datasets or {}).items():
            if not re.fullmatch(r"[\w][\w.-]*", str(name)):
                raise InputError(f"evaluate.datasets has the name {name!r}. Use letters, digits, _, - and dots.")
            if source is None:
                raise InputError(f"evaluate.datasets.{name} is empty. Name a file, a folder or a hub data set.")
        self.suite = Suite(self.tasks, self.task_path, self.task_samples) if self.tasks else None
        self.spreads_samples = True  # over a user's own data, in place of taking the first

    def limit(self, data: Any) -> None:
        """Apply `stride` and `max_samples` to a data module."""
        contents = contents_of(data)
        if contents:
            contents.limit_evaluation(self.stride, self.max_samples)
        elif self.stride is not None:
            raise InputError(f"evaluate.stride is {self.stride}, but only TextData has windows. Leave it out.")
        elif self.datasets:
            raise InputError(f"evaluate.datasets needs one of prunelab's data classes, not {type(data).__name__}.")

    def batches(self, trainer: Trainer, module: LightningModule, data: Any, split: str) -> Iterable[Any]:
        """A split's batches. Empty if the data module has no such split."""
        if split.startswith(FURTHER):
            return transferred(trainer, module, data, data.held_out_dataloader(split))
        if not is_overridden(_LOADERS[split], data):
            return []
        loader = getattr(data, _LOADERS[split])()
        if contents_of(data):
            return transferred(trainer, module, data, loader)
        loader = sampled(loader, self.max_samples) if self.spreads_samples else loader
        return first_samples(transferred(trainer, module, data, loader), self.max_samples)

    def score(
        self,
        module: PrunableModule,
        batches: Iterable[Any],
        trainer: Trainer,
        title: str,
        dense: nn.Module | None = None,
        windows: WindowLosses | None = None,
        progress: Path | None = None,
    ) -> Figures | None:
        """The figures over some batches, or None if there are none. A long pass keeps its sums in `progress`."""
        # Loaders draw random numbers, and a resumed run skips finished evaluations.
        with isolate_rng():
            first = next(remaining := iter(batches), None)
            if first is None:
                return None
            total = len(batches) if isinstance(batches, Sized) else None
            bar = partial(progress_bar, f"Evaluating {title}", total=total, shown=shows_progress(trainer))
            store = module.store_on(trainer.strategy.root_device)
            task, processes = module.task_for(first), processes_of(trainer)
            journal, lengths = Journal(progress, processes), token_bytes(module.tokenizer)
            return score(store, task, chain([first], remaining), dense, processes, bar, windows, journal, lengths)

    def score_datasets(
        self,
        module: PrunableModule,
        data: Any,
        trainer: Trainer,
        dense: nn.Module | None = None,
        windows: defaultdict[str, WindowLosses] | None = None,
        progress: Path | None = None,
    ) -> Figures:
        """Under `datasets.<name>.<metric>`."""
        found: Figures = {}
        for name in self.datasets or ():
            batches = self.batches(trainer, module, data, FURTHER + name)
            own = None if windows is None else windows[DATASETS + name]
            figures = self.score(module, batches, trainer, f"on {name}", dense, own, progress and progress / name) or {}
            found |= {f"{DATASETS}{name}.{metric}": value for metric, value in figures.items()}
        return found

    def datasets_protocol(self, protocol: RunProtocol) -> dict[str, dict[str, Any]]:
        """What each further test set is, and how it is scored, given the run's protocol."""
        run: Any = protocol
        rules = ("window", "stride", "bos", "drop_last_window", "tokenizer", "image_size", "max_samples")
        return {
            name: {"source": redacted(source), "hash": run["data_hashes"][FURTHER + name]}
            | {size: run[size][FURTHER + name] for size in ("tokens", "examples") if size in run}
            | {rule: run[rule] for rule in rules if rule in run}
            for name, source in (self.datasets or {}).items()
        }

    def check(self, module: PrunableModule, data: Any) -> None:
        if not self.enabled:
            return
        if self.suite:
            self.suite.check(module.network, module.tokenizer)
        if not is_overridden("test_dataloader", data):
            raise InputError(
                f"{type(data).__name__} has no test_dataloader to evaluate on. Add one, or set evaluate.enabled=false."
            )
        data.setup("test")
        if contents_of(data):
            data.val_dataloader()  # which calibration may have used up
        if isinstance(getattr(data.test_dataloader(), "sampler", None), DistributedSampler):
            raise InputError(
                "test_dataloader has a DistributedSampler, but prunelab shares out its batches. Remove it."
            )

    def score_tasks(self, module: PrunableModule, trainer: Trainer, progress: Path | None = None) -> Figures:
        with isolate_rng():
            store = module.store_on(trainer.strategy.root_device)
            return (
                self.suite.score(store, module.tokenizer, Journal(progress, processes_of(trainer)))
                if self.suite
                else {}
            )
