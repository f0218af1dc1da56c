"""The processes of a run, and what they tell each other."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, reduce
from itertools import compress
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from prunelab.core.errors import InputError, first_line
from prunelab.core.notes import note, reported_together

T = TypeVar("T")
Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Processes:
    """This process among those that work together. Alone, every method leaves things as they are."""

    index: int = 0
    count: int = 1

    def sum(self, tensor: Tensor) -> Tensor:
        """In place."""
        return self._exchange(tensor, distributed.all_reduce)

    def sum_each(self, tensors: Mapping[str, Tensor]) -> Tensors:
        """In place, in fp32 on the CPU. One that only other processes have counts as zero here."""
        shapes = self.gather({name: tensor.shape for name, tensor in tensors.items()})
        known = {name: shape for each in shapes for name, shape in each.items()}
        return {name: self.sum(tensors[name] if name in tensors else torch.zeros(known[name])) for name in known}

    def average_gradients(self, parameters: Sequence[Tensor], bf16: bool, owners: Sequence[int] | None = None) -> None:
        """A parameter that has none in any process stays so, and an optimizer leaves it alone.

        Args:
            bf16: Whether they were computed in bf16, and so lose little by being sent in it.
            owners: For each parameter, the one process that needs its gradient. The others are left with none.
        """
        if self.count == 1:
            return
        reached = self.sum(torch.tensor([int(parameter.grad is not None) for parameter in parameters]))
        for place, parameter in compress(enumerate(parameters), reached):
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            gradient = gradient.to(torch.bfloat16 if bf16 else gradient.dtype).contiguous()
            total = self.sum(gradient) if owners is None else self._sum_at(owners[place], gradient)
            parameter.grad = None if total is None else total.to(parameter.dtype).div_(self.count)

    def joined(self, own: Tensor, length: int) -> Tensor:
        """The whole of a tensor of that length, of whose first axis each process has its `stretch`."""
        if self.count == 1:
            return own
        whole = own.new_empty(length, *own.shape[1:])
        whole[self.stretch(length)] = own
        for index in range(self.count):
            self.copy_from(index, whole[Processes(index, self.count).stretch(length)])
        return whole

    def copy_from(self, source: int, tensor: Tensor) -> Tensor:
        """In place."""
        return self._exchange(tensor, partial(distributed.broadcast, src=source))

    def copy_first(self, tensor: Tensor) -> Tensor:
        return self.copy_from(0, tensor)

    def first(self, value: T) -> T:
        """What the first process has."""
        held = [value]
        if self.count > 1:
            with _in_contact():
                distributed.broadcast_object_list(held, 0)
        return held[0]

    def gather(self, value: T) -> list[T]:
        """What each process has."""
        held = [value] * self.count
        if self.count > 1:
            with _in_contact():
                distributed.all_gather_object(held, value)
        return held

    def any(self, flag: bool) -> bool:
        return flag if self.count == 1 else bool(self.sum(torch.tensor(int(flag))))

    def wait(self) -> None:
        """Until all have come here."""
        self.any(False)

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """This process's stretch of them."""
        return items[self.stretch(len(items))]

    def stretch(self, length: int) -> slice:
        return slice(length * self.index // self.count, length * (self.index + 1) // self.count)

    def owners(self, costs: Sequence[float]) -> list[int]:
        """The process for each job. The dearest are given out first, each to the one that has least so far."""
        loads, owners = [0.0] * self.count, [0] * len(costs)
        for job in sorted(range(len(costs)), key=lambda job: -costs[job]):
            owners[job] = loads.index(min(loads))
            loads[owners[job]] += costs[job]
        return owners

    def divide(self, jobs: Iterable[Callable[[], Tensors]], costs: Sequence[float]) -> Iterator[Tensors]:
        """Each job's result, in order, whichever process did it. Its notes and its errors reach all of them too."""
        if self.count == 1:
            yield from (job() for job in jobs)
            return
        owners, seed = self.owners(costs), int(torch.randint(2**62, ()))
        results: dict[int, Tensors] = {}
        failure: Exception | None = None
        with reported_together() as notes:
            for place, job in enumerate(jobs):
                if owners[place] != self.index or failure:
                    continue
                try:
                    with torch.random.fork_rng([]):  # so that a job's numbers don't depend on which process has it
                        torch.default_generator.manual_seed(seed + place)
                        results[place] = job()
                except (InputError, FloatingPointError) as error:
                    failure = error
        forms = {place: {name: (t.shape, t.dtype) for name, t in each.items()} for place, each in results.items()}
        told = self.gather((forms, notes, failure))
        for _, their_notes, their_failure in told:
            if their_failure:
                raise their_failure
            for message, layers in their_notes.items():
                note(message, *layers)
        for place, owner in enumerate(owners):
            room = {name: torch.empty(shape, dtype=dtype) for name, (shape, dtype) in told[owner][0][place].items()}
            yield {name: self.copy_from(owner, tensor) for name, tensor in results.pop(place, room).items()}

    def _sum_at(self, owner: int, tensor: Tensor) -> Tensor | None:
        parts = [torch.empty_like(tensor) for _ in range(self.count)] if owner == self.index else None
        with _in_contact():
            distributed.gather(tensor, parts, owner)
        return None if parts is None else reduce(Tensor.add_, parts[1:], parts[0].float())

    def _exchange(self, tensor: Tensor, collective: Any) -> Tensor:
        if self.count > 1:
            sent = tensor.to("cuda" if distributed.get_backend() == "nccl" else tensor.device).contiguous()
            with _in_contact():
                collective(sent)
            tensor.copy_(sent)
        return tensor


ALONE = Processes()


@contextmanager
def _in_contact() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # gloo has no class of its own for this
        if not isinstance(error, distributed.DistError) and "gloo" not in str(error):
            raise
        cause = first_line(error).rpartition("] ")[2].partition(". ")[0]
        raise ConnectionError(f"Another process of the run has ended ({cause}). The same command resumes.") from error
