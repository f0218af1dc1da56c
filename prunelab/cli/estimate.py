"""prunelab estimate, and the same check at the start of fit."""

import logging
import shutil
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import ModelParallelStrategy
from rich.filesize import decimal

from prunelab.callbacks.budget import BudgetCallback, workload_of
from prunelab.cli.assembly import assemble
from prunelab.cli.parser import PrunelabCLI
from prunelab.cli.summary import print_table
from prunelab.compat.lightning import find_callback
from prunelab.core.errors import InputError
from prunelab.core.files import cache_folder, nearest_folder, size_of
from prunelab.core.notes import unreported
from prunelab.core.progress import say
from prunelab.data.contents import check_context, contents_of
from prunelab.export.loading import export_in
from prunelab.export.meta_network import meta_network, stored_dtype
from prunelab.finetune.qlora import QLoRA
from prunelab.models.batches import first_tensor
from prunelab.models.pretrained import has_safetensors, trusting
from prunelab.models.store import Offload
from prunelab.pipeline.run import Run
from prunelab.runs.folder import RunFolder
from prunelab.stages.cutting import Cutting
from prunelab.stages.prune import Prune
from prunelab.training.budget import sensors
from prunelab.training.budget.estimate import Step, Workload
from prunelab.training.budget.footprint import Estimate
from prunelab.training.budget.workload import typical_batch, wanted_step
from prunelab.training.module import PrunableModule

_CPU = torch.device("cpu")
_CLEARLY = 1.25  # the estimate is good to about a fifth
_LOADING = 1.5  # times the weights, as 16-bit ones are widened
_LOADED_LATER = 150_000_000  # the tokenizer, kernels and loggers


def run(command: str, description: str, args: Sequence[str]) -> None:
    cli = PrunelabCLI(command, description, args)
    with torch.device("meta") if not isinstance(cli.settings["model"]["network"], str) else nullcontext():
        model = cli.build("model")
    _excuse_missing_text(cli)
    run = assemble(cli, RunFolder(Path(cli.output_dir)), model)
    with trusting(model["trust_remote_code"]):
        trainings = _describe(run, model)
    rows, estimates = [], []
    for trainer, workload, step in trainings:
        budget = find_callback(trainer, BudgetCallback)
        step = budget.plan(workload, step) if budget else step
        rows += [("Budget's plan", _describe_step(step))] if budget and step else []
        estimates.append(workload.estimate(step))
    largest = max(range(len(estimates)), key=lambda place: estimates[place].training)
    trainer, workload, _ = trainings[largest]
    estimate = _offloaded(run, estimates[largest], model)
    remark = " (before shrinking)" if any(isinstance(stage, Cutting) for stage in run.stages) else ""
    titles = [f"Train {number}" for number in range(1, len(estimates) + 1)] if estimates[1:] else ["training"]
    sizes = {
        "Weights": estimate.weights,
        "Masks": estimate.masks,
        "Dense copy": estimate.teacher,
        "Gradients": estimate.gradients,
        "Optimizer": estimate.optimizer,
        "Activations": estimate.activations,
        "Calibration": estimate.most.working + estimate.most.stored,
        "Copy to try shrinking on": estimate.most.trial_copy,
        "Importance moments": estimate.most.importance,
        "Recorded outputs": estimate.most.recorded,
        "Python and libraries": estimate.process + estimate.slack,
        **{f"Peak in {title}": each.training * each.trains for title, each in zip(titles, estimates, strict=True)},
        **{f"Peak in {stage}": size for stage, size in estimate.stages.items()},
    }
    rows += [
        ("Parameters", f"{sum(weight.numel() for weight in workload.network.parameters()):,}{remark}"),
        ("Trainable", f"{workload.trainable_parameters * estimate.trains:,}{remark}"),
        ("Offload", estimate.offload),
        *((name, decimal(size)) for name, size in sizes.items() if size),
        ("Peak", f"{decimal(estimate.peak)} ({estimate.peak:,} bytes)"),
    ]
    needs = _needs(trainer, estimate)
    rows += [(f"Peak on the {device.type}", decimal(size)) for device, size in needs.items() if len(needs) > 1]
    disk = {"Disk, the run's folder": estimate.run_folder, "Disk, while it runs": estimate.scratch}
    rows += [(name, decimal(size)) for name, size in disk.items() if size]
    room = {device: _room(device) for device in needs}
    fits = all(needs[device] <= room[device] for device in needs)
    free = " and ".join(f"{decimal(size)} free on the {device.type}" for device, size in room.items())
    console = print_table([*rows, ("Fits here", f"{'yes' if fits else 'no'}, with {free}")])
    if not fits:
        console.print(_advice(estimate, model, run, trainer))
    shortage = _disk_shortage(run, estimate)
    if shortage:
        console.print(shortage)


def fitting_offload(run: Run, model: dict[str, Any], runs_here: bool = True) -> Offload:
    """Settle what model.offload is, and refuse a run that clearly can't fit even so, if it is for this machine."""
    if contents_of(run.data) is None or not isinstance(model["network"], str):
        return model["offload"]  # a module is in memory already, and a user's own data would have to be read twice
    with warnings.catch_warnings(action="ignore"), unreported():
        trainings = _describe(run, model)
    if trainings[0][1].example is None or not runs_here:
        return model["offload"]
    estimates = []
    for trainer, workload, step in trainings:
        # A budget makes its own plan, and a trace would take longer than a small run.
        is_traced = not find_callback(trainer, BudgetCallback) and not _is_small(workload)
        with unreported():
            estimates.append(workload.estimate(step if is_traced else None))
    estimate = _offloaded(run, max(estimates, key=lambda each: each.training), model)
    for device, need in _needs(trainer, estimate).items():
        if need > _CLEARLY * (total := sensors.total_memory(device)):
            raise InputError(
                f"The run needs about {decimal(need)}, but the {device.type} has {decimal(total)}. "
                f"{_advice(estimate, model, run, trainer)} `prunelab estimate` gives the parts."
            )
    shortage = _disk_shortage(run, estimate)
    if shortage:
        raise InputError(shortage)
    if model["offload"] == "auto" and estimate.offload != "none":
        say(f"model.offload is {estimate.offload}, the fastest that fits here.")
    return estimate.offload


def offload_for_scoring(model: dict[str, Any]) -> Offload:
    if model["offload"] != "auto" or not isinstance(model["network"], str):
        return model["offload"]
    network = meta_network(model["network"], getattr(torch, model["dtype"] or "float32"), model["revision"])
    if _LOADING * sum(weight.nbytes for weight in network.parameters()) <= sensors.free_memory(
        _CPU
    ) or not _can_be_paged(model):
        return "auto"
    say("model.offload is disk, the fastest that fits here.")
    return "disk"


def _offloaded(run: Run, estimate: Estimate, model: dict[str, Any]) -> Estimate:
    trainer = run.trainer
    if model["offload"] != "auto":
        return replace(estimate, offload=model["offload"])
    replicates = estimate.trains and trainer.world_size > 1 and not isinstance(trainer.strategy, ModelParallelStrategy)
    if estimate.most.learning or replicates:
        return estimate  # pruning.learn and DDP keep the whole model on each device
    options = [replace(estimate, offload=offload) for offload in ("none", "cpu", "disk")]

    def room(device: torch.device) -> float:
        if trainer.world_size == 1:
            return _room(device)
        # Several processes must choose alike, and each finds another amount free. Those of a node share its memory.
        return sensors.total_memory(device) / _CLEARLY / (trainer.num_devices if device.type == "cpu" else 1)

    fitting = (each for each in options if all(need <= room(device) for device, need in _needs(trainer, each).items()))
    chosen = next(fitting, estimate if estimate.trains and estimate.shards == 1 else options[-1])
    lacks_disk = trainer.world_size == 1 and _disk_shortage(run, chosen)
    if chosen.offload == "disk" and (lacks_disk or not _can_be_paged(model)):
        return options[trainer.strategy.root_device.type == "cuda"]
    return chosen


def _can_be_paged(model: dict[str, Any]) -> bool:
    return isinstance(name := model["network"], str) and has_safetensors(export_in(name), model["revision"])


def _room(device: torch.device) -> int:
    return sensors.used_memory(device) + sensors.free_memory(device)


def _disk_shortage(run: Run, estimate: Estimate) -> str | None:
    folder, trainer = run.folder, run.trainer
    removed = max((stage.settings.sparsity for stage in run.stages if isinstance(stage, Cutting)), default=0)
    least = int(estimate.run_folder * (1 - removed) ** 2)  # a layer may lose both ways
    written = size_of(folder.checkpoints) if folder.checkpoints.is_dir() else 0
    wanted = [
        (folder.path, max(0, least - written)),
        (cache_folder(), estimate.scratch * trainer.num_devices),
    ]
    places = [(nearest_folder(path), size) for path, size in wanted if size]
    for place, _ in places:
        need = sum(size for other, size in places if other.stat().st_dev == place.stat().st_dev)
        if need > (free := shutil.disk_usage(place).free):
            moved = "output_dir and PRUNELAB_CACHE" if estimate.scratch else "output_dir"
            narrower = ", or set model.dtype=bfloat16" * (2 * estimate.exported <= estimate.dense)
            return (
                f"The run needs about {decimal(need)} of disk, but {place} has {decimal(free)} free. Free some, "
                f"or point {moved} at a larger disk{narrower}."
            )
    return None


def _describe(run: Run, model: dict[str, Any]) -> list[tuple[Trainer, Workload, Step | None]]:
    """For each Train, or for the run if it has none."""
    trainer, data = run.trainer, run.data
    logging.getLogger("torch._subclasses.fake_tensor").setLevel(logging.CRITICAL)
    stored = None
    name = model["network"]
    if isinstance(name, str):
        network = meta_network(name, getattr(torch, model["dtype"] or "float32"), model["revision"])
        stored = None if model["dtype"] else stored_dtype(name, model["revision"])
        model = model | {"network": network, "revision": None}
    model = model | {"offload": "none"}
    module, data.trainer = PrunableModule(**model), trainer
    run.fit_module(module)
    module.source_dtype = stored or module.source_dtype
    length = getattr(data, "sequence_length", None)
    if length:
        check_context(module, length)

    def loader() -> Any:
        contents = contents_of(data)
        if contents:
            contents.prepare_for(module, False)
            if list(contents.splits) == ["calibration"]:
                return data.calibration_dataloader(data.batch_size)
            return data.train_dataloader() if "train" in contents.splits else data.test_dataloader()
        data.prepare_data()
        data.setup("fit")
        return data.train_dataloader()

    batch = typical_batch(trainer, module, data, loader)
    process = sensors.used_memory(_CPU) + _LOADED_LATER
    export_dtype = getattr(torch, run.export.dtype) if run.export.dtype else stored

    def described(trainer: Trainer) -> tuple[Trainer, Workload, Step | None]:
        workload = replace(workload_of(trainer, module, batch, process), stages=run.stages, export_dtype=export_dtype)
        return trainer, workload, wanted_step(trainer, module, batch)

    found = []
    for training in run.trainings.values():
        training.set_up(module)
        found.append(described(training.trainer))
    return found or [described(trainer)]


def _is_small(workload: Workload) -> bool:
    """By a bound far above any transformer's: 50 bytes for each weight, and a twentieth more for each token."""
    weights, inputs = sum(weight.numel() for weight in workload.network.parameters()), first_tensor(workload.example)
    return 50 * weights + weights * inputs.numel() // 20 < sensors.total_memory(workload.device) / 2


def _needs(trainer: Trainer, estimate: Estimate) -> dict[torch.device, int]:
    device = trainer.strategy.root_device
    if device.type != "cuda":
        return {_CPU: estimate.peak * trainer.num_devices}
    return {device: estimate.on_device, _CPU: estimate.beside_a_device * trainer.num_devices}


def _advice(estimate: Estimate, model: dict[str, Any], run: Run, trainer: Trainer) -> str:
    """Only what isn't set already."""
    is_wide, finetune = model["dtype"] in (None, "float32"), model["finetune"]
    training_fits = not estimate.trains or estimate.training <= min(
        estimate.outside_training, _room(trainer.strategy.root_device)
    )
    if training_fits and estimate.most.learning:
        options = {
            "lower pruning.learn.tokens": estimate.most.recorded > estimate.most.learning,
            "set model.dtype=bfloat16": is_wide,
            "leave pruning.learn out, so that the model can be offloaded": True,
        }
    elif training_fits:
        options = {
            "set model.dtype=bfloat16": is_wide and estimate.offload != "disk",
            "set model.offload=disk, which needs safetensors files and room on the disk": estimate.offload != "disk",
            "use a lighter method, such as Wanda": estimate.offload == "disk"
            and any(stage.settings.needs.gram for stage in run.stages if isinstance(stage, Prune)),
        }
    elif estimate.activations > estimate.weights + estimate.gradients + estimate.optimizer:
        options = {
            "lower data.batch_size": getattr(run.data, "batch_size", 1) > 1,
            "lower data.sequence_length": hasattr(run.data, "sequence_length"),
            "set model.gradient_checkpointing=true": not model["gradient_checkpointing"],
            "add a budget": trainer.world_size == 1 and not find_callback(trainer, BudgetCallback),
        }
    else:
        adapts = estimate.optimizer < estimate.weights / 2
        options = {
            f"use model.finetune={'QLoRA' if adapts else 'LoRA or QLoRA'}": not isinstance(finetune, QLoRA),
            "set model.dtype=bfloat16": is_wide,
        }
    advice = ", or ".join(option for option, helps in options.items() if helps) or "use a smaller model"
    return f"{advice[0].upper()}{advice[1:]}."


def _excuse_missing_text(cli: PrunelabCLI) -> None:
    """Text has the shape that the config says, so none need be named. Privacy's checks do read it."""
    data = cli.config.data
    if data.class_path == "prunelab.TextData" and not data.get("init_args.train") and cli.config.model.privacy is None:
        data["init_args.train"] = "never read"


def _describe_step(step: Step) -> str:
    blocks = {0: "no block", 1: "every block", 2: "every other block"}[step.recompute_every]
    return f"micro-batches of {step.samples}, {blocks} recomputed{', mixed precision' * bool(step.autocast)}"
