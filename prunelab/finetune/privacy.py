"""Differentially private training, with Opacus's sampler, clipping, noise and accounting."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import IterableDataset, RandomSampler, SequentialSampler

from prunelab.core.errors import InputError, check_positive, first_line, required
from prunelab.models.targets import gradient_of

_TWISTER_START, _TWISTER_WORDS = 24, 624  # where the Mersenne Twister's words lie in the CPU generator's state


@dataclass(frozen=True)
class Privacy:
    """DP-SGD (Abadi et al., 2016). What it protects is one example: for text, one window.

    Args:
        noise_multiplier: The noise's standard deviation, over max_grad_norm. Give this or target_epsilon.
        target_epsilon: Choose the noise that spends this much over the whole run.
        max_grad_norm: Each example's gradient is clipped to this.
        delta: The chance that the guarantee fails. Keep it well below one over the number of examples.
        seed: Makes the noise repeatable, and voids the guarantee for whoever knows it. By default, a secret one.
    """

    noise_multiplier: float | None = None
    target_epsilon: float | None = None
    max_grad_norm: float = 1.0
    delta: float = 1e-5
    seed: int | None = None

    def __post_init__(self) -> None:
        if (self.noise_multiplier is None) == (self.target_epsilon is None):
            raise InputError("model.privacy needs exactly one of noise_multiplier and target_epsilon.")
        for key in ("noise_multiplier", "target_epsilon", "max_grad_norm"):
            value = getattr(self, key)
            if value is not None:
                check_positive(f"model.privacy.{key}", value)
        if not 0 < self.delta < 1:
            raise InputError(f"model.privacy.delta is {self.delta}, but it must be between 0 and 1, such as 1e-5.")
        required("opacus", "model.privacy", "privacy")

    def check(self, network: nn.Module) -> None:
        for name, module in network.named_modules():
            if getattr(module, "track_running_stats", False):
                raise InputError(
                    f"model.privacy is set, but {name} keeps running statistics of the data, which get no noise. "
                    "Use a network with GroupNorm or LayerNorm."
                )


class PrivateSteps:
    """The private gradients of one fit. All that is random derives from the secret and the step, so it resumes."""

    def __init__(self, privacy: Privacy, loader: Any, total_steps: int | None) -> None:
        from opacus.accountants import RDPAccountant
        from opacus.accountants.analysis.rdp import compute_rdp

        dataset = getattr(loader, "dataset", None)
        if dataset is None or isinstance(dataset, IterableDataset) or not loader.batch_size:
            raise InputError("model.privacy draws its own batches, so it needs one DataLoader over an indexed dataset.")
        if type(loader.sampler) not in (RandomSampler, SequentialSampler) or len(loader.sampler) != len(dataset):
            raise InputError(
                "model.privacy draws from the whole dataset, so its loader can't have a sampler. Use a Subset."
            )
        self.privacy = privacy
        self._dataset, self._collate = dataset, loader.collate_fn
        self.sample_rate = min(1.0, loader.batch_size / len(dataset))
        self.noise_multiplier = privacy.noise_multiplier or self._noise_for(total_steps)
        self._orders = RDPAccountant.DEFAULT_ALPHAS
        self._cost = compute_rdp(
            q=self.sample_rate, noise_multiplier=self.noise_multiplier, steps=1, orders=self._orders
        )

    def epsilon(self, steps: int) -> float:
        from opacus.accountants.analysis.rdp import get_privacy_spent

        spent, _ = get_privacy_spent(orders=self._orders, rdp=self._cost * steps, delta=self.privacy.delta)
        return float(spent) if steps else 0.0

    def describe(self, steps: int) -> dict[str, float]:
        return {
            "epsilon": self.epsilon(steps),
            "delta": self.privacy.delta,
            "noise_multiplier": self.noise_multiplier,
            "sample_rate": self.sample_rate,
        }

    def examples(self, secret: int, step: int) -> Iterator[Any]:
        """A Poisson sample, as batches of one. It may be empty."""
        from opacus.utils.uniform_sampler import UniformWithReplacementSampler

        generator = _generator("cpu", "sample", secret, step)
        (rows,) = UniformWithReplacementSampler(
            num_samples=len(self._dataset), sample_rate=self.sample_rate, generator=generator, steps=1
        )
        return (self._collate([self._dataset[row]]) for row in rows)

    def set_gradients(self, optimizer: Optimizer, backward: Callable[[Any], None], secret: int, step: int) -> None:
        """One example at a time: Opacus's hooks know neither tied weights, masked adapters nor checkpointing."""
        from opacus.optimizers import DPOptimizer

        parameters: list[Any] = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        private = DPOptimizer(
            optimizer,
            noise_multiplier=self.noise_multiplier,
            max_grad_norm=self.privacy.max_grad_norm,
            expected_batch_size=None,
            loss_reduction="sum",
            generator=_generator(parameters[0].device, "noise", secret, step),
        )
        for parameter in parameters:
            parameter.summed_grad = torch.zeros_like(parameter)
        for example in self.examples(secret, step):
            backward(example)
            for parameter in parameters:
                parameter.grad_sample, parameter.grad = gradient_of(parameter)[None], None
            private.clip_and_accumulate()
            for parameter in parameters:
                del parameter.grad_sample
        private.add_noise()
        for parameter in parameters:
            parameter.grad /= self.sample_rate * len(self._dataset)
            del parameter.summed_grad

    def _noise_for(self, total_steps: int | None) -> float:
        from opacus.accountants.utils import get_noise_multiplier

        if not total_steps:
            raise InputError("model.privacy.target_epsilon needs to know the number of steps. Set trainer.max_steps.")
        try:
            return get_noise_multiplier(
                target_epsilon=self.privacy.target_epsilon,
                target_delta=self.privacy.delta,
                sample_rate=self.sample_rate,
                steps=total_steps,
                accountant="rdp",
            )
        except ValueError as error:
            raise InputError(f"model.privacy.target_epsilon can't be met: {first_line(error)} Raise it.") from error


def _generator(device: torch.device | str, *position: object) -> torch.Generator:
    stream = hashlib.shake_256(repr(position).encode()).digest(4 * _TWISTER_WORDS)
    generator = torch.Generator(device).manual_seed(int.from_bytes(stream[:8]))
    if generator.device.type == "cpu":  # it keeps 32 bits of a seed, so that two steps might share their noise
        state = generator.get_state()
        state[_TWISTER_START:].view(torch.int64)[:_TWISTER_WORDS] = torch.tensor(memoryview(stream).cast("I").tolist())
        generator.set_state(state)
    return generator
