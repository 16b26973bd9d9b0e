"""The tiles and the number of waves to try first."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping

from wavegen.ir import Error, Node, ScheduleError
from wavegen.ir.attributes import DIM, NAMES
from wavegen.ir.combiner import ops_per_element
from wavegen.ir.divided import divisor_of
from wavegen.ir.source import Schedule, TensorSignature, Traced
from wavegen.job import Job
from wavegen.layout.fma_plan import has_register_tile
from wavegen.layout.mma_plan import MMA_GRANULE, atoms_for, is_matrix_product, orient
from wavegen.schedule.gpu.pressure import WARPGROUP
from wavegen.simplify.groups import held_groups, uncut_groups
from wavegen.targets import Target

LARGE_WORKGROUP = 2 * WARPGROUP  # from here on, one with a producer takes a multiprocessor's registers for itself
_PANEL = 64  # 16-bit elements in a row of the widest swizzle
_ELEMENTS_PER_THREAD = 32  # without MMAs; two such values in f32 take a thread's share of a full workgroup's registers
_FEWEST_PER_THREAD = 4  # one 16-byte access of f32; a tile is spread over a warpgroup while each thread has this many
_ACCUMULATORS_PER_THREAD = 160  # of a thread's 255 registers, which leaves 95 for operands and addresses
_SUMS_IN_A_REGISTER_TILE = 64  # past 8 x 8, more waves gain more than a larger tile does
_ACCUMULATORS_IN_FOUR_GROUPS = 64  # half of the 128 registers that a thread has in a workgroup of 16 waves


def matrix_products(traced: Traced, target: Target) -> list[Node]:
    return [node for node in traced.graph.walk() if node.op == "mma" and is_matrix_product(node, target)]


def matrix_dims(traced: Traced, target: Target) -> set[str]:
    products = matrix_products(traced, target)
    return {traced.root(dim) for node in products for operand in node.inputs[:2] for dim in operand.dims}


def granules(traced: Traced, target: Target) -> dict[str, int]:
    """What the tile of each root dim must be a multiple of, where that is more than 1. All are powers of two."""
    demands = [(dim, MMA_GRANULE) for dim in matrix_dims(traced, target)]
    demands += [(node[DIM], atoms_for(node, target)[0].k) for node in matrix_products(traced, target)]
    demands += [*((dim, 1) for dim in uncut_groups(traced.graph)), *traced.steps.items()]
    of_leaders = sorted((granule * divisor_of(dim), traced.leader(dim)) for dim, granule in demands)
    return {leader: granule for granule, leader in of_leaders}


def check_sparse_tiles(traced: Traced, schedule: Schedule, target: Target) -> None:
    """The instruction takes whole atoms, so any other tile would lose its last columns."""
    for node in traced.graph.walk():
        if target.serial or node.op != "mma" or not node.inputs[0].made_by("decompress"):
            continue
        if not (atoms := atoms_for(node, target)):
            raise Error(f"wg.sparse_mma does not run on {target.name}; use wg.mma on a dense matrix", node.location)
        dim, depth = traced.root(node[DIM]), atoms[0].k
        if (tile := schedule.tiles.get(dim, depth)) % depth:
            fitting = sorted({max(tile // depth, 1) * depth, _round_up(tile, depth)})
            raise ScheduleError(
                f"{dim} tile size {tile} must be divisible by the sparse MMA K atom {depth};"
                f" {' or '.join(map(str, fitting))} would work",
                node.location,
            )


def _round_up(number: int, granule: int) -> int:
    return -(-number // granule) * granule


def in_step_with_groups(traced: Traced, groups: Iterable[str], dim: str, extent: int) -> int:
    """The next extent that is whole groups, or divides a group, for each of these that divides the dim."""
    for length in sorted(divisor_of(each) for each in groups if traced.leader(each) == dim):
        extent = _round_up(extent, min(length, 1 << (extent - 1).bit_length()))
    return extent


def _padded(size: int, in_matrix: bool, target: Target) -> int:
    """A size with enough factors of two for vectors, lanes and swizzles.

    On a GPU it is a multiple of an eighth of the next power of two, so a large one grows by under a quarter.
    An MMA's dim is never padded past the next whole panel.
    """
    power = 1 << (max(size, 1) - 1).bit_length()
    if target.serial:
        return min(power, _round_up(max(size, 1), 16))
    if in_matrix:
        return _round_up(max(size, 1), MMA_GRANULE if size <= MMA_GRANULE else min(max(32, power // 8), _PANEL))
    return _round_up(max(size, 1), max(power // 8, min(power, 8)))


def whole_sizes(traced: Traced, sizes: Mapping[str, int]) -> dict[str, int]:
    """The compiled-in sizes, by the root of each family of renamed dims."""
    found: dict[str, tuple[str, int]] = {}
    for dim, size in sizes.items():
        other, expected = found.setdefault(traced.root(dim), (dim, size))
        if size != expected:
            rename = next(node for node in traced.graph.walk() if node.op == "rename" and dim in sum(node[NAMES], ()))
            raise Error(f"wg.rename ties {dim} to {other}, but their sizes are {size} and {expected}", rename.location)
    return {root: size for root, (_, size) in found.items()}


def first_extents(traced: Traced, sizes: Mapping[str, int], schedule: Schedule, target: Target) -> dict[str, int]:
    """For root dims only."""
    matrix, least = matrix_dims(traced, target), granules(traced, target)
    groups = held_groups(traced.graph)

    def legal(dim: str, extent: int) -> int:
        return in_step_with_groups(traced, groups, dim, _round_up(extent, least.get(dim, 1)))

    extents = {dim: legal(dim, _padded(size, dim in matrix, target)) for dim, size in sizes.items()}
    for dim, tile in schedule.tiles.items():
        tile = 1 if dim in traced.units else tile
        granule, binds = least.get(dim, 1), tile == 1 or dim in schedule.bound
        extents[dim] = legal(dim, tile if binds or dim in matrix else _padded(tile, False, target))
        if binds and extents[dim] != tile and not target.serial:
            by_groups = dim not in matrix or granule in (traced.steps.get(dim), *map(divisor_of, groups))
            demander = "its groups" if by_groups else f"{target.name}'s matrix instructions"
            demand = f"{demander} need a multiple of {granule}"
            demand = demand if tile % granule else "it must hold whole groups, or an even share of one"
            raise ScheduleError(f"the tile of {dim} is {tile}, but {demand}; {extents[dim]} would work")
    return extents | traced.steps


def largest_tile(traced: Traced, extents: Mapping[str, int]) -> tuple[int, Node | None]:
    """The number of its elements, and a node that makes it."""
    tiles = (
        (math.prod(extents[dim] for dim in value.dims), node) for node in traced.graph.walk() for value in node.results
    )
    return max(tiles, key=lambda tile: tile[0], default=(1, None))


def unrolled_ops(job: Job) -> int:
    """About how long a thread's code is on a GPU, where each op is repeated for each element that the thread holds."""
    tiles = Counter(node.results[0].dims for node in job.traced.graph.walk() if node.results and not node.blocks)
    tiles.update(node.inputs[0].dims for node in job.traced.graph.walk() if node.op in ("write", "reduce"))
    for node in (node for node in job.traced.graph.walk() if ops_per_element(node) > 1):
        tiles[max((node.inputs[0].dims, node.results[0].dims), key=len)] += ops_per_element(node)
    threads = job.waves * job.target.lanes
    return sum(count * -(-math.prod(job.extents[dim] for dim in dims) // threads) for dims, count in tiles.items())


def choose_waves(
    traced: Traced, tensors: Mapping[str, TensorSignature], extents: Mapping[str, int], target: Target
) -> int:
    if target.serial:
        return 1
    products = matrix_products(traced, target)
    tiled = [node for node in traced.graph.walk() if node.op == "mma" and has_register_tile(node, extents)]
    if tiled and not products:  # a larger register tile needs fewer loads for each FMA
        sums = sum(math.prod(extents[dim] for dim in node.result.dims) for node in tiled)
        waves = WARPGROUP * (1 if sums <= WARPGROUP * target.lanes * _SUMS_IN_A_REGISTER_TILE else 2)
        if sums <= waves * target.lanes * _ACCUMULATORS_PER_THREAD:
            return waves
    if not products:
        elements, _ = largest_tile(traced, extents)
        wanted = max(
            elements // (target.lanes * _ELEMENTS_PER_THREAD),
            min(WARPGROUP, elements // (target.lanes * _FEWEST_PER_THREAD)),
            1,
        )
        waves = min(1 << (wanted - 1).bit_length(), target.max_waves // 2)
        # A wave that would get no whole accesses of its own only repeats another's work, as two of four do with 768.
        busy = math.gcd(waves, elements // (target.lanes * _FEWEST_PER_THREAD))
        return busy if elements <= busy * target.lanes * _ELEMENTS_PER_THREAD else waves
    shapes = [orient(node, traced, tensors, extents, target) for node in products]
    accumulators = sum(extents[shape.rows] * extents[shape.columns] for shape in shapes)
    rows, atom = max(extents[shape.rows] for shape in shapes), target.atoms[0]
    if atom.waves == WARPGROUP and rows % atom.m == 0 and rows > atom.m:
        # A chain of MMAs is bound by the elementwise work between them, which more warpgroups hide better.
        light = len(products) > 1 and accumulators <= 4 * WARPGROUP * target.lanes * _ACCUMULATORS_IN_FOUR_GROUPS
        return WARPGROUP * next((groups for groups in (4, 2, 3)[not light :] if rows // atom.m % groups == 0), 1)
    return WARPGROUP * (1 if accumulators <= WARPGROUP * target.lanes * _ACCUMULATORS_PER_THREAD else 2)
