"""Check on the model in hand that removing units gives what silencing them does.

A model's layout is inferred from its shapes, and a new architecture may wire them in a way that nobody foresaw.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.compat.overrides import Interceptor
from prunelab.compat.torch import tree_map_only
from prunelab.core.errors import first_line
from prunelab.core.paging import is_spilled, spilling
from prunelab.core.precision import HALF_DTYPES, is_out_of_memory
from prunelab.models.batches import call, first_tensor, leading, moved, prediction
from prunelab.models.blocks import find_blocks
from prunelab.models.blueprint import differing_setting
from prunelab.models.modes import calibrating, device_of
from prunelab.models.store import sharing_copy
from prunelab.models.token_ids import ids_in
from prunelab.pruning.shrinking.base import Kept
from prunelab.pruning.shrinking.units import Transformer, UnavailableError, Unit

PlanCheck = Callable[[nn.Module], str | None]  # why a later step couldn't take a smaller model, if it couldn't
_TOKENS = 24
_TOLERANCE = 2e-3


class Proof:
    def __init__(self, network: nn.Module, batch: Any | None, check_plan: PlanCheck | None) -> None:
        self._model, self._check_plan = Transformer(network).model, check_plan
        self._network = network
        self._batch = next((each for each in _candidates(self._model, batch) if self._runs_on(each)), None)

    def check(self, kind: Unit, size: int) -> None:
        """Raise UnavailableError unless that many of a kind can stay."""
        for kept in kind.trials(size) if size < kind.size else ():
            fault = self.fault([kind], kept)
            if fault:
                raise UnavailableError(fault)

    def fault(self, kinds: Sequence[Unit], kept: Kept) -> str | None:
        """What goes wrong when a copy keeps only those units. The model itself doesn't change."""
        kinds = [kind for kind in kinds if kind.counts().keys() <= kept.keys()]
        whole = any(kind.reaches_head for kind in kinds)
        try:
            with spilling(any(map(is_spilled, self._model.parameters()))):
                twin = Transformer(sharing_copy(self._network))  # cutting replaces tensors, and writes to none
                for kind in [kind.on(twin) for kind in kinds]:
                    kind.cut(kept)
            reloaded = twin.blueprint.built({})
            fault = _rebuilding_fault(twin.model, reloaded) or (self._check_plan and self._check_plan(twin.model))
            if fault or self._batch is None:
                return fault
            batch = smaller_batch = self._batch
            with ExitStack() as silence:
                for kind in kinds:
                    silence.enter_context(kind.silenced(kept))
                    batch, smaller_batch = kind.before_and_after(batch, kept) or (batch, smaller_batch)
                expected = self._outputs(self._model, batch, whole)
            found = [self._outputs(each, smaller_batch, whole) for each in (twin.model, _filled(reloaded, twin.model))]
            for kind in kinds if expected.shape != found[0].shape else ():
                expected = kind.remaining_outputs(expected, kept)
        except Exception as error:  # a model's own code fails in its own ways
            if is_out_of_memory(error) or isinstance(error, OSError):
                raise
            return f"the model doesn't run with fewer ({first_line(error).rstrip('.'):.200})"
        # Rescaling the norms rounds them to their own dtype.
        rounding = 4 * max(torch.finfo(each.dtype).eps for each in self._model.parameters()) if whole else 0
        if any((each - expected).norm() > max(_TOLERANCE, rounding) * expected.norm() for each in found):
            return "the model that is left computes something else than this one does without them"
        return None

    def _runs_on(self, batch: Any) -> bool:
        try:
            return bool(self._outputs(self._model, batch, whole=False).isfinite().all())
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return False

    def _outputs(self, model: Any, batch: Any, whole: bool) -> Tensor:
        batch = moved(batch, device_of(model))
        with calibrating(model), _Widened(), torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)  # some models hide random patches even in eval mode
            return (prediction(call(model, batch)) if whole else first_tensor(call(model.base_model, batch))).float()


def _candidates(model: Any, batch: Any | None) -> Iterator[Any]:
    """Small made-up inputs, and then a real example."""
    config, generator = model.config.get_text_config(), torch.Generator().manual_seed(0)
    vocabulary = getattr(config, "vocab_size", None) or 1
    length = min(_TOKENS, max(2, (getattr(config, "max_position_embeddings", None) or _TOKENS) // 2))
    tokens = torch.randint(min(3, vocabulary - 1), vocabulary, (1, length), generator=generator)
    tokens[torch.isin(tokens, torch.tensor(sorted(ids_in(model.config)), dtype=torch.long))] = vocabulary // 2
    side = getattr(config, "image_size", None)
    shapes = {
        "pixel_values": (1, getattr(config, "num_channels", 3), *[side if isinstance(side, int) else 224] * 2),
        "input_features": (1, getattr(config, "num_mel_bins", 80), 2 * getattr(config, "max_source_positions", 50)),
        "input_values": (1, 4000),
    }
    name = model.main_input_name
    inputs = {name: torch.randn(shapes[name], generator=generator) if name in shapes else tokens}
    yield inputs | {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else inputs
    if batch is not None:
        yield leading(batch, 1)


def _rebuilding_fault(cut: nn.Module, reloaded: nn.Module | None) -> str | None:
    """`reloaded` is what `from_pretrained` would build from the new config."""
    if reloaded is None:
        return "the config can't describe the model that is left"
    own = cut.state_dict()
    for name, tensor in reloaded.state_dict().items():
        if name not in own or own[name].shape != tensor.shape:
            return f"the config would give {name} another shape than it is left with"
    # A window or a scale that follows from a block's place may not show on a short input.
    names = {module: name for name, module in reloaded.named_modules()}
    for block in find_blocks(reloaded):
        found = differing_setting(block, cut.get_submodule(names[block]))
        if found:
            return f"the config would give {f'{names[block]}.{found[0]}'.rstrip('.')} another {found[1]} than it has"
    return None


def _filled(empty: Any, model: nn.Module) -> nn.Module:
    """A model on the meta device, given another's tensors."""
    for name, module in empty.named_modules(remove_duplicate=False):
        source = model.get_submodule(name)
        plain = [(key, value) for key, value in vars(module).items() if isinstance(value, Tensor)]
        for key, _ in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False), *plain]:
            setattr(module, key, getattr(source, key))
    return empty


class _Widened(Interceptor):
    """Compute in fp32, since the rounding of 16 bits would hide a small miswiring."""

    def call(self, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        name = getattr(func, "__name__", "")
        if name not in ("__get__", "__set__", "__setitem__", "size", "dim") and not re.search(r"[^_]_$", name):
            args, kwargs = tree_map_only(Tensor, _in_fp32, (args, kwargs))
        elif name != "__get__" and len(args) > 1 and isinstance(args[0], Tensor) and args[0].is_floating_point():
            args = (args[0], *tree_map_only(Tensor, lambda each: _like(args[0], each), args[1:]))
        return func(*args, **kwargs)


def _in_fp32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALF_DTYPES else tensor


def _like(written: Tensor, tensor: Tensor) -> Tensor:
    return tensor.to(written.dtype) if tensor.is_floating_point() else tensor
