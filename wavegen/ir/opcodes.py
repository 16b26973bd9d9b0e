"""Every op of every level, with its inputs, attributes and meaning. The verifier holds graphs to these tables."""

from __future__ import annotations

import sys


class Op:
    """A `?` marks an input or an attribute that may be left out, and a `*` any number of inputs.

    An attribute's type is declared with its key: see attributes.py.
    """

    def __init__(self, inputs: str, attributes: str, meaning: str) -> None:
        self.inputs, self.meaning = inputs, meaning
        places, names = (text.replace(",", " ").split() for text in (inputs, attributes))
        least = sum(place.isidentifier() for place in places)
        self.arity = range(least, sys.maxsize if "*" in inputs else len(places) + 1)
        self.required = {name for name in names if name.isidentifier()}
        self.allowed = {name.removesuffix("?") for name in names}


# Inputs and result have one type. Floats are f32: narrower floats are only moved, selected and cast.
ARITHMETIC = {
    "add": Op("a, b", "exact?", "integers wrap"),
    "sub": Op("a, b", "exact?", "integers wrap"),
    "mul": Op("a, b", "exact?", "a float product may fuse with a sum"),
    "mulhi": Op("a, b", "", "the high word of the product of two i32, taken as unsigned"),
    "fma": Op("a, b, c", "", "a * b + c, floats only"),
    "div": Op(
        "a, b", "underflows?", "IEEE division of floats; integers round toward zero, and the quotient must exist"
    ),
    "rem": Op("a, b", "", "the remainder of a division that rounds toward zero, exact for floats (C's fmod)"),
    "udiv": Op("a, b", "", "division of integers that are not negative"),
    "urem": Op("a, b", "", "its remainder"),
    "fast_div": Op("a, b", "", "float division within 2 ulp, over the full range"),
    "reciprocal": Op("a", "", "1 / a within 1 ulp; subnormal inputs and results may become zero"),
    "min": Op("a, b", "", "signed; NaN wins"),
    "max": Op("a, b", "", "signed; NaN wins"),
    "neg": Op("a", "", "floats only"),
    "abs": Op("a", "", "floats only"),
    "and": Op("a, b", "", "integers and bools"),
    "or": Op("a, b", "", "integers and bools"),
    "xor": Op("a, b", "", "integers and bools"),
    "shl": Op("a, count", "", "the count is below the width"),
    "shr": Op("a, count", "", "keeps the sign"),
    "pow": Op("a, b", "", "C's powf"),
    "floor": Op("a", "", "the greatest whole number that is not above a"),
    "ceil": Op("a", "", "the least whole number that is not below a"),
    "round": Op("a", "", "the nearest whole number, and of two the even one"),
    "log1p": Op("a", "", "log(1 + a), accurate near 0"),
    "expm1": Op("a", "", "exp(a) - 1, accurate near 0"),
    "exp2": Op("a", "", "within 2 ulp; subnormal results may become zero"),
    "log2": Op("a", "", "the logarithm to base 2"),
    "log": Op("a", "", "the natural logarithm"),
    "sqrt": Op("a", "", "the square root"),
    "rsqrt": Op("a", "", "1 / sqrt(a)"),
    "tanh": Op("a", "", "the hyperbolic tangent"),
    "erf": Op("a", "", "the error function"),
    "sin": Op("a", "", "the sine, of radians"),
    "cos": Op("a", "", "the cosine, of radians"),
}

# Two inputs of one type (f32, i32 or i64) give bools. Only `ne` holds for a NaN.
COMPARISONS = {
    "eq": Op("a, b", "", "a == b"),
    "ne": Op("a, b", "", "a != b"),
    "lt": Op("a, b", "", "a < b"),
    "le": Op("a, b", "", "a <= b"),
    "ult": Op("a, b", "", "integers, taken as unsigned"),
}

ELEMENTWISE = {
    **ARITHMETIC,
    **COMPARISONS,
    "constant": Op("", "value", "the same number in every element"),
    "select": Op("condition, a, b", "", "a where the condition holds, else b"),
    "cast": Op(
        "a",
        "exact?",
        "rounds to nearest even; to an integer it truncates, saturates and takes NaN to 0; between integers it"
        " wraps; bools count as 0 and 1, and nothing is cast to bool. Narrow floats go to and from f32 only, but on"
        " the machine an fp8 may go to f16; f8e4m3 saturates",
    ),
    "bitcast": Op("a", "", "the same bits in another dtype of that width; one of the two is a float"),
}

# Bounds and conditions are scalars, and the same in all lanes of a wave.
CONTROL = {
    "for": Op(
        "start, stop, step, *initial",
        "dim?, over?, scans?, runs?",
        "the block takes (index, *carried) and gives the next carried; step > 0",
    ),
    "if": Op("condition", "", "two blocks, each giving the results"),
    "workgroup_id": Op("", "", "i32, along the one axis of the launch"),
    "workgroup_count": Op("", "", "i32"),
}

MACHINE = {
    **ELEMENTWISE,
    **CONTROL,
    "thread_id": Op("", "", "i32, wave * lanes + lane"),
    "extract": Op("vector", "index", "one element"),
    "build": Op("*scalars", "", "a vector of them"),
    "splat": Op("scalar", "", "a vector of it"),
    "reinterpret": Op("a", "", "the same bytes under the result's type, cut short or filled up with zeros"),
    "pick_bytes": Op(
        "a, b, step?",
        "bytes",
        "an i32 of four of two others' bytes, from a's lowest on. `step` adds to the numbers, as hexadecimal digits",
    ),
    "and_xor": Op("a, b, c", "", "(a & b) ^ c of i32 scalars, in one instruction"),
    "packed": Op("a, b", "kind", "add, sub or mul of 16-bit floats, rounded to nearest even; it never fuses"),
    "reduce": Op("vector", "kind", "add, min, max, and, or over its elements, in any order"),
    "load": Op(
        "offset, predicate?",
        "tensor, shift, align",
        "the elements from offset + shift (i32 or i64, in elements) of a tensor slot, at an address that is a"
        " multiple of `align` bytes. The predicate is one bool, or on the CPU one for each element; where it is"
        " false memory is not touched and the result is 0. A bool is a byte",
    ),
    "store": Op("value, offset, predicate?", "tensor, shift, align", "the reverse of `load`"),
    "prefetch": Op("offset", "tensor, shift", "a hint to the cache, which may lie anywhere"),
    "atomic_add": Op(
        "value, offset, predicate?", "tensor, shift, align", "adds each element by itself, and orders nothing"
    ),
    "atomic": Op(
        "scalar, offset, predicate?",
        "kind, tensor, shift, align",
        "add, max or min into one element, in one step. It gives what it found there, or 0 under a false predicate",
    ),
    "load_shared": Op("offset", "shift, align", "the same in the workgroup's memory, with an i32 offset in bytes"),
    "store_shared": Op("value, offset, predicate?", "shift, align", "the reverse of `load_shared`"),
    "shared_base": Op("", "", "i32, the address at which the workgroup's memory starts, a multiple of 1024"),
    "shuffle": Op("scalar", "distance", "the value of lane (own ^ distance); f32, i32 or i64"),
    "permute": Op("scalar, lane", "", "the value of the lane that each lane names; f32 or i32"),
    "uniform": Op("scalar", "", "lane 0's i32, which tells the assembler that all lanes agree"),
    "vote": Op("bool", "", "whether it holds in any lane of the wave; GPUs only"),
    "barrier": Op("", "", "waits for the whole workgroup, and orders its accesses to shared and global memory"),
    "instruction": Op("*inputs", "record", "see targets/instructions.py"),
    "print": Op("values, valid, *positions", "dims", "each thread's part of one tile, with a position along each dim"),
}

# Tiles broadcast by the names of their dims.
_ON_TILES = {
    **ELEMENTWISE,
    "argument": Op("", "name", "a run-time scalar"),
    "size": Op("", "dim", "the length of the dim"),
    "broadcast": Op("a", "", "to the result's dims"),
    "rename": Op("a", "names", "the same elements under other dims; of a staged operand, maybe only the first"),
    "repeat": Op("a", "names", "each element along a divided dim, at all its positions along the finer dim"),
    "part": Op("", "", "i32, the number of this workgroup among those of a cluster that share a reduction"),
    "merge": Op("*parts", "by_all", "the block joins all workgroups' parts, in the first workgroup or in each"),
    "peer": Op("part", "rank", "within a `merge`, the same part in another workgroup"),
    "take": Op(
        "a, positions",
        "dim, table?",
        "a at these positions along the dim. At the traced level one that is out of range gives 0; later there is none",
    ),
    "random": Op(
        "low, high, *counters",
        "bits, stretch?",
        "so many bits of Philox4x32-10, with zeros above them, for a seed of two i32 and one to four i32 counters",
    ),
    "exp": Op("a", "", "e to the power of a"),
    "floordiv": Op("a, b", "", "Python's //; an integer divided by 0 gives 0"),
    "mod": Op("a, b", "", "Python's %; an integer modulo 0 gives 0"),
    "reduce": Op("a, init?", "kind, dim", "folds a along the dim, starting from init"),
    "scan": Op(
        "*values",
        "dim, combiner, reverse?, masked?, totals?",
        "the inclusive scan of a state's values. What the combiner takes from outside follows them, and then each"
        " wave's totals if several share the dim. With `totals` it gives those",
    ),
    "mma": Op("a, b, accumulator?", "dim, tf32?", "the sum of a * b along the dim, plus the accumulator"),
    "decompress": Op(
        "values, metadata", "dim", "the 2:4 matrix that they stand for. Only an `mma` takes it, as its `a`"
    ),
}

TRACED = {
    **_ON_TILES,
    "reduce": Op("a, init?", "kind, dim, group?", "with `group`, the result has a position for each group"),
    "mma": Op("a, b, accumulator?", "dim, group?, tf32?", "likewise"),
    "index": Op("", "dim", "the global position"),
    "read": Op("*coordinates", "tensor", "one coordinate for each axis"),
    "write": Op(
        "value, *coordinates",
        "tensor, atomic?",
        "an atomic one first reduces the value's other dims. If there are none it may have a result: what it found at"
        " each valid position, and 0 elsewhere",
    ),
    "cumsum": Op(
        "a, decay?, term?", "dim, reverse?, masked?", "y[i] = decay[i] * y[i - 1] + a[i]; in reverse, y[i + 1]"
    ),
    "argmax": Op(
        "a, value?, position?, term?",
        "dim, group?, masked?",
        "the greatest of a and that pair, and its position, or -1 for none",
    ),
    "argmin": Op("a, value?, position?, term?", "dim, group?, masked?", "the same for the least"),
    "topk": Op("a, term?", "dim, into, masked?", "the greatest elements and their positions, descending along `into`"),
    "partial": Op("a", "dim, of", "the same, marked as one workgroup's part of a sum along a grid dim"),
    "iterate": Op("*initial", "dim, parts?", "the block takes the carried values and gives the next"),
    "where": Op("*terms", "", "positions where one is false are invalid, in the rest of a loop's block"),
    "when": Op("*terms", "", "the same in its own block"),
    "print": Op("value, valid, *positions", "", "shows the valid elements, with their positions"),
}

# A formula speaks of whole tensors. Its reductions have no `init`.
_OF_KERNELS = ("write", "partial", "iterate", "where", "when", "print", "rename", "take")
FORMULA = {
    **{name: op for name, op in TRACED.items() if name not in _OF_KERNELS},
    "lookup": Op("a, *positions", "dims", "a at these positions along these of its dims, or 0 out of range"),
    "scatter": Op(
        "a, *positions",
        "dims",
        "the reverse: adds each element to zeros, at these positions along these of the result's dims",
    ),
    "detach": Op("a", "", "the same, with no gradient"),
    "dot": Op("a, b", "dim", "the sum of a * b along the dim, added in the order in which an MMA adds"),
    "settled": Op("a", "", "the same, computed once, so that all its users see the same bits"),
}

# Shared by the tile and fragment levels. A `ring` guards the stages of its buffers; each op on it has its own cursor.
_SCHEDULING = {
    "roles": Op("", "", "a block for the producer and one for the consumers"),
    "acquire": Op("edge?", "ring", "waits until the next stage is free, announces its bytes, and gives its number"),
    "fill": Op(
        "stage, *coordinates", "ring, buffer, access, shared_by, row?, rows?", "a TMA load of a tile, or of some rows"
    ),
    "clear": Op(
        "stage, edge, *limits",
        "ring, buffers",
        "at an edge, which `acquire` was told of, the stage is full only once its fills have landed and each"
        " buffer's rows outside its two limits are zeroed",
    ),
    "copy_arrive": Op("stage", "ring", "the stage is full only once the producer's copies so far have landed"),
    "wait": Op("", "ring", "waits until the next stage is full, and gives its number"),
    "release": Op("predicate", "ring", "frees the oldest stage that was waited for"),
    "copy_commit": Op("", "", "closes a group of copies"),
    "copy_wait": Op("", "pending", "waits for all but the last groups of copies"),
    "share": Op(
        "scalar?", "buffer?", "the same, passed on from the consumers to the producer, whose node has no input"
    ),
    "draw": Op("", "", "i32, how many draws the launch has made before this one. Only a producer draws"),
    "post": Op("stage, *words", "ring, buffer", "the same i32, which the producer stores to fill the stage"),
    "fetch": Op("stage", "buffer", "the words that were posted"),
    "read_run": Op("*coordinates", "access, shifts", "the scalars of one whole vector along a tensor's unit axis"),
    "lane": Op("", "", "i32"),
    **{op: MACHINE[op] for op in ("shuffle", "uniform")},
    "wave": Op("", "", "i32, among those that compute"),
    "take_turn": Op("", "", "waits until the warpgroup before this one has passed the turn on"),
    "pass_turn": Op("", "", "lets the next warpgroup take its turn"),
    "barrier": Op(
        "", "ends_rings?", "among the waves that compute; with `ends_rings`, what TMA filled is free after it"
    ),
    "proxy_fence": Op("", "", "makes this thread's stores visible to asynchronous MMAs"),
    "cluster_barrier": Op("", "", "waits for every workgroup of the cluster"),
    "mma_wait": Op(
        "*values", "pending, buffers?", "the values, once all but the last groups of MMAs are done with the buffers"
    ),
    "pin": Op("*values", "renews?", "the same, computed no later than here; with `renews`, no earlier either"),
}

# Validity is explicit here: a position past the end holds anything, and masks keep that out of results.
TILE = {
    **_ON_TILES,
    **CONTROL,
    **_SCHEDULING,
    "grid_tile": Op("", "dim", "the number of this workgroup's tile"),
    "relay": Op("*words", "", "the same i32. If a producer needs them, it computes them for the consumers too"),
    "iota": Op("", "dim", "the position within the tile"),
    "before": Op("bound", "dim", "iota < bound, where the bound lacks the dim"),
    "mask": Op(
        "a, *pairs", "fill", "select(valid, a, fill) for each pair (valid, edge); `valid` fails only where `edge` holds"
    ),
    "rare_sub": Op(
        "a, b, usual, factor?",
        "",
        "a where `usual` holds, else (a - b) * factor, a scalar that is 1 unless `usual` holds nowhere. A wave in"
        " which it holds throughout skips the work",
    ),
    "vote": Op("a", "", "whether it holds for any element that this wave has. A branch on it must keep to the wave"),
    "read": Op("*bases", "access, ahead?", "a tile of a tensor; see Access"),
    "write": Op(
        "value, valid, *bases",
        "access, atomic?, apart?, buffer?, number?",
        "stores the valid elements, or one block of them, which each wave first regroups in its stage of the buffer",
    ),
    "staged_write": Op("value, *bases", "access, buffer, atomic?", "a write through shared memory and TMA"),
    "print": Op("value, valid, *positions", "dims", "shows the valid elements, with their positions"),
    "load": Op("stage, *offsets", "buffer, shifts?, rank?", "the part of a buffer that starts at offsets + shifts"),
    "load_at": Op(
        "stage, positions, *offsets", "buffer, dim, table?", "a `take` of a buffer; offsets are along the rest"
    ),
    "store": Op("value, stage, *offsets", "buffer", "stores the value in a stage of the buffer"),
    "copy": Op(
        "stage, *bases",
        "access, buffer, layout, ring?",
        "an asynchronous copy of one tile; into a ring, by the producer",
    ),
    "send": Op("*values", "buffers", "the first warpgroup stores them, in its turn"),
    "receive": Op("", "buffers", "each other warpgroup loads them, in its turn"),
    "convert": Op("a", "", "the same elements in the result's layout"),
    "split": Op("a", "dim", "the same elements, along the dim's groups and the positions within each"),
    "interleave": Op("*parts", "dim", "an element of each part in turn, along a dim that is as many times as long"),
    "deinterleave": Op("a", "dim, index", "one of the parts that `interleave` would make it from"),
    "hand_round": Op(
        "a, position", "dim", "the elements at one position of a dim that only the lowest lanes differ in"
    ),
    "permute": Op("a", "", "the same, where they change lanes; see Permutation"),
    "reduce": Op(
        "a, init?", "kind, dim", "a result that still has the dim is partial, and keeps the digits in its layout"
    ),
    "topk": Op(
        "values, positions", "dim, into", "the best of these pairs by `argmax`'s order, descending along `into`"
    ),
    "fold": Op(
        "*values",
        "dim, combiner, in_order?",
        "a `reduce` of a state's values, which broadcast to the first; it commutes",
    ),
    "mma_chain": Op("a, b, accumulator?, metadata?", "plan, buffers", "an operand with a buffer is given by its stage"),
    "fma_chain": Op("a, b, accumulator", "dim, layout?", "an `mma` by FMAs; each thread holds all of the dim"),
    "mma_start": Op(
        "a, b, accumulator?, metadata?",
        "plan, buffers, in_flight?",
        "starts an `mma_chain`; only `mma_wait` may take the result",
    ),
}

FRAGMENT = {
    **ELEMENTWISE,
    **CONTROL,
    **_SCHEDULING,
    "argument": Op("", "name", "a run-time scalar"),
    "size": Op("", "dim", "the length of the dim"),
    **{op: MACHINE[op] for op in ("permute", "reinterpret", "pick_bytes")},
    "vote": Op("*vectors", "", "whether any of their bools holds, in any lane of the wave"),
    "gather": Op("*vectors", "picks", "a vector of their elements"),
    "read": Op("*coordinates", "access, ahead?, shifts", "neighbours along the tensor's unit axis"),
    "write": Op("value, valid, *coordinates", "access, shifts, atomic?", "stores the valid elements"),
    "copy": Op("stage, *place, *coordinates", "access, shifts, buffer, spots, ring?", "16 bytes"),
    "load": Op("stage, *place", "buffer, spots, rank?", "one fragment, from this workgroup or that of the given rank"),
    "store": Op("value, stage, *place", "buffer, spots", "stores the value in a stage of the buffer"),
    "staged_write": Op(
        "value, *place, *corner", "access, buffer, spots, number, atomic?", "one wave's rows of one panel"
    ),
    "reduce": Op(
        "*sources, init?", "kind, sources, groups, lanes", "one output fragment, from every fragment along the dim"
    ),
    "mma": Op(
        "a, b, *rest",
        "atom, views?",
        "one link of a chain, of a, b, metadata? and accumulator?. An operand with a view is (stage, row)",
    ),
    "wave_sync": Op("", "", "orders the accesses of this wave's lanes to shared memory"),
    "mma_fence": Op("*registers", "", "the same, ready for asynchronous MMAs"),
    "mma_commit": Op("", "", "closes a group of asynchronous MMAs"),
    "print": Op("values, valid, *positions", "dims", "shows the valid elements, with their positions"),
}

LEVELS = {"formula": FORMULA, "traced": TRACED, "tile": TILE, "fragment": FRAGMENT, "machine": MACHINE}

# Each element of the result comes from the same position of the inputs.
POINTWISE = {
    *ELEMENTWISE,
    "broadcast",
    "exp",
    "floordiv",
    "mod",
    "index",
    "iota",
    "before",
    "mask",
    "rare_sub",
    "random",
}

# Equal inputs give equal results, wherever the node stands.
PURE = {
    *POINTWISE,
    "argument",
    "size",
    "grid_tile",
    "part",
    "rename",
    "take",
    "repeat",
    "split",
    "convert",
    "interleave",
    "deinterleave",
    "workgroup_id",
    "workgroup_count",
    "thread_id",
    "lane",
    "wave",
    "extract",
    "build",
    "splat",
    "reinterpret",
    "pick_bytes",
    "and_xor",
    "packed",
    "gather",
    "shared_base",
}

# These combine the elements of their inputs along a dim, in the layout of the first.
COMBINING = ("reduce", "fold", "scan")

# These may be dropped when nothing takes their results.
REMOVABLE = {
    *PURE,
    "read",
    "load",
    "load_at",
    "load_shared",
    *COMBINING,
    "cumsum",
    "argmax",
    "argmin",
    "topk",
    "mma",
    "mma_chain",
    "fma_chain",
    "shuffle",
    "permute",
    "hand_round",
    "uniform",
    "vote",
    "pin",
    "partial",
    "peer",
    "share",
    "read_run",
    "relay",
    "draw",
    "fetch",
    "decompress",
}
