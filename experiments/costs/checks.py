"""The share of the quickstart's time that its checks take. Let nothing else run meanwhile."""

import cProfile
import time
from tempfile import TemporaryDirectory

from experiments.runner import CONFIGS, in_this_process, print_header, print_row, prunelab
from prunelab.cli.parser import PrunelabCLI
from prunelab.data.overlap import without_passages
from prunelab.export.companions import copy_companions
from prunelab.export.manifest import seal
from prunelab.export.source import Source, export_dtypes
from prunelab.models.unchanged import left_unchanged
from prunelab.runs.inputs import input_hashes

# The quickstart doesn't shrink, so it proves no cut.
CHECKS = {
    "Scoring changes nothing": [left_unchanged.__wrapped__],
    "The export equals its source": [
        *(export_dtypes, copy_companions, seal, Source.add_unused_to, Source.verify),
        *(Source.keeps_unused.fget, Source.unused_bytes.fget),
    ],
    "The inputs are the same": [input_hashes, PrunelabCLI.pin_revision],
    "Held-out text is apart": [without_passages],
}


def main() -> None:
    """The profiler slows the checks, so the whole is timed in another run, and each share is an upper bound."""
    with TemporaryDirectory() as output:
        arguments = ["fit", f"--config={CONFIGS / 'quickstart.yaml'}"]
        start = time.perf_counter()
        prunelab(*arguments, f"--output_dir={output}/timed")
        whole = time.perf_counter() - start
        with cProfile.Profile() as profile:
            in_this_process(*arguments, f"--output_dir={output}/profiled")
    spent = {entry.code: entry.totaltime for entry in profile.getstats()}
    print_header("Check", "Seconds", f"Share of {whole:.0f} s")
    for name, functions in CHECKS.items():
        seconds = sum(spent[function.__code__] for function in functions)
        print_row(name, f"{seconds:.2f}", f"{seconds / whole:.1%}")


if __name__ == "__main__":
    main()
