"""Bad arguments. Each is refused by name, at the caller's line, before anything is written."""

import itertools
import random

import numpy
import pytest
import torch
from support import assert_equal, blank, meta, refused, whole_numbers

import wavegen as wg

M, N, P, Q = wg.dims("M N P Q")


@wg.kernel(grid={M: 8, N: 32})
def scale(x: wg.Memory[M, N], out: wg.Memory[M, N, wg.f32], factor: float, count: int, on: bool, *, power=1):
    wg.write(wg.where(on, wg.read(x) ** power * factor + count, 0), out)


@wg.kernel(grid={M: 8, N: 32})
def double(x: wg.Memory[M, N], out: wg.Memory[M, N]):
    wg.write(wg.read(x) * 2, out)


def freed(x):
    x = x.clone()
    x.untyped_storage().resize_(0)
    return x


def negated(x):
    return torch.complex(x, x).conj().imag


BAD = {
    "a list": ("x", lambda x: x.tolist(), r"x must be a torch.Tensor or None, not list"),
    "an array": ("x", lambda x: x.cpu().numpy(), r"x must be a torch.Tensor or None, not ndarray"),
    "rank": ("x", lambda x: x[None], r"x must have rank 2, \[M, N\], but its shape is \(1, 4, 6\)"),
    "size": ("x", lambda x: x[:, :5], r"N is 5 in x, but 6 in out"),
    "size of 1": ("x", lambda x: x[:1], r"M is 1 in x, but 4 in out"),
    "unknown dtype": ("x", lambda x: x.double(), r"x is torch.float64; the dtypes are"),
    "declared dtype": ("out", lambda x: x.half(), r"out must be f32, not torch.float16"),
    "coo": ("x", lambda x: x.to_sparse(), r"x has the layout torch.sparse_coo"),
    "csr": ("x", lambda x: x.to_sparse_csr(), r"x has the layout torch.sparse_csr"),
    "nested": ("x", lambda x: torch.nested.nested_tensor(list(x)), r"x is a nested tensor"),
    "jagged": ("x", lambda x: torch.nested.nested_tensor(list(x), layout=torch.jagged), r"x is a nested tensor"),
    "meta": ("out", lambda x: x.to("meta"), r"out is a meta tensor"),
    "negated": ("x", negated, r"x is a lazily negated view.*resolve_neg"),
    "freed": ("x", freed, r"x has no memory"),
    "expanded": ("out", lambda x: x[:1].expand(4, 6), r"out is written, but it overlaps itself"),
    "windows": ("out", lambda x: x.as_strided((4, 6), (5, 1)), r"out is written, but it overlaps itself"),
    "requires grad": ("out", lambda x: x.detach().requires_grad_(), r"out requires grad"),
    "string": ("factor", str, r"factor must be a float, not str"),
    "tensor": ("factor", torch.tensor, r"factor must be a float, not Tensor"),
    "none": ("factor", lambda _: None, r"factor must be a float, not NoneType"),
    "huge": ("factor", lambda _: 10**400, r"factor is too large"),
    "float": ("count", float, r"count must be an int, not float"),
    "too wide": ("count", lambda _: 2**63, r"count does not fit in 64 bits"),
    "int": ("on", int, r"on must be a bool, not int"),
    "unhashable": ("power", lambda _: [1], r"power is a compile-time constant.*hashable.*list"),
    "constant tensor": ("power", torch.tensor, r"power is a compile-time constant.*not a tensor"),
}


@pytest.mark.filterwarnings("ignore:.*(beta state|prototype stage)")
@pytest.mark.parametrize("case", BAD)
def test_a_bad_argument_after_a_good_call(hardware, case):
    x, out = (torch.ones(4, 6, device=hardware.device) for _ in range(2))
    good = {"x": x, "out": out, "factor": 2.0, "count": 3, "on": True, "power": 1}
    scale(**good)
    name, spoil, pattern = BAD[case]
    bad = good | {name: spoil(good[name])}
    out.fill_(-1)
    with refused(pattern, line="scale(**bad)"):
        scale(**bad)
    assert_equal(out.cpu(), -1)


def test_missing_and_extra_arguments():
    x, out = torch.ones(4, 6), torch.ones(4, 6)
    scale(x, out, 2.0, 3, True)
    with refused(r"scale is missing the argument on", line="scale(x, out, 2.0, 3)"):
        scale(x, out, 2.0, 3)
    with refused(r"scale takes 5 arguments \(x, out, factor, count, on\), not 6; pass power by keyword"):
        scale(x, out, 2.0, 3, True, 2)
    with refused(r"scale has no parameter powr"):
        scale(x, out, 2.0, 3, True, powr=2)
    with refused(r"argument count twice"):
        scale(x, out, 2.0, 3, True, count=2)
    with refused(r"missing the argument needed"):
        wg.kernel(lambda *, needed: None)()


def test_a_tensor_under_vmap():
    with refused(r"x has no memory"):
        torch.vmap(lambda x: double(x, torch.ones(4, 6)))(torch.ones(2, 4, 6))


def test_an_address_between_elements():
    x = torch.frombuffer(bytearray(100), dtype=torch.float32, count=24, offset=1).view(4, 6)
    with refused(r"address of x is not a multiple"):
        double(x, torch.ones(4, 6))


@pytest.mark.gpu
def test_mixed_devices_with_a_gpu():
    with refused(r"x is on cpu, but out is on cuda:0"):
        double(torch.ones(4, 6), torch.ones(4, 6, device="cuda:0"))


def test_bad_sizes():
    @wg.kernel(grid={M: 1})
    def fill(out: wg.Memory[N], rows: wg.Size[M], columns: wg.Size[N]):
        wg.write(1, out, at={N: wg.index(M)})

    out = torch.zeros(4)
    fill(out, 1, 4)
    for rows, pattern in [(-1, r"rows is the size"), (True, r"rows is the size"), (1.0, r"rows must be an int")]:
        with refused(pattern):
            fill(out, rows, 4)
    with refused(r"N is 4 in out, but 5 in columns"):
        fill(out, 1, 5)
    with refused(r"grid \[M=2147483648\] needs 2147483648 workgroups", line="fill(out, 2**31, 4)"):
        fill(out, 2**31, 4)
    assert_equal(out, [1, 0, 0, 0])


def test_overlap_is_found_after_a_call_with_the_same_shapes(hardware):
    buffer = torch.zeros(20, 6, device=hardware.device)
    double(buffer[:8], buffer[8:16])
    double(buffer[:8], buffer[:8])
    for x, out in [(buffer[:8], buffer[4:12]), (buffer[4:12], buffer[:8])]:
        with refused(r"out is written, but it overlaps x", line="double(x, out)"):
            double(x, out)


def test_one_memory_under_other_dims_or_another_dtype():
    @wg.kernel
    def transpose(x: wg.Memory[M, N], out: wg.Memory[N, M]):
        wg.write(wg.read(x), out)

    x = torch.zeros(6, 6)
    for kernel, out in [(transpose, x), (double, x.T), (double, x.view(torch.int32))]:
        with refused(r"out is written, but it overlaps x"):
            kernel(x, out)
    assert "write" in transpose.compile(*[meta(6, 6)] * 2, target="cpu").graph


def test_two_outputs_that_overlap():
    @wg.kernel
    def fill(first: wg.Memory[M], second: wg.Memory[N]):
        wg.write(1, first)
        wg.write(2, second)

    buffer = torch.zeros(9)
    with refused(r"second is written, but it overlaps first"):
        fill(buffer[:5], buffer[4:])


def test_disjoint_views_of_one_buffer(machine):
    for left, right in [(numpy.s_[:, :24], numpy.s_[:, 24:]), (numpy.s_[:, ::2], numpy.s_[:, 1::2])]:
        buffer = blank(10, 48)
        buffer[left] = whole_numbers(10, 24)
        machine.run(double, buffer[left], buffer[right])
        assert_equal(buffer[right], buffer[left] * 2)


def test_overlap_is_exact_for_any_strides():
    @wg.kernel
    def fill(x: wg.Memory[P, Q], out: wg.Memory[M, N]):
        wg.write(1, out, at={M: 0, N: 0})

    def byte_offsets(view):
        steps = [[stride * index for index in range(size)] for size, stride in zip(view.shape, view.stride())]
        starts = [(view.storage_offset() + sum(step)) * view.itemsize for step in itertools.product(*steps)]
        return [start + byte for start in starts for byte in range(view.itemsize)]

    def random_view(buffer):
        shape, strides = ([draw(*bounds) for _ in range(2)] for bounds in [(1, 5), (0, 12)])
        return buffer.as_strided(shape, strides, draw(0, 30))

    buffer, draw, refusals = torch.zeros(400), random.Random(0).randint, 0
    for _ in range(200):
        x, out = random_view(buffer.view(torch.float16)), random_view(buffer)
        written = byte_offsets(out)
        if len(set(written)) < len(written) or set(written) & set(byte_offsets(x)):
            refusals += 1
            with refused(r"out is written, but it overlaps"):
                fill.compile(x, out)
        else:
            fill.compile(x, out)
    assert 50 < refusals < 150


def test_autograd_sees_the_write(hardware):
    weight, x = (torch.ones(4, 6, device=hardware.device, requires_grad=True) for _ in range(2))
    saved = torch.ones(4, 6, device=hardware.device)
    loss = (weight * saved).sum()
    double(x, saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.no_grad():
        double(x, weight)
    with refused(r"out requires grad"):
        double(x, weight)
    assert_equal(weight.detach().cpu(), 2)


def test_inference_tensors(hardware):
    with torch.inference_mode():
        x = torch.ones(4, 6, device=hardware.device)
        double(x, x)
    assert_equal(x.cpu(), 2)
