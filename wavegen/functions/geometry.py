"""A call's *geometry* is all that its plan and its tape depend on. Calls that share one are replayed."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from wavegen.algebra.bounds import POSITIVE
from wavegen.ir import f32, i32, i64
from wavegen.ir.source import Parameter
from wavegen.planning.order import order_settings
from wavegen.runtime.calling.fingerprint import fingerprint, picker
from wavegen.simulator import active_simulation

# The ranges that tell a scalar's values apart. Each value outside the wider one is checked by itself.
_FLOATS, _INTEGERS = (*POSITIVE, -1e308, 1e308), (*i32.limits, *i64.limits)


class Geometry:
    def __init__(self, parameters: Sequence[Parameter]) -> None:
        self._tensors = picker([place for place, each in enumerate(parameters) if each.kind == "memory"])
        self._sizes = [place for place, each in enumerate(parameters) if each.kind == "size"]
        self._scalars = [
            (place, *(_FLOATS if each.dtype is f32 else _INTEGERS))
            for place, each in enumerate(parameters)
            if each.kind == "scalar"
        ]

    def of(self, args: Sequence[Any], key: list[Any]) -> Hashable:
        """This key, extended. It may raise on bad arguments."""
        simulation = active_simulation()
        key += simulation and (simulation.target, simulation.multiprocessors), order_settings()
        addresses = fingerprint(self._tensors(args), key)
        if len(set(addresses)) < len(addresses):  # a tape cannot tell apart arguments that start at one address
            key.append(tuple(map(addresses.index, addresses)))
        for place in self._sizes:
            key.append((type(args[place]), args[place]))
        for place, low, high, least, most in self._scalars:
            x = args[place]
            key.append((type(x), low <= x <= high or (None if least <= x <= most else repr(x))))
        return tuple(key)
