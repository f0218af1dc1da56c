import json
import shutil
import subprocess
from copy import deepcopy
from pathlib import Path

import gguf
import pytest
import torch
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from prunelab import InputError, load, prune, save
from prunelab.export.to_gguf import check_gguf, read_gguf, write_gguf
from tests.support import BYTE_TEXT, block_matrices, tiny_lm, token_batches

SIZES = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 320}


@pytest.fixture
def export(tmp_path, byte_tokenizer):
    def write(kind, family="llama", quantize=None, **changes):
        network = tiny_lm(family, **SIZES | changes)
        prune(network, sparsity=0.5, quantize=quantize)
        check_gguf(network, byte_tokenizer)
        network.save_pretrained(tmp_path / "model")
        byte_tokenizer.save_pretrained(tmp_path / "model")
        return network, write_gguf(tmp_path / "model", tmp_path / "model.gguf", kind)

    return write


@pytest.mark.parametrize(("kind", "tolerance"), [("F16", 0.005), ("Q8_0", 0.05), ("Q4_0", 0.5)])
@pytest.mark.parametrize("tied", [False, True])
@torch.no_grad()
def test_transformers_reads_back_the_zeros_the_outputs_and_the_tokenizer(
    export, tmp_path, byte_tokenizer, kind, tolerance, tied
):
    network, unquantised = export(kind, tie_word_embeddings=tied, initializer_range=0.1)
    loaded, ids = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file="model.gguf"), token_batches()[0]
    for name, weight in block_matrices(network.state_dict()).items():
        assert not loaded.get_parameter(name)[weight == 0].any()
    assert (loaded(ids).logits - network(ids).logits).norm() < tolerance * network(ids).logits.norm()
    assert {stored for name, _, stored, _ in read_gguf(tmp_path / "model.gguf") if "ffn_up" in name} == {kind}
    assert not unquantised
    tokenizer = AutoTokenizer.from_pretrained(tmp_path, gguf_file="model.gguf")
    assert tokenizer(BYTE_TEXT, add_special_tokens=False).input_ids == byte_tokenizer(BYTE_TEXT).input_ids


def test_a_width_that_blocks_do_not_divide_stays_in_f16(export):
    assert export("Q4_0", intermediate_size=40)[1] == ["blk.0.ffn_down.weight", "blk.1.ffn_down.weight"]


def test_what_gguf_cannot_express_is_refused(tokenizer, byte_tokenizer):
    for network, its_tokenizer, message in [
        (tiny_lm("opt"), byte_tokenizer, "Llama and Mistral"),
        (tiny_lm("llama", hidden_act="relu"), byte_tokenizer, "activation relu"),
        (tiny_lm("llama"), tokenizer, "needs a tokenizer"),
        (tiny_lm("qwen2", use_sliding_window=False, head_dim=4), byte_tokenizer, "don't fill the hidden size"),
        (tiny_lm("gemma2", query_pre_attn_scalar=8, tie_word_embeddings=False), byte_tokenizer, "isn't tied"),
        (tiny_lm("phi3", pad_token_id=0, sliding_window=8), byte_tokenizer, "sliding window"),
    ]:
        with pytest.raises(InputError, match=message):
            check_gguf(network, its_tokenizer)


LLAMA_3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA_3_ROPE |= {"original_max_position_embeddings": 32, "rope_theta": 500.0}


GEMMA = {"intermediate_size": 64, "head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 16}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [3.0] * 8, "rope_theta": 500.0}
FAMILIES = [
    {"family": "gpt2"},
    {"family": "qwen2", "use_sliding_window": False, "intermediate_size": 64},
    {"family": "qwen3", "intermediate_size": 64, "head_dim": 32},
    {"family": "gemma", "intermediate_size": 64, "head_dim": 16},
    {"family": "gemma2", **GEMMA, "final_logit_softcapping": 3.0},
    {"family": "gemma3_text", **GEMMA, "num_hidden_layers": 7},
    {"family": "phi3", "intermediate_size": 64, "pad_token_id": 0},
]


@pytest.mark.filterwarnings("ignore::prunelab.PrunelabWarning")
@pytest.mark.parametrize(("quantize", "kind"), [("int4", "Q4_0"), ("int4", "Q8_0"), ("int8", "Q8_0")])
@pytest.mark.parametrize("changes", FAMILIES, ids=lambda changes: changes["family"])
def test_solved_values_are_written_as_they_are(export, tmp_path, changes, quantize, kind):
    network, _ = export(kind, quantize=quantize, **changes)
    stored = {name: (values, its_kind) for name, values, its_kind, _ in read_gguf(tmp_path / "model.gguf")}
    gpt2 = changes["family"] == "gpt2"
    expected = network.transformer.h[1].mlp.c_proj.weight.T if gpt2 else network.model.layers[1].mlp.down_proj.weight
    assert torch.equal(stored["blk.1.ffn_down.weight"][0], expected)
    assert stored["blk.1.ffn_down.weight"][1] == kind


@pytest.mark.skipif(not shutil.which("llama-perplexity"), reason="needs llama.cpp")
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"num_attention_heads": 2, "head_dim": 16},
        {"rope_parameters": LLAMA_3_ROPE},
        *FAMILIES,
        FAMILIES[4] | {"num_hidden_layers": 46, "head_dim": 32},  # as Gemma 2 is at 27B
        FAMILIES[-1] | {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 32},
    ],
)
@torch.no_grad()
@pytest.mark.slow
def test_llama_cpp_finds_the_same_perplexity(export, tmp_path, byte_tokenizer, changes):
    network, _ = export("F16", **changes)
    (tmp_path / "text").write_text(BYTE_TEXT * 100)  # it loses the end of its log on exit, so it is given more to do
    command = ["llama-perplexity", "-m", "model.gguf", "-f", "text", "-c", "64", "-b", "64", "-t", "1"]
    run = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True, errors="replace")
    ids = torch.tensor(byte_tokenizer(BYTE_TEXT).input_ids[:256]).view(4, 64)
    labels = ids.masked_fill(torch.arange(64) <= 32, -100)  # it scores the second half of each chunk
    found = float(run.stdout.partition("[4]")[2].partition(",")[0])
    assert found == pytest.approx(float(network(ids, labels=labels).loss.exp()), rel=0.005)


def test_a_gguf_file_is_a_network_for_another_run(export, fit):
    export("F16")
    assert fit("--model.network=model.gguf", "--pruning.sparsity=0.75").result["sparsity"]["achieved"] == 0.75
    export("F16", rope_parameters=LLAMA_3_ROPE)
    assert "rotary scaling" in fit("--model.network=model.gguf", name="scaled", expect=2).err


BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
LLAMA_3_SPLIT = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s+"
SPLITTERS = {
    "smollm": pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]),
    "llama 3": pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(LLAMA_3_SPLIT), "isolated"), BYTES]),
    "llama 2": pre_tokenizers.Metaspace(prepend_scheme="first", split=False),
}


@pytest.mark.skipif(not shutil.which("llama-tokenize"), reason="needs llama.cpp")
@pytest.mark.parametrize("kind", SPLITTERS)
def test_llama_cpp_splits_text_as_the_tokenizer_does(tmp_path, kind):
    pieces, text = kind == "llama 2", BYTE_TEXT + " It's 12345 and 123."
    backend = Tokenizer(models.BPE(byte_fallback=pieces))
    backend.pre_tokenizer = SPLITTERS[kind]
    alphabet = [] if pieces else BYTES.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=120 if pieces else 400, special_tokens=["<s>"], initial_alphabet=alphabet)
    backend.train_from_iterator([BYTE_TEXT[:-14] if pieces else text], trainer)
    definition = json.loads(backend.to_str())
    vocabulary = definition["model"]["vocab"]
    vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256 * pieces)}
    backend = Tokenizer.from_str(json.dumps(definition))
    PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="<s>").save_pretrained(tmp_path)
    tiny_lm("llama", **SIZES | {"vocab_size": 400}).save_pretrained(tmp_path)
    write_gguf(tmp_path, tmp_path / "model.gguf", "F16")
    command = ["llama-tokenize", "-m", tmp_path / "model.gguf", "-p", text, "--ids", "--log-disable"]
    assert json.loads(subprocess.run(command, check=True, capture_output=True).stdout) == backend.encode(text).ids


@pytest.mark.parametrize(
    ("family", "pattern", "changes"),
    [("gpt2", "neurons", {}), ("qwen3", "heads", FAMILIES[2]), ("gemma2", "heads", GEMMA)],
)
@torch.no_grad()
def test_a_shrunk_models_file_opens_as_that_model(tmp_path, byte_tokenizer, family, pattern, changes):
    changes = {key: value for key, value in changes.items() if key != "family"}
    network, ids = tiny_lm(family, **SIZES | changes), token_batches()[0]
    prune(network, sparsity=0.5, pattern=pattern, refit=False)
    save(network, tmp_path / "model.gguf", "gguf", tokenizer=byte_tokenizer)
    assert (load(tmp_path / "model.gguf")(ids).logits - network(ids).logits).norm() < 0.01 * network(ids).logits.norm()


def test_the_file_has_every_chat_template_the_base_model_and_its_licence(tmp_path, byte_tokenizer):
    tokenizer = deepcopy(byte_tokenizer)
    tokenizer.chat_template = {"default": "{{ messages }}", "tool_use": "{{ tools }}"}
    tiny_lm("llama", **SIZES).save_pretrained(tmp_path / "Phi-3-like")
    (tmp_path / "Phi-3-like/README.md").write_text("---\nlicense: apache-2.0\n---\n")
    network = AutoModelForCausalLM.from_pretrained(tmp_path / "Phi-3-like")
    save(network, tmp_path / "model.gguf", "gguf", tokenizer=tokenizer)
    fields = gguf.GGUFReader(tmp_path / "model.gguf").fields
    expected = {"tokenizer.chat_template": "{{ messages }}", "tokenizer.chat_template.tool_use": "{{ tools }}"}
    expected |= {"general.license": "apache-2.0", "general.base_model.0.name": "Phi-3-like"}
    expected |= {"general.name": "Phi 3-like pruned"}  # its tokenizer isn't Phi-3's, so llama.cpp mustn't think so
    assert {key: fields[key].contents() for key in expected} == expected


def test_the_file_names_the_published_model_behind_a_run_that_only_trained(fit, byte_tokenizer):
    tiny_lm("llama", **SIZES).save_pretrained("tuned")
    byte_tokenizer.save_pretrained("tuned")
    Path("tuned/README.md").write_text("---\nbase_model: acme/tiny-chat\ntags: [prunelab]\n---\n")
    fit("--model.network=tuned", "--trainer.max_steps=0", "--export.formats=[gguf]")
    fields = gguf.GGUFReader("out/model.gguf").fields
    expected = {"general.name": "tiny-chat pruned", "general.base_model.0.organization": "acme"}
    expected |= {"general.base_model.0.repo_url": "https://huggingface.co/acme/tiny-chat"}
    assert {key: fields[key].contents() for key in expected} == expected


@pytest.mark.skipif(not shutil.which("llama-tokenize"), reason="needs llama.cpp")
@pytest.mark.parametrize("like", ["gemma", "phi-3"])
def test_llama_cpp_treats_spaces_and_added_tokens_as_the_tokenizer_does(tmp_path, like):
    pieces = ["<unk>", "<s>", "</s>", "<|endoftext|>", "▁", "a", "b", "▁▁", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, [("▁", "▁")], byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.add_special_tokens(["<unk>", "<s>", "<|endoftext|>"])
    if like == "gemma":
        backend.add_tokens([AddedToken("▁▁", normalized=False)])
    else:
        backend.add_special_tokens([AddedToken(each, rstrip=True) for each in ("</s>", "<|user|>")])
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(tmp_path)
    tiny_lm("llama", **SIZES).save_pretrained(tmp_path)
    write_gguf(tmp_path, tmp_path / "model.gguf", "F16")
    text = "a  b<|user|>  a b"
    command = ["llama-tokenize", "-m", tmp_path / "model.gguf", "-p", text, "--ids", "--log-disable"]
    assert json.loads(subprocess.run(command, check=True, capture_output=True).stdout) == backend.encode(text).ids
    assert (like == "gemma") == (
        "  " in gguf.GGUFReader(tmp_path / "model.gguf").fields["tokenizer.ggml.tokens"].contents()
    )


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("llama-imatrix"), reason="needs llama.cpp")
def test_the_importance_matrix_is_llama_cpps_own_and_finishes_the_job(fit, command, byte_tokenizer):
    tiny_lm("llama", **SIZES | {"hidden_size": 256, "intermediate_size": 256}, initializer_range=0.05).save_pretrained(
        "dense"
    )
    byte_tokenizer.save_pretrained("dense")
    Path("text.txt").write_text(byte_tokenizer.decode(byte_tokenizer(BYTE_TEXT).input_ids[:256]))
    flags = ["--model.network=dense", "--pruning.sparsity=0", "--trainer.max_steps=0", "--data.calibration=text.txt"]
    fit(*flags, "--data.train=null", "--data.sequence_length=64", "--export.formats=[gguf,imatrix]")
    written = Path("out/imatrix.gguf").read_bytes()
    Path("out/imatrix.gguf").unlink()
    assert command("export", "out", "--formats", "imatrix").status == 0
    assert Path("out/imatrix.gguf").read_bytes() == written
    options = ["-m", "out/model.gguf", "-f", "text.txt", "-c", "64", "-b", "64", "-t", "1", "-o", "theirs.gguf"]
    subprocess.run(["llama-imatrix", *options], check=True, capture_output=True)
    ours, theirs = (
        {name: each for name, each, _, _ in read_gguf(Path(f))} for f in ("out/imatrix.gguf", "theirs.gguf")
    )
    assert ours.keys() == theirs.keys()
    for name, values in theirs.items():
        torch.testing.assert_close(ours[name].flatten(), values.flatten(), rtol=0.02, atol=0)
    quantize = ["llama-quantize", "--imatrix", "out/imatrix.gguf", "out/model.gguf", "small.gguf", "IQ2_XS"]
    subprocess.run(quantize, check=True, capture_output=True)  # a type that it refuses without one
    assert "give both files to llama-quantize" in command("export", "out", "--formats=gguf", "--gguf_type=Q4_K_M").err
