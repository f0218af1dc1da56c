"""The first, dense model behind a run, and the stages since, however many runs lie between them."""

from pathlib import Path
from typing import Any, cast

from prunelab.core.errors import InputError
from prunelab.export.formats import PATHS
from prunelab.export.loading import export_in
from prunelab.export.manifest import read_manifest
from prunelab.models.pretrained import revision_of
from prunelab.runs.inputs import model_files
from prunelab.runs.migrations import origin_of
from prunelab.runs.result import Origin, RunResult


def inherited_origin(network: str) -> Origin | None:
    """None unless `network` is a run or an export whose model has been pruned, shrunk or quantised."""
    run = run_of(network)
    if run is None:
        origin = _manifest(network).get("origin")
    else:
        origin = origin_of(RunResult.read(run / "result.json"), run, inherited_origin)
    return cast(Origin, origin | {"inherited": True}) if origin and "parameters" in origin else None


def find_first_model(origin: Origin) -> tuple[str, str | None]:
    """Its name, and the commit of a hub model. Raises InputError if it is gone or has changed."""
    name, revision = origin.get("network"), origin.get("revision")
    if name is None or revision is None:
        raise InputError(f"the place of {origin['name']} isn't recorded.")
    is_local = revision.startswith("sha256:")
    if is_local and revision_of(export_in(name), None) != revision:
        raise InputError(f"{name} is gone, or has changed.")
    if origin.get("files") and model_files(Path(export_in(name))) != origin["files"]:
        raise InputError(f"the config or the tokenizer of {name} has changed.")
    return name, None if is_local else revision


def inherited_stages(network: str) -> list[dict[str, Any]]:
    """Those that made a run's model or an export."""
    lineage, run = _manifest(network).get("lineage"), run_of(network)
    if lineage is not None or run is None:
        return lineage or []
    result = RunResult.read(run / "result.json")  # of a run whose export has no lineage
    parent = result.identity["model.network"]
    has_parent = Path(parent).exists() and not Path(parent).resolve().is_relative_to(run.resolve())
    return (inherited_stages(parent) if has_parent else []) + result.lineage


def for_export(origin: Origin) -> dict[str, Any]:
    """Without the user's paths."""
    is_hub = origin.get("network") == origin["name"] and "/" in origin["name"]
    return {key: value for key, value in origin.items() if key != "inherited" and (key != "network" or is_hub)}


def run_of(network: str) -> Path | None:
    """The run that a name is, or is an export of."""
    path = Path(network).expanduser()
    places = [path, path.parent] if path.name in PATHS.values() else [path]
    return next((run for run in places if (run / "result.json").is_file()), None)


def _manifest(network: str) -> dict[str, Any]:
    return read_manifest(Path(export_in(network))) or {}
