"""What a sweep itself spends on each trial, at 100 trials and at 1,000. No run is made."""

import tempfile
import time
from pathlib import Path

from experiments.runner import print_header, print_row
from prunelab.study.sweep_file import read_sweep
from prunelab.study.trials import Trials


def milliseconds(method: str, count: int) -> tuple[float, float]:
    """For each trial on average, and for a job to open the storage once it is full."""
    rate = {"values": list(range(count // 10))} if method == "grid" else {"min": 0.0, "max": 1.0}
    content = {"method": method, "metric": {"name": "validation/loss"}, "command": ["prunelab", "fit", "${args}"]}
    sweep = read_sweep(content | {"parameters": {"rate": rate, "kind": {"values": list(range(10))}}}, count)
    with tempfile.TemporaryDirectory() as folder:
        trials = Trials(sweep, "sweep", Path(folder), None, lambda _: {})
        start = time.perf_counter()
        while claim := trials.claim():
            trials.finish(claim, claim.values["rate"] + claim.values["kind"])
            claim.lock.release()
        full = time.perf_counter()
        assert Trials(sweep, "sweep", Path(folder), None, None, "1").claim() is None
        return 1000 * (full - start) / count, 1000 * (time.perf_counter() - full)


def main() -> None:
    print_header("Method", "A trial, of 100", "Of 1,000", "Opening 100", "1,000")
    milliseconds("bayes", 20)  # which imports what the first would be charged for
    for method in ("grid", "random", "bayes"):
        few, many = milliseconds(method, 100), milliseconds(method, 1000)
        print_row(method, *(f"{value:.1f} ms" for value in (few[0], many[0], few[1], many[1])))


if __name__ == "__main__":
    main()
