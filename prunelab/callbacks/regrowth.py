"""Sparse training."""

from lightning.pytorch import Trainer

from prunelab.callbacks.masks import PolicyCallback, masking_of
from prunelab.core.errors import InputError
from prunelab.pruning.policies.regrowth import Regrowth


class RegrowthCallback(Regrowth, PolicyCallback):
    """Have the Trainer's PruningCallback drop and grow weights at a constant count, as RigL and SET do."""

    def check_run(self, trainer: Trainer) -> None:
        if self.last_step is None:
            raise InputError("How many steps there will be isn't known. Set regrowth.end_step or trainer.max_steps.")
        masking = masking_of(trainer)
        settings = masking.policy_settings
        targets = masking.runner.context.scopes[settings.selection].targets
        if not settings.sparsity and all(target.values().all() for target in targets):
            raise InputError("pruning.sparsity is 0 and the network is dense, so there is nothing to regrow. Raise it.")
