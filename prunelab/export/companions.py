"""The files that a model's folder needs beside its weights, its config and its tokenizer."""

import shutil
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download, try_to_load_from_cache

from prunelab.compat.transformers import loaded_revision
from prunelab.core.errors import first_line
from prunelab.core.notes import note

_COMPANIONS = [
    *("*processor_config.json", "normalizer.json", "*_tokenizer/*", "audio_tokenizer_config.json"),
    *("chat_template.json", "LICENSE*", "LICENCE*", "NOTICE*", "USE_POLICY*"),
    *("modules.json", "*sentence_*.json", "[0-9]_*/*"),  # sentence-transformers
]
_TOKENIZER = ["tokenizer*", "special_tokens_map.json", "vocab.*", "merges.txt", "*piece*.model", "chat_template.jinja"]


def copy_companions(network: Any, folder: Path) -> None:
    """From where a Hugging Face model was loaded. What the export has written itself stays."""
    patterns = _COMPANIONS + _TOKENIZER * (not (folder / "tokenizer_config.json").exists())
    if not (name := network.name_or_path) or (source := _source(network, name, patterns)) is None:
        return
    for file in (file for pattern in patterns for file in source.glob(pattern) if file.is_file()):
        if not (copy := folder / file.relative_to(source)).exists():
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, copy)


def _source(network: Any, name: str, patterns: list[str]) -> Path | None:
    if Path(name).is_dir():
        return Path(name)
    if network.main_input_name == "input_ids" and not network.config.sub_configs:
        return None  # it reads only text
    try:
        # The cache has the commit that was loaded, even if the hub's branch has moved since.
        config = try_to_load_from_cache(name, "config.json", revision=loaded_revision(network.config))
        if isinstance(config, str):
            return Path(snapshot_download(name, revision=Path(config).parent.name, allow_patterns=patterns))
        reason = "it is neither a folder nor in the hub's cache"
    except (OSError, ValueError) as error:
        reason = first_line(error)
    note(f"The export may lack the processor's files, which can't be copied from {name}: {reason}")
    return None
