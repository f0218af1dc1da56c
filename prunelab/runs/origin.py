"""The first, dense model behind a run, however many runs lie between them."""

from pathlib import Path
from typing import Any, cast

from prunelab.export.formats import PATHS
from prunelab.export.loading import export_in
from prunelab.export.manifest import read_manifest
from prunelab.runs.migrations import first_model_of, version_of
from prunelab.runs.result import DEFAULTS_VERSION, Origin, RunResult


def inherited_origin(network: str) -> Origin | None:
    """None unless `network` is a run or an export whose model has been pruned, shrunk or quantised."""
    path = Path(network).expanduser()
    run = path.parent if path.name in PATHS.values() else path
    if not (run / "result.json").is_file():
        origin = (read_manifest(Path(export_in(network))) or {}).get("origin")
        return cast(Origin, origin | {"inherited": True}) if origin and "parameters" in origin else None
    result = RunResult.read(run / "result.json")
    found: Any = result.origin
    if version_of(result) < DEFAULTS_VERSION:
        parent = result.identity["model.network"]
        is_other = Path(parent).exists() and not Path(parent).resolve().is_relative_to(run.resolve())
        found = (inherited_origin(parent) if is_other else None) or first_model_of(result)
    return found and found | {"inherited": True}


def for_export(origin: Origin) -> dict[str, Any]:
    """Without the user's paths."""
    is_hub = origin.get("network") == origin["name"] and "/" in origin["name"]
    return {key: value for key, value in origin.items() if key != "inherited" and (key != "network" or is_hub)}
