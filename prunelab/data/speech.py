"""Recordings with their transcripts."""

import io
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn
from transformers import AutoFeatureExtractor

from prunelab.core.errors import InputError, first_line, required
from prunelab.data.columns import find_column, has_column
from prunelab.data.contents import SplitData, config_of, tokenizer_of
from prunelab.data.readers import numbered, text_in
from prunelab.data.rows import Located, Rows, padded, token_batch
from prunelab.data.windows import IGNORED

_MULTILINGUAL_VOCABULARY = 51865
_USUAL = {
    "audio_column": ("audio", "file_name", "path", "file"),
    "text_column": ("text", "sentence", "transcription", "transcript"),
}


@dataclass(eq=False, repr=False, kw_only=True)
class SpeechData(SplitData):
    """For Whisper: a table with an audio file and its transcript in each row, or a hub data set.

    Args:
        audio_column: Paths, relative to the table. By default, the one called audio, file_name, path or file.
        text_column: By default, the one called text, sentence, transcription or transcript.
        language: Of the speech, such as en. A multilingual model needs it.
    """

    audio_column: str | None = None
    text_column: str | None = None
    language: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.contents = _Recordings(self)


class _Recordings(Rows):
    has_references = True

    def __init__(self, data: SpeechData) -> None:
        self._wanted = {key: [getattr(data, key)] if getattr(data, key) else usual for key, usual in _USUAL.items()}
        super().__init__(data, self._wanted["audio_column"], "audio_column")
        self._language = data.language

    def _column(self, key: str, present: list[str], where: str) -> str:
        names = self._wanted[key]
        return find_column(next((name for name in names if has_column(name, present)), names[0]), present, where, key)

    def rows_of_dataset(self, rows: Any, name: str) -> Located:
        import datasets

        column = self._column("audio_column", rows.column_names, name)
        is_audio = isinstance(rows.features[column], datasets.Audio)
        return numbered(rows.cast_column(column, datasets.Audio(decode=False)) if is_audio else rows, name)

    def parse(self, row: Mapping[str, Any], where: str, folder: Path | None) -> tuple[Path | bytes, str]:
        text = text_in(row, self._column("text_column", list(row), where), where, "text_column").strip()
        cell = row[self._column("audio_column", list(row), where)]
        cell = cell.get("bytes") or cell.get("path") if isinstance(cell, Mapping) else cell
        if isinstance(cell, bytes):
            return cell, text
        path = (folder or Path()) / Path(str(cell).strip().replace("\\", "/")).expanduser()
        if not path.is_file():
            raise InputError(f"{where} names the recording {path}, but there is no such file.")
        return path, text

    def fingerprint(self, example: tuple[Any, Any]) -> bytes:
        return example[0] if isinstance(example[0], bytes) else example[0].read_bytes()

    def adapt_to(self, model: nn.Module) -> None:
        config: Any = config_of(model)
        if getattr(config, "model_type", None) != "whisper":
            raise InputError("SpeechData is for Whisper models. For another, write a data module of your own.")
        self._dtype = next(model.parameters()).dtype
        tokenizer = tokenizer_of(model, 1)
        if tokenizer is self.tokenizer:
            return
        settings = next(filter(None, (getattr(each, "generation_config", None) for each in model.modules())), None)
        if getattr(settings, "is_multilingual", config.vocab_size >= _MULTILINGUAL_VOCABULARY) != bool(self._language):
            raise InputError("A multilingual Whisper needs data.language, such as en, and an English one takes none.")
        try:
            self._extractor = AutoFeatureExtractor.from_pretrained(tokenizer.name_or_path)
            if self._language:
                tokenizer.set_prefix_tokens(self._language, "transcribe")
        except (OSError, ValueError) as error:
            raise InputError(
                f"The model's processor can't be set up for data.language {self._language}: {first_line(error):.200}"
            ) from error
        for example in self.all_examples():
            seconds = len(self._waveform(example)) / self._extractor.sampling_rate
            if (
                not 0 < seconds <= self._extractor.chunk_length
                or len(tokenizer(example[1]).input_ids) > config.max_target_positions
            ):
                raise InputError(
                    f"{self.places[example]} lasts {seconds:.1f} s, but the model takes up to "
                    f"{self._extractor.chunk_length} s and {config.max_target_positions} tokens. Split it."
                )
        self.tokenizer = tokenizer

    def _waveform(self, example: tuple[Any, Any]) -> np.ndarray:
        from scipy import signal

        soundfile = required("soundfile", "SpeechData", "speech")
        try:
            samples, rate = soundfile.read(io.BytesIO(self.fingerprint(example)), dtype="float32", always_2d=True)
        except soundfile.LibsndfileError as error:
            raise InputError(
                f"{self.places[example]} has a recording that can't be read: {error.error_string}"
            ) from error
        return signal.resample_poly(samples.mean(1), self._extractor.sampling_rate, rate)

    def collate(self, samples: list[Any]) -> dict[str, Tensor]:
        rate, texts = self._extractor.sampling_rate, self.tokenizer([f" {text}" for _, text in samples])["input_ids"]
        features = self._extractor(list(map(self._waveform, samples)), sampling_rate=rate, return_tensors="pt")
        given = len(self.tokenizer("")["input_ids"]) - 2  # the language and the task are told, not predicted
        labels = padded(([IGNORED] * given + text[1 + given :] for text in texts), IGNORED)
        decoder = token_batch([text[:-1] for text in texts], self.tokenizer, "decoder_")
        return {"input_features": features["input_features"].to(self._dtype), **decoder, "labels": labels}
