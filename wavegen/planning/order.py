"""Whether a plan may add floats in no fixed order, so that its last bits differ from run to run."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

import torch
from torch import are_deterministic_algorithms_enabled

from wavegen.ir import Error

from .plan import Plan

# Whether the planner may give up the order to save time, as attention's backward pass does with five products for
# seven. `python -m benchmarks plans` races the two. A scatter has no order either way.
TRADES_ORDER_FOR_SPEED = False

_trades = TRADES_ORDER_FOR_SPEED


@contextmanager
def trading_order(allowed: bool = True) -> Iterator[None]:
    """For benchmarks and tests. It holds in all threads, since autograd runs a backward pass in one of its own."""
    global _trades
    before, _trades = _trades, allowed
    try:
        yield
    finally:
        _trades = before


def may_trade_order() -> bool:
    return _trades and not are_deterministic_algorithms_enabled()


def order_settings() -> Hashable:
    """All that decides which plan runs, and whether it may."""
    if are_deterministic_algorithms_enabled():
        return "warn" if torch.is_deterministic_algorithms_warn_only_enabled() else "refuse"
    return _trades


def check_order(plan: Plan) -> Plan:
    """Does what torch does for its own ops that have no deterministic form."""
    for node in plan.scatters()[:1] if are_deterministic_algorithms_enabled() else ():
        error = Error(
            f"{plan.formula.graph.name} adds floats in no fixed order, which torch.use_deterministic_algorithms(True)"
            " forbids: this line takes elements at computed positions, so its gradient is scattered by atomics. Detach"
            " what it takes from, look that up in torch and pass in the result, or set warn_only=True",
            node.location,
        )
        if not torch.is_deterministic_algorithms_warn_only_enabled():
            raise error
        warnings.warn(str(error), stacklevel=2)
    return plan
