"""The host's side of a saved kernel: it checks IREE's tensors, derives the grid from them, and dispatches.

It is built at the level of tensors, so that it can also be a part of a whole model.
"""

from __future__ import annotations

from iree.compiler import ir
from iree.compiler.dialects import arith, flow, hal, util

from wavegen.codegen.binary import BUFFER_ALIGNMENT, ELEMENT_TYPES, scratch_stride
from wavegen.codegen.executable import entry_point, index_attribute
from wavegen.codegen.host import portable_cpu
from wavegen.codegen.host_ops import (
    FAILED_PRECONDITION,
    apply,
    call,
    ceil_div,
    compare,
    constant,
    demand,
    from_index,
    function,
    initializer,
    product,
    query,
    to_index,
    type_named,
)
from wavegen.codegen.writer import MlirType, Ssa
from wavegen.ir import Interface, ScalarSlot, bf16, boolean, f16, f32, i32, i64
from wavegen.ir.divided import divisor_of, undivided
from wavegen.ir.source import Parameter
from wavegen.targets import Target

from .contract import Contract
from .tensor_copies import copy, dynamic_tensor, extents_of

_TOO_MANY_WORKGROUPS = 2**31


def input_type(parameter: Parameter) -> MlirType:
    """An int is an i64 whatever it was traced as, so that one too large is refused, and not cut short on its way in."""
    if parameter.kind != "memory":
        return type_named("f32" if parameter.dtype == f32 else "i32" if parameter.dtype == boolean else "i64")
    assert parameter.dtype is not None
    return dynamic_tensor(len(parameter.dims), type_named(ELEMENT_TYPES[parameter.dtype][0]))


class _Dispatcher:
    def __init__(self, contract: Contract, interface: Interface, arguments: list[Ssa]) -> None:
        self.contract, self.interface = contract, interface
        self.arguments = {each.name: argument for each, argument in zip(contract.inputs, arguments)}
        self.extents: dict[str, list[Ssa]] = {}  # each tensor's, as indices
        self.sizes: dict[str, Ssa] = {}
        self.sources: dict[str, str] = {}  # the first parameter with each dim
        for parameter in contract.inputs:
            self.take(parameter)
        self.check_sizes()

    def require(self, a: Ssa, predicate: str, b: int | Ssa, message: str) -> None:
        demand(compare(a, predicate, b), f"{self.contract.name}: {message}")

    def take(self, parameter: Parameter) -> None:
        name, argument = parameter.name, self.arguments[parameter.name]
        sizes = [argument]
        if parameter.kind == "memory":
            self.extents[name] = extents_of(argument)
            sizes = [from_index(extent) for extent in self.extents[name]]
            if limit := self.contract.element_limits.get(name):
                self.require(product(sizes), "ule", limit, f"{name} must have at most {limit} elements")
        elif parameter.dtype == i32:
            self.require(apply(arith.addi, argument, 2**31), "ult", 2**32, f"{name} must fit in 32 bits")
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
                self.require(apply(arith.remui, size, multiple), "eq", 0, message)
            if full != dim:
                expected = ceil_div(self.sizes[full], divisor_of(dim))
                self.require(size, "eq", expected, f"{subject} must be {full} over {divisor_of(dim)}, rounded up")

    def workgroups(self) -> Ssa:
        """Each product saturates, so none wraps round to a small one."""
        count = constant(self.interface.cluster)
        for dim, span in self.interface.grid:
            tiles = apply(arith.minui, ceil_div(self.sizes[dim], span), _TOO_MANY_WORKGROUPS)
            count = apply(arith.minui, arith.muli(count, tiles), _TOO_MANY_WORKGROUPS)
        self.require(count, "ult", _TOO_MANY_WORKGROUPS, "the grid needs over 2**31 - 1 workgroups; use larger tiles")
        return count

    def words(self, slot: ScalarSlot) -> list[Ssa]:
        if slot.kind == "size":
            number = self.sizes[slot.name]
        elif slot.kind == "stride":
            number = product(self.sizes[dim] for dim in self.contract.tensors[slot.name].dims[slot.axis + 1 :])
        else:
            number = self.arguments[slot.name]
            if number.type != type_named("i64"):
                return [arith.bitcast(type_named("i32"), number)]
        halves = [number, apply(arith.shrui, number, 32)] if slot.dtype == i64 else [number]
        return [arith.trunci(type_named("i32"), half) for half in halves]

    def dispatch(self, name: str, target: Target) -> list[Ssa]:
        """The results."""
        slots, count = self.interface.tensors, self.workgroups()
        words = [word for slot in self.interface.scalars for word in self.words(slot)]
        bound = [(self.arguments[slot.name], self.extents[slot.name], slot.written) for slot in slots]
        if target.backend == "cpu":
            words.append(arith.trunci(type_named("i32"), count))
            count = arith.minui(count, apply(arith.maxui, query("hal.dispatch", "concurrency", 1), 1))
            size = [to_index(apply(arith.muli, count, scratch_stride(self.interface)))]
            bound.append((flow.tensor_empty(dynamic_tensor(1, type_named("i8")), size), size, True))
        else:
            # No device has this key. But with a known count, IREE tries to run a kernel on weights as it compiles.
            count = arith.addi(count, query("wavegen", "nothing", 0))
        operands = [*words, *(value for value, _, _ in bound)]
        tied = [place for place, (_, _, written) in enumerate(bound, len(words)) if written]
        dispatch = flow.DispatchOp(
            results_=[operands[place].type for place in tied],
            workload=[to_index(count)],
            entry_points=ir.ArrayAttr.get([ir.SymbolRefAttr.get(entry_point(name, target, "saved"))]),
            arguments=operands,
            argument_dims=[extent for _, extents, _ in bound for extent in extents],
            result_dims=[extent for _, extents, written in bound if written for extent in extents],
            tied_operands=ir.ArrayAttr.get([index_attribute(place) for place in tied]),
        )
        updated = self.arguments | dict(zip((slot.name for slot in slots if slot.written), dispatch.results))
        return [updated[each.name] for each in self.contract.results]


def add_dispatcher(name: str, contract: Contract, interface: Interface, target: Target, in_place: bool) -> None:
    """The private function `name`, from the contract's inputs to its results, which dispatches the export `name`."""
    if target.backend == "cpu":
        _check_cpu(contract, target)
    if not in_place:
        _check_widths(contract)
    inputs, results = [*map(input_type, contract.inputs)], [*map(input_type, contract.results)]
    with function(name, "private", inputs, results) as arguments:
        dispatcher = _Dispatcher(contract, interface, arguments)
        # IREE merges equal tensors, such as two empty ones or a clone and its source, and would bind one buffer twice.
        for each in [] if in_place else contract.results:
            dispatcher.arguments[each.name] = copy(dispatcher.arguments[each.name])
        util.return_(dispatcher.dispatch(name, target))


def _check_cpu(contract: Contract, target: Target) -> None:
    """So that loading fails, where running would meet an illegal instruction."""
    cpu, features = portable_cpu(target)
    with initializer():
        for feature in features:
            message = f"{contract.name}: it was saved for {cpu}, and this CPU has no {feature}"
            demand(compare(query("hal.cpu", feature, 0), "ne", 0), message, FAILED_PRECONDITION)


def _check_widths(contract: Contract) -> None:
    """Flags such as --iree-input-promote-bf16-to-f32 change a model's tensors, but not the kernel that reads them."""
    with initializer():
        for dtype in dict.fromkeys(each.dtype for each in contract.tensors.values()):
            if dtype in (f16, bf16, f32):
                type = ir.RankedTensorType.get([BUFFER_ALIGNMENT], type_named(dtype.name))
                buffer = hal.tensor_export(type_named("!hal.buffer"), flow.tensor_empty(type, []), type, [])
                same = compare(from_index(hal.buffer_length(buffer)), "eq", BUFFER_ALIGNMENT * dtype.bytes)
                message = f"it takes {dtype}, so compile the model with no flag that promotes or demotes {dtype}"
                demand(same, f"{contract.name}: {message}", FAILED_PRECONDITION)


def add_main(name: str, contract: Contract) -> None:
    """The public function, which takes buffer views and has the function `name` write in place."""
    view_type = type_named("!hal.buffer_view")
    inputs = [view_type if each.kind == "memory" else input_type(each) for each in contract.inputs]
    reflection = ir.DictAttr.get({"iree.abi.declaration": ir.StringAttr.get(_declaration(contract))})
    attributes = {"iree.abi.stub": ir.UnitAttr.get(), "iree.reflection": reflection}
    with function("main", "public", inputs, [view_type] * len(contract.results), attributes) as arguments:
        operands = dict(zip(contract.inputs, arguments))
        views = {each: view for each, view in operands.items() if each.kind == "memory"}
        _check_apart(contract, views)
        extents = {}
        for each, view in views.items():
            rank, type = len(each.dims), input_type(each)
            message = f"{contract.name}: {each.name} must have rank {rank}"
            demand(compare(from_index(hal.buffer_view_rank(view)), "eq", rank), message)
            extents[each] = [hal.buffer_view_dim(view, axis) for axis in range(rank)]
            written = each in contract.results
            operands[each] = hal.tensor_import(type, view, type, extents[each], consume=written, name=each.name)
        results = zip(contract.results, call(name, [*operands.values()], [*map(input_type, contract.results)]))
        util.return_([hal.tensor_export(view_type, result, result.type, extents[each]) for each, result in results])


def _check_apart(contract: Contract, views: dict[Parameter, Ssa]) -> None:
    buffers = {each.name: hal.buffer_view_buffer(type_named("!hal.buffer"), view) for each, view in views.items()}
    for result in contract.results:
        for other in (other for other in buffers if other != result.name):
            message = f"{contract.name}: {result.name} is written, so it cannot share its buffer with {other}"
            demand(util.cmp_ne(buffers[result.name], buffers[other]), message)


def _declaration(contract: Contract) -> str:
    """IREE's tools show it in a listing, and with every failure."""

    def described(each: Parameter) -> str:
        dims = ", ".join(f"{dim}={contract.sizes[dim]}" if dim in contract.sizes else dim for dim in each.dims)
        return f"{each.name}: " + (f"{each.dtype}[{dims}]" if each.kind == "memory" else str(input_type(each)))

    results = ", ".join(each.name for each in contract.results)
    return f"{contract.name}({', '.join(map(described, contract.inputs))}) -> ({results})"
