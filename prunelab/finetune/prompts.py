"""Prefix tuning and prompt tuning, through peft."""

from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn

from prunelab.core.errors import InputError, check_at_least, check_choice
from prunelab.finetune.extension import Extended, Extension
from prunelab.models.modes import device_of, evaluating
from prunelab.models.sampling import writes_text

PromptStart = Literal["random", "vocabulary", "text", "labels"]

_COMMON_TOKENS = 5000  # tokenizers number their merges by frequency, and Lester et al. draw from as many


@dataclass(frozen=True)
class _VirtualTokens(Extension):
    """Learned positions before the input.

    Args:
        length: How many virtual tokens there are. They count against the model's context.
    """

    length: int = 16

    def __post_init__(self) -> None:
        check_at_least("model.finetune.length", self.length, 1)

    @property
    def virtual_tokens(self) -> int:
        return self.length

    def _through_peft(self, network: nn.Module, config: Any) -> Extended:
        from peft import get_peft_model

        trainable = {parameter: parameter.requires_grad for parameter in network.parameters()}
        model: Any = get_peft_model(network, config)
        for name, module in list(network.named_modules()):
            if hasattr(module, "original_module"):  # peft would train a copy of a classifier's head
                network.set_submodule(name, module.original_module)
        for parameter, wanted in trainable.items():
            parameter.requires_grad_(wanted)
        return _Prompted(network, model, self)


@dataclass(frozen=True)
class PrefixTuning(_VirtualTokens):
    """Train keys and values that every attention layer sees before the input's (Li and Liang, 2021).

    Args:
        reparameterised: Make them with a small MLP, which steadies training at the cost of more parameters.
    """

    reparameterised: bool = False

    default_learning_rate = 2e-2

    def check(self, network: nn.Module) -> None:
        super().check(network)
        if not writes_text(network):
            raise InputError("model.finetune is PrefixTuning, which needs a causal language model. Use Adapter.")

    def extend(self, network: nn.Module) -> Extended:
        from peft import PrefixTuningConfig

        config = PrefixTuningConfig(
            task_type="CAUSAL_LM", num_virtual_tokens=self.length, prefix_projection=self.reparameterised
        )
        return self._through_peft(network, config)

    def initialise(self, network: Extended, tokenizer: Any | None) -> None:
        """Start from the keys and values of real tokens. Random ones wreck the attention of a small model."""
        ids = _common_tokens(network, self.length)[None].to(device_of(network))
        encoder: Any = network.additions
        with evaluating(network):
            cache = network.base(ids, use_cache=True, past_key_values=_whole_cache()).past_key_values
            states = torch.stack([part[0] for layer in cache.layers for part in (layer.keys, layer.values)])
            wanted = states.permute(2, 0, 1, 3).flatten(1).float()  # (tokens, layers * 2 * heads * head size)
            if not self.reparameterised:
                encoder.embedding.weight.copy_(wanted)
                return
            hidden, last = encoder.transform[:-1](encoder.embedding.weight), encoder.transform[-1]
            last.weight += (torch.linalg.pinv(hidden.cpu()).to(hidden) @ (wanted - last(hidden))).T


@dataclass(frozen=True)
class PromptTuning(_VirtualTokens):
    """Train embeddings that come before the input's (Lester et al., 2021).

    Args:
        init: What they start as: random, vocabulary (common tokens), text, or labels (a classifier's class names).
        text: With init: text. Its tokens are repeated or cut to `length`.
    """

    # An export doesn't have the text, and goes on training under the config that made it.
    init: PromptStart = field(default="vocabulary", compare=False)
    text: str | None = field(default=None, compare=False, metadata={"private": True})

    default_learning_rate = 1e-2

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("model.finetune.init", self.init, PromptStart)
        if (self.init == "text") != bool(self.text and self.text.strip()):
            raise InputError("model.finetune.text and model.finetune.init=text go together. Set both or neither.")

    def check(self, network: nn.Module) -> None:
        super().check(network)
        encoder_classifier = type(network).__name__.endswith("SequenceClassification") and not hasattr(network, "score")
        if not writes_text(network) and not encoder_classifier:
            raise InputError(
                "model.finetune is PromptTuning, which needs a causal language model or a BERT-like text classifier. "
                "Use Adapter."
            )
        if self.init == "labels" and not _class_names(network):
            raise InputError("model.finetune.init is labels, but the model's config names no classes. Use text.")

    def extend(self, network: nn.Module) -> Extended:
        from peft import PromptTuningConfig

        task = "CAUSAL_LM" if writes_text(network) else "SEQ_CLS"
        width = _embeddings(network).shape[1]
        return self._through_peft(
            network, PromptTuningConfig(task_type=task, num_virtual_tokens=self.length, token_dim=width)
        )

    @torch.no_grad()
    def initialise(self, network: Extended, tokenizer: Any | None) -> None:
        table, prompt = _embeddings(network), network.additions.get_parameter("embedding.weight")
        if self.init == "random":
            prompt.normal_(std=float(table.float().std()))
        else:
            prompt.copy_(table[self._token_ids(network, tokenizer)])
        if not writes_text(network) and (first := getattr(tokenizer, "cls_token_id", None)) is not None:
            prompt[0] = table[first]  # the head reads the first position, which is now the prompt's

    def _token_ids(self, network: nn.Module, tokenizer: Any | None) -> Tensor:
        ids = _common_tokens(network, self.length)
        if self.init == "vocabulary":
            return ids
        if tokenizer is None:
            raise InputError(f"model.finetune.init is {self.init}, which needs a tokenizer. Set model.tokenizer.")
        text = self.text or " ".join(_class_names(network))
        given = torch.tensor(tokenizer(text, add_special_tokens=False)["input_ids"])
        if self.init == "text":
            return given.repeat(self.length)[: self.length]
        return torch.cat([ids[: int(not writes_text(network))], given, ids])[: self.length]


class _Prompted(Extended):
    def __init__(self, base: nn.Module, model: Any, extension: Extension) -> None:
        super().__init__(base, model.prompt_encoder[model.active_adapter], extension)
        vars(self)["_peft"] = model  # not as a submodule, which would list every weight twice

    def forward(self, input_ids: Any = None, **inputs: Any) -> Any:
        if inputs.get("attention_mask") is None and input_ids is not None:
            inputs["attention_mask"] = torch.ones_like(input_ids)
        output = self._peft(input_ids=input_ids, **inputs)
        if output.logits.ndim == 3:  # peft leaves the virtual tokens' logits in
            output.logits = output.logits[:, -inputs.get("inputs_embeds", input_ids).shape[1] :]
        return output

    def generate(self, input_ids: Tensor, **options: Any) -> Any:
        options.setdefault("attention_mask", torch.ones_like(input_ids))
        return self._peft.generate(input_ids=input_ids, **options)


def _embeddings(network: Any) -> Tensor:
    return network.get_input_embeddings().weight


def _class_names(network: Any) -> list[str]:
    return [name for name in (network.config.id2label or {}).values() if not name.startswith("LABEL_")]


def _common_tokens(network: nn.Module, count: int) -> Tensor:
    return torch.randint(min(_COMMON_TOKENS, len(_embeddings(network))), (count,))


def _whole_cache() -> Any:
    """A model's own cache would drop what falls out of a sliding window."""
    from transformers import DynamicCache

    return DynamicCache()
