"""The shrink section, hidden channels, experts, and families that no table lists."""

from copy import deepcopy

import pytest
import torch
import transformers

from prunelab import ADMM, InputError, Minitron, Reconstruction, ResidualCNN, Shrinking, load, prune
from prunelab.pruning.calibration.statistics import InputStatistics, Statistic
from prunelab.pruning.shrinking import search
from prunelab.pruning.shrinking.goal import parameter_count
from prunelab.pruning.shrinking.least_squares import removal_costs
from tests.pruning.test_shrinking import reloaded
from tests.support import mlp, same_weights, snapshot, sparsity_of, tiny_lm, tiny_resnet, tiny_t5, token_batches

pytestmark = pytest.mark.filterwarnings("ignore::prunelab.PrunelabWarning")
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "pad_token_id": 0,
}
SIZES |= {"num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.1}
MIXTURE = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
MIXTURES = {
    "mixtral": "num_local_experts",
    "qwen3_moe": "num_experts",
    "olmoe": "num_experts",
    "qwen2_moe": "num_experts",
}
IDS, EXACT = token_batches(seed=1)[0], {"calibration": token_batches(6), "calibration_precision": "fp32"}
BEST = {"dense_targets": True, "weigh_outputs": True, "reconstruction": Reconstruction(1)}


def build(kind):
    more = MIXTURE | {MIXTURES[kind]: 6, "shared_expert_intermediate_size": 32} if kind in MIXTURES else {}
    return tiny_lm(kind, **SIZES | more)


@pytest.mark.parametrize(
    "kind",
    [
        "llama",
        "mixtral",
        *(
            pytest.param(kind, marks=pytest.mark.slow)
            for kind in ("qwen3", "gemma3_text", "phi3", "olmo2", "qwen3_moe", "olmoe", "qwen2_moe")
        ),
    ],
)
@torch.no_grad()
def test_a_size_is_met_and_plain_transformers_generates_the_same(kind, tmp_path):
    network = build(kind)
    before = parameter_count(network)
    report = prune(network, shrink=Shrinking(0.7), **EXACT)
    loaded = reloaded(network, tmp_path)
    assert (share := parameter_count(loaded) / before) <= 0.7
    # Six experts and three layers are coarse steps.
    assert share >= 0.686 or (kind in MIXTURES and any(f"was {share:.3f}" in message for message in report.notes))
    torch.testing.assert_close(loaded(IDS).logits, network(IDS).logits)
    assert torch.equal(*(each.generate(IDS[:1], max_new_tokens=4, do_sample=False) for each in (loaded, network)))


def whisper():
    sizes = {
        f"{side}_{key}": n
        for side in ("encoder", "decoder")
        for key, n in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 32))
    }
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0)
    config = transformers.WhisperConfig(
        vocab_size=64, d_model=16, num_mel_bins=8, max_source_positions=10, **sizes, **tokens
    )
    return transformers.WhisperForConditionalGeneration(config), {
        "input_features": torch.randn(4, 8, 20),
        "decoder_input_ids": IDS,
    }


def vit():
    config = transformers.ViTConfig(
        hidden_size=16, num_hidden_layers=3, num_attention_heads=2, intermediate_size=32, image_size=8, patch_size=2
    )
    return transformers.ViTForImageClassification(config), {"pixel_values": torch.randn(8, 3, 8, 8)}


@pytest.mark.parametrize("make", [whisper, vit, lambda: (tiny_t5(), {"input_ids": IDS, "decoder_input_ids": IDS})])
@torch.no_grad()
@pytest.mark.slow
def test_encoders_and_encoder_decoders(make, tmp_path):
    network, batch = make()
    before = parameter_count(network.eval())
    prune(network, ADMM(), shrink=Shrinking(0.9), calibration=[batch], **BEST)
    assert 0.88 <= parameter_count(network) / before <= 0.9
    torch.testing.assert_close(reloaded(network, tmp_path)(**batch).logits, network(**batch).logits)


@pytest.mark.parametrize("kind", ["llama", "qwen2", "phi3"])
@torch.no_grad()
@pytest.mark.slow
def test_hidden_channels_that_carry_nothing_go_without_a_trace(kind, tmp_path):
    network = build(kind)
    network.model.embed_tokens.weight[:, 1::4] = 0
    for block in network.model.layers:
        block.mlp.down_proj.weight[1::4] = block.self_attn.o_proj.weight[1::4] = 0
    expected = network(IDS).logits
    prune(network, Minitron(), 0.25, pattern="hidden", **EXACT)
    assert network.config.hidden_size == 24
    torch.testing.assert_close(reloaded(network, tmp_path)(IDS).logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("pattern", ["hidden", "neurons", "heads"])
@torch.no_grad()
@pytest.mark.slow
def test_the_best_recipe_beats_slicing_by_activations(pattern):
    dense = build("llama")
    sliced, solved = deepcopy(dense), deepcopy(dense)
    prune(sliced, Minitron(), 0.5, pattern=pattern, refit=False, **EXACT)
    prune(solved, ADMM(), 0.5, pattern=pattern, **BEST, **EXACT | {"calibration": token_batches(24)})
    assert (solved(IDS).logits - dense(IDS).logits).norm() < (sliced(IDS).logits - dense(IDS).logits).norm()


@torch.no_grad()
def test_the_experts_that_add_least_go():
    network = build("mixtral")
    for block in network.model.layers:
        block.mlp.experts.down_proj[[1, 4]] *= 0.01
        block.mlp.experts.gate_up_proj[[1, 4]] *= 2  # so that their weights aren't the smallest
    expected = network.model.layers[2].mlp.gate.weight[[0, 2, 3, 5]].clone()
    prune(network, Minitron(), 1 / 3, pattern="experts", **EXACT)
    assert torch.equal(network.model.layers[2].mlp.gate.weight, expected)


def test_of_two_twin_inputs_only_one_is_cheap():
    rows = torch.randn(512, 4, generator=torch.Generator().manual_seed(0))
    rows[:, 1] = rows[:, 0]
    (inputs := InputStatistics(4, Statistic.INPUT_GRAM, rows.device)).add(rows)
    gone = removal_costs(torch.tensor([[1.0, 1.1, 0.5, 3.0]]), inputs, None, 1, 2).isinf()
    assert gone.tolist() == [True, False, True, False]


@pytest.mark.slow
def test_a_latency_is_met_by_the_timings(monkeypatch):
    def blocks_take_the_time(smaller, dense, *_):
        return 0.2 + 0.8 * parameter_count(smaller.model.layers) / parameter_count(dense.model.layers)

    monkeypatch.setattr(search, "latency_share", blocks_take_the_time)
    dense, network = build("llama"), build("llama")
    with pytest.raises(InputError, match=r"can't get below 0\.2"):
        prune(network, shrink=Shrinking(latency=0.1), **EXACT)
    prune(network, shrink=Shrinking(latency=0.6, units=["neurons", "layers"]), **EXACT)
    assert 0.57 <= blocks_take_the_time(network, dense) <= 0.6


@pytest.mark.slow
def test_a_real_clock_finds_a_faster_model():
    network = tiny_lm("llama", **SIZES | {"num_hidden_layers": 8})
    prune(network, shrink=Shrinking(latency=0.6, units=["layers"]), **EXACT)
    assert 2 <= network.config.num_hidden_layers <= 5


@pytest.mark.parametrize(("make", "shape"), [(ResidualCNN, (2, 1, 28, 28)), (tiny_resnet, (2, 3, 16, 16))])
@pytest.mark.slow
def test_channels(make, shape):
    before = parameter_count(network := make())
    prune(network, shrink=Shrinking(0.5), calibration=[torch.randn(shape)])
    assert 0.4 < parameter_count(network) / before <= 0.5


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"shrink": Shrinking(0.1, units=["neurons"])}, r"can't get below 0\.4"),
        ({"shrink": Shrinking(0.8, units=["experts"])}, "isn't a mixture"),
        ({"shrink": Shrinking(0.8), "pattern": "heads", "sparsity": 0.5}, "use shrink.units"),
    ],
)
def test_refusals(options, said):
    before = snapshot(network := build("llama"))
    with pytest.raises(InputError, match=said):
        prune(network, **options, **EXACT)
    assert same_weights(snapshot(network), before)


@pytest.mark.slow
def test_one_run_shrinks_masks_trains_and_resumes(fit, save_lm, monkeypatch):
    dense = build("llama")
    flags = [f"--model.network={save_lm(dense)}", "--shrink.parameters=0.6", "--shrink.units=[neurons,layers]"]
    flags += ["--pruning.pattern=2:4", "--model.distillation.weight=1", "--checkpoint.every_n_train_steps=1"]
    flags += ["--trainer.callbacks+=tests.runs.faults.Stop"]
    straight = fit(*flags, name="straight")
    assert list(straight.result["metrics"]) == ["dense", "shrunk", "pruned", "final", "validation"]
    share = parameter_count(load(straight.folder)) / parameter_count(dense)
    assert straight.result["shrinking"]["parameters"] == pytest.approx(share)
    assert sparsity_of(straight.weights) == 0.5
    assert "<b>Chosen</b>" in (straight.folder / "report.html").read_text()
    with monkeypatch.context() as patch:
        patch.setenv("STOP_AT", "0.2")
        fit(*flags, expect=1)
    resumed = fit(*flags)
    assert same_weights(resumed.weights, straight.weights)
    assert resumed.result["shrinking"] == straight.result["shrinking"]


@pytest.mark.slow
def test_shrinking_alone_masks_nothing_and_takes_the_recipes(fit, repository):
    flags = [f"--config={repository / 'configs/learned.yaml'}", "--pruning.learn.tokens=128", "--trainer.max_steps=0"]
    run = fit(*flags, "--shrink.parameters=0.8", "--pruning.sparsity=null")
    assert run.result["sparsity"]["unit"] == "parameters"
    assert 0.2 <= run.result["sparsity"]["achieved"] < 0.22
    assert sparsity_of(run.weights) == 0


def test_channels_keep_the_widths_that_the_masks_need():
    prune(network := mlp(8, 64, 64, 3), shrink=Shrinking(0.75), pattern="2:4", calibration=[torch.randn(4, 8)])
    assert (network[2].weight.unflatten(1, (-1, 4)).count_nonzero(2) == 2).all()


def test_exclude_goes_by_the_dense_models_names():
    network = build("llama")
    for writer in (network.model.layers[0].mlp.down_proj, network.model.layers[0].self_attn.o_proj):
        writer.weight.data.zero_()
    report = prune(network, sparsity=0.5, shrink=Shrinking(0.8, units=["layers"]), exclude="model.layers.2", **EXACT)
    assert {layer.name.split(".")[2] for layer in report.layers} == {"0"}
    assert network.model.layers[1].mlp.up_proj.weight.all()


def test_a_class_of_ones_own_loses_neurons_but_no_hidden_channels():
    class Own(transformers.LlamaPreTrainedModel):
        def __init__(self, config):
            super().__init__(config)
            self.model, self.head = transformers.LlamaModel(config), torch.nn.Linear(32, 3)
            self.post_init()

        def forward(self, input_ids):
            return self.head(self.model(input_ids).last_hidden_state)

    prune(network := Own(build("llama").config), Minitron(), 0.5, pattern="neurons", **EXACT)
    assert network.model.layers[0].mlp.up_proj.out_features == 32
    with pytest.raises(InputError, match="layers of your own"):
        prune(network, Minitron(), 0.5, pattern="hidden", **EXACT)


def test_a_config_that_cannot_be_shortened_is_refused():
    with pytest.raises(InputError, match="depends on its depth"):
        prune(tiny_lm(scale_attn_by_inverse_layer_idx=True), sparsity=0.5, pattern="layers", refit=False)
