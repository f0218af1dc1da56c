"""The token ids that a model's configs name, and what becomes of them when the vocabulary is cut."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from prunelab.compat.torch import tree_leaves, tree_map

_NAMING = re.compile(r"_token_(ids?|index)$|^(bos|eos|pad|unk|mask)_(index|id)$|^(lang|task)_to_id$")
_BAD_WORDS = "bad_words_ids"
_BANNING = ("suppress_tokens", "begin_suppress_tokens", _BAD_WORDS)
_FORCING = "forced_decoder_ids"  # pairs of a position and an id
_BIASING = "sequence_bias"  # pairs of some ids and a number


def configs_of(model: Any) -> Iterator[Any]:
    """Its own, the ones inside that, and the one for generating."""
    for config in (model.config, getattr(model, "generation_config", None)):
        yield from _with_inner(config) if config is not None else ()


def _with_inner(config: Any) -> Iterator[Any]:
    yield config
    for name in getattr(config, "sub_configs", ()):
        if getattr(config, name, None) is not None and name != "vision_config":
            yield from _with_inner(getattr(config, name))


def ids_in(config: Any) -> set[int]:
    """Those that must stay, as the config gives them a role."""
    named = [value for key, value in vars(config).items() if _NAMING.search(key)]
    forced = [token for _, token in vars(config).get(_FORCING) or ()]
    return {each for each in tree_leaves([named, forced]) if type(each) is int and each >= 0}


def phrases_in(config: Any) -> set[int]:
    """The tokens of the words that it bans or biases. Without them, a word would be spelled out, and get past."""
    biases = vars(config).get(_BIASING) or ()
    biased = biases if isinstance(biases, dict) else [ids for ids, _ in biases]
    return {token for phrase in (*(vars(config).get(_BAD_WORDS) or ()), *biased) for token in phrase}


def renumbered(config: Any, new_ids: Mapping[int, int]) -> dict[str, Any]:
    """The changes to a config. A ban or a bias on a token that is gone is dropped."""

    def new(value: Any) -> Any:
        return new_ids.get(value, value) if type(value) is int else value

    changes = {}
    for key, value in vars(config).items():
        if _NAMING.search(key):
            changes[key] = tree_map(new, value)
        elif key in _BANNING and value:
            changes[key] = tree_map(new, [each for each in value if new_ids.keys() >= set(tree_leaves(each))]) or None
        elif key == _BIASING and value:
            pairs = value.items() if isinstance(value, dict) else value
            changes[key] = [[list(map(new, ids)), bias] for ids, bias in pairs if new_ids.keys() >= set(ids)] or None
        elif key == _FORCING and value:
            changes[key] = [[position, new(token)] for position, token in value]
    return {key: value for key, value in changes.items() if value != vars(config)[key]}
