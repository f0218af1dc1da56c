"""sentence-transformers' models, checked against that library's own embeddings and evaluators."""

import json
import math
import shutil
import subprocess
import sys
from pathlib import Path
from string import ascii_lowercase, digits

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
import yaml
from scipy.stats import spearmanr
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from prunelab import InputError, Privacy, PrunableModule, SentenceData
from prunelab.data.contents import contents_of
from tests.support import WORDS, quiet_trainer, sentences, tiny_classifier
from tests.test_docs import commands, examples

pytestmark = pytest.mark.filterwarnings("ignore::prunelab.PrunelabWarning")

TEXTS = [" ".join(line.split()[: 3 + index % 7]) for index, line in enumerate(sentences(400, seed=0))]
TEXTS = list(dict.fromkeys(TEXTS))
TRAIN, FIRST, SECOND = TEXTS[60:], TEXTS[:30], TEXTS[30:60]
SCORES = [(7 * index) % 11 / 2 for index in range(30)]
PROMPTS = {"query": f"{WORDS[0]} {WORDS[1]} ", "document": f"{WORDS[2]} "}


def word_pieces():
    letters = [start + letter for start in ("", "##") for letter in ascii_lowercase + digits]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *letters, *WORDS, *(f"rare{number}" for number in range(200))]
    backend = Tokenizer(models.WordPiece({token: index for index, token in enumerate(tokens)}, unk_token="[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    special = [("[CLS]", 2), ("[SEP]", 3)]
    backend.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", special)
    names = {"pad_token": "[PAD]", "unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
    return transformers.TokenizersBackend(tokenizer_object=backend, **names)


def save_embedder(folder, mode="mean", include_prompt=True, projects=False, **options):
    tiny_classifier(num_hidden_layers=4, vocab_size=336).bert.save_pretrained(folder / "plain")
    word_pieces().save_pretrained(folder / "plain")
    steps = [modules.Transformer(str(folder / "plain")), modules.Pooling(16, mode, include_prompt)]
    steps += [modules.Dense(16, 8)] if projects else [modules.Normalize()]
    SentenceTransformer(modules=steps, device="cpu", **options).save(str(folder / "model"), create_model_card=False)
    return folder / "model"


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return save_embedder(tmp_path_factory.mktemp("embedder"), prompts=PROMPTS)


def write_rows(name, **columns):
    rows = (dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True))
    Path(name).write_text("\n".join(map(json.dumps, rows)))


@pytest.fixture
def config(embedder, repository, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.txt").write_text("\n".join(TRAIN))
    write_rows("pairs.jsonl", sentence1=FIRST, sentence2=SECOND, score=SCORES)
    write_rows("search.jsonl", query=FIRST, document=SECOND)
    settings = yaml.safe_load((repository / "configs" / "embeddings.yaml").read_text())
    settings["model"] |= {"network": str(embedder), "learning_rate": 3e-3}
    settings["data"]["init_args"] = {"train": "train.txt", "test": "pairs.jsonl", "batch_size": 7}
    settings["pruning"]["calibration_samples"] = 64
    settings["trainer"] = {"max_steps": 0, "logger": False, "accelerator": "cpu", "enable_progress_bar": False}
    Path("run.yaml").write_text(yaml.safe_dump(settings))
    return tmp_path / "run.yaml"


def cosines(first, second):
    return torch.cosine_similarity(torch.tensor(first), torch.tensor(second))


def assert_figures(figures, model, dense):
    model, dense = (SentenceTransformer(str(each), device="cpu") for each in (model, dense))
    agreement = cosines(model.encode(FIRST + SECOND), dense.encode(FIRST + SECOND)).mean()
    assert figures["agreement"] == pytest.approx(float(agreement), abs=1e-5)
    correlation = spearmanr(cosines(model.encode(FIRST), model.encode(SECOND)), SCORES).statistic
    assert figures["spearman"] == pytest.approx(correlation, abs=1e-4)
    assert "ndcg_at_10" not in figures


def test_the_halved_model_opens_in_the_library_with_the_figures_that_the_run_gave(fit, embedder):
    outcome = fit("--trainer.max_steps=60")
    metrics = outcome.result["metrics"]
    assert_figures(metrics["dense"], embedder, embedder)
    assert_figures(metrics["final"], outcome.folder / "model", embedder)
    assert metrics["pruned"]["agreement"] < 0.9999
    assert transformers.AutoConfig.from_pretrained(outcome.folder / "model").num_hidden_layers == 2


def test_training_brings_the_model_nearer_to_the_dense_one(fit):
    flags = ["--pruning.refit=false", "--pruning.dense_targets=false", "--trainer.max_steps=100"]
    metrics = fit(*flags).result["metrics"]
    assert metrics["final"]["loss"] < 0.8 * metrics["pruned"]["loss"]


@pytest.mark.parametrize(
    "options",
    [
        {"include_prompt": False},
        {"mode": "cls", "projects": True, "similarity_fn_name": "dot"},
        {"mode": "max", "default_prompt_name": "document"},
    ],
)
def test_retrieval_goes_through_the_models_own_pooling_and_prompts(fit, tmp_path, options):
    source = save_embedder(tmp_path, prompts=PROMPTS, **options)
    outcome = fit(f"--model.network={source}", "--evaluate.datasets={search: search.jsonl}")
    final, model = outcome.result["metrics"]["final"], SentenceTransformer(str(outcome.folder / "model"), device="cpu")
    queries, documents = ({str(number): text for number, text in enumerate(each)} for each in (FIRST, SECOND))
    evaluator = InformationRetrievalEvaluator(queries, documents, {number: {number} for number in queries})
    expected = evaluator(model)[f"{model.similarity_fn_name}_ndcg@10"]
    assert final["datasets"]["search"]["ndcg_at_10"] == pytest.approx(expected, abs=1e-6)
    assert_figures(final, outcome.folder / "model", source)


def test_agreement_counts_what_a_smaller_vocabulary_costs_and_stays_with_the_first_model(fit, command, embedder):
    write_rows("rare.jsonl", text=[f"{text} rare{150 + number}" for number, text in enumerate(FIRST)])
    flags = ["--pruning.pattern=vocabulary", "--pruning.dense_targets=false", "--evaluate.datasets={rare: rare.jsonl}"]
    first = fit(*flags, name="first")
    assert first.result["metrics"]["final"]["agreement"] == pytest.approx(1)
    assert first.result["metrics"]["final"]["datasets"]["rare"]["agreement"] < 0.9999
    second = fit("--model.network=first", "--trainer.max_steps=2", name="second")
    assert_figures(second.result["metrics"]["final"], second.folder / "model", embedder)
    assert f"{second.result['metrics']['final']['agreement']:.4f}" in command("test", "second").out


@pytest.mark.parametrize(
    "flags",
    [
        ["--pruning.pattern=unstructured", "--pruning.sparsity=null", "--shrink.macs=0.6", "--config={best}"],
        ["--pruning.pattern=2:4", "--config={best}", "--pruning.learn.tokens=500"],
        ["--pruning.method=SLEB", "--pruning.sparsity=0.25", "--model.offload=cpu"],
        ["--trainer.max_steps=2", "--budget.memory=20GB", "--budget.background=false"],
        ["--trainer.max_steps=3", "--model.finetune=LoRA", "--model.distillation.hidden_weight=1"],
        [
            "--pruning.pattern=unstructured",
            "--pruning.sparsity=null",
            "--shrink={{macs: 0.6, units: [vocabulary, layers]}}",
        ],
    ],
)
def test_other_stages_give_the_figures_of_their_exports(fit, embedder, repository, flags):
    outcome = fit(*(flag.format(best=repository / "configs" / "best.yaml") for flag in flags))
    assert_figures(outcome.result["metrics"]["final"], outcome.folder / "model", embedder)


@pytest.mark.slow
def test_two_processes_give_the_figures_of_the_export(config, embedder):
    flags = ["--trainer.devices=2", "--trainer.max_steps=3", "--output_dir=out"]
    subprocess.run([sys.executable, "-m", "prunelab", "fit", f"--config={config}", *flags], check=True)
    assert_figures(json.loads(Path("out/result.json").read_text())["metrics"]["final"], Path("out/model"), embedder)


def test_the_onnx_files_serve_embeddings_and_int8_is_scored_on_its_file(fit, embedder):
    outcome = fit("--export.formats=[onnx, onnx_int8]")
    model = SentenceTransformer(str(outcome.folder / "model"), device="cpu")

    def embedded(file, texts):
        session = onnxruntime.InferenceSession(outcome.folder / file)
        assert [each.name for each in session.get_outputs()] == ["last_hidden_state", "sentence_embedding"]
        return session.run(["sentence_embedding"], dict(model.tokenizer(texts, padding=True, return_tensors="np")))[0]

    np.testing.assert_allclose(embedded("model.onnx", FIRST), model.encode(FIRST), atol=1e-5)
    texts, dense = (
        [text for pair in zip(FIRST, SECOND, strict=True) for text in pair],
        SentenceTransformer(str(embedder)),
    )
    rounded = np.concatenate([embedded("model_int8.onnx", texts[start : start + 14]) for start in range(0, 60, 14)])
    metrics, agreement = outcome.result["metrics"], float(cosines(rounded, dense.encode(texts)).mean())
    assert metrics["onnx_int8"]["agreement"] == pytest.approx(agreement, abs=1e-6)
    assert metrics["onnx_int8"]["agreement"] != metrics["final"]["agreement"]


@pytest.mark.slow
def test_the_guide_ends_with_a_file_that_serves(config, command, embedder, repository):
    shutil.copytree(repository / "configs", "configs")
    shutil.copytree(embedder, "sentence-transformers/all-MiniLM-L6-v2")
    shutil.copy("train.txt", "sentences.txt")
    Path("pairs.csv").write_text(
        "\n".join(["sentence1,sentence2,score", *map("{},{},{}".format, FIRST, SECOND, SCORES)])
    )
    fit, bench = commands("encoders.md")
    for args in ([*fit, "--trainer.logger=false"], [*bench, "--rounds=2", "--no_controls"]):
        outcome = command(*args)
        assert outcome.status == 0, outcome.err
    assert "Spearman" in outcome.out
    exec(examples("encoders.md", "python")[0], names := {})
    expected = SentenceTransformer("runs/half/model").encode(["A first text", "And a second"])
    assert cosines(names["embeddings"], expected).min() > 0.99


def test_a_cross_encoder_learns_the_dense_models_scores(fit, tmp_path):
    tiny_classifier(num_hidden_layers=4, vocab_size=336, num_labels=1).save_pretrained(tmp_path / "cross")
    word_pieces().save_pretrained(tmp_path / "cross")
    assert "two texts in every row" in " ".join(fit("--model.network=cross", expect=2).err.split())
    write_rows("train.jsonl", query=TRAIN[:100], passage=TRAIN[100:200])
    outcome = fit("--model.network=cross", "--data.train=train.jsonl", "--trainer.max_steps=5")
    pairs = list(zip(FIRST, SECOND, strict=True))
    found, dense = (CrossEncoder(str(each)).predict(pairs) for each in (outcome.folder / "model", "cross"))
    final = outcome.result["metrics"]["final"]
    assert final["spearman"] == pytest.approx(spearmanr(found, SCORES).statistic, abs=1e-4)
    assert final["agreement"] == pytest.approx(spearmanr(found, dense).statistic, abs=1e-4)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--pruning.pattern=neurons", "--pruning.method=Taylor"], "gradient, which is zero"),
        (["--evaluate.kl_divergence=true"], "reports `agreement`"),
        (["--model.finetune=Adapter", "--trainer.max_steps=1"], "couldn't open"),
        (["--data=TextData", "--data.test=null", "--data.sequence_length=8"], "Set data to SentenceData"),
        (["--data.score_column=grade"], "no table has it"),
        (["--model.network={causal}"], "is neither"),
    ],
)
def test_what_cannot_work_is_refused_before_any_work(fit, model_folder, flags, message):
    outcome = fit(*(flag.format(causal=model_folder) for flag in flags), expect=2)
    assert message in " ".join(outcome.err.split())
    assert not outcome.folder.exists()


@pytest.fixture
def rows_of(config, embedder):
    def of(split, **options):
        data = SentenceData(**options)
        contents_of(data).prepare_for(PrunableModule(str(embedder)), False)
        return [tuple(row) for row in contents_of(data).dataset(split)]

    return of


def test_a_cross_encoder_trains_on_negatives_and_on_no_test_pair(config):
    tiny_classifier(vocab_size=336, num_labels=1).save_pretrained("cross")
    word_pieces().save_pretrained("cross")
    queries, answers, wrong = [*FIRST[:2], *TRAIN[:8]], [*SECOND[:2], *TRAIN[8:16]], TRAIN[16:26]
    write_rows("train.jsonl", context=answers, question=queries, negatives=[[each] for each in wrong])
    write_rows("other.jsonl", query=TRAIN[30:32], document=TRAIN[32:34])
    data = SentenceData(train="train.jsonl", validation="other.jsonl", test="search.jsonl")
    contents_of(data).prepare_for(PrunableModule("cross"), False)
    expected = {*zip(queries[2:], answers[2:], strict=True), *zip(queries, wrong, strict=True)}
    assert {row.texts for row in contents_of(data).dataset("train")} == expected


def test_half_precision_leaves_the_rows_numbers_alone(config, embedder):
    write_rows("many.jsonl", query=TRAIN[:150], document=TRAIN[:150])

    def ndcg(precision):
        trainer, data = quiet_trainer(precision=precision), SentenceData(test="many.jsonl")
        return trainer.test(PrunableModule(str(embedder)), data, verbose=False)[0]["test/ndcg_at_10"]

    assert ndcg("bf16-true") == pytest.approx(ndcg("32-true"), abs=0.05)


def test_bench_refuses_a_model_that_pools_otherwise(config, command, embedder, tmp_path):
    other = save_embedder(tmp_path, mode="cls", prompts=PROMPTS)
    outcome = command("bench", embedder, other, "--data=SentenceData", "--data.test=pairs.jsonl", "--no_controls")
    assert "other pooling" in outcome.err


def test_the_estimate_counts_the_dense_copy(config, command):
    assert "Dense copy" in command("estimate", f"--config={config}", "--trainer.max_steps=2").out


def test_private_training_takes_one_text_a_row(config, embedder):
    module = PrunableModule(str(embedder), privacy=Privacy(target_epsilon=8))
    with pytest.raises(InputError, match="protects one example"):
        contents_of(SentenceData(train="pairs.jsonl")).prepare_for(module, False)


def test_a_table_may_have_any_names_but_must_have_some(rows_of):
    lines = [f"{first},{second}" for first, second in zip(FIRST, SECOND, strict=True)]
    Path("own.csv").write_text("\n".join(["Exported on a Monday,", "Title,Body", *lines, f"question,{TRAIN[0]}"]))
    expected = [*zip(FIRST, SECOND, strict=True), ("question", TRAIN[0])]
    assert [texts for texts, _, _ in rows_of("test", test="own.csv")] == expected
    Path("bare.csv").write_text("\n".join(lines))
    with pytest.raises(InputError, match="no header"):
        rows_of("test", test="bare.csv")


def test_the_classes_of_entailment_are_no_scores(rows_of):
    write_rows("nli.jsonl", premise=FIRST, hypothesis=SECOND, label=[0, 1, 2] * 10)
    assert {score for _, _, score in rows_of("test", test="nli.jsonl")} == {None}


def test_no_held_out_sentence_is_trained_on_whatever_it_is_paired_with(rows_of):
    write_rows("train.jsonl", sentence1=[*FIRST[:3], *TRAIN[:97]], sentence2=TRAIN[50:150], score=[1] * 100)
    trained, validation = (
        {text for texts, _, _ in rows_of(split, train="train.jsonl", test="pairs.jsonl") for text in texts}
        for split in ("train", "validation")
    )
    assert validation
    assert trained == set(TRAIN[:150]) - validation


def test_a_table_as_a_spreadsheet_saves_it_gives_the_same_pairs(rows_of):
    rows = enumerate(zip(FIRST, SECOND, SCORES, strict=True))
    lines = [f"row-{n};news;{second};{str(score).replace('.', ',')};{first}" for n, (first, second, score) in rows]
    Path("pairs.csv").write_text("\r\n".join(["My pairs", "ID;Genre;Sentence2;Score;Sentence1", ";;;;", *lines]))
    assert rows_of("test", test="pairs.csv") == rows_of("test", test="pairs.jsonl")


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"sentence1": FIRST, "sentence2": SECOND, "score": [*SCORES[1:], "NA"]}, "Line 30 .* isn't a number"),
        ({"sentence1": FIRST, "sentence2": [*SECOND[1:], ""], "score": SCORES}, "Line 30 .* lacks its sentence2"),
        ({"one": FIRST, "two": SECOND, "three": FIRST, "score": SCORES}, "Name the two"),
        ({"number": [math.pi] * 3}, "no column of text"),
    ],
)
def test_a_faulty_table_is_refused_with_its_cause(rows_of, columns, message):
    write_rows("faulty.jsonl", **columns)
    with pytest.raises(InputError, match=message):
        rows_of("test", test="faulty.jsonl")
