"""Float64 tensors with named dims, for the eager evaluation. Nothing here comes from wavegen.

A *shaken* run moves each inexact result a little, as another order of roundings might. How far that moves the end
results says how far a right answer may lie from them.
"""

import math
import operator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16, "f8e5m2": torch.float8_e5m2}
DTYPES |= {"i64": torch.int64, "bool": torch.bool}
SHAKES = {"f32": 2.0**-20, "bf16": 2.0**-8, "f16": 2.0**-11, "f8e5m2": 2.0**-3}
_MOST_ELEMENTS = 120_000


class Unfit(Exception):
    """The language refuses this, or it is too large to evaluate quickly."""


class Dim(NamedTuple):
    name: str
    divisor: int = 1

    def __truediv__(self, divisor):
        return Dim(self.name, divisor)

    def __mod__(self, length):
        return Group(self.name, length)

    def __str__(self):
        return self.name if self.divisor == 1 else f"{self.name} / {self.divisor}"


class Group(NamedTuple):
    name: str
    length: int


@dataclass
class Run:
    sizes: dict
    shake: int = 0  # 0 for the exact run
    coarsest: str = "f32"  # of the dtypes that gradients pass through
    choices: list = field(default_factory=list)  # what comparisons and rankings decided
    kinks: list = field(default_factory=list)  # the same, where it decides only a gradient
    is_finite: bool = True  # but for -inf, which masks make

    def size(self, dim):
        return -(-self.sizes[dim.name] // dim.divisor)

    def noise(self, x):
        """In [-1, 1], and equal for equal numbers, as a rounding is."""
        bits = x.detach().contiguous().view(torch.int64)
        mixed = ((bits ^ bits >> 31) + self.shake * 0x632BE59BD9B4E019 % 2**62) * 0x2545F4914F6CDD1D
        return ((mixed ^ mixed >> 29) * 0x5851F42D4C957F2D).double() / 2**63

    def used(self, x):
        """Each use has its own share of the gradient, and those need not cancel exactly."""
        return Replaced.apply(x, x.detach(), self.coarsest) if self.shake and x.requires_grad else x

    def rounded(self, x, dtype, spread=None):
        """`spread` is the size that the error is relative to, if that is not the result's own."""
        exact = x.detach()
        near = exact.float().to(DTYPES[dtype]).double()
        moved = torch.where(near.isinf() | (near == 0), near, exact) if dtype == "f32" else near
        if self.shake:
            spread = torch.where(near == exact, 0, near.abs() + _least(dtype)) if spread is None else spread
            moved = moved + (spread * SHAKES[dtype] * self.noise(exact)).nan_to_num(0, 0, 0) * (near != 0)
            moved = torch.where(moved.abs() < _least("f32"), 0, moved) if self.shake % 2 else moved
        self.is_finite &= bool((moved < math.inf).all())
        return Replaced.apply(x, moved, dtype if self.shake else None) if x.requires_grad else moved


def _least(dtype):
    return torch.finfo(DTYPES[dtype]).tiny


class Replaced(torch.autograd.Function):
    """Other numbers in the place of x, whose gradient is shaken as one of that dtype."""

    @staticmethod
    def forward(context, x, numbers, dtype):
        context.dtype = dtype
        return numbers.view_as(numbers)

    @staticmethod
    def backward(context, gradient):
        if dtype := "bf16" if context.dtype == "f8e5m2" else context.dtype:
            spread = (gradient.abs() + _least(dtype)) * (gradient != 0)
            gradient = gradient + spread * SHAKES[dtype] * (2 * torch.rand_like(gradient) - 1)
            gradient = torch.where(gradient.abs() > torch.finfo(DTYPES[dtype]).max, math.nan, gradient)
        return gradient, None, None


def finest(dims):
    return tuple(sorted({dim.name: dim for dim in sorted(dims, reverse=True)}.values()))


def promoted(*operands):
    dtypes = {x.dtype for x in operands if isinstance(x, Named)}
    if floats := dtypes & SHAKES.keys():
        return floats.pop() if len(floats) == 1 else "f32"
    if any(isinstance(x, float) for x in operands):
        return "f32"
    return "bool" if dtypes == {"bool"} and not any(type(x) is int for x in operands) else "i64"


def aligned(*operands, dtype=None, dims=()):
    """The run, all the dims, and each operand's elements along those."""
    named = [x for x in operands if isinstance(x, Named)]
    run, dims = named[0].run, finest([*dims, *(dim for x in named for dim in x.dims)])
    if math.prod(max(run.size(dim), 1) for dim in dims) > _MOST_ELEMENTS:
        raise Unfit
    kind = torch.float64 if dtype in SHAKES else DTYPES.get(dtype)
    numbers = [x.along(dims) if isinstance(x, Named) else torch.tensor(x) for x in operands]
    return run, dims, [run.used(x.to(kind or x.dtype).expand([run.size(dim) for dim in dims])) for x in numbers]


def product(run, a, b):
    """A NaN or an infinity beside a 0 may be masked, so every other shaken run drops it."""
    if run.shake % 2 and not (a.isfinite().all() and b.isfinite().all()):
        return torch.where((b == 0) & ~a.isfinite(), 0, a) * torch.where((a == 0) & ~b.isfinite(), 0, b)
    return a * b


def _quotient(run, a, b):
    return a / torch.where((a == 0) & (b == 0), 1, b) if run.shake % 2 else a / b


def _sum(run, a, b):
    return torch.where((a == -math.inf) | (b == -math.inf), -math.inf, a + b) if run.shake % 2 else a + b


def _arithmetic(function, flipped=False):
    def method(*operands):
        dtype = promoted(*operands, *[1.0] * (function is operator.truediv))
        run, dims, numbers = aligned(*(operands[::-1] if flipped else operands), dtype=dtype)
        masking = {operator.mul: product, operator.truediv: _quotient, operator.add: _sum}.get(function)
        result = masking(run, *numbers) if masking else function(*numbers)
        if dtype not in SHAKES:
            return Named(run, result, dims, dtype)
        # Even float64 may lose a small addend.
        is_lost = function in (operator.add, operator.sub) and (result.abs().nan_to_num(0, 0) > 1e9).any()
        return Named(run, run.rounded(result, dtype, result.detach().abs() if is_lost else None), dims, dtype)

    return method


def _comparison(function):
    def method(*operands):
        run, dims, numbers = aligned(*operands, dtype=promoted(*operands))
        run.choices.append(function(*numbers))
        return Named(run, run.choices[-1], dims, "bool")

    return method


class Named:
    def __init__(self, run, data, dims, dtype):
        """Its axes are sorted by name."""
        if len({dim.name for dim in dims}) < len(dims):
            raise Unfit
        self.run, self.dims, self.dtype = run, tuple(sorted(dims)), dtype
        self.data = data.permute([dims.index(dim) for dim in self.dims])

    def along(self, dims):
        """With an axis for each of these sorted dims. A coarser one of its own is repeated."""
        data, own = self.data, {dim.name: dim for dim in self.dims}
        for axis, dim in enumerate(dims):
            if dim.name not in own:
                data = data.unsqueeze(axis)
            elif own[dim.name] != dim:
                data = data.index_select(axis, torch.arange(self.run.size(dim)) * dim.divisor // own[dim.name].divisor)
        return data

    def to(self, dtype):
        if dtype == self.dtype:
            return self
        if dtype not in SHAKES:
            return Named(self.run, self.data.to(DTYPES[dtype]), self.dims, dtype)
        data = self.data.double()
        return Named(self.run, data if dtype == "f32" else self.run.rounded(data, dtype), self.dims, dtype)

    def __neg__(self):
        return Named(self.run, -self.data, self.dims, self.dtype)

    def __invert__(self):
        return Named(self.run, ~self.data, self.dims, self.dtype)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"):
    setattr(Named, f"__{_name}__", _arithmetic(getattr(operator, f"__{_name}__")))
    setattr(Named, f"__r{_name}__", _arithmetic(getattr(operator, f"__{_name}__"), flipped=True))
for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Named, f"__{_name}__", _comparison(getattr(operator, _name)))
