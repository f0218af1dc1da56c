"""Give a pretrained model a new head, for the user's own labels."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any, Literal

import torch
from torch import nn

from prunelab.compat.transformers import without_load_report
from prunelab.core.errors import InputError
from prunelab.models.timm import classifiers, is_timm, with_new_classifiers

Head = Literal["SequenceClassification", "TokenClassification", "ImageClassification"]
IS_NEW = "_is_new_head"  # on each module that was initialised here, which pruning then leaves alone


def has_head(network: nn.Module, kind: str) -> bool:
    return any(kind in each.__name__ for each in type(network).__mro__)


def match_padding(network: Any, pad_token_id: int | None) -> None:
    """A decoder classifies a text at its last token, which it finds by the padding that its config names."""
    if pad_token_id is not None and has_head(network, "SequenceClassification") and hasattr(network, "score"):
        network.config.get_text_config().pad_token_id = pad_token_id


def with_new_head(network: Any, kind: Head, labels: Sequence[str], pad_token_id: int | None) -> nn.Module:
    """The same backbone. The head's weights follow from the run's seed alone."""
    import transformers

    config = deepcopy(network.config)
    config.id2label, config.label2id = dict(enumerate(labels)), {name: number for number, name in enumerate(labels)}
    config.problem_type = None
    if pad_token_id is not None and getattr(config, "pad_token_id", None) is None:
        config.pad_token_id = pad_token_id
    if is_timm(config) and has_head(network, kind):
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(torch.initial_seed())
            built = with_new_classifiers(network, config)
        for head in classifiers(built):
            vars(head)[IS_NEW] = True
        return built
    try:
        with torch.device("meta"):
            empty = getattr(transformers, f"AutoModelFor{kind}").from_config(config)
    except ValueError as error:
        raise InputError(
            f"transformers has no head for {kind} on a {config.model_type}. Name another model."
        ) from error
    if network.device.type == "meta":
        return empty.to(network.dtype)
    stored = {f"{empty.base_model_prefix}.{name}": each for name, each in network.base_model.state_dict().items()}
    with torch.random.fork_rng([]), without_load_report():  # the caller says that the head is new
        torch.default_generator.manual_seed(torch.initial_seed())
        built, info = type(empty).from_pretrained(
            None, config=config, state_dict=stored, dtype=network.dtype, output_loading_info=True, use_kernels=False
        )
    built.name_or_path = built.config.name_or_path = network.name_or_path
    for name in info["missing_keys"]:
        vars(built.get_submodule(name.rpartition(".")[0]))[IS_NEW] = True
    return built.to(network.device)


def untrained_modules(network: nn.Module) -> list[nn.Module]:
    """A new head: from `with_new_head`, from transformers on a base checkpoint, or one's own around a base model."""
    flagged = [module for module in network.modules() if vars(module).get(IS_NEW)]
    if flagged:
        return flagged
    model: Any = next((module for module in network.modules() if hasattr(module, "base_model_prefix")), None)
    if model is None:
        return []
    saved_as = model.config.architectures or [type(model).__name__]
    added = "Classification" in type(model).__name__ and not any("Classification" in name for name in saved_as)
    if not added and model.base_model is not model:
        return []
    backbone = set(model.base_model.modules())
    return [module for module in network.modules() if module not in backbone]
