"""Build the optimizer for whatever trains."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from prunelab.core.errors import InputError, check_positive, first_line
from prunelab.finetune.base import Finetune
from prunelab.finetune.extension import Extension
from prunelab.finetune.lora import LoRA

OptimizerFactory = Callable[[Iterable[Any]], Optimizer]


def build_optimizer(factory: OptimizerFactory, network: nn.Module, learning_rate: float) -> Optimizer:
    """Weight decay applies to matrices, not to norms and biases."""
    trainable = [parameter for parameter in network.parameters() if parameter.requires_grad]
    if not trainable:
        raise InputError("Every parameter of the network is frozen, so there is nothing to fine-tune.")
    groups: list[dict[str, Any]] = [
        {"params": [parameter for parameter in trainable if parameter.ndim > 1]},
        {"params": [parameter for parameter in trainable if parameter.ndim <= 1], "weight_decay": 0.0},
    ]
    optimizer = factory([group | {"lr": learning_rate} for group in groups if group["params"]])
    if _can_fuse(optimizer, trainable):
        for group in optimizer.param_groups:  # given to the constructor, it would make Lightning refuse clipping
            group["fused"] = True
    return optimizer


def _can_fuse(optimizer: Optimizer, parameters: list[nn.Parameter]) -> bool:
    """On a CPU, torch's default Adam makes several passes over each weight, and two copies of it."""
    return (
        type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
        and optimizer.defaults["fused"] is optimizer.defaults["foreach"] is None
        and all(
            type(w) is nn.Parameter and w.is_cpu and w.dtype == torch.float32 and w.is_contiguous() for w in parameters
        )
    )


def check_optimizer(factory: OptimizerFactory, learning_rate: float, finetune: Finetune | None) -> None:
    check_positive("model.learning_rate", learning_rate)
    shapes = [(2, 2)] if isinstance(finetune, LoRA) else [(2, 2), (2,)]  # Muon takes only matrices
    try:
        optimizer = factory([nn.Parameter(torch.zeros(shape)) for shape in shapes])
    except ValueError as error:
        raise InputError(f"model.optimizer can't be built: {first_line(error)}") from error
    if isinstance(optimizer, torch.optim.LBFGS):
        raise InputError("model.optimizer is LBFGS, which takes no parameter groups. Use another optimizer.")
    if isinstance(optimizer, torch.optim.SparseAdam):
        raise InputError("model.optimizer is SparseAdam, but a pruned layer's gradients are dense tensors. Use AdamW.")
    own, usual = optimizer.defaults.get("lr"), inspect.signature(type(optimizer)).parameters.get("lr")
    if usual is not None and own not in (usual.default, learning_rate):
        raise InputError(
            f"model.optimizer has lr={own}, but the rate comes from model.learning_rate ({learning_rate}). "
            "Set it there."
        )


def check_half_precision(factory: OptimizerFactory, network: nn.Module, finetune: Finetune, precision: str) -> None:
    """Adam divides by epsilon where a gradient is zero, as every pruned weight's is."""
    is_half = any(weight.dtype == torch.float16 for weight in network.parameters())
    adds_float32 = isinstance(finetune, LoRA | Extension)
    if precision == "16-true" or (is_half and not adds_float32):
        epsilon = factory([nn.Parameter(torch.zeros(2, 2))]).defaults.get("eps")
        if isinstance(epsilon, float) and not torch.tensor(epsilon).half():
            raise InputError(
                f"The weights are in float16, where the optimizer's eps ({epsilon:g}) is 0, so they would turn NaN. "
                "Train in float32 with export.dtype=float16, or use LoRA with model.dtype=float16."
            )
