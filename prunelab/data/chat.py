"""Conversations for chat models."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from prunelab.core.errors import InputError, check_at_least
from prunelab.core.notes import note, unreported
from prunelab.data.chat_tokens import check_template_reads, closing_tokens, encode
from prunelab.data.columns import has_column, is_chat
from prunelab.data.contents import SplitData, longest_example
from prunelab.data.conversations import Conversation, conversation_in, plain_conversation
from prunelab.data.decoding import file_kind, text_pieces
from prunelab.data.protocol import RunProtocol
from prunelab.data.readers import TABLE_KINDS, located_rows
from prunelab.data.rows import Rows, padded, token_batch
from prunelab.data.text import TextData
from prunelab.data.windows import IGNORED
from prunelab.models.pieces import token_bytes
from prunelab.models.pretrained import load_tokenizer

_COLUMNS = ("prompt", "instruction", "question", "messages", "conversations")


@dataclass(eq=False, repr=False, kw_only=True)
class ChatData(SplitData):
    """Conversations or instructions, put in the tokenizer's chat template. The loss is on the assistant's turns alone.

    A row has `messages`, `conversations`, `prompt` and `completion`, or `instruction`, `input` and `output`.

    Args:
        sequence_length: The most tokens of a conversation that are used. By default, all that the model can take.
        chat_template: Jinja text, a file of it, or a model whose template to use. The export keeps it.
    """

    sequence_length: int | None = None
    chat_template: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_at_least("data.sequence_length", self.sequence_length, 2)
        self.contents = _Chats(self)


class _Chats(Rows):
    def __init__(self, data: ChatData) -> None:
        super().__init__(data, _COLUMNS, "")
        self._template = data.chat_template
        self._encoded: dict[Any, tuple[np.ndarray, np.ndarray]] = {}
        self._scored_lengths: dict[Any, int] = {}  # in place of `limit`, once the tokenizer has changed

    def parse(self, row: Mapping[str, Any], where: str, folder: Path | None) -> tuple[Conversation, Conversation]:
        messages = (conversation_in if self.rules.reads_whole_rows else plain_conversation)(row, where)
        first = next(index for index, each in enumerate(messages) if json.loads(each)["role"] == "assistant")
        return messages[:first], messages[first:]

    def identity(self, example: tuple[Any, Any]) -> bytes:
        """All that comes before the last answer, since many conversations open alike."""
        return repr((example[0] + example[1])[:-1]).encode()

    def adapt_to(self, model: nn.Module) -> None:
        tokenizer = self.tokenizer_for(model)
        if tokenizer is self.tokenizer:
            return
        if self._template is not None:
            tokenizer.chat_template = _read_template(self._template)
        if not tokenizer.chat_template:
            raise InputError(
                "The data is conversations, but the model's tokenizer has no chat template. Use the model's Instruct "
                "version, or set data.chat_template, of ChatData, to that version's name or to a Jinja file."
            )
        self._encoded = {}
        for example in self.all_examples():
            conversation, where = example[0] + example[1], self.places[example]
            if self.rules.reads_whole_rows:
                check_template_reads(conversation, tokenizer, where)
            self._encoded[example] = encode(conversation, tokenizer, where)
        self.count_truncated([len(ids) for ids, _ in self._encoded.values()], "conversations")
        if not any(np.isin(ids[learned], closing_tokens(tokenizer)).any() for ids, learned in self._encoded.values()):
            note(
                "The chat template ends an answer with no special token of this tokenizer, so the model won't learn to "
                "stop. Use a template that ends it with eos_token"
            )
        lost = [each for each, (_, learned) in self._encoded.items() if not learned[1 : self.limit].any()]
        if lost:
            if len(lost) == len(self._encoded):
                raise InputError(f"No answer begins within data.sequence_length, {self.limit}. Raise it.")
            note(
                f"{len(lost):,} conversations are cut before any answer, and add nothing to the loss",
                self.places[lost[0]],
            )
        self.tokenizer = tokenizer

    def encode_again(self, model: nn.Module) -> None:
        """Each conversation is scored up to the same place in its text, however many tokens that takes now."""
        old_bytes, before = token_bytes(self.tokenizer), self._encoded
        lengths = {example: self._scored_lengths.get(example, self.limit) for example in before}
        super().encode_again(model)
        new_bytes, context = token_bytes(self.tokenizer), longest_example(model, None)
        self._scored_lengths = {}
        for example, (ids, _) in self._encoded.items():
            scored, length = before[example][0][: lengths[example]], len(ids)
            if len(scored) < len(before[example][0]):
                length = len(scored)
                if old_bytes is not None and new_bytes is not None:
                    length = int(np.searchsorted(_ends(ids, new_bytes), _ends(scored, old_bytes)[-1], "right"))
            self._scored_lengths[example] = min(length, context or length)

    def collate(self, samples: list[Any]) -> dict[str, Tensor]:
        return self._batch(samples, [self.limit] * len(samples))

    def collate_for_scoring(self, samples: list[Any]) -> dict[str, Tensor]:
        return self._batch(samples, [self._scored_lengths.get(sample, self.limit) for sample in samples])

    def _batch(self, samples: list[Any], lengths: list[int | None]) -> dict[str, Tensor]:
        rows = [[part[:length] for part in self._encoded[each]] for each, length in zip(samples, lengths, strict=True)]
        labels = padded((np.where(learned, ids, IGNORED).tolist() for ids, learned in rows), IGNORED)
        return token_batch([ids.tolist() for ids, _ in rows], self.tokenizer) | {"labels": labels}

    def protocol(self) -> RunProtocol:
        return super().protocol() | {"window": self.limit}


def _ends(ids: np.ndarray, sizes: Tensor) -> np.ndarray:
    """Where each token ends in its text, in bytes. A special token counts as one."""
    return sizes.numpy()[ids].clip(min=1).cumsum()


def _read_template(name: str) -> str:
    if "{%" in name or "{{" in name:
        return name
    path = Path(name).expanduser()
    if path.is_file():
        return "".join(text_pieces(path, advice="Save it as UTF-8."))
    template = getattr(load_tokenizer(name), "chat_template", None)
    if not template:
        raise InputError(f"data.chat_template is {name:.60}, which is neither a file nor a model that has a template.")
    return template


def chat_if_meant(data: Any, length_given: bool) -> Any:
    """TextData is the default, so files of conversations get there without anyone having chosen it."""
    if type(data) is not TextData or data.text_column != "text":
        return data
    given = [name for name in data.contents.names.values() if name is not None]
    if not all(isinstance(name, str) and _holds_chats(Path(name).expanduser(), data.encoding) for name in given):
        return data
    note("The data has conversations and no text column, so it is read as ChatData")
    shared = {each.name: getattr(data, each.name) for each in fields(SplitData)}
    return ChatData(**shared, sequence_length=data.sequence_length if length_given else None)


def _holds_chats(path: Path, encoding: str | None) -> bool:
    if not path.is_file() or file_kind(path) not in TABLE_KINDS:
        return False
    try:
        with unreported():
            columns = list(next(located_rows(path, ("text", *_COLUMNS), "text_column", encoding), ("", {}))[1])
    except InputError:  # TextData will say what is wrong
        return False
    return is_chat(columns) and not has_column("text", columns)
