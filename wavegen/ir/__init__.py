"""Graphs, types and errors. This package imports nothing else of wavegen."""

from .errors import CompilerError, Error, Location, ScheduleError
from .graph import Block, Graph, Node, Value
from .printer import print_graph
from .program import Interface, Program, ScalarSlot, Summary, TensorMap, TensorSlot
from .types import DTYPES, DType, Tile, Type, Vector, bf16, boolean, f8e4m3, f16, f32, i8, i32, i64

__all__ = [
    "DTYPES",
    "Block",
    "CompilerError",
    "DType",
    "Error",
    "Graph",
    "Interface",
    "Location",
    "Node",
    "Program",
    "ScalarSlot",
    "ScheduleError",
    "Summary",
    "TensorMap",
    "TensorSlot",
    "Tile",
    "Type",
    "Value",
    "Vector",
    "bf16",
    "boolean",
    "f8e4m3",
    "f16",
    "f32",
    "i8",
    "i32",
    "i64",
    "print_graph",
]
