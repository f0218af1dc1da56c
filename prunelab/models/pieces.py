"""A tokenizer's tokens: how long each is, which it can't do without, and the tokenizer that is left without others."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from prunelab.compat.torch import tree_leaves
from prunelab.compat.transformers import remember_batching, restore_batching
from prunelab.core.errors import InputError

_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_KINDS = ("BPE", "Unigram", "WordPiece", "WordLevel")


def definition_of(tokenizer: Any) -> dict[str, Any]:
    """What its tokenizer.json says. Empty if it has none."""
    return json.loads(tokenizer.backend_tokenizer.to_str()) if hasattr(tokenizer, "backend_tokenizer") else {}


def merges_of(model: Mapping[str, Any]) -> list[tuple[str, ...]]:
    """The pairs of a tokenizer.json's `model`, which has each as a list or as one string."""
    return [tuple(pair.split(" ") if isinstance(pair, str) else pair) for pair in model.get("merges", ())]


def _is_byte_level(definition: Mapping[str, Any]) -> bool:
    return "ByteLevel" in tree_leaves(definition.get("pre_tokenizer"))


def token_bytes(tokenizer: Any) -> Tensor | None:
    """For each id, the bytes of text that it stands for. A special token has none."""
    return _token_bytes(tokenizer, len(tokenizer)) if hasattr(tokenizer, "backend_tokenizer") else None


@lru_cache(2)
def _token_bytes(tokenizer: Any, size: int) -> Tensor:
    """Every evaluation asks, and this reads the whole vocabulary. `size` tells when tokens have been added."""
    definition = definition_of(tokenizer)
    model, by_bytes = definition["model"], _is_byte_level(definition)
    added, vocabulary = tokenizer.added_tokens_decoder, tokenizer.get_vocab()
    lengths = [0] * (max(vocabulary.values()) + 1)
    for token, index in vocabulary.items():
        if index in added:
            lengths[index] = 0 if added[index].special else len(token.encode())
        elif by_bytes:
            lengths[index] = len(token)
        elif model["type"] in ("WordPiece", "WordLevel"):  # a word's first piece brings its space
            rest = token.removeprefix(model.get("continuing_subword_prefix") or "")
            lengths[index] = len(rest.encode()) + (rest == token)
        else:
            lengths[index] = 1 if _BYTE.fullmatch(token) else len(token.replace("▁", " ").encode())
    return torch.tensor(lengths)


class Pieces:
    """Attributes:
    likeliest_first: All ids, in the order of the tokenizer's own training.
    """

    def __init__(self, tokenizer: Any) -> None:
        restore_batching(tokenizer)
        self.tokenizer, self._definition = tokenizer, definition_of(tokenizer)
        self._model = model = self._definition.get("model", {})
        if model.get("type") not in _KINDS or model.get("end_of_word_suffix"):
            raise InputError("only a BPE, Unigram or WordPiece tokenizer with a tokenizer.json can be cut")
        self._prefix = model.get("continuing_subword_prefix") or ""
        self._ids: dict[str, int] = tokenizer.backend_tokenizer.get_vocab(with_added_tokens=False)
        self._tokens = {index: token for token, index in self._ids.items()}
        self._ranks = {pair: rank for rank, pair in enumerate(merges_of(model))}
        self.likeliest_first = sorted(self._tokens)
        if model["type"] == "Unigram":
            self.likeliest_first.sort(key=lambda index: -model["vocab"][index][1])

    def essential(self) -> set[int]:
        """The added tokens, and those without which some text could no longer be encoded."""
        kept = set(self.tokenizer.added_tokens_decoder) | set(self.tokenizer.all_special_ids)
        kept |= {self._model.get("unk_id"), self._ids.get(self._model.get("unk_token"))} - {None}
        if self._model["type"] == "WordLevel":  # which has nothing to spell a word with
            return kept
        has_bytes = self._model.get("byte_fallback") and sum(map(bool, map(_BYTE.fullmatch, self._ids))) == 256
        for token, index in self._ids.items():
            letters = self._letters(token)
            is_spelled = has_bytes or (len(letters) > 1 and all(letter in self._ids for letter in letters))
            if not is_spelled or _BYTE.fullmatch(token) or token == "▁":
                kept.add(index)
        return kept

    def parts(self, index: int) -> list[int]:
        """The two tokens that BPE merges into this one. Other tokenizers need none."""
        symbols = self._letters(self._tokens.get(index, "")) if self._ranks else []
        while len(symbols) > 2:
            rank, place = min((self._ranks.get(pair, len(self._ranks)), i) for i, pair in enumerate(pairwise(symbols)))
            if rank == len(self._ranks):
                return []
            symbols[place : place + 2] = [self._merged(*symbols[place : place + 2])]
        return [self._ids[symbol] for symbol in symbols] if tuple(symbols) in self._ranks else []

    def _letters(self, token: str) -> list[str]:
        """A token in its smallest parts."""
        is_inner = bool(self._prefix) and token.startswith(self._prefix) and token != self._prefix
        text = token.removeprefix(self._prefix) if is_inner else token
        return [self._prefix * (is_inner or place > 0) + letter for place, letter in enumerate(text)]

    def _merged(self, left: str, right: str) -> str:
        return left + right.removeprefix(self._prefix)

    def cut(self, kept: Sequence[int]) -> Any:
        """A tokenizer of the same class with only those ids, which are numbered anew in the same order."""
        new_ids = {old: new for new, old in enumerate(kept)}
        with TemporaryDirectory() as folder:
            self.tokenizer.save_pretrained(folder)
            for name in set(self.tokenizer.vocab_files_names.values()) | {"added_tokens.json"}:
                Path(folder, name).unlink(missing_ok=True)
            Path(folder, "tokenizer.json").write_text(json.dumps(self._cut_definition(new_ids)), encoding="utf-8")
            file = Path(folder, "tokenizer_config.json")
            settings = json.loads(file.read_bytes())
            if "added_tokens_decoder" in settings:
                added = settings["added_tokens_decoder"].items()
                settings["added_tokens_decoder"] = {new_ids[int(index)]: token for index, token in added}
            file.write_text(json.dumps(settings), encoding="utf-8")
            smaller = type(self.tokenizer).from_pretrained(folder)
        wanted = {token: new_ids[index] for token, index in self.tokenizer.get_vocab().items() if index in new_ids}
        if smaller.get_vocab() != wanted:
            raise InputError(f"a {type(smaller).__name__} numbers some of its tokens itself")
        smaller.name_or_path = self.tokenizer.name_or_path
        if hasattr(smaller, "english_spelling_normalizer"):  # Whisper's, which save_pretrained leaves out
            smaller.english_spelling_normalizer = self.tokenizer.english_spelling_normalizer
        remember_batching(smaller)
        return smaller

    def _cut_definition(self, new_ids: Mapping[int, int]) -> dict[str, Any]:
        definition, model = dict(self._definition), dict(self._model)
        if model["type"] == "Unigram":
            model["vocab"] = [piece for index, piece in enumerate(model["vocab"]) if index in new_ids]
            model["unk_id"] = new_ids.get(model["unk_id"])
        else:
            model["vocab"] = {token: new_ids[index] for token, index in model["vocab"].items() if index in new_ids}
        if "merges" in model:
            staying = model["vocab"].keys()
            model["merges"] = [pair for pair in self._ranks if staying >= {*pair, self._merged(*pair)}]
        added = [token | {"id": new_ids[token["id"]]} for token in definition["added_tokens"]]
        templates = {key: _renumbered(definition.get(key), new_ids) for key in ("post_processor", "padding")}
        return definition | templates | {"model": model, "added_tokens": added}


def _renumbered(value: Any, new_ids: Mapping[int, int], key: str = "") -> Any:
    """A post-processor or the padding, which name tokens by their ids too."""
    if isinstance(value, dict):
        return {name: _renumbered(each, new_ids, name) for name, each in value.items()}
    if isinstance(value, list):
        return [_renumbered(each, new_ids, key) for each in value]
    return new_ids[value] if type(value) is int and key in ("ids", "sep", "cls", "pad_id") else value
