"""A kernel uses the present value of all that its body refers to."""

import functools
import os
import sys
import threading
from collections import ChainMap, OrderedDict
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field
from types import ModuleType, SimpleNamespace

import numpy
import pytest
import torch
from support import assert_equal

import wavegen as wg
from wavegen.language.snapshots import Snapshot

(M,) = wg.dims("M")
SCALE = 2.0


@wg.kernel(grid={M: 32})
def scaled(x: wg.Memory[M], y: wg.Memory[M]):
    wg.write(wg.read(x) * SCALE, y)


@wg.kernel(grid={M: 32})
def scaled_by(x: wg.Memory[M], y: wg.Memory[M], *, factor):
    wg.write(wg.read(x) * factor(), y)


@wg.kernel(grid={M: 32})
def configured(x: wg.Memory[M], y: wg.Memory[M], *, config):
    wg.write(wg.read(x) * config.scale, y)


def _factor(kernel, dtype=torch.float32, **constants):
    x, y = torch.arange(1, 41, dtype=dtype), torch.zeros(40, dtype=dtype)
    kernel(x, y, **constants)
    assert_equal(y, x * y[0])
    return y[0].item()


class Settings:
    scale = 2.0

    @property
    def through_property(self):
        return self.through_method()

    def through_method(self):
        return self.scale

    def __call__(self):
        return self.scale


class Slotted:
    __slots__ = ("scale",)


@dataclass(unsafe_hash=True)
class Hashed:
    scale: float = field(compare=False)


def _attribute(owner, read):
    owner.scale = 2.0
    return lambda: read(owner), lambda value: setattr(owner, "scale", value)


def _item(container, key, read=None):
    container[key] = 2.0
    return read or (lambda: float(container[key])), lambda value: container.__setitem__(key, value)


def _closure():
    scale = 2.0

    def change(value):
        nonlocal scale
        scale = value

    return lambda: (lambda: scale)(), change


def _rebound_helper():
    helpers = SimpleNamespace(scale=lambda: 2.0)
    return lambda: helpers.scale(), lambda value: setattr(helpers, "scale", lambda: value)


def _default():
    def read(scale=2.0):
        return scale

    return read, lambda value: setattr(read, "__defaults__", (value,))


def _mutated_default():
    scales = [2.0]
    return lambda *, given=scales: given[0], lambda value: scales.insert(0, value)


def _hidden_class_attribute():
    settings = Settings()
    return lambda: settings.scale, lambda value: setattr(settings, "scale", value)


def _inherited():
    base = type("Base", (), {"scale": 2.0})
    instance = type("Derived", (base,), {})()
    return lambda: instance.scale, lambda value: setattr(base, "scale", value)


def _bound(read):
    settings = Settings()
    return read(settings), lambda value: setattr(settings, "scale", value)


def _submodule():
    model = torch.nn.Sequential(torch.nn.Identity())
    return lambda: model[0].scale, _attribute(model[0], None)[1]


def _named_submodule():
    model = torch.nn.Module()
    model.inner = torch.nn.Identity()
    return lambda: model.inner.scale, _attribute(model.inner, None)[1]


def _constructed():
    read, change = _closure()

    class Made:
        def __init__(self):
            self.scale = read()

    return lambda: Made().scale, change


def _nested():
    table = {"layers": [({},)]}
    return _item(table["layers"][0][0], "scale", lambda: table["layers"][0][0]["scale"])


def _context():
    variable = ContextVar("scale", default=2.0)
    return lambda: variable.get(), variable.set


def _tensor_data():
    tensor = torch.tensor([2.0])
    return lambda: (tensor * 1).item(), lambda value: tensor.data.fill_(value)


WAYS = {
    "closure": _closure,
    "module": lambda: _attribute(ModuleType("config"), lambda config: config.scale),
    "class": lambda: _attribute(type("Config", (), {}), lambda config: config().scale),
    "property": lambda: _attribute(Settings(), lambda settings: settings.through_property),
    "slot": lambda: _attribute(Slotted(), lambda settings: settings.scale),
    "thread's local": lambda: _attribute(threading.local(), lambda local: local.scale),
    "computed name": lambda: _attribute(Settings(), lambda settings: getattr(settings, "elacs"[::-1])),
    "literal name": lambda: _attribute(Settings(), lambda settings: getattr(settings, "scale", 1.0)),
    "constructor": _constructed,
    "named submodule": _named_submodule,
    "asdict": lambda: _attribute(Hashed(2.0), lambda settings: sum(asdict(settings).values())),
    "function's attribute": lambda: _attribute(lambda: None, lambda function: function.scale),
    "dict": lambda: _item({}, "scale"),
    "ordered dict": lambda: _item(OrderedDict(), "scale"),
    "chain map": lambda: _item(ChainMap(), "scale"),
    "list": lambda: _item([0], 0),
    "array": lambda: _item(numpy.zeros(2), 1),
    "tensor": _tensor_data,
    "nested": _nested,
    "rebound helper": _rebound_helper,
    "default": _default,
    "mutated default": _mutated_default,
    "hidden class attribute": _hidden_class_attribute,
    "inherited": _inherited,
    "callable": lambda: _bound(lambda settings: settings),
    "method": lambda: _bound(lambda settings: settings.through_method),
    "partial": lambda: _bound(lambda settings: functools.partial(Settings.through_method, settings)),
    "decorated": lambda: _bound(lambda settings: torch.no_grad()(lambda: settings.scale)),
    "submodule": _submodule,
    "context variable": _context,
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_a_change_is_seen(way):
    read, change = way()
    assert _factor(scaled_by, factor=read) == 2
    snapshot = scaled_by._parameters.snapshots.current({"factor": read})
    assert snapshot.holds()
    for value in (3.0, 2.0):
        change(value)
        assert _factor(scaled_by, factor=read) == value


def test_a_global_is_seen_in_each_dtype_and_schedule(monkeypatch):
    tuned = wg.autotune(scaled, [{"grid": {M: 16}}])
    for value in (2.0, 3.0):
        monkeypatch.setitem(globals(), "SCALE", value)
        assert [_factor(scaled), _factor(scaled, torch.bfloat16), _factor(tuned)] == [value] * 3


def test_the_environment_and_an_import_in_the_body_are_seen(monkeypatch):
    def read():
        from settings_of_a_test import scale

        return scale * float(os.environ.get("FACTOR_OF_A_TEST", 1))

    monkeypatch.setitem(sys.modules, "settings_of_a_test", module := ModuleType("settings_of_a_test"))
    for module.scale in (3.0, 2.0):
        assert _factor(scaled_by, factor=read) == module.scale
    monkeypatch.setenv("FACTOR_OF_A_TEST", "1.5")
    assert _factor(scaled_by, factor=read) == 3


def test_getenv_is_followed(monkeypatch):
    def read():
        return float(os.getenv("FACTOR_OF_A_TEST", 2))

    assert _factor(scaled_by, factor=read) == 2
    monkeypatch.setenv("FACTOR_OF_A_TEST", "3")
    assert _factor(scaled_by, factor=read) == 3


def test_equal_constants_are_told_apart_by_their_attributes():
    first, second = Hashed(2.0), Hashed(2.0)
    assert _factor(configured, config=first) == _factor(configured, config=second) == 2
    second.scale = 3.0
    assert [_factor(configured, config=each) for each in (first, second)] == [2, 3]


def test_the_sign_of_a_zero_is_a_change():
    scales, x, y = [0.0], torch.ones(40), torch.ones(40)
    read = functools.partial(scales.__getitem__, 0)
    for scales[0] in (0.0, -0.0):
        scaled_by(x, y, factor=read)
        assert_equal(y.signbit(), torch.full((40,), scales[0]).signbit())


def test_what_the_body_does_not_read_or_itself_changes_traces_nothing():
    traces, model = [], torch.nn.Linear(2, 2)

    @wg.kernel(grid={M: 32})
    def counted(x: wg.Memory[M], y: wg.Memory[M], *, copy):
        traces.append(copy)
        wg.write(wg.read(x) * model.scale, y)

    for model.step in range(3):
        model.scale = float("2")
        model.weight.data += 1
        assert [_factor(counted, copy=copy) for copy in (0, 1)] == [2, 2]
    assert traces == [0, 1] and len(counted._variants) == 1


def test_the_rest_of_a_large_model_is_not_looked_at():
    class Model(torch.nn.Module):
        def __init__(self, depth):
            super().__init__()
            self.scale, self.kind = 2.0, list[int]
            self.layers = torch.nn.Sequential(*[torch.nn.Linear(2, 2) for _ in range(depth)])

    def reads(model):
        snapshot = Snapshot([lambda: (model.scale, model.kind, getattr(model, "shift", 0))])
        assert snapshot.holds()
        return len(snapshot._bindings) + len(snapshot._collections) + len(snapshot._facts)

    assert reads(Model(1)) == reads(Model(50)) < 20


def test_an_op_zeroes_what_its_kernel_no_longer_writes(monkeypatch):
    settings = SimpleNamespace(limit=None)

    @wg.kernel(grid={M: 32})
    def head(x: wg.Memory[M], y: wg.Memory[M]):
        if settings.limit is None:
            wg.write(wg.read(x), y)
        else:
            wg.when(wg.index(M) < settings.limit)(lambda: wg.write(wg.read(x), y))

    op, x, new_empty = head.as_op("tests::head", returns="y"), torch.ones(40), torch.Tensor.new_empty
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *args, **options: new_empty(*args, **options).fill_(7))
    assert_equal(op(x), x)
    settings.limit = 5
    assert_equal(op(x), torch.arange(40) < 5)


def test_a_body_that_reaches_every_module_is_traced_on_each_call(monkeypatch):
    @wg.kernel(grid={M: 32})
    def far_reaching(x: wg.Memory[M], y: wg.Memory[M]):
        wg.write(wg.read(x) * sys.modules[__name__].SCALE, y)

    x, y = torch.ones(2, 5)
    for scale in (2.0, 3.0, 2.0):
        monkeypatch.setattr(sys.modules[__name__], "SCALE", scale)
        far_reaching(x, y)
        assert_equal(y, scale)
