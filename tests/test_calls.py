"""Calling, compiling and configuring kernels, and what is remembered between calls."""

from __future__ import annotations

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Optional

import numpy
import pytest
import torch
from support import SIMULATED, assert_equal, meta, refused
from tiled_examples import gemm

import wavegen as wg
import wavegen.pipeline
from wavegen.ir.source import TensorSignature
from wavegen.targets import TARGETS

M, N, K = wg.dims("M N K")


@pytest.fixture
def lowered(monkeypatch, tmp_path):
    """The signature of each kernel that the pipeline is given, from an empty disk cache on."""
    signatures, lower = [], wavegen.pipeline.lower

    def recording(traced, signature, schedule, target):
        signatures.append(signature)
        return lower(traced, signature, schedule, target)

    monkeypatch.setattr(wavegen.pipeline, "lower", recording)
    monkeypatch.setenv("WAVEGEN_CACHE_DIR", str(tmp_path))
    return signatures


def new_kernel():
    @wg.kernel(grid={M: 8, N: 32})
    def axpy(x: wg.Memory[M, N], out: wg.Memory[M, N], a: float = 2.0, b: int = 0):
        """Scale and shift."""
        wg.write(wg.read(x) * a + b, out)

    return axpy


def test_arguments_by_position_keyword_or_default(hardware):
    axpy, x, out = new_kernel(), torch.ones(3, 5, device=hardware.device), torch.ones(3, 5, device=hardware.device)
    for args, keywords, expected in [
        ((x, out), {}, 2),
        ((x, out, 3), {}, 3),
        ((x,), {"b": 5, "out": out}, 7),
        ((), {"out": out, "a": numpy.float32(0.5), "x": torch.nn.Parameter(x), "b": numpy.int64(1)}, 1.5),
    ]:
        axpy(*args, **keywords)
        assert_equal(out.cpu(), expected)
    assert (axpy.__name__, axpy.__doc__) == ("axpy", "Scale and shift.")


def test_annotations_may_name_the_locals_of_enclosing_functions():
    rows, dtype = *wg.dims("R"), torch.int32

    def make():
        (columns,) = wg.dims("C")

        @wg.kernel
        def fill(
            out: wg.Memory[rows, columns, dtype],
            a: Optional[wg.Memory[rows]],  # noqa: UP045
            b: None | wg.Memory[columns],
            count: wg.Size[rows],
            *,
            unused: NotDefined = 0,  # noqa: F821
        ):
            wg.write(count + (a is None) + (b is None), out)

        return fill

    out = torch.zeros(3, 2, dtype=dtype)
    make()(out, None, torch.ones(2), 3)
    assert_equal(out, 4)


def test_an_annotation_that_names_nothing():
    def fill(out: wg.Memory[Unknown]):  # noqa: F821
        wg.write(1, out)

    with refused(r"out: wg.Memory\[Unknown\].*'Unknown' is not defined", line="def fill("):
        wg.kernel(fill)


@dataclass(frozen=True)
class Settings:
    value: object


def test_constants_are_told_apart_by_type_and_value():
    traced = []

    @wg.kernel(grid={N: 4})
    def note(out: wg.Memory[N], *, constant=None):
        traced.append(constant)

    def distinct():
        plain = [1, 1.0, True, 0.0, -0.0, float("nan"), "1", wg.f32, torch.float32, wg.exp, wg.log, numpy.float32(1)]
        nested = [(1,), (1.0,), ((0.0,),), ((-0.0,),), frozenset([1]), frozenset([True]), Settings(1), Settings(1.0)]
        return plain + nested

    for constant in [*distinct(), *distinct()]:
        note(torch.empty(0), constant=constant)
    assert list(map(repr, traced)) == list(map(repr, distinct()))


def test_new_lengths_and_scalars_do_not_compile(machine, lowered):
    axpy = new_kernel()
    for step, shape in enumerate([(20, 64), (1, 64), (7, 8), (1, 8), (33, 128)]):
        x, out = torch.ones(shape, device=machine.device), torch.empty(shape, device=machine.device)
        for a in (0.5 * step, 0.0, -0.0, 1.0):
            axpy(x, out, a, step)
            assert_equal(out.cpu(), a + step)
    assert len(lowered) == 1


def test_no_length_compiles_again_on_the_cpu(lowered):
    axpy = new_kernel()
    for shape in [(20, 64), (1, 1), (3, 1), (1, 3), (7, 13), (0, 4), (4, 0)]:
        out = torch.empty(shape)
        axpy(torch.ones(shape), out)
        assert_equal(out, 2)
    assert len(lowered) == 1


def test_a_scalars_sign_of_zero_reaches_the_kernel(hardware):
    @wg.kernel
    def fill(out: wg.Memory[()], value: float):
        wg.write(value, out)

    out = torch.empty((), device=hardware.device)
    for value in (0.0, -0.0, torch.nan, 0.0):
        fill(out, value)
        assert repr(out.item()) == repr(value)


def test_a_disk_hit_does_not_run_the_pipeline(hardware, lowered):
    x = torch.ones(3, 5, device=hardware.device)
    new_kernel()(x, x)
    new_kernel()(x, x)
    assert_equal(x.cpu(), 4)
    assert len(lowered) == 1


@pytest.mark.parametrize(
    "x, expected",
    [
        (meta(8, 16), TensorSignature(1, aligned=True, vector_bytes=16)),
        (meta(16, 8).T, TensorSignature(0, aligned=True, vector_bytes=16)),
        (meta(8, 16)[:, :5], TensorSignature(1, aligned=True)),
        (meta(8, 16)[:, 1:], TensorSignature(1)),
        (meta(8, 15), TensorSignature(1)),
        (meta(8, 14), TensorSignature(1, vector_bytes=8)),
        (meta(8, 16)[:, :6], TensorSignature(1, aligned=True, vector_bytes=8)),
        (meta(8, 16, dtype=torch.bfloat16)[:, 2:], TensorSignature(1, vector_bytes=4)),
        (meta(8, 14, dtype=torch.int8), TensorSignature(1)),
        (meta(1, 15), TensorSignature(1, aligned=True)),
        (meta(8, 1), TensorSignature(1)),
        (meta(8, 16)[:, ::2], TensorSignature(None)),
        (meta(16).expand(8, 16), TensorSignature(1, (0,), aligned=True, vector_bytes=16)),
        (meta(16).as_strided((1, 16), (0, 1)), TensorSignature(1, aligned=True, vector_bytes=16)),
        (meta(0, 16), TensorSignature(1)),
        (meta(2**15 - 2**9, 2**16), TensorSignature(1, aligned=True, vector_bytes=16)),
        (meta(2**15 - 1, 2**16), TensorSignature(1, aligned=True, vector_bytes=16, wide=True)),
    ],
    ids=lambda value: f"{tuple(value.shape)} by {value.stride()}" if isinstance(value, torch.Tensor) else "",
)
def test_signatures(lowered, x, expected):
    new_kernel().compile(x, meta(*x.shape), target="sm_80")
    assert dict(lowered[0].tensors)["x"] == expected


def test_threads_share_one_compilation(hardware, lowered):
    axpy = new_kernel()

    def work(number):
        x = torch.zeros(1 + number % 3, 8, device=hardware.device)
        for _ in range(20):
            axpy(x, x, 1.0, number)
        return x.cpu()

    with ThreadPoolExecutor(8) as pool:
        for number, x in enumerate(pool.map(work, range(16))):
            assert_equal(x, 20 * number)
    assert len(lowered) == 1


def test_memory_is_bounded_and_holds_no_tensor():
    axpy, x = new_kernel(), torch.ones(1500, 2)
    for rows in range(1500):
        axpy(x[:rows], x[:rows], 1.0)
    assert len(axpy._plans) < 1500
    axpy(x, x)
    alive = weakref.ref(x)
    del x
    gc.collect()
    assert alive() is None


def test_a_simulation_counts_its_own_calls_only():
    axpy, x = new_kernel(), torch.ones(8, 8)
    with wg.simulate("sm_80") as first:
        axpy(x, x)
    once = first.counts.copy()
    axpy(x, x)
    with wg.simulate("sm_80") as second:
        axpy(x, x)
        axpy(x, x)
    assert once and first.counts == once and second.counts == once + once
    assert_equal(x, 16)


@pytest.mark.parametrize(
    "target, instruction", [("cpu", "ret"), ("sm_90a", "wgmma"), ("sm_80", "mma.sync"), ("gfx942", "v_mfma")]
)
def test_compile_needs_no_device(target, instruction):
    x = meta(512, 512, dtype=torch.float16)
    compiled, again = (kernel.compile(x, x, x, target=target) for kernel in (gemm, gemm.configure()))
    for stage, word in [("graph", "mma"), ("scheduled", "write"), ("expanded", "for"), ("mlir", "vector")]:
        assert word in getattr(compiled, stage) and getattr(compiled, stage) == getattr(again, stage)
    assert "gemm.py" in compiled.mlir_with_locations and "gemm.py" not in compiled.mlir
    assert instruction in compiled.asm


@pytest.mark.parametrize("target", SIMULATED)
def test_compile_takes_the_simulations_target(target):
    x = meta(64, 64, dtype=torch.float16)
    with wg.simulate(target):
        assert gemm.compile(x, x, x).expanded == gemm.compile(x, x, x, target=TARGETS[target]).expanded


def test_configure_binds_what_it_names_and_leaves_the_original():
    x = meta(512, 512, dtype=torch.float16)
    before = gemm.compile(x, x, x, target="sm_80").schedule
    configured = gemm.configure(grid={N: 32}, stages=2).configure(loop={K: 16}, waves=4)
    schedule = configured.compile(x, x, x, target="sm_80").schedule
    assert (dict(schedule.grid)["N"], schedule.loop, schedule.stages, schedule.waves) == (32, (("K", 16),), 2, 4)
    assert gemm.compile(x, x, x, target="sm_80").schedule == before != schedule


@pytest.mark.gpu
def test_a_call_on_a_side_stream_of_the_gpu():
    axpy, stream = new_kernel(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        x = torch.ones(4096, 4096, device="cuda")
        for _ in range(5):
            axpy(x.add_(1), x)
        result = x.cpu()
    assert_equal(result, 94)
