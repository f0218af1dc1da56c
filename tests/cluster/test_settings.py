"""The `slurm` section and a job's environment, with no Slurm running."""

import shutil
from pathlib import Path

import pytest
import torch

from prunelab.cli.parser import PrunelabCLI
from prunelab.cli.slurm import queue_for
from prunelab.core.slurm import own_cores
from prunelab.study.jobs import config_digests
from prunelab.training.budget import sensors


@pytest.fixture
def options(config, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: name)

    def of(*flags):
        return queue_for(Path("out"), PrunelabCLI("fit", "", [f"--config={config}", *flags]).settings, "out").options

    return of


@pytest.mark.parametrize(
    ("written", "minutes"), [("90", 90), ("1:30:00", 90), ("30:00", 30), ("1-12", 2160), ("2-00:10:30", 2891)]
)
def test_a_time_is_read_as_slurm_reads_it(options, config, written, minutes):
    assert options(f"--slurm.time={written}")["time"] == minutes
    config.write_text(config.read_text() + f"slurm:\n  time: {written}\n  qos: low\n")
    assert options("--slurm.partition", "gpu").items() >= {"time": minutes, "qos": "low", "partition": "gpu"}.items()


def test_a_job_asks_for_what_the_trainer_needs(options):
    flags = ["--trainer.accelerator=cuda", "--trainer.devices=4", "--trainer.num_nodes=2"]
    asked = options(*flags, "--slurm.timeout_min=30", "--slurm.mem_gb=1.5", "--slurm.slurm_partition=gpu")
    expected = {"nodes": 2, "gpus_per_node": 4, "cpus_per_task": 4, "time": 30, "mem": "1536MB", "partition": "gpu"}
    assert asked.items() >= expected.items()
    assert "gpus_per_node" not in options(*flags, "--slurm.gres=gpu:a100:4")


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--slurm.partiton=gpu"], "The nearest are: partition"),
        (["--slurm.time=soon"], "whole minutes"),
        (["--slurm.time=2"], "told to stop 90 s before"),
        (["--slurm.time=9", "--slurm.timeout_min=9"], "under two names"),
        (["--slurm.nodes=2"], "trainer.num_nodes is 1"),
        (["--slurm.cpus_per_task=many"], "a whole number from 1"),
        (['--slurm={comment: "a\\ntouch made"}'], "line break"),
        (['--slurm={additional_parameters: {"a\\ntouch made": 1}}'], "line break"),
        (["--slurm.partition=gpu", "--output_dir=run-%j"], "has a %"),
        (["--slurm.partition=gpu", "--pruning.sparsity=50"], "For 50%"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_made(fit, monkeypatch, flags, said):
    monkeypatch.setattr(shutil, "which", lambda name: name)
    monkeypatch.setattr("prunelab.study.queue.Queue.jobs", lambda self: [])
    assert said in fit(*flags, expect=2).err
    assert not Path("out").exists()


def test_without_slurm_the_error_names_sbatch(fit, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "need Slurm's sbatch" in fit("--slurm.partition=gpu", expect=2).err
    assert not Path("out").exists()


def test_an_edit_to_a_queued_jobs_config_shows(config):
    before = config_digests([f"--config={config}", "--evaluate.prompts=" + "x" * 5000 + ".yaml"])
    config.write_text(config.read_text() + "seed_everything: 1\n")
    assert list(before) == [str(config)]
    assert config_digests(["--config", str(config)]) != before


def test_a_batch_script_with_many_tasks_is_one_run(fit, monkeypatch):
    for name, value in {"JOB_ID": 1, "NTASKS": 8, "PROCID": 0, "LOCALID": 0, "NODEID": 0}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert fit().result["environment"]["processes"] == 1
    assert "srun --nodes=2" in fit("--trainer.num_nodes=2", name="other", expect=2).err


@pytest.mark.parametrize(
    ("variables", "cores"),
    [
        ({"CPUS_ON_NODE": 8, "CPUS_PER_TASK": 2}, 8),
        ({"CPUS_ON_NODE": 8, "CPUS_PER_TASK": 2, "STEP_NUM_TASKS": 1}, 2),
        ({"CPUS_ON_NODE": 8, "STEP_NUM_TASKS": 4, "STEP_NUM_NODES": 2}, 4),
        ({"CPUS_ON_NODE": 1, "STEP_NUM_TASKS": 2}, 1),
    ],
)
def test_a_task_has_its_own_cores(monkeypatch, variables, cores):
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 64)
    monkeypatch.setattr("psutil.Process.cpu_affinity", lambda self: range(128), raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert own_cores() == cores


def test_a_job_has_its_own_memory(tmp_path, monkeypatch):
    job = tmp_path / "memory/slurm/job_7"
    (job / "step_0").mkdir(parents=True)
    (job / "memory.limit_in_bytes").write_text("3000000000\n")
    (job / "memory.stat").write_text("total_rss 1000000000\n")
    (tmp_path / "cgroup").write_text("5:cpuset:/\n4:memory:/slurm/job_7/step_0\n")
    monkeypatch.setattr(sensors, "_CGROUPS", tmp_path)
    monkeypatch.setattr(sensors, "_MEMBERSHIP", tmp_path / "cgroup")
    assert sensors.total_memory(torch.device("cpu")) == 3e9
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "2048")
    assert sensors.total_memory(torch.device("cpu")) == 2**31


def test_a_sweep_under_srun_keeps_its_trials_apart(command, config, monkeypatch):
    task = {"JOB_ID": 1, "STEP_NUM_TASKS": 2, "STEP_NODELIST": "here", "PROCID": 1, "LOCALID": 1, "NODEID": 0}
    for name, value in task.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    seen = []

    def started(flags, log, environment):
        seen.append(environment)
        raise KeyboardInterrupt

    monkeypatch.setattr("prunelab.study.workers.FitProcess", started)
    grid = "{method: grid, parameters: {pruning.sparsity: {values: [0.5]}}, command: [fit, '${args}']}"
    Path("sweep.yaml").write_text(grid)
    command("sweep", "sweep.yaml", f"--config={config}", "--trainer.devices=2")
    assert seen[0]["SLURM_STEP_NUM_TASKS"] == "1"
    assert not seen[0].keys() & {"LOCAL_RANK", "MASTER_PORT", "OMP_NUM_THREADS"}
