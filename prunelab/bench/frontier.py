"""A comparison of files, as a table and as a figure."""

import csv
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prunelab.bench.contender import BYTES, GENERATION, KL, MEMORY, PROMPT, Contender, beaten_by, is_a_cost
from prunelab.core.errors import printable
from prunelab.core.markdown import markdown_table, markdown_text
from prunelab.runs.result import is_count, metric_title
from prunelab.study.figures import panels
from prunelab.study.tables import inert


@dataclass(frozen=True)
class Frontier:
    """Attributes:
    metrics: Those to show. Files are judged by the first.
    unit: What the prompt's speed counts.
    """

    contenders: Sequence[Contender]
    metrics: Sequence[str]
    unit: str
    caption: str

    @property
    def quality(self) -> str | None:
        return next(iter(self.metrics), None)

    def winners_over(self, contender: Contender) -> list[str]:
        return beaten_by(contender, self.contenders, self.quality) if self.quality else []

    def _columns(self) -> dict[str, tuple[str, float, int]]:
        """For each figure that any file has: its title, what it is divided by, and its digits."""
        columns = {BYTES: ("MB", 1e6, 1)}
        columns |= {name: (metric_title(name), 1, 2 if name == "perplexity" else 4) for name in (*self.metrics, KL)}
        columns[PROMPT] = ("Prompt, tokens/s" if self.unit == "tokens" else "Examples/s"), 1, 0
        columns |= {GENERATION: ("Generation, tokens/s", 1, 1), MEMORY: ("Peak memory, MB", 1e6, 0)}
        return {name: column for name, column in columns.items() if any(name in c.figures for c in self.contenders)}

    def cells(self) -> list[list[str]]:
        """With the titles first. What wasn't measured is blank."""
        columns = self._columns()
        rows = [["Model", "Engine", *(title for title, _, _ in columns.values())]]
        for each in self.contenders:
            figures = {
                name: f"{value / columns[name][1]:,.{columns[name][2]}f}"
                for name, value in each.figures.items()
                if name in columns
            }
            rows.append([each.name, each.engine, *(figures.get(name, "") for name in columns)])
        return rows

    def verdicts(self) -> list[str]:
        beaten = {each.name: self.winners_over(each) for each in self.contenders}
        said = [f"{name} is beaten on every count by {' and by '.join(by)}." for name, by in beaten.items() if by]
        said = said or ["No file is beaten on every count."] * bool(self.quality)
        untimed = [each.name for each in self.contenders if PROMPT not in each.figures]
        if said and 0 < len(untimed) < len(self.contenders):
            said.append(f"These weren't timed, so they were compared only with each other: {', '.join(untimed)}.")
        return said

    def as_markdown(self) -> str:
        titles, *rows = ([markdown_text(cell) for cell in row] for row in self.cells())
        return "\n\n".join([markdown_table(titles, rows), *map(markdown_text, [self.caption, *self.verdicts()])]) + "\n"

    def as_csv(self) -> str:
        names = dict.fromkeys([*self._columns(), *(name for each in self.contenders for name in each.figures)])
        columns = ["model", "engine", "control", *(name for name in names if not is_count(name)), "beaten_by"]
        writer = csv.DictWriter(text := io.StringIO(), columns, extrasaction="ignore", lineterminator="\n")
        writer.writeheader()
        for each in self.contenders:
            row = {"model": each.name, "engine": each.engine, "control": each.is_control, **each.figures}
            row["beaten_by"] = "; ".join(self.winners_over(each))
            writer.writerow({key: inert(cell) for key, cell in row.items()})
        return text.getvalue()

    def draw(self, path: Path) -> None:
        """Quality against bytes, and against speed. A line joins the files that no other beats on those two."""
        quality, columns = str(self.quality), self._columns()
        sides = [BYTES, *[name for name in (GENERATION, PROMPT) if name in columns][:1]]
        with panels(len(sides), path) as all_axes:
            for axes, side in zip(all_axes, sides, strict=True):
                shown = [(number, each) for number, each in enumerate(self.contenders, 1) if side in each.figures]
                points = [(each.figures[side] / columns[side][1], each.figures[quality]) for _, each in shown]
                axes.plot(*zip(*_unbeaten(points, side, quality), strict=True), color="grey", linewidth=1, zorder=1)
                for (number, each), point in zip(shown, points, strict=True):
                    style: Any = {"marker": "s", "color": "grey"} if each.is_control else {"marker": "o"}
                    axes.plot(*point, linestyle="", label=f"{number}: {printable(each.name)}", **style)
                    axes.annotate(str(number), point, xytext=(4, 3), textcoords="offset points", fontsize=8)
                axes.set(xlabel=columns[side][0], ylabel=columns[quality][0])
            all_axes[0].legend(loc="upper left", bbox_to_anchor=(0, -0.2)).set_in_layout(False)


def _unbeaten(points: list[tuple[float, float]], first: str, second: str) -> list[tuple[float, float]]:
    signs = [1 if is_a_cost(name) else -1 for name in (first, second)]
    front: list[tuple[float, float]] = []
    for point in sorted(points, key=lambda point: (signs[0] * point[0], signs[1] * point[1])):
        if not front or signs[1] * point[1] < signs[1] * front[-1][1]:
            front.append(point)
    return front
