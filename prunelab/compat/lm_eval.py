"""lm-eval has no setting for its progress bars."""

import sys
from contextlib import AbstractContextManager
from typing import Any

from prunelab.compat.overrides import overridden


def bars_replaced(bar: type) -> AbstractContextManager[Any]:
    """With a class that stands in for tqdm."""
    modules = (sys.modules.get(f"lm_eval.{name}") for name in ("api.task", "api.model", "models.huggingface"))
    return overridden("tqdm", [(module, bar) for module in modules if hasattr(module, "tqdm")])
