"""A pytest plugin that marks most cases of a `thinned` test as `sweep`, which `make test` leaves out."""

from collections import Counter, defaultdict

import pytest

_EACH_MACHINE = [frozenset({("machine", repr(name))}) for name in ("cpu", "sm_90a", "sm_80", "gfx942")]


def covering(combinations):
    """A few of these sets, which between them hold every element of any, each about as often as the others."""
    chosen, uses = [], Counter()
    while fresh := [each for each in combinations if not all(uses[value] for value in each)]:
        chosen.append(min(fresh, key=lambda each: (sum(uses[x] > 0 for x in each), sum(uses[x] for x in each))))
        uses.update(chosen[-1])
    return chosen


def sweeps(*values):
    """These values of a parameter, for `make test-all` alone."""
    return [pytest.param(value, marks=pytest.mark.sweep) for value in values]


def _values(item):
    return frozenset((name, repr(value)) for name, value in item.callspec.params.items())


@pytest.hookimpl(tryfirst=True)  # before `-m` deselects
def pytest_collection_modifyitems(items):
    tests = defaultdict(list)
    for item in items:
        marks = {mark.name for mark in item.iter_markers()}
        if "thinned" in marks and hasattr(item, "callspec") and not marks & {"gpu", "sweep"}:
            tests[item.function].append(item)
    for cases in tests.values():
        combinations = [_values(item) for item in cases]
        # A test of one case keeps the two machines that are least alike.
        kept = _EACH_MACHINE[:2] if combinations == _EACH_MACHINE else covering(combinations)
        for item, values in zip(cases, combinations):
            if values not in kept:
                item.add_marker("sweep")
