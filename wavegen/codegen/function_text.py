"""Writes a function on IREE's tensors as text."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

_INVALID_ARGUMENT, FAILED_PRECONDITION = 3, 9  # IREE's status codes


def quoted(text: str) -> str:
    plain = (chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:02X}" for byte in text.encode())
    return f'"{"".join(plain)}"'


class FunctionText:
    """MLIR text, an op at a time. No user's name becomes that of a value, and integers are i64 by default."""

    def __init__(self, title: str) -> None:
        self.title, self.lines = title, list[str]()

    def value(self, op: str) -> str:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"{name} = {op}")
        return name

    def constant(self, number: int | str, type: str = "i64") -> str:
        return number if isinstance(number, str) else self.value(f"arith.constant {number} : {type}")

    def apply(self, op: str, a: int | str, b: int | str) -> str:
        return self.value(f"arith.{op} {self.constant(a)}, {self.constant(b)} : i64")

    def product(self, factors: Iterable[str]) -> str:
        product = self.constant(1)
        for factor in factors:
            product = self.apply("muli", product, factor)
        return product

    def ceil_div(self, size: str, divisor: int) -> str:
        return self.apply("divui", self.apply("addi", size, divisor - 1), divisor)

    def to_index(self, number: str) -> str:
        return self.value(f"arith.index_cast {number} : i64 to index")

    def from_index(self, index: str) -> str:
        return self.value(f"arith.index_cast {index} : index to i64")

    def query(self, category: str, key: str, default: int) -> str:
        device = self.value(f"hal.devices.get {self.constant(0, 'index')} : !hal.device")
        name = f"%v{len(self.lines)}"
        query = f'hal.device.query<{device} : !hal.device> key("{category}" :: "{key}") : i1, i64 = {default} : i64'
        self.lines.append(f"{name}:2 = {query}")
        return f"{name}#1"

    def demand(self, condition: str, message: str, status: int = _INVALID_ARGUMENT) -> None:
        """Under a branch, since IREE fails to compile the check of a status that folds to OK."""
        failure = f"util.status.check_ok {self.constant(status, 'i32')}, {quoted(f'{self.title}: {message}')}"
        self.lines.append(f"scf.if {condition} {{}} else {{ {failure} }}")

    def require(self, a: int | str, predicate: str, b: int | str, message: str) -> None:
        self.demand(self.apply(f"cmpi {predicate},", a, b), message)

    def extents_of(self, tensor: str, type: str) -> list[str]:
        axes = [self.constant(axis, "index") for axis in range(type.count("?"))]
        return [self.value(f"tensor.dim {tensor}, {axis} : {type}") for axis in axes]

    def flattened(self, tensor: str, type: str) -> tuple[str, str]:
        """The tensor with rank 1, and its length."""
        extents, count = self.extents_of(tensor, type), self.constant(1, "index")
        for extent in extents:
            count = self.value(f"arith.muli {count}, {extent} : index")
        return self.value(f"flow.tensor.reshape {tensor} : {type}{braced(extents)} -> {flat_type(type, count)}"), count

    def opaque(self, index: str) -> str:
        return self.value(f"util.optimization_barrier {index} : index")

    def overlaid(self, source: tuple[str, str], destination: tuple[str, str], like: str, type: str) -> str:
        """One flattened tensor on the front of another, in the shape of `like`."""
        (front, count), (whole, room), start = source, destination, self.constant(0, "index")
        types = f"{flat_type(type, count)} -> {whole} as {flat_type(type, room)}"
        result = self.value(f"flow.tensor.update {front}, {whole}[{start}] : {types}")
        shape = type + braced(self.extents_of(like, type))
        return self.value(f"flow.tensor.reshape {result} : {flat_type(type, room)} -> {shape}")

    def copy(self, tensor: str, type: str) -> str:
        """One that IREE keeps, since it cannot see that the copy covers its destination."""
        source = self.flattened(tensor, type)
        room = self.opaque(source[1])
        return self.overlaid(source, (self.value(f"flow.tensor.alloca : {flat_type(type, room)}"), room), tensor, type)

    def text(self, head: str, results: Sequence[str] = (), types: Sequence[str] = ()) -> str:
        last = f"util.return {', '.join(results)} : {', '.join(types)}" if results else "util.return"
        return "\n".join([f"  {head} {{", *(f"    {line}" for line in (*self.lines, last)), "  }"])


def function_head(symbol: str, inputs: Sequence[str], results: Sequence[str]) -> str:
    arguments = ", ".join(f"%a{number}: {type}" for number, type in enumerate(inputs))
    return f"util.func {symbol}({arguments}) -> ({', '.join(results)})"


def braced(extents: Sequence[str]) -> str:
    return f"{{{', '.join(extents)}}}" if extents else ""


def flat_type(type: str, length: str) -> str:
    return f"tensor<?x{type.removeprefix('tensor<').lstrip('?x')}{{{length}}}"
