"""The MLIR's text, and what a user sees when the toolchain fails."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from machine_graphs import Machine

from wavegen.codegen import build, emit_mlir
from wavegen.ir import CompilerError, Error, Location, Vector, f32, i32
from wavegen.targets import TARGETS

ROUTES = [("cpu", "iree"), ("sm_80", "iree"), ("sm_90a", "driver"), ("gfx942", "iree")]


def doubling(file="model.py"):
    m = Machine()
    x, out = m.tensor(f32), m.tensor(f32, True)
    m.location = Location(file, 7)
    m.loop(0, m.scalar(), 4, [], lambda at: m.store(m.mul(m.load(x, at, 4), 2), out, at))
    return m


@pytest.mark.parametrize(("target", "launcher"), ROUTES)
def test_text_is_the_same_each_time_and_in_each_thread(target, launcher):
    def compile(_):
        program = doubling().program(threads=TARGETS[target].lanes)
        return emit_mlir(program, TARGETS[target], launcher), build(program, TARGETS[target], launcher)

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(compile, range(2))
    assert first == second
    assert [first[0].count(op) for op in ("scf.for", "vector.load", "arith.mulf", "vector.store")] == [1] * 4
    assert bool(first[1].vmfb) == (launcher == "iree")


def test_locations_are_optional():
    program = doubling().program()
    assert "loc(" not in emit_mlir(program, TARGETS["cpu"], "iree")
    lines = emit_mlir(program, TARGETS["cpu"], "iree", locations=True).splitlines()
    assert ['loc("model.py":7:0)' in line for line in lines if "arith.mulf" in line or "vector.load" in line] == [
        True
    ] * 2


@pytest.mark.parametrize(("target", "launcher"), ROUTES)
def test_names_and_paths_are_only_text(target, launcher):
    name = '"} \\ $0 %r1\n.entry injected é\0\udc80' + "x" * 300
    program = doubling(file=name).program(name=name, threads=TARGETS[target].lanes)
    assert "\n.entry injected" not in emit_mlir(program, TARGETS[target], launcher, locations=True)
    asm = build(program, TARGETS[target], launcher).asm
    assert "wavegen__0_r1_entry_injected_x" in asm and ".entry injected" not in asm


def test_print_points_to_the_simulator():
    m = doubling()
    m.node("print", [m.id("thread_id"), m.apply("lt", 0, 1)], dims=())
    with pytest.raises(Error, match=r'(?s)wg\.simulate.*"model.py", line 7'):
        build(m.program(), TARGETS["cpu"], "iree")


def test_only_cuda_has_a_driver():
    with pytest.raises(Error, match="cpu has no launcher 'driver'"):
        build(doubling().program(), TARGETS["cpu"], "driver")


def test_invalid_mlir_is_reported_in_one_line():
    m = Machine()
    m.node("add", [m.constant(1, i32), m.constant(1, Vector(i32, 2))], [Vector(i32)])
    with pytest.raises(CompilerError, match=r"^MLIR refused the kernel for cpu: 'arith.addi' op [^\n]{1,300}$"):
        build(m.program(), TARGETS["cpu"], "iree")


def test_a_failure_of_llvm_is_reported_in_one_line():
    m = Machine()
    m.store_shared(m.id("thread_id"), m.id("thread_id"))
    m.node("barrier")
    m.store(m.load_shared(m.id("workgroup_id"), Vector(i32)), m.tensor(i32, True), 0)
    with pytest.raises(CompilerError, match=r"^IREE could not compile the kernel for gfx942: [^\n]*memory[^\n]*$"):
        build(m.program(threads=64, shared_bytes=2**20), TARGETS["gfx942"], "iree")
