"""Under a green context, kernels go where torch's own work goes."""

from contextlib import contextmanager
from functools import cache

import pytest
import torch
from support import assert_equal

import wavegen as wg
from examples.gemm import gemm
from wavegen.codegen import Binary
from wavegen.ir import Interface, TensorSlot, i32
from wavegen.runtime.launching.devices import target_for
from wavegen.runtime.launching.loading import load

pytestmark = pytest.mark.gpu

MULTIPROCESSORS = 16
SLEEP_CYCLES = 200_000_000  # about a tenth of a second

# Each workgroup sets the element of the multiprocessor that it runs on.
MARK_MULTIPROCESSOR = """.version 7.0
.target sm_80
.address_size 64
.visible .entry mark(.param .u64 marks) {
    .reg .u32 %number;
    .reg .u64 %start, %place;
    ld.param.u64 %start, [marks];
    mov.u32 %number, %smid;
    mad.wide.u32 %place, %number, 4, %start;
    st.global.u32 [%place], 1;
    ret;
}
"""


@cache
def green_context():
    """It is kept, as torch's allocator remembers its streams."""
    torch.zeros(1, device="cuda")
    return torch.cuda.green_contexts.GreenContext.create(num_sms=MULTIPROCESSORS, device_id=0)


@contextmanager
def green(way):
    context = green_context()
    torch.cuda.synchronize()
    if way == "stream":
        with torch.cuda.stream(context.Stream()):
            yield
            torch.cuda.current_stream().synchronize()
        return
    context.set_context()
    try:
        yield
        torch.cuda.current_stream().synchronize()
    finally:
        context.pop_context()


each_way = pytest.mark.parametrize("way", ["current", "stream"])


@each_way
def test_a_launch_keeps_to_the_green_contexts_multiprocessors(way):
    device = torch.device("cuda", 0)
    inside, outside = torch.zeros(2, 1024, dtype=torch.int32, device=device)
    interface = Interface((TensorSlot("marks", i32, True),), (), (), 32, 0, ())
    with green(way):
        launcher = load(Binary(MARK_MULTIPROCESSOR, b""), interface, target_for(device), "driver", device)
        mark = launcher.prepare([inside], [], 100_000)
        mark([inside])
    mark([outside])
    assert 0 < inside.sum().item() <= MULTIPROCESSORS < outside.sum().item()


def check_order(kernel, way):
    """The first call is made inside, and a later one outside. The second is warm, so it would overtake the sleep."""
    a, b = torch.randint(-2, 3, (2, 512, 256)).half()
    source, right = a.cuda(), b.cuda()
    left, product, copy = torch.zeros_like(source), *torch.zeros(2, 512, 512, dtype=torch.half, device="cuda")
    with green(way):
        kernel(left, right, product)
        torch.cuda._sleep(SLEEP_CYCLES)
        left.copy_(source)
        kernel(left, right, product)
        copy.copy_(product)
    expected = a.float() @ b.float().T
    assert_equal(copy.cpu(), expected)
    kernel(-left, right, product)
    assert_equal(product.cpu(), -expected)


@each_way
@pytest.mark.parametrize("launcher", ["driver", "iree"])
def test_a_kernel_is_ordered_with_torchs_work(way, launcher, monkeypatch):
    monkeypatch.setenv("WAVEGEN_LAUNCHER", launcher)
    check_order(gemm.configure(), way)


@each_way
def test_a_saved_kernel_is_ordered_with_torchs_work(way, tmp_path):
    a, c = (torch.empty(512, columns, dtype=torch.half, device="cuda") for columns in (256, 512))
    gemm.compile(a, a.clone(), c).save(tmp_path / "gemm.vmfb")
    check_order(wg.load(tmp_path / "gemm.vmfb"), way)
