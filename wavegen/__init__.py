"""wavegen: GPU and CPU kernels from a few lines of Python on named dimensions."""

from .functions.function import function
from .ir import Error, bf16, f4e2m1, f8e4m3, f8e5m2, f8e8m0, f16, f32, i4, i8, i16, i32, i64, u4, u8, u32
from .ir import boolean as bool
from .language.dims import Size, dims
from .language.kernel import kernel
from .masks.tables import TileTables as _TileTables
from .ops.atomic import atomic_add, atomic_max, atomic_min
from .ops.bits import bitcast, pack, unpack
from .ops.composed import detach, logsumexp, mean, softmax
from .ops.control import iterate, when
from .ops.elementwise import (
    abs,
    ceil,
    cos,
    erf,
    exp,
    exp2,
    expm1,
    floor,
    log,
    log1p,
    log2,
    maximum,
    minimum,
    round,
    rsqrt,
    sigmoid,
    sin,
    sqrt,
    tanh,
    where,
)
from .ops.expression import Expression as Value
from .ops.memory import Memory, print, read, write
from .ops.mma import mma, sparse_mma
from .ops.random import random
from .ops.ranking import argmax, argmin, topk
from .ops.reduce import max, min, sum
from .ops.scan import cumsum, scan
from .ops.shape import full, index, rename, size
from .ops.take import take
from .runtime.block_mask import BlockMask
from .runtime.saving.saved_kernel import load
from .simulator import simulate
from .tuning import autotune

BlockMask._new_tables = _TileTables

__version__ = "0.2.0"

__all__ = [
    "BlockMask",
    "Error",
    "Memory",
    "Size",
    "Value",
    "abs",
    "argmax",
    "argmin",
    "atomic_add",
    "atomic_max",
    "atomic_min",
    "autotune",
    "bf16",
    "bitcast",
    "bool",
    "ceil",
    "cos",
    "cumsum",
    "detach",
    "dims",
    "erf",
    "exp",
    "exp2",
    "expm1",
    "f16",
    "f32",
    "f4e2m1",
    "f8e4m3",
    "f8e5m2",
    "f8e8m0",
    "floor",
    "full",
    "function",
    "i16",
    "i32",
    "i4",
    "i64",
    "i8",
    "index",
    "iterate",
    "kernel",
    "load",
    "log",
    "log1p",
    "log2",
    "logsumexp",
    "max",
    "maximum",
    "mean",
    "min",
    "minimum",
    "mma",
    "pack",
    "print",
    "random",
    "read",
    "rename",
    "round",
    "rsqrt",
    "scan",
    "sigmoid",
    "simulate",
    "sin",
    "size",
    "softmax",
    "sparse_mma",
    "sqrt",
    "sum",
    "take",
    "tanh",
    "topk",
    "u32",
    "u4",
    "u8",
    "unpack",
    "when",
    "where",
    "write",
]
