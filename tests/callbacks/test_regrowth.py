import base64
import math
import re
from copy import deepcopy
from itertools import pairwise

import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import LambdaCallback
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from prunelab import (
    BitFit,
    ConstantRate,
    GradualScheduleCallback,
    InputError,
    LoRA,
    LotteryCallback,
    PrunableModule,
    PrunelabWarning,
    PruningCallback,
    Random,
    RegrowthCallback,
    prune,
)
from prunelab.runs.history import read_history
from tests.pruning.networks import NETWORKS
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
    zeros,
)

PLAIN_SGD = {"optimizer": torch.optim.SGD, "learning_rate": 0.1, "lr_schedule": ConstantRate(warmup_steps=0)}


def masks_before_each_batch(module, pruning, *callbacks, loader=None, **options):
    seen = []
    look = LambdaCallback(
        on_train_batch_start=lambda *_: seen.append({k: pruning.masks[k].clone() for k in pruning.masks})
    )
    quiet_trainer(pruning, *callbacks, look, **options).fit(module, loader or labelled_loader())
    return seen


def rigl_by_the_paper(network, batches, end_step):
    """Algorithm 1 of Evci et al., with plain SGD and an update after every step. Yields the masks after each."""
    masks = {name: network.get_parameter(name) != 0 for name in ("0.weight", "2.weight")}
    for step, (inputs, labels) in enumerate(batches, start=1):
        network.zero_grad()
        cross_entropy(network(inputs), labels).backward()
        for name, weight in network.named_parameters():
            weight.data -= 0.1 * weight.grad * masks.get(name, 1)
        for name, mask in masks.items() if step < end_step else ():
            weight, gradient = network.get_parameter(name).data.view(-1), network.get_parameter(name).grad.view(-1)
            active = mask.flatten().nonzero().flatten().tolist()
            count = int(0.3 / 2 * (1 + math.cos(math.pi * step / end_step)) * len(active))
            kept = sorted(active, key=lambda index: abs(weight[index]))[count:]
            grown = sorted(set(range(len(weight))) - set(kept), key=lambda index: -abs(gradient[index]))[:count]
            mask.view(-1)[:] = torch.isin(torch.arange(len(weight)), torch.tensor(kept + grown))
            weight *= mask.flatten()
        yield deepcopy(masks)


class Own(LightningModule):
    def __init__(self, network, manual):
        super().__init__()
        self.network, self.automatic_optimization = network, not manual

    def training_step(self, batch, batch_idx):
        loss = cross_entropy(self.network(batch[0]), batch[1])
        if not self.automatic_optimization:
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.parametrize("kind", ["whole batches", "accumulated", "own module", "manual optimization"])
def test_rigl_follows_the_papers_algorithm(kind):
    network = mlp()
    network[1] = network[3] = nn.Tanh()  # so that no two gradients tie at zero
    prune(network, Random(), 0.75)
    expected = deepcopy(network)
    list(rigl_by_the_paper(expected, labelled_loader(), end_step=6))
    parts = 2 if kind == "accumulated" else 1
    module = PrunableModule(network, **PLAIN_SGD)
    module = module if kind in ("whole batches", "accumulated") else Own(network, kind == "manual optimization")
    callbacks = PruningCallback(sparsity=0.75), RegrowthCallback(frequency=1, end_step=6)
    before = network[2].weight != 0
    quiet_trainer(*callbacks, max_steps=8, accumulate_grad_batches=parts).fit(module, labelled_loader(64, 8 // parts))
    assert not torch.equal(network[2].weight != 0, before)
    assert torch.equal(network[2].weight != 0, expected[2].weight != 0)
    torch.testing.assert_close(snapshot(network), snapshot(expected))


def test_set_moves_a_share_that_falls_along_a_cosine_until_three_quarters_of_training():
    regrowth = RegrowthCallback(criterion="random", fraction=0.5, frequency=2)
    module = PrunableModule(mlp(8, 1000, 1000, 3))
    seen = masks_before_each_batch(module, PruningCallback(Random(), 0.99, include="2"), regrowth, max_steps=8)
    grown = [int((now["2.weight"] & ~before["2.weight"]).sum()) for before, now in pairwise(seen)]
    # Of 10,000 weights, 0.5 (1 + cos(πt/6)) / 2 after steps 2 and 4. A few that were dropped are drawn again.
    assert grown == pytest.approx([0, 3750, 0, 1250, 0, 0, 0], rel=0.01)
    assert {int(masks["2.weight"].sum()) for masks in seen} == {10_000}


@pytest.mark.parametrize("criterion", ["gradient", "random"])
@pytest.mark.parametrize("finetune", [None, LoRA(2, targets="all")], ids=["full", "lora"])
@pytest.mark.parametrize("pattern", ["unstructured", "2:4", "block:2x2", "row", "column"])
def test_the_masks_move_within_the_pattern_at_a_constant_count(pattern, finetune, criterion):
    module = PrunableModule(mlp(), finetune=finetune, learning_rate=0.01)
    regrowth = RegrowthCallback(criterion=criterion, fraction=1, frequency=1, end_step=5)
    seen = masks_before_each_batch(module, PruningCallback(sparsity=0.5, pattern=pattern), regrowth, max_steps=6)
    assert len({masks["2.weight"].numpy().tobytes() for masks in seen}) > 1
    assert torch.equal(module.network[2].weight != 0, seen[-1]["2.weight"])
    for mask in (masks["2.weight"] for masks in seen):
        assert mask.sum() == 128
        kept, allowed = {
            "unstructured": (mask, {0, 1}),
            "2:4": (mask.view(-1, 4).sum(1), {2}),
            "block:2x2": (mask.view(8, 2, 8, 2).sum((1, 3)), {0, 4}),
            "row": (mask.sum(1), {0, 16}),
            "column": (mask.sum(0), {0, 16}),
        }[pattern]
        assert set(kept.flatten().tolist()) == allowed


def test_regrown_weights_start_from_nothing_and_the_others_keep_their_moments():
    module, pruning, seen = PrunableModule(mlp(), learning_rate=0.01), PruningCallback(sparsity=0.5), []
    weight = module.network[2].weight

    def look(trainer, *args):
        state = trainer.optimizers[0].state.get(weight, {})
        seen.append((pruning.masks["2.weight"].clone(), weight.detach().clone(), deepcopy(state)))

    callbacks = pruning, RegrowthCallback(criterion="random", fraction=0.8, frequency=1, end_step=8)
    quiet_trainer(*callbacks, LambdaCallback(on_train_batch_start=look), max_steps=8).fit(module, labelled_loader())
    returned = 0
    for (before, _, earlier), (now, values, state) in pairwise(seen[1:]):
        grown = now & ~before
        returned += earlier["exp_avg_sq"][grown].count_nonzero()
        assert (values[grown].abs() < 1e-7).all()
        assert not state["exp_avg"][grown].any()
        assert not state["exp_avg_sq"][grown].any()
        assert (state["exp_avg_sq"] >= 0.99 * earlier["exp_avg_sq"])[now & before].all()
    assert returned > 10  # they had been dropped with moments of their own


@pytest.mark.filterwarnings("ignore::prunelab.PrunelabWarning")
@pytest.mark.parametrize("name", NETWORKS)
def test_rigl_moves_the_masks_of_every_kind_of_matrix(name):
    network, batches = NETWORKS[name]()
    if batches[0].is_floating_point():
        batches = [(batch, torch.randn_like(network(batch))) for batch in batches]
    pruning = PruningCallback(sparsity=0.5, calibration_samples=8)
    module, regrowth = PrunableModule(network), RegrowthCallback(frequency=1, end_step=4)
    seen = masks_before_each_batch(module, pruning, regrowth, loader=DataLoader(batches, None), max_steps=4)
    assert [key for key in seen[0] if torch.equal(seen[0][key], seen[-1][key])] == []
    assert pruning.report.sparsity == 0.5


def test_regrowth_goes_on_while_a_schedule_prunes():
    callbacks = (
        RegrowthCallback(frequency=1, end_step=6),
        GradualScheduleCallback(end_step=4, frequency=2, curve="linear"),
    )
    seen = masks_before_each_batch(PrunableModule(mlp()), PruningCallback(sparsity=0.5), *callbacks, max_steps=6)
    assert [zeros(masks["2.weight"]) for masks in seen] == [0, 0, 64, 64, 128, 128]
    assert (seen[3]["2.weight"] & ~seen[2]["2.weight"]).any()


def test_a_layer_that_does_not_train_keeps_its_mask_and_is_named():
    module = PrunableModule(tiny_lm("llama"), finetune=LoRA(2, targets="qv"))
    loader = DataLoader(token_batches(), None)
    with pytest.warns(PrunelabWarning, match="don't train, so its mask stays.*k_proj"):
        seen = masks_before_each_batch(
            module, PruningCallback(sparsity=0.5), RegrowthCallback(frequency=1), loader=loader, max_steps=4
        )
    moved = {key.split(".")[-2] for key in seen[0] if not torch.equal(seen[0][key], seen[-1][key])}
    assert moved == {"q_proj", "v_proj"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"criterion": "magnitude"}, "gradient or random"),
        ({"fraction": 30}, "regrowth.fraction is 30"),
        ({"fraction": 0}, "regrowth.fraction is 0"),
        ({"frequency": 0}, "regrowth.frequency is 0"),
        ({"frequency": 6}, "no mask would change"),
        ({"frequency": 1, "end_step": -1}, "no mask would change"),
    ],
)
def test_settings_that_would_do_nothing_are_refused_before_pruning(settings, message):
    network = mlp()
    with pytest.raises(InputError, match=message):
        masks_before_each_batch(
            PrunableModule(network), PruningCallback(sparsity=0.5), RegrowthCallback(**settings), max_steps=8
        )
    assert zeros(network[2].weight) == 0


@pytest.mark.parametrize(
    ("finetune", "pruning", "other", "message"),
    [
        (BitFit(), {"sparsity": 0.5}, [], "never train"),
        (None, {"sparsity": 0.5, "pattern": "channels"}, [], "Leave the regrowth out"),
        (None, {}, [LotteryCallback(rounds=1, round_steps=4)], "Both lottery and regrowth"),
        (None, {"sparsity": 0}, [], "nothing to regrow"),
    ],
)
def test_combinations_without_meaning_are_refused(finetune, pruning, other, message):
    module, regrowth = PrunableModule(mlp(), finetune=finetune), RegrowthCallback(frequency=1)
    with pytest.raises(InputError, match=message):
        masks_before_each_batch(module, PruningCallback(**pruning), regrowth, *other, max_steps=8)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.whole_report
def test_a_run_logs_and_plots_the_turnover_and_exports_the_exact_count(fit, precision):
    flags = ["--regrowth.frequency=2", "--regrowth.end_step=5", f"--trainer.precision={precision}"]
    run = fit(*flags, "--export.dtype=float16", "--checkpoint.every_n_train_steps=1", "--checkpoint.save_top_k=-1")
    assert sparsity_of(run.weights) == run.result["sparsity"]["achieved"] == 0.5  # the last step was an update
    saved = [torch.load(run.folder / f"checkpoints/epoch=0-step={step}.ckpt")["state_dict"] for step in (1, 2)]
    before, after = (torch.cat([w.flatten() != 0 for w in block_matrices(each).values()]) for each in saved)
    turnover = read_history(run.folder / "history.jsonl")["masks/turnover"]
    assert list(turnover) == [0, 2, 4]
    assert (turnover[0], turnover[2]) == pytest.approx((0.5, float((before != after).float().mean())))
    figure = re.findall(r"svg\+xml;base64,([^\"]+)", (run.folder / "report.html").read_text())[1]
    assert b"Mask turnover" in base64.b64decode(figure)


def test_micro_batches_change_no_mask(fit, save_lm):
    network = save_lm(tiny_lm("llama"))
    flags = [f"--model.network={network}", "--regrowth.frequency=1", "--model.optimizer=SGD"]
    whole, split = fit(*flags), fit(*flags, "--budget.max_micro_batch=1", name="split")
    assert same_weights(*({name: w != 0 for name, w in run.weights.items()} for run in (whole, split)))
