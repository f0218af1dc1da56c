"""What no step touched reaches the export byte for byte, and nothing of the user's is replaced."""

import json
import pickle
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

from prunelab import InputError, load, prune, save
from prunelab.pipeline.export import Export
from tests.support import block_matrices, tiny_lm, token_batches

pytestmark = pytest.mark.filterwarnings("ignore::prunelab.PrunelabWarning")
NORM, DRAFT = "model.layers.1.input_layernorm.weight", "mtp.layers.0.mlp.weight"


@pytest.fixture
def source(save_lm):
    """In bfloat16, but for one norm, and with a tensor that transformers ignores."""
    folder = save_lm(tiny_lm("llama", num_nextn_predict_layers=1).bfloat16())
    tensors = load_file(folder / "model.safetensors") | {NORM: 1 + torch.rand(16), DRAFT: torch.rand(16, 16).half()}
    save_file(tensors, folder / "more", {"format": "pt"})
    (folder / "more").replace(folder / "model.safetensors")
    for name in ("README.md", "LICENSE", "modules.json", "1_Pooling/config.json", "2_Dense/model.safetensors"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("{} ")
    return folder


@pytest.mark.parametrize("flags", [[], ["--model.offload=disk"], ["--model.finetune=LoRA", "--trainer.max_steps=2"]])
def test_tensors_and_files_that_no_step_touched_keep_their_bytes(fit, source, flags):
    found = fit(f"--model.network={source}", "--trainer.max_steps=0", *flags).weights
    expected = load_file(source / "model.safetensors")
    assert {name: each.dtype for name, each in found.items()} == {name: each.dtype for name, each in expected.items()}
    changed = {name for name in expected if not torch.equal(found[name], expected[name])}
    assert changed == block_matrices(expected).keys() - {DRAFT}
    for file in source.rglob("*.*"):
        if file != source / "model.safetensors":
            name = str(file.relative_to(source)).replace("README.md", "README.base.md")
            assert Path("out/model", name).read_bytes() == file.read_bytes(), file


def test_they_last_through_a_packed_export_and_a_second_run(fit, source):
    fit(f"--model.network={source}", "--trainer.max_steps=0", "--export.formats=[packed]", name="first")
    found = fit("--model.network=first/packed", "--trainer.max_steps=0", "--pruning.sparsity=0.75").weights
    expected = load_file(source / "model.safetensors")
    assert all(torch.equal(found[name], expected[name]) for name in (NORM, DRAFT))


def test_auto_doesnt_rotate_at_the_cost_of_a_draft_head(fit, source):
    (source / "modules.json").unlink()
    run = fit(f"--model.network={source}", "--trainer.max_steps=0", "--pruning.rotate=auto")
    assert "draft head" in run.result["stages"][0]["details"]["skipped"]
    assert torch.equal(run.weights[DRAFT], load_file(source / "model.safetensors")[DRAFT])


def test_save_keeps_them_too_until_they_no_longer_fit(source, tmp_path):
    network = transformers.AutoModelForCausalLM.from_pretrained(source)
    prune(network, sparsity=0.5)
    save(network, tmp_path / "masked")
    assert DRAFT in load_file(tmp_path / "masked/model.safetensors")
    (source / "modules.json").unlink()
    rotated = transformers.AutoModelForCausalLM.from_pretrained(source)
    prune(rotated, sparsity=0.5, rotate=True, calibration=token_batches())
    save(rotated, tmp_path / "rotated")
    assert DRAFT not in load_file(tmp_path / "rotated/model.safetensors")
    prune(network, sparsity=0.5, pattern="neurons", refit=False)
    save(network, tmp_path / "shrunk")
    assert DRAFT not in load_file(tmp_path / "shrunk/model.safetensors")
    assert json.loads((tmp_path / "shrunk/config.json").read_text())["num_nextn_predict_layers"] == 0


def test_the_export_is_compared_with_the_source_and_not_with_our_own_copy(fit, source, monkeypatch):
    def spoil(self, module):
        module.network.lm_head.weight.data[0] += 1

    monkeypatch.setattr(Export, "round", spoil)
    run = fit(f"--model.network={source}", "--trainer.max_steps=0", expect=1)
    assert "lm_head.weight differs from the source model's" in run.err
    assert not Path("out/model").exists()


@pytest.mark.parametrize(("format", "runtime"), [("safetensors", "dense"), ("packed", "dense"), ("packed", "sparse")])
def test_one_changed_bit_is_noticed_on_loading(tmp_path, format, runtime):
    network = tiny_lm()
    prune(network, sparsity=0.5)
    save(network, tmp_path / "out", format)
    (file,) = (tmp_path / "out").glob("*.safetensors")
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    with pytest.raises(InputError, match="doesn't match its checksum"):
        load(tmp_path / "out", runtime=runtime)


def test_layers_with_other_names_on_disk_run_packed_and_can_be_shared(tmp_path):
    tiny_lm("gpt_neox").bfloat16().save_pretrained(tmp_path / "source")
    network, ids = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "source"), token_batches(1, 1, 4)[0]
    assert load_file(tmp_path / "source/model.safetensors").keys() != network.state_dict().keys()
    prune(network, sparsity=0.5, include="*")
    prune(network, sparsity=0.5, include=[name for name, each in network.named_children() if type(each) is nn.Linear])
    save(network, tmp_path / "out", "packed")
    fast = load(tmp_path / "out", runtime="sparse")
    assert not any(type(module) is nn.Linear for module in fast.modules())
    expected = network.float()(ids).logits
    for each in (fast, fast.share_memory(), pickle.loads(pickle.dumps(fast))):
        torch.testing.assert_close(each(ids).logits, expected, rtol=1e-4, atol=1e-4)


def test_only_what_a_run_wrote_is_replaced(fit, command):
    fit("--trainer.max_steps=0", "--export.formats=[packed]")
    assert command("export", "out", "--formats", "packed").status == 0
    Path("out/packed/.notes").write_text("mine")
    assert "didn't write" in command("export", "out", "--formats", "packed").err
    assert Path("out/packed/.notes").read_text() == "mine"


def test_a_resumed_run_keeps_what_has_been_put_in_its_way(fit, monkeypatch):
    flags = ["--trainer.callbacks+=tests.runs.faults.Stop"]
    with monkeypatch.context() as patch:
        patch.setenv("STOP_AT", "export")
        fit(*flags, expect=1)
    Path("out/model").mkdir()
    Path("out/model/notes.md").write_text("mine")
    assert fit(*flags).result["status"] == "complete"
    assert Path("out/model.kept-1/notes.md").read_text() == "mine"


def test_the_users_own_files_stay_out(fit, source):
    own = ["2024_patients/notes.csv", "1_raw/a.txt", "vocab_private.csv", "tokenizer_corpus.txt", "train_config.json"]
    for name in own:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text('{\n\t"api_key": "mine"\n}')
    fit(f"--model.network={source}", "--trainer.max_steps=0")
    assert [name for name in own if Path("out/model", name).exists()] == []


def test_ignored_tensors_are_kept_from_a_pickle_of_a_class_that_transformers_lacks(fit, source):
    shared = torch.rand(4)
    torch.save(load_file(source / "model.safetensors") | {"a.extra": shared, "b.extra": shared}, source / "more")
    (source / "more").replace(source / "pytorch_model.bin")
    (source / "model.safetensors").unlink()
    config = json.loads((source / "config.json").read_text()) | {"architectures": ["LlamaWithValueHead"]}
    (source / "config.json").write_text(json.dumps(config))
    found = fit(f"--model.network={source}", "--trainer.max_steps=0").weights
    assert DRAFT in found
    assert torch.equal(found["b.extra"], shared)
