"""Hold a network's zeros in training code that isn't prunelab's."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from prunelab.core.errors import InputError
from prunelab.models.targets import zero_outside
from prunelab.models.weights import adapted_layers, check_present
from prunelab.pruning.masks import Masks


@contextmanager
def keep_zeros(model: nn.Module) -> Iterator[Masks]:
    """Keep the weights that are zero now at zero, under any optimizer: a plain loop, or the Hugging Face Trainer.

    Their gradients are zeroed in each backward pass, so they take no part in clipping. The weights are zeroed again
    after each optimizer step and at the end. The masks are those of every matrix that is partly zero.
    """
    check_present(model, runs=False)
    _refuse_adapters(model)
    masks = Masks()
    masks.cover(model, [])

    def zero_gradient(weight: Tensor, mask: list[Tensor]) -> None:
        if weight.grad is not None:
            mask[0] = mask[0].to(weight.device)  # a trainer may have moved the model
            zero_outside(weight.grad, mask[0])

    def zero_weights(optimizer: Optimizer, *_: object) -> None:
        masks.zero_weights()

    with ExitStack() as hooks:
        for target, mask in masks.items():
            for weight, its_mask in target.held(mask):
                if weight.requires_grad:
                    hook = partial(zero_gradient, mask=[its_mask])
                    hooks.enter_context(weight.register_post_accumulate_grad_hook(hook))
        hooks.enter_context(register_optimizer_step_post_hook(zero_weights))
        hooks.callback(masks.zero_weights)
        yield masks
    _refuse_adapters(model)  # some trainers add them


def _refuse_adapters(model: nn.Module) -> None:
    if adapted_layers(model):
        raise InputError(
            "The model has peft adapters, and merging those would fill in its zeros. "
            "To train adapters that keep them, use finetune=prunelab.LoRA()."
        )
