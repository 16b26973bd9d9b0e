"""Tiles that are None. The measured schedules here are the model's ground truth, and were found on an H200."""

import pickle
from dataclasses import replace

import pytest
import torch
from command import output
from support import assert_close, assert_equal, blank, meta, normal, whole_numbers

import wavegen as wg
from benchmarks.chosen import opened
from benchmarks.everyday import kernels as everyday
from examples.attention import attention
from examples.block_fp8 import block_fp8
from examples.formulas.attention import grouped
from examples.gemm import gemm
from examples.mxfp4 import mxfp4_linear
from examples.swiglu import swiglu
from wavegen.ir.program import PART
from wavegen.runtime.calling.arguments import check_arguments
from wavegen.schedule.choosing.chooser import Chooser
from wavegen.targets import TARGETS
from wavegen.tuning import candidates

B, H, M, N, K, J = wg.dims("B H M N K J")
BF16, F32 = torch.bfloat16, torch.float32


def half(*shape):
    return meta(*shape, dtype=BF16)


def specialised(kernel, *args, target="sm_90a", **constants):
    """The variant that a call gets, which is not compiled, and the call's arguments."""
    arguments = check_arguments(kernel._parameters.positional, args)
    return kernel._specialised(arguments, kernel._parameters.constants(constants), TARGETS[target]), arguments


def choice_of(kernel, *args, **keywords):
    variant, arguments = specialised(kernel, *args, **keywords)
    choice, parts = variant.signature.choice, arguments.sizes.get(PART)
    return dict(choice.tiles + choice.options) | ({"splits": parts} if parts else {})


def product(m, n, k):
    return half(m, k), half(n, k), half(m, n)


def heads(length, dim, queries=None):
    q, k = half(16384 // length, 2048 // dim, queries or length, dim), half(16384 // length, 2048 // dim, length, dim)
    return q, k, k, q, 1.0


@wg.kernel(grid={B: None, M: None, N: None}, loop={K: None})
def linear(x: wg.Memory[B, M, K], w: wg.Memory[K, N], out: wg.Memory[B, M, N]):
    @wg.iterate(K, init=0.0)
    def total(acc):
        return wg.mma(wg.read(x), wg.read(w), acc)

    wg.write(total, out)


@wg.kernel(grid={B: None, M: None}, loop={N: None})
def row_sums(x: wg.Memory[B, M, N], out: wg.Memory[B, M]):
    @wg.iterate(N, init=0.0)
    def total(acc):
        return wg.sum(wg.read(x).to(wg.f32), acc, dim=N)

    wg.write(total, out)


@wg.kernel(grid={M: None})
def diagonal_of_twins(x: wg.Memory[M, N], out: wg.Memory[M]):
    """`rename` refuses a dim with a tile of 1."""
    sums = wg.sum(wg.read(x), dim=N)
    same = wg.index(M) == wg.rename(wg.index(M), {M: J})
    wg.write(wg.where(same, wg.rename(sums, {M: J}), 0.0), out, at={M: wg.where(same, wg.index(M), -1)})


def test_a_product_with_a_batch(machine):
    x, w, out = whole_numbers(2, 70, 40, dtype=BF16), whole_numbers(40, 24, dtype=BF16), blank(2, 70, 24)
    machine.run(linear, x, w, out)
    assert_equal(out, x.double() @ w.double())


def test_sums_along_a_loop(machine):
    x, out = whole_numbers(3, 5, 300), blank(3, 5)
    machine.run(row_sums, x, out)
    assert_equal(out, x.double().sum(2))


def test_a_chosen_tile_of_one_has_no_special_meaning(machine):
    x, out = whole_numbers(1, 24), blank(1)
    assert choice_of(diagonal_of_twins, x, out) == {"M": 1}
    machine.run(diagonal_of_twins, x, out)
    assert_equal(out, x.double().sum(1))


@wg.kernel(grid={M: None, N: None})
def copy_and_add(x: wg.Memory[M, N], y: wg.Memory[N], out: wg.Memory[M, N], total: wg.Memory[N]):
    wg.write(wg.read(x), out)
    wg.atomic_add(wg.read(y), total)


def test_a_chosen_tile_of_one_does_not_repeat_an_addition():
    x, y, out, total = whole_numbers(3, 4096), whole_numbers(4096), blank(3, 4096), torch.zeros(4096)
    with wg.simulate("sm_90a") as simulation:
        simulation.multiprocessors = 132
        assert choice_of(copy_and_add, x, y, out, total)["M"] == 1
        copy_and_add(x, y, out, total)
    assert_equal(out, x)
    assert_equal(total, y)


@wg.kernel(grid={B: 2, M: 16})
def multiply_and_add(a: wg.Memory[B, M, K], b: wg.Memory[B, N, K], out: wg.Memory[B, M, N], total: wg.Memory[M]):
    wg.write(wg.mma(wg.read(a), wg.read(b), dim=K), out)
    wg.atomic_add(wg.index(M), total)


@pytest.mark.thinned
def test_a_batch_of_products_does_not_repeat_an_addition(machine):
    a, b, out, total = *whole_numbers(2, 3, 16, 16, dtype=BF16), blank(3, 16, 16), torch.zeros(16)
    machine.run(multiply_and_add, a, b, out, total)
    assert_equal(out, a.double() @ b.double().mT)
    assert_equal(total, torch.arange(16))


def test_empty_dims():
    out = blank(2, 3, 4)
    linear(torch.empty(2, 3, 0), torch.empty(0, 4), out)
    linear(torch.empty(2, 0, 5), torch.empty(5, 4), torch.empty(2, 0, 4))
    assert_equal(out, torch.zeros(2, 3, 4))


@pytest.mark.parametrize(
    "kernel, args, measured",
    [
        (gemm, product(4096, 4096, 4096), {"M": 128, "N": 256, "K": 64}),
        (gemm, product(4096, 14336, 4096), {"M": 128, "N": 256, "K": 64}),
        (gemm, product(16, 8192, 8192), {"M": 16, "N": 64, "K": 256}),
        (gemm, product(2048, 2048, 2048), {"M": 128, "N": 256, "K": 64}),
        (swiglu, [half(4096, 4096)] * 4, {"M": 128, "N": 128, "K": 64}),
        (attention, heads(1024, 64), {"M": 256, "N": 64}),
        (attention, heads(16384, 64), {"M": 192, "N": 128}),
        (attention, heads(4096, 128), {"M": 128, "N": 128}),
        (attention, heads(4096, 256), {"M": 128, "N": 64}),
        (everyday.transpose, [half(8192, 8192)] * 2, {"M": 64, "N": 64}),
        (
            everyday.conv3x3,
            [half(32, 56, 56, 256), half(256, 9, 256), half(32 * 56 * 56, 256)],
            {"M": 128, "N": 256, "C": 64},
        ),
        (
            everyday.linear_cross_entropy,
            [half(16384, 2048), half(128256, 2048), meta(16384, dtype=torch.int64), meta(16384)],
            {"M": 128, "V": 256, "K": 64, "splits": 8, "workspace": True, "cluster": 2},
        ),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_model_picks_what_measured_best(kernel, args, measured):
    assert choice_of(opened(kernel), *args) == measured


@pytest.mark.parametrize("n, k", [(4096, 4096), (14336, 4096), (28672, 8192)])
def test_each_wave_dequantises_weights_of_its_own(n, k):
    """A step takes only a few bytes of each row of scales, which must not buy a long step with a thin tile."""
    blocks, scales = meta(n, k // 2, dtype=torch.uint8), meta(n, k // 32, dtype=torch.uint8)
    assert choice_of(opened(mxfp4_linear), half(16, k), blocks, scales, half(16, n))["N"] >= 64


def test_one_scale_a_step_does_not_hide_idle_multiprocessors():
    a, b = (meta(rows, 4096, dtype=torch.float8_e4m3fn) for rows in (16, 2048))
    assert choice_of(opened(block_fp8), a, b, meta(16, 32), meta(16, 32), half(16, 2048))["splits"] > 2


def test_a_product_with_work_after_it_keeps_a_wide_tile():
    a = meta(4096, 4096, dtype=torch.float8_e4m3fn)
    assert choice_of(opened(block_fp8), a, a, meta(4096, 32), meta(32, 32), half(4096, 4096))["N"] == 128


def test_few_tiles_are_split_to_fill_the_device_once():
    choice = choice_of(gemm, *product(768, 768, 32768))
    assert 110 < -(-768 // choice["M"]) * -(-768 // choice["N"]) * choice["splits"] <= 132
    q, k = half(1, 32, 128, 128), half(1, 32, 32768, 128)
    assert choice_of(attention, q, k, k, q, 1.0)["splits"] == 4
    assert "splits" not in choice_of(gemm.configure(splits=1), *product(768, 768, 32768))


@pytest.mark.parametrize("groups, members, length", [(2, 4, 81920), (8, 4, 32768), (4, 8, 65536), (8, 4, 131072)])
def test_a_little_time_does_not_buy_a_huge_workspace(groups, members, length):
    q, k = (half(1, count, length, 128).requires_grad_() for count in (groups * members, groups))
    keys_kernel = grouped.compile(q, k, k, 0.1, causal=True, target="sm_90a").backward_kernels[-1]
    parts = keys_kernel.schedule.splits if keys_kernel.schedule.workspace else 0
    assert "N" in dict(keys_kernel.schedule.grid) and parts * 2 * 4 * k.numel() < 400e6


def test_a_workspace_takes_its_number_of_parts_from_the_call():
    a, b, c = whole_numbers(16, 4096, dtype=BF16), whole_numbers(16, 4096, dtype=BF16), blank(16, 16)
    with wg.simulate("sm_80") as simulation:
        simulation.multiprocessors = 3
        kernel = gemm.configure(workspace=True)
        schedule = kernel.compile(a, b, c).schedule
        kernel(a, b, c)
    assert schedule.workspace and schedule.splits not in (1, 16)
    assert_equal(c, a.double() @ b.double().T)


def test_a_batch_is_the_matrix_dim_only_beside_a_short_one():
    assert choice_of(linear, half(512, 512, 64), half(64, 64), half(512, 512, 64)).keys() >= {"M"}
    assert "B" not in choice_of(linear, half(512, 512, 64), half(64, 64), half(512, 512, 64))
    assert "M" not in choice_of(linear, half(512, 1, 64), half(64, 64), half(512, 1, 64))


_SWEPT = {
    "M": lambda length: (gemm, *product(length, 4096, 4096)),
    "N": lambda length: (gemm, *product(1024, length, 4096)),
    "K": lambda length: (gemm, *product(256, 256, length)),
    "queries": lambda length: (attention, *heads(8192, 128, length)),
    "keys": lambda length: (attention, half(1, 8, 64, 64), *[half(1, 8, length, 64)] * 2, half(1, 8, 64, 64), 1.0),
    "batches": lambda length: (attention, *[half(length, 1, 2048, 64)] * 4, 1.0),
    "rows": lambda length: (row_sums, half(2, length, 4096), meta(2, length)),
    "row": lambda length: (row_sums, half(2, 16, length), meta(2, 16)),
}
_SOME_LENGTHS = sorted(
    {*range(1, 20), *(max(8 * round(2 ** (n / 4)) - off, 1) for n in range(41) for off in (0, 1, 2, 4))}
)


@pytest.mark.parametrize("lengths", [_SOME_LENGTHS, pytest.param(range(1, 8193), marks=pytest.mark.sweep)], ids=len)
@pytest.mark.parametrize("dim", _SWEPT)
def test_one_dim_has_at_most_eight_variants(dim, lengths):
    assert 1 < len({specialised(*_SWEPT[dim](length))[0] for length in lengths}) <= 8


def test_a_chosen_step_is_in_step_with_the_groups():
    @wg.kernel(grid={M: None, N: None}, loop={K: None})
    def scaled(x: wg.Memory[M, K], words: wg.Memory[K, N / 8], scales: wg.Memory[K / 128, N], out: wg.Memory[M, N]):
        @wg.iterate(K, init=0.0)
        def total(acc):
            return wg.mma(wg.read(x), wg.unpack(wg.read(words), wg.u4).to(x.dtype) * wg.read(scales), acc)

        wg.write(total, out)

    args = half(4096, 4096), meta(4096, 512, dtype=torch.int32), half(32, 4096), half(4096, 4096)
    variant, arguments = specialised(scaled, *args)
    chooser = Chooser(variant.traced, variant.signature, scaled._schedule, variant.target)
    steps = {dict(choice.tiles)["K"] for choice in chooser.ranked(arguments.sizes, 200)}
    assert steps and all(128 % step == 0 or step % 128 == 0 for step in steps)


def test_the_alignment_of_a_tensor_of_scalars_adds_no_variant():
    @wg.kernel(grid={B: 1, N: 256})
    def scale(x: wg.Memory[B, N], factors: wg.Memory[B], out: wg.Memory[B, N]):
        wg.write(wg.read(x) * wg.read(factors), out)

    assert len({specialised(scale, half(rows, 512), meta(rows), half(rows, 512))[0] for rows in range(1, 9)}) == 1


def test_what_is_configured_holds_and_none_hands_it_back():
    args = product(4096, 4096, 4096)
    fixed = gemm.configure(grid={M: 64}, stages=2)
    schedule = fixed.compile(*args, target="sm_90a").schedule
    assert (schedule.tiles["M"], schedule.stages, schedule.open_dims) == (64, 2, ())
    assert fixed.configure(grid={M: None}, stages=None)._schedule == gemm._schedule
    assert pickle.loads(pickle.dumps(fixed))._schedule == fixed._schedule


def test_the_choice_fits_a_smaller_device():
    small = replace(TARGETS["sm_80"], shared_bytes=48 * 1024)
    compiled = gemm.compile(*product(4096, 4096, 4096), target=small)
    assert compiled.schedule.tiles == dict(compiled._variant.signature.choice.tiles)


def test_a_saved_kernel_has_tiles_for_long_lengths(tmp_path):
    gemm.compile(meta(2, 8), meta(2, 8), meta(2, 2), target="cpu").save(tmp_path / "small.vmfb")
    gemm.compile(meta(900, 800), meta(900, 800), meta(900, 900), target="cpu").save(tmp_path / "large.vmfb")
    assert (tmp_path / "small.vmfb").read_bytes() == (tmp_path / "large.vmfb").read_bytes()
    a, b, c = whole_numbers(300, 50), whole_numbers(70, 50), blank(300, 70)
    wg.load(tmp_path / "small.vmfb")(a, b, c)
    assert_equal(c, a.double() @ b.double().T)


@pytest.mark.thinned
def test_torch_compile_with_changing_lengths():
    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    def sums(x):
        row_sums.configure(loop={N: None})(x, out := x.new_empty(x.shape[:2]))
        return out

    for shape in ((3, 5, 300), (2, 200, 9)):
        assert_close(sums(x := normal(*shape)), x.double().sum(2), atol=1e-4)


def test_the_command_takes_none():
    shown = output("show wavegen.kernels.gemm:gemm -t sm_80 -s scheduled --grid M=None,N=32 --loop K=none --size M=16")
    assert "(M, 16), (N, 32))" in shown


def test_autotune_starts_from_the_models_best(monkeypatch):
    monkeypatch.setattr(candidates, "multiprocessors", lambda device: 132)
    given = wg.kernel(gemm.__wrapped__, grid={M: 128, N: 256}, loop={K: 64})
    for kernel in (gemm, given):
        best, *others = candidates.modelled_schedules(*specialised(kernel, *product(16, 8192, 8192)))
        assert best.tiles == {"M": 16, "N": 64, "K": 256} and len({best, *others}) == 5
