"""Settle the final weights, and export them."""

from functools import partial
from typing import Any, cast

import torch
from lightning.pytorch import Callback, Trainer
from torch import nn

from prunelab.callbacks.base import PipelineCallback, pipeline, prunable, run_folder
from prunelab.callbacks.evaluation import EvaluationCallback
from prunelab.callbacks.pruning import pruning_of
from prunelab.compat.lightning import callbacks_of, datamodule_of, isolate_rng
from prunelab.compat.torch import tree_map_only
from prunelab.core.notes import note
from prunelab.data.classes import name_classes
from prunelab.data.contents import contents_of
from prunelab.evaluation.scoring import check_fit
from prunelab.export.checksums import Exports
from prunelab.export.formats import PATHS, Format, Formats, enter_export
from prunelab.export.source import Source
from prunelab.export.to_gguf import GGUFType
from prunelab.export.writing import Provenance, output_of, round_weights, write_export
from prunelab.finetune.base import Finetune
from prunelab.finetune.extension import Extended, base_of
from prunelab.finetune.lora import lora_layers
from prunelab.finetune.privacy import Privacy
from prunelab.models.batches import leading
from prunelab.models.blocks import find_blocks
from prunelab.runs.folder import RunFolder
from prunelab.runs.origin import for_export
from prunelab.runs.result import RunResult
from prunelab.training.checks import check_finite, diverged
from prunelab.training.loaders import transferred
from prunelab.training.module import DType, PrunableModule

_BLANK_TOKENS = 16


class ExportCallback(PipelineCallback):
    """Merge adapters and round the weights, have them evaluated, then write, reload and check the export.

    Args:
        formats: What to write. safetensors always is, since the others are made from it.
        dtype: Of the exported weights. By default model.dtype, or else the dtype that the model came in.
        gguf_type: How the gguf format stores the layers. By default, F16.
    """

    def __init__(
        self,
        formats: list[Format] = ["safetensors"],  # noqa: B006 - the signature is the config's default
        dtype: DType | None = None,
        gguf_type: GGUFType | None = None,
    ) -> None:
        self.formats = Formats(formats, gguf_type)
        self.dtype = dtype
        self.recipe: dict[str, Any] | None = None
        self._dense_parameters = 0

    def check_settings(self, trainer: Trainer, finetune: Finetune | None, privacy: Privacy | None) -> None:
        self.formats.check_finetune(finetune)

    def fault_in_plan(self, network: nn.Module) -> str | None:
        return self.formats.fault_in_plan(network)

    def check_run(self, trainer: Trainer) -> None:
        module = prunable(trainer)
        self.formats.check(module.network, module.tokenizer)
        self._dense_parameters = sum(parameter.numel() for parameter in module.network.parameters())
        with isolate_rng():
            if (sample := _sample(trainer)) is not None:
                check_fit(
                    module.store_on(trainer.strategy.root_device),
                    module.task_for(sample) if module.needs_labels else None,
                    sample,
                )

    def export(self, trainer: Trainer) -> None:
        module, folder = prunable(trainer), cast(RunFolder, run_folder(trainer))
        dtype = getattr(torch, self.dtype) if self.dtype else module.source_dtype
        with folder.stage("export"):
            check_finite(trainer)
            if (sample := _sample(trainer)) is None:
                note("There was no batch to compare outputs on, so only the export's weights were checked")
            elif module.recipe.privacy:
                data = datamodule_of(trainer)
                sample = _impersonal(
                    sample, getattr(data, "sequence_length", None) or _BLANK_TOKENS * bool(contents_of(data))
                )
            task = None if sample is None or not module.needs_labels else module.task_for(sample)
            rounded = _settle(module, dtype, sample, folder.result)
            if isinstance(module.network, Extended):
                kind = type(module.network.extension).__name__
                note(f"Open the export with prunelab.load: from_pretrained leaves out its {kind} weights")
            pruning_of(trainer).publish(trainer)
            for callback in pipeline(trainer):
                callback.on_final_model(trainer, rounded)
            if not trainer.is_global_zero:
                return
            if trainer.global_step:
                name_classes(base_of(module.network), folder.result.protocol.get("classes", {}))
            store = module.store_on(trainer.strategy.root_device)
            result = folder.result
            if result.origin and "rounded" in result.sparsity:
                targeted = sum(layer.size for layer in result.layers)
                result.origin["rounded_zeros"] = round(result.sparsity["rounded"] * targeted)
            provenance = self._provenance(trainer, result)
            write_export(folder.export, module.network, dtype, module.tokenizer, provenance, sample, task, store)
            parameters = result.origin["parameters"] if result.origin else self._dense_parameters
            name = str(dtype).removeprefix("torch.")
            source = Source.of(module.network)
            dense_bytes = dtype.itemsize * parameters + (source.unused_bytes if source else 0)
            result.export = Exports(dtype=name, bytes={}, dense_bytes=dense_bytes, verified=True)
            enter_export(folder.path, "safetensors", result.export)
            self.formats.write(folder.path, result.export)
            for evaluation in callbacks_of(trainer, EvaluationCallback) if "gguf" in self.formats.names else ():
                evaluation.score_gguf(trainer, folder.path / PATHS["gguf"])

    def _provenance(self, trainer: Trainer, result: RunResult) -> Provenance:
        data = datamodule_of(trainer)
        details: dict[str, Any] = {"network": self.recipe, "origin": result.origin and for_export(result.origin)}
        if "image_depth" in result.protocol:
            details["image_depth"] = result.protocol["image_depth"]
        return Provenance(
            details=details,
            own_tokenizer=prunable(trainer).has_own_tokenizer and not getattr(data, "chat_template", None),
            untouched=_untouched(trainer),
        )


def _untouched(trainer: Trainer) -> set[str]:
    """The names of the tensors that no step of this run was to change."""
    pruning, network = pruning_of(trainer), base_of(prunable(trainer).network)
    settings = pruning.settings
    packages = {type(callback).__module__.partition(".")[0] for callback in callbacks_of(trainer, Callback)}
    if trainer.global_step or settings.changes_shapes or settings.learning or packages - {"prunelab", "lightning"}:
        return set()
    touched: set[Any] = {weight for target in pruning.session.targets for weight in target.parameters()}
    touched |= {buffer for target in pruning.session.targets for buffer in target.module.buffers()}
    if settings.reconstruction:
        fitted = [*find_blocks(network), *(target.module for target in pruning.session.targets)]
        touched |= {weight for module in fitted for weight in module.parameters()}
    return {name for name, tensor in network.state_dict(keep_vars=True).items() if tensor not in touched}


def _settle(module: PrunableModule, dtype: torch.dtype, sample: Any | None, result: RunResult) -> bool:
    """Merge and round the weights, noting how far that moves the outputs. True if rounding changed any."""
    module.unshard()
    network = module.network
    for optimizer in module.trainer.optimizers:
        optimizer.state.clear()  # twice the weights' size, and the export needs room for a second copy of them
    merges = bool(lora_layers(network)) and sample is not None
    outputs = partial(output_of, module.store_on(module.trainer.strategy.root_device), sample, module.task)
    before = outputs().float() if merges else None
    module.detach_finetune()
    rounded = round_weights(network, dtype)
    after = outputs() if sample is not None and (merges or module.trainer.global_step) else None
    if after is not None and module.trainer.global_step and (after.isnan() | after.isposinf()).any():
        raise diverged(f"Training diverged. The outputs are NaN or infinite after step {module.trainer.global_step}")
    if before is not None and after is not None:
        result.merge_drift = float((after - before).norm() / before.norm().clamp(min=1e-30))
    return rounded


def _impersonal(sample: Any, length: int) -> Any:
    """The export records its example's length and highest token, which a private run mustn't take from the data."""

    def blank(tensor: torch.Tensor) -> torch.Tensor:
        is_tokens = tensor.ndim == 2 and not tensor.is_floating_point()
        return tensor.new_ones(len(tensor), length or tensor.shape[1]) if is_tokens else tensor

    return tree_map_only(torch.Tensor, blank, sample)


def _sample(trainer: Trainer) -> Any | None:
    """One example from any split."""
    contents = contents_of(data := datamodule_of(trainer))
    loader = data.test_dataloader() if contents and "test" in contents.splits else data.train_dataloader()
    if contents and list(contents.splits) == ["calibration"]:
        loader = data.calibration_dataloader(1)
    return next((leading(batch, 1) for batch in transferred(trainer, trainer.lightning_module, data, loader)), None)
