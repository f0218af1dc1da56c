"""Lists of stages on the command line."""

import json
import re
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from prunelab import Magnitude, PrunableModule, PruningCallback, TextData
from prunelab.runs.history import read_history
from tests.support import block_matrices, same_weights, sparsity_of, tiny_lm

NEURONS = {"units": ["neurons"]}
TWO_OF_FOUR = ("Prune", {"method": "SparseGPT", "pattern": "2:4"})
INT4 = ("Quantize", {"format": "int4"})
OWN = "tests.stages.own_stages"


def names(stages):
    return [stage["name"] for stage in stages]


def lineage(export):
    return json.loads(Path(export, "prunelab.json").read_text())["lineage"]


@pytest.mark.slow
def test_every_stage_in_one_list_respects_the_earlier_ones(staged, llama):
    stages = [("Shrink", {"parameters": 0.8} | NEURONS), ("Train", {"max_steps": 2, "distillation": True})]
    stages += [("Shrink", {"parameters": 0.6} | NEURONS), TWO_OF_FOUR, ("Learn", {"tokens": 512})]
    run = staged([*stages, ("Train", {"max_steps": 3, "finetune": "LoRA"}), INT4], "--export.formats=[packed]")
    result, dense = run.result, AutoModelForCausalLM.from_pretrained(llama).num_parameters()
    assert names(result["stages"]) == ["Shrink", "Train", "Shrink", "Prune", "Learn", "Train", "Quantize"]
    # 32 neurons of both blocks are 32 * 32 * 3 * 2 parameters, and widths stay multiples of 32 for int4.
    for stage, share in zip(result["stages"], [0.8, 0.8, *[0.6] * 5], strict=True):
        assert 0 <= share * dense - stage["parameters"] < 32 * 32 * 3 * 2
    assert [stage["sparsity"] for stage in result["stages"]] == [0, 0, 0, 0.5, 0.5, 0.5, 0.5]
    for matrix in block_matrices(run.weights).values():
        assert matrix.reshape(-1, 4).count_nonzero(1).max() == 2
        assert max(len(group.unique()) for group in matrix.reshape(-1, 32)) <= 16
    assert AutoModelForCausalLM.from_pretrained("out/model").num_parameters() == result["stages"][-1]["parameters"]

    losses = [stage["metrics"]["loss"] for stage in result["stages"]]
    assert len(set(losses)) == 7
    assert [result["metrics"][name]["loss"] for name in ("shrunk", "pruned", "final")] == losses[2::2]
    stored = load_file("out/packed/packed.safetensors").values()
    assert result["stages"][-1]["packed_bytes"] == pytest.approx(sum(each.nbytes for each in stored), rel=1e-3)
    history = read_history(Path("out/history.jsonl"))
    assert (result["steps"], list(history["train/loss"])) == (5, [0, 1, 2, 3, 4])
    assert history["stages/train_2/loss"] == {5: losses[5]}
    assert re.search(r"Prune 2:4 +[\d.]+ +[\d,]+ +50.0%", run.out)
    page = Path("out/report.html").read_text()
    assert page.index("Quality and size by stage") < page.index("Before and after")


@pytest.mark.parametrize(
    ("flags", "stages"),
    [
        (["--pruning.method=Wanda"], ["Prune", "Train"]),
        (["--shrink.parameters=0.8", "--shrink.units=[neurons]"], ["Shrink", "Prune", "Train"]),
        (["--pruning.quantize=int8"], ["Prune", "Train", "Quantize"]),
        (["--schedule.end_step=2"], ["Prune", "Train"]),
    ],
    ids=["prune", "shrink", "quantize", "schedule"],
)
@pytest.mark.slow
def test_the_sections_are_shorthand_for_a_list_that_takes_its_arguments_from_them(fit, staged, llama, flags, stages):
    short, listed = fit(f"--model.network={llama}", *flags, name="short"), staged(stages, *flags)
    assert names(short.result["stages"]) == stages
    assert same_weights(short.weights, listed.weights)
    assert short.result["metrics"] == listed.result["metrics"]


def test_a_list_in_one_run_gives_what_a_run_for_each_stage_does_and_the_same_lineage(staged):
    first, second = ("Prune", {"sparsity": 0.25}), ("Prune", {"method": "Wanda", "sparsity": 0.75})
    whole = staged([first, second], name="whole")
    staged([first], name="first")
    Path("first/model").rename("moved")
    last = staged([second], "--model.network=moved")
    assert same_weights(whole.weights, last.weights)
    assert lineage("whole/model") == lineage("out/model")
    assert [(each["settings"]["method"], each["sparsity"]) for each in lineage("out/model")] == [
        ("Magnitude", 0.25),
        ("Wanda", 0.75),
    ]


@pytest.mark.slow
def test_a_share_is_of_the_first_dense_model_across_runs_too(staged):
    first = staged([("Shrink", {"parameters": 0.8} | NEURONS)], name="first").result
    second = staged([("Shrink", {"parameters": 0.7} | NEURONS)], "--model.network=first").result
    assert 0.68 < second["stages"][0]["parameters"] / first["origin"]["parameters"] <= 0.7
    refused = staged([("Shrink", {"parameters": 0.9})], "--model.network=first", name="third", expect=2)
    assert "would remove nothing" in refused.err


@pytest.mark.parametrize(
    ("stages", "flags", "said"),
    [
        ([INT4, "Train"], [], "stages.1, Train: Training would move the weights off their int4 grid"),
        ([INT4, TWO_OF_FOUR], [], "stages.1, Prune: SparseGPT would move"),
        (["Prune", INT4, "Learn"], [], "stages.2, Learn: Learning would move"),
        ([INT4, ("Shrink", {"parameters": 0.8})], [], "stages.1, Shrink: Shrinking would move"),
        ([TWO_OF_FOUR, ("Shrink", {"parameters": 0.8})], [], "stages.1, Shrink: Narrowing a layer would break up"),
        ([("Shrink", {"parameters": 0.7}), ("Shrink", {"parameters": 0.8})], [], "stages.1, Shrink: An earlier Shrink"),
        (["Prune", ("Prune", {"sparsity": 0.3})], [], "stages.1, Prune: An earlier Prune has reached 0.5"),
        (["Train", "Learn"], [], "stages.1, Learn: pruning.learn follows one-shot pruning"),
        ([("Train", {"finetune": "Adapter"}), "Prune"], [], "stages.0, Train: Adapter adds modules"),
        (["Prune", "Train"], ["--trainer.max_steps=0"], "stages.1, Train: trainer.max_steps is 0"),
        (["Train", "Prune"], ["--trainer.precision=bf16-true"], "stages.0, Train: trainer.precision is bf16-true"),
        (["Train", "Prune"], ["--schedule.end_step=2"], "stages.1, Prune: schedule prunes during training"),
        (["Train"], ["--schedule.end_step=2"], "`stages` has no Prune"),
        (["Train", "Train"], ["--model.privacy.target_epsilon=3"], "model.privacy accounts for one training"),
        (["Prune", "Quantize"], [], "stages.1, Quantize: Its format is missing"),
        (["Prune"], ["--stages.3.sparsity=0.5"], "--stages.3.sparsity names no stage"),
        ([], [], "stages is empty"),
        # These need the model.
        (["Train", ("Prune", {"pattern": "1:5"})], [], "stages.1, Prune: pruning.pattern is 1:5, which doesn't divide"),
        (["Prune", ("Shrink", {"parameters": 0.01} | NEURONS)], [], "stages.1, Shrink: shrink.parameters is 0.01"),
        (["Prune", ("Quantize", {"format": "int8", "include": ["absent"]})], [], "stages.1, Quantize: "),
        (["Prune", ("Train", {"finetune": "LoRA"})], ["--stages.finetune.targets=[absent]"], "stages.1, Train: "),
    ],
)
def test_a_list_that_cannot_work_is_refused_before_any_work_and_the_stage_is_named(staged, stages, flags, said):
    assert said in staged(stages, *flags, expect=2).err
    assert not Path("out").exists()


def test_whole_layers_may_go_after_a_pattern(staged):
    run = staged([TWO_OF_FOUR, ("Shrink", {"parameters": 0.6, "units": ["layers"]}), "Train"])
    matrices = block_matrices(run.weights)
    assert len(matrices) == 7
    assert all((matrix.reshape(-1, 4).count_nonzero(1) == 2).all() for matrix in matrices.values())


def test_stages_may_prune_other_layers_to_other_sparsities(staged):
    mlp, attention = (
        {"include": [f"*.{part}.*"], "sparsity": share} for part, share in (("mlp", 0.75), ("self_attn", 0.25))
    )
    run = staged([("Prune", mlp), ("Prune", attention), "Train"])
    for name, matrix in block_matrices(run.weights).items():
        assert (matrix == 0).float().mean() == (0.75 if "mlp" in name else 0.25)
    sparsity = run.result["sparsity"]
    assert sparsity["target"] == pytest.approx(sparsity["achieved"]) == pytest.approx(sparsity_of(run.weights))


def test_a_users_stage_cannot_fill_in_zeros_and_its_own_are_held(staged):
    run = staged(["Prune", (f"{OWN}.Nudge", {"amount": 0.5})], name="nudged")
    assert sparsity_of(run.weights) == 0.5
    assert all(matrix[matrix != 0].mean() > 0.4 for matrix in block_matrices(run.weights).values())
    run = staged([f"{OWN}.Threshold", "Train"])
    # A weight is drawn with a deviation of 0.2, and 38.3% of a normal distribution lies within half of one.
    assert sparsity_of(run.weights) == run.result["stages"][0]["sparsity"] == pytest.approx(0.383, abs=0.01)
    assert lineage("out/model")[0]["settings"] == {"least": 0.1}


def test_a_users_stage_may_follow_quantising_unless_it_moves_the_weights(staged):
    assert staged(["Prune", INT4, f"{OWN}.Watch"], name="watched").result["sparsity"]["achieved"] == 0.5
    assert "stages.1, Nudge: It moved" in staged([INT4, f"{OWN}.Nudge"], expect=2).err
    assert not Path("out/model").exists()


def test_a_dense_training_at_the_start_gives_the_teacher(staged):
    """With every stage before it a Train, a KL divergence from the model that they left is zero."""
    run = staged(["Train", f"{OWN}.Watch"], "--evaluate.kl_divergence=true")
    trained, watched = (stage["metrics"]["kl_divergence"] for stage in run.result["stages"])
    assert (trained > 1e-3, watched) == (True, pytest.approx(0, abs=1e-6))


def test_a_second_training_takes_other_batches(staged):
    staged([("Train", {"learning_rate": 1e-12, "max_steps": 2})] * 2)
    losses = list(read_history(Path("out/history.jsonl"))["train/loss"].values())
    assert not torch.allclose(torch.tensor(losses[:2]), torch.tensor(losses[2:]), atol=1e-3)


def test_flags_reach_into_the_list_and_the_saved_config_repeats_it(staged, command):
    flags = ["--stages+=train", "--stages.max_steps=2", "--stages.1.Finetune=lora", "--stages.1.finetune.rank=2"]
    run = staged(["Prune"], "--stages.0.init_args.sparsity=25%", *flags, "--stages.1.distillation.weight=1")
    assert (sparsity_of(run.weights), run.result["steps"]) == (0.25, 2)
    assert "rank=2" in run.result["stages"][1]["settings"]["finetune"]
    assert "already complete" in command("fit", "--config=out/config.yaml").err
    assert "stages.0.sparsity was 0.25" in command("fit", "--config=out/config.yaml", "--stages.0.sparsity=0.5").err
    assert f"{run.result['metrics']['final']['loss']:.4f}" in command("test", "out").out
    assert "Prune Magnitude > Train" in command("report", "out").out


def test_the_estimate_follows_the_list(config, command, llama):
    stages = "[{class_path: Shrink, init_args: {parameters: 0.8}}, Train, Prune, Learn, Train]"
    run = command("estimate", "--config", config, f"--model.network={llama}", f"--stages={stages}")
    assert re.findall(r"Peak in ([A-Z]\w+)", run.out) == ["Train", "Train", "Shrink", "Prune", "Learn"]
    assert (
        "stages.1, Train"
        in command("estimate", "--config", config, "--stages=[Quantize, Train]", "--pruning.quantize=int8").err
    )


def test_the_report_leaves_out_what_has_nothing_to_show(staged):
    staged(["Train"], "--evaluate.enabled=false")
    page = Path("out/report.html").read_text()
    assert "Masks" not in page
    assert "Sparsity by layer" not in page


@pytest.mark.parametrize(
    ("fault", "said"), [("config", "doesn't describe them"), ("copy", "in place"), ("record", "plain values")]
)
def test_a_users_stage_that_would_spoil_the_run_is_named_at_once(staged, fault, said):
    run = staged([(f"{OWN}.Careless", {"fault": fault}), "Prune"], expect=2)
    assert "stages.0, Careless" in run.err
    assert said in run.err


@pytest.mark.slow
def test_a_run_respects_the_stages_of_the_runs_before_it(staged, fit):
    staged([TWO_OF_FOUR, INT4], name="first")
    again = "--model.network=first"
    assert "break up its 2:4" in staged([("Shrink", {"parameters": 0.8}), INT4], again, expect=2).err
    assert "break up its 2:4" in fit(again, "--pruning.pattern=neurons", expect=2).err
    assert "off their int4 grid" in staged(["Train"], again, expect=2).err
    assert names(staged(["Train", INT4], again).result["earlier_stages"]) == ["Prune", "Quantize"]


def test_a_quantised_run_stays_quantised_when_a_config_without_stages_trains_it(staged, fit, save_lm):
    wide = save_lm(tiny_lm("llama", hidden_size=32))
    first = staged(
        [("Quantize", {"format": "int4", "exclude": ["*down_proj"]})], f"--model.network={wide}", name="first"
    )
    run = fit("--model.network=first", "--pruning.sparsity=0")
    assert names(run.result["stages"]) == ["Train", "Quantize"]
    for name, weight in block_matrices(run.weights).items():
        levels = max(len(group.unique()) for group in weight.view(-1, 32))
        assert (levels <= 16) != ("down_proj" in name)
        assert not torch.equal(weight, first.weights[name])


MLP_INT4 = ("Quantize", {"format": "int4", "include": ["*mlp*"], "embeddings": "int4"})
ATTENTION_INT4 = ("Quantize", {"format": "int4", "include": ["*attn*"]})
QUARTER = ("Prune", {"method": "Magnitude", "sparsity": 0.25})


def has_four_bits(weight):
    return all(len(group.unique()) <= 16 for group in weight.view(-1, 32))


@pytest.mark.slow
@pytest.mark.parametrize("stages", [[INT4, QUARTER], [MLP_INT4, ATTENTION_INT4], [MLP_INT4, QUARTER, ATTENTION_INT4]])
def test_every_rounding_that_still_holds_is_repeated_after_training(staged, fit, stages):
    first = staged(stages, name="first")
    run = fit("--model.network=first", "--pruning.sparsity=0", "--pruning.include=*up_proj")
    rounded = [name for name, weight in first.weights.items() if weight.ndim == 2 and has_four_bits(weight)]
    assert set(rounded) >= block_matrices(first.weights).keys()
    assert all(has_four_bits(run.weights[name]) for name in rounded)
    assert not same_weights(first.weights, run.weights)


@pytest.mark.slow
def test_the_zeros_of_rounding_train_in_a_later_run_and_never_count_as_pruning(staged, fit):
    first = staged([MLP_INT4, ATTENTION_INT4], name="first")
    again = ["--model.network=first", "--pruning.sparsity=0"]
    run = fit(*again, "--pruning.quantize=int8")
    for name, weight in first.weights.items():
        if weight.ndim == 2 and "embed" not in name:  # of which only the rows of the text's tokens train
            assert (weight == 0).float().mean() > 0.05
            assert (run.weights[name][weight == 0] != 0).float().mean() > 0.5
    assert run.result["sparsity"]["rounded"] == pytest.approx(sparsity_of(block_matrices(run.weights)))
    some = fit(*again, "--pruning.quantize=int8", "--pruning.include=*attn*", "--trainer.max_steps=0", name="some")
    attention = {name: weight for name, weight in some.weights.items() if "attn" in name}
    assert some.result["sparsity"]["rounded"] == pytest.approx(sparsity_of(attention))
    for result in (run.result, some.result):
        assert (result["sparsity"]["achieved"], result["sparsity"]["model"]) == pytest.approx((0, 0), abs=1e-9)
    assert sparsity_of(block_matrices(fit(*again, "--pruning.quantize=iq4_nl", name="table").weights)) == 0


def test_a_masks_zeros_stay_in_a_run_that_trains_a_quantised_model(staged, fit):
    first = staged([QUARTER, INT4], name="first")
    run = fit("--model.network=first", "--pruning.sparsity=0")
    assert not any(run.weights[name][weight == 0].any() for name, weight in block_matrices(first.weights).items())
    assert run.result["sparsity"]["achieved"] == pytest.approx(0.25)


@pytest.mark.slow
def test_beside_masks_an_earlier_runs_rounding_still_doesnt_count_as_pruning(staged, fit):
    first = staged([("Prune", {"method": "Random", "sparsity": 0.25}), INT4], name="first").result
    assert first["sparsity"]["rounded"] > 0.05
    trained = fit("--model.network=first", "--pruning.sparsity=0", name="trained").result
    assert [stage["sparsity"] for stage in trained["stages"]] == pytest.approx([0.25, 0.25])
    shorter = fit("--model.network=trained", "--pruning.pattern=layers", "--trainer.max_steps=0").result
    assert shorter["sparsity"]["achieved"] == pytest.approx(0.25, abs=0.01)


@pytest.mark.slow
def test_the_same_weights_are_rounded_again_though_layers_were_renumbered(staged, fit, save_lm):
    network = tiny_lm("llama", hidden_size=32, num_hidden_layers=3)
    network.model.layers[0].mlp.down_proj.weight.data *= 1e-3
    network.model.layers[0].self_attn.o_proj.weight.data *= 1e-3  # so this block goes
    cut = ("Prune", {"method": "Minitron", "pattern": "layers", "sparsity": 0.34})
    rounding = ("Quantize", {"format": "int4", "exclude": ["model.layers.1.*"]})
    first = staged([cut, rounding], f"--model.network={save_lm(network)}", name="first")
    for run in (first, fit("--model.network=first", "--pruning.sparsity=0")):
        assert [has_four_bits(run.weights[f"model.layers.{i}.mlp.up_proj.weight"]) for i in range(2)] == [False, True]


@pytest.mark.slow
def test_roundings_of_several_runs_that_overlap_are_all_repeated(staged, fit):
    staged([INT4], name="first")
    staged([MLP_INT4], "--model.network=first", name="second")
    run = fit("--model.network=second", "--pruning.sparsity=0")
    assert all(map(has_four_bits, block_matrices(run.weights).values()))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_callback_that_resumes_a_quantised_model_rounds_it_again(staged):
    staged([INT4], name="first")
    weights = []
    for checkpoint in (None, "saved/step=2.ckpt"):
        torch.manual_seed(0)
        saving = ModelCheckpoint("saved", "{step}", every_n_train_steps=2, save_top_k=-1)
        trainer = Trainer(max_steps=4, callbacks=[PruningCallback(Magnitude(), 0.3), saving], logger=False)
        module = PrunableModule("first/model")
        trainer.fit(module, datamodule=TextData("train.txt", sequence_length=16), ckpt_path=checkpoint)
        weights.append(block_matrices(module.network.state_dict()))
    assert all(has_four_bits(weight) for each in weights for weight in each.values())


def test_layers_that_are_rounded_to_four_bits_cant_be_rounded_to_eight(staged):
    some = ("Quantize", {"format": "int4", "include": ["*mlp*"]})
    assert "to int4 already" in staged([some, ("Quantize", {"format": "int8"})], expect=2).err


def test_a_sparsity_that_every_stage_overrides_is_pointed_out(staged):
    run = staged([("Prune", {"sparsity": 0.25})], "--pruning.sparsity=0.7")
    assert "pruning.sparsity has no effect, as each Prune in `stages` has its own" in run.result["notes"]


def test_a_users_zeros_count_after_shrinking(staged, llama):
    run = staged([("Shrink", {"parameters": 0.8} | NEURONS), f"{OWN}.Threshold"])
    left = sum(int(weight.count_nonzero()) for weight in run.weights.values())
    dense = AutoModelForCausalLM.from_pretrained(llama).num_parameters()
    assert run.result["sparsity"]["model"] == pytest.approx(1 - left / dense)
