"""Runs and sweeps under a real Slurm, with real signals."""

import os
import shutil
import signal
from pathlib import Path

import pytest
import yaml

from prunelab.study import queue
from tests.cluster.conftest import WATCHED, finished, hurry, send, slurm_says, until
from tests.support import Outcome, same_weights

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("slurm")]

LAYERS = 8  # in two blocks


def solved():
    return Path("solved.txt").read_text().split()


def trapped_job():
    until(lambda: Path("job").exists() and Path("job").read_text())
    job = Path("job").read_text()
    Path("job").unlink()
    return job


def write_sweep(**parameters):
    values = {name: {"values": each} for name, each in parameters.items()}
    command = ["prunelab", "fit", "--config=run.yaml", *WATCHED, "${args}"]
    Path("sweep.yaml").write_text(yaml.safe_dump({"method": "grid", "parameters": values, "command": command}))


def test_a_refused_job_leaves_nothing(command, config):
    write_sweep(**{"pruning.sparsity": [0.3, 0.5]})
    before = set(Path().rglob("*"))
    for arguments in (["fit", "--config", config], ["sweep", "sweep.yaml"]):
        outcome = command(*arguments, "--output_dir=runs/new", "--slurm.partition", "nowhere")
        assert outcome.status == 2
        assert "invalid partition specified: nowhere" in outcome.err
        assert set(Path().rglob("*")) == before


def test_a_run_outlives_its_command_and_a_pre_emption(start, fit, config):
    name = "it's $(touch made) a; run"
    arguments = ["fit", f"--config={config}", *WATCHED, f"--output_dir={name}", "--slurm.partition=main"]
    arguments += ["--slurm.comment=`touch made`", "--evaluate.prompts=['$(touch made)']", "--trainer.logger=null"]
    Path("trap").write_text("0")
    first = start(*arguments)
    job = trapped_job()
    first.send_signal(signal.SIGINT)
    assert f"scancel {job}" in finished(first, expect=1).err

    second = start(*arguments)
    send(job, "TERM", "USR2")  # as a pre-emption comes
    hurry(job)
    run = finished(second, name=name)
    assert "Submitted" not in run.err
    assert run.out.count("Sparsity") == 1
    assert len(solved()) == LAYERS + 1
    assert same_weights(run.weights, fit(*WATCHED, name="straight").weights)
    assert not Path("made").exists()
    assert "Upload them all with: wandb sync" in run.err
    logs = list(Path(name).glob("wandb/offline-run-*"))
    assert [log.name.rpartition("-")[2] for log in logs] == [run.result["wandb_id"]] * 2


def test_a_sweep_survives_a_pre_emption_a_cancelled_job_and_a_failure(start):
    write_sweep(**{"pruning.sparsity": [0.3, 0.4, 0.5, 0.6]})
    arguments = ["sweep", "sweep.yaml", "--output_dir=jobs", "--slurm.partition=main", "--workers=1"]
    Path("trap").write_text("0")
    first = start(*arguments)
    cancelled = trapped_job()
    assert slurm_says("squeue", "--noheader", "--array", "--format=%T").split().count("RUNNING") == 1
    Path("trap").write_text("0 SIGKILL")
    slurm_says("scancel", cancelled)
    trapped_job()
    Path("trap").write_text("0")
    requeued = trapped_job()
    send(requeued, "USR1")
    hurry(requeued)
    said = finished(first, expect=1).err
    assert "Submitted job" in said
    assert "an array of 4" in said
    assert "Trial 1: failed: It was killed by signal 9. See jobs/logs/trial-001.log" in said
    assert "Trial 0's job ended before it did" in said
    assert "0 queued, 0 running, 2 done, 1 failed" in said

    again = finished(start(*arguments[:-1], "--retry_failed"))
    assert "an array of 2" in again.err
    assert "4 done, 0 failed" in again.err
    finished(start("sweep", "sweep.yaml", "--output_dir=here"))
    for trial in ("trial-000", "trial-001", "trial-002", "trial-003"):
        assert same_weights(*(Outcome(0, "", "", Path(folder, trial)).weights for folder in ("jobs", "here")))


def test_a_users_own_batch_script_is_requeued_in_training(start, fit, config, repository):
    """With one task for two devices."""
    flags = ["--trainer.devices=2", "--trainer.callbacks+=tests.runs.faults.Stop", "--data.batch_size=2"]
    Path("job.sh").write_text('#!/bin/sh\n[ -n "$SLURM_RESTART_COUNT" ] && unset SIGNAL_AT\nexec srun "$@"\n')
    sbatch = ["sbatch", "--parsable", "--ntasks=1", "--output=log", "--open-mode=append", "job.sh"]
    arguments = ["fit", f"--config={config}", *flags]
    job = finished(start(*arguments, "--output_dir=out", before=sbatch, SIGNAL="SIGUSR1", SIGNAL_AT="0.1")).out.strip()
    until(Path("out/result.json").exists)
    hurry(job)
    until(lambda: not slurm_says("squeue", "--noheader"))
    run = Outcome(0, "", Path("log").read_text(), Path("out"))
    assert "Saved step 2" in run.err
    assert run.result["environment"]["processes"] == 2
    assert same_weights(run.weights, finished(start(*arguments, "--output_dir=straight"), name="straight").weights)
    assert not list(Path().glob("hpc_ckpt*"))


def test_tasks_are_one_runs_processes_or_runs_of_their_own(start, config):
    srun, arguments = ["srun", "--ntasks=2", "--overcommit"], ["fit", f"--config={config}", *WATCHED]
    together = finished(start(*arguments, "--output_dir=out", "--trainer.devices=2", before=srun))
    assert sorted(set(solved())) == ["0", "1"]
    assert (together.out.count("Sparsity"), together.err.count("Running in")) == (1, 1)

    apart = [*srun, "sh", "-c", 'exec "$@" --output_dir=own$SLURM_PROCID', "sh"]
    finished(start(*arguments, "--trainer.logger=null", before=apart, OMP_NUM_THREADS=None))
    for folder in (Path("own0"), Path("own1")):
        assert "final/perplexity" in (folder / "history.jsonl").read_text()
        assert len(list(folder.glob("wandb/offline-run-*"))) == 1
        assert Outcome(0, "", "", folder).result["environment"]["hardware"]["threads"] == 1

    Path("solved.txt").unlink()
    finished(start(*arguments, "--output_dir=same", before=srun))
    assert len(solved()) == LAYERS


def test_an_adaptive_sweep_in_several_arrays_draws_what_a_local_one_does(command, config, monkeypatch, repository):
    """Slurm fails to answer once on the way."""
    sweep = {"method": "bayes", "metric": {"name": "validation/loss"}, "run_cap": 6}
    sweep["parameters"] = {"pruning.sparsity": {"min": 0.1, "max": 0.9}}
    sweep["command"] = ["prunelab", "fit", "--config=run.yaml", "--trainer.max_steps=0", "${args}"]
    Path("sweep.yaml").write_text(yaml.safe_dump(sweep))
    Path("bin").mkdir()
    busy = '[ -e jobs/trial-001 ] && mkdir was-busy 2>/dev/null && echo "Socket timed out." >&2 && exit 1'
    Path("bin/squeue").write_text(f'#!/bin/sh\n{busy}\nexec {shutil.which("squeue")} "$@"\n')
    Path("bin/squeue").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').resolve()}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", str(repository))
    monkeypatch.setattr(queue, "_LARGEST_ARRAY", 4)
    jobs = command("sweep", "sweep.yaml", "--output_dir=jobs", "--slurm.partition=main")
    assert jobs.status == 0, jobs.err
    for words in ("an array of 4", "an array of 2", "Socket timed out. Still waiting", "6 done, 0 failed"):
        assert words in jobs.err
    assert command("sweep", "sweep.yaml", "--output_dir=here").status == 0
    for trial in range(6):  # the sixth is the first that goes by earlier results
        ours, local = (Outcome(0, "", "", Path(folder, f"trial-{trial:03}")).result for folder in ("jobs", "here"))
        assert ours["metrics"] == local["metrics"]


def test_a_submitted_run_has_a_process_for_each_device(start, config):
    arguments = ["fit", f"--config={config}", *WATCHED, "--trainer.devices=2"]
    run = finished(start(*arguments, "--output_dir=out", "--slurm.partition=main"))
    assert sorted(set(solved())) == ["0", "1"]
    assert same_weights(run.weights, finished(start(*arguments, "--output_dir=here"), name="here").weights)
