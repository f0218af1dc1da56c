"""The channels of a transformer's residual stream (Muralidharan et al., 2024)."""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from prunelab.models.batches import real_tokens
from prunelab.models.blueprint import ConfigChanges
from prunelab.models.divergence import as_rows
from prunelab.models.slicing import keep
from prunelab.models.targets import is_conv1d_projection, is_norm
from prunelab.pruning.calibration.segments import IsolatedBlock
from prunelab.pruning.shrinking.base import Kept
from prunelab.pruning.shrinking.units import RankedAhead, Transformer, UnavailableError

PLACE = "hidden"


class Hidden(RankedAhead):
    """Under RMSNorm, removing channels gives exactly what zeroing them does, once the norms are rescaled."""

    name = "hidden"

    def __init__(self, model: Transformer) -> None:
        super().__init__(model)
        config, kind = model.config, model.config.model_type
        if not hasattr(config, "rms_norm_eps") or not hasattr(config, "num_key_value_heads"):
            raise UnavailableError(f"a {kind} has no RMSNorm, or ties the size of its heads to the hidden size")
        if not model.is_whole or not type(model.model).__module__.startswith("transformers."):
            raise UnavailableError("layers of your own may read the hidden channels")
        self.size, self._epsilon, heads = config.hidden_size, config.rms_norm_eps, config.num_attention_heads
        # The config has one epsilon. A gated norm's inputs are as small as it is, so there it can't follow the size.
        self._keeps_epsilon = any(is_norm(each) and "Gated" in type(each).__name__ for each in model.model.modules())
        self._head_size = getattr(config, "head_dim", None) or self.size // heads
        axes = model.blueprint.axes(self.changes(self.size + heads))
        if not axes or any(len(found) > 1 or model.tensor(name).ndim > 2 for name, found in axes.items()):
            raise UnavailableError(f"a {kind} has experts, or ties the size of its heads to the hidden size")
        self.axes = {name: found[0] for name, found in axes.items()}
        self._tensors = {model.tensor(name): axis for name, axis in self.axes.items()}
        self._norms = {model.tensor(name): model.owner(name) for name in self.axes if is_norm(model.owner(name))}
        if not self._norms:
            raise UnavailableError(f"a {kind} has no norm weights to rescale")
        if any(hasattr(module, "embed_scale") for module in model.model.modules()):
            raise UnavailableError(f"a {kind} scales its embeddings by the hidden size")
        self.scores = {PLACE: torch.zeros(self.size)}

    def changes(self, size: int) -> ConfigChanges:
        epsilon = self._epsilon if self._keeps_epsilon else self._epsilon * self.size / size
        return {"hidden_size": size, "head_dim": self._head_size, "rms_norm_eps": epsilon}

    def sizes(self) -> list[int]:
        heads = self.model.config.num_attention_heads  # a Llama's config wants them to divide the hidden size
        step = 1 if self.model.blueprint.configured(self.changes(heads + 1)) else heads
        return [size for size in super().sizes() if size == self.size or size % step == 0]

    def fast_sizes(self, multiple: int) -> list[int]:
        return self._multiples(multiple)

    def counts(self) -> dict[str, int]:
        return {PLACE: len(next(iter(self._norms)))}

    def rank_by_weights(self) -> None:
        matrices = ((each.detach().float(), axis) for each, axis in self._tensors.items() if each.ndim == 2)
        self.scores[PLACE] += sum(each.square().sum(1 - axis).cpu() for each, axis in matrices)

    def observe(self, segment: IsolatedBlock) -> None:
        """Each channel's share of the stream's energy, which is what the next norm passes on."""
        energy = torch.zeros(self.size)
        for index, batch in enumerate(segment.batches):
            rows = as_rows(segment.run(index), real_tokens(batch)).float()
            energy += functional.normalize(rows).square().sum(0).cpu()
        self.scores[PLACE] += segment.compute.processes.sum(energy)

    def going(self, kept: Kept) -> Tensor:
        return torch.tensor(sorted(set(range(self.size)) - set(kept[PLACE])), dtype=torch.long)

    def zero(self, parameters: Iterable[nn.Parameter], kept: Kept) -> None:
        for each in (each for each in parameters if each in self._tensors):
            each.detach().index_fill_(self._tensors[each], self.going(kept).to(each.device), 0)

    @contextmanager
    def silenced(self, kept: Kept) -> Iterator[None]:
        """Nothing writes to the other channels."""

        def zero_outputs(module: nn.Module, args: Any, output: Tensor) -> Tensor:
            return output.index_fill(-1, self.going(kept).to(output.device), 0)

        weights = (name for name in self.axes if name.endswith(".weight") and self.model.tensor(name).ndim == 2)
        owners = {self.model.owner(name): self.axes[name] for name in weights}
        with ExitStack() as hooks:
            for layer, axis in owners.items():
                if axis == (isinstance(layer, nn.Embedding) or is_conv1d_projection(layer)):
                    hooks.enter_context(layer.register_forward_hook(zero_outputs))
            yield

    def cut(self, kept: Kept) -> None:
        offsets = {weight: _offset(norm, weight) for weight, norm in self._norms.items()}
        for tensor, axis in self._tensors.items():
            keep(tensor, axis, kept[PLACE])
        for weight, offset in offsets.items():
            gain = weight.detach().to(torch.promote_types(weight.dtype, torch.float32)) + offset
            weight.detach().copy_(gain * math.sqrt(self.size / len(kept[PLACE])) - offset)
        self.model.blueprint.adopt(self.changes(len(kept[PLACE])))


@torch.no_grad()
def _offset(norm: nn.Module, weight: Tensor) -> int:
    """1 for a norm that multiplies by 1 + w, and 0 for one that multiplies by w."""
    return round(float((norm(torch.ones_like(weight)[None]) - weight).float().median()))
