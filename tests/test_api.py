"""docs/api.md lists all that is public, and nothing else is."""

import argparse
import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import pytest

import wavegen as wg
from wavegen.cli.main import _parser
from wavegen.functions.compiled import CompiledFunction
from wavegen.functions.function import Function
from wavegen.ir.source import Schedule
from wavegen.language.compiled import Compiled
from wavegen.language.kernel import Kernel

ROOT = Path(__file__).parents[1]
LISTED = dict(re.findall(r"^### `?(.+?)`?\n\n```text\n((?s:.*?))\n```$", (ROOT / "docs/api.md").read_text(), re.M))
MODULES = ["wavegen", *(f"wavegen.{name}" for name in ("functional", "flash_attn", "nn", "kernels", "turbine", "lit"))]
MADE_BY_THE_TRACER = wg.Memory, wg.Size, wg.Value, wg.Error


def signature(name, function):
    parameters = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]
    return f"{name}{inspect.Signature(parameters)}"


def members(name, cls):
    for member in sorted({*vars(cls), *inspect.get_annotations(cls)}):
        if not member.startswith("_"):
            value = getattr(cls, member, None)
            yield signature(f"{name}.{member}", value) if inspect.isroutine(value) else f"{name}.{member}"


def contents(module):
    for name in sorted(module.__all__):
        value = getattr(module, name)
        yield signature(name, value) if callable(value) and value not in MADE_BY_THE_TRACER else name
        if isinstance(value, type):
            yield from members(name, value)


def commands():
    (group,) = (action for action in _parser()._actions if isinstance(action, argparse._SubParsersAction))
    for name, parser in group.choices.items():
        for action in parser._actions[1:]:
            choices = ["|".join(action.choices)] if action.choices else []
            yield " ".join(["wavegen", name, *(action.option_strings or [action.metavar] * (not choices)), *choices])
        if len(parser._actions) == 1:
            yield f"wavegen {name}"


@pytest.mark.parametrize("name", MODULES)
def test_modules(name):
    if name == "wavegen.turbine":
        pytest.importorskip("iree.turbine")
    assert "\n".join(contents(importlib.import_module(name))) == LISTED[name]


def test_what_functions_give():
    assert "\n".join([*members("kernel", Kernel), *members("compiled", Compiled)]) == LISTED["Kernels"]
    assert "\n".join([*members("function", Function), *members("planned", CompiledFunction)]) == LISTED["Functions"]


def test_the_options_of_configure():
    options = [field.name for field in dataclasses.fields(Schedule) if field.name != "bound"]
    assert options == LISTED["Options of configure"].split()


def test_the_command():
    assert "\n".join(commands()) == LISTED["The command"]


def test_environment_variables():
    source = "".join(path.read_text() for path in Path(wg.__file__).parent.rglob("*.py"))
    assert sorted(set(re.findall(r"WAVEGEN_[A-Z_]+", source))) == LISTED["Environment variables"].split()
