"""Write the safetensors export, and check it before it gets its name."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_model
from torch import Tensor, nn
from transformers import PreTrainedModel

from prunelab.compat.transformers import restore_batching
from prunelab.core.errors import ExportError
from prunelab.core.notes import note
from prunelab.core.paging import VALUES_AT_ONCE, spilling
from prunelab.core.precision import FastProducts, is_finite
from prunelab.evaluation.task import Task
from prunelab.export.additions import save_additions
from prunelab.export.card import CardFigures, write_card
from prunelab.export.checksums import replacing
from prunelab.export.companions import copy_companions
from prunelab.export.examples import describe_inputs
from prunelab.export.header import sort_metadata
from prunelab.export.loading import WEIGHTS, load_dense, load_paged
from prunelab.export.manifest import count_tensors, seal, write_manifest
from prunelab.export.source import Source, export_dtypes, public_name
from prunelab.finetune.extension import Extended, base_of
from prunelab.models.batches import call, moved, prediction
from prunelab.models.modes import device_of, evaluating, substituted, without_cache
from prunelab.models.store import WeightStore


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """What a run knows of how its network came about.

    Attributes:
        details: For the manifest.
        own_tokenizer: Whether the tokenizer is the source model's, unchanged, so that its files can be copied.
        untouched: The tensors that no step was to change.
        figures: For the model card.
    """

    details: Mapping[str, Any] = field(default_factory=dict)
    own_tokenizer: bool = False
    untouched: Collection[str] = ()
    figures: CardFigures = field(default_factory=CardFigures)


def round_weights(network: nn.Module, dtype: torch.dtype) -> bool:
    """Round to the values that `dtype` can hold, keeping the tensors' own dtype. True if any changed."""
    changed = False
    dtypes = export_dtypes(network, dtype, Source.of(network))
    others = [(tensor.detach(), own) for tensor, own in dtypes.items() if own != tensor.dtype]
    for tensor, dtype in others:
        for part in tensor.view(-1).split(VALUES_AT_ONCE) if tensor.is_contiguous() else [tensor]:
            if not torch.equal(rounded := part.to(dtype).to(part.dtype), part):
                if is_finite(part) and not is_finite(rounded):
                    raise ExportError(f"A weight is too large for {dtype}. Set export.dtype to a wider one.")
                part.copy_(rounded)
                changed = True
    return changed


def write_export(
    folder: Path,
    network: nn.Module,
    dtype: torch.dtype | None,
    tokenizer: Any | None,
    provenance: Provenance,
    sample: Any | None,
    task: Task | None = None,
    store: WeightStore | None = None,
) -> None:
    """Export a network whose weights `dtype` can hold. `sample` is a batch to compare the outputs on."""
    base, store = base_of(network), store or WeightStore(network, device_of(network))
    source = Source.of(network)
    dtypes = export_dtypes(network, dtype, source)
    if source and not source.keeps_unused:
        source.drop_draft_layers()
        unfit = [key for key in source.unused if key.endswith("weight")]
        if unfit:
            note("Weights that transformers doesn't use were left out, as they don't fit the new model", *unfit)
    with replacing(folder) as partial:
        partial.mkdir()
        with _stored_as(dtypes, store), spilling(store.on_disk):
            if isinstance(network, Extended):
                save_additions(network, partial)
            if isinstance(base, PreTrainedModel):
                base.save_pretrained(partial)
            else:
                save_model(network, str(partial / WEIGHTS))
                sort_metadata(partial / WEIGHTS)  # which names the tied weights
        copies_tokenizer = source is not None and (tokenizer is None or provenance.own_tokenizer)
        if tokenizer is not None and not copies_tokenizer:
            restore_batching(tokenizer)
            tokenizer.save_pretrained(partial)
        if source:
            if source.unused and source.keeps_unused:
                source.add_unused_to(partial)
            is_image_processor = not hasattr(tokenizer, "get_vocab")
            copy_companions(source, partial, copies_tokenizer or is_image_processor)
            source.verify(partial, provenance.untouched)
        write_manifest(
            partial, network, None if sample is None else describe_inputs(network, sample), provenance.details
        )
        name = getattr(base, "name_or_path", None)
        write_card(partial, public_name(name) if name else type(base).__name__, provenance.figures)
        rebuild = is_pretrained(network) or provenance.details.get("network") is not None
        # transformers would load a mixture of dtypes in one of them.
        is_mixed = len(set(dtypes.values())) > 1 and all(tensor.dtype == torch.float32 for tensor in dtypes)
        verify_export(partial, network, sample, rebuild, task, store, torch.float32 if is_mixed else None)
        seal(partial)


def verify_export(
    folder: Path,
    network: nn.Module,
    sample: Any | None,
    rebuild: bool,
    task: Task | None = None,
    store: WeightStore | None = None,
    dtype: torch.dtype | None = None,
) -> None:
    store = store or WeightStore(network, device_of(network))
    reloaded = (load_paged if store.on_disk else load_dense)(folder, None if rebuild else blank_copy(network), dtype)
    if count_tensors(reloaded) != count_tensors(network):
        raise ExportError("The export, once reloaded, has other tensors or other zeros than the pruned network.")
    own = network.state_dict()
    for name, tensor in reloaded.state_dict(keep_vars=True).items():
        parts = _in_parts(tensor, own[name])
        if not all(torch.equal(found.to("cpu", expected.dtype), expected.cpu()) for found, expected in parts):
            raise ExportError(f"The export, once reloaded, has another {name} than the pruned network.")
        tensor.data = own[name].cpu()  # they are equal, so the outputs can be compared without a second copy
    if sample is not None:
        expected, found = (output_of(replace(store, network=each), sample, task) for each in (network, reloaded))
        if not expected.numel():  # the sample has nothing to score
            return
        tolerance = max(1e-4, 4 * torch.finfo(expected.dtype).eps) * float(expected.norm(torch.inf))
        pairs = _in_parts(found, expected)
        if not all(torch.allclose(one.float(), other.float(), rtol=0, atol=tolerance) for one, other in pairs):
            raise ExportError("The export, once reloaded, gives other outputs than the pruned network.")


def _in_parts(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Comparing them whole would make copies as large as they are."""
    return zip(*(tensor.detach().reshape(-1).split(VALUES_AT_ONCE) for tensor in tensors), strict=True)


def is_pretrained(network: nn.Module) -> bool:
    return isinstance(base_of(network), PreTrainedModel)


def _stored_as(dtypes: Mapping[Tensor, torch.dtype], store: WeightStore) -> AbstractContextManager[None]:
    spill = store.spiller()
    return substituted(
        {tensor: spill(tensor.detach(), dtype) for tensor, dtype in dtypes.items() if dtype != tensor.dtype}
    )


def blank_copy(network: nn.Module) -> nn.Module:
    blank = deepcopy(network)
    for parameter in blank.parameters():
        parameter.detach().zero_()
    return blank


def output_of(store: WeightStore, batch: Any, task: Task | None) -> Tensor:
    network, batch = store.network, moved(batch, store.device)
    with evaluating(network), store.whole(), without_cache(network), FastProducts():
        return (prediction(call(network, batch)) if task is None else task.predict(network, batch)[0]).cpu()
