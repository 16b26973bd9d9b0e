"""The host's side of a saved kernel: it checks IREE's tensors, derives the grid from them, and dispatches.

It is written at the level of tensors, so that it can also be a part of a whole model.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from wavegen.ir import Interface, ScalarSlot, bf16, boolean, f16, f32, i32, i64
from wavegen.ir.divided import divisor_of, undivided
from wavegen.ir.source import Parameter
from wavegen.targets import Target

from .binary import BUFFER_ALIGNMENT, scratch_stride
from .contract import ELEMENT_TYPES, Contract
from .host import portable_cpu

_INVALID_ARGUMENT, _FAILED_PRECONDITION = 3, 9  # IREE's status codes
_TOO_MANY_WORKGROUPS = 2**31


def input_type(parameter: Parameter) -> str:
    """An int is an i64 whatever it was traced as, so that one too large is refused, and not cut short on its way in."""
    if parameter.kind != "memory":
        return "f32" if parameter.dtype == f32 else "i32" if parameter.dtype == boolean else "i64"
    assert parameter.dtype is not None
    return f"tensor<{'?x' * len(parameter.dims)}{ELEMENT_TYPES[parameter.dtype][0]}>"


def _quoted(text: str) -> str:
    plain = (chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:02X}" for byte in text.encode())
    return f'"{"".join(plain)}"'


class _Function:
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
        failure = f"util.status.check_ok {self.constant(status, 'i32')}, {_quoted(f'{self.title}: {message}')}"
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
        return self.value(f"flow.tensor.reshape {tensor} : {type}{_braced(extents)} -> {_flat(type, count)}"), count

    def opaque(self, index: str) -> str:
        return self.value(f"util.optimization_barrier {index} : index")

    def overlaid(self, source: tuple[str, str], destination: tuple[str, str], like: str, type: str) -> str:
        """One flattened tensor on the front of another, in the shape of `like`."""
        (front, count), (whole, room), start = source, destination, self.constant(0, "index")
        types = f"{_flat(type, count)} -> {whole} as {_flat(type, room)}"
        result = self.value(f"flow.tensor.update {front}, {whole}[{start}] : {types}")
        shape = type + _braced(self.extents_of(like, type))
        return self.value(f"flow.tensor.reshape {result} : {_flat(type, room)} -> {shape}")

    def copy(self, tensor: str, type: str) -> str:
        """One that IREE keeps, since it cannot see that the copy covers its destination."""
        source = self.flattened(tensor, type)
        room = self.opaque(source[1])
        return self.overlaid(source, (self.value(f"flow.tensor.alloca : {_flat(type, room)}"), room), tensor, type)

    def text(self, head: str, results: Sequence[str] = (), types: Sequence[str] = ()) -> str:
        last = f"util.return {', '.join(results)} : {', '.join(types)}" if results else "util.return"
        return "\n".join([f"  {head} {{", *(f"    {line}" for line in (*self.lines, last)), "  }"])


def _head(symbol: str, inputs: Sequence[str], results: Sequence[str]) -> str:
    arguments = ", ".join(f"%a{number}: {type}" for number, type in enumerate(inputs))
    return f"util.func {symbol}({arguments}) -> ({', '.join(results)})"


def _braced(extents: Sequence[str]) -> str:
    return f"{{{', '.join(extents)}}}" if extents else ""


def _flat(type: str, length: str) -> str:
    return f"tensor<?x{type.removeprefix('tensor<').lstrip('?x')}{{{length}}}"


class _Dispatcher(_Function):
    def __init__(self, contract: Contract, interface: Interface) -> None:
        super().__init__(contract.name)
        self.contract, self.interface = contract, interface
        self.arguments = {each.name: f"%a{number}" for number, each in enumerate(contract.inputs)}
        self.types = {each.name: input_type(each) for each in contract.inputs}
        self.extents: dict[str, list[str]] = {}  # each tensor's, as indices
        self.sizes: dict[str, str] = {}
        self.sources: dict[str, str] = {}  # the first parameter with each dim
        for parameter in contract.inputs:
            self.take(parameter)
        self.check_sizes()

    def take(self, parameter: Parameter) -> None:
        name, argument = parameter.name, self.arguments[parameter.name]
        sizes = [argument]
        if parameter.kind == "memory":
            self.extents[name] = self.extents_of(argument, self.types[name])
            sizes = [self.from_index(extent) for extent in self.extents[name]]
            if limit := self.contract.element_limits.get(name):
                self.require(self.product(sizes), "ule", limit, f"{name} must have at most {limit} elements")
        elif parameter.dtype == i32:
            self.require(self.apply("addi", argument, 2**31), "ult", 2**32, f"{name} must fit in 32 bits")
        for dim, size in zip(parameter.dims, sizes):
            if dim in self.sizes:
                self.require(size, "eq", self.sizes[dim], f"{dim} must be the same in {self.sources[dim]} and {name}")
            else:
                self.sizes[dim], self.sources[dim] = size, name

    def check_sizes(self) -> None:
        contract = self.contract
        for dim, size in self.sizes.items():
            subject, full = f"{dim} in {self.sources[dim]}", undivided(dim)
            if (fixed := contract.sizes.get(dim)) is not None:
                self.require(size, "eq", fixed, f"{subject} must be {fixed}, which is compiled in")
            self.require(size, "ule", contract.size_limit - 1, f"{subject} must be from 0 to {contract.size_limit - 1}")
            if multiple := contract.multiples.get(dim):
                advice = "a kernel saved from a length that is not takes any"
                message = f"{subject} must be a multiple of {multiple}; {advice}"
                self.require(self.apply("remui", size, multiple), "eq", 0, message)
            if full != dim:
                expected = self.ceil_div(self.sizes[full], divisor_of(dim))
                self.require(size, "eq", expected, f"{subject} must be {full} over {divisor_of(dim)}, rounded up")

    def workgroups(self) -> str:
        """Each product saturates, so none wraps round to a small one."""
        count = self.constant(self.interface.cluster)
        for dim, span in self.interface.grid:
            tiles = self.apply("minui", self.ceil_div(self.sizes[dim], span), _TOO_MANY_WORKGROUPS)
            count = self.apply("minui", self.apply("muli", count, tiles), _TOO_MANY_WORKGROUPS)
        self.require(count, "ult", _TOO_MANY_WORKGROUPS, "the grid needs over 2**31 - 1 workgroups; use larger tiles")
        return count

    def words(self, slot: ScalarSlot) -> list[str]:
        if slot.kind == "size":
            number = self.sizes[slot.name]
        elif slot.kind == "stride":
            number = self.product(self.sizes[dim] for dim in self.contract.tensors[slot.name].dims[slot.axis + 1 :])
        else:
            number = self.arguments[slot.name]
            if self.types[slot.name] != "i64":
                return [self.value(f"arith.bitcast {number} : {self.types[slot.name]} to i32")]
        halves = [number, self.apply("shrui", number, 32)] if slot.dtype == i64 else [number]
        return [self.value(f"arith.trunci {half} : i64 to i32") for half in halves]

    def dispatch(self, entry: str, target: Target) -> list[str]:
        """The results."""
        slots, count = self.interface.tensors, self.workgroups()
        words = [word for slot in self.interface.scalars for word in self.words(slot)]
        bound = [
            (self.arguments[slot.name], self.types[slot.name], _braced(self.extents[slot.name]), slot.written)
            for slot in slots
        ]
        if target.backend == "cpu":
            words.append(self.value(f"arith.trunci {count} : i64 to i32"))
            count = self.apply("minui", count, self.apply("maxui", self.query("hal.dispatch", "concurrency", 1), 1))
            size = _braced([self.to_index(self.apply("muli", count, scratch_stride(self.interface)))])
            bound.append((self.value(f"flow.tensor.empty : tensor<?xi8>{size}"), "tensor<?xi8>", size, True))
        else:
            # No device has this key. But with a known count, IREE tries to run a kernel on weights as it compiles.
            count = self.apply("addi", count, self.query("wavegen", "nothing", 0))
        operands = ", ".join([*words, *(value for value, *_ in bound)])
        types = ", ".join(["i32"] * len(words) + [type + shape for _, type, shape, _ in bound])
        tied = [value + shape for value, _, shape, written in bound if written]
        dispatch = f"flow.dispatch {entry}[{self.to_index(count)}]({operands}) : ({types}) -> ({', '.join(tied)})"
        self.lines.append(f"%written:{len(tied)} = {dispatch}")
        updated = {slot.name: f"%written#{number}" for number, slot in enumerate(s for s in slots if s.written)}
        return [updated.get(each.name, self.arguments[each.name]) for each in self.contract.results]


def dispatcher_text(name: str, contract: Contract, interface: Interface, target: Target, in_place: bool) -> str:
    """The private function `name`, from the contract's inputs to its results, which dispatches the export `name`."""
    function = _Dispatcher(contract, interface)
    # IREE merges equal tensors, such as two empty ones or a clone and its source, and would bind one buffer twice.
    for each in [] if in_place else contract.results:
        function.arguments[each.name] = function.copy(function.arguments[each.name], input_type(each))
    results = function.dispatch(f"@{name}_executable::@{target.backend}::@{name}", target)
    inputs, types = [*map(input_type, contract.inputs)], [*map(input_type, contract.results)]
    text = function.text(_head(f"private @{name}", inputs, types), results, types)
    checks = [_cpu_check(contract, target)] * (target.backend == "cpu") + [_width_check(contract)] * (not in_place)
    return "\n".join([*checks, text])


def copier_text(name: str, type: str) -> str:
    """The private function `name`, which copies a tensor whose lengths are all dynamic."""
    function = _Function(name)
    return function.text(_head(f"private @{name}", [type], [type]), [function.copy("%a0", type)], [type])


def waiter_text(name: str, type: str) -> str:
    """The same for one that gives its first tensor once its second is made: it copies none of that one's elements."""
    function = _Function(name)
    (awaited, count), start = function.flattened("%a1", type), function.constant(0, "index")
    none = function.opaque(start)
    types = f"{_flat(type, count)} -> {_flat(type, none)}"
    nothing = function.value(f"flow.tensor.slice {awaited}[{start} for {none}] : {types}")
    result = function.overlaid((nothing, none), function.flattened("%a0", type), "%a0", type)
    return function.text(_head(f"private @{name}", [type, type], [type]), [result], [type])


def _cpu_check(contract: Contract, target: Target) -> str:
    """So that loading fails, where running would meet an illegal instruction."""
    function, (cpu, features) = _Function(contract.name), portable_cpu(target)
    for feature in features:
        present = function.apply("cmpi ne,", function.query("hal.cpu", feature, 0), 0)
        function.demand(present, f"it was saved for {cpu}, and this CPU has no {feature}", _FAILED_PRECONDITION)
    return function.text("util.initializer")


def _width_check(contract: Contract) -> str:
    """Flags such as --iree-input-promote-bf16-to-f32 change a model's tensors, but not the kernel that reads them."""
    function = _Function(contract.name)
    for dtype in dict.fromkeys(each.dtype for each in contract.tensors.values()):
        if dtype in (f16, bf16, f32):
            type = f"tensor<{BUFFER_ALIGNMENT}x{dtype}>"
            sample = function.value(f"flow.tensor.empty : {type}")
            buffer = function.value(f"hal.tensor.export {sample} : {type} -> !hal.buffer")
            length = function.from_index(function.value(f"hal.buffer.length<{buffer} : !hal.buffer> : index"))
            same = function.apply("cmpi eq,", length, BUFFER_ALIGNMENT * dtype.bytes)
            message = f"it takes {dtype}, so compile the model with no flag that promotes or demotes {dtype}"
            function.demand(same, message, _FAILED_PRECONDITION)
    return function.text("util.initializer")


def main_text(name: str, contract: Contract) -> str:
    """The public function, which takes buffer views and writes in place."""
    function, inputs = _Function(contract.name), contract.inputs
    views = {each.name: f"%a{number}" for number, each in enumerate(inputs) if each.kind == "memory"}
    buffers = {
        tensor: function.value(f"hal.buffer_view.buffer<{view} : !hal.buffer_view> : !hal.buffer")
        for tensor, view in views.items()
    }
    for result in contract.results:
        for other in (other for other in buffers if other != result.name):
            apart = function.value(f"util.cmp.ne {buffers[result.name]}, {buffers[other]} : !hal.buffer")
            function.demand(apart, f"{result.name} is written, so it cannot share its buffer with {other}")

    operands, shapes = [], {}
    for number, each in enumerate(inputs):
        operand = f"%a{number}"
        if each.kind == "memory":
            view, rank = f"<{operand} : !hal.buffer_view>", len(each.dims)
            actual = function.from_index(function.value(f"hal.buffer_view.rank{view} : index"))
            function.require(actual, "eq", rank, f"{each.name} must have rank {rank}")
            extents = [function.value(f"hal.buffer_view.dim{view}[{axis}] : index") for axis in range(rank)]
            shapes[each.name] = input_type(each) + _braced(extents)
            source = f"{operand} {_quoted(each.name)} : !hal.buffer_view"
            consume = "consume " * (each in contract.results)
            operand = function.value(f"hal.tensor.import {consume}{source} -> {shapes[each.name]}")
        operands.append(operand)
    type = f"({', '.join(map(input_type, inputs))}) -> ({', '.join(map(input_type, contract.results))})"
    function.lines.append(f"%results:{len(contract.results)} = util.call @{name}({', '.join(operands)}) : {type}")
    results = [
        function.value(f"hal.tensor.export %results#{number} : {shapes[each.name]} -> !hal.buffer_view")
        for number, each in enumerate(contract.results)
    ]
    types = ["!hal.buffer_view"] * len(results)
    head = _head("public @main", ["!hal.buffer_view" if x.name in views else input_type(x) for x in inputs], types)
    reflection = f"iree.reflection = {{iree.abi.declaration = {_quoted(_declaration(contract))}}}"
    return function.text(f"{head} attributes {{iree.abi.stub, {reflection}}}", results, types)


def _declaration(contract: Contract) -> str:
    """IREE's tools show it in a listing, and with every failure."""

    def described(each: Parameter) -> str:
        dims = ", ".join(f"{dim}={contract.sizes[dim]}" if dim in contract.sizes else dim for dim in each.dims)
        return f"{each.name}: " + (f"{each.dtype}[{dims}]" if each.kind == "memory" else input_type(each))

    results = ", ".join(each.name for each in contract.results)
    return f"{contract.name}({', '.join(map(described, contract.inputs))}) -> ({results})"
