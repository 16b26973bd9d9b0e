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
        """Whether it is a number that is computed with in 32 bits."""
        return self.kind != "bool" and self.bytes < 4

    @property
    def limits(self) -> tuple[float, float]:
        """The least and the greatest value."""
        if self.kind == "int":
            return -(1 << 8 * self.bytes - 1), (1 << 8 * self.bytes - 1) - 1
        return (float("-inf"), float("inf")) if self.is_float else (False, True)


boolean = DType("bool", "bool", 1, "bool")
i8 = DType("i8", "int", 1, "int8")
i32 = DType("i32", "int", 4, "int32")
i64 = DType("i64", "int", 8, "int64")
f8e4m3 = DType("f8e4m3", "float", 1, "float8_e4m3fn")
f16 = DType("f16", "float", 2, "float16")
bf16 = DType("bf16", "float", 2, "bfloat16")
f32 = DType("f32", "float", 4, "float32")
DTYPES = {dtype.name: dtype for dtype in (boolean, i8, i32, i64, f8e4m3, f16, bf16, f32)}
LARGEST_F8 = 448.0  # it has no infinity, so casts saturate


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
