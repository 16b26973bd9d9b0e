"""Every launcher that this machine has, on real tensors; and the CUDA driver's launcher against a stand-in."""

import ctypes
import math
import mmap
import multiprocessing
import os
import struct
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from machine_graphs import CPU, Machine

from wavegen.codegen import Binary, build
from wavegen.ir import Error, Interface, ScalarSlot, TensorMap, TensorSlot, bf16, f32, i32, i64
from wavegen.runtime.launching import devices, iree_module
from wavegen.runtime.launching.loading import load
from wavegen.targets import TARGETS

needs_gpu = pytest.mark.gpu
ROUTES = [("cpu", "iree"), *(pytest.param("cuda", name, marks=needs_gpu) for name in ("driver", "iree"))]
on_each_route = pytest.mark.parametrize(("device", "name"), ROUTES)


@cache
def axpy(device, name):
    """out[i] = x[start + i] * scale + y[i] for each i < count, with one workgroup for each i."""
    m, target = Machine(), devices.target_for(torch.device(device))
    x, y, out = m.tensor(f32), m.tensor(f32), m.tensor(f32, True)
    count, start, scale, index = m.scalar(i32), m.scalar(i64), m.scalar(f32), m.id("workgroup_id")
    valid = m.all([m.apply("lt", index, count), m.apply("eq", m.id("thread_id"), 0)])
    scaled = m.mul(m.load(x, m.add(start, m.cast(index, i64)), 1, valid), scale)
    m.store(m.add(scaled, m.load(y, index, 1, valid)), out, index, valid)
    program = m.program(threads=target.lanes)
    return load(build(program, target, name), program.interface, target, name, torch.device(device))


@on_each_route
def test_offset_and_overlapping_views_with_many_workgroups(device, name):
    count, prepared = 70_001, None
    for offset in (1, 3):
        source = torch.arange(count + 10.0, device=device) * offset
        padded = torch.full_like(source, -1)
        tensors = [source[offset:], source[2:], padded[offset:]]
        prepared = prepared or axpy(device, name).prepare(tensors, [count, 2, 0.5], count + 3)
        prepared(tensors)
        expected = torch.full_like(source, -1)
        expected[offset : offset + count] = source[offset + 2 :][:count] * 0.5 + source[2:][:count]
        assert torch.equal(padded, expected)


@on_each_route
def test_positions_beyond_32_bits(device, name):
    size = 2**31 + 4
    if device == "cpu":  # pages that are never touched cost nothing
        x = torch.frombuffer(mmap.mmap(-1, 4 * size), dtype=torch.float32)
    else:
        x = torch.empty(size, device=device)
    x[-4:] = torch.arange(4)
    tensors = [x, torch.ones(4, device=device), torch.zeros(4, device=device)]
    axpy(device, name).prepare(tensors, [4, 2**31, 2], 4)(tensors)
    assert tensors[2].tolist() == [1, 3, 5, 7]


@on_each_route
def test_empty_tensors_and_grids(device, name):
    empty, out = torch.empty(0, device=device), torch.ones(2, device=device)
    for count, workgroups in ((0, 2), (2, 0)):
        axpy(device, name).prepare([empty, empty, out], [count, 0, 1.0], workgroups)([empty, empty, out])
    assert out.tolist() == [1, 1]


@on_each_route
def test_scalars_and_grids_out_of_range(device, name):
    tensors = [torch.ones(1, device=device) for _ in range(3)]
    axpy(device, name).prepare(tensors, [1, 0, -1e300], 1)(tensors)
    assert tensors[2].item() == -math.inf
    with pytest.raises(Error, match="s0 is 2147483648, which does not fit in i32"):
        axpy(device, name).prepare(tensors, [2**31, 0, 1.0], 1)
    with pytest.raises(Error, match="2147483648 workgroups"):
        axpy(device, name).prepare(tensors, [1, 0, 1.0], 2**31)


@on_each_route
def test_threads_share_a_prepared_call_which_holds_no_tensor(device, name):
    first = torch.ones(64, device=device)
    prepared, watch = axpy(device, name).prepare([first] * 3, [64, 0, 2.0], 64), weakref.ref(first)
    del first
    assert watch() is None

    def call(number):
        x, out = torch.full((64,), float(number), device=device), torch.zeros(64, device=device)
        prepared([x, x, out])
        return out.tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(call, range(200))) == [[3.0 * number] * 64 for number in range(200)]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_gets_workers_of_its_own():
    tensors = [torch.ones(8), torch.ones(8), torch.zeros(8).share_memory_()]
    prepared = axpy("cpu", "iree").prepare(tensors, [8, 0, 2.0], 8)
    child = multiprocessing.get_context("fork").Process(target=prepared, args=[tensors], daemon=True)
    child.start()
    child.join(30)
    assert child.exitcode == 0 and tensors[2].tolist() == [3] * 8


@pytest.mark.skipif(not hasattr(os, "SCHED_BATCH"), reason="needs Linux")
@pytest.mark.parametrize(("own", "waiting"), [("OTHER", "BATCH"), ("BATCH", "BATCH"), ("IDLE", "IDLE")])
def test_a_caller_waits_as_a_batch_thread_and_keeps_its_policy(own, waiting):
    def fail(*_):
        raise RuntimeError(os.sched_getscheduler(0))

    def policies():
        try:
            os.sched_setscheduler(0, getattr(os, f"SCHED_{own}"), os.sched_param(0))
        except OSError:
            pytest.skip("this system has no such policy")
        with pytest.raises(RuntimeError) as caught:
            iree_module._invoke(SimpleNamespace(invoke=fail), None, None, None)
        return *caught.value.args, os.sched_getscheduler(0)

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(policies).result() == tuple(getattr(os, f"SCHED_{name}") for name in (waiting, own))


def test_a_system_that_refuses_a_policy_still_runs_kernels(monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "sched_setscheduler", refuse, raising=False)
    tensors = [torch.ones(8), torch.ones(8), torch.zeros(8)]
    axpy("cpu", "iree").prepare(tensors, [8, 0, 2.0], 8)(tensors)
    assert tensors[2].tolist() == [3] * 8


@needs_gpu
def test_the_driver_is_captured_from_its_first_call():
    tensors = [torch.ones(8, device="cuda") for _ in range(3)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        axpy.__wrapped__("cuda", "driver").prepare(tensors, [8, 0, 2.0], 8)(tensors)
    tensors[0].fill_(5)
    graph.replay()
    assert tensors[2].tolist() == [11] * 8


@needs_gpu
def test_the_iree_runtime_refuses_capture():
    tensors = [torch.ones(8, device="cuda") for _ in range(3)]
    prepared = axpy("cuda", "iree").prepare(tensors, [8, 0, 2.0], 8)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(Error, match="CUDA graph"):
        tensors[0].add_(1)
        prepared(tensors)


def test_a_binary_runs_only_where_it_can():
    interface = Machine().program().interface
    with pytest.raises(Error, match="sm_80 cannot run on the device cpu"):
        load(Binary("", b""), interface, TARGETS["sm_80"], "driver", CPU)
    with pytest.raises(Error, match="IREE runtime could not load"):
        load(Binary("", b"not a module" * 10), interface, TARGETS["cpu"], "iree", CPU)


# A stand-in for the CUDA driver, which records what it is asked.

CARD = torch.device("cuda", 77)  # an index that no real device has, since what is learnt of one is remembered
INTERFACE = Interface(
    (TensorSlot("x", bf16, False), TensorSlot("out", bf16, True)),
    (ScalarSlot("value", "scale", f32),),
    (TensorMap(1, (2, 0, 1), (64, 1, 8), 128),),
    256,
    100_000,
    (),
)


@pytest.fixture
def driver(monkeypatch):
    real = pytest.importorskip("cuda.bindings.driver")
    record, thread = SimpleNamespace(maps=[], launches=[], limits=[], status=0, version=12020), threading.local()

    def encode(type, rank, address, *layout):
        record.maps.append((address, *([int(number) for number in numbers] for numbers in layout[:3])))
        encoded = ctypes.create_string_buffer(struct.pack("<Q", address), 128)
        return 0, SimpleNamespace(getPtr=lambda: ctypes.addressof(encoded))

    def launch(config, function, table, extra):
        geometry = [getattr(config, f"{level}Dim{axis}") for level in ("grid", "block") for axis in "XYZ"]
        geometry, stream = [*geometry, config.sharedMemBytes], int(config.hStream)
        assert config.numAttrs == 0
        kinds = [ctypes.c_uint64] * 3 + [ctypes.c_float]
        values = [kind.from_address(at).value for kind, at in zip(kinds, (ctypes.c_void_p * 4).from_address(table))]
        record.launches.append((function, geometry, stream, thread.context, values))
        return (real.CUresult(record.status),)

    calls = {
        "cuInit": lambda flags: (0,),
        "cuDeviceGet": lambda index: (0, index),
        "cuDeviceGetAttribute": lambda attribute, device: (0, 101_376 if "SHARED" in attribute.name else 32_768),
        "cuDevicePrimaryCtxRetain": lambda device: (0, 1000 + device),
        "cuCtxGetCurrent": lambda: (0, getattr(thread, "context", 0)),
        "cuCtxGetDevice": lambda: (0, thread.context % 1000) if getattr(thread, "context", 0) else (201, None),
        "cuDriverGetVersion": lambda: (0, record.version),
        "cuCtxSetCurrent": lambda context: (setattr(thread, "context", context),),
        "cuThreadExchangeStreamCaptureMode": lambda mode: (0, mode),
        "cuModuleLoadData": lambda ptx: (0, "module"),
        "cuModuleGetFunction": lambda module, name: (0, name),
        "cuModuleGetGlobal": lambda module, name: (0, 4096, 256),
        "cuFuncSetAttribute": lambda function, attribute, value: (record.limits.append(value),),
        "cuGetErrorString": lambda status: (0, b"too much"),
        "cuTensorMapEncodeTiled": encode,
        "cuLaunchKernelEx": launch,
    }
    for name, call in calls.items():
        monkeypatch.setattr(real, name, call)
    monkeypatch.setattr("wavegen.runtime.launching.driver_launcher.current_raw_stream", lambda index: 500 + index)
    record.thread = thread
    record.launcher = load(Binary(".visible .entry main(", b""), INTERFACE, TARGETS["sm_90a"], "driver", CARD)
    return record


def test_the_driver_gets_the_stream_the_context_and_the_parameters(driver):
    a, b = (torch.empty(1, 5, 80, dtype=torch.bfloat16).as_strided((1, 5, 72), (3, 80, 1)) for _ in range(2))
    prepared = driver.launcher.prepare([a, b], [0.5], 70_000)
    for context, (x, out) in zip((0, 1077, 1001), ((a, b), (b, a), (a, b))):
        driver.thread.context = context
        prepared([x, out])
        values = [out.data_ptr(), x.data_ptr(), out.data_ptr(), 0.5]
        assert driver.launches.pop() == (b"main", [70_000, 1, 1, 256, 1, 1, 100_000], 577, 1077, values)
        assert driver.thread.context == context
    assert driver.limits == [100_000]
    assert driver.maps == [(out.data_ptr(), [72, 1, 5], [144, 160], [64, 1, 8]) for out in (b, a)]


def test_a_launch_stays_in_another_context_of_its_device_and_a_load_does_not(driver, monkeypatch):
    green, loaded_in, tensors = 2077, [], [torch.empty(1, 1, 8, dtype=torch.bfloat16)] * 2
    monkeypatch.setattr(
        "cuda.bindings.driver.cuModuleLoadData", lambda ptx: (0, loaded_in.append(driver.thread.context))
    )
    driver.thread.context = green
    launcher = load(Binary(".visible .entry main(", b""), INTERFACE, TARGETS["sm_90a"], "driver", CARD)
    launcher.prepare(tensors, [1.0], 1)(tensors)
    assert (loaded_in, driver.launches[0][3], driver.thread.context) == ([1077], green, green)


@pytest.mark.parametrize("name", ["driver", "iree"])
@pytest.mark.parametrize(
    ("installed", "ptx", "message"),
    [(12020, "8.3", r"driver 545 or later \(CUDA 12.3, for PTX 8.3\).* for CUDA 12.2"), (11080, "7.0", "driver 525")],
)
def test_a_driver_that_is_too_old_is_told_so(driver, name, installed, ptx, message):
    driver.version = installed
    binary = Binary(f".version {ptx}\n.target sm_90a\n.visible .entry main(", b"")
    with pytest.raises(Error, match=message):
        load(binary, INTERFACE, TARGETS["sm_90a"], name, CARD)


def test_a_driver_that_is_just_new_enough_loads(driver):
    binary = Binary(".version 8.2\n.target sm_90a\n.visible .entry main(", b"")
    assert load(binary, INTERFACE, TARGETS["sm_90a"], "driver", CARD).function == b"main"


def test_each_launch_takes_the_stream_of_its_moment(driver, monkeypatch):
    streams, tensors = [0, 0, 7000, 7000, 8000, 0], [torch.empty(1, 1, 8, dtype=torch.bfloat16)] * 2
    upcoming = iter(streams)
    monkeypatch.setattr("wavegen.runtime.launching.driver_launcher.current_raw_stream", lambda index: next(upcoming))
    prepared = driver.launcher.prepare(tensors, [1.0], 1)
    for _ in streams:
        prepared(tensors)
    assert [stream for _, _, stream, *_ in driver.launches] == streams


def test_an_empty_tensor_gets_a_map_of_harmless_memory(driver):
    tensors = [torch.empty(2, 0, 64, dtype=torch.bfloat16)] * 2
    driver.launcher.prepare(tensors, [1.0], 1)(tensors)
    assert driver.maps == [(4096 + 128, [1, 1, 1], [16, 16], [64, 1, 8])]


def test_maps_are_forgotten_in_the_end(driver):
    views = torch.empty(1000, 1, 1, 8, dtype=torch.bfloat16).unbind()
    prepared = driver.launcher.prepare(views[:2], [1.0], 1)
    for view in [*views, views[-2], views[0]]:
        prepared([view, view])
    assert len(driver.maps) == len(views) + 1


def test_the_drivers_errors_are_ours(driver):
    tensors, driver.status = [torch.empty(1, 1, 8, dtype=torch.bfloat16)] * 2, 701
    with pytest.raises(Error, match=r"launch the kernel: CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES \(too much\)"):
        driver.launcher.prepare(tensors, [1.0], 1)(tensors)


@pytest.mark.parametrize(
    ("capability", "wanted", "outcome"),
    [
        ((9, 0), "", "sm_90a"),
        ((9, 0), "sm_80", "sm_80"),
        ((8, 6), "", "sm_80"),
        ((12, 0), "", "sm_80"),
        ((7, 5), "", "too old"),
        ((10, 0), "sm_90a", "runs only sm_80"),
        ((9, 0), "cpu", "only sm_90a and sm_80"),
    ],
)
def test_targets_follow_the_card(capability, wanted, outcome, driver, monkeypatch):
    properties = SimpleNamespace(name="Card", major=capability[0], minor=capability[1], multi_processor_count=46)
    monkeypatch.setattr(devices, "_properties", lambda index: properties)
    monkeypatch.setattr(devices, "_cuda_target", devices._cuda_target.__wrapped__)
    monkeypatch.setenv("WAVEGEN_TARGET", wanted)
    assert devices.target_for(CPU) == TARGETS["cpu"] and devices.multiprocessors(CARD) == 46
    if outcome in TARGETS:
        target = devices.target_for(CARD)
        assert (target.name, target.shared_bytes, target.registers) == (outcome, 101_376, 32_768)
    else:
        with pytest.raises(Error, match=outcome):
            devices.target_for(CARD)


def test_the_launcher_follows_the_environment(monkeypatch):
    for setting, expected in (("", "driver"), ("driver", "driver"), ("iree", "iree")):
        monkeypatch.setenv("WAVEGEN_LAUNCHER", setting)
        assert (devices.launcher_for(CARD), devices.launcher_for(CPU)) == (expected, "iree")
    monkeypatch.setenv("WAVEGEN_LAUNCHER", "cuda")
    with pytest.raises(Error, match="WAVEGEN_LAUNCHER is 'cuda'"):
        devices.launcher_for(CPU)
    with pytest.raises(Error, match="not on the device meta"):
        devices.target_for(torch.device("meta"))
