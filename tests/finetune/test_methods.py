"""What every way of fine-tuning promises, through the command line."""

import json
from copy import deepcopy
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM

import prunelab
from prunelab import Adapter, BitFit, InputError, LoRA, PrefixTuning, PromptTuning, PrunableModule, PruningCallback
from prunelab.finetune.optimizer import build_optimizer
from prunelab.pruning.masks import Masks
from tests.support import (
    block_matrices,
    mlp,
    quiet_trainer,
    same_weights,
    sentences,
    snapshot,
    sparsity_of,
    tiny_classifier,
    tiny_lm,
    token_batches,
)

METHODS = {
    "nf4": "--model.finetune=QLoRA",
    "int8": "--model.finetune=QLoRA --model.finetune.bits=8 --model.finetune.targets=attention",
    "prefix": "--model.finetune=PrefixTuning --model.finetune.length=4",
    "prefix mlp": "--model.finetune=PrefixTuning --model.finetune.reparameterised=true",
    "prompt": "--model.finetune=PromptTuning --model.finetune.length=4",
    "adapter": "--model.finetune=Adapter --model.finetune.bottleneck=4 --model.finetune.layer_norm=true",
    "bitfit": "--model.finetune=BitFit",
    "private": "--model.privacy.noise_multiplier=0.5 --model.privacy.seed=1",
    "private lora": "--model.privacy.noise_multiplier=0.5 --model.privacy.seed=1 --model.finetune=LoRA",
}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.slow
def test_a_method_keeps_the_zeros_resumes_exactly_and_exports_what_it_trained(fit, command, monkeypatch, method):
    flags = [*METHODS[method].split(), "--checkpoint.every_n_train_steps=1", "--export.formats=[packed]"]
    flags.append("--trainer.callbacks+=tests.runs.faults.Stop")
    straight = fit(*flags, name="straight")
    with monkeypatch.context() as patch:
        patch.setenv("STOP_AT", "0.2")
        fit(*flags, expect=1)
    assert "Resuming" in fit(*flags).err
    assert same_weights(snapshot(prunelab.load("out/packed")), snapshot(prunelab.load("straight")))
    pruned = torch.load("out/checkpoints/pruned.pt")["network"]
    for name, weight in block_matrices(straight.weights).items():
        assert not weight[pruned[name] == 0].any()
    metrics = straight.result["metrics"]
    assert metrics["final"]["loss"] != metrics["pruned"]["loss"]
    assert f"{metrics['final']['loss']:.4f}" in command("test", "straight").out
    assert ("prunelab.load" in straight.out) == method.startswith(("prefix", "prompt", "adapter"))


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@pytest.mark.parametrize("finetune", [PrefixTuning(4), PromptTuning(4), Adapter(4)], ids=repr)
def test_additions_train_alone_and_take_part_in_generating(kind, finetune):
    module, ids = PrunableModule(tiny_lm(kind), finetune=finetune, learning_rate=0.05), token_batches(1)[0]
    expected = tiny_lm(kind)
    prunelab.prune(expected, sparsity=0.5)
    quiet_trainer(PruningCallback(prunelab.Magnitude(), 0.5), max_steps=8).fit(module, DataLoader(ids, batch_size=4))
    network = module.network.eval()
    assert same_weights(snapshot(network.base), snapshot(expected))
    losses = [module.task.loss(*module.task.predict(each, ids)) for each in (network, expected)]
    assert losses[0] < losses[1]
    written = network.generate(ids[:1, :5], max_new_tokens=4, min_new_tokens=4, do_sample=False, pad_token_id=0)
    logits = network(written).logits[0, 4:-1]
    assert torch.equal(logits[:, 1:].argmax(1) + 1, written[0, 5:])  # token 0 would end the text


@pytest.mark.parametrize("reparameterised", [False, True])
def test_a_prefix_starts_as_if_real_tokens_came_first(reparameterised):
    plain, finetune, ids = tiny_lm("llama"), PrefixTuning(3, reparameterised), token_batches(1, size=1)[0]
    network = finetune.extend(tiny_lm("llama"))
    torch.manual_seed(1)
    finetune.initialise(network, None)
    torch.manual_seed(1)
    longer = torch.cat([torch.randint(64, (1, 3)), ids], 1)
    torch.testing.assert_close(network(ids).logits, plain(longer).logits[:, 3:], atol=1e-3, rtol=0)


def test_a_prompt_starts_from_a_text_or_the_class_names(tokenizer):
    classifier = tiny_classifier(id2label={0: "ba", 1: "ce"})
    for finetune, network, words in [
        (PromptTuning(3, "text", "be bi"), tiny_lm(), ["be", "bi", "be"]),
        (PromptTuning(3, "labels"), classifier, ["ba", "ce"]),
    ]:
        extended = finetune.extend(network)
        finetune.initialise(extended, tokenizer)
        wanted = network.get_input_embeddings().weight[tokenizer.convert_tokens_to_ids(words)]
        assert torch.equal(extended.additions.embedding.weight[-len(words) :], wanted)
    assert type(classifier.classifier) is torch.nn.Linear
    assert extended(token_batches()[0]).logits.shape == (4, 2)


def trainable(finetune, network):
    names = []
    look = LambdaCallback(
        on_train_start=lambda _, m: names.extend(n for n, p in m.named_parameters() if p.requires_grad)
    )
    batches = [
        {"input_ids": ids, "labels": ids if network.can_generate() else ids[:, 0] % 2} for ids in token_batches()
    ]
    quiet_trainer(look, max_steps=1).fit(PrunableModule(network, finetune=finetune), DataLoader(batches, None))
    return names


@pytest.mark.parametrize(
    ("targets", "expected"),
    [("qv", "q v"), ("qkv", "k q v"), ("attention", "k o q v"), ("all", "down gate k o q up v"), ("*.up_proj", "up")],
)
def test_lora_targets(targets, expected):
    layers = {name.split(".")[5].removesuffix("_proj") for name in trainable(LoRA(targets=targets), tiny_lm("llama"))}
    assert sorted(layers) == expected.split()


def test_a_fused_query_key_and_value_is_adapted_whole_with_a_warning():
    with pytest.warns(prunelab.PrunelabWarning, match="keys too"):
        LoRA(targets="qv").attach(tiny_lm(), Masks())


@pytest.mark.parametrize(("biases", "count"), [("attention", 4), ("feed_forward", 4), ("norm", 5), ("all", 13)])
def test_bitfit_trains_the_biases_named(biases, count):
    names = trainable(BitFit(biases), tiny_lm())
    part = {"attention": ".attn.", "feed_forward": ".mlp.", "norm": ".ln_", "all": "."}[biases]
    assert len(names) == count
    assert all(part in name and name.endswith("bias") for name in names)


@pytest.mark.parametrize("network", [tiny_lm, tiny_classifier])
def test_each_block_gets_two_adapters_that_start_as_the_identity(network):
    assert len(trainable(Adapter(4), network())) == 2 * 2 * 4
    ids = token_batches()[0]
    assert torch.equal(Adapter(4).extend(network())(ids).logits, network()(ids).logits)
    assert not torch.equal(Adapter(4, skip_connection=False).extend(network())(ids).logits, network()(ids).logits)


@pytest.mark.parametrize(
    ("finetune", "network", "message"),
    [
        (BitFit(), lambda: tiny_lm("llama"), "has no biases"),
        (Adapter(), mlp, "needs a Hugging Face model"),
        (PrefixTuning(), tiny_classifier, "needs a causal language model"),
        (PromptTuning(init="labels"), tiny_lm, "names no classes"),
    ],
)
def test_a_network_that_does_not_suit_the_method_is_refused(finetune, network, message):
    with pytest.raises(InputError, match=message):
        PrunableModule(network(), finetune=finetune)


def test_a_run_goes_on_from_an_earlier_one_with_its_zeros_and_some_of_its_data(fit):
    first = fit("--pruning.allocation=ERK", name="first")
    Path("new.txt").write_text("\n".join(sentences(32, seed=5)))  # 320 tokens: 19 windows once validation is cut
    flags = ["--model.network=first", "--pruning.sparsity=null", "--data.train=new.txt", "--trainer.max_steps=-1"]
    second = fit(*flags, "--data.replay=train.txt", "--data.replay_share=0.25", "--data.batch_size=1")
    assert second.result["steps"] == 19 + 36 // 4  # a tenth of the earlier text may have been held out
    for name, weight in block_matrices(first.weights).items():
        assert torch.equal(second.weights[name] == 0, weight == 0)
        assert not torch.equal(second.weights[name], weight)


def test_adapters_train_further_under_a_schedule_and_refuse_another_method(fit):
    flags = ["--model.finetune=Adapter", "--pruning.method=Wanda"]
    fit(*flags, name="first")
    second = fit(*flags, "--model.network=first", "--pruning.sparsity=0.75", "--schedule.end_step=2")
    assert sparsity_of(AutoModelForCausalLM.from_pretrained("out/model").state_dict()) == 0.75
    assert second.result["metrics"]["start"] == json.loads(Path("first/result.json").read_text())["metrics"]["final"]
    assert "same settings" in fit("--model.network=first", name="other", expect=2).err


@pytest.mark.parametrize(("options", "fused"), [({}, True), ({"foreach": False}, None), ({"fused": False}, False)])
def test_adamw_is_fused_unless_the_user_chose_and_takes_the_same_steps(options, fused):
    torch.manual_seed(0)
    ours, inputs = torch.nn.Linear(5, 3, bias=False), torch.randn(4, 5)
    plain = deepcopy(ours)
    optimizer = build_optimizer(partial(torch.optim.AdamW, **options), ours, 0.1)
    for layer, each in ((ours, optimizer), (plain, torch.optim.AdamW(plain.parameters(), 0.1))):
        for _ in range(3):
            layer(inputs).square().sum().backward()
            each.step()
            each.zero_grad()
    assert optimizer.param_groups[0]["fused"] is fused
    torch.testing.assert_close(ours.weight, plain.weight)
