"""The published baselines work on every family, and offloading changes nothing."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.matrix.cells import fit
from tests.matrix.families import FAMILIES
from tests.matrix.table import read_table

MASKING = [
    {"method": "RIA", "allocation": "AlphaPruning"},
    {"method": "PrunerZero"},
    {"method": "DSnoT"},
    {"method": "Thanos"},
    {"method": {"class_path": "ALPS", "init_args": {"iterations": 6}}},
    # Last, as offloading can change the last bit of what it fits, and ALPS would magnify that.
    {"method": {"class_path": "WandaPlusPlus", "init_args": {"rounds": 1, "samples": 2}}},
]
UNITS = [("layers", "SLEB"), ("neurons", "FLAP"), ("neurons", "Taylor"), ("heads", "Taylor")]


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_every_baseline_runs_in_turn(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    family = FAMILIES[name]
    family.save(Path("source"))
    cuts = [{"method": m, "pattern": kind, "sparsity": 0.25} for kind, m in UNITS if kind in read_table()[name]]
    masks = [each | {"sparsity": (number + 1) / 8} for number, each in enumerate(MASKING)]
    stages = json.dumps([{"class_path": "Prune", "init_args": each} for each in cuts + masks])
    for offload in ("none", "disk"):
        status, said = fit(offload, *family.write_data(), f"--stages={stages}", f"--model.offload={offload}")
        assert status == 0, said
    reports = json.loads(Path("none/result.json").read_text())["stages"]
    assert [each["sparsity"] for each in reports[len(cuts) :]] == pytest.approx(
        [each["sparsity"] for each in masks], abs=1e-3
    )
    parameters = [each["parameters"] for each in reports[: len(cuts)]]
    assert parameters == sorted(set(parameters), reverse=True)
    held, offloaded = (load_file(f"{run}/model/model.safetensors") for run in ("none", "disk"))
    torch.testing.assert_close(offloaded, held)
