"""Mistakes in a kernel's source or schedule. Each is refused at the user's line, with what to write instead."""

import math
import time

import numpy
import pytest
import torch
from support import SIMULATED, meta, refused

import wavegen as wg
from examples.gemm import gemm

M, N, K, P, Q = wg.dims("M N K P Q")


def compile_body(body):
    """M is a grid dim, K a loop dim, and N and P are whole."""

    @wg.kernel(grid={M: 16}, loop={K: 16})
    def kernel(x: wg.Memory[M, N], y: wg.Memory[K, N], z: wg.Memory[P, N], out: wg.Memory[M], absent: wg.Memory[M]):
        return body(x=x, y=y, z=z, out=out, absent=absent)

    kernel.compile(meta(32, 8), meta(40, 8), meta(5, 8), meta(32), None, target="cpu")


EXPRESSIONS = [
    (lambda x, **_: wg.max(wg.read(x), dim=M), r"wg.max along M .* grid dim; move M to loop="),
    (lambda x, **_: wg.sum(wg.read(x), 1.0, dim=M), r"wg.sum with `init` along M .* grid dim"),
    (lambda x, **_: wg.mma(wg.read(x), wg.read(x), 1.0, dim=M), r"wg.mma with `acc` along M .* grid dim"),
    (lambda x, **_: wg.sum(wg.read(x)), r"name the dim"),
    (lambda x, **_: wg.sum(wg.read(x), wg.read(x), dim=N), r"`init` .* reduced dim N"),
    (lambda x, **_: wg.sum(wg.read(x), dim=1), r"expected a dim from wg.dims, not 1"),
    (lambda x, **_: wg.sum(wg.read(x), dim=Q), r"nothing gives Q a size"),
    (lambda x, **_: wg.read(x) > 0 and wg.read(x) < 1, r"no truth.*& \| ~"),
    (lambda x, **_: max(wg.read(x), 0), r"wg.maximum"),
    (lambda x, **_: math.exp(wg.read(x)), r"not a Python number; use wg's functions"),
    (lambda x, **_: range(wg.size(N)), r"@wg.iterate"),
    (lambda x, **_: torch.exp(wg.read(x)), r"torch's functions"),
    (lambda x, **_: numpy.exp(wg.read(x)), r"NumPy's functions"),
    (lambda x, **_: numpy.maximum(0.0, wg.read(x)), r"NumPy's functions"),
    (lambda x, **_: numpy.where(wg.read(x) > 0, 1, 2), r"NumPy's functions"),
    (lambda x, **_: numpy.ones(8) * wg.read(x), r"not ndarray"),
    (lambda x, **_: wg.read(x) * torch.ones(8), r"Tensor|torch's"),
    (lambda x, **_: wg.read(x).sum(), r"no \.sum; use wg's functions"),
    (lambda x, **_: round(wg.read(x)), r"not a Python number"),
    (lambda x, **_: divmod(wg.read(x), 2), r"not a Python number"),
    (lambda x, **_: wg.index(N % 8), r"N % 8 only says where to reduce; the groups lie along N / 8"),
    (lambda x, **_: wg.index(N // 8), r"with a single /, as N/8"),
    (lambda x, **_: wg.sum(wg.read(x), dim=N / 8 % 2), r"write dim=N % 16"),
    (lambda x, **_: wg.read(x)[0], r"cannot be indexed.*at="),
    (lambda x, **_: wg.read(x) @ wg.read(x), r"wg.mma\(a, b\)"),
    (lambda x, **_: wg.read(x) / N, r"N is a dim.*wg.size\(N\)"),
    (lambda x, **_: wg.read(x) & 1, r"& needs integers or bools"),
    (lambda x, **_: wg.read(x).to(torch.float64), r"unsupported dtype torch.float64"),
    (lambda x, **_: wg.where(wg.read(x), 1, 2), r"must be a bool, not f32"),
    (lambda x, **_: wg.index(M) // 0, r"division by zero"),
    (lambda x, **_: wg.index(M) + 2**63, r"does not fit in 64 bits"),
    (lambda x, **_: x + 1, r"x is a tensor in memory.*wg.read\(x\)"),
    (lambda x, **_: wg.exp(x), r"read it with wg.read"),
    (lambda x, **_: wg.read(x, at={P: 0}), r"`at` names P, but x has dims \[M, N\]"),
    (lambda x, **_: wg.read(x, at={N: wg.index(N) / 2}), r"along N must be an integer"),
    (lambda x, **_: wg.rename(wg.read(x), {P: Q}), r"cannot rename P"),
    (lambda x, **_: wg.rename(wg.read(x), {N: M}), r"a dim twice"),
    (lambda x, **_: wg.rename(wg.read(x), {M: P}), r"cannot rename M to P"),
    (lambda y, **_: wg.read(y), r"K is a loop dim.*@wg.iterate\(K\)"),
    (lambda absent, **_: wg.read(absent), r"passed as None"),
    (lambda x, out, **_: wg.write(wg.read(x), out), r"has dim N, but out is written along \[M\]"),
    (lambda x, z, **_: wg.write(wg.sum(wg.read(x), dim=N), z), r"has dim M, but z is written along \[N, P\]"),
    (lambda x, z, **_: wg.mma(wg.read(x).to(wg.f16), wg.read(z)), r"cannot multiply f16 by f32"),
    (lambda x, z, **_: wg.mma(wg.read(x), wg.read(z), wg.read(x)), r"`acc` .* contracted dim N"),
    (lambda z, **_: wg.mma(wg.read(z), wg.read(z)), r"share several.*dim="),
    (lambda z, out, **_: wg.mma(wg.read(z), wg.read(out)), r"share none"),
    (lambda **_: wg.iterate(N), r"N is not a loop dim"),
    (lambda **_: wg.iterate(K, init=0.0)(lambda: 1.0), r"one parameter per `init`"),
    (lambda **_: wg.iterate(K, init=(0.0, 0.0))(lambda a, b: a), r"`init` has 2 values.*returns 1"),
    (lambda **_: wg.iterate(K)(lambda: wg.iterate(K)), r"already inside a loop over K"),
    (lambda y, **_: wg.iterate(K, init=0.0)(lambda acc: acc + wg.read(y)), r"only within one step"),
    (lambda x, **_: wg.when(wg.read(x)), r"must be a bool"),
    (lambda x, **_: wg.when(wg.read(x) > 0)(lambda: wg.read(x)), r"returns nothing.*wg.where"),
    (lambda x, out, **_: wg.when(wg.read(x) > 0)(lambda: wg.write(1, out)), r"condition varies along N"),
    (lambda **_: gemm(meta(1, 1), meta(1, 1), meta(1, 1)), r"cannot call another"),
]


@pytest.mark.parametrize("expression, pattern", EXPRESSIONS, ids=[pattern for _, pattern in EXPRESSIONS])
def test_bad_expressions(expression, pattern):
    def body(**memories):
        expression(**memories)

    with refused(pattern, line="(lambda "):
        compile_body(body)


def test_if_on_a_traced_value():
    def body(out, **_):
        value = wg.read(out)
        if value > 0:
            wg.write(value, out)

    with refused(r"wg.where\(condition, a, b\) or @wg.when", line="if value > 0:"):
        compile_body(body)


def test_a_value_used_outside_its_loop():
    def body(y, out, **_):
        made = []

        @wg.iterate(K)
        def _():
            made.append(wg.sum(wg.sum(wg.read(y), dim=N), dim=K))

        wg.write(made[0], out)

    with refused(r"made inside a loop.*return it", line="wg.write(made[0], out)"):
        compile_body(body)


def test_a_product_where_neither_operand_has_a_terms_dims():
    def body(x, z, **_):
        @wg.when(wg.index(M) + wg.index(P) < wg.index(N))
        def _():
            wg.mma(wg.read(x), wg.read(z))

    with refused(r"\[M, N, P\], and neither operand has all", line="wg.mma("):
        compile_body(body)


def test_a_kernel_that_returns_a_value():
    with refused(r"returns nothing.*wg.write"):
        compile_body(lambda x, **_: wg.read(x))


def test_workgroups_that_would_race_to_one_place():
    @wg.kernel(grid={M: 1})
    def last_wins(x: wg.Memory[M], out: wg.Memory[()]):
        wg.write(wg.read(x), out)

    with refused(r"differs along grid dim M", line="wg.write("):
        last_wins(torch.ones(4), torch.ones(()))


def test_renaming_between_whole_dims_of_different_sizes():
    def body(z, **_):
        wg.write(wg.rename(wg.read(z), {N: P, P: N}), z)

    with refused(r"\b[NP]\b.*\b[NP]\b"):
        compile_body(body)


def test_ops_outside_a_kernel():
    with refused(r"only inside a function under @wg.kernel", line="wg.index(M)"):
        wg.index(M)


@pytest.mark.parametrize(
    "declare, pattern",
    [
        (lambda: wg.dims("M M"), r"distinct Python identifiers"),
        (lambda: wg.dims(["M"]), r"in one string"),
        (lambda: wg.Memory[M, M], r"names a dim twice"),
        (lambda: wg.Memory[M, 4], r"expected a dim from wg.dims, not 4"),
        (lambda: wg.Memory[M, torch.float64], r"unsupported dtype torch.float64"),
        (lambda: wg.Size["M"], r"expected a dim"),
        (lambda: wg.kernel({M: 4}), r"takes a Python function, not dict"),
        (lambda: wg.kernel(lambda x: None), r"annotate the parameter x"),
        (lambda: wg.kernel(lambda *xs: None), r"cannot take \*xs"),
        (lambda: wg.kernel(lambda *, target: None), r"cannot be named `target`"),
        (lambda: wg.kernel(grid=[M]), r"grid= takes a dict"),
        (lambda: wg.kernel(grid={"M": 4}), r"expected a dim"),
        (lambda: wg.kernel(grid={M: 0}), r"tile of M must be a positive int, not 0"),
        (lambda: wg.kernel(loop={M: 2.0}), r"tile of M must be a positive int"),
        (lambda: wg.kernel(grid={M: 4}, loop={M: 4}), r"M cannot be both"),
        (lambda: wg.kernel(grid={M: 4})(lambda: None)(), r"nothing gives M a size"),
        (lambda: gemm.configure(grid={K: 4}), r"K cannot be both"),
        (lambda: gemm.configure(warps=4), r"no option warps.*waves"),
        (lambda: gemm.configure(bound=("M",)), r"no option bound"),
        (lambda: gemm.configure(waves=0), r"waves must be a positive int"),
        (lambda: gemm.configure(stages=True), r"stages must be a positive int"),
        (lambda: gemm.configure(cluster=3), r"cluster must be one of 1, 2"),
        (lambda: gemm.configure(cluster=3), r"cluster must be one of 1, 2"),
        (lambda: gemm.configure(persistent=1), r"persistent must be True, False or None"),
    ],
)
def test_bad_declarations(declare, pattern):
    with refused(pattern, line="(lambda: "):
        declare()


def test_an_unknown_target():
    with pytest.raises(wg.Error, match=r"unknown target 'sm_70'.*sm_90a"):
        gemm.compile(meta(8, 8), meta(8, 8), meta(8, 8), target="sm_70")


@pytest.mark.parametrize("target, limit", [("sm_90a", 232448), ("sm_80", 166912), ("gfx942", 65536)])
def test_a_configured_schedule_that_exceeds_shared_memory(target, limit):
    x = meta(4096, 4096, dtype=torch.float16)
    with pytest.raises(wg.Error, match=rf"(?s)\d{{5,}} bytes.*{limit}") as caught:
        gemm.configure(grid={M: 128, N: 128}, loop={K: 64}, stages=9).compile(x, x, x, target=target)
    assert isinstance(caught.value, ValueError)


@pytest.mark.parametrize("target", ["cpu", *SIMULATED])
def test_a_whole_dim_too_large_to_hold_is_refused_at_once(target):
    @wg.kernel(grid={M: 1})
    def softmax(x: wg.Memory[M, N], out: wg.Memory[M, N]):
        weights = wg.exp(wg.read(x))
        wg.write(weights / wg.sum(weights, dim=N), out)

    softmax.compile(meta(4, 64), meta(4, 64), target=target)
    start = time.process_time()
    with pytest.raises(wg.Error, match=r"(?s)\bN\b.*loop"):
        softmax.compile(meta(4, 10**6), meta(4, 10**6), target=target)
    assert time.process_time() - start < 1
