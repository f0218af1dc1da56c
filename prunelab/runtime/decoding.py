"""LLVM code that turns 32 mask bits, and the packed values that they stand for, into 32 floats."""

from dataclasses import dataclass
from typing import Any, Literal

from llvmlite import ir

from prunelab.core.grids import GROUP

Instructions = Literal["avx512", "avx2", "portable"]
I1, I8, I16, I32, I64 = map(ir.IntType, (1, 8, 16, 32, 64))
FLOAT, POINTER, Vector = ir.FloatType(), ir.PointerType(), ir.VectorType
BITS = {"float32": 32, "bfloat16": 16, "float16": 16, "int8": 8, "int4": 4}
_ZERO_BYTE = -128  # as an index of pshufb


@dataclass(frozen=True)
class Variant:
    """What one pair of kernels is compiled for. Without `masked`, every weight is stored."""

    values: str
    masked: bool
    instructions: Instructions

    @property
    def scaled(self) -> bool:
        return self.values.startswith("int")


class Builder(ir.IRBuilder):
    def intrinsic(self, name: str, result: Any, *args: Any) -> Any:
        kind = ir.FunctionType(result, [each.type for each in args])
        return self.call(self.module.globals.get(name) or ir.Function(self.module, kind, name), args)

    def at(self, pointer: Any, index: Any, kind: Any) -> Any:
        return self.gep(pointer, [index], source_etype=kind)

    def read(self, pointer: Any, kind: Any) -> Any:
        return self.load(pointer, typ=kind, align=1)

    def lanes(self, vector: Any, indices: Any, second: Any = None) -> Any:
        indices = list(indices)
        return self.shuffle_vector(vector, second or vector, Vector(I32, len(indices))(indices))

    def splat(self, value: Any, count: int) -> Any:
        return self.lanes(self.insert_element(Vector(value.type, 1)(None), value, I32(0)), [0] * count)

    def population(self, bits: Any) -> Any:
        return self.intrinsic("llvm.ctpop.i64", I64, self.zext(bits, I64))


class Decoder:
    """Attributes:
    orders: For each vector of floats that `group` gives, which of the 32 inputs its lanes belong to.
    """

    def __init__(self, builder: Builder, variant: Variant) -> None:
        self.b, self.variant, self.bits = builder, variant, BITS[variant.values]
        self.element, wide = ir.IntType(max(8, self.bits)), variant.instructions == "avx512"
        self.piece = (16 if self.bits == 32 else 32) if wide else 8
        # The halves of a 32-bit lane become floats by a shift and a mask, with no shuffle.
        self.by_parity = wide and variant.values == "bfloat16"
        self.width = 16 if wide else 8
        runs = [range(start, start + self.width) for start in range(0, GROUP, self.width)]
        self.orders = [range(0, GROUP, 2), range(1, GROUP, 2)] if self.by_parity else runs

    def group(self, values: Any, place: Any, masks: Any) -> tuple[list[Any], Any]:
        """The weights, not yet scaled, and the place of the next value. `masks` points at the group's four bytes."""
        b, floats = self.b, []
        for start in range(0, GROUP, self.piece):
            if not self.variant.masked:
                floats += self._floats(self._next(values, place, self.piece))
                place = b.add(place, I64(self.piece))
                continue
            mask = b.read(b.at(masks, I64(start // 8), I8), ir.IntType(self.piece))
            if self.variant.instructions == "avx2" and self.variant.values not in ("float32", "float16"):
                floats.append(self._shuffled_bytes(values, place, mask))
            else:
                floats += self._floats(self._spread(self._next(values, place, self.piece), mask))
            place = b.add(place, b.population(mask))
        return floats, place

    def _next(self, values: Any, place: Any, count: int) -> Any:
        """The next values. An int4 level comes in the high half of a byte, which keeps its sign."""
        b = self.b
        if self.bits > 4:
            return b.read(b.at(values, place, self.element), Vector(self.element, count))
        halves, words = [], Vector(I16, count // 4)
        for first in (place, b.add(place, I64(1))):
            shift = b.trunc(b.shl(b.and_(b.not_(first), I64(1)), I64(2)), I16)
            moved = b.shl(b.read(b.at(values, b.lshr(first, I64(1)), I8), words), b.splat(shift, words.count))
            halves.append(b.bitcast(b.and_(moved, words(-0x0F10)), Vector(I8, count // 2)))
        return b.lanes(halves[0], (lane // 2 + lane % 2 * count // 2 for lane in range(count)), halves[1])

    def _spread(self, packed: Any, mask: Any) -> Any:
        b, kind = self.b, packed.type
        present = b.bitcast(mask, Vector(I1, self.piece))
        if self.variant.instructions == "avx512":
            name = f"llvm.x86.avx512.mask.expand.v{self.piece}{self.element}"
            return b.intrinsic(name, kind, packed, kind(None), present)
        ranks = self._looked_up("ranks", mask, [[_rank(bits, lane) for lane in range(8)] for bits in range(256)])
        spread = kind(None)
        for lane in map(I32, range(8)):  # LLVM makes one permutation of these, where the CPU has it
            spread = b.insert_element(spread, b.extract_element(packed, b.extract_element(ranks, lane)), lane)
        return b.select(present, spread, kind(None))

    def _shuffled_bytes(self, values: Any, place: Any, mask: Any) -> Any:
        """One pshufb puts each value in the top of its 32-bit lane, and zeros elsewhere."""
        b, size = self.b, self.element.width // 8

        def sources(bits: int, lane: int) -> list[int]:
            own = [_rank(bits, lane) * size + byte for byte in range(size)] if bits >> lane & 1 else []
            return [_ZERO_BYTE] * (4 - len(own)) + own

        table = [[source for lane in range(8) for source in sources(bits, lane)] for bits in range(256)]
        packed = b.bitcast(self._next(values, place, 16 // size), Vector(I8, 16))
        twice, pattern = b.lanes(packed, [*range(16)] * 2), self._looked_up("shuffles", mask, table)
        tops = b.bitcast(b.intrinsic("llvm.x86.avx2.pshuf.b", twice.type, twice, pattern), Vector(I32, 8))
        if self.variant.scaled:
            return b.sitofp(b.ashr(tops, tops.type(32 - self.bits)), Vector(FLOAT, 8))
        return b.bitcast(tops, Vector(FLOAT, 8))

    def _looked_up(self, name: str, mask: Any, rows: list[list[int]]) -> Any:
        row = Vector(I8, len(rows[0]))
        table = self.b.module.globals.get(name)
        if table is None:
            content = bytearray(entry % 256 for each in rows for entry in each)
            table = ir.GlobalVariable(self.b.module, ir.ArrayType(I8, len(content)), name)
            table.initializer, table.global_constant, table.align = table.value_type(content), True, 64
            table.linkage = "internal"
        return self.b.read(self.b.at(self.b.bitcast(table, POINTER), self.b.zext(mask, I64), row), row)

    def _floats(self, spread: Any) -> list[Any]:
        b, floats, words = self.b, Vector(FLOAT, self.width), Vector(I32, self.width)
        if self.by_parity:
            pairs = b.bitcast(spread, words)
            return [b.bitcast(each, floats) for each in (b.shl(pairs, words(16)), b.and_(pairs, words(-(2**16))))]
        parts = [b.lanes(spread, range(start, start + self.width)) for start in range(0, self.piece, self.width)]
        if self.variant.scaled:
            return [b.sitofp(b.ashr(b.sext(each, words), words(8 - self.bits)), floats) for each in parts]
        if self.variant.values == "float16":
            return [b.fpext(b.bitcast(each, Vector(ir.HalfType(), self.width)), floats) for each in parts]
        return [b.bitcast(b.shl(b.zext(each, words), words(32 - self.bits)), floats) for each in parts]


def _rank(bits: int, lane: int) -> int:
    return (bits % 2**lane).bit_count()
