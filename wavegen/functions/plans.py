"""The plans of one formula, in memory and on disk.

An entry on disk is a format line, a SHA-256 of its key and of the rest, and the plan's text.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from wavegen.algebra.bounds import POSITIVE
from wavegen.forking import delaying_forks
from wavegen.formula import Formula
from wavegen.ir import ScheduleError, f32
from wavegen.planning import Limits, Plan, plan, size_classes
from wavegen.planning.order import check_order, may_trade_order
from wavegen.runtime.calling.cache import cached_bytes
from wavegen.runtime.memo import Memo
from wavegen.targets import Target

from .serial import from_text, to_text

_Outcome = TypeVar("_Outcome")

_FORMAT = b"wavegen plan 1\n"
_REMEMBERED_PLANS = 256
_MOST_HALVINGS = 5


class Plans:
    def __init__(self, formula: Formula, text: str) -> None:
        self._formula, self._text = formula, text
        self._floats = [
            (place, each.name)
            for place, each in enumerate(formula.parameters)
            if each.kind == "scalar" and each.dtype is f32
        ]
        self._classes: Memo[tuple[tuple[str, int], ...]] = Memo(_REMEMBERED_PLANS)
        self._plans: Memo[Plan] = Memo(_REMEMBERED_PLANS)
        self._fitting: Memo[Limits] = Memo(_REMEMBERED_PLANS)

    def classes(self, sizes: Mapping[str, int]) -> tuple[tuple[str, int], ...]:
        """The same for all sizes that share a plan."""
        return self._classes.get_or_make((*sizes.items(),), lambda: (*size_classes(self._formula, sizes).items(),))

    def attempt(
        self,
        args: Sequence[Any],
        sizes: Mapping[str, int],
        machine: Target,
        use: Callable[[Plan], _Outcome],
        is_exported: bool = False,
    ) -> _Outcome:
        """`use` of the plan for these arguments. While the machine refuses a kernel, one that holds less is tried."""
        classes = self.classes(sizes)
        positive = tuple(name for place, name in self._floats if POSITIVE[0] <= args[place] <= POSITIVE[1])
        key = classes, positive, machine, is_exported
        # Many workgroups share a loop only through a workspace, which neither of these has.
        limits = self._fitting.get(key) or (Limits(shared_row=0) if machine.serial or is_exported else Limits())
        for _ in range(_MOST_HALVINGS):
            try:
                return use(self._plan(classes, positive, limits))
            except ScheduleError:
                self._fitting.put(key, limits := limits.halved())
        return use(self._plan(classes, positive, limits))

    def _plan(self, classes: tuple[tuple[str, int], ...], positive: tuple[str, ...], limits: Limits) -> Plan:
        def make() -> bytes:
            return to_text(plan(self._formula, dict(classes), positive, limits, trades_order)).encode()

        def load() -> Plan:
            with delaying_forks():
                return from_text(cached_bytes([self._text, repr(key)], "plan", _FORMAT, make).decode())

        key = classes, positive, limits, (trades_order := may_trade_order())
        return check_order(self._plans.get_or_make(key, load))
