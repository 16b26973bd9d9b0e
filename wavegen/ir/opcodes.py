"""Every op of every level, with its meaning. The verifier holds graphs to these tables.

An entry reads `inputs; attributes: meaning`. A `?` marks an input that may be left out.
"""

from __future__ import annotations

# Inputs and result have one type. Floats are f32: narrower floats are only moved, selected and cast.
ARITHMETIC = {
    "add": "a, b: integers wrap",
    "sub": "a, b",
    "mul": "a, b: a float product may fuse with a sum",
    "fma": "a, b, c: a * b + c, floats only",
    "div": "a, b: IEEE division of floats; integers round toward zero, and the quotient must exist",
    "rem": "a, b: the remainder of a division that rounds toward zero, exact for floats (C's fmod)",
    "udiv": "a, b: division of integers that are not negative",
    "urem": "a, b: its remainder",
    "fast_div": "a, b: float division within 2 ulp, over the full range",
    "reciprocal": "a: 1 / a within 1 ulp; subnormal inputs and results may become zero",
    "min": "a, b: signed; NaN wins",
    "max": "a, b: signed; NaN wins",
    "neg": "a: floats only",
    "abs": "a: floats only",
    "and": "a, b: integers and bools",
    "or": "a, b",
    "xor": "a, b",
    "shl": "a, count: the count is below the width",
    "shr": "a, count: keeps the sign",
    "pow": "a, b: C's powf",
    "floor": "a",
    "exp2": "a: within 2 ulp; subnormal results may become zero",
    "log2": "a",
    "log": "a",
    "sqrt": "a",
    "rsqrt": "a",
    "tanh": "a",
    "erf": "a",
    "sin": "a",
    "cos": "a",
}

# Two inputs of one type (f32, i32 or i64) give bools. Only `ne` holds for a NaN.
COMPARISONS = {"eq": "a, b", "ne": "a, b", "lt": "a, b", "le": "a, b", "ult": "a, b: integers, taken as unsigned"}

ELEMENTWISE = {
    **ARITHMETIC,
    **COMPARISONS,
    "constant": "; value: the same number in every element",
    "select": "condition, a, b",
    "cast": (
        "a: rounds to nearest even; to an integer it truncates, saturates and takes NaN to 0; between integers it"
        " wraps; bools count as 0 and 1, and nothing is cast to bool. Narrow floats go to and from f32 only;"
        " f8e4m3 saturates"
    ),
}

# Bounds and conditions are scalars, and the same in all lanes of a wave.
CONTROL = {
    "for": "start, stop, step, *initial: the block takes (index, *carried) and gives the next carried; step > 0",
    "if": "condition: two blocks, each giving the results",
    "workgroup_id": ": i32, along the one axis of the launch",
    "workgroup_count": ": i32",
}

MACHINE = {
    **ELEMENTWISE,
    **CONTROL,
    "thread_id": ": i32, wave * lanes + lane",
    "extract": "vector; index: one element",
    "build": "*scalars: a vector of them",
    "splat": "scalar: a vector of it",
    "reduce": "vector; kind: add, min, max, and, or over its elements, in any order",
    "load": (
        "offset, predicate?; tensor, shift, align: the elements from offset + shift (i32 or i64, in elements) of a"
        " tensor slot, at an address that is a multiple of `align` bytes. The predicate is one bool, or on the CPU"
        " one for each element; where it is false memory is not touched and the result is 0. A bool is a byte"
    ),
    "store": "value, offset, predicate?; tensor, shift, align",
    "prefetch": "offset; tensor, shift: a hint to the cache, which may lie anywhere",
    "atomic_add": "value, offset, predicate?; tensor, shift, align: adds each element by itself, and orders nothing",
    "load_shared": "offset; shift, align: the same in the workgroup's memory, with an i32 offset in bytes",
    "store_shared": "value, offset, predicate?; shift, align",
    "shared_base": ": i32, the address at which the workgroup's memory starts, a multiple of 1024",
    "shuffle": "scalar; distance: the value of lane (own ^ distance); f32, i32 or i64",
    "uniform": "scalar: lane 0's i32, which tells the assembler that all lanes agree",
    "vote": "bool: whether it holds in any lane of the wave; GPUs only",
    "barrier": ": waits for the whole workgroup, and orders its accesses to shared and global memory",
    "instruction": "*inputs; record: see targets/instructions.py",
    "print": "values, valid, *positions; dims: each thread's part of one tile, with a position along each dim",
}

# Tiles broadcast by the names of their dims.
_ON_TILES = {
    **ELEMENTWISE,
    "argument": "; name: a run-time scalar",
    "size": "; dim",
    "broadcast": "a: to the result's dims",
    "rename": "a; names: pairs of old and new",
    "exp": "a",
    "floordiv": "a, b: Python's //; an integer divided by 0 gives 0",
    "mod": "a, b: Python's %; an integer modulo 0 gives 0",
    "reduce": "a, init?; kind, dim",
    "mma": "a, b, accumulator?; dim, tf32?",
    "decompress": "values, metadata; dim: the 2:4 matrix that they stand for. Only an `mma` takes it, as its `a`",
}

TRACED = {
    **_ON_TILES,
    "index": "; dim: the global position",
    "read": "*coordinates; tensor: one coordinate for each axis",
    "write": "value, *coordinates; tensor, add?: with `add` it is atomic, and sums over the value's other dims",
    "partial": "a; dim, of: the same, marked as one workgroup's part of a sum along a grid dim",
    "iterate": "*initial; dim: the block takes the carried values and gives the next",
    "where": "*terms: positions where one is false are invalid, in the rest of a loop's block",
    "when": "*terms: the same in its own block",
    "print": "value, valid, *positions",
}

# Shared by the tile and fragment levels. A `ring` guards the stages of its buffers; each op on it has its own cursor.
_SCHEDULING = {
    "roles": ": a block for the producer and one for the consumers",
    "acquire": "edge?; ring: waits until the next stage is free, announces its bytes, and gives its number",
    "fill": "stage, *coordinates; ring, buffer, access, shared_by, row?, rows?: a TMA load of a tile, or of some rows",
    "clear": (
        "stage, edge, *(first, stop); ring, buffers: at an edge, which `acquire` was told of, the stage is full only"
        " once its fills have landed and each buffer's rows outside [first, stop) are zeroed"
    ),
    "wait": "; ring: waits until the next stage is full, and gives its number",
    "release": "predicate; ring: frees the oldest stage that was waited for",
    "copy_commit": ": closes a group of copies",
    "copy_wait": "; pending: waits for all but the last groups of copies",
    "share": "scalar; buffer?: the same, passed on from the consumers to the producer, whose node has no input",
    "take_turn": ": waits until the warpgroup before this one has passed the turn on",
    "pass_turn": "",
    "barrier": ": among the waves that compute",
    "proxy_fence": ": makes this thread's stores visible to asynchronous MMAs",
    "cluster_barrier": "",
    "mma_wait": "*values; pending: the values, once all but the last groups of MMAs are done",
    "pin": "*values; renews?: the same, computed no later than here; with `renews`, no earlier either",
}

# Validity is explicit here: a position past the end holds anything, and masks keep that out of results.
TILE = {
    **_ON_TILES,
    **CONTROL,
    **_SCHEDULING,
    "grid_tile": "; dim: the number of this workgroup's tile",
    "iota": "; dim: the position within the tile",
    "before": "bound; dim: iota < bound, where the bound lacks the dim",
    "mask": "a, *(valid, edge); fill: select(valid, a, fill) for each pair; `valid` fails only where `edge` holds",
    "rare_sub": "a, b, usual: a where `usual` holds, else a - b. A wave in which it holds throughout skips the work",
    "read": "*bases; access, ahead?: see Access. `ahead` is a dim, and how far along it to prefetch",
    "write": "value, valid, *bases; access, add?",
    "staged_write": "value, *bases; access, buffer: a write through shared memory and TMA",
    "print": "value, valid, *positions; dims",
    "load": "stage, *offsets; buffer, shifts, rank?: the part of a buffer that starts at offsets + shifts",
    "store": "value, stage, *offsets; buffer",
    "copy": "stage, *bases; access, buffer, layout: an asynchronous copy of one tile",
    "convert": "a: the same elements in the result's layout",
    "reduce": "a, init?; kind, dim: a result that still has the dim is partial, and keeps the digits in its layout",
    "mma_chain": "a, b, accumulator?, metadata?; plan, buffers: an operand with a buffer is given by its stage",
    "mma_start": "the same, and in_flight?: only `mma_wait` may take the result",
}

FRAGMENT = {
    **ELEMENTWISE,
    **CONTROL,
    **_SCHEDULING,
    "argument": "; name",
    "size": "; dim",
    "lane": ": i32",
    "wave": ": i32, among those that compute",
    "vote": "*vectors: whether any of their bools holds, in any lane of the wave",
    "gather": "*vectors; picks: a vector of their elements",
    "read": "*coordinates; access, ahead?, shifts: neighbours along the tensor's unit axis",
    "write": "value, valid, *coordinates; access, shifts, add?",
    "copy": "stage, *place, *coordinates; access, shifts, buffer, spots: 16 bytes",
    "load": "stage, *place; buffer, spots, rank?: one fragment, from this workgroup or that of the given rank",
    "store": "value, stage, *place; buffer, spots",
    "staged_write": "value, *place, *corner; access, buffer, spots, number: one wave's rows of one panel",
    "reduce": "*sources, init?; kind, sources, groups, lanes: one output fragment, from every fragment along the dim",
    "mma": "a, b, metadata?, accumulator?; atom, views: one link of a chain; an operand with a view is (stage, row)",
    "mma_fence": "*registers: the same, ready for asynchronous MMAs",
    "mma_commit": ": closes a group of asynchronous MMAs",
    "print": "values, valid, *positions; dims",
}

LEVELS = {"traced": TRACED, "tile": TILE, "fragment": FRAGMENT, "machine": MACHINE}

# Each element of the result comes from the same position of the inputs.
POINTWISE = {*ELEMENTWISE, "broadcast", "exp", "floordiv", "mod", "index", "iota", "before", "mask", "rare_sub"}

# Equal inputs give equal results, wherever the node stands.
PURE = {
    *POINTWISE,
    "argument",
    "size",
    "grid_tile",
    "rename",
    "convert",
    "workgroup_id",
    "workgroup_count",
    "thread_id",
    "lane",
    "wave",
    "extract",
    "build",
    "splat",
    "gather",
    "shared_base",
}

# These may be dropped when nothing takes their results.
REMOVABLE = {
    *PURE,
    "read",
    "load",
    "load_shared",
    "reduce",
    "mma",
    "mma_chain",
    "shuffle",
    "uniform",
    "vote",
    "pin",
    "partial",
    "share",
    "decompress",
}
