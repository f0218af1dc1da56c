"""`pruning.learn` from start to end: record the dense model before pruning, and train on that afterwards."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from itertools import islice
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.core.distributed import Tensors
from prunelab.core.errors import InputError
from prunelab.core.notes import note
from prunelab.core.precision import Compute
from prunelab.core.progress import progress_bar
from prunelab.models.batches import divisible, sample_count, sliced, split_by_tokens
from prunelab.models.blocks import find_blocks
from prunelab.models.sampling import reshuffled
from prunelab.models.store import WeightStore
from prunelab.models.targets import Target
from prunelab.pruning.calibration.batches import own_share
from prunelab.pruning.journal import Journal
from prunelab.pruning.learning.inputs import (
    STEP_TOKENS,
    check_sampling,
    sample_texts,
    sampling_rounds,
    token_count,
    within,
)
from prunelab.pruning.learning.options import Learning
from prunelab.pruning.learning.student import Student
from prunelab.pruning.learning.teacher import Teacher, TeacherOutputs
from prunelab.pruning.masks import Masks
from prunelab.pruning.patterns.shapes import Pattern

_WARMUP_SHARE = 0.08
_MOVING_SHARE = 0.8  # of the steps; the rest let the weights settle
_STEPS_BETWEEN_MOVES = 10


def check_learning(store: WeightStore, options: Learning) -> None:
    check_sampling(store.network, options)
    if store.by_blocks:
        raise InputError(
            f"pruning.learn trains the whole model at once, but model.offload is {store.offload}. "
            "Set model.offload to none if the model fits, or use configs/best.yaml."
        )


class DistillationRun:
    def __init__(
        self, store: WeightStore, options: Learning, compute: Compute, journal: Journal, show_progress: bool
    ) -> None:
        self.store, self.network, self.options = store, store.network, options
        self.compute, self.journal = compute, journal
        self.bar = partial(progress_bar, shown=show_progress)

    def record(self, read: list[Any], like: Any, targets: list[Target], shrinks: bool) -> None:
        """While the network is still dense. `like` is a batch of calibration data."""
        blocks = find_blocks(self.network) if self.options.hidden_weight else []
        if blocks and shrinks:
            note("Shrinking may change the blocks, so pruning.learn compares predictions alone, without hidden_weight")
            blocks = []
        with self._on_device(changes=False):
            self.teacher = Teacher(self.network, blocks, {target.module for target in targets}, like, self.compute)
            written = self._sampled(read, like)
            batches = self._own_part([*read, *written])
            tracked = self.bar("Recording the dense model", "batch", batches)
            outputs = self.journal.own().results("dense", self.teacher.record, tracked)
            self.recorded = list(map(TeacherOutputs.of, batches, outputs))
        distinct = sum(map(token_count, [*read, *written]))
        if written and self.options.sampled is None:
            note(
                f"The data has {sum(map(token_count, read)):,} of pruning.learn's {self.options.tokens:,} tokens, "
                "so the dense model wrote the rest"
            )
        elif self.options.tokens > 1.5 * distinct:
            note(f"pruning.learn repeats the data's {distinct:,} tokens, to fill its budget of {self.options.tokens:,}")

    def _own_part(self, batches: list[Any]) -> list[Any]:
        """Of each batch, so that the steps are those of one process. If they are too small for that, some of them."""
        processes = self.compute.processes
        if processes.count == 1:
            return batches
        if not all(map(divisible, batches)) or median(map(sample_count, batches)) < processes.count:
            own, self.compute = own_share(batches, self.compute)
            return own
        stretches = [processes.stretch(sample_count(batch)) for batch in batches]
        return [
            sliced(batch, own.start, max(own.stop, own.start + 1))
            for batch, own in zip(batches, stretches, strict=True)
        ]

    def _sampled(self, read: list[Any], like: Any) -> list[Any]:
        def write(index: int, count: int, length: int) -> dict[str, Tensor]:
            with self.compute.forward():
                return {"tokens": sample_texts(self.network, count, length, like, torch.Generator().manual_seed(index))}

        rounds = enumerate(sampling_rounds(self.network, read, like, self.options))
        jobs = {f"text-{index:04}": partial(write, index, *size) for index, size in rounds}
        texts = [each["tokens"] for each in self.journal.each_once(jobs, partial(self.bar, "Sampling text", "round"))]
        batches = [{"input_ids": each} if isinstance(like, Mapping) else each for each in texts]
        return list(split_by_tokens(batches, STEP_TOKENS))

    def train(self, targets: list[Target], masks: Masks, pattern: Pattern | None) -> None:
        """Train the targets, and all norms and biases. Without a pattern, no mask moves."""
        steps, options, processes = self._steps(), self.options, self.compute.processes
        warmup = max(1, round(_WARMUP_SHARE * len(steps)))
        with self._on_device(changes=True):
            trained = self._trained(targets)
            student = Student(self.network, trained, masks, options.rate, options.preconditioner_rank, processes)
            step = self._resume(student, len(steps))

            def state() -> Tensors:
                return student.state() | {"done": torch.tensor(step), "steps": torch.tensor(len(steps))}

            with student.learning(), self.journal.checkpoints("student", state) as after_step:
                for record in self.bar("Learning", "step", steps[step:]):
                    step += 1
                    student.rate_share = min(step / warmup, (len(steps) - step + 1) / (len(steps) - warmup + 1))
                    loss = self.teacher.loss(record, options.hidden_weight)
                    if processes.any(not loss.isfinite()):
                        raise FloatingPointError("The loss of pruning.learn is not finite. Lower pruning.learn.rate.")
                    student.descend(loss, self.compute.bf16)
                    moves = step % _STEPS_BETWEEN_MOVES == 0 and step <= _MOVING_SHARE * len(steps)
                    if moves and pattern and options.move_masks:
                        student.move_masks(targets, pattern)
                    student.publish()
                    after_step()

    def _resume(self, student: Student, steps: int) -> int:
        """How many of the steps are done. Another number of processes may have taken more, or fewer, in all."""
        counts = {"done": 0, "steps": steps}
        for key, tensor in self.journal.recall("student") or ():
            if key in counts:
                counts[key] = int(tensor)
            else:
                student.restore(key, tensor)
        student.publish()
        return counts["done"] * steps // counts["steps"]

    def _steps(self) -> list[TeacherOutputs]:
        """This process's batch for each. All have as many."""

        def shuffled() -> Iterator[TeacherOutputs]:
            return reshuffled(self.recorded, torch.Generator().manual_seed(0))

        processes = self.compute.processes
        affordable = within((record.batch for record in shuffled()), self.options.tokens // processes.count)
        return list(islice(shuffled(), sum(processes.gather(sum(1 for _ in affordable))) // processes.count))

    def _trained(self, targets: list[Target]) -> list[nn.Parameter]:
        head = set(self.teacher.head.parameters()) if self.teacher.head else set()
        vectors = [each for each in self.network.parameters() if each.ndim < 2 and each.is_floating_point()]
        weights = [weight for target in targets for weight in target.parameters()]
        return [each for each in dict.fromkeys(weights + vectors) if each not in head]

    def _on_device(self, changes: bool) -> AbstractContextManager[None]:
        # Gradients underflow in float16. Weights in bfloat16 can stay so, as the latent ones take the small steps.
        narrow = {torch.float16} if self.compute.bf16 else {torch.float16, torch.bfloat16}
        widens = any(parameter.dtype in narrow for parameter in self.network.parameters())
        return self.store.whole(torch.float32 if widens else None, changes)
