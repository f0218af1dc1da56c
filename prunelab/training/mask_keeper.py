"""Between a training step and the masks: the zeros held, and the gradients that may move them."""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import product

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from prunelab.compat.lightning import loss_scale
from prunelab.compat.torch import is_sharded, laid_out_like, own_part, whole
from prunelab.core.notes import note
from prunelab.finetune.lora import lora_layers
from prunelab.pruning.calibration.gradients import add_term
from prunelab.pruning.masks import Masks
from prunelab.pruning.policies.base import MaskPolicy
from prunelab.pruning.session import PruningSession
from prunelab.training.data_parallel import processes_of


class MaskKeeper(ExitStack):
    """Works from the start of one training until it is closed."""

    def __init__(self, session: PruningSession, policies: Sequence[MaskPolicy], trainer: Trainer) -> None:
        super().__init__()
        self._session, self._policies, self._trainer = session, policies, trainer
        self._adapters = {layer.get_base_layer(): layer for _, layer in lora_layers(session.network)}
        self._reads = self._reads_pruned = False  # whether this step's gradients are wanted, and at pruned weights too
        self._thawed: list[Tensor] = []
        self.callback(self.after_step)
        for optimizer in trainer.optimizers:  # a hook here also covers manual optimization
            self.enter_context(optimizer.register_step_post_hook(lambda *_: session.masks.zero_weights()))
        if any(policy.regrows for policy in policies):
            trained = {weight for weight in _optimized(*trainer.optimizers) if weight.requires_grad}
            session.untrained = [t for t in session.targets if not (t.module in self._adapters or t.weight in trained)]
            if session.untrained:
                names = (target.name for target in session.untrained)
                note("The layer's weights don't train, so its mask stays as it is", *names)

    def before_batch(self) -> None:
        """Weights that are frozen under an adapter get gradients for the steps that want them."""
        session, coming = self._session, self._trainer.global_step + 1
        pairs = product(self._policies, range(coming, coming + len(self._trainer.optimizers)))
        self._reads_pruned = any(policy.needs_gradients and policy.is_due(session, step) for policy, step in pairs)
        self._reads = self._reads_pruned or bool(session.training_sums and not session.is_complete)
        weights = (weight for target in session.targets for weight in target.parameters()) if self._reads else ()
        self._thawed += [weight.requires_grad_() for weight in weights if not weight.requires_grad]

    def after_backward(self) -> None:
        if not self._reads_pruned:
            self._session.masks.zero_gradients()

    def before_step(self, optimizer: Optimizer) -> None:
        forget_regrown(self._session.masks, self._trainer.optimizers)
        if self._reads:
            self._read_gradients(optimizer)
            self._session.masks.zero_gradients()

    def after_step(self) -> None:
        while self._thawed:
            self._thawed.pop().requires_grad_(False).grad = None

    @torch.no_grad()
    def _read_gradients(self, optimizer: Optimizer) -> None:
        session, trainer, stepped = self._session, self._trainer, _optimized(optimizer)
        processes, others = processes_of(trainer), _optimized(*trainer.optimizers) - stepped
        for target in (target for target in session.targets if target.weight not in others):
            gradient = whole(target.gradient()).float() / loss_scale(trainer, optimizer, target.weight in stepped)
            if target.weight not in stepped:  # so DDP hasn't averaged it, and nothing will clear it
                gradient = gradient if is_sharded(target.weight) else processes.sum(gradient) / processes.count
                for weight in target.parameters():
                    weight.grad = None
            gradient = gradient if gradient.isfinite().all() else torch.zeros_like(gradient)  # fp16 skips such a step
            if self._reads_pruned:
                session.gradients[target.path] = gradient
            for kind, totals in zip(session.settings.needs.from_training, session.training_sums, strict=True):
                update = self._adapters[target.module].get_delta_weight() if target.module in self._adapters else 0
                add_term(totals, kind, target, whole(target.values() + update), gradient)


def _optimized(*optimizers: Optimizer) -> set[Tensor]:
    return {weight for optimizer in optimizers for group in optimizer.param_groups for weight in group["params"]}


def forget_regrown(masks: Masks, optimizers: list[Optimizer]) -> None:
    """A regrown weight mustn't inherit the momentum that it had when it was dropped."""
    for (target, grown), optimizer in product(masks.regrown.items(), optimizers):
        for name, value in (state := optimizer.state.get(target.weight, {})).items():
            if isinstance(value, Tensor) and value.shape == grown.shape:
                fresh = optimizer.defaults["lr"] if name == "step_size" else 0  # Rprop's
                if value.dtype == torch.uint8:  # bitsandbytes stores places in a table of values
                    fresh = state[name.replace("state", "qmap")].abs().argmin()
                own_part(value).masked_fill_(own_part(laid_out_like(value, grown)), fresh)
    masks.regrown.clear()
