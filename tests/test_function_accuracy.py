"""The bounds and the casts that docs/accuracy.md states."""

import math
import operator
import re
from pathlib import Path

import pytest
import torch
from support import Machine, assert_equal, blank, guarded

import wavegen as wg
from wavegen.ops import elementwise

R, N = wg.dims("R N")

PAGE = (Path(__file__).parents[1] / "docs" / "accuracy.md").read_text()
ROWS = re.findall(r"^\| `(?:wg\.|x )(\S+?)(?: y)?` \| (\d.*?) \| (\d.*?) \| (.*?) \|$", PAGE, re.MULTILINE)
OPERATORS = {"/": operator.truediv, "**": operator.pow}
F8 = torch.float8_e4m3fn
SMALLEST_NORMAL = 2.0**-126


def apply(library, name, x, y):
    return OPERATORS[name](x, y) if name in OPERATORS else getattr(library, name)(x)


@wg.kernel(grid={N: 512})
def functions(x: wg.Memory[N], y: wg.Memory[N], out: wg.Memory[R, N]):
    for row, (name, *_) in enumerate(ROWS):
        wg.write(apply(wg, name, wg.read(x), wg.read(y)), out, at={R: row})


def rank(x):
    """Among all f32."""
    bits = x.view(torch.int32).long()
    return torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


def test_every_function_has_a_bound():
    public = {name for name in wg.__all__ if "Elementwise" in (getattr(elementwise, name, None).__doc__ or "")}
    assert {name for name, *_ in ROWS} == public | OPERATORS.keys()


def test_each_function_keeps_its_bound(machine):
    count = 2**12 if machine.simulated else 2**17
    anywhere = torch.randint(-(2**31), 2**31, (count,)).int().view(torch.float32)
    special = torch.tensor([0, -0.0, 1, -1, math.inf, -math.inf, math.nan, SMALLEST_NORMAL, 1e-45, -87.3, 88.7])
    x = torch.cat([anywhere, torch.randn(count), torch.rand(count) * 200 - 100, special])
    y = (torch.rand(len(x)) * 270 - 145) / x.abs().log2()  # so that the powers cover the whole range
    y[::2] = y[::2].round()
    machine.run(functions, x, y, out := blank(len(ROWS), len(x)))
    faults = []
    for actual, (name, on_cpu, on_gpu, subnormal) in zip(out, ROWS):
        expected = apply(torch, name, x.double(), y.double()).float()
        base, slope = re.fullmatch(
            r"(\d+)(?: \+ (\S+) abs\(x\))?", on_cpu if machine.name == "cpu" else on_gpu
        ).groups()
        bound = int(base) + float(slope or 0) * x.abs().nan_to_num().clamp(max=104)  # beyond which exp is 0 or inf
        errors = (rank(actual) - rank(expected)).abs()
        right = torch.where(expected.isnan(), actual.isnan(), errors <= bound)
        if subnormal == "may be 0":
            right |= (actual == 0) & (rank(expected) <= rank(torch.tensor(SMALLEST_NORMAL)) + bound)
        if not right.all():
            worst = (errors * ~right).argmax()
            faults.append(f"{name} is off by {errors[worst]} ulp at x={x[worst]:.9g}, y={y[worst]:.9g}")
    assert not faults


def test_tanh_gives_the_same_bits_beside_any_neighbours(machine):
    @wg.kernel(grid={N: 4096})
    def tanh(x: wg.Memory[N], out: wg.Memory[N]):
        wg.write(wg.tanh(wg.read(x)), out)

    x = (torch.rand(4096) * 1.24 - 0.62).index_fill(0, torch.tensor(1), -0.0).repeat(2)
    x[4096::4] = torch.randn(1024) * 4
    machine.run(tanh, x, out := blank(len(x)))
    assert (rank(out) - rank(x.double().tanh().float())).abs().max() <= 2 and out[1].signbit()
    assert torch.equal(*out.view(2, -1, 4)[:, :, 1:])


FLOATS = [math.nan, math.inf, -math.inf, 3.4e38, -3.4e38, 2.0**63, -(2.0**63), 2.0**31, -3e9, 65520, 500, -129, 127.9]
FLOATS += [-0.9, 2.5, -0.0]
INTEGERS = [2**63 - 1, -(2**63), 2**32 + 5, 2**31, -(2**31) - 1, 65520, -65520, 500, 256, 128, -129, 0, 17, 19, -1, 3]
SOURCES = [torch.float32, torch.bfloat16, torch.float16, F8, torch.int64, torch.int32, torch.int8]
RESULTS = [*SOURCES, torch.bool]


@wg.kernel(grid={N: 16})
def casts(x: wg.Memory[N], floats: wg.Memory[R, N], integers: wg.Memory[R, N], *, constant=None):
    value = wg.read(x) if constant is None else wg.full([N], constant, x.dtype)
    for row, dtype in enumerate(RESULTS):
        wg.write(value.to(dtype), floats if dtype.is_floating_point else integers, at={R: row})


def cast(number, dtype):
    if dtype == torch.bool:
        return int(number != 0)
    if dtype.is_floating_point:
        wide = torch.tensor(number).float()
        return (wide.clamp(-448, 448) if dtype == F8 else wide).to(dtype).item()
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    if isinstance(number, int):
        return (number - low) % (high - low + 1) + low
    return 0 if math.isnan(number) else int(min(max(number, low), high))


def check_casts(machine, x, **constants):
    floats, integers = (blank(len(RESULTS), len(x), dtype=dtype) for dtype in (torch.float32, torch.int64))
    machine.run(casts, guarded(x), floats, integers, **constants)
    for row, dtype in enumerate(RESULTS):
        actual = (floats if dtype.is_floating_point else integers)[row]
        assert_equal(actual, [cast(number, dtype) for number in x.tolist()], f"{x.tolist()} to {dtype}")


@pytest.mark.parametrize("source", SOURCES, ids=str)
def test_casts_out_of_range(machine, source):
    check_casts(machine, torch.tensor(FLOATS if source.is_floating_point else INTEGERS).to(source))


def test_casts_of_constants_are_folded_to_the_same():
    with wg.simulate("sm_80"):
        for number in (*FLOATS, *INTEGERS):
            check_casts(Machine("sm_80"), torch.tensor([number]), constant=number)
