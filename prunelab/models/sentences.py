"""What a sentence-transformers model has around its transformer: prompts, pooling and later layers."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor, nn
from transformers import PreTrainedModel

from prunelab.compat.transformers import loaded_revision
from prunelab.core.errors import InputError, first_line, required
from prunelab.models.batches import POOLED_TOKENS, call, prediction
from prunelab.models.heads import has_head
from prunelab.models.pretrained import has_pooling, stored_file, trusts_code

Role = Literal["text", "query", "document"]

_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}


@dataclass(frozen=True)
class TextSettings:
    """How a model wants its texts.

    Attributes:
        prompts: What goes before a text, by its role.
        pools_prompt: Whether the prompt's tokens are part of the embedding.
    """

    prompts: Mapping[str, str]
    longest: int | None = None
    lower_case: bool = False
    pools_prompt: bool = True


class Pooler(nn.Module):
    """Turns a transformer's token states into embeddings, with the library's own modules. It never trains."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        name, revision = model.name_or_path, loaded_revision(model.config)
        library = required("sentence_transformers.util", "A sentence-transformers model", "embeddings")
        first, *later = _settings(model, "modules.json")
        if first["path"] or not first["type"].endswith(".Transformer"):
            raise InputError(f"{name} doesn't begin with a plain transformer in its top folder, so it can't be pruned.")
        self.steps = nn.Sequential()
        for entry in later:
            try:
                kind = library.import_module_class(
                    entry["type"], name, revision=revision, trust_remote_code=trusts_code()
                )
                self.steps.append(kind.load(name, subfolder=entry["path"], revision=revision))
            except (OSError, ValueError, ImportError) as error:
                raise InputError(
                    f"The module {entry['path']} of {name} can't be loaded: {first_line(error)}"
                ) from error
        self.requires_grad_(False).eval().float()
        own = _settings(model, "config_sentence_transformers.json")
        self.similarity = own.get("similarity_fn_name") or "cosine"
        pools_prompt = all(getattr(step, "include_prompt", True) for step in self.steps)
        self.text_settings = text_settings(model, pools_prompt)

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        return self.steps({"token_embeddings": states.float(), "attention_mask": mask})["sentence_embedding"]

    def is_like(self, other: "Pooler") -> bool:
        def described(pooler: Any) -> list[Any]:
            weights = [each.tolist() for each in pooler.state_dict().values()]
            return [pooler.similarity, pooler.text_settings, repr(pooler.steps), weights]

        return described(self) == described(other)

    def embed(self, network: Any, batch: Mapping[str, Any]) -> Tensor:
        states = token_states(network, batch)
        mask = batch.get(POOLED_TOKENS, batch["attention_mask"])
        return self.to(states.device)(states, mask)


def token_states(network: Any, batch: Mapping[str, Any]) -> Tensor:
    is_language_model = isinstance(network, PreTrainedModel) and network.can_generate()
    output = call(network.base_model if is_language_model else network, batch)
    unused = getattr(output, "pooler_output", None)
    if unused is not None and unused.requires_grad:  # DDP wants a gradient for every weight
        return prediction(output) + 0 * unused.sum()
    return prediction(output)


def has_pooler(network: object) -> bool:
    if not isinstance(network, PreTrainedModel) or not network.name_or_path or has_head(network, "Classification"):
        return False
    return has_pooling(network.name_or_path, loaded_revision(network.config))


def is_cross_encoder(network: object) -> bool:
    """Whether it gives one score for a pair of texts."""
    is_classifier = isinstance(network, PreTrainedModel) and has_head(network, "SequenceClassification")
    return is_classifier and network.config.num_labels == 1  # type: ignore[attr-defined]


def text_settings(model: Any, pools_prompt: bool = True) -> TextSettings:
    own, transformer = (
        _settings(model, f"{each}.json") for each in ("config_sentence_transformers", "sentence_bert_config")
    )
    named = own.get("prompts") or {}
    usual = named.get(own.get("default_prompt_name"), "")
    prompts = {role: next(filter(None, map(named.get, names)), usual) for role, names in _PROMPT_NAMES.items()}
    longest, lower_case = transformer.get("max_seq_length"), bool(transformer.get("do_lower_case"))
    return TextSettings(prompts | {"text": usual}, longest, lower_case, pools_prompt)


def _settings(model: Any, file: str) -> Any:
    path = stored_file(model.name_or_path, file, loaded_revision(model.config)) if model.name_or_path else None
    return json.loads(path.read_bytes()) if path else {}
