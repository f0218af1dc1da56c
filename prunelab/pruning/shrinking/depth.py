"""A transformer's whole blocks."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from prunelab.models.batches import first_tensor, real_tokens
from prunelab.models.blocks import find_stacks
from prunelab.models.blueprint import ConfigChanges
from prunelab.models.divergence import as_rows
from prunelab.pruning.calibration.segments import IsolatedBlock
from prunelab.pruning.shrinking.base import Kept
from prunelab.pruning.shrinking.units import RankedAhead, Transformer, UnavailableError

# Lists that may be as long as the stack by chance.
_NOT_BY_LAYER = re.compile(r"_ids?$|_tokens$|^architectures$|^(conv|tdnn|_?out|stage)_|_size$|_section$")


def passed_on(like: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A block's input, in the form of its output `like`."""
    hidden = first_tensor((args, kwargs))
    return hidden if isinstance(like, Tensor) else (hidden, *like[1:])


class Layers(RankedAhead):
    name = "layers"

    def __init__(self, model: Transformer) -> None:
        super().__init__(model)
        stacks = find_stacks(model.model.base_model)
        if len(stacks) != 1:
            raise UnavailableError(
                f"the model has {len(stacks)} stacks of blocks, and only a single one can be shortened"
            )
        if getattr(model.config, "scale_attn_by_inverse_layer_idx", False):
            raise UnavailableError("this model's attention depends on its depth")
        self.blocks, self.size = stacks[0], len(stacks[0])
        if len({tuple((name, each.shape) for name, each in block.named_parameters()) for block in self.blocks}) > 1:
            raise UnavailableError("the model's blocks have different shapes")
        self.stack, self.place = next(
            (each, name) for each, name in model.names.items() if list(each.children()) == self.blocks
        )
        self._by_layer = {
            key: values
            for key, values in vars(model.config).items()
            if isinstance(values, list | tuple) and len(values) == self.size and not _NOT_BY_LAYER.search(key)
        }
        if model.blueprint.configured(self.changes(max(1, self.size - 1))) is None:
            raise UnavailableError("the config has settings for each layer that prunelab can't shorten")
        inside = set(self.stack.parameters())
        self.axes = {name: 0 for name, each in model.model.named_parameters() if each in inside}
        self.scores = {self.place: torch.zeros(self.size)}

    def changes(self, size: int) -> ConfigChanges:
        return self._changes(list(range(size)))

    def _changes(self, indices: list[int]) -> ConfigChanges:
        changes: dict[str, Any] = {"num_hidden_layers": len(indices)}
        for key, values in self._by_layer.items():
            changes[key] = [values[index] for index in indices]
        return changes

    def counts(self) -> dict[str, int]:
        return {self.place: len(list(self.stack.children()))}

    def nearest(self, wanted: float) -> int:
        return max(1, self.size - round(self.size - wanted))

    def trials(self, size: int) -> list[Kept]:
        """The first blocks go, or the last. Or the second does, which shifts any pattern that repeats."""
        blocks = list(range(self.size))
        choices = (blocks[-size:], blocks[:size], [0, *blocks[2:]][:size])
        return [{self.place: list(choice)} for choice in dict.fromkeys(map(tuple, choices))]

    @contextmanager
    def silenced(self, kept: Kept) -> Iterator[None]:
        def pass_on(block: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
            return passed_on(output, *args, **kwargs)

        with ExitStack() as hooks:
            for index in set(range(self.size)) - set(kept[self.place]):
                hooks.enter_context(self.blocks[index].register_forward_hook(pass_on, with_kwargs=True))
            yield

    def rank_by_weights(self) -> None:
        matrices = ([weight for weight in block.parameters() if weight.ndim > 1] for block in self.blocks)
        self.scores[self.place] = torch.tensor(
            [sum(float(w.float().square().sum()) for w in each) for each in matrices]
        )

    def observe(self, segment: IsolatedBlock) -> None:
        """One minus the mean cosine between a block's input and output (Men et al., 2024)."""
        cosines: list[Tensor] = []
        for index, batch in enumerate(segment.batches):
            entering, leaving = (as_rows(x, real_tokens(batch)) for x in (segment.entering(index), segment.run(index)))
            cosines.append(functional.cosine_similarity(entering, leaving.float()))
        every = torch.cat(segment.compute.processes.gather(torch.cat(cosines).cpu()))
        self.scores[self.place][self.blocks.index(segment.module)] = 1 - float(every.mean())

    def cut(self, kept: Kept) -> None:
        del cast(nn.ModuleList, self.stack)[:]
        for position, index in enumerate(indices := kept[self.place]):
            self.stack.add_module(str(position), self.blocks[index])

            for module in self.blocks[index].modules():
                for key in vars(module).keys() & {"layer_idx", "layer_id"}:  # its place in the cache
                    vars(module)[key] = position
        self.model.config.update(dict(self._changes(indices)))
