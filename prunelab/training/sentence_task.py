"""Find the dense model that a sentence-transformers model is to agree with."""

from typing import Any

from torch import nn

from prunelab.core.errors import InputError
from prunelab.core.notes import note
from prunelab.evaluation.sentences import Imitation, imitation_for
from prunelab.export.loading import export_in, find_tokenizer, open_network
from prunelab.finetune.extension import Extended
from prunelab.models.store import twin_of
from prunelab.runs.origin import find_first_model, inherited_origin


def sentence_task(network: Any, tokenizer: Any) -> Imitation:
    """With the first dense model, if the network has come from one by earlier runs. Otherwise with a copy of it."""
    if isinstance(network, Extended):
        raise InputError("sentence-transformers couldn't open a model with adapters or prompts. Fine-tune with LoRA.")
    kind, origin = imitation_for(network), network.name_or_path and inherited_origin(network.name_or_path)
    if not origin:
        return kind(network, twin_of(network), tokenizer, is_first=True)
    try:
        name, revision = find_first_model(origin)
        first: nn.Module = open_network(export_in(name), network.dtype, revision)
        if imitation_for(first) is not kind:
            raise InputError(f"{origin['name']} is another kind of model.")
    except InputError as error:
        note(f"The model stands in for the first dense one, and agreement is left out, as {error}")
        return kind(network, twin_of(network), tokenizer, is_first=False)
    return kind(network, first, find_tokenizer(first, None, export_in(name), revision) or tokenizer, is_first=True)
