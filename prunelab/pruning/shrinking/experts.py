"""The experts of a mixture, ranked as in REAP (Lasby et al., 2025)."""

import inspect
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from prunelab.compat.overrides import Interceptor
from prunelab.models.batches import real_tokens, without_padding
from prunelab.models.blueprint import ConfigChanges
from prunelab.models.kinds import bare
from prunelab.models.modes import method_replaced
from prunelab.models.slicing import keep
from prunelab.models.targets import Target
from prunelab.pruning.calibration.segments import Segment
from prunelab.pruning.shrinking.base import Kept
from prunelab.pruning.shrinking.units import RankedAhead, Transformer, UnavailableError, highest

_COUNT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts")
_TOP_K_KEYS = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_top_k", "moe_k")
_NEVER = -1e4  # a router's logit


class Experts(RankedAhead):
    name = "experts"

    def __init__(self, model: Transformer) -> None:
        super().__init__(model)
        config = model.config
        key = next((key for key in _COUNT_KEYS if getattr(config, key, None)), None)
        if key is None:
            raise UnavailableError("the model isn't a mixture of experts")
        self._key, self.size = key, getattr(config, key)
        routed = [getattr(config, name, None) or 1 for name in _TOP_K_KEYS]
        chosen = max(max(each) if isinstance(each, list) else each for each in routed)
        # A router may first choose some groups, by the two best experts of each. All groups keep as many.
        self._groups = getattr(config, "n_group", None) or 1
        chosen_groups = getattr(config, "topk_group", None) or self._groups
        self._least = self._groups * max(math.ceil(chosen / chosen_groups), 2 if self._groups > 1 else 1)
        self.axes = {
            name: found[0] for name, found in model.blueprint.axes(self.changes(self.size + self._groups)).items()
        }
        self._holders = {
            model.owner(name): model.names[model.owner(name)] for name in self.axes if model.tensor(name).ndim == 3
        }
        if not self._holders or not all(_takes_choices(each) or _takes_gated_tokens(each) for each in self._holders):
            raise UnavailableError(f"a {config.model_type} doesn't route its tokens in transformers' usual way")
        self._tensors: dict[str, list[tuple[Tensor, int]]] = {place: [] for place in self._holders.values()}
        for name, axis in self.axes.items():
            owner = f"{model.names[model.owner(name)]}."
            place = next(place for place in self._tensors if owner.startswith(f"{place.rpartition('.')[0]}."))
            self._tensors[place].append((model.tensor(name), axis))
        self.scores = {place: torch.zeros(self.size) for place in self._tensors}

    def changes(self, size: int) -> ConfigChanges:
        return {self._key: size}

    def sizes(self) -> list[int]:
        return list(range(self.size, self._least - 1, -self._groups)) or [self.size]

    def pick(self, scores: Tensor, size: int) -> list[int]:
        by_group = enumerate(scores.view(self._groups, -1))
        return [group * len(own) + each for group, own in by_group for each in highest(own, size // self._groups)]

    def writers(self) -> dict[Target, str]:
        """The matrices that give the experts' outputs, each with its place."""
        found = {}
        for holder in filter(_takes_choices, self._holders):
            place = self._holders[holder]
            last = [name for name, weight in holder.named_parameters(recurse=False) if weight.ndim == 3][-1]
            found[bare.Experts.of(f"{place}.{last}", holder)] = place
        return {writer: place for writer, place in found.items() if writer.axis_is_known}

    def counts(self) -> dict[str, int]:
        return {place: tensors[0][0].shape[tensors[0][1]] for place, tensors in self._tensors.items()}

    def rank_by_weights(self) -> None:
        for holder, place in self._holders.items():
            self.scores[place] += sum(
                each.detach().float().flatten(1).square().sum(1).cpu() for each in holder.parameters()
            )

    def observe(self, segment: Segment) -> None:
        """The mean, over the tokens that an expert gets, of its gate times the norm of its output."""
        processes = segment.compute.processes
        for holder in (module for module in (segment.block or segment.module).modules() if module in self._holders):
            sums, tokens = torch.zeros(self.size), torch.zeros(self.size)
            for index, batch in enumerate(segment.batches):
                for experts, norms in _routed(segment, index, holder, self.size):
                    experts, norms = (without_padding(each, real_tokens(batch)).cpu() for each in (experts, norms))
                    sums.index_add_(0, experts, norms)
                    tokens += experts[norms > 0].bincount(minlength=self.size)
            self.scores[self._holders[holder]] = processes.sum(sums) / processes.sum(tokens).clamp(min=1)

    def silenced(self, kept: Kept) -> AbstractContextManager[None]:
        """The routers never choose the others."""
        modules = {name: module for module, name in self.model.names.items()}
        owners = {self.model.owner(name) for name in self.axes}
        forwards = {}
        for place, tensors in self._tensors.items():
            mixture = modules[place.rpartition(".")[0]]
            going = sorted(set(range(self.size)) - set(kept[place]))
            routers = {tensor.shape for tensor, _ in tensors if tensor.ndim == 2}
            others = [each for each in mixture.modules() if isinstance(each, nn.Linear) and each not in owners]
            forwards[mixture] = partial(_Unrouted(self.size, going, routers, others).run, mixture.forward)
        return method_replaced("forward", forwards)

    def cut(self, kept: Kept) -> None:
        for place, tensors in self._tensors.items():
            for tensor, axis in tensors:
                keep(tensor, axis, kept[place])
        self.model.blueprint.adopt(self.changes(len(kept[place])))


class _Unrouted(Interceptor):
    """Lowers some experts' logits, and their scores again where those are ranked, as a bias may have been added.

    A router may multiply by a copy of its weights, so it is known by its shape, which `others` may have too.
    """

    def __init__(self, size: int, going: list[int], routers: set[torch.Size], others: list[nn.Linear]) -> None:
        super().__init__()
        self._others = others
        self._size, self._going, self._routers = size, torch.tensor(going, dtype=torch.long), routers

    def run(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self:
            return forward(*args, **kwargs)

    def call(self, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if func in (torch.topk, Tensor.topk) and self._size in (args[0].shape[-1], args[0].shape[1:].numel()):
            return func(self._lowered(args[0].reshape(-1, self._size)).view(args[0].shape), *args[1:], **kwargs)
        output = func(*args, **kwargs)
        return self._lowered(output) if func is functional.linear and self._is_router(args[1]) else output

    def _is_router(self, weight: Tensor) -> bool:
        return weight.shape in self._routers and not any(weight is layer.weight for layer in self._others)

    def _lowered(self, scores: Tensor) -> Tensor:
        return scores.index_fill(-1, self._going.to(scores.device), _NEVER)


def _takes_choices(holder: nn.Module) -> bool:
    """As most do: the tokens, each one's experts, and their gates."""
    return len(inspect.signature(holder.forward).parameters) == 3


def _takes_gated_tokens(holder: nn.Module) -> bool:
    """As Llama 4's do: all the tokens for each expert in turn, times gates that are zero unless it was chosen."""
    return len(inspect.signature(holder.forward).parameters) == 1


def _routed(segment: Segment, index: int, holder: nn.Module, count: int) -> list[tuple[Tensor, Tensor]]:
    """For each of a token's choices, the expert and the norm of what it adds."""
    found = []

    def watch_choices(module: nn.Module, args: Any, kwargs: Any, output: Tensor) -> None:
        tokens, experts, gates = inspect.signature(module.forward).bind(*args, **kwargs).args
        for expert, gate in zip(experts.split(1, -1), gates.split(1, -1), strict=True):
            found.append((expert.flatten(), module.forward(tokens, expert, gate).float().norm(dim=-1).flatten()))

    def watch_outputs(module: nn.Module, args: Any, kwargs: Any, output: Tensor) -> None:
        for expert, norms in enumerate(output.float().norm(dim=-1).view(count, -1)):
            found.append((torch.full_like(norms, expert, dtype=torch.long), norms))

    with holder.register_forward_hook(watch_choices if _takes_choices(holder) else watch_outputs, with_kwargs=True):
        segment.run(index)
    return found
