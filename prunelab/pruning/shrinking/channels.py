"""Remove a convolutional network's channels, with all that is coupled to them, through Torch-Pruning's graph."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from math import gcd, lcm
from typing import Any, cast

import torch
from torch import Tensor, nn

from prunelab.core.errors import InputError, first_line, required, some
from prunelab.core.notes import note
from prunelab.models.batches import leading, moved
from prunelab.models.modes import device_of, differentiating, evaluating
from prunelab.models.scope import Selection, find_scope, model_to_shrink
from prunelab.models.slicing import resize
from prunelab.models.targets import CONVOLUTIONS, TRANSPOSED_CONVOLUTIONS, Target, is_matrix_layer
from prunelab.models.timm import NARROWED, is_timm
from prunelab.pruning.shrinking.base import Kept, Shrinker, ShrinkingContext
from prunelab.pruning.shrinking.channel_ranking import rank_by_error, rank_with
from prunelab.pruning.shrinking.channel_refit import ChannelRefit
from prunelab.pruning.shrinking.coupling import Coupling, can_be_refitted
from prunelab.pruning.shrinking.rehearsal import all_outputs, comparable_outputs, copy_of, difference, zero_inputs
from prunelab.pruning.shrinking.units import highest

_NOT_TRACED = "no output depends on its channels"

Widths = dict[str, int]


class Channels(Shrinker):
    """Each set of coupled channels goes by the name of its first layer, and gives up the same share."""

    def __init__(self, network: nn.Module, sparsity: float, selection: Selection, multiple: int, batch: Any) -> None:
        self._multiple = multiple
        self._library = required("torch_pruning", "pruning.pattern=channels", "channels")
        self._pretrained = model_to_shrink(network)
        has_config = self._pretrained is not None and not is_timm(self._pretrained.config)  # which states no widths
        self._config = self._pretrained.config if self._pretrained is not None and has_config else None
        self._check(network, narrowed=any(selection))
        self._example = moved(leading(batch, 1), device_of(network))
        self._modes = [False, True] if _runs_in_training(network, self._example) else [False]
        scope = find_scope(network, *selection)
        chosen = {target.module: target for target in scope.targets if target.observable}
        self._chosen = [target.name for target in chosen.values()]
        self._roots: dict[str, Target] = {}
        self._parts: dict[str, int] = {}  # grouped layers need the same count from each of their groups
        members: dict[str, list[Target]] = {}
        skipped = scope.skipped | {target.path: _NOT_TRACED for target in scope.targets}
        with self._graph(network) as graph:
            for group in graph.get_all_groups(root_module_types=(*CONVOLUTIONS, *TRANSPOSED_CONVOLUTIONS, nn.Linear)):
                layers = [dep.target.module for dep, _ in group if graph.is_out_channel_pruning_fn(dep.handler)]
                own = [target for module, target in chosen.items() if module in layers]
                if all(layer in chosen for layer in layers if is_matrix_layer(layer)):
                    first = chosen[group[0].dep.target.module]
                    root = next((target for target in own if target.shape[0] == len(group[0].idxs)), first)
                    self._roots[root.name], members[root.name] = root, own
                    skipped = {path: why for path, why in skipped.items() if path not in (t.path for t in own)}
                    self._parts[root.name] = lcm(*(_group_count(dep.target.module) for dep, _ in group))
                else:
                    skipped |= {target.path: "its channels are coupled to a layer that is left alone" for target in own}
        if not self._roots:
            raise InputError("pruning.pattern is channels, but each layer's are coupled to one that is left alone.")
        self.network, self.sparsity, self._units_before = network, sparsity, self.units()
        self._widths = self._wanted_widths()
        faults = self._faults()
        if len(faults) == len(self._roots) or (faults and self._config is not None):
            raise _refusal(*next(iter(faults.items())))
        for name, fault in faults.items():
            skipped |= {target.path: fault for target in members[name]}
            del self._roots[name], self._widths[name], self._parts[name]
        super().__init__(network, sparsity)
        self.skipped = {name: why for name, why in skipped.items() if why not in ("norm", "bias")}
        self.notes += [f"{name} keeps its channels: {fault}" for name, fault in faults.items()]
        untraced = [path for path, why in skipped.items() if why == _NOT_TRACED]
        if untraced:
            self.notes.append(f"These keep their size, as no output depended on their channels: {some(untraced)}")
        if True not in self._modes:
            self.notes.append("The network doesn't run on its inputs alone in training mode, so that wasn't checked")
        self.settle_on(self.units().values(), self._widths.values(), "channels", "widths come in whole steps")

    def units(self) -> dict[str, int]:
        return {name: root.shape[0] for name, root in self._roots.items()}

    def survivors(self, count: int) -> int:
        """A width that a later pattern divides must stay so."""
        step = gcd(count, self._multiple)
        return step * super().survivors(count // step)

    @cached_property
    def couplings(self) -> dict[str, Coupling]:
        """In the dense network."""
        names = {module: name for name, module in self.network.named_modules()}
        with self._graph(self.network) as graph:
            return {
                name: Coupling.of(graph, _coupled(graph, root.module, range(root.shape[0])), names)
                for name, root in self._roots.items()
            }

    def choose(self, context: ShrinkingContext) -> Kept:
        return self._kept_by(self._scores(context))

    def _scores(self, context: ShrinkingContext) -> dict[str, Tensor]:
        context = not_offloaded(context)
        if context.method:
            return rank_with(context.method, self.couplings, context)
        ranks = rank_by_error(self.couplings, context, measures_harm=False) if context.ranking == "error" else {}
        return {name: each.scores for name, each in ranks.items()}

    def _kept_by(self, scores: Mapping[str, Tensor]) -> Kept:
        """A set that has no scores goes by the norms of its weights."""
        unscored = [name for name in self._roots if name not in scores]
        if unscored:
            scores = {**self._norms(unscored), **scores}
        kept = {name: self._pick(name, scores[name].cpu(), self._widths) for name in self._roots}
        fault = self._rehearse(kept)
        if fault:
            raise _refusal("the network", fault)
        return kept

    def _norms(self, names: Sequence[str]) -> dict[str, Tensor]:
        norms, norm = {}, self._library.importance.GroupMagnitudeImportance(p=2, normalizer=None)
        with self._graph(self.network) as graph:
            for name in names:
                root = self._roots[name]
                try:
                    norms[name] = norm(_coupled(graph, root.module, range(root.shape[0])))
                except IndexError:  # the library can't score across a depthwise convolution with a multiplier
                    norms[name] = root.matrix().norm(dim=1)
                    note("Channels were ranked by the layer's own weights alone", name)
        return norms

    def _pick(self, name: str, scores: Tensor, widths: Widths) -> list[int]:
        """A grouped convolution has one set of input columns, so each of its groups keeps the same places."""
        parts = scores.view(self._parts[name], -1)
        places = highest(parts.sum(0), widths[name] // len(parts))
        return [part * parts.shape[1] + place for part in range(len(parts)) for place in places]

    def cut(self, kept: Kept) -> None:
        self._cut(self.network, kept)
        if self._pretrained is not None and self._config is None:
            self._pretrained.config.update({NARROWED: True})
        if self._config is not None:
            body: Any = cast(Any, self._pretrained).base_model
            widths = [stage.layers[-1].layer[-1].convolution.out_channels for stage in body.encoder.stages]
            self._config.update(
                {"embedding_size": body.embedder.embedder.convolution.out_channels, "hidden_sizes": widths}
            )

    @contextmanager
    def refitting(self, kept: Kept, context: ShrinkingContext) -> Iterator[None]:
        if not context.refit:
            yield
            return
        dense = copy_of(self.network)
        readers = [each.layer.name for one in self.couplings.values() for each in one.slices if not each.is_output]
        layers = [name for name in dict.fromkeys(self._chosen + readers) if can_be_refitted(dense.get_submodule(name))]
        outputs = self._outputs_kept(kept)
        yield
        ChannelRefit(dense, outputs, layers, not_offloaded(context)).run()

    def _outputs_kept(self, kept: Kept) -> dict[str, list[int]]:
        """Of each layer and each batch norm that is about to lose some."""
        going: dict[nn.Module, set[int]] = defaultdict(set)
        with self._graph(self.network) as graph:
            for dependency, places in chain.from_iterable(self._going(graph, self.network, kept)):
                if graph.is_out_channel_pruning_fn(dependency.handler):
                    going[dependency.target.module].update(places)
            modules = [(name, module) for name, module in self.network.named_modules() if module in going]
            sizes = {name: (graph.get_out_channels(module), going[module]) for name, module in modules}
        return {name: sorted(set(range(size)) - places) for name, (size, places) in sizes.items() if size}

    def _cut(self, network: nn.Module, kept: Kept) -> None:
        before = dict(network.named_parameters())
        with self._graph(network) as graph:
            for group in self._going(graph, network, kept):
                group.prune()
        for path, made in dict(network.named_parameters()).items():  # by the library, in place of the network's own
            if made is not before[path]:
                resize(before[path], made.detach())
                owner, _, name = path.rpartition(".")
                setattr(network.get_submodule(owner), name, before[path])

    def _going(self, graph: Any, network: nn.Module, kept: Kept) -> Iterator[Any]:
        for name, channels in kept.items():
            going = sorted(set(range(self._units_before[name])) - set(channels))
            if going:
                yield _coupled(graph, network.get_submodule(name), going)

    def _check(self, network: nn.Module, narrowed: bool) -> None:
        computed = [name for name, module in network.named_modules() if _is_computed(module)]
        if computed:
            raise InputError(
                f"pruning.pattern is channels, but the weights of {some(computed)} are computed from others. "
                "Remove the parametrisation first, or use a pattern that masks."
            )
        if self._config is not None and self._config.model_type != "resnet":
            raise InputError(
                f"pruning.pattern is channels, but the network is a {self._config.model_type}, and of Hugging Face's "
                "models only resnet and timm's can have other widths. For a transformer, use neurons, heads or layers."
            )
        if self._config is not None and narrowed:
            raise InputError(
                "A resnet's config sets widths by stage, so leave pruning.include and pruning.exclude out."
            )
        if any(isinstance(module, nn.MultiheadAttention) for module in network.modules()):
            raise InputError("pruning.pattern is channels, which isn't for networks with attention. Use row or column.")

    def _wanted_widths(self) -> Widths:
        if self._config is None:
            return {name: parts * self.survivors(self.units()[name] // parts) for name, parts in self._parts.items()}
        config = deepcopy(self._config)
        config.update(self._resnet_sizes())
        model: Any = self._pretrained
        with torch.device("meta"):
            smaller = type(model)(config)
        if smaller.state_dict().keys() != model.state_dict().keys():
            raise InputError(f"At pruning.sparsity {self.sparsity:g}, the resnet would lose a shortcut. Lower it.")
        twins = dict(zip(model.modules(), smaller.modules(), strict=True))
        return {
            name: len(twins[root.module].weight) if root.module in twins else self.survivors(root.shape[0])
            for name, root in self._roots.items()
        }

    def _resnet_sizes(self) -> dict[str, Any]:
        config: Any = self._config
        step = 4 if config.layer_type == "bottleneck" else 1  # a bottleneck is a quarter of its stage's width
        widths = [step * self.survivors(width // step) for width in config.hidden_sizes]
        return {"embedding_size": self.survivors(config.embedding_size), "hidden_sizes": widths}

    def _faults(self) -> dict[str, str]:
        """Why some sets can't lose channels. Tried with the first channels going, and with scattered ones."""
        generator = torch.Generator().manual_seed(0)
        trials = [
            {name: self._pick(name, scores(width), self._widths) for name, width in self.units().items()}
            for scores in (torch.ones, partial(torch.rand, generator=generator))
        ]
        if not any(map(self._rehearse, trials)):
            return {}
        alone = ((name, self._rehearse({name: kept[name]})) for name in self._roots for kept in trials)
        return {name: fault for name, fault in alone if fault}

    def _rehearse(self, kept: Kept) -> str | None:
        """Removing channels must equal zeroing them where they are read. Says what goes wrong, if anything does."""
        copy = copy_of(self.network)
        try:
            with self._graph(copy) as graph, ExitStack() as hooks:
                for dependency, channels in chain.from_iterable(self._going(graph, copy, kept)):
                    layer = dependency.target.module
                    if is_matrix_layer(layer) and graph.is_in_channel_pruning_fn(dependency.handler):
                        hooks.enter_context(layer.register_forward_pre_hook(partial(zero_inputs, channels)))
                zeroed = [comparable_outputs(copy, self._example, mode) for mode in self._modes]
            self._cut(copy, kept)
            removed = [comparable_outputs(copy, self._example, mode) for mode in self._modes]
        except (RuntimeError, ValueError, IndexError, AssertionError) as error:
            return f"the network doesn't run with fewer channels ({first_line(error).rstrip('.')})"
        return next(filter(None, map(difference, removed, zeroed)), None)

    @contextmanager
    def _graph(self, network: nn.Module) -> Iterator[Any]:
        def forward(model: nn.Module, batch: Any) -> list[Tensor]:
            return [output for output in all_outputs(model, batch, self._modes[-1]) if output.requires_grad]

        with evaluating(network):
            with differentiating(network, list(network.parameters())):
                graph = self._library.DependencyGraph().build_dependency(network, self._example, forward, verbose=False)
            yield graph


def not_offloaded(context: ShrinkingContext) -> ShrinkingContext:
    """An offloaded block runs on copies of its weights, so changes to them would be lost."""
    return replace(context, store=replace(context.store, offload="none"))


def _refusal(name: str, fault: str) -> InputError:
    return InputError(
        f"pruning.pattern is channels, but {name} can't lose any: {fault}. "
        "Leave the layers at fault alone with pruning.exclude, or use row, which masks them."
    )


def _runs_in_training(network: nn.Module, example: Any) -> bool:
    try:
        comparable_outputs(network, example, training=True)
    except (RuntimeError, ValueError, TypeError, AssertionError):  # a detector then wants its labels
        return False
    return True


def _is_computed(layer: nn.Module) -> bool:
    return is_matrix_layer(layer) and "weight" not in dict(layer.named_parameters(recurse=False))


def _coupled(graph: Any, layer: nn.Module, channels: Sequence[int]) -> Any:
    return graph.get_pruning_group(layer, graph.get_pruner_of_module(layer).prune_out_channels, list(channels))


def _group_count(layer: nn.Module) -> int:
    if isinstance(layer, CONVOLUTIONS + TRANSPOSED_CONVOLUTIONS):
        return 1 if layer.groups == layer.in_channels == layer.out_channels else layer.groups  # depthwise ones follow
    return layer.num_groups if isinstance(layer, nn.GroupNorm) else 1
