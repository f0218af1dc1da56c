"""Check a fit's parts against each other, from the Trainer and the model's settings."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy

from prunelab.compat.torch import own_part
from prunelab.core.errors import InputError
from prunelab.core.precision import is_finite
from prunelab.data.contents import contents_of
from prunelab.finetune.base import Finetune, Full
from prunelab.finetune.bitfit import BitFit
from prunelab.finetune.distillation import Distillation
from prunelab.finetune.extension import Extension
from prunelab.finetune.privacy import Privacy
from prunelab.finetune.prompts import PrefixTuning, PromptTuning
from prunelab.finetune.qlora import QLoRA
from prunelab.pruning.policies.base import MaskPolicy
from prunelab.pruning.settings import Settings
from prunelab.training.data_parallel import processes_of


def check_trainer(trainer: Trainer, finetune: Finetune | None, privacy: Privacy | None) -> None:
    if isinstance(trainer.strategy, FSDPStrategy | DeepSpeedStrategy):
        raise InputError("trainer.strategy flattens the weights that the masks are for. Use ddp or fsdp2.")
    if isinstance(finetune, QLoRA) and trainer.world_size > 1:
        raise InputError("model.finetune is QLoRA, which runs on one device. Set trainer.devices=1, or use LoRA.")
    if isinstance(finetune, QLoRA) and (precision := trainer.precision) in ("bf16-true", "16-true", "64-true"):
        raise InputError(
            f"trainer.precision is {precision}, which would spoil QLoRA's scales. Use model.dtype instead."
        )
    if isinstance(trainer.strategy, ModelParallelStrategy) and isinstance(finetune, Extension | QLoRA):
        name = type(finetune).__name__
        raise InputError(f"model.finetune is {name}, which can't be sharded. Use trainer.strategy=ddp, or LoRA.")
    accumulates, is_half = trainer.accumulate_grad_batches > 1, trainer.precision.startswith("16")
    obstacles = {
        "trainer.accumulate_grad_batches. Raise data.batch_size instead, which takes no more memory": accumulates,
        "16-bit floats, whose loss scaling would undo the clipping. Use bf16-mixed": is_half,
        "several devices. Set trainer.devices=1": trainer.world_size > 1,
    }
    if privacy is not None and (found := [text for text, present in obstacles.items() if present]):
        raise InputError(f"model.privacy doesn't work with {found[0]}.")


def check_policy(policy: MaskPolicy, finetune: Finetune | None) -> None:
    name, section = type(finetune).__name__, policy.section
    if policy.rewinds and not isinstance(finetune, Full | None):
        raise InputError(f"model.finetune is {name}, but lottery rewinds and retrains the whole network. Use Full.")
    if isinstance(finetune, QLoRA):
        raise InputError(
            f"model.finetune is QLoRA, whose quantised weights can't be pruned further. "
            f"Leave {section} out, or use LoRA."
        )
    if policy.regrows and isinstance(finetune, BitFit | Extension):
        raise InputError(f"model.finetune is {name}, under which regrown weights never train. Use Full or LoRA.")


def check_private_policies(settings: Settings, policies: Sequence[MaskPolicy]) -> None:
    if settings.needs.from_training or any(policy.needs_gradients for policy in policies):
        raise InputError(
            "model.privacy is set, but the masks would follow gradients that get no noise. "
            "Use Magnitude, and regrowth.criterion=random."
        )


def check_private_calibration(data: Any) -> None:
    """Once the calibration data has been read: another file may still hold passages of the private one."""
    contents = contents_of(data)
    if not _has_public_data(data) or (contents and contents.calibration_is_trained_on()):
        raise InputError(
            "model.privacy is set, but pruning would calibrate on the private training data, with no noise. "
            "Name public data that shares no passage with it in data.calibration, or use Magnitude."
        )


def _has_public_data(data: Any) -> bool:
    contents = contents_of(data)
    return contents.calibrates_apart() if contents else hasattr(data, "calibration_dataloader")


def has_calibration_data(data: Any, privacy: Privacy | None) -> bool:
    """Whether there is data that pruning may run the network on without being told to."""
    if privacy is not None:
        return _has_public_data(data)
    contents = contents_of(data)
    return contents is None or contents.names["train"] is not None or contents.names["calibration"] is not None


def planned_steps(trainer: Any) -> int | None:
    """How many optimizer steps a fit will take, or None if that can't be known."""
    if trainer.max_steps == 0 or trainer.max_epochs == 0:
        return 0
    steps = trainer.estimated_stepping_batches
    return None if steps < 0 or math.isinf(steps) else int(steps)


def diverged(finding: str) -> FloatingPointError:
    return FloatingPointError(f"{finding}. Lower model.learning_rate, or set trainer.gradient_clip_val.")


def check_finite(trainer: Trainer) -> None:
    """An update can spoil the weights a step before any loss shows it."""
    weights = (own_part(weight.detach()) for weight in trainer.lightning_module.parameters())
    if processes_of(trainer).any(not all(is_finite(weight) for weight in weights if weight.is_floating_point())):
        raise diverged(f"Some weights are NaN or infinite after step {trainer.global_step}, and weren't saved")


def check_model_settings(finetune: Finetune | None, distillation: Distillation | None, recomputes: bool) -> None:
    if isinstance(finetune, PrefixTuning) and recomputes:
        raise InputError(
            "model.finetune is PrefixTuning, and model.gradient_checkpointing would drop the prefix. Leave one out."
        )
    if isinstance(finetune, PromptTuning) and distillation and distillation.hidden_weight:
        raise InputError(
            "model.distillation.hidden_weight compares positions that PromptTuning shifts. Make it 0, or use LoRA."
        )


def check_together(policies: Sequence[MaskPolicy]) -> None:
    """One policy may prune while another regrows, unless the first rewinds."""
    for first, second in pairwise(policies):
        if first.regrows == second.regrows or first.rewinds:
            raise InputError(f"Both {first.section} and {second.section} say when to prune. Leave one out.")
