"""Under `torch.autocast`, an `mma` casts its float operands, as `torch.matmul` does."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence

import torch
from torch import get_autocast_dtype, is_autocast_enabled

from wavegen.formula import Formula
from wavegen.ir import DType, Value, bf16, f16, f32
from wavegen.ir.attributes import TENSOR


def autocast_dtype(args: Iterable[object]) -> torch.dtype | None:
    """That of the tensors' device, if autocast is on there."""
    for x in args:
        if isinstance(x, torch.Tensor):
            device = "cuda" if x.is_cuda else "cpu"
            return get_autocast_dtype(device) if is_autocast_enabled(device) and not x.is_meta else None
    return None


def autocast_state() -> Hashable:
    """The same for both kinds of device, with no look at the arguments."""
    on_cpu, on_cuda = is_autocast_enabled("cpu"), is_autocast_enabled("cuda")
    return on_cpu and get_autocast_dtype("cpu"), on_cuda and get_autocast_dtype("cuda")


def mere_operands(formula: Formula, sources: Sequence[int], dtype: DType) -> list[int]:
    """The arguments that are only multiplied, in this dtype. Cast before the call, they are loaded at its full speed.

    `sources` has the place of each parameter's argument.
    """
    users = formula.graph.users()

    def is_only_multiplied(value: Value) -> bool:
        if value.dtype not in (f16, bf16, f32):
            return False
        return all(
            is_only_multiplied(user.result)
            if user.op in ("cast", "lookup")
            else user.op == "mma" and value.dtype is dtype
            for user in users[value]
        )

    reads = [node for node in formula.graph.walk() if node.op == "read" and node.result.dtype is not dtype]
    place = {each.name: source for each, source in zip(formula.parameters, sources)}
    others = {place[node[TENSOR]] for node in reads if not is_only_multiplied(node.result)}
    return sorted({place[node[TENSOR]] for node in reads} - others)
