"""Open the dense model that an earlier run began with, to score it on this run's data."""

from pathlib import Path
from typing import Any, cast

from prunelab.core.errors import InputError
from prunelab.export.loading import export_in
from prunelab.finetune.extension import base_of
from prunelab.models.pretrained import revision_of
from prunelab.runs.inputs import model_files
from prunelab.runs.result import Origin
from prunelab.training.module import PrunableModule


def find_first_model(origin: Origin) -> tuple[str, str | None]:
    """Its name, and the commit of a hub model. Raises InputError if it is gone or has changed."""
    name, revision = origin.get("network"), origin.get("revision")
    if name is None or revision is None:
        raise InputError(f"the place of {origin['name']} isn't recorded.")
    is_local = revision.startswith("sha256:")
    if is_local and revision_of(export_in(name), None) != revision:
        raise InputError(f"{name} is gone, or has changed.")
    if origin.get("files") and model_files(Path(export_in(name))) != origin["files"]:
        raise InputError(f"the config or the tokenizer of {name} has changed.")
    return name, None if is_local else revision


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
