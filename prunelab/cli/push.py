"""prunelab push: upload a finished run's exports to the Hugging Face hub."""

import argparse
import json
import os
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from prunelab.compat.torch import tree_leaves
from prunelab.core.errors import ExportError, InputError, first_line, some
from prunelab.core.files import files_in
from prunelab.core.progress import say
from prunelab.export.additions import without_text
from prunelab.export.card import BASE_CARD, CARD, card_text, licence_files
from prunelab.export.checksums import is_damaged
from prunelab.export.formats import PATHS
from prunelab.export.loading import EXPORT_FOLDER, export_in
from prunelab.export.manifest import MANIFEST, read_manifest
from prunelab.export.source import public_name
from prunelab.runs.card_figures import card_figures
from prunelab.runs.folder import RunFolder

# What a loader would take for a part of the new model.
_MODEL_FILES = (
    *(".safetensors", ".bin", ".gguf", ".onnx", ".onnx_data", ".h5", ".msgpack"),
    *(".json", ".jinja", ".model", ".spm", ".tiktoken", "vocab.txt", "merges.txt", BASE_CARD),
)


def run(command: str, description: str, args: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(f"prunelab {command}", description=description)
    parser.add_argument("run", type=Path, help="the run's folder")
    parser.add_argument("name", help="of the repository, such as my-team/my-model")
    parser.add_argument("--public", action="store_true", help="let anyone download it; by default it is private")
    parser.add_argument("--formats", nargs="+", choices=list(PATHS), help="by default, all that it has but imatrix")
    parser.add_argument("--overwrite", action="store_true", help="replace the model that the repository has")
    options = parser.parse_args(args)
    try:
        validate_repo_id(options.name)
    except HFValidationError as error:
        raise InputError(f"{options.name} can't be a repository's name. Write it as my-team/my-model.") from error
    files = _files(RunFolder(options.run), options.formats)
    if get_token() is None:
        raise InputError("You aren't logged in to the hub. Run `hf auth login`, or set HF_TOKEN.")
    try:
        print(_upload(files, options.name, options.public, options.overwrite))
    except (InputError, ExportError):
        raise
    except Exception as error:  # the hub's client, the network and offline mode each have their own
        raise ExportError(f"The upload to {options.name} failed: {first_line(error, 3)}") from error


def _files(folder: RunFolder, formats: list[str] | None) -> dict[str, Path | bytes]:
    """By their paths in the repository. Only what the run wrote goes up."""
    result = folder.result
    if result.complete:
        export_in(str(folder.path))  # which says so if it kept no weights
    if not result.complete or result.export is None:
        raise InputError(f"{folder.path} isn't a finished run. Name the output_dir of a `prunelab fit` that has ended.")
    files: dict[str, Path | bytes] = {}
    for name in formats or [name for name in result.export["bytes"] if name != "imatrix"]:
        path = folder.path / PATHS[name]
        if name not in result.export["bytes"] or not path.exists():
            raise InputError(f"{folder.path} has no {name} export. Add it with `prunelab export`, or leave it out.")
        if is_damaged(path, name, result.export):
            raise InputError(f"{path} has changed since it was written. The run's own `prunelab fit` writes it again.")
        present = [file.relative_to(folder.path).as_posix() for file in files_in(path)]
        written = result.export.get("sha256", {}).get(name, present)
        strangers = [each for each in present if each not in written]
        if strangers:
            say(f"The run didn't write {some(strangers, 3)}, which won't be uploaded.")
        files |= {each.removeprefix(f"{EXPORT_FOLDER}/"): folder.path / each for each in written}
    for name, file in files.items():
        if PurePosixPath(name).name == MANIFEST and isinstance(file, Path):
            files[name] = _public_manifest(file)
    terms = [*licence_files(folder.export), *folder.export.glob(BASE_CARD)]  # which go with every format
    own_files = result.export.get("sha256", {}).get("safetensors")
    files |= {file.name: file for file in terms if own_files is None or f"{EXPORT_FOLDER}/{file.name}" in own_files}
    card = folder.export / CARD
    if (read_manifest(folder.export) or {}).get("has_card") and card.exists():
        return files | {name: card for name in (CARD, *files) if PurePosixPath(name).name == CARD}  # as it was edited
    base = public_name(str(result.identity["model.network"]))  # of an export that has only the base model's card
    own = card_text(folder.export, base, card_figures(result)).encode()
    return files | {CARD: own} | ({BASE_CARD: card} if card.exists() else {})


def _public_manifest(file: Path) -> Path | bytes:
    """The arguments of a network's class may name the user's files, which are of no use to others either."""
    stored = json.loads(file.read_bytes())
    manifest = stored | ({"additions": without_text(stored["additions"])} if stored.get("additions") else {})
    texts = [value for value in tree_leaves(manifest.get("network")) if isinstance(value, str)]
    if not all(public_name(text) == text for text in texts if "/" in text):
        say(f"The network's arguments name your files, so {MANIFEST} omits them. Others must pass `network` to load.")
        manifest["network"] = None
    return file if manifest == stored else json.dumps(manifest, indent=2).encode()


def _upload(files: dict[str, Path | bytes], name: str, is_public: bool, overwrites: bool) -> str:
    hub = HfApi(os.environ.get("HF_ENDPOINT"))
    url = hub.create_repo(name, private=not is_public, exist_ok=True)
    repository = hub.model_info(url.repo_id)
    if not repository.private and not is_public:
        raise InputError(f"{url.repo_id} is there already, and is public. Add --public, or choose another name.")
    there = [each.rfilename for each in repository.siblings or () if not PurePosixPath(each.rfilename).match(".git*")]
    if there and not overwrites:
        raise InputError(f"{url.repo_id} has {some(there, 3)} already. Add --overwrite, or choose another name.")
    stale = [CommitOperationDelete(each) for each in there if each.endswith(_MODEL_FILES) and each not in files]
    added = [CommitOperationAdd(path, content) for path, content in files.items()]
    hub.create_commit(url.repo_id, [*stale, *added], commit_message="Add a model made with prunelab")
    if is_public and repository.private:
        hub.update_repo_settings(url.repo_id, private=False)
    return f"Uploaded {len(files)} files to {url}, which is {'public' if is_public else 'private'}."
