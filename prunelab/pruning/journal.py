"""The finished parts of a pruning step, kept so that a run that is killed needn't do them again."""

import io
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from prunelab.core.distributed import ALONE, Processes, Tensors
from prunelab.core.files import check_version
from prunelab.core.notes import Notes, note, reported_together
from prunelab.core.saved import read_checked, save_tensors, streamed
from prunelab.core.stopping import StopRequest
from prunelab.pruning.calibration.segments import Segment
from prunelab.pruning.masks import Masks, pack_bits, unpack_bits

_FORMAT_VERSION = 1
SECONDS_BETWEEN_SAVES = 600
_SHARE_WORTH_SAVING = 0.1  # of that, for a finished pass. Or several in a row could lose more than one interval.
_NEXT_ITEM = "next"

T = TypeVar("T")


@dataclass(frozen=True)
class Journal:
    """With no folder, it keeps nothing. All processes must make the same calls. The first writes, and all read."""

    folder: Path | None = None
    processes: Processes = ALONE

    def part(self, name: str) -> "Journal":
        return Journal(self.folder and self.folder / name, self.processes)

    def own(self) -> "Journal":
        """For what each process does alone. A run that goes on with another number of them does that again."""
        return Journal(self.folder and self.folder / f"process-{self.processes.index}-of-{self.processes.count}")

    def recall(self, name: str) -> Iterable[tuple[str, Tensor]] | None:
        """What `record` kept under a name, if anything. Its notes are made again, and the random state is as it was."""
        if self.folder is None:
            return None
        path = self.folder / f"{name}.pt"
        saved = read_checked(path, "tensors")
        if self.processes.any(saved is None) or saved is None:
            return None
        check_version(saved["format_version"], _FORMAT_VERSION, str(path))
        torch.set_rng_state(saved["random"].clone())
        for message, layers in saved["notes"].items():
            note(message, *layers)
        return streamed(path, "tensors")

    def record(self, name: str, work: Callable[[], Tensors]) -> Tensors:
        with reported_together() as notes:
            tensors = work()
        self._save(name, tensors, notes)
        return tensors

    def once(self, name: str, work: Callable[[], Tensors], keep: Callable[[Tensor], Tensor] = Tensor.clone) -> Tensors:
        """The result of `work`, from this attempt or an earlier one. `keep` copies a tensor out of its file."""
        saved = self.recall(name)
        return self.record(name, work) if saved is None else {key: keep(tensor) for key, tensor in saved}

    def each_once(self, jobs: Mapping[str, Callable[[], Tensors]], bar: Callable[..., Any]) -> list[Tensors]:
        """`once` for jobs of about one size, which the processes divide among them."""
        results, count = {}, self.processes.count
        for name in jobs:
            saved = self.recall(name)
            if saved is not None:
                results[name] = {key: tensor.clone() for key, tensor in saved}
        waiting = [name for name in jobs if name not in results]
        for names in bar([waiting[start : start + count] for start in range(0, len(waiting), count)]):
            done = self.processes.divide([jobs[name] for name in names], [1] * len(names))
            for name, tensors in zip(names, done, strict=True):
                results[name] = self.record(name, tensors.copy)
        return [results[name] for name in jobs]

    def change_once(
        self, index: int, segment: Segment, masks: Masks | None, change: Callable[[], Tensors | None]
    ) -> Tensors:
        """Change a block's weights and masks, or take them from an earlier attempt. Gives what `change` gave."""
        buffers = [buffer for target in segment.targets for buffer in target.module.buffers()]
        weights = {str(place): tensor.detach() for place, tensor in enumerate([*segment.own_parameters(), *buffers])}
        own_masks = {} if masks is None else {target.path: masks[target.path] for target in segment.targets}
        given: Tensors = {}

        def work() -> Tensors:
            given.update(change() or {})
            return weights | {path: pack_bits(mask) for path, mask in own_masks.items()} | given

        saved = self.recall(f"block-{index:03}")
        if saved is None:
            self.record(f"block-{index:03}", work)
        for key, tensor in saved or ():
            if key in weights:
                weights[key].copy_(tensor)
            elif key in own_masks:
                own_masks[key].copy_(unpack_bits(tensor, own_masks[key].shape))
            else:
                given[key] = tensor.clone()
        return given

    def remaining(
        self, name: str, items: Iterable[T], state: Callable[[], Tensors], restore: Callable[[Tensors], None]
    ) -> Iterator[T]:
        """The items of a long pass that no earlier attempt got through. The pass's sums are recorded now and then.

        Each item must have been added to the `state` before the next is asked for.
        """
        saved = dict(self.recall(name) or ())
        done = int(saved.pop("done", 0))
        if done:
            restore(saved)
        began = saved_at = time.monotonic()

        def save() -> None:
            self.record(name, lambda: state() | {"done": torch.tensor(done)})

        for item in islice(items, done, None):
            yield item
            done += 1
            if self._is_due(saved_at):
                save()
                saved_at = time.monotonic()
        if self._is_due(began, _SHARE_WORTH_SAVING):
            save()

    def results(
        self, name: str, work: Callable[[T], Tensors], items: Iterable[T], keep: Callable[[Tensor], Tensor] = Tensor.cpu
    ) -> list[Tensors]:
        """What `work` gives for each item of a long pass, as `keep` holds it. New ones are recorded now and then."""
        found: list[Tensors] = []
        while (saved := self.recall(f"{name}-from-{len(found)}")) is not None:
            for key, tensor in saved:
                if key == _NEXT_ITEM:
                    found += [{} for _ in range(int(tensor) - len(found))]
                else:
                    place, _, label = key.partition(" ")
                    found[int(place)][label] = keep(tensor.clone())
        start, notes = len(found), Notes()
        began = saved_at = time.monotonic()

        def save() -> None:
            new = {f"{at} {label}": tensor for at in range(start, len(found)) for label, tensor in found[at].items()}
            self._save(f"{name}-from-{start}", {_NEXT_ITEM: torch.tensor(len(found))} | new, notes)

        for item in islice(items, start, None):
            with reported_together() as made:
                found.append({label: keep(tensor) for label, tensor in work(item).items()})
            notes |= {message: [*notes.get(message, ()), *layers] for message, layers in made.items()}
            if self._is_due(saved_at):
                save()
                start, saved_at = len(found), time.monotonic()
        if start < len(found) and self._is_due(began, _SHARE_WORTH_SAVING):
            save()
        return found

    def forget(self, name: str) -> None:
        if self.folder is not None and self.processes.index == 0:
            (self.folder / f"{name}.pt").unlink(missing_ok=True)

    @contextmanager
    def checkpoints(self, name: str, state: Callable[[], Tensors]) -> Iterator[Callable[[], None]]:
        """For a loop, which calls what this gives after each step. It records now and then, and before a stop."""
        if self.folder is None:
            yield lambda: None
            return
        stop, saved_at = StopRequest(), time.monotonic()

        def after_step() -> None:
            nonlocal saved_at
            if not self.processes.any(stop.is_made or time.monotonic() - saved_at >= SECONDS_BETWEEN_SAVES):
                return
            self.record(name, state)
            saved_at = time.monotonic()
            if self.processes.any(stop.is_made):
                raise KeyboardInterrupt

        with stop.listening():
            yield after_step
        if self.processes.any(stop.is_made):
            raise KeyboardInterrupt

    def _is_due(self, since: float, share: float = 1) -> bool:
        return self.folder is not None and self.processes.any(time.monotonic() - since >= share * SECONDS_BETWEEN_SAVES)

    def _save(self, name: str, tensors: Tensors, notes: Notes) -> None:
        if self.folder is not None and self.processes.index == 0:
            content = {"tensors": tensors, "notes": notes, "random": torch.get_rng_state()}
            save_tensors({"format_version": _FORMAT_VERSION, **content}, self.folder / f"{name}.pt")


def as_tensors(value: Any) -> Tensors:
    """For a journal to keep a small nest of plain values and tensors."""
    torch.save(value, buffer := io.BytesIO())
    return {"bytes": torch.frombuffer(bytearray(buffer.getvalue()), dtype=torch.uint8)}


def from_tensors(tensors: Tensors) -> Any:
    return torch.load(io.BytesIO(tensors["bytes"].numpy().tobytes()), "cpu", weights_only=True)
