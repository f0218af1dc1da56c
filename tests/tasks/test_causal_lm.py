import math

import numpy as np
import pytest
import torch
import transformers
from torch.utils.data import DataLoader

from prunelab import CausalLM
from prunelab.data.windows import Windows, collate
from prunelab.evaluation.continuations import continuations
from prunelab.evaluation.scoring import score
from prunelab.models.store import WeightStore
from tests.support import ARCHITECTURES, VOCABULARY, tiny_classifier, tiny_lm, token_batches

CPU = torch.device("cpu")
TOKENS = np.random.default_rng(0).integers(VOCABULARY, size=75)


@torch.no_grad()
def token_by_token(network, window, stride):
    """Score each token alone, in the first window that holds it with something before it."""
    ids, losses = torch.from_numpy(TOKENS), []
    for position in range(1, len(ids)):
        start = next(start for start in range(0, len(ids), stride) if position < start + window)
        if start < position:
            losses.append(-network(ids[None, start:position]).logits[0, -1].log_softmax(-1)[ids[position]].item())
    return losses


@pytest.mark.parametrize(("kind", "stride"), [*((kind, 16) for kind in ARCHITECTURES), ("gpt2", 5), ("gemma2", 15)])
def test_perplexity_is_weighted_by_token_and_ignores_padding(kind, stride):
    network = tiny_lm(kind)
    losses = token_by_token(network, 16, stride)
    figures = score(
        WeightStore(network, CPU), CausalLM(), DataLoader(Windows(TOKENS, 16, stride), 3, collate_fn=collate)
    )
    assert figures["count"] == len(losses) == (70 if stride == 16 else 74)
    assert figures["perplexity"] == pytest.approx(math.exp(np.mean(losses)), rel=1e-5)


def test_a_uniform_model_has_the_perplexity_of_its_vocabulary():
    network = tiny_lm("llama")
    network.lm_head.weight.data.zero_()
    assert score(WeightStore(network, CPU), CausalLM(), token_batches())["perplexity"] == pytest.approx(VOCABULARY)


def test_left_padding_counts_in_no_loss():
    network, ids = tiny_lm("llama"), token_batches()[0]
    padded = {"input_ids": torch.nn.functional.pad(ids, (3, 0))}
    padded["attention_mask"] = (padded["input_ids"] > 0).long()
    assert score(WeightStore(network, CPU), CausalLM(), [padded]) == pytest.approx(
        score(WeightStore(network, CPU), CausalLM(), [ids]), rel=1e-5
    )


def test_a_whole_batch_of_logits_is_never_held():
    network, rows = tiny_lm(), []
    network.lm_head.register_forward_hook(lambda _, __, logits: rows.append(logits.numel() // VOCABULARY))
    score(WeightStore(network, CPU), CausalLM(), token_batches(1, size=32, length=64))
    assert max(rows) <= 256


@torch.no_grad()
def test_kl_divergence_is_from_the_dense_network():
    dense, network, ids = tiny_lm(), tiny_lm(), token_batches()[0]
    network.transformer.h[0].mlp.c_fc.weight.zero_()
    p, q = (each(ids).logits[:, :-1].softmax(-1) for each in (dense, network))
    expected = (p * (p / q).log()).sum(-1).mean().item()
    assert score(WeightStore(network, CPU), CausalLM(), [ids], dense)["kl_divergence"] == pytest.approx(
        expected, rel=1e-4
    )


@pytest.mark.parametrize("form", ["aligned", "shifted", "mask"])
def test_a_tuples_labels_or_mask_say_what_is_scored(form):
    network, (ids,) = tiny_lm(), token_batches(1)
    chosen = (torch.arange(16) < 5) if form == "mask" else (torch.arange(16) >= 12)
    labels = ids.masked_fill(~chosen, -100)
    second = {"aligned": labels, "shifted": labels.roll(-1, 1), "mask": chosen.long().expand(4, 16)}[form]
    figures = score(WeightStore(network, torch.device("cpu")), CausalLM(), [(ids, second)])
    assert figures["count"] == 16
    assert figures["loss"] == pytest.approx(network(ids, labels=labels).loss.item())


@pytest.mark.parametrize("kind", [transformers.BertForMaskedLM, transformers.BertLMHeadModel])
def test_a_model_that_sees_ahead_is_refused(fit, command, save_lm, kind):
    folder = save_lm(kind(tiny_classifier(initializer_range=0.02).config))
    assert "sees the tokens" in fit(f"--model.network={folder}", "--model.task=CausalLM", expect=2).err
    scoring = command("test", folder, "--data.test=test.txt", "--data.sequence_length=16", "--model.task=CausalLM")
    assert (scoring.status, "sees the tokens" in scoring.err) == (2, True)


def test_a_tuples_mask_hides_left_padding_from_the_network():
    network, (ids,) = tiny_lm("llama"), token_batches(1)
    padded = (ids, (torch.arange(16) >= 6).long().expand(4, 16))
    assert score(WeightStore(network, CPU), CausalLM(), [padded]) == pytest.approx(
        score(WeightStore(network, CPU), CausalLM(), [ids[:, 6:]])
    )


@pytest.mark.whole_report
def test_continuations_are_greedy_whatever_the_model_stores(tokenizer):
    network, ids = tiny_lm().eval(), torch.arange(3, 11)[None]
    network.generation_config.update(repetition_penalty=50.0, eos_token_id=None)
    [written] = continuations(WeightStore(network, ids.device), tokenizer, [tokenizer.decode(ids[0, :4])], False)
    expected = ids[:, :4]
    for _ in range(24):
        expected = torch.cat([expected, network(expected).logits[:, -1:].argmax(-1)], 1)
    assert written == tokenizer.decode(expected[0, 4:], skip_special_tokens=True)
