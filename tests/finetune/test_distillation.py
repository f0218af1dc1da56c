import pytest
import torch
from torch.utils.data import DataLoader

from prunelab import CausalLM, Distillation, InputError, PrunableModule, PruningCallback, Regression, Task, prune
from tests.support import mlp, quiet_trainer, tiny_lm, token_batches


def divergence(dense, network, ids, temperature=1.0):
    p, q = ((each.eval()(ids).logits[:, :-1] / temperature).softmax(-1) for each in (dense, network))
    return (p * (p / q).log()).sum(-1).mean()


def test_the_loss_is_the_weighted_sum_of_its_parts():
    dense, network, ids = tiny_lm(), tiny_lm(), token_batches()[0]
    prune(network, sparsity=0.7)
    errors = []
    for block in range(2):
        outputs = []
        for each in (dense, network):
            with each.transformer.h[block].register_forward_hook(lambda *args, kept=outputs: kept.append(args[2])):
                each(ids)
        errors.append(((outputs[1] - outputs[0]).square().sum(-1) / outputs[0].square().sum(-1)).mean())
    expected = (
        0.75 * network(ids, labels=ids).loss + 0.25 * 4 * divergence(dense, network, ids, 2) + 3 * sum(errors) / 2
    )
    found = Distillation(weight=0.25, temperature=2, hidden_weight=3).losses(CausalLM(), network, dense, ids)
    torch.testing.assert_close(found["loss"], expected)


def test_the_teacher_is_the_network_before_pruning_and_stays_out_of_checkpoints():
    ids, pruned = torch.cat(token_batches()), tiny_lm("llama")
    prune(pruned, sparsity=0.7)
    module = PrunableModule(tiny_lm("llama"), learning_rate=0.01, distillation=Distillation(weight=1))
    quiet_trainer(PruningCallback(sparsity=0.7), max_steps=20).fit(module, DataLoader(ids, batch_size=8))
    assert divergence(tiny_lm("llama"), module.network, ids) < 0.7 * divergence(tiny_lm("llama"), pruned, ids)
    assert len(module.state_dict()) == len(pruned.state_dict())


def test_hidden_states_need_blocks():
    with pytest.raises(InputError, match="stack of blocks"):
        PrunableModule(mlp(), distillation=Distillation(hidden_weight=1))


def test_a_regression_matches_the_dense_outputs_and_other_float_labels_are_refused():
    class MultiLabel(Task):
        def predict(self, network, batch):
            return network(batch[0]), batch[1]

        def loss(self, outputs, labels):
            return torch.nn.functional.binary_cross_entropy_with_logits(outputs, labels)

    student, dense, batch = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2), (torch.rand(4, 3), torch.rand(4, 2))
    expected = (student(batch[0]) - dense(batch[0])).square().mean()
    torch.testing.assert_close(Distillation(weight=1).losses(Regression(), student, dense, batch)["loss"], expected)
    with pytest.raises(InputError, match="compares class scores"):
        Distillation().losses(MultiLabel(), student, dense, batch)
