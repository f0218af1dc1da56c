import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import prunelab
from prunelab import InputError, PrunelabWarning
from prunelab.runtime.kernels import supported_instructions
from prunelab.runtime.linear import PackedLinear
from tests.support import mlp, tiny_lm, tiny_resnet, token_batches

WIDE = {"hidden_size": 32, "intermediate_size": 64}
MORE = {"qwen3": {"num_key_value_heads": 1}, "mixtral": {"num_key_value_heads": 1}, "opt": {"word_embed_proj_dim": 32}}


def packed(network, folder, **options):
    prunelab.prune(network, sparsity=0.5, **options)
    prunelab.save(network, folder, format="packed")
    return folder


@pytest.mark.filterwarnings("ignore::prunelab.PrunelabWarning")
@pytest.mark.parametrize(
    ("dtype", "quantize"), [(torch.float32, None), (torch.float16, "int4"), (torch.bfloat16, "int8")]
)
@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen3", "opt", "mixtral"])
@torch.no_grad()
def test_a_language_model_gives_the_dense_outputs_and_text(kind, dtype, quantize, tmp_path):
    network = tiny_lm(kind, **WIDE, **MORE.get(kind, {})).to(dtype)
    sparse = prunelab.load(packed(network, tmp_path / "packed", quantize=quantize), runtime="sparse")
    dense, ids = prunelab.load(tmp_path / "packed").float(), token_batches()[0]
    assert type(sparse) is type(network)
    kinds = {each.variant.values for each in sparse.modules() if isinstance(each, PackedLinear) and each.variant.masked}
    assert kinds == {quantize or "float32"}
    tolerance = 0.05 if dtype == torch.bfloat16 else 1e-4
    assert (sparse(ids).logits - dense(ids).logits).norm() < tolerance * dense(ids).logits.norm()
    found, expected = (each.generate(ids[:1, :4], max_new_tokens=8, do_sample=False) for each in (sparse, dense))
    assert torch.equal(found, expected)


def test_a_plain_module_runs_and_refuses_what_it_cannot_do(tmp_path):
    network, inputs = mlp(), torch.randn(3, 8)
    sparse = prunelab.load(packed(network, tmp_path / "packed"), mlp(), runtime="sparse")
    assert isinstance(sparse[0], PackedLinear)
    torch.testing.assert_close(sparse(inputs), network(inputs))
    with pytest.raises(InputError, match="no state dict"):
        sparse.state_dict()
    with pytest.raises(InputError, match="no gradients"):
        sparse(inputs.requires_grad_())


def test_convolutions_are_unpacked_and_that_is_said(tmp_path):
    network, images = tiny_resnet(), torch.randn(2, 3, 16, 16)
    with pytest.warns(PrunelabWarning, match="unpacked|nothing to gain"):
        sparse = prunelab.load(packed(network, tmp_path / "packed"), runtime="sparse")
    torch.testing.assert_close(sparse(images).logits, network(images).logits)


@torch.no_grad()
def test_a_packed_export_of_version_1_runs(repository):
    run, ids = repository / "tests/stored/version_1/llama-run", token_batches()[0]
    sparse = prunelab.load(run, runtime="sparse")
    torch.testing.assert_close(sparse(ids[:1, :8]).logits, prunelab.load(run).float()(ids[:1, :8]).logits)


def test_generate_and_bench(fit, command):
    run = fit("--trainer.max_steps=0")
    assert "prunelab export out --formats packed" in run.out
    assert "needs a packed export" in command("bench", "out", "--generate").err
    command("export", "out", "--formats", "packed")
    network, tokenizer = (each.from_pretrained("out/model") for each in (AutoModelForCausalLM, AutoTokenizer))
    prompt = tokenizer.decode([5, 6, 7])
    expected = network.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=6, do_sample=False)[0, 3:]
    written = command("generate", "out", "--prompt", prompt, "--max_new_tokens=6")
    assert written.out.strip() == tokenizer.decode(expected, skip_special_tokens=True)
    assert ("sparse runtime" in written.err) == ("avx512" in supported_instructions())  # elsewhere it is slower
    assert command("generate", "out", "--prompt", prompt, "--max_new_tokens=6", "--runtime=sparse").out == written.out
    assert "don't fit in the model's context of 64" in command("generate", "out", "--prompt", prompt).err
    timed = command("bench", "out", "--generate", "--max_new_tokens=3")
    assert all(words in timed.out for words in ("dense, float32", "sparse", "Tokens/s", "times as fast"))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@torch.no_grad()
def test_two_of_four_runs_semi_structured_on_cuda(tmp_path):
    network, ids = tiny_lm("llama", hidden_size=128, intermediate_size=256).half(), token_batches()[0].cuda()
    sparse = prunelab.load(packed(network, tmp_path / "packed", pattern="2:4"), runtime="sparse", device="cuda")
    assert isinstance(sparse.model.layers[0].mlp.up_proj.weight, torch.sparse.SparseSemiStructuredTensor)
    expected = network.cuda()(ids).logits.float()
    assert (sparse(ids).logits - expected).norm() < 0.02 * expected.norm()
