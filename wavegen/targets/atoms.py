"""Matrix instructions as data: the layouts of `result[m, n] += left[m, k] * right[n, k]`."""

from __future__ import annotations

from dataclasses import dataclass

from wavegen.ir import DType, bf16, f16
from wavegen.layout.layout import Digit, Layout


@dataclass(frozen=True)
class Atom:
    name: str
    result: Layout
    left: Layout
    right: Layout | None  # None where the instruction reads shared memory by itself, and so runs asynchronously
    widest: int = 0  # the largest n, if the instruction takes any multiple of the result's
    waves: int = 1  # that issue one instruction together
    dtypes: tuple[DType, ...] = (f16, bf16)

    def __post_init__(self) -> None:
        assert self.left.extent("m") == self.m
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
        return self.left.extent("k")

    @property
    def asynchronous(self) -> bool:
        return self.right is None


_ROWS = (Digit(2), Digit(8, "lane", 4))
_PAIRS = (Digit(4, "lane", 1), Digit(2))
_DEPTH = (Digit(2), *_PAIRS)
_WARPGROUP_ROWS = (Digit(4, "wave", 1), *_ROWS)

MMA_SYNC = Atom(
    "mma.sync",
    result=Layout.of({"m": _ROWS, "n": _PAIRS}, [("m", 2), ("n", 2)]),
    left=Layout.of({"m": _ROWS, "k": _DEPTH}, [("k", 2), ("m", 2), ("k", 2)]),
    right=Layout.of({"n": [Digit(8, "lane", 4)], "k": _DEPTH}, [("k", 4)]),
)

WGMMA = Atom(
    "wgmma",
    result=Layout.of({"m": _WARPGROUP_ROWS, "n": _PAIRS}, [("m", 2), ("n", 2)]),
    left=Layout.of({"m": _WARPGROUP_ROWS, "k": _DEPTH}, [("k", 2), ("m", 2), ("k", 2)]),
    right=None,
    widest=256,
    waves=4,
)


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
