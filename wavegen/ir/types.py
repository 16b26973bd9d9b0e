"""Element types, and the value types of the three levels."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar, Literal, Self, final


@dataclass(frozen=True, eq=False)
class DType:
    name: str
    kind: Literal["bool", "int", "float"]
    bytes: int
    torch_name: str
    is_unsigned: bool = False

    def __repr__(self) -> str:
        return self.name

    def __eq__(self, other: object) -> bool:
        # Kernels may compare with torch's dtypes, and a silent False there would pick the wrong branch.
        return self is other if isinstance(other, DType) else str(other) == f"torch.{self.torch_name}"

    __hash__ = object.__hash__

    def __reduce__(self) -> str:
        """There is one object for each dtype, so a copy is the same one."""
        return "boolean" if self.kind == "bool" else self.name

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_narrow(self) -> bool:
        """Whether it is a number that is only moved, selected and cast. Arithmetic is on f32, i32 and i64."""
        return self.kind != "bool" and (self.bytes < 4 or self.is_unsigned)

    @property
    def bits(self) -> int:
        return 1 if self.kind == "bool" else 4 if self in NIBBLES else 8 * self.bytes

    @property
    def limits(self) -> tuple[float, float]:
        """The least and the greatest value."""
        if self.kind == "int":
            least = 0 if self.is_unsigned else -(1 << self.bits - 1)
            return least, least + (1 << self.bits) - 1
        return (float("-inf"), float("inf")) if self.is_float else (False, True)


boolean = DType("bool", "bool", 1, "bool")
i8 = DType("i8", "int", 1, "int8")
u8 = DType("u8", "int", 1, "uint8", is_unsigned=True)
i16 = DType("i16", "int", 2, "int16")
i32 = DType("i32", "int", 4, "int32")
u32 = DType("u32", "int", 4, "uint32", is_unsigned=True)
i64 = DType("i64", "int", 8, "int64")
f8e4m3 = DType("f8e4m3", "float", 1, "float8_e4m3fn")
f8e5m2 = DType("f8e5m2", "float", 1, "float8_e5m2")
f8e8m0 = DType("f8e8m0", "float", 1, "float8_e8m0fnu", is_unsigned=True)
f16 = DType("f16", "float", 2, "float16")
bf16 = DType("bf16", "float", 2, "bfloat16")
f32 = DType("f32", "float", 4, "float32")
INTEGERS = (i8, u8, i16, i32, u32, i64)  # the narrowest first
DTYPES = {dtype.name: dtype for dtype in (boolean, *INTEGERS, f8e4m3, f8e5m2, f8e8m0, f16, bf16, f32)}

# No tensor holds these: see ops/nibbles.py.
i4 = DType("i4", "int", 1, "int4")
u4 = DType("u4", "int", 1, "uint4", is_unsigned=True)
f4e2m1 = DType("f4e2m1", "float", 1, "float4_e2m1fn")
NIBBLES = (i4, u4, f4e2m1)


@dataclass(frozen=True)
class Minifloat:
    """A sign, an exponent and a fraction in at most a byte, with subnormals as in IEEE's formats."""

    fraction_bits: int
    bias: int
    ceiling: float  # where a cast stops: at the largest number, or at the one that infinity's bits would spell

    @property
    def smallest(self) -> float:
        return 2.0 ** (1 - self.bias - self.fraction_bits)


MINIFLOATS = {f8e4m3: Minifloat(3, 7, 448.0), f8e5m2: Minifloat(2, 15, 2.0**16), f4e2m1: Minifloat(1, 1, 6.0)}
FLOAT8 = (f8e4m3, f8e5m2)  # those that matrix instructions take


class Type:
    dtype: DType

    def of(self, dtype: DType) -> Self:
        raise NotImplementedError


@dataclass(frozen=True)
class Tile(Type):
    """A workgroup's part of a value. `dims` is sorted by name; `extents` is empty until tiles are chosen."""

    dtype: DType
    dims: tuple[str, ...] = ()
    extents: tuple[int, ...] = ()

    @staticmethod
    def shaped(dtype: DType, shape: dict[str, int]) -> Tile:
        dims = tuple(sorted(shape))
        return Tile(dtype, dims, tuple(shape[dim] for dim in dims))

    def of(self, dtype: DType) -> Self:
        return self if dtype is self.dtype else replace(self, dtype=dtype)

    @property
    def shape(self) -> dict[str, int]:
        return dict(zip(self.dims, self.extents))

    def covers(self, other: Tile) -> bool:
        """Whether the other broadcasts to this one."""
        return set(other.dims) <= set(self.dims) and other.shape.items() <= self.shape.items()

    def __str__(self) -> str:
        dims = [f"{dim}:{extent}" for dim, extent in self.shape.items()] or self.dims
        return f"{self.dtype}[{', '.join(dims)}]" if dims else str(self.dtype)


@final
@dataclass(frozen=True, eq=False, init=False)
class Vector(Type):
    """One thread's registers. A length of 1 is a scalar. Equal types are one object, which is quick to look up."""

    dtype: DType
    length: int
    _made: ClassVar[dict[tuple[DType, int], Vector]] = {}

    def __new__(cls, dtype: DType, length: int = 1) -> Vector:
        if known := cls._made.get((dtype, length)):
            return known
        vector = super().__new__(cls)
        vars(vector).update(dtype=dtype, length=length)
        return cls._made.setdefault((dtype, length), vector)

    def __getnewargs__(self) -> tuple[DType, int]:
        return self.dtype, self.length

    def of(self, dtype: DType) -> Vector:
        return Vector(dtype, self.length)

    def __str__(self) -> str:
        return f"{self.length}x{self.dtype}" if self.length > 1 else str(self.dtype)
