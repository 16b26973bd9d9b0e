"""What keeps an access or a product from its fast path, in words for the kernel's author.

Each function gives None where it finds nothing in the way. They only explain: the passes decide.
"""

from __future__ import annotations

from wavegen.ir import Node, f32, i32
from wavegen.ir.attributes import DIM, GROUP
from wavegen.ir.divided import undivided
from wavegen.job import Job
from wavegen.layout.mma_plan import MmaPlan, atoms_for
from wavegen.simplify.access import Access

from .gpu.column_reads import STEPS


def against_vectors(access: Access, job: Job) -> str | None:
    name, signature, size = access.tensor, job.signature(access.tensor), job.target.vector_bytes
    if signature.unit_axis is None:
        return f"no axis of {name} has stride 1"
    axis = access.axes[signature.unit_axis]
    if access.along is None:
        if axis.walk == STEPS:
            return f"a step takes one position along {axis.dim}, the axis with stride 1"
        if axis.walk:
            return f"two of its coordinates change along {axis.walk}"
        how = "the tile is 1" if axis.plain else "its positions do not count up by 1"
        return f"{how} along {axis.dim}, the axis with stride 1"
    if not signature.aligned:
        return f"the address or a stride of {name} is no multiple of {size} bytes"
    if not signature.even:
        return f"the length of {name} along {axis.dim} is no multiple of {size} bytes"
    dtype = job.traced.tensors[name].dtype
    if dtype and access.width * dtype.bytes >= size:
        return None
    if axis.plain:
        return f"a condition around it varies along {access.along}"
    return f"its position along {axis.dim} is not known to start and end at multiples of {size} bytes"


def against_tma(access: Access, job: Job) -> str | None:
    if not job.target.tma:
        return f"{job.target.name} has no TMA"
    if job.index_dtype != i32:
        return "a dim is too long for TMA's 32-bit coordinates"
    if job.signature(access.tensor).broadcast:
        return against_vectors(access, job) or f"{access.tensor} has an axis with stride 0"
    return against_vectors(access, job)


def against_tensor_cores(product: Node, job: Job) -> str | None:
    """Of a traced `mma`."""
    a, b = product.inputs[:2]
    if not atoms_for(product, job.target):
        if a.dtype == f32 and any(f32 in atom.dtypes for atom in job.target.atoms):
            return 'f32 operands need precision="tf32"'
        return f"{job.target.name} has no matrix instruction for {a.dtype}"
    if set(a.dims) <= set(b.dims) or set(b.dims) <= set(a.dims):
        return "an operand has no dim of its own, so this is no product of two matrices"
    if GROUP in product:
        dim = undivided(product[DIM])
        if job.size(dim) is not None:
            return f"it keeps the groups of {dim} apart, and {dim} is held whole; loop over {dim}"
        return f"its groups are shorter than one instruction, or larger groups of {dim} are reduced or written"
    if len(dims := product.result.dims) > 2:
        shared = [dim for dim in dims if dim in a.dims and dim in b.dims]
        extra = shared or [
            min(
                (dim for own in (a, b) if len(own.dims) > 2 for dim in own.dims if dim in dims),
                key=job.extents.__getitem__,
            )
        ]
        return f"the result has {len(dims)} dims; make {' and '.join(extra)} a grid or loop dim with a tile of 1"
    return None


def against_best_atom(plan: MmaPlan, job: Job) -> str | None:
    """Where the target has a faster kind of matrix instruction."""
    best = job.target.atoms[0]
    if plan.atom.reads_shared or not best.reads_shared:
        return None
    if job.waves % best.waves:
        return f"wgmma needs a multiple of {best.waves} waves, not {job.waves}"
    return f"wgmma needs a multiple of {best.m} rows, and the tile of {plan.rows} is {job.extents[plan.rows]}"
