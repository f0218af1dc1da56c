"""The pruned network as it learns: straight-through masks over dense latent weights."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from prunelab.core.distributed import ALONE, Processes
from prunelab.models.modes import differentiating
from prunelab.models.targets import Target, zero_outside
from prunelab.pruning.learning.preconditioner import preconditioned
from prunelab.pruning.masks import Masks
from prunelab.pruning.patterns.shapes import Group, Pattern

_VECTOR_RATE = 0.15  # of the matrices' rate, for norms and biases, whose size is taken to be 1 at least
_FORGETTING = 0.8  # a pruned weight's gradient never answers its latent value, which would grow without end


class Student:
    """Adafactor keeps no state as large as a weight, and each layer is updated as soon as its gradient is known.

    That leaves an fp32 copy of each weight as the only cost that grows with the model. Several processes each update
    some of the weights and have only their copies, but they hold all gradients until the backward pass ends.
    """

    def __init__(
        self,
        network: nn.Module,
        trained: list[nn.Parameter],
        masks: Masks,
        rate: float,
        preconditioner_rank: int,
        processes: Processes = ALONE,
    ) -> None:
        self.network, self.masks, self.rate, self.rank = network, masks, rate, preconditioner_rank
        self.trained, self.processes = trained, processes
        self.owners = dict(zip(trained, processes.owners([weight.numel() for weight in trained]), strict=True))
        own = [weight for weight in trained if self.owners[weight] == processes.index]
        self.latent = {weight: weight.detach().to(torch.float32, copy=True) for weight in own}
        self.optimizers = {
            weight: torch.optim.Adafactor([latent], eps=(1e-18, 1e-3 if latent.ndim > 1 else 1), foreach=False)
            for weight, latent in self.latent.items()
        }
        self.moving = dict(masks.items())  # on the weights' device
        self.keep = dict(pair for target, mask in self.moving.items() for pair in target.held(mask))
        self.rate_share = 1.0

    @contextmanager
    def learning(self) -> Iterator[None]:
        with differentiating(self.network, self.trained), ExitStack() as hooks:
            for weight in self.latent if self.processes.count == 1 else ():
                hooks.enter_context(weight.register_post_accumulate_grad_hook(self._update))
            yield
        for weight in (weight for weight in self.trained if weight in self.keep):
            self.processes.copy_from(self.owners[weight], self.keep[weight])
        for target, mask in self.moving.items():
            self.masks[target.path].copy_(mask)

    def descend(self, loss: Tensor, bf16: bool) -> None:
        """One step of the latent weights."""
        loss.backward()
        if self.processes.count == 1:
            return  # the hooks have taken it
        self.processes.average_gradients(self.trained, bf16, list(self.owners.values()))
        for weight in (weight for weight in self.latent if weight.grad is not None):
            self._update(weight)

    def _update(self, weight: Any) -> None:
        latent, optimizer = self.latent[weight], self.optimizers[weight]
        latent.grad, weight.grad = None if weight.grad is None else weight.grad.float(), None
        optimizer.param_groups[0]["lr"] = self.rate * self.rate_share * (1 if latent.ndim > 1 else _VECTOR_RATE)
        before = latent.clone() if self.rank and latent.ndim > 1 and latent.grad is not None else None
        optimizer.step()
        latent.grad = None
        if before is not None:
            step = preconditioned(latent.sub_(before), self.keep.get(weight), optimizer.state[latent], self.rank)
            torch.add(before, step, out=latent)

    def publish(self) -> None:
        """Give the network the latent weights, masked. Not in the backward pass, which may still need the old ones."""
        for weight, latent in self.latent.items():
            weight.detach().copy_(latent)
            if weight in self.keep:
                zero_outside(weight.detach(), self.keep[weight])
        for weight, owner in self.owners.items():
            self.processes.copy_from(owner, weight.detach())

    def move_masks(self, targets: list[Target], pattern: Pattern) -> None:
        """Keep the latent weights with the highest w² times mean squared gradient, as many as before."""
        for target in targets:
            weight = target.weight
            if weight not in self.latent or weight not in self.keep:
                continue
            latent, mask = self.latent[weight], target.as_matrix(self.keep[weight]).contiguous()
            if "row_var" not in (moments := self.optimizers[weight].state[latent]):
                continue
            rows = moments["row_var"] / moments["row_var"].mean(-2, keepdim=True).clamp(min=1e-36)
            scores = target.as_matrix(latent.square().mul_(rows).mul_(moments["col_var"])).contiguous()
            scores.add_(mask, alpha=torch.finfo().tiny)  # with no gradient, a survivor wins the tie
            mask = target.as_weight(pattern.select(scores, torch.ones_like(mask), pattern.removed(mask), Group.LAYER))
            latent.mul_(self.keep[weight].copy_(mask) * (1 - _FORGETTING) + _FORGETTING)

    def state(self) -> dict[str, Tensor]:
        """The first process gets that of all."""
        tensors: dict[str, Tensor] = {}
        for index, weight in enumerate(self.trained):
            own = {}
            if weight in self.latent:
                latent, mask = self.latent[weight], {"mask": self.keep[weight]} if weight in self.keep else {}
                own = {"latent": latent, **mask, **self.optimizers[weight].state[latent]}
            for share in self.processes.gather({name: tensor.cpu() for name, tensor in own.items()}):
                tensors |= {f"{index}.{name}": tensor for name, tensor in share.items() if self.processes.index == 0}
        return tensors

    def restore(self, key: str, tensor: Tensor) -> None:
        """One entry of `state`."""
        index, name = key.split(".")
        weight = self.trained[int(index)]
        if weight not in self.latent:
            return
        latent = self.latent[weight]
        if name in ("latent", "mask"):
            (latent if name == "latent" else self.keep[weight]).copy_(tensor)
        else:
            self.optimizers[weight].state[latent][name] = tensor.to(
                "cpu" if name == "step" else latent.device, copy=True
            )
