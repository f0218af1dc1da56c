"""The `export` section: round the final weights, and write them."""

from collections.abc import Collection
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from prunelab.compat.lightning import datamodule_of, isolate_rng, steps_so_far
from prunelab.compat.torch import tree_map_only
from prunelab.core.errors import InputError
from prunelab.core.notes import note
from prunelab.data.classes import name_classes
from prunelab.data.contents import contents_of
from prunelab.evaluation.scoring import check_fit
from prunelab.export.checksums import Exports
from prunelab.export.formats import Calibration, Format, Formats, enter_export
from prunelab.export.source import Source
from prunelab.export.to_gguf import WITHOUT_ZERO, GGUFType, loses_zeros
from prunelab.export.writing import Provenance, output_of, round_weights, write_export
from prunelab.finetune.extension import Extended, base_of
from prunelab.finetune.lora import lora_layers
from prunelab.models.batches import leading, main_input
from prunelab.models.macs import multiply_adds
from prunelab.models.unchanged import left_unchanged
from prunelab.pruning.shrinking.goal import parameter_count
from prunelab.runs.card_figures import card_figures
from prunelab.runs.folder import RunFolder
from prunelab.runs.origin import for_export
from prunelab.runs.result import MultiplyAdds, RunResult
from prunelab.stages.prune import Prune
from prunelab.stages.quantize import Quantize
from prunelab.stages.runner import Runner
from prunelab.training.checks import check_private_calibration, diverged
from prunelab.training.loaders import transferred
from prunelab.training.module import DType, PrunableModule

_BLANK_TOKENS = 16


class Export:
    """Round the weights to the export's dtype, have them evaluated, then write, reload and check the export.

    Args:
        formats: What to write. The others are made from safetensors, so they bring that too. [] keeps no weights.
        dtype: Of the exported weights. By default model.dtype, or else the dtype that the model came in.
        gguf_type: How the gguf format stores the layers. By default, F16.
        artifact: Also upload the export to W&B, with its lineage.
    """

    def __init__(
        self,
        formats: list[Format] = ["safetensors"],  # noqa: B006 - the signature is the config's default
        dtype: DType | None = None,
        gguf_type: GGUFType | None = None,
        artifact: bool = False,
    ) -> None:
        if artifact and not formats:
            raise InputError("export.artifact is true, but export.formats is empty, so there is nothing to upload.")
        self.artifact = artifact
        self.formats = Formats(formats, gguf_type)
        self.dtype = dtype
        self.recipe: dict[str, Any] | None = None  # how to build a network that isn't a Hugging Face model
        self._before_merging: Tensor | None = None

    @property
    def keeps_weights(self) -> bool:
        return bool(self.formats.names)

    def dtype_for(self, module: PrunableModule) -> torch.dtype:
        return getattr(torch, self.dtype) if self.dtype else module.source_dtype

    def check(self, module: PrunableModule) -> None:
        self.formats.check(module.network, module.tokenizer)
        self._starting_parameters = parameter_count(module.network)
        self._take_sample(module)

    def _take_sample(self, module: PrunableModule) -> None:
        self._tokenizer, data = module.tokenizer, datamodule_of(module.trainer)
        with isolate_rng():
            self._sample = _sample(module, data)
            if self._sample is not None:
                task = module.task_for(self._sample) if module.needs_labels else None
                check_fit(module.store_on(module.trainer.strategy.root_device), task, self._sample)
        if self._sample is not None and module.recipe.privacy:
            length = getattr(data, "sequence_length", None) or _BLANK_TOKENS * bool(contents_of(data))
            self._sample = _impersonal(self._sample, length)

    def _follow_tokenizer(self, module: PrunableModule) -> None:
        if module.tokenizer is not self._tokenizer:  # the vocabulary has been cut
            self._take_sample(module)

    def check_stages(self, module: PrunableModule, runner: Runner) -> None:
        """Refuse a format that couldn't hold what the stages will make, or that lacks its data."""
        has_zeros = any(
            isinstance(s, Prune) or (isinstance(s, Quantize) and s.format != "iq4_nl") for s in runner.stages
        )
        if self.formats.gguf_type == WITHOUT_ZERO and has_zeros:
            raise loses_zeros()
        context = runner.context
        calibrating = self.formats.calibrating(module.network)
        self._calibration: Calibration = partial(context.calibration, context.samples, f"The format {calibrating}")
        if calibrating:
            with isolate_rng():
                self._calibration()
            if module.recipe.privacy:
                check_private_calibration(datamodule_of(module.trainer))

    def remember_outputs(self, module: PrunableModule) -> None:
        """While the adapters are still apart from the weights."""
        module.unshard()
        if lora_layers(module.network) and self._sample is not None:
            self._before_merging = self._outputs(module)

    def check_trained(self, module: PrunableModule, result: RunResult) -> None:
        """After training: the outputs must be numbers, and merging has moved them by some amount."""
        if self._sample is None:
            return
        before, after, self._before_merging = self._before_merging, self._outputs(module), None
        if (after.isnan() | after.isposinf()).any():
            steps = steps_so_far(module.trainer)
            raise diverged(f"Training diverged. The outputs are NaN or infinite after step {steps}")
        if before is not None:
            result.merge_drift = float((after - before).norm() / before.norm().clamp(min=1e-30))

    def count_macs(self, module: PrunableModule, result: RunResult, when: Literal["start", "final"]) -> None:
        """On the sample that the export is checked on."""
        self._follow_tokenizer(module)
        if self._sample is not None and when not in (result.macs or {}):
            macs = result.macs or MultiplyAdds(input=list(main_input(self._sample).shape[1:]))
            with isolate_rng(), left_unchanged(module.network):
                macs[when] = multiply_adds(module.store_on(module.trainer.strategy.root_device), self._sample)
            result.macs = macs

    def round(self, module: PrunableModule) -> bool:
        """True if that changed any weight."""
        return round_weights(module.network, self.dtype_for(module))

    def write(self, module: PrunableModule, folder: RunFolder, untouched: Collection[str]) -> None:
        self._follow_tokenizer(module)
        network, result, dtype, sample = module.network, folder.result, self.dtype_for(module), self._sample
        if sample is None:
            note("There was no batch to compare outputs on, so only the export's weights were checked")
        if isinstance(network, Extended):
            kind = type(network.extension).__name__
            note(f"Open the export with prunelab.load: from_pretrained leaves out its {kind} weights")
        if result.steps:
            name_classes(base_of(network), result.protocol.get("classes", {}))
        if result.origin and ("rounded_zeros" in result.sparsity or "rounded_zeros" in result.origin):
            result.origin["rounded_zeros"] = result.sparsity.get("rounded_zeros", 0)

        details = {"network": self.recipe, "origin": result.origin and for_export(result.origin)}
        details |= {"lineage": result.lineage}  # type: ignore[dict-item]
        details |= {key: value for key, value in result.protocol.items() if key == "image_depth"}  # type: ignore[misc]
        has_own_template = getattr(datamodule_of(module.trainer), "chat_template", None)
        provenance = Provenance(
            details=details,
            own_tokenizer=module.has_own_tokenizer and not has_own_template,
            untouched=untouched,
            figures=card_figures(result),
        )
        task = module.task_for(sample) if sample is not None and module.needs_labels else None
        store = module.store_on(module.trainer.strategy.root_device)
        write_export(folder.export, network, dtype, module.tokenizer, provenance, sample, task, store)

        source, parameters = Source.of(network), result.origin["parameters"] if result.origin else None
        dense = dtype.itemsize * (parameters or self._starting_parameters) + (source.unused_bytes if source else 0)
        result.export = Exports(dtype=str(dtype).removeprefix("torch."), bytes={}, dense_bytes=dense, verified=True)
        enter_export(folder.path, "safetensors", result.export)
        self.formats.write(folder.path, result.export, self._calibration)

    def _outputs(self, module: PrunableModule) -> Tensor:
        self._follow_tokenizer(module)
        return output_of(module.store_on(module.trainer.strategy.root_device), self._sample, module.task).float()


def _impersonal(sample: Any, length: int) -> Any:
    """The export records its example's length and highest token, which a private run mustn't take from the data."""

    def blank(tensor: Tensor) -> Tensor:
        is_tokens = tensor.ndim == 2 and not tensor.is_floating_point()
        return tensor.new_ones(len(tensor), length or tensor.shape[1]) if is_tokens else tensor

    return tree_map_only(Tensor, blank, sample)


def _sample(module: PrunableModule, data: Any) -> Any | None:
    """One example from any split."""
    contents = contents_of(data)
    loader = data.test_dataloader() if contents and "test" in contents.splits else data.train_dataloader()
    if contents and list(contents.splits) == ["calibration"]:
        loader = data.calibration_dataloader(1)
    return next((leading(batch, 1) for batch in transferred(module.trainer, module, data, loader)), None)
