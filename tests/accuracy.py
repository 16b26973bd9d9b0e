"""Calls a function of the library on a machine, and holds every element of its results to the accuracy rule."""

from contextlib import contextmanager

import torch
from support import assert_close, assert_equal, needs_driver


def placed(tensor, device):
    """On the device with the same strides, offset and surroundings."""
    if not isinstance(tensor, torch.Tensor) or tensor.device.type == device:
        return tensor
    memory = tensor.new_empty(0).set_(tensor.untyped_storage()).to(device)
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


@contextmanager
def poisoned_allocations():
    """New tensors hold NaN, and not the right result of an earlier call."""
    torch.use_deterministic_algorithms(True, warn_only=True)  # or a function that scatters would be refused
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def check(device, function, reference, *inputs, **options):
    """At most twice the error of `reference` in the inputs' dtype, plus one rounding step, plus 1e-4."""
    inputs = [placed(x, device) for x in inputs]
    with poisoned_allocations():
        actual = function(*inputs, **options)
    exact = reference(*(x.double() if x is not None else None for x in inputs), **options)
    plain = reference(*inputs, **options)
    what = f"{[(tuple(x.shape), x.stride()) for x in inputs if x is not None]} {options}"
    results = (x if isinstance(x, tuple) else (x,) for x in (actual, exact, plain))
    for ours, precise, rough in zip(*results, strict=True):
        assert (ours.shape, ours.dtype, ours.device) == (rough.shape, rough.dtype, rough.device), what
        errors = (rough - precise).abs().nan_to_num(nan=0, posinf=0)
        plain_error = errors.max().item() if errors.numel() else 0
        assert_close(ours, precise, torch.finfo(ours.dtype).eps, 2 * plain_error + 1e-4, what)
    return actual


def on_gpu(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda", dtype=dtype)


def assert_repeats(call, times=10):
    first = call()
    for _ in range(times):
        with poisoned_allocations():
            assert torch.equal(call(), first)


def assert_replays(function, *inputs):
    """A captured call sees its inputs change in place."""
    needs_driver()
    function(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = function(*inputs)
    for _ in range(2):
        for x in inputs:
            x.normal_()
        graph.replay()
        assert_equal(captured, function(*inputs))


def assert_follows_its_stream(function, first, *others):
    """The first input is right only once the side stream has got through a long wait."""
    expected, late, stream = function(first, *others), torch.zeros_like(first), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)
        actual = function(late.copy_(first), *others).clone()
    stream.synchronize()
    assert_equal(actual, expected)
