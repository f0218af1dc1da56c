"""Open the dense model that an earlier run began with, to score it on this run's data."""

from typing import Any, cast

from prunelab.core.errors import InputError
from prunelab.finetune.extension import base_of
from prunelab.runs.origin import find_first_model
from prunelab.runs.result import Origin
from prunelab.training.module import PrunableModule


def open_first_model(origin: Origin, like: PrunableModule) -> PrunableModule:
    """Also raises InputError if it isn't for the same task."""
    name, revision = find_first_model(origin)
    dtype = cast(Any, str(next(like.network.parameters()).dtype).removeprefix("torch."))
    first = PrunableModule(name, task=like.task, dtype=dtype, revision=revision, offload=like.offload)
    networks: list[Any] = [base_of(module.network) for module in (first, like)]
    labels = [getattr(getattr(network, "config", None), "id2label", None) for network in networks]
    if type(networks[0]) is not type(networks[1]) or labels[0] != labels[1]:
        raise InputError(f"{origin['name']} has another head.")
    sizes = {getattr(network.config.get_text_config(), "vocab_size", None) for network in networks if labels[0]}
    if len(sizes) > 1:
        raise InputError(f"{origin['name']} has another vocabulary. Compare the two with `prunelab bench`.")
    first.tokenizer = like.tokenizer
    return first
