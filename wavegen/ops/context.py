"""The state of a kernel while it is being traced."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType

import sympy
import torch

from wavegen.ir import DTYPES, Block, DType, Error, Location, Tile, Type, Value
from wavegen.ir.analysis import backward_slice
from wavegen.ir.attributes import DIM
from wavegen.ir.divided import Divided, finest, undivided
from wavegen.ir.repeating import RepeatingBuilder
from wavegen.ir.types import NIBBLES

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_OWN_FOLDERS = tuple(
    os.path.join(_PACKAGE, folder, "")
    for folder in ("ops", "language", "runtime", "tuning", "formula", "planning", "functions", "functional")
)
_NOT_THE_USERS = (*_OWN_FOLDERS, os.path.join(os.path.dirname(torch.__file__), ""), contextlib.__file__)

_MOST_OPS = 1 << 15  # about what is traced in a second; the library's kernels take a few hundred at most
# Passes recurse into blocks, and a loop may become three. These keep them within Python's 1,000 frames.
_DEEPEST_NEST = 64
_DEEPEST_LOOP_NEST = 16


def user_location() -> Location | None:
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        frame = frame.f_back
    return Location(frame.f_code.co_filename, frame.f_lineno) if frame else None


def refuse(message: str) -> Error:
    """An error at the user's line."""
    return Error(message, user_location())


def name_as_written(dim: object) -> str:
    if isinstance(dim, sympy.Mod):
        full, length = dim.args
        raise refuse(f"{full} % {length} only says where to reduce; the groups lie along {full} / {length}")
    if isinstance(dim, sympy.floor):
        raise refuse(f"groups are written with a single /, as {dim.args[0]}, whose size is rounded up")
    if not (isinstance(dim, sympy.Symbol) and dim.name.isidentifier()):
        hint = "; for several, apply the op once for each" if isinstance(dim, tuple | list) else ""
        raise refuse(f"expected a dim from wg.dims, not {dim!r}{hint}")
    return dim.name


def dim_name(dim: object) -> str:
    name, trace = name_as_written(dim), ACTIVE.get()
    return trace.renaming(name) if trace else name


def axis_name(axis: object) -> str:
    """A dim, or a dim divided by a power of two."""
    if not isinstance(axis, sympy.Mul):
        return dim_name(axis)
    share, dim = axis.as_coeff_Mul()
    if not (share.is_Rational and share.p == 1 and share.q.bit_count() == 1):
        raise refuse(f"an axis is a dim, or a dim divided by a power of two as in K / 2, not {axis}")
    return Divided(dim_name(dim), share.q)


def as_wavegen_dtype(dtype: object, *, nibbles: bool = False) -> DType:
    for known in (*DTYPES.values(), *NIBBLES * nibbles):
        if known == dtype:
            return known
    if dtype in NIBBLES:
        raise refuse(
            f"only .to() and wg.unpack give {dtype}, which has four bits; a tensor holds it packed in integers"
        )
    raise refuse(f"unsupported dtype {dtype!r}; the dtypes are {', '.join(DTYPES)}")


def listed(dims: Sequence[str]) -> str:
    return f"[{', '.join(dims)}]"


@dataclass
class LoopMemory:
    """What the traces of a loop have found out, kept for when a loop around it is traced again."""

    first: Sequence[Tile] = ()  # the types of its `init`
    types: Sequence[Tile] = ()  # those at which its carried values settled
    inner: dict[Hashable, LoopMemory] = field(default_factory=dict)
    begun: int = 0  # how many loops directly inside it the present trace has begun


@dataclass
class Trace:
    grid: tuple[str, ...]
    loops: tuple[str, ...]
    units: frozenset[str]
    builder: RepeatingBuilder = field(default_factory=RepeatingBuilder)
    open_blocks: list[Block] = field(default_factory=list)
    open_loops: list[str] = field(default_factory=list)
    terms: list[Value] = field(default_factory=list)  # of the enclosing `where` and `when` conditions
    masked_reductions: dict[Value, list[Value]] = field(default_factory=dict)  # with the terms along each one's dim
    ops_elsewhere: int = 0  # than in the innermost open block, those of abandoned traces included
    nest: LoopMemory = field(default_factory=LoopMemory)  # of the innermost open loop, or of the kernel
    renaming: Callable[[str], str] = str  # from the dims of a function that is being inlined to its caller's
    autocast: DType | None = None  # of the float operands of MMAs, in a function that is called under torch.autocast
    is_formula: bool = False
    locates: bool = True  # whether each op gets the user's present line; else the builder's is left as it is set

    def tile(self, dtype: DType, dims: Sequence[str] | set[str]) -> Tile:
        return Tile(dtype, finest(dim for dim in dims if undivided(dim) not in self.units))

    def terms_along(self, dim: str) -> list[Value]:
        """The terms that mention a dim. A unit dim is in no value, so there it counts what they are made from."""
        if dim not in self.units:
            return [term for term in self.terms if dim in term.dims]
        indices = (
            (term, value.made_by("index")) for term in self.terms if term.dims for value in backward_slice([term])
        )
        return [term for term, index in indices if index and undivided(index[DIM]) == dim]

    @contextlib.contextmanager
    def scope(self, argument_types: Sequence[Type] = (), loop: str | None = None) -> Iterator[Block]:
        """A nested block. Terms that are added inside end with it."""
        if len(self.open_blocks) > _DEEPEST_NEST:
            raise refuse(
                f"wg.when and wg.iterate may be nested at most {_DEEPEST_NEST} deep; join the conditions with &"
            )
        if loop and len(self.open_loops) == _DEEPEST_LOOP_NEST:
            raise refuse(f"loops may be nested at most {_DEEPEST_LOOP_NEST} deep; flatten some dims into one")
        terms, loops, outer_ops = len(self.terms), len(self.open_loops), len(self.builder.block.nodes)
        with self.builder.inside(argument_types) as block:
            self.open_blocks.append(block)
            self.open_loops += [loop] if loop else []
            self.ops_elsewhere += outer_ops
            try:
                yield block
            finally:
                self.ops_elsewhere += len(block.nodes) - outer_ops
                self.open_blocks.pop()
                del self.terms[terms:], self.open_loops[loops:]


ACTIVE: ContextVar[Trace | None] = ContextVar("trace", default=None)


def current() -> Trace:
    """The trace in progress, with its builder set to the user's line."""
    trace = ACTIVE.get()
    if trace is None:
        raise refuse("this works only inside a function under @wg.kernel or @wg.function, while it is being traced")
    if trace.ops_elsewhere + len(trace.builder.block.nodes) > _MOST_OPS:
        raise refuse(
            f"the kernel has more than {_MOST_OPS} ops. A Python loop is unrolled, so walk a dim with @wg.iterate"
            " instead, or split the kernel"
        )
    if trace.locates:
        trace.builder.location = user_location()
    return trace
