from copy import deepcopy

import pytest
import torch
from torch import nn

from prunelab import InputError, Learning, Masks, Minitron, Wanda, prune
from prunelab.core.precision import Compute
from prunelab.models.sampling import draw
from prunelab.models.scope import find_scope
from prunelab.pruning import journal
from prunelab.pruning.learning import distilling
from prunelab.pruning.learning.inputs import sample_texts
from prunelab.pruning.learning.student import Student
from prunelab.pruning.learning.teacher import Teacher, TeacherOutputs, _coarse_divergence
from prunelab.pruning.patterns.shapes import NOfM
from tests.support import mlp, same_weights, sparsity_of, tiny_classifier, tiny_lm, tiny_resnet, token_batches

pytestmark = pytest.mark.filterwarnings("ignore::prunelab.PrunelabWarning")
CPU = Compute(torch.device("cpu"), bf16=False)


def divergence(network, dense, batch):
    own, wanted = (each(batch).logits.log_softmax(-1) for each in (network, dense))
    return (wanted.exp() * (wanted - own)).sum(-1).mean()


@pytest.mark.parametrize("pattern", ["unstructured", "2:4", "block:2x2", "row", "neurons", "layers"])
def test_learning_brings_the_model_nearer_on_unseen_text_and_keeps_the_pattern(pattern):
    dense, unseen = tiny_lm("llama"), token_batches(1, 32, seed=9)[0]
    once, learned = deepcopy(dense), deepcopy(dense)
    method = Minitron() if pattern in ("neurons", "layers") else Wanda()
    options = {"sparsity": 0.5, "pattern": pattern, "calibration": token_batches(30), "calibration_samples": 8}
    expected = prune(once, method, **options)
    found = prune(learned, method, **options, learn=Learning(1920, rate=0.02))
    assert found.layers == expected.layers
    assert divergence(learned, dense, unseen) < 0.95 * divergence(once, dense, unseen)
    if pattern == "2:4":
        assert (learned.model.layers[0].mlp.up_proj.weight.view(-1, 4).count_nonzero(1) == 2).all()


@pytest.mark.parametrize(
    ("kind", "changes"), [("llama", {}), ("gemma2", {"final_logit_softcapping": 2.0, "head_dim": 8})]
)
def test_the_teacher_gives_the_gradient_of_the_divergence(kind, changes):
    dense, batch = tiny_lm(kind, **changes), token_batches()[0]
    network = deepcopy(dense)
    with torch.no_grad():
        teacher = Teacher(network, [], set(), batch, CPU)
        lesson = TeacherOutputs.of(batch, teacher.record(batch))
    assert (teacher.head is None) == bool(changes)
    prune(network, sparsity=0.5)
    weight = network.model.layers[0].mlp.up_proj.weight
    (found,), (expected,) = (
        torch.autograd.grad(loss, weight) for loss in (teacher.loss(lesson, 0), divergence(network, dense, batch))
    )
    assert (found - expected).norm() < 0.01 * expected.norm()


def test_the_classes_that_are_not_stored_count_as_one():
    own, dense = torch.tensor([[0.25, 0.25, 0.25, 0.25]]), torch.tensor([[0.1, 0.6, 0.2, 0.1]])
    expected = 0.6 * torch.tensor(0.6 / 0.25).log() + 0.4 * torch.tensor(0.4 / 0.75).log()
    assert _coarse_divergence(own.log(), *dense.log().topk(1)) == pytest.approx(float(expected), rel=1e-5)


def test_a_pruned_weight_that_matters_takes_the_place_of_one_that_does_not():
    network = nn.Sequential(nn.Linear(4, 1, bias=False))
    inputs = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
    network[0].weight.data = torch.tensor([[1.0, 0.1, 0, 0]])
    masks = Masks(network, "0")
    student, targets = Student(network, [network[0].weight], masks, 0.05, 32), find_scope(network, ("0",), ()).targets
    with student.learning():
        for _ in range(100):
            (network(inputs)[:, 0] - inputs[:, 0] - inputs[:, 3]).square().mean().backward()
            student.move_masks(targets, NOfM(2, 4))
            student.publish()
    assert masks["0.weight"].tolist() == [[True, False, False, True]]
    assert network[0].weight[0].tolist() == pytest.approx([1, 0, 0, 1], abs=0.1)


@torch.no_grad()
def test_sampled_text_is_what_the_model_draws_without_a_cache():
    network, like = tiny_lm("llama"), token_batches()[0]
    found = sample_texts(network, 3, 8, like, torch.Generator().manual_seed(0))
    generator = torch.Generator().manual_seed(0)
    expected = like.flatten()[torch.randint(like.numel(), (3, 1), generator=generator)]
    for _ in range(7):
        expected = torch.cat([expected, draw(network(expected).logits[:, -1].softmax(-1), generator)], 1)
    assert torch.equal(found, expected)


@pytest.mark.parametrize(
    ("sampled", "said"),
    [(None, "has 256 of pruning.learn's 640 tokens"), (0, "repeats the data's 256 tokens"), (1, "")],
)
def test_short_data_is_stretched_to_the_budget_and_no_further(sampled, said, monkeypatch):
    seen, loss = [], Teacher.loss
    monkeypatch.setattr(Teacher, "loss", lambda self, lesson, weight: seen.append(lesson) or loss(self, lesson, weight))
    report = prune(tiny_lm(), sparsity=0.5, calibration=token_batches(), learn=Learning(640, sampled=sampled))
    assert sum(lesson.batch.numel() for lesson in seen) == 640
    assert said in " ".join(report.notes)


@pytest.mark.parametrize(
    ("build", "batch"),
    [
        (mlp, torch.randn(8, 8)),
        (tiny_resnet, torch.randn(4, 3, 16, 16)),
        (tiny_classifier, {"input_ids": token_batches()[0], "attention_mask": torch.ones(4, 16).tril(9).long()}),
        (lambda: tiny_lm().bfloat16(), token_batches()[0]),
        (lambda: tiny_lm().half(), token_batches()[0]),
    ],
)
def test_any_network_learns(build, batch):
    once, learned = build(), build()
    expected = prune(once, sparsity=0.5)
    found = prune(learned, sparsity=0.5, calibration=[batch], learn=Learning(128, rate=0.02, sampled=0))
    assert found.layers == expected.layers
    assert [each.dtype for each in once.parameters()] == [each.dtype for each in learned.parameters()]
    assert not same_weights(once.state_dict(), learned.state_dict())


def test_only_a_language_model_samples():
    with pytest.raises(InputError, match="needs a causal language model"):
        prune(mlp(), sparsity=0.5, calibration=[torch.randn(8, 8)], learn=Learning(sampled=0.5))


@pytest.mark.slow
def test_the_recipe_resumes_in_the_middle_of_learning(fit, repository, monkeypatch):
    flags = [f"--config={repository / 'configs/learned.yaml'}", "--pruning.learn.tokens=1400", "--trainer.max_steps=0"]
    flags += ["--pruning.learn.rate=0.05"]
    monkeypatch.setattr(distilling, "STEP_TOKENS", 64)  # so that the sampled text makes many steps, and masks move
    calls, loss = [], Teacher.loss
    monkeypatch.setattr(Teacher, "loss", lambda *args: calls.append(1) or loss(*args))
    straight, steps = fit(*flags, name="straight"), len(calls)
    calls.clear()

    def failing(*args):
        calls.append(1)
        if len(calls) == 12:
            raise KeyboardInterrupt
        return loss(*args)

    monkeypatch.setattr(journal, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(Teacher, "loss", failing)
    fit(*flags, expect=1)
    resumed = fit(*flags)
    assert len(calls) == steps + 1  # only the interrupted step is taken again
    assert same_weights(resumed.weights, straight.weights)
    assert sparsity_of(resumed.weights) == pytest.approx(0.5, abs=0.001)
    assert resumed.result["seconds"]["learn"] > 0


@pytest.mark.parametrize(
    ("flag", "said"),
    [
        ("--model.offload=disk", "trains the whole model at once"),
        ("--schedule.end_step=3", "follows one-shot pruning"),
        ("--pruning.learn.sampled=2", "a share from 0 to 1"),
        ("--pruning.learn.preconditioner_rank=-1", "preconditioner_rank is -1"),
    ],
)
def test_refusals(fit, flag, said):
    steps = 0 if "disk" in flag else 4
    assert said in fit("--pruning.learn.tokens=64", flag, f"--trainer.max_steps={steps}", expect=2).err
