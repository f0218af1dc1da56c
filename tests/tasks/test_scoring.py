"""Scoring changes nothing, and scores against what the user gave."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from sacrebleu import corpus_chrf
from torch import nn

from prunelab import Classification, InputError, PrunableModule, Seq2SeqData
from prunelab.evaluation.scoring import score
from prunelab.evaluation.seq2seq import Seq2Seq
from prunelab.models.store import WeightStore
from prunelab.models.unchanged import left_unchanged
from tests.support import labelled_loader, mlp, same_weights, snapshot, tiny_lm

CPU = torch.device("cpu")


def test_ties_buffers_modes_and_settings_are_put_back():
    network = tiny_lm("llama", tie_word_embeddings=False).train()
    network.register_buffer("calls", torch.zeros(()))
    before, config = snapshot(network), network.config.to_dict()
    with left_unchanged(network):
        network.lm_head.weight = network.model.embed_tokens.weight
        network.eval().calls += 1
        network.config.use_cache, network.config.added = False, 1
    assert same_weights(snapshot(network), before)
    assert (network.training, network.config.to_dict()) == (True, config)


@pytest.mark.parametrize("write", [lambda weight: weight[5, 3:4].add_(1), lambda weight: weight.data.mul_(0.5)])
def test_a_network_that_writes_to_its_weights_is_refused(write):
    network = mlp()
    network.register_forward_pre_hook(lambda module, _: write(module[2].weight) is None or None)
    with pytest.raises(InputError, match=r"changed its weights \(2\.weight\)"):
        score(WeightStore(network, CPU), Classification(), labelled_loader())


class Copying(nn.Module):
    """Writes its source, as a perfect model would where source and target are the same."""

    config = transformers.T5Config(decoder_start_token_id=0)

    def generate(self, input_ids, **options):
        return nn.functional.pad(input_ids, (1, 0))


def test_a_reference_keeps_its_unknown_words_and_its_end(tmp_path, save_lm):
    target = "ba be Zürich bi bo bu ca ce"
    (tmp_path / "a.jsonl").write_text(json.dumps({"source": target, "target": target}))
    config = transformers.T5Config(vocab_size=64, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    module = PrunableModule(str(save_lm(transformers.T5ForConditionalGeneration(config))))
    data = Seq2SeqData(test=str(tmp_path / "a.jsonl"), sequence_length=5)
    with pytest.warns(UserWarning, match="lose their ends"):
        data.contents.prepare_for(module, False)
    task = Seq2Seq(module.tokenizer)
    found, wanted = task.sequences(Copying(), next(iter(data.test_dataloader())))
    assert (found, wanted) == (["ba be bi bo"], [target])
    assert task.sequence_metrics(None)["chrf"](found, wanted) == corpus_chrf(found, [wanted]).score / 100


def test_a_multilingual_model_is_told_which_language_to_write(tmp_path):
    vocabulary = {token: index for index, token in enumerate(["<s>", "<pad>", "</s>", "<unk>", "▁", *"ab"])}
    tokenizer = transformers.NllbTokenizer(vocab=vocabulary, merges=[], src_lang="eng_Latn")
    sizes = {f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("layers", "attention_heads", "ffn_dim")}
    config = transformers.M2M100Config(vocab_size=len(tokenizer), d_model=8, max_position_embeddings=16, **sizes)
    transformers.M2M100ForConditionalGeneration(config).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    pairs, module = tmp_path / "pairs.jsonl", PrunableModule(str(tmp_path))
    Path(pairs).write_text(json.dumps({"source": "a", "target": "b"}))
    for code, said in ((None, r"set data\.target_language"), ("french", "isn't among")):
        with pytest.raises(InputError, match=said):
            Seq2SeqData(test=str(pairs), target_language=code).contents.prepare_for(module, False)
    data = Seq2SeqData(test=str(pairs), target_language="fra_Latn")
    data.contents.prepare_for(module, False)
    seen = []
    module.network.model.decoder.embed_tokens.register_forward_pre_hook(lambda _, args: seen.append(args[0].tolist()))
    module.task.sequences(module.network.eval(), next(iter(data.test_dataloader())))
    assert seen[0] == [[2, tokenizer.convert_tokens_to_ids("fra_Latn")]]
