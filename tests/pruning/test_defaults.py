"""What pruning does when it isn't told."""

from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from prunelab import (
    ADMM,
    ERK,
    Distillation,
    Global,
    GradualScheduleCallback,
    InputError,
    Magnitude,
    PrunableModule,
    PruningCallback,
    Reconstruction,
    SparseGPT,
    prune,
)
from tests.support import (
    labelled_loader,
    quiet_trainer,
    same_weights,
    snapshot,
    tiny_classifier,
    tiny_lm,
    token_batches,
)

pytestmark = pytest.mark.filterwarnings("ignore::prunelab.PrunelabWarning")


def pruned(*method, **options):
    network = tiny_lm("llama", hidden_size=32)
    prune(network, *method, sparsity=0.5, **options)
    return snapshot(network)


def text_loader():
    return DataLoader(torch.cat(token_batches()), batch_size=4)


def test_the_method_is_sparsegpt_with_data_and_magnitude_without():
    data = {"calibration": token_batches()}
    assert same_weights(pruned(**data), pruned(SparseGPT(), **data))
    assert same_weights(pruned(), pruned(Magnitude()))
    assert same_weights(pruned(allocation=Global(), **data), pruned(Magnitude(), allocation=Global()))


@pytest.mark.parametrize(
    ("flags", "method"),
    [
        ([], "SparseGPT"),
        (["--schedule.end_step=2"], "Magnitude"),
        (["--data.train=null", "--trainer.max_steps=0"], "Magnitude"),
        (["--model.privacy.noise_multiplier=1", "--trainer.max_steps=1"], "Magnitude"),
    ],
)
@pytest.mark.slow
def test_a_run_records_the_method_that_it_chose(fit, config, flags, method):
    config.write_text(config.read_text().replace("  method: Magnitude\n", ""))
    fit(*flags)
    assert f"class_path: prunelab.{method}" in Path("out/config.yaml").read_text()
    assert "already complete" in fit(*flags, f"--pruning.method={method}").err


@dataclass(frozen=True)
class Renamed(SparseGPT):
    pass


@pytest.mark.parametrize("options", [{"quantize": "int4"}, {"pattern": "neurons"}])
def test_an_empty_subclass_gives_the_same_weights(options):
    options = options | {"calibration": token_batches()}
    assert same_weights(pruned(Renamed(), **options), pruned(SparseGPT(), **options))


def test_arguments_that_shrinking_has_no_use_for_are_refused():
    with pytest.raises(InputError, match=r"pruning\.method\.iterations is for masks"):
        pruned(ADMM(iterations=50), pattern="neurons", calibration=token_batches())


class HeadFirst(nn.Module):
    def __init__(self, branches):
        super().__init__()
        self.decide, self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)
        self.branches = branches

    def forward(self, inputs):
        inputs = inputs.abs() if self.branches and inputs.sum() < 0 else inputs
        return self.decide(self.second(self.first(inputs).relu()).relu())


@pytest.mark.parametrize("branches", [False, True])
def test_the_layer_that_runs_last_is_the_head(branches):
    module, pruning = PrunableModule(HeadFirst(branches)), PruningCallback(Magnitude(), 0.5)
    quiet_trainer(pruning, max_steps=1).fit(module, labelled_loader())
    assert [layer.name for layer in pruning.report.layers] == ["first", "second"]
    if not branches:  # its code says so, even without data
        assert [layer.name for layer in prune(HeadFirst(branches), sparsity=0.5).layers] == ["first", "second"]


@pytest.mark.parametrize("end_step", [8, 0.8])
def test_a_short_schedule_is_still_gradual(end_step):
    schedule, seen = GradualScheduleCallback(end_step=end_step, curve="linear"), []
    module = PrunableModule(tiny_lm())
    module.network.register_forward_pre_hook(lambda *_: seen.append(schedule.current_sparsity))
    quiet_trainer(PruningCallback(sparsity=0.5), schedule, max_steps=10).fit(module, text_loader())
    assert seen == pytest.approx([min(step, 8) / 16 for step in range(10)])


@pytest.mark.parametrize(
    "change", [{"allocation": ERK()}, {"reconstruction": Reconstruction()}, {"method": SparseGPT(damping=0.5)}]
)
def test_a_fit_does_not_resume_under_other_settings(tmp_path, change):
    options = {"method": SparseGPT(), "sparsity": 0.5}
    trainer = quiet_trainer(PruningCallback(**options), max_steps=1)
    trainer.fit(PrunableModule(tiny_lm()), text_loader())
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    with pytest.raises(InputError, match=rf"pruning\.{next(iter(change))}.* the checkpoint was made with"):
        quiet_trainer(PruningCallback(**options | change), max_steps=2).fit(
            PrunableModule(tiny_lm()), text_loader(), ckpt_path=tmp_path / "a.ckpt"
        )


def test_distillation_pairs_the_right_blocks_of_a_model_that_shrinks_twice():
    network = tiny_lm("llama", num_hidden_layers=5)
    with torch.no_grad():  # blocks 0 and 2 do nothing, so that the others' outputs don't change when they go
        for index, scale in ((0, 0.0), (2, 0.5)):
            block = network.model.layers[index]
            for weight in block.parameters():
                weight.mul_(scale)
            block.self_attn.o_proj.weight.zero_(), block.mlp.down_proj.weight.zero_()
    prune(network, sparsity=0.2, pattern="layers", refit=False)
    module = PrunableModule(network, distillation=Distillation(hidden_weight=1.0))
    trainer = quiet_trainer(PruningCallback(Magnitude(), 0.25, pattern="layers", refit=False), max_steps=1)
    trainer.fit(module, text_loader())
    assert network.config.num_hidden_layers == 3
    assert trainer.callback_metrics["train/hidden_error"] == 0


def test_the_best_recipe_is_refused_for_a_random_head(fit, save_lm, repository):
    Path("a.csv").write_text("text,label\n" + "".join(f"ba {index},{index % 2}\n" for index in range(40)))
    flags = [
        f"--model.network={save_lm(tiny_classifier().bert)}",
        "--data=TextClassificationData",
        "--data.train=a.csv",
    ]
    run = fit(*flags, "--data.test=null", f"--config={repository / 'configs/best.yaml'}", expect=2)
    assert "its head is new and random" in run.err
    assert not run.folder.exists()


def test_products_are_exact_while_solving_although_cudnn_defaults_to_tf32():
    network, seen = tiny_lm(), set()
    network.transformer.h[0].mlp.register_forward_pre_hook(
        lambda *_: seen.add(torch.backends.cudnn.conv.fp32_precision)
    )
    prune(network, sparsity=0.5, calibration=token_batches(), calibration_precision="fp32")
    assert (seen, torch.backends.cudnn.conv.fp32_precision) == ({"ieee"}, "tf32")
