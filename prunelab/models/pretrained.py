"""Open Hugging Face models and tokenizers, from the hub or a folder."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file, has_file

from prunelab.compat.transformers import loaded_revision, optional_file, remember_batching, remember_revision
from prunelab.core.errors import InputError, first_line, required
from prunelab.core.files import digest, is_out_of_space
from prunelab.core.paging import Spill, mapped_tensors, spilling
from prunelab.models.timm import build_narrowed, drop_repeated_classes, is_narrowed, is_timm, timm_class

# On a GPU, transformers would download kernels and swap them in for whole layers, which hooks can't see into.
_NO_HUB_KERNELS: dict[str, Any] = {"use_kernels": False}
OWN_TOKENIZER = "_cut_tokenizer"  # on a network whose vocabulary `prune` has cut
GGUF_CONFIG_KEY = "prunelab.config"  # config.json, inside a GGUF file
DRAFT_LAYER_KEYS = ("mtp_num_hidden_layers", "num_nextn_predict_layers", "num_mtp_layers", "mtp_num_layers")
_trusted = ContextVar("trusted", default=False)
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "vocab.txt")


@contextmanager
def trusting(trusted: bool) -> Iterator[None]:
    """Meanwhile, if `trusted`, a model that comes with code of its own may run it."""
    token = _trusted.set(trusted or _trusted.get())
    try:
        yield
    finally:
        _trusted.reset(token)


def trusts_code() -> bool:
    return _trusted.get()


def read_config(name: str, revision: str | None) -> tuple[Any, Any]:
    """The class that a model was saved as, and its config."""
    if (name.startswith((".", "/", "~")) or Path(name).parent.parts[1:]) and not Path(name).is_dir():
        raise InputError(f"model.network is {name}, but there is no such folder.")
    if Path(name).exists() and not (Path(name) / "config.json").is_file():
        raise InputError(f"model.network is {name}, which isn't a folder with a config.json. Name a model's folder.")
    try:
        config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=_trusted.get())
    except ImportError as error:
        if "timm" in str(error):
            required("timm", f"The model {name}", "timm")
        raise
    except (OSError, ValueError) as error:
        if "trust_remote_code" in str(error):
            raise InputError(
                f"model.network is {name}, which comes with code of its own, which can do anything on this machine. "
                "If you trust it, set model.trust_remote_code to true, or pass trust_remote_code=True to load."
            ) from error
        raise InputError(f"model.network is {name}, which can't be loaded: {first_line(error, 2)}") from error
    if getattr(config, "quantization_config", None):
        raise InputError(
            f"model.network is {name}, which is quantised, and pruning needs plain float weights. Name the model that "
            "it was made from, and quantise afterwards, as export.gguf_type does."
        )
    if is_timm(config):
        required("timm", f"The model {name}", "timm")
        drop_repeated_classes(config)
        return timm_class(config), config
    saved_as = (config.architectures or [""])[0]
    if saved_as.endswith("ForMaskedLM") and has_pooling(name, revision):  # its head wasn't saved
        return transformers.MODEL_MAPPING[type(config)], config
    for auto_class, reference in (getattr(config, "auto_map", None) or {}).items() if _trusted.get() else ():
        if str(reference).endswith(f".{saved_as}"):
            own_class: Any = get_class_from_dynamic_module(reference, name, revision=revision)
            own_class.register_for_auto_class(auto_class)  # so that the export gets the code too
            return own_class, config
    return getattr(transformers, saved_as, AutoModelForCausalLM), config


def load_pretrained(
    name: str,
    dtype: torch.dtype | None = None,
    revision: str | None = None,
    weights: dict[str, torch.Tensor] | None = None,
    paged: bool = False,
) -> PreTrainedModel:
    """Load the class it was saved as, in its stored dtype unless given another. `weights` replace its own.

    If `paged`, the weights stay in files, and may be read but not written to until `spill_weights` has copied them.
    """
    model_class, config = read_config(name, revision)
    if is_narrowed(config):
        stored = weights or {
            key: each for file in weight_files(name, revision) for key, each in load_file(file).items()
        }
        network = build_narrowed(config, stored, dtype)
        network.name_or_path = name
        return network
    options: dict[str, Any] = {"revision": revision, "trust_remote_code": _trusted.get(), **_NO_HUB_KERNELS}
    try:
        weights = _paged_weights(name, revision, dtype or config.dtype) if paged and weights is None else weights
        options |= {} if weights is None else {"config": config, "state_dict": weights}
        options |= {"config": config} if is_timm(config) else {}
        source = name if weights is None else None
        with spilling(paged):
            network, info = model_class.from_pretrained(
                source, dtype=dtype or "auto", output_loading_info=True, **options
            )
    except UnpicklingError as error:
        raise InputError(
            f"model.network is {name}, whose weights file holds code, which prunelab won't run."
        ) from error
    except InputError:
        raise
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        if "ignore_mismatched_sizes" in str(error):
            raise InputError(
                f"model.network is {name}, whose weights have other shapes than its config says."
            ) from error
        if is_out_of_space(error) or isinstance(error, RuntimeError):
            raise
        raise InputError(f"model.network is {name}, which can't be loaded: {first_line(error, 2)}") from error
    remember_revision(network.config, revision)
    if weights is not None:
        network.name_or_path = name
        if stored_file(name, "generation_config.json", revision):
            network.generation_config = GenerationConfig.from_pretrained(name, revision=revision or "main")
    missing = sorted(info["missing_keys"])
    if missing:
        raise InputError(
            f"model.network is {name}, which has no weights for {missing[0]} ({len(missing)} missing in all), "
            "so those would be random. Name a complete model."
        )

    return network


def weight_files(name: str, revision: str | None) -> list[Path]:
    """A model's safetensors shards, downloaded if need be. Empty if it is stored in another way."""
    single = stored_file(name, SAFE_WEIGHTS_NAME, revision)
    if single:
        return [single]
    index = stored_file(name, SAFE_WEIGHTS_INDEX_NAME, revision)
    shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values())) if index else []
    return [Path(cached_file(name, shard, revision=revision) or shard) for shard in shards]


def has_safetensors(name: str, revision: str | None) -> bool:
    """Found without downloading them."""
    if Path(name).exists():
        return any(Path(name).glob("*.safetensors"))
    try:
        return any(has_file(name, file, revision) for file in (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME))
    except OSError as error:
        raise InputError(f"model.network is {name}, which can't be looked up: {first_line(error, 2)}") from error


def setting_of(model: Any, key: str, default: int) -> int:
    """From the config of its text model, if it has one."""
    config: Any = getattr(model, "config", None)
    return getattr(config.get_text_config() if hasattr(config, "get_text_config") else config, key, None) or default


def has_draft_head(network: object) -> bool:
    """For speculative decoding. transformers doesn't load it, so only the config tells."""
    configs = (network.config, network.config.get_text_config()) if isinstance(network, PreTrainedModel) else ()
    return any(getattr(config, key, None) for config in configs for key in DRAFT_LAYER_KEYS)


def is_bare(network: object) -> bool:
    """Whether it is a Hugging Face model with no head."""
    return isinstance(network, PreTrainedModel) and network.base_model is network


def embeds_sentences(network: object) -> bool:
    """Whether it was loaded from a sentence-transformers model, which pools its hidden states."""
    if not isinstance(network, PreTrainedModel) or not network.name_or_path:
        return False
    try:
        return stored_file(network.name_or_path, "modules.json", loaded_revision(network.config)) is not None
    except (OSError, ValueError):  # a folder that is gone
        return False


def has_pooling(name: str, revision: str | None) -> bool:
    """Whether a model has sentence-transformers' module that makes one vector of its token states."""
    try:
        modules = stored_file(name, "modules.json", revision)
        return modules is not None and any(
            each["type"].endswith(".Pooling") for each in json.loads(modules.read_bytes())
        )
    except (OSError, ValueError, LookupError):  # a folder that is gone, or another library's file
        return False


def stored_file(name: str, file: str, revision: str | None) -> Path | None:
    if Path(name).is_dir():
        return Path(name, file) if Path(name, file).is_file() else None
    found = optional_file(name, file, revision)
    return Path(found) if found else None


def _paged_weights(name: str, revision: str | None, dtype: torch.dtype | None) -> dict[str, torch.Tensor]:
    """Already in the dtype that they are loaded in, or transformers would convert them all into memory."""
    files = weight_files(name, revision)
    if not files:
        raise InputError(
            f"model.offload is disk, which reads safetensors files, and {name} has none. "
            "Load it once, and call its save_pretrained."
        )
    spill, stored = Spill(), {key: tensor for file in files for key, tensor in mapped_tensors(file).items()}
    return stored | {
        key: spill(tensor, dtype)
        for key, tensor in stored.items()
        if tensor.is_floating_point() and tensor.ndim > 1 and dtype not in (None, tensor.dtype)
    }


def is_gguf(path: Path) -> bool:
    return path.suffix.lower() == ".gguf" and path.is_file()


def gguf_model_reader(file: Path) -> Any:
    """Raises ValueError unless the file holds a whole model."""
    reader = required("gguf", str(file), "gguf").GGUFReader(file)
    kind, parts = (reader.get_field(key) and reader.fields[key].contents() for key in ("general.type", "split.count"))
    if kind not in (None, "model"):
        raise ValueError(f"it holds no model, but an {kind}")
    if parts and parts > 1:
        raise ValueError(f"it is one of {parts} parts. Join them with `llama-gguf-split --merge`")
    return reader


def load_gguf(file: Path) -> PreTrainedModel:
    """With its weights in float32 again."""
    try:
        reader = gguf_model_reader(file)
        if any(tensor.name.startswith(("rope_freqs", "rope_factors")) for tensor in reader.tensors):
            raise ValueError("transformers would drop its rotary scaling. Use the safetensors export")
        stored = AutoModelForCausalLM.from_pretrained(
            file.parent,
            gguf_file=file.name,
            config=_gguf_config(file, reader),
            dtype=torch.float32,
            quantization_config=transformers.GgufConfig(dequantize=True),
            **_NO_HUB_KERNELS,
        )
    except (OSError, ValueError, IndexError, RuntimeError) as error:
        raise InputError(f"{file} can't be loaded: {first_line(error)}") from error
    vars(stored.config).pop("quantization_config", None)  # marked as quantised, it would refuse to train or be saved
    network = type(stored).from_pretrained(
        None, config=stored.config, state_dict=stored.state_dict(), **_NO_HUB_KERNELS
    )
    network.name_or_path = network.config.name_or_path = ""  # not the folder that the file happens to be in
    return network


def _gguf_config(file: Path, reader: Any) -> PreTrainedConfig:
    """transformers reads only some of a file's settings, and takes its own defaults for the rest."""
    if GGUF_CONFIG_KEY in reader.fields:
        settings = json.loads(reader.fields[GGUF_CONFIG_KEY].contents())
        if settings["model_type"] == "mistral":  # which GGUF stores as a Llama
            settings |= {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "sliding_window": None}
        return AutoConfig.for_model(**settings)
    config = AutoConfig.from_pretrained(file.parent, gguf_file=file.name)
    architecture = reader.fields["general.architecture"].contents()
    for key, setting in (("feed_forward_length", "n_inner"), ("attention.key_length", "head_dim")):
        field = reader.fields.get(f"{architecture}.{key}")
        if field is not None and (setting == "n_inner") == (architecture == "gpt2"):
            setattr(config, setting, field.contents())
    return config


def load_tokenizer(name: str, revision: str | None = None) -> Any | None:
    """The tokenizer stored under a name, or None."""
    # Asked for a folder without one, transformers would make up an empty tokenizer.
    if Path(name).is_dir() and not any((Path(name) / file).is_file() for file in _TOKENIZER_FILES):
        return None
    source, options = (Path(name).parent, {"gguf_file": Path(name).name}) if is_gguf(Path(name)) else (name, {})
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(
            source, **options, revision=revision, trust_remote_code=_trusted.get()
        )
    except (OSError, ValueError):
        return None
    remember_batching(tokenizer)
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) else None


def load_image_processor(name: str, revision: str | None = None) -> Any | None:
    try:
        return transformers.AutoImageProcessor.from_pretrained(
            name, revision=revision, trust_remote_code=_trusted.get()
        )
    except (OSError, ValueError):
        return None


def revision_of(name: str, revision: str | None) -> str | None:
    """The commit of a hub model, or a hash of the weights in a folder. None if the name opens nothing."""
    if is_gguf(Path(name)):
        return f"sha256:{digest([Path(name)])}"
    if Path(name).is_dir():
        weights = sorted(file for file in Path(name).iterdir() if file.suffix in (".safetensors", ".bin"))
        return f"sha256:{digest(weights)}"
    try:
        config = cached_file(name, "config.json", revision=revision)
    except (OSError, ValueError):
        return None
    return Path(config).parent.name if config else None
