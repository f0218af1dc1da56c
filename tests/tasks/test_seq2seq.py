"""Translation and speech."""

import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import transformers
from sacrebleu import corpus_bleu, corpus_chrf

from prunelab import load, save
from prunelab.evaluation.seq2seq import Seq2Seq
from tests.support import sentences, tiny_t5

PAIRS = [(line[: 8 + 3 * (i % 4)], line[15:]) for i, line in enumerate(sentences(48, seed=0))]


def bart():
    sizes = {
        f"{side}_{key}": n
        for side in ("encoder", "decoder")
        for key, n in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 32))
    }
    config = transformers.BartConfig(
        vocab_size=64, d_model=16, max_position_embeddings=32, pad_token_id=0, forced_eos_token_id=None, **sizes
    )
    return transformers.BartForConditionalGeneration(config)


def t5():
    network = tiny_t5()
    network.config.decoder_start_token_id = network.generation_config.decoder_start_token_id = 0
    return network


@pytest.mark.parametrize(
    ("build", "more"),
    [
        (bart, ["--model.finetune=LoRA", "--config=BEST"]),
        pytest.param(t5, ["--config=BEST", "--trainer.limit_val_batches=0"], marks=pytest.mark.slow),
        pytest.param(bart, ["--schedule.end_step=2", "--pruning.method=Wanda"], marks=pytest.mark.slow),
    ],
)
def test_translation(fit, save_lm, tokenizer, repository, build, more):
    for name, pairs in (("train", PAIRS[:42]), ("test", PAIRS[42:])):
        Path(f"{name}.jsonl").write_text("\n".join(json.dumps({"translation": {"en": a, "de": b}}) for a, b in pairs))
    flags = ["--data=Seq2SeqData", "--data.train=train.jsonl", "--data.test=test.jsonl", "--data.sequence_length=16"]
    flags += [
        "--data.source_column=translation.en",
        "--data.target_column=translation.de",
        f"--model.network={save_lm(build())}",
    ]
    run = fit(*flags, *(flag.replace("BEST", str(repository / "configs/best.yaml")) for flag in more))
    network, final, losses, texts = load(run.folder), run.result["metrics"]["final"], [], []
    for source, target in PAIRS[42:]:
        ids, labels = (tokenizer(text, return_tensors="pt").input_ids for text in (source, target))
        losses.append(network(input_ids=ids, labels=labels).loss.item())
        written = network.generate(ids, max_new_tokens=max(16, 2 * labels.numel()) if build is bart else 256)
        texts.append(tokenizer.decode(written[0, 1:], skip_special_tokens=True))  # the first token is given
    assert final["loss"] == pytest.approx(np.mean(losses), rel=1e-4)
    assert final["chrf"] == pytest.approx(corpus_chrf(texts, [[b for _, b in PAIRS[42:]]]).score / 100, abs=1e-6)
    assert run.result["sparsity"]["achieved"] == pytest.approx(0.5, abs=0.001)


@pytest.fixture
def whisper(config):
    name, sizes = "openai/whisper-tiny", (("layers", 2), ("attention_heads", 2), ("ffn_dim", 16))
    changes = {f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in sizes}
    torch.manual_seed(0)
    small = transformers.AutoConfig.from_pretrained(
        name, d_model=8, max_source_positions=50, max_target_positions=16, **changes
    )
    network = transformers.WhisperForConditionalGeneration(small)
    network.generation_config = transformers.GenerationConfig.from_pretrained(name)
    network.save_pretrained("whisper")
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained("whisper")
    transformers.WhisperFeatureExtractor(chunk_length=1).save_pretrained("whisper")
    Path("clips").mkdir()
    for index in range(24):
        rate = (16000, 44100)[index % 2]
        tone = np.sin(np.arange(rate // 2) / rate * 900 * (1 + index))
        soundfile.write(f"clips/{index}.wav", np.stack([tone] * (1 + index % 2), 1), rate)
    Path("clips/table.csv").write_text(
        "File_Name;Transcription\n" + "\n".join(f"{index}.wav;Good, day!" for index in range(24))
    )
    return ["--model.network=./whisper", "--data=SpeechData", "--data.train=clips/table.csv", "--data.test=null"]


@pytest.mark.slow
def test_speech(fit, whisper, repository):
    assert "data.language" in fit(*whisper, expect=2).err
    flags = [*whisper, "--data.language=en"]
    run = fit(
        *flags, f"--config={repository / 'configs/best.yaml'}", "--trainer.max_steps=120", "--model.learning_rate=0.04"
    )
    assert run.result["metrics"]["dense"]["wer"] >= 1
    assert run.result["metrics"]["final"]["wer"] == 0
    assert transformers.AutoProcessor.from_pretrained(run.folder / "model").feature_extractor.chunk_length == 1
    assert fit(*flags, "--model.finetune=LoRA", name="lora").result["sparsity"]["achieved"] == 0.5
    soundfile.write("clips/3.wav", np.zeros(32000), 16000)
    assert "Row 4 of clips/table.csv lasts 2.0 s" in fit(*flags, name="long", expect=2).err


@pytest.mark.slow
def test_whisper_keeps_its_languages_with_a_smaller_vocabulary(fit, whisper):
    flags = ["--data.language=en", "--pruning.pattern=vocabulary", "--pruning.sparsity=0.5", "--trainer.max_steps=0"]
    export = fit(*whisper, *flags).folder / "model"
    tokenizer = transformers.AutoTokenizer.from_pretrained(export)
    settings = transformers.GenerationConfig.from_pretrained(export)
    assert len(tokenizer) < 26000
    assert tokenizer.convert_ids_to_tokens(settings.lang_to_id["<|de|>"]) == "<|de|>"
    assert tokenizer.convert_ids_to_tokens(settings.no_timestamps_token_id) == "<|notimestamps|>"


@pytest.mark.slow
def test_a_numeral_is_no_error_for_the_word_that_was_spoken(command, tmp_path, repository):
    """Plain transformers gives " 7.", " 8." and " Thanks." for these."""
    digits = repository.parent / "shared/data/digits"
    if not digits.is_dir():
        pytest.skip("needs the spoken digits")
    said = {"7_1_1.wav": "seven", "8_2_1.wav": "eight", "6_0_1.wav": "six"}
    table = tmp_path / "clips.json"
    table.write_text(json.dumps([{"audio": str(digits / name), "text": text} for name, text in said.items()]))
    run = command("test", "openai/whisper-tiny", "--data=SpeechData", f"--data.test={table}", "--data.language=en")
    assert "0.3333" in run.out


@pytest.mark.slow
def test_a_hub_models_export_has_its_processor(tmp_path):
    save(transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny"), tmp_path / "model")
    assert transformers.AutoProcessor.from_pretrained(tmp_path / "model").feature_extractor.chunk_length == 30


def test_text_metrics_are_sacrebleus():
    wanted = [*sentences(8, seed=0), "Ja", "Größe, bitte!"]
    found = [*(line[:20] + line[23:] for line in wanted[:7]), "", "Jawohl", "xyz"]
    metrics = Seq2Seq(object()).sequence_metrics(None)
    for name, theirs in (("chrf", corpus_chrf), ("bleu", corpus_bleu)):
        ours = metrics[name](found, wanted)
        assert float(ours) == pytest.approx(theirs(found, [wanted]).score / 100, rel=1e-5)
    short = Seq2Seq(object()).sequence_metrics(None)["bleu"](["a b x c d"], ["a b c d e f"])
    assert float(short) == pytest.approx(corpus_bleu(["a b x c d"], [["a b c d e f"]]).score / 100, rel=1e-5)
