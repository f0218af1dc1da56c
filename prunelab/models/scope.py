"""Which of a network's weights are pruned, and why each of the others is not."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import Tensor, nn

from prunelab.core.errors import InputError, nearest
from prunelab.models.heads import IS_NEW
from prunelab.models.kinds import target_at
from prunelab.models.kinds.parametrised import Opaque
from prunelab.models.kinds.recurrent import RECURRENT
from prunelab.models.last_layer import last_layer
from prunelab.models.routers import find_routers
from prunelab.models.targets import Target, is_matrix_layer, is_norm
from prunelab.models.timm import classifiers, is_timm

Patterns = list[str] | str | None  # the list comes first, so that a flag's [a, b] is read as one

_HEAD_NAMES = {"head", "lm_head", "classifier"}
_TOP_HEAD_NAMES = {"out", "output", "logits"}  # deeper down, these are often parts of attention
UNKNOWN_KIND = "not a kind of layer that is pruned by default"
OPAQUE = "under a parametrisation that might not keep the zeros"


@dataclass(frozen=True)
class Scope:
    """The targets in the order that the network declares them, and the reason for each parameter left alone."""

    targets: list[Target]
    skipped: dict[str, str]

    def left_dense(self, network: nn.Module) -> dict[str, float]:
        """For each reason, the share of all the matrices' weights that it spares. The largest comes first."""
        sizes = {path: weight.numel() for path, weight in network.named_parameters() if _is_matrix(weight)}
        spared = Counter[str]()
        for path, reason in self.skipped.items():
            spared[reason] += sizes.get(path, 0)
        return {reason: size / sum(sizes.values()) for reason, size in spared.most_common() if size}


def _is_matrix(weight: Tensor) -> bool:
    return sum(size > 1 for size in weight.shape) > 1


class Selection(NamedTuple):
    """The patterns that choose a scope."""

    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()


def selection_of(include: Patterns, exclude: Patterns) -> Selection:
    return Selection(as_patterns(include), as_patterns(exclude))


def as_patterns(patterns: Patterns) -> tuple[str, ...]:
    return (patterns,) if isinstance(patterns, str) else tuple(map(str, patterns or ()))


def find_scope(
    network: nn.Module, include: Sequence[str] = (), exclude: Sequence[str] = (), include_key: str = "pruning.include"
) -> Scope:
    """Select by glob patterns over module names, or by layer type names. A module stands for all that is in it."""
    modules = dict(network.named_modules(remove_duplicate=False))
    uses: dict[nn.Parameter, list[Target]] = defaultdict(list)  # a tied weight has several
    for path, parameter in network.named_parameters(remove_duplicate=False):
        uses[parameter].append(target_at(path, modules))
    candidates = [use for tied in uses.values() for use in tied]
    for key, patterns in ((include_key, include), ("pruning.exclude", exclude)):
        _check_patterns(key, patterns, candidates, modules)

    heads, routers = output_heads(network), find_routers(candidates, modules)
    heads = {*heads, *(module for module in modules.values() if vars(module).get(IS_NEW))}
    # Naming a module that holds nothing else to prune selects the matrices that it holds itself.
    usual = {name for use in candidates if use.known for name in ["", *_lineage(use.path)]}
    targets, skipped = [], {}
    for tied in uses.values():
        excluded = any(_matches(pattern, use, modules) for pattern in exclude for use in tied)
        named = [use for use in tied if any(_names(pattern, use, usual) for pattern in include)]
        if named and not excluded:
            if isinstance(named[0], Opaque):
                raise InputError(
                    f"{include_key} names {named[0].path}, but its parametrisation wouldn't keep the zeros. "
                    "Remove that with torch.nn.utils.parametrize.remove_parametrizations first."
                )
            targets.append(named[0])
        elif reason := _protection(tied, heads, routers):
            skipped[tied[0].path] = reason
        elif excluded:
            skipped[tied[0].path] = "matches pruning.exclude"
        elif include and not any(_matches(pattern, use, modules) for pattern in include for use in tied):
            skipped[tied[0].path] = f"not in {include_key}"
        elif isinstance(tied[0], Opaque):
            skipped[tied[0].path] = OPAQUE
        elif unknown := [use for use in tied if not use.known]:
            skipped[tied[0].path] = f"{UNKNOWN_KIND} (it belongs to {type(unknown[0].module).__name__})"
        else:
            targets.append(tied[0])
    if not targets:
        raise InputError(
            f"No layer is selected. The network's weights are: {'; '.join(sorted(set(skipped.values()))) or 'none'}. "
            f"Name a layer in {include_key} to select it whatever its kind."
        )
    return Scope(targets, skipped)


def pretrained_models(network: nn.Module) -> dict[str, Any]:
    """The Hugging Face models that a network is or holds, by name, without those inside them."""
    models: dict[str, Any] = {}
    for name, module in network.named_modules():
        if hasattr(module, "base_model_prefix") and models.keys().isdisjoint(["", *_lineage(name)]):
            models[name] = module
    return models


def model_to_shrink(network: nn.Module) -> Any | None:
    """The network's Hugging Face model, whose config must follow its shapes."""
    models = pretrained_models(network)
    if len(models) > 1:
        raise InputError(
            f"The network holds several models ({', '.join(models)}), but a pattern that shrinks takes one. "
            "Call prune() on that one, before training."
        )
    return next(iter(models.values()), None)


def _lineage(path: str) -> list[str]:
    parts = path.split(".")
    return [".".join(parts[:length]) for length in range(1, len(parts) + 1)]


def _type_names(module: nn.Module) -> set[str]:
    return {cls.__name__ for cls in type(module).__mro__} - {"Module", "object"}


def _matches(pattern: str, target: Target, modules: dict[str, nn.Module]) -> bool:
    return any(
        fnmatchcase(name, pattern) or (name in modules and pattern in _type_names(modules[name]))
        for name in ["", *_lineage(target.path)]
    )


def _names(pattern: str, target: Target, usual: set[str]) -> bool:
    """Whether a pattern spells out this very layer. `*` and `Linear` must not sweep in an output head."""
    owner, bare = target.path.rpartition(".")[0], target.in_products and not target.known
    if (bare or target.attribute == "weight") and not is_matrix_layer(target.module):
        spelled = pattern.endswith(owner.rpartition(".")[2]) and fnmatchcase(owner, pattern)
        if owner not in usual and (spelled or pattern in _type_names(target.module)):
            return True
    last_name = target.name.rpartition(".")[2]
    return any(
        pattern.endswith(last_name + suffix) and fnmatchcase(target.name + suffix, pattern)
        for suffix in ("", ".weight" if target.attribute == "weight" else "")
    )


def _check_patterns(key: str, patterns: Sequence[str], candidates: list[Target], modules: dict[str, nn.Module]) -> None:
    for pattern in patterns:
        if any(_matches(pattern, target, modules) for target in candidates):
            continue
        layers = [target for target in candidates if target.weight.ndim > 1]
        names = [target.name for target in layers] + [type(target.module).__name__ for target in layers]
        endings = [f"*.{name.rpartition('.')[2]}" for name in names if "." in name]
        raise InputError(
            f"{key} has {pattern!r}, which matches no layer's name or type. "
            f"The nearest are: {nearest(pattern, names + endings)}."
        )


def output_heads(network: nn.Module) -> set[nn.Module]:
    """The layers that turn features into predictions."""
    layers = {name: module for name, module in network.named_modules() if is_matrix_layer(module)}
    models = pretrained_models(network).values()
    bodies = [body for model in models if isinstance(body := getattr(model, "base_model", None), nn.Module)]
    if bodies:
        heads = set(layers.values()).difference(*(body.modules() for body in bodies))
        declared = (getattr(model, "get_output_embeddings", lambda: None)() for model in models)
        heads |= {head for model in models if is_timm(model.config) for head in classifiers(model)}
        return heads | {head for head in declared if head is not None}
    named = [
        module
        for name, module in layers.items()
        if _HEAD_NAMES & set(name.split(".")) or name.removeprefix("_orig_mod.") in _TOP_HEAD_NAMES
    ]
    alone = len(layers) < 2 and not any(isinstance(module, RECURRENT) for module in network.modules())
    if alone:
        return set()
    last = last_layer(network)
    if last is None:
        return set((named or list(layers.values()))[-1:])
    return {last, *named[-1:]}


def _protection(tied: list[Target], heads: set[nn.Module], routers: set[Target]) -> str | None:
    """Why a weight is left alone by default, if it is."""
    for use in tied:
        reason = _own_protection(use, heads, routers)
        if reason:
            return reason if use is tied[0] else f"tied to {use.name} ({reason})"
    return None


def _own_protection(target: Target, heads: set[nn.Module], routers: set[Target]) -> str | None:
    module = target.module
    if "bias" in target.attribute:
        return "bias"
    if is_norm(module):
        return "norm"
    if isinstance(module, nn.Embedding | nn.EmbeddingBag) or "embeddings" in target.name.split("."):
        return "embedding"
    if module in heads:
        return "output head"
    if any(part.startswith("lora_") for part in target.name.split(".")):
        return "adapter"
    return "router" if target in routers else None
