"""The host's side of a saved kernel: it checks IREE's tensors, derives the grid from them, and dispatches.

It is written at the level of tensors, so that it can also be a part of a whole model.
"""

from __future__ import annotations

from wavegen.ir import Interface, ScalarSlot, bf16, boolean, f16, f32, i32, i64
from wavegen.ir.divided import divisor_of, undivided
from wavegen.ir.source import Parameter
from wavegen.targets import Target

from .binary import BUFFER_ALIGNMENT, scratch_stride
from .contract import ELEMENT_TYPES, Contract
from .function_text import FAILED_PRECONDITION, FunctionText, braced, function_head, quoted
from .host import portable_cpu

_TOO_MANY_WORKGROUPS = 2**31


def input_type(parameter: Parameter) -> str:
    """An int is an i64 whatever it was traced as, so that one too large is refused, and not cut short on its way in."""
    if parameter.kind != "memory":
        return "f32" if parameter.dtype == f32 else "i32" if parameter.dtype == boolean else "i64"
    assert parameter.dtype is not None
    return f"tensor<{'?x' * len(parameter.dims)}{ELEMENT_TYPES[parameter.dtype][0]}>"


class _Dispatcher(FunctionText):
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
            (self.arguments[slot.name], self.types[slot.name], braced(self.extents[slot.name]), slot.written)
            for slot in slots
        ]
        if target.backend == "cpu":
            words.append(self.value(f"arith.trunci {count} : i64 to i32"))
            count = self.apply("minui", count, self.apply("maxui", self.query("hal.dispatch", "concurrency", 1), 1))
            size = braced([self.to_index(self.apply("muli", count, scratch_stride(self.interface)))])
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
    text = function.text(function_head(f"private @{name}", inputs, types), results, types)
    checks = [_cpu_check(contract, target)] * (target.backend == "cpu") + [_width_check(contract)] * (not in_place)
    return "\n".join([*checks, text])


def _cpu_check(contract: Contract, target: Target) -> str:
    """So that loading fails, where running would meet an illegal instruction."""
    function, (cpu, features) = FunctionText(contract.name), portable_cpu(target)
    for feature in features:
        present = function.apply("cmpi ne,", function.query("hal.cpu", feature, 0), 0)
        function.demand(present, f"it was saved for {cpu}, and this CPU has no {feature}", FAILED_PRECONDITION)
    return function.text("util.initializer")


def _width_check(contract: Contract) -> str:
    """Flags such as --iree-input-promote-bf16-to-f32 change a model's tensors, but not the kernel that reads them."""
    function = FunctionText(contract.name)
    for dtype in dict.fromkeys(each.dtype for each in contract.tensors.values()):
        if dtype in (f16, bf16, f32):
            type = f"tensor<{BUFFER_ALIGNMENT}x{dtype}>"
            sample = function.value(f"flow.tensor.empty : {type}")
            buffer = function.value(f"hal.tensor.export {sample} : {type} -> !hal.buffer")
            length = function.from_index(function.value(f"hal.buffer.length<{buffer} : !hal.buffer> : index"))
            same = function.apply("cmpi eq,", length, BUFFER_ALIGNMENT * dtype.bytes)
            message = f"it takes {dtype}, so compile the model with no flag that promotes or demotes {dtype}"
            function.demand(same, message, FAILED_PRECONDITION)
    return function.text("util.initializer")


def main_text(name: str, contract: Contract) -> str:
    """The public function, which takes buffer views and writes in place."""
    function, inputs = FunctionText(contract.name), contract.inputs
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
            shapes[each.name] = input_type(each) + braced(extents)
            source = f"{operand} {quoted(each.name)} : !hal.buffer_view"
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
    head = function_head(
        "public @main", ["!hal.buffer_view" if x.name in views else input_type(x) for x in inputs], types
    )
    reflection = f"iree.reflection = {{iree.abi.declaration = {quoted(_declaration(contract))}}}"
    return function.text(f"{head} attributes {{iree.abi.stub, {reflection}}}", results, types)


def _declaration(contract: Contract) -> str:
    """IREE's tools show it in a listing, and with every failure."""

    def described(each: Parameter) -> str:
        dims = ", ".join(f"{dim}={contract.sizes[dim]}" if dim in contract.sizes else dim for dim in each.dims)
        return f"{each.name}: " + (f"{each.dtype}[{dims}]" if each.kind == "memory" else input_type(each))

    results = ", ".join(each.name for each in contract.results)
    return f"{contract.name}({', '.join(map(described, contract.inputs))}) -> ({results})"
