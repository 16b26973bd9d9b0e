"""The code that GPU targets get, read as text and assembled by ptxas where there is one."""

import re
import shutil
import subprocess

import pytest
from machine_graphs import Machine

from wavegen.codegen import build
from wavegen.ir import DTYPES, CompilerError, TensorMap, Vector, bf16, boolean, f16, f32, i32, i64
from wavegen.ir.opcodes import ARITHMETIC
from wavegen.targets import TARGETS
from wavegen.targets import instructions as isa

INTEGER_ONLY = {"udiv", "urem", "and", "or", "xor", "shl", "shr"}
ON_INTEGERS = {"add", "sub", "mul", "div", "rem", "min", "max", *INTEGER_ONLY}
MAPS = (TensorMap(0, (1, 0), (64, 128), 128),)


def compiled(machine, target="sm_90a", launcher="driver", **options):
    options = {"threads": 128, "shared_bytes": 4096} | options
    return build(machine.program(**options), TARGETS[target], launcher).asm


def count(pattern, asm):
    return len(re.findall(pattern, asm))


@pytest.fixture
def assemble(tmp_path):
    """What ptxas says of some PTX, which must have no spill and no note of lost speed."""
    if shutil.which("ptxas") is None:
        pytest.skip("no ptxas")

    def run(ptx, architecture="sm_90a", may_spill=False):
        (tmp_path / "kernel.ptx").write_text(ptx)
        command = ["ptxas", "-v", f"-arch={architecture}", "kernel.ptx"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0 and "C75" not in done.stderr and "warning" not in done.stderr, done.stderr
        assert may_spill or " 0 bytes spill stores" in done.stderr
        return done.stderr

    return run


def every_op():
    m = Machine()
    thread, group = m.id("thread_id"), m.id("workgroup_id")
    slots = {dtype: (m.tensor(dtype), m.tensor(dtype, True)) for dtype in DTYPES.values()}
    shifts = iter(range(0, 10**6, 16))
    valid = m.apply("lt", m.add(thread, m.id("shared_base")), m.add(group, m.id("workgroup_count")))

    def keep(value):
        m.store(value, slots[value.dtype][1], thread, shift=next(shifts))

    def fresh(dtype, length):
        return m.load(slots[dtype][0], thread, length, shift=next(shifts))

    for op, definition in ARITHMETIC.items():
        arity = definition.arity.start
        dtypes = [f32] * (op not in INTEGER_ONLY) + [i32, i64] * (op in ON_INTEGERS)
        for dtype in [i32] if op == "mulhi" else dtypes:
            keep(m.apply(op, *[fresh(dtype, 2) for _ in range(arity)]))
    casts = {f32: [i32, i64], i32: [i64, f32], i64: [i32, f32], boolean: [i32, f32]}
    for narrow in [dtype for dtype in slots if dtype not in casts]:
        wide = f32 if narrow.is_float else i32
        casts[narrow] = [wide]
        casts[wide].append(narrow)
    for dtype, (source, destination) in slots.items():
        for length in (1, 3, 4):
            for result in casts[dtype]:
                keep(m.cast(fresh(dtype, length), result))
            chosen = m.select(fresh(boolean, length), m.load(source, thread, length, valid, shift=-2), 1)
            m.store(chosen, destination, m.cast(thread, i64), valid, shift=2**32)
            m.store_shared(chosen, thread, valid, shift=8, align=dtype.bytes)
            m.node("barrier")
            keep(m.load_shared(group, chosen.type, align=dtype.bytes))
    for dtype in (f32, i32, i64):
        for kind in ("add", "min", "max"):
            total = m.emit("reduce", [fresh(dtype, 5)], Vector(dtype), kind=kind)
            keep(m.emit("shuffle", [total], total.type, distance=4))
    keep(m.emit("reduce", [fresh(boolean, 3)], Vector(boolean), kind="or"))
    keep(m.emit("uniform", [thread], thread.type))
    return m


@pytest.mark.parametrize(("target", "launcher", "card"), [("sm_90a", "iree", "sm_90a"), ("sm_80", "driver", "sm_89")])
def test_every_op_assembles(target, launcher, card, assemble):
    """This program has no schedule, so its registers are ptxas's own choice."""
    assert "Used" in assemble(compiled(every_op(), target, launcher), card, may_spill=True)


def test_every_op_compiles_for_amd():
    assert ".amdhsa_kernel wavegen_test" in compiled(every_op(), "gfx942", "iree")


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_accesses_are_one_instruction_with_the_shift_as_immediate(target):
    m = Machine()
    source, destination, offset = m.tensor(bf16), m.tensor(bf16, True), m.mul(m.id("thread_id"), m.scalar())
    valid = m.apply("lt", offset, m.scalar())
    for shift, predicate in ((8, []), (16, []), (24, [valid]), (32, [valid])):
        value = m.load(source, offset, 8, *predicate, shift=shift, align=16)
        m.store_shared(value, offset, *predicate, shift=2 * shift, align=16)
        m.node("barrier")
        value = m.load_shared(offset, value.type, shift=2 * shift, align=16)
        m.store(value, destination, offset, *predicate, shift=shift, align=16)
    ptx = compiled(m, target)
    for name in ("ld.global.nc", "st.global", "ld.shared", "st.shared"):
        accesses = re.findall(rf"{name}\.(v4\.b32|v2\.b64)?.*\[%\w+\+(\d+)\]", ptx)
        assert [int(shift) for wide, shift in accesses if wide] == [16, 32, 48, 64], name
    assert count(r"@%p\d+ (ld|st)\.", ptx) == 6 and "bra" not in ptx


@pytest.mark.parametrize(
    ("function", "instruction", "times"),
    [
        (lambda m, a, b: m.apply("exp2", a), "ex2.approx.ftz.f32", 4),
        (lambda m, a, b: m.apply("reciprocal", a), "rcp.approx.ftz.f32", 4),
        (lambda m, a, b: m.apply("fast_div", a, b), "div.full.f32", 4),
        (lambda m, a, b: m.apply("div", a, b), "div.rn.f32", 4),
        (lambda m, a, b: m.apply("sqrt", a), "sqrt.rn.f32", 4),
        (lambda m, a, b: m.apply("max", a, b), "max.NaN.f32", 4),
        (lambda m, a, b: m.emit("reduce", [a], Vector(f32), kind="min"), "min.NaN.f32", 3),
        (lambda m, a, b: m.mad(a, b, a), "fma.rn.f32", 4),
        (lambda m, a, b: m.cast(a, bf16), "cvt.rn.bf16x2.f32", 2),
        (lambda m, a, b: m.cast(a, f16), "cvt.rn.f16x2.f32", 2),
    ],
)
def test_float_ops_are_one_instruction(function, instruction, times):
    m = Machine()
    result = function(m, *[m.load(m.tensor(f32), 0, 4, align=16) for _ in range(2)])
    m.store(result, m.tensor(result.dtype, True), 0, align=16)
    assert re.findall(r"^\s*((?!ld\.|st\.)\w[\w.]*\.f32)\s", compiled(m, "sm_80"), re.M) == [instruction] * times


def pipelined_product(columns, dtype, chained):
    """A producer warpgroup and two consumers, whose accumulator stays in flight across the back edge."""
    m = Machine()
    m.tensor(dtype)
    out, steps, thread = m.tensor(dtype, True), m.scalar(), m.id("thread_id")
    group = m.emit("uniform", [m.apply("shr", thread, 7)], thread.type)
    accumulator = Vector(f32, columns // 2)

    def produce(step):
        m.instruction(isa.MbarrierWait(), 8, m.apply("and", step, 1))
        m.instruction(isa.MbarrierExpect(16384), 0)
        m.instruction(isa.TmaLoad(0), 1024, 0, step, m.id("workgroup_id"))

    def producer():
        m.instruction(isa.SetRegisters(24, more=False))
        m.branch(m.apply("lt", m.emit("uniform", [thread], thread.type), 32), lambda: m.loop(0, steps, 1, [], produce))

    def chain(step, lefts, *result):
        right = m.cast(m.mad(step, 1024, m.id("shared_base")), i64)
        registers = m.instruction(isa.WgmmaFence(), *result, *lefts, types=[x.type for x in (*result, *lefts)])
        result, lefts = registers[: len(result)], registers[len(result) :]
        for link, left in enumerate(lefts or [right] * 4):
            record = isa.Wgmma(columns, dtype, False, bool(lefts))
            result = m.instruction(record, left, m.add(right, 2 * link), *result, types=[accumulator])
        m.instruction(isa.WgmmaCommit())
        return result

    def consume(step, total):
        m.instruction(isa.MbarrierWait(), 0, m.apply("and", step, 1))
        lefts = []
        if chained:
            scores, total = m.instruction(isa.WgmmaWait(0), *chain(step, []), total, types=[accumulator] * 2)
            weights = m.cast(m.apply("exp2", scores), dtype)
            lefts = [m.vector([m.extract(weights, at + i) for i in range(8)]) for at in range(0, columns // 2, 8)]
            total = m.mul(total, m.emit("splat", [m.extract(scores, 0)], accumulator))
        result = m.instruction(isa.WgmmaWait(1), *chain(step, lefts, total), types=[accumulator])
        m.instruction(isa.MbarrierArrive(), 8, m.apply("lt", 0, step))
        return result

    def consumer():
        m.instruction(isa.SetRegisters(240, more=True))
        total = m.loop(0, steps, 1, [m.constant(0, accumulator)], consume)
        (total,) = m.instruction(isa.WgmmaWait(0), *total, types=[accumulator])
        m.store(m.cast(total, dtype), out, m.mul(thread, columns // 2), align=16)

    m.branch(m.apply("eq", group, 0), producer, consumer)
    return m


@pytest.mark.parametrize(
    ("columns", "dtype", "chained", "threads", "registers"),
    [(256, bf16, False, 384, 168), (128, f16, False, 256, 240), (128, bf16, True, 384, 168)],
)
def test_wgmma_chains_stay_asynchronous(columns, dtype, chained, threads, registers, assemble):
    ptx = compiled(pipelined_product(columns, dtype, chained), threads=threads, maps=MAPS)
    assert count("wgmma.mma_async", ptx) == (12 if chained else 4)
    assert f"Used {registers} registers" in assemble(ptx)


def test_only_setmaxnreg_caps_the_registers():
    m = Machine()
    m.store(m.id("thread_id"), m.tensor(i32, True), 0)
    assert not re.search("maxnreg|minnctapersm|reqnctapercluster", compiled(m))


def ampere_instructions():
    m = Machine()
    source, out, thread = m.tensor(f16), m.tensor(f32, True), m.id("thread_id")
    m.instruction(isa.CopyAsync(source), thread, thread, m.apply("lt", thread, 5))
    m.instruction(isa.CopyCommit())
    m.instruction(isa.CopyWait(1))
    m.instruction(isa.WaveSync())
    m.instruction(isa.NamedBarrier(64), 1)
    m.instruction(isa.NamedBarrier(64, wait=False), thread)
    for dtype in (f16, bf16):
        a, b, c = (m.instruction(isa.LoadMatrix(n, n == 2), thread, types=[Vector(dtype, 2 * n)])[0] for n in (4, 2, 1))
        start = m.emit("splat", [m.cast(m.extract(c, 1), f32)], Vector(f32, 4))
        (product,) = m.instruction(isa.MmaSync(dtype), a, b, start, types=[start.type])
        m.store(product, out, thread, shift=1024 * (dtype == f16))
    return m


def test_ampere_instructions(assemble):
    ptx = compiled(ampere_instructions(), "sm_80")
    assert count(r"mma\.sync\.aligned\.m16n8k16\.row\.col\.f32\.(b?f16)\.\1\.f32", ptx) == 2
    assert re.findall(r"ldmatrix\S*m8n8\.(\S*)\.shared", ptx) == ["x4", "x2.trans", "x1"] * 2
    assert all("Used" in assemble(ptx, card) for card in ("sm_80", "sm_90", "sm_120"))


@pytest.mark.parametrize("launcher", ["driver", "iree"])
def test_hopper_instructions(launcher, assemble):
    m = ampere_instructions()
    thread, group = m.id("thread_id"), m.id("workgroup_id")
    once = [
        (isa.PrefetchMap(0),),
        (isa.MbarrierInit(2), 8),
        (isa.MbarrierExpect(1024), 8),
        (isa.TmaLoad(0), 0, 8, group),
        (isa.TmaLoad(0, multicast=3), 0, 8, 1, 2, 3, 4, group),
        (isa.TmaStore(0), 0, group, 0),
        (isa.TmaStoreWait(0),),
        *((isa.MbarrierArrive(cluster), 8, m.apply("lt", group, 1)) for cluster in (1, 2, 2)),
    ]
    others = [(isa.MbarrierInitFence(),), (isa.ClusterSync(),), (isa.ProxyFence(),), *[(isa.MbarrierWait(), 8, 0)] * 2]
    for instruction in once + others:
        m.instruction(*instruction)
    for length in (1, 2, 4):
        (remote,) = m.instruction(isa.LoadFromCluster(), thread, group, types=[Vector(f32, length)])
        m.store(remote, 1, group, shift=4 * length)
        m.instruction(isa.StoreMatrix(length, length == 2), m.load(0, thread, 2 * length), thread)
    values = [m.load(0, thread, 3), m.load(1, thread), m.cast(thread, i64), m.apply("lt", thread, 3)]
    for value in m.instruction(isa.Pin(), *values, types=[value.type for value in values]):
        m.store(value, m.tensor(value.dtype, True), thread)
    ptx = compiled(m, launcher=launcher, maps=MAPS, cluster=2)
    assert count("elect.sync", ptx) == len(once)
    assert ".reqnctapercluster 2, 1, 1" in ptx and ".shared .align 1024" in ptx
    assert count(r"\.param \.align 64 \.b8 \w+\[128\]", ptx) == (launcher == "driver")
    assert " 0 bytes stack frame" in assemble(ptx)  # so no map was copied, which TMA could not read


@pytest.mark.parametrize("dtype", [f16, bf16])
@pytest.mark.parametrize(("size", "depth"), [(16, 16), (32, 8)])
def test_mfma(size, depth, dtype):
    m = Machine()
    thread, type = m.id("thread_id"), Vector(f32, size * size // 64)
    a, b = (m.load(m.tensor(dtype), thread, 4) for _ in range(2))
    (product,) = m.instruction(isa.Mfma(size, dtype), a, b, m.constant(0, type), types=[type])
    m.store(product, m.tensor(f32, True), thread)
    assert count(f"v_mfma_f32_{size}x{size}x{depth}_{dtype}", compiled(m, "gfx942", "iree")) == 1


@pytest.mark.parametrize(
    ("target", "record"), [("cpu", isa.WaveSync()), ("gfx942", isa.CopyCommit()), ("sm_80", isa.Mfma(16, f16))]
)
def test_another_targets_instruction_is_refused(target, record):
    m = Machine()
    m.instruction(record)
    with pytest.raises(CompilerError, match=f"{target} has no {type(record).__name__}"):
        compiled(m, target, "iree")
