"""The files that lie beside a model's weights: its tokenizer, processors, pooling, code, card and licence."""

import glob
import json
import re
import shutil
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath

import yaml
from huggingface_hub import list_repo_files, snapshot_download
from transformers import GenerationConfig

from prunelab.core.errors import InputError, first_line, some
from prunelab.core.files import input_files
from prunelab.core.notes import note
from prunelab.core.progress import say
from prunelab.core.secrets import redacted
from prunelab.export.manifest import MANIFEST
from prunelab.export.source import Source
from prunelab.models.pretrained import read_config

_FOLDERS = ("[0-9]_[A-Z]*", "*tokenizer*", "*processor*", "*chat_templates")  # the first are sentence-transformers'
_TOKENIZER = (
    *("tokenizer*.json", "tokenizer.model*", "*_tokens*.json", "*chat_template*"),
    *("vocab*.json", "vocab.txt", "vocab.bpe", "merges.txt", "*.model", "*.spm"),
    *("tekken*.json", "*.tiktoken", "unigram.json"),
)
_DENSE_WEIGHTS = re.compile(
    r"(model|weights|consolidated|packed|checkpoint|^ema).*\.(safetensors|bin|pth?|h5|msgpack|ot|npz)(\.index.*\.json)?$"
    r"|\.(gguf|onnx|onnx_data|tflite|ckpt|nemo|mlmodel)$"
)
_TRAINING_STATE = re.compile(r"^(optimizer|scheduler|scaler|rng_state|training_args|trainer_state|events\.out)")
# A local folder may also hold the user's data and notes, so only these are taken from it.
_USUAL = (
    *("*config*.json", "config.y*ml", "modules.json", "params.json", "normalizer.json", "*.jinja"),
    *("readme*", "licen[cs]e*", "copying*", "notice*", "*use_policy*", "citation*", "code_of_conduct*", "security.md"),
    *("*.safetensors", "*_linear.pt"),
)


def copy_companions(source: Source, export: Path, with_tokenizer: bool) -> None:
    """What the export has written itself stays, unless the source's file says the same."""
    if not source.is_local:
        _download(source)
    is_public, strangers = source.folder.parent.parent.name.startswith("models--"), []
    has_code = bool(getattr(source.model.config, "auto_map", None))
    for file in input_files(source.folder):
        name = file.relative_to(source.folder).as_posix()
        is_tokenizer = any(fnmatch(name, pattern) for pattern in _TOKENIZER)
        is_outdated = name == "params.json" and source.is_reshaped  # the sizes, for Meta's and Mistral's own code
        if not _is_companion(name) or is_outdated or (is_tokenizer and not with_tokenizer):
            continue
        is_usual = is_tokenizer or "/" in name or any(fnmatch(name.lower(), pattern) for pattern in _USUAL)
        if not (is_public or (is_usual and not _holds_secret(file)) or (has_code and file.suffix == ".py")):
            strangers.append(name)
        elif not (export / name).exists() or _says_the_same(name, source.folder, export):
            (export / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, export / name)
    if strangers:
        say(f"The model's folder also has {some(strangers, 3)}, which may be your own, and stayed out of the export.")
    if source.is_reshaped:
        _resize_pooling(export, source.model.config.get_text_config())


def _is_companion(name: str) -> bool:
    first, *rest = PurePosixPath(name).parts
    if rest:
        return any(fnmatch(first, pattern) for pattern in _FOLDERS)
    is_other = any(pattern.search(name.lower()) for pattern in (_DENSE_WEIGHTS, _TRAINING_STATE))
    return not (is_other or name == MANIFEST or name.startswith("."))


def _holds_secret(file: Path) -> bool:
    """As a training script's own config may."""
    if "config" not in file.name or file.name in ("config.json", "tokenizer_config.json"):
        return False
    try:
        settings = (json.loads if file.suffix == ".json" else yaml.safe_load)(file.read_bytes())
    except (ValueError, yaml.YAMLError):
        return False
    return bool(redacted(settings) != settings)


def _download(source: Source) -> None:
    """Of the commit that was loaded, even if the hub's branch has moved since."""
    name, commit = source.model.name_or_path, source.folder.name
    try:
        wanted = [file for file in list_repo_files(name, revision=commit) if _is_companion(file)]
        missing = [glob.escape(file) for file in wanted if not (source.folder / file).exists()]
        if missing:
            snapshot_download(name, revision=commit, allow_patterns=missing)
    except Exception as error:  # the hub's client, the network and offline mode each have their own
        note(f"The export has only those of {name}'s files that are in the cache: {first_line(error):.200}")


def _says_the_same(name: str, source: Path, export: Path) -> bool:
    """transformers rewrites a config that nothing has changed, in a form that its older versions may misread."""
    try:
        if name == "generation_config.json":
            first, second = (GenerationConfig.from_pretrained(folder).to_dict() for folder in (source, export))
        elif name == "config.json":
            first, second = (read_config(str(folder), None)[1].to_dict() for folder in (source, export))
        else:
            return False
    except (InputError, OSError, ValueError):
        return False
    incidental = dict.fromkeys(("_name_or_path", "transformers_version", "_from_model_config"))
    return first | incidental == second | incidental


def _resize_pooling(export: Path, config: object) -> None:
    for file in export.glob("*_Pooling/config.json"):
        pooling = json.loads(file.read_bytes())
        width = getattr(config, "hidden_size", None)
        stale = [key for key in pooling if key.endswith("embedding_dimension") and pooling[key] != width]
        if width and stale:
            file.write_text(json.dumps(pooling | dict.fromkeys(stale, width), indent=2), encoding="utf-8")
