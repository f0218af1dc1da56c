"""Find the layer that a network runs last, which needn't be the one that it declares last."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from torch import fx, nn

from prunelab.models.batches import call, leading, moved
from prunelab.models.modes import calibrating, device_of
from prunelab.models.store import sharing_copy
from prunelab.models.targets import Target, is_matrix_layer

_RUNS_LAST = "_runs_last"  # on that layer, once it is known


def find_last_layer(network: nn.Module, example: Callable[[], Any | None]) -> None:
    """Run the network on an example to find out, if its code alone doesn't say."""
    layers = _layers(network)
    is_pretrained = any(hasattr(module, "base_model_prefix") for module in network.modules())
    if is_pretrained or len(layers) < 2 or _known(network, layers) is not None:
        return
    called: list[nn.Module] = []
    with ExitStack() as hooks, suppress(Exception), calibrating(network):  # the batch may not be the forward's
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(lambda module, *_: called.append(module)))
        call(network, moved(leading(example(), 1), device_of(network)))
        vars(called[-1])[_RUNS_LAST] = True


def last_layer(network: nn.Module) -> nn.Module | None:
    """None if nothing but the order of their declaration tells."""
    layers = _layers(network)
    known = _known(network, layers)
    if known is not None:
        return known
    shapes = {layer: Target("weight", layer).shape for layer in layers if hasattr(layer.weight, "shape")}
    widths = {layer: getattr(layer, "in_channels", inputs) for layer, (_, inputs) in shapes.items()}
    unread = [layer for layer, (outputs, _) in shapes.items() if all(width % outputs for width in widths.values())]
    last_is_read = layers and layers[-1] in shapes and shapes[layers[-1]][0] in widths.values()
    return unread[0] if len(unread) == 1 and last_is_read else None


def _layers(network: nn.Module) -> list[nn.Module]:
    return [module for module in network.modules() if is_matrix_layer(module)]


def _known(network: nn.Module, layers: list[nn.Module]) -> nn.Module | None:
    seen = [layer for layer in layers if vars(layer).get(_RUNS_LAST)]
    if seen:
        return seen[-1]
    if type(network) is nn.Sequential and is_matrix_layer(network[-1]):
        return network[-1]
    # Tracing runs the network's code on placeholders, so it gets a copy that shares the tensors.
    with suppress(Exception):  # as when the code branches on its inputs
        copy = sharing_copy(network).eval()
        names = [node.target for node in _Tracer().trace(copy).nodes if node.op == "call_module"]
        called = [network.get_submodule(str(name)) for name in names]
        return next(module for module in reversed(called) if module in layers)
    return None


class _Tracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return is_matrix_layer(m) or super().is_leaf_module(m, module_qualified_name)
