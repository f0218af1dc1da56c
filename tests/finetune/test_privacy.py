from pathlib import Path

import pytest
import torch
from opacus.accountants import RDPAccountant
from torch.nn import functional

from prunelab import ConstantRate, InputError, Privacy, PrunableModule, PruningCallback, ResidualCNN, prune
from tests.support import labelled_loader, mlp, quiet_trainer, same_weights, sentences


def one_step(network, privacy, loader):
    options = {"optimizer": torch.optim.SGD, "learning_rate": 1.0, "lr_schedule": ConstantRate(warmup_steps=0)}
    prune(network, sparsity=0.5)
    before = torch.nn.utils.parameters_to_vector(network.parameters()).detach()
    module = PrunableModule(network, privacy=privacy, **options)
    quiet_trainer(PruningCallback(sparsity=0.5), max_steps=1).fit(module, loader)
    return before - torch.nn.utils.parameters_to_vector(network.parameters()).detach()


def test_each_examples_gradient_is_masked_then_clipped():
    loader, reference, clipped = labelled_loader(16, batch_size=16), mlp(), []
    prune(reference, sparsity=0.5)
    for inputs, label in loader.dataset:
        gradients = torch.autograd.grad(functional.cross_entropy(reference(inputs), label), reference.parameters())
        whole = torch.cat([(g * (p != 0)).flatten() for g, p in zip(gradients, reference.parameters(), strict=True)])
        clipped.append(whole * min(1, 0.1 / whole.norm()))
    update = one_step(mlp(), Privacy(noise_multiplier=1e-6, max_grad_norm=0.1), loader)
    torch.testing.assert_close(update, torch.stack(clipped).mean(0), atol=1e-6, rtol=1e-3)


def test_the_noise_has_the_deviation_that_is_accounted_for():
    update = one_step(mlp(8, 200, 200, 3), Privacy(noise_multiplier=100, max_grad_norm=0.5), labelled_loader())
    assert update[update != 0].std() == pytest.approx(100 * 0.5 / 8, rel=0.03)


@pytest.mark.slow
def test_epsilon_matches_opacus_after_a_resume_and_empty_batches_count(fit, monkeypatch):
    flags = ["--model.privacy.target_epsilon=3", "--data.batch_size=1", "--trainer.max_steps=12"]
    flags += ["--trainer.callbacks+=tests.runs.faults.Stop", "--checkpoint.every_n_train_steps=4"]
    flags += ["--checkpoint.save_top_k=3"]
    with monkeypatch.context() as patch:
        patch.setenv("STOP_AT", "export")
        fit(*flags, expect=1)
    last = Path("out/checkpoints/epoch=0-step=12.ckpt")
    first_try = torch.load(last)["state_dict"]
    last.unlink()
    result = fit(*flags).result
    assert same_weights(torch.load(last)["state_dict"], first_try)  # the secret came from the checkpoint
    accountant = RDPAccountant()
    for _ in range(12):
        accountant.step(noise_multiplier=result["privacy"]["noise_multiplier"], sample_rate=1 / 38)
    assert result["privacy"]["epsilon"] == pytest.approx(accountant.get_epsilon(1e-5))
    assert 2.9 < result["privacy"]["epsilon"] <= 3
    assert result["repeatable"] is False


def test_calibration_needs_public_data(fit):
    flags = ["--model.privacy.noise_multiplier=1", "--pruning.method=Wanda"]
    assert "data.calibration" in fit(*flags, "--data.calibration=train.txt", expect=2).err
    Path("public.txt").write_text("\n".join(sentences(30, seed=7)))
    flags += ["--data.calibration=public.txt", "--model.privacy.seed=987654321"]
    assert "data.calibration" in fit(*flags, "--data.replay=public.txt", expect=2).err
    assert "epsilon" in fit(*flags).out
    assert not any(b"987654321" in path.read_bytes() for path in Path("out").rglob("*") if path.is_file())


def test_a_second_fit_draws_other_noise():
    module, updates = PrunableModule(mlp(), privacy=Privacy(noise_multiplier=100), optimizer=torch.optim.SGD), []
    for _ in range(2):
        before = module.network[2].weight.detach().clone()
        quiet_trainer(max_steps=1).fit(module, labelled_loader())
        updates.append((module.network[2].weight.detach() - before).flatten())
    assert torch.corrcoef(torch.stack(updates))[0, 1].abs() < 0.5


def test_what_would_make_epsilon_wrong_is_refused(tmp_path):
    def module():
        return PrunableModule(mlp(), privacy=Privacy(noise_multiplier=1))

    (trainer := quiet_trainer(max_steps=1)).fit(module(), labelled_loader())
    trainer.save_checkpoint(path := tmp_path / "one.ckpt")
    with pytest.raises(InputError, match="epsilon would be wrong"):
        quiet_trainer(max_steps=2).fit(module(), labelled_loader(batch_size=4), ckpt_path=path)
    with pytest.raises(InputError, match="sampler"):
        quiet_trainer(max_steps=1).fit(module(), labelled_loader(sampler=range(32)))


def test_running_statistics_are_refused():
    with pytest.raises(InputError, match="running statistics"):
        PrunableModule(ResidualCNN(width=4), privacy=Privacy(noise_multiplier=1))
