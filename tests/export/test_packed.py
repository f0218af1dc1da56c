import pytest
import torch
from hypothesis import given, settings, strategies as st
from transformers import AutoModelForCausalLM

from prunelab import InputError, load, prune
from prunelab.export.packed import read_packed, save_packed
from prunelab.export.to_packed import write_packed
from prunelab.export.writing import Provenance, write_export
from tests.support import block_matrices, same_weights, snapshot, tiny_lm


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.integers(1, 9), max_size=3),
    st.floats(0, 1),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16, torch.int64]),
)
def test_packing_gives_back_every_bit(tmp_path_factory, shape, sparsity, dtype):
    torch.manual_seed(0)
    tensor = (9 * torch.randn(shape) * (torch.rand(shape) > sparsity)).to(dtype)  # half the zeros are negative
    file = tmp_path_factory.mktemp("packed") / "file"
    save_packed({"a.b": tensor}, file)
    ((name, found, size),) = read_packed(file)
    assert (name, found.shape, found.dtype) == ("a.b", tensor.shape, dtype)
    assert torch.equal(found.flatten().view(torch.uint8), tensor.flatten().view(torch.uint8))
    assert size <= tensor.nbytes


def test_the_same_weights_pack_to_the_same_bytes(tmp_path):
    tensors = {'é "quoted"\n': torch.eye(9)}
    files = [tmp_path / str(index) for index in range(20)]
    for file in files:
        save_packed(tensors, file)
    assert len({file.read_bytes() for file in files}) == 1
    assert same_weights({name: tensor for name, tensor, _ in read_packed(files[0])}, tensors)


@pytest.mark.filterwarnings("ignore::prunelab.PrunelabWarning")
@pytest.mark.parametrize(
    ("kind", "options"), [("gpt2", {}), ("llama", {}), ("mixtral", {"intermediate_size": 32, "num_key_value_heads": 1})]
)
def test_half_in_16_bits_takes_nine_sixteenths_and_opens_only_with_load(tmp_path, kind, options):
    network = tiny_lm(kind, **options).bfloat16()
    prune(network, sparsity=0.5)
    write_export(tmp_path / "model", network, torch.bfloat16, None, Provenance(), None)
    write_packed(tmp_path / "model", tmp_path / "packed")
    assert same_weights(snapshot(load(tmp_path / "packed")), snapshot(network))
    stored = {name: (tensor, size) for name, tensor, size in read_packed(tmp_path / "packed/packed.safetensors")}
    for name in block_matrices({name: tensor for name, (tensor, _) in stored.items() if "gate.w" not in name}):
        assert stored[name][1] == pytest.approx((8 + 1) / 16 * stored[name][0].nbytes, rel=0.25 * ("expert" in name))
    with pytest.raises(OSError, match="no file named"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "packed")
    (tmp_path / "packed/packed.safetensors").write_bytes(b"cut")
    with pytest.raises(InputError, match="can't be loaded"):
        load(tmp_path / "packed")
