"""Changing a model's axes: the outputs stay, and pruning does less harm."""

import json
from copy import deepcopy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional
from transformers import AutoModelForCausalLM, LlamaForSequenceClassification

from prunelab import ADMM, InputError, Magnitude, Minitron, Prune, PrunelabWarning, Quantize, Rotate, Shrink, prune
from prunelab.pruning.patterns.shapes import NOfM
from prunelab.pruning.rotation.folding import levelled
from prunelab.pruning.rotation.moments import Side
from prunelab.pruning.rotation.neurons import regrouped
from prunelab.pruning.rotation.orthogonal import Descent, Rotations
from tests.matrix.families import FAMILIES
from tests.matrix.table import read_table
from tests.support import block_matrices, same_weights, snapshot, sparsity_of, token_batches

pytestmark = pytest.mark.filterwarnings("ignore::prunelab.PrunelabWarning")
TEXT, OTHER_TEXT = token_batches(4, 8, 32), token_batches(1, 8, 32, seed=1)[0]
QUICK = ("Rotate", {"passes": 2, "heads": False})
TWO_OF_FOUR = ("Prune", {"method": "SparseGPT", "pattern": "2:4"})


def built(family="Llama", **changes):
    return FAMILIES[family].build(**{"num_hidden_layers": 2} | changes)


@torch.no_grad()
def divergence(model, dense):
    found, expected = (each(OTHER_TEXT).logits.flatten(0, 1).float().log_softmax(1) for each in (model, dense))
    return float(functional.kl_div(found, expected, log_target=True, reduction="batchmean"))


def after(dense, *stages, **options):
    model = deepcopy(dense)
    prune(model, stages=stages, calibration=TEXT, calibration_precision="fp32", **options)
    return model


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, features in read_table().items() if "rotate" in features])
def test_plain_transformers_gives_the_same_outputs_from_other_weights(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    family = FAMILIES[name]
    family.save(Path("source"))
    family.write_data()
    batches = [batch for batch, _ in family.test_batches()]
    if family.head == "Seq2SeqLM":
        batches = [batch | {"decoder_input_ids": batch["labels"]} for batch in batches]
    model, source = (family.auto_class.from_pretrained("source") for _ in range(2))
    aim = {"pattern": "2:4"} if "2:4" in read_table()[name] else {"sparsity": 0.5}
    prune(model, stages=[Rotate(3, tie_divergence=0)], calibration=batches[:1], **aim)
    model.save_pretrained("rotated")
    rotated = family.auto_class.from_pretrained("rotated")

    with torch.no_grad():
        found, expected = (each(**batches[-1]).logits.log_softmax(-1) for each in (rotated, source))
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=0)
    assert rotated.num_parameters() == source.num_parameters()
    moved = [weight for key, weight in rotated.named_parameters() if not torch.equal(weight, source.get_parameter(key))]
    assert sum(weight.numel() for weight in moved) > 0.5 * source.num_parameters()


def with_a_hidden_basis(structure):
    """A model whose matrices have that structure in axes that are not its own."""
    model = built(attention_bias=False, mlp_bias=False)
    basis = torch.linalg.qr(torch.eye(64) + 0.05 * torch.randn(64, 64)).Q
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim == 1:
                weight.fill_(1)
            elif "o_proj" in name or "down_proj" in name:
                weight.copy_(basis @ structure(weight.T).T)
            else:
                weight.copy_(structure(weight) @ basis.T)
    return model


def test_it_finds_axes_in_which_the_weights_were_sparse():
    dense = with_a_hidden_basis(lambda weight: 2 * weight * (torch.rand(weight.shape) < 0.15))
    masking = Prune(Magnitude(), sparsity=0.5)
    plain, rotated = after(dense, masking), after(dense, Rotate(heads=False), masking)
    assert sparsity_of(rotated.state_dict()) == 0.5
    assert divergence(rotated, dense) < 0.3 * divergence(plain, dense)


def test_it_spreads_the_outliers_that_make_rounding_coarse():
    dense = built()
    for weight in block_matrices(dense.state_dict()).values():
        weight.mul_(0.5)[torch.rand(weight.shape) < 0.02] *= 10
    plain, rotated = after(dense, Quantize("int4")), after(dense, Rotate(), Quantize("int4"))
    assert divergence(rotated, dense) < 0.7 * divergence(plain, dense)


@pytest.mark.parametrize("cut", [Prune(Minitron(), sparsity=0.25, pattern="hidden"), Shrink(0.8, units=["hidden"])])
def test_channels_that_carry_nothing_in_other_axes_go_almost_for_free(cut):
    dense = with_a_hidden_basis(lambda weight: weight * (torch.arange(64) < 40))
    assert divergence(after(dense, Rotate(), cut), dense) < 0.3 * divergence(after(dense, cut), dense)


@pytest.mark.parametrize("family", ["Llama", "GPT-2"])
def test_a_tie_stays_and_costs_what_the_result_says(family):
    dense = built(family, tie_word_embeddings=True)
    model = deepcopy(dense)
    details = prune(model, stages=[Rotate(2, heads=False)], pattern="2:4", calibration=TEXT).stages[0].details
    embeddings = [each.get_input_embeddings().weight for each in (model, dense)]
    assert model.lm_head.weight is embeddings[0]
    assert functional.cosine_similarity(*embeddings, dim=0).median() < 0.9999  # channels were mixed, not only scaled
    assert 0 < details["kl_divergence"] <= 0.005
    assert divergence(model, dense) == pytest.approx(details["kl_divergence"], rel=0.5)


def test_near_gains_get_their_median_and_far_ones_stay():
    gains = torch.tensor([1.0, 1.05, 1.08, 2.0, 0.0, -1.0, -1.04])
    assert levelled(gains, 1.1).tolist() == pytest.approx([1.05, 1.05, 1.05, 2.0, 0.0, -1.04, -1.04])


def test_a_learned_rotation_finds_its_aim_and_keeps_to_its_groups_and_to_the_mean():
    groups = torch.tensor([1.0, 2, 1, 1, 2, 2])
    cycle = torch.eye(6)[[2, 1, 3, 0, 4, 5]]  # of the first group
    aim = cycle + 0.3 * (groups != groups[:, None]) * torch.arange(6)  # which also pulls across the groups
    descent = Descent(Rotations(groups, True), torch.eye(6), 100, 0.5)
    for _ in range(100):
        descent.step(lambda each: -(each * aim).sum())
    rotation = descent.result()
    torch.testing.assert_close(rotation, cycle, atol=0.02, rtol=0)
    torch.testing.assert_close(rotation @ rotation.T, torch.eye(6))
    torch.testing.assert_close(rotation @ torch.ones(6), torch.ones(6))
    torch.testing.assert_close(rotation @ groups.diag(), groups.diag() @ rotation)


def test_the_costs_of_rotated_axes_and_their_gradient_follow_the_formula():
    torch.manual_seed(0)
    side = Side.of(torch.randn(6, 20).cov())
    rotation = Rotations(torch.zeros(6)).random().requires_grad_()
    moments = rotation.T @ side.moments @ rotation
    expected = (moments.diagonal() / (rotation.T @ side.moments.inverse() @ rotation).diagonal()).sqrt()
    found = side.costs(rotation)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), rotation) for each in (found, expected)))


def test_regrouping_gives_each_group_two_of_the_neurons_that_matter():
    saliency = torch.cat([torch.ones(16, 3), torch.zeros(16, 3)])
    order = regrouped(saliency, NOfM(2, 4))
    assert sorted(order.tolist()) == list(range(32))
    assert (order < 16).view(8, 4).sum(1).tolist() == [2] * 8


class TwoHeads(nn.Module):
    """The second one pools, so it doesn't read the stream as it is."""

    def __init__(self, gather):
        super().__init__()
        self.body, self.gather = built().model, gather
        self.words, self.sentence = nn.Linear(64, 7), nn.Linear(64, 5)

    def forward(self, tokens):
        hidden = self.body(tokens).last_hidden_state
        return self.gather(self.words(hidden), self.sentence(hidden.mean(1)))


def masked():
    return after(built(), Prune(Magnitude(), sparsity=0.25))


@pytest.mark.parametrize(
    ("build", "options", "reason"),
    [
        (lambda: built("Gemma 2"), {}, "changed its outputs"),
        (lambda: TwoHeads(lambda *both: both), {}, "changed its outputs"),
        (lambda: TwoHeads(lambda words, sentence: {"logits": words, "value": sentence}), {}, "changed its outputs"),
        (lambda: TwoHeads(lambda words, sentence: words.argmax(-1)), {}, "a trial run failed"),
        (masked, {}, "fill in the zeros"),
        (built, {"exclude": ["*.q_proj"]}, "include and exclude"),
        (built, {"include": ["*.mlp"]}, "include and exclude"),
        (built, {"calibration": None}, "no calibration data"),
    ],
)
def test_what_is_refused_is_skipped_by_auto(build, options, reason):
    model, plain = build(), build()
    before, options = snapshot(model), {"sparsity": 0.5, "calibration": TEXT} | options
    with pytest.raises(InputError, match=reason):
        prune(model, rotate=True, **options)
    assert same_weights(snapshot(model), before)

    with pytest.warns(PrunelabWarning, match=reason):
        report = prune(model, rotate="auto", **options)
    prune(plain, **options)
    assert same_weights(snapshot(model), snapshot(plain))
    assert reason in report.stages[0].details["skipped"]


@pytest.mark.parametrize(
    ("stages", "reason"),
    [
        ([Prune(sparsity=0.5), Rotate(), Quantize("int8")], "stages.1, Rotate.*undo its zeros"),
        ([Quantize("int8"), Rotate(), Prune(Magnitude(), sparsity=0.5)], "stages.1, Rotate.*its rounding"),
        ([Rotate(), Shrink(0.8, units=["neurons"])], "nothing follows"),
        ([Rotate(tie_divergence=0.02), Quantize("int8")], "from 0 to 0.01"),
        ([Rotate(-1), Quantize("int8")], "passes is -1"),
    ],
)
def test_a_list_in_which_it_makes_no_sense_is_refused(stages, reason):
    with pytest.raises(InputError, match=reason):
        prune(built(), stages=stages, calibration=TEXT)


def test_auto_leaves_out_a_run_that_neither_masks_nor_rounds():
    report = prune(built(), sparsity=0.25, pattern="neurons", rotate="auto", calibration=TEXT)
    assert [stage.name for stage in report.stages] == ["Prune"]


def test_a_model_whose_hidden_states_are_pooled_is_refused(tmp_path):
    built().save_pretrained(tmp_path)
    (tmp_path / "modules.json").write_text("[]")
    with pytest.raises(InputError, match=r"modules\.json"):
        prune(AutoModelForCausalLM.from_pretrained(tmp_path), ADMM(), 0.5, rotate=True, calibration=TEXT)


@pytest.mark.parametrize(("family", "dtype"), [("Llama", torch.bfloat16), ("GPT-2", torch.float16)])
def test_a_model_in_16_bits_stays_so_and_close(family, dtype):
    dense = built(family).to(dtype)
    rotated = deepcopy(dense)
    prune(rotated, stages=[Rotate(2, heads=False)], pattern="2:4", calibration=TEXT, calibration_precision="bf16")
    assert {weight.dtype for weight in rotated.parameters()} == {dtype}
    assert 0 < divergence(rotated, dense) < 0.01


def test_a_model_of_images_in_16_bits_is_rotated_too():
    images = torch.rand(8, 3, 16, 16).bfloat16()
    report = prune(built("ViT").bfloat16(), stages=[Rotate(2)], pattern="2:4", calibration=[images])
    assert 0 < report.stages[0].details["kl_divergence"] < 0.001


def test_heads_are_left_alone_if_the_model_refuses_texts_of_one_token():
    model = LlamaForSequenceClassification(built(pad_token_id=None).config)  # so it takes one text at a time
    report = prune(model, stages=[Rotate(2)], pattern="2:4", calibration=OTHER_TEXT.split(1))
    assert (report.stages[0].details["heads"], report.stages[0].details["neurons"]) == (0, 2)


def test_a_lottery_starts_from_the_model_as_it_is(fit):
    flags = ["--pruning.sparsity=null", "--trainer.max_steps=-1", "--lottery.rounds=1", "--lottery.round_steps=1"]
    assert "a lottery starts from the model as it is" in fit(*flags, "--pruning.rotate=true", expect=2).err
    assert "Rotate" not in [stage["name"] for stage in fit(*flags, "--pruning.rotate=auto").result["stages"]]


def test_the_result_and_the_export_tell_of_it(staged):
    run = staged([QUICK, TWO_OF_FOUR])
    rotating = run.result["stages"][0]
    assert rotating["metrics"]["loss"] == pytest.approx(run.result["metrics"]["dense"]["loss"], rel=1e-4)
    assert rotating["details"]["kl_divergence"] < 1e-6 < rotating["details"]["harm"] < 1
    lineage = json.loads(Path("out/model/prunelab.json").read_text())["lineage"]
    assert [stage["name"] for stage in lineage] == ["Rotate", "Prune"]


@pytest.mark.slow
def test_it_gives_the_same_weights_from_disk(staged):
    stages = [("Rotate", {"passes": 2}), TWO_OF_FOUR]
    assert same_weights(staged(stages, "--model.offload=disk").weights, staged(stages, name="held").weights)


@pytest.mark.slow
def test_a_rotation_is_reused_only_for_the_same_aim(staged, monkeypatch, tmp_path):
    monkeypatch.setenv("PRUNELAB_SHARED", str(tmp_path / "shared"))
    staged([QUICK, TWO_OF_FOUR], name="first")
    same = staged([QUICK, ("Prune", {"method": "Wanda", "pattern": "2:4"})], name="same")
    other = staged([QUICK, ("Prune", {"method": "Wanda", "sparsity": 0.7})], name="other")
    assert [run.result["stages"][0]["reused"] for run in (same, other)] == [True, False]


@pytest.mark.slow
def test_hidden_states_are_distilled_in_the_teachers_axes(staged):
    """The student equals its teacher, so there is nothing to learn."""
    flags = ["--pruning.pattern=2:4", "--model.distillation.hidden_weight=100", "--model.optimizer=SGD"]
    flags += ["--model.learning_rate=1e-9", "--trainer.log_every_n_steps=1"]
    staged([("Rotate", {"passes": 20}), ("Train", {"max_steps": 1})], *flags)
    staged([("Train", {"max_steps": 1})], *flags, name="plain")
    losses = []
    for name in ("out", "plain"):
        rows = map(json.loads, Path(name, "history.jsonl").read_text().splitlines())
        losses.append(next(row["train/loss"] for row in rows if "train/loss" in row))
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
    assert not same_weights(*(load_file(f"{name}/model/model.safetensors") for name in ("out", "plain")))
