"""The defaults that runs and sweeps of earlier releases began with, and which they keep when they go on."""

import re
from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any

import torch

from prunelab.data.chat import ChatData
from prunelab.data.protocol import RunProtocol
from prunelab.data.seq2seq import Seq2SeqData
from prunelab.data.text_classification import TextClassificationData
from prunelab.data.token_classification import TokenClassificationData
from prunelab.export.source import public_name
from prunelab.runs.result import DEFAULTS_VERSION, Origin, RunResult

EARLIER_VERSIONS = (2, 1)
DEFAULTS_VARIABLE = "PRUNELAB_DEFAULTS"  # by which a sweep tells its runs which version it began with
_SEQUENCE_LENGTHS = {TextClassificationData: 128, ChatData: 512, Seq2SeqData: 256, TokenClassificationData: 256}


def version_of(result: RunResult) -> int:
    return result.defaults_version or 1


def earlier_defaults(version: int, settings: Mapping[str, Any]) -> dict[str, Any]:
    """By their keys in the config. The identities of that version's runs leave these values out."""
    if version == DEFAULTS_VERSION:
        return {}
    defaults: dict[str, Any] = {"pruning.method": {"class_path": "prunelab.Magnitude"}}
    if settings["schedule"] is not None:
        defaults["schedule.frequency"] = 100
    data = settings["data"]
    for kind, length in _SEQUENCE_LENGTHS.items():
        if issubclass(resolve_name(data["class_path"]), kind) and "sequence_length" in data.get("init_args", {}):
            defaults["data.init_args.sequence_length"] = length
    if version == 1:
        defaults["model.learning_rate"] = 1e-4  # whatever the fine-tuning method
    return defaults


def guessed_encoding(result: RunResult) -> str | None:
    """Earlier releases guessed it, and said so in a note."""
    found = (re.search(r"isn't UTF-8, so it was read as ([\w-]+)", message) for message in result.notes)
    return next((match[1] for match in found if match), None)


def protocol_to_follow(version: int, recorded: RunProtocol) -> RunProtocol:
    """What a run has recorded, with what that version did and didn't record."""
    if version == DEFAULTS_VERSION:
        return recorded
    implied = RunProtocol(data_version=1)
    if recorded or version == 1:
        implied["bos"] = False
    return implied | recorded


def first_model_of(result: RunResult) -> Origin | None:
    """The `origin` that a finished run of an earlier release would have recorded, had it no parent."""
    if not result.export or not (result.sparsity.get("target") or "pruning.quantize" in result.identity):
        return None
    itemsize = getattr(torch, result.export["dtype"]).itemsize
    return {
        "name": public_name(result.identity["model.network"]),
        "network": result.identity["model.network"],
        "revision": result.inputs.get("model.network"),
        "parameters": result.export["dense_bytes"] // itemsize,
    }
