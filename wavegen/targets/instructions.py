"""What only the hardware has: the records that a machine `instruction` node carries.

Each docstring reads `inputs -> results`, then names the instruction. Shared-memory operands are i32 byte offsets
into the workgroup's memory. All lanes of a wave reach an instruction together. One marked *once* is issued by a
single lane of each wave that reaches it, always the same lane, and its inputs are the same in all lanes.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

from wavegen.ir import DType, Node
from wavegen.ir.attributes import Attribute


@dataclass(frozen=True)
class Instruction:
    pass

    @classmethod
    def of(cls, node: Node) -> Self:
        """The record of a node that is known to be this instruction."""
        record = node[RECORD]
        assert isinstance(record, cls)
        return record


RECORD = Attribute[Instruction]("record")


# Matrix instructions. Vectors hold their elements in the order of the vendor's manual.


@dataclass(frozen=True)
class Wgmma(Instruction):
    """a, b, metadata?, accumulator? -> (n / 2) x f32 or i32. wgmma.mma_async; without an accumulator it starts at 0.

    `b` is an i64 matrix descriptor; `a` is one too, or 16 bytes in registers. A transposed operand is MN-major. A row
    of `a` has 32 bytes, and f32 is taken as tf32. If `sparse` (.sp, selector 0), `b` is twice as deep.
    Until a `WgmmaWait` has retired it, the result may only be carried by a loop, pass through a `WgmmaWait`, or
    be the next `Wgmma`'s accumulator.
    """

    n: int
    dtype: DType
    transpose_a: bool
    transpose_b: bool
    sparse: bool = False


@dataclass(frozen=True)
class WgmmaFence(Instruction):
    """*registers -> the same. wgmma.fence, after all that computes them."""


@dataclass(frozen=True)
class WgmmaCommit(Instruction):
    """wgmma.commit_group."""


@dataclass(frozen=True)
class WgmmaWait(Instruction):
    """*registers -> the same. wgmma.wait_group; no use of the results moves above it."""

    pending: int


@dataclass(frozen=True)
class Pin(Instruction):
    """*registers -> the same. No instruction: what computes them stays above, and what uses them below.

    If it `renews`, each word passes through a select that the assembler can neither fold nor lift out of a loop.
    """

    renews: bool = False


@dataclass(frozen=True)
class MmaSync(Instruction):
    """a (16 bytes), b (8 bytes), metadata?, accumulator -> 4 x f32 or i32. mma.sync.aligned.m16n8.row.col.

    f32 is taken as tf32. If `sparse` (mma.sp, selector 0), `b` has 16 bytes.
    """

    dtype: DType
    sparse: bool = False


@dataclass(frozen=True)
class Mfma(Instruction):
    """a (4), b (4), accumulator -> the same type. v_mfma_f32_16x16x16 (`size` 16) or v_mfma_f32_32x32x8 (32)."""

    size: int
    dtype: DType


@dataclass(frozen=True)
class LoadMatrix(Instruction):
    """row offset -> `count` words of elements. ldmatrix.m8n8.b16 with .x1, .x2 or .x4."""

    count: int
    transpose: bool


@dataclass(frozen=True)
class StoreMatrix(Instruction):
    """2 * count 16-bit elements, row offset. stmatrix.m8n8."""

    count: int
    transpose: bool


# Copies.


@dataclass(frozen=True)
class CopyAsync(Instruction):
    """shared offset, tensor offset (in elements), predicate. cp.async.cg of 16 bytes, or of zeros where false."""

    tensor: int


@dataclass(frozen=True)
class CopyCommit(Instruction):
    """cp.async.commit_group."""


@dataclass(frozen=True)
class CopyWait(Instruction):
    """cp.async.wait_group."""

    pending: int


@dataclass(frozen=True)
class CopyArrive(Instruction):
    """mbarrier. cp.async.mbarrier.arrive.noinc: each lane arrives once all of its copies so far have landed."""


@dataclass(frozen=True)
class TmaLoad(Instruction):
    """shared offset, mbarrier, *i32 coordinates in the map's order. Once: cp.async.bulk.tensor into shared memory.

    With a `multicast` mask, the box lands at that offset, and signals that mbarrier, in each workgroup of the mask.
    """

    map: int
    multicast: int = 0


@dataclass(frozen=True)
class TmaStore(Instruction):
    """shared offset, *coordinates. Once: cp.async.bulk.tensor out of shared memory, and its commit_group.

    With `add` it is cp.reduce.async.bulk.tensor, which adds each element atomically.
    """

    map: int
    add: bool = False


@dataclass(frozen=True)
class TmaStoreWait(Instruction):
    """Once: cp.async.bulk.wait_group.read, after which all but the last `pending` stores have read their source."""

    pending: int


@dataclass(frozen=True)
class PrefetchMap(Instruction):
    """Once: prefetch.tensormap."""

    map: int


@dataclass(frozen=True)
class ProxyFence(Instruction):
    """fence.proxy.async.shared::cta: orders this thread's loads and stores of shared memory before wgmma and TMA."""


# Synchronisation.


@dataclass(frozen=True)
class MbarrierInit(Instruction):
    """mbarrier. Once: mbarrier.init."""

    arrivals: int


@dataclass(frozen=True)
class MbarrierInitFence(Instruction):
    """fence.mbarrier_init.release.cluster."""


@dataclass(frozen=True)
class MbarrierExpect(Instruction):
    """mbarrier. Once: mbarrier.arrive.expect_tx."""

    bytes: int


@dataclass(frozen=True)
class MbarrierArrive(Instruction):
    """mbarrier, predicate. Once, where true: mbarrier.arrive, in each of the `cluster` workgroups if above 1."""

    cluster: int = 1


@dataclass(frozen=True)
class MbarrierWait(Instruction):
    """mbarrier, i32 parity. Spins on mbarrier.try_wait.parity."""


@dataclass(frozen=True)
class NamedBarrier(Instruction):
    """i32 id (1 to 15). bar.sync among `threads` threads, or bar.arrive if it does not `wait`."""

    threads: int
    wait: bool = True


@dataclass(frozen=True)
class WaveSync(Instruction):
    """bar.warp.sync: orders the memory accesses of one wave's lanes."""


@dataclass(frozen=True)
class ClusterSync(Instruction):
    """barrier.cluster.arrive (release) and barrier.cluster.wait (acquire), for every thread of the cluster."""


@dataclass(frozen=True)
class LoadFromCluster(Instruction):
    """offset, i32 rank -> 1, 2 or 4 x f32. mapa and ld.shared::cluster: another workgroup's shared memory."""


@dataclass(frozen=True)
class SetRegisters(Instruction):
    """setmaxnreg.inc if `more`, else .dec, for the whole warpgroup."""

    count: int
    more: bool
