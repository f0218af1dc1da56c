"""Tiny random models of many families. Fresh ones have unit norms and zero biases, which hide miswiring."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support import sentences

WINDOW = 32
_SIZES = {"vocab_size": 288, "hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4}
_SIZES |= {"max_position_embeddings": 128, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_MLP = {"intermediate_size": 128}
_LLAMA = _MLP | {"num_key_value_heads": 2}
_HEADS = _LLAMA | {"head_dim": 16}
_GEMMA = _HEADS | {"query_pre_attn_scalar": 16, "sliding_window": 8}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_CLASSES = {"num_labels": 3}


@dataclass(frozen=True)
class Family:
    kind: str
    options: dict = field(default_factory=dict)
    head: str = "CausalLM"

    @property
    def auto_class(self):
        return getattr(transformers, f"AutoModelFor{self.head}")

    def build(self, **changes):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(self.kind, **_SIZES | self.options | changes)
        model = self.auto_class.from_config(config).eval()
        with torch.no_grad():
            for name, tensor in model.state_dict().items():
                if tensor.is_floating_point() and tensor.ndim == 1:
                    tensor.add_(0.2 * torch.randn_like(tensor))
                elif tensor.is_floating_point() and "A_log" not in name:
                    tensor.normal_(std=0.1)
        return model

    def save(self, folder, **changes):
        self.build(**changes).save_pretrained(folder)
        if self.head != "ImageClassification":
            byte_level_tokenizer().save_pretrained(folder)
        (folder / "LICENSE").write_text("Anyone may use this.\n")

    def write_data(self):
        """Into the working folder. Returns the flags that name it."""
        train, test = sentences(40, seed=0), sentences(6, seed=1)
        if self.head == "CausalLM":
            for name, lines in (("train", train), ("test", test)):
                Path(f"{name}.txt").write_text("\n".join(lines))
            return ["--data.train=train.txt", "--data.test=test.txt", f"--data.sequence_length={WINDOW}"]
        if self.head == "ImageClassification":
            pixels = np.random.default_rng(0).integers(256, size=(30, 16, 16, 3), dtype=np.uint8)
            for index, image in enumerate(pixels):
                folder = Path("images", "train" if index < 24 else "test", str(index % 3))
                folder.mkdir(parents=True, exist_ok=True)
                Image.fromarray(image).save(folder / f"{index}.png")
            return ["--data=ImageData", "--data.train=images"]
        for name, lines in (("train", train), ("test", test[:2] if self.head == "Seq2SeqLM" else test)):
            rows = [{"source": line, "target": line[:8]} for line in lines]
            if self.head == "SequenceClassification":
                rows = [{"text": line, "label": index % 3} for index, line in enumerate(lines)]
            Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        data = "Seq2SeqData" if self.head == "Seq2SeqLM" else "TextClassificationData"
        return [f"--data={data}", "--data.train=train.jsonl", "--data.test=test.jsonl"]

    def test_batches(self):
        """The test data, as plain transformers takes it, each batch with how many things it scores."""
        tokenizer = byte_level_tokenizer()
        if self.head == "CausalLM":
            ids = torch.tensor(tokenizer(Path("test.txt").read_text()).input_ids)
            opening = torch.tensor([1] if "gemma" in self.kind else [], dtype=torch.long)
            windows = [torch.cat([opening, part])[None] for part in ids.split(WINDOW - len(opening))]
            return [({"input_ids": each, "labels": each}, each.numel() - 1) for each in windows if each.numel() > 1]
        if self.head == "ImageClassification":
            files = sorted(Path("images/test").glob("*/*.png"))
            pixels = torch.tensor(np.array([Image.open(file) for file in files])).movedim(3, 1) / 255
            labels = torch.tensor([int(file.parent.name) for file in files])
            return [({"pixel_values": pixels, "labels": labels}, len(files))]
        batches = []
        for row in map(json.loads, Path("test.jsonl").read_text().splitlines()):
            ids = torch.tensor([tokenizer(row.get("text") or row["source"]).input_ids])
            labels = torch.tensor([row["label"] if "label" in row else tokenizer(row["target"]).input_ids])
            batches.append(({"input_ids": ids, "labels": labels}, labels.numel()))
        return batches


def byte_level_tokenizer():
    tokens = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "qx"]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, [("q", "x")]))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special)


FAMILIES = {
    "Llama": Family("llama", _LLAMA | {"attention_bias": True, "mlp_bias": True}),
    "Mistral": Family("mistral", _HEADS | {"sliding_window": None}),
    "SmolLM3": Family("smollm3", _LLAMA),
    "Qwen2": Family("qwen2", _LLAMA),
    "Qwen3": Family("qwen3", _HEADS),
    "Qwen3.5": Family("qwen3_5_text", _HEADS | _LINEAR | {"layer_types": ["linear_attention", "full_attention"] * 2}),
    "Gemma": Family("gemma", _HEADS),
    "Gemma 2": Family("gemma2", _GEMMA),
    "Gemma 3": Family("gemma3_text", _GEMMA | {"num_hidden_layers": 6}),
    "Phi-2": Family("phi", _LLAMA),
    "Phi-3": Family("phi3", _LLAMA),
    "OLMo 2": Family("olmo2", _LLAMA),
    "Granite": Family("granite", _LLAMA | {"residual_multiplier": 0.5, "logits_scaling": 2.0}),
    "Command R": Family("cohere", _LLAMA),
    "BitNet": Family("bitnet", _LLAMA),
    "DiffLlama": Family("diffllama", _LLAMA),
    "LFM2": Family("lfm2", _LLAMA | {"block_multiple_of": 32, "layer_types": ["conv", "full_attention"] * 2}),
    "GPT-2": Family("gpt2"),
    "GPT-NeoX": Family("gpt_neox", _MLP),
    "OPT": Family("opt", {"ffn_dim": 128, "word_embed_proj_dim": 64}),
    "BLOOM": Family("bloom"),
    "Mixtral": Family("mixtral", _HEADS | _EXPERTS | {"num_local_experts": 4, "intermediate_size": 32}),
    "Qwen2-MoE": Family("qwen2_moe", _LLAMA | _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 64}),
    "Qwen3-MoE": Family("qwen3_moe", _HEADS | _EXPERTS | {"num_experts": 4}),
    "GLM-4-MoE": Family("glm4_moe", _HEADS | _EXPERTS | {"n_routed_experts": 4}),
    "BERT": Family("bert", _MLP | _CLASSES, "SequenceClassification"),
    "DistilBERT": Family("distilbert", {"hidden_dim": 128} | _CLASSES, "SequenceClassification"),
    "ModernBERT": Family(
        "modernbert",
        _MLP | _CLASSES | {"local_attention": 8, "cls_token_id": 1, "sep_token_id": 2},
        "SequenceClassification",
    ),
    "T5": Family(
        "t5",
        {
            "d_kv": 16,
            "d_ff": 128,
            "num_hidden_layers": 2,
            "num_decoder_layers": 2,
            "decoder_start_token_id": 0,
            "max_position_embeddings": 40,
        },
        "Seq2SeqLM",
    ),
    "ViT": Family("vit", _MLP | _CLASSES | {"image_size": 16, "patch_size": 8}, "ImageClassification"),
}
