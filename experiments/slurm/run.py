"""One sweep here and under Slurm, where a job is pre-empted while it prunes and another is killed."""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import yaml

from experiments.runner import prunelab
from prunelab.study.sweep_file import read_sweep
from prunelab.study.trials import Trials, job_of

SWEEP = Path(__file__).with_name("sweep.yaml")


def job_that_prunes(folder: Path, number: int) -> str:
    """Waits until that trial has saved its second block."""
    while not any(folder.glob(f"trial-{number:03}/checkpoints/blocks/**/block-001.pt")):
        time.sleep(0.1)
    sweep = read_sweep(yaml.safe_load(SWEEP.read_text()), None)
    return str(job_of(Trials(sweep, "sweep", folder, None, None).all[number]))


def slurm(*command: str) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wikitext", type=Path, help="has wiki.valid.raw and wiki.test.raw")
    parser.add_argument("--partition", default="main")
    parser.add_argument("--output_dir", type=Path, default=Path("runs/slurm"), help="must be new")
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    jobs, here = args.output_dir / "jobs", args.output_dir / "here"
    args.output_dir.mkdir(parents=True)
    sweep = ["sweep", str(SWEEP), "--workers=2", f"--data.calibration={args.wikitext}/wiki.valid.raw"]
    sweep += [f"--data.test={args.wikitext}/wiki.test.raw"]
    on_slurm = [*sweep, f"--output_dir={jobs}", f"--slurm.partition={args.partition}"]

    with subprocess.Popen([sys.executable, "-m", "prunelab", *on_slurm]):
        requeued = job_that_prunes(jobs, 0)
        slurm("scancel", "--signal=TERM", f"{requeued}.0")
        slurm("scancel", "--signal=KILL", job_that_prunes(jobs, 3))
    prunelab(*on_slurm)
    prunelab(*sweep, f"--output_dir={here}")

    tables = []
    for folder in (jobs, here):
        layout = ["--rows", "pruning.method", "--columns", "pruning.sparsity"]
        print(prunelab("report", folder, *layout, "--output", folder / "table.csv"))
        tables.append((folder / "table.csv").read_text())
    print("The tables are the same, to every digit." if tables[0] == tables[1] else "The tables differ.")


if __name__ == "__main__":
    main()
