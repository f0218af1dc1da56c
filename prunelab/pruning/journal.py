"""The finished parts of a pruning step, kept so that a run that is killed needn't do them again."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from prunelab.core.files import check_version
from prunelab.core.notes import note, reported_together
from prunelab.core.saved import read_checked, save_tensors, streamed
from prunelab.pruning.calibration.segments import Segment
from prunelab.pruning.masks import Masks, pack_bits, unpack_bits

_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Journal:
    """With no folder, it keeps nothing."""

    folder: Path | None = None

    def part(self, name: str) -> "Journal":
        return Journal(self.folder and self.folder / name)

    def recall(self, name: str) -> Iterable[tuple[str, Tensor]] | None:
        """What `record` kept under a name, if anything. Its notes are made again, and the random state is as it was."""
        if self.folder is None or (saved := read_checked(path := self.folder / f"{name}.pt", "tensors")) is None:
            return None
        check_version(saved["format_version"], _FORMAT_VERSION, str(path))
        torch.set_rng_state(saved["random"].clone())
        for message, layers in saved["notes"].items():
            note(message, *layers)
        return streamed(path, "tensors")

    def record(self, name: str, work: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        with reported_together() as notes:
            tensors = work()
        if self.folder is not None:
            content = {"tensors": tensors, "notes": notes, "random": torch.get_rng_state()}
            save_tensors({"format_version": _FORMAT_VERSION, **content}, self.folder / f"{name}.pt")
        return tensors

    def once(
        self, name: str, work: Callable[[], dict[str, Tensor]], keep: Callable[[Tensor], Tensor] = Tensor.clone
    ) -> dict[str, Tensor]:
        """The result of `work`, from this attempt or an earlier one. `keep` copies a tensor out of its file."""
        saved = self.recall(name)
        return self.record(name, work) if saved is None else {key: keep(tensor) for key, tensor in saved}

    def change_once(self, index: int, segment: Segment, masks: Masks, change: Callable[[], None]) -> None:
        """Change a block's weights and masks, or take them from an earlier attempt that finished it."""
        buffers = [buffer for target in segment.targets for buffer in target.module.buffers()]
        weights = {str(place): tensor.detach() for place, tensor in enumerate([*segment.own_parameters(), *buffers])}

        def work() -> dict[str, Tensor]:
            change()
            return weights | {target.path: pack_bits(masks[target.path]) for target in segment.targets}

        saved = self.recall(f"block-{index:03}")
        if saved is None:
            self.record(f"block-{index:03}", work)
        for key, tensor in saved or ():
            if key in weights:
                weights[key].copy_(tensor)
            else:
                masks[key].copy_(unpack_bits(tensor, masks[key].shape))
