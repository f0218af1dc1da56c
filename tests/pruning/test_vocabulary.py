"""Tokens as a kind of unit."""

import json
import math
import shutil
import subprocess
from copy import deepcopy
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given, settings, strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from prunelab import InputError, Prune, Shrink, Shrinking, Wanda, prune, save
from prunelab.data import tokens
from prunelab.models.pieces import Pieces, token_bytes
from prunelab.pruning.calibration.batches import CalibrationData
from prunelab.pruning.shrinking.hidden import Hidden
from prunelab.pruning.shrinking.proof import Proof
from prunelab.pruning.shrinking.units import Transformer
from prunelab.pruning.shrinking.vocabulary import Vocabulary
from prunelab.stages.batch_text import BatchText
from tests.support import WORDS, same_weights, sentences, tiny_classifier, tiny_lm

pytestmark = pytest.mark.filterwarnings("ignore::prunelab.PrunelabWarning")
OWN = " ".join(sentences(40, seed=0))
OTHER = "the quick brown fox jumps over the lazy dog, Ünïcode über 123 wrinkled jackdaws quiz"
KINDS = ["bytes", "byte fallback", "unigram", "wordpiece"]


def trained(kind):
    """Its special tokens come last, so that their ids must move."""
    bytes_ = pre_tokenizers.ByteLevel(add_prefix_space=False)
    model, splitter, decoder, trainer = {
        "bytes": (models.BPE(), bytes_, decoders.ByteLevel(), trainers.BpeTrainer(initial_alphabet=bytes_.alphabet())),
        "byte fallback": (
            models.BPE(byte_fallback=True),
            pre_tokenizers.Metaspace(),
            decoders.Sequence(
                [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
            ),
            trainers.BpeTrainer(special_tokens=[f"<0x{byte:02X}>" for byte in range(256)]),
        ),
        "unigram": (
            models.Unigram(),
            pre_tokenizers.Metaspace(),
            decoders.Metaspace(),
            trainers.UnigramTrainer(unk_token="<unk>", special_tokens=["<unk>"]),
        ),
        "wordpiece": (
            models.WordPiece(unk_token="<unk>"),
            pre_tokenizers.WhitespaceSplit(),
            decoders.WordPiece(cleanup=False),
            trainers.WordPieceTrainer(special_tokens=["<unk>"]),
        ),
    }[kind]
    backend, trainer.show_progress = Tokenizer(model), False
    backend.pre_tokenizer, backend.decoder = splitter, decoder
    backend.train_from_iterator(
        [OWN, *(f"{word}{end}" for word in OTHER.split() * 9 for end in ("", "s", "ing"))], trainer
    )
    definition = json.loads(backend.to_str())
    definition["added_tokens"] = [each for each in definition["added_tokens"] if "0x" not in each["content"]]
    backend = Tokenizer.from_str(json.dumps(definition))
    backend.add_special_tokens(["<s>", "</s>", "<pad>"])
    backend.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", backend.token_to_id("<s>"))]
    )
    roles = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **roles)


def model_for(tokenizer, kind="llama", **changes):
    ids = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad")}
    return tiny_lm(kind, vocab_size=len(tokenizer), **ids | changes)


def batches(tokenizer, text=OWN):
    ids = torch.tensor(tokenizer(text).input_ids)
    return list(ids[: len(ids) // 16 * 16].view(-1, 1, 16))


@pytest.fixture(scope="module", params=KINDS)
def old(request):
    return trained(request.param)


@pytest.mark.parametrize("tied", [True, False])
@torch.no_grad()
def test_the_users_text_keeps_its_tokens_and_its_logits(old, tied, tmp_path):
    dense = model_for(old, tie_word_embeddings=tied)
    network = deepcopy(dense)
    network.generation_config.suppress_tokens = [old.convert_tokens_to_ids(old.tokenize(OTHER)[1]), old.pad_token_id]
    network.generation_config.sequence_bias = [[[old.pad_token_id], -5.0]]
    options = {"calibration": [torch.tensor([old(OWN).input_ids])[:, i:][:, :8] for i in range(0, 400, 8)]}
    report = prune(network, pattern="vocabulary", sparsity=0.05, tokenizer=old, calibration_samples=1, **options)
    save(network, tmp_path / "out")
    new = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert len(new) == len(report.tokenizer) == loaded.config.vocab_size == len(old) - round(0.05 * len(old))
    text = OWN[:149]
    assert new.tokenize(text) == old.tokenize(text)
    kept = [old.convert_tokens_to_ids(token) for token in new.convert_ids_to_tokens(range(len(new)))]
    before, after = (torch.tensor([each(text).input_ids])[:, :60] for each in (old, new))
    torch.testing.assert_close(loaded(after).logits, dense(before).logits[..., kept])
    for config in (loaded.config, loaded.generation_config):
        assert new.convert_ids_to_tokens([config.bos_token_id, config.eos_token_id]) == ["<s>", "</s>"]
    assert loaded.generation_config.suppress_tokens[-1] == new.pad_token_id
    assert loaded.generation_config.sequence_bias == [[[new.pad_token_id], -5.0]]
    assert after[0, 0] == new.bos_token_id != old.bos_token_id


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(st.text(OTHER + "\u4e2d\n", min_size=1))
def test_the_least_vocabulary_encodes_whatever_could_be_encoded(old, text):
    pieces = Pieces(old)
    new = SMALLEST.get(id(old)) or SMALLEST.setdefault(id(old), pieces.cut(sorted(pieces.essential())))
    before, after = (each.backend_tokenizer.decode(each(text).input_ids, False) for each in (old, new))
    assert after == before
    assert len(new) < len(old)


SMALLEST = {}


def test_a_token_stays_with_those_that_it_is_merged_from():
    vocabulary = {token: index for index, token in enumerate(["a", "b", "c", "ab", "bc", "abc", "cc"])}
    merges = [("b", "c"), ("a", "b"), ("ab", "c"), ("a", "bc"), ("c", "c")]
    pieces = Pieces(transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE(vocabulary, merges))))
    assert pieces.parts(5) == [0, 4]
    assert pieces.cut([0, 1, 2, 4, 5]).tokenize("abcab") == ["abc", "a", "b"]


def test_tokens_bytes_add_up_to_the_text(old):
    text = OTHER.replace("Ünïcode über", "dogs")
    assert int(token_bytes(old)[old(text).input_ids].sum()) - len(text.encode()) in (0, 1)  # a space may come first


def test_transcoding_gives_what_encoding_the_text_does(old, monkeypatch):
    monkeypatch.setattr(tokens, "_DECODED_AT_ONCE", 7)
    pieces, text = Pieces(old), f"{OTHER} {OWN[:99]} {OTHER}"
    new = pieces.cut(sorted(pieces.essential()))
    assert tokens.transcoded(tokens.encode(text, new), new, old).tolist() == tokens.encode(text, old).tolist()


def test_later_stages_calibrate_on_the_new_ids():
    old = trained("bytes")
    cut, whole = model_for(old), model_for(old)
    data = {"calibration": batches(old), "calibration_precision": "fp32"}
    prune(cut, stages=[Shrink(0.95, units=["vocabulary"]), Prune(Wanda(), 0.5)], tokenizer=old, **data)
    prune(whole, Wanda(), 0.5, **data)
    assert same_weights(cut.model.layers.state_dict(), whole.model.layers.state_dict())


def test_the_search_takes_tokens_only_if_they_are_named():
    old = trained("bytes")
    prune(network := model_for(old), shrink=Shrinking(0.9), calibration=batches(old), tokenizer=old)
    assert network.config.vocab_size == len(old)
    goal = Shrinking(0.8, units=["vocabulary", "neurons"])
    before = (network := model_for(old)).num_parameters()
    prune(network, shrink=goal, calibration=batches(old), tokenizer=old)
    assert network.config.vocab_size < len(old)
    assert 0.78 <= network.num_parameters() / before <= 0.8
    with pytest.raises(InputError, match="needs the model's tokenizer"):
        prune(model_for(old), shrink=goal, calibration=batches(old))


@pytest.fixture
def source(config):
    old = trained("bytes")
    model_for(old, hidden_size=32, intermediate_size=64).save_pretrained("source")
    old.save_pretrained("source")
    Path("test.txt").write_text(f"{OTHER} {' '.join(sentences(9, seed=1))}")
    return ["--model.network=source", "--shrink.parameters=0.88", "--shrink.units=[vocabulary]"]


@torch.no_grad()
def bits_a_byte(folder, text):
    tokenizer, network = (
        kind.from_pretrained(folder) for kind in (transformers.AutoTokenizer, transformers.AutoModelForCausalLM)
    )
    parts = torch.tensor(tokenizer(text, add_special_tokens=False).input_ids).split(15)
    windows = [torch.cat([torch.tensor([tokenizer.bos_token_id]), part])[None] for part in parts]
    nats = sum(float(network(each, labels=each).loss) * (each.numel() - 1) for each in windows)
    return nats / math.log(2) / len(text.encode())


@pytest.mark.parametrize("limit", [None, 2])
def test_a_run_scores_the_same_text_before_and_after(fit, source, limit):
    flags = ["--pruning.sparsity=null", "--trainer.max_steps=0", f"--evaluate.max_samples={json.dumps(limit)}"]
    run = fit(*source, *flags)
    old, text = transformers.AutoTokenizer.from_pretrained("source"), Path("test.txt").read_text()
    text = old.decode(old(text, add_special_tokens=False).input_ids[: limit and 15 * limit])
    for name, folder in (("dense", "source"), ("final", "out/model")):
        assert run.result["metrics"][name]["bits_per_byte"] == pytest.approx(bits_a_byte(folder, text), rel=1e-4)
    assert (
        run.result["metrics"]["final"]["count"] > run.result["metrics"]["dense"]["count"]
    )  # its words weren't counted
    assert "Bits a byte, final" in run.out
    assert "Perplexity" not in run.out
    later = fit("--model.network=out", "--trainer.max_steps=0", name="later")
    assert "dense" not in later.result["metrics"]


ONE_SHOT = ["--pruning.sparsity=null", "--trainer.max_steps=0"]


def test_a_report_compares_cuts_by_their_bits_a_byte(fit, command, source):
    runs = [fit(*source, *ONE_SHOT, f"--shrink.parameters={share}", name=f"cuts/{share}") for share in (0.88, 0.95)]
    assert len({run.result["metrics"]["final"]["count"] for run in runs}) == 2
    said = command("report", "cuts")
    assert "protocols" not in said.out + said.err
    assert all(f"{run.result['metrics']['final']['bits_per_byte']:.4f}" in said.out for run in runs), said.out
    dense = f"{runs[0].result['metrics']['dense']['perplexity']:.2f}"
    assert dense not in said.out + command("report", "cuts", "--metric=perplexity").out


def test_perplexities_of_two_vocabularies_are_apart_even_on_as_many_tokens(fit, command, source):
    Path("test.txt").write_text(" ".join(sentences(9, seed=1)))
    cut = fit(*source, *ONE_SHOT, "--shrink.parameters=0.98", name="runs/cut")
    narrow = fit(*source, *ONE_SHOT, "--shrink.units=[neurons]", name="runs/narrow")
    assert cut.result["metrics"]["final"]["count"] == narrow.result["metrics"]["final"]["count"]
    said = command("report", "runs", "--metric=perplexity").out
    assert ("2 protocols" in said, "Magnitude" in said) == (True, False)


def test_conversations_are_scored_on_the_same_text_however_long_the_cut_makes_them(fit, source):
    answers = ["wrinkled jackdaws", "quick brown fox " * 9]
    rows = {"train": [(line[:9], line[9:]) for line in sentences(40, 0)], "test": [("ba", each) for each in answers]}
    for split, pairs in rows.items():
        Path(f"{split}.jsonl").write_text("\n".join(json.dumps({"prompt": q, "completion": a}) for q, a in pairs))
    template = "{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}{% if add_generation_prompt %}<s>{% endif %}"
    Path("template.jinja").write_text(template)
    data = ["--data=ChatData", "--data.train=train.jsonl", "--data.test=test.jsonl", "--data.sequence_length=12"]
    metrics = fit(*source, *ONE_SHOT, *data, "--data.chat_template=template.jinja").result["metrics"]
    scored = [each["loss"] * each["count"] / math.log(2) / each["bits_per_byte"] for each in metrics.values()]
    assert metrics["final"]["count"] > 2 * 12
    assert scored[list(metrics).index("final")] == pytest.approx(scored[0])  # the bytes
    assert next(iter(metrics)) == "dense"


def test_the_exported_tokenizer_truncates_as_the_source_does(fit, source):
    stored = Tokenizer.from_file("source/tokenizer.json")
    stored.enable_truncation(128)
    stored.save("source/tokenizer.json")
    fit(*source, *ONE_SHOT)
    exported = Tokenizer.from_file("out/model/tokenizer.json")
    assert (exported.truncation["max_length"], exported.padding) == (128, None)


def test_whispers_spelling_rules_stay(tmp_path):
    (tmp_path / "normalizer.json").write_text('{"colour": "color"}')
    model = json.loads(trained("bytes").backend_tokenizer.to_str())["model"]
    merges, rules = list(map(tuple, model["merges"])), str(tmp_path / "normalizer.json")
    pieces = Pieces(transformers.WhisperTokenizer(vocab=model["vocab"], merges=merges, normalizer_file=rules))
    assert pieces.cut(sorted(pieces.essential())).english_spelling_normalizer == {"colour": "color"}


def test_a_banned_word_stays_banned():
    old = trained("bytes")
    network = model_for(old)
    network.generation_config.bad_words_ids = [old(" wrinkled", add_special_tokens=False).input_ids]
    new = prune(network, pattern="vocabulary", sparsity=0.25, calibration=batches(old), tokenizer=old).tokenizer
    assert network.generation_config.bad_words_ids == [new(" wrinkled", add_special_tokens=False).input_ids]


def test_the_tokenizer_from_before_a_cut_is_refused(tmp_path):
    old = trained("bytes")
    network, options = model_for(old), {"pattern": "vocabulary", "sparsity": 0.1, "tokenizer": old}
    new = prune(network, **options, calibration=batches(old)).tokenizer
    save(network, tmp_path / "cut")
    for cut in (network, transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "cut")):
        with pytest.raises(InputError, match=r"has been cut|before a cut"):
            prune(cut, **options, calibration=batches(new))


def test_no_file_of_the_old_tokenizer_is_exported(fit, source):
    old = ["tekken.json", "unigram.json", "cl100k.tiktoken"]
    hub_folder = Path("models--team--source/snapshots/0")  # all of whose files are public
    shutil.copytree("source", hub_folder)
    for name in old:
        (hub_folder / name).write_text("{}")
    run = fit(*source, f"--model.network={hub_folder}", "--pruning.sparsity=null", "--trainer.max_steps=0")
    assert not [name for name in old if (run.folder / "model" / name).exists()]


@pytest.mark.slow
def test_bench_gives_the_dense_model_the_tokenizer_that_the_run_named(fit, command, source):
    Path("apart").mkdir()
    for file in Path("source").glob("tokenizer*"):
        file.rename("apart" / Path(file.name))
    run = fit(*source, "--model.tokenizer=apart", "--pruning.sparsity=null", "--trainer.max_steps=0")
    outcome = command("bench", "out", "--data.test=test.txt", "--rounds=2", "--no_controls")
    assert outcome.status == 0, outcome.err
    assert f"{run.result['metrics']['dense']['bits_per_byte']:.3f}" in outcome.out


@pytest.mark.slow
def test_a_run_cuts_masks_distils_and_resumes(fit, source, monkeypatch):
    flags = [*source, "--pruning.method=SparseGPT", "--model.distillation.weight=1", "--evaluate.kl_divergence=true"]
    flags += ["--checkpoint.every_n_train_steps=1", "--trainer.callbacks+=tests.runs.faults.Stop"]
    straight = fit(*flags, "--export.formats=[gguf,imatrix]", name="straight")
    assert straight.result["metrics"]["shrunk"]["kl_divergence"] == pytest.approx(0, abs=1e-6)
    with monkeypatch.context() as patch:
        patch.setenv("STOP_AT", "0.2")
        fit(*flags, expect=1)
    assert same_weights(fit(*flags).weights, straight.weights)
    assert "can't be cut before it" in fit(*source, "--pruning.learn=true", name="learned", expect=2).err
    if shutil.which("llama-tokenize"):
        command = ["llama-tokenize", "-m", "straight/model.gguf", "-p", OTHER, "--ids", "--log-disable"]
        found = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
        assert found == transformers.AutoTokenizer.from_pretrained("straight/model")(OTHER).input_ids


@pytest.mark.slow
def test_a_classifier_with_berts_own_tokenizer_predicts_as_before(fit):
    pieces = ["[PAD]", *(f"[unused{n}]" for n in range(40)), "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    letters = "abcdefghijklmnopqrstuvwxyz"
    pieces += [*letters, *(f"##{each}" for each in letters), *"[]0123456789", *(f"##{each}" for each in "]0123456789")]
    tokenizer = transformers.BertTokenizer({piece: index for index, piece in enumerate(pieces)})
    tokenizer.backend_tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.save_pretrained("bert")
    tiny_classifier(vocab_size=len(pieces)).save_pretrained("bert")
    for name, seed in (("train.csv", 0), ("test.csv", 1)):
        rows = (f"{line},{index % 2}" for index, line in enumerate(sentences(200, seed)))
        Path(name).write_text("\n".join(["text,label", *rows]))
    data = ["--data=TextClassificationData", "--data.train=train.csv", "--data.test=test.csv", "--trainer.max_steps=0"]
    run = fit("--model.network=bert", *data, "--pruning.pattern=vocabulary", "--pruning.sparsity=0.2")
    assert run.result["metrics"]["final"]["loss"] == pytest.approx(run.result["metrics"]["dense"]["loss"])
    new = transformers.AutoTokenizer.from_pretrained("out/model")
    assert new.convert_ids_to_tokens(new("ba zed").input_ids) == ["[CLS]", "ba", "z", "##e", "##d", "[SEP]"]
    assert new.cls_token_id < 42


@torch.no_grad()
def test_of_the_tokens_that_the_text_lacks_those_stay_that_the_model_expects():
    tokenizer = trained("wordpiece")
    network, data = model_for(tokenizer, initializer_range=0.5).eval(), batches(tokenizer)[0][:1]
    expected = network(data).logits[0].softmax(-1).sum(0)
    needed = Pieces(tokenizer).essential() | set(data.flatten().tolist())
    others = sorted(set(range(len(tokenizer))) - needed, key=lambda token: expected[token])
    report = prune(network, pattern="vocabulary", sparsity=0.1, calibration=[data], tokenizer=tokenizer)
    gone = tokenizer.get_vocab().keys() - report.tokenizer.get_vocab().keys()
    assert gone == set(tokenizer.convert_ids_to_tokens(others[: round(0.1 * len(tokenizer))]))


@torch.no_grad()
def test_an_encoder_decoder_keeps_the_logits_of_the_tokens_that_stay():
    tokenizer = trained("unigram")
    sizes = {"d_model": 16, "d_ff": 32, "d_kv": 8, "num_heads": 2, "num_layers": 1, "vocab_size": len(tokenizer)}
    ids = dict.fromkeys(("pad_token_id", "decoder_start_token_id"), tokenizer.pad_token_id)
    network = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, **ids)).eval()
    data = [{"input_ids": each, "decoder_input_ids": each} for each in batches(tokenizer)]
    before = network(**data[0]).logits
    new = prune(network, pattern="vocabulary", sparsity=0.05, calibration=data, tokenizer=tokenizer).tokenizer
    old_ids = tokenizer.convert_tokens_to_ids(new.convert_ids_to_tokens(range(len(new))))
    text = torch.tensor([[old_ids.index(token) for token in data[0]["input_ids"][0]]])
    torch.testing.assert_close(network(text, decoder_input_ids=text).logits, before[..., old_ids])
    assert network.config.decoder_start_token_id == new.pad_token_id


def test_the_hidden_size_and_the_vocabulary_shrink_together():
    tokenizer = trained("bytes")
    network = model_for(tokenizer, hidden_size=64)
    model = Transformer(network, BatchText(network, CalibrationData(lambda _: batches(tokenizer)), tokenizer))
    kinds = [Hidden(model), Vocabulary(model)]
    kept = kinds[0].trials(32)[0] | kinds[1].chosen(len(tokenizer) - 20)
    assert Proof(network, None, None).fault(kinds, kept) is None
