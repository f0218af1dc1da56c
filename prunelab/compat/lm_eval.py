"""What lm-eval has no setting for."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from io import StringIO
from typing import Any

from prunelab.compat.overrides import overridden


@contextmanager
def bars_replaced(bar: type) -> Iterator[None]:
    """With a class that stands in for tqdm. The bootstrap imports tqdm as it runs, so it is silenced instead."""
    from lm_eval.api import metrics

    bootstrap = metrics.bootstrap_stderr

    def quietly(*args: Any, **kwargs: Any) -> float:
        with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
            return bootstrap(*args, **kwargs)

    modules = (sys.modules.get(f"lm_eval.{name}") for name in ("api.task", "api.model", "models.huggingface"))
    with (
        overridden("tqdm", [(module, bar) for module in modules if hasattr(module, "tqdm")]),
        overridden("bootstrap_stderr", [(metrics, quietly)]),
    ):
        yield


@contextmanager
def as_first_process() -> Iterator[None]:
    """lm-eval returns no results where LOCAL_RANK isn't 0."""
    rank = os.environ.pop("LOCAL_RANK", None)
    try:
        yield
    finally:
        if rank is not None:
            os.environ["LOCAL_RANK"] = rank
