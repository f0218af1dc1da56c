"""What llama.cpp must be told of each architecture, and how it wants the tensors."""

import math
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn

from prunelab.core.errors import InputError

_BY_CLASS = {"LlamaForCausalLM": "llama", "MistralForCausalLM": "llama", "GPT2LMHeadModel": "gpt2"}
_BY_CLASS |= {f"{name}ForCausalLM": name.lower() for name in ("Qwen2", "Qwen3", "Gemma", "Gemma2", "Gemma3", "Phi3")}
_ROTARY_SCALINGS = {"llama": ("linear", "llama3"), "gemma3": ("linear",), "phi3": ("longrope",)}
_LAYERS_PER_FULL_ATTENTION = {"gemma2": 2, "gemma3": 6}
_LAYERS_AT_27B = {"gemma2": 46, "gemma3": 62}  # by which llama.cpp knows the one size that scales attention otherwise
_TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh")


def architecture_of(network: nn.Module) -> str:
    """llama.cpp's name for it. Settings that llama.cpp would ignore are refused."""
    name = _BY_CLASS.get(type(network).__name__)
    if name is None:
        raise InputError(
            "The format gguf is for Llama and Mistral, Qwen 2 and 3, Gemma 1 to 3, Phi-3 and GPT-2 models, "
            f"without vision, not {type(network).__name__}. Use packed."
        )
    setting = unfit_setting(network)
    if setting:
        raise InputError(f"The format gguf can't express this model, which has {setting}. Use packed.")
    return name


def unfit_setting(network: nn.Module) -> str | None:
    """One that llama.cpp would ignore, or fail on."""
    name, config = _BY_CLASS.get(type(network).__name__), cast(Any, network.config)
    if name is None:
        return None
    heads = config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    assumed_scale = config.hidden_size // heads if config.num_hidden_layers == _LAYERS_AT_27B.get(name) else head_size
    window = getattr(config, "sliding_window", None)
    activation = next(
        filter(None, (getattr(config, key, None) for key in ("hidden_activation", "hidden_act", "activation_function")))
    )
    rope, period = _rotary(config).get("rope_type", "default"), _LAYERS_PER_FULL_ATTENTION.get(name)
    sliding = [kind == "sliding_attention" for kind in getattr(config, "layer_types", None) or ()]
    unusual = {
        f"the activation {activation}": activation not in (_TANH_GELUS if name.startswith("g") else ("silu",)),
        "a sliding window": not period and window and window < config.max_position_embeddings,
        "no layer of full attention": period and len(sliding) < period,
        "its sliding windows in another order": period
        and sliding != [(i + 1) % period > 0 for i in range(len(sliding))],
        f"{rope} rotary scaling": rope not in ("default", *_ROTARY_SCALINGS.get(name, ())),
        "its own scale of attention": getattr(config, "scale_attn_by_inverse_layer_idx", False)
        or not getattr(config, "scale_attn_weights", True)
        or (period and config.query_pre_attn_scalar != assumed_scale),
        "heads that don't fill the hidden size": name in ("qwen2", "phi3") and heads * head_size != config.hidden_size,
        "a head that isn't tied to its embedding": name in ("gemma", "gemma2") and not config.tie_word_embeddings,
        "biases that llama.cpp doesn't read": name not in ("llama", "qwen2", "gpt2")
        and any(path.endswith(".bias") for path, _ in network.named_parameters()),
        "attention in both directions": getattr(config, "use_bidirectional_attention", False),
        "rotary angles on part of each head": name != "phi3" and _rotary(config).get("partial_rotary_factor", 1) != 1,
    }
    return next((what for what, present in unusual.items() if present), None)


def add_shape(writer: Any, name: str, config: Any) -> None:
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_vocab_size(config.vocab_size)
    if name == "gpt2":
        writer.add_feed_forward_length(config.n_inner or 4 * config.hidden_size)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
        return
    rope, size = _rotary(config), getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(size)
    writer.add_value_length(size)
    writer.add_rope_dimension_count(int(size * rope.get("partial_rotary_factor", 1)))
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    if name in (*_LAYERS_PER_FULL_ATTENTION, "phi3"):
        writer.add_sliding_window(config.sliding_window or 0)
    for key in ("attn_logit_softcapping", "final_logit_softcapping"):
        cap = getattr(config, key, None)
        if cap:
            getattr(writer, f"add_{key}")(cap)
    if name == "gemma3":
        writer.add_rope_freq_base_swa(config.rope_parameters["sliding_attention"]["rope_theta"])
        if rope["rope_type"] == "linear":
            writer.add_string("gemma3.rope.scaling.type", "linear")
            writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "longrope":
        original = rope["original_max_position_embeddings"]
        stretch = max(1, rope.get("factor") or config.max_position_embeddings / original)
        writer.add_rope_scaling_orig_ctx_len(original)
        writer.add_rope_scaling_attn_factors(rope.get("attention_factor") or math.sqrt(1 + math.log(stretch, original)))


def named_tensors(network: Any, name: str, gguf: Any) -> Iterator[tuple[str, Tensor]]:
    config, rope = network.config, _rotary(network.config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[name.upper()], config.num_hidden_layers)
    for path, parameter in network.named_parameters():  # a tied head comes once, as llama.cpp expects
        tensor = parameter.detach().float()
        if name == "llama" and (".q_proj." in path or ".k_proj." in path):
            # transformers rotates a head's two halves against each other, llama.cpp its neighbouring pairs.
            tensor = tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        elif name == "gpt2" and ".h." in path and tensor.ndim == 2:
            tensor = tensor.T.contiguous()
        elif name.startswith("gemma") and path.endswith("norm.weight"):
            tensor = tensor + 1
        yield names.get_name(path, try_suffixes=(".weight", ".bias")), tensor
    if name == "llama" and rope["rope_type"] != "default":
        unscaled = rope["rope_theta"] ** -(torch.arange(half := config.head_dim // 2) / half)
        yield "rope_freqs.weight", unscaled / network.model.rotary_emb.inv_freq.float()
    for length in ("long", "short") if rope.get("rope_type") == "longrope" else ():
        yield f"rope_factors_{length}.weight", torch.tensor(rope[f"{length}_factor"], dtype=torch.float32)


def _rotary(config: Any) -> dict[str, Any]:
    parameters = getattr(config, "rope_parameters", None) or {}
    return parameters.get("full_attention", parameters)
