"""New heads, entities, masked language modelling, and pruning with no task."""

import json
import logging
import random
from copy import deepcopy
from pathlib import Path

import datasets
import pytest
import torch
import transformers
from seqeval.metrics import f1_score

from prunelab import InputError, LoRA, PrunableModule, TokenClassificationData, load
from prunelab.evaluation.entities import EntityF1, TokenClassification
from prunelab.evaluation.masked_lm import MaskedLM
from prunelab.evaluation.scoring import score
from prunelab.models.heads import with_new_head
from prunelab.models.store import WeightStore
from tests.support import WORDS, quiet_trainer, sentences, tiny_classifier, tiny_lm, token_batches, zeros

LINES = [line.split() for line in sentences(80, seed=0)]


def tag(word):
    return {"a": "B-place", "e": "I-place", "i": "B-person"}.get(word[1], "O")


@pytest.fixture
def base(config, tokenizer):
    torch.manual_seed(0)
    transformers.AutoModelForMaskedLM.from_config(tiny_classifier("distilbert").config).save_pretrained("base")
    (own := deepcopy(tokenizer)).mask_token = WORDS[-1]
    own.save_pretrained("base")
    Path("tags.conll").write_text("\n\n".join("\n".join(f"{word}\t{tag(word)}" for word in line) for line in LINES))
    Path("rows.csv").write_text(
        "text,label\n" + "\n".join(f"{' '.join(line)},{'pos' if line[0] < 'l' else 'neg'}" for line in LINES)
    )
    return ["--model.network=./base", "--data.test=null"]


@pytest.mark.parametrize("prefixes", ["BI", "BIES"])
def test_entity_f1_is_seqevals(prefixes):
    draw, tags = random.Random(0), ["O", "O", *(f"{prefix}-{kind}" for prefix in prefixes for kind in ("a", "b-c"))]
    wanted = [draw.choices(tags, k=draw.randint(1, 8)) for _ in range(300)]
    found = [[each if draw.random() < 0.7 else draw.choice(tags) for each in row] for row in wanted]
    assert float(EntityF1()(found, wanted)) == pytest.approx(f1_score(wanted, found))


@pytest.mark.parametrize(
    "finetune",
    ["LoRA", *(pytest.param(name, marks=pytest.mark.slow) for name in ("Full", "BitFit", "Adapter", "QLoRA"))],
)
def test_a_base_model_gets_a_head_that_trains_and_is_not_pruned(fit, base, finetune):
    flags = [
        *base,
        "--data=TextClassificationData",
        "--data.train=rows.csv",
        "--data.test=null",
        "--data.sequence_length=16",
    ]
    untrained, trained = (
        fit(*flags, "--trainer.max_steps=0", name="untrained"),
        fit(*flags, f"--model.finetune={finetune}"),
    )
    assert load(trained.folder).config.id2label == {0: "neg", 1: "pos"}
    for name in ("classifier.weight", "pre_classifier.weight"):
        assert not torch.equal(trained.weights[name], untrained.weights[name])
        assert not zeros(trained.weights[name])
    assert "new head for 2 classes" in trained.out


def test_labels_set_the_order_of_the_classes(fit, base):
    flags = [
        *base,
        "--data=TextClassificationData",
        "--data.train=rows.csv",
        "--data.test=null",
        "--data.sequence_length=16",
    ]
    assert fit(*flags, "--model.labels=[pos,neg]").result["protocol"]["classes"] == {"neg": 1, "pos": 0}
    assert "labelled data" in fit(*base, "--model.labels=[a,b]", name="text", expect=2).err


@pytest.mark.filterwarnings("ignore")
def test_a_head_added_in_python_trains_under_lora(base):
    network = transformers.AutoModelForSequenceClassification.from_pretrained("base")
    before, batch = (
        network.classifier.weight.clone(),
        {"input_ids": token_batches()[0], "labels": torch.tensor([0, 1, 0, 1])},
    )
    quiet_trainer(max_steps=2).fit(
        PrunableModule(network, finetune=LoRA()), torch.utils.data.DataLoader([batch] * 2, None)
    )
    assert not torch.equal(network.classifier.weight, before)


def test_entities_are_scored_as_seqeval_scores_the_export(fit, base, tokenizer):
    Path("test.jsonl").write_text(
        "\n".join(json.dumps({"Tokens": line[::-1], "ner_tags": list(map(tag, line[::-1]))}) for line in LINES[:9])
    )
    flags = [
        "--data=TokenClassificationData",
        "--data.train=tags.conll",
        "--data.test=test.jsonl",
        "--data.sequence_length=16",
    ]
    run = fit(*base, *flags, "--trainer.max_steps=20", "--pruning.method=SparseGPT", "--export.formats=[onnx_int8]")
    assert run.result["metrics"]["onnx_int8"]["f1"] == pytest.approx(run.result["metrics"]["final"]["f1"], abs=0.1)
    network, words = load(run.folder), [line[::-1] for line in LINES[:9]]
    found = network(torch.tensor(list(map(tokenizer.convert_tokens_to_ids, words)))).logits.argmax(-1).tolist()
    expected = f1_score(
        [list(map(tag, line)) for line in words], [[network.config.id2label[i] for i in row] for row in found]
    )
    assert run.result["metrics"]["final"]["f1"] == pytest.approx(expected)
    assert expected > 0.3

    Path("other.conll").write_text(Path("tags.conll").read_text().replace("person", "group"))
    other = [*flags, "--model.network=out", "--data.train=other.conll", "--data.test=null", "--trainer.max_steps=0"]
    assert "of other.conll has the tag 'B-group'" in fit(*other, name="refused", expect=2).err
    for name, data in (("tags", other), ("text", ["--model.network=out", "--trainer.max_steps=0"])):
        pruned = fit(*data, "--evaluate.enabled=false", "--pruning.sparsity=0.75", "--pruning.method=Wanda", name=name)
        assert pruned.result["sparsity"]["achieved"] == 0.75


def test_columns_as_people_save_them(tmp_path):
    def digest(text):
        (tmp_path / "a.conll").write_bytes(text.encode())
        return TokenClassificationData(str(tmp_path / "a.conll")).contents.hashes()

    clean = digest("Bonn\tB-place\n#\tO\n\nSo\tO\n")
    assert (
        digest("\ufeff-DOCSTART- -X- O\r\n\r\n# sent_id = 1\r\nBonn NNP b-place\r\n#  SYM o\r\n\t\r\n\r\nSo RB O")
        == clean
    )
    with pytest.raises(InputError, match=r"Line 2 of .* has 1 columns"):
        digest("Bonn\tB-place\nis\n")


@torch.no_grad()
def test_masked_language_modelling_hides_the_same_tokens_in_any_batch(base):
    network, ids = transformers.AutoModelForMaskedLM.from_pretrained("base"), token_batches(1, 64)[0]
    task = MaskedLM(transformers.AutoTokenizer.from_pretrained("base"))
    outputs, labels = task.predict(network, ids)
    torch.testing.assert_close(torch.cat([task.predict(network, part)[0] for part in ids.split(5)]), outputs)
    assert len(labels) == pytest.approx(0.15 * ids.numel(), rel=0.25)


def test_a_masked_language_model_is_fine_tuned_on_text(fit, base):
    metrics = fit(*base[:1], "--trainer.max_steps=30").result["metrics"]
    assert metrics["final"]["perplexity"] < metrics["pruned"]["perplexity"]


def test_a_header_and_a_parquet_files_own_names_for_its_tags(tmp_path):
    (tmp_path / "a.conll").write_text("Bonn\tB-place\nis\tO\n")
    (tmp_path / "b.tsv").write_text("word\tTag\nBonn\tB-place\nis\tO\n")
    rows = datasets.Dataset.from_dict({"tokens": [["Bonn", "is"]], "ner_tags": [[1, 0]]})
    rows.cast_column("ner_tags", datasets.List(datasets.ClassLabel(names=["O", "B-place"]))).to_parquet(
        tmp_path / "c.parquet"
    )
    assert len({TokenClassificationData(str(file)).contents.hashes()["train"] for file in tmp_path.iterdir()}) == 1


def test_a_decoder_gets_a_head_but_no_random_teacher_and_ignored_labels_are_not_recorded(fit, base, save_lm):
    flags = [f"--model.network={save_lm(tiny_lm('llama'))}", "--data=TextClassificationData", "--data.train=rows.csv"]
    flags += ["--data.test=null", "--data.sequence_length=16"]
    assert "random head" in fit(*flags, "--model.distillation=true", expect=2).err
    assert fit(*flags).result["metrics"]["final"]["count"] == 4
    only = fit(*flags, "--model.network=out", "--trainer.max_steps=0", "--evaluate.enabled=false", name="only")
    assert only.result["protocol"]["classes"] == {}


def test_a_new_head_is_announced_once_and_tagging_runs_the_network_once(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    encoder = transformers.AutoModelForMaskedLM.from_config(tiny_classifier("distilbert").config)
    network = with_new_head(encoder, "TokenClassification", ["O", "B-place", "I-place"], None).eval()
    assert not caplog.records
    ids = torch.randint(3, 20, (4, 6), generator=torch.Generator().manual_seed(0))
    labels = (ids % 3).masked_fill(torch.arange(6) > torch.tensor([[5], [2], [0], [3]]), -100)
    names, calls = network.config.id2label, []
    wanted, found = (
        [[names[tag] for tag in row[own != -100].tolist()] for row, own in zip(tags, labels, strict=True)]
        for tags in (labels, network(ids).logits.argmax(-1))
    )
    network.register_forward_hook(lambda *_: calls.append(1))
    figures = score(WeightStore(network, ids.device), TokenClassification(), [{"input_ids": ids, "labels": labels}])
    assert figures["f1"] == pytest.approx(f1_score(wanted, found))
    assert len(calls) == 1
