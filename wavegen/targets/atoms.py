"""Matrix instructions as data: the layouts of `result[m, n] += left[m, k] * right[n, k]`."""

from __future__ import annotations

from dataclasses import dataclass

from wavegen.ir import DType, bf16, f8e4m3, f8e5m2, f16, f32, i8, u8
from wavegen.ir.attributes import Attribute
from wavegen.ir.divided import COLUMNS_PER_VALUE
from wavegen.layout.layout import Digit, Layout


@dataclass(frozen=True)
class Atom:
    name: str
    result: Layout
    left: Layout
    right: Layout | None  # None where that operand never comes to registers
    widest: int = 0  # the largest n, if the instruction takes any multiple of the result's
    waves: int = 1  # that issue one instruction together
    dtypes: tuple[DType, ...] = (f16, bf16)  # f32 stands for tf32
    metadata: Layout | None = None  # of a 2:4 left operand. Its k counts words, and that of `left` the kept values
    reads_shared: bool = False  # it takes an operand that lies in shared memory from there
    asynchronous: bool = False  # it is started after a fence, and its result is waited for

    def __post_init__(self) -> None:
        assert self.left.extent("m") == self.m
        assert self.right or self.reads_shared
        assert self.right is None or (self.right.extent("n"), self.right.extent("k")) == (self.n, self.k)
        assert all(len(layout.fragments) == 1 for layout in (self.result, self.left, self.right) if layout)

    def __str__(self) -> str:
        return self.name

    def __hash__(self) -> int:  # a target is part of many keys, and layouts are slow to hash
        return hash(self.name)

    @property
    def m(self) -> int:
        return self.result.extent("m")

    @property
    def n(self) -> int:
        return self.result.extent("n")

    @property
    def k(self) -> int:
        return self.left.extent("k") * (COLUMNS_PER_VALUE if self.metadata else 1)


ATOM = Attribute[Atom]("atom")


_ROWS = (Digit(2), Digit(8, "lane", 4))
_PAIRS = (Digit(4, "lane", 1), Digit(2))
_WARPGROUP = Digit(4, "wave", 1)


def _nvidia(dtypes: tuple[DType, ...], *, warpgroup: bool, sparse: bool = False) -> Atom:
    """In all of them a register holds neighbours along k, and a row of the left operand is 32 bytes long."""
    packed, waves = 4 // dtypes[0].bytes, [_WARPGROUP] * warpgroup
    word = (Digit(4, "lane", 1), Digit(packed))
    right_words = 4 if sparse else 2
    right = {"n": [Digit(8, "lane", 4)], "k": [Digit(right_words), *word]}
    if packed == 2:  # a lane makes its register from half a word of each of two rows
        metadata = Layout.of({"m": [*waves, *_ROWS], "k": []}, [("m", 2)])
    else:
        metadata = Layout.of({"m": [*waves, Digit(2, "lane", 1), Digit(8, "lane", 4)], "k": [Digit(2, "lane", 2)]})
    return Atom(
        ("wgmma" if warpgroup else "mma.sync") + ".sp" * sparse,
        result=Layout.of({"m": [*waves, *_ROWS], "n": _PAIRS}, [("m", 2), ("n", 2)]),
        left=Layout.of({"m": [*waves, *_ROWS], "k": [Digit(2), *word]}, [("k", 2), ("m", 2), ("k", packed)]),
        right=None if warpgroup else Layout.of(right, [("k", right_words * packed)]),
        widest=256 if warpgroup else 0,
        waves=4 if warpgroup else 1,
        dtypes=dtypes,
        metadata=metadata if sparse else None,
        reads_shared=warpgroup,
        asynchronous=warpgroup,
    )


def _family(bytes_wide: tuple[DType, ...], *, warpgroup: bool) -> tuple[Atom, ...]:
    dense = (_nvidia(dtypes, warpgroup=warpgroup) for dtypes in ((f16, bf16), bytes_wide, (f32,)))
    return (*dense, *(_nvidia(dtypes, warpgroup=warpgroup, sparse=True) for dtypes in ((f16, bf16), bytes_wide)))


MMA_SYNC = _family((i8, u8), warpgroup=False)
WGMMA = _family((i8, u8, f8e4m3, f8e5m2), warpgroup=True)


def _mfma(size: int) -> Atom:
    """Our left operand is the instruction's B: only then can a result feed the next MMA from registers."""
    across = [Digit(size, "lane", 1)]
    depth = [Digit(64 // size, "lane", size), Digit(4)]
    repeats = size * size // 256
    return Atom(
        f"mfma{size}",
        result=Layout.of({"m": across, "n": [Digit(repeats), *depth]}, [("n", 4 * repeats)]),
        left=Layout.of({"m": across, "k": depth}, [("k", 4)]),
        right=Layout.of({"n": across, "k": depth}, [("k", 4)]),
    )


MFMA_16, MFMA_32 = _mfma(16), _mfma(32)
