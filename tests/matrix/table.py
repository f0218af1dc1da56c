"""The manual's table of families. `python -m tests.matrix.table [FAMILY...]` runs their cells and writes it anew."""

import contextlib
import os
import re
import sys
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.matrix.cells import FEATURES, run_cell
from tests.matrix.families import FAMILIES

PAGE = Path(__file__).parents[2] / "docs" / "families.md"
_TABLE = re.compile(r"^\| Family .*\n(\|.*\n)*", re.MULTILINE)


def read_table():
    """For each family, the features that work."""
    titles, _, *rows = (
        [cell.strip() for cell in line.split("|")[1:-1]] for line in _TABLE.search(PAGE.read_text())[0].splitlines()
    )
    return {row[0]: {title for title, cell in zip(titles, row, strict=True) if cell == "yes"} for row in rows}


def write_table(working):
    rows = [["Family", *FEATURES], ["---"] * (1 + len(FEATURES))]
    rows += [
        [name, *("yes" if each in working[name] else "" for each in FEATURES)] for name in FAMILIES if name in working
    ]
    PAGE.write_text(_TABLE.sub("".join(f"| {' | '.join(row)} |\n" for row in rows), PAGE.read_text()))


def works(family, feature):
    with TemporaryDirectory() as folder, contextlib.chdir(folder):
        return run_cell(FAMILIES[family], [feature])


if __name__ == "__main__":
    os.environ["WANDB_MODE"] = "offline"
    warnings.simplefilter("ignore")
    for family in sys.argv[1:] or FAMILIES:
        found = {feature for feature in FEATURES if works(family, feature)}
        write_table(read_table() | {family: found})
