"""transformers' private switches."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from prunelab.compat.overrides import overridden


@contextmanager
def without_fused_kernels(network: nn.Module) -> Iterator[None]:
    """Hub kernels replace whole layers, and grouped experts hide which tokens each expert gets."""
    key, configs = "_experts_implementation_internal", (getattr(module, "config", None) for module in network.modules())
    with (
        overridden("use_kernels", [(model, False) for model in network.modules() if vars(model).get("_use_kernels")]),
        overridden(key, [(config, "eager") for config in configs if hasattr(config, key)]),
    ):
        yield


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


def build_model(model_class: Any, config: Any, dtype: torch.dtype) -> Any:
    return (getattr(model_class, "from_config", None) or model_class._from_config)(config, dtype=dtype)
