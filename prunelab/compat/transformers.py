"""transformers' private switches."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from prunelab.compat.overrides import overridden

_BATCHING = "_prunelab_batching"


@contextmanager
def without_fused_kernels(network: nn.Module) -> Iterator[None]:
    """Hub kernels replace whole layers, and grouped experts hide which tokens each expert gets."""
    key, configs = "_experts_implementation_internal", (getattr(module, "config", None) for module in network.modules())
    with (
        overridden("use_kernels", [(model, False) for model in network.modules() if vars(model).get("_use_kernels")]),
        overridden(key, [(config, "eager") for config in configs if hasattr(config, key)]),
    ):
        yield


def remember_batching(tokenizer: Any) -> None:
    """A tokenizer's backend keeps the truncation and the padding of its latest call, and would be saved with them."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is not None:
        vars(tokenizer)[_BATCHING] = backend.truncation, backend.padding


def restore_batching(tokenizer: Any) -> None:
    """To what `remember_batching` found."""
    if _BATCHING not in vars(tokenizer):
        return
    backend, (truncation, padding) = tokenizer.backend_tokenizer, vars(tokenizer)[_BATCHING]
    backend.no_truncation()
    backend.no_padding()
    if truncation:
        backend.enable_truncation(**truncation)
    if padding:
        backend.enable_padding(**padding)


@contextmanager
def without_load_report() -> Iterator[None]:
    """`from_pretrained` logs a table of the weights that it had to initialise."""

    def is_other(record: logging.LogRecord) -> bool:
        return "LOAD REPORT" not in record.getMessage()

    logger = logging.getLogger("transformers.modeling_utils")
    logger.addFilter(is_other)
    try:
        yield
    finally:
        logger.removeFilter(is_other)


def remember_revision(config: Any, revision: str | None) -> None:
    """Under the one key that transformers copies with a config, and doesn't save."""
    config._commit_hash = revision


def loaded_revision(config: Any) -> str | None:
    return getattr(config, "_commit_hash", None)


def loaded_names(model: Any, keys: Iterable[str], only_renamed: bool = False) -> dict[str, str]:
    """For each key of a checkpoint, its name in the model's state dict. Keys that the model ignores are left out.

    With `only_renamed`, so are those whose tensors are joined, split or rearranged on the way.
    """
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

    mapping, own, names = get_model_conversion_mapping(model), model.state_dict(), {}
    renamings = [each for each in mapping if isinstance(each, WeightRenaming)]
    converters = [each for each in mapping if isinstance(each, WeightConverter)]
    for key in sorted(keys, key=dot_natural_key):  # some renamings depend on the keys before
        name, converter = rename_source_key(key, renamings, converters, model.base_model_prefix, own)
        if (name in own or key in own) and not (only_renamed and converter):
            names[key] = name if name in own else key
    return names


def always_in_fp32(model: Any) -> list[str]:
    """Parts of the names of the tensors that transformers never narrows, such as a router's bias."""
    return list(getattr(model, "_keep_in_fp32_modules_strict", None) or ())


def optional_file(name: str, file: str, revision: str | None) -> str | None:
    """None only if the model has no such file. A download that fails raises."""
    from transformers.utils import cached_file

    return cached_file(name, file, revision=revision, _raise_exceptions_for_missing_entries=False)


def build_model(model_class: Any, config: Any, dtype: torch.dtype) -> Any:
    return (getattr(model_class, "from_config", None) or model_class._from_config)(config, dtype=dtype)
