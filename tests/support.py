"""Runs kernels on a machine with their memory guarded, and compares every element."""

import math
import os
import re
from contextlib import contextmanager
from dataclasses import dataclass

import pytest
import torch

import wavegen as wg
from wavegen.runtime.block_mask.bits import without_repeats

SIMULATED = ("sm_90a", "sm_80", "gfx942")
FLOATS = (torch.float32, torch.float16, torch.bfloat16)
INTEGERS = (torch.int32, torch.int64)
DTYPES = (*FLOATS, *INTEGERS, torch.bool)

_GUARD = 256  # elements before and after an output
_ROW_GUARD = 16  # elements after each row; this many leave its alignment as it was


def needs_driver():
    if os.environ.get("WAVEGEN_LAUNCHER") == "iree":
        pytest.skip("IREE's runtime synchronises, and cannot be captured")


def frozen(mask):
    return wg.BlockMask(mask).frozen()


def is_frozen(x):
    return isinstance(x, wg.BlockMask) and x._bits is not None


@dataclass(frozen=True)
class Machine:
    name: str

    @property
    def simulated(self):
        return self.name in SIMULATED

    @property
    def device(self):
        return "cuda" if self.name == "gpu" else "cpu"

    def run(self, kernel, *args, **constants):
        """Call a kernel on CPU tensors as they lie in memory, and check that nothing around them changed."""
        plain = [arg.tensor if isinstance(arg, wg.BlockMask) and not is_frozen(arg) else arg for arg in args]
        tensors = [arg for arg in plain if isinstance(arg, torch.Tensor) and arg.numel()]
        buffers = {_buffer_key(tensor): _bytes_behind(tensor) for tensor in tensors}
        copies = {key: buffer.to(self.device, copy=True) for key, buffer in buffers.items()}

        def placed(arg):
            if is_frozen(arg):
                return frozen(without_repeats(arg.tensor).cuda().expand(arg.shape)) if self.device == "cuda" else arg
            if isinstance(arg, wg.BlockMask):
                return wg.BlockMask(placed(arg.tensor))
            if not isinstance(arg, torch.Tensor):
                return arg
            return _view_like(arg, copies[_buffer_key(arg)]) if arg.numel() else arg.to(self.device)

        kernel(*map(placed, args), **constants)
        for key, before in buffers.items():
            after = copies[key].cpu()
            strays = after != before
            for tensor in tensors:
                if _buffer_key(tensor) == key:
                    _bytes_of(tensor, strays).fill_(False)
            assert not strays.any(), f"bytes {strays.nonzero().flatten()[:8].tolist()} lie outside every argument"
            before.copy_(after)


def _buffer_key(tensor):
    return tensor.untyped_storage().data_ptr()


def _bytes_behind(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def _view_like(tensor, buffer):
    return buffer.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _bytes_of(tensor, buffer):
    width = tensor.itemsize
    strides = [stride * width for stride in tensor.stride()]
    return buffer.as_strided((*tensor.shape, width), (*strides, 1), tensor.storage_offset() * width)


def blank(*shape, dtype=torch.float32):
    """An output among guard elements, all of them NaN or, for other dtypes, a pattern that no test expects."""
    padded = (*shape[:-1], shape[-1] + _ROW_GUARD) if len(shape) > 1 else shape
    buffer = torch.empty(math.prod(padded) + 2 * _GUARD, dtype=dtype)
    buffer.view(torch.uint8).fill_(0xFF if dtype.is_floating_point else 0xA5)
    tensor = buffer[_GUARD:-_GUARD].view(padded)
    return tensor[..., : shape[-1]] if len(shape) > 1 else tensor


def guarded(tensor):
    """A copy among guard elements, so that a read past its edge shows as well."""
    return blank(*tensor.shape, dtype=tensor.dtype).copy_(tensor)


def whole_numbers(*shape, dtype=torch.float32, low=-4, high=5):
    """An input whose sums and products are exact in any order."""
    return guarded(torch.randint(low, high, shape).to(dtype))


def normal(*shape, dtype=torch.float32):
    return guarded(torch.randn(shape).to(dtype))


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def assert_close(actual, expected, rtol=1e-5, atol=1e-5, what=""):
    """Every element, by value: the reference may have a wider dtype. NaN must meet NaN."""
    if actual.dtype == torch.bool:
        actual = actual.view(torch.uint8)
    expected = torch.as_tensor(expected)
    common = torch.float64 if actual.is_floating_point() or expected.is_floating_point() else torch.int64
    torch.testing.assert_close(
        actual.to(common),
        expected.to(common).expand(actual.shape),
        rtol=rtol,
        atol=atol,
        equal_nan=True,
        msg=lambda message: f"{what}\n{message}",
    )


def assert_equal(actual, expected, what=""):
    assert_close(actual, expected, rtol=0, atol=0, what=what)


@contextmanager
def refused(pattern, line=None):
    """Expect a wg.Error that matches, and that shows a line of the tests: one with the text `line`, if given."""
    with pytest.raises(wg.Error) as caught:
        yield
    error = caught.value
    assert re.search(pattern, error.message), error
    assert error.location is not None and re.search(r"test_\w+\.py$", error.location.file), error
    assert line is None or line in str(error.location), error
