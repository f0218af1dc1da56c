"""Cutting units must equal silencing them, on the model in hand."""

import pytest
import torch
import transformers

from prunelab import InputError, Shrinking, load, prune, save
from prunelab.pruning.shrinking.heads import Heads
from prunelab.pruning.shrinking.neurons import Neurons
from tests.matrix.families import FAMILIES
from tests.support import same_weights, snapshot, tiny_lm, token_batches

pytestmark = pytest.mark.filterwarnings("ignore::prunelab.PrunelabWarning")
IDS = token_batches(1)[0]


def miswire(patch, kind):
    """The units are taken from the wrong end of the layers that make them."""
    build = kind.__init__

    def reversed_rows(self, *args):
        build(self, *args)
        self.feeders = {
            key: [each._replace(rows=each.rows.flip(0)) for each in own] for key, own in self.feeders.items()
        }

    patch.setattr(kind, "__init__", reversed_rows)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_miswired_cut_is_refused_and_changes_nothing(monkeypatch, dtype):
    network = FAMILIES["Llama"].build().to(dtype)
    before = snapshot(network)
    with monkeypatch.context() as patch:
        miswire(patch, Neurons)
        with pytest.raises(InputError, match="computes something else"):
            prune(network, sparsity=0.25, pattern="neurons", refit=False)
    assert same_weights(snapshot(network), before)
    prune(network, sparsity=0.25, pattern="neurons", refit=False)
    assert network.config.intermediate_size == 96


def test_a_kind_that_fails_is_left_out_of_a_search_unless_it_was_named(monkeypatch):
    miswire(monkeypatch, Heads)
    with pytest.raises(InputError, match="can't remove heads"):
        prune(FAMILIES["Llama"].build(), shrink=Shrinking(0.9, units=["neurons", "heads"]), calibration=[IDS])
    network = FAMILIES["Llama"].build()
    report = prune(network, shrink=Shrinking(0.9), calibration=token_batches())
    assert network.config.num_attention_heads == 4
    assert any("removed no heads" in message for message in report.notes)


@pytest.mark.parametrize(
    ("family", "pattern", "said"),
    [
        ("BitNet", "neurons", "computes something else"),  # a norm spans them
        ("DiffLlama", "layers", "another lambda_init"),  # which follows from a block's depth
    ],
)
def test_a_layout_unlike_llamas_is_refused_with_the_reason(family, pattern, said):
    with pytest.raises(InputError, match=said):
        prune(FAMILIES[family].build(), sparsity=0.25, pattern=pattern, refit=False)


def test_every_setting_for_each_layer_follows_its_layer(tmp_path):
    sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LongformerConfig(**sizes, num_hidden_layers=3, attention_window=[4, 8, 16])
    network = transformers.LongformerForTokenClassification(config).eval()
    with torch.no_grad():
        for weight in network.longformer.encoder.layer[1].parameters():
            weight.mul_(0.1)
    prune(network, sparsity=1 / 3, pattern="layers", refit=False)
    save(network, tmp_path / "out")
    assert load(tmp_path / "out").config.attention_window == [4, 16]
    torch.testing.assert_close(load(tmp_path / "out")(IDS).logits, network(IDS).logits)


def test_as_many_experts_stay_as_a_token_is_routed_to():
    network = FAMILIES["Mixtral"].build(num_local_experts=8, num_experts_per_tok=4)
    prune(network, sparsity=0.75, pattern="experts")
    assert network.config.num_local_experts == 4


def test_a_gpt_neo_that_lost_a_layer_reloads_as_it_is(tmp_path):
    network = tiny_lm("gpt_neo", attention_types=[[["global", "local"], 2]], num_hidden_layers=4, window_size=4)
    with torch.no_grad():
        for weight in network.transformer.h[1].parameters():
            weight.mul_(0.1)
    prune(network, sparsity=0.25, pattern="layers", refit=False)
    save(network, tmp_path / "out")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert [block.attn.attention_type for block in loaded.transformer.h] == ["global", "global", "local"]
    torch.testing.assert_close(loaded(IDS).logits, network.eval()(IDS).logits)
