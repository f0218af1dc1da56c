"""What is removed together: single weights, N:M groups, blocks, rows or columns."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import Enum, StrEnum, auto

import torch
from torch import Tensor

from prunelab.core.errors import InputError
from prunelab.pruning.patterns.selection import lowest, lowest_by_row

Shape = tuple[int, int]


class Group(Enum):
    """Among which weights a score competes."""

    LAYER = auto()
    ROW = auto()


class Pattern(ABC):
    """A way to cut an (outputs, inputs) matrix into units. In a mask, True is a weight that stays."""

    @property
    def group_size(self) -> int | None:
        """The M of N:M."""
        return None

    def unit(self, shape: Shape) -> Shape:
        """The height and width of what goes together."""
        return 1, 1

    def unit_size(self, shape: Shape) -> int:
        height, width = self.unit(shape)
        return height * width

    def fits(self, shape: Shape) -> bool:
        height, width = self.unit(shape)
        return shape[0] % height == 0 and shape[1] % width == 0

    def unit_scores(self, scores: Tensor, mask: Tensor) -> Tensor:
        """One score for each unit; minus infinity for those that are already gone."""
        return scores.masked_fill(~mask, -torch.inf)

    def removed(self, mask: Tensor) -> int:
        """How many units are already gone."""
        return mask.numel() - int(mask.count_nonzero())

    def strays(self, before: Tensor, after: Tensor) -> bool:
        """Whether going from one mask to a tighter one removes weights that the pattern doesn't."""
        return False

    def thinned(self, scores: Tensor, mask: Tensor, share: float) -> Tensor:
        """The mask without the lowest `share` of what it keeps. N:M groups may be left with too few."""
        single = Unstructured() if isinstance(self, NOfM) else self
        gone = single.removed(mask)
        left = mask.numel() // single.unit_size((len(mask), mask.shape[1])) - gone
        return single.select(scores, mask, gone + int(share * left), Group.LAYER)

    @abstractmethod
    def select(self, scores: Tensor, mask: Tensor, count: int, group: Group) -> Tensor:
        """Tighten a mask until `count` units are gone, lowest scores first."""


@dataclass(frozen=True)
class Unstructured(Pattern):
    def __str__(self) -> str:
        return "unstructured"

    def select(self, scores: Tensor, mask: Tensor, count: int, group: Group) -> Tensor:
        if group is Group.ROW:
            return ~lowest_by_row(scores, count, ~mask)
        return mask & ~lowest(self.unit_scores(scores, mask).flatten(), count).view_as(mask)


@dataclass(frozen=True)
class NOfM(Pattern):
    """Keep `n` of each `m` neighbouring inputs.

    On the way there, only the `m - n` lowest of each group can go, and the lowest of those in the layer go first.
    """

    n: int
    m: int

    def __str__(self) -> str:
        return f"{self.n}:{self.m}"

    @property
    def sparsity(self) -> float:
        return 1 - self.n / self.m

    @property
    def group_size(self) -> int:
        return self.m

    def fits(self, shape: Shape) -> bool:
        return shape[1] % self.m == 0

    def removed(self, mask: Tensor) -> int:
        return int((~mask).reshape(-1, self.m).sum(1).clamp(max=self.m - self.n).sum())

    def strays(self, before: Tensor, after: Tensor) -> bool:
        kept_before, kept = (mask.reshape(-1, self.m).sum(1) for mask in (before, after))
        return bool((kept < kept_before.clamp(max=self.n)).any())

    def select(self, scores: Tensor, mask: Tensor, count: int, group: Group) -> Tensor:
        groups = self.unit_scores(scores, mask).reshape(-1, self.m)
        chosen = lowest(groups, self.m - self.n)
        if count < len(groups) * (self.m - self.n):
            chosen = lowest(groups.masked_fill(~chosen, torch.inf).flatten(), count)
        return mask & ~chosen.reshape(mask.shape)


@dataclass(frozen=True)
class Tiles(Pattern):
    """Rectangles, ranked within the layer by their mean score. A side of None spans the matrix."""

    height: int | None
    width: int | None

    def __str__(self) -> str:
        return "row" if self.width is None else "column" if self.height is None else f"block:{self.height}x{self.width}"

    def unit(self, shape: Shape) -> Shape:
        return self.height or shape[0], self.width or shape[1]

    def unit_scores(self, scores: Tensor, mask: Tensor) -> Tensor:
        means = self._tiled(scores.masked_fill(~mask, 0)).mean((1, 3), keepdim=True)
        return means.masked_fill(~self._tiled(mask).any((1, 3), keepdim=True), -torch.inf)

    def removed(self, mask: Tensor) -> int:
        return int((~self._tiled(mask).any((1, 3))).sum())

    def strays(self, before: Tensor, after: Tensor) -> bool:
        return bool((self._tiled(before & ~after).any((1, 3)) & self._tiled(after).any((1, 3))).any())

    def select(self, scores: Tensor, mask: Tensor, count: int, group: Group) -> Tensor:
        units = self.unit_scores(scores, mask)
        return (self._tiled(mask) & ~lowest(units.flatten(), count).view_as(units)).reshape(mask.shape)

    def _tiled(self, matrix: Tensor) -> Tensor:
        rows, columns = matrix.shape
        height, width = self.unit((rows, columns))
        return matrix.reshape(rows // height, height, columns // width, width)


class Units(StrEnum):
    """The patterns that shrink the network instead of masking it."""

    NEURONS = auto()
    HEADS = auto()
    LAYERS = auto()
    HIDDEN = auto()
    EXPERTS = auto()
    VOCABULARY = auto()
    CHANNELS = auto()


def parse_pattern(text: str | int) -> Pattern | Units:
    if isinstance(text, int):  # YAML reads an unquoted 2:4 as 124, in base 60
        kept, group = divmod(text, 60)
        text = f"{kept}:{group}" if 0 < kept < group else text
    name = str(text).replace(" ", "").lower()
    if name in list(Units):
        return Units(name)
    pattern = {"unstructured": Unstructured(), "row": Tiles(1, None), "column": Tiles(None, 1)}.get(name)
    if pattern:
        return pattern
    match = re.fullmatch(r"block:([1-9]\d*)x([1-9]\d*)", name)
    if match:
        return Tiles(int(match[1]), int(match[2]))
    match = re.fullmatch(r"(\d+):(\d+)", name)
    if match:
        if not 0 < int(match[1]) < int(match[2]):
            raise InputError(f"pruning.pattern is {text}, but N:M keeps N of every M weights, so it needs 0 < N < M.")
        return NOfM(int(match[1]), int(match[2]))
    raise InputError(
        f"pruning.pattern is {text!r}, but it must be unstructured, N:M (such as 2:4), block:HxW (such as block:4x4), "
        "row, column, neurons, heads, layers, hidden, experts, vocabulary or channels."
    )
