"""A module that holds kernels and ops is copied and saved as any other."""

import copy
import io
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import assert_equal
from torch.fx.experimental.proxy_tensor import make_fx

import wavegen as wg

(M,) = wg.dims("M")


def _doubling(x: wg.Memory[M], y: wg.Memory[M]):
    wg.write(wg.read(x) * 2, y)


@wg.kernel(grid={M: 32})
def double(x: wg.Memory[M], y: wg.Memory[M]):
    _doubling(x, y)


@wg.autotune(candidates=[{"grid": {M: 16}}])
@wg.kernel(grid={M: 32})
def tuned(x: wg.Memory[M], y: wg.Memory[M]):
    _doubling(x, y)


op = double.as_op("tests::double", returns="y")


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.op = op
        self.kernels = [
            double,
            double.configure(grid={M: 16}, ranges=False),
            wg.kernel(_doubling, grid={M: 16}),
            tuned,
            tuned.configure(grid={M: 16}),
            wg.autotune(double, [{"grid": {M: 16}}]),
        ]

    def forward(self, x):
        for kernel in self.kernels:
            kernel(x, x := torch.empty_like(x))
        return self.op(x)


def _saved_and_loaded(layer):
    torch.save(layer, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), _saved_and_loaded])
def test_a_copy_has_the_same_kernels_and_schedules(copied):
    layer, x = Layer(), torch.randn(40)
    layer(x)
    other = copied(layer)
    assert_equal(other(x), x * 2**7)
    for old, new in zip(layer.kernels, other.kernels, strict=True):
        assert (type(new), new._schedule) == (type(old), old._schedule)
        assert getattr(new, "_candidates", None) == getattr(old, "_candidates", None)
    assert other.kernels[0] is double and other.kernels[3] is tuned and other.op is op


def test_another_process_imports_what_defines_them():
    program = """if True:
        import pickle, sys, torch
        op, layer = pickle.load(sys.stdin.buffer)
        print(layer(op(torch.ones(40))).unique().tolist())
    """
    saved, folder = pickle.dumps((op, Layer())), Path(__file__).parent
    done = subprocess.run([sys.executable, "-c", program], input=saved, cwd=folder, capture_output=True, check=True)
    assert done.stdout.split() == [b"[256.0]"]


def test_a_loaded_kernel_outlives_its_file_and_is_refused_by_tracers(tmp_path):
    x, y = torch.randn(2, 48)
    double.compile(x, y, target="cpu").save(path := tmp_path / "double.vmfb")
    loaded = wg.load(path)
    path.unlink()
    for other in (copy.deepcopy(loaded), _saved_and_loaded(loaded)):
        other(x, y.zero_())
        assert_equal(y, 2 * x)
    for pre_dispatch in (False, True):
        with pytest.raises(wg.Error, match="cannot record a loaded kernel"):
            make_fx(lambda x, y: loaded(x, y), pre_dispatch=pre_dispatch)(x, y)


def test_a_local_kernel_is_copied_but_has_no_name_to_be_pickled_by():
    @wg.kernel(grid={M: 32})
    def local(x: wg.Memory[M], y: wg.Memory[M]):
        _doubling(x, y)

    assert copy.deepcopy([local])[0] is local
    with pytest.raises((AttributeError, pickle.PicklingError), match="local"):
        pickle.dumps(local)


@wg.function
def _doubled(x: wg.Memory[M]) -> wg.Memory[M]:
    return wg.read(x) * 2


def test_what_compile_gives_is_copied_and_not_pickled():
    x = torch.zeros(4)
    for compiled in (double.compile(x, x.clone()), _doubled.compile(x)):
        assert copy.copy(compiled) is compiled and copy.deepcopy([compiled])[0] is compiled
        with pytest.raises(wg.Error, match="cannot be pickled; pickle the kernel"):
            pickle.dumps(compiled)
