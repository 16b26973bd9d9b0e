"""The values that a kernel's Python handles, and their operators."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import numpy
import sympy

from wavegen.ir import DType, Error, Value, boolean, f32, i32, i64

from . import arithmetic
from .context import as_wavegen_dtype, current, refuse, user_location
from .nibbles import cast
from .promotion import Operand

ValueLike: TypeAlias = "Expression | float"
_Operator: TypeAlias = Callable[["Expression", Any], "Expression"]


def operand(x: object, *, nibbles: bool = False) -> Operand:
    """What a user passed as a value."""
    trace = current()
    if isinstance(x, Expression):
        if not any(block is x._block for block in trace.open_blocks):
            raise refuse(
                "this value was made inside a loop, a wg.when block or another kernel, and does not exist outside;"
                " to use it after a loop, return it from the loop's function and give it an `init`"
            )
        if x._operand.nibble and not nibbles:
            raise refuse(
                f"{x.dtype} has four bits, and can only be cast or packed; cast it with .to() before you compute with"
                " it, or join several with wg.pack to write them"
            )
        return x._operand
    if isinstance(x, bool | numpy.bool_):
        return Operand(trace.builder.constant(bool(x), boolean), weak=True)
    if isinstance(x, numbers.Integral):
        for dtype in (i32, i64):
            if dtype.limits[0] <= int(x) <= dtype.limits[1]:
                return Operand(trace.builder.constant(int(x), dtype), weak=True, is_python_int=True)
        raise refuse(f"{x} does not fit in 64 bits")
    if isinstance(x, numbers.Real):
        return Operand(trace.builder.constant(float(x), f32), weak=True)
    if isinstance(x, sympy.Basic):
        x = x if x.is_Symbol else min(x.free_symbols, key=str, default=x)
        raise refuse(f"{x} is a dim, not a value; write wg.index({x}) for a position or wg.size({x}) for its length")
    hint = "; read it with wg.read" if type(x).__name__ == "Memory" else ""
    raise refuse(f"expected a traced value or a Python number, not {type(x).__name__}{hint}")


def _operators(op: str, rule: Callable[[str, Operand, Operand], Operand]) -> tuple[_Operator, _Operator]:
    """An operator, and the same with its operands swapped."""

    def forward(self: Expression, other: ValueLike) -> Expression:
        return Expression(rule(op, operand(self), operand(other)))

    def swapped(self: Expression, other: ValueLike) -> Expression:
        return Expression(rule(op, operand(other), operand(self)))

    return forward, swapped


class NoAttribute(Error, AttributeError):
    """So that `hasattr` still works."""


class Expression:
    """A traced value, known by its dtype and its set of dims."""

    def __init__(self, made: Operand | Value) -> None:
        self._operand = made if isinstance(made, Operand) else Operand(made)
        self._block = current().open_blocks[-1]

    @property
    def dtype(self) -> DType:
        return self._operand.dtype

    def to(self, dtype: object) -> Expression:
        return Expression(cast(operand(self, nibbles=True), as_wavegen_dtype(dtype, nibbles=True)))

    def __repr__(self) -> str:
        return f"<traced {self._operand.value.type.of(self.dtype)}>"

    __add__, __radd__ = _operators("add", arithmetic.binary)
    __sub__, __rsub__ = _operators("sub", arithmetic.binary)
    __mul__, __rmul__ = _operators("mul", arithmetic.binary)
    __truediv__, __rtruediv__ = _operators("div", arithmetic.binary)
    __floordiv__, __rfloordiv__ = _operators("floordiv", arithmetic.binary)
    __mod__, __rmod__ = _operators("mod", arithmetic.binary)
    __and__, __rand__ = _operators("and", arithmetic.binary)
    __or__, __ror__ = _operators("or", arithmetic.binary)
    __xor__, __rxor__ = _operators("xor", arithmetic.binary)
    __lshift__, __rlshift__ = _operators("shl", arithmetic.binary)
    __rshift__, __rrshift__ = _operators("shr", arithmetic.binary)
    __pow__, __rpow__ = _operators("pow", lambda _, a, b: arithmetic.power(a, b))
    __lt__, __gt__ = _operators("lt", arithmetic.compare)
    __le__, __ge__ = _operators("le", arithmetic.compare)
    __eq__ = _operators("eq", arithmetic.compare)[0]  # type: ignore[assignment]
    __ne__ = _operators("ne", arithmetic.compare)[0]  # type: ignore[assignment]
    __hash__ = object.__hash__
    __array_priority__ = 100  # so that a NumPy scalar on the left defers to us

    def __neg__(self) -> Expression:
        return Expression(arithmetic.signed("neg", operand(self)))

    def __pos__(self) -> Expression:
        return self

    def __abs__(self) -> Expression:
        return Expression(arithmetic.signed("abs", operand(self)))

    def __invert__(self) -> Expression:
        return Expression(arithmetic.invert(operand(self)))

    def __bool__(self) -> NoReturn:
        raise refuse(
            "a traced value has no truth while the kernel is traced; write wg.where(condition, a, b) or"
            " @wg.when(condition) for `if`, & | ~ for `and` `or` `not`, and wg.maximum or wg.minimum for max and min"
        )

    def _not_a_number(self, *_: object) -> NoReturn:
        raise refuse(
            "a traced value is not a Python number; use wg's functions (wg.sqrt, wg.exp, .to) on it and @wg.iterate"
            " to loop, or make the parameter keyword-only so that it is a compile-time constant"
        )

    __float__ = __int__ = __index__ = __round__ = __trunc__ = __divmod__ = __rdivmod__ = _not_a_number

    def _not_a_sequence(self, *_: object) -> NoReturn:
        raise refuse(
            "a traced value cannot be indexed or unpacked; pick positions with wg.take(x, at={dim: ...}) or"
            " wg.read(memory, at={dim: ...})"
        )

    __getitem__ = __setitem__ = __iter__ = __len__ = _not_a_sequence

    def __matmul__(self, other: object) -> NoReturn:
        raise refuse("values have named dims and no order of axes; write wg.mma(a, b) for a @ b")

    if not TYPE_CHECKING:  # which would then accept any name

        def __getattr__(self, name: str) -> NoReturn:
            advice = "use wg's functions, as in wg.sum(value, dim=N)"
            raise NoAttribute(f"a traced value has .to and .dtype, but no .{name}; {advice}", user_location())

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise refuse("NumPy's functions cannot be traced; use wg's functions, as in wg.exp(value)")

    @classmethod
    def __torch_function__(cls, function: object, *_: object, **__: object) -> NoReturn:
        raise refuse("torch's functions and tensors cannot be traced; use wg's functions, and wg.Memory parameters")
