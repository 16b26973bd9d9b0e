"""A pytest plugin that marks most combinations of a `thinned` test's parameters as `sweep`, which `make test` omits."""

from collections import Counter, defaultdict

import pytest


def covering(combinations):
    """A few of these sets, which between them hold every element of any, each about as often as the others."""
    chosen, uses = [], Counter()
    while fresh := [each for each in combinations if not all(uses[value] for value in each)]:
        chosen.append(min(fresh, key=lambda each: (sum(uses[x] > 0 for x in each), sum(uses[x] for x in each))))
        uses.update(chosen[-1])
    return chosen


def _values(item):
    return frozenset((name, repr(value)) for name, value in item.callspec.params.items())


@pytest.hookimpl(tryfirst=True)  # before `-m` deselects
def pytest_collection_modifyitems(items):
    tests = defaultdict(list)
    for item in items:
        if item.get_closest_marker("thinned") and not item.get_closest_marker("gpu"):
            tests[item.function].append(item)
    for cases in tests.values():
        kept = covering([_values(item) for item in cases])
        for item in cases:
            if _values(item) not in kept:
                item.add_marker("sweep")
