import onnxruntime
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from prunelab import InputError, PrunableModule, load, prune, save
from tests.support import mlp, same_weights, snapshot, sparsity_of, tiny_lm


@pytest.fixture
def llama(byte_tokenizer):
    network = tiny_lm("llama", hidden_size=32, vocab_size=len(byte_tokenizer))
    prune(network, sparsity=0.5)
    return network


def test_safetensors_opens_in_transformers_with_the_sources_tokenizer(model_folder, tmp_path):
    network = AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.bfloat16)
    prune(network, sparsity=0.5)
    save(network, tmp_path / "model")
    assert same_weights(snapshot(AutoModelForCausalLM.from_pretrained(tmp_path / "model")), snapshot(network))
    assert AutoTokenizer.from_pretrained(tmp_path / "model")("ba be")["input_ids"] == [2, 3]


def test_packed_and_gguf_keep_the_zeros_and_leave_nothing_else_behind(llama, byte_tokenizer, tmp_path):
    save(llama, tmp_path / "packed", "packed")
    save(llama, tmp_path / "model.gguf", "gguf", tokenizer=byte_tokenizer, gguf_type="Q8_0")
    assert same_weights(snapshot(load(tmp_path / "packed")), snapshot(llama))
    assert sparsity_of(snapshot(load(tmp_path / "model.gguf"))) == 0.5
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.gguf", "packed"]


@pytest.mark.parametrize("format", ["safetensors", "packed"])
def test_a_plain_module_is_loaded_into_another(format, tmp_path):
    network = mlp()
    prune(network, sparsity=0.5)
    save(network, tmp_path / "model", format)
    assert same_weights(snapshot(load(tmp_path / "model", mlp())), snapshot(network))


def test_onnx_gives_the_networks_outputs(tmp_path):
    network, inputs = mlp(), torch.randn(5, 8)
    prune(network, sparsity=0.5)
    save(network, tmp_path / "model.onnx", "onnx", example=inputs)
    assert b".py" not in (tmp_path / "model.onnx").read_bytes()  # no stack trace gives the user's paths away
    (outputs,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"input_0": inputs.numpy()})
    torch.testing.assert_close(torch.from_numpy(outputs), network(inputs))
    assert network.training


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("taken", {}, "exists already"),
        ("model", {"format": "pickle"}, "must be safetensors, packed, gguf, imatrix, onnx or onnx_int8"),
        ("model", {"format": "gguf"}, r"End its name in \.gguf"),
        ("model.gguf", {}, 'format="gguf"'),
        ("model.onnx", {"format": "onnx"}, "example=batch"),
        ("model.gguf", {"format": "gguf"}, "for Llama and Mistral"),
        ("model", {"gguf_type": "Q4_0"}, "doesn't have gguf"),
        ("model.gguf", {"format": "gguf", "gguf_type": "Q5"}, "F16, Q8_0, Q4_0, IQ4_NL"),
    ],
)
def test_a_mistake_is_refused_and_nothing_is_written_or_lost(name, options, message, tmp_path):
    (tmp_path / "taken").write_text("mine")
    with pytest.raises(InputError, match=message):
        save(mlp(), tmp_path / name, **options)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_prunable_module_is_not_mistaken_for_its_network(tmp_path):
    with pytest.raises(InputError, match=r"module\.network"):
        save(PrunableModule(mlp()), tmp_path / "model")
