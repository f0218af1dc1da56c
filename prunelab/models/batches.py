"""Calling a network on a batch: a tensor, a tuple or a dict."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.compat.torch import register_pytree_node, tree_leaves, tree_map, tree_map_only
from prunelab.core.errors import InputError

LABEL_KEYS = ("labels", "label")
REFERENCES = "reference_bytes"  # each example's target text in UTF-8, padded as labels are
POOLED_TOKENS = "pooled_tokens"  # the attention mask without a prompt that isn't part of the embedding
DENSE_INPUTS = "dense_inputs"  # the same texts for a dense model with another tokenizer
PLACES = "text_places"  # which row and column of the test data each text is from
NOT_INPUTS = (*LABEL_KEYS, REFERENCES, POOLED_TOKENS, DENSE_INPUTS, PLACES)
_MEDIA_KEYS = ("pixel_values", "input_features", "input_values")
_MASK_KEYS = ("attention_mask", "decoder_attention_mask")


@dataclass
class OwnBatch:
    """A batch of any shape, with the function that runs a network on it."""

    content: Any
    run: Callable[[nn.Module, Any], Any]
    samples: int


register_pytree_node(
    OwnBatch,
    lambda batch: ([batch.content], (batch.run, batch.samples)),
    lambda children, rest: OwnBatch(next(iter(children)), *rest),
)


def plain(batch: Any) -> Any:
    """A tokenizer's output as an ordinary dict."""
    return dict(batch) if isinstance(batch, Mapping) else batch


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(plain(value)) if isinstance(leaf, Tensor)]


def first_tensor(value: Any) -> Tensor:
    tensors = tensors_in(value)
    if not tensors:
        raise InputError(f"Expected a tensor, or a tuple or dict of tensors, but got {type(value).__name__}.")
    return tensors[0]


def moved(value: Any, device: torch.device) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), plain(value))


def sample_count(batch: Any) -> int:
    return batch.samples if isinstance(batch, OwnBatch) else len(main_input(batch))


def main_input(batch: Any) -> Tensor:
    """The token ids, or else the first tensor."""
    if isinstance(batch, OwnBatch):
        return main_input(batch.content) if divisible(batch) else torch.empty(batch.samples)
    return first_tensor(batch.get("input_ids", batch) if isinstance(batch, Mapping) else batch)


def divisible(batch: Any) -> bool:
    """Whether each tensor has a row for each sample. A text's images needn't, even where the counts agree."""
    if isinstance(batch, OwnBatch):
        # A list inside it may have an item for each sample, so it counts as a leaf that isn't a tensor.
        leaves = tree_leaves(batch.content, lambda node: isinstance(node, list | tuple) and node is not batch.content)
        return all(isinstance(leaf, Tensor) and leaf.ndim for leaf in leaves) and divisible(batch.content)
    if isinstance(batch, Mapping) and "input_ids" in batch and any(key.startswith(_MEDIA_KEYS) for key in batch):
        return False
    count = sample_count(batch)
    return all(tensor.shape[:1] in ((), (count,)) for tensor in tensors_in(batch))


def leading(batch: Any, count: int) -> Any:
    """The first samples of a batch, or all of one that can't be divided."""
    return sliced(batch, 0, count) if divisible(batch) else plain(batch)


def pieces(batch: Any, size: int) -> list[Any]:
    """A batch in runs of `size` samples, or whole if it can't be divided."""
    starts = range(0, sample_count(batch), size)
    return [sliced(batch, start, start + size) for start in starts] if divisible(batch) else [plain(batch)]


def sliced(batch: Any, start: int, stop: int) -> Any:
    if isinstance(batch, OwnBatch):
        return OwnBatch(sliced(batch.content, start, stop), batch.run, len(range(batch.samples)[start:stop]))
    count = sample_count(batch)
    return tree_map_only(
        Tensor, lambda tensor: tensor[start:stop] if tensor.shape[:1] == (count,) else tensor, plain(batch)
    )


def joined(batches: list[Any]) -> tuple[Any, list[Any]]:
    """One batch of those that have the commonest shape, and which they are. Or the first, if it can't be divided."""
    if not divisible(batches[0]):
        return batches[0], batches[:1]
    by_shape = defaultdict(list)
    for batch in filter(divisible, batches):
        by_shape[tuple(tensor.shape[1:] for tensor in tensors_in(batch))].append(batch)
    alike = max(by_shape.values(), key=lambda group: sum(map(sample_count, group)))
    return concatenated(alike), alike


def concatenated(batches: list[Any]) -> Any:
    """Batches whose samples have one shape, as one."""

    def join(first: Any, *others: Any) -> Any:
        if _is_plain_list(first):
            return [item for each in (first, *others) for item in each]
        return torch.cat([first, *others]) if isinstance(first, Tensor) and first.ndim else first

    if isinstance(batches[0], OwnBatch):
        content = tree_map(join, *(batch.content for batch in batches))
        return OwnBatch(content, batches[0].run, sum(map(sample_count, batches)))
    return tree_map(join, *map(plain, batches), is_leaf=_is_plain_list)


def _is_plain_list(value: Any) -> bool:
    """Such as the samples' file names."""
    return isinstance(value, list | tuple) and not tensors_in(value)


def first_samples(batches: Iterable[Any], count: int | None) -> Iterator[Any]:
    """The batches, cut off after `count` samples in all."""
    for batch in batches:
        if count is not None and sample_count(batch) >= count:
            yield leading(batch, count)
            return
        yield plain(batch)
        count = None if count is None else count - sample_count(batch)


def split_by_tokens(batches: Iterable[Any], tokens: int) -> Iterator[Any]:
    """Cut batches of token ids down to about that many tokens each. Other batches stay whole."""
    for batch in batches:
        inputs = main_input(batch)
        if inputs.ndim != 2 or inputs.is_floating_point():
            yield batch
        else:
            yield from pieces(batch, max(1, tokens // inputs.shape[1]))


def unpadded(batches: Iterable[Any]) -> Iterator[Any]:
    """Padded batches of text as single samples. Once tokens are routed to experts, no mask tells which are padding."""
    for batch in batches:
        is_padded = isinstance(batch, Mapping) and real_tokens(batch) and divisible(batch)
        if not is_padded or any(key.startswith("decoder_") for key in batch):
            yield batch
            continue
        for sample in pieces(batch, 1):
            real = sample["attention_mask"].bool()
            if real.any():
                by_token = [key for key, value in sample.items() if getattr(value, "shape", ())[:2] == real.shape]
                yield sample | {key: sample[key][real][None] for key in by_token}


def real_tokens(batch: Any) -> list[Tensor]:
    """The batch's masks that have any padding: (samples, positions), False there. A decoder has one of its own."""
    batch = batch.content if isinstance(batch, OwnBatch) else batch
    masks = [batch.get(key) for key in _MASK_KEYS] if isinstance(batch, Mapping) else []
    return [mask.bool() for mask in masks if mask is not None and mask.ndim == 2 and not mask.all()]


def without_padding(rows: Tensor, real: list[Tensor]) -> Tensor:
    """Drop the padding from (vectors, features), by each mask that has one position for each vector."""
    fitting = [mask.flatten() for mask in real if mask.numel() == len(rows)]
    return rows[torch.stack(fitting).all(0).to(rows.device)] if fitting else rows


def sample_lengths(batch: Any, rows: int) -> list[int] | None:
    """How many of that many vectors, with no padding among them, each sample has. None if that can't be told."""
    for mask in real_tokens(batch):
        if mask.sum() == rows:
            return mask.sum(1).tolist()
    count = sample_count(batch)
    return None if rows % count else [rows // count] * count


def call(network: nn.Module, batch: Any) -> Any:
    """Run a network on the inputs of a batch, never on its labels.

    A dict gives keyword arguments. A tuple gives as many positional arguments as `forward` requires.
    """
    if isinstance(batch, OwnBatch):
        return batch.run(network, batch.content)
    if isinstance(batch, Mapping):
        named = {key: value for key, value in batch.items() if key not in NOT_INPUTS}
        inputs, keywords = _bind_dict(network, named, batch)
        return network(*inputs, **keywords)
    return network(*positional_inputs(network, batch))


def positional_inputs(network: nn.Module, batch: Any) -> tuple[Any, ...]:
    return tuple(batch[: max(1, len(_required_arguments(network)))]) if isinstance(batch, tuple | list) else (batch,)


def prediction(output: Any) -> Tensor:
    """The logits in a network's output, or else its first tensor."""
    return output["logits"] if isinstance(output, Mapping) and "logits" in output else first_tensor(output)


def _forward_parameters(network: nn.Module) -> Mapping[str, inspect.Parameter]:
    forward = getattr(network, "_orig_mod", network).forward  # torch.compile hides the signature
    return _method_parameters(forward.__func__) if inspect.ismethod(forward) else inspect.signature(forward).parameters


@lru_cache
def _method_parameters(function: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(MethodType(function, object())).parameters


def _required_arguments(network: nn.Module) -> list[str]:
    return [
        name
        for name, parameter in _forward_parameters(network).items()
        if parameter.default is parameter.empty and parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
    ]


def _bind_dict(network: nn.Module, named: dict[str, Any], batch: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    parameters = _forward_parameters(network)
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    keywords = {key: value for key, value in named.items() if takes_any or key in parameters}
    missing = [name for name in _required_arguments(network) if name not in keywords]
    if not missing:
        return (), keywords
    if missing == ["batch"]:
        return (batch,), {}
    unused = [key for key in named if key not in parameters and key != "attention_mask"]
    if len(missing) == len(unused) == 1:  # forward(self, tokens) given {"input_ids": ...}
        keywords.pop(unused[0], None)
        return (), {**keywords, missing[0]: named[unused[0]]}
    raise InputError(
        f"{type(network).__name__}.forward needs {', '.join(missing)}, but the batch has {', '.join(batch)}. "
        "Name the batch's keys after the arguments."
    )
