"""A rival to `pruning.learn`'s own masks: a Gumbel choice among the six 2:4 masks of each group (Fang et al., 2024)."""

import math
from contextlib import contextmanager
from itertools import combinations

import torch
from torch.nn import functional

from experiments.wikitext import load_model
from prunelab.compat.overrides import overridden
from prunelab.pruning import journal
from prunelab.pruning.learning import distilling
from prunelab.pruning.learning.student import Student

CANDIDATES = functional.one_hot(torch.tensor(list(combinations(range(4), 2)))).sum(1).float()
PRIOR = 4.0  # the lead of the one-shot mask's logit
LOGIT_RATE = 0.2


class GumbelStudent(Student):
    """The temperature follows the learning rate, so the masks are hard at the first step and at the last."""

    def __init__(self, network, *args):
        super().__init__(network, *args)
        dense = dict(load_model(network.name_or_path).named_parameters())
        self.targets, self.choices, self.shares = {target.weight: target for target in self.moving}, {}, {}
        for weight, target in self.targets.items():
            self.latent[weight].copy_(weight.where(self.keep[weight], dense[target.path]).detach())
            chosen = self._groups(weight, self.keep[weight]).float() @ CANDIDATES.T == 2
            logits = PRIOR * chosen
            self.choices[weight] = logits, torch.optim.Adam([logits], eps=1e-20, fused=True)
        self.rate_share = 1e-3

    def publish(self):
        super().publish()
        for weight, (logits, _) in self.choices.items():
            self.shares[weight] = functional.gumbel_softmax(logits / self.rate_share)
            weight.detach().copy_(self.latent[weight] * self._mask(weight, self.shares[weight]))

    @contextmanager
    def learning(self):
        with super().learning():
            yield
            changed = 0
            for weight, (logits, _) in self.choices.items():
                mask = self._mask(weight, functional.one_hot(logits.argmax(1), len(CANDIDATES)).float()).bool()
                changed += int((mask != self.keep[weight]).sum())
                self.keep[weight].copy_(mask)
            super().publish()
            print(f"Gumbel choice changed {changed:,} of {sum(map(torch.numel, self.choices)):,} mask entries")

    def _update(self, weight):
        if weight in self.choices:
            (logits, optimizer), shares = self.choices[weight], self.shares[weight]
            slopes = self._groups(weight, weight.grad * self.latent[weight]) @ CANDIDATES.T
            logits.grad = shares * (slopes - (shares * slopes).sum(1, keepdim=True))
            optimizer.param_groups[0]["lr"] = LOGIT_RATE * self.rate_share
            optimizer.step()
            weight.grad *= self._mask(weight, shares)
        super()._update(weight)

    def _groups(self, weight, tensor):
        return self.targets[weight].as_matrix(tensor).reshape(-1, 4)

    def _mask(self, weight, shares):
        target = self.targets[weight]
        return target.as_weight((shares @ CANDIDATES).view(target.shape))


@contextmanager
def gumbel_choice():
    """The logits aren't saved, so a run that is killed starts its learning again."""
    with (
        overridden("Student", [(distilling, GumbelStudent)]),
        overridden("SECONDS_BETWEEN_SAVES", [(journal, math.inf)]),
    ):
        yield
