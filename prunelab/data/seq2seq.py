"""Pairs of texts, for translation and summaries."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from prunelab.core.errors import InputError, check_at_least
from prunelab.data.contents import SplitData, config_of
from prunelab.data.protocol import RunProtocol
from prunelab.data.readers import text_in
from prunelab.data.rows import Rows, padded, token_batch, truncation
from prunelab.data.windows import IGNORED


@dataclass(eq=False, repr=False, kw_only=True)
class Seq2SeqData(SplitData):
    """A source text and a target text in each row, for encoder-decoder models such as T5 and BART.

    Args:
        sequence_length: The most tokens of a source that are used, and of a target. By default, all that the model
            can take.
        source_column: A dot reaches into a nested row, as in translation.en.
        target_column: The same.
        prefix: Put before each source, such as T5's "translate English to German: ".
        source_language: For a multilingual model such as NLLB, its code for it. By default, the tokenizer's src_lang.
        target_language: The same. By default, the tokenizer's tgt_lang.
    """

    sequence_length: int | None = None
    source_column: str = "source"
    target_column: str = "target"
    prefix: str = ""
    source_language: str | None = None
    target_language: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_at_least("data.sequence_length", self.sequence_length, 4)
        self.contents = _Pairs(self)


class _Pairs(Rows):
    only_tokens = False
    has_references = True

    def __init__(self, data: Seq2SeqData) -> None:
        super().__init__(data, [data.source_column], "source_column")
        self.prefix = data.prefix
        self._languages = {"source_language": data.source_language, "target_language": data.target_language}
        self._sides = {"source_column": data.source_column, "target_column": data.target_column}

    def parse(self, row: Mapping[str, Any], where: str, folder: Path | None) -> tuple[str, str]:
        source, target = (text_in(row, column, where, key) for key, column in self._sides.items())
        if not source.strip() or not target.strip():
            raise InputError(f"{where} has an empty {'target' if source.strip() else 'source'}. Fix it, or remove it.")
        return source, target

    def adapt_to(self, model: nn.Module) -> None:
        self._config: Any = config_of(model)
        if not getattr(self._config, "is_encoder_decoder", False):
            raise InputError("Seq2SeqData is for encoder-decoder models, such as T5. For a chat model, use ChatData.")
        tokenizer = self.tokenizer_for(model)
        if tokenizer is not self.tokenizer:
            self._set_languages(tokenizer)
            self.tokenizer = tokenizer
            sources, targets = self._tokens(self.all_examples(), verbose=False)
            self.count_truncated(list(map(len, sources)), "sources")
            self.count_truncated(list(map(len, targets)), "targets")

    def _set_languages(self, tokenizer: Any) -> None:
        is_multilingual = hasattr(tokenizer, "set_tgt_lang_special_tokens")
        for key, attribute in (("source_language", "src_lang"), ("target_language", "tgt_lang")):
            code = self._languages[key]
            if not is_multilingual:
                if code:
                    raise InputError(f"data.{key} is {code}, but the model has no codes for languages. Leave it out.")
                continue
            code = code or getattr(tokenizer, attribute)
            if not code:
                raise InputError(f"The model writes several languages, so set data.{key} to its code for yours.")
            if code not in (getattr(tokenizer, "lang_code_to_id", None) or tokenizer.get_vocab()):
                raise InputError(f"data.{key} is {code}, which isn't among the model's codes for languages.")
            setattr(tokenizer, attribute, code)

    def _tokens(self, pairs: list[Any], **options: Any) -> tuple[list[list[int]], list[list[int]]]:
        sources, targets = [self.prefix + source for source, _ in pairs], [target for _, target in pairs]
        encoded = self.tokenizer(sources, text_target=targets, **options)
        return encoded["input_ids"], encoded["labels"]

    def collate(self, samples: list[Any]) -> dict[str, Tensor]:
        sources, targets = self._tokens(samples, **truncation(self.limit))
        start = getattr(self._config, "decoder_start_token_id", None)  # mBART has none, and starts from the last token
        shifted = [[target[-1] if start is None else start, *target[:-1]] for target in targets]
        decoder = token_batch(shifted, self.tokenizer, "decoder_")
        return token_batch(sources, self.tokenizer) | decoder | {"labels": padded(targets, IGNORED)}

    def protocol(self) -> RunProtocol:
        return super().protocol() | {"window": self.limit}
