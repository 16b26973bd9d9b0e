"""For each MMA: the instruction, which operand is its left one, and how the waves share the result."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from wavegen.ir import DType, Node, Value, f16, f32
from wavegen.ir.attributes import DIM, GROUP, NAMES, TF32, Attribute
from wavegen.ir.divided import COLUMNS_PER_VALUE, COLUMNS_PER_WORD, Divided
from wavegen.ir.source import TensorSignature, Traced
from wavegen.ir.types import FLOAT8
from wavegen.targets import Atom, Target

from .layout import Digit, Layout

MMA_GRANULE = 16  # every atom takes rows and columns that are multiples of this
THIN = 64  # columns of an MMA. Up to these, it is over sooner than its left operand can be unpacked
_FULL_RATE_WIDTH = 64  # a narrower wgmma takes longer to fetch its left operand than to multiply
_REGISTERS_BESIDE_A_RESULT = 32  # a thread's, left for the operands, descriptors and counters

Names = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Orientation:
    rows: str
    columns: str
    depth: str
    atoms: tuple[Atom, ...]  # to choose from


@dataclass(frozen=True)
class MmaPlan:
    atom: Atom
    rows: str
    columns: str
    depth: str
    width: int  # of one instruction's result
    result: Layout  # a fragment of each of these is one instruction's
    left: Layout
    right: Layout | None
    metadata: Layout | None
    aliases: tuple[Names, ...] = ((), ())  # for the left and the right operand: its buffer's dims, and their names here
    keeps_descriptors: bool = True  # whether a loop may hold those of the operands that it does not change

    def name_of(self, dim: str, role: str) -> str:
        """What this MMA calls a dim of an operand's buffer."""
        return dict(self.aliases[role == "right"]).get(dim, dim)

    def with_neighbouring_rows(self) -> MmaPlan:
        """A lane has rows 0 and 8 of the instruction. With a left operand in registers, they can stand for 0 and 1."""

        def moved(layout: Layout) -> Layout:
            *outer, registers, lanes = layout[self.rows]
            rows = [*outer, Digit(registers.size // 2), lanes, Digit(2)]
            return Layout.of(dict(zip(layout.dims, layout.digits)) | {self.rows: rows}, layout.fragment)

        return replace(self, left=moved(self.left), result=moved(self.result))

    def __str__(self) -> str:
        return f"{self.atom}.m{self.atom.m}n{self.width}k{self.atom.k}({self.rows},{self.columns},{self.depth})"


PLAN = Attribute[MmaPlan]("plan")


def atoms_for(node: Node, target: Target) -> tuple[Atom, ...]:
    """Those that can compute an MMA, the best first. f16 holds every fp8, so its atoms stand in for missing ones."""
    a = node.inputs[0]
    if a.dtype == f32 and not node.get(TF32):
        return ()
    dtypes: list[DType] = [a.dtype, f16] if a.dtype in FLOAT8 else [a.dtype]
    return tuple(
        atom
        for dtype in dtypes
        for atom in target.atoms
        if dtype in atom.dtypes and bool(atom.metadata) == bool(a.made_by("decompress"))
    )


def is_of_matrices(node: Node) -> bool:
    a, b = node.inputs[:2]
    return len(a.dims) == len(b.dims) == len(node.result.dims) == 2 and GROUP not in node


def is_matrix_product(node: Node, target: Target) -> bool:
    """Whether an MMA is one that the target has instructions for. The others become loops of FMAs."""
    return bool(atoms_for(node, target)) and is_of_matrices(node)


def unrenamed(operand: Value, atom: Atom) -> tuple[Value, Names]:
    """The read that an operand only renames, if the instruction can take that read's stage whichever way it lies."""
    rename = operand.made_by("rename")
    if rename and rename.inputs[0].made_by("read") and atom.reads_shared and operand.dtype.bytes == 2:
        return rename.inputs[0], rename[NAMES]
    return operand, ()


def orient(
    node: Node, traced: Traced, tensors: Mapping[str, TensorSignature], extents: Mapping[str, int], target: Target
) -> Orientation:
    """Rows go along a grid dim if there is one. Nothing reduces along it, so one result can feed the next MMA."""
    atoms = atoms_for(node, target)
    stored_along = {
        traced.tensors[name].dims[axis] for name in traced.written if (axis := tensors[name].unit_axis) is not None
    }

    def merit(dim: str) -> tuple[bool, ...]:
        operand = next(operand for operand in node.inputs[:2] if dim in operand.dims)
        fits_best_atom = extents[dim] % atoms[0].m == 0
        is_sparse = bool(operand.made_by("decompress"))
        is_computed = not unrenamed(operand, atoms[0])[0].made_by("read")
        return is_sparse, dim in traced.grid, fits_best_atom, is_computed, dim not in stored_along

    rows = max(node.result.dims, key=merit)
    return Orientation(rows, next(dim for dim in node.result.dims if dim != rows), node[DIM], atoms)


def choose_atom(orientation: Orientation, extents: Mapping[str, int], waves: int) -> Atom:
    rows, columns = extents[orientation.rows], extents[orientation.columns]
    return next(
        atom for atom in orientation.atoms if rows % atom.m == 0 and columns % atom.n == 0 and waves % atom.waves == 0
    )


def _share(atom: Atom, rows: int, columns: int, teams: int, square: bool) -> tuple[int, int]:
    """Into how many parts the rows and the columns are cut. Teams left over repeat the work of others."""
    choices = [
        (down, across)
        for down in range(1, teams + 1)
        for across in range(1, teams // down + 1)
        if teams % (down * across) == 0 and rows % (down * atom.m) == 0
        if columns % (across * max(atom.n, MMA_GRANULE)) == 0
    ]

    def merit(choice: tuple[int, int]) -> tuple[int, ...]:
        operand_traffic = rows // choice[0] + columns // choice[1]
        return choice[0] * choice[1], -operand_traffic if square else 0, choice[0]

    return max(choices, key=merit)


def plan_mma(
    orientation: Orientation, extents: Mapping[str, int], waves: int, target: Target, grid: tuple[str, ...]
) -> MmaPlan:
    atom = choose_atom(orientation, extents, waves)
    names = {"m": orientation.rows, "n": orientation.columns, "k": orientation.depth}
    m, n, k = (extents[names[axis]] for axis in "mnk")
    down, across = _share(atom, m, n, waves // atom.waves, orientation.columns in grid and not atom.reads_shared)
    width = atom.n
    if atom.widest:
        # One instruction's registers cannot be spilled, so they must fit beside the others, and a producer's.
        registers = target.registers // (target.lanes * (waves + atom.waves)) - _REGISTERS_BESIDE_A_RESULT
        widest = min(atom.widest, registers * target.lanes * atom.waves // atom.m)
        widths = [
            each for each in range(MMA_GRANULE, max(widest, MMA_GRANULE) + 1, MMA_GRANULE) if n // across % each == 0
        ]
        # A transposed operand's panels are no wider than what divides this, and TMA is slow at the narrowest.
        width = max(widths, key=lambda each: (each % (2 * MMA_GRANULE) == 0 and each >= _FULL_RATE_WIDTH, each))
    assert k % atom.k == 0
    outer = {
        "m": [Digit(down, "wave", atom.waves), Digit(m // down // atom.m)],
        "n": [Digit(across, "wave", atom.waves * down), Digit(n // across // atom.n)],
        "k": [Digit(k // atom.k)],
    }

    def tiled(layout: Layout, repeats: int = 1, divisor: int = 1) -> Layout:
        digits = {axis: [*outer[axis], *layout[axis]] for axis in layout.dims}
        depth = Divided(names["k"], divisor) if divisor > 1 else names["k"]
        return Layout.of(digits, [("n", repeats), *layout.fragment]).rename(names | {"k": depth})

    result = tiled(atom.result, width // atom.n)
    # Right operands are loaded 16 x 16 at a time.
    right = atom.right and tiled(atom.right, MMA_GRANULE // math.gcd(MMA_GRANULE, atom.n))
    left = tiled(atom.left, divisor=COLUMNS_PER_VALUE if atom.metadata else 1)
    metadata = atom.metadata and tiled(atom.metadata, divisor=COLUMNS_PER_WORD)
    return MmaPlan(atom, names["m"], names["n"], names["k"], width, result, left, right, metadata)
