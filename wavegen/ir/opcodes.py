"""Every op of every level, with its meaning. The verifier holds graphs to these tables.

An entry reads `inputs; attributes: meaning`. A `?` marks an input that may be left out.
"""

from __future__ import annotations

# Inputs and result have one type. Floats are f32: 16-bit floats are only moved, selected and cast.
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
        " wraps; bools count as 0 and 1, and nothing is cast to bool. 16-bit floats go to and from f32 only"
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
    "load_shared": "offset; shift, align: the same in the workgroup's memory, with an i32 offset in bytes",
    "store_shared": "value, offset, predicate?; shift, align",
    "shared_base": ": i32, the address at which the workgroup's memory starts, a multiple of 1024",
    "shuffle": "scalar; distance: the value of lane (own ^ distance); f32, i32 or i64",
    "uniform": "scalar: lane 0's i32, which tells the assembler that all lanes agree",
    "barrier": ": waits for the whole workgroup, and orders its accesses to shared and global memory",
    "instruction": "*inputs; record: see targets/instructions.py",
    "print": "values, valid, *positions; dims: each thread's part of one tile, with a position along each dim",
}

# Equal inputs give equal results, wherever the node stands.
PURE = {*ELEMENTWISE, "workgroup_id", "workgroup_count", "thread_id", "extract", "build", "splat", "reduce", "shared_base"}
