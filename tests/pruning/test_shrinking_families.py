"""Text models inside others, derived widths, blocks that differ, and mixtures."""

from copy import deepcopy

import pytest
import torch
import transformers

from prunelab import ADMM, FLAP, Magnitude, Minitron, Reconstruction, Shrinking, Taylor, prune
from prunelab.pruning.shrinking.transformer import OneKind
from tests.matrix.families import FAMILIES
from tests.pruning.test_shrinking import reloaded
from tests.support import tiny_lm, token_batches

pytestmark = pytest.mark.filterwarnings("ignore::prunelab.PrunelabWarning")
IDS, EXACT = token_batches(seed=1)[0], {"calibration": token_batches(2, size=32), "calibration_precision": "fp32"}
TEXT = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4}
TEXT |= {"num_key_value_heads": 2, "initializer_range": 0.15, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION |= {"image_size": 8, "patch_size": 4}
ROUTED = {"moe_intermediate_size": 32, "num_experts_per_tok": 2}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
GROUPED = ROUTED | {"n_routed_experts": 16, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
GEMMA_4 = {"head_dim": 8, "global_head_dim": 16, "sliding_window": 4, "num_hidden_layers": 8, "num_kv_shared_layers": 2}
GEMMA_4 |= {"layer_types": ["sliding_attention"] * 4 + ["sliding_attention", "full_attention"] * 2}
GEMMA_4 |= {"vocab_size_per_layer_input": 96, "hidden_size_per_layer_input": 8, "use_double_wide_mlp": True}
GLOBAL_GROUPS = {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "num_kv_shared_layers": 0}
GEMMA_3N = {"head_dim": 8, "laurel_rank": 4, "num_kv_shared_layers": 0, "activation_sparsity_pattern": [0.0] * 4}
GEMMA_3N |= {"vocab_size_per_layer_input": 96, "hidden_size_per_layer_input": 8}


def seeing(kind, text, vision=VISION, **more):
    config = transformers.AutoConfig.for_model(kind, text_config=TEXT | text, vision_config=vision, **more)
    return transformers.AutoModelForImageTextToText.from_config(config).eval()


MODELS = {
    "Gemma 3": lambda: seeing("gemma3", {"head_dim": 8}, mm_tokens_per_image=4, image_token_index=90),
    "LLaVA": lambda: seeing(
        "llava", {"model_type": "llama"}, VISION | {"model_type": "clip_vision_model"}, image_token_index=90
    ),
    "Gemma 3n": lambda: tiny_lm("gemma3n_text", **TEXT | GEMMA_3N),
    "Gemma 4": lambda: tiny_lm("gemma4_text", **TEXT | GEMMA_4),
    "Gemma 4, with fewer global groups": lambda: tiny_lm("gemma4_text", **TEXT | GEMMA_4 | GLOBAL_GROUPS),
    "Phi-3": lambda: tiny_lm("phi3", **TEXT),
    "DeepSeek-V3": lambda: tiny_lm(
        "deepseek_v3", **TEXT | LATENT | GROUPED | {"num_key_value_heads": 4}, n_shared_experts=2
    ),
    "GLM-4-MoE": lambda: tiny_lm("glm4_moe", **TEXT | GROUPED, head_dim=8),
    "Llama 4": lambda: tiny_lm("llama4_text", **TEXT, head_dim=8, intermediate_size_mlp=64, num_local_experts=4),
    "gpt-oss": lambda: tiny_lm("gpt_oss", **TEXT, head_dim=8, num_local_experts=8, num_experts_per_tok=2),
    "Qwen3-MoE": lambda: tiny_lm("qwen3_moe", **TEXT | ROUTED, head_dim=8, num_experts=8),
}
CASES = {
    "Gemma 3": "neurons heads layers hidden",
    "LLaVA": "neurons heads layers",
    "Gemma 3n": "layers",
    "Gemma 4": "neurons heads layers hidden",
    "Gemma 4, with fewer global groups": "heads",
    "Phi-3": "heads",
    "DeepSeek-V3": "neurons heads layers hidden experts",
    "GLM-4-MoE": "neurons heads layers hidden experts",
    "Llama 4": "neurons heads layers hidden experts",
    "gpt-oss": "neurons heads layers experts",
    "Qwen3-MoE": "neurons hidden experts",
}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "pattern"), [(name, each) for name, units in CASES.items() for each in units.split()])
@torch.no_grad()
def test_each_kind_goes_and_the_refit_helps(name, pattern, tmp_path):
    torch.manual_seed(0)
    dense = MODELS[name]()
    sliced, solved = deepcopy(dense), deepcopy(dense)
    sparsity = 0.5 if pattern == "heads" else 0.25
    prune(sliced, Minitron(), sparsity, pattern=pattern, refit=False, **EXACT)
    prune(solved, ADMM(), sparsity, pattern=pattern, reconstruction=Reconstruction(1), **EXACT)
    loaded = reloaded(solved, tmp_path)
    assert loaded.num_parameters() == sliced.num_parameters() < dense.num_parameters()
    torch.testing.assert_close(loaded(IDS).logits, solved(IDS).logits, atol=1e-4, rtol=1e-4)
    assert torch.equal(*(each.generate(IDS[:1], max_new_tokens=3, do_sample=False) for each in (loaded, solved)))
    seen = torch.cat(EXACT["calibration"])
    errors = [(each(seen).logits - dense(seen).logits).norm() for each in (solved, sliced)]
    assert errors[0] <= errors[1]


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_size_is_met(name, tmp_path):
    before = (network := MODELS[name]()).num_parameters()
    report = prune(network, shrink=Shrinking(0.8), calibration=token_batches(2))
    assert (share := reloaded(network, tmp_path).num_parameters() / before) <= 0.8
    assert share >= 0.784 or any(f"closest shrink.parameters was {share:.3f}" in each for each in report.notes)


@pytest.mark.parametrize("pattern", ["layers", "hidden"])
@torch.no_grad()
def test_a_model_that_sees_still_does(pattern, tmp_path):
    dense = MODELS["Gemma 3"]()
    prune(network := deepcopy(dense), Magnitude(), 0.25, pattern=pattern, refit=False)
    inputs = {"input_ids": torch.tensor([[3, 90, 90, 90, 90, 4]]), "pixel_values": torch.randn(1, 3, 8, 8)}
    torch.testing.assert_close(reloaded(network, tmp_path)(**inputs).logits, network(**inputs).logits)
    torch.testing.assert_close(network.model.vision_tower.state_dict(), dense.model.vision_tower.state_dict())


@pytest.mark.parametrize(("swiglu", "width"), [(False, 96), (True, 64)])
@torch.no_grad()
def test_a_width_that_a_ratio_sets(swiglu, width, tmp_path):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "image_size": 16, "patch_size": 8}
    network = transformers.Dinov2Model(transformers.Dinov2Config(**sizes, use_swiglu_ffn=swiglu)).eval()
    images = torch.randn(8, 3, 16, 16)
    report = prune(network, Minitron(), 0.25, pattern="neurons", calibration=[images])
    assert (network.config.mlp_ratio, report.layers[0].size - report.layers[0].zeros) == (3, width)
    torch.testing.assert_close(reloaded(network, tmp_path)(images)[0], network(images)[0])


@pytest.mark.parametrize("method", [Magnitude(), Minitron(), ADMM(), FLAP()], ids=repr)
@pytest.mark.parametrize("name", ["Qwen3-MoE", "gpt-oss"])
@torch.no_grad()
def test_each_expert_loses_its_own_dead_neurons(name, method):
    network = MODELS[name]()
    for experts in (block.mlp.experts for block in network.model.layers):
        for expert, (first, last) in enumerate(zip(experts.gate_up_proj, experts.down_proj, strict=True)):
            if name == "gpt-oss":  # whose matrices are transposed, with each gate beside its neuron
                last[expert % 4 :: 4] = first.view(32, -1, 2)[:, expert % 4 :: 4] = 0
            else:
                last[:, expert % 4 :: 4] = first.view(2, -1, 32)[:, expert % 4 :: 4] = 0
    expected = network(IDS).logits
    prune(network, method, 0.25, pattern="neurons", refit=False, **EXACT)
    torch.testing.assert_close(network(IDS).logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("method", [ADMM(), Taylor(), FLAP()], ids=repr)
@pytest.mark.parametrize("name", ["Gemma 4", "Gemma 4, with fewer global groups", "Phi-3", "DeepSeek-V3", "gpt-oss"])
def test_the_heads_that_add_nothing_go(name, method):
    network = MODELS[name]()
    with torch.no_grad():
        for index, block in enumerate(network.model.layers):
            block.self_attn.o_proj.weight.view(32, 2, 2, -1)[:, :, index % 2] = 0
        expected = network(IDS).logits
    prune(network, method, 0.5, pattern="heads", refit=False, **EXACT)
    assert network.config.num_attention_heads == 2
    torch.testing.assert_close(network(IDS).logits, expected, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_a_shared_expert_may_have_the_routers_shape():
    """As in Qwen3-Next, with 512 experts and 512 shared neurons."""
    network = tiny_lm("qwen2_moe", **TEXT | ROUTED, num_experts=8, shared_expert_intermediate_size=8)
    prune(network, Magnitude(), 0.5, pattern="experts")
    assert network.config.num_experts == 4


@torch.no_grad()
def test_llama_4_keeps_the_experts_that_add_the_most():
    network = MODELS["Llama 4"]()
    for block in network.model.layers:
        block.feed_forward.experts.down_proj[[0, 2]] *= 0.01
    expected = network.model.layers[1].feed_forward.router.weight[[1, 3]].clone()
    prune(network, Minitron(), 0.5, pattern="experts", refit=False, **EXACT)
    assert torch.equal(network.model.layers[1].feed_forward.router.weight, expected)


@torch.no_grad()
def test_every_group_keeps_as_many_experts_and_they_are_its_best():
    network = MODELS["DeepSeek-V3"]()
    weak = [0, 1, 2, 3, 9, 12]
    for block in network.model.layers[1:]:
        block.mlp.experts.down_proj[weak] *= torch.tensor([0.5, 0.01, 0.5, 0.01, 0.5, 0.5])[:, None, None]
    expected = network.model.layers[2].mlp.gate.weight[[0, 2, 4, 5, 6, 7, 8, 10, 11, 13, 14, 15]].clone()
    prune(network, Magnitude(), 0.25, pattern="experts")
    assert torch.equal(network.model.layers[2].mlp.gate.weight, expected)


@torch.no_grad()
def test_the_experts_that_stay_make_up_for_the_others_on_new_inputs():
    dense = FAMILIES["Mixtral"].build(num_local_experts=8, num_hidden_layers=1)
    data, errors = {"calibration": token_batches(64), "calibration_precision": "fp32"}, []
    for refit in (True, False):
        prune(network := deepcopy(dense), Minitron(), 0.5, pattern="experts", refit=refit, **data)
        errors.append((network(IDS).logits - dense(IDS).logits).norm())
    assert errors[0] < 0.97 * errors[1]  # random experts have little in common


@pytest.mark.slow
def test_the_choice_does_not_depend_on_the_batch_size():
    windows, found = torch.cat(token_batches(8)), []
    for size in (1, 8):
        network = tiny_lm("llama", **TEXT | {"num_hidden_layers": 6})
        report = prune(
            network, shrink=Shrinking(0.7), calibration=list(windows.split(size)), calibration_precision="fp32"
        )
        found.append(report.layers)
    assert found[0] == found[1]


@torch.no_grad()
@pytest.mark.parametrize("method", [ADMM(), Minitron()])
def test_neurons_that_only_fire_on_first_tokens_that_calibration_lacks_stay(method):
    """Neuron t fires for token t, and only in the first position. Half of them are for tokens that the text has."""
    network = tiny_lm("gpt2", vocab_size=16, hidden_size=32, n_inner=16, num_hidden_layers=1)
    block, axes = network.transformer.h[0], torch.eye(32)
    network.transformer.wte.weight.copy_(axes[:16])
    network.transformer.wpe.weight.copy_(axes[17])[0] = axes[16]
    block.attn.c_proj.weight.zero_()
    block.mlp.c_fc.weight.copy_(10 * (axes[:, :16] + axes[:, 16:17]))
    block.mlp.c_fc.bias.fill_(-60)
    block.mlp.c_proj.weight[8:] *= 3  # so that their weights alone would keep the wrong ones
    text = torch.randint(8, (8, 1, 32), generator=torch.Generator().manual_seed(0))
    text[:, :, 0] = torch.arange(8)[:, None] % 2
    prune(network, method, 0.5, pattern="neurons", calibration=list(text), calibration_precision="fp32")
    assert block.mlp.c_fc.weight[:16].argmax(0).tolist() == list(range(8))


@torch.no_grad()
def test_a_stored_cut_that_lacks_the_routed_experts_leaves_them_whole(tmp_path):
    """Version 2 only narrowed a mixture's plain MLPs, and its checkpoints are cut again on resuming."""
    network = tiny_lm("qwen2_moe", **TEXT | ROUTED, num_experts=4, shared_expert_intermediate_size=32)
    silenced = deepcopy(network)
    for block in silenced.model.layers:
        block.mlp.shared_expert.down_proj.weight[:, 16:] = 0
    kept = {f"model.layers.{index}.mlp.shared_expert.down_proj": list(range(16)) for index in range(4)}
    shrinker = OneKind(network, 0.5, "neurons", 1, IDS, lambda _: None, None)
    shrinker.limit_to(kept)
    assert shrinker.units() == dict.fromkeys(kept, 32)
    shrinker.cut(kept)
    assert (network.config.shared_expert_intermediate_size, network.config.moe_intermediate_size) == (16, 32)
    torch.testing.assert_close(reloaded(network, tmp_path)(IDS).logits, silenced(IDS).logits)


def test_heads_that_an_importance_matrix_cannot_describe_are_refused_before_any_work(fit, model_folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_folder)
    tiny_lm("qwen2", **TEXT | {"vocab_size": len(tokenizer) + 1}).save_pretrained("qwen")
    flags = ["--model.network=qwen", f"--model.tokenizer={model_folder}", "--trainer.max_steps=0"]
    outcome = fit(*flags, "--pruning.pattern=heads", "--export.formats=[imatrix]", expect=2)
    assert "export.formats has imatrix" in " ".join(outcome.err.split())


def test_bench_times_generation_in_a_model_that_sees(command, tmp_path):
    MODELS["Gemma 3"]().save_pretrained(tmp_path)
    outcome = command("bench", tmp_path, tmp_path, "--generate", "--max_new_tokens=2", "--rounds=2")
    assert "times as fast" in outcome.out, outcome.err
