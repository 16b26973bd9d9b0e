"""Ops are held to their definitions, after every pass."""

import copy
import pickle

import pytest
import torch
from random_programs.verifying import PASSES

import wavegen as wg
from wavegen import pipeline
from wavegen.ir import CompilerError, Graph, Tile, Vector, i32
from wavegen.ir.attributes import DECLARED
from wavegen.ir.builder import Builder
from wavegen.ir.divided import Divided, divisor_of, undivided
from wavegen.ir.opcodes import LEVELS
from wavegen.ir.verifier import verify
from wavegen.simplify.erf import _Erf


def graph_with(level, op, count, **attrs):
    builder, type = Builder(), Vector(i32) if level in ("fragment", "machine") else Tile(i32)
    builder.node(op, [builder.constant(1, type)] * count, [type], **attrs)
    return Graph("test", level, builder.block)


@pytest.mark.parametrize(
    "level, op, count, attrs, fault",
    [
        ("machine", "size", 0, {"dim": "M"}, "no such op"),
        ("machine", "add", 3, {}, r"takes \(a, b\), but has 3"),
        ("tile", "write", 1, {}, "but has 1"),
        ("traced", "size", 0, {}, "lacks `dim`"),
        ("traced", "size", 0, {"dim": "M", "dims": ("M",)}, "no attribute `dims`"),
        ("traced", "min", 2, {"exact": True}, "no attribute `exact`"),
        ("traced", "size", 0, {"dim": 3}, "`dim` is 3"),
        ("traced", "read", 0, {"tensor": 0}, "`tensor` is 0"),
        ("machine", "prefetch", 1, {"tensor": "x", "shift": 0}, "`tensor` is 'x'"),
        ("traced", "rename", 1, {"names": (("M", "N", "K"),)}, "`names` is"),
        ("tile", "read", 0, {"access": "x"}, "`access` is 'x'"),
        ("tile", "for", 3, {"over": "rows"}, "`over` is 'rows'"),
    ],
)
def test_a_node_that_departs_from_its_definition_is_refused(level, op, count, attrs, fault):
    with pytest.raises(CompilerError, match=f"bad `{op}` at the {level} level: .*{fault}"):
        verify(graph_with(level, op, count, **attrs))


def test_ops_and_keys_name_the_same_attributes():
    named = {(name, level) for level, ops in LEVELS.items() for op in ops.values() for name in op.allowed}
    assert named <= DECLARED.keys()
    assert {name for name, _ in named} == {name for name, _ in DECLARED}


def test_a_fault_is_laid_at_the_pass_that_made_it(monkeypatch):
    (rows,) = wg.dims("rows")

    @wg.kernel(grid={rows: 32})
    def spoiled(x: wg.Memory[rows]):
        wg.write(wg.erf(wg.read(x)), x)

    monkeypatch.setattr(_Erf, "on_erf", lambda self, node: self.builder.emit("erf", [], node.result.type))
    with pytest.raises(CompilerError, match="after simplify_erf, .* bad `erf`"):
        spoiled.compile(torch.ones(32), target="sm_80").scheduled  # noqa: B018
    assert all(hasattr(getattr(pipeline, name), "__wrapped__") for name in PASSES)


def test_a_divided_dim_keeps_its_parts_when_copied():
    for dim in (copy.deepcopy(Divided("K", 2)), pickle.loads(pickle.dumps(Divided("K", 2)))):
        assert (dim, undivided(dim), divisor_of(dim)) == ("K/2", "K", 2)
