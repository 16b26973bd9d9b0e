"""How many cycles a step of a loop takes under each tiling, from the target's rates."""

from __future__ import annotations

from collections.abc import Iterable

import numpy

from wavegen.ir import Node
from wavegen.ir.analysis import summed_both_ways
from wavegen.ir.attributes import DIM
from wavegen.layout.mma_plan import MMA_GRANULE, atoms_for
from wavegen.schedule.gpu.pressure import WARPGROUP

from .tilings import Array, Tilings
from .work import Count, Phase, Transfer, operand_bytes

_STALL = 100  # cycles that a step waits for its loads' barrier, or for a reduction's shuffles
_MMA_STALL = 225  # cycles for an MMA's result or a reduction of it, and twice that in a chain of MMAs
_CHAIN = 45  # cycles from one of a wave's own MMAs to the next, which adds to its result
_BURST = 1.5  # times its share of the L2 cache's rate, for one TMA: 2 if rows start at whole lines, and 1 at worst
_HELD_STAGES = 1.5  # by MMAs: the one that they read, and part of the time the last one
_NARROW_ACCESS = 4  # ops for each element, where rows are not whole vectors
_OLDER_ATOM = 0.6  # of the best instruction's rate, as mma.sync reaches beside wgmma
_PAGE_BREAK = 16  # bytes' worth for each new run of a kernel that only streams
_SECTOR, _LINE = 32, 128  # bytes: the least that memory moves, and the least that it moves at full speed


def overlapped(*times: Array | float) -> Array:
    """Units that work side by side take a little longer than the slowest, and two equal ones a fifth longer."""
    return numpy.sqrt(numpy.sqrt(sum(numpy.square(numpy.square(time)) for time in times)))


def waste(tilings: Tilings, transfer: Transfer, *, in_memory: bool = False) -> Array:
    """What short runs of contiguous bytes cost, as a factor.

    A step may take only a few bytes of a sector, as of a group's scales. The next steps find the rest in the L2 cache.
    """
    if not transfer.dims:
        return tilings.ones
    run = transfer.bytes * (tilings.elements((transfer.along,)) if transfer.along else tilings.ones)
    if transfer.along and tilings.work.traced.leader(transfer.along) in tilings.work.traced.whole:
        run = run * tilings.elements(transfer.dims) / tilings.elements((transfer.along,))  # rows lie end to end
    pages = 1 if tilings.work.products else 1 + _PAGE_BREAK / run
    if in_memory and transfer.runs_on:
        run = numpy.maximum(run, _SECTOR)
    return pages * numpy.sqrt(_LINE / numpy.clip(run, _SECTOR, _LINE)) * numpy.maximum(_SECTOR / run, 1)


def traffic_of(tilings: Tilings, transfers: Iterable[Transfer]) -> Array:
    moved = (tilings.bytes([each]) * each.passes * waste(tilings, each) for each in transfers)
    return sum(moved, start=0 * tilings.ones)


def _product_cycles(tilings: Tilings, node: Node) -> tuple[Array, Array]:
    """On the matrix units, and on the vector units. Either also waits for its operands from shared memory."""
    rates, (a, b), nothing = tilings.target.rates, node.inputs[:2], 0 * tilings.ones
    area, depth = tilings.elements(node.result.dims), tilings.elements((node[DIM],))
    if not (each := tilings.products.get(node)):
        fetched = 0 if tilings.target.serial else numpy.sqrt(area * tilings.threads) * depth * a.dtype.bytes
        return nothing, overlapped(area * depth / rates.vector, fetched / rates.shared)
    best = atoms_for(node, tilings.target)[0]
    width = a.dtype.bytes if a.dtype in best.dtypes else 2
    rate = tilings.ones * rates.matrix * 2 / width * a.dtype.bytes / operand_bytes(a)
    if best.asynchronous:
        rate = rate * numpy.where(each.is_asynchronous, 1, _OLDER_ATOM)
    down = numpy.minimum(tilings.waves, each.rows / MMA_GRANULE)  # each of these waves loads the whole right operand
    by_waves = down * each.columns + each.left_is_read * each.rows * tilings.waves / down
    if all(dim in tilings.work.traced.grid for dim in node.result.dims):
        by_waves = numpy.minimum(by_waves, 2 * numpy.sqrt(area * tilings.waves))
    across = numpy.maximum(tilings.waves / best.waves * best.m / each.rows, 1)  # warpgroups that split the columns
    left = (each.left_is_read | (across > 1)) * across * each.rows * operand_bytes(a) / b.dtype.bytes
    by_groups = each.rows / best.m * each.columns + left
    fetched = numpy.where(each.is_asynchronous, by_groups, by_waves) * depth * b.dtype.bytes
    return overlapped(area * depth * tilings.repeats(node.result.dims) / rate, fetched / rates.shared), nothing


def _ops(tilings: Tilings, count: Count) -> Array:
    return sum((ops * tilings.elements(dims) * tilings.repeats(dims) for dims, ops in count.items()), 0 * tilings.ones)


def is_bursting(tilings: Tilings, phase: Phase) -> bool:
    """Whether a workgroup may load faster than its share, as long as all together do not."""
    return tilings.has_producer and phase.is_staged


def step_cycles(tilings: Tilings, phase: Phase, traffic: Array) -> tuple[Array, Array]:
    """What a step adds to the time of a multiprocessor that is full, and how long it takes on one that is not."""
    rates, nothing = tilings.target.rates, 0 * tilings.ones
    costs = [_product_cycles(tilings, node) for node in phase.products]
    matrix, vector = numpy.sum([(nothing, nothing), *costs], axis=0)
    vector = vector + _ops(tilings, phase.vector) / rates.vector
    narrow = [
        each for each in phase.transfers if not tilings.target.serial and not tilings.work.tensors[each.tensor].even
    ]
    vector = vector + tilings.total((each.dims, _NARROW_ACCESS) for each in narrow) / rates.vector
    special = _ops(tilings, phase.special) / rates.special
    cache = traffic / rates.cache / (_BURST if is_bursting(tilings, phase) else 1)
    if tilings.target.serial:
        return (total := matrix + vector + special + cache + _STALL), total
    reads = [each for each in phase.transfers if each.is_read and each.dims]
    is_staged = phase.is_staged
    elementwise = overlapped(vector, special)
    busy = overlapped(matrix, elementwise, cache)

    if len(tilings.work.phases) == 1:  # its waves all load, and then all compute, so only other workgroups overlap
        in_turn = matrix + elementwise + cache + _STALL * phase.reductions
        return busy + (in_turn - busy) / tilings.resident, in_turn

    # Warpgroups fill each other's stalls, and so do the two halves of a rotated loop.
    streams = numpy.maximum(tilings.waves / WARPGROUP, 1) if phase.loops or not phase.products else tilings.ones
    for each in (tilings.products[node] for node in phase.products if node in tilings.products):
        # Those that share their rows meet at barriers.
        streams = numpy.where(
            each.is_asynchronous, numpy.minimum(streams, each.rows / tilings.target.atoms[0].m), streams
        )
    if is_exchanged := bool(summed_both_ways(phase.products)):  # so do all, whichever way round that operand lies
        streams = tilings.ones
    is_rotated = nothing > 0
    awaited = sum(tilings.is_awaited(node, phase) for node in phase.products)
    if is_staged and tilings.has_producer and tilings.products and not is_exchanged:
        has_room = tilings.registers + tilings.rotation_registers(phase) <= tilings.register_limit
        has_room |= awaited > 1 and phase.rings == 1  # a lean rotation takes no registers
        has_room &= tilings.stages > (2 if phase.rings == 1 else 1)
        is_rotated = has_room & tilings.is_asynchronous
    waits = awaited + phase.reductions
    stalls = _MMA_STALL * min(len(phase.products), 2) * waits if is_staged else _STALL * (1 + waits)
    stalls = stalls + numpy.minimum(matrix, elementwise)
    by_waves = (tilings.products[node] for node in phase.products if node in tilings.products)
    chain = sum(~each.is_asynchronous * each.depth / MMA_GRANULE * _CHAIN for each in by_waves)

    # Loads must arrive within the steps by which they run ahead. Each MMA's operands are freed by themselves.
    rings = phase.rings
    ahead = (tilings.stages - _HELD_STAGES / rings) if is_staged else 1 + bool(phase.loops and phase.is_innermost)
    waiting = (rates.latency + cache / rings) / numpy.maximum(ahead, 1) if reads and phase.loops else 0

    def among(workgroups: Array | int) -> Array:
        held_up = overlapped(waiting, chain) / workgroups
        return overlapped(busy, held_up) + stalls / (streams * workgroups + is_rotated) ** 2

    return among(tilings.resident), among(1)
