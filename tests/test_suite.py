"""The plugins that keep `make test` short and whole."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from completeness import ONLY_ON, OPS, PASSES, Completeness
from sweeps import covering

import wavegen as wg


def test_thinning_keeps_every_value_and_shares_the_cases_between_machines():
    machines = "cpu", "sm_90a", "sm_80", "gfx942"
    kept = covering([frozenset(each) for each in itertools.product(machines, range(8))])
    assert [sum(value in each for each in kept) for value in (*machines, *range(8))] == [2] * 4 + [1] * 8


def test_the_exceptions_name_real_ops_and_passes():
    assert {name for names in ONLY_ON.values() for name in names.split()} <= OPS | PASSES


def test_only_what_is_launched_counts_and_what_is_missing_fails_the_run(monkeypatch):
    (rows,) = wg.dims("rows")

    @wg.kernel(grid={rows: 32})
    def gate(x: wg.Memory[rows]):
        wg.write(1 + wg.erf(wg.sin(wg.read(x))), x)

    plugin, names = Completeness(), {"sin", "cos", "simplify_erf", "lower_division"}
    plugin.watch(monkeypatch)
    gate.compile(torch.ones(32), target="gfx942")
    with wg.simulate("sm_80"):
        gate(torch.ones(32))
    assert plugin.missing["sm_80"] & names == {"cos", "lower_division"}
    assert plugin.missing["gfx942"] >= names

    session = SimpleNamespace(config=None, exitstatus=pytest.ExitCode.OK)
    plugin.pytest_sessionfinish(session)
    assert session.exitstatus == pytest.ExitCode.TESTS_FAILED
