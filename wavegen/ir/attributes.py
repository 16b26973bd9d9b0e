"""The attributes of ops. A node is given one as a keyword, `dim=...`, and a pass reads it by its key, `node[DIM]`.

The key of a record from a later folder stands beside that record, as `ACCESS` does in `simplify/access.py`.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from types import UnionType
from typing import Any, Generic, Literal, TypeVar, get_args, get_origin

Held = TypeVar("Held")
Level = Literal["formula", "traced", "tile", "fragment", "machine"]

DECLARED: dict[tuple[str, Level], Attribute[Any]] = {}


class Attribute(Generic[Held]):
    """A name and a type, which mypy holds readers to and the verifier holds nodes to."""

    def __init__(self, name: str, *levels: Level) -> None:
        """`levels` are needed only where one name has two types."""
        self.name = name
        for level in levels or get_args(Level):
            assert (name, level) not in DECLARED, f"the attribute {name} is declared twice"
            DECLARED[name, level] = self

    @property
    def type(self) -> Any:
        return get_args(vars(self)["__orig_class__"])[0]

    @cached_property
    def accepts(self) -> Callable[[object], bool]:
        return _test_for(self.type)


def _test_for(type: Any) -> Callable[[object], bool]:
    """Of a class, a union of classes, a `Literal` or a tuple of any of these."""
    origin, parts = get_origin(type), get_args(type)
    if origin is Literal:
        return parts.__contains__
    if origin is not tuple:
        assert origin in (None, UnionType), f"an attribute cannot be a {type}"
        classes = (float, int) if type is float else type
        return lambda value: isinstance(value, classes)
    tests = [_test_for(part) for part in parts if part is not ...]
    if ... in parts:
        return lambda value: isinstance(value, tuple) and all(map(tests[0], value))
    return lambda value: (
        isinstance(value, tuple) and len(value) == len(tests) and all(test(x) for test, x in zip(tests, value))
    )


VALUE = Attribute[float]("value")
FILL = Attribute[float]("fill")
KIND = Attribute[str]("kind")  # the op that a reduction folds with: add, min, max, and, or
ENDS_RINGS = Attribute[bool]("ends_rings")  # after this barrier, no stage of a ring is in use
EXACT = Attribute[bool]("exact")  # the result is known to fit its integer dtype, so nothing wraps
UNDERFLOWS = Attribute[bool]("underflows")  # every user takes a result below 2^-40 to zero
TF32 = Attribute[bool]("tf32")  # f32 operands may be rounded to tf32
BITS = Attribute[int]("bits")
NAME = Attribute[str]("name")  # of a scalar parameter
OF = Attribute[str]("of")  # the function that made a partial sum, for errors

# Dims and loops.
DIM = Attribute[str]("dim")
GROUP = Attribute[int]("group")  # how many neighbours along the dim are folded together, if not all
DIMS = Attribute[tuple[str, ...]]("dims")
INTO = Attribute[str]("into")  # the dim of a ranking's results
REVERSE = Attribute[bool]("reverse")  # a scan starts from the end of its dim
MASKED = Attribute[bool]("masked")  # one more input comes last, and is a term that holds for this node alone
TOTALS = Attribute[bool]("totals")  # a scan gives only the total of each wave's stretch
NAMES = Attribute[tuple[tuple[str, str], ...]]("names")  # pairs of an old dim and a new one
OVER = Attribute[Literal["tiles"]]("over")  # each step is another tile of the grid
SCANS = Attribute[str]("scans")  # the loop looks for the steps along this dim that are not skipped
RUNS = Attribute[str]("runs")  # each step is a batch of the steps along this dim
PART_COUNT = Attribute[int]("parts")  # this many workgroups take a part of the loop's steps each
BY_ALL = Attribute[bool]("by_all")  # every part needs the merge's results, and not only the first

# Memory.
TENSOR = Attribute[str]("tensor", "formula", "traced")  # a parameter's name
SLOT = Attribute[int]("tensor", "machine")  # a place among the interface's tensors
ATOMIC = Attribute[Literal["add", "max", "min"]]("atomic")  # how a write combines with what the tensor holds
APART = Attribute[bool]("apart")  # it needs no order with any other access to its tensor, nor with its own next run
AHEAD = Attribute[tuple[str, int]]("ahead")  # a dim, and how far along it to prefetch
SHIFTS = Attribute[tuple[int, ...]]("shifts")  # a constant to add along each axis
SHIFT = Attribute[int]("shift")  # a constant to add to the offset
ALIGN = Attribute[int]("align")  # the address is a multiple of this many bytes
RANK = Attribute[int]("rank")  # the workgroup of the cluster whose memory is read
SHARED_BY = Attribute[int]("shared_by")  # how many workgroups receive the load
ROW = Attribute[int]("row")  # the first of the buffer's rows that are loaded
ROWS = Attribute[int]("rows")  # and how many
NUMBER = Attribute[int]("number")  # of the block, among those that a wave writes

# Asynchrony.
PENDING = Attribute[int]("pending")  # how many of the latest groups may still run
IN_FLIGHT = Attribute[bool]("in_flight")  # the MMAs of the loop's last step may still run
RENEWS = Attribute[bool]("renews")

# Registers and lanes.
INDEX = Attribute[int]("index")
BYTES = Attribute[tuple[int, ...]]("bytes")
DISTANCE = Attribute[int]("distance")
SOURCES = Attribute[int]("sources")  # how many of the inputs are sources
LANES = Attribute[tuple[int, ...]]("lanes")  # the distances of the shuffles that finish a reduction
