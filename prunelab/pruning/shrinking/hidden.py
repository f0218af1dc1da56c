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
from prunelab.models.kinds.bare import expert_count
from prunelab.models.slicing import keep, resize
from prunelab.models.targets import is_conv1d_projection, is_norm
from prunelab.pruning.calibration.segments import Segment
from prunelab.pruning.shrinking.base import Kept
from prunelab.pruning.shrinking.units import EXPERT_MULTIPLE, RankedAhead, Transformer, UnavailableError

PLACE = "hidden"


class Hidden(RankedAhead):
    """Under RMSNorm, removing channels gives exactly what zeroing them does, once the norms are rescaled."""

    name = "hidden"
    reaches_head = True

    def __init__(self, model: Transformer) -> None:
        super().__init__(model)
        config, kind = model.config, model.config.model_type
        if not hasattr(config, "rms_norm_eps") or not model.has_setting("num_key_value_heads"):
            raise UnavailableError(f"a {kind} has no RMSNorm, or ties the size of its heads to the hidden size")
        if not model.is_whole or not type(model.model).__module__.startswith("transformers."):
            raise UnavailableError("layers of your own may read the hidden channels")
        self.size, self._epsilon, heads = config.hidden_size, config.rms_norm_eps, config.num_attention_heads
        # The config has one epsilon. A gated norm's inputs are as small as it is, so there it can't follow the size.
        self._keeps_epsilon = any(is_norm(each) and "Gated" in type(each).__name__ for each in model.model.modules())
        head_size = {"head_dim": model.setting("head_dim") or self.size // heads}
        self._head_size = {} if model.differs_by_layer("head_dim") else head_size
        axes = model.blueprint.axes(self.changes(self.size + heads))
        square = [name for name, found in axes.items() if len(found) > 1]
        if square:
            raise UnavailableError(f"both sides of {square[0]} follow the hidden size")
        if not axes:
            raise UnavailableError(f"a {kind} ties the size of its heads to the hidden size")
        self.axes = {name: found[0] for name, found in axes.items()}
        self._tensors = {model.tensor(name): axis for name, axis in self.axes.items()}
        self._norms = {model.tensor(name): model.owner(name) for name in self.axes if is_norm(model.owner(name))}
        if not self._norms:
            raise UnavailableError(f"a {kind} has no norm weights to rescale")
        self.scores = {PLACE: torch.zeros(self.size)}

    def changes(self, size: int) -> ConfigChanges:
        epsilon = self._epsilon if self._keeps_epsilon else self._epsilon * self.size / size
        return {"hidden_size": size, "rms_norm_eps": epsilon} | self._head_size

    def sizes(self) -> list[int]:
        heads = self.model.config.num_attention_heads  # a Llama's config wants them to divide the hidden size
        step = 1 if self.model.blueprint.configured(self.changes(heads + 1)) else heads
        step = math.lcm(step, EXPERT_MULTIPLE if any(map(self._is_experts, self.axes)) else 1)
        return [size for size in super().sizes() if size == self.size or size % step == 0]

    def fast_sizes(self, multiple: int) -> list[int]:
        return self._multiples(multiple)

    def counts(self) -> dict[str, int]:
        return {PLACE: len(next(iter(self._norms)))}

    def rank_by_weights(self) -> None:
        matrices = ((each.detach().float(), axis) for each, axis in self._tensors.items() if each.ndim == 2)
        self.scores[PLACE] += sum(each.square().sum(1 - axis).cpu() for each, axis in matrices)

    def observe(self, segment: Segment) -> None:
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
            for experts in {self.model.owner(name) for name in self.axes if self._is_experts(name)}:
                hooks.enter_context(experts.register_forward_hook(zero_outputs))
            yield

    def _is_experts(self, name: str) -> bool:
        return self.model.tensor(name).ndim == 3 and expert_count(self.model.owner(name), name.rpartition(".")[2]) > 0

    def cut(self, kept: Kept) -> None:
        offsets = {weight: _offset(norm, weight) for weight, norm in self._norms.items()}
        gains = dict.fromkeys(offsets, math.sqrt(self.size / len(kept[PLACE])))
        embedding = self.model.body.get_input_embeddings()
        scale = getattr(embedding, "scalar_embed_scale", None)
        for tensor, axis in self._tensors.items():
            keep(tensor, axis, kept[PLACE])
        self.model.blueprint.adopt(self.changes(len(kept[PLACE])))
        if scale is not None:  # Gemma multiplies its embeddings by the root of the hidden size
            growth = scale / embedding.scalar_embed_scale
            embedding.embed_scale = torch.full_like(embedding.embed_scale, embedding.scalar_embed_scale)
            resize(embedding.weight, embedding.weight.detach() * growth)
            if getattr(self.model.model.get_output_embeddings(), "weight", None) is embedding.weight:
                gains[self.model.body.norm.weight] /= growth
        for weight, offset in offsets.items():
            gain = weight.detach().to(torch.promote_types(weight.dtype, torch.float32)) + offset
            weight.detach().copy_(gain * gains[weight] - offset)


@torch.no_grad()
def _offset(norm: nn.Module, weight: Tensor) -> int:
    """1 for a norm that multiplies by 1 + w, and 0 for one that multiplies by w."""
    return round(float((norm(torch.ones_like(weight)[None]) - weight).float().median()))
