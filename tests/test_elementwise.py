"""Elementwise ops, casts and promotion: the same expression is given to wavegen and to torch."""

import itertools
import math
import operator

import numpy
import pytest
import torch
from support import DTYPES, FLOATS, INTEGERS, assert_close, assert_equal, blank, guarded, whole_numbers

import wavegen as wg

R, N = wg.dims("R N")

SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 7.0, 1e-3, -20.0, 100.0, -200.0, 6e4, math.inf, -math.inf, math.nan]
COMPARISONS = (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)
FUNCTIONS = ("exp", "exp2", "log", "log2", "sqrt", "rsqrt", "tanh", "sigmoid", "erf", "sin", "cos")


def evaluate(machine, expressions, *inputs):
    """Run `expressions(library, *values)`, a dict by name, in one kernel. Gives each name, result and torch's."""
    expected = expressions(torch, *inputs)
    dtypes = {}

    @wg.kernel(grid={N: 128})
    def kernel(
        floats: wg.Memory[R, N],
        integers: wg.Memory[R, N],
        a: wg.Memory[N],
        b: wg.Memory[N] = None,
        c: wg.Memory[N] = None,
        d: wg.Memory[N] = None,
        e: wg.Memory[N] = None,
        f: wg.Memory[N] = None,
    ):
        values = [wg.read(memory) for memory in (a, b, c, d, e, f) if memory is not None]
        for row, (name, value) in enumerate(expressions(wg, *values).items()):
            dtypes[name] = value.dtype
            wg.write(value, floats if expected[name].is_floating_point() else integers, at={R: row})

    floats, integers = (blank(len(expected), len(inputs[0]), dtype=dtype) for dtype in (torch.float32, torch.int64))
    machine.run(kernel, floats, integers, *inputs)
    for row, (name, reference) in enumerate(expected.items()):
        assert dtypes[name] == reference.dtype, name
        yield name, (floats if reference.is_floating_point() else integers)[row], reference


def check_exact(machine, expressions, *inputs):
    for name, actual, expected in evaluate(machine, expressions, *inputs):
        assert_equal(actual, expected, name)


def check_rounded(machine, expressions, *inputs):
    for name, actual, expected in evaluate(machine, expressions, *inputs):
        step = torch.finfo(expected.dtype).eps if expected.is_floating_point() else 0
        assert_close(actual, expected, rtol=max(step, 1e-5) if step else 0, atol=2e-6 if step else 0, what=name)


def all_pairs(numbers, dtype):
    return map(guarded, torch.tensor(list(itertools.product(numbers, repeat=2)), dtype=dtype).T)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_exact_float_ops_on_special_values(machine, dtype):
    def expressions(lib, x, y):
        return {
            **{op.__name__: op(x, y) for op in (operator.add, operator.sub, operator.mul, *COMPARISONS)},
            "neg": -x,
            "pos": +x,
            "abs": lib.abs(x),
            "builtin abs": abs(x),
            "square": x**2,
            "maximum": lib.maximum(x, y),
            "minimum": lib.minimum(x, y),
            "where": lib.where(x > 0, x, y),
            "not less": ~(x < y),
            "itself": x == x,
            "minus itself": x - x,
            "times zero": x * 0.0,
            "sign of neg": 1 / -x > 0,
            "sign of abs": 1 / abs(x) > 0,
            "sign of plus zero": 1 / (x + 0.0) > 0,
        }

    check_exact(machine, expressions, *all_pairs(SPECIAL, dtype))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_functions_on_special_and_ordinary_values(machine, dtype):
    x = guarded(torch.cat([torch.tensor(SPECIAL), torch.randn(150) * 4, torch.randn(20) * 1e-3]).to(dtype))
    check_rounded(machine, lambda lib, x: {name: getattr(lib, name)(x) for name in FUNCTIONS}, x)


def test_the_cheaper_erf_beside_a_one_keeps_its_absolute_error(machine):
    x = guarded(torch.cat([torch.tensor(SPECIAL), torch.linspace(-5, 5, 200)]))
    ((_, result, _),) = evaluate(machine, lambda lib, x: {"gate": 1 + lib.erf(x)}, x)
    assert_close(result, 1 + x.double().erf(), rtol=0, atol=4e-7)


def test_float_division_and_powers(machine):
    def expressions(lib, x, y):
        return {
            "div": x / y,
            "reciprocal": 1 / x,
            "by a number": x / 3,
            "floordiv": x // y,
            "mod": x % y,
            "pow": x**y,
            "cube": x**3,
            "zeroth": x**0,
            "negative": x**-2,
            "of a number": 2**x,
            "fraction": abs(x) ** 1.5,
        }

    numbers = [0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 7.0, -8.0, math.inf, -math.inf, math.nan]
    check_rounded(machine, expressions, *all_pairs(numbers, torch.float32))


def test_numpy_scalars_on_the_left_are_python_numbers(machine):
    def expressions(lib, x, y):
        three, half = (3, 0.5) if lib is torch else (numpy.int64(3), numpy.float32(0.5))
        return {"sub": three - x, "mul": half * x, "lt": half < x, "eq": three == x, "and": three & y.to(torch.int32)}

    check_rounded(machine, expressions, *all_pairs([0.0, -2.5, 3.0, 7.0], torch.float32))


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_ops(machine, dtype):
    def expressions(lib, x, y):
        divisor = lib.where((y == 0) | (y == -1), 5, y)
        ops = (operator.add, operator.sub, operator.mul, operator.and_, operator.or_, operator.xor, *COMPARISONS)
        return {
            **{op.__name__: op(x, y) for op in ops},
            "floordiv": x // divisor,
            "mod": x % divisor,
            "by 4": x // 4,
            "mod 4": x % 4,
            "by 7": x // 7,
            "mod 7": x % 7,
            "by -3": x // -3,
            "mod -3": x % -3,
            "of a number": 100 // divisor,
            "shl": x << y,
            "shr": x >> y,
            "neg": -x,
            "abs": lib.abs(x),
            "invert": ~x,
            "cube": x**3,
            "from a number": 3 - x,
            "maximum": lib.maximum(x, y),
            "minimum": lib.minimum(x, y),
            "where": lib.where(x < y, x, -9),
        }

    limits = torch.iinfo(dtype)
    numbers = [0, 1, -1, 2, -3, 7, -8, 31, 32, 63, 64, 1000003, limits.max, limits.min]
    check_exact(machine, expressions, *all_pairs(numbers, dtype))


def test_bool_ops(machine):
    def expressions(lib, x, y):
        ops = (operator.and_, operator.or_, operator.xor, operator.add, operator.mul, *COMPARISONS)
        return {
            **{op.__name__: op(x, y) for op in ops},
            "invert": ~x,
            "and True": x & True,
            "or True": x | True,
            "maximum": lib.maximum(x, y),
            "minimum": lib.minimum(x, y),
            "where": lib.where(x, y, ~y),
            "of numbers": lib.where(x, 1.5, -2),
        }

    check_exact(machine, expressions, *all_pairs([False, True], torch.bool))


def test_promotion_between_tensors(machine):
    def expressions(lib, *values):
        pairs = list(itertools.combinations(zip(DTYPES, values), 2))
        ops = {"add": operator.add, "div": operator.truediv, "lt": operator.lt, "maximum": lib.maximum}
        return {f"{name} {a} {b}": op(x, y) for name, op in ops.items() for (a, x), (b, y) in pairs}

    check_rounded(machine, expressions, *[guarded((torch.randn(70) * 3).to(dtype)) for dtype in DTYPES])


def test_promotion_with_python_numbers(machine):
    def expressions(lib, *values):
        results = {}
        for dtype, x in zip(DTYPES, values):
            results |= {f"{dtype} * {number}": x * number for number in (True, 3, 0.75)}
            results |= {f"0.75 + {dtype}": 0.75 + x, f"{dtype} > 0.1": x > 0.1, f"exp {dtype}": lib.exp(x)}
        if lib is torch:  # a Python int is an i64 to torch, and here an i32 where it fits
            results["torch.bool * 3"] = results["torch.bool * 3"].int()
        return results

    inputs = [guarded(torch.cat([torch.randn(69) * 2, torch.tensor([0.1])]).to(dtype)) for dtype in DTYPES]
    check_rounded(machine, expressions, *inputs)


def test_casts_between_all_dtypes(machine):
    def expressions(lib, *values):
        return {f"{source} to {dtype}": x.to(dtype) for source, x in zip(DTYPES, values) for dtype in DTYPES}

    numbers = torch.cat([torch.tensor([0, -0.0, 0.5, -0.5, 1.5, -2.5, 257, 2049, -2051, 60001]), torch.randn(60) * 99])
    check_exact(machine, expressions, *[guarded(numbers.to(dtype)) for dtype in DTYPES])


def test_narrowing_rounds_to_even_and_keeps_special_values(machine):
    def expressions(lib, x, n):
        narrowed = {str(dtype): x.to(dtype) for dtype in (torch.float16, torch.bfloat16, torch.bool)}
        return narrowed | {"i32": n.to(torch.int32), "f32": n.to(torch.float32), "bool": n.to(torch.bool)}

    x = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 65519, 65520, 3.4e38, 1e-7, -math.inf, math.nan])
    n = torch.tensor([0, 1, -1, 2**31, 2**32, 2**32 + 5, -(2**40) - 3, 2**62, 2**24 + 1])
    check_exact(machine, expressions, guarded(x), guarded(n))


def test_each_16_bit_op_rounds(machine):
    def expressions(lib, x, y):
        return {"lost": (x + 4096) - 4096, "product": (x * x).to(torch.float32), "mixed": (y + 4096) - 4096 + x}

    check_exact(machine, expressions, whole_numbers(50, dtype=torch.bfloat16, high=99), torch.arange(50).half())


@pytest.mark.parametrize("length", [37, 64])
def test_a_write_casts_to_every_dtype(machine, length):
    @wg.kernel(grid={N: 32})
    def spread(
        x: wg.Memory[N],
        a: wg.Memory[N],
        b: wg.Memory[N],
        c: wg.Memory[N],
        d: wg.Memory[N],
        e: wg.Memory[N],
        f: wg.Memory[N],
    ):
        for memory in (a, b, c, d, e, f):
            wg.write(wg.read(x), memory)

    x, outputs = guarded((torch.randn(length) * 300).relu() * -1.1), [blank(length, dtype=dtype) for dtype in DTYPES]
    machine.run(spread, x, *outputs)
    for out in outputs:
        assert_equal(out, x.to(out.dtype), out.dtype)
