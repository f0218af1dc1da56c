"""Stages from Python, and people's own training code."""

import json
from dataclasses import dataclass

import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

import prunelab
from prunelab import (
    ADMM,
    SNIP,
    InputError,
    LoRA,
    PrunableModule,
    Prune,
    PruningCallback,
    Quantize,
    Shrink,
    Shrinking,
    SparseGPT,
    Train,
    Wanda,
    keep_zeros,
    prune,
)
from tests.support import (
    block_matrices,
    labelled_loader,
    mlp,
    quiet_trainer,
    same_weights,
    snapshot,
    sparsity_of,
    tiny_lm,
    token_batches,
)

pytestmark = pytest.mark.filterwarnings("ignore::prunelab.PrunelabWarning")


def llama():
    return tiny_lm("llama", hidden_size=32, intermediate_size=128)


def test_prune_runs_a_list_as_its_arguments_would_and_reads_a_generator_for_each_stage():
    listed, short = llama(), llama()
    stages = [Shrink(0.8, units=["neurons"]), Prune(Wanda(), sparsity=0.5)]
    report = prune(listed, stages=stages, calibration=iter(token_batches()))
    prune(short, Wanda(), 0.5, shrink=Shrinking(0.8, units=["neurons"]), calibration=token_batches())
    assert same_weights(snapshot(listed), snapshot(short))
    assert [(stage.name, stage.sparsity) for stage in report.stages] == [("Shrink", 0), ("Prune", 0.5)]
    assert report.stages[0].parameters == listed.num_parameters() <= 0.8 * llama().num_parameters()


def test_the_lineage_goes_through_saving_and_loading(tmp_path):
    network = mlp()
    prune(network, sparsity=0.25)
    prunelab.save(network, tmp_path / "first")
    network = prunelab.load(tmp_path / "first", mlp())
    prune(network, stages=[Prune()], sparsity=0.5)
    prunelab.save(network, tmp_path / "second")
    manifest = json.loads((tmp_path / "second/prunelab.json").read_text())
    assert [stage["sparsity"] for stage in manifest["lineage"]] == [0.25, 0.5]
    assert manifest["origin"]["parameters"] == 9 * 16 + 17 * 16 + 17 * 3


@pytest.mark.parametrize(
    ("stages", "said"),
    [([Prune(sparsity=0.5), Train(2)], "stages.1, Train: Train needs a Trainer"), ([Prune], "instances")],
)
def test_a_bad_list_changes_nothing(stages, said):
    network = mlp()
    with pytest.raises(InputError, match=said):
        prune(network, stages=stages)
    assert same_weights(snapshot(network), snapshot(mlp()))


@pytest.mark.parametrize(
    "options", [{"stages": [Prune(pattern="2:4"), Train(), Quantize("int4")]}, {"pattern": "2:4", "quantize": "int4"}]
)
def test_the_callback_runs_the_rest_after_the_fit(options):
    module, callback = PrunableModule(llama(), finetune=LoRA(), learning_rate=0.01), PruningCallback(**options)
    quiet_trainer(callback, max_steps=3).fit(module, DataLoader(torch.cat(token_batches()), batch_size=4))
    assert [(stage.name, stage.steps) for stage in callback.report.stages] == [
        ("Prune", 0),
        ("Train", 3),
        ("Quantize", 0),
    ]
    for matrix in block_matrices(module.network.state_dict()).values():
        assert matrix.reshape(-1, 4).count_nonzero(1).max() == 2
        assert max(len(group.unique()) for group in matrix.reshape(-1, 32)) <= 16


@pytest.mark.parametrize("stages", [[Train(), Train()], [Train(max_steps=2)], [Quantize("int8")]])
def test_the_callback_refuses_what_one_fit_cannot_do(stages):
    with pytest.raises(InputError, match=r"one fit|off their int8 grid"):
        quiet_trainer(PruningCallback(stages=stages), max_steps=1).fit(PrunableModule(mlp()), labelled_loader())


def test_a_subclass_that_solves_in_its_own_way_is_never_passed_by():
    class Halving(SparseGPT):
        def solve(self, weight, inputs, quota):
            return weight / 2, quota.select(weight.abs())

    plain, halved = llama(), llama()
    prune(halved, Halving(), 0.5, quantize="int8", calibration=token_batches())
    prune(plain, sparsity=0.5)
    name = "model.layers.0.mlp.up_proj.weight"
    torch.testing.assert_close(halved.state_dict()[name], plain.state_dict()[name] / 2, atol=0.01, rtol=0)
    with pytest.raises(InputError, match="Halving, which can't rank neurons"):
        prune(llama(), Halving(), 0.5, pattern="neurons", calibration=token_batches())


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.Muon, None])
def test_keep_zeros_holds_them_in_a_plain_loop(optimizer):
    network = mlp()
    prune(network, sparsity=0.5)
    before, matrices = snapshot(network), [weight for weight in network.parameters() if weight.ndim == 2]
    step = optimizer(matrices, lr=0.1).step if optimizer else lambda: [w.data.sub_(w.grad) for w in matrices]
    with keep_zeros(network):
        for inputs, labels in labelled_loader():
            network.zero_grad()
            nn.functional.cross_entropy(network(inputs), labels).backward()
            assert not network[0].weight.grad[before["0.weight"] == 0].any()
            step()
            assert torch.equal(network[2].weight == 0, before["2.weight"] == 0)
    assert not torch.equal(network[0].weight, before["0.weight"])
    network(inputs).sum().backward()
    assert network[0].weight.grad[before["0.weight"] == 0].any()  # it has let go


@pytest.mark.slow
def test_keep_zeros_holds_them_under_the_hugging_face_trainer(tmp_path):
    from transformers import Trainer, TrainingArguments

    network = tiny_lm()
    prune(network, sparsity=0.5)
    before, rows = snapshot(network), [{"input_ids": ids, "labels": ids} for ids in torch.cat(token_batches())]
    options = {"max_steps": 3, "learning_rate": 0.01, "save_steps": 2, "use_cpu": True, "report_to": []}
    trainer = Trainer(network, TrainingArguments(tmp_path, **options), train_dataset=rows)
    with keep_zeros(network):
        trainer.train()
    assert (
        sparsity_of(network.state_dict()) == sparsity_of(prunelab.load(tmp_path / "checkpoint-2").state_dict()) == 0.5
    )
    assert not same_weights(snapshot(network), before)


@dataclass
class Record:
    values: torch.Tensor
    labels: torch.Tensor


class Unusual(LightningModule):
    """Its batches are no arguments of a forward pass, and the step scales them."""

    def __init__(self, unpack):
        super().__init__()
        self.first, self.rest, self.unpack = mlp()[0], mlp()[1:], unpack
        self.mean_loss, self.seen, self.count = MeanMetric(), [], 0

    def training_step(self, batch):
        inputs, labels = self.unpack(batch)
        loss = nn.functional.cross_entropy(self.rest(self.first(inputs * torch.arange(8))), labels)
        self.seen.append(loss)
        self.count += 1
        self.log("loss", self.mean_loss(loss), batch_size=1)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


SHAPES = {
    "object": (Record, lambda batch: (batch.values, batch.labels)),
    "nested": (
        lambda x, y: {"id": ["a"] * len(x), "pair": {"y": y, "x": x.T}},
        lambda b: (b["pair"]["x"].T, b["pair"]["y"]),
    ),
    "ragged": (lambda x, y: [list(x), y], lambda batch: (torch.stack(batch[0]), batch[1])),
}


@pytest.mark.parametrize("method", [Wanda(), ADMM(), SNIP()], ids=lambda method: type(method).__name__)
@pytest.mark.parametrize("shape", SHAPES)
def test_a_users_module_is_calibrated_through_its_own_step_which_keeps_no_trace(shape, method):
    pack, unpack = SHAPES[shape]
    expected, module = mlp(), Unusual(unpack)
    prune(expected, method, 0.5, calibration=[(x * torch.arange(8), y) for x, y in labelled_loader()])
    loader = DataLoader([pack(*batch) for batch in labelled_loader()], batch_size=None, collate_fn=lambda batch: batch)
    quiet_trainer(PruningCallback(method, 0.5), max_steps=0).fit(module, loader)
    torch.testing.assert_close(list(module.parameters()), list(expected.parameters()))
    assert (module.seen, module.count, module.mean_loss.update_count) == ([], 0, 0)


def test_calibration_leaves_a_generators_batches_for_the_fit():
    trainer = quiet_trainer(PruningCallback(Wanda(), 0.5), max_epochs=1)
    trainer.fit(Unusual(tuple), (batch for batch in labelled_loader()))
    assert trainer.global_step == 8


def test_several_loaders_are_combined_as_in_training_and_a_stage_gets_their_batches():
    class Look(prunelab.Stage):
        def run(self, model, context):
            seen.extend(context.batches)

    seen, module = [], Unusual(lambda batch: batch["second"])
    callback = PruningCallback(stages=[Look(), Prune(Wanda(), 0.5)])
    quiet_trainer(callback, max_steps=1).fit(module, {"first": labelled_loader(), "second": labelled_loader()})
    assert [list(batch) for batch in seen] == [["first", "second"]] * 8
    assert callback.report.sparsity == 0.5


def test_a_resumed_fit_reports_the_stages_before_it(tmp_path):
    def fit(steps, **options):
        callback = PruningCallback(stages=[Prune(sparsity=0.5), Train(), Prune(sparsity=0.75)])
        trainer = quiet_trainer(
            callback, ModelCheckpoint(tmp_path, every_n_train_steps=2), max_steps=steps, enable_checkpointing=True
        )
        trainer.fit(PrunableModule(mlp()), labelled_loader(), **options)
        return [(stage.name, stage.sparsity) for stage in callback.report.stages]

    assert (
        fit(2)
        == fit(4, ckpt_path=tmp_path / "epoch=0-step=2.ckpt")
        == [("Prune", 0.5), ("Train", 0.5), ("Prune", 0.75)]
    )
