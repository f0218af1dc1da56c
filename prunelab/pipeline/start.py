"""What a run's result says before any stage has run."""

from pathlib import Path
from typing import Any

from prunelab.compat.lightning import datamodule_of
from prunelab.core.errors import InputError
from prunelab.core.notes import note
from prunelab.data.contents import contents_of
from prunelab.export.source import public_name
from prunelab.models.batches import sample_count
from prunelab.pruning.shrinking.goal import parameter_count
from prunelab.runs.environment import describe_environment
from prunelab.runs.inputs import own_inputs
from prunelab.runs.origin import inherited_origin, inherited_stages
from prunelab.runs.result import Origin, RunResult
from prunelab.stages.context import Context
from prunelab.stages.cutting import Cutting
from prunelab.stages.stage_list import StageList
from prunelab.training.module import PrunableModule


def describe_origin(result: RunResult, config: dict[str, Any], stages: StageList, module: PrunableModule) -> None:
    """A run that only trains a dense model has no origin: its export is where later runs begin."""
    network = config["model"]["network"]
    if isinstance(network, str) and result.earlier_stages is None:
        result.earlier_stages = inherited_stages(network) or None
    if result.origin or not result.rules.records_origin:
        return
    result.origin = inherited_origin(network) if isinstance(network, str) else None
    if result.origin or stages.first_change == len(stages):
        return
    parameters = parameter_count(module.network)
    if not isinstance(network, str):
        result.origin = Origin(name=network["class_path"], parameters=parameters)
        return
    path = Path(network).expanduser()
    result.origin = Origin(
        name=public_name(network),
        network=str(path.absolute()) if path.exists() else network,
        revision=result.inputs.get("model.network"),
        files=result.inputs.get("model.network.files"),
        parameters=parameters,
    )


def describe_run(result: RunResult, config: dict[str, Any], module: PrunableModule) -> None:
    trainer = module.trainer
    contents, device = contents_of(datamodule_of(trainer)), trainer.strategy.root_device
    if contents:
        if trainer.max_steps != 0:
            contents.split("train")
        if result.protocol.get("streamed") not in (None, contents.protocol().get("streamed")):
            raise InputError(
                "The streamed data has changed since the run began. Choose another output_dir, or give the data "
                "set's earlier revision."
            )
        result.protocol |= contents.protocol() | {"data_hashes": contents.hashes()}
    else:  # its setup may have written a cache beside the data
        now = own_inputs({"data": config["data"]}, has_splits=False)
        result.inputs |= {key: value for key, value in now.items() if key in result.inputs and key.endswith("files")}
    result.protocol["model_revision"] = result.inputs.get("model.network")
    result.protocol["dtype"] = str(next(module.parameters()).dtype).removeprefix("torch.")
    result.environment = describe_environment(device)
    result.environment["seed"] = config["seed_everything"]
    result.environment["offload"] = module.store_on(device).offload
    result.environment["processes"] = trainer.world_size
    if device.type != "cpu":
        result.repeatable = False  # an accelerator's kernels add in no fixed order


def describe_calibration(result: RunResult, context: Context, stages: StageList) -> None:
    """The most samples that any stage takes. Removing channels by their norms only traces the network on one."""
    cuts = [stage for stage in stages if isinstance(stage, Cutting) and stage.kinds == ["channels"]]
    tracing = [stage for stage in cuts if stage.ranking == "weights" and not stage.refits]
    if all(stage.trains or stage in tracing for stage in stages):
        return
    for asked, batches in context.data.read.items():
        samples = sum(map(sample_count, batches))
        if asked and samples < asked:
            note(f"pruning.calibration_samples is {asked}, but the data has only {samples}")
        calibration = result.protocol.setdefault("calibration", {})
        calibration["samples"] = max(samples, calibration.get("samples", 0))
