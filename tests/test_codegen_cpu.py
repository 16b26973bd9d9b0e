"""Each machine op on the CPU, against NumPy or torch."""

import math
import re

import numpy as np
import pytest
import torch
from machine_graphs import Machine, dtype_of, elementwise

from wavegen.codegen import build
from wavegen.ir import DTYPES, Vector, bf16, boolean, f16, f32, i32, i64
from wavegen.targets import TARGETS

TINY = 2.0**-126
EDGES = [0.0, 1e-45, 1e-40, TINY, 0.25, 0.5, 0.625, 1, 2, 3, 126, 127, 127.75, 128, 149, 2**24, 3.4e38, math.inf]
SPECIAL = torch.tensor([*EDGES, *(-x for x in EDGES), math.nan])
ALL_TORCH_DTYPES = [getattr(torch, dtype.torch_name) for dtype in DTYPES.values()]


def floats(seed, count=20_000):
    """Every binade, the ranges where approximations change over, and the special values."""
    generator = torch.Generator().manual_seed(seed)
    bits = torch.randint(-(2**31), 2**31, (count,), generator=generator).int().view(torch.float32)
    moderate = [torch.randn(count, generator=generator) * scale for scale in (1, 4, 50)]
    return torch.cat([SPECIAL, bits, *moderate])


def float_pairs():
    a, b = torch.cartesian_prod(SPECIAL, SPECIAL).T
    return torch.cat([a, floats(0), floats(1)]), torch.cat([b, floats(2), floats(3).round()])


def sample(dtype, *shape):
    numbers = torch.randint(-100, 100, shape, generator=torch.Generator().manual_seed(sum(shape)))
    return numbers > 0 if dtype == torch.bool else numbers.to(dtype)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def assert_within(ulps, actual, exact, name, atol=0.0):
    with np.errstate(all="ignore"):
        rounded = exact.astype(np.float32)
        same = (actual.numpy() == rounded) | (np.isnan(rounded) & actual.isnan().numpy())
        unit = np.spacing(np.abs(rounded)).astype(np.float64)
        near = np.abs(actual.numpy() - exact) <= np.maximum(ulps * unit, atol)
    wrong = np.flatnonzero(~(same | near))
    assert not len(wrong), f"{name} at {wrong[:5]}: {actual.numpy()[wrong[:5]]} for {exact[wrong[:5]]}"


@pytest.mark.parametrize("length", [1, 8])
def test_functions_hold_over_the_whole_range(length):
    references = {
        "exp2": (np.exp2, 2),
        "log2": (np.log2, 1),
        "log": (np.log, 1),
        "sqrt": (np.sqrt, 0.5),
        "rsqrt": (lambda x: 1 / np.sqrt(x), 2),
        "tanh": (np.tanh, 2),
        "erf": (np.vectorize(math.erf), 2),
        "sin": (np.sin, 1),
        "cos": (np.cos, 1),
        "floor": (np.floor, 0),
        "neg": (np.negative, 0),
        "abs": (np.abs, 0),
        "reciprocal": (np.reciprocal, 1),
    }
    hardest_to_reduce = torch.tensor([16367173 * 2.0**72, 16367173 * 2.0**73, 10741887 * 2.0**11])
    x = torch.cat([floats(0), torch.arange(20_000).double().mul(math.pi / 2).float(), hardest_to_reduce])
    results = elementwise(lambda m, x: [m.apply(op, x) for op in references], [x], length)
    for (op, (reference, ulps)), result in zip(references.items(), results):
        with np.errstate(all="ignore"):
            assert_within(ulps, result, reference(x.double().numpy()), op, atol=TINY if op == "exp2" else 0)
    assert results[0][x == -math.inf].tolist() == [0.0]


@pytest.mark.parametrize("length", [1, 5])
def test_float_arithmetic(length):
    references = {
        "add": (np.add, 0),
        "sub": (np.subtract, 0),
        "mul": (np.multiply, 0),
        "div": (np.divide, 0),
        "fast_div": (np.divide, 2),
        "rem": (np.fmod, 0),
        "min": (np.minimum, 0),
        "max": (np.maximum, 0),
        "pow": (np.power, 1),
    }
    comparisons = {"eq": torch.eq, "ne": torch.ne, "lt": torch.lt, "le": torch.le}
    a, b = float_pairs()
    results = elementwise(lambda m, a, b: [m.apply(op, a, b) for op in references | comparisons], [a, b], length)
    for (op, (reference, ulps)), result in zip(references.items(), results):
        with np.errstate(all="ignore"):
            assert_within(ulps, result, reference(a.double().numpy(), b.double().numpy()), op)
    for reference, result in zip(comparisons.values(), results[len(references) :]):
        assert_same(result, reference(a, b))


@pytest.mark.skipif(TARGETS["cpu"].vector_bytes < 32, reason="the host may have no FMA")
@pytest.mark.parametrize("length", [1, 16])
def test_fma_rounds_once(length):
    a = 1 + torch.arange(1, 65) * 2.0**-20
    (result,) = elementwise(lambda m, a, c: [m.apply("fma", a, a, c)], [a, -a * a], length)
    assert_same(result, (a.double() ** 2 - (a * a).double()).float())


@pytest.mark.parametrize(("dtype", "length"), [(torch.int32, 8), (torch.int64, 3), (torch.int32, 1)])
def test_integer_arithmetic(dtype, length):
    info = torch.iinfo(dtype)
    numbers = torch.tensor([info.min + 1, -12345, -7, -1, 1, 2, 7, 1000, info.max], dtype=dtype)
    a, b = torch.cartesian_prod(numbers, numbers).T
    operands = {"signed": (a, b), "natural": (a.abs(), b.abs()), "count": (a, b & info.bits - 1)}
    cases = {
        "add": a + b,
        "sub": a - b,
        "mul": a * b,
        "div": a.div(b, rounding_mode="trunc"),
        "rem": a.fmod(b),
        "min": a.minimum(b),
        "max": a.maximum(b),
        "and": a & b,
        "or": a | b,
        "xor": a ^ b,
        "eq": a == b,
        "ne": a != b,
        "lt": a < b,
        "le": a <= b,
        "ult": (a ^ info.min) < (b ^ info.min),
        "udiv": a.abs() // b.abs(),
        "urem": a.abs() % b.abs(),
        "shl": a << operands["count"][1],
        "shr": a >> operands["count"][1],
    }

    def apply(m, *inputs):
        first = {"udiv": 2, "urem": 2, "shl": 4, "shr": 4}
        return [m.apply(op, *inputs[first.get(op, 0) :][:2]) for op in cases]

    results = elementwise(apply, [x for pair in operands.values() for x in pair], length)
    for result, expected in zip(results, cases.values()):
        assert_same(result, expected)


@pytest.mark.parametrize("length", [1, 7, 16])
def test_casts(length):
    halves = torch.arange(-(2**15), 2**15).short()
    ties = torch.cat([(halves.int() << 16 | 0x8000), halves.view(torch.float16).float().view(torch.int32) | 0x1000])
    x = torch.cat([floats(0), ties.view(torch.float32), torch.tensor([2.0**31, -(2.0**31), 2.0**63, 2147483520])])
    halves = halves.repeat(4)[: len(x)]
    wide = torch.randint(-(2**62), 2**62, x.shape, generator=torch.Generator().manual_seed(0))
    inputs = [x, halves.view(torch.float16), halves.view(torch.bfloat16), wide, wide.int(), wide > 0]
    targets = {f32: [f16, bf16, i32, i64], f16: [f32], bf16: [f32], i64: [i32, f32], i32: [i64, f32]}
    targets[boolean] = [i32, i64, f32]
    results = elementwise(lambda m, *xs: [m.cast(x, to) for x in xs for to in targets[x.dtype]], inputs, length)
    for (source, to), result in zip([(x, to) for x in inputs for to in targets[dtype_of(x)]], results):
        if source.is_floating_point() and not to.is_float:
            low, high = to.limits
            assert result.tolist() == [0 if math.isnan(n) else int(min(max(n, low), high)) for n in source.tolist()]
        else:
            assert_same(result, source.to(result.dtype))


@pytest.mark.parametrize("length", [1, 3])
def test_constants_selects_and_bools(length):
    numbers = {f16: -0.333251953125, bf16: -math.inf, f32: math.nan, i32: -(2**31), i64: 2**62 + 1, boolean: True}
    p, q = sample(torch.bool, 30), sample(torch.bool, 31)[1:]
    inputs = [sample(getattr(torch, dtype.torch_name), 30) for dtype in numbers]

    def apply(m, p, q, *xs):
        return [m.select(p, x, numbers[x.dtype]) for x in xs] + [m.apply(op, p, q) for op in ("and", "or", "xor")]

    expected = [x.where(p, torch.tensor(number, dtype=x.dtype)) for x, number in zip(inputs, numbers.values())]
    for result, reference in zip(elementwise(apply, [p, q, *inputs], length), [*expected, p & q, p | q, p ^ q]):
        assert_same(result, reference)


@pytest.mark.parametrize("length", [1, 6, 8])
def test_reductions(length):
    x, n, p = sample(torch.float32, 40, length), sample(torch.int64, 40, length), sample(torch.bool, 40, length)
    x[range(length), range(length)] = math.nan
    p[0], p[1] = True, False
    cases = [
        (y, kind, f(y, 1)) for y in (x, n) for kind, f in (("add", torch.sum), ("min", torch.amin), ("max", torch.amax))
    ]
    cases += [(p, "and", p.all(1)), (p, "or", p.any(1))]
    m, tensors = Machine(), []
    row = m.id("workgroup_id")
    for source, kind, expected in cases:
        vector = m.load(m.tensor(dtype_of(source)), m.mul(row, length), length)
        m.store(m.emit("reduce", [vector], Vector(vector.dtype), kind=kind), m.tensor(vector.dtype, True), row)
        tensors += [source, torch.empty_like(expected)]
    m.run(tensors, workgroups=40)
    for result, (_, _, expected) in zip(tensors[1::2], cases):
        assert_same(result, expected)


@pytest.mark.parametrize("size", [3, 4, 8, 16])
def test_a_block_is_transposed_by_extract_and_build(size):
    m, tensors = Machine(), []
    for dtype in (torch.float32, torch.bfloat16):
        block = torch.arange(size * size).view(size, size).to(dtype)
        source, destination = m.tensor(dtype_of(block)), m.tensor(dtype_of(block), True)
        rows = [m.load(source, 0, size, shift=size * row) for row in range(size)]
        for column in range(size):
            m.store(m.vector([m.extract(row, column) for row in rows]), destination, 0, shift=size * column)
        tensors += [block, torch.empty_like(block)]
    m.run(tensors)
    for block, result in zip(tensors[0::2], tensors[1::2]):
        assert_same(result, block.T)


@pytest.mark.skipif(TARGETS["cpu"].vector_bytes < 32, reason="counts AVX2 instructions")
def test_hot_code_has_no_scalar_float_op_and_no_call():
    m = Machine()
    source, out = m.tensor(bf16), m.tensor(f16, True)
    rows = [m.cast(m.load(source, 0, 8, shift=100 * row), f32) for row in range(8)]
    for index in range(8):
        column = m.vector([m.extract(row, index) for row in rows])
        m.store(m.cast(m.apply("exp2", m.apply("max", column, rows[0])), f16), out, 0, shift=100 * index)
    names = re.findall(r"^\t(\w+)", build(m.program(), TARGETS["cpu"], "iree").asm, re.M)
    assert not [name for name in names if re.fullmatch(r"call.*|v(?!broadcast)\w+ss|v\w*(insr|extr|insertps).*", name)]
    assert sum("fmadd" in name for name in names) == 8 * 6


@pytest.mark.parametrize(("length", "per_element"), [(8, True), (5, True), (4, False), (1, False)])
def test_predicated_accesses_touch_nothing_else(length, per_element):
    m, tensors = Machine(), []
    mask = sample(torch.bool, 20, length if per_element else 1)
    mask[0], mask[1] = True, False
    row = m.id("workgroup_id")
    predicate = m.load(m.tensor(boolean), m.mul(row, mask.shape[1]), mask.shape[1])
    offset = m.sub(m.mul(row, length), 3)
    for dtype in ALL_TORCH_DTYPES:
        x = sample(dtype, 20, length)
        source, loaded, stored, staged = (m.tensor(dtype_of(x), written) for written in (False, True, True, True))
        whole = m.load(source, offset, length, shift=3)
        m.store(m.load(source, offset, length, predicate, shift=3), loaded, offset, shift=3)
        m.store(whole, stored, m.cast(offset, i64), predicate, shift=3)
        m.store_shared(m.constant(1, whole.type), 8, shift=1)
        m.store_shared(whole, 4, predicate, shift=5)
        m.store(m.load_shared(9, whole.type), staged, offset, shift=3)
        tensors += [x, *(torch.ones_like(x) for _ in range(3))]
    m.run([mask, *tensors], workgroups=20, shared_bytes=128)
    for x, loaded, stored, staged in zip(*[iter(tensors)] * 4):
        assert_same(loaded, x.where(mask, torch.zeros_like(x)))
        assert_same(stored, x.where(mask, torch.ones_like(x)))
        assert_same(staged, stored)


def test_false_predicates_spare_null_pointers():
    m = Machine()
    valid = m.apply("lt", m.vector([m.add(m.id("workgroup_id"), i) for i in range(8)]), 0)
    for dtype in (f32, bf16):
        empty, out = m.tensor(dtype, True), m.tensor(dtype, True)
        m.store(m.load(empty, 0, 8, valid), out, 0)
        m.store(m.constant(1, Vector(dtype, 8)), empty, 0, valid)
    tensors = [torch.ones(size, dtype=dtype) for dtype in (torch.float32, torch.bfloat16) for size in (0, 8)]
    m.run(tensors)
    assert tensors[1].tolist() == tensors[3].tolist() == [0] * 8


def test_loops_and_branches():
    m = Machine()
    out, stop = m.tensor(i32, True), m.id("workgroup_id")

    def step(index, total, count):
        def add():
            return [m.add(total, m.emit("splat", [index], total.type))]

        return [*m.branch(m.apply("eq", m.apply("and", index, 1), 0), add, lambda: [total]), m.add(count, 1)]

    total, count = m.loop(-4, m.sub(stop, 6), 3, [m.constant(0, Vector(i32, 2)), m.id("thread_id")], step)
    m.node("barrier")
    m.store(total, out, m.mul(stop, 4))
    m.store(m.emit("uniform", [count], count.type), out, m.mul(stop, 4), shift=2)
    m.branch(m.apply("lt", stop, 5), lambda: m.store(m.id("workgroup_count"), out, m.mul(stop, 4), shift=3))
    result = torch.zeros(30, 4, dtype=torch.int32)
    m.run([result], workgroups=30)
    ranges = [range(-4, stop - 6, 3) for stop in range(30)]
    expected = [[sum(i for i in r if i % 2 == 0)] * 2 + [len(r), 30 * (n < 5)] for n, r in enumerate(ranges)]
    assert result.tolist() == expected


def test_each_workgroup_has_the_whole_of_its_own_scratch():
    m, size = Machine(), TARGETS["cpu"].shared_bytes
    out, group, type = m.tensor(i32, True), m.id("workgroup_id"), Vector(i32, 16)
    m.loop(0, size, 64, [], lambda at: m.store_shared(m.emit("splat", [m.add(at, group)], type), at, align=64))
    (total,) = m.loop(
        0,
        size,
        64,
        [m.constant(0, type)],
        lambda at, x: [m.add(x, m.sub(m.load_shared(at, type, align=64), m.emit("splat", [at], type)))],
    )
    m.store(total, out, m.mul(group, 16))
    result = torch.zeros(32, 16, dtype=torch.int32)
    m.run([result], workgroups=32, shared_bytes=size)
    assert result.tolist() == [[group * size // 64] * 16 for group in range(32)]
