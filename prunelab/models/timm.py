"""timm's models, which transformers wraps. Their configs name an architecture, and state no widths."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from prunelab.compat.transformers import build_model
from prunelab.core.errors import InputError
from prunelab.models.slicing import take_shapes
from prunelab.models.targets import is_matrix_layer

NARROWED = "narrowed"  # in the config of one that has lost channels


def is_timm(config: Any) -> bool:
    return getattr(config, "model_type", None) == "timm_wrapper"


def is_narrowed(config: Any) -> bool:
    return is_timm(config) and getattr(config, NARROWED, False)


def drop_repeated_classes(config: Any) -> None:
    """Leave `id2label` as the only word on them. The others would clash with it, or outlive a new head."""
    (config.model_args or {}).pop("num_classes", None)
    vars(config).pop("label_names", None)


def timm_class(config: Any) -> Any:
    return transformers.TimmWrapperForImageClassification if config.num_labels else transformers.TimmWrapperModel


def build_narrowed(config: Any, weights: Mapping[str, Tensor], dtype: torch.dtype | None) -> Any:
    """The stored weights say what the widths are."""
    with torch.random.fork_rng([]):
        network = build_model(timm_class(config), config, dtype or config.dtype)
    stored = {name.removeprefix("timm_model."): tensor for name, tensor in weights.items()}
    own = network.timm_model.state_dict()
    take_shapes(network.timm_model, {name: tensor.to(own.get(name, tensor).dtype) for name, tensor in stored.items()})
    network.timm_model.load_state_dict(stored)
    return network.eval()


def classifiers(model: Any) -> list[nn.Module]:
    """They lie inside what transformers calls the base model. A distilled DeiT has two."""
    found = model.timm_model.get_classifier()
    return [head for head in (found if isinstance(found, tuple) else [found]) if is_matrix_layer(head)]


def with_new_classifiers(model: Any, config: Any) -> Any:
    """A copy, with as many classes as the config has, drawn from torch's generator."""
    built = deepcopy(model)
    built.config, built.num_labels, built.timm_model.num_classes = config, config.num_labels, config.num_labels
    if not classifiers(built):
        raise InputError(f"The classifier of {config.architecture} can't be replaced. Name another model.")
    for head in classifiers(built):
        sized = {name: each.new_empty(config.num_labels, *each.shape[1:]) for name, each in head.state_dict().items()}
        take_shapes(nn.ModuleList([head]), {f"0.{name}": each for name, each in sized.items()})
        head.reset_parameters()  # type: ignore[operator]
    return built
