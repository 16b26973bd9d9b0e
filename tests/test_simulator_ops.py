"""Arithmetic, control, tensors and printing in the simulator."""

import math

import pytest
import torch
from simulated_graphs import FROM_TORCH, Machine, fault

from wavegen.ir import Error, Location, Value, Vector, f32, i32
from wavegen.simulator import active_simulation, simulate
from wavegen.targets.instructions import WgmmaCommit

pytestmark = pytest.mark.filterwarnings("error")

FLOATS = torch.tensor([0.0, -0.0, 1.0, -1.5, 2.5, 1.00390625, 1.01171875, 7e4, 3e9, -3e9, 3.4e38, math.inf, math.nan])
INTEGERS = torch.tensor([7, -7, 0, 1, -1, 100, 2**31 - 1, -(2**31) + 1], dtype=torch.int32)


def elementwise(compute, dtype, *inputs):
    """The results with an element in each lane, and again with each element the same in all lanes."""
    results = []
    for per_lane in (True, False):
        out = torch.zeros(len(inputs[0]), dtype=dtype)
        m = Machine(out, *inputs)
        for position in [m.apply("urem", m.lane, len(out))] if per_lane else range(len(out)):
            values = [m.load(1 + slot, position) for slot in range(len(inputs))]
            m.store(compute(m, *(x if per_lane else m.emit("uniform", [x], x.type) for x in values)), 0, position)
        m.run()
        results.append(out)
    torch.testing.assert_close(*results, equal_nan=True)
    return results[0]


@pytest.mark.parametrize(
    ("op", "reference", "arity"),
    [
        *((op, getattr(torch, op), 1) for op in "neg abs floor exp2 log2 log sqrt rsqrt tanh erf sin cos".split()),
        *((op, getattr(torch, op), 2) for op in "add sub mul div pow eq ne lt le".split()),
        ("fast_div", torch.div, 2),
        ("reciprocal", torch.reciprocal, 1),
        ("rem", lambda a, b: a.double().fmod(b.double()).float(), 2),
        ("min", torch.minimum, 2),
        ("max", torch.maximum, 2),
        ("fma", lambda a, b, c: (a.double() * b + c).float(), 3),
    ],
)
def test_float_ops(op, reference, arity):
    inputs = [FLOATS.roll(3 * i) for i in range(arity)]
    expected = reference(*inputs)
    found = elementwise(lambda m, *x: m.apply(op, *x), expected.dtype, *inputs)
    torch.testing.assert_close(found, expected, equal_nan=True)


@pytest.mark.parametrize(
    ("op", "reference"),
    [
        ("add", torch.add),
        ("mul", torch.mul),
        ("div", lambda a, b: torch.div(a, b, rounding_mode="trunc")),
        ("rem", torch.fmod),
        ("min", torch.minimum),
        ("xor", torch.bitwise_xor),
        ("ult", lambda a, b: a.long() % 2**32 < b.long() % 2**32),
    ],
)
def test_integer_ops(op, reference):
    others = torch.tensor([2, 2, -3, 5, 7, -9, 3, 4], dtype=torch.int32)
    expected = reference(INTEGERS, others)
    assert torch.equal(elementwise(lambda m, a, b: m.apply(op, a, b), expected.dtype, INTEGERS, others), expected)


def test_shift_right_keeps_the_sign():
    assert torch.equal(elementwise(lambda m, a: m.apply("shr", a, 2), torch.int32, INTEGERS), INTEGERS >> 2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_casts_round_as_torch_does(dtype):
    narrow = elementwise(lambda m, x: m.cast(x, FROM_TORCH[dtype]), dtype, FLOATS)
    wide = elementwise(lambda m, x: m.cast(x, f32), torch.float32, narrow)
    torch.testing.assert_close(wide, FLOATS.to(dtype).float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_casts_to_integers_saturate(dtype):
    limits = torch.iinfo(dtype)
    expected = [0 if math.isnan(x) else int(min(max(x, limits.min), limits.max)) for x in FLOATS.tolist()]
    assert elementwise(lambda m, x: m.cast(x, FROM_TORCH[dtype]), dtype, FLOATS).tolist() == expected


@pytest.mark.parametrize("op", ["div", "rem", "udiv", "urem"])
def test_division_by_zero_names_the_line(op):
    m = Machine()
    m.location = Location(__file__, 1)
    m.apply(op, 5, m.lane)
    with fault("(?s)by zero.*line 1.*Arithmetic, control") as caught:
        m.run()
    assert caught.value.location == m.location


@pytest.mark.parametrize(("target", "lanes"), [("sm_80", 32), ("gfx942", 64)])
def test_reduce_and_shuffle_sum_a_wave(target, lanes):
    x, out = torch.arange(2 * lanes * 4, dtype=torch.int32), torch.zeros(2, dtype=torch.int32)
    m = Machine(x, out, waves=2, target=target)
    total = m.emit("reduce", [m.load(0, m.mul(m.thread, 4), 4, align=16)], Vector(i32), kind="add")
    for bit in range(lanes.bit_length() - 1):
        total = m.add(total, m.emit("shuffle", [total], total.type, distance=1 << bit))
    m.store(total, 1, m.wave)
    assert m.run()["shuffle"] == 2 * math.log2(lanes)
    assert out.tolist() == x.view(2, -1).sum(1).tolist()


def test_loops_carry_in_parallel_and_branches_give_results():
    out = torch.zeros(3, dtype=torch.int32)
    m = Machine(out)
    m.block.arguments.append(steps := Value(Vector(i32)))
    a, b = m.loop(0, m.mul(steps, m.workgroup), 1, [m.constant(0), m.constant(1)], lambda _, a, b: [b, m.add(a, b)])
    m.store(*m.branch(m.apply("eq", m.workgroup, 1), lambda: [a], lambda: [b]), 0, m.workgroup)
    assert m.run(3, [5])["add"] == 15
    assert out.tolist() == [1, 5, 89]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda m: m.loop(0, m.lane, 1, [], lambda _: None), "same bounds in all lanes"),
        (lambda m: m.loop(0, 4, 0, [], lambda _: None), "step of 0"),
        (lambda m: m.only(m.lane, 0, m.barrier), "same condition in all lanes"),
        (lambda m: m.do(WgmmaCommit()), "does not exist on sm_80"),
        (lambda m: m.apply("neg", m.load(0, 0)), "only be moved"),
        (lambda m: m.load(0, m.lane, shift=1), "out of bounds: offset 32"),
        (lambda m: m.load(0, -1), "out of bounds: offset -1"),
        (lambda m: m.load(0, 4, 8, align=16), "misaligned"),
        (lambda m: m.store(m.load(0, 0), 0, 1), "not marked as written"),
    ],
)
def test_faults_of_one_wave(build, message):
    m = Machine(torch.zeros(32, dtype=torch.float16), target="sm_80", written=False)
    build(m)
    with fault(message):
        m.run()


def test_views_are_addressed_from_their_first_element():
    whole = torch.zeros(6, 10)
    m = Machine(torch.arange(8.0).expand(4, 8), whole[1:5, 1:9])
    m.store(m.load(0, m.apply("urem", m.lane, 8)), 1, m.offset(m.lane, [(8, 1), (4, 10)]))
    m.run()
    assert torch.equal(whole, torch.nn.functional.pad(torch.arange(8.0).expand(4, 8), (1, 1, 1, 1)))


def test_the_gap_between_rows_is_out_of_bounds():
    m = Machine(torch.zeros(4, 10)[:, :8])
    m.load(0, 7, 2)
    with fault("offset 8 is not an element of t0"):
        m.run()


def test_a_false_predicate_touches_nothing_and_gives_zero():
    out = torch.ones(32, dtype=torch.bool)
    m = Machine(torch.ones(5, dtype=torch.bool), torch.zeros(0), out)
    m.load(1, m.lane, 1, m.apply("lt", m.lane, 0))
    m.store(m.load(0, m.lane, 1, m.apply("lt", m.lane, 5)), 2, m.lane, m.apply("lt", m.lane, 30))
    m.run()
    assert out.tolist() == [True] * 5 + [False] * 25 + [True] * 2


def test_print_shows_the_valid_part_of_a_tile_once(capsys):
    m = Machine(waves=2)
    m.location = Location("kernel.py", 7)
    row, column = m.add(m.wave, 4), m.lane
    value = m.mad(row, 10, column)
    m.node("print", [value, m.apply("lt", column, 3), m.constant(2), row, column], dims=("B", "M", "N"))
    m.node("print", [value, m.apply("le", column, m.wave), row, column], dims=("M", "N"))
    m.node("print", [m.constant(1.5, f32), m.apply("eq", column, 0)], dims=())
    m.run()
    place = 'in workgroup 0, File "kernel.py", line 7'
    assert capsys.readouterr().out.splitlines() == [
        f"i32[B=2, M=4:6, N=0:3] {place}",
        "[[40 41 42]",
        " [50 51 52]]",
        f"i32[M=4:6, N=0:2] {place}",
        "[[40 --]",
        " [50 51]]",
        f"f32 {place}",
        "1.5",
    ]


def test_simulate_nests_and_ends():
    with simulate("sm_80") as outer:
        with simulate("gfx942"):
            assert active_simulation().target.lanes == 64
        assert active_simulation() is outer
    assert active_simulation() is None


@pytest.mark.parametrize(("target", "message"), [("cpu", "runs GPU targets"), ("sm_70", "unknown target")])
def test_simulate_refuses_other_targets(target, message):
    with pytest.raises(Error, match=message), simulate(target):
        pass
